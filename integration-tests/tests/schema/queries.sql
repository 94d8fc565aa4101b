CREATE ROLE app; GRANT CREATE ON SCHEMA public TO app; SET ROLE app; SET citus.shard_count = 4;
CREATE TYPE mood AS ENUM ('low', 'high'); CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE TABLE items (k int PRIMARY KEY, name varchar(9) COLLATE "C", price numeric(6, 2), mood mood, size positive, tags text[]);
CREATE TABLE rates (mood mood, rate int); INSERT INTO rates VALUES ('low', 1), ('high', 2);
SELECT create_distributed_table('items', 'k');
INSERT INTO items SELECT n, 'item ' || n, n / 3.0, (enum_range(NULL::mood))[1 + n % 2], n, ARRAY[n::text, NULL] FROM generate_series(1, 40) n;

-- Types, names, order and tags.
CREATE TABLE copied AS SELECT * FROM items ORDER BY k DESC;
SELECT array_agg(k) FROM copied; SELECT * FROM copied;
SELECT attname, format_type(atttypid, atttypmod), attcollation FROM pg_attribute WHERE attrelid = 'copied'::regclass AND attnum > 0;
CREATE TABLE copied AS SELECT * FROM items; -- fails
CREATE TABLE IF NOT EXISTS copied AS SELECT 1 / (k - k) FROM items;
CREATE TABLE broken AS SELECT 1 / (k - 7) FROM items; -- fails
CREATE UNLOGGED TABLE named (a, b) WITH (fillfactor = 50) AS SELECT mood, sum(price * rate) FROM items JOIN rates USING (mood) GROUP BY 1;
CREATE TABLE hollow AS TABLE items WITH NO DATA;
SELECT k, name INTO chosen FROM items WHERE k = 3 UNION SELECT 0, 'none';
CREATE TABLE gone AS WITH deleted AS (DELETE FROM items WHERE k > 35 RETURNING k, name) SELECT * FROM deleted;
CREATE TABLE big AS SELECT k, n, repeat(name, 20) FROM items, generate_series(1, 400) n;
PREPARE cheap (numeric) AS SELECT k, $1 FROM items WHERE price < $1; CREATE TABLE bargains AS EXECUTE cheap(2);
TABLE named; TABLE hollow; TABLE chosen; TABLE gone; TABLE bargains; SELECT count(*) FROM big; SELECT to_regclass('broken');
SELECT create_distributed_table('copied', 'k'); SELECT count(*) FROM copied JOIN items USING (k);

-- A temporary table may take the name of one that its query reads.
CREATE TEMP TABLE rates AS SELECT mood, rate, count(*) FROM items JOIN rates USING (mood) GROUP BY 1, 2;
SELECT count(*) INTO TEMP counted FROM items; TABLE rates; TABLE counted;
BEGIN; INSERT INTO items (k) VALUES (99); CREATE TEMP TABLE brief ON COMMIT DROP AS SELECT max(k) FROM items; TABLE brief; COMMIT;
TABLE brief; -- fails
DROP TABLE rates;

-- Materialised views.
CREATE VIEW priced AS SELECT k, mood, price * rate AS cost FROM items JOIN rates USING (mood);
CREATE MATERIALIZED VIEW totals AS SELECT mood, sum(cost), current_user AS author FROM priced GROUP BY 1;
CREATE MATERIALIZED VIEW later AS SELECT k % 30 AS bucket, name FROM items WITH NO DATA;
TABLE totals;
TABLE later; -- fails
REFRESH MATERIALIZED VIEW CONCURRENTLY later; -- fails
REFRESH MATERIALIZED VIEW CONCURRENTLY totals; -- fails
CREATE UNIQUE INDEX ON totals (mood); CREATE UNIQUE INDEX ON later (bucket);
REFRESH MATERIALIZED VIEW later; -- fails
DELETE FROM items WHERE k > 20; TABLE totals;
REFRESH MATERIALIZED VIEW later; REFRESH MATERIALIZED VIEW CONCURRENTLY totals;
SELECT * FROM later JOIN items ON bucket = k; TABLE totals; SELECT pg_get_viewdef('totals');
BEGIN; DELETE FROM items; REFRESH MATERIALIZED VIEW totals; TABLE totals; ROLLBACK; TABLE totals;
REFRESH MATERIALIZED VIEW later WITH NO DATA;
TABLE later; -- fails
ALTER TABLE items DROP COLUMN price; -- fails

-- A refresh runs as the view's owner.
CREATE FUNCTION twice(int) RETURNS int IMMUTABLE LANGUAGE sql RETURN $1 * 2;
CREATE MATERIALIZED VIEW doubled AS SELECT twice(k) FROM items;
ALTER TABLE items ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; CREATE POLICY few ON items USING (k < 5);
RESET ROLE; REFRESH MATERIALIZED VIEW totals; TABLE totals; SELECT current_user, count(*) FROM items;
REFRESH MATERIALIZED VIEW doubled; -- refused
CREATE ROLE stranger; SET ROLE stranger;
REFRESH MATERIALIZED VIEW totals; -- fails
