-- The functions that applications written for Citus use. They pin no search_path, since they resolve the
-- client's names, and they run with the client's rights.

CREATE FUNCTION howdah.distribution_request(
    distribution_column text, distribution_type text, colocate_with text, shard_count int, split_points anyarray
) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    peer oid := CASE WHEN lower(colocate_with) NOT IN ('default', 'none') THEN colocate_with::regclass END;
    count int := coalesce(shard_count, nullif(current_setting('citus.shard_count', true), '')::int, 32);
BEGIN
    IF distribution_type IN ('hash', 'range', 'append') IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = format('unknown distribution type %L', distribution_type);
    ELSIF distribution_column IS NULL AND (distribution_type <> 'hash' OR shard_count IS NOT NULL) THEN
        RAISE invalid_parameter_value
            USING MESSAGE = 'a table without a distribution column takes no distribution_type and no shard_count';
    ELSIF nullif(current_setting('citus.shard_replication_factor', true), '')::int > 1 THEN
        PERFORM howdah.refuse('citus.shard_replication_factor above 1 is not supported',
                              'Set it to 1. Copies of shards are kept by the standbys of each worker group.');
    ELSIF peer IS NOT NULL AND shard_count IS NOT NULL THEN
        RAISE invalid_parameter_value
            USING MESSAGE = 'shard_count cannot be given together with a table in colocate_with',
            HINT = 'Co-located tables have the same shards.';
    ELSIF split_points IS NOT NULL AND (distribution_type <> 'range' OR peer IS NOT NULL OR shard_count IS NOT NULL) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'split_points is only for a range table with no shard_count and no table in colocate_with';
    ELSIF distribution_type = 'append' AND (peer IS NOT NULL OR shard_count IS NOT NULL) THEN
        RAISE invalid_parameter_value USING MESSAGE = 'an append table takes no shard_count and no table in colocate_with',
            HINT = 'It gets a new shard whenever one has reached howdah.max_shard_size.';
    ELSIF count NOT BETWEEN 1 AND 10000 THEN
        RAISE invalid_parameter_value
            USING MESSAGE = format('shard count %s is outside the valid range (1 .. 10000)', count);
    END IF;
    RETURN jsonb_build_object(
        'column', distribution_column, 'peer', peer, 'shard_count', count,
        'is_alone', lower(colocate_with) = 'none' IS TRUE OR distribution_type = 'append', 'type', distribution_type,
        'split_points', CASE WHEN split_points IS NOT NULL THEN ARRAY(SELECT howdah.bound_text(unnest(split_points))) END);
END $$;

CREATE FUNCTION pg_catalog.create_distributed_table(
    table_name regclass, distribution_column text, distribution_type text DEFAULT 'hash',
    colocate_with text DEFAULT 'default', shard_count int DEFAULT NULL,
    split_points anycompatiblearray DEFAULT NULL::text[]
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.request('create_distributed_table', table_name, howdah.distribution_request(
        distribution_column, distribution_type, colocate_with, shard_count, split_points));
END $$;

CREATE FUNCTION pg_catalog.create_reference_table(table_name regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.request('create_reference_table', table_name, '{}');
END $$;

-- CREATE EXTENSION citus installs nothing, but libraries look for its row. pg_dump skips an object id this low.
CREATE FUNCTION howdah.create_citus_extension(if_not_exists boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM pg_extension WHERE extname = 'citus') THEN
        IF NOT if_not_exists THEN
            RAISE duplicate_object USING MESSAGE = 'extension "citus" already exists';
        END IF;
    ELSIF NOT current_setting('is_superuser')::boolean THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied to create extension "citus"',
            HINT = 'Must be superuser to create this extension.';
    ELSE
        INSERT INTO pg_extension (oid, extname, extowner, extnamespace, extrelocatable, extversion)
        SELECT 16383, 'citus', nspowner, oid, false, '13.2-1' FROM pg_namespace WHERE nspname = 'pg_catalog';
    END IF;
END $$;
