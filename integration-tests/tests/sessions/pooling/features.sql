-- Each paragraph runs in a session of its own. {shards} reads what each shard sees of the session.

-- A temporary table is filled from, joined with and copied to distributed tables.
CREATE TEMP TABLE scratch (k int PRIMARY KEY, note text, id serial);
INSERT INTO scratch SELECT k, 'row ' || k FROM t ORDER BY k;
SELECT scratch, t.n FROM scratch JOIN t USING (k) ORDER BY k;
UPDATE scratch SET note = scratch.note || t.n FROM t WHERE t.k = scratch.k;
DELETE FROM scratch USING t WHERE t.k = scratch.k AND t.k > 6;
BEGIN;
UPDATE t SET note = scratch.note FROM scratch WHERE scratch.k = t.k;
INSERT INTO t (k) SELECT k + 100 FROM scratch;
DELETE FROM t WHERE k IN (SELECT k FROM scratch WHERE id < 3);
MERGE INTO scratch USING t ON t.k = scratch.k WHEN NOT MATCHED THEN INSERT (k) VALUES (t.k);
SELECT k, t.note, scratch.note FROM t FULL JOIN scratch USING (k);
ROLLBACK;
CREATE TEMP VIEW few AS SELECT k FROM t WHERE k < 4;
SELECT * FROM few;
DISCARD TEMP;
SELECT * FROM scratch;

-- A temporary table hides a distributed one for as long as it lasts.
BEGIN; CREATE TEMP TABLE t (k int) ON COMMIT DROP; SELECT count(*) FROM t; COMMIT; SELECT count(*) FROM t;
BEGIN; CREATE TEMP TABLE t (k int); SELECT count(*) FROM t; ROLLBACK; SELECT count(*) FROM t;
CREATE TEMP TABLE brief (k int) ON COMMIT DELETE ROWS;
BEGIN; INSERT INTO brief SELECT k FROM t; UPDATE t SET n = 0; SELECT count(*) FROM brief JOIN t USING (k); COMMIT;
SELECT count(*) FROM brief;
CREATE TEMP TABLE t (k int);

-- Temporary functions and types.
CREATE FUNCTION pg_temp.twice(n int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT n * 2';
CREATE TYPE pg_temp.digit AS ENUM ('3', '2', '1');
SELECT sum(pg_temp.twice(k)) FROM t;
SELECT k::text::digit FROM t WHERE k IN (1, 2, 3) ORDER BY 1;

-- Advisory locks are the session's, wherever the rows come from.
SELECT pg_advisory_lock(k) FROM t WHERE k = 2;
SELECT pg_advisory_unlock_all();
SELECT count(*) FILTER (WHERE pg_try_advisory_lock(k)) FROM t;
BEGIN; SELECT pg_advisory_xact_lock(100); UPDATE t SET n = 0; COMMIT;
SELECT objid FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid();
SELECT pg_advisory_unlock(3), pg_advisory_unlock(100);
DISCARD ALL;
SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid();

-- A held cursor outlasts a commit in several groups, and no rollback.
BEGIN; DECLARE a CURSOR WITH HOLD FOR SELECT k FROM t ORDER BY k; ROLLBACK; FETCH a;
BEGIN;
UPDATE t SET n = 0 WHERE k = 2;
UPDATE t SET n = 0;
DECLARE a CURSOR WITH HOLD FOR SELECT k FROM t ORDER BY k;
DECLARE b CURSOR WITH HOLD FOR SELECT k FROM t WHERE k = 1;
DECLARE c CURSOR WITH HOLD FOR SELECT k FROM t WHERE k = 2;
SAVEPOINT s; DECLARE d CURSOR WITH HOLD FOR SELECT 1; ROLLBACK TO s;
DECLARE d CURSOR WITH HOLD FOR SELECT 2; RELEASE s; SAVEPOINT s; ROLLBACK TO s;
FETCH 2 FROM a;
COMMIT;
BEGIN; FETCH a; ROLLBACK; FETCH a; FETCH b; FETCH c; FETCH d;
DECLARE e CURSOR WITH HOLD FOR SELECT k FROM t WHERE k = 2;
SELECT name FROM pg_cursors WHERE is_holdable;
DISCARD ALL; FETCH a; FETCH e;

-- SET LOCAL ends with its transaction, and SET does not.
SET LOCAL TIME ZONE 'Europe/Oslo'; SET LOCAL app.tenant = 'a'; {shards};
BEGIN; SET app.tenant = 'b'; SET LOCAL app.tenant = 'c'; {shards}; SET TIME ZONE 'America/Lima'; {shards}; COMMIT; {shards};
BEGIN; {shards}; SET LOCAL ROLE reader; {shards}; SET app.tenant = 'd'; {shards}; COMMIT; {shards};
BEGIN; {shards}; SET LOCAL ROLE reader; {shards}; SET app.tenant = 'e'; {shards}; COMMIT; {shards};
BEGIN; SAVEPOINT s; SET LOCAL app.tenant = 'f'; SET TRANSACTION READ ONLY; RELEASE s; {shards}; UPDATE t SET n = 0; COMMIT;
{shards}; RESET ALL; {shards};

-- set_config, also in functions and by computed names.
BEGIN; SELECT set_config('role', 'reader', true), set_config('app.tenant', 'a', true); {shards}; COMMIT; {shards};
BEGIN; SELECT set_config('role', 'reader', true), set_config('app.tenant', 'b', false); {shards}; COMMIT; {shards};
SELECT set_config('app.tenant', k::text, false) FROM t WHERE k = 2; {shards};
CALL become_reader(); {shards};

-- A name that only a function reads, and one that only a later statement does.
SELECT assign('tenant', 'a', false), assign('region', 'b', false);
SELECT k, tenant() FROM t;
BEGIN; SELECT k, current_setting('app.region') FROM t; ROLLBACK;
BEGIN; SELECT assign('region', 'c', true); SELECT k, current_setting('app.region') FROM t; COMMIT;
SELECT k, current_setting('app.region') FROM t;

-- A trigger changes settings on a shard.
INSERT INTO watched VALUES (1); SELECT current_setting('app.lasting'), current_setting('app.brief');
INSERT INTO watched VALUES (2); SELECT current_setting('app.lasting'), current_setting('app.brief');
BEGIN; INSERT INTO watched VALUES (3); SELECT k, current_setting('app.lasting'), current_setting('app.brief') FROM t; COMMIT;
SELECT k, current_setting('app.lasting'), current_setting('app.brief') FROM t;
BEGIN; INSERT INTO watched VALUES (2); ROLLBACK; SELECT k, current_setting('app.lasting') FROM t;

-- SET ROLE and SET SESSION AUTHORIZATION.
SET ROLE reader; {shards}; UPDATE t SET n = 1; RESET ALL; {shards}; RESET ROLE; {shards};
SET SESSION AUTHORIZATION reader; {shards}; SET ROLE postgres; SHOW is_superuser; RESET SESSION AUTHORIZATION; {shards};
BEGIN; SET SESSION AUTHORIZATION reader; {shards}; ROLLBACK; {shards};
SET SESSION AUTHORIZATION reader; DISCARD ALL; {shards};
SET SESSION AUTHORIZATION reader; SET app.tenant = 'left behind'; {shards};

-- The other kinds of DISCARD.
PREPARE count_rows AS SELECT count(*) FROM t;
INSERT INTO events (k) VALUES (2);
DISCARD PLANS; EXECUTE count_rows; SELECT lastval();
DISCARD SEQUENCES; SELECT lastval(); SELECT currval('events_id_seq');
BEGIN; DISCARD ALL; ROLLBACK;
LISTEN a; DISCARD ALL; EXECUTE count_rows; SELECT * FROM pg_listening_channels();
LISTEN left_behind; PREPARE left_behind AS SELECT 1; INSERT INTO events (k) VALUES (2);

-- SET CONSTRAINTS reaches the shards of groups that join before and after it.
SET search_path = books, public;
SET CONSTRAINTS owner DEFERRED; SET CONSTRAINTS missing DEFERRED; SET CONSTRAINTS t_pkey DEFERRED;
SET CONSTRAINTS t_pkey IMMEDIATE; SET CONSTRAINTS public.owner IMMEDIATE; SET CONSTRAINTS nowhere.owner IMMEDIATE;
BEGIN; SET CONSTRAINTS owner DEFERRED; RESET search_path;
INSERT INTO books.lines SELECT k, 1 FROM generate_series(20, 27) k;
SAVEPOINT s; SET CONSTRAINTS books.owner IMMEDIATE; ROLLBACK TO s;
INSERT INTO t (k) SELECT generate_series(20, 27);
SET CONSTRAINTS books.owner, books.one_line IMMEDIATE;
INSERT INTO books.lines VALUES (22, 1);
ROLLBACK;
BEGIN ISOLATION LEVEL REPEATABLE READ; SET CONSTRAINTS books.owner DEFERRED; INSERT INTO books.lines VALUES (30, 1); COMMIT;
BEGIN; SAVEPOINT s; SET CONSTRAINTS ALL IMMEDIATE; SET CONSTRAINTS ALL DEFERRED;
INSERT INTO books.lines VALUES (30, 1); RELEASE s; UPDATE t SET n = 0; INSERT INTO t VALUES (30); ROLLBACK;
