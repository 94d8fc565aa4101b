-- Functions, views and policies that name distributed tables, and what each becomes on a shard. Only home keeps this.
--
-- After each schema change the coordinator asks which are stale, has the planner rewrite them (its module `local`),
-- records the results, and has every group install them (copies.sql).

-- What create_distributed_function was told. `argument` counts from 0 among those that a call passes.
CREATE TABLE howdah.declarations (
    function oid PRIMARY KEY,
    argument int,
    peer oid,
    path name[] NOT NULL
);
GRANT SELECT, INSERT, UPDATE ON howdah.declarations TO PUBLIC;
ALTER TABLE howdah.declarations ENABLE ROW LEVEL SECURITY;
CREATE POLICY readers ON howdah.declarations FOR SELECT USING (true);
CREATE POLICY owners ON howdah.declarations
USING ((SELECT pg_has_role(proowner, 'USAGE') FROM pg_proc WHERE oid = function));

-- `kind` is 'function', 'view' or 'policy'. The planner's struct `LocalCode` says what `result` has. It is NULL where
-- the object cannot run on a shard.
CREATE TABLE howdah.local_code (
    kind text,
    object oid,
    fingerprint text NOT NULL,
    result jsonb,
    PRIMARY KEY (kind, object)
);
GRANT SELECT ON howdah.local_code TO PUBLIC;

-- A procedure is passed its output arguments too.
CREATE FUNCTION howdah.passed_arguments(p pg_proc) RETURNS TABLE (place bigint, name text, type oid)
LANGUAGE sql IMMUTABLE BEGIN ATOMIC
    SELECT row_number() OVER (ORDER BY n) - 1, a.name, a.type
    FROM unnest(coalesce((p).proallargtypes, (p).proargtypes::oid[]), (p).proargnames, (p).proargmodes)
         WITH ORDINALITY a (type, name, mode, n)
    WHERE (p).prokind = 'p' OR coalesce(mode, 'i') IN ('i', 'b', 'v');
END;

CREATE FUNCTION howdah.declare_function(function regprocedure, argument_name text, peer regclass, path name[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p pg_proc := (SELECT p FROM pg_proc p WHERE oid = function);
    routed int;
BEGIN
    IF howdah.mode() IS DISTINCT FROM 'block' THEN
        PERFORM howdah.refuse('create_distributed_function cannot be called from inside a function',
                              'Run SELECT create_distributed_function(...) as a statement of its own.');
    ELSIF function IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'function_name must not be null';
    ELSIF p.oid IS NULL THEN
        RAISE undefined_function USING MESSAGE = format('function with OID %s does not exist', function::oid);
    ELSIF NOT pg_has_role(p.proowner, 'USAGE') THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('must be owner of %s %s', CASE p.prokind WHEN 'p' THEN 'procedure' ELSE 'function' END, p.proname);
    ELSIF p.pronamespace IN ('pg_catalog'::regnamespace, pg_my_temp_schema()) OR howdah.is_own_function(p.oid) THEN
        PERFORM howdah.refuse(format('function %s cannot be distributed', p.proname),
                              'Temporary and system functions stay as they are.');
    ELSIF peer IS NOT NULL AND NOT howdah.is_distributed(peer) AND NOT howdah.is_reference(peer) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('cannot colocate function %s and table %s', p.proname, howdah.name_of(peer)),
            DETAIL = 'The table named by colocate_with is not a distributed table.';
    END IF;
    SELECT place INTO routed FROM howdah.passed_arguments(p) WHERE argument_name IN (nullif(name, ''), '$' || place + 1);
    IF argument_name IS NOT NULL AND routed IS NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('function %s has no argument %L', p.proname, argument_name),
            HINT = 'Give the name of an input argument, or its position such as ''$1''.';
    END IF;
    INSERT INTO howdah.declarations VALUES (p.oid, routed, peer, path)
    ON CONFLICT ON CONSTRAINT declarations_pkey
    DO UPDATE SET argument = excluded.argument, peer = excluded.peer, path = excluded.path;
    PERFORM howdah.leave_request(jsonb_build_object('function', p.oid));
END $$;

-- A call is always delegated, so force_delegation changes nothing.
CREATE FUNCTION pg_catalog.create_distributed_function(
    function_name regprocedure, distribution_arg_name text DEFAULT NULL, colocate_with text DEFAULT 'default',
    force_delegation boolean DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.declare_function(function_name, distribution_arg_name,
                                    CASE WHEN lower(colocate_with) NOT IN ('default', 'none') THEN colocate_with::regclass END,
                                    current_schemas(false));
END $$;

-- The schemas in which a declared function's names are looked for.
CREATE FUNCTION howdah.declared_path(p pg_proc) RETURNS name[] LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own text := (SELECT option_value FROM pg_options_to_table(p.proconfig) WHERE option_name = 'search_path');
    path name[] := (SELECT d.path FROM howdah.declarations d WHERE d.function = p.oid);
BEGIN
    IF own IS NOT NULL THEN
        PERFORM set_config('search_path', own, true);
        path := pg_catalog.current_schemas(false);
        PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
    END IF;
    RETURN CASE WHEN 'pg_catalog' = ANY (path) THEN path ELSE 'pg_catalog'::name || path END;
END $$;

CREATE FUNCTION howdah.local_result(wanted_kind text, wanted oid) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT result FROM howdah.local_code WHERE kind = wanted_kind AND object = wanted);
END $$;

-- Every schema change takes these digests of all stored code. Printing a definition would lock the tables that it names,
-- so they are made from the stored trees, and from the names that a printed one would have.
CREATE FUNCTION howdah.names_used(catalog regclass, object oid) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT string_agg(concat(pg_identify_object_as_address(d.refclassid, d.refobjid, d.refobjsubid), (
                       SELECT array_agg(enumlabel ORDER BY e.oid) FROM pg_type t, pg_enum e
                       WHERE d.refclassid = 'pg_type'::regclass AND t.oid = d.refobjid AND enumtypid IN (t.oid, t.typelem))),
                   ',' ORDER BY d.refclassid, d.refobjid, d.refobjsubid)
            FROM pg_depend d WHERE (d.classid, d.objid) = (catalog, object));
END $$;

-- Changes whenever a statement that names the relation may have to be rewritten differently.
CREATE FUNCTION howdah.relation_state(relation oid) RETURNS text LANGUAGE sql STABLE
RETURN concat(relation::regclass, howdah.local_result('view', relation) - 'text',
              (SELECT ROW(t.key, t.colocation, ARRAY(SELECT id FROM howdah.global_indexes(t.relation) ORDER BY id))
               FROM howdah.tables t WHERE t.relation = relation_state.relation),
              ARRAY(SELECT concat(attname, adbin, CASE WHEN atthasdef THEN howdah.names_used('pg_attrdef', d.oid) END, attidentity,
                                  CASE WHEN attidentity <> '' THEN pg_get_serial_sequence(relation::regclass::text, attname) END)
                    FROM pg_attribute LEFT JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum)
                    WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped ORDER BY attnum));

-- A view's copies are made with its owner's rights, and so they need the schemas that it names.
CREATE FUNCTION howdah.may_be_copied(view pg_class, below oid[]) RETURNS boolean LANGUAGE sql STABLE
RETURN NOT EXISTS (SELECT FROM unnest(below) other, howdah.named_by_rules(other) named WHERE named = (view).oid)
   AND NOT EXISTS (SELECT FROM pg_rewrite r JOIN pg_depend d ON (d.classid, d.objid) = ('pg_rewrite'::regclass, r.oid),
                               pg_identify_object(d.refclassid, d.refobjid, 0) o
                   WHERE r.ev_class = (view).oid AND d.refobjid <> (view).oid
                     AND NOT has_schema_privilege((view).relowner, to_regnamespace(o.schema), 'USAGE'));

-- A digest of some relations, and of the declared functions that they, a source or `callees` may call.
-- It has nothing else, so that DDL outdates no code that it has nothing to do with.
CREATE FUNCTION howdah.surroundings(relations oid[], source text, callees oid[]) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    states text := (SELECT string_agg(howdah.relation_state(r), ',' ORDER BY r) FROM unnest(relations) r);
    called name[];
BEGIN
    IF NOT EXISTS (SELECT FROM howdah.declarations) THEN
        RETURN md5(states);
    END IF;
    callees := callees || howdah.called_by('pg_rewrite', ARRAY(SELECT oid FROM pg_rewrite WHERE ev_class = ANY (relations)))
                       || howdah.called_by('pg_attrdef', ARRAY(SELECT oid FROM pg_attrdef WHERE adrelid = ANY (relations)));
    called := ARRAY(SELECT proname FROM pg_proc WHERE oid = ANY (callees));
    RETURN md5(concat(states, (
        SELECT string_agg(concat(o.oid, o.oid::regprocedure, howdah.local_result('function', o.oid) - 'text'), ',' ORDER BY p.oid, o.oid)
        FROM howdah.declarations d, LATERAL (SELECT oid, proname FROM pg_proc WHERE oid = d.function OFFSET 0) p,
             LATERAL (SELECT oid, pronamespace FROM pg_proc
                      WHERE proname = p.proname AND (howdah.may_name(source, p.proname) OR p.proname = ANY (called)) OFFSET 0) o
        WHERE NOT howdah.is_hidden(o.pronamespace::regnamespace::text))));
END $$;

CREATE FUNCTION howdah.may_name(source text, name name) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN strpos(lower(replace(source, '""', '"') COLLATE "C"), lower(name::text COLLATE "C")) > 0;

-- Those of `candidates` that a function may name, and what writing them reaches.
CREATE FUNCTION howdah.relations_of_function(p pg_proc, candidates oid[]) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT DISTINCT unnest(howdah.reached(c.oid, true)) FROM pg_class c
                 WHERE c.oid = ANY (candidates) AND (howdah.may_name(p.prosrc, c.relname) OR c.oid IN (
                     SELECT refobjid FROM pg_depend WHERE (classid, objid) = ('pg_proc'::regclass, p.oid)
                     UNION ALL
                     SELECT peer FROM howdah.declarations WHERE function = p.oid)));
END $$;

-- Each object that may need a version for shards, and a digest of all that this version depends on.
CREATE FUNCTION howdah.stored_code() RETURNS TABLE (kind text, object oid, fingerprint text) LANGUAGE plpgsql STABLE AS $$
DECLARE
    views oid[];
    relations oid[];
BEGIN
    views := ARRAY(
        WITH RECURSIVE above (oid) AS (
            SELECT relation FROM howdah.tables WHERE howdah.is_distributed(relation)
            UNION
            SELECT r.ev_class FROM above a
            JOIN pg_depend d ON (d.refclassid, d.refobjid, d.classid) = ('pg_class'::regclass, a.oid, 'pg_rewrite'::regclass)
            JOIN pg_rewrite r ON r.oid = d.objid AND r.ev_type = '1')
        SELECT oid FROM above JOIN pg_class c USING (oid)
        WHERE relkind = 'v' AND relpersistence <> 't' AND NOT howdah.is_hidden(relnamespace::regnamespace::text));
    relations := ARRAY(SELECT relation FROM howdah.tables) || views;
    RETURN QUERY
    SELECT 'function', p.oid, md5(concat(p, howdah.names_used('pg_proc', p.oid), d, howdah.surroundings(
               ARRAY(SELECT r FROM unnest(howdah.relations_of_function(p, relations)) r WHERE r = ANY (relations)),
               p.prosrc, p.oid || howdah.called_by('pg_proc', ARRAY[p.oid]))))
    FROM howdah.declarations d JOIN pg_proc p ON p.oid = d.function
    UNION ALL
    SELECT 'view', c.oid, md5(concat(
               c.oid::regclass, c.relowner, c.relacl, c.reloptions, c.relhasrules,
               (SELECT concat(r.ev_action, howdah.names_used('pg_rewrite', r.oid)) FROM pg_rewrite r
                WHERE r.ev_class = c.oid AND r.ev_type = '1'),
               howdah.may_be_copied(c, below), (SELECT nspacl FROM pg_namespace WHERE oid = c.relnamespace),
               ARRAY(SELECT ROW(a.attname, a.attacl, d.adbin, howdah.names_used('pg_attrdef', d.oid))
                     FROM pg_attribute a LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
                     WHERE a.attrelid = c.oid ORDER BY a.attnum),
               ARRAY(SELECT concat(t, howdah.names_used('pg_trigger', t.oid)) FROM pg_trigger t
                     WHERE t.tgrelid = c.oid ORDER BY t.oid),
               howdah.surroundings(below, '', howdah.called_by('pg_rewrite', ARRAY(SELECT oid FROM pg_rewrite WHERE ev_class = c.oid)))))
    FROM pg_class c, array_remove(howdah.reached(c.oid, false), c.oid) below WHERE c.oid = ANY (views)
    UNION ALL
    SELECT 'policy', p.oid, md5(concat(p.polname, p.polqual, p.polwithcheck, howdah.names_used('pg_policy', p.oid),
                                       howdah.surroundings(ARRAY(SELECT DISTINCT unnest(howdah.reached(r, false)) FROM unnest(named) r),
                                                           '', howdah.called_by('pg_policy', ARRAY[p.oid]))))
    FROM pg_policy p, LATERAL (
        SELECT array_agg(DISTINCT d.refobjid) FILTER (WHERE d.refclassid = 'pg_class'::regclass),
               bool_or(d.refclassid = 'pg_proc'::regclass AND d.refobjid IN (SELECT function FROM howdah.declarations))
        FROM pg_depend d WHERE (d.classid, d.objid) = ('pg_policy'::regclass, p.oid)) uses (named, calls_declared)
    WHERE howdah.is_distributed(p.polrelid) AND (calls_declared OR concat(p.polqual, p.polwithcheck) LIKE '%{SUBLINK%');
END $$;

-- What the planner's struct `StoredCode` needs, and the path by which to look up its names.
CREATE FUNCTION howdah.describe_code(kind text, object oid) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE kind
        WHEN 'function' THEN (
            SELECT jsonb_build_object(
                'path', howdah.declared_path(p), 'name', p.proname, 'language', l.lanname,
                'arguments', coalesce(p.proargnames, '{}'),
                'colocation', (SELECT colocation FROM howdah.tables WHERE relation = d.peer),
                'body', coalesce(regexp_replace(regexp_replace(howdah.pg_get_function_sqlbody(p.oid), '^RETURN', 'SELECT'),
                                                '^BEGIN ATOMIC(.*)END$', '\1'), howdah.as_given(p.prosrc)))
            FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang JOIN howdah.declarations d ON d.function = p.oid
            WHERE p.oid = object)
        WHEN 'view' THEN (
            SELECT jsonb_build_object('definition', CASE
                       WHEN howdah.may_be_copied(c, array_remove(howdah.reached(c.oid, false), c.oid))
                       THEN howdah.pg_get_viewdef(c.oid) END)
            FROM pg_class c WHERE c.oid = object)
        WHEN 'policy' THEN (
            SELECT jsonb_build_object('table', polrelid::regclass::text, 'using', pg_get_expr(polqual, polrelid),
                                      'check', pg_get_expr(polwithcheck, polrelid))
            FROM pg_policy WHERE oid = object)
        END;
END $$;

CREATE FUNCTION howdah.current_code() RETURNS howdah.local_code[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT ROW(s.*, NULL)::howdah.local_code FROM howdah.stored_code() s);

CREATE FUNCTION howdah.is_recorded(current howdah.local_code[]) RETURNS boolean LANGUAGE sql STABLE
RETURN NOT EXISTS (SELECT FROM unnest(current) c FULL JOIN howdah.local_code l USING (kind, object, fingerprint)
                   WHERE c.kind IS NULL OR l.kind IS NULL);

-- Transactions keep the records and the copies without waiting for each other, and take turns only to commit.
CREATE TABLE howdah.commit_turn ();

CREATE FUNCTION howdah.take_turn() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('howdah.changes_code', true) = 'on' THEN
        LOCK TABLE howdah.commit_turn IN SHARE ROW EXCLUSIVE MODE;
    ELSE
        LOCK TABLE howdah.commit_turn IN ROW EXCLUSIVE MODE;
    END IF;
END $$;

CREATE FUNCTION howdah.records_digest() RETURNS text LANGUAGE sql STABLE
RETURN md5(concat(ARRAY(SELECT fingerprint FROM howdah.local_code ORDER BY kind, object),
                  ARRAY(SELECT relation FROM howdah.tables WHERE EXISTS (SELECT FROM howdah.local_code) ORDER BY relation)));

-- Precedes the commit of a schema change. False if one that has committed meanwhile has outdated its copies.
CREATE FUNCTION howdah.confirm_copies(key text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    installed text := nullif(current_setting('howdah.installed_code', true), '');
BEGIN
    PERFORM howdah.check_key(key);
    IF installed IS NULL THEN
        RETURN true;
    END IF;
    PERFORM howdah.take_turn();
    IF installed = howdah.records_digest() AND howdah.is_recorded(howdah.current_code()) THEN
        RETURN true;
    END IF;
    PERFORM set_config('howdah.changes_code', 'on', true), howdah.take_turn();
    RETURN false;
END $$;
CALL howdah.make_exact('howdah.confirm_copies');

-- Records the results of the last round, and returns the objects that are stale now. One's result can outdate another's.
CREATE FUNCTION howdah.stale_code(key text, results jsonb) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    current howdah.local_code[];
BEGIN
    PERFORM howdah.check_key(key);
    IF results <> '[]' THEN
        INSERT INTO howdah.local_code SELECT * FROM jsonb_populate_recordset(NULL::howdah.local_code, results)
        ON CONFLICT (kind, object) DO UPDATE SET fingerprint = excluded.fingerprint, result = excluded.result;
    END IF;
    current := howdah.current_code();
    IF howdah.is_recorded(current) THEN
        PERFORM set_config('howdah.installed_code', howdah.records_digest(), true);
        -- At its commit it would not see what others have changed.
        PERFORM howdah.take_turn() WHERE howdah.has_fixed_snapshot();
        RETURN '[]';
    END IF;
    PERFORM set_config('howdah.changes_code', 'on', true);
    DELETE FROM howdah.declarations WHERE NOT EXISTS (SELECT FROM pg_proc WHERE oid = function);
    DELETE FROM howdah.local_code WHERE (kind, object) NOT IN (SELECT kind, object FROM unnest(current));
    RETURN to_jsonb(ARRAY(
        SELECT howdah.describe_code(kind, object)
            || jsonb_build_object('kind', kind, 'object', object::bigint, 'fingerprint', fingerprint,
                                  'declared', ARRAY(SELECT DISTINCT proname FROM howdah.declarations
                                                    JOIN pg_proc ON oid = function))
        FROM (SELECT kind, object, fingerprint FROM unnest(current)
              EXCEPT SELECT kind, object, fingerprint FROM howdah.local_code) stale));
END $$;
CALL howdah.make_exact('howdah.stale_code');

-- The copies of a function stand in schemas that are numbered after the first declared one of its name, so that
-- overloads stay together.
CREATE FUNCTION howdah.function_family(p pg_proc) RETURNS bigint LANGUAGE sql STABLE
RETURN (SELECT min(o.oid::bigint) FROM pg_proc o JOIN howdah.declarations d ON d.function = o.oid
        WHERE (o.proname, o.pronamespace) = ((p).proname, (p).pronamespace));

-- What howdah.install_code needs, with each object after those that it uses.
CREATE FUNCTION howdah.code_to_install() RETURNS jsonb LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
RETURN to_jsonb(ARRAY(
    SELECT jsonb_build_object(
               'kind', l.kind, 'text', result -> 'text', 'colocation', result -> 'colocation',
               'stamp', md5(concat(fingerprint, result)), 'policy', y.polname,
               'name', coalesce(p.oid::regprocedure::text, coalesce(c.oid, y.polrelid)::regclass::text),
               'namespace', coalesce(howdah.function_family(p), c.relnamespace::bigint))
    FROM howdah.local_code l
    LEFT JOIN pg_proc p ON l.kind = 'function' AND p.oid = l.object
    LEFT JOIN pg_class c ON l.kind = 'view' AND c.oid = l.object
    LEFT JOIN pg_policy y ON l.kind = 'policy' AND y.oid = l.object
    WHERE result IS NOT NULL
    ORDER BY l.kind, cardinality(howdah.reached(c.oid, false)), l.object));

-- The planner's struct `Delegation`. NULL for a function that has no copies.
CREATE FUNCTION howdah.delegation_facts(p pg_proc) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    result jsonb := CASE WHEN p.oid >= 16384 THEN howdah.local_result('function', p.oid) END;
BEGIN
    IF result IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN json_build_object(
        'colocation', result -> 'colocation', 'namespace', howdah.function_family(p),
        'schema', (SELECT nspname FROM pg_namespace WHERE oid = p.pronamespace),
        'argument_types', oidvectortypes(p.proargtypes), 'changes_indexes', result -> 'changes_indexes',
        'argument', (SELECT json_build_object('position', a.place, 'name', coalesce(a.name, ''))
                     FROM howdah.declarations d JOIN howdah.passed_arguments(p) a ON a.place = d.argument
                     WHERE d.function = p.oid),
        'key', (SELECT facts
                FROM (SELECT relation, key FROM howdah.tables
                      WHERE colocation = (result ->> 'colocation')::bigint AND key > 0 ORDER BY relation LIMIT 1) t,
                     json_array_elements(howdah.column_facts(t.relation)) facts
                WHERE (facts ->> 'number')::int = t.key));
END $$;

-- The planner's struct `ViewCopy`.
CREATE FUNCTION howdah.copy_facts(view pg_class) RETURNS json LANGUAGE sql STABLE
RETURN (SELECT json_build_object(
            'colocation', result -> 'colocation', 'key', result -> 'key',
            'is_writable', NOT EXISTS (SELECT FROM unnest(howdah.reached((view).oid, false)) v JOIN pg_class c ON c.oid = v
                                       WHERE relkind = 'v' AND (
                                           EXISTS (SELECT FROM pg_trigger WHERE tgrelid = v AND tgtype & 1 = 0)
                                           OR EXISTS (SELECT FROM pg_rewrite WHERE ev_class = v AND ev_type <> '1'))
                                          OR howdah.is_distributed(v) AND EXISTS (SELECT FROM howdah.statement_triggers(v))))
        FROM howdah.local_result('view', (view).oid) result WHERE result IS NOT NULL);

-- The default of the column to which an INSERT into a view's column goes. Bits 4 and 64 of tgtype mean INSTEAD OF INSERT.
CREATE FUNCTION howdah.default_below(view oid, number int2) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    below jsonb := howdah.local_result('view', view) -> 'below';
BEGIN
    IF below ->> 'table' IS NULL OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = view AND tgtype & 68 = 68) THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT facts ->> 'default' FROM json_array_elements(howdah.column_facts((below ->> 'table')::oid)) facts
            WHERE facts ->> 'number' = below -> 'columns' ->> (number - 1));
END $$;
