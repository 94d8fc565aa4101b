-- What code on a shard needs from the home group: values of sequences, and a way to send notifications.
-- Outside home, stored code calls these functions in place of PostgreSQL's own.

-- The coordinator puts values that it has drawn in howdah.stock, as a multirange for each sequence. It knows this
-- refusal by its words, and answers it by running the statement again with more.
CREATE FUNCTION howdah.nextval(sequence regclass) RETURNS bigint
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stock jsonb := nullif(current_setting('howdah.stock', true), '');
    unused int8multirange := stock ->> sequence::text;
BEGIN
    IF NOT has_sequence_privilege(sequence, 'USAGE, UPDATE') THEN
        RETURN nextval(sequence);
    ELSIF lower(unused) IS NULL THEN
        PERFORM howdah.refuse(format('code that runs on a shard cannot here draw from sequence %s', sequence),
                              'Draw the value in the statement, or in the default of the table that it names.');
    END IF;
    stock := stock || jsonb_build_object(sequence::text, unused - multirange(int8range(NULL, lower(unused), '(]')));
    PERFORM set_config('howdah.stock', stock::text, true);
    RETURN lower(unused);
END $$;

-- A transaction takes its own rows out again before it commits.
CREATE UNLOGGED TABLE howdah.notifications (
    transaction xid8 NOT NULL DEFAULT pg_current_xact_id(),
    position bigint NOT NULL DEFAULT howdah.next_position(),
    channel text,
    payload text,
    PRIMARY KEY (transaction, position)
);

CREATE FUNCTION howdah.pg_notify(channel text, payload text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    SET CONSTRAINTS howdah.howdah_batch_taken DEFERRED;
    INSERT INTO howdah.notifications VALUES (DEFAULT, DEFAULT, channel, payload);
END $$;

-- Stands for the command NOTIFY, whose channel is an identifier.
CREATE FUNCTION howdah.notify(channel text, payload text DEFAULT '') RETURNS void LANGUAGE sql
RETURN howdah.pg_notify((parse_ident(channel))[1], payload);

CREATE FUNCTION howdah.check_notifications_taken() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    IF EXISTS (SELECT FROM howdah.notifications WHERE (transaction, position) = (NEW.transaction, NEW.position)) THEN
        PERFORM howdah.refuse('code that runs on a shard cannot send a notification from here',
                              'Send it from an immediate trigger of the table that the statement names.');
    END IF;
    RETURN NULL;
END $$;
REVOKE EXECUTE ON FUNCTION howdah.check_notifications_taken FROM PUBLIC;
CREATE CONSTRAINT TRIGGER howdah_batch_taken AFTER INSERT ON howdah.notifications DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION howdah.check_notifications_taken();
ALTER TABLE howdah.notifications ENABLE ALWAYS TRIGGER howdah_batch_taken;

-- NULL if there are none.
CREATE FUNCTION howdah.take_notifications(key text) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    own xid8 := pg_current_xact_id_if_assigned();
    sent json;
BEGIN
    PERFORM howdah.check_key(key);
    IF own IS NOT NULL THEN
        WITH taken AS (DELETE FROM howdah.notifications WHERE transaction = own RETURNING *)
        SELECT json_agg(ARRAY[channel, payload] ORDER BY position) INTO sent FROM taken;
    END IF;
    RETURN sent;
END $$;

CREATE FUNCTION howdah.send_notifications(notifications json) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pg_notify(item ->> 0, item ->> 1) FROM json_array_elements(notifications) item;
END $$;

CREATE FUNCTION howdah.mentions_notification(source text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN source ~* '\m(pg_notify\s*\(|notify\s+(\w+|"[^"]+")\s*(,\s*''|;))';

CREATE FUNCTION howdah.mentions_errand(source text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN source ~* '\mnextval\s*\(' OR howdah.mentions_notification(source);

-- A function's body or definition, for a group other than home.
CREATE FUNCTION howdah.away_from_home(source text, is_plpgsql boolean) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    source := howdah.replace_in_code(howdah.with_shared_clock(source),
                                     '(?<![\w.])(?:pg_catalog\.)?(nextval|pg_notify)\s*\(', 'howdah.\1(');
    RETURN regexp_replace(
        source, $re$((?:^|;|\$|\m(?:begin|then|else|loop)\M|--[^\n]*\n)\s*)notify\s+(\w+|"[^"']+")\s*(,\s*'(?:[^']|'')*')?(?=\s*;)$re$,
        format($sql$\1%s howdah.notify('\2'\3)$sql$, CASE WHEN is_plpgsql THEN 'PERFORM' ELSE 'SELECT' END), 'gi');
END $$;
