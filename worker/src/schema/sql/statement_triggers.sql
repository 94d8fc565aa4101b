-- A distributed table's statement triggers fire once, at home, for a statement on its shell that finds no rows.

-- In tgtype, 1 means FOR EACH ROW and 2 BEFORE.
CREATE FUNCTION howdah.statement_triggers(relation oid) RETURNS TABLE (event text, is_before boolean, function oid)
LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT e.event, tgtype & 2 = 2, tgfoid
    FROM pg_trigger JOIN (VALUES ('INSERT', 4), ('DELETE', 8), ('UPDATE', 16)) e (event, bit) ON tgtype & e.bit <> 0
    WHERE tgrelid = relation AND tgtype & 1 = 0 AND NOT howdah.is_own_function(tgfoid);
END;

-- The planner's struct `StatementTrigger`, for each of a distributed table's.
CREATE FUNCTION howdah.statement_trigger_facts(relation oid) RETURNS json[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT json_build_object('event', event, 'is_before', is_before,
                                          'may_write', howdah.sources(ARRAY[function]) ~* '\m(insert|update|delete|merge|execute)\s')
                 FROM howdah.statement_triggers(relation) WHERE howdah.is_distributed(relation));
END $$;

-- It has no SET clause, because the triggers must see the session's own search_path. The coordinator ends the mode.
CREATE FUNCTION howdah.fire(key text, statement text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.set_mode(key, 'firing'), howdah.lift_guards_below();
    EXECUTE statement;
    PERFORM pg_catalog.set_config('howdah.unguarded_depth', '', true);
END $$;

-- Lets the caller's own statements plan shells. A guard runs as deep as this does.
CREATE FUNCTION howdah.lift_guards_below() RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM set_config('howdah.unguarded_depth', howdah.call_depth()::text, true);
END $$;

-- Stands on the shards of such a table. The coordinator knows nothing of a write that a function or a foreign key makes.
CREATE FUNCTION howdah.guard_statement() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pg_trigger_depth() > 1 OR howdah.call_depth() > 1 THEN
        PERFORM howdah.refuse(
            format('a function or foreign key cannot write distributed table "%s", which has a statement trigger', TG_TABLE_NAME),
            'Write the table in a statement of its own, or make the trigger a row trigger.')
        FROM howdah.statement_triggers(howdah.original_of(TG_RELID)) WHERE event = TG_OP;
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION howdah.guard_statements(shell oid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM howdah.statement_triggers(shell)) THEN
        PERFORM howdah.ensure_trigger(shard, 'howdah.guard_statement', 'howdah_guard', 'BEFORE INSERT OR UPDATE OR DELETE', 'STATEMENT')
        FROM howdah.shards WHERE relation = shell;
    ELSE
        PERFORM howdah.execute(ARRAY[format('DROP TRIGGER howdah_guard ON %s', shard::regclass)])
        FROM howdah.shards JOIN pg_trigger ON (tgrelid, tgfoid) = (shard, 'howdah.guard_statement'::regproc) WHERE relation = shell;
    END IF;
END $$;
