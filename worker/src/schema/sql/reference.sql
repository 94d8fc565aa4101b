-- Keeps the copies of reference tables alike: home captures each changed row, and the other groups apply it.

-- A transaction takes its own rows out again before it commits.
CREATE UNLOGGED TABLE howdah.row_changes (
    transaction xid8 NOT NULL DEFAULT pg_current_xact_id(),
    position bigint NOT NULL DEFAULT howdah.next_position(),
    relation oid NOT NULL,
    old_place tid,
    new_place tid,
    old_row text,
    new_row text,
    -- The old row is the result of another change, so the two cannot be applied by one statement.
    is_chained boolean NOT NULL DEFAULT false,
    PRIMARY KEY (transaction, position)
);

CREATE FUNCTION howdah.capture_row() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_OP = 'INSERT' THEN
        INSERT INTO howdah.row_changes (relation, new_place, new_row) VALUES (TG_RELID, NEW.ctid, concat(NEW));
    ELSIF TG_OP = 'DELETE' THEN
        INSERT INTO howdah.row_changes (relation, old_place, old_row) VALUES (TG_RELID, OLD.ctid, concat(OLD));
    ELSE
        INSERT INTO howdah.row_changes (relation, old_place, old_row, new_place, new_row)
        VALUES (TG_RELID, OLD.ctid, concat(OLD), NEW.ctid, concat(NEW));
    END IF;
    RETURN NULL;
END $$;
CALL howdah.make_exact('howdah.capture_row');
REVOKE EXECUTE ON FUNCTION howdah.capture_row FROM PUBLIC;

-- A trigger or cascade may change a row again before the first change is captured. This puts such pairs in order.
-- The table's statistics say that it is empty, so a nested loop has to be ruled out.
CREATE FUNCTION howdah.order_changes() RETURNS void LANGUAGE plpgsql SET enable_nestloop = off SET jit = off AS $$
DECLARE
    own xid8 := pg_current_xact_id_if_assigned();
BEGIN
    LOOP
        UPDATE howdah.row_changes later
        SET is_chained = true,
            position = CASE WHEN later.position < earlier.position THEN howdah.next_position() ELSE later.position END
        FROM howdah.row_changes earlier
        WHERE later.transaction = own AND earlier.transaction = own
          AND later.relation = earlier.relation AND later.old_place = earlier.new_place
          AND (later.position < earlier.position OR NOT later.is_chained);
        EXIT WHEN NOT FOUND;
    END LOOP;
END $$;

-- Takes the next batch of captured changes, as runs that each have one table and one operation. `runs` is NULL if there
-- are none.
CREATE FUNCTION howdah.take_changes(key text, is_first boolean, OUT runs json, OUT has_more boolean)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_sort = off SET jit = off AS $$
DECLARE
    own xid8 := pg_current_xact_id_if_assigned();
    change record;
    rows int := 0;
    bytes bigint := 0;
    last bigint;
BEGIN
    PERFORM howdah.check_key(key), howdah.set_mode(key, NULL);
    IF is_first AND EXISTS (SELECT FROM howdah.row_changes WHERE transaction = own OFFSET 1) THEN
        PERFORM howdah.order_changes();
    END IF;
    has_more := false;
    FOR change IN
        SELECT position, coalesce(octet_length(old_row), 0) + coalesce(octet_length(new_row), 0) AS bytes
        FROM howdah.row_changes WHERE transaction = own ORDER BY position
    LOOP
        has_more := howdah.is_batch_full(rows, bytes);
        EXIT WHEN has_more;
        rows := rows + 1;
        bytes := bytes + change.bytes;
        last := change.position;
    END LOOP;
    IF rows = 0 THEN
        RETURN;
    END IF;
    WITH taken AS (
        DELETE FROM howdah.row_changes WHERE transaction = own AND position <= last
        RETURNING *, (relation, old_row IS NULL, new_row IS NULL) AS operation
    ), marked AS (
        SELECT *, is_chained OR operation IS DISTINCT FROM lag(operation) OVER (ORDER BY position) AS starts_run
        FROM taken
    ), numbered AS (
        SELECT *, count(*) FILTER (WHERE starts_run) OVER (ORDER BY position) AS run FROM marked
    ), grouped AS (
        SELECT run, relation::regclass::text AS name,
               (array_agg(old_row ORDER BY position) FILTER (WHERE old_row IS NOT NULL))::text AS old_rows,
               (array_agg(new_row ORDER BY position) FILTER (WHERE new_row IS NOT NULL))::text AS new_rows
        FROM numbered GROUP BY run, relation
    )
    SELECT json_agg(grouped ORDER BY run) INTO runs FROM grouped;
END $$;

-- Equal rows are interchangeable, so the n-th wanted one is paired with the n-th stored one.
CREATE FUNCTION howdah.locate_keyless_rows(target regclass, lines text[]) RETURNS tid[]
LANGUAGE plpgsql SET enable_nestloop = off SET jit = off AS $$
DECLARE
    places tid[];
BEGIN
    EXECUTE format('SELECT array_agg(stored.place ORDER BY wanted.n)
                    FROM (SELECT line, n, row_number() OVER (PARTITION BY line) AS copy
                          FROM unnest($1) WITH ORDINALITY w (line, n)) wanted
                    LEFT JOIN (SELECT line, place, row_number() OVER (PARTITION BY line) AS copy
                               FROM (SELECT concat(ROW(t.*)), t.ctid FROM ONLY %s t) s (line, place)
                               WHERE line IN (SELECT unnest($1))) stored USING (line, copy)', target)
    INTO places USING lines;
    RETURN places;
END $$;

-- Says where the rows that equal `rows` are. With a primary key this waits for an earlier writer that
-- has committed at home and not yet here.
CREATE FUNCTION howdah.locate_rows(target regclass, rows text) RETURNS tid[] LANGUAGE plpgsql AS $$
DECLARE
    same_key text;
    places tid[];
BEGIN
    SELECT string_agg(format('t.%I OPERATOR(%s.%s) (wanted.item).%1$I', a.attname, o.oprnamespace::regnamespace,
                             o.oprname), ' AND ')
    INTO same_key
    FROM pg_index i, generate_series(0, i.indnkeyatts - 1) k, pg_attribute a, pg_opclass c, pg_amop m, pg_operator o
    WHERE i.indrelid = target AND i.indisprimary AND i.indimmediate AND (a.attrelid, a.attnum) = (target, i.indkey[k])
      AND c.oid = i.indclass[k] AND o.oid = m.amopopr
      AND (m.amopfamily, m.amoplefttype, m.amoprighttype, m.amopstrategy) = (c.opcfamily, c.opcintype, c.opcintype, 3);
    IF same_key IS NULL THEN
        RETURN howdah.locate_keyless_rows(target, rows::text[]);
    END IF;
    EXECUTE format('SELECT ARRAY(SELECT (SELECT t.ctid FROM ONLY %1$s t WHERE %2$s FOR NO KEY UPDATE)
                                 FROM (SELECT unnest($1::%1$s[]) AS item) wanted)', target, same_key)
    INTO places USING rows;
    RETURN places;
END $$;

CREATE FUNCTION howdah.update_rows(target regclass, places tid[], rows text) RETURNS bigint
LANGUAGE plpgsql SET enable_hashjoin = off SET enable_mergejoin = off SET enable_seqscan = off SET jit = off AS $$
DECLARE
    fixed int2[] := ARRAY(SELECT attnum FROM pg_attribute
                          WHERE attrelid = target AND attidentity = 'a' AND NOT attisdropped);
    free int2[] := ARRAY(SELECT unnest(howdah.stored_columns(target)) EXCEPT SELECT unnest(fixed));
    updated bigint;
    renumbered boolean := free = '{}';
BEGIN
    -- A nested loop changes the rows in the order that they changed at home, where no unique index objected.
    IF NOT renumbered THEN
        EXECUTE format('WITH updated AS (
                            UPDATE ONLY %1$s t SET %2$s FROM (SELECT unnest($1) AS place, unnest($2::%1$s[]) AS item) c
                            WHERE t.ctid = c.place RETURNING record_image_ne(ROW(%3$s), ROW(%4$s)) AS renumbered)
                        SELECT count(*), bool_or(renumbered) FROM updated',
                       target, howdah.column_list(target, free, '%I = (c.item).%1$I'),
                       howdah.column_list(target, fixed, 't.%I'), howdah.column_list(target, fixed, '(c.item).%I'))
        INTO updated, renumbered USING places, rows;
    END IF;
    IF renumbered THEN
        PERFORM howdah.refuse(
            format('a GENERATED ALWAYS identity column of reference table "%s" cannot be updated',
                   howdah.name_of(target)),
            'Make the column GENERATED BY DEFAULT.');
    END IF;
    RETURN updated;
END $$;

CREATE FUNCTION howdah.apply_run(target regclass, signature text, old_rows text, new_rows text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    places tid[];
    changed bigint;
BEGIN
    IF NOT howdah.is_signed('apply ' || target::oid, signature) THEN
        RAISE insufficient_privilege USING MESSAGE = 'only Howdah''s daemons may call this function';
    ELSIF old_rows IS NULL THEN
        PERFORM howdah.insert_rows(target, new_rows);
        RETURN;
    END IF;
    places := howdah.locate_rows(target, old_rows);
    IF new_rows IS NULL THEN
        EXECUTE format('DELETE FROM ONLY %s WHERE ctid = ANY ($1)', target) USING places;
        GET DIAGNOSTICS changed = ROW_COUNT;
    ELSE
        changed := howdah.update_rows(target, places, new_rows);
    END IF;
    IF changed < cardinality(places) THEN
        RAISE serialization_failure USING MESSAGE = 'could not serialize access due to concurrent update',
            DETAIL = format('A copy of reference table "%s" does not have the changed row yet.',
                            howdah.name_of(target));
    END IF;
END $$;
CALL howdah.make_exact('howdah.apply_run');

-- Changes are applied with the rights of the table's owner. The client may lack them, as a cascade needs none, and the
-- superuser must not run the owner's checks and index expressions.
CREATE FUNCTION howdah.ensure_applier(relation oid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    name text := format('howdah.apply_%s', relation);
    owner regrole := (SELECT relowner FROM pg_class WHERE oid = relation);
BEGIN
    IF to_regproc(name) IS NULL THEN
        EXECUTE format('CREATE FUNCTION %s(text, text, text) RETURNS void LANGUAGE sql SECURITY DEFINER
                        SET search_path = pg_catalog, pg_temp AS %L; GRANT EXECUTE ON FUNCTION %1$s TO PUBLIC',
                       name, format('SELECT howdah.apply_run(%L::oid, $1, $2, $3)', relation));
        PERFORM howdah.tie('pg_proc', to_regproc(name), 'pg_class', relation);
    END IF;
    IF (SELECT proowner <> owner FROM pg_proc WHERE oid = to_regproc(name)) THEN
        EXECUTE format('ALTER FUNCTION %s OWNER TO %s', name, owner);
    END IF;
END $$;

CREATE FUNCTION howdah.apply_changes(key text, runs json) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    run record;
BEGIN
    PERFORM howdah.set_mode(key, 'reconcile');
    FOR run IN
        SELECT howdah.find(name) AS target, * FROM json_to_recordset(runs) r (name text, old_rows text, new_rows text)
    LOOP
        EXECUTE format('SELECT howdah.apply_%s($1, $2, $3)', run.target)
        USING howdah.signature(key, 'apply ' || run.target), run.old_rows, run.new_rows;
    END LOOP;
    PERFORM howdah.set_mode(key, NULL);
END $$;
