CREATE ROLE keeper
CREATE ROLE clerk
GRANT CREATE ON SCHEMA public TO keeper
CREATE SCHEMA "odd ""one""" AUTHORIZATION keeper
SET ROLE keeper
CREATE TYPE mood AS ENUM ('calm', 'wild')
CREATE TYPE pair AS (n int, label text)
CREATE FUNCTION is_unprivileged(int) RETURNS boolean LANGUAGE sql IMMUTABLE AS 'SELECT current_setting(''application_name'') <> ''howdah sync'' OR current_user = ''keeper'''
CREATE DOMAIN amount AS int NOT NULL CHECK (public.is_unprivileged(VALUE))
CREATE TABLE plans (name text PRIMARY KEY)
CREATE TABLE tenants (id int PRIMARY KEY, email text UNIQUE, plan text REFERENCES plans ON DELETE CASCADE, story text, moods mood[], detail pair)
ALTER TABLE tenants ALTER story SET STORAGE EXTERNAL
CREATE TABLE orders (tenant int REFERENCES tenants ON DELETE CASCADE, gone int, id int, total amount, twice int GENERATED ALWAYS AS (total * 2) STORED, touched int DEFAULT 0, PRIMARY KEY (tenant, id))
ALTER TABLE orders DROP gone
CREATE TABLE "odd ""one""".notes (tenant int, "the ""body""" text, at point, doc json, ratio float8, span interval)
ALTER TABLE "odd ""one""".notes ALTER "the ""body""" SET STORAGE EXTERNAL
CREATE TABLE visits (tenant int REFERENCES tenants ON DELETE CASCADE, day date, hits int, PRIMARY KEY (tenant, day)) PARTITION BY RANGE (day)
CREATE TABLE visits_early PARTITION OF visits FOR VALUES FROM (MINVALUE) TO ('2025-01-01')
CREATE TABLE visits_late PARTITION OF visits DEFAULT
CREATE UNLOGGED TABLE carts (tenant int, item text)
CREATE TABLE ranks (tenant int, place int, UNIQUE (tenant, place) DEFERRABLE)
CREATE TABLE latecomers (tenant int, id int, name text UNIQUE, story text, plan text REFERENCES plans, PRIMARY KEY (id, tenant))
ALTER TABLE latecomers ALTER story SET STORAGE EXTERNAL
CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.touched := NEW.touched + 1; RETURN NEW; END'
CREATE FUNCTION spent(who int) RETURNS bigint LANGUAGE sql AS 'SELECT sum(total) FROM orders WHERE tenant = who'
CREATE VIEW spending AS SELECT tenant, sum(total) FROM orders GROUP BY tenant
RESET ROLE
SELECT create_reference_table('plans')
SELECT create_distributed_table('tenants', 'id', shard_count => 2)
SELECT create_distributed_table(name, 'tenant', colocate_with => 'tenants') FROM unnest('{orders,visits,carts,ranks}'::text[] || '"odd ""one""".notes'::text) name
SELECT create_distributed_function('spent(int)', 'who', colocate_with => 'tenants')
SELECT create_global_index('orders', 'id', 'orders_by_id')
INSERT INTO plans VALUES ('free'), ('paid'), ('doomed')
INSERT INTO tenants SELECT n, n || '@example.org', CASE WHEN n % 9 = 0 THEN 'doomed' ELSE 'free' END, repeat(md5(n::text), 200), '{calm}', ROW(n, E'a\tb\\c"')::pair FROM generate_series(1, 60) n
INSERT INTO orders (tenant, id, total) SELECT 1 + n % 60, n, n % 17 - 1 FROM generate_series(1, 300) n
INSERT INTO "odd ""one""".notes SELECT n % 20, repeat(E'line\n\\', 700), point(n % 2, 0.1), '{"a" : 1}', 1 / 3::float8, '1 mon -2 sec' FROM generate_series(1, 80) n
INSERT INTO visits SELECT n, '2024-12-30'::date + n % 4, n FROM generate_series(1, 60) n
INSERT INTO carts SELECT n, 'hat' FROM generate_series(1, 20) n
INSERT INTO ranks SELECT n / 3, n % 3 FROM generate_series(0, 59) n
INSERT INTO latecomers SELECT n % 30, n, 'name ' || n, repeat(md5(n::text), 200), 'paid' FROM generate_series(1, 90) n
ALTER TABLE orders ADD CONSTRAINT positive CHECK (total >= 0) NOT VALID
CREATE TRIGGER touch BEFORE INSERT OR UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION touch()
ALTER TABLE orders ENABLE ALWAYS TRIGGER touch
CREATE POLICY small ON orders USING (total < 5)
ALTER TABLE orders ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY
GRANT SELECT ON orders TO clerk
REVOKE DELETE ON ranks FROM keeper
