-- The statements that make a shard's columns and options match its shell's.
--
-- A shard's columns have the shell's column numbers, dropped ones included, so a rename is told from a drop and an add.

-- Stands for nextval() in a shard's defaults. The coordinator supplies those values, and shards depend on no sequence.
CREATE FUNCTION howdah.no_sequence() RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.refuse('rows of a distributed table cannot be numbered from a sequence here',
                          'Add a plain column and fill it with UPDATE, or give the value explicitly.');
END $$;

CREATE VIEW howdah.columns AS
SELECT a.attrelid AS relation, a.attnum AS number, a.attisdropped AS is_dropped,
       CASE WHEN a.attisdropped THEN ('howdah_dropped_' || a.attnum)::name ELSE a.attname END AS name,
       CASE WHEN a.attisdropped THEN 'int' ELSE format_type(a.atttypid, a.atttypmod) END
           || CASE WHEN a.attisdropped OR a.attcollation = 0 THEN '' ELSE ' COLLATE '
               || a.attcollation::regcollation END AS type,
       a.attnotnull AS is_required, a.attgenerated AS generated,
       CASE WHEN a.attidentity <> '' THEN 'howdah.no_sequence()'
            ELSE regexp_replace(pg_get_expr(d.adbin, d.adrelid), 'nextval\(''([^'']|'''')*''::regclass\)',
                                'howdah.no_sequence()', 'g') END AS expression,
       a.attstattarget AS statistics, a.attstorage AS storage, a.attcompression AS compression,
       -- Only the options that users set. A server may keep others there, such as pg_attver, for each table.
       ARRAY(SELECT option FROM unnest(a.attoptions) option WHERE starts_with(option, 'n_distinct')) AS options
FROM pg_attribute a LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
WHERE a.attnum > 0;
GRANT SELECT ON howdah.columns TO PUBLIC;

CREATE FUNCTION howdah.alter_table(relation oid, clauses text[]) RETURNS text[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT format('ALTER TABLE %s %s', relation::regclass, list)
             FROM array_to_string(clauses, ', ') list WHERE list <> '');

-- SET and RESET clauses that turn one list of name=value options into another.
CREATE FUNCTION howdah.option_clauses(wanted text[], present text[], prefix text DEFAULT '') RETURNS SETOF text
LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT CASE WHEN w.option_name IS NULL THEN format('RESET (%s%I)', prefix, option_name)
                ELSE format('SET (%s%I = %L)', prefix, option_name, w.option_value) END
    FROM pg_options_to_table(wanted) w FULL JOIN pg_options_to_table(present) p USING (option_name)
    WHERE w.option_value IS DISTINCT FROM p.option_value;
END;

CREATE FUNCTION howdah.column_renames(shell oid, shard oid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- A column that is about to be dropped may hold the name that another has taken.
    RETURN ARRAY(
        SELECT format('ALTER TABLE %s RENAME COLUMN %I TO %I', shard::regclass, have.name, want.name)
        FROM howdah.columns want JOIN howdah.columns have USING (number)
        WHERE want.relation = shell AND have.relation = shard AND NOT have.is_dropped AND want.name <> have.name
        ORDER BY want.is_dropped DESC, number);
END $$;

CREATE FUNCTION howdah.column_drops(shell oid, shard oid) RETURNS text[] LANGUAGE sql STABLE
RETURN howdah.alter_table(shard, ARRAY(
    SELECT format('DROP COLUMN %I CASCADE', have.name) FROM howdah.columns want JOIN howdah.columns have USING (number)
    WHERE want.relation = shell AND have.relation = shard AND want.is_dropped AND NOT have.is_dropped));

-- `fill` is what existing rows get.
CREATE FUNCTION howdah.column_definition(c howdah.columns, fill text) RETURNS text LANGUAGE sql STABLE
RETURN format('%I %s', (c).name, (c).type) || CASE (c).generated
    WHEN '' THEN coalesce(' DEFAULT (' || fill || ')', '')
    ELSE format(' GENERATED ALWAYS AS (%s) %s', (c).expression,
                CASE (c).generated WHEN 's' THEN 'STORED' ELSE 'VIRTUAL' END) END;

-- One ALTER TABLE, so that the shard is rewritten at most once.
-- `conversions` maps a column's name to its USING expression, and `fills` a new column's to what existing rows get.
CREATE FUNCTION howdah.column_layout(shell oid, shard oid, conversions jsonb, fills jsonb) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN howdah.alter_table(shard, ARRAY(
        SELECT CASE
            WHEN have.number IS NULL THEN 'ADD COLUMN ' || howdah.column_definition(want, fills ->> want.name)
            WHEN want.is_dropped THEN
                CASE WHEN NOT have.is_dropped THEN format('DROP COLUMN %I CASCADE', have.name) END
            WHEN want.type <> have.type OR conversions ? want.name THEN
                CASE have.generated WHEN '' THEN format('ALTER COLUMN %I DROP DEFAULT, ', want.name) ELSE '' END
                || format('ALTER COLUMN %I TYPE %s', want.name, want.type)
                || coalesce(' USING ' || (conversions ->> want.name), '')
            END
        FROM howdah.columns want LEFT JOIN howdah.columns have ON (have.relation, have.number) = (shard, want.number)
        WHERE want.relation = shell
        ORDER BY want.number));
END $$;

-- From PostgreSQL 18 on, NOT NULL can be NOT VALID. This gives a shard such a constraint, and later validates it.
CREATE FUNCTION howdah.unproven_not_nulls(shell oid, shard oid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN howdah.alter_table(shard, ARRAY(
        SELECT CASE WHEN have.oid IS NULL AND NOT want.convalidated
                        THEN format('ADD CONSTRAINT %I %s', want.conname, pg_get_constraintdef(want.oid))
                    WHEN want.convalidated > have.convalidated THEN format('VALIDATE CONSTRAINT %I', have.conname) END
        FROM pg_constraint want
        LEFT JOIN pg_constraint have ON (have.conrelid, have.contype, have.conkey) = (shard, 'n', want.conkey)
        WHERE (want.conrelid, want.contype) = (shell, 'n')));
END $$;

CREATE FUNCTION howdah.column_properties(shell oid, shard oid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN howdah.alter_table(shard, ARRAY(
        SELECT CASE WHEN want.is_dropped THEN format('DROP COLUMN %I', have.name)
                    ELSE format('ALTER COLUMN %I %s', want.name, clause) END
        FROM howdah.columns want JOIN howdah.columns have
            USING (number), unnest(CASE WHEN want.is_dropped THEN '{""}' ELSE ARRAY[
            CASE WHEN want.generated <> have.generated THEN 'DROP EXPRESSION' END,
            CASE WHEN want.expression IS NOT DISTINCT FROM have.expression THEN NULL
                 WHEN want.generated <> '' THEN format('SET EXPRESSION AS (%s)', want.expression)
                 WHEN want.expression IS NOT NULL THEN 'SET DEFAULT ' || want.expression
                 WHEN have.generated = '' THEN 'DROP DEFAULT' END,
            CASE WHEN want.is_required > have.is_required THEN 'SET NOT NULL'
                 WHEN want.is_required < have.is_required THEN 'DROP NOT NULL' END,
            CASE WHEN want.statistics IS DISTINCT FROM have.statistics THEN 'SET STATISTICS '
                || coalesce(want.statistics, -1) END,
            CASE WHEN want.storage <> have.storage THEN 'SET STORAGE ' ||
                CASE want.storage WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN'
                    ELSE 'EXTENDED' END END,
            CASE WHEN want.compression <> have.compression THEN 'SET COMPRESSION ' ||
                CASE want.compression WHEN 'p' THEN 'pglz' WHEN 'l' THEN 'lz4' ELSE 'default' END END
        ] || ARRAY(SELECT howdah.option_clauses(want.options, have.options)) END) clause
        WHERE want.relation = shell AND have.relation = shard AND NOT have.is_dropped AND clause IS NOT NULL));
END $$;

CREATE FUNCTION howdah.table_properties(shell oid, shard oid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    want pg_class := (SELECT c FROM pg_class c WHERE oid = shell);
    have pg_class := (SELECT c FROM pg_class c WHERE oid = shard);
    clauses text[];
BEGIN
    clauses := ARRAY[
        CASE WHEN want.relpersistence <> have.relpersistence AND want.relkind <> 'p' THEN
            CASE want.relpersistence WHEN 'u' THEN 'SET UNLOGGED' ELSE 'SET LOGGED' END END,
        CASE WHEN want.relrowsecurity > have.relrowsecurity THEN 'ENABLE ROW LEVEL SECURITY'
             WHEN want.relrowsecurity < have.relrowsecurity THEN 'DISABLE ROW LEVEL SECURITY' END,
        CASE WHEN want.relforcerowsecurity > have.relforcerowsecurity THEN 'FORCE ROW LEVEL SECURITY'
             WHEN want.relforcerowsecurity < have.relforcerowsecurity THEN 'NO FORCE ROW LEVEL SECURITY' END,
        CASE WHEN want.relreplident <> have.relreplident THEN 'REPLICA IDENTITY ' ||
            CASE want.relreplident WHEN 'd' THEN 'DEFAULT' WHEN 'f' THEN 'FULL' WHEN 'n' THEN 'NOTHING' END END];
    clauses := clauses || ARRAY(SELECT howdah.option_clauses(want.reloptions, have.reloptions));
    IF have.reltoastrelid <> 0 THEN
        clauses := clauses || ARRAY(SELECT howdah.option_clauses(
            (SELECT reloptions FROM pg_class WHERE oid = want.reltoastrelid),
            (SELECT reloptions FROM pg_class WHERE oid = have.reltoastrelid), 'toast.'));
    END IF;
    RETURN howdah.alter_table(shard, clauses);
END $$;
