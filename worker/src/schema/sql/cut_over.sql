-- The steps of the schema change that puts replicas in their source's place. `replicas.sql` has the terms.
--
-- Clients wait for them. So schemas are renamed in the catalog itself, which spares the event triggers, and whatever can be
-- dropped later is.

-- Stops the writers of a feed's tables, and waits for those that are under way or prepared. At home it also says
-- whether there is code to be copied to new shards, which spares the clients a round trip.
CREATE FUNCTION howdah.fence(ids bigint[]) RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.begin_sync_change();
    PERFORM howdah.execute(ARRAY[format('LOCK TABLE ONLY %s IN EXCLUSIVE MODE', oid::regclass)])
    FROM unnest(ids) id, howdah.feed_of(id) feed, jsonb_to_recordset(feed.tables) t (store oid) JOIN pg_class ON oid = store;
    RETURN EXISTS (SELECT FROM howdah.local_code);
END $$;

-- Sets a shard aside as the replica -`transfer`. A task that waits for it then finds it gone.
CREATE FUNCTION howdah.give_up(transfer bigint, own_colocation bigint, shard_id bigint, hashes int8multirange) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    prefix text := format('howdah_shard_%s_', shard_id);
    retired text := format('howdah_shard_retired_%s_', transfer);
    stores oid[];
BEGIN
    UPDATE howdah.feeds SET wanted = NULL WHERE (wanted ->> 'shard')::bigint = shard_id;
    WITH moved AS (
        UPDATE howdah.stores SET replica = -transfer
        WHERE (replica, id) = (0, shard_id) AND relation IN (SELECT relation FROM howdah.tables WHERE colocation = own_colocation)
        RETURNING shard)
    SELECT array_agg(shard) INTO stores FROM moved;
    PERFORM howdah.execute(ARRAY[format('LOCK TABLE ONLY %s', store::regclass)]) FROM unnest(stores) store;
    PERFORM howdah.switch_reference_triggers(-transfer, 'DISABLE');
    INSERT INTO howdah.replicas VALUES (-transfer, own_colocation, ARRAY[retired], hashes);
    DELETE FROM howdah.copies WHERE shard = shard_id;
    DELETE FROM howdah.seals WHERE shard = ANY (stores);
    UPDATE howdah.tables SET given_up = given_up + hashes WHERE colocation = own_colocation;
    -- Last, because it makes PostgreSQL plan every statement again.
    UPDATE pg_namespace SET nspname = replace(nspname, prefix, retired) WHERE starts_with(nspname, prefix);
END $$;

-- Gives a piece's tables the schemas of its shard.
CREATE FUNCTION howdah.rename_piece(copy bigint, shard_id bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    schema record;
BEGIN
    FOR schema IN
        SELECT oid, nspname AS old, format('howdah_shard_%s_%s', shard_id, split_part(nspname, '_', 4)) AS new
        FROM pg_namespace WHERE starts_with(nspname, format('howdah_shard_%s_', copy)) AND copy <> shard_id
    LOOP
        IF to_regnamespace(schema.new) IS NULL THEN
            UPDATE pg_namespace SET nspname = schema.new WHERE oid = schema.oid;
        ELSE
            PERFORM howdah.execute(ARRAY(
                SELECT format('ALTER TABLE %s SET SCHEMA %I', oid::regclass, schema.new) FROM howdah.stores JOIN pg_class ON oid = shard
                WHERE relnamespace = schema.oid) || format('DROP SCHEMA %I', schema.old));
        END IF;
    END LOOP;
END $$;

-- Makes shards of a replica that has caught up to `reached`, and says whether they have triggers of users'.
CREATE FUNCTION howdah.adopt(own bigint, reached bigint) RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    r howdah.replicas;
    has_triggers boolean := EXISTS (SELECT FROM howdah.stores JOIN pg_trigger ON tgrelid = shard
                                    WHERE replica = own AND NOT tgisinternal AND NOT howdah.is_own_function(tgfoid));
BEGIN
    DELETE FROM howdah.replicas WHERE (id, position) = (own, reached) RETURNING * INTO r;
    IF NOT FOUND THEN
        RAISE no_data_found USING MESSAGE = 'the replica has changed since it caught up';
    END IF;
    PERFORM howdah.execute(ARRAY[format('DROP INDEX %s', indexrelid::regclass)])
    FROM howdah.stores JOIN pg_index ON indrelid = shard WHERE replica = own AND howdah.name_of(indexrelid) = 'howdah_sync_' || shard;
    PERFORM howdah.switch_reference_triggers(own, 'ENABLE');
    UPDATE howdah.stores s SET replica = 0, id = p.id FROM jsonb_to_recordset(r.wanted -> 'pieces') p (copy bigint, id bigint)
    WHERE (s.replica, s.id) = (own, p.copy);
    UPDATE howdah.tables SET given_up = given_up - r.entries WHERE colocation = r.colocation AND given_up && r.entries;
    PERFORM howdah.rename_piece(p.copy, p.id) FROM jsonb_to_recordset(r.wanted -> 'pieces') p (copy bigint, id bigint);
    RETURN has_triggers;
END $$;

-- Takes the steps for a shard that does not exist, and undoes them. A backend compiles and plans them on their first use,
-- which takes longer than running them, and should not happen while clients wait.
CREATE FUNCTION howdah.rehearse_cut_over() RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- Real ids fit 31 bits.
    unused CONSTANT bigint := 2 ^ 31;
BEGIN
    PERFORM howdah.fence('{}'), howdah.give_up(unused, unused, unused, '{}');
    UPDATE howdah.replicas SET position = 0, wanted = jsonb_build_object('pieces', ARRAY[jsonb_build_object('copy', id, 'id', id)])
    WHERE id = -unused;
    PERFORM howdah.adopt(-unused, 0);
    RAISE lock_not_available;
EXCEPTION WHEN lock_not_available THEN
    NULL;
END $$;
