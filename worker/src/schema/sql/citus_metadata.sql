-- Citus's views of the cluster, and the functions that answer from them.

CREATE FUNCTION howdah.citus_shard_id(relation oid, shard bigint) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN (relation::bigint << 31) + shard;

CREATE VIEW pg_catalog.pg_dist_node AS
SELECT id AS nodeid, id AS groupid, host AS nodename, port AS nodeport,
       coalesce(howdah.provided('layout') -> 'zones' ->> id::text, 'default') AS noderack, true AS hasmetadata,
       standing IN ('active', 'draining') AS isactive, text 'primary' AS noderole, name 'default' AS nodecluster,
       standing <> 'joining' AS metadatasynced, standing IN ('joining', 'active') AS shouldhaveshards
FROM jsonb_to_recordset(howdah.provided('layout') -> 'roster') AS (id int, host text, port int, standing text)
UNION ALL
SELECT id, "group", host, port, coalesce(zone, 'default'), true, true, 'secondary', 'default', true, false
FROM jsonb_to_recordset(howdah.provided('layout') -> 'standbys') AS (id int, "group" int, host text, port int, zone text);

-- `partkey` is the text of a node of PostgreSQL's, out of which some libraries cut the column's number.
CREATE VIEW pg_catalog.pg_dist_partition AS
SELECT t.relation::regclass AS logicalrelid,
       (CASE WHEN coalesce(t.key, 0) = 0 THEN 'n' WHEN t.layout ? 'Append' THEN 'a' WHEN t.layout ? 'Range' THEN 'r'
             ELSE 'h' END)::"char" AS partmethod,
       (SELECT format('{VAR :varno 1 :varattno %s :vartype %s :vartypmod %s :varcollid %s :varlevelsup 0 :varnosyn 1 '
                      ':varattnosyn %1$s :location -1}', attnum, atttypid, atttypmod, attcollation)
        FROM pg_attribute WHERE (attrelid, attnum) = (t.relation, t.key)) AS partkey,
       coalesce(t.colocation, 0)::int AS colocationid,
       (CASE WHEN t.key IS NULL THEN 't' ELSE 's' END)::"char" AS repmodel,
       false AS autoconverted
FROM howdah.tables t;

CREATE FUNCTION pg_catalog.column_to_column_name(table_name regclass, column_var_text text) RETURNS text
LANGUAGE sql STABLE STRICT
RETURN (SELECT attname FROM pg_attribute
        WHERE attrelid = table_name AND attnum = substring(column_var_text FROM ':varattno (\d+)')::int);

-- A shard of a range table ends just before its `shardmaxvalue`.
CREATE VIEW pg_catalog.pg_dist_shard AS
SELECT t.relation::regclass AS logicalrelid, howdah.citus_shard_id(t.relation, coalesce(s.id, 0)) AS shardid,
       "char" 't' AS shardstorage,
       CASE WHEN t.layout ? 'Hash' THEN s.min_hash::text
            WHEN s.min_hash > 0 THEN t.layout #> '{Range,values}' ->> s.min_hash - 1 END AS shardminvalue,
       CASE WHEN t.layout ? 'Hash' THEN s.max_hash::text
            ELSE t.layout #> '{Range,values}' ->> s.max_hash END AS shardmaxvalue
FROM howdah.tables t LEFT JOIN LATERAL howdah.shards_in((SELECT howdah.provided('layout')), t.colocation) s ON true;

CREATE VIEW pg_catalog.pg_dist_placement AS
SELECT howdah.citus_shard_id(t.relation, coalesce(s.id, (1 << 30) + n.id)) AS placementid,
       howdah.citus_shard_id(t.relation, coalesce(s.id, 0)) AS shardid, 1 AS shardstate, 0::bigint AS shardlength,
       n.id AS groupid
FROM howdah.tables t LEFT JOIN LATERAL howdah.shards_in((SELECT howdah.provided('layout')), t.colocation) s ON true
JOIN howdah.nodes() n ON t.key IS NULL OR n.id = s."group";

CREATE VIEW pg_catalog.pg_dist_shard_placement AS
SELECT shardid, shardstate, shardlength, nodename, nodeport, placementid
FROM pg_catalog.pg_dist_placement JOIN pg_catalog.pg_dist_node USING (groupid) WHERE noderole = 'primary';

CREATE VIEW pg_catalog.citus_shards AS
SELECT t.relation::regclass AS table_name,
       howdah.citus_shard_id(t.relation, p.shard) AS shardid,
       CASE WHEN t.key IS NULL THEN t.relation::regclass::text
            ELSE format('howdah_shard_%s_%s.%I', p.shard, c.relnamespace, c.relname) END AS shard_name,
       CASE WHEN t.key IS NULL THEN 'reference' ELSE 'distributed' END AS citus_table_type,
       coalesce(t.colocation, 0)::int AS colocation_id,
       n.host AS nodename,
       n.port AS nodeport,
       p.size AS shard_size
FROM howdah.nodes() n
CROSS JOIN jsonb_to_recordset(howdah.provided('shards') -> n.id::text) p (name text, shard bigint, size bigint)
CROSS JOIN howdah.find(p.name) found (relation)
JOIN howdah.tables t USING (relation) JOIN pg_class c ON c.oid = t.relation
ORDER BY t.relation::regclass::text, shardid, nodename, nodeport;

CREATE VIEW pg_catalog.citus_tables AS
SELECT s.table_name, s.citus_table_type,
       coalesce(a.attname::text, '<none>') AS distribution_column,
       s.colocation_id,
       pg_size_pretty(sum(s.shard_size)) AS table_size,
       count(DISTINCT s.shardid) AS shard_count,
       pg_get_userbyid(c.relowner) AS table_owner,
       am.amname AS access_method
FROM pg_catalog.citus_shards s
JOIN howdah.tables t ON t.relation = s.table_name
JOIN pg_class c ON c.oid = t.relation
LEFT JOIN pg_am am ON am.oid = c.relam
LEFT JOIN pg_attribute a ON (a.attrelid, a.attnum) = (t.relation, t.key)
GROUP BY s.table_name, s.citus_table_type, a.attname, s.colocation_id, c.relowner, am.amname
ORDER BY s.table_name::text;

GRANT SELECT ON pg_catalog.pg_dist_node, pg_catalog.pg_dist_partition, pg_catalog.pg_dist_shard,
    pg_catalog.pg_dist_placement, pg_catalog.pg_dist_shard_placement, pg_catalog.citus_shards, pg_catalog.citus_tables
    TO PUBLIC;

CREATE FUNCTION howdah.placed(table_name regclass) RETURNS howdah.tables LANGUAGE plpgsql STABLE AS $$
DECLARE
    t howdah.tables := (SELECT t FROM howdah.tables t WHERE relation = table_name);
BEGIN
    IF t.relation IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = pg_catalog.format('table "%s" is not distributed', howdah.name_of(table_name));
    END IF;
    RETURN t;
END $$;

-- Unlike PostgreSQL's size functions, these count every copy of a reference table.
CREATE FUNCTION pg_catalog.citus_relation_size(logicalrelid regclass) RETURNS bigint LANGUAGE sql STABLE STRICT
RETURN howdah.pg_relation_size(howdah.provided('copies'), (howdah.placed(logicalrelid)).relation);

CREATE FUNCTION pg_catalog.citus_table_size(logicalrelid regclass) RETURNS bigint LANGUAGE sql STABLE STRICT
RETURN howdah.pg_table_size(howdah.provided('copies'), (howdah.placed(logicalrelid)).relation);

CREATE FUNCTION pg_catalog.citus_total_relation_size(logicalrelid regclass, fail_on_error boolean DEFAULT true)
RETURNS bigint LANGUAGE sql STABLE STRICT
RETURN howdah.pg_total_relation_size(howdah.provided('copies'), (howdah.placed(logicalrelid)).relation);

CREATE FUNCTION howdah.position_of(t howdah.tables, key_text text) RETURNS int
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    hash int;
BEGIN
    EXECUTE (SELECT format('SELECT %s FROM (SELECT $1::%s AS %I) given', howdah.position_expression(t.relation),
                           format_type(atttypid, -1), attname)
             FROM pg_attribute WHERE (attrelid, attnum) = (t.relation, t.key))
    INTO hash USING key_text;
    RETURN hash;
END $$;

CREATE FUNCTION pg_catalog.get_shard_id_for_distribution_column(table_name regclass, distribution_value text DEFAULT NULL)
RETURNS bigint LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t howdah.tables := howdah.placed(table_name);
    hash int;
BEGIN
    IF t.key IS NULL THEN
        RETURN howdah.citus_shard_id(t.relation, 0);
    ELSIF t.key = 0 THEN
        RETURN (SELECT howdah.citus_shard_id(t.relation, id) FROM howdah.shards_in(howdah.provided('layout'), t.colocation));
    ELSIF t.layout ? 'Append' THEN
        RAISE invalid_parameter_value
            USING MESSAGE = format('no value decides the shard of a row of append table "%s"', howdah.name_of(t.relation));
    END IF;
    hash := howdah.position_of(t, distribution_value);
    RETURN (SELECT howdah.citus_shard_id(t.relation, id) FROM howdah.shards_in(howdah.provided('layout'), t.colocation)
            WHERE hash BETWEEN min_hash AND max_hash);
END $$;

CREATE FUNCTION pg_catalog.get_shard_id_for_distribution_column(table_name regclass, distribution_value anyelement)
RETURNS bigint LANGUAGE sql STABLE
AS 'SELECT pg_catalog.get_shard_id_for_distribution_column(table_name, howdah.exact_text(distribution_value))';

CREATE FUNCTION pg_catalog.citus_get_active_worker_nodes() RETURNS TABLE (node_name text, node_port bigint)
LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT host, port FROM howdah.nodes();
END;

CREATE FUNCTION pg_catalog.master_get_active_worker_nodes() RETURNS TABLE (node_name text, node_port bigint)
LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT * FROM pg_catalog.citus_get_active_worker_nodes();
END;

-- The coordinator has run the command by now.
CREATE FUNCTION pg_catalog.run_command_on_workers(command text, parallel boolean DEFAULT true)
RETURNS TABLE (nodename text, nodeport int, success boolean, result text)
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    outcomes jsonb := howdah.provided('commands') -> command;
BEGIN
    IF outcomes IS NULL THEN
        PERFORM howdah.refuse('run_command_on_workers needs an argument that is known before the statement runs',
                              'Pass a constant or a parameter.');
    END IF;
    RETURN QUERY SELECT n.host, n.port, o.success, o.result
                 FROM howdah.nodes() n, jsonb_to_record(outcomes -> n.id::text) o (success boolean, result text);
END $$;
