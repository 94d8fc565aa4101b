-- Reports what PostgreSQL has learnt about this group's shards. The coordinator's `statistics` module combines it.

CREATE FUNCTION howdah.placed_tables() RETURNS SETOF text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT relation::regclass::text FROM howdah.tables;
END;

-- The tables that hold this group's rows of a table. Their rows are estimated as PostgreSQL's planner does, from
-- their size if `may_have_grown`. Looking at the size of one that DDL has locked would wait.
CREATE FUNCTION howdah.stores(relations oid[], may_have_grown boolean)
RETURNS TABLE (relation oid, id bigint, store oid, rows float8) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT t.relation, s.id, c.oid, CASE
        WHEN c.relpages <= 0 OR c.reltuples <= 0 THEN CASE WHEN may_have_grown THEN pg_stat_get_live_tuples(c.oid) ELSE 0 END
        WHEN NOT may_have_grown OR c.oid IN (SELECT relation FROM pg_locks WHERE mode = 'AccessExclusiveLock')
            THEN c.reltuples
        ELSE c.reltuples::float8 / c.relpages * pg_relation_size(c.oid) / current_setting('block_size')::int END
    FROM howdah.tables t CROSS JOIN howdah.leaves(t.relation) leaf LEFT JOIN howdah.shards s ON s.relation = leaf
    JOIN pg_class c ON c.oid = coalesce(s.shard, t.relation)
    WHERE t.relation = ANY (relations) AND (t.key IS NULL OR s.shard IS NOT NULL);
END;

-- For each table, something that changes when its statistics may have.
CREATE FUNCTION howdah.survey() RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET lock_timeout = 100 SET jit = off BEGIN ATOMIC
    SELECT coalesce(json_object_agg(relation::regclass::text, fingerprint), '{}')::text FROM (
        SELECT relation, json_build_object(
            'size', (10 * ln(1 + coalesce(sum(rows), 0)))::bigint,
            'analyses', sum(pg_stat_get_analyze_count(store) + pg_stat_get_autoanalyze_count(store))) AS fingerprint
        FROM howdah.stores(ARRAY(SELECT relation FROM howdah.tables), true) GROUP BY relation) surveyed;
END;

-- One table's rows of pg_stats, with about 20 bounds of each histogram.
CREATE FUNCTION howdah.samples(store oid) RETURNS TABLE (name name, sample json) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT a.attname, json_build_object(
        'rows', c.reltuples, 'width', s.avg_width, 'null_fraction', s.null_frac, 'has_positions', has_positions,
        -- PostgreSQL's own guess for a type without equality is 200.
        'distinct', CASE WHEN s.n_distinct < 0 THEN -s.n_distinct * c.reltuples
                         WHEN s.n_distinct = 0 AND s.null_frac < 1 THEN 200 ELSE s.n_distinct END,
        'common', coalesce(CASE WHEN is_plain THEN (s.most_common_vals::text::text[])[:100] END, '{}'),
        'shares', coalesce(CASE WHEN is_plain THEN s.most_common_freqs[:100] END, '{}'),
        'histogram', ARRAY(
            SELECT bounds[1 + part * (cardinality(bounds) - 1) / 20]
            FROM (SELECT s.histogram_bounds::text::text[] WHERE has_positions OFFSET 0) histogram (bounds),
                 generate_series(0, 20) part
            WHERE bounds IS NOT NULL))
    FROM pg_class c
    JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_attribute a ON a.attrelid = c.oid
    JOIN pg_type t ON t.oid = a.atttypid
    CROSS JOIN LATERAL (
        SELECT * FROM pg_stats WHERE (schemaname, tablename, attname) = (n.nspname, c.relname, a.attname)
                                 AND NOT inherited OFFSET 0) s
    CROSS JOIN LATERAL (SELECT t.typcategory IN ('N', 'D'),
                               t.typcategory IN ('N', 'D', 'B', 'E', 'S') AND s.avg_width <= 64) kind (has_positions, is_plain)
    WHERE c.oid = store;
END $$;

-- Each named table's rows in this group, and the statistics of up to 16 of its shards, which are evenly spread.
CREATE FUNCTION howdah.measure(key text, names text[], may_have_grown boolean) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = 100 SET jit = off
SET TimeZone = UTC AS $$
BEGIN
    PERFORM howdah.check_key(key);
    RETURN array_to_json(ARRAY(
        SELECT json_build_object(
            'name', given, 'id', t.relation::bigint, 'is_reference', t.key IS NULL,
            'key', (SELECT attname FROM pg_attribute
                    WHERE (attrelid, attnum) = (t.relation, t.key) AND NOT howdah.is_appended(t.relation)),
            'numbers', (SELECT coalesce(json_object_agg(attname, attnum), '{}') FROM pg_attribute
                        WHERE attrelid = t.relation AND attnum > 0 AND NOT attisdropped),
            'rows', coalesce(own.rows, 0),
            'samples', (
                SELECT coalesce(json_object_agg(name, samples), '{}') FROM (
                    SELECT name, json_agg(sample) AS samples
                    FROM (SELECT DISTINCT own.stores[1 + part * (cardinality(own.stores) - 1) / 15]
                          FROM generate_series(0, 15) part) chosen (store), howdah.samples(store)
                    GROUP BY name) columns))
        FROM unnest(names) given JOIN howdah.tables t ON t.relation = howdah.find(given),
        LATERAL (SELECT sum(rows) AS rows, array_agg(store ORDER BY id) FILTER (WHERE rows > 0) AS stores
                 FROM howdah.stores(ARRAY[t.relation], may_have_grown)) own));
END $$;
CALL howdah.make_exact('howdah.measure');

-- Keeps, for this transaction, those of the catalog's statistics that pg_stats would show to the caller.
CREATE FUNCTION howdah.provide_statistics(topic text, statistics jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.provide(topic, coalesce(jsonb_agg(item), '[]'))
    FROM jsonb_array_elements(statistics) item, jsonb_to_record(item) s (relation oid, number int2)
    JOIN pg_class c ON c.oid = s.relation
    WHERE number IS NULL OR has_column_privilege(c.oid, number, 'SELECT') AND NOT row_security_active(c.oid);
END $$;

CREATE FUNCTION howdah.provided_statistics() RETURNS TABLE (
    relation oid, number int2, rows float8, width float8, nulls float8, "values" float8, common text[], shares real[],
    quantiles float8[]
) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT * FROM jsonb_to_recordset(CASE WHEN EXISTS (SELECT FROM howdah.tables) THEN howdah.provided('statistics') END)
        AS (relation oid, number int2, rows float8, width float8, nulls float8, "values" float8, common text[], shares real[],
            quantiles float8[]);
END;

CREATE VIEW pg_catalog.howdah_statistics AS
SELECT s.relation::regclass AS table_name, a.attname AS column_name, s.rows::bigint AS row_count,
       s.width::real AS average_width, s.nulls::real AS null_fraction, s.values::bigint AS distinct_values
FROM howdah.provided_statistics() s LEFT JOIN pg_attribute a ON (a.attrelid, a.attnum) = (s.relation, s.number)
ORDER BY s.relation::regclass::text, s.number NULLS FIRST;

GRANT SELECT ON pg_catalog.howdah_statistics TO PUBLIC;

-- Whether texts can be read as values of a type. They may have been measured before the column's type changed.
CREATE FUNCTION howdah.are_values(texts text[], type oid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN texts <> '{}' AND pg_catalog.array_in(texts::text::cstring, type, -1) IS NOT NULL;
EXCEPTION WHEN data_exception OR integrity_constraint_violation THEN
    RETURN false;
END $$;

-- The values of a type that stand at these positions, where each is a number or the seconds since 1970.
CREATE FUNCTION howdah.values_at(positions float8[], type oid) RETURNS text[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT CASE WHEN typcategory = 'D' THEN (to_timestamp(place) AT TIME ZONE 'UTC')::text || '+00'
                         WHEN type IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype) THEN place::numeric(40)::text
                         ELSE place::text END
             FROM unnest(positions) WITH ORDINALITY p (place, n), pg_type WHERE oid = type ORDER BY n);

-- The rows of pg_stats for distributed tables. As there, a count of values that grows with the table is a negative share.
CREATE FUNCTION howdah.column_statistics() RETURNS TABLE (
    schemaname name, tablename name, attname name, inherited boolean, null_frac real, avg_width int, n_distinct real,
    most_common_vals text, type oid, most_common_freqs real[], histogram_bounds text
) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT n.nspname, c.relname, a.attname, c.relkind = 'p', s.nulls, s.width,
           CASE WHEN s.values > 0.1 * s.rows THEN -least(s.values / greatest(s.rows, 1), 1) ELSE s.values END,
           CASE WHEN has_values THEN s.common::text END, a.atttypid, CASE WHEN has_values THEN s.shares END,
           -- PostgreSQL makes none for a column of so few values that all can be common.
           CASE WHEN s.values > current_setting('default_statistics_target')::int AND howdah.are_values(bounds, a.atttypid) THEN bounds::text END
    FROM howdah.provided_statistics() s JOIN pg_attribute a ON (a.attrelid, a.attnum) = (s.relation, s.number)
    JOIN pg_class c ON c.oid = s.relation JOIN pg_namespace n ON n.oid = c.relnamespace,
    howdah.are_values(s.common, a.atttypid) has_values, howdah.values_at(s.quantiles, a.atttypid) bounds
    WHERE howdah.is_distributed(s.relation) AND NOT a.attisdropped;
END;
