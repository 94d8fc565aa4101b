-- Fills a new column of a distributed table whose default draws on a sequence. Each group counts its rows, home draws
-- that many values, and the group hands them out while it rewrites its shards.

-- The new columns of a table that take one value of a sequence for each row, and the default that fills each.
CREATE FUNCTION howdah.numbered_columns(t howdah.tables) RETURNS TABLE (name name, sequence oid, fill text)
LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT c.name, s.seqrelid,
           replace(c.expression, 'howdah.no_sequence()', format('howdah.next_number(%s, %s)', s.seqrelid, s.seqincrement))
    FROM howdah.columns c LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (c.relation, c.number)
    JOIN pg_sequence s
        ON CASE WHEN d.oid IS NULL THEN s.seqrelid = pg_get_serial_sequence(c.relation::regclass::text, c.name)::regclass
                ELSE s.seqrelid IN (SELECT refobjid FROM pg_depend WHERE (classid, objid) = ('pg_attrdef'::regclass, d.oid)) END
    WHERE c.relation = (t).relation AND c.number > (t).columns AND regexp_count(c.expression, 'howdah\.no_sequence\(\)') = 1;
END;

CREATE FUNCTION howdah.count_rows(key text, name text) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    part regclass;
    total bigint := 0;
BEGIN
    PERFORM howdah.check_key(key);
    FOR part IN SELECT shard FROM howdah.shards WHERE relation = howdah.find(name) ORDER BY id LOOP
        EXECUTE format('LOCK TABLE %s', part);
        EXECUTE format('SELECT $1 + count(*) FROM %s', part) INTO total USING total;
    END LOOP;
    RETURN total;
END $$;

-- Gives the values as runs, each its first value and its length. Others may be drawing meanwhile.
CREATE FUNCTION howdah.draw_numbers(sequence oid, count bigint) RETURNS bigint[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    increment numeric := (SELECT seqincrement FROM pg_sequence WHERE seqrelid = sequence);
BEGIN
    RETURN ARRAY(
        SELECT unnest(ARRAY[CASE WHEN increment > 0 THEN min(value) ELSE max(value) END, count(*)])
        FROM (SELECT n, nextval(sequence) AS value FROM generate_series(1, count) n) drawn
        GROUP BY value - n * increment ORDER BY min(n));
END $$;

CREATE FUNCTION howdah.numbers(name text) RETURNS bigint[] LANGUAGE sql
RETURN nullif(current_setting('howdah.' || name, true), '')::bigint[];

CREATE FUNCTION howdah.keep_numbers(sequence bigint, runs bigint[]) RETURNS boolean LANGUAGE sql
RETURN set_config('howdah.runs_' || sequence, (howdah.numbers('runs_' || sequence) || runs)::text, true) IS NOT NULL;

CREATE FUNCTION howdah.next_number(sequence bigint, increment bigint) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    run bigint[] := howdah.numbers('run_' || sequence);
BEGIN
    IF run IS NULL THEN
        run := howdah.numbers('runs_' || sequence);
        PERFORM set_config('howdah.runs_' || sequence, run[3:]::text, true);
    END IF;
    -- The count was taken under an old snapshot.
    IF run[1] IS NULL THEN
        RAISE serialization_failure USING MESSAGE = 'could not serialize access due to concurrent update';
    END IF;
    PERFORM set_config('howdah.run_' || sequence,
                       CASE WHEN run[2] > 1 THEN ARRAY[run[1] + increment, run[2] - 1]::text ELSE '' END, true);
    RETURN run[1];
END $$;
