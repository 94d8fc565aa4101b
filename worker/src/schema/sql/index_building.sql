-- Makes the objects of a global index, and keeps them in line with their table. They are tied to the shell's index.
--
-- The entries belong to the superuser, so no other role can read or write them. Whatever may run a user's code, which
-- is an index's expressions and the checks inside its types, runs in two functions with the rights of the table's owner.

-- The non-unique indexes that create_global_index asked for. It is kept by name and only at home, because changing a
-- column's type replaces the index.
CREATE TABLE howdah.lookup_indexes (relation oid, name name, PRIMARY KEY (relation, name));

CREATE FUNCTION pg_catalog.create_global_index(table_name regclass, columns text, index_name name DEFAULT NULL)
RETURNS name LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF columns IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'columns must not be null';
    END IF;
    index_name := coalesce(index_name, (
        SELECT name
        FROM pg_class t, generate_series(0, 999) n,
             format('%s_global_idx%s', substring(t.relname FROM '^[\x01-\x7f]{0,48}'), nullif(n, 0)) name
        WHERE t.oid = table_name
          AND NOT EXISTS (SELECT FROM pg_class WHERE (relname, relnamespace) = (name::name, t.relnamespace))
          AND strpos(coalesce(current_setting('howdah.requests', true), ''), to_jsonb(name)::text) = 0
        ORDER BY n LIMIT 1));
    PERFORM howdah.request('create_global_index', table_name, jsonb_build_object('index', index_name, 'keys', columns));
    RETURN index_name;
END $$;

-- Records such a request, and returns the statement that makes its index.
CREATE FUNCTION howdah.want_index(key text, request jsonb) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    shell regclass := (request ->> 'table')::oid;
BEGIN
    PERFORM howdah.check_key(key);
    IF NOT EXISTS (SELECT FROM howdah.tables t WHERE relation = shell AND t.key > 0) THEN
        PERFORM howdah.refuse(format('table "%s" needs no global index, as it has no shard key', howdah.name_of(shell)),
                              'Distribute the table first, or use CREATE INDEX.');
    ELSIF howdah.is_partitioned(shell) THEN
        PERFORM howdah.refuse(format('partitioned table "%s" cannot have a global index for look-ups', howdah.name_of(shell)),
                              'Make one on each partition, and name the partition in the query.');
    END IF;
    INSERT INTO howdah.lookup_indexes VALUES (shell, request ->> 'index') ON CONFLICT DO NOTHING;
    RETURN format(E'CREATE INDEX %I ON %s (%s\n)', request ->> 'index', shell, request ->> 'keys');
END $$;

-- The indexes of the touched tables that should be global and are not yet.
CREATE FUNCTION howdah.missing_global_indexes(key text, work jsonb) RETURNS TABLE (id bigint, name text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t howdah.tables;
    i pg_index;
BEGIN
    PERFORM howdah.check_key(key);
    FOR t IN
        SELECT placed.* FROM jsonb_array_elements(work) item
        JOIN howdah.tables placed ON placed.relation = howdah.find(item ->> 'name') AND placed.key IS NOT NULL
        -- A unique index holds the partition key, so the global indexes of the partitions enforce it.
        WHERE NOT howdah.is_partitioned(placed.relation)
    LOOP
        -- An index may have been renamed.
        DELETE FROM howdah.lookup_indexes l WHERE l.relation = t.relation AND NOT EXISTS (
            SELECT FROM pg_index WHERE indrelid = t.relation AND howdah.name_of(indexrelid) = l.name);
        INSERT INTO howdah.lookup_indexes
        SELECT t.relation, howdah.name_of(g.index) FROM howdah.global_indexes(t.relation) g
        JOIN pg_index ON indexrelid = g.index AND NOT indisunique ON CONFLICT DO NOTHING;
        FOR i IN
            SELECT * FROM pg_index x
            WHERE indrelid = t.relation AND indexrelid NOT IN (SELECT g.index FROM howdah.global_indexes(t.relation) g)
              AND CASE WHEN indisunique THEN NOT howdah.is_keyed(x, t.key)
                       ELSE (t.relation, howdah.name_of(indexrelid)) IN (TABLE howdah.lookup_indexes) END
            ORDER BY indexrelid
        LOOP
            PERFORM howdah.check_global_index(i);
            id := i.indexrelid;
            name := i.indexrelid::regclass;
            RETURN NEXT;
        END LOOP;
    END LOOP;
END $$;

CREATE FUNCTION howdah.check_global_index(i pg_index) RETURNS void LANGUAGE plpgsql STABLE AS $$
DECLARE
    name text := howdah.name_of(i.indexrelid);
BEGIN
    IF 0 = ANY (howdah.index_inputs(i)) THEN
        PERFORM howdah.refuse(format('global index "%s" cannot be computed from the whole row', name),
                              'Name the columns that its expressions need.');
    ELSIF NOT i.indisunique AND NOT (SELECT bool_and(is_hashed) FROM howdah.index_keys(i)) THEN
        PERFORM howdah.refuse(format('global index "%s" has a key that cannot be hashed', name),
                              'Index built-in scalar types with deterministic collations, or cast the key to text.');
    END IF;
END $$;

-- Takes away whatever default privileges have granted on a new object.
CREATE FUNCTION howdah.revoke_all(object text, privileges aclitem[], owner oid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('REVOKE ALL ON %s FROM %s', object,
                   concat_ws(', ', 'PUBLIC', (SELECT string_agg(DISTINCT grantee::regrole::text, ', ')
                                              FROM aclexplode(privileges) WHERE grantee NOT IN (0, owner))));
END $$;

-- Its result is the mark of removals before and after it, this group's oldest running transaction, and then the hash of
-- the shard key and the number of rows of up to `size` entries. It is the hot path, so it reads no other table.
CREATE FUNCTION howdah.look_up_definition(key text, id bigint) RETURNS text LANGUAGE sql STABLE
RETURN format($sql$
    CREATE FUNCTION %s(key text, wanted int, size int) RETURNS text LANGUAGE plpgsql STRICT SECURITY DEFINER
    SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET plan_cache_mode = force_generic_plan
    SET jit = off AS $body$
    DECLARE
        mark regclass := (%L::regclass[])[1 + (wanted & 31)];
        before bigint := pg_sequence_last_value(mark);
        horizon xid := pg_snapshot_xmin(pg_current_snapshot());
        entries text;
    BEGIN
        IF sha256(textsend(key)) <> %L::bytea THEN
            PERFORM howdah.check_key(key);
        END IF;
        SELECT array_to_string(ARRAY(SELECT ARRAY[e.key_hash, e.rows] FROM %s e WHERE hash = wanted LIMIT size), ' ')
        INTO entries;
        RETURN concat_ws(' ', coalesce(before, 0), coalesce(pg_sequence_last_value(mark), 0), horizon, entries);
    END $body$$sql$,
    howdah.index_part('look_up', id), ARRAY(SELECT howdah.removal_mark(generate_series(0, 31))), sha256(textsend(key)),
    howdah.index_part('entries', id));

-- The source of an index's trigger function. It names the key's type so that it is compiled anew when that changes.
CREATE FUNCTION howdah.capture_source(id bigint, i pg_index) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    t howdah.tables := (SELECT t FROM howdah.tables t WHERE relation = i.indrelid);
    inputs int2[] := howdah.index_inputs(i);
    watched int2[] := howdah.watched_columns(i);
BEGIN
    RETURN format($source$
        BEGIN -- %s
            IF TG_OP <> 'UPDATE' OR record_image_ne(ROW(%s), ROW(%s)) THEN
                PERFORM howdah.note_index_change(%s, %s, TG_OP, TG_ARGV,
                                                 CASE WHEN TG_OP <> 'INSERT' THEN %s(%s) END, %s,
                                                 CASE WHEN TG_OP <> 'DELETE' THEN %6$s(%9$s) END, %10$s);
            END IF;
            RETURN NULL;
        END $source$,
        (SELECT atttypid FROM pg_attribute WHERE attrelid = t.relation AND attnum = t.key),
        howdah.column_list(t.relation, watched, 'OLD.%I'), howdah.column_list(t.relation, watched, 'NEW.%I'),
        id, t.colocation, howdah.index_part('entry', id),
        howdah.column_list(t.relation, inputs, 'OLD.%I'),
        howdah.position_expression(t.relation, 'OLD.', 'TG_RELID'),
        howdah.column_list(t.relation, inputs, 'NEW.%I'),
        howdah.position_expression(t.relation, 'NEW.', 'TG_RELID'));
END $$;

-- The trigger's name makes it fire before those of foreign keys, which would misjudge a row in the wrong shard.
CREATE FUNCTION howdah.watch_shards(id bigint, i pg_index) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    name name := 'Howdah_index_' || id;
    watched int2[] := howdah.watched_columns(i);
    watches_all boolean := howdah.changes_unassigned(i.indrelid, watched);
    s howdah.shards;
    trigger oid;
BEGIN
    IF EXISTS (SELECT FROM pg_trigger WHERE (tgrelid, tgname) = (howdah.model_shard(i.indrelid), name)
                                        AND (tgattr = '') = watches_all) THEN
        RETURN;
    END IF;
    FOR s IN SELECT * FROM howdah.shards shards WHERE relation = i.indrelid ORDER BY shards.id LOOP
        EXECUTE format('CREATE OR REPLACE TRIGGER %I AFTER INSERT OR DELETE OR UPDATE %s ON %s
                        FOR EACH ROW EXECUTE FUNCTION %s(%L, %L); ALTER TABLE %3$s ENABLE ALWAYS TRIGGER %1$I',
                       name, CASE WHEN NOT watches_all THEN 'OF ' || howdah.column_list(i.indrelid, watched, '%I') END,
                       s.shard::regclass, howdah.index_part('capture', id), s.min_hash, s.max_hash);
        trigger := (SELECT oid FROM pg_trigger WHERE (tgrelid, tgname) = (s.shard, name));
        -- It holds only the columns' numbers, so it need not keep their types from changing.
        DELETE FROM pg_depend WHERE (classid, objid) = ('pg_trigger'::regclass, trigger) AND refobjsubid <> 0;
        PERFORM howdah.tie('pg_trigger', trigger, 'pg_class', howdah.index_part('entries', id)::regclass);
    END LOOP;
END $$;

-- Follows changes of a table's owner, columns and triggers.
CREATE FUNCTION howdah.refresh_global_indexes(shell oid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    owner regrole := (SELECT relowner FROM pg_class WHERE oid = shell);
    g record;
    source text;
BEGIN
    PERFORM howdah.check_indexes_visible(shell);
    FOR g IN SELECT id, entries, i FROM howdah.global_indexes(shell) JOIN pg_index i ON i.indexrelid = index LOOP
        -- A crash would empty one group's shards and leave their entries.
        PERFORM howdah.refuse(format('unlogged table "%s" cannot have a global index', relname),
                              'Make the table logged, or include the distribution column in its keys.')
        FROM pg_class WHERE oid = shell AND relpersistence = 'u';
        source := howdah.capture_source(g.id, g.i);
        IF NOT EXISTS (SELECT FROM pg_proc
                       WHERE oid = to_regproc(howdah.index_part('capture', g.id)) AND prosrc = source) THEN
            EXECUTE format('CREATE OR REPLACE FUNCTION %s() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
                            SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS %L',
                           howdah.index_part('capture', g.id), source);
            PERFORM howdah.tie('pg_proc', to_regproc(howdah.index_part('capture', g.id)), 'pg_class', g.entries);
        END IF;
        PERFORM howdah.execute(ARRAY[format('ALTER FUNCTION %s OWNER TO %s', p.oid::regprocedure, owner)])
        FROM unnest('{entry,parse}'::text[]) kind JOIN pg_proc p ON p.oid = to_regproc(howdah.index_part(kind, g.id))
        WHERE p.proowner <> owner;
        PERFORM howdah.watch_shards(g.id, g.i);
    END LOOP;
END $$;

CREATE FUNCTION howdah.equip_global_index(key text, id bigint, index oid) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    i pg_index := (SELECT i FROM pg_index i WHERE indexrelid = index);
    entries text := howdah.index_part('entries', id);
    p pg_proc;
BEGIN
    PERFORM howdah.check_key(key);
    UPDATE howdah.tables SET columns = columns WHERE relation = i.indrelid;
    EXECUTE (SELECT format('CREATE TABLE %s (hash int NOT NULL, %s key_hash int NOT NULL, rows bigint NOT NULL) USING heap;
                            CREATE %s INDEX ON %1$s (hash, %4$s) NULLS NOT DISTINCT',
                           entries, string_agg(format('%s %s%s,', name, type, collating), ' '),
                           CASE WHEN i.indisunique THEN 'UNIQUE' END,
                           coalesce(string_agg(name || ' ' || class, ', '), 'key_hash'))
             FROM howdah.index_keys(i) WHERE i.indisunique);
    PERFORM howdah.tie('pg_class', oid, 'pg_class', index), howdah.revoke_all(entries, relacl, relowner)
    FROM pg_class WHERE oid = entries::regclass;
    EXECUTE format('CREATE FUNCTION %s(text[]) RETURNS %s[] LANGUAGE plpgsql STABLE SECURITY DEFINER
                    SET search_path = pg_catalog, pg_temp SET array_nulls = on SET xmloption = content AS %L',
                   howdah.index_part('parse', id), entries, format('BEGIN RETURN $1::%s[]; END', entries));
    EXECUTE howdah.look_up_definition(key, id);
    PERFORM howdah.refresh_global_indexes(i.indrelid);
    FOR p IN
        SELECT pg_proc.* FROM unnest('{entry,parse,capture,look_up}'::text[]) kind
        JOIN pg_proc ON oid = to_regproc(howdah.index_part(kind, id))
    LOOP
        PERFORM howdah.tie('pg_proc', p.oid, 'pg_class', entries::regclass)
        WHERE p.prorettype <> 'trigger'::regtype;
        PERFORM howdah.revoke_all('FUNCTION ' || p.oid::regprocedure, p.proacl, p.proowner);
    END LOOP;
    EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO PUBLIC', howdah.index_part('look_up', id));
END $$;

-- Notes the entries of this group's rows, whatever the table's policies say.
CREATE FUNCTION howdah.note_all_entries(key text, id bigint) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    i pg_index := howdah.index_of_entries(id);
    shard regclass;
BEGIN
    PERFORM howdah.check_key(key);
    FOR shard IN SELECT s.shard FROM howdah.shards s WHERE relation = i.indrelid LOOP
        IF howdah.has_fixed_snapshot() AND pg_relation_size(shard) > 0 THEN
            PERFORM howdah.refuse(format('global index "%s" cannot be built under an earlier snapshot',
                                         howdah.name_of(i.indexrelid)),
                                  'Make it in a READ COMMITTED transaction.');
        END IF;
        EXECUTE format('INSERT INTO howdah.index_changes (batch, is_first, index, colocation, entry, key_hash, rows)
                        SELECT $1, false, $2, $3, *, 1 FROM (SELECT %s(%s), %s FROM %s OFFSET 0) noted (entry)
                        WHERE entry IS NOT NULL',
                       howdah.index_part('entry', id), howdah.column_list(i.indrelid, howdah.index_inputs(i), '%I'),
                       howdah.position_expression(i.indrelid), shard)
        USING current_setting('howdah.index_batch')::bigint, id,
              (SELECT colocation FROM howdah.tables WHERE relation = i.indrelid);
    END LOOP;
END $$;

-- The global indexes that these names mean, or that the tables of these names have.
CREATE FUNCTION howdah.named_global_indexes(names text[]) RETURNS SETOF bigint
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT g.id
    FROM unnest(names) name, howdah.find(name) named, howdah.with_partitions(named) member,
         howdah.relation_of('pg_class', member) shell, howdah.global_indexes(shell) g
    WHERE member IN (shell, g.index);
END $$;

-- For REINDEX. The old entries are deleted, not truncated, so that earlier snapshots still see them.
CREATE FUNCTION howdah.rebuild_global_index(key text, id bigint) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key);
    EXECUTE format('DELETE FROM %1$s; REINDEX TABLE %1$s', howdah.index_part('entries', id));
    PERFORM howdah.note_all_entries(key, id);
END $$;

-- Makes an index global in this group, and leaves its entries for the coordinator to take. `path` is the client's
-- search_path, which the bodies of the index's functions may need.
CREATE FUNCTION howdah.build_global_index(key text, id bigint, name text, path text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    i pg_index := (SELECT i FROM pg_index i WHERE indexrelid = howdah.find(name));
    types text;
    source text;
BEGIN
    PERFORM howdah.set_mode(key, 'reconcile');
    SELECT string_agg(atttypid::regtype::text, ', ' ORDER BY n),
           format('(SELECT %s) AS source', string_agg(
               format('$%s%s AS %I', n, ' COLLATE ' || nullif(attcollation, 0)::regcollation, attname), ', '))
    INTO types, source
    FROM unnest(howdah.index_inputs(i)) WITH ORDINALITY input (number, n)
    JOIN pg_attribute ON (attrelid, attnum) = (i.indrelid, number);
    EXECUTE format('CREATE FUNCTION %s(%s) RETURNS text LANGUAGE sql STABLE SECURITY DEFINER SET search_path = %s
                    RETURN (%s)',
                   howdah.index_part('entry', id), types,
                   concat_ws(', ', 'pg_catalog', nullif(nullif(path, ''), '""'), 'pg_temp'), howdah.entry_query(i, source));
    PERFORM howdah.equip_global_index(key, id, i.indexrelid), howdah.set_mode(key, NULL);
    PERFORM howdah.note_all_entries(key, id);
END $$;
