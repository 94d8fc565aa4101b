-- The start and the end of a schema change, as the coordinator drives them.

-- `is_secret` says that the statement may hold a password, so the rest of the transaction logs no text.
CREATE FUNCTION howdah.begin_change(key text, mode text, is_secret boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key), howdah.hold_groups(true), howdah.set_mode(key, mode), set_config('howdah.created', '', true);
    IF coalesce(current_setting('howdah.former_keys', true), '') = '' AND howdah.is_home() THEN
        PERFORM set_config('howdah.former_keys', coalesce(jsonb_object_agg(relation::regclass::text, jsonb_build_object(
                    'table', relation::bigint, 'number', t.key, 'name', attname, 'colocation', colocation)), '{}')::text, true)
        FROM howdah.tables t JOIN pg_attribute ON (attrelid, attnum) = (relation, t.key) AND t.key > 0;
    END IF;
    IF is_secret THEN
        PERFORM set_config(name, value, true) FROM (VALUES
            ('log_min_messages', 'panic'), ('log_min_error_statement', 'panic'), ('log_statement', 'none'),
            ('log_min_duration_statement', '-1'), ('log_min_duration_sample', '-1')) s (name, value);
    END IF;
END $$;

-- Whether code seems to hold DDL, so that a call of it is watched as a DO block is. Code that commits cannot be.
CREATE FUNCTION howdah.may_change_schema(source text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN source ~* ($re$(^|[;'$]|\m(begin|then|else|loop)|--[^\n]*\n|\*/)\s*((create(?!\s+((local|global)\s+)?temp)|alter|drop)\s+\w+\s$re$
                  || '|(grant|revoke)\s[^;]*\mon\s|comment\s+on\s)|howdah\.requests')
   AND source !~* '\m(commit|rollback)\s*(;|and\s)';

-- Each group has a clock of its own, so these would differ between shards.
CREATE FUNCTION howdah.check_clockless(expression text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF expression ~* '\m((now|(transaction|statement)_timestamp)\(|(current_|local)(date|time|timestamp)\M)' THEN
        PERFORM howdah.refuse('a distributed table cannot be rewritten with an expression that reads the time',
                              'Add the column in an ALTER TABLE of its own, or write the time as a constant.');
    END IF;
    RETURN expression;
END $$;

-- What the existing rows of a distributed table get in each new column. PostgreSQL has evaluated a stable default once,
-- for the shell. Only if it rewrote the shell instead do the shards evaluate the default themselves. For a partitioned
-- table it has done either to the partitions.
CREATE FUNCTION howdah.fills(t howdah.tables, is_rewritten boolean, hints jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM howdah.refuse(format('column "%s" cannot be added and given another default while its table is rewritten',
                                 name),
                          'Set the default in an ALTER TABLE of its own.')
    FROM howdah.columns
    WHERE is_rewritten AND relation = t.relation AND number > t.columns AND hints -> 'redefaulted' ? name;
    RETURN (
        SELECT jsonb_object_agg(c.name, CASE
            WHEN a.atthasmissing THEN quote_literal(array_to_string(a.attmissingval, ''))
            WHEN is_rewritten THEN coalesce(n.fill, howdah.check_clockless(c.expression))
            ELSE 'NULL' END)
        FROM howdah.columns c
        LEFT JOIN pg_attribute a ON (a.attrelid, a.attname) = ((SELECT min(leaf) FROM howdah.leaves(t.relation) leaf), c.name)
        LEFT JOIN howdah.numbered_columns(t) n ON n.name = c.name
        WHERE c.relation = t.relation AND c.number > t.columns AND NOT c.is_dropped);
END $$;

-- What howdah.reconcile needs to know of a touched relation. `refill` asks for the copies of a reference table to be
-- replaced, because each has evaluated a default or a conversion by itself.
CREATE FUNCTION howdah.describe_work(relation oid, rewritten oid[], hints jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    c pg_class := (SELECT c FROM pg_class c WHERE oid = relation);
    t howdah.tables := (SELECT t FROM howdah.tables t WHERE t.relation = c.oid);
    work jsonb := jsonb_build_object('name', relation::regclass::text, 'namespace', c.relnamespace);
    is_rewritten boolean := rewritten <> '{}' AND ARRAY(SELECT howdah.leaves(relation)) && rewritten;
BEGIN
    PERFORM howdah.check_table(relation);
    IF t.key IS NOT NULL THEN
        IF t.colocation = howdah.confusable_colocation(c.oid, howdah.column_list(c.oid, ARRAY[t.key], '%s')::name) THEN
            PERFORM howdah.refuse(format('one transaction cannot rename table "%s" or its columns so that its key is another', c.relname),
                                  'Give up the name in one transaction, and reuse it in the next.');
        END IF;
        IF is_rewritten AND hints ? 'is_block' THEN
            hints := hints -> 'rewrites' -> howdah.root_of(relation)::text;
            IF hints -> 'is_tangled' IS DISTINCT FROM 'false' THEN
                PERFORM howdah.refuse(
                    format('the commands of this block that rewrite distributed table "%s" depend on each other', c.relname),
                    'Run each ALTER TABLE as a statement of its own.');
            END IF;
        END IF;
        PERFORM howdah.refuse('the distribution column of a table with a global index cannot be converted with USING',
                              'Leave out USING, or drop the index first.')
        FROM howdah.global_indexes(t.relation)
        WHERE hints -> 'conversions' ? howdah.column_list(t.relation, ARRAY[t.key], '%s');
        PERFORM howdah.check_clockless(value) FROM jsonb_each_text(hints -> 'conversions');
        work := work || jsonb_build_object(
            'fills', howdah.fills(t, is_rewritten, hints), 'conversions', CASE WHEN NOT c.relispartition THEN hints -> 'conversions' END,
            'sequences', ARRAY(SELECT sequence::bigint FROM howdah.numbered_columns(t)
                               WHERE is_rewritten AND NOT c.relispartition));
    ELSIF t.relation IS NOT NULL THEN
        work := work || jsonb_build_object('refill', is_rewritten OR EXISTS (
            SELECT FROM pg_attribute a LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
            WHERE a.attrelid = c.oid AND a.attnum > t.columns AND a.atthasmissing
              AND (d.adbin::text LIKE '{CONST %'
                   AND NOT (SELECT typcategory = 'D' FROM pg_type WHERE oid = a.atttypid)) IS NOT TRUE));
        IF EXISTS (SELECT FROM howdah.row_changes r
                   WHERE r.transaction = pg_current_xact_id() AND r.relation = c.oid) THEN
            PERFORM howdah.refuse(format('one DO block cannot both alter and write reference table "%s"', c.relname),
                                  'Use one block for each.');
        END IF;
    END IF;
    UPDATE howdah.tables placed SET columns = c.relnatts WHERE placed.relation = c.oid AND placed.columns <> c.relnatts;
    RETURN work;
END $$;
CALL howdah.make_exact('howdah.describe_work');

-- Empties the journal and says what the other groups and the shards have to do. `hints` is what the coordinator read in
-- the statement and no event trigger is told:
--   granted      the relations whose privileges it names
--   all_grants   it may have changed privileges on any relation or schema
--   conversions  the USING expression of each column whose type it changes
--   redefaulted  the columns whose default it sets or drops
--   partition    the table that it attaches or detaches, which spares the other partitions
--   is_block     it is a DO block
--   rewrites     for each table that the block alters, its own `conversions` and `redefaulted`
CREATE FUNCTION howdah.end_change(key text, hints jsonb) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own xid8 := pg_current_xact_id_if_assigned();
    entries howdah.journal[] := ARRAY(SELECT j FROM howdah.journal j WHERE transaction = own ORDER BY position);
    commands jsonb := howdah.pending_commands(key);
    all_grants boolean := (hints ->> 'all_grants')::boolean OR hints ? 'is_block' AND jsonb_path_exists(
        commands, '$[*].tag ? (@ == "GRANT" || @ == "REVOKE" || @ == "ALTER SCHEMA" || @ == "DROP OWNED")');
    rewritten oid[] := ARRAY(SELECT relation FROM unnest(entries) WHERE kind = 'rewritten');
    touched oid[];
    joining jsonb[];
BEGIN
    PERFORM howdah.check_key(key), howdah.set_mode(key, NULL);
    IF entries <> '{}' THEN
        DELETE FROM howdah.journal WHERE transaction = own;
    END IF;
    touched := ARRAY(
        SELECT relation
        FROM (SELECT member, position FROM unnest(entries), howdah.with_partitions(relation) member
              WHERE kind IN ('touched', 'rewritten') AND (member = relation OR hints ->> 'partition' IS NULL)
              UNION ALL
              SELECT howdah.with_partitions(typed.oid), position
              FROM unnest(entries) JOIN pg_class type ON type.oid = relation AND type.relkind = 'c'
              JOIN pg_class typed ON typed.reloftype = type.reltype
              UNION ALL
              SELECT howdah.with_partitions(howdah.find(hints ->> 'partition')), NULL
              UNION ALL
              SELECT howdah.find(name), NULL FROM jsonb_array_elements_text(hints -> 'granted') name
              UNION ALL
              SELECT relation, NULL FROM howdah.tables WHERE all_grants) named (relation, position)
        WHERE EXISTS (SELECT FROM pg_class WHERE oid = relation)
        GROUP BY relation ORDER BY min(position));
    joining := ARRAY(SELECT plan FROM unnest(touched) relation, howdah.joining_plan(relation) plan WHERE plan IS NOT NULL)
        || ARRAY(SELECT howdah.new_schema_plans(ARRAY(SELECT relation FROM unnest(entries) WHERE kind = 'schema')));
    RETURN jsonb_build_object(
        'commands', commands,
        'has_temporary', EXISTS (SELECT FROM unnest(entries) WHERE kind = 'temporary'),
        'dropped', ARRAY(SELECT relation::bigint FROM unnest(entries) WHERE kind = 'dropped'),
        'joining', joining,
        'work', ARRAY(
            SELECT howdah.describe_work(relation, rewritten, hints) FROM unnest(touched) relation
            WHERE relation NOT IN (SELECT (member ->> 'table')::oid
                                   FROM unnest(joining) plan, jsonb_array_elements(plan -> 'members') member)));
END $$;

CREATE FUNCTION howdah.pending_commands(key text) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key);
    RETURN to_jsonb(ARRAY(SELECT command FROM howdah.journal
                          WHERE transaction = pg_current_xact_id_if_assigned() AND kind = 'permanent' ORDER BY position));
END $$;

-- Runs a command of a DO block as the block did.
CREATE FUNCTION howdah.replay(key text, statement text, path text, role text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    former text := current_setting('role');
BEGIN
    PERFORM howdah.set_mode(key, 'replay'), set_config('role', role, true), set_config('search_path', path, true);
    EXECUTE statement;
    PERFORM pg_catalog.set_config('role', former, true);
END $$;

-- Says what each name means to the client: its qualified name, that of its table if it is an index, and how that table
-- is kept. A name that means nothing has no row.
CREATE FUNCTION howdah.describe_relations(relations regclass[]) RETURNS TABLE (name text, table_name text, kind text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT r::text, c.oid::regclass::text,
           CASE WHEN c.relpersistence = 't' THEN 'temporary' WHEN howdah.is_distributed(c.oid) THEN 'distributed'
                WHEN howdah.is_reference(c.oid) THEN 'reference' ELSE 'undistributed' END
    FROM unnest(relations) r JOIN pg_class c ON c.oid = howdah.relation_of('pg_class', r);
END $$;
