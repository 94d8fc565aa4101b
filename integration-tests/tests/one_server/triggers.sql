CREATE TABLE fired (n serial, what text);
CREATE TABLE versions (version int);
CREATE TABLE tenants (tenant int PRIMARY KEY);
CREATE TABLE items (tenant int REFERENCES tenants ON DELETE CASCADE, id int, price int, note text, PRIMARY KEY (tenant, id));
CREATE TABLE visits (tenant int, day int) PARTITION BY RANGE (day);
CREATE TABLE all_visits PARTITION OF visits DEFAULT;
CREATE FUNCTION record() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO fired (what) VALUES (concat_ws(' ', TG_NAME, TG_WHEN, TG_LEVEL, TG_OP, TG_TABLE_SCHEMA, TG_RELID::regclass, current_user));
    UPDATE versions SET version = version + 1;
    RETURN NULL; END $$;
CREATE TRIGGER early BEFORE INSERT ON items EXECUTE FUNCTION record();
SELECT create_reference_table('versions'), create_distributed_table('tenants', 'tenant'), create_distributed_table('items', 'tenant'),
    create_distributed_table('visits', 'tenant');
CREATE TRIGGER late AFTER UPDATE OR DELETE ON items FOR EACH STATEMENT EXECUTE FUNCTION record();
CREATE TRIGGER priced AFTER UPDATE OF price ON items EXECUTE FUNCTION record();
CREATE TRIGGER visited AFTER INSERT ON visits EXECUTE FUNCTION record();
CREATE TRIGGER twice AFTER INSERT ON items EXECUTE FUNCTION record(); -- refused
CREATE TRIGGER whole AFTER UPDATE ON items REFERENCING NEW TABLE AS changed EXECUTE FUNCTION record(); -- refused
INSERT INTO versions VALUES (0);
INSERT INTO tenants SELECT generate_series(1, 20);

INSERT INTO items SELECT tenant, 1, 10 FROM tenants;
INSERT INTO items VALUES (1, 2, 10);
UPDATE items SET note = 'all' RETURNING tenant;
UPDATE items SET price = 11 WHERE tenant = 3;
DELETE FROM items WHERE false;
INSERT INTO items VALUES (1, 1, 5), (2, 7, 5) ON CONFLICT (tenant, id) DO UPDATE SET price = excluded.price;
MERGE INTO items USING tenants t ON t.tenant = items.tenant AND id = 2
    WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (t.tenant, 2, 0);
WITH gone AS (DELETE FROM items WHERE id = 7 RETURNING tenant) SELECT count(*) FROM gone;
INSERT INTO visits SELECT generate_series(1, 9), 1;
INSERT INTO all_visits VALUES (1, 1);
CREATE VIEW cheap AS SELECT * FROM items WHERE price < 11;
UPDATE cheap SET note = 'cheap';
ALTER TABLE items DISABLE TRIGGER late;
DELETE FROM items WHERE tenant = 20;
ALTER TABLE items ENABLE TRIGGER late;
SELECT what FROM fired ORDER BY n;
SELECT DISTINCT version FROM items, versions;

INSERT INTO items SELECT 1, 9, version FROM versions; -- refused
DELETE FROM tenants WHERE tenant = 1; -- refused
CREATE FUNCTION clear(who int) RETURNS void LANGUAGE sql AS 'DELETE FROM items WHERE tenant = who';
SELECT create_distributed_function('clear(int)', 'who');
SELECT clear(2); -- refused
CREATE VIEW checked AS SELECT * FROM items WHERE price < 11 WITH CHECK OPTION;
UPDATE checked SET note = 'checked'; -- refused
CREATE OR REPLACE FUNCTION record() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM FROM items; RETURN NULL; END $$;
DELETE FROM items; -- refused
CREATE OR REPLACE FUNCTION record() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'read-only'; END $$;
DELETE FROM items; -- fails
DROP TRIGGER late ON items;
DELETE FROM tenants WHERE tenant = 1;
SELECT count(*) FROM items;

-- A write in several steps has a newer snapshot than its first step, which a function or a policy must not read in.
CREATE TABLE prices (id int, price int);
CREATE TABLE stock (tenant int, id int, price int);
SELECT create_distributed_table('prices', 'id'), create_distributed_table('stock', 'tenant');
INSERT INTO prices VALUES (1, 5);
INSERT INTO stock SELECT generate_series(1, 9), 1;
CREATE FUNCTION version_now() RETURNS int LANGUAGE sql STABLE AS 'SELECT version FROM versions';
CREATE FUNCTION doubled(int) RETURNS int LANGUAGE sql STABLE AS 'SELECT $1 * 2';
UPDATE stock SET price = p.price + version_now() FROM prices p WHERE p.id = stock.id; -- refused
UPDATE stock SET price = doubled(p.price) FROM prices p WHERE p.id = stock.id;
BEGIN ISOLATION LEVEL REPEATABLE READ;
UPDATE stock SET price = p.price + version_now() FROM prices p WHERE p.id = stock.id;
DECLARE each CURSOR FOR SELECT id FROM stock FOR UPDATE;
FETCH each;
UPDATE stock SET price = price + (SELECT max(p.price) FROM prices p) * 0 * (TABLE versions) WHERE CURRENT OF each;
COMMIT;
BEGIN;
DECLARE each CURSOR FOR SELECT id FROM stock FOR UPDATE;
FETCH each;
UPDATE stock SET price = (SELECT max(p.price) FROM prices p) * (TABLE versions) WHERE CURRENT OF each; -- refused
ROLLBACK;
CREATE ROLE keeper;
GRANT ALL ON stock, prices, versions TO keeper;
ALTER TABLE stock ENABLE ROW LEVEL SECURITY;
CREATE POLICY current ON stock USING (EXISTS (TABLE versions));
SET ROLE keeper;
UPDATE stock SET price = p.price FROM prices p WHERE p.id = stock.id; -- refused
UPDATE stock SET price = 1;
RESET ROLE;
