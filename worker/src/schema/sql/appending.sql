-- An append table grows by a shard in the transaction of the statement that finds the last one full.
-- Each has a co-location of its own, which names it here.

CREATE FUNCTION howdah.stored_size(store oid) RETURNS bigint LANGUAGE sql
RETURN pg_relation_size(store) + coalesce((SELECT pg_relation_size(nullif(reltoastrelid, 0)) FROM pg_class WHERE oid = store), 0);

CREATE FUNCTION howdah.room_in(table_id bigint, shard_id bigint) RETURNS TABLE (room bigint, most bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    most := howdah.max_shard_size();
    room := most - coalesce((SELECT howdah.stored_size(s.shard) FROM howdah.tables t JOIN howdah.shards s USING (relation)
                             WHERE t.colocation = table_id AND s.id = shard_id), 0);
    RETURN NEXT;
END $$;

-- Keeps DDL and other growth out until the transaction ends. False if that means waiting, or another has come first.
CREATE FUNCTION howdah.claim_growth(key text, table_id bigint, full_shard bigint) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key);
    PERFORM howdah.execute(ARRAY[format('LOCK TABLE %s IN SHARE UPDATE EXCLUSIVE MODE NOWAIT', relation::regclass)])
    FROM howdah.tables WHERE colocation = table_id;
    IF NOT EXISTS (SELECT FROM howdah.tables WHERE colocation = table_id AND coalesce(open_shard = full_shard, true)) THEN
        -- Leaving the block gives the lock back.
        RAISE lock_not_available;
    END IF;
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- For a command that is about to list these tables' shards.
CREATE FUNCTION howdah.await_growth(key text, names text[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key);
    PERFORM howdah.execute(ARRAY[format('LOCK TABLE %s IN SHARE UPDATE EXCLUSIVE MODE', shell::regclass)])
    FROM unnest(names) name, howdah.find(name) shell WHERE howdah.is_appended(shell);
END $$;

CREATE FUNCTION howdah.empty_shards(table_id bigint) RETURNS SETOF bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT s.id FROM howdah.tables t JOIN howdah.shards s USING (relation)
                 WHERE t.colocation = table_id AND pg_relation_size(s.shard) = 0;
END $$;

CREATE FUNCTION howdah.build_new_shards(key text, shell oid, namespace oid, shards jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.create_bare_shards(key, shell, namespace, shards);
    PERFORM howdah.provide_shards(key, shell, namespace, shards);
    PERFORM howdah.reconcile(key, jsonb_build_array(jsonb_build_object('name', shell::regclass::text, 'namespace', namespace,
                                                                       'is_new', true)), NULL);
END $$;

-- Runs in every group. `shards` has the new shard if this group is to make it.
CREATE FUNCTION howdah.open_shard(key text, table_id bigint, shard_id bigint, count int, namespace oid, shards jsonb)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    shell regclass;
    builder text := format('howdah.build_shard_%s', shard_id);
    older oid[];
BEGIN
    PERFORM howdah.check_key(key), howdah.set_mode(key, 'reconcile');
    UPDATE howdah.tables SET open_shard = shard_id, grown_to = count WHERE colocation = table_id
    RETURNING relation INTO shell;
    IF shards <> '[]' THEN
        -- Reconciliation treats all of a table's shards alike, so it is shown only the new one.
        WITH hidden AS (UPDATE howdah.shards SET relation = 0 WHERE relation = shell RETURNING shard)
        SELECT array_agg(shard) INTO older FROM hidden;
        -- The owner's expressions must run with the owner's rights, and the client may have fewer.
        EXECUTE format('CREATE FUNCTION %s(text, oid, oid, jsonb) RETURNS void SECURITY DEFINER
                        RETURN howdah.build_new_shards($1, $2, $3, $4);
                        ALTER FUNCTION %1$s OWNER TO %s', builder, (SELECT relowner::regrole FROM pg_class WHERE oid = shell));
        EXECUTE format('SELECT %s($1, $2, $3, $4)', builder) USING key, shell::oid, namespace, shards;
        PERFORM howdah.set_mode(key, 'reconcile');
        EXECUTE format('DROP FUNCTION %s', builder);
        UPDATE howdah.shards SET relation = shell WHERE shard = ANY (older);
    END IF;
    PERFORM howdah.set_mode(key, NULL);
END $$;

-- No lock keeps a statement's list of shards true until it has its snapshot, so the statement itself checks that.
CREATE FUNCTION howdah.check_growth(table_id bigint, count int) RETURNS boolean
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM howdah.tables WHERE colocation = table_id AND grown_to > count) THEN
        RAISE serialization_failure USING MESSAGE = 'could not serialize access due to a concurrent schema change';
    END IF;
    RETURN true;
END $$;
