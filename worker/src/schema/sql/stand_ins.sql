-- Makes functions, views and DO blocks see one server. They are stored as rewriting.sql makes them, and call the functions
-- in the schema `howdah` that have the names of built-in ones. Whatever shows their source to a client undoes the changes.

CREATE FUNCTION howdah.check_exportable(is_catalog boolean) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF is_catalog THEN
        PERFORM howdah.refuse('a whole catalog or database cannot be mapped to XML', 'Use query_to_xml, or map each schema of your own.');
    END IF;
    RETURN true;
END $$;

-- The stand-ins of the functions that print definitions, and of those that run queries.
DO $$ BEGIN
    EXECUTE (
        SELECT string_agg(format(
            'CREATE FUNCTION howdah.%I(%s) RETURNS %s LANGUAGE sql %s BEGIN ATOMIC SELECT %s; END',
            proname, pg_get_function_arguments(oid), pg_get_function_result(oid), CASE WHEN provolatile <> 'v' THEN 'STABLE' END,
            format(CASE
                WHEN proname ~ '^pg_get_' THEN 'howdah.as_given(%s)'
                WHEN proname ~ '^table_' THEN '%s WHERE howdah.check_exportable(howdah.is_disguised(howdah.name_of($1), '
                    'ARRAY[(SELECT relnamespace::regnamespace::name FROM pg_class WHERE oid = $1)]))'
                WHEN proname ~ '^schema_' THEN $sql$%s WHERE howdah.check_exportable($1 = 'pg_catalog' OR howdah.is_hidden($1))$sql$
                WHEN proname ~ '^database_' THEN '%s WHERE howdah.check_exportable(true)'
                ELSE '* FROM %s' END, call)), '; ')
        FROM pg_proc, LATERAL (
            SELECT format('pg_catalog.%I(%s)', proname, string_agg(format(
                       CASE WHEN type = 'text'::regtype AND (proname ~ '^(query_|ts_stat)' AND n = 1 OR proname = 'ts_rewrite')
                            THEN 'howdah.dynamic_sql($%s, howdah.search_path())' ELSE '$%s' END, n), ', ' ORDER BY n))
            FROM unnest(proargtypes) WITH ORDINALITY argument (type, n)) c (call)
        WHERE oid < 16384 AND proname ~ '^(pg_get_|ts_)|_to_xml' AND howdah.leading_arguments(proname, '{}') IS NOT NULL);
END $$;

-- Follows the command that defines a function.
CREATE FUNCTION howdah.rewrite_function(function oid, mode text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    p pg_proc := (SELECT p FROM pg_proc p WHERE oid = function);
    given text := coalesce(pg_get_function_sqlbody(function), p.prosrc);
    rewritten text := howdah.function_as_run(p, given);
BEGIN
    IF rewritten = given THEN
        RETURN;
    ELSIF p.prosqlbody IS NULL THEN
        UPDATE pg_proc SET prosrc = rewritten WHERE oid = function;
    ELSE
        PERFORM howdah.switch_mode('reconcile');
        PERFORM howdah.execute_as(p.proowner, replace(pg_get_functiondef(function), given, rewritten));
        PERFORM howdah.switch_mode(mode);
    END IF;
END $$;

CREATE FUNCTION howdah.function_as_run(p pg_proc, body text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    language pg_language := (SELECT l FROM pg_language l WHERE oid = p.prolang);
BEGIN
    IF language.lanname NOT IN ('sql', 'plpgsql') THEN
        PERFORM howdah.check_reads_no_catalog(body) WHERE language.lanispl;
    ELSIF howdah.may_need_rewriting(body) THEN
        RETURN howdah.as_run(body, language.lanname, CASE WHEN p.prosqlbody IS NULL THEN howdah.declared_path(p) ELSE '{pg_catalog}' END);
    END IF;
    RETURN body;
END $$;

CREATE FUNCTION howdah.query_as_run(definition text) RETURNS text LANGUAGE sql STABLE
RETURN howdah.as_run(definition, 'sql', '{pg_catalog}');

-- What the catalogs said of each rewritten view when it was as given.
CREATE TABLE howdah.given_views (relation oid PRIMARY KEY, action pg_node_tree NOT NULL, updatable int2[] NOT NULL);
GRANT SELECT ON howdah.given_views TO PUBLIC;

-- Those that could not be rewritten. It may also list some that are gone. It only spares dynamic SQL a look for them.
CREATE TABLE howdah.unfiltered_views (relation oid NOT NULL);
GRANT SELECT ON howdah.unfiltered_views TO PUBLIC;

CREATE FUNCTION howdah.check_views_filtered(source text) RETURNS void
LANGUAGE plpgsql STABLE PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.refuse(format('SQL that is passed to a function cannot use view "%s", which needs a catalog itself', view),
                          'Make the view do without the catalog''s system columns, key and row type.')
    FROM jsonb_extract_path_text(howdah.needs_of_code(source), 'provisions', '0', 'Unfiltered') view
    WHERE view IS NOT NULL AND source !~* '^\s*(create|alter|drop|grant|revoke|comment)\M';
END $$;

CREATE FUNCTION howdah.pg_column_is_updatable(view regclass, number int2, with_triggers boolean) RETURNS boolean LANGUAGE sql STABLE
RETURN coalesce((SELECT number = ANY (updatable) FROM howdah.given_views WHERE relation = view AND NOT with_triggers),
                pg_column_is_updatable(view, number, with_triggers));

-- Follows the command that defines a view, which keeps the dependencies that its user gave it. One that needs the
-- catalog itself, for its system columns, its key or its row type, stays as it is.
CREATE FUNCTION howdah.rewrite_view(view oid, mode text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    c pg_class := (SELECT c FROM pg_class c WHERE oid = view);
    given text := pg_get_viewdef(view);
    rewritten text := howdah.query_as_run(given);
    rule oid;
    dependencies pg_depend[];
BEGIN
    DELETE FROM howdah.given_views WHERE relation = view;
    IF rewritten = given THEN
        RETURN;
    END IF;
    DELETE FROM howdah.given_views WHERE relation IN (
        SELECT relation FROM howdah.given_views WHERE howdah.name_of(relation) IS NULL FOR UPDATE SKIP LOCKED);
    rule := (SELECT oid FROM pg_rewrite WHERE ev_class = view AND ev_type = '1');
    INSERT INTO howdah.given_views
    SELECT view, ev_action, ARRAY(SELECT n FROM unnest(howdah.stored_columns(view)) n WHERE pg_column_is_updatable(view, n, false))
    FROM pg_rewrite WHERE oid = rule;
    dependencies := ARRAY(SELECT d FROM pg_depend d WHERE (classid, objid) = ('pg_rewrite'::regclass, rule));
    PERFORM howdah.switch_mode('reconcile');
    PERFORM howdah.execute_as(c.relowner, format('CREATE OR REPLACE VIEW %s.%I %s AS %s', c.relnamespace::regnamespace, c.relname,
                                                 howdah.view_options(c), rewritten));
    IF howdah.pg_get_viewdef(view) <> howdah.as_given(given) THEN
        RAISE invalid_object_definition;
    END IF;
    DELETE FROM pg_depend WHERE (classid, objid) = ('pg_rewrite'::regclass, rule);
    INSERT INTO pg_depend SELECT * FROM unnest(dependencies);
    PERFORM howdah.switch_mode(mode);
EXCEPTION WHEN syntax_error_or_access_rule_violation OR feature_not_supported THEN
    DELETE FROM howdah.given_views WHERE relation = view;
    INSERT INTO howdah.unfiltered_views SELECT view EXCEPT TABLE howdah.unfiltered_views;
END $$;

-- Follows an extension's script.
CREATE FUNCTION howdah.rewrite_extensions(mode text) RETURNS void LANGUAGE plpgsql SET check_function_bodies = off AS $$
BEGIN
    PERFORM howdah.rewrite_function(oid, mode) FROM (
        SELECT p.oid FROM pg_proc p JOIN pg_depend d ON (d.classid, d.objid, d.deptype) = ('pg_proc'::regclass, p.oid, 'e')
        WHERE p.prolang NOT IN (12, 13) AND age(p.xmin) <= 0 AND strpos(p.prosrc, 'howdah.') = 0
          AND (p.prosqlbody IS NOT NULL OR howdah.may_need_rewriting(p.prosrc)) OFFSET 0) functions;
    PERFORM howdah.rewrite_view(ev_class, mode) FROM (
        SELECT r.ev_class FROM pg_rewrite r JOIN pg_class c ON c.oid = r.ev_class AND c.relkind = 'v' AND r.ev_type = '1'
        JOIN pg_depend d ON (d.classid, d.objid, d.deptype) = ('pg_class'::regclass, c.oid, 'e') WHERE age(r.xmin) <= 0 OFFSET 0) views;
END $$;

-- Follows a command of a function or a DO block on a materialised view, whose query the planner has not seen.
CREATE FUNCTION howdah.check_filling(view oid) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM howdah.refuse(format('a function or DO block cannot fill materialized view "%s", which reads the catalogs', relname),
                          'Refresh it in a statement of its own, or make it read them through a view.')
    FROM pg_class, pg_get_viewdef(oid) definition
    WHERE oid = view AND relispopulated AND howdah.query_as_run(definition) ~ '\mhowdah\."?pg_';
END $$;

-- Follows the command that defines a policy or a rule, which are not rewritten.
CREATE FUNCTION howdah.check_trees_read_no_catalog(relation oid) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM howdah.refuse(format('a policy or a rule cannot read the catalog %s', catalog::regclass), 'Read it through a view or a function.')
    FROM (SELECT concat(polqual, polwithcheck) FROM pg_policy WHERE polrelid = relation
          UNION ALL SELECT concat(ev_qual, ev_action) FROM pg_rewrite WHERE ev_class = relation AND ev_type <> '1') trees (tree)
    JOIN howdah.disguises ON strpos(tree, format(':relid %s ', catalog)) > 0;
END $$;

-- Stored code was rewritten when the name meant the catalog.
CREATE FUNCTION howdah.check_hides_no_catalog(relation oid) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM howdah.refuse(format('a temporary relation cannot have the name of the catalog %s', relname), 'Give it another name.')
    FROM pg_class WHERE oid = relation AND starts_with(relname, 'pg_') AND howdah.is_disguised(relname, '{pg_catalog}');
END $$;

-- The planner's struct `Needs` for rewritten source. What is provided ends with the transaction, so code that commits
-- gets none of it. Whatever finds that it lacks something refuses.
CREATE FUNCTION howdah.needs_of(source text) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    used text[] := ARRAY(SELECT DISTINCT lower(hit[1]) FROM regexp_matches(source, '\mhowdah\."?(\w+)', 'g') hit);
    is_dynamic boolean := used && '{dynamic_sql,query_to_xml,query_to_xml_and_xmlschema}';
    reads_session boolean := is_dynamic OR used && '{pg_backend_pid,statement_timestamp}';
    provisions jsonb[] := '{}';
BEGIN
    IF used = '{}' OR howdah.commits(source) THEN
        RETURN jsonb_build_object('session', reads_session, 'activity', false, 'provisions', provisions);
    ELSIF is_dynamic THEN
        used := used || ARRAY(
            SELECT coalesce(substring(howdah.leading_arguments(lower(hit[1]), '{}') FROM 'howdah\.(\w+)'), lower(hit[1]))
            FROM regexp_matches(source, '\m(pg_\w+)', 'gi') hit);
    END IF;
    IF EXISTS (SELECT FROM howdah.tables) THEN
        provisions := ARRAY(
            SELECT jsonb '{"Files": {"with_copies": false}}' WHERE 'files' = ANY (used)
            UNION ALL
            SELECT '"Statistics"' WHERE 'pg_stats' = ANY (used)
            UNION ALL
            SELECT jsonb_build_object('Figures', disguise -> 'figures') FROM howdah.disguises
            WHERE disguise #>> '{figures,catalog}' = ANY (used)
              AND (catalog <> 'pg_class'::regclass OR source ~* '\mrel(tuples|pages|all)|\mselect\s+(\w+\.)?\*'));
    END IF;
    RETURN jsonb_build_object(
        'session', reads_session,
        'activity', used && '{pg_stat_activity,pg_blocking_pids,pg_cancel_backend,pg_terminate_backend}'
                    OR EXISTS (SELECT FROM unnest(used) name WHERE howdah.lists_backends(name)),
        'provisions', provisions || ARRAY(SELECT jsonb '"Databases"' WHERE 'databases' = ANY (used)
                                          UNION ALL SELECT '"Locks"' WHERE 'pg_locks' = ANY (used)));
END $$;

-- The same for code, with the views that it seems to name.
CREATE FUNCTION howdah.needs_of_code(source text) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    views oid[] := ARRAY(
        SELECT oid FROM pg_class
        WHERE relname = ANY (ARRAY(SELECT DISTINCT coalesce(word[1], lower(word[2]))::name
                                   FROM regexp_matches(source, '"([^"]+)"|(\w+)', 'g') word))
          AND relkind = 'v' AND oid >= 16384 AND relnamespace <> 'pg_catalog'::regnamespace
          AND NOT howdah.is_hidden(relnamespace::regnamespace::text));
    stand_ins oid[];
    definitions text;
    unfiltered name;
    needs jsonb;
BEGIN
    IF views <> '{}' THEN
        views := ARRAY(SELECT unnest(howdah.reached(view, false)) FROM unnest(views) view);
        stand_ins := ARRAY(SELECT howdah.stand_ins());
        -- Printing a view locks its tables, so only those are printed that use a catalog or a stand-in.
        views := ARRAY(SELECT ev_class FROM pg_rewrite WHERE ev_class = ANY (views) AND ev_class >= 16384 AND stand_ins && ARRAY(
            SELECT id[1]::oid FROM regexp_matches(ev_action::text, ':(?:relid|funcid) (\d+)', 'g') id));
        SELECT string_agg(definition, ''),
               min(relname) FILTER (WHERE strpos(definition, 'howdah.') = 0 AND howdah.query_as_run(definition) <> definition)
        INTO definitions, unfiltered FROM pg_class, pg_get_viewdef(oid) definition WHERE oid = ANY (views) AND relkind = 'v';
    END IF;
    needs := howdah.needs_of(concat(source, ';', definitions));
    RETURN CASE WHEN unfiltered IS NULL THEN needs
                ELSE needs || jsonb_build_object('provisions', ARRAY[jsonb_build_object('Unfiltered', unfiltered)]) END;
END $$;

-- The catalogs that have views, those views, and the functions that stand in for built-in ones.
CREATE FUNCTION howdah.stand_ins() RETURNS SETOF oid LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT unnest(ARRAY[catalog, to_regclass('howdah.' || howdah.name_of(catalog))::oid]) FROM howdah.disguises
    UNION ALL
    SELECT oid FROM pg_proc WHERE pronamespace = 'howdah'::regnamespace AND proname ~ '^(pg_|statement_timestamp|dynamic_sql|query_to)';
END $$;

-- The body of a DO block as it is to run, and what it and the functions that it seems to call need.
CREATE FUNCTION howdah.describe_block(given text, language text, path name[]) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    body text := CASE language WHEN 'plpgsql' THEN howdah.as_run(given, language, path) ELSE given END;
    called text := howdah.sources(ARRAY(SELECT howdah.seemingly_called(given)));
BEGIN
    PERFORM howdah.check_reads_no_catalog(given) WHERE language <> 'plpgsql';
    RETURN jsonb_build_object('body', body, 'needs', howdah.needs_of_code(concat(body, ';', called)));
END $$;

-- PostgreSQL lists no custom settings, so this notes those whose names are computed, for howdah.read_settings.
CREATE FUNCTION howdah.set_config(name text, value text, is_local boolean) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.note_setting_name(name);
    RETURN pg_catalog.set_config(name, value, is_local);
END $$;

CREATE FUNCTION howdah.noted_setting_names() RETURNS text[] LANGUAGE sql STABLE
RETURN coalesce(string_to_array(current_setting('howdah.setting_names', true), ' '), '{}');

CREATE FUNCTION howdah.note_setting_name(name text) RETURNS text LANGUAGE sql
RETURN CASE WHEN name ~* '^(?!howdah\.)[\w$]+(\.[\w$]+)+$' AND lower(name) <> ALL (howdah.noted_setting_names())
            THEN set_config('howdah.setting_names', array_to_string(howdah.noted_setting_names() || lower(name), ' '), false) END;
