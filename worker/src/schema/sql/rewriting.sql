-- Rewrites SQL and PL/pgSQL that the planner cannot see, so that it reads the views of disguises.sql and calls the
-- functions of stand_ins.sql. Strings stay as they are: the text of an EXECUTE is rewritten when it is run.

-- Undoes howdah.as_run, also where PostgreSQL has parsed the result and printed it again.
CREATE FUNCTION howdah.as_given(source text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN strpos(source, 'howdah') = 0 THEN source ELSE regexp_replace(regexp_replace(
    source,
    '\( ?SELECT howdah\.(?:files|databases)\(\)[^)]*\), |(?:/\*\*/)?howdah\.dynamic_sql\(|, howdah\.search_path\(\)\)'
    '|(?:IF|SELECT) howdah\.check_roles_watched\(\)(?: THEN END IF)?; |(?: \*)? FROM howdah\.shown_\w+\(\)', '', 'g'),
    '/\*("?pg_catalog"?)\*/howdah|/\*(show)\*/SELECT|(?:/\*\*/)?\mhowdah\.'
    '(?="?(?:pg_(?!notify)|statement_timestamp|set_config|current_setting|ts_stat|ts_rewrite|\w+_to_xml))', '\1\2', 'gi') END;

-- The dollar-quoted string or the comment that `source` begins with. One that never ends takes all.
CREATE FUNCTION howdah.enclosed(source text, opening text) RETURNS text LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS $$
DECLARE
    size int := length(opening);
    depth int := 1;
    step int;
BEGIN
    WHILE depth > 0 LOOP
        step := CASE opening WHEN '/*' THEN regexp_instr(substr(source, size + 1), '/\*|\*/')
                             ELSE strpos(substr(source, size + 1), opening) END;
        IF step = 0 THEN
            RETURN source;
        END IF;
        depth := depth + CASE substr(source, size + step, 2) WHEN '/*' THEN 1 ELSE -1 END;
        size := size + step - 1 + length(opening);
    END LOOP;
    RETURN left(source, size);
END $$;

-- The pieces of a source, blanks and comments too. No regular expression finds the end of a dollar quote or of a comment
-- that holds another.
CREATE FUNCTION howdah.tokens(source text) RETURNS text[] LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS $body$
DECLARE
    pattern text := $re$\s+|--[^\n\r]*|/\*(?:(?:[^*/]|[*]+[^*/]|/+[^*/])*[*]+/)?|[eE]'(?:[^'\\]|\\.|'')*'|'(?:[^']|'')*'$re$
        || $re$|"(?:[^"]|"")*"|\$(?:(?:[a-zA-Z_]|[^\x01-\x7f])(?:\w|[^\x01-\x7f])*)?\$|(?:\w|[^\x01-\x7f])(?:[\w$]|[^\x01-\x7f])*|.$re$;
    tokens text[] := '{}';
    token text;
    is_opening boolean;
    taken int;
BEGIN
    WHILE source <> '' LOOP
        taken := 0;
        FOREACH token IN ARRAY ARRAY(SELECT hit[1] FROM regexp_matches(source, pattern, 'g') hit) LOOP
            is_opening := token = '/*' OR token LIKE '$%$';
            IF is_opening THEN
                token := howdah.enclosed(substr(source, taken + 1), token);
            END IF;
            tokens := tokens || token;
            taken := taken + length(token);
            EXIT WHEN is_opening;
        END LOOP;
        source := substr(source, taken + 1);
    END LOOP;
    RETURN tokens;
END $body$;

-- Whether a relation's name, unqualified, means a catalog that has a view in the schema `howdah`.
CREATE FUNCTION howdah.is_disguised(wanted text, path name[]) RETURNS boolean LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM howdah.disguises WHERE catalog = (
        SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.relname = wanted::name AND n.nspname = ANY (path) ORDER BY array_position(path, n.nspname) LIMIT 1));
END $$;

-- The arguments that a built-in function's stand-in takes before its own. NULL if the call needs no stand-in.
-- `following` has the words after the call's parenthesis.
CREATE FUNCTION howdah.leading_arguments(function text, following text[]) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN function IN ('set_config', 'current_setting') THEN CASE
        WHEN array_to_string(following, '') !~* $re$^'(?!synchronous_commit)[\w.]+'(::text)?[,)]$re$ THEN '' END
    WHEN function ~ '^pg_(relation|table|indexes|total_relation)_size$' THEN '(SELECT howdah.files()), '
    WHEN function = 'pg_database_size' THEN '(SELECT howdah.databases()), '
    WHEN function IN ('pg_backend_pid', 'pg_blocking_pids', 'pg_cancel_backend', 'pg_terminate_backend', 'statement_timestamp')
        OR function ~ '^(pg_get_(functiondef|function_sqlbody|viewdef|ruledef)|ts_stat|ts_rewrite|(query|table|schema|database)_to_xml\w*)$'
        THEN '' END;

-- A quick test, which most code fails.
CREATE FUNCTION howdah.may_need_rewriting(source text) RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN source ~* ('\m(pg_|execute|statement_timestamp|set_config|synchronous_commit|crosstab|ts_stat|ts_rewrite|show\s+all|grant\M'
                  '|revoke\M|(create|alter|drop)\s+(role|user|group|database)\M)|_to_xml|current_setting\s*\((?!''[\w.]+''[,):])');

-- The string that is the body of a DO statement, as it is to run.
CREATE FUNCTION howdah.block_as_run(string text, path name[]) RETURNS text LANGUAGE plpgsql STABLE PARALLEL SAFE AS $body$
DECLARE
    tag text := substring(string FROM '^\$[^$]*\$');
BEGIN
    RETURN CASE WHEN tag IS NULL THEN format($$'%s'$$, replace(howdah.as_run(
                    replace(left(substr(string, 2), -1), $$''$$, $$'$$), 'plpgsql', path), $$'$$, $$''$$))
                ELSE tag || howdah.as_run(left(substr(string, length(tag) + 1), -length(tag)), 'plpgsql', path) || tag END;
END $body$;

-- A statement, or what stands in parentheses, brackets or CASE. `clause` says what it has reached:
--   from       a FROM list
--   with       a WITH list
--   syntax     a place where FROM begins no list
--   arguments  those of a function that runs them as SQL
-- `defined` has the names of its WITH list so far, and `visible` those that hide a catalog here.
CREATE TYPE howdah.level AS (opening text, clause text, defined text[], visible text[]);

-- The source as it is to run. `language` is 'plpgsql', 'sql', or 'dynamic' for SQL that is just about to run.
-- What DDL would store stays as it is.
CREATE FUNCTION howdah.as_run(source text, language text, path name[]) RETURNS text
LANGUAGE plpgsql STABLE PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $body$
DECLARE
    opening CONSTANT text := 'howdah.dynamic_sql(';
    closing CONSTANT text := ', howdah.search_path())';
    tokens text[];
    -- The tokens that count, and their places among all. A quoted name keeps its first quote, so it equals no keyword.
    words text[];
    places int[];
    word text;
    previous text;
    following text;
    place int;
    -- The first word of the statement.
    verb text := '';
    is_first boolean;
    is_in_execute boolean := false;
    is_recursive boolean := false;
    is_qualified boolean;
    arguments text;
    level howdah.level := ROW(NULL, '', '{}', '{}');
    levels howdah.level[] := '{}';
    depth int := 0;
BEGIN
    IF NOT howdah.may_need_rewriting(source) THEN
        RETURN source;
    END IF;
    tokens := howdah.tokens(source);
    SELECT array_agg(CASE WHEN token LIKE '"%' THEN left(token, -1) ELSE lower(token COLLATE "C") END ORDER BY n), array_agg(n ORDER BY n)
    INTO words, places FROM unnest(tokens) WITH ORDINALITY t (token, n) WHERE left(token, 2) !~ '^(\s|--|/\*)';

    FOR i IN 1..coalesce(cardinality(words), 0) LOOP
        word := words[i];
        place := places[i];
        previous := coalesce(words[i - 1], ';');
        following := coalesce(words[i + 1], ';');
        is_first := depth = 0 AND (previous = ';' OR language = 'plpgsql' AND previous IN ('begin', 'then', 'else', 'loop')
                                                     AND verb NOT IN ('merge', 'with', 'create', 'alter', 'select'));
        IF is_first THEN
            -- A variable may have a keyword's name.
            verb := CASE WHEN following IN (':', '=', '.', '[') THEN '' ELSE word END;
            level := ROW(NULL, '', '{}', '{}');
            IF verb IN ('grant', 'revoke') OR verb IN ('create', 'alter', 'drop') AND following IN ('role', 'user', 'group', 'database') THEN
                PERFORM howdah.check_roles_watched() WHERE language = 'dynamic';
                tokens[place] := CASE language WHEN 'plpgsql' THEN 'IF howdah.check_roles_watched() THEN END IF; '
                                               WHEN 'sql' THEN 'SELECT howdah.check_roles_watched(); ' ELSE '' END || tokens[place];
            END IF;
        END IF;
        IF word = 'show' AND ltrim(following, '"') IN ('all', 'synchronous_commit') AND (is_first OR previous IN ('query', 'in', 'for')) THEN
            tokens[place] := format('/*%s*/SELECT', tokens[place]);
            tokens[places[i + 1]] := tokens[places[i + 1]]
                || CASE following WHEN 'all' THEN ' * FROM howdah.shown_settings()' ELSE ' FROM howdah.shown_durability()' END;
        END IF;
        IF is_in_execute AND depth = 0
            AND (word IN (';', 'into', 'using', 'loop', 'as', 'where') OR word = 'from' AND previous <> 'distinct') THEN
            tokens[place] := closing || tokens[place];
            is_in_execute := false;
        END IF;

        IF word IN ('(', '[') OR word = 'case' AND NOT is_first AND previous NOT IN ('end', 'as', '.') THEN
            depth := depth + 1;
            levels[depth] := level;
            level := ROW(word, CASE
                WHEN word <> '(' OR previous IN ('extract', 'substring', 'trim', 'overlay') THEN 'syntax'
                WHEN level.clause = 'from' AND previous IN ('from', 'join', ',', '(') THEN 'from'
                ELSE '' END, '{}', level.visible);
            IF ltrim(previous, '"') IN ('crosstab', 'crosstab2', 'crosstab3', 'crosstab4') AND NOT howdah.is_definition(verb)
                AND words[i - 2] NOT IN (')', 'as', 'ordinality') THEN
                IF EXISTS (SELECT FROM pg_extension WHERE extname = 'tablefunc') THEN
                    level.clause := 'arguments';
                    tokens[place] := '(' || opening;
                END IF;
            END IF;
        ELSIF depth > 0 AND (word IN (')', ']') OR word = 'end' AND level.opening = 'case' AND previous <> '.') THEN
            IF level.clause = 'arguments' THEN
                tokens[place] := closing || ')';
            END IF;
            level := levels[depth];
            depth := depth - 1;
        ELSIF howdah.is_definition(verb) THEN
            IF depth = 0 AND word = 'table' AND previous IN ('create', 'temp', 'temporary', 'unlogged') THEN
                verb := 'create table';
            ELSIF depth = 0 AND word = 'as' AND verb = 'create table' THEN
                verb := 'select';
            END IF;
        ELSIF verb = 'do' AND left(word, 1) IN ('''', '$') AND previous <> 'language' THEN
            IF 'language' = ANY (words[i - 2:i + 1]) AND array_to_string(words[i - 1:i - 1] || words[i + 2], '') !~ 'plpgsql' THEN
                PERFORM howdah.check_reads_no_catalog(word) WHERE language = 'dynamic';
            ELSE
                tokens[place] := howdah.block_as_run(tokens[place], path);
            END IF;
        ELSIF word = 'execute' AND language = 'plpgsql' AND depth = 0
            AND (is_first AND verb = word OR previous IN ('query', 'in', 'for')) THEN
            is_in_execute := true;
            place := coalesce(places[i + 1 + (following = 'distinct')::int] - 1, place);
            tokens[place] := tokens[place] || CASE place WHEN places[i] THEN '/**/' ELSE '' END || opening;
        ELSIF word = ',' AND level.clause = 'arguments' THEN
            tokens[place] := closing || ',' || opening;
        ELSIF level.clause = 'with' AND previous IN ('with', 'recursive', ',') THEN
            is_recursive := word = 'recursive' OR is_recursive AND previous <> 'with';
            level.visible := level.visible || level.defined;
            level.defined := ARRAY[ltrim(word, '"')];
            IF is_recursive THEN
                level.visible := level.visible || level.defined;
            END IF;
        ELSIF following = '(' AND howdah.leading_arguments(ltrim(word, '"'), words[i + 2:i + 6]) IS NOT NULL
            OR starts_with(ltrim(word, '"'), 'pg_') THEN
            word := ltrim(word, '"');
            is_qualified := previous = '.';
            CONTINUE WHEN is_qualified AND ltrim(words[i - 2], '"') <> 'pg_catalog';
            previous := coalesce(words[i - 1 - 2 * is_qualified::int], ';');
            IF following = '(' THEN
                arguments := howdah.leading_arguments(word, words[i + 2:i + 6]);
                -- It may be an alias, with its columns.
                CONTINUE WHEN arguments IS NULL OR previous = 'as' OR level.clause = 'from' AND previous IN (')', 'ordinality');
                CONTINUE WHEN NOT is_qualified AND EXISTS (
                    SELECT FROM pg_proc WHERE proname = word::name AND oid >= 16384 AND pronamespace <> 'howdah'::regnamespace);
                tokens[places[i + 1]] := '(' || arguments;
            ELSE
                CONTINUE WHEN NOT (level.clause = 'from' AND previous IN ('from', 'join', ',', '(', 'using', 'only')
                                   OR previous = 'table' OR is_qualified AND following = '.')
                    OR NOT is_qualified AND word = ANY (level.visible);
                CONTINUE WHEN NOT howdah.is_disguised(word, CASE WHEN is_qualified THEN '{pg_catalog}' ELSE path END);
            END IF;
            IF is_qualified THEN
                tokens[places[i - 2]] := format('/*%s*/howdah', tokens[places[i - 2]]);
            ELSE
                tokens[place] := CASE WHEN tokens[place] LIKE '"%' THEN '/**/' ELSE '' END || 'howdah.' || tokens[place];
            END IF;
        ELSIF previous IN ('.', 'as') AND word NOT IN ('select', 'with') OR level.clause IN ('syntax', 'arguments') THEN
            NULL;
        ELSIF word = 'with' AND (level.clause <> 'from' OR previous = '(') AND following NOT IN ('time', 'ties', 'no', 'data', 'hold') THEN
            level.clause := 'with';
        ELSIF word IN ('from', 'join') AND previous <> 'distinct' OR word = 'using' AND verb = 'merge' THEN
            level.clause := 'from';
        ELSIF word IN ('select', 'insert', 'update', 'delete', 'merge', 'table', 'values', 'where', 'group', 'having', 'window',
                       'order', 'limit', 'into', 'returning', 'for', 'when') THEN
            level := ROW(level.opening, '', '{}', level.visible || level.defined);
        END IF;
    END LOOP;
    RETURN array_to_string(tokens, '');
END $body$;

-- Whether the names in a statement with this first word are stored, or mean the objects themselves.
CREATE FUNCTION howdah.is_definition(verb text) RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN verb IN ('create', 'create table', 'alter', 'drop', 'grant', 'revoke', 'comment', 'lock', 'truncate', 'reindex', 'fetch', 'move');

CREATE FUNCTION howdah.search_path() RETURNS name[] LANGUAGE sql STABLE PARALLEL SAFE RETURN current_schemas(true);

-- Text that is about to be run, whoever made it. It pins no search_path, to be quick.
CREATE FUNCTION howdah.dynamic_sql(source text, path name[]) RETURNS text LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    IF howdah.mentions_clock(source) THEN
        source := howdah.on_transactions_clock(source);
    END IF;
    IF EXISTS (SELECT FROM howdah.unfiltered_views) THEN
        PERFORM howdah.check_views_filtered(source);
    END IF;
    RETURN CASE WHEN howdah.may_need_rewriting(source) THEN howdah.as_run(source, 'dynamic', path) ELSE source END;
END $$;

CREATE FUNCTION howdah.dynamic_sql(other anyelement, path name[]) RETURNS anyelement
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS 'SELECT other';

-- Code in other languages cannot be rewritten.
CREATE FUNCTION howdah.check_reads_no_catalog(source text) RETURNS void LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    PERFORM howdah.refuse(format('only SQL and PL/pgSQL code can read the catalog %s', lower(hit[1])),
                          'Read it through a view or an SQL function.')
    FROM regexp_matches(source, '(?:\m(?:from|join|table)\M|,)[\s(\\"]*(?:pg_catalog[\\"]*\.[\\"]*)?(pg_\w+)', 'gi') hit
    WHERE howdah.is_disguised(lower(hit[1]), '{pg_catalog}');
END $$;
