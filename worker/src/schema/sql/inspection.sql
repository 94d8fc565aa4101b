-- `howdah check`. Each group inspects its part of one table, and the home group compares what they found.
--
-- It runs in a superuser's REPEATABLE READ transaction, so all groups see the same commits. Sets of rows that lie in
-- different groups are compared by the sums of their rows' digests.

CREATE FUNCTION howdah.digest(line text) RETURNS numeric LANGUAGE sql IMMUTABLE
RETURN ('x' || encode(substr(sha256(textsend(line)), 1, 8), 'hex'))::bit(64)::bigint;

-- How the tables and shards that this group knows of differ from those of the cluster's catalog.
CREATE FUNCTION howdah.record_problems(cluster_layout jsonb, own int) RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT howdah.differences(
        ARRAY(SELECT format('record of table %s in co-location %s', id, coalesce(colocation, '0'))
              FROM jsonb_each_text(cluster_layout -> 'tables') tables (id, colocation)),
        ARRAY(SELECT format('record of table %s in co-location %s', home_id, coalesce(colocation, 0))
              FROM howdah.tables JOIN pg_class ON oid = relation))
    UNION ALL
    SELECT howdah.differences(
        ARRAY(SELECT format('shard %s of table %s, for %s to %s', id, relation::regclass, min_hash, max_hash)
              FROM howdah.tables t, howdah.shards_in(cluster_layout, t.colocation) WHERE "group" = own),
        ARRAY(SELECT format('shard %s of table %s, for %s to %s', id, relation::regclass, min_hash, max_hash)
              FROM howdah.shards JOIN pg_class ON oid = shard));
END $$;

CREATE FUNCTION howdah.misplaced_rows(t howdah.tables) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    s howdah.shards;
    rows bigint;
BEGIN
    PERFORM set_config('howdah.unguarded_depth', (howdah.call_depth() + 1)::text, true);
    EXECUTE format('SELECT count(*) FROM ONLY %s', t.relation::regclass) INTO rows;
    PERFORM set_config('howdah.unguarded_depth', '', true);
    RETURN QUERY SELECT format('rows outside any shard: %s', rows) WHERE rows > 0;
    FOR s IN SELECT shards.* FROM howdah.shards JOIN pg_class ON oid = shard WHERE relation = t.relation ORDER BY id LOOP
        -- The check of its keys may be what has failed, so the planner must not rely on it.
        EXECUTE format('SELECT count(*) FILTER (WHERE %s NOT BETWEEN $1 AND $2) FROM ONLY %s',
                       howdah.position_expression(t.relation), s.shard::regclass)
        INTO rows USING s.min_hash, s.max_hash;
        RETURN QUERY SELECT format('rows in shard %s that belong to another: %s', s.id, rows) WHERE rows > 0;
    END LOOP;
END $$;

-- The entries that this group's rows call for less those that it holds, and how many of those belong to other groups.
CREATE FUNCTION howdah.weigh_entries(t howdah.tables, index_id bigint, shards jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    i pg_index := howdah.index_of_entries(index_id);
    store regclass;
    part record;
    rows numeric := 0;
    digest numeric := 0;
BEGIN
    -- An append table's entries stay with its first shard.
    shards := CASE WHEN t.layout ? 'Append' THEN jsonb_build_array(shards -> 0) ELSE shards END;
    FOR store IN SELECT shard FROM howdah.shards JOIN pg_class ON oid = shard WHERE relation = t.relation LOOP
        EXECUTE format('SELECT count(entry) AS rows, coalesce(sum(howdah.digest(entry || key_hash)), 0) AS digest
                        FROM (SELECT %s(%s), %s FROM ONLY %s OFFSET 0) wanted (entry, key_hash)',
                       howdah.index_part('entry', index_id), howdah.column_list(t.relation, howdah.index_inputs(i), '%I'),
                       howdah.position_expression(t.relation), store)
        INTO part;
        rows := rows + part.rows;
        digest := digest + part.digest;
    END LOOP;
    EXECUTE format('SELECT coalesce(sum(rows), 0) AS rows,
                           coalesce(sum(rows * howdah.digest(howdah.exact_text(ROW(%s)) || key_hash)), 0) AS digest,
                           count(*) FILTER (WHERE ($1)[least(width_bucket(hash, $2) + 1, cardinality($1))] <> $3) AS strays
                    FROM %s WHERE NOT hash::bigint <@ $4',
                   concat_ws(', ', 'hash', (SELECT string_agg(name, ', ') FROM howdah.index_keys(i) WHERE i.indisunique)),
                   howdah.index_part('entries', index_id))
    INTO part
    USING ARRAY(SELECT (s ->> 'group')::bigint FROM jsonb_array_elements(shards) s),
          ARRAY(SELECT (s ->> 'max_hash')::bigint + 1 FROM jsonb_array_elements(shards) s),
          (SELECT group_id FROM howdah.installation),
          (SELECT coalesce(range_agg(entries), '{}') FROM howdah.replicas WHERE colocation = t.colocation);
    -- The coordinator would round so long a number.
    RETURN jsonb_build_object('rows', rows, 'entries', part.rows, 'digest', (digest - part.digest)::text, 'strays', part.strays);
END $$;

-- With no name it inspects the records of all tables.
CREATE FUNCTION howdah.inspect(name text, cluster_layout jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
DECLARE
    own int := (SELECT group_id FROM howdah.installation);
    t howdah.tables := (SELECT t FROM howdah.tables t WHERE relation = howdah.find(name));
    copy text;
BEGIN
    IF NOT howdah.has_fixed_snapshot() THEN
        RAISE invalid_transaction_state USING MESSAGE = 'tables can be checked only in a REPEATABLE READ transaction';
    ELSIF t.relation IS NULL THEN
        RETURN jsonb_build_object('schema', ARRAY(SELECT howdah.record_problems(cluster_layout, own) WHERE name IS NULL));
    END IF;
    -- The snapshot is older than the lock, and shows no rows of a table that was rewritten in between.
    IF EXISTS (SELECT FROM pg_class WHERE nullif(relfilenode, 0) IS DISTINCT FROM pg_relation_filenode(oid)
                 AND oid = ANY (t.relation || ARRAY(SELECT shard FROM howdah.shards WHERE relation = t.relation))) THEN
        RAISE serialization_failure USING MESSAGE = format('table %s was rewritten while it was being checked', name);
    END IF;
    IF t.key IS NULL THEN
        EXECUTE format('SELECT count(*) || '' '' || coalesce(sum(howdah.digest(concat(ROW(t.*)))), 0) FROM ONLY %s t', name)
        INTO copy;
    END IF;
    RETURN jsonb_build_object(
        'schema', ARRAY(SELECT howdah.drift(t.relation)),
        'traits', ARRAY(SELECT howdah.traits(t.relation, t.relation)),
        'placement', ARRAY(SELECT howdah.misplaced_rows(t) WHERE t.key IS NOT NULL),
        'copy', copy,
        'indexes', (SELECT jsonb_object_agg(g.index::regclass, howdah.weigh_entries(
                               t, g.id, cluster_layout #> ARRAY['colocations', t.colocation::text, 'shards']))
                    FROM howdah.global_indexes(t.relation) g));
END $$;
CALL howdah.make_exact('howdah.inspect');

-- The coordinator has had every group inspect the table by now. A problem of the whole cluster has no worker.
CREATE FUNCTION pg_catalog.howdah_problems(table_name text) RETURNS TABLE (kind text, worker text, detail text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    reports jsonb := howdah.provided('inspection');
    home jsonb := reports -> '1';
BEGIN
    RETURN QUERY
    WITH groups AS (SELECT n.name AS worker, reports -> n.id::text AS report FROM howdah.nodes() n),
    indexes AS (
        SELECT g.worker, i.name, w.* FROM groups g, jsonb_each(nullif(report -> 'indexes', 'null')) i (name, weights),
             jsonb_to_record(i.weights) w (rows numeric, entries numeric, digest numeric, strays bigint))
    SELECT own.kind, g.worker, jsonb_array_elements_text(report -> own.kind)
    FROM groups g, unnest('{schema,placement}'::text[]) own (kind)
    UNION ALL
    SELECT 'schema', g.worker, 'the table ' || difference
    FROM groups g, howdah.differences(ARRAY(SELECT jsonb_array_elements_text(home -> 'traits')),
                                      ARRAY(SELECT jsonb_array_elements_text(report -> 'traits'))) difference
    WHERE difference IS NOT NULL
    UNION ALL
    SELECT 'reference', g.worker, format('its copy of %s rows differs from the home group''s of %s',
                                         split_part(report ->> 'copy', ' ', 1), split_part(home ->> 'copy', ' ', 1))
    FROM groups g WHERE report ->> 'copy' <> home ->> 'copy'
    UNION ALL
    SELECT 'global index', i.worker, format('entries of %s that belong to another worker: %s', name, strays)
    FROM indexes i WHERE strays > 0
    UNION ALL
    SELECT 'global index', NULL, format('the %s entries of %s differ from the %s that the rows call for',
                                        sum(entries), name, sum(rows))
    FROM indexes GROUP BY name HAVING sum(digest) <> 0 OR sum(entries) <> sum(rows)
    UNION ALL
    SELECT 'global index', g.worker, format('it lacks the entries of %s', name)
    FROM groups g, (SELECT DISTINCT name FROM indexes) known WHERE (report -> 'indexes' ? name) IS NOT TRUE
    ORDER BY 1, 2, 3;
END $$;
