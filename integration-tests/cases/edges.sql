-- filters on the nullable side of an outer join
SELECT n.tenant_id, p.project_id FROM tenants n LEFT JOIN projects p ON p.tenant_id = n.tenant_id AND p.tenant_id = 2;
SELECT n.tenant_id FROM tenants n LEFT JOIN projects p USING (tenant_id) WHERE p.tenant_id IS NULL;
SELECT n.tenant_id, count(y.amount) FROM tenants n LEFT JOIN payments y USING (tenant_id) WHERE y.amount IS NULL OR y.amount > 90 GROUP BY 1;
SELECT n.tenant_id, y.payment_id FROM tenants n LEFT JOIN payments y ON y.tenant_id = n.tenant_id AND y.payment_id = 3 WHERE coalesce(y.amount, 0) = 0;
SELECT pl.plan, n.name FROM plans pl LEFT JOIN tenants n ON n.plan = pl.plan AND n.tenant_id = 2;
SELECT pl.plan, n.name FROM tenants n RIGHT JOIN plans pl ON n.plan = pl.plan AND n.tenant_id IN (2, 3, 4);
SELECT a.tenant_id, b.tenant_id FROM (SELECT * FROM tenants WHERE tenant_id = 1) a FULL JOIN (SELECT * FROM tenants WHERE tenant_id = 2) b USING (tenant_id);
SELECT count(*) FROM tenants n LEFT JOIN payments y USING (tenant_id) WHERE y.amount = ANY ('{}') IS NOT TRUE;

-- chains of outer joins
SELECT n.tenant_id, count(p.project_id), count(t.task_id) FROM tenants n LEFT JOIN projects p ON p.tenant_id = n.tenant_id AND p.budget > 9000 LEFT JOIN tasks t ON t.tenant_id = p.tenant_id AND t.project_id = p.project_id GROUP BY 1;
SELECT n.tenant_id, count(u.user_id) FROM tenants n LEFT JOIN (projects p JOIN users u ON u.user_id = p.owner_id AND u.tenant_id = p.tenant_id) ON p.tenant_id = n.tenant_id GROUP BY 1;
SELECT n.tenant_id, count(*) FROM tenants n LEFT JOIN (projects p LEFT JOIN users u ON u.user_id = p.owner_id) ON u.tenant_id = n.tenant_id GROUP BY 1;
SELECT n.tenant_id, count(u.user_id) FROM tenants n LEFT JOIN projects p ON p.project_id = 1 AND p.budget > 9000 LEFT JOIN users u ON u.tenant_id = n.tenant_id AND p.tenant_id = n.tenant_id GROUP BY 1;
SELECT tenant_id, count(*) FROM projects p RIGHT JOIN tenants n USING (tenant_id) WHERE tenant_id IN (2, 13) GROUP BY 1;
SELECT s.one, count(*) FROM tenants n LEFT JOIN (SELECT tenant_id, 1 AS one FROM projects WHERE project_id = 1) s USING (tenant_id) GROUP BY 1;
SELECT n.tenant_id, s.total FROM tenants n LEFT JOIN LATERAL (SELECT count(*) AS total FROM tasks t WHERE t.tenant_id = n.tenant_id) s ON s.total > 100;

-- whole rows of the nullable side
SELECT n.tenant_id, p, p IS NULL, to_jsonb(p) FROM tenants n LEFT JOIN projects p ON p.tenant_id = n.tenant_id AND p.project_id = 2;
SELECT n.tenant_id, count(y), count(y.*) FROM tenants n LEFT JOIN payments y USING (tenant_id) GROUP BY 1;
SELECT tableoid::regclass, count(*) FROM users GROUP BY 1;
CREATE TABLE sparse (k int, v int);
SELECT create_distributed_table('sparse', 'k');
INSERT INTO sparse VALUES (1, NULL), (2, 2), (NULL, NULL);
SELECT n.tenant_id, s, to_json(s) FROM tenants n LEFT JOIN sparse s ON s.k = n.tenant_id WHERE n.tenant_id < 4;
SELECT n.tenant_id, s::text FROM tenants n LEFT JOIN sparse s ON s.k IS NULL AND n.tenant_id = 1 WHERE n.tenant_id < 3;

-- NULL keys
CREATE TABLE loose (k bigint, v int);
SELECT create_distributed_table('loose', 'k', colocate_with => 'tenants');
INSERT INTO loose VALUES (NULL, 1), (NULL, 2), (0, 3), (1, 4), (2, 5), (DEFAULT, 6);
INSERT INTO loose (v) VALUES (7);
INSERT INTO loose SELECT p.tenant_id, 8 FROM tenants n LEFT JOIN projects p ON p.tenant_id = n.tenant_id AND p.project_id = 1 WHERE n.tenant_id IN (12, 13);
INSERT INTO loose SELECT p.tenant_id, 9 FROM tenants n LEFT JOIN projects p USING (tenant_id) WHERE n.tenant_id = 14;
INSERT INTO loose SELECT tenant_id, count(*) FROM projects WHERE tenant_id = 3 GROUP BY ROLLUP (tenant_id);
SELECT k, count(*), sum(v) FROM loose GROUP BY k;
SELECT count(DISTINCT k), count(*) FILTER (WHERE k IS NULL) FROM loose;
SELECT a.v, b.v FROM loose a JOIN loose b ON a.k IS NOT DISTINCT FROM b.k;
SELECT v FROM loose WHERE k IS NULL OR k = 2;
SELECT tenant_id, tenant_id IN (SELECT k FROM loose), tenant_id NOT IN (SELECT k FROM loose) FROM tenants;
SELECT v FROM loose WHERE (k IN (SELECT tenant_id FROM tenants)) IS NULL;
SELECT DISTINCT k FROM loose;
SELECT k, row_number() OVER (PARTITION BY k ORDER BY v) FROM loose;

-- text, char and numeric keys
CREATE TABLE by_text (k varchar(4), v int);
CREATE TABLE by_char (k char(4), v int);
CREATE TABLE by_number (k numeric(6,2), v int);
SELECT create_distributed_table('by_text', 'k'), create_distributed_table('by_char', 'k'), create_distributed_table('by_number', 'k');
INSERT INTO by_text VALUES ('a', 1), ('a ', 2), ('abcd  ', 3), ('é', 4), ('', 5), (12, 6);
INSERT INTO by_char VALUES ('a', 1), ('a ', 2), ('abcd  ', 3), ('', 4);
INSERT INTO by_number VALUES (1, 1), (1.004, 2), (1.005, 3), ('NaN', 4), (-0.001, 5);
SELECT v FROM by_text WHERE k = 'abcd';
SELECT v FROM by_text WHERE k = 'a'::char(3);
SELECT v FROM by_text WHERE k = 'a '::bpchar;
SELECT v FROM by_text WHERE k = 'abcde'::varchar(4);
SELECT v FROM by_text WHERE k = 'É' COLLATE "C" OR k = lower('A') OR k = '12';
SELECT v FROM by_char WHERE k = 'a  ';
SELECT v FROM by_char WHERE k = 'a'::text;
SELECT t.v, c.v FROM by_text t JOIN by_char c USING (k);
SELECT v FROM by_number WHERE k = 1;
SELECT v FROM by_number WHERE k IN (1.010, 0, 'NaN');
SELECT v FROM by_number WHERE k = 1::float8;
UPDATE by_number SET k = k + 0.004 RETURNING *;
UPDATE by_text SET k = k || '    ' WHERE v < 3 RETURNING *;
SELECT v FROM by_text WHERE k = 'a   ';

-- collations of columns survive merges and gathers
CREATE COLLATION folded (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
CREATE TABLE words (k int, swedish text COLLATE "sv-x-icu", nocase text COLLATE folded, plain text COLLATE "C");
SELECT create_distributed_table('words', 'k');
INSERT INTO words SELECT n, w, w, w FROM unnest('{zebra,Åsa,apple,Apple,öl,Zebra,ähnlich,b}'::text[]) WITH ORDINALITY u (w, n);
SELECT swedish FROM words ORDER BY 1 LIMIT 6;
SELECT k FROM words ORDER BY upper(swedish) DESC, k;
SELECT min(swedish), max(swedish), min(plain), max(plain), count(DISTINCT nocase) FROM words;
SELECT count(*) FROM words GROUP BY nocase;
SELECT a.k, b.k FROM words a JOIN words b USING (nocase) WHERE a.k < b.k;
SELECT array_agg(swedish ORDER BY swedish), string_agg(plain, ',' ORDER BY plain) FROM words;
SELECT max(ARRAY[swedish]) FROM words;
SELECT k FROM words GROUP BY k HAVING max(swedish) > 'z';
SELECT 1 FROM words HAVING max(swedish) > 'z';
SELECT pg_collation_for(max(swedish)) FROM words;
SELECT max(plain COLLATE "sv-x-icu") > ALL (SELECT 'z') FROM words;
SELECT swedish || plain FROM words ORDER BY k;
SELECT k % 2, max(swedish COLLATE "C") < max(plain COLLATE "sv-x-icu") FROM words GROUP BY 1;

-- types and scales of split aggregates
SELECT avg(amount), sum(amount), avg(payment_id), avg(payment_id::smallint), avg(amount / 3), sum(amount::money), avg(amount::real)::numeric(9,3), sum(amount::real), sum(payment_id::bigint * 1e12::bigint) FROM payments;
SELECT pg_typeof(sum(priority)), pg_typeof(avg(priority)), pg_typeof(count(*)), pg_typeof(sum(tenant_id)), pg_typeof(min(progress)), sum(task_id) / count(*), count(*) / 7 FROM tasks;
SELECT currency, avg(paid_at - '2024-01-01'), avg(paid_at::time), sum(DISTINCT amount), avg(DISTINCT amount), min(currency), max(paid_at) FROM payments GROUP BY 1;
SELECT bit_and(task_id), bit_or(task_id), bit_xor(task_id), every(cost > 0), bool_or(cost IS NULL), count(NULL), count(1), sum(1), avg(2), max('x') FROM tasks;
SELECT avg(cost) FILTER (WHERE false), sum(cost) FILTER (WHERE tenant_id = 7), count(*) FILTER (WHERE cost IS NULL) FROM tasks;
SELECT avg(x), sum(x), max(x) FROM (SELECT CASE payment_id WHEN 1 THEN 'NaN' WHEN 2 THEN 'Infinity' ELSE amount END AS x FROM payments) s;
SELECT avg(2147483647 + 0 * payment_id), avg(32767::smallint), avg(9223372036854775807) FROM payments;
SELECT count(DISTINCT tenant_id), count(DISTINCT (tenant_id, project_id)), sum(DISTINCT tenant_id), avg(DISTINCT tenant_id) FROM tasks;
SELECT count(DISTINCT priority), count(*) FROM tasks WHERE false;
SELECT count(DISTINCT priority), count(*), sum(cost) FROM tasks WHERE tenant_id > 100;

-- GROUP BY in its several spellings
SELECT priority + 1 AS p, count(*) FROM tasks GROUP BY p ORDER BY p DESC NULLS LAST;
SELECT priority + 1 AS priority, count(*) FROM tasks GROUP BY priority ORDER BY priority;
SELECT (priority % 2) * 10, t.priority % 2, count(*) FROM tasks t GROUP BY priority % 2;
SELECT count(*) FROM tasks GROUP BY state, priority IS NULL ORDER BY state, priority IS NULL;
SELECT 'x', NULL, 1, count(*) FROM tasks GROUP BY 1, 2, 3;
SELECT count(*) FROM tasks GROUP BY ();
SELECT DISTINCT count(*) FROM users GROUP BY user_id;
SELECT DISTINCT ON (state) state, priority, count(*) FROM tasks GROUP BY 1, 2 ORDER BY state, count(*) DESC, priority;
SELECT state, generate_series(1, 2), count(*) FROM tasks GROUP BY 1;
SELECT unnest(tags) AS tag, count(*) FROM tasks GROUP BY 1;
SELECT count(*) AS c1, sum(cost) AS c2 FROM tasks GROUP BY state ORDER BY c2 DESC;
SELECT state, sum(cost) FROM tasks GROUP BY state ORDER BY sum LIMIT 2 OFFSET 1;
SELECT state, (SELECT count(*) FROM plans WHERE tier < max(priority)) FROM tasks GROUP BY state;
SELECT date_trunc('month', created_at)::date AS month, count(*) FROM tasks GROUP BY date_trunc('month', created_at) ORDER BY month;
SELECT tenant_id, count(*) FROM tasks GROUP BY GROUPING SETS ((tenant_id), ());
SELECT tenant_id, state, count(*) FROM tasks GROUP BY tenant_id, ROLLUP (state);
SELECT state FROM tasks GROUP BY state HAVING count(*) > (SELECT count(*) * 3 FROM users);

-- a user's function named like an aggregate
CREATE FUNCTION sum(text) RETURNS text LANGUAGE sql IMMUTABLE RETURN 'sum of ' || $1;
CREATE FUNCTION longer(text, text) RETURNS text LANGUAGE sql IMMUTABLE RETURN CASE WHEN (length($1), $1) > (length($2), $2) THEN $1 ELSE $2 END;
CREATE AGGREGATE public.max(varchar) (SFUNC = longer, STYPE = text, INITCOND = '');
SELECT sum(name) FROM tenants;
SELECT sum(tenant_id), max(email) FROM users;

-- LIMIT and OFFSET
SELECT payment_id FROM payments ORDER BY 1 OFFSET 495;
SELECT payment_id FROM payments ORDER BY 1 LIMIT ALL OFFSET 497;
SELECT payment_id FROM payments ORDER BY 1 LIMIT 2.5 OFFSET '1';
SELECT payment_id FROM payments ORDER BY 1 LIMIT 9223372036854775807 OFFSET 498;
SELECT payment_id FROM payments ORDER BY 1 LIMIT 3 OFFSET NULL;
SELECT payment_id FROM payments ORDER BY 1 FETCH FIRST ROW ONLY;
SELECT payment_id FROM payments ORDER BY 1 OFFSET (1 + 1) ROWS FETCH NEXT (1 + 1) ROWS ONLY;
SELECT payment_id FROM payments ORDER BY 1 LIMIT (SELECT count(*) FROM plans);
SELECT payment_id FROM payments ORDER BY 1 USING > LIMIT 2;
SELECT 1 FROM payments LIMIT 3;
(SELECT payment_id FROM payments ORDER BY 1 LIMIT 5);
(SELECT payment_id FROM payments ORDER BY 1 LIMIT 5) UNION ALL (SELECT user_id FROM users ORDER BY 1 DESC LIMIT 2) ORDER BY 1 DESC OFFSET 1;
SELECT * FROM (SELECT payment_id FROM payments ORDER BY 1 LIMIT 20) s WHERE payment_id = 30;
SELECT amount AS payment_id FROM payments ORDER BY payment_id, payments.payment_id LIMIT 4;
SELECT DISTINCT tenant_id FROM tasks ORDER BY 1 DESC LIMIT 3 OFFSET 1;
SELECT generate_series(1, 3) AS g, payment_id FROM payments ORDER BY payment_id LIMIT 5;
TABLE tenants ORDER BY name LIMIT 2;
SELECT payment_id FROM payments LIMIT 0;
SELECT payment_id FROM payments ORDER BY 1 LIMIT 3 OFFSET -1;

-- windows that the key does not divide
SELECT tenant_id, row_number() OVER (ORDER BY tenant_id DESC) FROM tenants WHERE tenant_id IN (1, 2, 3);
SELECT * FROM (SELECT tenant_id, rank() OVER (ORDER BY name) FROM tenants) s WHERE tenant_id = 4;
SELECT tenant_id, count(*) OVER (PARTITION BY tenant_id), count(*) OVER () FROM projects WHERE project_id = 1;
SELECT tenant_id, sum(count(*)) OVER (w ORDER BY state) FROM tasks GROUP BY 1, state WINDOW w AS (PARTITION BY tenant_id);
SELECT tenant_id, sum(count(*)) OVER (ORDER BY tenant_id) FROM tasks GROUP BY 1;

-- volatile functions run as often as on one server
SELECT count(DISTINCT r) FROM (SELECT (SELECT random()) AS r FROM users) s;
SELECT count(DISTINCT r) FROM users, (SELECT random() AS r) s;
SELECT count(DISTINCT r) FROM users, random() r;
WITH s AS (SELECT random() AS r FROM plans) SELECT count(DISTINCT r) FROM users, s;
SELECT count(DISTINCT gen_random_uuid()) FROM users;
SELECT count(DISTINCT plan) FROM tenants, (SELECT plan AS chosen FROM plans ORDER BY random() LIMIT 1) s WHERE chosen IS NOT NULL;
SELECT count(DISTINCT statement_timestamp()), count(DISTINCT current_timestamp), count(DISTINCT localtime(2)), count(DISTINCT txid_current()), count(DISTINCT pg_backend_pid()) FROM users;
CREATE SEQUENCE counter;
SELECT nextval('counter'), name FROM tenants ORDER BY name LIMIT 3;
SELECT nextval('counter');

-- views
CREATE VIEW spend AS SELECT tenant_id, sum(cost) AS total, count(*) FROM open_tasks GROUP BY 1;
CREATE VIEW top_spenders (id, amount) AS SELECT tenant_id, total FROM spend ORDER BY total DESC NULLS LAST LIMIT 3;
CREATE VIEW everyone AS SELECT tenant_id, name FROM users UNION ALL SELECT tenant_id, body FROM notes;
SELECT * FROM spend WHERE tenant_id = 3;
SELECT * FROM top_spenders;
SELECT t, n.name FROM top_spenders t (who) JOIN tenants n ON n.tenant_id = t.who WHERE who = 1;
SELECT count(*) FROM everyone WHERE tenant_id = 1;
SELECT public.spend.total FROM public.spend WHERE count > 50;
WITH tasks AS (SELECT 1) SELECT count(*) FROM open_tasks, tasks;
SELECT n.tenant_id, s, to_json(s) FROM tenants n LEFT JOIN spend s USING (tenant_id);
TABLE spend;

-- parameters
PREPARE page (int, int) AS SELECT payment_id FROM payments ORDER BY amount, 1 LIMIT $1 OFFSET $2;
EXECUTE page (3, 2);
EXECUTE page (NULL, 497);
EXECUTE page (2, NULL);
PREPARE many (int[], numeric, text) AS SELECT tenant_id FROM tenants WHERE tenant_id = ANY ($1) OR tenant_id = $2 OR tenant_id = $3::int;
EXECUTE many ('{1,NULL,2}', 3.0, ' 4');
EXECUTE many ('{{5,6},{7,8}}', 3.5, NULL);
EXECUTE many (NULL, NULL, '9');
PREPARE listed (bigint[]) AS SELECT count(*), max(name) FROM tenants WHERE tenant_id = ANY ($1);
EXECUTE listed ('{}');
EXECUTE listed ('{3}');
EXECUTE listed ('[0:2]={1,2,3}');
PREPARE grouped (int, task_state[]) AS SELECT priority % $1, count(*) + $1 FROM tasks WHERE state = ANY ($2) GROUP BY 1 HAVING count(*) > $1;
EXECUTE grouped (2, '{todo,done}');
PREPARE put (numeric, text) AS INSERT INTO usage_daily VALUES ($1, $2::date), ($1 + 1, $2::date) RETURNING *;
EXECUTE put (2.5, '2024-01-01');
SELECT tenant_id FROM usage_daily WHERE tenant_id = 3;

-- subqueries that look like co-located ones
SELECT tenant_id FROM tenants n WHERE EXISTS (SELECT FROM tasks t WHERE t.tenant_id = n.tenant_id OR t.task_id = 999);
SELECT tenant_id FROM tenants WHERE tenant_id IN (SELECT tenant_id FROM tasks ORDER BY cost DESC NULLS LAST, tenant_id LIMIT 2);
SELECT tenant_id FROM tenants WHERE tenant_id IN (SELECT max(tenant_id) FROM tasks GROUP BY state);
SELECT tenant_id FROM tenants WHERE tenant_id IN (SELECT DISTINCT ON (project_id) tenant_id FROM projects ORDER BY project_id, budget, tenant_id);
SELECT tenant_id FROM tenants WHERE tenant_id IN (SELECT project_id FROM projects UNION SELECT 13);
SELECT tenant_id FROM tenants WHERE tenant_id = ALL (SELECT tenant_id FROM projects WHERE budget > 11000);
SELECT plan FROM plans pl WHERE NOT EXISTS (SELECT FROM tenants n WHERE n.plan = pl.plan);
SELECT plan FROM plans pl WHERE EXISTS (SELECT FROM tenants n WHERE n.plan = pl.plan);
SELECT tenant_id, ARRAY(SELECT user_id FROM users u WHERE u.tenant_id = n.tenant_id + 1 ORDER BY 1 LIMIT 2) FROM tenants n;
SELECT tenant_id, (SELECT count(*) FROM (SELECT tenant_id FROM projects LIMIT 1000) p WHERE p.tenant_id = n.tenant_id) FROM tenants n;
SELECT n.tenant_id, (SELECT count(*) FROM plans pl LEFT JOIN projects p ON p.tenant_id = n.tenant_id AND p.project_id = pl.tier) FROM tenants n;
WITH p AS (SELECT * FROM projects) SELECT count(*) FROM p a, p b WHERE a.tenant_id = 1 AND b.tenant_id = 2;
SELECT array_agg(payment_id) FROM (SELECT payment_id FROM payments WHERE payment_id < 9 ORDER BY amount) s;
SELECT count(*) FROM tenants NATURAL JOIN projects;

-- values that are awkward to move
SELECT ROW(tenant_id, name), (tenant_id, plan) FROM tenants ORDER BY tenant_id LIMIT 3;
SELECT s FROM (SELECT tenant_id, name FROM tenants) s ORDER BY s DESC LIMIT 3;
SELECT n, settings::json, ARRAY[[tenant_id, 1], [2, 3]], 'a'::name, 'a'::"char", B'101', point(1, 2), int4range(1, 3), '1 a'::tsvector, '\x00'::bytea, '<a/>'::xml, 'abc'::char(5) FROM tenants n ORDER BY tenant_id LIMIT 2;
SELECT 'text', NULL FROM tenants ORDER BY tenant_id LIMIT 2;
SELECT tenant_id, pg_sleep(0) FROM tenants ORDER BY tenant_id LIMIT 2;
SELECT (jsonb_each(settings)).* FROM tenants ORDER BY tenant_id, 1 LIMIT 3;
SELECT tenant_id, key FROM tenants, jsonb_each(settings) ORDER BY 1, 2 LIMIT 3;
SELECT pg_typeof(progress), pg_typeof(t), pg_typeof(email) FROM tasks t JOIN users u ON u.user_id = t.task_id LIMIT 1;
SELECT count(*) FROM tasks TABLESAMPLE BERNOULLI (100) JOIN payments ON payment_id = task_id;

-- DISTINCT aggregates side by side
SELECT tenant_id, count(DISTINCT tenant_id), count(DISTINCT priority) FROM tasks GROUP BY 1;
SELECT count(DISTINCT tenant_id) FILTER (WHERE priority = 1), count(DISTINCT priority) FROM tasks;
SELECT count(DISTINCT priority), max(cost), avg(cost), count(*) FROM tasks;
SELECT count(DISTINCT 1), sum(DISTINCT 2), count(DISTINCT 'a'::text) FROM tasks;
SELECT state, count(DISTINCT unnest) FROM tasks, unnest(tags) GROUP BY 1;

-- expressions over groups
SELECT 5, count(*) FROM tasks WHERE false GROUP BY 1;
SELECT count(*) FROM tasks GROUP BY priority + 1 HAVING priority + 1 > 3;
SELECT t.priority + 1, count(*) FROM tasks t GROUP BY priority + 1;
SELECT priority + 1 + 2, count(*) FROM tasks GROUP BY priority + 1;
SELECT 2 * priority + 1, count(*) FROM tasks GROUP BY 2 * priority;
SELECT -(priority), CASE WHEN priority > 2 THEN count(*) END FROM tasks GROUP BY priority;
SELECT sum(cost)::int, round(avg(cost), 2), sum(cost) * 2 ^ 2, -count(*), count(*)::text || 'x', ARRAY[min(cost), max(cost)] FROM tasks;
SELECT (max(tags))[1], (min(created_at) AT TIME ZONE 'UTC'), extract(year FROM max(created_at)) FROM tasks;
SELECT count(*) total, state s FROM tasks GROUP BY s ORDER BY total, s;
SELECT count(*) OVER (), state FROM tasks GROUP BY state;
SELECT state, rank() OVER w FROM tasks GROUP BY state WINDOW w AS (ORDER BY sum(cost));
SELECT sum(count(*)) FILTER (WHERE state > 'todo') OVER () FROM tasks GROUP BY state;
SELECT name, count(*) FROM users GROUP BY name ORDER BY name COLLATE "sv-x-icu";
SELECT name COLLATE "sv-x-icu" AS n, count(*) FROM users GROUP BY 1 ORDER BY 1;
SELECT (name COLLATE "sv-x-icu") || (name COLLATE "sv-x-icu") < 'b', count(*) FROM users GROUP BY name COLLATE "sv-x-icu";

-- grouped primary keys, rows and domains
SELECT u.name, count(*) FROM users u JOIN tasks t ON t.tenant_id = u.tenant_id AND t.assignee_id = u.user_id GROUP BY u.tenant_id, u.user_id ORDER BY 2 DESC, u.tenant_id, u.user_id LIMIT 5;
SELECT p.tier, count(*) FROM tenants n JOIN plans p USING (plan) GROUP BY p.plan;
SELECT p, count(*) FROM tenants n JOIN plans p USING (plan) GROUP BY p.plan;
SELECT n, count(*) FROM tenants n JOIN payments y USING (tenant_id) GROUP BY n.tenant_id;
SELECT to_jsonb(n), n.*, count(*) FROM tenants n JOIN users u USING (tenant_id) GROUP BY n.tenant_id;
SELECT n.settings::json ->> 'sso', count(*) FROM tenants n JOIN payments y USING (tenant_id) GROUP BY n.tenant_id;
SELECT u, count(*) FROM users u WHERE user_id = 1 GROUP BY u;
SELECT max(progress), pg_typeof(progress) FROM tasks GROUP BY progress ORDER BY progress LIMIT 1;
SELECT pg_typeof(progress) FROM tasks ORDER BY progress LIMIT 1;
SELECT ARRAY[progress], to_json(progress) FROM tasks GROUP BY progress ORDER BY progress LIMIT 2;
SELECT array_agg(progress ORDER BY progress) FROM (SELECT DISTINCT progress FROM tasks) s;
SELECT currency || '|', length(currency::bpchar), count(*) FROM payments GROUP BY currency;
SELECT amount, count(*) FROM payments WHERE amount < -4 GROUP BY 1;
SELECT sum(score), avg(score), sum(score::real) > 0, avg(score::real), max(score) FROM tasks;
SELECT avg(estimate), sum(estimate), avg(estimate * 1.3), avg(estimate + interval '1 month') FROM tasks GROUP BY project_id;
SELECT avg(cost / 7), avg(cost * 1e-25), avg(1e30 + cost), avg(task_id * 1000000000000) FROM tasks GROUP BY project_id;
SELECT avg(progress), sum(progress) FROM tasks;

-- DISTINCT and ORDER BY in their several spellings
SELECT DISTINCT ON (priority) priority FROM tasks;
SELECT DISTINCT ON (priority % 2) priority % 2 FROM tasks;
SELECT DISTINCT ON (tenant_id) tenant_id, task_id FROM tasks ORDER BY tenant_id, cost DESC, task_id LIMIT 4;
SELECT DISTINCT ON (1) state, task_id FROM tasks ORDER BY 1, cost DESC, task_id, tenant_id;
SELECT DISTINCT priority + 1 FROM tasks t ORDER BY t.priority + 1;
SELECT DISTINCT * FROM usage_daily;
SELECT DISTINCT tenant_id, count(*) OVER (PARTITION BY tenant_id) FROM tasks ORDER BY 2, 1 LIMIT 3;
SELECT tenant_id FROM tasks GROUP BY tenant_id ORDER BY count(*) DESC LIMIT 2;
SELECT tenant_id AS "from", 1 "order", name IS DISTINCT FROM 'x' FROM tenants ORDER BY 1 LIMIT 2;
SELECT substring(name FROM 2 FOR 3), trim(both 'a' FROM name) FROM tenants ORDER BY 1, 2 LIMIT 2;
SELECT name FROM tenants n, ROWS FROM (generate_series(1, 2)) g ORDER BY g, name LIMIT 2;
SELECT /* c */ name FROM /* FROM */ tenants ORDER BY /* x */ length(name) /* y */, 1 LIMIT 2 /* z */;
SELECT U&"name" FROM U&"tenants" ORDER BY U&"tenant_id" LIMIT 1;

-- aliases that rename or hide the key
SELECT a, b FROM tenants AS x (a, b) WHERE a IN (1, 2) ORDER BY b;
SELECT count(*) FROM tenants AS x (name, tenant_id) WHERE name = 3;
SELECT count(*) FROM users AS x (user_id, tenant_id) WHERE tenant_id = 3;
SELECT * FROM (tenants JOIN payments USING (tenant_id)) j WHERE j.payment_id = 3;
SELECT j.tenant_id FROM tenants JOIN projects USING (tenant_id) AS j WHERE j.tenant_id = 3;

-- key conditions that bound nothing
SELECT count(*) FROM tenants n WHERE n.tenant_id = 1 AND EXISTS (SELECT FROM payments WHERE name = n.name AND tenant_id = 2);
SELECT count(*) FROM tenants n WHERE EXISTS (SELECT FROM users u WHERE n.tenant_id = 2);
SELECT count(*) FROM tenants n WHERE NOT EXISTS (SELECT FROM users u WHERE n.tenant_id = 2 AND u.tenant_id = n.tenant_id);
SELECT count(*) FROM tenants n WHERE NOT (tenant_id IN (SELECT tenant_id FROM users WHERE tenant_id = 2));
SELECT count(*) FROM tenants n WHERE tenant_id IN (SELECT tenant_id FROM users GROUP BY ROLLUP (tenant_id) HAVING count(*) > 5);
SELECT count(*) FROM tenants n WHERE (tenant_id, 1) IN (SELECT n.tenant_id, user_id FROM users WHERE tenant_id = 2);
SELECT count(*) FROM tenants n JOIN (SELECT tenant_id FROM users GROUP BY CUBE (tenant_id)) s USING (tenant_id);
SELECT * FROM (SELECT tenant_id, count(*) FROM users WHERE tenant_id = 2 GROUP BY CUBE (tenant_id)) s LEFT JOIN tenants USING (tenant_id);
SELECT n.tenant_id, s.* FROM tenants n, LATERAL (SELECT n.tenant_id AS k, count(*) FROM users) s WHERE k = 3;
SELECT n.tenant_id, (SELECT sum(n.tenant_id)) FROM tenants n GROUP BY 1;
SELECT (SELECT sum(n.tenant_id)) FROM tenants n;
SELECT (SELECT sum(n.tenant_id) FROM plans LIMIT 1) FROM tenants n;
SELECT count(*) FROM plans p, LATERAL (SELECT * FROM users WHERE user_id = p.tier) u;
SELECT count(*) FROM plans p LEFT JOIN LATERAL (SELECT * FROM users WHERE user_id = p.tier) u ON true;
SELECT count(*) FROM users u, LATERAL (SELECT * FROM plans WHERE tier = u.user_id LIMIT 1) p;
SELECT count(*) FROM (SELECT tenant_id FROM users UNION SELECT tenant_id FROM tenants) s WHERE tenant_id = 13;
SELECT tenant_id FROM users WHERE tenant_id = 1 UNION SELECT 5;
SELECT tenant_id FROM users WHERE tenant_id IN (1, 2) AND user_id = 1 UNION ALL SELECT 5;
VALUES ((SELECT count(*) FROM users)), (2);
SELECT 1 WHERE EXISTS (SELECT FROM users);
SELECT FROM users WHERE user_id = 1;
SELECT FROM users WHERE user_id = 1 ORDER BY name LIMIT 3;
SELECT count(*) FROM users HAVING false;
SELECT 1 FROM users HAVING true;

-- CTEs that are unused, nested or recursive
WITH a AS (SELECT * FROM users) SELECT count(*), max(name) FROM a;
WITH a AS (SELECT * FROM users), unused AS (SELECT 1 / 0 FROM payments) SELECT count(*) FROM a;
WITH a AS (SELECT * FROM users) SELECT count(*) FROM plans WHERE tier IN (SELECT user_id FROM a);
WITH a AS (SELECT * FROM users) SELECT n.tenant_id, (SELECT count(*) FROM a WHERE a.tenant_id = n.tenant_id) FROM tenants n;
WITH a AS (SELECT * FROM users) SELECT n.tenant_id, (SELECT count(*) FROM a) FROM tenants n;
WITH RECURSIVE r (n) AS (SELECT 1::bigint UNION ALL SELECT n + 1 FROM r JOIN tenants ON tenant_id = n) SELECT max(n) FROM r;
WITH RECURSIVE r (n) AS (SELECT tenant_id FROM tenants WHERE tenant_id = 1 UNION ALL SELECT n + 1 FROM r WHERE n < 5) SELECT * FROM r JOIN tenants ON tenant_id = n;

-- keys given by expressions
SELECT count(*) FROM tasks WHERE tenant_id = 1 / (SELECT 1);
SELECT count(*) FROM tasks WHERE tenant_id = 9223372036854775808 OR tenant_id = -1 OR tenant_id = - -2;
SELECT count(*) FROM tasks WHERE tenant_id = current_setting('max_index_keys')::int - 30;
SELECT count(*) FROM tasks WHERE tenant_id = ANY (ARRAY[1, 1 + 1]) OR tenant_id = ANY (string_to_array('3,4', ',')::int[]);
SELECT count(*) FROM tasks WHERE ROW(tenant_id, task_id) = ROW(2, 3) OR (tenant_id, 1) <> (2, 1);
SELECT count(*) FROM tasks WHERE tenant_id NOT IN (1, 2);
SELECT count(*) FROM tasks WHERE tenant_id = ALL ('{}');
SELECT count(*) FROM tasks WHERE NULLIF(tenant_id, 1) IS NULL OR tenant_id IS DISTINCT FROM 2;

-- functions of the session, the catalogs and whole rows
SELECT age(created_at) = age(current_date, created_at), created_at < 'now', created_at < 'today'::date FROM tenants;
SELECT current_user, current_database(), current_schema, version() = version() FROM tenants LIMIT 1;
SELECT 'tenants'::regclass, 'task_state'::regtype, enum_range(state), to_regclass('users') FROM tasks LIMIT 1;
SELECT xmlagg(xmlelement(name a, tenant_id) ORDER BY tenant_id), json_object_agg(tenant_id, name ORDER BY name) FROM tenants;
SELECT t.* FROM tenants, json_to_record(settings::json) t (sso bool) ORDER BY 1 LIMIT 2;
SELECT x FROM tenants, xmltable('/a' PASSING '<a>1</a>' COLUMNS x int PATH '.') WHERE tenant_id < 3;
SELECT c.relname, count(*) FROM pg_class c, tenants WHERE c.relname = 'tasks' GROUP BY 1;
SELECT name(n) FROM tenants n WHERE tenant_id = 1;
SELECT email(u) FROM users u JOIN payments ON payment_id = user_id WHERE u.tenant_id = 1;
SELECT (u).email, (u.*).name FROM users u JOIN payments ON payment_id = user_id WHERE u.tenant_id = 1;
SELECT ROW(u.*), ROW(u.*)::text, u::text, u = u FROM users u WHERE user_id = 1;
SELECT count(*) FROM users a JOIN users b ON a = b;

-- a domain that forbids NULL is padded by an outer join
CREATE DOMAIN code AS text NOT NULL;
CREATE TABLE badges (tenant_id bigint, code code);
SELECT create_distributed_table('badges', 'tenant_id', colocate_with => 'tenants');
INSERT INTO badges VALUES (1, 'gold'), (2, 'gold');
SELECT code, pg_typeof(code), count(*) FROM tenants LEFT JOIN badges USING (tenant_id) GROUP BY code;
SELECT tenant_id, code FROM tenants LEFT JOIN badges USING (tenant_id) ORDER BY 1 LIMIT 4;

-- a setting that makes = NULL a test for NULL
SET LOCAL transform_null_equals = on;
SELECT count(*) FROM tenants n LEFT JOIN payments y USING (tenant_id) WHERE y.amount = NULL;
SELECT n.tenant_id FROM tenants n LEFT JOIN projects p USING (tenant_id) WHERE p.tenant_id = NULL;

-- a setting under which arrays do not read back as they are written
SET LOCAL array_nulls = off;
SELECT tags FROM tasks WHERE task_id < 30 ORDER BY tenant_id, task_id;
