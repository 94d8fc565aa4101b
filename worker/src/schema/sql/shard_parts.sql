-- The statements that give a shard its shell's indexes, constraints, triggers and policies: its parts.
--
-- A shard's part has the name of the shell's and is tied to it. So it goes when that one is dropped, and the tie tells
-- which one was renamed. The triggers and foreign keys that PostgreSQL derives for a partition are no parts, since it
-- derives the shard's too.

CREATE FUNCTION howdah.parts(relation oid) RETURNS TABLE (kind text, catalog regclass, id oid, name name)
LANGUAGE plpgsql STABLE ROWS 10 AS $$
BEGIN
    RETURN QUERY
    SELECT 'INDEX', 'pg_class'::regclass, c.oid, c.relname
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
    WHERE i.indrelid = relation AND (i.indisvalid OR c.relkind = 'I')
      AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = relation AND conindid = c.oid AND contype <> 'f')
    UNION ALL
    SELECT 'CONSTRAINT', 'pg_constraint', oid, conname FROM pg_constraint
    WHERE conrelid = relation AND (contype IN ('c', 'p', 'u', 'x') OR contype = 'f' AND conparentid = 0)
    UNION ALL
    SELECT 'TRIGGER', 'pg_trigger', oid, tgname FROM pg_trigger
    WHERE tgrelid = relation AND NOT tgisinternal AND tgparentid = 0 AND tgtype & 1 = 1
      AND NOT howdah.is_own_function(tgfoid)
    UNION ALL
    SELECT 'POLICY', 'pg_policy', oid, polname FROM pg_policy WHERE polrelid = relation;
END $$;

CREATE FUNCTION howdah.is_tied(catalog regclass, dependent oid, object oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pg_depend
                   WHERE (classid, objid, refclassid, refobjid) = (catalog, dependent, catalog, object));
END $$;

CREATE FUNCTION howdah.replace_first(whole text, old text, new text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN overlay(whole PLACING new FROM strpos(whole, old) FOR length(old));

CREATE FUNCTION howdah.role_name(role oid) RETURNS text LANGUAGE sql STABLE
RETURN CASE role WHEN 0 THEN 'PUBLIC' ELSE role::regrole::text END;

-- The statement that makes an index, trigger or policy of `source` on `target` instead.
CREATE FUNCTION howdah.part_definition(kind text, id oid, source regclass, target regclass) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    only_clause text := CASE WHEN kind = 'INDEX' AND howdah.is_partitioned(source) THEN 'ONLY ' END;
BEGIN
    IF kind <> 'POLICY' THEN
        RETURN howdah.replace_first(CASE kind WHEN 'INDEX' THEN pg_get_indexdef(id) ELSE pg_get_triggerdef(id) END,
                                    format(' ON %s%s ', only_clause, source), format(' ON %s%s ', only_clause, target));
    END IF;
    RETURN (
        SELECT format('CREATE POLICY %I ON %s AS %s FOR %s TO %s', polname, target,
                      CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,
                      CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE'
                                  WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
                      (SELECT string_agg(howdah.role_name(role), ', ') FROM unnest(polroles) role))
               || coalesce(' USING (' || pg_get_expr(polqual, polrelid) || ')', '')
               || coalesce(' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')', '')
        FROM pg_policy WHERE oid = id);
END $$;

CREATE FUNCTION howdah.part_renames(shell oid, shard oid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE kind
            WHEN 'INDEX' THEN format('ALTER INDEX %s RENAME TO %I', have.id::regclass, want.name)
            WHEN 'CONSTRAINT' THEN format('ALTER TABLE %s RENAME CONSTRAINT %I TO %I', shard::regclass, have.name,
                                          want.name)
            ELSE format('ALTER %s %I ON %s RENAME TO %I', kind, have.name, shard::regclass, want.name) END
        FROM howdah.parts(shard) have
        JOIN howdah.parts(shell) want USING (kind, catalog)
        WHERE want.name <> have.name AND howdah.is_tied(catalog, have.id, want.id)
        ORDER BY want.id);
END $$;

-- Triggers and policies can be redefined in place, so they are compared as well as made.
CREATE FUNCTION howdah.part_definitions(shell oid, shard oid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN have.id IS NULL THEN '' ELSE format('DROP %s %I ON %s; ', kind, name, shard::regclass) END
            || definition
        FROM howdah.parts(shell) want LEFT JOIN howdah.parts(shard) have USING (kind, name),
             howdah.part_definition(kind, want.id, shell, shard) definition
        WHERE CASE kind WHEN 'CONSTRAINT' THEN false
                        WHEN 'INDEX' THEN have.id IS NULL
                        ELSE have.id IS NULL OR definition <> howdah.part_definition(kind, have.id, shard, shard) END
        ORDER BY want.id);
END $$;

CREATE FUNCTION howdah.deferral_clause(c pg_constraint) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN (c).condeferred THEN 'DEFERRABLE INITIALLY DEFERRED'
    WHEN (c).condeferrable THEN 'DEFERRABLE INITIALLY IMMEDIATE'
            ELSE 'NOT DEFERRABLE' END;

CREATE FUNCTION howdah.constraint_definition(c pg_constraint, shard oid) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    definition text := pg_get_constraintdef(c.oid);
    other regclass;
BEGIN
    IF c.contype = 'f' THEN
        SELECT theirs.shard INTO other FROM howdah.shards theirs JOIN howdah.shards ours USING (id)
        WHERE theirs.relation = c.confrelid AND ours.shard = constraint_definition.shard;
        RETURN howdah.replace_first(definition, format(') REFERENCES %s(', c.confrelid::regclass),
                                    format(') REFERENCES %s(', coalesce(other, c.confrelid::regclass)));
    END IF;
    -- The shell's constraint took over an index, and the shard has that index too.
    SELECT indexrelid INTO other FROM pg_index
    WHERE indrelid = shard AND howdah.is_tied('pg_class', indexrelid, c.conindid);
    IF FOUND THEN
        RETURN format('%s USING INDEX %I %s', CASE c.contype WHEN 'p' THEN 'PRIMARY KEY' ELSE 'UNIQUE' END,
                      howdah.name_of(other), howdah.deferral_clause(c));
    END IF;
    RETURN definition;
END $$;

-- Either the foreign keys or the other constraints: a key can be made only when its target's shards are complete.
-- A partition's shard gets its indexes from its own shell, and with them their names.
CREATE FUNCTION howdah.constraint_changes(shell oid, shard oid, foreign_keys boolean) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT format('ALTER TABLE %s %s %s', CASE WHEN want.contype IN ('p', 'u', 'x') THEN 'ONLY' END, shard::regclass, clause)
        FROM pg_constraint want
        LEFT JOIN pg_constraint have ON (have.conrelid, have.conname) = (shard, want.conname), unnest(ARRAY[
            CASE WHEN have.oid IS NULL
                THEN format('ADD CONSTRAINT %I %s', want.conname, howdah.constraint_definition(want, shard)) END,
            -- PostgreSQL 15 has no such column.
            CASE WHEN to_jsonb(want) ->> 'conenforced' <> to_jsonb(have) ->> 'conenforced'
                     THEN format('ALTER CONSTRAINT %I %s ENFORCED', want.conname,
                                 CASE to_jsonb(want) ->> 'conenforced' WHEN 'false' THEN 'NOT' END)
                 WHEN want.convalidated > have.convalidated THEN format('VALIDATE CONSTRAINT %I', want.conname) END,
            CASE WHEN (want.condeferrable, want.condeferred) <> (have.condeferrable, have.condeferred)
                 THEN format('ALTER CONSTRAINT %I %s', want.conname, howdah.deferral_clause(want)) END
        ]) clause
        WHERE want.conrelid = shell AND clause IS NOT NULL
          AND CASE WHEN foreign_keys THEN want.contype = 'f' AND want.conparentid = 0 AND howdah.enforcement(want) = 'sharded'
                   ELSE want.contype IN ('c', 'p', 'u', 'x') END
        ORDER BY want.oid);
END $$;

CREATE FUNCTION howdah.index_properties(shell oid, shard oid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT statement
        FROM pg_index wi JOIN pg_class want ON want.oid = wi.indexrelid
        JOIN pg_index hi ON hi.indrelid = shard JOIN pg_class have ON have.oid = hi.indexrelid
            AND have.relname = want.relname,
        unnest(ARRAY(SELECT format('ALTER INDEX %s %s', have.oid::regclass, clause)
                     FROM (SELECT howdah.option_clauses(want.reloptions, have.reloptions)
                           UNION ALL
                           SELECT format('ALTER COLUMN %s SET STATISTICS %s', attnum, coalesce(w.attstattarget, -1))
                           FROM pg_attribute w JOIN pg_attribute h USING (attnum)
                           WHERE (w.attrelid, h.attrelid) = (want.oid, have.oid)
                             AND w.attstattarget IS DISTINCT FROM h.attstattarget) clauses (clause))
               || howdah.alter_table(shard, ARRAY[
                      CASE WHEN wi.indisclustered > hi.indisclustered THEN format('CLUSTER ON %I', want.relname)
                           WHEN hi.indisclustered AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = shell AND indisclustered)
                               THEN 'SET WITHOUT CLUSTER' END,
                      CASE WHEN wi.indisreplident > hi.indisreplident
                          THEN format('REPLICA IDENTITY USING INDEX %I', want.relname) END
                  ])) statement
        WHERE wi.indrelid = shell);
END $$;

-- A foreign key's triggers have names of their own in each shard, so they are matched by what they do.
CREATE FUNCTION howdah.trigger_states(shell oid, shard oid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN howdah.alter_table(shard, ARRAY(
        SELECT howdah.trigger_state_clause(want.tgenabled, have.tgname)
        FROM pg_trigger want JOIN pg_trigger have ON have.tgfoid = want.tgfoid AND have.tgenabled <> want.tgenabled
        WHERE want.tgrelid = shell AND have.tgrelid = shard
          AND CASE WHEN want.tgisinternal THEN howdah.is_tied('pg_constraint', have.tgconstraint, want.tgconstraint)
                   ELSE have.tgname = want.tgname END));
END $$;

CREATE FUNCTION howdah.untied_parts(shell oid, shard oid) RETURNS TABLE (catalog regclass, dependent oid, object oid)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT have.catalog, have.id, want.id FROM howdah.parts(shell) want JOIN howdah.parts(shard) have USING (kind, name)
    WHERE NOT howdah.is_tied(have.catalog, have.id, want.id);
END $$;
