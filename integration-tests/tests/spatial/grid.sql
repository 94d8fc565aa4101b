-- Each kind of test, on points and on any shapes.
SELECT a.id, s.id FROM areas a JOIN spots s ON ST_Intersects(a.shape, s.place)
SELECT a.id, t.id FROM areas a, things t WHERE ST_Intersects(t.shape, a.shape)
SELECT a.id, s.id FROM areas a JOIN spots s ON s.place && a.shape
SELECT a.id, t.id FROM areas a JOIN things t ON a.shape && t.shape
SELECT a.id, t.id FROM areas a JOIN things t ON ST_Touches(a.shape, t.shape) WHERE a.id > 0
SELECT a.id, t.id FROM areas a JOIN things t ON ST_Covers(t.shape, a.shape) WHERE a.id > 0
SELECT a.id, s.id FROM areas a JOIN spots s ON ST_DWithin(a.shape, s.place, 0.1)
SELECT a.id, t.id FROM areas a JOIN things t ON ST_DWithin(t.shape, a.shape, a.radius) WHERE a.id > 0
SELECT count(*) FROM areas a JOIN spots s ON ST_DWithin(a.shape, s.place, 'infinity') WHERE a.id > 0 AND s.id > 0
SELECT count(*) FROM areas a JOIN spots s ON ST_DWithin(a.shape, s.place, NULL)
-- The boxed side may be a reference table or a subquery, or have no rows.
SELECT d.id, count(*), max(s.id) FROM districts d JOIN spots s ON ST_Contains(d.shape, s.place) WHERE d.radius > 0 GROUP BY d.id
SELECT u.n, s.id FROM (SELECT id % 140, ST_Union(shape) FROM areas GROUP BY 1) u (n, shape), districts d JOIN spots s ON d.shape && s.place WHERE u.n = d.id
SELECT a.n, s.id FROM (SELECT id, shape FROM areas ORDER BY id DESC LIMIT 120) a (n, outline) JOIN spots s ON ST_Intersects(outline, place)
SELECT count(*) FROM areas a JOIN spots s ON ST_Intersects(a.shape, s.place) WHERE a.radius + 1 < 0
SELECT a.id, b.id FROM things a JOIN things b ON ST_Overlaps(a.shape, b.shape) AND a.id < b.id WHERE a.kind = 1 AND a.id > 0
-- The rest of the statement.
SELECT * FROM areas a JOIN spots s ON ST_Within(s.place, a.shape) WHERE a.id > 0
SELECT s.*, d.radius FROM spots s, districts d WHERE d.shape && s.place ORDER BY s.id DESC, d.id LIMIT 20
SELECT a.id, a.radius, count(DISTINCT kind) FROM areas a JOIN spots s ON ST_Intersects(a.shape, s.place) GROUP BY a.id
WITH RECURSIVE n (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM n WHERE n < 2) SELECT n, count(*) FROM n, areas a, spots s WHERE a.shape && s.place AND s.kind = n GROUP BY n
SELECT a.id, count(s.id) FROM areas a LEFT JOIN spots s ON ST_Intersects(a.shape, s.place) GROUP BY a.id
SELECT s.id, a.id FROM spots s LEFT JOIN areas a ON ST_Intersects(a.shape, s.place)
SELECT id FROM areas a WHERE NOT EXISTS (SELECT * FROM things t WHERE ST_Intersects(a.shape, t.shape) AND t.id > 200)
