-- Turns an ordinary table into a distributed or reference table, and moves its rows.

CREATE FUNCTION howdah.check_owner(relation oid) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_class WHERE oid = relation) THEN
        RAISE undefined_table USING MESSAGE = format('relation with OID %s does not exist', relation);
    ELSIF NOT (SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = relation) THEN
        RAISE insufficient_privilege USING MESSAGE = format('must be owner of table %s', howdah.name_of(relation));
    END IF;
END $$;

-- Leaves a request that the coordinator carries out when the statement ends.
CREATE FUNCTION howdah.submit(function text, details jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF howdah.mode() IS DISTINCT FROM 'block' THEN
        PERFORM howdah.refuse(format('%s cannot be called from here', function),
                              format('Run SELECT %s(...) as a statement of its own, or in a DO block.', function));
    END IF;
    PERFORM howdah.leave_request(details || jsonb_build_object('action', function));
END $$;

CREATE FUNCTION howdah.request(function text, relation regclass, details jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF relation IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'table_name must not be null';
    END IF;
    PERFORM howdah.check_owner(relation);
    PERFORM howdah.submit(function, details || jsonb_build_object('table', relation::oid));
END $$;

CREATE FUNCTION howdah.leave_request(request jsonb) RETURNS text LANGUAGE sql
RETURN set_config('howdah.requests', concat(current_setting('howdah.requests', true), request, E'\n'), true);

CREATE FUNCTION howdah.take_requests() RETURNS SETOF text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT string_to_table(rtrim(current_setting('howdah.requests', true), E'\n'), E'\n');
    PERFORM set_config('howdah.requests', '', true);
END $$;

-- Checks that a table can be distributed. If it `locks`, that stays so.
CREATE FUNCTION howdah.check_distributable(shell regclass, locks boolean DEFAULT true) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    c pg_class := (SELECT c FROM pg_class c WHERE oid = shell);
BEGIN
    PERFORM howdah.check_owner(shell);
    IF c.relkind NOT IN ('r', 'p', 'f') THEN
        RAISE wrong_object_type USING MESSAGE = format('"%s" is not a table', c.relname);
    ELSIF c.relkind = 'f' OR c.relpersistence = 't' OR c.oid < 16384
        OR howdah.is_hidden(c.relnamespace::regnamespace::text) THEN
        PERFORM howdah.refuse(format('table "%s" cannot be distributed', c.relname),
                              'Temporary, foreign and system tables stay in the home group.');
    END IF;
    EXECUTE format('LOCK TABLE %s IN ACCESS %s MODE', shell, CASE WHEN locks THEN 'EXCLUSIVE' ELSE 'SHARE' END);
    IF EXISTS (SELECT FROM howdah.tables WHERE relation = shell) THEN
        RAISE invalid_table_definition USING MESSAGE = format('table "%s" is already distributed', c.relname);
    ELSIF c.relkind = 'r' AND EXISTS (SELECT FROM pg_index WHERE indrelid = shell AND NOT indisvalid) THEN
        PERFORM howdah.refuse(format('table "%s" cannot be distributed while it has an invalid index', c.relname),
                              'Drop or rebuild the index.');
    ELSIF howdah.has_fixed_snapshot() AND pg_relation_size(shell) > 0 THEN
        PERFORM howdah.refuse(format('the rows of table "%s" cannot be moved under an earlier snapshot', c.relname),
                              'Distribute the table in a READ COMMITTED transaction.');
    END IF;
END $$;

-- The coordinator's `Member`.
CREATE FUNCTION howdah.describe_member(shell oid, key_name name) RETURNS jsonb LANGUAGE sql
RETURN jsonb_build_object('confusable', howdah.confusable_colocation(shell, key_name),
                          'table', shell::bigint, 'name', shell::regclass::text, 'has_rows', pg_relation_size(shell) > 0,
                          'namespace', (SELECT relnamespace::bigint FROM pg_class WHERE oid = shell), 'column', key_name,
                          'key', coalesce((SELECT attnum FROM pg_attribute WHERE (attrelid, attname) = (shell, key_name)), 0));

-- A table and those of its partitions that are distributed with it.
CREATE FUNCTION howdah.members(shell regclass, key_name name, locks boolean DEFAULT true) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    members oid[];
BEGIN
    -- Its lock keeps new partitions away while they are listed.
    PERFORM howdah.check_distributable(shell, locks);
    members := ARRAY(SELECT m FROM howdah.with_partitions(shell) m WHERE NOT howdah.is_distributed(m));
    PERFORM howdah.check_distributable(unnest(members[2:]), locks);
    RETURN to_jsonb(ARRAY(SELECT howdah.describe_member(unnest(members), key_name)));
END $$;

-- How a table must be distributed because of its parent or its schema. NULL if it need not be.
CREATE FUNCTION howdah.joining_plan(shell oid) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    colocation bigint;
BEGIN
    IF EXISTS (SELECT FROM howdah.tables WHERE relation = shell) THEN
        RETURN NULL;
    ELSIF howdah.follows_schema(shell) THEN
        PERFORM howdah.lock_schema(relnamespace, false) FROM pg_class WHERE oid = shell;
        colocation := howdah.schema_colocation(shell);
        RETURN CASE WHEN colocation IS NOT NULL THEN howdah.single_shard_plan(howdah.members(shell, NULL), colocation) END;
    END IF;
    RETURN (SELECT jsonb_build_object('members', howdah.members(shell, howdah.column_list(relation, ARRAY[key], '%s')::name),
                                      'layout', layout, 'key_family', key_family, 'colocation', t.colocation)
            FROM howdah.tables t WHERE relation = howdah.parent_of(shell) AND howdah.is_partitioned(relation));
END $$;

CREATE FUNCTION howdah.key_number(shell oid, key_name name) RETURNS int2 LANGUAGE plpgsql STABLE AS $$
DECLARE
    key int2 := (SELECT attnum FROM pg_attribute WHERE attrelid = shell AND attname = key_name AND attnum > 0);
BEGIN
    IF key IS NULL THEN
        RAISE undefined_column
            USING MESSAGE = format('column "%s" of relation "%s" does not exist', key_name, howdah.name_of(shell));
    END IF;
    RETURN key;
END $$;

-- The record of the table named by colocate_with, if one is.
CREATE FUNCTION howdah.peer_of(shell oid, named oid, family text) RETURNS howdah.tables LANGUAGE plpgsql STABLE AS $$
DECLARE
    peer howdah.tables := (SELECT t FROM howdah.tables t WHERE relation = named);
BEGIN
    IF named IS NOT NULL AND peer.key_family IS DISTINCT FROM family THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('cannot colocate tables %s and %s', howdah.name_of(named), howdah.name_of(shell)),
            DETAIL = CASE WHEN peer.key IS NULL THEN 'The table named by colocate_with is not a distributed table.'
                          ELSE 'The types of their distribution columns hash differently.' END;
    END IF;
    RETURN peer;
END $$;

CREATE FUNCTION howdah.distribution_plan(request jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    shell oid := request ->> 'table';
    key_name name := request ->> 'column';
    plan jsonb := jsonb_build_object(
        'members', howdah.members(shell, key_name, request ->> 'action' = 'create_distributed_table_concurrently' IS NOT TRUE),
        'is_alone', request -> 'is_alone' = 'true' IS TRUE);
    key int2;
    family text;
    peer howdah.tables;
BEGIN
    IF NOT request ? 'column' THEN
        RETURN plan;
    ELSIF key_name IS NULL THEN
        RETURN howdah.single_shard_plan(NULL, (howdah.peer_of(shell, (request ->> 'peer')::oid, 'none')).colocation) || plan;
    END IF;
    key := howdah.key_number(shell, key_name);
    family := howdah.key_family(shell, key);
    peer := howdah.peer_of(shell, (request ->> 'peer')::oid, family);
    RETURN plan || howdah.choose_layout(shell, key, request, peer)
                || jsonb_build_object('key_family', family, 'colocation', peer.colocation);
END $$;

-- Locks and checks the tables of a request, and says where their rows should go. NULL if there is nothing to do, as for
-- a table that the same block has dropped. `counts` has the number of shards of each co-location.
CREATE FUNCTION howdah.examine_request(request jsonb, counts jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF request ? 'schema' THEN
        RETURN howdah.schema_plan((request ->> 'schema')::oid, request ->> 'action' = 'citus_schema_distribute');
    ELSIF howdah.name_of((request ->> 'table')::oid) IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN CASE request ->> 'action' WHEN 'undistribute_table' THEN howdah.undistribution_plan(request)
                                       WHEN 'alter_distributed_table' THEN howdah.alteration_plan(request, counts)
                                       ELSE howdah.distribution_plan(request) END;
END $$;

-- Makes a table's shards with their columns. Generated columns and partition keys hold the user's expressions, so this
-- runs with the client's rights.
CREATE FUNCTION howdah.create_bare_shards(key text, shell oid, namespace oid, shards jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    c pg_class := (SELECT c FROM pg_class c WHERE oid = shell);
    columns text := (SELECT string_agg(howdah.column_definition(own, NULL), ', ' ORDER BY number) FROM howdah.columns own
                     WHERE relation = shell);
BEGIN
    PERFORM howdah.execute(ARRAY(
        SELECT format('CREATE %s TABLE %I.%I (%s) %s', CASE c.relpersistence WHEN 'u' THEN 'UNLOGGED' END, schema, c.relname,
                      columns, 'PARTITION BY ' || pg_get_partkeydef(shell))
        FROM howdah.ensure_shard_schemas(key, shell, namespace, shards) schema));
END $$;
CALL howdah.make_exact('howdah.create_bare_shards');

-- Records a table's shards. Those that do not exist yet are made without columns.
CREATE FUNCTION howdah.create_shards(shell oid, namespace oid, shards jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    c pg_class := (SELECT c FROM pg_class c WHERE oid = shell);
    s record;
    name text;
BEGIN
    FOR s IN SELECT * FROM jsonb_to_recordset(shards) r (id bigint, min_hash int, max_hash int) LOOP
        name := format('%I.%I', howdah.ensure_shard_schema(shell, s.id, namespace), c.relname);
        IF to_regclass(name) IS NULL THEN
            EXECUTE format('CREATE %s TABLE %s ()', CASE c.relpersistence WHEN 'u' THEN 'UNLOGGED' END, name);
        END IF;
        EXECUTE format('ALTER TABLE %s OWNER TO %s', name, c.relowner::regrole);
        INSERT INTO howdah.shards VALUES (shell, s.id, name::regclass, s.min_hash, s.max_hash);
        PERFORM howdah.tie('pg_class', name::regclass, 'pg_class', shell);
    END LOOP;
    PERFORM howdah.grant_to_newcomers(shell) WHERE shards <> '[]';
END $$;

-- Records the tables of a plan.
CREATE FUNCTION howdah.register(key text, plan jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key);
    INSERT INTO howdah.tables
    SELECT c.oid, m.table, CASE WHEN plan ->> 'layout' = 'Single' THEN 0
                                ELSE (SELECT attnum FROM pg_attribute WHERE (attrelid, attname) = (c.oid, m.column)) END,
           plan ->> 'key_family', (plan ->> 'colocation')::bigint, nullif(plan -> 'layout', 'null'), relnatts
    FROM jsonb_to_recordset(plan -> 'members') m ("table" bigint, name text, "column" name)
    JOIN pg_class c ON c.oid = howdah.find(m.name);
    INSERT INTO howdah.schemas
    SELECT (plan ->> 'schema')::regnamespace, (plan ->> 'colocation')::bigint WHERE plan ->> 'schema' IS NOT NULL;
    PERFORM howdah.check_table(howdah.find(m ->> 'name')) FROM jsonb_array_elements(plan -> 'members') m;
END $$;

CREATE FUNCTION howdah.provide_shards(key text, shell oid, namespace oid, shards jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key);
    PERFORM howdah.create_shards(shell, namespace, shards);
    PERFORM howdah.protect(key, shell) WHERE howdah.is_reference(shell);
END $$;

-- Makes a table's shards in this group, with their columns and the check of their keys.
CREATE FUNCTION howdah.make_shards(key text, shell oid, namespace oid, shards jsonb, path text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.create_bare_shards(key, shell, namespace, shards);
    PERFORM howdah.provide_shards(key, shell, namespace, shards);
    PERFORM howdah.reconcile_columns(shell, NULL, NULL, path) WHERE shards <> '[]';
    PERFORM howdah.execute(howdah.alter_table(s.shard, ARRAY[format(
        'ADD CONSTRAINT howdah_hash CHECK (%s BETWEEN %L AND %L OR howdah.admits_visitors(tableoid))',
        howdah.position_expression(shell), s.min_hash, s.max_hash)]))
    FROM howdah.shards s JOIN howdah.tables t USING (relation)
    WHERE relation = shell AND t.layout ?| '{Hash,Range}' AND NOT howdah.is_partitioned(shell);
END $$;

-- Readies this group for the rows of a plan's tables. Indexes and constraints come after the rows, with howdah.reconcile.
-- `shards` lists this group's, each with its id and its range of hashes.
CREATE FUNCTION howdah.distribute(key text, plan jsonb, shards jsonb, path text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    shell oid;
    namespace oid;
BEGIN
    PERFORM howdah.set_mode(key, 'reconcile');
    PERFORM howdah.check_placement(key, plan, shards);
    PERFORM howdah.register(key, plan);
    FOR shell, namespace IN SELECT howdah.find(m ->> 'name'), m ->> 'namespace' FROM jsonb_array_elements(plan -> 'members') m LOOP
        PERFORM howdah.make_shards(key, shell, namespace, shards, path);
    END LOOP;
END $$;

-- Starts reading all rows of a table at home, or those of its retired shards in any group, whatever its policies say. An
-- append table's are numbered by the shard that they fill.
CREATE FUNCTION howdah.open_rows(key text, name text, is_retired boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source regclass := howdah.find(name);
    rows refcursor := 'howdah_rows';
    place text := coalesce(howdah.position_expression(source), '0');
BEGIN
    PERFORM howdah.check_key(key);
    IF howdah.is_appended(source) THEN
        place := format('floor((ctid::text::point)[0] * %s / %s)::int', current_setting('block_size'), howdah.max_shard_size());
    END IF;
    OPEN rows NO SCROLL FOR EXECUTE coalesce((
        SELECT string_agg(format('SELECT %s, concat(ROW(t.*)) FROM ONLY %s t', place, store), ' UNION ALL ')
        FROM (SELECT source WHERE NOT is_retired UNION ALL SELECT howdah.retired_shards(source)) stores (store)),
        'SELECT 0, NULL WHERE false');
END $$;

CREATE FUNCTION howdah.is_batch_full(rows int, bytes bigint) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN rows >= 10000 OR bytes >= 4 * 1024 * 1024;

-- The next batch, as one array of rows for each range of hashes. `bounds` holds the ranges' lowest hashes, and `range`
-- counts from 0. An empty result ends the reading.
CREATE FUNCTION howdah.next_rows(key text, bounds int[]) RETURNS TABLE (range int, rows text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source refcursor := 'howdah_rows';
    hash int;
    line text;
    hashes int[] := '{}';
    lines text[] := '{}';
    bytes bigint := 0;
BEGIN
    PERFORM howdah.check_key(key);
    WHILE NOT howdah.is_batch_full(cardinality(lines), bytes) LOOP
        FETCH source INTO hash, line;
        EXIT WHEN NOT FOUND;
        hashes := array_append(hashes, hash);
        lines := array_append(lines, line);
        bytes := bytes + octet_length(line);
    END LOOP;
    IF bytes = 0 THEN
        CLOSE source;
    END IF;
    RETURN QUERY SELECT width_bucket(r.hash, bounds) - 1, array_agg(r.line)::text
    FROM unnest(hashes, lines) r (hash, line) GROUP BY 1;
END $$;
CALL howdah.make_exact('howdah.next_rows');

-- `rows` is the text of an array of the table's row type.
CREATE FUNCTION howdah.insert_rows(target regclass, rows text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    columns text := howdah.column_list(target, howdah.stored_columns(target), '%I');
BEGIN
    EXECUTE format('INSERT INTO %s %s SELECT %s FROM unnest($1::%1$s[])', target,
                   '(' || columns || ') OVERRIDING SYSTEM VALUE', columns)
    USING rows;
END $$;

CREATE FUNCTION howdah.load_shards(name text, shard_ids bigint[], batches text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.insert_rows(s.shard, b.rows)
    FROM unnest(shard_ids, batches) b (id, rows) JOIN howdah.shards s ON (s.relation, s.id) = (howdah.find(name), b.id);
END $$;
CALL howdah.make_exact('howdah.load_shards');

CREATE FUNCTION howdah.check_quiet(target oid) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF EXISTS (SELECT FROM pg_trigger
               WHERE tgrelid = target AND tgenabled IN ('A', 'R') AND NOT howdah.is_own_function(tgfoid)) THEN
        PERFORM howdah.refuse(format('the rows of table "%s" cannot be moved without firing its triggers',
                                     howdah.name_of(target)),
                              'Disable its ALWAYS and REPLICA triggers until they have moved.');
    END IF;
END $$;

-- Removes every row of a table in this group, with no trigger or foreign key noticing.
CREATE FUNCTION howdah.empty(key text, name text) RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET session_replication_role = replica AS $$
DECLARE
    target regclass := howdah.find(name);
BEGIN
    PERFORM howdah.check_key(key), howdah.check_quiet(target);
    IF howdah.is_reference(target) OR EXISTS (SELECT FROM howdah.foreign_keys(target) WHERE confrelid = target) THEN
        EXECUTE format('DELETE FROM ONLY %s', target);
    ELSE
        EXECUTE format('TRUNCATE ONLY %s', target);
    END IF;
END $$;
