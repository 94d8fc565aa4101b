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
CREATE FUNCTION howdah.request(function text, relation regclass, details jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF howdah.mode() IS DISTINCT FROM 'block' THEN
        PERFORM howdah.refuse(format('%s cannot be called from here', function),
                              format('Run SELECT %s(...) as a statement of its own, or in a DO block.', function));
    ELSIF relation IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'table_name must not be null';
    END IF;
    PERFORM howdah.check_owner(relation);
    PERFORM howdah.leave_request(details || jsonb_build_object('table', relation::oid));
END $$;

CREATE FUNCTION howdah.leave_request(request jsonb) RETURNS text LANGUAGE sql
RETURN set_config('howdah.requests', concat(current_setting('howdah.requests', true), request, E'\n'), true);

CREATE FUNCTION howdah.take_requests() RETURNS SETOF text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT string_to_table(rtrim(current_setting('howdah.requests', true), E'\n'), E'\n');
    PERFORM set_config('howdah.requests', '', true);
END $$;

-- Locks a table that is about to be distributed, and checks that it can be.
CREATE FUNCTION howdah.check_distributable(shell regclass) RETURNS void LANGUAGE plpgsql AS $$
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
    EXECUTE format('LOCK TABLE %s IN ACCESS EXCLUSIVE MODE', shell);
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

-- A table and those of its partitions that are distributed with it. The coordinator's `Member` says what each has.
CREATE FUNCTION howdah.members(shell regclass, key_name name) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    members oid[] := ARRAY(SELECT m FROM howdah.with_partitions(shell) m WHERE m = shell OR NOT howdah.is_distributed(m));
BEGIN
    PERFORM howdah.check_distributable(unnest(members));
    RETURN (SELECT jsonb_agg(jsonb_build_object(
                       'table', m::bigint, 'name', m::regclass::text, 'has_rows', pg_relation_size(m) > 0,
                       'namespace', (SELECT relnamespace::bigint FROM pg_class WHERE oid = m),
                       'key', (SELECT attnum FROM pg_attribute WHERE (attrelid, attname) = (m, key_name))))
            FROM unnest(members) m);
END $$;

-- How a table must be distributed because of where it stands. NULL if it need not be.
CREATE FUNCTION howdah.joining_plan(shell oid) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT jsonb_build_object('members', howdah.members(shell, key_name::name), 'column', key_name, 'layout', layout,
                                      'key_family', key_family, 'colocation', colocation)
            FROM howdah.tables t, howdah.column_list(t.relation, ARRAY[t.key], '%s') key_name
            WHERE t.relation = howdah.parent_of(shell) AND howdah.is_partitioned(t.relation)
              AND NOT EXISTS (SELECT FROM howdah.tables WHERE relation = shell));
END $$;

-- Locks and checks the table of a request, and says where its rows should go.
CREATE FUNCTION howdah.examine_request(request jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    shell regclass := (request ->> 'table')::oid;
    c pg_class := (SELECT c FROM pg_class c WHERE oid = shell);
    key int2;
    family text;
    peer howdah.tables;
BEGIN
    -- The lock keeps new partitions away while they are listed.
    PERFORM howdah.check_distributable(shell);
    IF request ? 'column' THEN
        SELECT attnum INTO key FROM pg_attribute
        WHERE attrelid = shell AND attname = (request ->> 'column')::name AND attnum > 0;
        IF NOT FOUND THEN
            RAISE undefined_column
                USING MESSAGE = format('column "%s" of relation "%s" does not exist', request ->> 'column', c.relname);
        END IF;
        family := howdah.key_family(shell, key);
    END IF;
    IF request ->> 'peer' IS NOT NULL THEN
        SELECT * INTO peer FROM howdah.tables WHERE relation = (request ->> 'peer')::oid;
        IF peer.key_family IS DISTINCT FROM family THEN
            RAISE invalid_parameter_value USING
                MESSAGE = format('cannot colocate tables %s and %s', howdah.name_of((request ->> 'peer')::oid),
                                 c.relname),
                DETAIL = CASE WHEN peer.key IS NULL THEN 'The table named by colocate_with is not a distributed table.'
                              ELSE 'The types of their distribution columns hash differently.' END;
        END IF;
    END IF;
    IF key IS NOT NULL THEN
        request := request || howdah.choose_layout(shell, key, request, peer);
    END IF;
    RETURN request || jsonb_build_object('members', howdah.members(shell, (request ->> 'column')::name),
                                         'key_family', family, 'colocation', peer.colocation);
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
    PERFORM howdah.on_shards(shell, howdah.table_grants(shell, howdah.model_shard(shell))) WHERE shards <> '[]';
END $$;

-- Records the tables of a plan.
CREATE FUNCTION howdah.register(key text, plan jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key);
    INSERT INTO howdah.tables
    SELECT c.oid, m.table, (SELECT attnum FROM pg_attribute WHERE attrelid = c.oid AND attname = (plan ->> 'column')::name),
           plan ->> 'key_family', (plan ->> 'colocation')::bigint, nullif(plan -> 'layout', 'null'), relnatts
    FROM jsonb_to_recordset(plan -> 'members') m ("table" bigint, name text) JOIN pg_class c ON c.oid = howdah.find(m.name);
    PERFORM howdah.check_table(howdah.find(m ->> 'name')) FROM jsonb_array_elements(plan -> 'members') m;
END $$;

CREATE FUNCTION howdah.provide_shards(key text, shell oid, namespace oid, shards jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key);
    PERFORM howdah.create_shards(shell, namespace, shards);
    PERFORM howdah.protect(key, shell) WHERE howdah.is_reference(shell);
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
    PERFORM howdah.register(key, plan);
    FOR shell, namespace IN SELECT howdah.find(m ->> 'name'), m ->> 'namespace' FROM jsonb_array_elements(plan -> 'members') m LOOP
        PERFORM howdah.create_bare_shards(key, shell, namespace, shards);
        PERFORM howdah.provide_shards(key, shell, namespace, shards);
        CONTINUE WHEN shards = '[]';
        PERFORM howdah.reconcile_columns(shell, NULL, NULL, path);
        PERFORM howdah.execute(howdah.alter_table(s.shard, ARRAY[format(
            'ADD CONSTRAINT howdah_hash CHECK (%s BETWEEN %L AND %L OR howdah.admits_visitors(tableoid))',
            howdah.position_expression(shell), s.min_hash, s.max_hash)]))
        FROM howdah.shards s WHERE s.relation = shell AND NOT howdah.is_appended(shell) AND NOT howdah.is_partitioned(shell);
    END LOOP;
END $$;

-- Starts reading all rows of a table at home, whatever its policies say. An append table's are numbered by the shard
-- that they fill.
CREATE FUNCTION howdah.open_rows(key text, name text) RETURNS void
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
    OPEN rows NO SCROLL FOR EXECUTE format('SELECT %s, concat(ROW(t.*)) FROM ONLY %s t', place, source);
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

-- Removes every row of a table in this group, with no trigger or foreign key noticing.
CREATE FUNCTION howdah.empty(key text, name text) RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET session_replication_role = replica AS $$
DECLARE
    target regclass := howdah.find(name);
BEGIN
    PERFORM howdah.check_key(key);
    IF EXISTS (SELECT FROM pg_trigger
               WHERE tgrelid = target AND tgenabled IN ('A', 'R') AND NOT howdah.is_own_function(tgfoid)) THEN
        PERFORM howdah.refuse(format('the rows of table "%s" cannot be moved without firing its triggers',
                                     howdah.name_of(target)),
                              'Disable its ALWAYS and REPLICA triggers until the table is distributed.');
    ELSIF howdah.is_reference(target) OR EXISTS (SELECT FROM howdah.foreign_keys(target) WHERE confrelid = target) THEN
        EXECUTE format('DELETE FROM ONLY %s', target);
    ELSE
        EXECUTE format('TRUNCATE ONLY %s', target);
    END IF;
END $$;
