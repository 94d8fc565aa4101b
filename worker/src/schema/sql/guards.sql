-- Guards keep code that the planner cannot see from using an empty shell, or from writing one copy of a reference table.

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
    is_distributed boolean := (SELECT key IS NOT NULL FROM howdah.tables t WHERE t.relation = refuse_unseen_use.relation);
BEGIN
    IF is_distributed THEN
        PERFORM howdah.refuse(
            format('distributed table "%s" cannot be used from inside a function, trigger, foreign key or utility statement', name),
            'Name the table in a statement of its own. If a foreign key leads to it, distribute the other table too.');
    ELSIF NOT is_distributed THEN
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
CREATE FUNCTION howdah.guard(relation oid) RETURNS int LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    depth int := howdah.call_depth();
BEGIN
    IF depth::text = current_setting('howdah.unguarded_depth', true) OR (depth = 1 AND howdah.is_maintenance()) THEN
        RETURN 0;
    END IF;
    PERFORM howdah.refuse_unseen_use(relation);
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
