-- Keeps the entries of global indexes. A trigger on each shard notes how they must change, and the coordinator takes
-- the notes and applies them before the statement ends.

-- A batch is one statement. `successor` is the entry that an update put in place of a unique one.
CREATE UNLOGGED TABLE howdah.index_changes (
    transaction xid8 NOT NULL DEFAULT pg_current_xact_id(),
    batch bigint NOT NULL,
    is_first boolean NOT NULL,
    index bigint NOT NULL,
    colocation bigint NOT NULL,
    entry text COLLATE "C" NOT NULL,
    key_hash int NOT NULL,
    rows int NOT NULL,
    successor text COLLATE "C"
);
CREATE INDEX ON howdah.index_changes (transaction, batch);

CREATE FUNCTION howdah.refuse_unseen_change() RETURNS void LANGUAGE sql
RETURN howdah.refuse('a global index cannot be changed from inside a function, trigger or DO block',
                     'Write the table in a statement of its own. If the index is new, run the statement again.');

-- Any role can set howdah.index_batch, so that setting alone does not prove that the notes will be taken.
CREATE FUNCTION howdah.check_batch_taken() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    IF EXISTS (SELECT FROM howdah.index_changes WHERE transaction = NEW.transaction AND batch = NEW.batch) THEN
        PERFORM howdah.refuse_unseen_change();
    END IF;
    RETURN NULL;
END $$;
REVOKE EXECUTE ON FUNCTION howdah.check_batch_taken FROM PUBLIC;
CREATE CONSTRAINT TRIGGER howdah_batch_taken AFTER INSERT ON howdah.index_changes DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW WHEN (NEW.is_first) EXECUTE FUNCTION howdah.check_batch_taken();
ALTER TABLE howdah.index_changes ENABLE ALWAYS TRIGGER howdah_batch_taken;

-- An upsert sends a row to the shard of the row that it conflicts with, where it has to pass the check of its hash.
-- The trigger of a global index then makes sure that it does not stay.
CREATE FUNCTION howdah.admits_visitors(shard oid) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('howdah.visiting', true) IS NOT DISTINCT FROM 'true' AND EXISTS (
        SELECT FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid
        WHERE t.tgrelid = shard AND p.pronamespace = 'howdah_shard_index'::regnamespace
    ) THEN
        RETURN true;
    ELSIF howdah.call_depth() > 1 AND howdah.mode() IS DISTINCT FROM 'reconcile' THEN
        -- The function that wrote the row could catch a failed constraint, and carry on.
        PERFORM howdah.check_shard(false, howdah.name_of(shard));
    END IF;
    RETURN false;
END $$;

-- `bounds` holds the shard's lowest and highest hash.
CREATE FUNCTION howdah.note_index_change(id bigint, colocation bigint, operation text, bounds text[], old_entry text,
                                         old_hash int, new_entry text, new_hash int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    own bigint := nullif(current_setting('howdah.index_batch', true), '');
    is_first boolean;
BEGIN
    IF operation <> 'DELETE' AND new_hash NOT BETWEEN bounds[0]::int AND bounds[1]::int THEN
        IF operation = 'INSERT' THEN
            RAISE SQLSTATE 'HD004' USING MESSAGE = 'the row belongs to another shard';
        END IF;
        PERFORM howdah.refuse('ON CONFLICT on a global index cannot move a row to another shard',
                              'Leave the shard key out of DO UPDATE, and change it with an UPDATE.');
    ELSIF old_entry IS NOT DISTINCT FROM new_entry AND (old_entry IS NULL OR old_hash = new_hash) THEN
        RETURN;
    ELSIF own IS NULL THEN
        PERFORM howdah.refuse_unseen_change();
    END IF;
    is_first := NOT EXISTS (SELECT FROM howdah.index_changes WHERE transaction = pg_current_xact_id() AND batch = own);
    IF is_first THEN
        SET CONSTRAINTS howdah.howdah_batch_taken DEFERRED;
    END IF;
    IF old_entry IS NOT NULL THEN
        INSERT INTO howdah.index_changes
        VALUES (DEFAULT, own, is_first, id, colocation, old_entry, old_hash, -1,
                CASE WHEN new_entry <> old_entry AND strpos(new_entry, ',') > 0 THEN new_entry END);
        is_first := false;
    END IF;
    IF new_entry IS NOT NULL THEN
        INSERT INTO howdah.index_changes VALUES (DEFAULT, own, is_first, id, colocation, new_entry, new_hash, 1);
    END IF;
END $$;

-- The next `size` net changes of a batch, removals first. Fewer end the reading.
CREATE FUNCTION howdah.take_index_changes(key text, wanted bigint, is_first boolean, size int)
RETURNS TABLE (index bigint, colocation bigint, entry text, key_hash int, rows bigint, successor text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    own xid8 := pg_current_xact_id_if_assigned();
    changes refcursor := 'howdah_index_changes';
BEGIN
    PERFORM howdah.check_key(key), set_config('howdah.index_batch', '', true), set_config('howdah.visiting', '', true);
    IF is_first THEN
        OPEN changes NO SCROLL FOR
            SELECT c.index, c.colocation, c.entry, c.key_hash, sum(c.rows), coalesce(max(c.successor), '')
            FROM howdah.index_changes c WHERE c.transaction = own AND c.batch = wanted
            GROUP BY 1, 2, 3, 4 HAVING sum(c.rows) <> 0 ORDER BY sum(c.rows) > 0, 1, 3;
        DELETE FROM howdah.index_changes c WHERE c.transaction = own AND c.batch = wanted;
    END IF;
    FOR taken IN 1..size LOOP
        FETCH changes INTO index, colocation, entry, key_hash, rows, successor;
        IF NOT FOUND THEN
            CLOSE changes;
            RETURN;
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;

-- Whoever removes an entry marks one of these first, outside any transaction. So two look-ups that read the same mark
-- know that no entry came and went between them.
DO $$ BEGIN
    FOR stripe IN 0..31 LOOP
        EXECUTE format('CREATE UNLOGGED SEQUENCE howdah.removals_%s', stripe);
    END LOOP;
END $$;

CREATE FUNCTION howdah.removal_mark(hash int) RETURNS regclass LANGUAGE sql STABLE
RETURN ('howdah.removals_' || (hash & 31))::regclass;

CREATE FUNCTION howdah.mark_removals(hashes int[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM setval(mark, (extract(epoch FROM clock_timestamp()) * 1000000)::bigint)
    FROM (SELECT DISTINCT howdah.removal_mark(hash) FROM unnest(hashes) hash) marks (mark);
END $$;

-- The condition that the entries `e` and `c` of a unique index have the same value.
CREATE FUNCTION howdah.same_value(i pg_index) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT 'e.hash = c.hash AND ' || string_agg(
                       format('(%s%s)', format(equality, 'e.' || name, 'c.' || name),
                              CASE WHEN i.indnullsnotdistinct THEN format(' OR num_nulls(e.%s, c.%1$s) = 2', name) END),
                       ' AND ')
            FROM howdah.index_keys(i));
END $$;

-- Adds to the counts of a non-unique index. Writers never wait for each other: a count that another has locked is left
-- alone, and the difference stands beside it until a later writer sums them up.
CREATE FUNCTION howdah.count_entries(id bigint, changes text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    entries text := howdah.index_part('entries', id);
    summing text := format(
        'WITH earlier AS (
             DELETE FROM %1$s WHERE ctid = ANY (ARRAY(
                 SELECT e.ctid FROM unnest($1::%1$s[]) c JOIN %1$s e USING (hash, key_hash) FOR UPDATE OF e SKIP LOCKED))
             RETURNING *)
         INSERT INTO %1$s SELECT hash, key_hash, sum(rows)
         FROM (TABLE earlier UNION ALL SELECT * FROM unnest($1::%1$s[])) parts GROUP BY 1, 2 HAVING sum(rows) <> 0',
        entries);
BEGIN
    IF NOT howdah.has_fixed_snapshot() THEN
        EXECUTE summing USING changes;
        RETURN;
    END IF;
    BEGIN
        EXECUTE summing USING changes;
    EXCEPTION WHEN serialization_failure THEN
        EXECUTE format('INSERT INTO %1$s SELECT * FROM unnest($1::%1$s[])', entries) USING changes;
    END;
END $$;

-- `changes` are rows of the table of entries. They are all removals or all additions.
CREATE FUNCTION howdah.write_entries(key text, id bigint, changes text[], removes boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
DECLARE
    i pg_index := howdah.index_of_entries(id);
    entries text := howdah.index_part('entries', id);
    given text := format('unnest(%s($1))', howdah.index_part('parse', id));
BEGIN
    PERFORM howdah.check_key(key);
    IF removes THEN
        PERFORM howdah.mark_removals(ARRAY(SELECT split_part(substr(c, 2), ',', 1)::int FROM unnest(changes) c));
    END IF;
    -- A snapshot from before the index was built shows none of its entries.
    IF i.indexrelid IS NULL THEN
        RAISE serialization_failure USING MESSAGE = 'a global index was made after this transaction began';
    ELSIF NOT i.indisunique THEN
        PERFORM howdah.count_entries(id, changes);
    ELSIF removes THEN
        EXECUTE format('DELETE FROM %s e USING %s c WHERE e.key_hash = c.key_hash AND %s', entries, given,
                       howdah.same_value(i))
        USING changes;
    ELSE
        EXECUTE format('INSERT INTO %s SELECT * FROM %s', entries, given) USING changes;
    END IF;
    -- Afterwards, because the write may have waited for a cut-over.
    IF EXISTS (SELECT FROM howdah.tables, unnest(changes) c
               WHERE relation = i.indrelid AND given_up <> '{}' AND split_part(substr(c, 2), ',', 1)::bigint <@ given_up) THEN
        RAISE serialization_failure USING MESSAGE = 'could not serialize access due to a concurrent move of a shard';
    END IF;
END $$;

-- An index's keys as a client with this search_path sees them.
CREATE FUNCTION howdah.key_names(i pg_index, path text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM set_config('search_path', path, true);
    RETURN (SELECT pg_catalog.string_agg(pg_catalog.pg_get_indexdef(i.indexrelid, n, true), ', ' ORDER BY n)
            FROM pg_catalog.generate_series(1, i.indnkeyatts) n);
END $$;

-- Raises PostgreSQL's error for a duplicate. `detail` is that of the table of entries. As in PostgreSQL, only a role
-- that could read the values is shown them.
CREATE FUNCTION howdah.raise_duplicate(i pg_index, detail text, is_build boolean, path text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    name text := howdah.name_of(i.indexrelid);
    schema text := (SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = i.indrelid);
    message text := format(CASE WHEN is_build THEN 'could not create unique index "%s"'
                                ELSE 'duplicate key value violates unique constraint "%s"' END, name);
BEGIN
    SELECT format('Key (%s)=(%s) %s.', howdah.key_names(i, path),
                  substring(detail FROM '^[^=]*=\(-?\d+, (.*)\)[^)]*$'),
                  CASE WHEN is_build THEN 'is duplicated' ELSE 'already exists' END)
    INTO detail FROM generate_series(1, i.indnkeyatts) n
    HAVING NOT row_security_active(i.indrelid) AND (
        has_table_privilege(i.indrelid, 'SELECT')
        OR bool_and(i.indkey[n - 1] <> 0 AND has_column_privilege(i.indrelid, i.indkey[n - 1], 'SELECT')));
    IF detail IS NULL AND NOT is_build THEN
        RAISE unique_violation USING MESSAGE = message, CONSTRAINT = name, SCHEMA = schema,
            TABLE = howdah.name_of(i.indrelid);
    END IF;
    RAISE unique_violation USING MESSAGE = message, CONSTRAINT = name, SCHEMA = schema,
        TABLE = howdah.name_of(i.indrelid), DETAIL = coalesce(detail, 'Duplicate keys exist.');
END $$;

-- `action` is 'remove', 'add', or 'build' for the first entries of a new index.
CREATE FUNCTION howdah.apply_index_changes(key text, id bigint, action text, changes text[], path text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    detail text;
BEGIN
    PERFORM howdah.write_entries(key, id, changes, action = 'remove');
EXCEPTION WHEN unique_violation THEN
    GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
    PERFORM howdah.raise_duplicate(howdah.index_of_entries(id), detail, action = 'build', path);
END $$;

-- For each proposed entry of a unique index, in order: the position of the first proposed one with the same value, and
-- the hash of the key of the row that has the value now.
CREATE FUNCTION howdah.find_conflicts(key text, id bigint, proposed text[]) RETURNS TABLE (first bigint, key_hash int)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    i pg_index := howdah.index_of_entries(id);
BEGIN
    PERFORM howdah.check_key(key);
    IF i.indexrelid IS NULL THEN
        RAISE serialization_failure USING MESSAGE = 'a global index was made after this transaction began';
    END IF;
    RETURN QUERY EXECUTE format(
        'SELECT min(c.ordinality) OVER (PARTITION BY %s), (SELECT e.key_hash FROM %s e WHERE %s)
         FROM unnest(%s($1)) WITH ORDINALITY c ORDER BY c.ordinality',
        (SELECT string_agg('c.' || name, ', ') FROM howdah.index_keys(i)), howdah.index_part('entries', id),
        howdah.same_value(i), howdah.index_part('parse', id))
    USING proposed;
END $$;

-- Making a global index updates its table's record, so this fails under a snapshot that would overlook the index.
CREATE FUNCTION howdah.check_indexes_visible(shell oid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM howdah.tables WHERE relation = shell AND howdah.has_fixed_snapshot() FOR SHARE;
END $$;

-- Follows a TRUNCATE of these tables' shards.
CREATE FUNCTION howdah.truncate_entries(key text, names text[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables text := (SELECT string_agg(g.entries::text, ', ')
                    FROM unnest(names) name, howdah.global_indexes(howdah.find(name)) g);
BEGIN
    PERFORM howdah.check_key(key);
    PERFORM howdah.check_indexes_visible(howdah.find(name)) FROM unnest(names) name;
    IF tables IS NOT NULL THEN
        EXECUTE 'TRUNCATE ' || tables;
        PERFORM howdah.mark_removals(ARRAY(SELECT generate_series(0, 31)));
    END IF;
END $$;
