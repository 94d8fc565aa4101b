-- A sealed shard has known bounds, so reads can skip it.
--
-- Whatever stores a row in it also records a breach, in the same transaction. A read that skips it checks, in its own
-- snapshot, that the seal is there and no breach is. So no write that the read should see can be missed.

-- `bounds` is NULL while they are being measured.
CREATE TABLE howdah.seals (shard oid PRIMARY KEY, version bigint NOT NULL UNIQUE, bounds jsonb);
-- Writers only add to it, so they never wait for each other here.
CREATE TABLE howdah.breaches (shard oid NOT NULL, made_by xid8 NOT NULL DEFAULT pg_current_xact_id());
CREATE INDEX ON howdah.breaches (shard);

CREATE FUNCTION howdah.note_breach() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    -- A fixed snapshot may show the breach of an earlier seal.
    IF NOT EXISTS (SELECT FROM howdah.breaches WHERE shard = TG_RELID
                     AND (made_by = pg_current_xact_id_if_assigned() OR NOT howdah.has_fixed_snapshot())) THEN
        INSERT INTO howdah.breaches VALUES (TG_RELID);
    END IF;
    RETURN NULL;
END $$;

-- For DDL that changes a table's columns.
CREATE FUNCTION howdah.break_seals(shell oid) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A fixed snapshot may not show every seal.
    INSERT INTO howdah.breaches SELECT shard FROM howdah.shards WHERE relation = shell;
END $$;

-- Says which of these seals do not hold, before the statement gives any row. It gives rows only if all do.
CREATE FUNCTION howdah.check_seals(versions bigint[], has_rows boolean) RETURNS boolean
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    broken text := array_to_string(ARRAY(
        SELECT unnest(versions) EXCEPT
        SELECT version FROM howdah.seals s WHERE version = ANY (versions) AND bounds IS NOT NULL
           AND NOT EXISTS (SELECT FROM howdah.breaches b WHERE b.shard = s.shard)), ',');
BEGIN
    RAISE INFO USING ERRCODE = 'HD005', MESSAGE = broken;
    RETURN has_rows AND broken = '';
END $$;

-- Starts or stops watching a shard's writes, if none is under way. Its old seal goes in either case.
CREATE FUNCTION howdah.watch_writes(key text, store regclass, watches boolean) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = 10 AS $$
BEGIN
    PERFORM howdah.check_key(key), howdah.set_mode(key, 'reconcile');
    EXECUTE format('LOCK TABLE %s IN SHARE ROW EXCLUSIVE MODE NOWAIT', store);
    DELETE FROM howdah.seals WHERE shard = store;
    DELETE FROM howdah.breaches WHERE shard = store;
    IF watches THEN
        INSERT INTO howdah.seals VALUES (store, uuid_hash_extended(gen_random_uuid(), 0));
        -- An UPDATE without the key names every shard, and changes rows in few.
        -- A statement that names a partition's parent fires only the partition's row triggers.
        EXECUTE format('CREATE OR REPLACE TRIGGER howdah_inserted AFTER INSERT ON %s FOR EACH %s
                        EXECUTE FUNCTION howdah.note_breach();
                        CREATE OR REPLACE TRIGGER howdah_updated AFTER UPDATE ON %1$s FOR EACH ROW
                        EXECUTE FUNCTION howdah.note_breach()',
                       store, CASE WHEN howdah.parent_of(store) IS NULL THEN 'STATEMENT' ELSE 'ROW' END);
    END IF;
    PERFORM howdah.execute(ARRAY[format('ALTER TABLE %s %s TRIGGER %I', store,
                                        CASE WHEN watches THEN 'ENABLE ALWAYS' ELSE 'DISABLE' END, tgname)])
    FROM pg_trigger WHERE tgrelid = store AND tgfoid = 'howdah.note_breach'::regproc;
    PERFORM howdah.set_mode(key, NULL);
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- For the types that have no min and max.
CREATE FUNCTION howdah.lesser(anyelement, anyelement) RETURNS anyelement LANGUAGE sql IMMUTABLE STRICT
AS 'SELECT least($1, $2)';
CREATE FUNCTION howdah.greater(anyelement, anyelement) RETURNS anyelement LANGUAGE sql IMMUTABLE STRICT
AS 'SELECT greatest($1, $2)';
CREATE AGGREGATE howdah.min(anyelement) (SFUNC = howdah.lesser, STYPE = anyelement);
CREATE AGGREGATE howdah.max(anyelement) (SFUNC = howdah.greater, STYPE = anyelement);

-- The catalog is no place for long values.
CREATE FUNCTION howdah.unless_long(bound text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN octet_length(bound) <= 256 THEN bound END;

-- SQL for a column's entry in a seal. NULL if it has none.
CREATE FUNCTION howdah.bounds_expression(a pg_attribute) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    chain oid[] := howdah.type_chain(a.atttypid);
    base pg_type := (SELECT t FROM pg_type t WHERE oid = chain[cardinality(chain)]);
    ordering json := howdah.ordering(a, base);
    value text := format('%I::%s', a.attname, format_type(base.oid, -1));
    ends text[] := ARRAY['howdah.min(%s)', 'howdah.max(%s)'];
BEGIN
    IF ordering IS NULL THEN
        RETURN NULL;
    ELSIF ordering ->> 'postgis' IS NOT NULL THEN
        ends := ARRAY['CASE WHEN min(%2$s.st_srid(%1$s)) = max(%2$s.st_srid(%1$s))
                       THEN %2$s.st_setsrid(%2$s.st_envelope(%2$s.st_extent(%1$s)), min(%2$s.st_srid(%1$s))) END',
                      'NULL::text'];
    ELSIF base.oid = 'bool'::regtype THEN
        ends := ARRAY['bool_and(%s)', 'bool_or(%s)'];
    ELSIF base.oid = 'uuid'::regtype THEN
        ends := ARRAY['min(%s::text COLLATE "C")', 'max(%s::text COLLATE "C")'];
    ELSIF base.typtype = 'e' OR base.oid = 'varchar'::regtype
        OR to_regprocedure(format('pg_catalog.min(%s)', format_type(base.oid, -1))) IS NOT NULL THEN
        ends := ARRAY['min(%s)', 'max(%s)'];
    END IF;
    RETURN format('jsonb_build_object(%L::text, jsonb_build_object(''has_nulls'', count(%2$I) < count(*),
                       ''has_values'', count(%2$I) > 0, ''low'', howdah.unless_long(howdah.bound_text(%3$s)),
                       ''high'', howdah.unless_long(howdah.bound_text(%4$s))))',
                  ordering ->> 'signature', a.attname, format(ends[1], value, ordering ->> 'postgis'), format(ends[2], value));
END $$;

-- Follows howdah.watch_writes, in a later transaction. Writers go on meanwhile.
CREATE FUNCTION howdah.measure_bounds(key text, store regclass) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = 100 SET jit = off AS $$
DECLARE
    begun bigint := (SELECT version FROM howdah.seals WHERE shard = store AND bounds IS NULL);
    entries jsonb[];
BEGIN
    PERFORM howdah.check_key(key);
    IF begun IS NULL THEN
        RETURN;
    END IF;
    EXECUTE format('LOCK TABLE %s IN ACCESS SHARE MODE', store);
    EXECUTE format('SELECT ARRAY[%s]::jsonb[] FROM %s GROUP BY ()',
                   (SELECT string_agg(howdah.bounds_expression(a), ', ') FROM pg_attribute a
                    WHERE attrelid = store AND attnum > 0 AND NOT attisdropped), store)
    INTO entries;
    UPDATE howdah.seals
    SET bounds = (SELECT coalesce(jsonb_object_agg(e.key, e.value), '{}') FROM unnest(entries) entry, jsonb_each(entry) e)
    WHERE version = begun;
EXCEPTION WHEN lock_not_available THEN
    RETURN;
END $$;

-- The shards that have no seal which holds. Those that are `broken` still watch their writes.
CREATE FUNCTION howdah.unsealed_shards()
RETURNS TABLE (relation oid, store oid, is_broken boolean, writes bigint, rows bigint) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT s.relation, s.shard, is_broken, pg_stat_get_tuples_inserted(s.shard) + pg_stat_get_tuples_updated(s.shard),
           pg_stat_get_live_tuples(s.shard)
    FROM howdah.shards s LEFT JOIN howdah.seals seal USING (shard),
         LATERAL (SELECT seal.shard IS NOT NULL AND EXISTS (SELECT FROM howdah.breaches WHERE shard = s.shard)) b (is_broken)
    WHERE (is_broken OR seal.bounds IS NULL) AND NOT howdah.is_partitioned(s.shard);
END;

-- One of the two steps of sealing, for ANALYZE.
CREATE FUNCTION howdah.seal_tables(key text, names text[], measures boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stores oid[] := ARRAY(SELECT store FROM howdah.unsealed_shards() JOIN pg_class c ON c.oid = relation
                          WHERE relation IN (SELECT howdah.find(unnest(names)))
                            AND pg_has_role(session_user, relowner, 'MEMBER'));
BEGIN
    IF measures THEN
        PERFORM howdah.measure_bounds(key, unnest(stores));
    ELSE
        PERFORM howdah.watch_writes(key, unnest(stores), true);
    END IF;
END $$;

CREATE FUNCTION howdah.forget_dropped_seals() RETURNS void LANGUAGE sql BEGIN ATOMIC
    DELETE FROM howdah.seals s WHERE NOT EXISTS (SELECT FROM howdah.shards WHERE shard = s.shard);
    DELETE FROM howdah.breaches b WHERE NOT EXISTS (SELECT FROM howdah.shards WHERE shard = b.shard);
END;

-- The seals that hold, with the bounds of those that are not `known`.
CREATE FUNCTION howdah.list_seals(known bigint[]) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT coalesce(json_agg(json_build_object(
            'table', t.home_id, 'shard', s.id, 'version', version,
            'columns', CASE WHEN version NOT IN (SELECT unnest(known)) THEN bounds END)), '[]')::text
        FROM howdah.seals JOIN howdah.shards s USING (shard) JOIN howdah.tables t USING (relation)
        WHERE bounds IS NOT NULL AND NOT EXISTS (SELECT FROM howdah.breaches WHERE shard = s.shard));
