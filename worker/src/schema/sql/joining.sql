-- Lets a worker group join a running cluster.

-- The lock that keeps the set of groups as it is. It must span all databases, so it is one on a shared catalog, which
-- nothing else writes since tablespaces are refused. Any role may take it, as any role can run DDL that does.
CREATE FUNCTION howdah.hold_groups(changes_schema boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    LOOP
        BEGIN
            IF changes_schema THEN
                LOCK pg_tablespace IN ROW EXCLUSIVE MODE;
            ELSE
                LOCK pg_tablespace IN ROW SHARE MODE;
            END IF;
            RETURN;
        EXCEPTION WHEN deadlock_detected THEN
            -- The other side is howdah.exclude, which soon gives up.
            PERFORM pg_sleep(0.02);
        END;
    END LOOP;
END $$;

-- Waits out the transactions that change the schema, and perhaps those that write reference tables, and keeps new ones
-- waiting. They queue behind this meanwhile, so it gives up after `patience` milliseconds.
CREATE FUNCTION howdah.exclude(also_writes boolean, patience int) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = 0 AS $$
BEGIN
    PERFORM set_config('lock_timeout', patience::text, true);
    IF also_writes THEN
        LOCK pg_tablespace IN EXCLUSIVE MODE;
    ELSE
        LOCK pg_tablespace IN SHARE ROW EXCLUSIVE MODE;
    END IF;
    RETURN true;
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    RETURN false;
END $$;

-- What a joining group needs besides pg_dump's account of the home group's schema. `hidden` lists what it must leave out
-- of that, by catalog and object id.
CREATE FUNCTION howdah.describe_for_joining() RETURNS jsonb LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN jsonb_build_object(
        'hidden', ARRAY(SELECT 'pg_event_trigger'::regclass::oid || ' ' || oid FROM pg_event_trigger
                        UNION ALL
                        SELECT 'pg_trigger'::regclass::oid || ' ' || id FROM howdah.hidden_triggers()
                        WHERE howdah.shard_id_of(relation) IS NULL),
        'references', ARRAY(SELECT relation::regclass::text FROM howdah.tables JOIN pg_class c ON c.oid = relation
                            WHERE key IS NULL AND relkind = 'r' ORDER BY 1),
        'tables', ARRAY(SELECT jsonb_build_object('name', relation::regclass::text, 'record', t,
                                                  'column', howdah.column_list(relation, ARRAY[key], '%s'))
                        FROM howdah.tables t),
        'schemas', (SELECT jsonb_object_agg(namespace::regnamespace, colocation) FROM howdah.schemas),
        'extensions', (SELECT jsonb_object_agg(extname, extowner::regrole) FROM pg_extension),
        'versions', ARRAY(SELECT jsonb_build_object('object', tableoid || ' ' || oid, 'name', extname,
                                                    'schema', extnamespace::regnamespace, 'version', extversion)
                          FROM pg_extension),
        'disabled', ARRAY(SELECT jsonb_build_object('name', tgrelid::regclass::text, 'key', conname, 'function', tgfoid)
                          FROM pg_trigger JOIN pg_constraint c ON c.oid = tgconstraint
                          WHERE tgisinternal AND tgenabled = 'D' AND howdah.is_distributed(tgrelid)),
        'indexes', ARRAY(SELECT jsonb_build_object('id', g.id, 'name', g.index::regclass::text,
                                                   'path', substring(p.proconfig[1] FROM '^search_path=pg_catalog, (.*), pg_temp$'))
                         FROM howdah.tables t, howdah.global_indexes(t.relation) g, pg_proc p
                         WHERE p.oid = to_regproc(howdah.index_part('entry', g.id))),
        'code', howdah.code_to_install());
END $$;

-- Makes a restored schema what it is in any group but home. The transaction must have had its id since before the restore,
-- so that howdah.adapt_code takes every object for new.
CREATE FUNCTION howdah.adopt_schema(records jsonb) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    cluster_key text := (SELECT i.cluster_key FROM howdah.installation i);
BEGIN
    PERFORM howdah.create_citus_extension(true) WHERE records -> 'extensions' ? 'citus';
    UPDATE pg_extension SET extowner = (records -> 'extensions' ->> extname)::regrole WHERE records -> 'extensions' ? extname;
    INSERT INTO howdah.tables
    SELECT adopted.*
    FROM jsonb_to_recordset(records -> 'tables') r (name text, record jsonb, "column" name)
    JOIN pg_class c ON c.oid = howdah.find(r.name)
    LEFT JOIN pg_attribute a ON (a.attrelid, a.attname) = (c.oid, r.column),
    jsonb_populate_record(NULL::howdah.tables, r.record || jsonb_strip_nulls(
        jsonb_build_object('relation', c.oid, 'columns', c.relnatts, 'key', a.attnum))) adopted;
    INSERT INTO howdah.schemas
    SELECT name::regnamespace, colocation::bigint FROM jsonb_each_text(nullif(records -> 'schemas', 'null')) s (name, colocation);
    PERFORM howdah.adapt_code(cluster_key);

    PERFORM howdah.set_mode(cluster_key, 'reconcile');
    PERFORM howdah.execute(ARRAY(
        SELECT format('ALTER TABLE ONLY %s DISABLE TRIGGER %I', tgrelid::regclass, tgname)
        FROM jsonb_to_recordset(records -> 'disabled') d (name text, key name, function oid)
        JOIN pg_trigger ON (tgrelid, tgfoid) = (howdah.find(d.name), d.function)
        JOIN pg_constraint c ON (c.oid, c.conname) = (tgconstraint, d.key)));
    PERFORM howdah.protect(cluster_key, relation) FROM unnest(ARRAY(
        SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p', 'm', 'f', 'S') AND relpersistence <> 't'
                                   AND NOT howdah.is_hidden(relnamespace::regnamespace::text))) relation;
    -- An extension's script may have filled one.
    PERFORM howdah.empty(cluster_key, name) FROM jsonb_array_elements_text(records -> 'references') name
    WHERE pg_relation_size(howdah.find(name)) > 0;
    PERFORM howdah.build_global_index(cluster_key, id, name, coalesce(path, ''))
    FROM jsonb_to_recordset(records -> 'indexes') i (id bigint, name text, path text);
    PERFORM howdah.install_code(cluster_key, records -> 'code');
END $$;

-- A reference table is copied in ranges of the home group's pages, while it is being written. A range whose fingerprint is
-- the same later has the same rows, so catching up costs one scan and the changed ranges.
--
-- This returns, in one snapshot, a row with no line for each range that differs from what is `known`, and then their rows.
CREATE FUNCTION howdah.changed_rows(name text, known jsonb) RETURNS TABLE (range bigint, fingerprint text, line text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET row_security = off SET enable_seqscan = off SET jit = off
SET lock_timeout = 800 SET TimeZone = 'UTC' SET bytea_output = hex AS $$
DECLARE
    pages constant int := 8;
BEGIN
    FOR range, fingerprint IN EXECUTE format($sql$
        SELECT range, present.fingerprint
        FROM (SELECT (ctid::text::point)[0]::bigint / $2 AS range,
                     concat_ws(' ', pg_relation_filenode(%1$L), count(*), sum(hashtidextended(ctid, xmin::text::bigint))) AS fingerprint
              FROM ONLY %1$s GROUP BY 1) present
        FULL JOIN (SELECT key::bigint AS range, value AS fingerprint FROM jsonb_each_text($1)) known USING (range)
        WHERE present.fingerprint IS DISTINCT FROM known.fingerprint$sql$, howdah.find(name)::regclass) USING known, pages
    LOOP
        RETURN NEXT;
        RETURN QUERY EXECUTE format('SELECT $1, NULL::text, concat(ROW(t.*)) FROM ONLY %s t WHERE t.ctid >= $2 AND t.ctid < $3', name)
        USING range, format('(%s,0)', range * pages)::tid, format('(%s,0)', (range + 1) * pages)::tid;
    END LOOP;
END $$;
CALL howdah.make_exact('howdah.changed_rows');

-- What a joining group has been given by howdah.changed_rows.
CREATE TABLE howdah.copied_rows (relation oid NOT NULL, range bigint NOT NULL, fingerprint text, line text COLLATE "C");
CREATE INDEX ON howdah.copied_rows (relation, range);
CREATE INDEX ON howdah.copied_rows (relation) WHERE fingerprint IS NOT NULL;
-- Its next result, within one transaction.
CREATE UNLOGGED TABLE howdah.arriving_rows (range bigint NOT NULL, fingerprint text, line text COLLATE "C");

CREATE FUNCTION howdah.known_ranges(name text) RETURNS jsonb LANGUAGE sql STABLE
RETURN (SELECT coalesce(jsonb_object_agg(range, fingerprint), '{}') FROM howdah.copied_rows
        WHERE relation = howdah.find(name) AND fingerprint IS NOT NULL);

CREATE FUNCTION howdah.apply_arriving_rows(name text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET bytea_output = hex SET jit = off AS $$
DECLARE
    cluster_key text := (SELECT i.cluster_key FROM howdah.installation i);
    target oid := howdah.find(name);
    checks int2 := (SELECT relchecks FROM pg_class WHERE oid = target);
    ranges bigint[] := ARRAY(SELECT range FROM howdah.arriving_rows WHERE line IS NULL);
    run record;
BEGIN
    IF ranges = '{}' THEN
        RETURN;
    END IF;
    -- Home may have rows that are older than a check, or that it passed at another time.
    UPDATE pg_class SET relchecks = 0 WHERE oid = target AND checks > 0;
    FOR run IN
        WITH lines AS (
            SELECT line, sum(copies) AS copies
            FROM (SELECT line, 1 FROM howdah.arriving_rows
                  UNION ALL
                  SELECT line, -1 FROM howdah.copied_rows WHERE relation = target AND range = ANY (ranges)) both_sides (line, copies)
            WHERE line IS NOT NULL GROUP BY line
        ), batched AS (
            SELECT line, copies > 0 AS is_new, sum(octet_length(line)) OVER (ROWS UNBOUNDED PRECEDING) >> 22 AS batch
            FROM lines, generate_series(1, abs(copies))
        )
        SELECT is_new, array_agg(line)::text AS rows FROM batched GROUP BY is_new, batch ORDER BY is_new
    LOOP
        PERFORM howdah.apply_changes(cluster_key, json_build_array(
            json_build_object('name', name, CASE WHEN run.is_new THEN 'new_rows' ELSE 'old_rows' END, run.rows)));
    END LOOP;
    UPDATE pg_class SET relchecks = checks WHERE oid = target AND checks > 0;
    DELETE FROM howdah.copied_rows WHERE relation = target AND range = ANY (ranges);
    WITH arrived AS (DELETE FROM howdah.arriving_rows RETURNING *) INSERT INTO howdah.copied_rows SELECT target, * FROM arrived;
END $$;
