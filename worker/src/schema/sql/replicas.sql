-- The records of replica sync, and the removal of what it leaves behind.
--
-- A *replica* is a group's copy of some rows of one co-location, in tables like shards that howdah.shards does not show.
-- A *feed* is its other end, in the group that the rows come from. Neither follows DDL: that drops both, and they are
-- built again. Only the worker and the controller call these functions, as a superuser.
--
-- The coordinator describes a replica in JSON:
--   id, colocation
--   shard       the shard that it copies, or else
--   plan        the plan of howdah.distribute for the tables that it copies
--   pieces      what it has: for each an id as a `copy`, and the `id`, `min_hash` and `max_hash` of the shard to be
--   is_divided  a piece has only some of the source's rows
--   entries     the hashes whose entries of global indexes come with it, as an int8multirange

-- A shard that has moved away is a replica too, with a negative id, until it is dropped.
CREATE TABLE howdah.replicas (
    id bigint PRIMARY KEY,
    colocation bigint NOT NULL,
    -- The names of its schemas begin with one of these.
    prefixes text[] NOT NULL,
    entries int8multirange NOT NULL,
    wanted jsonb,
    tables jsonb,
    -- It has all of the source's commits before this. NULL until it is loaded.
    position bigint
);

-- `wanted` is NULL once its shard has moved away.
CREATE TABLE howdah.feeds (id bigint PRIMARY KEY, colocation bigint NOT NULL, wanted jsonb, tables jsonb NOT NULL);

-- The tables that log whole rows only for a feed's sake, and the replica identity that is their own.
CREATE TABLE howdah.identities (store oid PRIMARY KEY, identity "char" NOT NULL);
GRANT SELECT ON howdah.identities TO PUBLIC;

-- It is only ever locked. DDL takes ROW EXCLUSIVE and replica sync SHARE, so each excludes the other but not itself.
CREATE TABLE howdah.turnstile ();

-- A fixed snapshot that would overlook a new replica or feed fails to lock this row.
CREATE TABLE howdah.last_replica AS SELECT 0::bigint AS id;

CREATE FUNCTION howdah.own_identity(store oid, present "char") RETURNS "char" LANGUAGE sql STABLE
RETURN coalesce((SELECT identity FROM howdah.identities i WHERE i.store = own_identity.store), present);

-- Keeps DDL out for the rest of the transaction. From here on no lock is awaited for long, since clients queue behind the
-- request. PostgreSQL cancels an autovacuum that is in the way only after deadlock_timeout.
CREATE FUNCTION howdah.begin_sync_change() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('lock_timeout', '60', true), set_config('deadlock_timeout', '10', true);
    LOCK TABLE howdah.turnstile IN SHARE MODE;
    PERFORM howdah.switch_mode('reconcile');
END $$;

CREATE FUNCTION howdah.entry_tables(colocation bigint) RETURNS SETOF regclass LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT g.entries FROM howdah.tables t, howdah.global_indexes(t.relation) g WHERE t.colocation = entry_tables.colocation;
END;

CREATE FUNCTION howdah.forget_entries(colocation bigint, hashes int8multirange) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.execute(ARRAY[format('DELETE FROM %s WHERE hash BETWEEN %s AND %s', entries, lower(span), upper(span) - 1)])
    FROM howdah.entry_tables(colocation) entries, unnest(hashes) span;
END $$;

-- The DDL that the lock waits for may drop the table, or the replica that it belongs to.
CREATE FUNCTION howdah.lock_unless_dropped(store regclass, mode text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    name text := store;
BEGIN
    IF name <> store::oid::text THEN
        EXECUTE format('LOCK TABLE ONLY %s IN %s MODE', name, mode);
    END IF;
EXCEPTION WHEN undefined_table OR invalid_schema_name THEN
    NULL;
END $$;

CREATE FUNCTION howdah.drop_replica(own bigint) RETURNS void LANGUAGE plpgsql SET client_min_messages = warning AS $$
DECLARE
    r howdah.replicas;
    schemas text;
BEGIN
    -- A sync window has its tables locked before it needs the record.
    PERFORM howdah.lock_unless_dropped(shard, 'ACCESS EXCLUSIVE') FROM howdah.stores WHERE replica = own;
    DELETE FROM howdah.replicas WHERE id = own RETURNING * INTO r;
    IF FOUND THEN
        DELETE FROM howdah.stores WHERE replica = own;
        SELECT string_agg(nspname, ', ') INTO schemas FROM pg_namespace, unnest(r.prefixes) p WHERE starts_with(nspname, p);
        PERFORM howdah.execute(ARRAY[format('DROP SCHEMA %s CASCADE', schemas)]) WHERE schemas IS NOT NULL;
        PERFORM howdah.forget_entries(r.colocation, r.entries);
    END IF;
END $$;

CREATE FUNCTION howdah.drop_feed(own bigint) RETURNS void LANGUAGE plpgsql SET client_min_messages = warning AS $$
DECLARE
    former jsonb := (SELECT tables FROM howdah.feeds WHERE id = own);
BEGIN
    -- The lock keeps another feed from beginning to rely on an identity that is being restored.
    PERFORM howdah.lock_unless_dropped(store, 'SHARE UPDATE EXCLUSIVE')
    FROM jsonb_to_recordset(former) t (store oid) JOIN howdah.identities USING (store);
    DELETE FROM howdah.feeds WHERE id = own;
    IF FOUND THEN
        EXECUTE format('DROP PUBLICATION IF EXISTS howdah_sync_%s', own);
        WITH freed AS (
            DELETE FROM howdah.identities WHERE store IN (
                SELECT store FROM jsonb_to_recordset(former) t (store oid)
                EXCEPT SELECT store FROM howdah.feeds, jsonb_to_recordset(tables) t (store oid))
            RETURNING *)
        UPDATE pg_class SET relreplident = identity FROM freed WHERE oid = store AND relreplident = 'f';
    END IF;
END $$;

-- Precedes any change to these tables or their shards, in the mode `reconcile`.
CREATE FUNCTION howdah.abandon_replicas(key text, shells oid[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    colocations bigint[] := ARRAY(SELECT colocation FROM howdah.tables WHERE relation = ANY (shells));
BEGIN
    PERFORM howdah.check_key(key);
    LOCK TABLE howdah.turnstile IN ROW EXCLUSIVE MODE;
    PERFORM FROM howdah.last_replica WHERE howdah.has_fixed_snapshot() FOR SHARE;
    -- A table that is being distributed has no co-location yet, and a new partition of it is in no replica.
    shells := ARRAY(SELECT howdah.root_of(unnest(shells)));
    PERFORM howdah.drop_feed(id) FROM howdah.feeds
    WHERE colocation = ANY (colocations) OR (tables #>> '{0,store}')::oid = ANY (shells) ORDER BY id;
    PERFORM howdah.drop_replica(id) FROM howdah.replicas r
    WHERE colocation = ANY (colocations) OR EXISTS (SELECT FROM howdah.stores WHERE replica = r.id AND relation = ANY (shells))
    ORDER BY id;
END $$;

CREATE FUNCTION howdah.begin_truncation(key text, names text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.set_mode(key, 'reconcile');
    PERFORM howdah.abandon_replicas(key, ARRAY(SELECT howdah.find(unnest(names))));
    PERFORM howdah.set_mode(key, 'truncate');
END $$;

-- Fails if shards have moved since the coordinator listed those that a new table of a co-location should have here.
CREATE FUNCTION howdah.check_placement(key text, plan jsonb, shards jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key);
    LOCK TABLE howdah.turnstile IN ROW EXCLUSIVE MODE;
    IF (SELECT ARRAY(SELECT s.id FROM howdah.shards s WHERE s.relation = t.relation ORDER BY 1)
        FROM howdah.tables t WHERE colocation = (plan ->> 'colocation')::bigint LIMIT 1)
        <> ARRAY(SELECT id FROM jsonb_to_recordset(shards) s (id bigint) ORDER BY 1) THEN
        RAISE serialization_failure USING MESSAGE = 'could not serialize access due to a concurrent move of a shard';
    END IF;
END $$;

-- The ids of what is here although it is not wanted.
CREATE FUNCTION howdah.leftovers(wanted bigint[], horizon bigint) RETURNS SETOF bigint LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT id FROM (SELECT id FROM howdah.replicas UNION SELECT id FROM howdah.feeds) known
    WHERE id <= horizon AND id <> ALL (leftovers.wanted);
END;

CREATE FUNCTION howdah.drop_leftover(id bigint) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.begin_sync_change();
    PERFORM howdah.drop_feed(id), howdah.drop_replica(id);
END $$;

-- Immutable only under the fixed settings of a sync connection. No other writes the tables that have an index on it.
CREATE FUNCTION howdah.line_of(VARIADIC "any") RETURNS text LANGUAGE internal IMMUTABLE PARALLEL SAFE AS 'text_concat';

-- The condition for the rows of one of a feed's tables that belong in these pieces.
CREATE FUNCTION howdah.row_filter(wanted jsonb, item jsonb, pieces jsonb) RETURNS text LANGUAGE sql STABLE
RETURN CASE WHEN item -> 'is_entries' = 'true' THEN format('hash::bigint <@ %L::int8multirange', wanted ->> 'entries')
            WHEN wanted -> 'is_divided' = 'true' THEN format('%s::bigint <@ %L::int8multirange', item ->> 'position', (
                SELECT range_agg(int8range(min_hash, max_hash, '[]')) FROM jsonb_to_recordset(pieces) p (min_hash int, max_hash int)))
            ELSE 'true' END;

-- It does not depend on the order of the rows. Values are hashed as they are only if that is the same in every group.
CREATE FUNCTION howdah.checksum(store regclass, filter text) RETURNS numeric LANGUAGE plpgsql STABLE AS $$
DECLARE
    total numeric;
BEGIN
    EXECUTE (
        SELECT format('SELECT count(*) + coalesce(sum(hash_record_extended(ROW(%s), 0)), 0) FROM ONLY %s WHERE %s',
                      string_agg(format(CASE
                          WHEN atttypid = ANY ('{text,varchar,bpchar}'::regtype[]) THEN '%I COLLATE "C"'
                          WHEN atttypid = ANY ('{bool,int2,int4,int8,float4,float8,numeric,date,timestamp,timestamptz,
                                                 uuid,bytea,jsonb}'::regtype[]) THEN '%I'
                          ELSE 'howdah.line_of(ROW(%I)) COLLATE "C"' END, attname), ', ' ORDER BY attnum), store, filter)
        FROM pg_attribute WHERE attrelid = store AND attnum > 0 AND NOT attisdropped AND attgenerated <> 'v')
    INTO total;
    RETURN total;
END $$;

-- Stands in a read of a replica, whose tables are empty while it is being built again.
CREATE FUNCTION howdah.check_loaded(own bigint) RETURNS boolean
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM howdah.replicas WHERE id = own AND position IS NOT NULL) THEN
        RAISE undefined_table USING MESSAGE = 'the replica is being built';
    END IF;
    RETURN true;
END $$;
