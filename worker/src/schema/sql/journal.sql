-- Event triggers. At home they record what a statement's DDL did, so that the coordinator can repeat it in the other
-- groups and on the shards. Everywhere they refuse DDL that the coordinator knows nothing of.

-- A transaction takes its own entries out again before it commits.
CREATE UNLOGGED TABLE howdah.journal (
    transaction xid8 NOT NULL DEFAULT pg_current_xact_id(),
    position bigint NOT NULL DEFAULT howdah.next_position(),
    -- A command is 'permanent' or 'temporary'. A relation is 'touched', 'rewritten' or 'dropped'.
    -- A 'schema' is new, and its id stands in `relation`.
    kind text NOT NULL,
    relation oid,
    command jsonb,
    PRIMARY KEY (transaction, position)
);

-- The mode, unless the command comes from a function that the client's statement happens to call.
-- The daemons' commands on scratch tables count as maintenance.
-- `depth` is howdah.call_depth() in the event trigger.
CREATE FUNCTION howdah.command_mode(depth int) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT CASE WHEN mode IS NULL AND depth = 1 AND howdah.is_maintenance() THEN 'maintenance'
                    WHEN mode IS NULL AND depth = 1
                        AND current_query() ~ '^[A-Z ]+ "?howdah"?\."?scratch_' THEN 'maintenance'
                    WHEN mode = 'statement' AND depth > 1 THEN NULL
                    WHEN mode = 'replay' THEN 'statement'
                    ELSE mode END
        FROM howdah.mode() mode);

-- Whether the commands need no attention: they are Howdah's own, or come from a script that every group runs.
CREATE FUNCTION howdah.is_unwatched(mode text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN coalesce(mode IN ('reconcile', 'maintenance') OR starts_with(mode, 'extension '), false);

CREATE FUNCTION howdah.is_recording(mode text) RETURNS boolean LANGUAGE sql STABLE
RETURN coalesce(mode IN ('statement', 'block'), false) AND howdah.is_home();

-- The text of the innermost statement that a function is running.
CREATE FUNCTION howdah.running_statement() RETURNS text LANGUAGE plpgsql STABLE SET lc_messages = 'C' AS $$
DECLARE
    stack text;
    line text := E'\nSQL statement "';
BEGIN
    GET DIAGNOSTICS stack = PG_CONTEXT;
    -- The event trigger's own frame is the last of ours.
    stack := substring(stack FROM 'function howdah\.on_\w+\(\) line [^\n]*(\n.*)$');
    RETURN CASE WHEN starts_with(stack, line) AND strpos(stack, E'"\nPL/pgSQL function ') > 0
                THEN split_part(substr(stack, length(line) + 1), E'"\nPL/pgSQL function ', 1) END;
END $$;

-- What another group runs in place of CREATE TABLE AS or CREATE MATERIALIZED VIEW. The rows stay at home.
CREATE FUNCTION howdah.empty_definition(relation regclass) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT CASE c.relkind
    WHEN 'm' THEN format('CREATE MATERIALIZED VIEW %s AS %s WITH NO DATA', relation,
                         rtrim(pg_get_viewdef(relation), ';'))
    ELSE format('CREATE %s TABLE %s (%s)', CASE c.relpersistence WHEN 'u' THEN 'UNLOGGED' END, relation,
                (SELECT string_agg(format('%I %s', name, type), ', ' ORDER BY number) FROM howdah.columns
                 WHERE columns.relation = c.oid))
    END FROM pg_class c WHERE c.oid = relation);

CREATE FUNCTION howdah.note_command(mode text, tag text, temporary boolean, permanent boolean, replacement text,
                                    path text, altered oid DEFAULT NULL)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF mode IS DISTINCT FROM 'statement' AND mode IS DISTINCT FROM 'block' THEN
        IF permanent OR temporary AND NOT howdah.is_home() THEN
            PERFORM howdah.refuse(format('%s cannot be run from inside a function or trigger', tag),
                                  'Run it as a statement of its own, or in a DO block.');
        ELSIF temporary THEN
            RAISE INFO USING ERRCODE = 'HD001', MESSAGE = 'temporary objects were changed';
        END IF;
    ELSIF permanent AND current_setting('howdah.author') <> coalesce(nullif(current_setting('role'), 'none'), session_user) THEN
        PERFORM howdah.refuse(format('%s cannot be run from a SECURITY DEFINER function of another role', tag),
                              format('Run SET ROLE %I first.', current_setting('howdah.author')));
    ELSIF temporary AND permanent THEN
        PERFORM howdah.refuse(format('one %s cannot name both temporary and permanent objects', tag),
                              'Use one statement for each kind.');
    ELSIF (temporary OR permanent) AND howdah.is_home() THEN
        INSERT INTO howdah.journal (kind, command)
        VALUES (CASE WHEN temporary THEN 'temporary' ELSE 'permanent' END, jsonb_build_object(
            'tag', tag, 'path', path, 'role', current_setting('role'), 'replacement', replacement,
            'table', altered::bigint,
            'text', CASE mode WHEN 'block' THEN howdah.running_statement() END));
    END IF;
END $$;

CREATE FUNCTION howdah.refuse_hidden(identity text) RETURNS void LANGUAGE sql
RETURN howdah.refuse(format('%s is one of Howdah''s own objects and cannot be changed', identity),
                     'Change the distributed table itself, and its shards will follow.');

CREATE FUNCTION howdah.switch_mode(mode text) RETURNS void LANGUAGE sql
RETURN howdah.set_mode((SELECT cluster_key FROM howdah.installation), mode);

CREATE FUNCTION howdah.on_start() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    depth int := howdah.call_depth();
    mode text;
BEGIN
    IF TG_TAG IN ('CREATE EXTENSION', 'ALTER EXTENSION') THEN
        mode := howdah.command_mode(depth);
        PERFORM howdah.switch_mode('extension ' || mode) WHERE mode IN ('statement', 'block');
    ELSE
        PERFORM set_config('howdah.unguarded_depth', depth::text, true);
    END IF;
END $$;

-- The relation that an object of the catalogs is, or is a part of.
CREATE FUNCTION howdah.relation_of(catalog regclass, object oid) RETURNS oid LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE catalog
        WHEN 'pg_class'::regclass THEN coalesce((SELECT indrelid FROM pg_index WHERE indexrelid = object), object)
        WHEN 'pg_constraint'::regclass THEN (SELECT nullif(conrelid, 0) FROM pg_constraint WHERE oid = object)
        WHEN 'pg_trigger'::regclass THEN (SELECT tgrelid FROM pg_trigger WHERE oid = object)
        WHEN 'pg_policy'::regclass THEN (SELECT polrelid FROM pg_policy WHERE oid = object)
        WHEN 'pg_rewrite'::regclass THEN (SELECT ev_class FROM pg_rewrite WHERE oid = object)
        WHEN 'pg_statistic_ext'::regclass THEN (SELECT stxrelid FROM pg_statistic_ext WHERE oid = object) END;
END $$;

CREATE FUNCTION howdah.after_command(tag text, depth int, path text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    mode text := howdah.command_mode(depth);
    object record;
    temporary boolean := false;
    permanent boolean := tag = 'DROP OWNED';
    replacement text;
    altered oid;
    -- The commands that this one leads to have an author of their own.
    author text := current_setting('howdah.author');
BEGIN
    PERFORM set_config('howdah.unguarded_depth', '', true);
    IF tag IN ('CREATE EXTENSION', 'ALTER EXTENSION') AND starts_with(mode, 'extension ') THEN
        mode := split_part(mode, ' ', 2);
        PERFORM howdah.switch_mode(mode);
    END IF;
    IF tag IN ('CREATE EXTENSION', 'ALTER EXTENSION') THEN
        PERFORM howdah.rewrite_extensions(howdah.mode());
    ELSIF tag LIKE '% MATERIALIZED VIEW' AND tag !~ '^(ALTER|DROP)' AND (mode = 'block' OR mode IS NULL AND depth > 1) THEN
        PERFORM howdah.check_filling(objid) FROM pg_event_trigger_ddl_commands();
    END IF;
    IF howdah.is_unwatched(mode) OR tag = 'REINDEX' OR tag = 'REFRESH MATERIALIZED VIEW' AND howdah.is_home() THEN
        RETURN;
    END IF;
    FOR object IN
        SELECT d.object_identity AS identity, c.oid AS relation, c.relkind AS kind, d.objid, d.command_tag,
               coalesce(c.relnamespace::regnamespace::text, d.schema_name,
                        CASE d.object_type WHEN 'schema' THEN d.object_identity END, '') AS schema
        FROM pg_event_trigger_ddl_commands() d LEFT JOIN pg_class c ON c.oid = howdah.relation_of(d.classid, d.objid)
    LOOP
        IF howdah.is_hidden(object.schema) THEN
            PERFORM howdah.refuse_hidden(object.identity);
        ELSIF starts_with(object.schema, 'pg_temp') THEN
            temporary := true;
            PERFORM howdah.check_hides_no_catalog(object.relation);
        ELSE
            permanent := true;
            INSERT INTO howdah.journal (kind, relation)
            SELECT 'touched', object.relation
            WHERE object.kind IN ('r', 'p', 'm', 'f', 'S', 'c') AND howdah.is_recording(mode);
            INSERT INTO howdah.journal (kind, relation)
            SELECT 'schema', object.objid WHERE object.command_tag = 'CREATE SCHEMA' AND howdah.is_recording(mode);
            IF starts_with(tag, 'ALTER ') AND howdah.is_distributed(object.relation) THEN
                altered := howdah.root_of(object.relation);
                PERFORM howdah.follow_at_once(object.relation) WHERE mode IN ('statement', 'block');
            END IF;
        END IF;
        IF object.command_tag = 'CREATE VIEW' THEN
            PERFORM howdah.rewrite_view(object.relation, howdah.mode());
        ELSIF tag IN ('CREATE POLICY', 'ALTER POLICY', 'CREATE RULE') THEN
            PERFORM howdah.check_trees_read_no_catalog(object.relation);
        ELSIF tag IN ('CREATE FUNCTION', 'CREATE PROCEDURE') THEN
            PERFORM howdah.rewrite_function(object.objid, howdah.mode());
        ELSIF tag IN ('CREATE TABLE AS', 'SELECT INTO', 'CREATE MATERIALIZED VIEW') THEN
            replacement := howdah.empty_definition(object.relation);
            PERFORM set_config('howdah.created', object.relation::text, true);
        ELSIF tag = 'CREATE TABLE' AND temporary THEN
            PERFORM howdah.switch_mode('reconcile');
            PERFORM howdah.set_read_guard(object.relation, false);
            PERFORM howdah.switch_mode(mode);
        END IF;
    END LOOP;
    PERFORM set_config('howdah.author', author, true);
    PERFORM howdah.note_command(mode, tag, temporary, permanent, replacement, path, altered);
END $$;
CALL howdah.make_exact('howdah.after_command');

CREATE FUNCTION howdah.after_drop(tag text, depth int, path text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    mode text := howdah.command_mode(depth);
    temporary boolean;
    permanent boolean;
BEGIN
    IF howdah.is_unwatched(mode) OR mode IS NULL AND NOT EXISTS (
        SELECT FROM pg_event_trigger_dropped_objects() WHERE original AND object_identity NOT LIKE 'howdah.scratch%'
    ) THEN
        RETURN;
    END IF;
    PERFORM howdah.refuse_hidden(object_identity) FROM pg_event_trigger_dropped_objects()
    WHERE original AND tag LIKE 'DROP %' AND tag <> 'DROP OWNED'
      AND (howdah.is_hidden(coalesce(schema_name, address_names[1]))
           OR object_type = 'trigger' AND address_names[3] IN ('howdah_guard', 'howdah_capture'));
    IF tag LIKE 'DROP %' AND tag <> 'DROP OWNED' THEN
        SELECT bool_or(is_temp), bool_or(NOT is_temp) INTO temporary, permanent
        FROM pg_event_trigger_dropped_objects(),
            coalesce(is_temporary OR starts_with(address_names[1], 'pg_temp'), false) is_temp
        WHERE original;
        PERFORM howdah.note_command(mode, tag, temporary, permanent, NULL, path);
    END IF;
    IF mode IN ('statement', 'block') THEN
        DELETE FROM howdah.schemas USING pg_event_trigger_dropped_objects() WHERE object_type = 'schema' AND objid = namespace;
        DELETE FROM howdah.lookup_indexes l USING pg_event_trigger_dropped_objects() d
        WHERE d.object_type = 'index' AND d.object_name = l.name
          AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = l.relation AND howdah.name_of(indexrelid) = l.name);
        WITH forgotten AS (
            DELETE FROM howdah.tables WHERE relation = ANY (ARRAY(
                SELECT objid FROM pg_event_trigger_dropped_objects() WHERE object_type = 'table'))
            RETURNING relation
        ), shards AS (
            DELETE FROM howdah.stores WHERE relation = ANY (ARRAY(SELECT relation FROM forgotten))
        )
        INSERT INTO howdah.journal (kind, relation)
        SELECT * FROM (
            SELECT 'dropped', relation FROM forgotten
            UNION
            SELECT 'touched', howdah.find(format('%I.%I', address_names[1], address_names[2]))
            FROM pg_event_trigger_dropped_objects()
            WHERE object_type IN ('table column', 'default value') AND NOT howdah.is_hidden(address_names[1])
              AND NOT starts_with(address_names[1], 'pg_temp')
        ) entries WHERE howdah.is_home();
    END IF;
END $$;

-- Runs just before each of the next two, with the command's own rights. The other groups repeat it as the session's role.
CREATE FUNCTION howdah.note_author() RETURNS event_trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_catalog.set_config('howdah.author', current_user, true);
END $$;

-- These two pin no search_path, because they have to read the client's. Every name in them is qualified.
CREATE FUNCTION howdah.on_end() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    PERFORM howdah.after_command(TG_TAG, howdah.call_depth(), pg_catalog.current_setting('search_path'));
END $$;

CREATE FUNCTION howdah.on_drop() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    PERFORM howdah.after_drop(TG_TAG, howdah.call_depth(), pg_catalog.current_setting('search_path'));
END $$;

REVOKE EXECUTE ON FUNCTION howdah.after_command, howdah.after_drop FROM PUBLIC;

CREATE FUNCTION howdah.on_rewrite() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO howdah.journal (kind, relation)
    SELECT 'rewritten', relation FROM howdah.tables
    WHERE relation = pg_event_trigger_table_rewrite_oid() AND howdah.is_recording(howdah.mode());
END $$;

-- These commands plan the tables that they build indexes on or validate.
CREATE EVENT TRIGGER howdah_start ON ddl_command_start
WHEN TAG IN ('CREATE EXTENSION', 'ALTER EXTENSION', 'CREATE TABLE', 'ALTER TABLE', 'CREATE INDEX', 'ALTER INDEX',
             'ALTER MATERIALIZED VIEW', 'ALTER TYPE')
EXECUTE FUNCTION howdah.on_start();
CREATE EVENT TRIGGER howdah_author_of_end ON ddl_command_end EXECUTE FUNCTION howdah.note_author();
CREATE EVENT TRIGGER howdah_author_of_drop ON sql_drop EXECUTE FUNCTION howdah.note_author();
CREATE EVENT TRIGGER howdah_end ON ddl_command_end EXECUTE FUNCTION howdah.on_end();
CREATE EVENT TRIGGER howdah_drop ON sql_drop EXECUTE FUNCTION howdah.on_drop();
CREATE EVENT TRIGGER howdah_rewrite ON table_rewrite EXECUTE FUNCTION howdah.on_rewrite();
ALTER EVENT TRIGGER howdah_start ENABLE ALWAYS;
ALTER EVENT TRIGGER howdah_author_of_end ENABLE ALWAYS;
ALTER EVENT TRIGGER howdah_author_of_drop ENABLE ALWAYS;
ALTER EVENT TRIGGER howdah_end ENABLE ALWAYS;
ALTER EVENT TRIGGER howdah_drop ENABLE ALWAYS;
ALTER EVENT TRIGGER howdah_rewrite ENABLE ALWAYS;
