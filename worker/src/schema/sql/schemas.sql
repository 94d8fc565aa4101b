-- Schema-based sharding: all tables of a distributed schema are single-shard tables, and share their shard.

CREATE TABLE howdah.schemas (namespace oid PRIMARY KEY, colocation bigint NOT NULL);
GRANT SELECT ON howdah.schemas TO PUBLIC;

-- That of a table's schema, if it is distributed.
CREATE FUNCTION howdah.schema_colocation(relation oid) RETURNS bigint LANGUAGE sql STABLE
RETURN (SELECT colocation FROM howdah.schemas JOIN pg_class c ON c.relnamespace = namespace WHERE c.oid = relation);

-- Whether a relation is distributed when its schema is. A partition follows its parent instead.
CREATE FUNCTION howdah.follows_schema(relation oid) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM pg_class WHERE oid = relation AND relkind IN ('r', 'p') AND NOT relispartition)
   AND howdah.extension_of('pg_class', relation) IS NULL;

CREATE FUNCTION howdah.tables_in(schema oid) RETURNS oid[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT oid FROM pg_class WHERE relnamespace = schema AND howdah.follows_schema(oid) ORDER BY oid);

CREATE FUNCTION pg_catalog.citus_schema_distribute(schemaname regnamespace) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.submit('citus_schema_distribute', jsonb_build_object('schema', schemaname::oid));
END $$;

CREATE FUNCTION pg_catalog.citus_schema_undistribute(schemaname regnamespace) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.submit('citus_schema_undistribute', jsonb_build_object('schema', schemaname::oid));
END $$;

CREATE FUNCTION howdah.single_shard_plan(members jsonb, colocation bigint) RETURNS jsonb LANGUAGE sql STABLE
RETURN jsonb_build_object('members', members, 'key_family', 'none', 'layout', 'Single', 'shard_count', 1,
                          'is_alone', true, 'colocation', colocation);

-- A transaction that puts a table in a schema shares this lock before it asks whether the schema is distributed. So either
-- it sees the change, or the change sees its table.
CREATE FUNCTION howdah.lock_schema(schema oid, is_exclusive boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF is_exclusive THEN
        PERFORM pg_advisory_xact_lock(hashtext('howdah schema'), schema::int);
    ELSE
        PERFORM pg_advisory_xact_lock_shared(hashtext('howdah schema'), schema::int);
    END IF;
END $$;

-- NULL if there is nothing to do.
CREATE FUNCTION howdah.schema_plan(schema regnamespace, distributes boolean) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    n pg_namespace := (SELECT n FROM pg_namespace n WHERE oid = schema);
BEGIN
    IF n.oid IS NULL THEN
        RAISE invalid_schema_name USING MESSAGE = 'schemaname must name a schema';
    ELSIF NOT pg_has_role(n.nspowner, 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = format('must be owner of schema %s', n.nspname);
    ELSIF n.oid < 16384 OR starts_with(n.nspname, 'pg_') OR n.nspname = 'public' OR howdah.is_hidden(n.nspname) THEN
        PERFORM howdah.refuse(format('schema "%s" cannot be distributed', n.nspname), 'Move its tables to a schema of their own.');
    END IF;
    PERFORM howdah.lock_schema(schema, true);
    IF distributes AND EXISTS (SELECT FROM howdah.schemas WHERE namespace = schema) THEN
        RAISE NOTICE 'schema % is already distributed', schema;
        RETURN NULL;
    ELSIF distributes THEN
        RETURN jsonb_build_object('schema', schema::text) || howdah.single_shard_plan(to_jsonb(ARRAY(
            SELECT jsonb_array_elements(howdah.members(shell, NULL)) FROM unnest(howdah.tables_in(schema)) shell)), NULL);
    ELSIF NOT EXISTS (SELECT FROM howdah.schemas WHERE namespace = schema) THEN
        RAISE invalid_parameter_value USING MESSAGE = format('schema %s is not distributed', schema);
    END IF;
    PERFORM howdah.check_leaving_together(howdah.tables_in(schema), 'Drop the constraint, or undistribute that table first.');
    RETURN jsonb_build_object('schema', schema::text, 'goes_home', true,
                              'members', howdah.placed_members(howdah.tables_in(schema), NULL));
END $$;

-- The plans for the schemas that a statement has made.
CREATE FUNCTION howdah.new_schema_plans(schemas oid[]) RETURNS SETOF jsonb LANGUAGE plpgsql AS $$
BEGIN
    IF schemas <> '{}' AND nullif(current_setting('citus.enable_schema_based_sharding', true), '')::boolean THEN
        RETURN QUERY SELECT howdah.schema_plan(oid, true) FROM pg_namespace WHERE oid = ANY (schemas) AND nspname <> 'public';
    END IF;
END $$;

CREATE VIEW pg_catalog.citus_schemas AS
SELECT n.oid::regnamespace AS schema_name, s.colocation::int AS colocation_id,
       pg_size_pretty(coalesce(sum(shards.shard_size), 0)) AS schema_size, pg_get_userbyid(n.nspowner) AS schema_owner
FROM howdah.schemas s JOIN pg_namespace n ON n.oid = s.namespace
LEFT JOIN (pg_catalog.citus_shards shards JOIN pg_class c ON c.oid = shards.table_name) ON c.relnamespace = n.oid
GROUP BY n.oid, n.nspname, n.nspowner, s.colocation
ORDER BY n.nspname;

GRANT SELECT ON pg_catalog.citus_schemas TO PUBLIC;
