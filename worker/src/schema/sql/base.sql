-- The schema, its records, and the proofs that a call comes from a daemon.
--
-- In all these scripts a function that a daemon or a trigger enters, or that is SECURITY DEFINER, pins search_path.
-- The functions that it calls inherit that.

CREATE SCHEMA howdah;
GRANT USAGE ON SCHEMA howdah TO PUBLIC;

CREATE TABLE howdah.installation (
    format_version int NOT NULL,
    group_id bigint NOT NULL,
    cluster_key text NOT NULL
);

-- The distributed and reference tables, by this group's object ids. A reference table has no key.
CREATE TABLE howdah.tables (
    relation oid PRIMARY KEY,
    key int2,
    key_family text,
    colocation bigint,
    -- The highest column number at the last reconciliation. Higher ones are new.
    columns int2 NOT NULL
);

-- The shards that this group holds.
CREATE TABLE howdah.shards (
    relation oid,
    id bigint,
    shard oid NOT NULL UNIQUE,
    PRIMARY KEY (relation, id)
);

GRANT SELECT ON howdah.tables, howdah.shards TO PUBLIC;

CREATE FUNCTION howdah.is_home() RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT group_id = 1 FROM howdah.installation);
END $$;

CREATE FUNCTION howdah.check_key(given text) RETURNS void
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM howdah.installation WHERE sha256(textsend(cluster_key)) = sha256(textsend(given))) THEN
        RAISE insufficient_privilege USING MESSAGE = 'only Howdah''s daemons may call this function';
    END IF;
END $$;

-- A proof that holds for one purpose in one transaction. Unlike the key, it may stand where users can read it.
CREATE FUNCTION howdah.signature(key text, purpose text) RETURNS text LANGUAGE sql STABLE
RETURN encode(sha256(textsend(purpose) || int4send(pg_backend_pid()) || timestamptz_send(now()) || textsend(key)), 'hex');

CREATE FUNCTION howdah.is_signed(purpose text, signature text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (SELECT FROM howdah.installation WHERE howdah.signature(cluster_key, purpose) = signature);
END $$;

-- Says what the coordinator is doing in this transaction, until it says otherwise:
--   statement  running one utility statement of the client's
--   block      running a DO block at home
--   reference  running a statement that writes reference tables at home
--   reconcile  changing shards, copies and guards
--   NULL       none of these
CREATE FUNCTION howdah.set_mode(key text, mode text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM set_config('howdah.mode', coalesce(mode || ':' || howdah.signature(key, mode), ''), true);
END $$;

CREATE FUNCTION howdah.mode() RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    parts text[] := string_to_array(current_setting('howdah.mode', true), ':');
BEGIN
    IF parts[2] IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN CASE WHEN howdah.is_signed(parts[1], parts[2]) THEN parts[1] END;
END $$;

-- Fails in a way that WHEN OTHERS cannot catch. The client is told 0A000.
CREATE FUNCTION howdah.refuse(what text, hint text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE assert_failure USING MESSAGE = 'howdah: ' || what, HINT = hint;
END $$;

CREATE FUNCTION howdah.name_of(relation oid) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT relname::text FROM pg_class WHERE oid = relation);

-- Makes `dependent` vanish silently with `object`, as an index does with its table. No DDL command can say this, and it
-- keeps every DROP exact: shards never block one, and never outlive one, however far it cascades.
CREATE FUNCTION howdah.tie(catalog regclass, dependent oid, object_catalog regclass, object oid) RETURNS void
LANGUAGE sql BEGIN ATOMIC
    INSERT INTO pg_depend VALUES (catalog, dependent, 0, object_catalog, object, 0, 'a');
END;
