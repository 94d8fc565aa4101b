-- Brings shards and guards into line with the shells that a statement touched.
--
-- A group's shards of one table are alike, so each step compares the shell with one of them, the model, and runs the
-- resulting statements on all. Statements that hold a user's expression run with the client's rights, never with the
-- superuser's, because PostgreSQL evaluates expressions even while it only parses them.

CREATE FUNCTION howdah.model_shard(shell oid) RETURNS oid LANGUAGE sql STABLE
RETURN (SELECT shard FROM howdah.shards WHERE relation = shell ORDER BY id LIMIT 1);

CREATE FUNCTION howdah.for_each_shard(shell oid, statement text) RETURNS text[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT replace(statement, format('howdah_shard_%s_', min(id) OVER ()), format('howdah_shard_%s_', id))
             FROM howdah.shards WHERE relation = shell ORDER BY id);

-- `path` is the client's search_path, which USING clauses and the bodies of its functions may need.
CREATE FUNCTION howdah.on_shards(shell oid, statements text[], path text DEFAULT 'pg_temp') RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    scripts text[];
    script text;
BEGIN
    IF cardinality(statements) > 0 THEN
        scripts := howdah.for_each_shard(shell, array_to_string(statements, '; '));
        PERFORM set_config('search_path', concat_ws(', ', 'pg_catalog', nullif(path, '')), true);
        FOREACH script IN ARRAY scripts LOOP
            EXECUTE script;
        END LOOP;
    END IF;
END $$;

-- `namespace` is the home group's object id of the shell's schema.
CREATE FUNCTION howdah.ensure_shard_schema(shell oid, shard_id bigint, namespace oid) RETURNS name
LANGUAGE plpgsql AS $$
DECLARE
    schema name := format('howdah_shard_%s_%s', shard_id, namespace);
BEGIN
    IF to_regnamespace(schema) IS NULL THEN
        BEGIN
            EXECUTE format('CREATE SCHEMA %I; GRANT CREATE ON SCHEMA %1$I TO PUBLIC', schema);
            PERFORM howdah.tie('pg_namespace', to_regnamespace(schema), 'pg_namespace', relnamespace) FROM pg_class
            WHERE oid = shell;
        EXCEPTION WHEN unique_violation OR duplicate_schema THEN
            -- Another transaction made it for a co-located table, and has committed.
            NULL;
        END;
    END IF;
    RETURN schema;
END $$;

CREATE FUNCTION howdah.ensure_shard_schemas(key text, shell oid, namespace oid, shards jsonb) RETURNS SETOF name
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key);
    RETURN QUERY SELECT howdah.ensure_shard_schema(shell, id, namespace) FROM jsonb_to_recordset(shards) s (id bigint);
END $$;

-- Follows a change of the shell's schema.
CREATE FUNCTION howdah.place_shards(key text, shell oid, namespace oid) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    model pg_class := (SELECT c FROM pg_class c WHERE oid = howdah.model_shard(shell));
    s howdah.shards;
BEGIN
    PERFORM howdah.check_key(key);
    IF split_part(model.relnamespace::regnamespace::text, '_', 4) <> namespace::text THEN
        FOR s IN SELECT * FROM howdah.shards WHERE relation = shell ORDER BY id LOOP
            EXECUTE format('ALTER TABLE %s SET SCHEMA %I', s.shard::regclass,
                           howdah.ensure_shard_schema(shell, s.id, namespace));
        END LOOP;
        PERFORM howdah.grant_to_newcomers(shell);
    END IF;
END $$;

-- Follows each command that alters a shell, where a later command of the same block could not do without it: that may
-- take a name which was given up, or drop a former parent or the type of a former column. No user's expression runs here.
CREATE FUNCTION howdah.follow_at_once(shell oid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    model oid := howdah.model_shard(shell);
    mode text := howdah.mode();
    renames text[];
BEGIN
    PERFORM howdah.switch_mode('reconcile');
    PERFORM howdah.abandon_replicas(cluster_key, ARRAY[shell]) FROM howdah.installation;
    IF model IS NULL THEN
        PERFORM howdah.switch_mode(mode);
        RETURN;
    END IF;
    PERFORM howdah.detach_shards(shell);
    PERFORM howdah.on_shards(shell, howdah.alter_table(model, ARRAY[format('RENAME TO %I', howdah.name_of(shell))]))
    WHERE howdah.name_of(model) <> howdah.name_of(shell);
    PERFORM howdah.on_shards(shell, howdah.part_renames(shell, model));
    IF mode IN ('block', 'replay') THEN
        renames := howdah.column_renames(shell, model);
        PERFORM howdah.on_shards(shell, renames);
        PERFORM howdah.on_shards(shell, howdah.column_drops(shell, model));
        PERFORM howdah.break_seals(howdah.leaves(shell)) WHERE renames <> '{}';
    END IF;
    PERFORM howdah.switch_mode(mode);
END $$;

CREATE FUNCTION howdah.tie_parts(shell oid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM howdah.untied_parts(shell, howdah.model_shard(shell))) THEN
        PERFORM howdah.tie(p.catalog, p.dependent, p.catalog, p.object)
        FROM howdah.shards s, howdah.untied_parts(shell, s.shard) p WHERE s.relation = shell;
    END IF;
END $$;

-- The steps that need a superuser. `is_new` says that the table's rows were in the shell until now.
CREATE FUNCTION howdah.secure_shards(key text, shell oid, is_new boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    model oid := howdah.model_shard(shell);
    stand_ins text[] := CASE WHEN NOT howdah.is_partitioned(shell) THEN howdah.stand_in_changes(shell, model) END;
BEGIN
    PERFORM howdah.check_key(key);
    PERFORM howdah.tie_parts(shell), howdah.refresh_global_indexes(shell), howdah.guard_statements(shell);
    PERFORM howdah.on_shards(shell, howdah.owner_change(shell, model));
    PERFORM howdah.on_shards(shell, howdah.table_grants(shell, model));
    PERFORM howdah.on_shards(shell, howdah.column_grants(shell, model));
    IF cardinality(stand_ins) > 0 THEN
        PERFORM howdah.check_new_pending_keys(shell, model) WHERE NOT is_new;
        PERFORM howdah.on_shards(shell, stand_ins);
        PERFORM howdah.tie('pg_trigger', t.oid, 'pg_constraint', want.foreign_key)
        FROM howdah.stand_ins(shell) want, howdah.shards s, pg_trigger t
        WHERE s.relation = shell AND (t.tgrelid, t.tgname) = (s.shard, want.name) AND NOT EXISTS (
            SELECT FROM pg_depend
            WHERE (classid, objid, refclassid) = ('pg_trigger'::regclass, t.oid, 'pg_constraint'::regclass));
    END IF;
    IF cardinality(howdah.trigger_states(shell, model)) > 0 THEN
        PERFORM howdah.execute(howdah.trigger_states(shell, shard)) FROM howdah.shards WHERE relation = shell;
    END IF;
END $$;

CREATE FUNCTION howdah.execute(statements text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE array_to_string(statements, '; ');
END $$;

-- PostgreSQL cannot change the expression of a virtual column while its table has a check. This drops those that keep
-- rows in their shards, if it has to, and returns the statements that restore them.
CREATE FUNCTION howdah.lift_placement_checks(shell oid, model oid) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    drops text[];
    additions text[];
BEGIN
    IF EXISTS (SELECT FROM howdah.columns want JOIN howdah.columns have USING (number)
               WHERE (want.relation, have.relation, have.generated) = (shell, model, 'v') AND want.expression <> have.expression) THEN
        SELECT array_agg(format('ALTER TABLE %s DROP CONSTRAINT howdah_hash', s.shard::regclass)),
               array_agg(format('ALTER TABLE %s ADD CONSTRAINT howdah_hash %s', s.shard::regclass, pg_get_constraintdef(c.oid)))
        INTO drops, additions
        FROM howdah.leaves(shell) leaf JOIN howdah.shards s ON s.relation = leaf
        JOIN pg_constraint c ON (c.conrelid, c.conname) = (s.shard, 'howdah_hash');
        PERFORM howdah.execute(drops) WHERE drops IS NOT NULL;
    END IF;
    RETURN additions;
END $$;
CALL howdah.make_exact('howdah.lift_placement_checks');

CREATE FUNCTION howdah.reconcile_columns(shell oid, conversions jsonb, fills jsonb, path text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    model oid := howdah.model_shard(shell);
    renames text[] := howdah.column_renames(shell, model);
    layout text[];
    checks text[];
BEGIN
    PERFORM howdah.on_shards(shell, renames);
    layout := howdah.column_layout(shell, model, conversions, fills);
    PERFORM howdah.on_shards(shell, layout, path);
    PERFORM howdah.break_seals(howdah.leaves(shell)) WHERE cardinality(renames || layout) > 0;
    PERFORM howdah.on_shards(shell, howdah.unproven_not_nulls(shell, model));
    checks := howdah.lift_placement_checks(shell, model);
    PERFORM howdah.on_shards(shell, howdah.column_properties(shell, model), path);
    PERFORM howdah.execute(checks) WHERE checks IS NOT NULL;
END $$;

-- The touched relations and the tables at the other end of their foreign keys.
CREATE FUNCTION howdah.with_neighbours(relations oid[]) RETURNS SETOF oid LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT unnest(relations)
    UNION
    SELECT unnest(ARRAY[c.conrelid, c.confrelid]) FROM unnest(relations) relation, howdah.foreign_keys(relation) c;
END;

-- All but the foreign keys, which need the other end to be complete.
CREATE FUNCTION howdah.reconcile_parts(shell oid, path text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    model oid := howdah.model_shard(shell);
BEGIN
    PERFORM howdah.on_shards(shell, howdah.constraint_changes(shell, model, false), path);
    PERFORM howdah.on_shards(shell, howdah.part_definitions(shell, model), path);
    PERFORM howdah.on_shards(shell, howdah.table_properties(shell, model), path);
    PERFORM howdah.attach_shards(shell, path) WHERE howdah.parent_of(shell) IS NOT NULL;
END $$;

-- A partitioned index is valid, and so can be a replica identity, once those of its partitions are attached.
CREATE FUNCTION howdah.reconcile_indexes(shells oid[], path text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.on_shards(t, howdah.index_properties(t, m), path)
    FROM unnest(shells) t, howdah.model_shard(t) m WHERE m IS NOT NULL;
END $$;

CREATE FUNCTION howdah.reconcile_foreign_keys(shells oid[], path text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.on_shards(t, howdah.constraint_changes(t, m, true), path)
    FROM unnest(shells) t, howdah.model_shard(t) m WHERE m IS NOT NULL;
    PERFORM howdah.on_shards(t, howdah.derived_key_renames(t, m))
    FROM unnest(shells) t, howdah.model_shard(t) m WHERE m IS NOT NULL;
END $$;

-- `work` lists what howdah.describe_work says of each touched relation. What is done to a partitioned shard reaches its
-- partitions, so parents come first.
CREATE FUNCTION howdah.reconcile(key text, work jsonb, path text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    item jsonb;
    shell oid;
    touched oid[] := '{}';
    new oid[] := '{}';
BEGIN
    PERFORM howdah.set_mode(key, 'reconcile');
    PERFORM howdah.abandon_replicas(key, ARRAY(SELECT howdah.find(jsonb_array_elements(work) ->> 'name')));
    FOR item IN
        SELECT w.item FROM jsonb_array_elements(work) WITH ORDINALITY w (item, position)
        ORDER BY howdah.depth_of(howdah.find(w.item ->> 'name')), position
    LOOP
        shell := howdah.find(item ->> 'name');
        CONTINUE WHEN shell IS NULL;
        touched := touched || shell;
        IF item ? 'is_new' THEN
            new := new || shell;
        END IF;
        PERFORM howdah.protect(key, shell);
        CONTINUE WHEN howdah.model_shard(shell) IS NULL;
        PERFORM howdah.place_shards(key, shell, (item ->> 'namespace')::oid);
        PERFORM howdah.reconcile_columns(shell, item -> 'conversions', item -> 'fills', path);
        PERFORM howdah.reconcile_parts(shell, path);
    END LOOP;
    PERFORM howdah.reconcile_indexes(touched, path);

    touched := ARRAY(SELECT t FROM howdah.with_neighbours(touched) t ORDER BY howdah.depth_of(t), t);
    PERFORM howdah.reconcile_foreign_keys(touched, path);
    PERFORM howdah.secure_shards(key, t, t = ANY (new)) FROM unnest(touched) t WHERE howdah.model_shard(t) IS NOT NULL;
    PERFORM howdah.protect(key, t) FROM unnest(touched) t WHERE howdah.is_reference(t);
    PERFORM howdah.set_mode(key, NULL);
END $$;

CALL howdah.make_exact('howdah.column_layout');
CALL howdah.make_exact('howdah.column_properties');
CALL howdah.make_exact('howdah.constraint_changes');
CALL howdah.make_exact('howdah.part_definitions');
