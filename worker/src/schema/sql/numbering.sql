-- Fills a new serial or identity column of a distributed table. Each group counts its rows, home draws that many values
-- of the column's sequence, and the group hands them out while it rewrites its shards.

-- The new columns of a table that take their values from a sequence of their own, and the default that fills each.
CREATE FUNCTION howdah.numbered_columns(t howdah.tables) RETURNS TABLE (name name, sequence oid, fill text)
LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT c.name, s.seqrelid, format('howdah.next_number(%s, %s)', s.seqrelid, s.seqincrement)
    FROM howdah.columns c
    JOIN pg_sequence s ON s.seqrelid = pg_get_serial_sequence(c.relation::regclass::text, c.name)::regclass
    WHERE c.relation = (t).relation AND c.number > (t).columns AND c.expression = 'howdah.no_sequence()';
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

-- Says the first value and how many there are. No other transaction can see the sequence yet, so they are consecutive.
CREATE FUNCTION howdah.draw_numbers(key text, sequence oid, count bigint) RETURNS bigint[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    first bigint := 0;
BEGIN
    PERFORM howdah.check_key(key);
    IF count > 0 THEN
        first := nextval(sequence);
        PERFORM setval(sequence, first + (count - 1) * seqincrement) FROM pg_sequence WHERE seqrelid = sequence;
    END IF;
    RETURN ARRAY[first, count];
END $$;

CREATE FUNCTION howdah.keep_numbers(sequence bigint, numbers bigint[]) RETURNS boolean LANGUAGE sql
RETURN set_config('howdah.numbers_' || sequence, numbers::text, true) IS NOT NULL;

CREATE FUNCTION howdah.next_number(sequence bigint, increment bigint) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    numbers bigint[] := current_setting('howdah.numbers_' || sequence);
BEGIN
    -- The count was taken under an old snapshot.
    IF numbers[2] = 0 THEN
        RAISE serialization_failure USING MESSAGE = 'could not serialize access due to concurrent update';
    END IF;
    PERFORM howdah.keep_numbers(sequence, ARRAY[numbers[1] + increment, numbers[2] - 1]);
    RETURN numbers[1];
END $$;
