CREATE ROLE app; GRANT CREATE ON DATABASE postgres TO app; GRANT CREATE ON SCHEMA public TO app; SET ROLE app;
SET citus.shard_count = 4;
CREATE TABLE kinds (kind text PRIMARY KEY); INSERT INTO kinds VALUES ('a'), ('b'), ('c');
CREATE TABLE shops (shop int PRIMARY KEY); INSERT INTO shops SELECT generate_series(0, 9);
SELECT create_reference_table('kinds'), create_distributed_table('shops', 'shop');

-- Every kind of partition, with rows, with columns in another order, and in another schema.
CREATE SCHEMA old;
CREATE TABLE sales (junk int, id serial, twice int GENERATED ALWAYS AS (amount * 2) STORED, shop int NOT NULL REFERENCES shops,
  day date NOT NULL, kind text REFERENCES kinds, amount int CHECK (amount >= 0), PRIMARY KEY (shop, id, day, kind))
  PARTITION BY RANGE (day);
ALTER TABLE sales DROP COLUMN junk;
CREATE TABLE old.sales_jan (amount int CONSTRAINT sales_amount_check CHECK (amount >= 0), kind text NOT NULL, day date NOT NULL,
  shop int NOT NULL CONSTRAINT own_name REFERENCES shops, id int NOT NULL, twice int GENERATED ALWAYS AS (amount * 2) STORED);
ALTER TABLE sales ATTACH PARTITION old.sales_jan FOR VALUES FROM (MINVALUE) TO ('2024-02-01');
CREATE TABLE sales_feb PARTITION OF sales FOR VALUES FROM ('2024-02-01') TO ('2024-03-01') PARTITION BY LIST (kind);
CREATE TABLE sales_feb_a PARTITION OF sales_feb FOR VALUES IN ('a');
CREATE TABLE sales_feb_rest PARTITION OF sales_feb DEFAULT PARTITION BY HASH (id);
CREATE TABLE sales_feb_0 PARTITION OF sales_feb_rest FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE sales_feb_1 PARTITION OF sales_feb_rest FOR VALUES WITH (MODULUS 2, REMAINDER 1);
SELECT create_distributed_table('sales_feb_a', 'shop'); -- refused
SELECT create_reference_table('sales'); -- refused
SELECT create_distributed_table('sales', 'shop');
INSERT INTO sales (shop, day, kind, amount) SELECT n % 10, date '2024-01-01' + n, chr(97 + n % 3), n FROM generate_series(0, 59) n;
SELECT tableoid::regclass, * FROM sales;
SELECT tableoid::regclass, count(*) FROM sales GROUP BY tableoid;
SELECT s.shop, f.tableoid::regclass FROM shops s LEFT JOIN sales_feb f ON f.shop = s.shop AND f.amount < 35;
SELECT * FROM sales_feb WHERE shop = 3; SELECT * FROM ONLY sales; SELECT * FROM old.sales_jan;
INSERT INTO sales (shop, day, kind) VALUES (1, '2024-05-01', 'a'); -- fails
INSERT INTO sales_feb (shop, day, kind) VALUES (1, '2024-01-01', 'a'); -- fails
INSERT INTO sales (shop, day, kind) VALUES (77, '2024-01-01', 'a'); -- fails
INSERT INTO sales (id, shop, day, kind) VALUES (1, 0, '2024-01-01', 'a'); -- fails
DELETE FROM kinds WHERE kind = 'b'; -- fails
COPY sales TO STDOUT; -- fails

-- Rows move between partitions, between shards, and both.
UPDATE sales SET day = day + 20 WHERE amount BETWEEN 15 AND 25 RETURNING *;
UPDATE sales SET shop = (shop + 1) % 10, day = day - 10 WHERE amount % 4 = 0 RETURNING *;
UPDATE sales_feb_a SET shop = 9 - shop;
UPDATE sales SET id = nextval('sales_id_seq') WHERE amount = 33;
SELECT tableoid::regclass, * FROM sales;
SELECT amount FROM sales ORDER BY amount DESC LIMIT 25 FOR UPDATE;
WITH gone AS (DELETE FROM sales WHERE amount > 55 RETURNING id) SELECT count(*), (SELECT count(*) FROM sales_feb) FROM gone;
WITH made AS (UPDATE sales SET amount = 0 WHERE amount > 50 RETURNING id) DELETE FROM sales_feb_a WHERE amount IN (SELECT 0 FROM made); -- refused

-- Partitions come and go.
CREATE TABLE sales_rest PARTITION OF sales DEFAULT;
INSERT INTO sales (id, shop, day, kind, amount) VALUES (100, 1, '2024-03-05', 'a', 1), (101, 2, '2024-06-05', 'a', 1);
CREATE TABLE sales_mar PARTITION OF sales FOR VALUES FROM ('2024-03-01') TO ('2024-04-01'); -- fails
CREATE TABLE sales_apr (LIKE sales INCLUDING CONSTRAINTS INCLUDING GENERATED);
INSERT INTO sales_apr (id, shop, day, kind, amount) SELECT n, n, '2024-04-07', 'c', n FROM generate_series(1, 9) n;
SELECT create_distributed_table('sales_apr', 'shop');
ALTER TABLE sales ATTACH PARTITION sales_apr FOR VALUES FROM ('2024-04-10') TO ('2024-05-01'); -- fails
ALTER TABLE sales ATTACH PARTITION sales_apr FOR VALUES FROM ('2024-04-01') TO ('2024-05-01');
CREATE TABLE misfit (LIKE sales INCLUDING CONSTRAINTS INCLUDING GENERATED); SELECT create_distributed_table('misfit', 'id');
ALTER TABLE sales ATTACH PARTITION misfit FOR VALUES FROM ('2024-05-01') TO ('2024-06-01'); -- refused
BEGIN; ALTER TABLE sales DETACH PARTITION sales_feb; SELECT count(*) FROM sales; ROLLBACK;
ALTER TABLE sales DETACH PARTITION sales_apr CONCURRENTLY; -- fails
DROP TABLE sales_rest;
ALTER TABLE sales DETACH PARTITION sales_apr CONCURRENTLY;
INSERT INTO sales_apr (id, shop, day, kind) VALUES (1, 77, '2024-04-07', 'a'); -- fails
ALTER TABLE sales_apr DROP CONSTRAINT sales_shop_fkey;
INSERT INTO sales_apr (id, shop, day, kind) VALUES (1, 77, '2024-04-07', 'a');
SELECT * FROM sales; SELECT * FROM sales_apr;

-- What is done to the parent reaches the partitions.
ALTER TABLE sales ADD COLUMN note text DEFAULT 'none', ADD COLUMN seen timestamptz DEFAULT now(), ADD COLUMN gone int;
ALTER TABLE sales ADD COLUMN luck float8 DEFAULT random(), ADD COLUMN number serial;
SELECT count(DISTINCT seen), count(DISTINCT luck), count(DISTINCT number), min(note) FROM sales;
ALTER TABLE sales DROP COLUMN seen, DROP COLUMN luck, DROP COLUMN number, DROP COLUMN twice;
ALTER TABLE sales DROP COLUMN gone;
CREATE INDEX ON sales (amount); CREATE INDEX by_note ON sales (lower(note));
ALTER TABLE sales ALTER COLUMN amount TYPE bigint USING amount * 10;
ALTER TABLE sales RENAME COLUMN note TO remark; ALTER TABLE sales_feb RENAME TO february;
ALTER TABLE sales ADD CONSTRAINT small CHECK (amount < 100); -- fails
ALTER TABLE sales ADD CONSTRAINT small CHECK (amount < 1000), ALTER remark SET NOT NULL;
ALTER TABLE sales RENAME CONSTRAINT small TO tiny; ALTER TABLE sales_feb_a ALTER remark SET DEFAULT 'own';
ALTER TABLE sales DROP CONSTRAINT tiny; DROP INDEX by_note; ALTER TABLE sales_feb_0 SET SCHEMA old;
CREATE INDEX CONCURRENTLY ON sales (day); -- fails
SELECT * FROM sales;

-- As pg_dump builds an index.
CREATE INDEX by_day ON ONLY february (day);
CREATE INDEX CONCURRENTLY by_day_a ON sales_feb_a (day);

CREATE INDEX by_day_rest ON sales_feb_rest (day);
ALTER INDEX by_day ATTACH PARTITION by_day_a; ALTER INDEX by_day ATTACH PARTITION by_day_rest;
VACUUM ANALYZE sales;
REINDEX TABLE sales;
REINDEX INDEX by_day;
CLUSTER sales USING sales_pkey;

-- A sealed partition notices rows that come through its parent.
INSERT INTO sales (id, shop, day, kind, amount) SELECT 200 + n, n, '2024-02-02', 'a', 5000 FROM generate_series(0, 9) n;
SELECT count(*) FROM sales_feb_a WHERE amount > 4000;

-- Triggers, and a key that refers to the parent.
CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.remark := upper(NEW.remark) || TG_TABLE_NAME; RETURN NEW; END';
CREATE TRIGGER shout BEFORE INSERT ON sales FOR EACH ROW EXECUTE FUNCTION shout();
CREATE TABLE sales_may PARTITION OF sales FOR VALUES FROM ('2024-05-01') TO ('2024-06-01');
ALTER TABLE sales_feb_a DISABLE TRIGGER shout;
INSERT INTO sales (id, shop, day, kind) VALUES (300, 1, '2024-05-05', 'a'), (301, 2, '2024-02-05', 'a') RETURNING *;
CREATE TABLE refunds (shop int, id int, day date, kind text, FOREIGN KEY (shop, id, day, kind) REFERENCES sales);
SELECT create_distributed_table('refunds', 'shop');
INSERT INTO refunds VALUES (1, 300, '2024-05-05', 'a');
INSERT INTO refunds VALUES (1, 300, '2024-05-06', 'a'); -- fails
DELETE FROM sales WHERE id = 300; -- fails
ALTER TABLE sales DETACH PARTITION sales_may; -- fails
TRUNCATE sales; -- fails

TRUNCATE refunds; ALTER TABLE sales DETACH PARTITION sales_may;
INSERT INTO sales_may (id, shop, day, kind) VALUES (302, 1, '2024-05-05', 'a') RETURNING *;
DO $$ BEGIN ALTER TABLE sales DETACH PARTITION february; DROP TABLE refunds, sales CASCADE; END $$;
SELECT * FROM february;

-- A key without the distribution column, and tables that have rows when they are distributed or attached.
CREATE TABLE payments (id int, day date, shop int, PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
CREATE TABLE payments_1 PARTITION OF payments FOR VALUES FROM ('2024-01-01') TO ('2024-02-01');
CREATE TABLE payments_2 PARTITION OF payments FOR VALUES FROM ('2024-02-01') TO ('2024-03-01');
INSERT INTO payments SELECT n, date '2024-01-01' + n, n % 10 FROM generate_series(0, 59) n;
SELECT create_distributed_table('payments', 'shop');
CREATE TABLE payments_3 (LIKE payments); INSERT INTO payments_3 SELECT n, '2024-03-01', n FROM generate_series(0, 9) n;
ALTER TABLE payments ATTACH PARTITION payments_3 FOR VALUES FROM ('2024-03-01') TO ('2024-04-01');
INSERT INTO payments SELECT 1, '2024-01-02', n FROM generate_series(2, 2) n; -- fails
INSERT INTO payments VALUES (3, '2024-03-01', 7); -- fails
UPDATE payments SET day = '2024-03-01' WHERE id < 9 AND shop = 4 AND day < '2024-03-01'; -- fails
UPDATE payments SET day = '2024-03-01' WHERE id = 15;
INSERT INTO payments VALUES (15, '2024-03-01', 8); -- fails
INSERT INTO payments VALUES (15, '2024-01-16', 8);
INSERT INTO payments VALUES (3, '2024-03-01', 7) ON CONFLICT DO NOTHING; -- refused
INSERT INTO payments_3 VALUES (3, '2024-03-01', 7) ON CONFLICT DO NOTHING;
SELECT * FROM payments WHERE id = 15; SELECT * FROM payments;
TRUNCATE payments; INSERT INTO payments VALUES (3, '2024-03-01', 7);
