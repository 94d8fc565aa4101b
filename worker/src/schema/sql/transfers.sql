-- The functions that move, copy and split shards. The coordinator runs their job when the statement has committed.

-- Returns the table's co-location, all of whose tables a transfer takes along.
CREATE FUNCTION howdah.check_transfer(shell oid, is_lasting boolean) RETURNS bigint
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own bigint := (SELECT colocation FROM howdah.tables WHERE relation = shell);
BEGIN
    IF own IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'the shard is not one of a distributed table';
    END IF;
    PERFORM howdah.check_owner(relation) FROM howdah.tables WHERE colocation = own;
    PERFORM howdah.refuse(format('unlogged table "%s" cannot have a replica', relname), 'Make the table logged.')
    FROM howdah.tables JOIN pg_class ON oid = relation WHERE colocation = own AND relpersistence = 'u' AND is_lasting;
    RETURN own;
END $$;

-- Every mode lets writers go on, so they differ in nothing.
CREATE FUNCTION howdah.request_transfer(function text, shard_id bigint, mode text, wish jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF shard_id IS NULL OR wish @? '$.** ? (@ == null)' THEN
        RAISE null_value_not_allowed USING MESSAGE = format('the arguments of %s must not be null', function);
    ELSIF mode IN ('auto', 'force_logical', 'block_writes') IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = format('unknown shard_transfer_mode %L', mode),
            HINT = 'The modes are auto, force_logical and block_writes.';
    ELSIF shard_id >> 31 NOT BETWEEN 1 AND 4294967295 THEN
        RAISE invalid_parameter_value USING MESSAGE = format('shard %s does not exist', shard_id);
    END IF;
    PERFORM howdah.submit(function, jsonb_build_object('table', shard_id >> 31, 'shard', shard_id & 2147483647, 'transfer', wish));
END $$;

CREATE FUNCTION pg_catalog.citus_move_shard_placement(
    shard_id bigint, source_node_name text, source_node_port int, target_node_name text, target_node_port int,
    shard_transfer_mode text DEFAULT 'auto'
) RETURNS void LANGUAGE sql
RETURN howdah.request_transfer('citus_move_shard_placement', shard_id, shard_transfer_mode, jsonb_build_object(
    'Move', jsonb_build_object('from', source_node_name || ':' || source_node_port, 'to', target_node_name || ':' || target_node_port)));

CREATE FUNCTION pg_catalog.citus_copy_shard_placement(
    shard_id bigint, source_node_name text, source_node_port int, target_node_name text, target_node_port int,
    transfer_mode text DEFAULT 'auto'
) RETURNS void LANGUAGE sql
RETURN howdah.request_transfer('citus_copy_shard_placement', shard_id, transfer_mode, jsonb_build_object(
    'Copy', jsonb_build_object('from', source_node_name || ':' || source_node_port, 'to', target_node_name || ':' || target_node_port)));

CREATE FUNCTION pg_catalog.drop_shard_replica(shard_id bigint, node_name text, node_port int) RETURNS void LANGUAGE sql
RETURN howdah.request_transfer('drop_shard_replica', shard_id, 'auto', jsonb_build_object(
    'DropCopy', jsonb_build_object('from', node_name || ':' || node_port)));

CREATE FUNCTION pg_catalog.citus_split_shard_by_split_points(
    shard_id bigint, split_points text[], node_ids int[], shard_transfer_mode text DEFAULT 'auto'
) RETURNS void LANGUAGE sql
RETURN howdah.request_transfer('citus_split_shard_by_split_points', shard_id, shard_transfer_mode, jsonb_build_object(
    'Split', jsonb_build_object('points', split_points::int[], 'groups', node_ids::oid[]::bigint[])));

CREATE FUNCTION howdah.isolate_tenant(shell regclass, tenant text, cascade_option text, mode text) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    t howdah.tables := (SELECT t FROM howdah.tables t WHERE relation = shell);
    hash int;
    s record;
BEGIN
    IF t.layout IS DISTINCT FROM '"Hash"' THEN
        RAISE invalid_parameter_value USING MESSAGE = format('table "%s" is not distributed by hash', howdah.name_of(shell));
    ELSIF upper(cascade_option) IS DISTINCT FROM 'CASCADE' AND EXISTS (
        SELECT FROM howdah.tables WHERE colocation = t.colocation AND howdah.root_of(relation) <> howdah.root_of(shell)
    ) THEN
        RAISE invalid_parameter_value
            USING MESSAGE = format('cannot isolate a tenant of table "%s" alone, as it is co-located with others', howdah.name_of(shell)),
            HINT = 'Pass cascade_option => ''CASCADE''.';
    END IF;
    hash := howdah.position_of(t, tenant);
    SELECT * INTO s FROM howdah.shards_in(howdah.provided('layout'), t.colocation) WHERE hash BETWEEN min_hash AND max_hash;
    IF s.min_hash = s.max_hash THEN
        RETURN howdah.citus_shard_id(shell, s.id);
    END IF;
    PERFORM howdah.request_transfer('isolate_tenant_to_new_shard', howdah.citus_shard_id(shell, s.id), mode,
                                    jsonb_build_object('Isolate', jsonb_build_object('hash', hash)));
    RETURN howdah.citus_shard_id(shell, howdah.provided('shard_id')::bigint);
END $$;

-- A literal of no known type takes the second.
CREATE FUNCTION pg_catalog.isolate_tenant_to_new_shard(
    table_name regclass, tenant_id anyelement, cascade_option text DEFAULT '', shard_transfer_mode text DEFAULT 'auto'
) RETURNS bigint LANGUAGE plpgsql STRICT AS $$
BEGIN
    RETURN howdah.isolate_tenant(table_name, howdah.exact_text(tenant_id), cascade_option, shard_transfer_mode);
END $$;

CREATE FUNCTION pg_catalog.isolate_tenant_to_new_shard(
    table_name regclass, tenant_id text, cascade_option text DEFAULT '', shard_transfer_mode text DEFAULT 'auto'
) RETURNS bigint LANGUAGE sql STRICT
RETURN howdah.isolate_tenant(table_name, tenant_id, cascade_option, shard_transfer_mode);

CREATE FUNCTION pg_catalog.create_distributed_table_concurrently(
    table_name regclass, distribution_column text, distribution_type text DEFAULT 'hash',
    colocate_with text DEFAULT 'default', shard_count int DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF distribution_type = 'append' THEN
        PERFORM howdah.refuse('create_distributed_table_concurrently does not take append tables', 'Use create_distributed_table.');
    END IF;
    PERFORM howdah.request('create_distributed_table_concurrently', table_name, howdah.distribution_request(
        distribution_column, distribution_type, colocate_with, shard_count, NULL::text[]));
END $$;

CREATE VIEW pg_catalog.howdah_replicas AS
SELECT t.relation::regclass AS table_name, howdah.citus_shard_id(t.relation, r.shard) AS shardid, n.host AS nodename,
       n.port AS nodeport, r.stage, r.lag_ms * interval '1 ms' AS staleness, nullif(r.problem, '') AS problem
FROM jsonb_to_recordset(howdah.provided('replicas'))
    r (colocation bigint, shard bigint, "group" int, stage text, lag_ms bigint, problem text)
JOIN howdah.tables t USING (colocation) JOIN howdah.nodes() n ON n.id = r."group";
GRANT SELECT ON pg_catalog.howdah_replicas TO PUBLIC;
