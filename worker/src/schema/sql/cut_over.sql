-- The steps of the schema change that puts replicas in their source's place. `replicas.sql` has the terms.

-- Stops the writers of a feed's tables, and waits for those that are under way or prepared.
CREATE FUNCTION howdah.fence(ids bigint[]) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.begin_sync_change();
    PERFORM howdah.execute(ARRAY[format('LOCK TABLE ONLY %s IN EXCLUSIVE MODE', oid::regclass)])
    FROM unnest(ids) id, howdah.feed_of(id) feed, jsonb_to_recordset(feed.tables) t (store oid) JOIN pg_class ON oid = store;
END $$;

-- Sets a shard aside as the replica -`transfer`. A task that waits for it then finds it gone.
CREATE FUNCTION howdah.give_up(transfer bigint, own_colocation bigint, shard_id bigint, hashes int8multirange) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    prefix text := format('howdah_shard_%s_', shard_id);
    retired text := format('howdah_shard_retired_%s_', transfer);
    stores oid[];
BEGIN
    PERFORM howdah.drop_feed(id) FROM howdah.feeds WHERE (wanted ->> 'shard')::bigint = shard_id;
    WITH moved AS (
        UPDATE howdah.stores SET replica = -transfer
        WHERE (replica, id) = (0, shard_id) AND relation IN (SELECT relation FROM howdah.tables WHERE colocation = own_colocation)
        RETURNING shard)
    SELECT array_agg(shard) INTO stores FROM moved;
    PERFORM howdah.execute(ARRAY[format('LOCK TABLE ONLY %s', store::regclass)]) FROM unnest(stores) store;
    PERFORM howdah.switch_reference_triggers(-transfer, 'DISABLE');
    PERFORM howdah.execute(ARRAY[format('ALTER SCHEMA %I RENAME TO %I', nspname, replace(nspname, prefix, retired))])
    FROM pg_namespace WHERE starts_with(nspname, prefix);
    INSERT INTO howdah.replicas VALUES (-transfer, own_colocation, ARRAY[retired], hashes);
    DELETE FROM howdah.copies WHERE shard = shard_id;
    DELETE FROM howdah.seals WHERE shard = ANY (stores);
    UPDATE howdah.tables SET given_up = given_up + hashes WHERE colocation = own_colocation;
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
            EXECUTE format('ALTER SCHEMA %I RENAME TO %I', schema.old, schema.new);
        ELSE
            PERFORM howdah.execute(ARRAY(
                SELECT format('ALTER TABLE %s SET SCHEMA %I', oid::regclass, schema.new) FROM howdah.stores JOIN pg_class ON oid = shard
                WHERE id = copy AND relnamespace = schema.oid) || format('DROP SCHEMA %I', schema.old));
        END IF;
    END LOOP;
END $$;

-- Makes shards of a replica that has caught up to `reached`.
CREATE FUNCTION howdah.adopt(own bigint, reached bigint) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    r howdah.replicas;
    piece record;
BEGIN
    DELETE FROM howdah.replicas WHERE (id, position) = (own, reached) RETURNING * INTO r;
    IF NOT FOUND THEN
        RAISE no_data_found USING MESSAGE = 'the replica has changed since it caught up';
    END IF;
    PERFORM howdah.execute(ARRAY[format('DROP INDEX %s', indexrelid::regclass)])
    FROM howdah.stores JOIN pg_index ON indrelid = shard WHERE replica = own AND howdah.name_of(indexrelid) = 'howdah_sync_' || shard;
    PERFORM howdah.switch_reference_triggers(own, 'ENABLE');
    FOR piece IN SELECT * FROM jsonb_to_recordset(r.wanted -> 'pieces') p (copy bigint, id bigint) LOOP
        PERFORM howdah.rename_piece(piece.copy, piece.id);
        UPDATE howdah.stores SET replica = 0, id = piece.id WHERE (replica, id) = (own, piece.copy);
    END LOOP;
    UPDATE howdah.tables SET given_up = given_up - r.entries WHERE colocation = r.colocation AND given_up && r.entries;
END $$;
