CREATE TABLE notes (id serial PRIMARY KEY, title text UNIQUE, shop int); INSERT INTO notes (title, shop) VALUES ('first', 1);
CREATE TABLE marks (twice int GENERATED ALWAYS AS (note * 2) STORED, note int REFERENCES notes ON UPDATE CASCADE, span int4range,
  EXCLUDE USING gist (span WITH &&));
SELECT create_distributed_table('notes', NULL, colocate_with => 'none');
SELECT create_distributed_table('marks', NULL, colocate_with => 'notes');
INSERT INTO notes (title, shop) VALUES ('second', 2), ('third', 3) RETURNING *;
INSERT INTO notes (title, shop) SELECT name, shop FROM shops ORDER BY shop;
INSERT INTO notes (title) VALUES ('third') ON CONFLICT (title) DO UPDATE SET shop = 0 RETURNING *;
INSERT INTO marks (note, span) SELECT id, int4range(id, id + 1) FROM notes;
INSERT INTO marks (note, span) VALUES (1, '[1,3)'); -- fails
INSERT INTO marks (note) VALUES (999); -- fails
UPDATE notes SET id = id + 100 WHERE shop < 3; SELECT * FROM notes JOIN marks ON note = id;
SELECT create_distributed_table('shops', 'shop');
UPDATE notes SET title = title || name FROM shops WHERE shops.shop = notes.shop; SELECT * FROM notes JOIN shops USING (shop);
UPDATE notes SET shop = nextval('notes_id_seq') WHERE id = 101; SELECT * FROM notes ORDER BY id LIMIT 3 FOR UPDATE;
DROP TABLE marks; ALTER TABLE notes DROP COLUMN id; SELECT * FROM notes;
SELECT alter_distributed_table('notes', 'shop', 3); SELECT * FROM notes WHERE shop = 3;

-- A schema with tables, and tables that join it later.
CREATE TABLE plans (plan int PRIMARY KEY); INSERT INTO plans VALUES (1), (2); SELECT create_reference_table('plans');
CREATE SCHEMA acme CREATE TABLE users (id serial PRIMARY KEY, email text UNIQUE, plan int REFERENCES public.plans)
  CREATE TABLE posts (id serial PRIMARY KEY, author int REFERENCES users ON DELETE CASCADE);
INSERT INTO acme.users (email, plan) VALUES ('a', 1), ('b', 2); INSERT INTO acme.posts (author) VALUES (1), (2), (2);
SELECT citus_schema_distribute('acme'); SELECT citus_schema_distribute('acme');
CREATE TABLE acme.likes (post int REFERENCES acme.posts ON DELETE CASCADE, n int); INSERT INTO acme.likes SELECT id, 1 FROM acme.posts;
CREATE TABLE acme.summary AS SELECT author, count(*) FROM acme.posts GROUP BY 1;
CREATE TABLE drifter AS SELECT 7 AS n; ALTER TABLE drifter SET SCHEMA acme;
ALTER TABLE shops SET SCHEMA acme; -- refused
SELECT undistribute_table('acme.summary'); -- refused
DELETE FROM plans WHERE plan = 2; -- fails
DELETE FROM acme.users WHERE id = 1;
SELECT * FROM acme.users u JOIN acme.posts p ON author = u.id JOIN acme.likes ON post = p.id, acme.drifter, acme.summary;

SET citus.enable_schema_based_sharding = on;
CREATE SCHEMA bolt CREATE TABLE users (id int PRIMARY KEY); CREATE SCHEMA doomed CREATE TABLE t (k int);
DO 'BEGIN CREATE SCHEMA crane; CREATE TABLE crane.users (id int PRIMARY KEY); INSERT INTO crane.users VALUES (2), (3); END';
RESET citus.enable_schema_based_sharding;
CREATE TABLE bolt.events (id int REFERENCES bolt.users, day int) PARTITION BY LIST (day);
CREATE TABLE bolt.events_1 PARTITION OF bolt.events FOR VALUES IN (1); CREATE TABLE bolt.events_2 PARTITION OF bolt.events DEFAULT;
CREATE TABLE crane.links (id int REFERENCES bolt.users); -- refused
CREATE TABLE crane.links (id int REFERENCES crane.users);
INSERT INTO bolt.users SELECT id FROM crane.users; INSERT INTO bolt.events VALUES (2, 1), (3, 2);
SELECT tableoid::regclass, * FROM bolt.events JOIN acme.users USING (id); -- fails
SELECT e.tableoid::regclass, * FROM bolt.events e JOIN acme.users USING (id);
DROP SCHEMA doomed CASCADE; SELECT citus_schema_undistribute('acme');
DO 'BEGIN DELETE FROM acme.users; END'; SELECT * FROM acme.likes; SELECT * FROM acme.summary;
INSERT INTO acme.users (plan) VALUES (9); -- fails
