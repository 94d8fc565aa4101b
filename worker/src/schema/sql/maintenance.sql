-- Look-ups for the commands that name shards directly: TRUNCATE, LOCK, VACUUM and concurrent index builds.

-- This group's shards of the named tables, or those shards' indexes of the given names. Outside home, the copy of a
-- reference table stands for its shard.
CREATE FUNCTION howdah.counterparts(names text[]) RETURNS TABLE (schema name, name name)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT n.nspname, c.relname
    FROM unnest(names) WITH ORDINALITY given (name, position)
    JOIN pg_class named ON named.oid = howdah.find(given.name)
    JOIN howdah.tables t ON t.relation = howdah.relation_of('pg_class', named.oid)
    LEFT JOIN howdah.held_shards() s USING (relation)
    JOIN pg_namespace n ON n.oid = (SELECT relnamespace FROM pg_class WHERE oid = coalesce(s.shard, t.relation))
    JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, named.relname)
    WHERE s.shard IS NOT NULL OR t.key IS NULL AND NOT howdah.is_home()
    ORDER BY given.position, s.id;
END $$;

-- The same, as a command lists them. NULL if there are none.
CREATE FUNCTION howdah.counterpart_list(names text[]) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT string_agg(format('%I.%I', schema, name), ', ') FROM howdah.counterparts(names));

-- The distributed and reference tables among some relations and below those that are views. NULL if there are none.
CREATE FUNCTION howdah.lockable_tables(relations regclass[]) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT array_agg(t.relation::regclass::text ORDER BY place, t.relation)
            FROM unnest(relations) WITH ORDINALITY named (id, place) JOIN pg_class c ON c.oid = named.id
            JOIN howdah.tables t ON t.relation = ANY (CASE c.relkind WHEN 'v' THEN howdah.reached(c.oid, false) ELSE ARRAY[c.oid] END));
END $$;

CREATE FUNCTION howdah.placed_tables_in(schema name) RETURNS regclass[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT relation::regclass FROM howdah.tables JOIN pg_class c ON c.oid = relation
             JOIN pg_namespace n ON n.oid = c.relnamespace WHERE n.nspname = schema);

CREATE FUNCTION howdah.with_all_partitions(relations regclass[]) RETURNS regclass[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT DISTINCT member::regclass FROM unnest(relations) relation, howdah.with_partitions(relation) member);

-- The leaves of a partitioned table or index, each with its table, and then a row of NULLs. No row for anything else.
CREATE FUNCTION howdah.name_leaves(relation regclass) RETURNS TABLE (schema name, name name, table_name text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (SELECT relkind IN ('p', 'I') FROM pg_class WHERE oid = relation) THEN
        PERFORM howdah.check_owner(relation);
        RETURN QUERY
        SELECT n.nspname, c.relname, howdah.name_of(howdah.relation_of('pg_class', c.oid))
        FROM howdah.with_partitions(relation) member JOIN pg_class c ON c.oid = member AND c.relkind IN ('r', 'i')
        JOIN pg_namespace n ON n.oid = c.relnamespace;
        RETURN NEXT;
    END IF;
END $$;

-- The tables that TRUNCATE … CASCADE empties.
CREATE FUNCTION howdah.with_referrers(relations regclass[]) RETURNS regclass[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp BEGIN ATOMIC
    WITH RECURSIVE reached (relation) AS (
        SELECT unnest(howdah.with_all_partitions(relations))::oid
        UNION
        SELECT c.conrelid FROM reached, howdah.foreign_keys(reached.relation) c WHERE c.confrelid = reached.relation
    )
    SELECT array_agg(relation::regclass) FROM reached WHERE relation IS NOT NULL;
END;

-- Tries CREATE INDEX on the empty shell and takes it back. That gives PostgreSQL's own errors and its choice of name.
-- The results are NULL if IF NOT EXISTS found the index, or if the table is partitioned, which PostgreSQL refuses.
CREATE FUNCTION howdah.try_index(key text, table_name text, statement text, path text, OUT name text,
                                 OUT definition text, OUT is_global boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    shell oid := howdah.find(table_name);
    known oid[];
BEGIN
    PERFORM howdah.set_mode(key, 'reconcile'), howdah.check_owner(shell);
    IF howdah.is_partitioned(shell) THEN
        RAISE SQLSTATE 'HD002';
    END IF;
    EXECUTE format('LOCK TABLE %s IN SHARE UPDATE EXCLUSIVE MODE', table_name);
    known := ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = shell);
    PERFORM set_config('search_path', path, true);
    EXECUTE statement;
    PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
    PERFORM howdah.check_table(shell);
    SELECT howdah.name_of(indexrelid), pg_get_indexdef(indexrelid), indisunique AND NOT howdah.is_keyed(i, t.key)
    INTO name, definition, is_global
    FROM pg_index i JOIN howdah.tables t ON t.relation = indrelid WHERE indrelid = shell AND indexrelid <> ALL (known);
    RAISE SQLSTATE 'HD002';
EXCEPTION WHEN SQLSTATE 'HD002' THEN
    RETURN;
END $$;
CALL howdah.make_exact('howdah.try_index');

-- The statements that build and drop an index concurrently on each of this group's shards and, outside home, its shell.
-- The index of a shell or shard that has the name already is the remains of an attempt that was cut short.
CREATE FUNCTION howdah.index_builds(table_name text, name text, definition text, only_missing boolean)
RETURNS TABLE (build text, undo text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT howdah.replace_first(howdah.replace_first(definition, ' INDEX ', ' INDEX CONCURRENTLY '),
                                format(' ON %s ', table_name), format(' ON %s ', c.oid::regclass)),
           format('DROP INDEX CONCURRENTLY IF EXISTS %s.%I', c.relnamespace::regnamespace, name)
    FROM (SELECT shard, id FROM howdah.shards WHERE relation = howdah.find(table_name)
          UNION ALL
          SELECT howdah.find(table_name), NULL WHERE NOT howdah.is_home()) s
    JOIN pg_class c ON c.oid = s.shard
    WHERE NOT (only_missing AND EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND howdah.name_of(indexrelid) = name))
    ORDER BY s.id;
END $$;

CREATE FUNCTION howdah.bytes_here(table_name text) RETURNS bigint LANGUAGE sql SET search_path = pg_catalog, pg_temp
RETURN (SELECT coalesce(sum(pg_relation_size(shard)), 0) FROM howdah.shards WHERE relation = howdah.find(table_name));

CREATE FUNCTION howdah.adopt_indexes(key text, table_name text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key);
    PERFORM howdah.tie_parts(howdah.find(table_name));
END $$;
