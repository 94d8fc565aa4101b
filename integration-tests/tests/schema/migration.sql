-- A migration history, run by an owner who is no superuser. Each paragraph leaves shards equal to their shells.
CREATE TYPE mood AS ENUM ('sad', 'ok');
CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE FUNCTION twice(int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT $1 * 2';
CREATE TABLE kinds (kind text PRIMARY KEY, weight float8);
CREATE TABLE shops (junk int, shop int PRIMARY KEY, name varchar(20) COLLATE "C", kind text REFERENCES kinds ON UPDATE CASCADE);
CREATE TABLE orders (shop int NOT NULL REFERENCES shops ON DELETE CASCADE, id serial, qty positive, note text, PRIMARY KEY (shop, id));
INSERT INTO kinds VALUES ('a', 0.1), ('b', 1e-300);
INSERT INTO shops SELECT 0, n, 'shop ' || n, 'a' FROM generate_series(1, 20) n;
INSERT INTO orders (shop, qty, note) SELECT 1 + n % 20, n, E'"(,\\' || n FROM generate_series(1, 100) n;
ALTER TABLE shops DROP COLUMN junk;
SELECT create_distributed_table('orders', 'shop', shard_count => 4);
SELECT create_distributed_table('shops', 'shop', colocate_with => 'orders');
SELECT create_reference_table('kinds');

ALTER TABLE orders ADD COLUMN feeling mood NOT NULL DEFAULT 'ok', ADD COLUMN tags text[] DEFAULT '{a,"b c"}';
ALTER TABLE orders ADD COLUMN later int, ALTER COLUMN later SET DEFAULT 5;
ALTER TABLE orders ADD COLUMN double int GENERATED ALWAYS AS (twice(qty)) STORED;
ALTER TABLE orders ADD COLUMN checked positive DEFAULT 3 CHECK (checked < 9);
ALTER TABLE orders ADD COLUMN serial_no bigint GENERATED ALWAYS AS IDENTITY (START 10 INCREMENT 5);
SELECT count(DISTINCT serial_no), min(serial_no), max(serial_no) FROM orders;
ALTER TABLE orders DROP COLUMN serial_no;
ALTER TABLE orders ALTER COLUMN later TYPE int USING coalesce(later, 0) + id;

CREATE INDEX ON orders (twice(qty)) WITH (fillfactor = 70) WHERE qty > 3;
CREATE UNIQUE INDEX orders_note ON orders (shop, note);
ALTER TABLE orders ADD CONSTRAINT one_note UNIQUE USING INDEX orders_note DEFERRABLE;
ALTER INDEX orders_twice_idx RENAME TO by_double;
ALTER INDEX by_double SET (fillfactor = 80);
ALTER INDEX orders_pkey RENAME TO orders_key;
ALTER TABLE orders RENAME CONSTRAINT one_note TO single_note;
ALTER TABLE orders ALTER CONSTRAINT orders_shop_fkey DEFERRABLE INITIALLY DEFERRED;

ALTER TABLE shops ALTER COLUMN shop TYPE bigint;
ALTER TABLE orders ALTER COLUMN shop TYPE bigint USING shop::bigint, ALTER COLUMN id TYPE bigint, ALTER COLUMN note TYPE varchar(40);
ALTER SEQUENCE orders_id_seq AS bigint RESTART 1000;
ALTER TABLE kinds ALTER COLUMN kind TYPE varchar(10);

ALTER TABLE orders RENAME COLUMN note TO remark;
ALTER TABLE orders DROP COLUMN tags, ADD COLUMN tags jsonb DEFAULT '[]';
ALTER TABLE orders ALTER COLUMN remark SET STORAGE EXTERNAL, ALTER COLUMN remark SET STATISTICS 50, ALTER COLUMN remark SET (n_distinct = 7);
ALTER TABLE orders SET (fillfactor = 90), REPLICA IDENTITY FULL, ALTER COLUMN double DROP EXPRESSION;
ALTER TABLE orders ADD CONSTRAINT small CHECK (qty < 500) NOT VALID;
ALTER TABLE orders VALIDATE CONSTRAINT small;

GRANT SELECT, UPDATE (remark) ON orders TO reader;
GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader;
REVOKE SELECT ON shops FROM reader;
ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
CREATE POLICY low ON orders TO reader USING (qty < 10);
ALTER POLICY low ON orders USING (qty < 20);
ALTER POLICY low ON orders RENAME TO lower;

CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.name := upper(NEW.name); RETURN NEW; END';
CREATE TRIGGER shout BEFORE UPDATE ON shops FOR EACH ROW WHEN (OLD.* IS DISTINCT FROM NEW.*) EXECUTE FUNCTION shout();
CREATE OR REPLACE TRIGGER shout BEFORE UPDATE OF name ON shops FOR EACH ROW EXECUTE FUNCTION shout();
ALTER TABLE shops DISABLE TRIGGER USER;

DO $$ BEGIN
    IF to_regclass('by_name') IS NULL THEN
        CREATE INDEX by_name ON shops (name);
    END IF;
    EXECUTE format('ALTER TABLE shops ADD COLUMN %I int DEFAULT 1', 'Odd "Name"');
    ALTER TABLE shops ALTER COLUMN "Odd ""Name""" SET DEFAULT 2;
    BEGIN
        CREATE TYPE mood AS ENUM ('other');
    EXCEPTION WHEN duplicate_object THEN NULL;
    END;
    INSERT INTO kinds VALUES ('c', 3);
END $$;

CREATE SCHEMA archive;
ALTER TABLE orders SET SCHEMA archive;
ALTER TABLE archive.orders RENAME TO old_orders;
ALTER SCHEMA archive RENAME TO attic;
ALTER TABLE attic.old_orders SET SCHEMA public;
ALTER TABLE old_orders RENAME TO orders;
DROP SCHEMA attic;

CREATE TABLE copy_of_orders (LIKE orders INCLUDING ALL);
INSERT INTO copy_of_orders (shop, qty) VALUES (1, 1);
SELECT count(*) FROM copy_of_orders;
CREATE TEMP TABLE scratch (LIKE orders INCLUDING ALL);
SELECT count(*) FROM scratch;
DROP TABLE scratch;
CREATE TABLE made AS SELECT n, n::text AS label FROM generate_series(1, 3) n;
CREATE MATERIALIZED VIEW summary AS SELECT count(*) FROM made;
CREATE UNIQUE INDEX ON summary (count);
REFRESH MATERIALIZED VIEW CONCURRENTLY summary;
DROP TABLE copy_of_orders, made CASCADE;

CREATE INDEX CONCURRENTLY ON orders (qty);
REINDEX INDEX CONCURRENTLY orders_qty_idx;
ALTER INDEX orders_qty_idx RENAME TO by_qty;
CREATE INDEX CONCURRENTLY IF NOT EXISTS by_qty ON orders (qty);
CREATE INDEX CONCURRENTLY by_weight ON kinds (weight);
CLUSTER orders USING orders_key;
VACUUM (FULL, ANALYZE) orders, kinds;
REINDEX TABLE shops;

DROP INDEX CONCURRENTLY by_qty;
DROP INDEX CONCURRENTLY by_weight;
DROP TYPE mood CASCADE;
DROP FUNCTION twice CASCADE;
DROP FUNCTION shout CASCADE;
DROP POLICY lower ON orders;
ALTER TABLE orders DROP CONSTRAINT single_note;
ALTER TABLE orders DROP COLUMN id;
