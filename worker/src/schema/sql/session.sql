-- What a coordinator asks in order to carry a session's rows and settings from one group to another.

CREATE FUNCTION howdah.qualified_type_name(type_id oid) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('%I.%I', n.nspname, t.typname)
    FROM pg_type t JOIN pg_namespace n ON n.oid = t.typnamespace WHERE t.oid = type_id
$$;

-- Whether a collation orders strings by their bytes in UTF-8. NULL, which stands for a conflict, does not.
CREATE FUNCTION howdah.is_bytewise(collation_id oid) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN getdatabaseencoding() = 'UTF8' AND EXISTS (
        SELECT FROM pg_collation c, pg_database d
        WHERE c.oid = collation_id AND d.datname = current_database()
          AND CASE c.collprovider WHEN 'd' THEN d.datlocprovider = 'c' AND d.datcollate IN ('C', 'POSIX')
                                  ELSE c.collprovider = 'c' AND c.collcollate IN ('C', 'POSIX') END);
END
$$;

-- Only built-in scalars travel in binary: other values embed object ids, or have no binary form.
CREATE FUNCTION howdah.column_shape(type_id oid, collation_id regcollation) RETURNS json
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    base pg_type;
BEGIN
    SELECT * INTO base FROM pg_type WHERE oid = type_id;
    WHILE base.typtype = 'd' LOOP
        SELECT * INTO base FROM pg_type WHERE oid = base.typbasetype;
    END LOOP;
    RETURN json_build_object(
        'declared_type', howdah.qualified_type_name(type_id),
        'base_type', howdah.qualified_type_name(base.oid),
        'collation', CASE WHEN base.typcollation <> 0 THEN nullif(collation_id::text, '"default"') END,
        'binary', CASE WHEN base.oid < 10000 AND base.typcategory <> 'A' AND base.typarray <> 0 AND base.typsend <> 0
                       THEN json_build_object('element', base.oid::bigint, 'array', base.typarray::bigint) END,
        'is_bytewise', base.typcollation = 0 OR howdah.is_bytewise(collation_id),
        'is_pseudo', base.typtype = 'p',
        'text_ignores_settings',
            EXISTS (SELECT FROM pg_type WHERE oid IN (base.oid, base.typelem) AND typcategory IN ('B', 'E', 'S', 'U')));
END
$$;

-- Each group gives these types object ids of its own. `inner_type` is what an array, a domain or a range is made of.
CREATE FUNCTION howdah.user_types() RETURNS TABLE (id oid, name text, kind "char", inner_type oid)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT t.oid, format('%I.%I', n.nspname, t.typname),
           CASE WHEN t.typtype = 'b' AND t.typcategory = 'A' THEN 'a' ELSE t.typtype END,
           CASE t.typtype WHEN 'd' THEN t.typbasetype
                          WHEN 'r' THEN (SELECT rngsubtype FROM pg_range WHERE rngtypid = t.oid)
                          WHEN 'm' THEN (SELECT rngtypid FROM pg_range WHERE rngmultitypid = t.oid)
                          ELSE t.typelem END
    FROM pg_type t JOIN pg_namespace n ON n.oid = t.typnamespace
    WHERE t.oid >= 16384 AND n.nspname !~ '^(howdah$|howdah_shard_|pg_temp_)'
$$;

-- synchronous_commit is kept on, and shows what the session has set.
CREATE FUNCTION howdah.current_setting(name text, missing_ok boolean DEFAULT false) RETURNS text LANGUAGE sql STABLE PARALLEL SAFE
RETURN coalesce(CASE WHEN lower(name) = 'synchronous_commit' AND current_setting('synchronous_commit') = 'on'
                     THEN nullif(current_setting('howdah.synchronous_commit', true), '') END,
                current_setting(name, missing_ok));

-- What rewritten code reads in place of SHOW.
CREATE FUNCTION howdah.shown_settings() RETURNS TABLE (name text, setting text, description text) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT name, howdah.current_setting(name), short_desc FROM pg_settings;
END;

CREATE FUNCTION howdah.shown_durability() RETURNS TABLE (synchronous_commit text) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT howdah.current_setting('synchronous_commit');
END;

-- The named settings, and with `reads_all` every one that the session has assigned. It has no SET clause, which would
-- hide the session's own search_path. A last row says that the connection listens.
CREATE FUNCTION howdah.read_settings(names text[], reads_all boolean)
RETURNS TABLE (name text, value text, is_assigned boolean) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT name, current_setting(name, true), strpos(name, '.') > 0 FROM unnest(names || howdah.noted_setting_names()) name
    UNION ALL
    SELECT name, howdah.current_setting(name), true FROM pg_settings WHERE reads_all AND source = 'session'
    UNION ALL
    SELECT 'listen', NULL, false WHERE EXISTS (SELECT FROM pg_listening_channels());
END;

-- Whether a stored expression calls current_setting. Only those are written out, because that takes a lock.
CREATE FUNCTION howdah.reads_setting(tree pg_node_tree) RETURNS boolean LANGUAGE sql STABLE
RETURN tree::text ~ format(':funcid (%s|%s) ', 'current_setting(text)'::regprocedure::oid,
                           'current_setting(text, boolean)'::regprocedure::oid);

-- The custom settings that this code or any of the database's may assign or read.
CREATE FUNCTION howdah.setting_names_in_code(code text) RETURNS SETOF text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH source (code, pattern) AS (
        SELECT code, $re$'$re$
        UNION ALL
        SELECT stored, $re$(?:set_config|current_setting)\s*\(\s*'$re$ FROM (
            SELECT coalesce(pg_get_function_sqlbody(oid), prosrc) FROM pg_proc
            WHERE oid >= 16384 AND pronamespace <> 'howdah'::regnamespace AND (prosrc ILIKE '%set%' OR prosqlbody IS NOT NULL)
            UNION ALL
            SELECT concat(pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid)) FROM pg_policy
            WHERE howdah.reads_setting(coalesce(polqual, polwithcheck)) OR howdah.reads_setting(polwithcheck)
            UNION ALL
            SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE howdah.reads_setting(adbin)
            UNION ALL
            SELECT pg_get_ruledef(oid) FROM pg_rewrite WHERE oid >= 16384 AND howdah.reads_setting(ev_action)) s (stored))
    SELECT DISTINCT lower(found[1])
    FROM source, regexp_matches(source.code, format('(?:%s+|\mset\s+(?:local\s+|session\s+)?)(\w+(?:\.\w+)+)', pattern), 'gi') found
    WHERE found[1] NOT ILIKE 'howdah.%'
$$;

-- Whether any function may run the command NOTIFY.
CREATE FUNCTION howdah.code_notifies() RETURNS boolean LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (SELECT FROM pg_proc WHERE oid >= 16384 AND pronamespace <> 'howdah'::regnamespace
                                         AND coalesce(pg_get_function_sqlbody(oid), prosrc) ~* '\mnotify\M')
$$;

-- The statement that does what the protocol's function call asks.
CREATE FUNCTION howdah.fast_path_call(function oid, arguments int) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    called pg_proc;
BEGIN
    SELECT * INTO called FROM pg_proc WHERE oid = function;
    IF NOT FOUND THEN
        RAISE undefined_function USING MESSAGE = format('function with OID %s does not exist', function);
    ELSIF called.prokind <> 'f' OR called.proretset THEN
        RAISE feature_not_supported USING MESSAGE = format('cannot call function %s via fastpath interface', called.proname);
    ELSIF called.pronargs <> arguments THEN
        RAISE protocol_violation USING MESSAGE = format('function call message contains %s arguments but function requires %s',
                                                        arguments, called.pronargs);
    END IF;
    RETURN format('SELECT %s.%I(%s)', called.pronamespace::regnamespace, called.proname, (
        SELECT string_agg(format('%s$%s::%s', CASE WHEN number = arguments AND called.provariadic <> 0 THEN 'VARIADIC ' END,
                                 number, howdah.qualified_type_name(id)), ', ' ORDER BY number)
        FROM unnest(called.proargtypes) WITH ORDINALITY argument (id, number)));
END
$$;

-- Gives each name in a SET CONSTRAINTS its schema, or raises what that statement would.
CREATE FUNCTION howdah.find_constraints(names jsonb, path name[], defers boolean) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    wanted record;
    first record;
    qualified jsonb := '[]';
BEGIN
    FOR wanted IN SELECT * FROM jsonb_to_recordset(names) AS (schema name, name name) LOOP
        IF wanted.schema = 'pg_temp' THEN
            wanted.schema := pg_my_temp_schema()::regnamespace;
        ELSIF wanted.schema <> '' AND NOT has_schema_privilege(wanted.schema, 'USAGE') THEN
            RAISE insufficient_privilege USING MESSAGE = format('permission denied for schema %s', wanted.schema);
        END IF;
        SELECT n.nspname, bool_and(c.condeferrable) AS can_defer INTO first
        FROM pg_constraint c JOIN pg_namespace n ON n.oid = c.connamespace
        WHERE c.conname = wanted.name AND n.nspname = ANY (CASE wanted.schema WHEN '' THEN path ELSE ARRAY[wanted.schema] END)
        GROUP BY n.nspname ORDER BY array_position(path, n.nspname) LIMIT 1;
        IF NOT FOUND THEN
            RAISE undefined_object USING MESSAGE = format('constraint "%s" does not exist', wanted.name);
        ELSIF defers AND NOT first.can_defer THEN
            RAISE wrong_object_type USING MESSAGE = format('constraint "%s" is not deferrable', wanted.name);
        END IF;
        qualified := qualified || jsonb_build_object('schema', first.nspname, 'name', wanted.name);
    END LOOP;
    RETURN qualified;
END
$$;

-- What this group has of those constraints, on its shards too.
CREATE FUNCTION howdah.constraints_here(names jsonb) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT string_agg(DISTINCT format('%s.%I', c.connamespace::regnamespace, c.conname), ', ')
    FROM jsonb_to_recordset(names) wanted (schema name, name name)
    JOIN pg_constraint c ON c.conname = wanted.name AND c.condeferrable
    LEFT JOIN howdah.stores s ON s.shard = c.conrelid
    LEFT JOIN pg_class shell ON shell.oid = s.relation
    JOIN pg_namespace n ON n.oid = coalesce(shell.relnamespace, c.connamespace)
    WHERE n.nspname = wanted.schema AND has_schema_privilege(c.connamespace, 'USAGE')
$$;

-- It has no SET clause, because the triggers that it fires must see the session's own search_path.
CREATE PROCEDURE howdah.set_constraints(names jsonb, defers boolean) LANGUAGE plpgsql AS $$
DECLARE
    listed pg_catalog.text := howdah.constraints_here(names);
BEGIN
    IF listed IS NOT NULL THEN
        EXECUTE pg_catalog.format('SET CONSTRAINTS %s %s', listed, CASE WHEN defers THEN 'DEFERRED' ELSE 'IMMEDIATE' END);
    END IF;
END
$$;

-- A table for a large input, which only `reader` can use. `indexed` is one of its columns, or empty.
CREATE FUNCTION howdah.create_scratch(key text, name text, columns text, indexed text, reader name) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    grantee oid;
    uncompressed text;
BEGIN
    PERFORM howdah.check_key(key);
    PERFORM howdah.set_mode(key, 'reconcile');
    EXECUTE format('CREATE UNLOGGED TABLE howdah.%I (%s) USING heap
                    WITH (autovacuum_enabled = off, toast_tuple_target = 8160)', name, columns);
    -- Compressing a long value takes longer than all else that is done with it.
    SELECT string_agg(format('ALTER %I SET STORAGE EXTERNAL', attname), ', ') INTO uncompressed FROM pg_attribute
    WHERE attrelid = format('howdah.%I', name)::regclass AND attstorage = 'x';
    IF uncompressed IS NOT NULL THEN
        EXECUTE format('ALTER TABLE howdah.%I %s', name, uncompressed);
    END IF;
    IF indexed <> '' THEN
        -- A B-tree cannot hold long values.
        EXECUTE format('CREATE INDEX ON howdah.%I USING %s (%I)', name, (
            SELECT CASE WHEN attlen > 0 THEN 'btree' ELSE 'hash' END FROM pg_attribute
            WHERE attrelid = format('howdah.%I', name)::regclass AND attname = indexed), indexed);
    END IF;
    -- Default privileges apply here too.
    FOR grantee IN
        SELECT DISTINCT acl.grantee FROM pg_class, aclexplode(relacl) acl
        WHERE oid = format('howdah.%I', name)::regclass AND acl.grantee <> relowner
    LOOP
        EXECUTE format('REVOKE ALL ON howdah.%I FROM %s', name, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'));
    END LOOP;
    EXECUTE format('ALTER TABLE howdah.%I OWNER TO %I', name, reader);
    PERFORM howdah.set_mode(key, NULL);
END
$$;

-- A scratch table always has rows, unless a crash has emptied it as it does every unlogged table.
CREATE FUNCTION howdah.is_intact(scratch regclass) RETURNS boolean
LANGUAGE plpgsql STABLE PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pg_relation_size(scratch) = 0 THEN
        RAISE system_error USING MESSAGE = 'an intermediate result was lost when a worker''s PostgreSQL restarted';
    END IF;
    RETURN true;
END
$$;
