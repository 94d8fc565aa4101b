-- Makes and drops the partitions of a table that is partitioned by time, whether it is distributed or not.

-- A bound of a range partition, as pg_get_expr writes it. NULL for MINVALUE and MAXVALUE.
CREATE FUNCTION howdah.bound_value(bound text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN starts_with(bound, '''') THEN replace(substr(bound, 2, length(bound) - 2), '''''', '''')
            WHEN bound NOT IN ('MINVALUE', 'MAXVALUE') THEN bound END;

CREATE VIEW pg_catalog.time_partitions AS
SELECT p.partrelid::regclass AS parent_table, a.attname AS partition_column, c.oid::regclass AS partition,
       howdah.bound_value(bounds[1]) AS from_value, howdah.bound_value(bounds[2]) AS to_value, am.amname AS access_method
FROM pg_partitioned_table p
JOIN pg_namespace n ON n.oid = (SELECT relnamespace FROM pg_class WHERE oid = p.partrelid)
JOIN pg_attribute a ON (a.attrelid, a.attnum) = (p.partrelid, p.partattrs[0])
JOIN pg_inherits i ON i.inhparent = p.partrelid
JOIN pg_class c ON c.oid = i.inhrelid
LEFT JOIN pg_am am ON am.oid = c.relam,
regexp_match(pg_get_expr(c.relpartbound, 0),
             $re$^FOR VALUES FROM \(('(?:[^']|'')*'|[^)]*)\) TO \(('(?:[^']|'')*'|[^)]*)\)$$re$) bounds
WHERE p.partstrat = 'r' AND p.partnatts = 1 AND NOT howdah.is_hidden(n.nspname)
ORDER BY p.partrelid::regclass::text, from_value;

GRANT SELECT ON pg_catalog.time_partitions TO PUBLIC;

-- The type of the one column by whose range a table is partitioned.
CREATE FUNCTION howdah.time_type(parent regclass) RETURNS regtype LANGUAGE plpgsql STABLE AS $$
DECLARE
    type regtype;
BEGIN
    IF parent IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'table_name must not be null';
    END IF;
    PERFORM howdah.check_owner(parent);
    SELECT chain[cardinality(chain)] INTO type
    FROM pg_partitioned_table JOIN pg_attribute ON (attrelid, attnum) = (partrelid, partattrs[0]),
         howdah.type_chain(atttypid) chain
    WHERE partrelid = parent AND partstrat = 'r' AND partnatts = 1;
    IF type = ANY ('{date,timestamp,timestamptz}'::regtype[]) THEN
        RETURN type;
    END IF;
    RAISE wrong_object_type USING MESSAGE = format(
        'table "%s" is not partitioned by the range of one date or timestamp column', howdah.name_of(parent));
END $$;

-- The largest unit of which an interval is a whole number, and the pattern that names a partition which starts on one.
CREATE FUNCTION howdah.time_unit(step interval, OUT unit text, OUT pattern text) LANGUAGE sql IMMUTABLE BEGIN ATOMIC
    SELECT u.unit, u.pattern
    FROM (SELECT 12 * extract(year FROM step) + extract(month FROM step), extract(day FROM step),
                 extract(epoch FROM step - date_trunc('day', step))) parts (months, days, seconds),
         LATERAL (VALUES (1, 'year', 'YYYY', seconds = 0 AND days = 0 AND months % 12 = 0),
                         (2, 'quarter', 'YYYY"q"Q', seconds = 0 AND days = 0 AND months = 3),
                         (3, 'month', 'YYYY_MM', seconds = 0 AND days = 0),
                         (4, 'week', 'IYYY"w"IW', seconds = 0 AND months = 0 AND days = 7),
                         (5, 'day', 'YYYY_MM_DD', seconds = 0),
                         (6, 'hour', 'YYYY_MM_DD_HH24MI', seconds % 3600 = 0),
                         (7, 'minute', 'YYYY_MM_DD_HH24MI', seconds % 60 = 0),
                         (8, 'second', 'YYYY_MM_DD_HH24MISS', seconds % 1 = 0)) u (rank, unit, pattern, fits)
    WHERE fits AND least(months, days, seconds) >= 0 ORDER BY rank LIMIT 1;
END;

-- The ranges that cover a span of time. They line up with the table's first partition, or else with the interval's unit.
CREATE FUNCTION howdah.time_ranges(parent regclass, step interval, start_from timestamptz, end_at timestamptz)
RETURNS TABLE (low timestamptz, high timestamptz) LANGUAGE plpgsql STABLE AS $$
DECLARE
    anchor timestamptz := coalesce((SELECT min(from_value::timestamptz) FILTER (WHERE isfinite(from_value::timestamptz))
                                    FROM time_partitions WHERE parent_table = parent),
                                   date_trunc((howdah.time_unit(step)).unit, start_from));
    n bigint := floor(extract(epoch FROM start_from - anchor) / extract(epoch FROM step));
BEGIN
    -- Months and days differ in length, so that was an estimate.
    WHILE anchor + n * step > start_from LOOP
        n := n - 1;
    END LOOP;
    LOOP
        low := anchor + n * step;
        high := anchor + (n + 1) * step;
        EXIT WHEN low >= end_at;
        IF high > start_from THEN
            RETURN NEXT;
        END IF;
        n := n + 1;
    END LOOP;
END $$;

-- The statements that make those of the ranges that the table lacks. A column without a time zone is counted in UTC,
-- where every local time exists once.
CREATE FUNCTION howdah.missing_time_partitions(parent regclass, step interval, start_from timestamptz, end_at timestamptz)
RETURNS text[] LANGUAGE plpgsql SET DateStyle = ISO AS $$
DECLARE
    zone text := current_setting('TimeZone');
    c pg_class := (SELECT c FROM pg_class c WHERE oid = parent);
    name text := c.relname;
    pattern text := (howdah.time_unit(step)).pattern;
    statements text[];
BEGIN
    IF howdah.time_type(parent) <> 'timestamptz'::regtype THEN
        start_from := start_from::timestamp AT TIME ZONE 'UTC';
        end_at := end_at::timestamp AT TIME ZONE 'UTC';
        PERFORM set_config('TimeZone', 'UTC', true);
    END IF;
    WHILE octet_length(name || '_p' || to_char(end_at, pattern)) > 63 LOOP
        name := left(name, -1);
    END LOOP;
    statements := ARRAY(
        WITH present AS MATERIALIZED (
            SELECT from_value::timestamptz AS low, to_value::timestamptz AS high FROM time_partitions WHERE parent_table = parent)
        SELECT format('CREATE TABLE %s.%I PARTITION OF %s FOR VALUES FROM (%L) TO (%L)', c.relnamespace::regnamespace,
                      name || '_p' || to_char(low, pattern), parent, low, high)
        FROM (SELECT * FROM howdah.time_ranges(parent, step, start_from, end_at) EXCEPT TABLE present) missing ORDER BY low);
    PERFORM set_config('TimeZone', zone, true);
    RETURN statements;
END $$;

CREATE FUNCTION pg_catalog.create_time_partitions(
    table_name regclass, partition_interval interval, end_at timestamptz, start_from timestamptz DEFAULT now()
) RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    type regtype := howdah.time_type(table_name);
    unit text := (howdah.time_unit(partition_interval)).unit;
    statements text[];
    statement text;
BEGIN
    IF (isfinite(start_from) AND isfinite(end_at) AND start_from < end_at) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = 'start_from must come before end_at, and both must be finite';
    ELSIF unit IS NULL OR partition_interval <= '0' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'partition_interval must be a positive whole number of seconds';
    ELSIF type = 'date'::regtype AND unit IN ('hour', 'minute', 'second') THEN
        RAISE invalid_parameter_value USING MESSAGE = 'partition_interval must be a whole number of days for a date column';
    END IF;
    -- Callers take turns, so each finds what the one before has made.
    EXECUTE format('LOCK TABLE ONLY %s IN SHARE UPDATE EXCLUSIVE MODE', table_name);
    statements := howdah.missing_time_partitions(table_name, partition_interval, start_from, end_at);
    FOREACH statement IN ARRAY statements LOOP
        EXECUTE statement;
    END LOOP;
    RETURN statements <> '{}';
END $$;

CREATE PROCEDURE pg_catalog.drop_old_time_partitions(table_name regclass, older_than timestamptz)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET DateStyle = ISO AS $$
DECLARE
    old record;
BEGIN
    PERFORM howdah.time_type(table_name);
    FOR old IN
        WITH own AS MATERIALIZED (SELECT * FROM time_partitions WHERE parent_table = table_name)
        SELECT * FROM own WHERE to_value::timestamptz <= older_than ORDER BY to_value::timestamptz
    LOOP
        RAISE NOTICE 'dropping % with start time % and end time %', old.partition, old.from_value, old.to_value;
        EXECUTE format('DROP TABLE %s', old.partition);
    END LOOP;
END $$;
