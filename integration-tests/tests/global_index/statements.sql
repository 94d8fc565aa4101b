-- Keys declared before the table is distributed, on a table that has rows.
CREATE TABLE people (
    tenant int, id serial PRIMARY KEY, email varchar(40) UNIQUE, nick text, city text DEFAULT 'Oslo',
    live boolean DEFAULT true, visits int DEFAULT 0, UNIQUE (tenant, id));
INSERT INTO people (tenant, email, nick, city) SELECT n % 23, 'p' || n, 'Nick' || n, 'city' || n % 9 FROM generate_series(1, 60) n;
SELECT create_distributed_table('people', 'tenant', shard_count => 8);
INSERT INTO people (tenant, email) VALUES (2, 'p1');
INSERT INTO people (tenant, id) VALUES (2, 1);
INSERT INTO people (tenant, id, email) VALUES (1, 101, NULL), (2, 102, NULL), (NULL, 103, 'no tenant');
INSERT INTO people (tenant, id, email) VALUES (1, 104, 'twin'), (2, 105, 'twin');
INSERT INTO people (tenant, id, email) SELECT n, 200 + n, 'q' || least(n, 29) FROM generate_series(1, 30) n;
INSERT INTO people (tenant, id, email) VALUES (3, 106, E'odd "(,\\)'' ü'), (4, 107, '');
INSERT INTO people (tenant, id, email) VALUES (5, 108, E'odd "(,\\)'' ü');
INSERT INTO people (tenant, id, email) VALUES (5, 108, '');

-- Updates and deletes free values and take them.
UPDATE people SET email = 'p2' WHERE email = 'p1';
UPDATE people SET email = 'first' WHERE email = 'p1' RETURNING *;
UPDATE people SET email = 'p1' WHERE id = 2 RETURNING *;
DELETE FROM people WHERE email = 'p3' RETURNING *;
INSERT INTO people (tenant, id, email) VALUES (9, 3, 'p3');
UPDATE people SET email = upper(email) WHERE id > 50;
UPDATE people SET tenant = tenant + 100 WHERE id BETWEEN 10 AND 20;
UPDATE people SET tenant = 7 WHERE email = 'p21' RETURNING *;
SELECT * FROM people WHERE email = 'p12';
WITH gone AS (DELETE FROM people WHERE id = 22 RETURNING *) INSERT INTO people (tenant, id, email) SELECT 1, id, email FROM gone;
MERGE INTO people p USING (VALUES (4, 'merged'), (300, 'new')) s (id, email) ON p.id = s.id
    WHEN MATCHED THEN UPDATE SET email = s.email WHEN NOT MATCHED THEN INSERT (tenant, id, email) VALUES (8, s.id, s.email);
MERGE INTO people p USING (VALUES (301, 'merged')) s (id, email) ON p.id = s.id
    WHEN NOT MATCHED THEN INSERT (tenant, id, email) VALUES (8, s.id, s.email);

-- Transactions and savepoints.
BEGIN; DELETE FROM people WHERE email = 'p5'; SAVEPOINT s; INSERT INTO people (tenant, id, email) VALUES (1, 400, 'p5');
SELECT id FROM people WHERE email = 'p5'; INSERT INTO people (tenant, id, email) VALUES (2, 401, 'p5'); ROLLBACK TO s;
SELECT id FROM people WHERE email = 'p5'; SET CONSTRAINTS ALL IMMEDIATE;
INSERT INTO people (tenant, id, email) VALUES (2, 401, 'p5'); COMMIT;
BEGIN; UPDATE people SET email = 'undone' WHERE email = 'p6'; ROLLBACK;
BEGIN ISOLATION LEVEL REPEATABLE READ; UPDATE people SET email = 'kept' WHERE email = 'p6';
SELECT id FROM people WHERE email IN ('kept', 'p6', 'undone', 'p7'); COMMIT;
SET session_replication_role = replica; INSERT INTO people (tenant, id, email) VALUES (1, 402, 'kept'); RESET ALL;

-- Expressions, predicates, several columns and NULLs that are not distinct.
CREATE UNIQUE INDEX live_nick ON people (lower(nick)) WHERE live;
INSERT INTO people (tenant, id, nick) VALUES (1, 500, 'NICK7');
INSERT INTO people (tenant, id, nick, live) VALUES (1, 500, 'NICK7', false);
UPDATE people SET live = true WHERE id = 500;
SELECT id FROM people WHERE lower(nick) = 'nick7';
SELECT id FROM people WHERE lower(nick) = lower('NICK7') AND live;
BEGIN; CREATE UNIQUE INDEX undone ON people (nick, id); ROLLBACK;
CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN price AS numeric CHECK (VALUE > 0);
CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
CREATE TABLE odd (k int, a int, b text, mood mood UNIQUE, price price UNIQUE, tags text[] UNIQUE, word text COLLATE caseless UNIQUE,
                  at timestamptz UNIQUE, f float8 UNIQUE, code char(3) UNIQUE, name name UNIQUE, doc jsonb,
                  twice int GENERATED ALWAYS AS (a * 2) STORED);
SELECT create_distributed_table('odd', 'k', shard_count => 8);
CREATE UNIQUE INDEX ON odd ((doc ->> 'id')); CREATE UNIQUE INDEX ON odd (twice) WHERE twice > 100;
SET extra_float_digits = -5; SET DateStyle = 'SQL, DMY';
INSERT INTO odd VALUES (1, 60, 'x', 'sad', 1.0, '{a,NULL}', 'Word', '2024-01-02', 0.1, 'a', 'n', '{"id": 1}');
INSERT INTO odd (k, a, f) VALUES (2, 2, 0.10000000000000002);
RESET ALL; SET TimeZone = 'Asia/Tokyo';
INSERT INTO odd (k, mood) VALUES (2, 'sad'); INSERT INTO odd (k, price) VALUES (2, 1.00); INSERT INTO odd (k, tags) VALUES (2, '{a,NULL}');
INSERT INTO odd (k, word) VALUES (2, 'WORD'); INSERT INTO odd (k, at) SELECT 2, at FROM odd WHERE k = 1; INSERT INTO odd (k, f) VALUES (3, 0.1);
INSERT INTO odd (k, code) VALUES (2, 'a  '); INSERT INTO odd (k, name) VALUES (2, 'n'); INSERT INTO odd (k, doc) VALUES (2, '{"id": "1"}');
UPDATE odd SET a = 60 WHERE k = 2;
SELECT k FROM odd WHERE price = '1'; SELECT k FROM odd WHERE price = 1; SELECT k FROM odd WHERE word = 'word'; SELECT k FROM odd WHERE code = 'a ';
SELECT k FROM odd WHERE doc ->> 'id' = '1'; SELECT k FROM odd WHERE name = 'n'; SELECT k FROM odd WHERE f = '0.1';
ALTER TABLE odd ADD UNIQUE NULLS NOT DISTINCT (a, b);
INSERT INTO odd (k, a) VALUES (3, 2); INSERT INTO odd (k) VALUES (3); INSERT INTO odd (k) VALUES (4);
DELETE FROM odd WHERE k < 4; INSERT INTO odd (k, mood, word) VALUES (4, 'sad', 'wORD'); RESET ALL;

-- Look-ups that are not unique.
SELECT create_global_index('people', 'city');
SELECT create_global_index('people', 'visits, upper(nick)', 'by_visits');
SELECT id FROM people WHERE city = 'city3' ORDER BY id DESC LIMIT 3;
SELECT count(*), max(id) FROM people WHERE city = 'nowhere';
SELECT city, count(*) FROM people WHERE city = ANY ('{city1,city2}') GROUP BY 1;
SELECT id FROM people WHERE (visits, upper(nick)) = (0, upper('nick8'));
SELECT id FROM people WHERE visits IN (0, 1) AND upper(nick) IN ('NICK8', 'NICK9') FOR UPDATE;
UPDATE people SET visits = visits + 1 WHERE visits = 0 AND upper(nick) = 'NICK8' RETURNING id, visits;
UPDATE people SET live = false WHERE visits = 1 AND upper(nick) = 'NICK8' AND id < 0;
UPDATE people SET city = 'Ålesund' WHERE city = 'city4' RETURNING id;
DELETE FROM people WHERE city = 'city5';
SELECT id FROM people WHERE city = 'Åle' || 'sund';
SELECT id FROM people WHERE city = NULL; SELECT id FROM people WHERE id = 8.0; SELECT id FROM people WHERE id = 8::bigint;

-- Cascades, from a distributed table and from a reference table.
CREATE TABLE shelves (name text PRIMARY KEY); INSERT INTO shelves VALUES ('top'), ('low'); SELECT create_reference_table('shelves');
CREATE TABLE books (tenant int, owner int, isbn text PRIMARY KEY, shelf text REFERENCES shelves ON UPDATE CASCADE ON DELETE CASCADE, slot int,
                    UNIQUE (shelf, slot));
SELECT create_distributed_table('books', 'tenant', colocate_with => 'people');
ALTER TABLE books ADD FOREIGN KEY (tenant, owner) REFERENCES people (tenant, id) ON DELETE CASCADE;
INSERT INTO books SELECT tenant, id, 'b' || id, CASE WHEN id < 40 THEN 'top' ELSE 'low' END, id FROM people WHERE id BETWEEN 33 AND 48;
SELECT p.email, b.slot FROM books b JOIN people p ON (p.tenant, p.id) = (b.tenant, b.owner) WHERE b.isbn = 'b35';
SELECT p.id, b.isbn FROM people p LEFT JOIN books b ON b.tenant = p.tenant WHERE p.city = 'city7';
SELECT p.id, b.isbn FROM people p LEFT JOIN books b ON b.tenant = p.tenant AND b.isbn = 'b35';
DELETE FROM people WHERE id = 35; INSERT INTO books VALUES (1, NULL, 'b35', 'top', 35);
UPDATE shelves SET name = 'high' WHERE name = 'top'; INSERT INTO books VALUES (2, NULL, 'x', 'high', 35);
DELETE FROM shelves WHERE name = 'low'; INSERT INTO books VALUES (2, NULL, 'b42', NULL, NULL);

-- Upserts.
INSERT INTO people (tenant, id, email) VALUES (1, 600, 'p7') ON CONFLICT (email) DO NOTHING RETURNING *;
INSERT INTO people AS p (tenant, id, email, visits) VALUES (1, 600, 'p7', 5), (2, 601, 'fresh', 6), (3, 602, 'p8', 7)
    ON CONFLICT (email) DO UPDATE SET visits = p.visits + excluded.visits, email = excluded.email RETURNING *, xmax = 0;
INSERT INTO people (tenant, id, email) VALUES (1, 603, 'pair'), (2, 604, 'pair'), (3, 605, NULL) ON CONFLICT (email) DO NOTHING RETURNING id;
INSERT INTO people (tenant, id, email) VALUES (1, 606, 'trio'), (2, 607, 'trio') ON CONFLICT (email) DO UPDATE SET visits = 1;
INSERT INTO people (tenant, id, email) VALUES (5, 7, 'a'), (6, 608, 'p9'), (7, 609, 'b'), (8, 609, 'c') ON CONFLICT DO NOTHING RETURNING id;
INSERT INTO people (tenant, id, email) VALUES (5, 7, 'z') ON CONFLICT (email) DO NOTHING;
INSERT INTO people (tenant, id, email) VALUES (5, 610, 'p7') ON CONFLICT ON CONSTRAINT people_email_key DO UPDATE SET email = 'p8';
INSERT INTO people (tenant, id, email) VALUES (5, 610, 'p7') ON CONFLICT (email) DO UPDATE SET visits = 0 WHERE people.id < 0;
INSERT INTO people (tenant, id, nick) VALUES (5, 611, 'NICK9') ON CONFLICT (lower(nick)) WHERE live DO UPDATE SET nick = excluded.nick RETURNING id, nick;
INSERT INTO people (tenant, id, email) SELECT tenant + 1, id + 1000, email FROM people WHERE id < 30
    ON CONFLICT (email) DO UPDATE SET visits = excluded.id;
INSERT INTO people (tenant, id, email) SELECT 1, 1, 'x' WHERE false ON CONFLICT (email) DO NOTHING;
BEGIN; INSERT INTO people (tenant, id, email) VALUES (4, 612, 'fresh') ON CONFLICT (email) DO UPDATE SET city = 'Rome' RETURNING id;
SAVEPOINT s; INSERT INTO people (tenant, id, email) VALUES (4, 7, 'w') ON CONFLICT (email) DO NOTHING; ROLLBACK TO s; COMMIT;

-- A trigger changes an indexed column that the statement does not assign.
CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.email := ''v'' || NEW.visits; RETURN NEW; END';
CREATE TRIGGER stamp BEFORE UPDATE ON people FOR EACH ROW EXECUTE FUNCTION stamp();
UPDATE people SET live = live WHERE id = 24; UPDATE people SET live = live WHERE id = 33; UPDATE people SET live = live WHERE id = 34;
SELECT id FROM people WHERE email = 'v0'; DROP TRIGGER stamp ON people;

-- REINDEX follows a function that has changed.
CREATE FUNCTION badge(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1; END'; CREATE UNIQUE INDEX badges ON people (badge(id));
CREATE OR REPLACE FUNCTION badge(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN abs($1) + 1; END'; REINDEX INDEX badges;
INSERT INTO people (tenant, id) VALUES (1, -7); REINDEX TABLE people; ALTER FUNCTION badge RENAME TO pin;
INSERT INTO people (tenant, id) VALUES (1, -7); DROP FUNCTION pin CASCADE;

-- Indexes follow their table.
ALTER TABLE people RENAME email TO mail; ALTER TABLE people RENAME CONSTRAINT people_email_key TO one_mail;
ALTER INDEX people_global_idx RENAME TO by_city; CREATE SCHEMA crm; ALTER TABLE people SET SCHEMA crm; SET search_path = crm, public;
INSERT INTO people (tenant, id, mail) VALUES (1, 700, 'p7');
ALTER TABLE people ALTER mail TYPE text USING mail || '@', ALTER city TYPE varchar(20);
INSERT INTO people (tenant, id, mail) VALUES (1, 700, 'p7'); INSERT INTO people (tenant, id, mail) VALUES (1, 701, 'p7@');
ALTER TABLE books DROP CONSTRAINT books_tenant_owner_fkey; ALTER TABLE books ALTER tenant TYPE bigint;
INSERT INTO books VALUES (3, NULL, 'b42');
REINDEX INDEX CONCURRENTLY by_city; VACUUM FULL people; SELECT id FROM people WHERE city = 'Rome';
CREATE UNIQUE INDEX slot_key ON books (slot); ALTER TABLE books ADD CONSTRAINT one_slot UNIQUE USING INDEX slot_key;
INSERT INTO books VALUES (3, NULL, 'y', NULL, 35);
ALTER TABLE people DROP CONSTRAINT one_mail; DROP INDEX CONCURRENTLY by_visits; ALTER TABLE people DROP nick;
INSERT INTO people (tenant, id, mail) VALUES (1, 701, 'p7@'); ALTER TABLE people ADD UNIQUE (mail);
BEGIN; TRUNCATE people; INSERT INTO people (tenant, id) VALUES (2, 701); SELECT tenant FROM people WHERE id = 701; ROLLBACK;
INSERT INTO people (tenant, id) VALUES (2, 701);
TRUNCATE shelves CASCADE; INSERT INTO books VALUES (3, NULL, 'b42');
