-- an upsert tells inserted rows from updated ones
INSERT INTO usage_daily VALUES (1, '2024-01-01', 1), (4, '2024-01-01', 1);
INSERT INTO usage_daily AS u VALUES (1, '2024-01-01', 2), (2, '2024-01-01', 2), (4, '2024-01-01', 2) ON CONFLICT (tenant_id, day) DO UPDATE SET hits = u.hits + 2, tenant_id = excluded.tenant_id RETURNING tenant_id, hits, xmax = 0 AS inserted;
INSERT INTO usage_daily SELECT tenant_id, '2024-01-01' FROM tenants ON CONFLICT (tenant_id, day) DO UPDATE SET hits = 0 RETURNING tenant_id, (xmax = 0);

-- the key is looked up in a CTE
WITH g AS (SELECT tenant_id FROM users WHERE email = 'user15@example.com') UPDATE users SET name = 'seen' FROM g WHERE users.tenant_id = g.tenant_id AND email = 'user15@example.com' RETURNING users.*;
WITH g AS (SELECT tenant_id FROM users WHERE email = 'user15@example.com') UPDATE users SET name = 'other' FROM g WHERE users.tenant_id = g.tenant_id AND email = 'user116@example.com' RETURNING users.*;
WITH g AS (SELECT tenant_id FROM users WHERE email = 'user15@example.com' AND user_id < 0) UPDATE users SET name = 'none' FROM g WHERE users.tenant_id = g.tenant_id AND email = 'user15@example.com';
WITH g AS (SELECT tenant_id FROM users WHERE email = 'user15@example.com') UPDATE users SET name = 'both' FROM g WHERE users.tenant_id = g.tenant_id AND email = 'user15@example.com' RETURNING *;
DELETE FROM tasks t USING (SELECT tenant_id AS k FROM tasks WHERE priority = 1) g WHERE g.k = t.tenant_id AND t.priority = 1 AND t.cost > 5 RETURNING t.tenant_id, task_id;
WITH g AS (SELECT tenant_id FROM users WHERE email = 'user16@example.com' ORDER BY 1 LIMIT 1) UPDATE users SET name = 'first' WHERE tenant_id = (SELECT tenant_id FROM g) RETURNING tenant_id, user_id;

-- setting the key to the value that it has
UPDATE projects SET tenant_id = 2, name = 'same' WHERE project_id = 1 AND owner_id = 5 RETURNING *;
UPDATE projects SET tenant_id = tenant_id + 0, budget = DEFAULT WHERE project_id = 2 RETURNING *;
UPDATE projects SET (tenant_id, name) = (tenant_id, 'row') WHERE project_id = 3;
SELECT count(*) FROM tasks;

-- a key change carries every kind of column
UPDATE tasks t SET tenant_id = 12, task_id = tenant_id * 10000 + task_id, title = 'moved from ' || tenant_id, progress = '7' WHERE task_id < 9 RETURNING t, tags[1];
SELECT * FROM tasks WHERE tenant_id = 12;
SELECT tenant_id, count(*) FROM tasks GROUP BY 1;

-- a key change through a join updates each row once
UPDATE payments y SET payment_id = payment_id + 1000 * n.tenant_id, currency = left(n.name, 3) FROM tenants n JOIN users u USING (tenant_id) WHERE n.tenant_id = y.tenant_id AND n.plan = 'team' RETURNING y.payment_id, y.currency;
SELECT * FROM payments WHERE payment_id > 1000;
WITH top AS (SELECT max(payment_id) AS id FROM payments) UPDATE payments SET payment_id = payment_id + (SELECT id FROM top) WHERE amount < 0;
SELECT count(*), sum(payment_id) FROM payments;

-- a key change that matches nothing
UPDATE payments SET payment_id = -payment_id WHERE amount > 1e6 RETURNING *;
UPDATE payments SET payment_id = 7000 WHERE payment_id = 6000;

-- a key change obeys constraints
SAVEPOINT s;
UPDATE projects SET tenant_id = 13 WHERE tenant_id = 2 AND project_id = 1;
ROLLBACK TO s;
UPDATE tenants SET tenant_id = tenant_id + 100 WHERE tenant_id = 12 AND name <> '';
ROLLBACK TO s;
UPDATE tasks SET tenant_id = 13 WHERE tenant_id = 2 AND task_id = 1;
ROLLBACK TO s;
UPDATE payments SET payment_id = NULL WHERE payment_id = 1;
ROLLBACK TO s;
UPDATE payments SET payment_id = payment_id + 1000, currency = 'toolong' WHERE amount < 0;
ROLLBACK TO s;
UPDATE projects SET tenant_id = 13, project_id = tenant_id WHERE project_id = 5 RETURNING *;
SELECT count(*) FROM tasks;

-- keys move to and from NULL, with generated and identity columns
CREATE TABLE parcels (region text, id int GENERATED ALWAYS AS IDENTITY, weight int, doubled int GENERATED ALWAYS AS (weight * 2) STORED);
SELECT create_distributed_table('parcels', 'region');
INSERT INTO parcels (region, weight) VALUES ('north', 1), (NULL, 2), ('south', 3), ('east', 4);
UPDATE parcels SET region = CASE WHEN region IS NULL THEN 'west' WHEN weight > 2 THEN NULL ELSE region END, weight = weight + 1 RETURNING *;
SELECT * FROM parcels WHERE region = 'west';
SELECT * FROM parcels WHERE region IS NULL;

-- a key change of more rows than fit in memory
CREATE TABLE events (id int PRIMARY KEY, body text);
SELECT create_distributed_table('events', 'id');
INSERT INTO events SELECT n, repeat(md5(n::text), 20) FROM generate_series(1, 20000) n;
UPDATE events SET id = -id;
SELECT count(*), sum(id), count(*) FILTER (WHERE body = repeat(md5((-id)::text), 20)) FROM events;

-- an UPDATE draws on a sequence
CREATE SEQUENCE tickets;
UPDATE users SET manager_id = nextval('tickets') WHERE user_id < 3;
SELECT count(DISTINCT manager_id), min(manager_id), max(manager_id), currval('tickets') FROM users WHERE user_id < 3;
UPDATE payments SET payment_id = 1000 + nextval('tickets') WHERE payment_id = 5 RETURNING payment_id;
UPDATE users SET manager_id = (SELECT nextval('tickets')) WHERE user_id = 4 RETURNING manager_id;

-- volatile values are drawn once where PostgreSQL draws them once
UPDATE tasks SET score = (SELECT random()), title = random()::text WHERE task_id < 4;
SELECT count(DISTINCT score), count(DISTINCT title) = count(*) FROM tasks WHERE task_id < 4;
WITH r AS (SELECT gen_random_uuid()::text AS token) UPDATE users SET name = token FROM r;
SELECT count(DISTINCT name) FROM users;
INSERT INTO payments (payment_id, amount) SELECT 1000 + n * 100 + (random() * 99)::int, 0 FROM generate_series(1, 50) n;
SELECT count(*) FROM payments a JOIN payments b USING (payment_id) WHERE payment_id > 1000;

-- ordered locking reads
SELECT payment_id, amount FROM payments ORDER BY amount DESC, 1 LIMIT 7 OFFSET 3 FOR UPDATE;
SELECT * FROM tenants WHERE tenant_id IN (9, 2, 5) ORDER BY name FOR NO KEY UPDATE NOWAIT;
SELECT tenant_id FROM tenants ORDER BY 1 DESC FOR KEY SHARE;
SELECT t.* FROM tasks t WHERE state = 'review' ORDER BY cost NULLS FIRST, tenant_id, task_id FOR SHARE FETCH FIRST 4 ROWS ONLY;
SELECT name FROM tenants ORDER BY name COLLATE "sv-x-icu" OFFSET 10 FOR UPDATE;
SELECT FROM tenants LIMIT 2 FOR UPDATE;
SELECT 1 FROM tenants LIMIT 0 FOR UPDATE;
SELECT 1 FROM tenants LIMIT NULL FOR UPDATE SKIP LOCKED;
SELECT 1 FROM usage_daily LIMIT 1 FOR UPDATE;
SELECT 1 FROM tenants LIMIT -1 FOR UPDATE;

-- locking reads with joins and subqueries
SELECT t.task_id, p.name FROM tasks t JOIN projects p USING (tenant_id, project_id) WHERE p.budget > 5000 ORDER BY t.created_at, t.tenant_id, t.task_id LIMIT 5 FOR UPDATE SKIP LOCKED;
SELECT y.payment_id, n.name FROM payments y LEFT JOIN tenants n USING (tenant_id) ORDER BY n.name, y.payment_id LIMIT 5 FOR UPDATE OF y;
SELECT n.tenant_id, pl.tier FROM tenants n JOIN plans pl USING (plan) FOR UPDATE OF n;
SELECT tenant_id, user_id FROM users u WHERE NOT EXISTS (SELECT FROM tasks t WHERE t.tenant_id = u.tenant_id AND t.assignee_id = u.user_id) AND tenant_id IN (SELECT tenant_id FROM notes) ORDER BY 2, 1 LIMIT 3 FOR UPDATE;
SELECT count(*), sum(amount) FROM (SELECT amount FROM payments ORDER BY payment_id LIMIT 9 FOR UPDATE) s;
SELECT n.tenant_id, u.user_id FROM tenants n JOIN users u USING (tenant_id) WHERE u.user_id < 3 ORDER BY 2, 1 FOR UPDATE;

-- job queues
UPDATE tasks SET state = 'doing' WHERE (tenant_id, task_id) IN (SELECT tenant_id, task_id FROM tasks WHERE state = 'todo' ORDER BY created_at, tenant_id, task_id LIMIT 6 FOR UPDATE SKIP LOCKED) RETURNING tenant_id, task_id, state;
WITH next AS (SELECT payment_id FROM payments WHERE currency IS NULL ORDER BY paid_at, payment_id FOR UPDATE SKIP LOCKED LIMIT 2) UPDATE payments y SET currency = 'XXX' FROM next WHERE y.payment_id = next.payment_id RETURNING y.*;
DELETE FROM payments WHERE payment_id = (SELECT payment_id FROM payments ORDER BY amount, payment_id LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING *;
WITH next AS (SELECT payment_id FROM payments ORDER BY 1 LIMIT 3 FOR UPDATE SKIP LOCKED), taken AS (DELETE FROM payments USING next WHERE payments.payment_id = next.payment_id RETURNING payments.*) SELECT * FROM taken ORDER BY 1;
PREPARE take (int) AS DELETE FROM payments WHERE payment_id = ANY (ARRAY(SELECT payment_id FROM payments ORDER BY 1 DESC LIMIT $1 FOR UPDATE SKIP LOCKED)) RETURNING payment_id;
EXECUTE take (2);
EXECUTE take (0);
EXECUTE take (40);

-- batches chosen by ctid
DELETE FROM payments WHERE ctid IN (SELECT ctid FROM payments ORDER BY amount, payment_id LIMIT 10) RETURNING payment_id;
DELETE FROM payments WHERE ctid = ANY (ARRAY(SELECT ctid FROM payments WHERE currency = 'EUR' LIMIT 15));
UPDATE tasks t SET priority = 77 WHERE t.ctid = (SELECT ctid FROM tasks ORDER BY score, tenant_id, task_id LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING tenant_id, task_id;
DELETE FROM users a USING users b WHERE a.tenant_id = 3 AND b.tenant_id = 3 AND a.ctid = b.ctid AND b.user_id = 10;
SELECT count(*) FROM payments;

-- duplicates removed by comparing ctids
DELETE FROM users a USING users b WHERE a.email = b.email AND a.ctid = b.ctid AND b.user_id = 10;

-- a parent and its children are inserted together
WITH n AS (INSERT INTO tenants (tenant_id, name) VALUES (30, 'a'), (31, 'b') RETURNING tenant_id), p AS (INSERT INTO projects SELECT tenant_id, 1, 'first' FROM n RETURNING *) INSERT INTO tasks (tenant_id, task_id, project_id, title) SELECT tenant_id, g, project_id, name FROM p, generate_series(1, 2) g RETURNING tenant_id, task_id, title;
WITH u AS (INSERT INTO users VALUES (32, 1, 'x'), (33, 1, 'y')) INSERT INTO tenants (tenant_id, name) VALUES (32, 'c'), (33, 'd') RETURNING tenant_id;
SELECT count(*) FROM users WHERE tenant_id > 29;

-- the rows of a write are joined, grouped and turned into JSON
WITH changed (id, who, total) AS (UPDATE payments SET amount = amount + 1 WHERE currency = 'GBP' RETURNING payment_id, tenant_id, amount) SELECT n.name, count(*), sum(total), json_agg(c ORDER BY id) FROM changed c JOIN tenants n ON n.tenant_id = c.who GROUP BY 1;
WITH changed AS (UPDATE tasks t SET title = title || '!' FROM projects p WHERE (p.tenant_id, p.project_id) = (t.tenant_id, t.project_id) AND t.task_id = 3 RETURNING t.state, t.tags, t.title COLLATE "sv-x-icu", p.name) SELECT * FROM changed ORDER BY title, state, name, tags;

-- every part sees the tables as they were
WITH changed AS (UPDATE payments SET amount = 0 WHERE payment_id < 9 RETURNING payment_id, amount) SELECT payment_id, y.amount, c.amount FROM payments y JOIN changed c USING (payment_id);
WITH gone AS (DELETE FROM projects WHERE project_id = 1 RETURNING 1) SELECT (SELECT count(*) FROM gone), count(*) FROM tasks WHERE project_id = 1;
WITH added AS (INSERT INTO usage_daily SELECT tenant_id, '2024-01-01' FROM tenants RETURNING 1), noted AS (INSERT INTO notes VALUES (50, 1, 'x') RETURNING 1) SELECT (SELECT count(*) FROM usage_daily), (SELECT count(*) FROM notes), (SELECT count(*) FROM added), (SELECT count(*) FROM noted);

-- update, or else insert
INSERT INTO usage_daily VALUES (1, '2024-01-01', 1), (2, '2024-01-01', 1);
WITH given (tenant_id, hits) AS (VALUES (1, 5), (3, 7), (4, 9)), updated AS (UPDATE usage_daily u SET hits = u.hits + g.hits FROM given g WHERE g.tenant_id = u.tenant_id RETURNING u.tenant_id) INSERT INTO usage_daily SELECT tenant_id, '2024-01-01', hits FROM given WHERE tenant_id NOT IN (SELECT tenant_id FROM updated);
WITH added AS (INSERT INTO usage_daily VALUES (1, '2024-01-01', 0), (9, '2024-01-01', 0) ON CONFLICT DO NOTHING RETURNING *) SELECT * FROM added UNION ALL SELECT * FROM usage_daily WHERE tenant_id IN (1, 9);

-- no row is written twice in one statement
WITH first AS (UPDATE payments SET amount = 1 WHERE payment_id <= 20 RETURNING 1) UPDATE payments SET amount = 2 WHERE payment_id <= 30 AND (SELECT count(*) FROM first) > 0 OR payment_id = 31 RETURNING payment_id;
WITH later AS (UPDATE payments SET amount = 3 WHERE payment_id <= 20) UPDATE payments SET amount = 4 WHERE payment_id BETWEEN 15 AND 25;
WITH added AS (INSERT INTO payments VALUES (700, 1, 1), (701, 1, 1) RETURNING payment_id) DELETE FROM payments WHERE payment_id + 1 >= (SELECT min(payment_id) - 200 FROM added);
WITH a AS (UPDATE payments SET amount = amount - 5 WHERE payment_id = 40), b AS (UPDATE payments SET amount = amount + 5 WHERE payment_id = 41) SELECT;
SELECT payment_id, amount FROM payments WHERE payment_id < 45 OR payment_id > 490;

-- rows are deleted and inserted again
WITH gone AS (DELETE FROM payments WHERE amount < 0 RETURNING *) INSERT INTO payments SELECT payment_id, tenant_id, -amount FROM gone;
SELECT count(*), min(amount) FROM payments;
WITH gone AS (DELETE FROM payments WHERE payment_id < 3) INSERT INTO payments VALUES (1, 1, 1), (2, 1, 1);

-- a volatile CTE that two writes read
WITH token AS (SELECT gen_random_uuid()::text AS value), a AS (UPDATE users SET name = value FROM token WHERE user_id = 1) UPDATE projects SET name = (SELECT value FROM token) WHERE project_id = 1;
SELECT count(DISTINCT name) FROM (SELECT name FROM users WHERE user_id = 1 UNION ALL SELECT name FROM projects WHERE project_id = 1) s;

-- a key change inside WITH
WITH moved AS (UPDATE payments SET payment_id = -payment_id WHERE amount < 0 RETURNING payment_id, tenant_id) SELECT payment_id, n.name FROM moved LEFT JOIN tenants n USING (tenant_id);

-- parents are deleted before their children in one statement
WITH p AS (DELETE FROM projects WHERE project_id = 1 RETURNING tenant_id, project_id) DELETE FROM tasks t USING p WHERE t.tenant_id = p.tenant_id AND t.project_id = p.project_id;

-- MERGE from VALUES and from an undistributed table
MERGE INTO payments y USING (VALUES (1, 9.5), (2, NULL), (900, 3), (901, NULL)) v (id, amount) ON y.payment_id = v.id WHEN MATCHED AND v.amount IS NULL THEN DELETE WHEN MATCHED THEN UPDATE SET amount = CASE WHEN v.amount > 5 THEN v.amount END WHEN NOT MATCHED AND v.amount IS NOT NULL THEN INSERT (payment_id, amount) VALUES (v.id, v.amount);
WITH s AS (SELECT DISTINCT tenant_id FROM notes WHERE tenant_id IS NOT NULL) MERGE INTO tenants n USING s ON s.tenant_id = n.tenant_id WHEN MATCHED THEN UPDATE SET name = (SELECT max(plan) FROM plans) WHEN NOT MATCHED THEN INSERT (tenant_id, name) VALUES (s.tenant_id, 'new');
SELECT payment_id, amount FROM payments WHERE payment_id NOT BETWEEN 4 AND 500;
SELECT tenant_id, name FROM tenants;
MERGE INTO tenants n USING notes o ON n.tenant_id = o.tenant_id WHEN MATCHED THEN UPDATE SET name = o.body;

-- MERGE that does not join on the key
MERGE INTO users u USING (VALUES ('user15@example.com', 1, 'both'), ('new@example.com', 3, 'new'), ('odd@example.com', 4, NULL), ('no@example.com', NULL, 'skipped'), ('user8@example.com', 1, NULL)) v (email, tenant, name) ON u.email = v.email WHEN NOT MATCHED AND tenant IS NULL THEN DO NOTHING WHEN MATCHED AND v.name IS NULL THEN DELETE WHEN MATCHED THEN UPDATE SET name = v.name WHEN NOT MATCHED AND v.name <> '' THEN INSERT VALUES (tenant, 90, v.email, v.name, NULL, DEFAULT) WHEN NOT MATCHED THEN INSERT (tenant_id, user_id, email, active) VALUES (tenant + 1, 91, email, 'f');
SELECT * FROM users WHERE user_id > 10 OR name = 'both' OR email = 'user8@example.com';
MERGE INTO payments y USING tenants n ON y.tenant_id = n.tenant_id WHEN MATCHED AND n.plan = 'free' THEN DELETE;
SELECT count(*) FROM payments;
MERGE INTO payments y USING users u ON y.tenant_id = u.tenant_id WHEN MATCHED THEN UPDATE SET amount = 0;

-- MERGE inserts rows whose key comes from a sequence
CREATE TABLE labels (id serial PRIMARY KEY, name text, uses int DEFAULT 1);
SELECT create_distributed_table('labels', 'id');
INSERT INTO labels (name) VALUES ('bug'), ('ui');
MERGE INTO labels l USING (SELECT DISTINCT tags[1] AS name FROM tasks WHERE tags[1] IS NOT NULL) s ON l.name = s.name WHEN MATCHED THEN UPDATE SET uses = uses + 1 WHEN NOT MATCHED THEN INSERT (name) VALUES (s.name);
SELECT * FROM labels;

-- delete through a cursor, and a cursor that is not on a row
DECLARE cur CURSOR FOR SELECT task_id FROM tasks WHERE tenant_id = 3 AND task_id = 7 FOR UPDATE;
SAVEPOINT s;
DELETE FROM tasks WHERE CURRENT OF missing;
ROLLBACK TO s;
DELETE FROM tasks WHERE CURRENT OF cur;
ROLLBACK TO s;
FETCH cur;
UPDATE tasks SET priority = (SELECT max(note_id) FROM notes) WHERE CURRENT OF cur RETURNING priority;
DELETE FROM tasks WHERE CURRENT OF cur RETURNING tenant_id, task_id, priority;

-- update through a cursor over many shards
DECLARE cur CURSOR FOR SELECT payment_id FROM payments WHERE amount < 0 ORDER BY 1 FOR UPDATE;
FETCH 2 FROM cur;
UPDATE payments SET amount = 0 WHERE CURRENT OF cur RETURNING payment_id;
UPDATE payments SET amount = amount + 1 WHERE CURRENT OF cur RETURNING payment_id, amount;
MOVE 3 IN cur;
DELETE FROM payments WHERE CURRENT OF cur RETURNING payment_id;
DELETE FROM payments WHERE CURRENT OF cur;
FETCH ALL FROM cur;
DELETE FROM payments WHERE CURRENT OF cur;

-- cursors over joins, undistributed and reference tables
DECLARE c2 CURSOR FOR SELECT u.name FROM users u JOIN tenants n USING (tenant_id) WHERE email = 'user8@example.com' FOR UPDATE OF u;
FETCH c2;
UPDATE users SET name = 'z' WHERE CURRENT OF c2 RETURNING *;
DECLARE c3 CURSOR FOR SELECT * FROM notes FOR UPDATE;
FETCH c3;
UPDATE notes SET body = (SELECT max(name) FROM tenants) WHERE CURRENT OF c3 RETURNING *;
DECLARE c4 CURSOR FOR SELECT * FROM plans FOR UPDATE;
FETCH c4;
UPDATE plans SET seats = 1 WHERE CURRENT OF c4 RETURNING *;

-- a cursor keeps its place when a savepoint is rolled back
DECLARE cur CURSOR FOR SELECT * FROM tasks t WHERE cost > 360 ORDER BY cost, 1, 2 FOR UPDATE;
FETCH cur;
SAVEPOINT s;
FETCH cur;
ROLLBACK TO s;
UPDATE tasks x SET cost = 0 WHERE CURRENT OF cur RETURNING *;

-- updates and deletes that read other shards
UPDATE tasks t SET cost = p.budget FROM projects p LEFT JOIN payments y ON y.payment_id = p.project_id WHERE p.tenant_id = t.tenant_id AND p.project_id = t.project_id AND y.amount > 20;
UPDATE tasks SET (cost, priority) = (SELECT max(amount), count(*) FROM payments y WHERE y.tenant_id = tasks.tenant_id) WHERE task_id = 1 RETURNING tenant_id, cost, priority;
UPDATE tasks SET (cost, priority) = (SELECT max(amount), count(*) FROM payments) WHERE task_id = 1 RETURNING tenant_id, cost, priority;
UPDATE tasks SET tags[2] = 'x', meta['a'] = '1' WHERE task_id = 2 RETURNING tags, meta;
UPDATE users u SET name = m.name FROM users m WHERE m.tenant_id = u.tenant_id + 1 AND m.user_id = u.user_id RETURNING u.*, m;
UPDATE users SET manager_id = (SELECT count(*) FROM users) WHERE tenant_id = 1 RETURNING manager_id, (SELECT count(*) FROM payments);
DELETE FROM payments WHERE payment_id IN (SELECT max(payment_id) FROM payments GROUP BY currency) RETURNING payments;
DELETE FROM payments y USING payments z WHERE y.amount = z.amount AND y.payment_id > z.payment_id;

-- undistributed and reference tables written from distributed ones
UPDATE notes o SET body = n.name FROM tenants n WHERE n.tenant_id = o.tenant_id RETURNING *;
DELETE FROM notes USING tasks WHERE tasks.tenant_id = notes.tenant_id;
UPDATE plans SET seats = (SELECT count(*) FROM tenants n WHERE n.plan = plans.plan) RETURNING *;
MERGE INTO notes o USING tenants n ON o.note_id = n.tenant_id WHEN MATCHED THEN UPDATE SET body = n.name WHEN NOT MATCHED THEN INSERT VALUES (n.tenant_id, n.tenant_id, 'x');

-- updates from functions
UPDATE tasks SET title = g::text FROM generate_series(1, 3) g WHERE task_id = g RETURNING tenant_id, title;
UPDATE tasks SET title = u.t FROM unnest('{1,2}'::bigint[], '{a,b}'::text[]) u (k, t) WHERE tenant_id = k AND task_id = 1 RETURNING title;
UPDATE tasks SET title = r.t FROM jsonb_to_recordset('[{"k":1,"t":"q"}]') r (k int, t text) WHERE tenant_id = k AND task_id = 1 RETURNING title;

-- sources of INSERT
INSERT INTO usage_daily SELECT tenant_id, '2024-01-02'::date, 1 FROM tenants UNION ALL SELECT 99, '2024-01-02', 2;
INSERT INTO usage_daily (SELECT tenant_id, '2024-01-03', '5' FROM tenants ORDER BY name LIMIT 3) RETURNING *;
INSERT INTO usage_daily (day, tenant_id) WITH x AS (SELECT 1 AS a) SELECT '2024-01-04', a FROM x RETURNING *;
WITH x AS (SELECT 1 AS a) INSERT INTO usage_daily VALUES ((SELECT a FROM x), '2024-01-05'), (2, '2024-01-05') RETURNING *;
INSERT INTO usage_daily VALUES (1, '2024-01-06') ON CONFLICT (tenant_id, day) DO UPDATE SET hits = (SELECT count(*) FROM payments) RETURNING *;
INSERT INTO usage_daily VALUES (1, '2024-01-07'), (2, '2024-01-07') RETURNING (SELECT name FROM tenants n WHERE n.tenant_id = usage_daily.tenant_id);
INSERT INTO usage_daily AS u SELECT tenant_id, '2024-01-02' FROM tenants ON CONFLICT (tenant_id, day) DO UPDATE SET hits = (SELECT count(*) FROM users s WHERE s.tenant_id = excluded.tenant_id) RETURNING *;
INSERT INTO usage_daily SELECT DISTINCT tenant_id, date '2024-01-08' FROM tasks t WHERE NOT EXISTS (SELECT FROM usage_daily u WHERE u.tenant_id = t.tenant_id AND day = '2024-01-03');
INSERT INTO usage_daily SELECT tenant_id, date '2024-01-09', row_number() OVER (ORDER BY name) FROM tenants RETURNING *;
INSERT INTO usage_daily SELECT 1, date '2024-02-01' + user_id FROM users WHERE tenant_id = 1 RETURNING *;
INSERT INTO usage_daily SELECT max(tenant_id), '2024-03-01' FROM tenants RETURNING *;
INSERT INTO usage_daily SELECT tenant_id, '2024-03-02', count(*) FROM users WHERE tenant_id = 13 GROUP BY 1;
INSERT INTO usage_daily VALUES (generate_series(1, 4), '2024-03-04') RETURNING *;
INSERT INTO usage_daily SELECT * FROM json_populate_recordset(NULL::usage_daily, '[{"tenant_id":1,"day":"2024-03-05","hits":1},{"tenant_id":2,"day":"2024-03-05","hits":1}]');
INSERT INTO tasks (tenant_id, task_id, project_id, title, tags[1]) VALUES (1, 5000, 1, 'a', 'b'), (2, 5000, 1, 'a', 'c') RETURNING tags;
INSERT INTO tasks (tenant_id, task_id, project_id, title, state, progress) SELECT tenant_id + 1, 5001, 1, 12, 'done', 5.5 FROM tenants WHERE tenant_id < 4 RETURNING *;
INSERT INTO usage_daily TABLE usage_daily ON CONFLICT DO NOTHING;
INSERT INTO usage_daily SELECT tenant_id + 20, day FROM usage_daily WHERE day = '2024-01-09' FOR UPDATE;
INSERT INTO usage_daily SELECT tenant_id, day + 400 FROM usage_daily WHERE day = '2024-01-09' FOR SHARE;
SELECT * FROM usage_daily;

-- locks through subqueries and on undistributed tables
SELECT * FROM notes o JOIN tenants n USING (tenant_id) FOR UPDATE OF o;
SELECT EXISTS (SELECT FROM tasks WHERE title = 'q' FOR UPDATE);
SELECT * FROM (SELECT * FROM tenants WHERE plan = 'free') s FOR UPDATE;

-- writes beside recursive and chained CTEs
WITH RECURSIVE tree AS (SELECT tenant_id, task_id FROM tasks WHERE task_id = 7 UNION ALL SELECT t.tenant_id, t.task_id FROM tasks t JOIN tree ON t.tenant_id = tree.tenant_id AND t.parent_id = tree.task_id) DELETE FROM tasks t USING tree WHERE (t.tenant_id, t.task_id) = (tree.tenant_id, tree.task_id);
WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < 4), a AS (UPDATE tenants SET name = 'r' WHERE tenant_id IN (SELECT n FROM s) RETURNING 1) UPDATE users SET name = 'r' WHERE user_id IN (SELECT n FROM s);
WITH a AS (SELECT tenant_id FROM tenants WHERE plan = 'free'), b AS (SELECT * FROM a WHERE tenant_id > 5) UPDATE users SET name = 'f' WHERE user_id IN (SELECT tenant_id FROM b) RETURNING *;
WITH n AS (INSERT INTO tenants (tenant_id, name) VALUES (60, 'a') RETURNING *) INSERT INTO notes SELECT 600, tenant_id, name FROM n RETURNING *;
WITH n AS (INSERT INTO tenants (tenant_id, name) VALUES (61, 'a') RETURNING tenant_id) INSERT INTO users VALUES ((SELECT tenant_id FROM n), 1, 'e') RETURNING *;
WITH n AS (INSERT INTO tenants (tenant_id, name) VALUES (62, 'a') RETURNING tenant_id) INSERT INTO users SELECT tenant_id, 1, 'e' FROM n RETURNING *;
WITH d AS (DELETE FROM tasks WHERE project_id = 4 RETURNING tenant_id), p AS (DELETE FROM projects WHERE project_id = 4 AND tenant_id IN (SELECT * FROM d) RETURNING 1) SELECT (SELECT count(*) FROM d), count(*) FROM p;
WITH d AS (DELETE FROM payments WHERE payment_id < 50 RETURNING *) MERGE INTO usage_daily u USING (SELECT DISTINCT tenant_id FROM d WHERE tenant_id > 0) s ON u.tenant_id = s.tenant_id AND day = '2030-01-01' WHEN NOT MATCHED THEN INSERT VALUES (s.tenant_id, '2030-01-01');
WITH u AS (UPDATE users SET name = NULL WHERE user_id = 7 RETURNING users, 'lit', NULL AS nothing) SELECT * FROM u;
WITH u AS MATERIALIZED (UPDATE users SET name = 'q' WHERE user_id = 7 RETURNING xmax = 0 AS fresh, now() = now()) SELECT DISTINCT * FROM u;

-- MERGE with constants, joins and keys of other types
MERGE INTO tenants n USING (SELECT 70 AS id, 'm' AS name) s ON n.tenant_id = 70 WHEN NOT MATCHED THEN INSERT (tenant_id, name) VALUES (70, s.name);
MERGE INTO tenants n USING (SELECT 1) s ON n.tenant_id = 71 WHEN NOT MATCHED THEN INSERT (tenant_id, name) VALUES (72, 'z');
MERGE INTO tenants n USING plans p ON n.plan = p.plan WHEN MATCHED THEN UPDATE SET name = p.tier WHEN NOT MATCHED THEN INSERT (tenant_id, name, plan) VALUES (80 + p.tier, to_jsonb(p)::text, p.plan);
MERGE INTO tenants n USING users u JOIN projects p USING (tenant_id) ON n.tenant_id = u.tenant_id AND u.user_id = 1 AND p.project_id = 1 WHEN MATCHED THEN UPDATE SET name = p.name;
MERGE INTO tenants n USING generate_series(12, 17) g ON tenant_id = g WHEN MATCHED THEN DO NOTHING WHEN NOT MATCHED THEN INSERT (tenant_id, name) VALUES (g, 'g');
MERGE INTO payments USING (VALUES (502.5), (100.0), (1e12)) v (id) ON payment_id = id WHEN MATCHED THEN DELETE WHEN NOT MATCHED AND id < 1000 THEN INSERT VALUES (id, 1, 1);
MERGE INTO payments USING (VALUES (101.0), (1e30)) v (id) ON payment_id = id WHEN MATCHED THEN DELETE WHEN NOT MATCHED AND id < 10 THEN INSERT VALUES (id, 1, 1);
SELECT * FROM tenants;

-- new keys from subqueries, literals and fractions
UPDATE users SET tenant_id = 13 WHERE (tenant_id, user_id) IN (SELECT tenant_id, user_id FROM users WHERE user_id = 9 ORDER BY 1 LIMIT 1) RETURNING *;
UPDATE users SET tenant_id = (SELECT max(tenant_id) FROM projects), user_id = 40, email = 'q' WHERE tenant_id = 2 AND user_id = 1 RETURNING 1;
UPDATE payments SET payment_id = payment_id + 0.6 + 3000 WHERE payment_id IN (300, 301) RETURNING *;
UPDATE payments SET payment_id = '4000' WHERE payment_id = 302 RETURNING *;

-- stages under REPEATABLE READ
SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;
UPDATE payments SET payment_id = -payment_id WHERE amount < 0 RETURNING payment_id;
SELECT payment_id FROM payments ORDER BY 1 LIMIT 3 FOR UPDATE;
WITH d AS (DELETE FROM payments WHERE payment_id < 0 RETURNING *) SELECT count(*), (SELECT count(*) FROM payments) FROM d;

-- stages with awkward names
CREATE SCHEMA "We ird";
CREATE TABLE "We ird"."Ta'b ""le" ("Ke y" int PRIMARY KEY, c1 text, kept int, howdah int, "order" int, gone int);
ALTER TABLE "We ird"."Ta'b ""le" DROP gone;
SELECT create_distributed_table('"We ird"."Ta''b ""le"', 'Ke y');
INSERT INTO "We ird"."Ta'b ""le" SELECT n, n, n, n, n FROM generate_series(1, 9) n;
UPDATE "We ird"."Ta'b ""le" SET "Ke y" = "Ke y" + 100, c1 = c1 || kept RETURNING *, c1;
SELECT * FROM "We ird"."Ta'b ""le" ORDER BY "order" DESC LIMIT 2 FOR UPDATE;
DECLARE "C c" CURSOR FOR SELECT c1 FROM "We ird"."Ta'b ""le" ORDER BY 1 FOR UPDATE;
FETCH "C c";
DELETE FROM "We ird"."Ta'b ""le" WHERE CURRENT OF "C c" RETURNING *;
MERGE INTO "We ird"."Ta'b ""le" kept USING (VALUES ('22', 1), ('x', 2)) found (c1, number) ON kept.c1 = found.c1 WHEN MATCHED THEN UPDATE SET kept = number WHEN NOT MATCHED THEN INSERT VALUES (number, c1);
WITH kept (c2, c1) AS (DELETE FROM "We ird"."Ta'b ""le" WHERE kept < 4 RETURNING c1, kept) SELECT * FROM kept;
COPY (UPDATE "We ird"."Ta'b ""le" SET "Ke y" = -"Ke y" WHERE kept = 9 RETURNING *) TO STDOUT;
COPY (SELECT * FROM "We ird"."Ta'b ""le" ORDER BY 1 LIMIT 1 FOR UPDATE) TO STDOUT;

-- rows move together with those that refer to them
CREATE TABLE tree (k int, id int, parent int, PRIMARY KEY (k, id), FOREIGN KEY (k, parent) REFERENCES tree);
SELECT create_distributed_table('tree', 'k');
INSERT INTO tree VALUES (1, 2, 1), (1, 1, NULL), (1, 3, 2);
UPDATE tree SET k = 2 WHERE k = 1 RETURNING *;
CREATE TABLE leaf (k int, id int, FOREIGN KEY (k, id) REFERENCES tree DEFERRABLE INITIALLY DEFERRED);
SELECT create_distributed_table('leaf', 'k');
INSERT INTO leaf VALUES (2, 1);
UPDATE tree SET k = 5;
UPDATE leaf SET k = 5;
SET CONSTRAINTS ALL IMMEDIATE;
SELECT * FROM leaf JOIN tree USING (k, id);

-- a role that owns nothing moves and merges rows
CREATE ROLE clerk;
GRANT SELECT ON payments TO clerk;
GRANT SELECT, INSERT, UPDATE, DELETE ON users TO clerk;
GRANT SELECT (tenant_id, task_id, cost), UPDATE (cost) ON tasks TO clerk;
SET LOCAL ROLE clerk;
UPDATE users SET tenant_id = 13, user_id = tenant_id, email = email || tenant_id WHERE user_id = 1 RETURNING *;
UPDATE tasks SET cost = 1 WHERE task_id = 1;
SELECT tenant_id FROM tasks WHERE task_id = 1 ORDER BY 1 FOR UPDATE;
MERGE INTO users u USING payments y ON u.email = y.currency WHEN MATCHED THEN DELETE WHEN NOT MATCHED AND payment_id = 1 THEN INSERT VALUES (1, 77, 'x');
SELECT payment_id FROM payments WHERE false ORDER BY 1 LIMIT 1 FOR UPDATE;

-- writes through views that rename, compute and nest
CREATE VIEW people (id, org, address, shout, name) AS SELECT user_id, tenant_id, email, upper(u.name) || '!', name FROM users u WHERE active OR EXISTS (SELECT FROM notes WHERE note_id = user_id);
CREATE VIEW first_people AS SELECT org, id, name AS nick, shout FROM people WHERE id < 8 ORDER BY id;
CREATE VIEW cheap_plans AS SELECT * FROM plans WHERE tier < 2;
INSERT INTO people VALUES (20, 1, 'a'), (20, 2, 'b') RETURNING *;
INSERT INTO people AS p (address, org, id) SELECT name, tenant_id, 21 FROM tenants RETURNING p.*, id + 1;
UPDATE people SET name = shout WHERE org = 3 OR id = 9 RETURNING shout, people.name, id::text;
UPDATE first_people f SET (nick, id) = (email, id + 100) FROM users WHERE tenant_id = org AND user_id = id + 1 AND org < 4 RETURNING f.*, email;
UPDATE people SET org = 13 WHERE id = 10 AND org = 1 RETURNING *;
WITH gone AS (DELETE FROM first_people WHERE nick IS NULL RETURNING org, id) SELECT * FROM gone;
DELETE FROM first_people WHERE org IN (SELECT tenant_id FROM payments WHERE payment_id < 3);
UPDATE cheap_plans SET seats = seats + 1 RETURNING *;
SELECT * FROM people WHERE org = 7 FOR UPDATE;
SELECT task_id FROM open_tasks WHERE task_id = 2 FOR UPDATE;
SELECT * FROM users LEFT JOIN (tenants JOIN plans USING (plan)) n USING (tenant_id);

-- a view with a check option
CREATE VIEW big_payments AS SELECT * FROM payments WHERE amount > 50 WITH CHECK OPTION;
UPDATE big_payments SET amount = 0;
