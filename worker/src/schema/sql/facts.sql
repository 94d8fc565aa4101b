-- What the planner needs to know about the names in a statement. It reads only catalogs that every role may read.
-- The structs in the planner's facts.rs say what each field means.

CREATE FUNCTION howdah.extension_of(catalog regclass, object oid) RETURNS name LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT e.extname FROM pg_depend d JOIN pg_extension e ON e.oid = d.refobjid
            WHERE (d.classid, d.objid, d.deptype) = (catalog, object, 'e'));
END $$;

-- Whether a function's effects cannot be told from its declaration.
CREATE FUNCTION howdah.is_opaque(function pg_proc) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN function.oid >= 16384 AND function.provolatile <> 'i'
   AND NOT (function.provolatile = 's' AND function.prolang IN (12, 13));

CREATE FUNCTION howdah.source_of(p pg_proc) RETURNS text LANGUAGE sql STABLE
RETURN concat_ws(E';\n', coalesce(pg_get_function_sqlbody((p).oid), (p).prosrc), pg_get_expr((p).proargdefaults, 0));

-- The functions that a source seems to call, but for built-in ones and what rewriting.sql has put in. Each OFFSET keeps
-- PostgreSQL from reading all functions in place of looking up a few names.
CREATE FUNCTION howdah.seemingly_called(source text) RETURNS SETOF oid LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT p.oid FROM regexp_matches(source, '(\w+)"?\s*\(', 'g') word,
         LATERAL (SELECT oid, proname, pronamespace FROM pg_proc WHERE proname = ANY (ARRAY[word[1], lower(word[1])]::name[]) OFFSET 0) p
    WHERE p.oid >= 16384
      AND NOT starts_with(p.pronamespace::regnamespace::text, 'howdah_shard_')
      AND (p.pronamespace <> 'howdah'::regnamespace OR p.proname !~ '^(dynamic_sql|search_path|check_roles_watched|shown_(settings|durability))$'
           AND NOT EXISTS (SELECT FROM pg_proc WHERE proname = p.proname AND oid < 16384 OFFSET 0));
END;

-- The sources of some functions and of every user's function that they seem to call.
CREATE FUNCTION howdah.sources(functions oid[]) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH RECURSIVE called (oid, source) AS (
            SELECT p.oid, howdah.source_of(p) FROM pg_proc p WHERE p.oid = ANY (functions)
            UNION
            SELECT callee, (SELECT howdah.source_of(p) FROM pg_proc p WHERE p.oid = callee)
            FROM called, howdah.seemingly_called(called.source) callee)
        SELECT string_agg(source, E';\n') FROM called);
END $$;

-- Whether a stable one among some functions seems to read tables, which it does in its caller's snapshot.
CREATE FUNCTION howdah.read_as_caller(functions oid[]) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    source text := howdah.sources(ARRAY(SELECT oid FROM pg_proc WHERE oid = ANY (functions) AND provolatile = 's'));
BEGIN
    RETURN EXISTS (SELECT FROM regexp_matches(source, '"([^"]+)"|(\w+)', 'g') word, pg_class c
                   WHERE c.relname = coalesce(word[1], lower(word[2]))::name AND c.oid >= 16384 AND c.relkind IN ('r', 'p', 'v', 'm')
                     AND c.relnamespace <> 'howdah'::regnamespace)
       AND source ~* '\m(from|table)\M' OR coalesce(source ~* '\mexecute\M', false);
END $$;

-- What may happen when these functions run, and the expressions whose text is given. `reads_clock` says that some
-- stored expression runs with them that does.
CREATE FUNCTION howdah.code_facts(functions oid[], expressions text, reads_clock boolean DEFAULT false) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    opaque oid[];
    bodies text := '';
    local_bodies text;
    source text;
    settings text[] := '{}';
BEGIN
    IF functions <> '{}' THEN
        opaque := ARRAY(SELECT p.oid FROM pg_proc p WHERE p.oid = ANY (functions) AND howdah.is_opaque(p));
    END IF;
    IF opaque <> '{}' THEN
        bodies := howdah.sources(opaque);
        local_bodies := (SELECT string_agg(l.result ->> 'text', ';') FROM howdah.local_code l JOIN pg_proc p ON p.oid = l.object
                         WHERE l.kind = 'function' AND (p.oid = ANY (opaque) OR strpos(lower(bodies), lower(p.proname)) > 0));
        reads_clock := reads_clock OR howdah.mentions_clock(bodies) OR howdah.relations_read_clock(ARRAY(
            SELECT DISTINCT c.oid FROM regexp_matches(bodies, '"([^"]+)"|(\w+)', 'g') word, pg_class c
            WHERE c.relname = coalesce(word[1], lower(word[2]))::name), '{default,check,policy,trigger,rule}');
    END IF;
    source := concat(bodies, ';', expressions);
    IF source ILIKE '%set%' THEN
        settings := ARRAY(
            SELECT hit[1] FROM regexp_matches(source, $re$set_config"?\s*\(\s*(?:'+([\w.$]+)'+(?:::text)?\s*,)?$re$, 'gi') hit
            UNION
            SELECT CASE lower(hit[1]) WHEN 'time' THEN 'timezone' WHEN 'schema' THEN 'search_path'
                                        WHEN 'authorization' THEN 'session_authorization' WHEN 'all' THEN NULL
                                        ELSE hit[1] END
            FROM regexp_matches(source, $re$(?:^|[;'$]|\m(?:begin|then|else|loop)|--[^\n]*\n|\*/)\s*(?:re)?set\s+$re$
                                        || '(?:local\s+|session\s+)?([\w.]+)?', 'gi') hit);
    END IF;
    -- The coordinator finds new channels when it reads the settings back.
    settings := settings || CASE WHEN source ~* '\m(un)?listen\M' THEN ARRAY[NULL] END;
    RETURN json_build_object(
        'opaque', coalesce(opaque <> '{}', false) OR settings <> '{}' OR source ~ 'advisory|pg_notify|\mlo_|setval',
        'draws', concat(bodies, local_bodies) ~* '\mnextval\s*\(' AND NOT howdah.commits(bodies),
        'notifies', howdah.mentions_notification(bodies) AND NOT howdah.commits(bodies),
        'takes_advisory_locks', bodies ~* '\mpg_(try_)?advisory_\w+\s*\(',
        'reads_clock', reads_clock, 'changes_roles', CASE WHEN bodies <> '' THEN howdah.role_changes_in(bodies) END,
        'changes_schema', bodies <> '' AND howdah.may_change_schema(bodies),
        'changes_indexes', EXISTS (SELECT FROM unnest(opaque) f WHERE howdah.local_result('function', f) -> 'changes_indexes' = 'true'),
        'uses_sequences', source ~* '(next|curr|set|last)val',
        'needs', CASE WHEN bodies <> '' THEN howdah.needs_of_code(source) WHEN source LIKE '%howdah.%' THEN howdah.needs_of(source) END,
        'settings', settings);
END $$;

-- The users' functions that some objects of one catalog call, directly or through an operator.
CREATE FUNCTION howdah.called_by(catalog regclass, objects oid[]) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF objects = '{}' THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(
        SELECT p.oid
        FROM pg_depend d
        JOIN pg_proc p ON p.oid = CASE d.refclassid
            WHEN 'pg_proc'::regclass THEN d.refobjid
            WHEN 'pg_operator'::regclass THEN (SELECT o.oprcode::oid FROM pg_operator o WHERE o.oid = d.refobjid) END
        WHERE d.classid = catalog AND d.objid = ANY (objects) AND p.pronamespace <> 'howdah'::regnamespace);
END $$;

-- The relations that a relation's rules name. A view's definition is a rule.
CREATE FUNCTION howdah.named_by_rules(relation oid) RETURNS SETOF oid LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT d.refobjid FROM pg_rewrite r JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
    WHERE r.ev_class = relation AND d.refclassid = 'pg_class'::regclass AND d.refobjid <> relation;
END;

-- A relation and those that using it reaches: through views, children and, for a write, cascading foreign keys.
CREATE FUNCTION howdah.reached(relation oid, writing boolean) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_class WHERE oid = relation AND (relhasrules OR relhassubclass OR writing AND relhastriggers)) THEN
        RETURN ARRAY[relation];
    END IF;
    RETURN ARRAY(
        WITH RECURSIVE reached (oid) AS (
            SELECT relation
            UNION
            SELECT next.oid FROM reached r, LATERAL (
                SELECT oid, relkind, relhasrules, relhassubclass FROM pg_class WHERE oid = r.oid OFFSET 0) c, LATERAL (
                SELECT named FROM howdah.named_by_rules(c.oid) named
                WHERE c.relkind = 'v' OR (writing AND c.relhasrules AND c.relkind <> 'm')
                UNION ALL
                SELECT inhrelid FROM pg_inherits WHERE c.relhassubclass AND inhparent = c.oid
                UNION ALL
                SELECT t.tgconstrrelid FROM pg_trigger t JOIN pg_constraint k ON k.oid = t.tgconstraint
                WHERE writing AND t.tgrelid = c.oid AND k.confrelid = c.oid
                  AND (k.confdeltype NOT IN ('a', 'r') OR k.confupdtype NOT IN ('a', 'r'))) next (oid))
        SELECT oid FROM reached);
END $$;

-- A type and, for a domain, those below it. The base type comes last.
CREATE FUNCTION howdah.type_chain(type oid) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    base oid := (SELECT typbasetype FROM pg_type WHERE oid = type);
BEGIN
    RETURN CASE WHEN base = 0 THEN ARRAY[type] ELSE type || howdah.type_chain(base) END;
END $$;

-- The users' functions that making a value of these types may call.
CREATE FUNCTION howdah.called_by_types(types oid[]) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    types := ARRAY(SELECT unnest(howdah.type_chain(type)) FROM unnest(types) type WHERE type >= 16384);
    IF types = '{}' THEN
        RETURN '{}';
    END IF;
    RETURN howdah.called_by('pg_constraint', ARRAY(SELECT oid FROM pg_constraint WHERE contypid = ANY (types)))
        || howdah.called_by('pg_type', ARRAY(SELECT oid FROM pg_type WHERE oid = ANY (types) AND typtype = 'd'))
        || ARRAY(SELECT castfunc FROM pg_cast WHERE casttarget = ANY (types));
END $$;

CREATE FUNCTION howdah.column_facts(relation oid) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    is_view boolean := relation >= 16384 AND (SELECT relkind = 'v' FROM pg_class WHERE oid = relation);
BEGIN
    RETURN (
        SELECT coalesce(json_agg(json_build_object(
            'name', a.attname, 'number', a.attnum, 'base_type', b.oid::int8, 'modifier', typmod,
            'plain_type', format_type(b.oid, -1), 'full_type', format_type(b.oid, typmod),
            'not_null', a.attnotnull, 'generated', a.attgenerated <> '', 'identity', a.attidentity <> '',
            'deterministic', a.attcollation IN (0, 100)
                OR (SELECT collisdeterministic FROM pg_collation WHERE oid = a.attcollation),
            'groupable', hashable OR b.typtype IN ('e', 'r', 'm') OR b.typcategory IN ('I', 'V')
                OR EXISTS (SELECT FROM pg_opclass WHERE opcintype IN (b.oid, b.typelem) AND opcdefault AND opcmethod = 403)
                OR b.typelem = 'varchar'::regtype OR (SELECT typtype = 'e' FROM pg_type WHERE oid = b.typelem) IS TRUE,
            'has_hash', hashable OR b.typtype = 'e' OR b.oid = 'cidr'::regtype
                OR EXISTS (SELECT FROM pg_opclass WHERE opcintype = b.oid AND opcdefault AND opcmethod = 405 AND b.oid < 16384),
            'hashable', hashable, 'collation', a.attcollation::int8, 'ordering', howdah.ordering(a, b),
            'default', CASE
                WHEN a.attgenerated <> '' THEN NULL
                WHEN a.attidentity <> '' THEN (
                    SELECT format('nextval(%L::regclass)', d.objid::regclass) FROM pg_depend d
                    WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = relation AND d.refobjsubid = a.attnum
                      AND d.classid = 'pg_class'::regclass AND d.deptype = 'i')
                WHEN a.atthasdef THEN (
                    SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = relation AND adnum = a.attnum)
                ELSE coalesce(CASE WHEN is_view THEN howdah.default_below(relation, a.attnum) END,
                              pg_get_expr(t.typdefaultbin, 0)) END) ORDER BY a.attnum), '[]')
        FROM pg_attribute a
        JOIN pg_type t ON t.oid = a.atttypid
        CROSS JOIN LATERAL (
            SELECT CASE WHEN t.typbasetype = 0 THEN ARRAY[t.oid] ELSE howdah.type_chain(t.oid) END OFFSET 0) types (chain)
        JOIN pg_type b ON b.oid = chain[cardinality(chain)]
        CROSS JOIN LATERAL (
            SELECT CASE WHEN t.typbasetype = 0 THEN a.atttypmod
                        ELSE (SELECT max(typtypmod) FROM pg_type WHERE oid = ANY (chain)) END OFFSET 0) modifier (typmod)
        CROSS JOIN LATERAL (
            SELECT b.oid = 'varchar'::regtype OR EXISTS (
                SELECT FROM pg_opclass WHERE opcmethod = 405 AND opcdefault AND opcintype = b.oid AND oid < 16384)
            OFFSET 0) hash (hashable)
        WHERE a.attrelid = relation AND a.attnum > 0 AND NOT a.attisdropped);
END $$;

CREATE FUNCTION howdah.view_facts(view pg_class, reads oid[], definition text) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    options text[] := ARRAY(
        SELECT option_name FROM pg_options_to_table(view.reloptions)
        WHERE CASE WHEN option_name LIKE 'security%' THEN option_value::boolean END);
BEGIN
    RETURN json_build_object(
        'definition', definition, 'reads', reads::int8[], 'barrier', 'security_barrier' = ANY (options),
        'is_recursive', EXISTS (SELECT FROM unnest(reads) below, howdah.named_by_rules(below) named
                                WHERE named = view.oid AND (SELECT relkind = 'v' FROM pg_class WHERE oid = below)),
        'may_select', has_table_privilege(view.oid, 'SELECT'),
        'write_privileges', ARRAY(
            SELECT privilege FROM unnest('{INSERT,UPDATE,DELETE}'::text[]) privilege
            WHERE has_table_privilege(view.oid, privilege) AND ('security_invoker' = ANY (options) OR NOT EXISTS (
                SELECT FROM howdah.named_by_rules(view.oid) named
                WHERE NOT (has_table_privilege(named, privilege) AND has_table_privilege(view.relowner, named, privilege))))),
        'is_plainly_updatable', pg_relation_is_updatable(view.oid, false) <> 0 AND NOT view.relhastriggers
            AND 'security_barrier' <> ALL (options) AND coalesce(view.reloptions::text, '') NOT LIKE '%check_option%'
            AND NOT EXISTS (SELECT FROM pg_attrdef WHERE adrelid = view.oid),
        'copy', howdah.copy_facts(view),
        'reads_catalogs', howdah.read_catalogs(reads),
        'may_select_a_column', has_any_column_privilege(view.oid, 'SELECT'),
        'same_rights', 'security_invoker' = ANY (options) OR pg_get_userbyid(view.relowner) = current_user OR NOT EXISTS (
            SELECT FROM howdah.named_by_rules(view.oid) named JOIN pg_class c ON c.oid = named
            WHERE NOT (has_table_privilege(c.oid, 'SELECT') AND has_table_privilege(view.relowner, c.oid, 'SELECT')
                       AND has_schema_privilege(c.relnamespace, 'USAGE'))
               OR c.relrowsecurity AND EXISTS (
                   SELECT FROM pg_roles r
                   WHERE (r.oid = view.relowner OR r.rolname = current_user) AND NOT (r.rolsuper OR r.rolbypassrls))));
END $$;

CREATE FUNCTION howdah.relation_facts(c pg_class) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    is_users boolean := c.oid >= 16384;
    reads oid[] := CASE WHEN is_users THEN howdah.reached(c.oid, false) ELSE '{}' END;
    writes oid[] := CASE WHEN is_users THEN howdah.reached(c.oid, true) ELSE '{}' END;
    views oid[] := ARRAY(SELECT oid FROM pg_class WHERE oid = ANY (reads) AND relkind = 'v' AND oid >= 16384);
    -- A foreign table's wrapper may keep connections.
    read_functions oid[] := ARRAY(
            SELECT w.fdwhandler FROM pg_foreign_table t JOIN pg_foreign_server s ON s.oid = t.ftserver
            JOIN pg_foreign_data_wrapper w ON w.oid = s.srvfdw WHERE t.ftrelid = ANY (reads))
        || howdah.called_by('pg_policy', ARRAY(SELECT oid FROM pg_policy WHERE polrelid = ANY (reads)))
        || howdah.called_by('pg_rewrite', ARRAY(SELECT oid FROM pg_rewrite WHERE ev_class = ANY (views)));
    defaults oid[] := ARRAY(SELECT oid FROM pg_attrdef WHERE adrelid = ANY (writes));
    write_functions oid[] := howdah.called_by('pg_attrdef', defaults)
        || howdah.called_by('pg_trigger', ARRAY(SELECT oid FROM pg_trigger WHERE tgrelid = ANY (writes) AND NOT tgisinternal))
        || howdah.called_by('pg_constraint', ARRAY(SELECT oid FROM pg_constraint WHERE conrelid = ANY (writes) AND contype = 'c'))
        || howdah.called_by('pg_rewrite', ARRAY(SELECT oid FROM pg_rewrite WHERE ev_class = ANY (writes)))
        || howdah.called_by_types(ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = ANY (writes)));
BEGIN
    RETURN json_build_object(
        'id', c.oid::int8, 'namespace', c.relnamespace::int8, 'name', c.relname, 'kind', c.relkind,
        'schema', (SELECT nspname FROM pg_namespace WHERE oid = c.relnamespace),
        'temporary', c.relpersistence = 't',
        'has_rules', c.relhasrules AND EXISTS (SELECT FROM pg_rewrite WHERE ev_class = c.oid AND ev_type <> '1'),
        'may_insert', c.relkind IN ('r', 'p') AND has_table_privilege(c.oid, 'INSERT'),
        'may_select', c.relkind IN ('r', 'p') AND has_table_privilege(c.oid, 'SELECT'),
        'has_policies', c.relrowsecurity,
        'has_local_policies', c.relrowsecurity AND row_security_active(c.oid) AND EXISTS (
            SELECT FROM pg_policy
            WHERE polrelid = c.oid AND howdah.local_result('policy', oid) ->> 'text' LIKE '%howdah_shard_%'),
        'columns', howdah.column_facts(c.oid),
        'disguise', CASE WHEN NOT is_users THEN (SELECT disguise FROM howdah.disguises WHERE catalog = c.oid) END,
        'primary_key', coalesce(
            (SELECT conkey FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p' AND NOT condeferrable), '{}'),
        'statement_triggers', CASE WHEN c.relhastriggers THEN howdah.statement_trigger_facts(c.oid) ELSE '{}' END,
        'policies_read_tables', c.relrowsecurity AND row_security_active(c.oid) AND EXISTS (
            SELECT FROM pg_policy WHERE polrelid = c.oid AND (concat(polqual, polwithcheck) ~ ':relid [1-9]'
                                                              OR howdah.read_as_caller(howdah.called_by('pg_policy', ARRAY[oid])))),
        'indexing', howdah.index_facts(c.oid, writes),
        'references_itself', EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND confrelid = c.oid),
        'foreign_keys', ARRAY(SELECT json_build_object('parent', confrelid::int8, 'columns', conkey)
                              FROM pg_constraint WHERE conrelid = c.oid AND contype = 'f'),
        'referenced_columns', ARRAY(SELECT DISTINCT unnest(confkey) FROM howdah.foreign_keys(c.oid) WHERE confrelid = c.oid),
        'dependents', ARRAY(
            WITH RECURSIVE below (oid) AS (
                SELECT conrelid FROM howdah.foreign_keys(c.oid) WHERE confrelid = c.oid
                UNION
                SELECT k.conrelid FROM below, howdah.foreign_keys(below.oid) k WHERE k.confrelid = below.oid)
            SELECT oid::int8 FROM below),
        'read_code', howdah.code_facts(read_functions, (SELECT string_agg(pg_get_viewdef(v), '') FROM unnest(views) v),
                                       howdah.relations_read_clock(reads, '{policy,rule}')),
        'write_code', howdah.code_facts(write_functions, concat(
            (SELECT string_agg(pg_get_expr(adbin, adrelid), ',') FROM pg_attrdef WHERE oid = ANY (defaults)),
            (SELECT ',nextval' FROM pg_attribute WHERE attrelid = ANY (writes) AND attidentity <> '' LIMIT 1)),
            howdah.relations_read_clock(writes, CASE c.relkind WHEN 'v' THEN '{check,trigger,default}'::text[]
                                                               ELSE '{check,trigger}' END)),
        'view', CASE WHEN c.oid = ANY (views) THEN howdah.view_facts(c, reads, howdah.pg_get_viewdef(c.oid)) END);
END $$;

-- NULL unless the type is composite.
CREATE FUNCTION howdah.field_names(type oid) RETURNS name[] LANGUAGE sql STABLE
RETURN (SELECT array_agg(attname ORDER BY attnum) FROM pg_type t JOIN pg_attribute ON attrelid = typrelid
        WHERE t.oid = type AND attnum > 0 AND NOT attisdropped);

CREATE FUNCTION howdah.function_facts(p pg_proc, shadows boolean) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- An aggregate is declared immutable whatever its parts are.
    parts oid[] := CASE WHEN p.oid < 16384 THEN '{}'
                        WHEN p.prokind = 'a' THEN howdah.called_by('pg_proc', ARRAY[p.oid])
                        ELSE ARRAY[p.oid] END;
    interpreted oid[] := '{}';
    delegation json := howdah.delegation_facts(p);
    -- CALL passes a procedure's output arguments too.
    arguments int := coalesce(CASE p.prokind WHEN 'p' THEN cardinality(p.proallargtypes) END, p.pronargs);
BEGIN
    IF parts <> '{}' THEN
        interpreted := ARRAY(SELECT oid FROM pg_proc WHERE oid = ANY (parts) AND provolatile <> 'i' AND prolang NOT IN (12, 13));
    END IF;
    RETURN jsonb_build_object(
        'builtin', p.oid < 16384, 'kind', p.prokind, 'returns_set', p.proretset, 'volatile', p.provolatile = 'v',
        'min_arguments', arguments - p.pronargdefaults, 'max_arguments', CASE WHEN p.provariadic = 0 THEN arguments END,
        'scalar', p.proallargtypes IS NULL AND (SELECT typtype IN ('b', 'e', 'r', 'm') FROM pg_type WHERE oid = p.prorettype),
        'columns', coalesce(howdah.field_names(p.prorettype), (
            SELECT array_agg(name::name ORDER BY position)
            FROM unnest(p.proargnames, p.proargmodes) WITH ORDINALITY argument (name, mode, position)
            WHERE mode IN ('o', 'b', 't') HAVING count(*) > 1 AND bool_and(coalesce(name, '') <> ''))),
        'returns_pseudo_type', p.prorettype = ANY ('{record,record[],void,cstring}'::regtype[])
                               -- As max does from PostgreSQL 18 on, which shows in its argument.
                               AND p.prorettype <> ALL (p.proargtypes),
        'extension', CASE WHEN p.oid >= 16384 THEN howdah.extension_of('pg_proc', p.oid) END,
        'reads_as_caller', interpreted <> '{}' AND howdah.read_as_caller(interpreted),
        'self_contained', interpreted = '{}', 'shadows', shadows, 'delegation', delegation,
        'needs_home', p.pronamespace = pg_my_temp_schema() OR CASE WHEN interpreted = '{}' THEN false ELSE
            regexp_replace(howdah.sources(interpreted), CASE WHEN delegation IS NULL THEN '^' ELSE 'nextval(\([^)]*\))?|(pg_)?notify' END,
                           '', 'gi') ~*
            '(next|curr|set|last)val|\mpg_(?!catalog|sleep|typeof)|\m(to_)?reg(class|type|proc|role|namespace)|information_schema|set_config|\mlo_|\mnotify\M'
            END,
        'code', howdah.code_facts(parts, NULL));
END $$;

-- The schemas in which a name is looked for, in order.
CREATE FUNCTION howdah.searched(wanted json, path name[]) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE wanted ->> 'schema'
        WHEN 'pg_temp' THEN ARRAY[pg_my_temp_schema()]
        WHEN '' THEN ARRAY(SELECT (SELECT oid FROM pg_namespace WHERE nspname = schema) FROM unnest(path) schema)
        ELSE ARRAY(SELECT oid FROM pg_namespace WHERE nspname = (wanted ->> 'schema')::name) END;
END $$;

-- `path` is the caller's search path. The settings make the SQL in the reply mean the same in any session.
CREATE FUNCTION howdah.facts(request text, path name[]) RETURNS text LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET DateStyle = ISO SET IntervalStyle = postgres SET extra_float_digits = 3
SET standard_conforming_strings = on SET quote_all_identifiers = off
SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off AS $$
BEGIN
    RETURN json_build_object(
        'has_clock_code', CASE WHEN (request::json ->> 'has_clock_code')::boolean THEN howdah.has_clock_code() END,
        'relations', ARRAY(
            SELECT json_build_array(wanted, (
                SELECT howdah.relation_facts(first.c) FROM (
                    SELECT c FROM pg_class c WHERE relname = (wanted ->> 'name')::name AND relnamespace = ANY (schemas)
                    ORDER BY array_position(schemas, relnamespace) LIMIT 1) first))
            FROM json_array_elements(request::json -> 'relations') wanted, howdah.searched(wanted, path) schemas),
        'functions', ARRAY(
            SELECT json_build_array(wanted, ARRAY(
                SELECT DISTINCT howdah.function_facts(p, false) FROM pg_proc p
                WHERE proname = (wanted ->> 'name')::name AND pronamespace = ANY (schemas)))
            FROM json_array_elements(request::json -> 'functions') wanted, howdah.searched(wanted, path) schemas),
        'operators', ARRAY(
            SELECT json_build_array(wanted, ARRAY(
                SELECT DISTINCT howdah.function_facts(p, NOT EXISTS (
                    SELECT FROM pg_type WHERE oid IN (o.oprleft, o.oprright) AND oid >= 16384 AND typtype <> 'd'))
                FROM pg_operator o JOIN pg_proc p ON p.oid = o.oprcode
                WHERE oprname = (wanted ->> 'name')::name AND oprnamespace = ANY (schemas) AND o.oid >= 16384))
            FROM json_array_elements(request::json -> 'operators') wanted, howdah.searched(wanted, path) schemas),
        'partitions', ARRAY(SELECT json_build_array(id::bigint, howdah.partition_expression(id::oid))
                            FROM json_array_elements_text(request::json -> 'partitions') id),
        'types', ARRAY(
            SELECT json_build_array(wanted, (
                SELECT json_build_object(
                    'id', t.oid::int8, 'fields', howdah.field_names(t.oid), 'temporary', t.typnamespace = pg_my_temp_schema(),
                    'opaque', howdah.code_facts(howdah.called_by_types(ARRAY[t.oid]), NULL) -> 'opaque')
                FROM pg_type t WHERE typname = (wanted ->> 'name')::name AND typnamespace = ANY (schemas)
                ORDER BY array_position(schemas, typnamespace) LIMIT 1))
            FROM json_array_elements(request::json -> 'types') wanted, howdah.searched(wanted, path) schemas));
END $$;
