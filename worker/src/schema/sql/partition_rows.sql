-- Finds the rows of a partitioned shard again. One is known by its tableoid followed by its ctid.

CREATE FUNCTION howdah.places_of(row_ids text[]) RETURNS tid[] LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN ARRAY(SELECT ltrim(row_id, '0123456789')::tid FROM unnest(row_ids) row_id);

-- howdah.take_rows for a partitioned shard.
CREATE FUNCTION howdah.take_rows(shard_schema name, table_name name, leaving text[]) RETURNS SETOF howdah.departures
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT taken.*
    FROM (SELECT split_part(row_id, '(', 1)::oid, array_agg(row_id) FROM unnest(leaving) row_id GROUP BY 1) g (store, row_ids)
    JOIN pg_class c ON c.oid = g.store JOIN pg_namespace n ON n.oid = c.relnamespace,
    howdah.take_rows(n.nspname, c.relname, howdah.places_of(g.row_ids)) taken;
END $$;

-- A departure from a partition is one from its ancestors too. Their statements cannot find the row again, so they fail.
CREATE FUNCTION howdah.ancestral_departures(store oid) RETURNS SETOF howdah.departures LANGUAGE sql BEGIN ATOMIC
    SELECT c.reltype, s.shard, '{"(4294967294,1)"}'::tid[], pg_current_xact_id()
    FROM pg_partition_ancestors(store) ancestor JOIN howdah.shards s ON s.shard = ancestor AND s.shard <> store
    JOIN pg_class c ON c.oid = s.relation;
END;
