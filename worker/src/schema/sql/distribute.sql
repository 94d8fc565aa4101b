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
    IF howdah.mode() IS DISTINCT FROM 'administer' THEN
        PERFORM howdah.refuse(format('%s cannot be called from inside a function or DO block', function),
                              format('Run SELECT %s(...) as a statement of its own.', function));
    ELSIF relation IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'table_name must not be null';
    END IF;
    PERFORM howdah.check_owner(relation);
    PERFORM set_config('howdah.requests',
                       concat(current_setting('howdah.requests', true),
                              details || jsonb_build_object('table', relation::oid), E'\n'),
                       true);
END $$;

CREATE FUNCTION howdah.take_requests(key text) RETURNS SETOF text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT string_to_table(rtrim(current_setting('howdah.requests', true), E'\n'), E'\n');
    PERFORM set_config('howdah.requests', '', true), howdah.set_mode(key, NULL);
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
    ELSIF EXISTS (SELECT FROM pg_index WHERE indrelid = shell AND NOT indisvalid) THEN
        PERFORM howdah.refuse(format('table "%s" cannot be distributed while it has an invalid index', c.relname),
                              'Drop or rebuild the index.');
    ELSIF howdah.has_fixed_snapshot() AND pg_relation_size(shell) > 0 THEN
        PERFORM howdah.refuse(format('the rows of table "%s" cannot be moved under an earlier snapshot', c.relname),
                              'Distribute the table in a READ COMMITTED transaction.');
    END IF;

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
    RETURN request || jsonb_build_object('table', shell::oid::bigint, 'name', shell::text,
                                         'namespace', c.relnamespace::bigint,
                                         'key', key, 'key_family', family, 'colocation', peer.colocation,
                                         'has_rows', pg_relation_size(shell) > 0);
END $$;

-- They have as yet no columns.
CREATE FUNCTION howdah.create_shards(shell oid, namespace oid, shards jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    c pg_class := (SELECT c FROM pg_class c WHERE oid = shell);
    s record;
    name text;
BEGIN
    FOR s IN SELECT * FROM jsonb_to_recordset(shards) r (id bigint, min_hash int, max_hash int) LOOP
        name := format('%I.%I', howdah.ensure_shard_schema(shell, s.id, namespace), c.relname);
        EXECUTE format('CREATE %s TABLE %s (); ALTER TABLE %2$s OWNER TO %s',
                       CASE c.relpersistence WHEN 'u' THEN 'UNLOGGED' END, name, c.relowner::regrole);
        INSERT INTO howdah.shards VALUES (shell, s.id, name::regclass, s.min_hash, s.max_hash);
        PERFORM howdah.tie('pg_class', name::regclass, 'pg_class', shell);
    END LOOP;
    PERFORM howdah.on_shards(shell, howdah.table_grants(shell, howdah.model_shard(shell))) WHERE shards <> '[]';
END $$;

-- Records the table and makes this group's shards.
CREATE FUNCTION howdah.register(key text, shell oid, plan jsonb, shards jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key);
    INSERT INTO howdah.tables
    SELECT shell, (plan ->> 'table')::bigint,
           (SELECT attnum FROM pg_attribute WHERE attrelid = shell AND attname = (plan ->> 'column')::name),
           plan ->> 'key_family', (plan ->> 'colocation')::bigint, nullif(plan -> 'layout', 'null'), relnatts
    FROM pg_class WHERE oid = shell;
    PERFORM howdah.check_table(shell);
    PERFORM howdah.create_shards(shell, (plan ->> 'namespace')::oid, shards);
    PERFORM howdah.protect(key, shell) WHERE howdah.is_reference(shell);
END $$;

-- Readies this group for the table's rows. Indexes and constraints come after the rows, with howdah.reconcile.
-- `shards` lists this group's, each with its id and its range of hashes.
CREATE FUNCTION howdah.distribute(key text, plan jsonb, shards jsonb, path text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    shell oid := howdah.find(plan ->> 'name');
BEGIN
    PERFORM howdah.set_mode(key, 'reconcile');
    PERFORM howdah.register(key, shell, plan, shards);
    IF shards <> '[]' THEN
        PERFORM howdah.reconcile_columns(shell, NULL, NULL, path);
        PERFORM howdah.execute(howdah.alter_table(s.shard, ARRAY[format(
            'ADD CONSTRAINT howdah_hash CHECK (%s BETWEEN %L AND %L OR howdah.admits_visitors(tableoid))',
            howdah.position_expression(shell), s.min_hash, s.max_hash)]))
        FROM howdah.shards s WHERE s.relation = shell AND NOT howdah.is_appended(shell);
    END IF;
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
