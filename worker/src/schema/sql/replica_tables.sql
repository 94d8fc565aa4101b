-- Makes a replica's tables, and writes them. `replicas.sql` has the terms.

-- Runs a statement that may call a user's code with that user's rights, and leaves that code no way to run later.
CREATE FUNCTION howdah.run_as(owner regrole, shell oid, statement text, one text[], other text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    runner text := format('pg_temp.howdah_as_%s', owner::oid);
    signature text := runner || '(text, text[], text[])';
    former_mode text := howdah.mode();
BEGIN
    IF NOT EXISTS (SELECT FROM pg_proc WHERE oid = to_regprocedure(signature) AND prosecdef AND proowner = owner) THEN
        PERFORM howdah.switch_mode('reconcile');
        EXECUTE format($sql$CREATE FUNCTION %1$s RETURNS void LANGUAGE plpgsql SECURITY DEFINER
                            AS 'BEGIN EXECUTE $1 USING $2, $3; END'; ALTER FUNCTION %1$s OWNER TO %2$s$sql$, signature, owner);
        PERFORM howdah.revoke_all('FUNCTION ' || signature, proacl, proowner) FROM pg_proc WHERE oid = signature::regprocedure;
        PERFORM howdah.switch_mode(former_mode);
    END IF;
    PERFORM set_config('search_path', howdah.likely_path(shell), true);
    EXECUTE format('SELECT %s($1, $2, $3)', runner) USING statement, one, other;
    PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
    EXECUTE 'CLOSE ALL';
    IF EXISTS (SELECT FROM pg_trigger t
               WHERE tgdeferrable AND tgenabled IN ('A', 'R') AND NOT howdah.is_own_function(tgfoid)
                 AND CASE WHEN howdah.shard_id_of(tgrelid) IS NULL THEN EXISTS (
                     SELECT FROM pg_locks WHERE (relation, pid, mode) = (t.tgrelid, pg_backend_pid(), 'RowExclusiveLock')) END) THEN
        RAISE insufficient_privilege USING MESSAGE = 'an expression of the table has written another table';
    END IF;
END $$;

-- Where the functions in a table's expressions are likely to look for the names in their bodies.
CREATE FUNCTION howdah.likely_path(shell oid) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT format('pg_catalog, %s, public, pg_temp', relnamespace::regnamespace) FROM pg_class WHERE oid = shell);

-- All but the foreign keys, as howdah.distribute and howdah.reconcile make them.
CREATE FUNCTION howdah.shape_replica(key text, shell oid, namespace oid, shards jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    path text := howdah.likely_path(shell);
BEGIN
    PERFORM howdah.make_shards(key, shell, namespace, shards, path);
    PERFORM howdah.reconcile_parts(shell, path);
END $$;

-- A reference table's triggers act on the tables that refer to it. They must not act on rows that are behind the times.
CREATE FUNCTION howdah.switch_reference_triggers(own bigint, verb text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.execute(howdah.alter_table(tgrelid, array_agg(format('%s TRIGGER %I', verb, tgname))))
    FROM pg_trigger JOIN howdah.stores ON shard = tgconstrrelid AND replica = own
    WHERE howdah.is_reference(tgrelid) GROUP BY tgrelid ORDER BY tgrelid;
END $$;

-- `tables` is what howdah.begin_feed returned at the source.
CREATE FUNCTION howdah.build_replica(wanted jsonb, tables jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key text := (SELECT cluster_key FROM howdah.installation);
    own bigint := wanted ->> 'id';
    own_colocation bigint := wanted ->> 'colocation';
    own_entries int8multirange := wanted ->> 'entries';
    shards jsonb := (SELECT jsonb_agg(p || jsonb_build_object('id', p -> 'copy')) FROM jsonb_array_elements(wanted -> 'pieces') p);
    shells oid[];
    namespaces oid[];
BEGIN
    PERFORM howdah.begin_sync_change();
    PERFORM howdah.drop_replica(id) FROM howdah.replicas
    WHERE id = own OR id > 0 AND colocation = own_colocation AND entries && own_entries;
    UPDATE howdah.replicas SET entries = entries - own_entries WHERE colocation = own_colocation AND entries && own_entries;
    INSERT INTO howdah.replicas
    VALUES (own, own_colocation, ARRAY(SELECT format('howdah_shard_%s_', s ->> 'id') FROM jsonb_array_elements(shards) s),
            own_entries, wanted, tables);
    PERFORM howdah.register_briefly(wanted) WHERE wanted ? 'plan';
    SELECT array_agg(howdah.find(name)), array_agg(namespace) INTO shells, namespaces
    FROM jsonb_to_recordset(tables) t (name text, namespace oid, is_entries boolean) WHERE NOT is_entries;

    PERFORM set_config('howdah.replica', format('%s:%s', own, howdah.signature(key, 'replica ' || own)), true);
    PERFORM howdah.run_as(relowner, oid, 'SELECT howdah.shape_replica($1[1], $1[2]::oid, $1[3]::oid, $1[4]::jsonb)',
                          ARRAY[key, oid::text, namespace::text, shards::text], NULL)
    FROM unnest(shells, namespaces) WITH ORDINALITY t (shell, namespace, n) JOIN pg_class ON oid = shell ORDER BY n;
    PERFORM howdah.reconcile_indexes(shells, NULL);
    -- A table that is being distributed may refer to shards that are not in the replica. It gets its keys at the cut-over.
    PERFORM howdah.reconcile_foreign_keys(shells, NULL) WHERE NOT wanted ? 'plan';
    PERFORM howdah.secure_shards(key, unnest(shells), true);
    PERFORM set_config('howdah.replica', '', true);

    PERFORM howdah.unregister(wanted) WHERE wanted ? 'plan';
    PERFORM howdah.switch_reference_triggers(own, 'DISABLE');
    PERFORM howdah.execute(ARRAY[format('CREATE INDEX howdah_sync_%s ON %s (hashtext(howdah.line_of(ROW(%s)) COLLATE "C"))',
                                        store::oid, store, howdah.column_list(store, howdah.stored_columns(store), '%I'))])
    FROM howdah.replica_tables(own) WHERE index IS NULL AND NOT is_entries AND NOT is_unlogged;
    UPDATE howdah.last_replica SET id = own;
END $$;

-- The tables that a replica's rows go to. Entries go to the group's own table of them.
CREATE FUNCTION howdah.replica_tables(own bigint)
RETURNS TABLE (name text, piece int, store regclass, index oid, is_entries boolean, is_unlogged boolean, filter text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT t.name, p.n::int - 1, c.oid::regclass,
           (SELECT indexrelid FROM pg_index WHERE indrelid = c.oid AND howdah.name_of(indexrelid) = t.index),
           t.is_entries, t.is_unlogged, howdah.row_filter(r.wanted, item, jsonb_build_array(p.piece))
    FROM howdah.replicas r, jsonb_array_elements(r.tables) WITH ORDINALITY items (item, place),
         jsonb_to_record(item) t (name text, index text, has_rows boolean, is_unlogged boolean, is_entries boolean),
         jsonb_array_elements(r.wanted -> 'pieces') WITH ORDINALITY p (piece, n), howdah.find(t.name) named,
         coalesce((SELECT shard FROM howdah.stores WHERE (relation, replica, id) = (named, own, (p.piece ->> 'copy')::bigint)),
                  CASE WHEN t.is_entries AND p.n = 1 THEN named END) c (oid)
    WHERE r.id = own AND t.has_rows AND c.oid IS NOT NULL ORDER BY place, p.n;
END $$;

-- Whether storing a row can run a user's code, with the table's indexes, checks and triggers left aside.
CREATE FUNCTION howdah.has_users_code(store oid) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
               WHERE attrelid = store AND attnum > 0
                 AND (attgenerated <> '' OR t.oid >= 16384 AND (t.typtype NOT IN ('b', 'e') OR t.typelem <> 0)))
    OR EXISTS (SELECT FROM pg_partition_ancestors(store) a JOIN pg_partitioned_table ON partrelid = a.relid
               WHERE partexprs IS NOT NULL);

-- The statement that removes the rows in $1 and then adds those in $2. Each row is the text of an array of its values.
-- Two more follow those of an added row: the number of a removed row, and a digit for each value, 1 if it is that row's.
CREATE FUNCTION howdah.applying_statement(store regclass, index oid, is_entries boolean, filter text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    count int := cardinality(howdah.stored_columns(store));
    old_rows text := '(SELECT r::text[], n FROM unnest($1) WITH ORDINALITY u (r, n) OFFSET 0) o (v, n)';
    stored_line text := format('howdah.line_of(ROW(%s)) COLLATE "C"', howdah.column_list(store, howdah.stored_columns(store), 't.%I'));
    removal text;
    added text;
BEGIN
    WITH c AS (
        SELECT attnum, attname, attlen = -1 AND index IS NOT NULL AS may_stay, n,
               format('v[%s]::%s', n, format_type(atttypid, atttypmod)) AS value
        FROM (SELECT *, row_number() OVER (ORDER BY attnum) AS n FROM pg_attribute
              WHERE attrelid = store AND attnum = ANY (howdah.stored_columns(store))) a)
    SELECT CASE WHEN index IS NULL THEN format(
               'DELETE FROM ONLY %1$s WHERE ctid = ANY (ARRAY(
                    SELECT found.ctid
                    FROM (SELECT howdah.line_of(ROW(%s)) COLLATE "C", count(*), min(v[1]) FROM %s GROUP BY 1) o (line, rows, first),
                         LATERAL (SELECT t.ctid FROM ONLY %1$s t WHERE %4$s AND %s = o.line LIMIT o.rows) found))
                RETURNING NULL::bigint AS n',
               store, string_agg(value, ', ' ORDER BY n), old_rows,
               -- The source's table and this one also hold the entries of other shards.
               CASE WHEN is_entries THEN 't.hash = o.first::int AND ' || filter
                    ELSE format('hashtext(%s) = hashtext(o.line)', stored_line) END,
               stored_line)
           ELSE format('DELETE FROM ONLY %s t USING %s WHERE %s RETURNING o.n%s', store, old_rows,
               (SELECT string_agg(format(k.equality, format('t.%I', c.attname), c.value), ' AND ')
                FROM pg_index i, howdah.index_keys(i) k, c WHERE i.indexrelid = index AND k.expression = quote_ident(c.attname)),
               string_agg(format(', t.%I AS c%s', attname, n), '') FILTER (WHERE may_stay)) END,
           string_agg(format('%s AS %I', CASE WHEN may_stay THEN format(
               'CASE WHEN substr(v[%s], %s, 1) = ''1'' THEN gone.c%2$s ELSE %s END', count + 2, n, value) ELSE value END,
               attname), ', ' ORDER BY n)
    INTO removal, added FROM c;
    -- Counting the removed rows makes them go first.
    RETURN format('WITH gone AS (%s)
                   INSERT INTO %s (%s) SELECT * FROM (
                       SELECT %s FROM (SELECT r::text[] FROM unnest($2) r OFFSET 0) a (v) LEFT JOIN gone ON gone.n = v[%s]::bigint
                       OFFSET 0) added
                   WHERE (SELECT count(*) FROM gone) >= 0 AND %s',
                  removal, store, howdah.column_list(store, howdah.stored_columns(store), '%I'), added, count + 1, filter);
END $$;

-- The worker's `Store`s. COPY cannot run inside a function, so it is used only where it needs no other rights.
CREATE FUNCTION howdah.describe_replica(own bigint) RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_agg(jsonb_build_object(
            'name', name, 'piece', piece, 'id', store::bigint, 'is_unlogged', is_unlogged,
            'columns', ARRAY(SELECT attname FROM pg_attribute
                             WHERE attrelid = store AND attnum = ANY (howdah.stored_columns(store)) ORDER BY attnum),
            'key', ARRAY(SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid
                         WHERE indexrelid = index AND attnum = ANY (indkey[:indnkeyatts - 1])),
            'applying', howdah.applying_statement(store, index, is_entries, filter),
            'is_entries', is_entries,
            'copying', CASE WHEN NOT howdah.has_users_code(store) THEN format('COPY %s FROM STDIN', store) END)), '[]')
        FROM howdah.replica_tables(own));
END $$;

-- Lets a table take any row that the source has, until howdah.shut_store in the same transaction. It returns the former
-- state if it has changed any.
CREATE FUNCTION howdah.open_store(store oid, writer oid) RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    c pg_class := (SELECT c FROM pg_class c WHERE oid = store);
BEGIN
    IF c.relchecks <= (SELECT count(*) FROM pg_constraint WHERE (conrelid, conname) = (store, 'howdah_hash'))
        AND NOT c.relforcerowsecurity AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = store AND tgenabled IN ('A', 'R'))
        AND (SELECT bool_and(has_table_privilege(writer, store, p)) FROM unnest('{SELECT,INSERT,DELETE}'::text[]) p) THEN
        RETURN NULL;
    END IF;
    UPDATE pg_class SET relchecks = 0, relhastriggers = false, relforcerowsecurity = false, relacl = acldefault('r', writer)
    WHERE oid = store;
    RETURN jsonb_build_array(c.relchecks, c.relhastriggers, c.relforcerowsecurity, c.relacl::text);
END $$;

CREATE FUNCTION howdah.shut_store(store oid, former jsonb) RETURNS void LANGUAGE sql STRICT BEGIN ATOMIC
    UPDATE pg_class SET relchecks = (former ->> 0)::int2, relhastriggers = (former ->> 1)::boolean,
                        relforcerowsecurity = (former ->> 2)::boolean, relacl = (former ->> 3)::aclitem[]
    WHERE oid = store;
END;

CREATE FUNCTION howdah.apply_rows(store oid, statement text, removed text[], added text[]) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    shell oid := coalesce((SELECT relation FROM howdah.stores WHERE shard = store),
                          (howdah.index_of_entries(substring(howdah.name_of(store) FROM '^entries_(\d+)$')::bigint)).indrelid);
    writer oid := (SELECT relowner FROM pg_class WHERE oid = CASE WHEN howdah.has_users_code(store) THEN shell ELSE store END);
    former jsonb := howdah.open_store(store, writer);
BEGIN
    PERFORM howdah.run_as(writer, shell, statement, removed, added);
    PERFORM howdah.shut_store(store, former);
END $$;

-- Lets the transaction load frozen rows, which no later reader or vacuum has to write again. It would stop the readers
-- of a replica that has any.
CREATE FUNCTION howdah.renew_stores(own bigint) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.execute(ARRAY['TRUNCATE ' || string_agg(shard::regclass::text, ', ')])
    FROM howdah.stores WHERE replica = own HAVING count(*) > 0;
END $$;

-- Empties a table of a replica and sets its indexes aside, since it is quicker to build them afterwards.
CREATE FUNCTION howdah.begin_load(own bigint, store regclass) RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    former text;
BEGIN
    IF NOT EXISTS (SELECT FROM howdah.stores WHERE shard = store) THEN
        EXECUTE format('DELETE FROM %s WHERE hash::bigint <@ $1', store) USING (SELECT entries FROM howdah.replicas WHERE id = own);
        RETURN NULL;
    END IF;
    former := howdah.open_store(store, session_user::regrole);
    UPDATE pg_index SET indisready = false WHERE indrelid = store;
    EXECUTE format('DELETE FROM ONLY %s', store);
    RETURN former;
END $$;

CREATE FUNCTION howdah.end_load(store regclass, former jsonb) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    shell oid := (SELECT relation FROM howdah.stores WHERE shard = store);
BEGIN
    IF shell IS NOT NULL THEN
        PERFORM howdah.shut_store(store, former), howdah.switch_mode('reconcile');
        PERFORM set_config('search_path', howdah.likely_path(shell), true);
        EXECUTE pg_catalog.format('REINDEX TABLE %1$s; ANALYZE %1$s', store);
        PERFORM howdah.switch_mode(NULL);
    END IF;
END $$;

CREATE FUNCTION howdah.replica_checksums(own bigint) RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
RETURN (SELECT coalesce(jsonb_object_agg(name, total::text), '{}')::text
        FROM (SELECT name, sum(howdah.checksum(store, CASE WHEN is_entries THEN filter ELSE 'true' END))
              FROM howdah.replica_tables(own) WHERE NOT is_unlogged GROUP BY name) sums (name, total));

-- Begins a sync window, and returns the position that the last one recorded. -1 if the replica is gone.
CREATE FUNCTION howdah.open_window(namespace int, own int, timeout text) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM set_config('lock_timeout', timeout, true);
    PERFORM pg_advisory_xact_lock(namespace, own);
    RETURN coalesce((SELECT coalesce(position, 0) FROM howdah.replicas WHERE id = own), -1);
END $$;

CREATE FUNCTION howdah.close_window(own int, reached bigint) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE howdah.replicas SET position = reached WHERE id = own;
    IF NOT FOUND THEN
        RAISE no_data_found USING MESSAGE = 'its tables have been altered';
    END IF;
END $$;
