-- Guards keep code that the planner cannot see from using an empty shell or writing one copy of a reference table.

-- How many functions are running, the caller included.
CREATE FUNCTION howdah.call_depth() RETURNS int LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lc_messages = 'C' AS $$
DECLARE
    stack text;
BEGIN
    GET DIAGNOSTICS stack = PG_CONTEXT;
    RETURN regexp_count(stack, '^(PL/\w+|SQL) function ', 1, 'n') - 1;
END $$;

-- VACUUM and its like have no transaction to hold a mode, so the coordinator marks their text. Autovacuum has no text.
CREATE FUNCTION howdah.is_maintenance() RETURNS boolean LANGUAGE sql STABLE
RETURN coalesce(current_query() LIKE '%/* howdah maintenance */', true);

CREATE FUNCTION howdah.refuse_unseen_use(relation oid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    name text := howdah.name_of(relation);
BEGIN
    IF howdah.is_distributed(relation) THEN
        PERFORM howdah.refuse(
            format('distributed table "%s" cannot be used from this function, policy, foreign key or utility statement',
                   name),
            'Declare the function with create_distributed_function, and filter each of its statements by the shard key. '
            'If a foreign key leads to the table, distribute the other table too.');
    ELSIF howdah.is_reference(relation) THEN
        PERFORM howdah.refuse(
            format('reference table "%s" cannot be written from inside a function, trigger or foreign key', name),
            'Write the table in a statement of its own.');
    END IF;
    PERFORM howdah.refuse(
        format('undistributed table "%s" cannot be used from a function or trigger that runs on a shard', name),
        'Make it a reference table, or join it in the statement itself.');
END $$;

-- Stands in a statistics object of each shell, so it is evaluated whenever the shell is planned. DDL and maintenance
-- plan tables too. They pass, but the functions that they call run deeper and do not.
CREATE FUNCTION howdah.guard(relation oid) RETURNS int
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    depth int := howdah.call_depth();
BEGIN
    IF depth::text = current_setting('howdah.unguarded_depth', true) OR (depth = 1 AND howdah.is_maintenance()) THEN
        RETURN 0;
    END IF;
    PERFORM howdah.refuse_unseen_use(relation);
END $$;

CREATE FUNCTION howdah.guard_write() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    mode text := howdah.mode();
    is_outermost boolean := pg_trigger_depth() = 1;
    allowed boolean;
BEGIN
    IF TG_OP = 'TRUNCATE' THEN
        allowed := mode = 'truncate' AND is_outermost;
    ELSIF NOT howdah.is_reference(TG_RELID) THEN
        allowed := mode = 'firing' AND is_outermost;
    ELSIF howdah.is_home() THEN
        allowed := mode IN ('reference', 'block', 'firing');
    ELSE
        allowed := mode = 'reconcile' AND is_outermost;
    END IF;
    IF allowed IS NOT TRUE THEN
        PERFORM howdah.refuse_unseen_use(TG_RELID);
    END IF;
    RETURN NULL;
END $$;

-- Leaves the table with its own read guard or with none. CREATE TABLE … LIKE copies that of another table.
CREATE FUNCTION howdah.set_read_guard(relation oid, wanted boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    own name := 'guard_' || relation;
    guard record;
BEGIN
    FOR guard IN
        SELECT s.stxnamespace::regnamespace AS schema, s.stxname AS name
        FROM pg_statistic_ext s
        WHERE s.stxrelid = relation AND s.stxexprs::text LIKE format('%%:funcid %s %%', 'howdah.guard'::regproc::oid)
    LOOP
        IF wanted AND guard.name = own THEN
            wanted := false;
        ELSE
            EXECUTE format('DROP STATISTICS %s.%I', guard.schema, guard.name);
        END IF;
    END LOOP;
    IF wanted THEN
        EXECUTE format('CREATE STATISTICS howdah.%I ON (howdah.guard(%L)) FROM %s', own, relation, relation::regclass);
    END IF;
END $$;

CREATE FUNCTION howdah.ensure_trigger(relation oid, function regproc, name name, events text, level text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = relation AND tgfoid = function) THEN
        EXECUTE format('CREATE TRIGGER %I %s ON %s FOR EACH %s EXECUTE FUNCTION %s()',
                       name, events, relation::regclass, level, function);
    END IF;
END $$;

CREATE FUNCTION howdah.trigger_state_clause(state "char", name name) RETURNS text LANGUAGE sql STABLE
RETURN format('%s TRIGGER %I',
              CASE state WHEN 'O' THEN 'ENABLE' WHEN 'A' THEN 'ENABLE ALWAYS' WHEN 'R' THEN 'ENABLE REPLICA'
                  ELSE 'DISABLE' END,
              name);

-- A shard's copy of a user's function is not.
CREATE FUNCTION howdah.is_own_function(function oid) RETURNS boolean LANGUAGE sql STABLE
RETURN (SELECT howdah.is_hidden(pronamespace::regnamespace::text) AND pronamespace::regnamespace::text !~ '^howdah_shard_\d'
        FROM pg_proc WHERE oid = function);

-- Guards always fire. On a reference table, a foreign key from a shell must not act, since its shards' own keys do.
-- Outside home nothing else acts either, since what it did at home arrives as captured rows. Statement triggers, which
-- TRUNCATE would fire, act only at home.
CREATE FUNCTION howdah.set_trigger_states(relation oid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    clauses text;
BEGIN
    SELECT string_agg(howdah.trigger_state_clause(wanted, t.tgname), ', ') INTO clauses
    FROM pg_trigger t, LATERAL (SELECT CASE
        WHEN howdah.is_own_function(t.tgfoid) THEN 'A'
        WHEN t.tgtype & 1 = 0 AND NOT howdah.is_home() THEN 'D'
        WHEN NOT howdah.is_reference(relation) OR t.tgfoid = 'unique_key_recheck'::regproc THEN t.tgenabled
        WHEN EXISTS (SELECT FROM howdah.stores WHERE shard = t.tgconstrrelid) THEN t.tgenabled
        WHEN howdah.is_home() AND NOT (t.tgisinternal AND howdah.is_distributed(t.tgconstrrelid)) THEN t.tgenabled
        ELSE 'D' END::"char") state (wanted)
    WHERE t.tgrelid = relation AND t.tgenabled <> wanted;
    IF clauses IS NOT NULL THEN
        EXECUTE format('ALTER TABLE %s %s', relation::regclass, clauses);
    END IF;
END $$;

-- Sequences live at home. Elsewhere each is left with no value to give, so a trigger on a shard cannot draw duplicates.
CREATE FUNCTION howdah.exhaust(sequence oid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('ALTER SEQUENCE %s INCREMENT 1 MINVALUE -32767 MAXVALUE -32766 START -32766 RESTART NO CYCLE',
                   sequence::regclass);
    PERFORM setval(sequence, -32766);
    DISCARD SEQUENCES;
END $$;

-- Gives a relation the guards that it needs in this group.
CREATE FUNCTION howdah.protect(key text, relation oid) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    kind "char" := (SELECT relkind FROM pg_class WHERE oid = relation);
    is_home boolean := howdah.is_home();
    is_reference boolean := howdah.is_reference(relation);
    is_shell boolean := howdah.is_distributed(relation) OR NOT (is_home OR is_reference);
BEGIN
    PERFORM howdah.check_key(key);
    -- An extension's script has filled its tables in every group, and its functions read them there.
    IF NOT (is_reference OR howdah.is_distributed(relation)) AND EXISTS (
        SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = relation AND deptype = 'e'
    ) THEN
        RETURN;
    END IF;
    IF kind = 'S' AND NOT is_home THEN
        PERFORM howdah.exhaust(relation);
    END IF;
    IF kind IN ('r', 'p', 'm', 'f') THEN
        PERFORM howdah.set_read_guard(relation, is_shell);
    END IF;
    IF kind IN ('r', 'p') AND (is_shell OR is_reference) THEN
        PERFORM howdah.ensure_trigger(relation, 'howdah.guard_write', 'howdah_guard',
                                      'BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE', 'STATEMENT');
        IF is_reference AND is_home THEN
            PERFORM howdah.ensure_trigger(relation, 'howdah.capture_row', 'howdah_capture',
                                          'AFTER INSERT OR UPDATE OR DELETE', 'ROW');
        ELSIF is_reference THEN
            PERFORM howdah.ensure_applier(relation);
        END IF;
        PERFORM howdah.set_trigger_states(relation);
    END IF;
END $$;

CREATE TABLE howdah.guard_probe (n int);
DO $$ BEGIN
    EXECUTE format('CREATE STATISTICS howdah.guard_probe ON (howdah.guard(%s)) FROM howdah.guard_probe',
                   'howdah.guard_probe'::regclass::oid);
END $$;

-- Raises if a guarded table can be read.
CREATE FUNCTION howdah.test_guard() RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    BEGIN
        PERFORM FROM howdah.guard_probe;
    EXCEPTION WHEN assert_failure THEN
        RETURN;
    END;
    RAISE assert_failure;
END $$;
