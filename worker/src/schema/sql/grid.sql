-- The parts of a spatial join through a grid. They know only PostgreSQL's own boxes, and need no PostGIS.

-- An xid can be hashed and cannot be sorted, so a join on one is never a merge join.
CREATE FUNCTION howdah.unordered(int) RETURNS xid LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE AS 'int4up';

CREATE FUNCTION howdah.cell(x int, y int) RETURNS xid IMMUTABLE PARALLEL SAFE RETURN howdah.unordered(x << 16 | y);

-- It is generate_series, of which PostgreSQL would expect a thousand rows.
CREATE FUNCTION howdah.strips(first int, last int) RETURNS SETOF int
LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE ROWS 2 AS 'generate_series_int4';

-- Where to cut each axis among so many boxes, for about four cells a box. A strip's number must fit in 15 bits.
CREATE FUNCTION howdah.cut_fractions(boxes int8) RETURNS float8[] IMMUTABLE PARALLEL SAFE
RETURN ARRAY(SELECT cut / cuts FROM least(ceil(2 * sqrt(boxes + 1)), 30000) cuts, generate_series(0, cuts::int) cut);

CREATE FUNCTION howdah.is_first_shared(strip int, one_start int, other_start int) RETURNS bool IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN strip = greatest(one_start, other_start) THEN true END;

-- PostGIS rounds its boxes outwards to `real`, so this goes further than that. Beyond the range of `real`, and for NaN,
-- it has no bound.
CREATE FUNCTION howdah.beyond(edge float8, distance float8, direction float8) RETURNS float8 IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN greatest(abs(edge), distance) >= 1e38 THEN direction * 'infinity'
            ELSE edge + direction * (greatest(distance, 0) + 1e-6 * greatest(abs(edge), distance, 1e-30)) END;

-- A box that meets all that PostGIS finds within a distance of this one.
CREATE FUNCTION howdah.reach(own box, distance float8) RETURNS box IMMUTABLE PARALLEL SAFE
RETURN box(point(howdah.beyond((own[1])[0], distance, -1), howdah.beyond((own[1])[1], distance, -1)),
           point(howdah.beyond((own[0])[0], distance, 1), howdah.beyond((own[0])[1], distance, 1)));

CREATE FUNCTION howdah.box_hash(own box) RETURNS int IMMUTABLE PARALLEL SAFE
RETURN hashfloat8((own[1])[0]) # hashfloat8((own[0])[1]);
