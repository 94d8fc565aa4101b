CREATE ROLE app; CREATE ROLE reader; GRANT CREATE ON DATABASE postgres TO app; GRANT CREATE ON SCHEMA public TO app;
SET ROLE app; SET citus.shard_count = 4;
CREATE TABLE kinds (kind text PRIMARY KEY); CREATE TABLE shops (shop int PRIMARY KEY, name text UNIQUE);
CREATE TABLE orders (junk int, id int GENERATED ALWAYS AS IDENTITY, shop int REFERENCES shops ON DELETE CASCADE,
  kind text REFERENCES kinds, total int, twice int GENERATED ALWAYS AS (total * 2) STORED, PRIMARY KEY (shop, id));
ALTER TABLE orders DROP junk; CREATE VIEW large AS SELECT * FROM orders WHERE total > 20; GRANT SELECT ON orders TO reader;
CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.total := NEW.total + 1; RETURN NEW; END';
CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.kind := upper(NEW.kind); RETURN NEW; END';
CREATE TRIGGER bump BEFORE INSERT ON orders FOR EACH ROW EXECUTE FUNCTION bump();
CREATE TRIGGER shout BEFORE INSERT ON kinds FOR EACH ROW EXECUTE FUNCTION shout();

-- As migrations call them.
DO $$ BEGIN CREATE TABLE brief (k int); PERFORM create_distributed_table('brief', 'k'); DROP TABLE brief;
  PERFORM create_reference_table('kinds'); INSERT INTO kinds VALUES ('a'), ('b'); END $$;
SELECT create_distributed_table(t, 'shop') FROM unnest('{shops,orders}'::regclass[]) t;
INSERT INTO shops SELECT n, 'shop ' || n FROM generate_series(0, 9) n;
INSERT INTO orders (shop, kind, total) SELECT n % 10, chr(65 + n % 2), n FROM generate_series(1, 40) n;
ALTER TABLE orders ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; CREATE POLICY most ON orders USING (total > 5);

SELECT alter_distributed_table('shops', shard_count => 2, cascade_to_colocated => false); -- refused
SELECT alter_distributed_table('shops', shard_count => '7', cascade_to_colocated => true);
SELECT * FROM orders JOIN shops USING (shop); SELECT * FROM large WHERE shop = 3; SELECT * FROM shops WHERE name = 'shop 4';
INSERT INTO shops VALUES (77, 'shop 1'); -- fails
INSERT INTO orders (shop, total) VALUES (77, 50); -- fails
DELETE FROM shops WHERE shop = 9; SELECT * FROM orders;

SELECT undistribute_table('orders'); -- refused
SELECT undistribute_table('kinds'); -- refused
BEGIN; SELECT undistribute_table('orders', true); INSERT INTO shops VALUES (50, 'new'); ROLLBACK; SELECT * FROM shops;
SELECT * FROM undistribute_table(table_name := 'orders', cascade_via_foreign_keys := true);
DO 'BEGIN DELETE FROM shops WHERE shop = 8; INSERT INTO orders (shop, kind, total) VALUES (1, ''A'', 99); END';
DELETE FROM kinds; -- fails
INSERT INTO orders (shop, kind, total) VALUES (1, 'Z', 50); -- fails
ALTER TABLE orders NO FORCE ROW LEVEL SECURITY; SELECT * FROM orders; SELECT * FROM kinds;

-- What was a reference table keeps its triggers in every group.
SELECT create_distributed_table('kinds', 'kind'); INSERT INTO kinds SELECT chr(n) FROM generate_series(67, 80) n;
SELECT undistribute_table('kinds'); SELECT create_reference_table('kinds');
SELECT create_distributed_table('shops', 'shop', shard_count => 5), create_distributed_table('orders', 'shop', colocate_with => 'shops');
SELECT undistribute_table('kinds'); -- refused
ALTER TABLE orders DROP CONSTRAINT orders_kind_fkey; SELECT undistribute_table('kinds'); SELECT * FROM kinds;

-- A partitioned table gets another key.
CREATE TABLE logs (id int, shop int, day int, PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
CREATE TABLE logs_1 PARTITION OF logs FOR VALUES FROM (0) TO (10); CREATE TABLE logs_2 PARTITION OF logs DEFAULT;
SELECT create_distributed_table('logs', 'shop', colocate_with => 'shops');
INSERT INTO logs SELECT n, n % 7, n % 20 FROM generate_series(1, 60) n;
SELECT undistribute_table('logs_1'); -- refused
SELECT alter_distributed_table('logs', 'id', colocate_with => 'shops'); -- refused
SELECT alter_distributed_table('logs', distribution_column => 'id'); SELECT * FROM logs WHERE id = 12;
SELECT alter_distributed_table('logs', colocate_with => 'shops'); SELECT * FROM logs JOIN shops ON id = shops.shop;
SELECT undistribute_table('logs'); SELECT tableoid::regclass, * FROM logs;
SELECT create_distributed_table('logs', 'id', shard_count => 3);
INSERT INTO logs VALUES (1, 0, 1); -- fails
