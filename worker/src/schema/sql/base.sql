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

-- The distributed and reference tables, by this group's object ids. A reference table has no key, and that of a
-- single-shard table is 0.
CREATE TABLE howdah.tables (
    relation oid PRIMARY KEY,
    -- Its object id in the home group, by which the coordinators know it.
    home_id bigint NOT NULL,
    key int2,
    key_family text,
    colocation bigint,
    layout jsonb,
    -- The highest column number at the last reconciliation. Higher ones are new.
    columns int2 NOT NULL,
    -- Of an append table that has filled a shard: the one that takes its rows, and how many it has.
    open_shard bigint,
    grown_to int,
    -- The hashes whose entries of global indexes have left this group.
    given_up int8multirange NOT NULL DEFAULT '{}'
);

CREATE FUNCTION howdah.signed_replica() RETURNS bigint LANGUAGE plpgsql STABLE PARALLEL SAFE
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts text[] := string_to_array(current_setting('howdah.replica'), ':');
BEGIN
    RETURN CASE WHEN howdah.is_signed('replica ' || parts[1], parts[2]) THEN parts[1] ELSE '0' END;
END $$;

-- The replica that this transaction is building, or 0.
CREATE FUNCTION howdah.replica_in_hand() RETURNS bigint LANGUAGE sql STABLE PARALLEL SAFE
RETURN CASE WHEN current_setting('howdah.replica', true) <> '' THEN howdah.signed_replica() ELSE 0 END;

-- The tables that hold this group's shards, and those of its replicas.
CREATE TABLE howdah.stores (
    relation oid,
    id bigint,
    shard oid NOT NULL UNIQUE,
    min_hash int NOT NULL,
    max_hash int NOT NULL,
    replica bigint DEFAULT howdah.replica_in_hand(),
    PRIMARY KEY (relation, id, replica)
);

-- The shards that this group holds. While a replica is built it has that alone, so one reconciler serves both.
CREATE VIEW howdah.shards AS
SELECT relation, id, shard, min_hash, max_hash FROM howdah.stores WHERE replica = howdah.replica_in_hand();

-- The same for what runs in a session of pg_dump, which forbids itself all views but the system's own.
CREATE FUNCTION howdah.held_shards() RETURNS SETOF howdah.stores LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT * FROM howdah.stores WHERE replica = 0;
END;

GRANT SELECT ON howdah.tables, howdah.stores, howdah.shards TO PUBLIC;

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
RETURN encode(sha256(textsend(purpose) || int4send(pg_backend_pid()) || timestamptz_send(now()) || textsend(key)),
              'hex');

CREATE FUNCTION howdah.is_signed(purpose text, signature text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (SELECT FROM howdah.installation WHERE howdah.signature(cluster_key, purpose) = signature);
END $$;

-- Says what the coordinator is doing in this transaction, until it says otherwise:
--   statement  running one utility statement of the client's
--   block      running a DO block at home, or a statement that calls a function which may change the schema
--   replay     repeating a command of such a block in another group
--   reference  running a statement that writes reference tables at home
--   firing     running a statement on a shell at home that only fires its statement triggers
--   truncate   running a TRUNCATE that names the shards too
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

-- Orders the records of one transaction. A sequence would disturb the client's lastval().
CREATE FUNCTION howdah.next_position() RETURNS bigint LANGUAGE sql
RETURN set_config('howdah.position',
                  (coalesce(nullif(current_setting('howdah.position', true), '')::bigint, 0) + 1)::text, true)::bigint;

-- Makes a function write values as text that reads back exactly, whatever the session's settings.
CREATE PROCEDURE howdah.make_exact(routine regproc) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format($sql$ALTER FUNCTION %s SET DateStyle = ISO SET IntervalStyle = postgres SET extra_float_digits = 3
                        SET array_nulls = on SET xmloption = content SET quote_all_identifiers = off$sql$,
                   routine::oid::regprocedure);
END $$;

CREATE FUNCTION howdah.is_distributed(relation oid) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM howdah.tables t WHERE t.relation = is_distributed.relation AND t.key IS NOT NULL);

CREATE FUNCTION howdah.is_reference(relation oid) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM howdah.tables t WHERE t.relation = is_reference.relation AND t.key IS NULL);

-- Finds a relation by the qualified name that another group gave it. Unlike regclass, this needs no privilege.
CREATE FUNCTION howdah.find(name text) RETURNS oid LANGUAGE plpgsql STABLE AS $$
DECLARE
    parts name[] := parse_ident(name);
BEGIN
    RETURN (SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
            WHERE n.nspname = parts[1] AND c.relname = parts[2]);
END $$;

-- Lists a table's columns, each put into `pattern` as format() would.
CREATE FUNCTION howdah.column_list(relation oid, numbers int2[], pattern text) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT string_agg(format(pattern, attname), ', ' ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = relation AND attnum = ANY (numbers));

-- The columns that an INSERT can give values for.
CREATE FUNCTION howdah.stored_columns(relation oid) RETURNS int2[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT attnum FROM pg_attribute
             WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND attgenerated = '');

CREATE FUNCTION howdah.has_fixed_snapshot() RETURNS boolean LANGUAGE sql STABLE
RETURN current_setting('transaction_isolation') IN ('repeatable read', 'serializable');

CREATE FUNCTION howdah.is_hidden(schema text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN schema = 'howdah' OR starts_with(schema, 'howdah_shard_');
