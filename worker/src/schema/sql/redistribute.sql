-- Gives a distributed table other shards, or makes it an ordinary table again. The shell stays, and with it the table's
-- object id and all that depends on it. The old shards are retired: set aside, read once more, and dropped.

CREATE FUNCTION pg_catalog.undistribute_table(table_name regclass, cascade_via_foreign_keys boolean DEFAULT false)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.request('undistribute_table', table_name, jsonb_build_object('cascades', cascade_via_foreign_keys));
END $$;

CREATE FUNCTION pg_catalog.alter_distributed_table(
    table_name regclass, distribution_column text DEFAULT NULL, shard_count int DEFAULT NULL,
    colocate_with text DEFAULT NULL, cascade_to_colocated boolean DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.request('alter_distributed_table', table_name, jsonb_build_object(
        'column', distribution_column, 'shard_count', shard_count, 'cascades', cascade_to_colocated,
        'peer', CASE WHEN lower(colocate_with) NOT IN ('default', 'none') THEN colocate_with::regclass::oid END,
        'is_alone', lower(colocate_with) = 'none'));
END $$;

-- Locks a table that is about to leave its shards or copies, and checks that it may.
CREATE FUNCTION howdah.claim_placed(shell regclass) RETURNS howdah.tables LANGUAGE plpgsql AS $$
DECLARE
    t howdah.tables;
BEGIN
    PERFORM howdah.check_owner(shell);
    IF howdah.has_fixed_snapshot() THEN
        PERFORM howdah.refuse(format('the rows of table "%s" cannot be moved under an earlier snapshot', howdah.name_of(shell)),
                              'Use a READ COMMITTED transaction.');
    END IF;
    PERFORM howdah.execute(ARRAY[format('LOCK TABLE %s IN ACCESS EXCLUSIVE MODE', shell)])
    FROM howdah.tables WHERE relation = shell;
    SELECT * INTO t FROM howdah.tables WHERE relation = shell;
    IF NOT FOUND THEN
        RAISE invalid_parameter_value USING MESSAGE = format('table "%s" is not distributed', howdah.name_of(shell));
    END IF;
    RETURN t;
END $$;

CREATE FUNCTION howdah.check_independent(shell regclass) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF howdah.parent_of(shell) IS NOT NULL THEN
        PERFORM howdah.refuse(format('partition "%s" is distributed as its parent is', howdah.name_of(shell)),
                              format('Name table "%s" instead, or detach the partition.', howdah.name_of(howdah.parent_of(shell))));
    ELSIF howdah.schema_colocation(shell) IS NOT NULL THEN
        PERFORM howdah.refuse(format('table "%s" is distributed as its schema is', howdah.name_of(shell)),
                              'Use citus_schema_undistribute, or move the table to another schema.');
    END IF;
END $$;

-- These tables and their partitions, as members of a plan. Each keeps its shard key unless `key_name` is given.
CREATE FUNCTION howdah.placed_members(shells oid[], key_name name) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.claim_placed(shell) FROM unnest(shells) shell ORDER BY shell;
    RETURN to_jsonb(ARRAY(
        SELECT howdah.describe_member(m, coalesce(key_name, howdah.column_list(m, ARRAY[t.key], '%s')::name))
            || jsonb_build_object('former', CASE WHEN t.key IS NULL THEN 'Copies' ELSE 'Shards' END, 'triggers', (
                   SELECT jsonb_object_agg(tgname, tgenabled) FROM pg_trigger WHERE tgrelid = m AND NOT tgisinternal))
        FROM unnest(shells) shell, howdah.with_partitions(shell) m, howdah.claim_placed(m) t));
END $$;

CREATE FUNCTION howdah.root_of(relation oid) RETURNS oid LANGUAGE sql STABLE
RETURN coalesce(pg_partition_root(relation), relation);

-- Refuses to bring these tables home if a foreign key would then be left between one of them and a distributed table.
CREATE FUNCTION howdah.check_leaving_together(shells oid[], hint text) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM howdah.refuse(format('foreign key "%s" could not be enforced while table "%s" stays distributed', c.conname,
                                 howdah.name_of(other)), hint)
    FROM unnest(howdah.with_all_partitions(shells::regclass[])) shell, howdah.foreign_keys(shell) c,
         unnest(ARRAY[c.conrelid, c.confrelid]) other
    WHERE howdah.is_distributed(other) AND howdah.root_of(other) <> ALL (shells);
END $$;

CREATE FUNCTION howdah.undistribution_plan(request jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    shell oid := request ->> 'table';
    shells oid[] := ARRAY[shell];
BEGIN
    PERFORM howdah.claim_placed(shell);
    IF request -> 'cascades' = 'true' THEN
        shells := ARRAY(
            WITH RECURSIVE reached (relation) AS (
                SELECT shell
                UNION
                SELECT howdah.root_of(t.relation)
                FROM reached, howdah.with_partitions(reached.relation) member, howdah.foreign_keys(member) c
                JOIN howdah.tables t ON t.relation IN (c.conrelid, c.confrelid))
            TABLE reached);
    END IF;
    PERFORM howdah.check_independent(unnest(shells));
    PERFORM howdah.check_leaving_together(shells, 'Pass cascade_via_foreign_keys => true, or drop the constraint.');
    RETURN jsonb_build_object('members', howdah.placed_members(shells, NULL), 'goes_home', true);
END $$;

-- `counts` has the number of shards of each co-location.
CREATE FUNCTION howdah.alteration_plan(request jsonb, counts jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    t howdah.tables := howdah.claim_placed((request ->> 'table')::oid);
    name text := howdah.name_of(t.relation);
    key int2 := CASE WHEN request ->> 'column' IS NULL THEN t.key
                     ELSE howdah.key_number(t.relation, (request ->> 'column')::name) END;
    family text := CASE WHEN key = t.key THEN t.key_family WHEN key IS NOT NULL THEN howdah.key_family(t.relation, key) END;
    peer howdah.tables := howdah.peer_of(t.relation, (request ->> 'peer')::oid, family);
    present int := counts ->> t.colocation::text;
    wanted int := coalesce(counts ->> peer.colocation::text, request ->> 'shard_count', present::text);
    cascades boolean := request ->> 'cascades';
    company oid[] := ARRAY(SELECT relation FROM howdah.tables
                           WHERE colocation = t.colocation AND relation <> t.relation AND howdah.parent_of(relation) IS NULL);
    layout jsonb := CASE key WHEN 0 THEN '"Single"' ELSE '"Hash"' END;
    problem text := CASE
        WHEN t.key IS NULL THEN format('table "%s" is a reference table', name)
        WHEN wanted <> (request ->> 'shard_count')::int THEN 'shard_count differs from that of the table in colocate_with'
        WHEN key = 0 AND wanted <> 1 THEN format('table "%s" needs a distribution_column to have several shards', name)
        WHEN key <> t.key AND cascades THEN 'distribution_column cannot be cascaded to co-located tables'
        WHEN key = t.key AND wanted = present AND coalesce(peer.colocation = t.colocation, request ->> 'is_alone' IS NULL)
            THEN format('this call changes nothing about table "%s"', name)
        WHEN key = t.key AND wanted <> present AND peer.relation IS NULL AND company <> '{}' AND cascades IS NULL
            THEN format('table "%s" is co-located with others, so cascade_to_colocated must be true or false', name) END;
BEGIN
    PERFORM howdah.check_independent(t.relation);
    IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = problem;
    ELSIF t.layout ?| '{Range,Append}' OR peer.layout <> layout THEN
        PERFORM howdah.refuse('alter_distributed_table does not take range and append tables',
                              'Call undistribute_table and create_distributed_table in one transaction.');
    END IF;
    company := CASE WHEN cascades THEN company ELSE '{}' END;
    PERFORM howdah.check_independent(unnest(company));
    RETURN jsonb_build_object(
        'members', howdah.placed_members(ARRAY[t.relation], howdah.column_list(t.relation, ARRAY[key], '%s')::name)
                   || howdah.placed_members(company, NULL),
        'key_family', family, 'layout', layout, 'shard_count', wanted, 'colocation', peer.colocation,
        'is_alone', request -> 'is_alone' = 'true');
END $$;

-- Each has a schema of its own, so that its indexes give up their names too.
CREATE FUNCTION howdah.retired_shards(shell oid) RETURNS SETOF regclass LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT c.oid FROM pg_depend d JOIN pg_class c ON c.oid = d.objid
    WHERE (d.refclassid, d.refobjid, d.classid) = ('pg_class'::regclass, shell, 'pg_class'::regclass)
      AND c.relnamespace::regnamespace::text = 'howdah_shard_retired_' || c.oid;
END;

-- Undoes what howdah.protect did to a table's triggers. `states` has those of the users' triggers at home.
CREATE FUNCTION howdah.restore_triggers(shell regclass, states jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.execute(ARRAY(
        SELECT CASE WHEN howdah.is_own_function(tgfoid) THEN format('DROP TRIGGER %I ON %s', tgname, shell)
                    ELSE format('ALTER TABLE %s %s', tgrelid::regclass,
                                howdah.trigger_state_clause(coalesce(states ->> tgname, 'O')::"char", tgname)) END
        FROM pg_trigger
        WHERE tgrelid = shell AND tgparentid = 0 AND howdah.is_own_function(tgfoid)
           OR shell IN (tgrelid, tgconstrrelid) AND tgenabled = 'D' AND howdah.is_reference(tgrelid)));
END $$;

-- Makes the members of a plan undistributed tables in this group, and says whether their shards have rows.
CREATE FUNCTION howdah.retire(key text, plan jsonb) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    member jsonb;
    shell regclass;
    store regclass;
    has_rows boolean := false;
BEGIN
    PERFORM howdah.check_key(key), howdah.set_mode(key, 'reconcile');
    FOR member, shell IN SELECT m, howdah.find(m ->> 'name') FROM jsonb_array_elements(plan -> 'members') m LOOP
        EXECUTE format('LOCK TABLE %s', shell);
        PERFORM howdah.abandon_replicas(key, ARRAY[shell::oid]);
        FOR store IN SELECT shard FROM howdah.shards WHERE relation = shell ORDER BY id LOOP
            EXECUTE format('CREATE SCHEMA howdah_shard_retired_%s; ALTER TABLE %s SET SCHEMA howdah_shard_retired_%1$s',
                           store::oid, store);
            has_rows := has_rows OR pg_relation_size(store) > 0;
        END LOOP;
        PERFORM howdah.execute(ARRAY(SELECT format('DROP TABLE %s CASCADE', entries) FROM howdah.global_indexes(shell)));
        IF howdah.is_reference(shell) AND NOT howdah.is_home() THEN
            PERFORM howdah.empty(key, shell::text);
            EXECUTE format('DROP FUNCTION howdah.apply_%s', shell::oid);
        END IF;
        PERFORM howdah.restore_triggers(shell, member -> 'triggers'), howdah.set_read_guard(shell, false);
        DELETE FROM howdah.lookup_indexes WHERE relation = shell AND plan -> 'goes_home' = 'true';
        DELETE FROM howdah.shards WHERE relation = shell;
        DELETE FROM howdah.tables WHERE relation = shell;
    END LOOP;
    DELETE FROM howdah.schemas WHERE namespace = to_regnamespace(plan ->> 'schema');
    RETURN has_rows;
END $$;

CREATE FUNCTION howdah.drop_retired(key text, plan jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
BEGIN
    PERFORM howdah.check_key(key);
    PERFORM howdah.execute(ARRAY(
        SELECT format('DROP SCHEMA howdah_shard_retired_%s CASCADE', store::oid)
        FROM jsonb_array_elements(plan -> 'members') m, howdah.retired_shards(howdah.find(m ->> 'name')) store));
END $$;

CREATE FUNCTION howdah.set_replication_role(key text, role text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key), set_config('session_replication_role', role, true);
END $$;

-- Puts rows back into a table at home, with no trigger, foreign key or policy noticing.
CREATE FUNCTION howdah.load_shell(key text, name text, rows text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target regclass := howdah.find(name);
    role text := current_setting('session_replication_role');
    is_forced boolean := (SELECT relforcerowsecurity FROM pg_class WHERE oid = target);
BEGIN
    PERFORM howdah.check_quiet(target), howdah.set_replication_role(key, 'replica');
    PERFORM howdah.execute(howdah.alter_table(target, '{NO FORCE ROW LEVEL SECURITY}')) WHERE is_forced;
    PERFORM howdah.insert_rows(target, rows);
    PERFORM howdah.execute(howdah.alter_table(target, '{FORCE ROW LEVEL SECURITY}')) WHERE is_forced;
    PERFORM howdah.set_replication_role(key, role);
END $$;
CALL howdah.make_exact('howdah.load_shell');
