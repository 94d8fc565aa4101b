-- Most rows lie in one town. Some are NULL, empty, far larger than the rest, or beyond what a `real` can hold.
CREATE EXTENSION postgis;
CREATE TABLE areas (id int PRIMARY KEY, radius float8, shape geometry);
CREATE TABLE districts (LIKE areas INCLUDING ALL);
CREATE TABLE spots (id int PRIMARY KEY, kind int, place geometry(PointZ));
CREATE TABLE things (id int PRIMARY KEY, kind int, shape geometry);
SELECT create_distributed_table('areas', 'id', shard_count => 4), create_reference_table('districts'),
       create_distributed_table('spots', 'id', shard_count => 6), create_distributed_table('things', 'id', shard_count => 6);
CREATE FUNCTION somewhere(n int) RETURNS geometry IMMUTABLE
RETURN ST_Scale(ST_Point(hashint4(n) % 50, hashint4(-n) % 50), CASE n % 4 WHEN 0 THEN 100 ELSE 0.1 END,
                CASE n % 4 WHEN 0 THEN 100 ELSE 0.1 END);
CREATE FUNCTION outline(n int) RETURNS geometry IMMUTABLE RETURN CASE n % 5
    WHEN 0 THEN somewhere(n)
    WHEN 1 THEN ST_MakeLine(somewhere(n), ST_Translate(somewhere(n), n % 3, 0.5))
    WHEN 2 THEN ST_Expand(somewhere(n), 0.1 * (1 + n % 3))
    WHEN 3 THEN ST_Collect(somewhere(n), ST_Translate(somewhere(n), 0.3, -0.2))
    ELSE ST_Buffer(somewhere(n), CASE n % 4 WHEN 0 THEN 300 ELSE 0.4 END, 2) END;
CREATE TABLE oddities AS SELECT -n::int AS id, shape FROM unnest(ARRAY[
    NULL, 'POINT EMPTY', 'POLYGON EMPTY', 'GEOMETRYCOLLECTION EMPTY', ST_Buffer('POINT(0 0)'::geometry, 4000, 500),
    'LINESTRING(-9000 -9000, 9000 9000)', 'POINT(1e39 -1e39)', 'POINT(2e39 -3e39)', 'POINT(1e-320 0)',
    'POINT(7000.0000001 1)', 'POINT(7000.0000002 1)', 'POINT(7000.0000002 1)']::geometry[]) WITH ORDINALITY odd (shape, n);
INSERT INTO areas SELECT n, nullif(n % 4, 3) / 10.0, outline(n) FROM generate_series(1, 150) n
    UNION ALL SELECT id, 1, shape FROM oddities;
INSERT INTO districts SELECT * FROM areas;
INSERT INTO spots SELECT n, n % 3, ST_Force3D(somewhere(n)) FROM generate_series(1, 2000) n
    UNION ALL SELECT id, 0, ST_Force3D(shape) FROM oddities WHERE coalesce(GeometryType(shape), 'POINT') = 'POINT';
INSERT INTO things SELECT n, n % 3, outline(n) FROM generate_series(101, 1500) n
    UNION ALL SELECT id, 0, shape FROM oddities;
ANALYZE areas, districts, spots, things;
