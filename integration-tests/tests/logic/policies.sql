CREATE ROLE member;
CREATE TABLE members (tenant int, name text, PRIMARY KEY (tenant, name));
CREATE TABLE documents (tenant int, id int, owner text, level int, code text UNIQUE, PRIMARY KEY (tenant, id));
CREATE TABLE comments (id int PRIMARY KEY, document int, tenant int);
CREATE TABLE events (at int, tenant int);
CREATE TABLE levels (level int PRIMARY KEY, is_open boolean);
CREATE TABLE notes (tenant int, body text);
SELECT create_distributed_table('members', 'tenant'), create_distributed_table('documents', 'tenant'),
       create_distributed_table('comments', 'id'), create_distributed_table('events', 'at', 'append'),
       create_reference_table('levels');
INSERT INTO members SELECT t, 'member' FROM generate_series(1, 5) t;
INSERT INTO documents SELECT n % 9, n, (ARRAY['member', 'other'])[n % 2 + 1], n % 4, 'c' || n FROM generate_series(1, 60) n;
INSERT INTO comments SELECT n, n % 60, n % 9 FROM generate_series(1, 90) n;
INSERT INTO events SELECT n, n % 9 FROM generate_series(1, 30) n;
INSERT INTO levels SELECT n, n < 3 FROM generate_series(0, 3) n;
INSERT INTO notes SELECT n, 'note' FROM generate_series(1, 9) n;
GRANT ALL ON ALL TABLES IN SCHEMA public TO member;
ALTER TABLE documents ENABLE ROW LEVEL SECURITY;
ALTER TABLE comments ENABLE ROW LEVEL SECURITY;
ALTER TABLE events ENABLE ROW LEVEL SECURITY;
ALTER TABLE levels ENABLE ROW LEVEL SECURITY;
ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
CREATE POLICY joined ON documents
    USING (EXISTS (SELECT FROM members m WHERE m.tenant = documents.tenant AND m.name = current_user));
CREATE POLICY open ON documents AS RESTRICTIVE FOR SELECT USING (level IN (SELECT level FROM levels));
CREATE POLICY own ON documents AS RESTRICTIVE FOR UPDATE USING (owner = current_user) WITH CHECK (level < 2);
CREATE POLICY some_tenants ON comments USING (tenant <= current_setting('app.last')::int);
CREATE POLICY some_tenants ON events USING (tenant <= current_setting('app.last')::int);
CREATE POLICY some_tenants ON notes USING (tenant <= current_setting('app.last')::int);
CREATE POLICY open ON levels USING (is_open);
SET app.last = 4;
SET ROLE member;

-- Every rung.
SELECT * FROM levels;
SELECT * FROM documents WHERE tenant = 2;
SELECT * FROM documents WHERE tenant = 7;
SELECT * FROM documents;
SELECT * FROM events WHERE at > 3;
SELECT level, count(*) FROM documents LEFT JOIN levels USING (level) GROUP BY 1;
SELECT id FROM documents ORDER BY id DESC LIMIT 4;
SELECT d.id, c.id FROM documents d FULL JOIN comments c ON c.document = d.id;
SELECT d.id, n.body FROM documents d LEFT JOIN notes n USING (tenant);
SELECT id, count(*) OVER (PARTITION BY level) FROM documents;
WITH RECURSIVE chain AS (SELECT 1 AS id UNION SELECT c.id + 1 FROM chain JOIN comments c USING (id)) TABLE chain;
SELECT count(*) FROM comments WHERE 1 / (tenant - 8) < 1;
SELECT * FROM documents WHERE code = 'c1';
SELECT * FROM documents WHERE code = 'c7';
SELECT id FROM documents WHERE level < 2 ORDER BY id LIMIT 3 FOR UPDATE;
COPY documents TO STDOUT;
COPY levels TO STDOUT;
BEGIN;
SET LOCAL app.last = 1;
SELECT count(*) FROM comments;
SELECT set_config('app.last', '2', true);
SELECT count(*) FROM comments JOIN events USING (tenant);
COMMIT;

INSERT INTO documents VALUES (1, 101, 'member', 0, 'n1'), (2, 102, 'member', 3, 'n2');
INSERT INTO documents VALUES (1, 103, 'member', 3, 'n3') RETURNING *; -- fails
INSERT INTO documents VALUES (7, 104, 'member', 0, 'n4'); -- fails
INSERT INTO documents VALUES (1, 105, 'member', 0, 'c7'); -- fails
INSERT INTO documents VALUES (1, 105, 'member', 0, 'c7') ON CONFLICT DO NOTHING; -- refused
INSERT INTO documents VALUES (1, 1, 'member', 0, 'n5') ON CONFLICT (tenant, id) DO UPDATE SET level = 1; -- fails
INSERT INTO comments SELECT id + 100, id, tenant FROM documents; -- fails
INSERT INTO comments SELECT id + 100, id, tenant FROM documents WHERE tenant < 4;
INSERT INTO events VALUES (40, 8); -- fails
UPDATE documents SET level = 0 RETURNING id;
UPDATE documents SET level = 2; -- fails
UPDATE documents SET level = 1 WHERE code = 'c8';
UPDATE documents d SET level = 1 FROM comments c WHERE c.document = d.id RETURNING d.id; -- refused
BEGIN ISOLATION LEVEL REPEATABLE READ;
UPDATE documents d SET level = 1 FROM comments c WHERE c.document = d.id RETURNING d.id;
COMMIT;
UPDATE comments SET id = id + 1000; -- refused
MERGE INTO comments c USING documents d ON c.id = d.id AND d.tenant = c.tenant WHEN MATCHED THEN UPDATE SET document = 0;
DELETE FROM comments WHERE document IN (SELECT id FROM documents WHERE level = 1) RETURNING id;
DELETE FROM events;
UPDATE levels SET level = level + 10 WHERE level = 2;
INSERT INTO levels VALUES (5, false); -- fails
RESET ROLE;
SELECT * FROM documents LEFT JOIN levels USING (level);
SELECT * FROM comments;
SELECT * FROM events;

-- The policy keeps working through DDL, and one that needs other shards is refused.
ALTER TABLE members RENAME TO staff;
ALTER TABLE documents ADD COLUMN extra int;
SET ROLE member;
SELECT count(*) FROM documents;
RESET ROLE;
ALTER POLICY joined ON documents USING (tenant IN (SELECT tenant FROM staff WHERE name = current_user AND tenant > 1));
SET ROLE member;
SELECT count(*) FROM documents;
RESET ROLE;
-- This stands in on PostgreSQL. Howdah's own comes earlier on the search path.
CREATE FUNCTION public.undistribute_table(regclass, boolean DEFAULT false) RETURNS void LANGUAGE plpgsql AS 'BEGIN END';
SELECT undistribute_table('staff');
SET ROLE member;
SELECT count(*) FROM documents; -- refused
RESET ROLE;
SELECT create_distributed_table('staff', 'tenant');
SET ROLE member;
SELECT count(*) FROM documents;
RESET ROLE;
ALTER POLICY joined ON documents USING (tenant <= 5);
SET ROLE member;
INSERT INTO documents VALUES (1, 105, 'member', 0, 'c7') ON CONFLICT DO NOTHING;
INSERT INTO documents VALUES (1, 105, 'member', 0, 'c8') ON CONFLICT (code) DO UPDATE SET level = 1; -- fails
INSERT INTO documents VALUES (1, 105, 'member', 0, 'c2') ON CONFLICT (code) DO UPDATE SET level = 0 RETURNING *;
RESET ROLE;
CREATE FUNCTION works_at(who int) RETURNS boolean LANGUAGE sql STABLE SECURITY DEFINER
    AS 'SELECT EXISTS (SELECT FROM staff WHERE tenant = who AND tenant > 2)';
ALTER POLICY joined ON documents USING (works_at(tenant));
SELECT create_distributed_function('works_at(int)', 'who');
SET ROLE member;
SELECT count(*) FROM documents;
RESET ROLE;
ALTER POLICY joined ON documents USING (owner IN (SELECT name FROM staff));
SET ROLE member;
SELECT count(*) FROM documents; -- refused
SET row_security = off;
SELECT count(*) FROM comments; -- fails
RESET row_security;
RESET ROLE;

-- Owners, and views that have their rights.
ALTER TABLE comments OWNER TO member;
CREATE VIEW seen AS SELECT * FROM comments;
ALTER VIEW seen OWNER TO member;
SELECT count(*) FROM seen;
ALTER TABLE comments FORCE ROW LEVEL SECURITY;
SELECT count(*) FROM seen;
SELECT count(*) FROM comments;
DELETE FROM seen;
SELECT count(*) FROM comments;
