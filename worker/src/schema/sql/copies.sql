-- Gives each shard its own version of the functions, views and policies that local_code.sql has prepared.
--
-- A copy has the name, the owner and the privileges of its original, stands in a shard's schema, and is tied to it.

-- `copy` is a function, a view, or a shard's policy. Shard 0 has functions whose queries are unchanged: for the parts
-- of a plan that run on no shard, and for triggers that only ask which table they are on.
CREATE TABLE howdah.copies (
    kind text,
    original oid,
    shard bigint,
    copy oid NOT NULL,
    stamp text NOT NULL,
    PRIMARY KEY (kind, original, shard)
);

-- Stands before each use of a shard in a declared function.
CREATE FUNCTION howdah.check_shard(has_keys boolean, table_name text) RETURNS boolean
LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    IF has_keys IS NOT TRUE THEN
        PERFORM howdah.refuse(pg_catalog.format('a distributed function cannot use another shard of table "%s"', table_name),
                              'Keep each call to the rows of one shard key value.');
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION howdah.refuse_other_path() RETURNS void LANGUAGE sql
RETURN howdah.refuse('a name in a distributed function means something else than when the function was declared',
                     'Qualify the names in it, or give it a SET search_path.');

-- Fails a write to a view's copies if a row has left the shards below them since the statement began.
CREATE FUNCTION howdah.check_departures_below(sample anyelement) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    view oid := (SELECT typrelid FROM pg_catalog.pg_type WHERE oid = pg_catalog.pg_typeof(sample));
BEGIN
    PERFORM howdah.fail_on_moved_row() FROM pg_catalog.pg_class c
    WHERE c.oid = ANY (howdah.reached(view, false)) AND c.relkind <> 'v' AND NOT howdah.has_fixed_snapshot()
      AND pg_catalog.cardinality(howdah.departures_since(c.reltype, pg_catalog.pg_current_snapshot())) > 0;
    RETURN false;
END $$;

-- Runs statements that hold a user's expressions with that user's rights.
CREATE FUNCTION howdah.execute_as(owner regrole, script text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    runner text := format('howdah.runner_%s', pg_backend_pid());
BEGIN
    EXECUTE format($sql$CREATE FUNCTION %1$s(text) RETURNS void LANGUAGE plpgsql SECURITY DEFINER AS 'BEGIN EXECUTE $1; END';
                        ALTER FUNCTION %1$s OWNER TO %2$s; SELECT %1$s(%3$L); DROP FUNCTION %1$s$sql$,
                   runner, owner, script);
END $$;

-- The catalog row is copied, because a command would have to restate every option and parse the arguments' defaults.
CREATE FUNCTION howdah.copy_function(original oid, copy oid, schema name, body text) RETURNS oid LANGUAGE plpgsql AS $$
DECLARE
    p pg_proc := (SELECT p FROM pg_proc p WHERE oid = original);
BEGIN
    IF to_regnamespace(schema) IS NULL THEN
        EXECUTE format('CREATE SCHEMA %I; GRANT USAGE ON SCHEMA %1$I TO PUBLIC', schema);
    END IF;
    p.oid := coalesce(copy, pg_nextoid('pg_proc', 'oid', 'pg_proc_oid_index'));
    p.pronamespace := to_regnamespace(schema);
    IF body <> '' THEN
        p.prosrc := howdah.function_as_run((SELECT o FROM pg_proc o WHERE oid = original), body);
        p.prosqlbody := NULL;
    END IF;
    DELETE FROM pg_proc WHERE oid = copy;
    INSERT INTO pg_proc SELECT (p).*;
    PERFORM howdah.tie('pg_proc', p.oid, 'pg_proc', original) WHERE copy IS NULL;
    RETURN p.oid;
END $$;

CREATE FUNCTION howdah.copy_view(original oid, schema name, definition text) RETURNS oid LANGUAGE plpgsql AS $$
DECLARE
    c pg_class := (SELECT c FROM pg_class c WHERE oid = original);
    target text := format('%I.%I', schema, c.relname);
    copy oid;
BEGIN
    -- Others' DDL shares the schema. A grant waits for theirs, and would then fail but for the row lock.
    IF NOT has_schema_privilege(c.relowner, schema, 'USAGE') THEN
        PERFORM FROM pg_namespace WHERE nspname = schema FOR UPDATE;
        EXECUTE format('GRANT USAGE ON SCHEMA %I TO %s', schema, c.relowner::regrole);
    END IF;
    PERFORM howdah.execute_as(c.relowner, concat_ws('; ',
        format('CREATE VIEW %s (%s) %s AS %s', target, howdah.column_list(original, howdah.stored_columns(original), '%I'),
               howdah.view_options(c), definition),
        (SELECT string_agg(format('ALTER VIEW %s ALTER %I SET DEFAULT %s', target, a.name, a.expression), '; ')
         FROM howdah.columns a WHERE relation = original AND expression IS NOT NULL)));
    copy := target::regclass;
    PERFORM howdah.tie('pg_class', copy, 'pg_class', r)
    FROM (SELECT original UNION SELECT howdah.named_by_rules(copy)) used (r);
    PERFORM howdah.execute(howdah.table_grants(original, copy) || howdah.column_grants(original, copy)
        || ARRAY(SELECT howdah.part_definition('TRIGGER', oid, original, copy) FROM pg_trigger
                 WHERE tgrelid = original AND tgtype & 1 = 1));
    PERFORM howdah.tie('pg_trigger', have.oid, 'pg_trigger', want.oid)
    FROM pg_trigger want JOIN pg_trigger have USING (tgname) WHERE want.tgrelid = original AND have.tgrelid = copy;
    RETURN copy;
END $$;

CREATE FUNCTION howdah.shard_id_of(relation oid) RETURNS bigint LANGUAGE sql STABLE
RETURN (SELECT substring(relnamespace::regnamespace::text FROM '^howdah_shard_(\d+)_')::bigint FROM pg_class WHERE oid = relation);

-- The user's relation that a shard or a view's copy stands for.
CREATE FUNCTION howdah.original_of(store oid) RETURNS oid
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN coalesce((SELECT relation FROM howdah.stores WHERE shard = store),
                    (SELECT original FROM howdah.copies WHERE kind = 'view' AND copy = store), store);
END $$;

CREATE FUNCTION howdah.original_schema(store oid) RETURNS name LANGUAGE sql STABLE
RETURN (SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = howdah.original_of(store));

-- The body of a trigger function, made to see the user's table where it fires on a shard.
CREATE FUNCTION howdah.with_original_table(body text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN howdah.replace_in_code(howdah.replace_in_code(body, '(?<![\w.])tg_relid\M', 'howdah.original_of(TG_RELID)', false),
                              '(?<![\w.])tg_table_schema\M', 'howdah.original_schema(TG_RELID)', false);

-- The function that a trigger was defined with.
CREATE FUNCTION howdah.original_function(function oid) RETURNS oid LANGUAGE sql STABLE
RETURN coalesce((SELECT refobjid FROM pg_depend
                 WHERE (classid, objid, refclassid, deptype) = ('pg_proc'::regclass, function, 'pg_proc'::regclass, 'a')),
                function);

-- The users' triggers on shards and on views' copies.
CREATE VIEW howdah.shard_triggers AS
SELECT oid AS id, tgrelid AS relation, shard, tgfoid AS function, howdah.original_function(tgfoid) AS original
FROM pg_trigger, howdah.shard_id_of(tgrelid) shard
WHERE NOT tgisinternal AND shard IS NOT NULL AND NOT howdah.is_own_function(tgfoid);

CREATE FUNCTION howdah.sees_its_shard(p pg_proc) RETURNS boolean LANGUAGE sql STABLE
RETURN (p).prosrc ~* '\mtg_(relid|table_schema)\M' AND (p).prolang = (SELECT oid FROM pg_language WHERE lanname = 'plpgsql')
   AND NOT howdah.is_hidden((p).pronamespace::regnamespace::text)
   AND EXISTS (SELECT FROM pg_depend d JOIN pg_trigger t ON t.oid = d.objid
               WHERE (d.refclassid, d.refobjid, d.classid) = ('pg_proc'::regclass, (p).oid, 'pg_trigger'::regclass)
                 AND howdah.shard_id_of(t.tgrelid) IS NOT NULL);

-- The copies that this group should have, in the order in which to make them. For a policy, `original` is the shard's.
CREATE FUNCTION howdah.wanted_copies(items jsonb)
RETURNS TABLE (kind text, original oid, shard bigint, namespace oid, stamp text, text text) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    WITH item AS MATERIALIZED (
        SELECT i.*, CASE i.kind WHEN 'function' THEN to_regprocedure(i.name)::oid ELSE howdah.find(i.name) END AS object
        FROM ROWS FROM (jsonb_to_recordset(items) AS (kind text, name text, policy name, colocation bigint, namespace oid,
                                                      stamp text, text text))
             WITH ORDINALITY i
    ), held AS (
        SELECT DISTINCT t.colocation, s.id, s.min_hash, s.max_hash FROM howdah.shards s JOIN howdah.tables t USING (relation)
    )
    SELECT i.kind,
           CASE i.kind WHEN 'policy' THEN (SELECT p.oid FROM howdah.shards s JOIN pg_policy p ON p.polrelid = s.shard
                                           WHERE (s.relation, s.id, p.polname) = (i.object, h.id, i.policy))
                       ELSE i.object END,
           h.id, i.namespace, concat_ws(' ', i.stamp, i.namespace, h.min_hash, h.max_hash),
           replace(replace(replace(i.text, 'howdah_shard_id_', format('howdah_shard_%s_', h.id)),
                           'howdah_shard_min', h.min_hash::text), 'howdah_shard_max', h.max_hash::text)
    FROM item i JOIN held h USING (colocation) ORDER BY i.ordinality, h.id;

    RETURN QUERY
    WITH declared AS (
        SELECT to_regprocedure(i.name)::oid AS oid, i.namespace
        FROM jsonb_to_recordset(items) i (kind text, name text, namespace oid) WHERE i.kind = 'function'
    )
    SELECT 'function', p.oid, 0::bigint, coalesce(d.namespace, p.oid), md5(concat(p, d.namespace)), p.prosrc
    FROM pg_proc p LEFT JOIN declared d USING (oid)
    WHERE p.oid = ANY (ARRAY(SELECT oid FROM declared UNION SELECT tgfoid FROM pg_trigger)) AND p.oid >= 16384
      AND p.pronamespace <> 'howdah'::regnamespace AND (d.oid IS NOT NULL OR howdah.sees_its_shard(p));
END $$;

CREATE FUNCTION howdah.has_object(kind text, id oid) RETURNS boolean LANGUAGE sql STABLE
RETURN CASE kind WHEN 'function' THEN EXISTS (SELECT FROM pg_proc WHERE oid = id)
                 WHEN 'view' THEN EXISTS (SELECT FROM pg_class WHERE oid = id)
                 ELSE EXISTS (SELECT FROM pg_policy WHERE oid = id) END;

CREATE FUNCTION howdah.alter_policy(policy oid, clauses text) RETURNS oid LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.execute_as(c.relowner, format('ALTER POLICY %I ON %s %s', p.polname, c.oid::regclass, clauses))
    FROM pg_policy p JOIN pg_class c ON c.oid = p.polrelid WHERE p.oid = policy;
    RETURN policy;
END $$;

-- A shard's policy is dropped with the other shards that it reads, as when their table is undistributed.
CREATE FUNCTION howdah.restore_policies() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lost record;
BEGIN
    FOR lost IN
        SELECT p.oid AS policy, p.polname AS name, s.relation, s.shard, c.relowner AS owner
        FROM pg_policy p JOIN howdah.shards s ON s.relation = p.polrelid JOIN pg_class c ON c.oid = s.shard
        WHERE NOT EXISTS (SELECT FROM pg_policy WHERE (polrelid, polname) = (s.shard, p.polname))
    LOOP
        PERFORM howdah.execute_as(lost.owner, howdah.part_definition('POLICY', lost.policy, lost.relation, lost.shard));
        PERFORM howdah.tie('pg_policy', oid, 'pg_policy', lost.policy) FROM pg_policy
        WHERE (polrelid, polname) = (lost.shard, lost.name);
    END LOOP;
END $$;

-- Points each trigger on a shard at the best version of its function. The dependency on the original stays.
CREATE FUNCTION howdah.bind_triggers(wanted howdah.copies[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH best AS (
        SELECT t.id, coalesce(own.copy, shared.copy, t.original) AS function
        FROM howdah.shard_triggers t
        LEFT JOIN unnest(wanted) own ON (own.kind, own.original, own.shard) = ('function', t.original, t.shard)
        LEFT JOIN unnest(wanted) shared ON (shared.kind, shared.original, shared.shard) = ('function', t.original, 0)
    ), bound AS (
        UPDATE pg_trigger t SET tgfoid = best.function FROM best WHERE t.oid = best.id AND t.tgfoid <> best.function
        RETURNING t.tgrelid
    )
    -- This makes every backend read the triggers again.
    UPDATE pg_class SET relhastriggers = true WHERE oid IN (SELECT tgrelid FROM bound);
END $$;

CREATE FUNCTION howdah.remove_copy(c howdah.copies) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT howdah.has_object(c.kind, c.copy) THEN
        RETURN;
    ELSIF c.kind = 'function' THEN
        EXECUTE format('DROP ROUTINE %s', c.copy::regprocedure);
    ELSIF c.kind = 'view' THEN
        EXECUTE format('DROP VIEW %s CASCADE', c.copy::regclass);
    ELSE
        PERFORM howdah.alter_policy(have.oid, howdah.policy_clauses(want))
        FROM pg_policy have JOIN pg_policy want ON (want.polrelid, want.polname) = (howdah.original_of(have.polrelid), have.polname)
        WHERE have.oid = c.copy;
    END IF;
END $$;

-- `items` is howdah.code_to_install() of the home group. It follows the reconciliation of the shards, which may have
-- made their triggers and policies anew.
CREATE FUNCTION howdah.install_code(key text, items jsonb) RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET client_min_messages = warning SET jit = off AS $$
DECLARE
    wanted record;
    known howdah.copies;
    kept howdah.copies[] := '{}';
    body text;
BEGIN
    PERFORM howdah.check_key(key), howdah.set_mode(key, 'reconcile');
    PERFORM howdah.restore_policies()
    WHERE EXISTS (SELECT FROM howdah.copies WHERE kind = 'policy' AND NOT howdah.has_object(kind, copy));
    -- The name of a view that is gone or has changed may be needed for another.
    FOR known IN
        DELETE FROM howdah.copies c WHERE kind = 'view' AND (c.original, c.shard, c.stamp) NOT IN (
            SELECT w.original, w.shard, w.stamp FROM howdah.wanted_copies(items) w WHERE w.kind = 'view')
        RETURNING *
    LOOP
        PERFORM howdah.remove_copy(known);
    END LOOP;
    FOR wanted IN SELECT * FROM howdah.wanted_copies(items) WHERE original IS NOT NULL LOOP
        SELECT * INTO known FROM howdah.copies c
        WHERE (c.kind, c.original, c.shard) = (wanted.kind, wanted.original, wanted.shard) AND howdah.has_object(c.kind, c.copy);
        IF known.stamp IS DISTINCT FROM wanted.stamp THEN
            body := CASE WHEN howdah.is_home() THEN wanted.text
                         WHEN wanted.kind <> 'function' THEN howdah.with_shared_clock(wanted.text)
                         ELSE howdah.away_from_home(wanted.text, EXISTS (
                             SELECT FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
                             WHERE p.oid = wanted.original AND l.lanname = 'plpgsql')) END;
            INSERT INTO howdah.copies VALUES (wanted.kind, wanted.original, wanted.shard, CASE wanted.kind
                WHEN 'function' THEN howdah.copy_function(
                    wanted.original, known.copy, format('howdah_shard_%s_%s', wanted.shard, wanted.namespace),
                    howdah.with_original_table(body))
                WHEN 'view' THEN howdah.copy_view(
                    wanted.original, howdah.ensure_shard_schema(wanted.original, wanted.shard, wanted.namespace), body)
                ELSE howdah.alter_policy(wanted.original, body) END, wanted.stamp)
            ON CONFLICT (kind, original, shard) DO UPDATE SET copy = excluded.copy, stamp = excluded.stamp
            RETURNING * INTO known;
        END IF;
        kept := kept || known;
    END LOOP;
    IF EXISTS (SELECT FROM howdah.copies) THEN
        PERFORM howdah.bind_triggers(kept);
        FOR known IN
            WITH gone AS (DELETE FROM howdah.copies c WHERE c NOT IN (SELECT k FROM unnest(kept) k) RETURNING *)
            SELECT * FROM gone ORDER BY kind DESC
        LOOP
            PERFORM howdah.remove_copy(known);
        END LOOP;
        -- Only the schemas of functions are tied to nothing.
        PERFORM howdah.execute(ARRAY(
            SELECT format('DROP SCHEMA %I', nspname) FROM pg_namespace n
            WHERE nspname ~ '^howdah_shard_\d' AND oid NOT IN (SELECT pronamespace FROM pg_proc)
              AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid) = ('pg_namespace'::regclass, n.oid))
              AND NOT EXISTS (SELECT FROM pg_depend WHERE (refclassid, refobjid) = ('pg_namespace'::regclass, n.oid))));
    END IF;
    PERFORM howdah.set_mode(key, NULL);
END $$;
CALL howdah.make_exact('howdah.install_code');

-- A definition that PostgreSQL has printed, as the user wrote it: with no copy, and with the group's own clock.
CREATE FUNCTION howdah.as_written(definition text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    schema text;
    keyword record;
BEGIN
    IF strpos(definition, 'howdah') = 0 THEN
        RETURN definition;
    END IF;
    FOR schema IN SELECT DISTINCT hit[1] FROM regexp_matches(definition, '\m(howdah_shard_\d+_\d+)\.', 'g') hit LOOP
        definition := replace(definition, schema || '.', coalesce(
            (SELECT quote_ident(howdah.original_schema(oid)) FROM pg_class
             WHERE relnamespace = to_regnamespace(schema) AND howdah.original_of(oid) <> oid LIMIT 1),
            (SELECT original.pronamespace::regnamespace::text FROM pg_proc copy, pg_proc original
             WHERE copy.pronamespace = to_regnamespace(schema) AND original.oid = howdah.original_function(copy.oid) LIMIT 1),
            schema) || '.');
    END LOOP;
    FOR keyword IN SELECT name, type::regtype::text FROM howdah.clock_keywords() LOOP
        definition := regexp_replace(
            definition, format('(?:\(howdah\."%1$s"\(\)\)|howdah\."%1$s"\(\))::%2$s', keyword.name,
                               regexp_replace(keyword.type, '^\w+', '\&(\\(\\d\\))?')),
            upper(keyword.name) || '\1', 'g');
    END LOOP;
    RETURN regexp_replace(replace(definition, 'howdah."current_timestamp"()', 'CURRENT_TIMESTAMP'),
                          '\mhowdah\.(now|transaction_timestamp)\(', '\1(', 'g');
END $$;
