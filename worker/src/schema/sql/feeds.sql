-- The source's end of replica sync. `replicas.sql` has the terms.

-- The index by which the log identifies a table's rows, if it has one that a replica can use.
CREATE FUNCTION howdah.identifying_index(c pg_class) RETURNS oid LANGUAGE sql STABLE
RETURN (SELECT indexrelid FROM pg_index
        WHERE indrelid = (c).oid AND indimmediate AND indisvalid AND indkey::int2[] <@ howdah.stored_columns((c).oid)
          AND CASE howdah.own_identity((c).oid, (c).relreplident) WHEN 'i' THEN indisreplident ELSE indisprimary END
          AND NOT indisexclusion);

-- Describes one table of a feed, and makes its log tell enough. Publishing it otherwise would fail its users' updates.
CREATE FUNCTION howdah.prepare_store(wanted jsonb, shell regclass, store oid) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    c pg_class;
    index oid;
    logs_whole_rows boolean;
    is_unlogged boolean;
BEGIN
    EXECUTE format('LOCK TABLE ONLY %s IN SHARE UPDATE EXCLUSIVE MODE', store::regclass);
    SELECT * INTO c FROM pg_class WHERE oid = store;
    index := howdah.identifying_index(c);
    -- A row that changes pieces has to bring its large values along.
    logs_whole_rows := index IS NULL OR c.relreplident IN ('n', 'f') OR wanted -> 'is_divided' = 'true' AND c.reltoastrelid <> 0;
    is_unlogged := c.relpersistence = 'u' OR howdah.stored_columns(store) = '{}' OR logs_whole_rows
        AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = store AND attgenerated = 'v' AND NOT attisdropped);
    IF c.relkind = 'r' AND logs_whole_rows AND NOT is_unlogged AND c.relreplident <> 'f' THEN
        INSERT INTO howdah.identities VALUES (store, c.relreplident) ON CONFLICT DO NOTHING;
        UPDATE pg_class SET relreplident = 'f' WHERE oid = store;
    END IF;
    RETURN jsonb_build_object(
        'name', shell::text, 'store', store::bigint, 'has_rows', c.relkind = 'r', 'is_unlogged', is_unlogged,
        'index', howdah.name_of(index), 'position', howdah.position_expression(shell),
        'is_entries', c.relnamespace = 'howdah_shard_index'::regnamespace,
        'namespace', CASE store WHEN shell THEN c.relnamespace::text
                                ELSE split_part(c.relnamespace::regnamespace::text, '_', 4) END);
END $$;

-- Fails if DDL has changed what a plan of howdah.distribute rests on.
CREATE FUNCTION howdah.check_plan(plan jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    root jsonb := plan #> '{members,0}';
    shell oid := root ->> 'table';
BEGIN
    IF ARRAY(SELECT jsonb_array_elements(howdah.members(shell, (root ->> 'column')::name, false)) - 'has_rows')
        <> ARRAY(SELECT jsonb_array_elements(plan -> 'members') - 'has_rows')
        OR (CASE WHEN root -> 'key' <> '0' THEN howdah.key_family(shell, (root -> 'key')::int2) END) <> plan ->> 'key_family' THEN
        RAISE invalid_table_definition USING MESSAGE = 'the table or its partitions were changed while it was being distributed';
    END IF;
END $$;

-- Starts a feed anew. It returns the tables, with parents before their partitions and the entries last.
CREATE FUNCTION howdah.begin_feed(wanted jsonb) RETURNS jsonb LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own bigint := wanted ->> 'id';
    own_colocation bigint := wanted ->> 'colocation';
    tables jsonb;
BEGIN
    PERFORM howdah.begin_sync_change();
    PERFORM howdah.drop_feed(own);
    IF wanted ? 'plan' THEN
        PERFORM howdah.check_plan(wanted -> 'plan');
        tables := to_jsonb(ARRAY(SELECT howdah.prepare_store(wanted, shell, shell) FROM howdah.register_briefly(wanted) shell));
        PERFORM howdah.unregister(wanted);
    ELSIF EXISTS (SELECT FROM howdah.tables t WHERE colocation = own_colocation AND NOT EXISTS (
        SELECT FROM howdah.shards s WHERE (s.relation, s.id) = (t.relation, (wanted ->> 'shard')::bigint))
    ) THEN
        RAISE object_in_use USING MESSAGE = 'the shard is no longer in this worker group';
    ELSE
        tables := to_jsonb(ARRAY(
            SELECT howdah.prepare_store(wanted, relation, s.shard) FROM howdah.tables t JOIN howdah.shards s USING (relation)
            WHERE colocation = own_colocation AND s.id = (wanted ->> 'shard')::bigint ORDER BY howdah.depth_of(relation), relation)
            || ARRAY(SELECT howdah.prepare_store(wanted, entries, entries) FROM howdah.entry_tables(own_colocation) entries
                     WHERE wanted ->> 'entries' <> '{}'));
    END IF;
    INSERT INTO howdah.feeds VALUES (own, own_colocation, wanted, tables);
    UPDATE howdah.last_replica SET id = own;
    RETURN tables;
END $$;

-- The transactions that may not have noticed that these tables now log whole rows. Waiting for them to end stops nobody,
-- as the lock of an ALTER TABLE would.
CREATE FUNCTION howdah.unaware_writers(own bigint) RETURNS SETOF text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT l.virtualtransaction FROM howdah.feed_tables(own) JOIN howdah.identities USING (store)
    JOIN pg_locks l ON l.relation = store JOIN pg_database d ON d.oid = l.database AND d.datname = current_database()
    WHERE l.mode = 'RowExclusiveLock' AND l.pid IS NOT NULL;
END $$;

CREATE FUNCTION howdah.publish(own bigint) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.begin_sync_change();
    PERFORM FROM howdah.feeds WHERE id = own FOR SHARE;
    EXECUTE concat('CREATE PUBLICATION howdah_sync_', own, ' FOR TABLE ' || (
                       SELECT string_agg(format('ONLY %s', store::regclass), ', ') FROM howdah.feed_tables(own) WHERE NOT is_unlogged),
                   CASE WHEN current_setting('server_version_num')::int >= 180000
                        THEN ' WITH (publish_generated_columns = stored)' END);
    UPDATE howdah.last_replica SET id = own;
END $$;

-- Lets the helpers treat the tables of a replica's plan as distributed, until howdah.unregister in the same transaction.
CREATE FUNCTION howdah.register_briefly(wanted jsonb) RETURNS SETOF oid LANGUAGE plpgsql AS $$
DECLARE
    shells oid[] := ARRAY(SELECT howdah.find(m ->> 'name') FROM jsonb_array_elements(wanted #> '{plan,members}') m);
BEGIN
    PERFORM howdah.register(cluster_key, wanted -> 'plan') FROM howdah.installation;
    RETURN QUERY SELECT unnest(shells);
END $$;

CREATE FUNCTION howdah.unregister(wanted jsonb) RETURNS void LANGUAGE sql BEGIN ATOMIC
    DELETE FROM howdah.tables
    WHERE relation IN (SELECT howdah.find(m ->> 'name') FROM jsonb_array_elements(wanted #> '{plan,members}') m);
END;

CREATE FUNCTION howdah.feed_of(own bigint) RETURNS howdah.feeds LANGUAGE plpgsql STABLE AS $$
DECLARE
    feed howdah.feeds := (SELECT f FROM howdah.feeds f WHERE id = own);
BEGIN
    IF feed.wanted IS NULL THEN
        RAISE no_data_found USING MESSAGE = 'its tables have been altered';
    END IF;
    RETURN feed;
END $$;

-- Whether a binary COPY of its rows means the same in another group, and runs no code of a user's there.
CREATE FUNCTION howdah.is_binary_anywhere(store oid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT howdah.has_users_code(store) AND NOT EXISTS (
        SELECT FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
        WHERE attrelid = store AND attnum > 0 AND coalesce(nullif(t.typelem, 0), t.oid) <> ALL (
            '{bool,int2,int4,int8,float4,float8,numeric,date,time,timetz,timestamp,timestamptz,interval,
              text,varchar,bpchar,bytea,uuid,json,jsonb,inet}'::regtype[]));
END $$;

-- `copying` writes a table's rows. If `is_routed`, each begins with the number of its piece.
CREATE FUNCTION howdah.feed_tables(own bigint)
RETURNS TABLE (name text, store oid, is_unlogged boolean, is_routed boolean, is_binary boolean, copying text, filter text,
               bytes bigint)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    feed howdah.feeds := howdah.feed_of(own);
    bounds int[] := ARRAY(SELECT min_hash FROM jsonb_to_recordset(feed.wanted -> 'pieces') p (min_hash int));
BEGIN
    RETURN QUERY
    SELECT t.name, t.store, t.is_unlogged, routes, is_plain, CASE
               WHEN routes THEN format('COPY (SELECT width_bucket(%s, %L::int[]) - 1, %s FROM ONLY %s WHERE %s) TO STDOUT',
                                       t.position, bounds, list, t.store::regclass, condition)
               WHEN condition = 'true' THEN format('COPY %s TO STDOUT', t.store::regclass)
               ELSE format('COPY (SELECT %s FROM ONLY %s WHERE %s) TO STDOUT', list, t.store::regclass, condition) END
           || CASE WHEN is_plain THEN ' (FORMAT binary)' ELSE '' END,
           condition, CASE WHEN t.is_entries THEN 0 ELSE coalesce(howdah.stored_size(t.store), 0) END
    FROM jsonb_array_elements(feed.tables) WITH ORDINALITY items (item, n),
         jsonb_to_record(item) t (name text, store oid, has_rows boolean, is_unlogged boolean, is_entries boolean, position text),
         howdah.column_list(t.store, howdah.stored_columns(t.store), '%I') list,
         howdah.row_filter(feed.wanted, item, feed.wanted -> 'pieces') condition,
         LATERAL (SELECT cardinality(bounds) > 1 AND NOT t.is_entries) routing (routes),
         LATERAL (SELECT NOT routes AND howdah.is_binary_anywhere(t.store)) format (is_plain)
    WHERE t.has_rows AND howdah.name_of(t.store) IS NOT NULL ORDER BY n;
END $$;

CREATE FUNCTION howdah.feed_checksums(own bigint) RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
RETURN (SELECT coalesce(jsonb_object_agg(name, howdah.checksum(store, filter)::text), '{}')::text
        FROM howdah.feed_tables(own) WHERE NOT is_unlogged);
