-- Makes functions and DO blocks see one server. The planner cannot see into them, so their source is rewritten: it reads
-- the views of disguises.sql, and calls the functions in the schema `howdah` that have the names of built-in ones.
--
-- PostgreSQL stores the rewritten source. Whatever shows it to a client undoes the changes.

CREATE FUNCTION howdah.as_given(source text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN strpos(source, 'howdah.') = 0 THEN source ELSE regexp_replace(
    regexp_replace(source, '\( ?SELECT howdah\.(files|databases)\(\)[^)]*\), | PERFORM howdah\.check_roles_untouched\(\);', '', 'g'),
    '(?:/\*(pg_catalog\.)\*/)?\mhowdah\.(?=pg_(?!notify)|statement_timestamp|set_config|"pg_)', '\1', 'gi') END;

CREATE FUNCTION howdah.pg_get_functiondef(function oid) RETURNS text LANGUAGE sql STABLE
RETURN howdah.as_given(pg_get_functiondef(function));

CREATE FUNCTION howdah.pg_get_function_sqlbody(function oid) RETURNS text LANGUAGE sql STABLE
RETURN howdah.as_given(pg_get_function_sqlbody(function));

CREATE FUNCTION howdah.stand_in_for(name text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN name ILIKE 'pg\_catalog.%' THEN format('/*%s*/howdah.%s', left(name, 11), substr(name, 12))
            ELSE 'howdah.' || name END;

-- The arguments that a function's stand-in takes before the built-in one's. NULL if it has none.
CREATE FUNCTION howdah.leading_arguments(function text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN function ~ '^pg_(relation|table|indexes|total_relation)_size$' THEN '(SELECT howdah.files()), '
            WHEN function = 'pg_database_size' THEN '(SELECT howdah.databases()), '
            WHEN function IN ('pg_backend_pid', 'pg_blocking_pids', 'pg_cancel_backend', 'pg_terminate_backend', 'set_config',
                              'pg_get_functiondef', 'pg_get_function_sqlbody', 'statement_timestamp') THEN '' END;

-- The source as it is to run. In one that has EXECUTE, strings count as code unless their statement takes them as data.
-- What DDL would store stays as it is.
CREATE FUNCTION howdah.as_run(source text) RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $body$
DECLARE
    is_dynamic boolean := source ~* '\mexecute\M';
    -- No transaction could hold its changes to roles until the other groups have made them.
    checks_roles boolean := is_dynamic AND howdah.commits(source);
    tokens text[];
    token text;
    word text;
    previous text := ';';
    -- The word that says what the statement does.
    verb text;
    -- Whether each open parenthesis, the innermost first, has reached a FROM list.
    in_from boolean[] := '{false}';
    -- The tag of the dollar-quoted string that is open.
    open_tag text;
BEGIN
    IF source !~* '\m(pg_|statement_timestamp|set_config)' AND NOT checks_roles THEN
        RETURN source;
    END IF;
    -- A name takes an opening parenthesis with it, and set_config a first argument that is a constant.
    tokens := ARRAY(SELECT hit[1] FROM regexp_matches(howdah.as_given(source), $re$(?i)--[^\n]*|/\*(?:[^*]|\*(?!/))*\*/|\s+$re$
        || $re$|e'(?:[^'\\]|\\.|'')*'|'(?:[^']|'')*'|\$(?:[a-z_]\w*)?\$|(?:pg_catalog\.)?(?:\w+|"[^"]*")$re$
        || $re$|(?:pg_catalog\.)?(?:pg_\w+|statement_timestamp|set_config)\s*\(|(?:pg_catalog\.)?set_config\s*\((?=\s*'[\w.]+'\s*,)\s*'[\w.]+'|.$re$,
        'g') hit);
    FOR position IN 1..cardinality(tokens) LOOP
        token := tokens[position];
        CONTINUE WHEN token ~ '^(\s|--|/\*)';
        word := lower(regexp_replace(token, '^pg_catalog\.|"|(?<=\w)\s*\($', '', 'gi'));
        IF token ~ '^\$.*\$$' THEN
            open_tag := CASE WHEN open_tag IS NULL THEN token WHEN open_tag <> token THEN open_tag END;
        ELSIF open_tag IS NOT NULL AND (NOT is_dynamic OR verb IN ('create', 'data')) THEN
            CONTINUE;
        ELSIF token ~* $$^e?'$$ THEN
            IF token ~* '^e?''\s*(create(?!\s+temp\w*\s+table)|alter)\M' THEN
                verb := 'create';
            ELSIF is_dynamic AND coalesce(verb, '') NOT IN ('create', 'data') AND token !~ $$\\'$$ THEN
                tokens[position] := format($$%s'%s'$$, substring(token FROM '^[eE]?'), replace(
                    howdah.as_run(replace(substring(token FROM $$'(.*)'$$), $$''$$, $$'$$)), $$'$$, $$''$$));
            END IF;
        ELSIF word IN (';', 'loop', 'begin') OR word IN ('then', 'else') AND verb IS NULL THEN
            IF word = ';' AND verb = 'execute' AND checks_roles AND open_tag IS NULL THEN
                tokens[position] := '; PERFORM howdah.check_roles_untouched();';
            END IF;
            verb := CASE WHEN open_tag IS NOT NULL THEN verb END;
            in_from := '{false}';
        ELSIF word IN ('create', 'alter') THEN
            verb := 'create';
        ELSIF word = 'as' AND verb = 'create table' THEN
            verb := 'data';
        ELSIF word = 'table' AND verb = 'create' AND previous ~ '^(create|temp|temporary|unlogged)$' THEN
            verb := 'create table';
        ELSIF verb LIKE 'create%' OR previous = '.' THEN
            NULL;
        ELSIF word IN ('execute', 'insert', 'update', 'raise', 'perform', 'comment') THEN
            verb := coalesce(verb, CASE word WHEN 'execute' THEN word ELSE 'data' END);
            in_from[1] := false;
        ELSIF token ~ '\(' AND token !~ '^"' THEN
            IF token ~ '.\($' AND howdah.leading_arguments(word) IS NOT NULL THEN
                tokens[position] := howdah.stand_in_for(token) || howdah.leading_arguments(word);
            END IF;
            in_from := (in_from[1] AND token = '(' AND previous IN ('from', 'join', ',', '(')) || in_from;
        ELSIF word = ')' THEN
            in_from := coalesce(nullif(in_from[2:], '{}'), '{false}');
        ELSIF word = 'from' AND previous <> 'distinct' OR word = 'join' THEN
            in_from[1] := true;
        ELSIF word IN ('select', 'values', 'where', 'group', 'order', 'into', 'returning', 'then', 'union') THEN
            in_from[1] := false;
        ELSIF starts_with(word, 'pg_') AND in_from[1] AND previous IN ('from', 'join', ',', '(')
            AND EXISTS (SELECT FROM howdah.disguises WHERE catalog = to_regclass(format('pg_catalog.%I', word))) THEN
            tokens[position] := howdah.stand_in_for(token);
        END IF;
        previous := word;
    END LOOP;
    RETURN array_to_string(tokens, '');
END $body$;

-- Follows the command that defines a function.
CREATE FUNCTION howdah.rewrite_function(function oid, mode text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    p pg_proc := (SELECT p FROM pg_proc p WHERE oid = function);
    given text := coalesce(pg_get_function_sqlbody(function), p.prosrc);
    rewritten text := CASE WHEN p.prolang IN (SELECT oid FROM pg_language WHERE lanname IN ('sql', 'plpgsql'))
                           THEN howdah.as_run(given) END;
BEGIN
    IF rewritten IS NULL OR rewritten = given THEN
        RETURN;
    ELSIF p.prosqlbody IS NULL THEN
        UPDATE pg_proc SET prosrc = rewritten WHERE oid = function;
    ELSE
        PERFORM howdah.switch_mode('reconcile');
        PERFORM howdah.execute_as(p.proowner, replace(pg_get_functiondef(function), given, rewritten));
        PERFORM howdah.switch_mode(mode);
    END IF;
END $$;

-- Text that was rewritten as a query may yet end up in a view, which a dump would then show.
CREATE FUNCTION howdah.check_names_no_stand_in(view oid) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM howdah.refuse('a view cannot be put together from a query on the catalogs that its code keeps apart',
                          'Write CREATE VIEW and its query in one string.')
    FROM howdah.named_by_rules(view) named JOIN pg_class c ON c.oid = named WHERE relnamespace = 'howdah'::regnamespace;
END $$;

-- The planner's struct `Needs` for rewritten source. What is provided ends with the transaction, so code that commits
-- gets none of it, and is refused where it would matter.
CREATE FUNCTION howdah.needs_of(source text) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    used text[] := ARRAY(SELECT DISTINCT lower(hit[1]) FROM regexp_matches(source, '\mhowdah\."?(\w+)', 'g') hit);
    reads_session boolean := used && '{pg_backend_pid,statement_timestamp,check_roles_untouched}';
    provisions jsonb[] := '{}';
BEGIN
    IF used = '{}' OR howdah.commits(source) THEN
        RETURN jsonb_build_object('session', reads_session, 'activity', false, 'provisions', provisions);
    END IF;
    IF EXISTS (SELECT FROM howdah.tables) THEN
        provisions := ARRAY(
            SELECT jsonb '{"Files": {"with_copies": false}}' WHERE 'files' = ANY (used)
            UNION ALL
            SELECT '"Statistics"' WHERE 'pg_stats' = ANY (used)
            UNION ALL
            SELECT jsonb_build_object('Figures', disguise -> 'figures') FROM howdah.disguises
            WHERE disguise #>> '{figures,catalog}' = ANY (used)
              AND (catalog <> 'pg_class'::regclass OR source ~* '\mrel(tuples|pages|all)'));
    END IF;
    RETURN jsonb_build_object(
        'session', reads_session,
        'activity', used && '{pg_stat_activity,pg_blocking_pids,pg_cancel_backend,pg_terminate_backend}'
                    OR EXISTS (SELECT FROM unnest(used) name WHERE howdah.lists_backends(name)),
        'provisions', provisions || ARRAY(SELECT jsonb '"Databases"' WHERE 'databases' = ANY (used)));
END $$;

-- The body of a DO block as it is to run, and what it and the functions that it seems to call need.
CREATE FUNCTION howdah.describe_block(given text) RETURNS jsonb LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    body text := howdah.as_run(given);
    called text := howdah.sources(ARRAY(SELECT howdah.seemingly_called(given)));
BEGIN
    RETURN jsonb_build_object('body', body, 'needs', howdah.needs_of(concat(body, ';', called)));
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
