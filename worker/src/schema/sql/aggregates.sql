-- The parts into which the planner splits aggregates. Overloads stand in for the types that it does not know.

-- Adds up the shards' partial sums and counts. Unlike sum(), it keeps their type, so the result has the type that
-- PostgreSQL gives the whole sum.
CREATE AGGREGATE howdah.sum(int8) (SFUNC = int8pl, STYPE = int8, PARALLEL = SAFE);
CREATE AGGREGATE howdah.sum(numeric) (SFUNC = numeric_add, STYPE = numeric, PARALLEL = SAFE);
CREATE AGGREGATE howdah.sum(float4) (SFUNC = float4pl, STYPE = float4, PARALLEL = SAFE);
CREATE AGGREGATE howdah.sum(float8) (SFUNC = float8pl, STYPE = float8, PARALLEL = SAFE);
CREATE AGGREGATE howdah.sum(interval) (SFUNC = interval_pl, STYPE = interval, PARALLEL = SAFE);
CREATE AGGREGATE howdah.sum(money) (SFUNC = cash_pl, STYPE = money, PARALLEL = SAFE);

DO $$
DECLARE
    part record;
BEGIN
    -- PostgreSQL's own states of variance and regression, whose size depends on its version.
    FOR part IN SELECT name, arguments, aggtransfn, aggcombinefn, agginitval
                FROM (VALUES ('moments', 'float8', 'var_pop'), ('comoments', 'float8, float8', 'corr'))
                     parts (name, arguments, model)
                JOIN pg_aggregate ON aggfnoid = format('%s(%s)', model, arguments)::regprocedure
    LOOP
        EXECUTE format('CREATE AGGREGATE howdah.%1$s(%2$s) (SFUNC = %3$s, COMBINEFUNC = %4$s, %5$s);
                        CREATE AGGREGATE howdah.all_%1$s(float8[]) (SFUNC = %4$s, %5$s)',
                       part.name, part.arguments, part.aggtransfn, part.aggcombinefn,
                       format('STYPE = float8[], INITCOND = %L, PARALLEL = SAFE', part.agginitval));
    END LOOP;
    -- Each number goes to one of the two, in a type that holds its square.
    FOR part IN SELECT * FROM (VALUES ('int2', 'int8'), ('int4', 'int8'), ('int8', 'numeric'), ('numeric', 'numeric'),
                                      ('float4', 'float8'), ('float8', 'float8')) types (given, wide)
    LOOP
        EXECUTE format('CREATE FUNCTION howdah.exact(%1$s) RETURNS %2$s IMMUTABLE PARALLEL SAFE RETURN %3$s::%2$s;
                        CREATE FUNCTION howdah.inexact(%1$s) RETURNS float8 IMMUTABLE PARALLEL SAFE RETURN %4$s::float8',
                       part.given, part.wide, CASE part.wide WHEN 'float8' THEN 'NULL' ELSE '$1' END,
                       CASE part.wide WHEN 'float8' THEN '$1' ELSE 'NULL' END);
    END LOOP;
    -- It widens `real` as avg does. Any other type it leaves alone, so PostgreSQL adds it up once for sum and avg.
    FOR part IN SELECT unnest('{int2,int4,int8,numeric,float4,float8,interval}'::text[]) AS type LOOP
        EXECUTE format('CREATE FUNCTION howdah.summand(%s) RETURNS %s IMMUTABLE PARALLEL SAFE RETURN $1',
                       part.type, replace(part.type, 'float4', 'float8'));
    END LOOP;
    FOR part IN SELECT unnest('{float8,interval}'::text[]) AS type LOOP
        -- It converts as percentile_cont does.
        EXECUTE format('CREATE FUNCTION howdah.continuous(%1$s) RETURNS %1$s IMMUTABLE PARALLEL SAFE RETURN $1', part.type);
    END LOOP;
END $$;

-- The variance, or its root, with PostgreSQL's scale.
CREATE FUNCTION howdah.spread(count int8, sum numeric, squares numeric, moments float8[], is_sample bool, is_root bool)
RETURNS numeric LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    excess numeric := count * squares - sum * sum;
    variance numeric;
BEGIN
    IF is_sample AND count = 1 THEN
        RETURN NULL;
    ELSIF excess = 'NaN' OR excess <= 0 THEN
        RETURN greatest(trunc(excess), 0);
    END IF;
    variance := excess / (count::numeric * (count - is_sample::int));
    -- With so many digits to spare, rounding twice is rounding once.
    RETURN CASE WHEN is_root THEN round(sqrt(round(variance, 2 * scale(variance) + length(trunc(variance)::text) + 4)),
                                        scale(variance))
                ELSE variance END;
END $$;

CREATE FUNCTION howdah.spread(count int8, sum float8, squares float8, moments float8[], is_sample bool, is_root bool)
RETURNS float8 IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN is_sample AND is_root THEN float8_stddev_samp(moments) WHEN is_sample THEN float8_var_samp(moments)
            WHEN is_root THEN float8_stddev_pop(moments) ELSE float8_var_pop(moments) END;

-- A hash on which equal values agree in every group. It is 0 for a type that is not known to have one.
-- The CASE gives the type below a domain, and spares evaluating the value twice.
DO $$
BEGIN
    EXECUTE format('CREATE FUNCTION howdah.any_hash(value anyelement) RETURNS int LANGUAGE sql STABLE PARALLEL SAFE AS %L',
        format('SELECT CASE WHEN pg_catalog.pg_typeof(CASE WHEN false THEN value END)::pg_catalog.oid
                                 OPERATOR(pg_catalog.=) ANY (%L) THEN pg_catalog.hash_record(ROW(value)) ELSE 0 END',
               ARRAY(SELECT unnest(ARRAY[oid, typarray]) FROM pg_type WHERE oid = ANY (
                   '{bool,int2,int4,int8,float4,float8,numeric,text,varchar,bpchar,name,bytea,date,time,timetz,timestamp,
                     timestamptz,interval,uuid,inet,cidr,macaddr,jsonb}'::regtype[]))));
END $$;

-- Moves a percentile's fractions a little. One that is out of range stays so, for the percentile to refuse.
CREATE FUNCTION howdah.nudged(fraction float8, margin float8) RETURNS float8 IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN fraction BETWEEN 0 AND 1 THEN least(greatest(fraction + margin, 0), 1) ELSE fraction END;

CREATE FUNCTION howdah.nudged(fractions float8[], margin float8) RETURNS float8[] IMMUTABLE PARALLEL SAFE
RETURN ARRAY(SELECT howdah.nudged(fraction, margin) FROM unnest(fractions) fraction);

-- The ranks, in order and from 1, of the values that percentiles need. A continuous one needs two, which may be the same.
CREATE FUNCTION howdah.ranks(fractions float8[], total int8, is_continuous bool) RETURNS int8[]
IMMUTABLE STRICT PARALLEL SAFE
RETURN ARRAY(SELECT rank::int8 FROM unnest(fractions) fraction,
                 unnest(CASE WHEN is_continuous
                             THEN ARRAY[floor(fraction * (total - 1)) + 1, ceil(fraction * (total - 1)) + 1]
                             ELSE ARRAY[greatest(ceil(fraction * total), 1)] END) rank
             WHERE fraction IS NOT NULL ORDER BY 1);

-- Whether a value that occurs `weight` times, and has the rank `last` at its last, has one of these ranks.
CREATE FUNCTION howdah.holds_any(weight int8, last int8, ranks int8[]) RETURNS bool IMMUTABLE PARALLEL SAFE
RETURN width_bucket(last, ranks) > width_bucket(last - weight, ranks);

-- Gives a list the dimensions and the bounds of another array.
CREATE FUNCTION howdah.shaped(list anyarray, model float8[]) RETURNS anyarray
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    shaped ALIAS FOR $0;
    starts int[] := ARRAY(SELECT array_lower(model, axis) FROM generate_series(1, array_ndims(model)) axis);
    lengths int[] := ARRAY(SELECT array_length(model, axis) FROM generate_series(1, array_ndims(model)) axis);
    at int[] := starts;
BEGIN
    IF starts IN ('{}', '{1}') THEN
        RETURN list;
    END IF;
    shaped := array_fill(list[1], lengths, starts);
    FOR place IN 1..cardinality(list) LOOP
        CASE cardinality(at)
            WHEN 1 THEN shaped[at[1]] := list[place];
            WHEN 2 THEN shaped[at[1]][at[2]] := list[place];
            WHEN 3 THEN shaped[at[1]][at[2]][at[3]] := list[place];
            WHEN 4 THEN shaped[at[1]][at[2]][at[3]][at[4]] := list[place];
            WHEN 5 THEN shaped[at[1]][at[2]][at[3]][at[4]][at[5]] := list[place];
            ELSE shaped[at[1]][at[2]][at[3]][at[4]][at[5]][at[6]] := list[place];
        END CASE;
        FOR axis IN REVERSE cardinality(at)..1 LOOP
            at[axis] := starts[axis] + (at[axis] - starts[axis] + 1) % lengths[axis];
            EXIT WHEN at[axis] > starts[axis];
        END LOOP;
    END LOOP;
    RETURN shaped;
END $$;

CREATE FUNCTION howdah.between_ranks(total int8, fraction float8) RETURNS float8 IMMUTABLE PARALLEL SAFE
RETURN fraction * (total - 1) - floor(fraction * (total - 1));

-- HyperLogLog. A value's mark is its register, times 64, plus its run of zeros. A sketch is a set of marks.
CREATE FUNCTION howdah.sketch_mark(value anyelement, bits int) RETURNS int8 LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT CASE WHEN NOT value IS NULL THEN pg_catalog.int84pl(
        pg_catalog.int8shl(pg_catalog.int8and(pg_catalog.hash_record_extended(value, 1),
                                              pg_catalog.int4mi(pg_catalog.int4shl(1, bits), 1)), 6),
        pg_catalog.position(pg_catalog.int8or(pg_catalog.hash_record_extended(value, 2), 2)::bit(64), B'1')) END
$$;

-- Ertl's estimator, which needs no separate rule for small counts.
CREATE FUNCTION howdah.sketch_estimate(marks int8[], bits int) RETURNS int8
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    size float8 := 1 << bits;
    empty float8;
    sum float8;
    weight float8 := 1;
BEGIN
    SELECT 1 - count(*) / size, sum(0.5::float8 ^ run) INTO empty, sum
    FROM (SELECT max(mark & 63) FROM unnest(marks) mark WHERE mark IS NOT NULL GROUP BY mark >> 6) registers (run);
    IF sum IS NULL THEN
        RETURN 0;
    END IF;
    sum := sum + size * empty;
    WHILE empty > 1e-20 LOOP
        empty := empty * empty;
        sum := sum + size * empty * weight;
        weight := 2 * weight;
    END LOOP;
    RETURN size * size / (2 * ln(2::float8) * sum);
END $$;
