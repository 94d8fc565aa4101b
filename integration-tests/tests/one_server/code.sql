CREATE TABLE events (k int PRIMARY KEY, note text, pid int, began timestamptz);
SELECT create_distributed_table('events', 'k');

-- A statement has one time and one process.
CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    NEW.began := statement_timestamp(); NEW.pid := pg_backend_pid(); RETURN NEW; END $$;
CREATE TRIGGER stamps BEFORE INSERT OR UPDATE ON events FOR EACH ROW EXECUTE FUNCTION stamp();
INSERT INTO events SELECT generate_series(1, 20) RETURNING began = statement_timestamp();
SELECT count(DISTINCT began), bool_and(pid = pg_backend_pid()) FROM events;
BEGIN;
UPDATE events SET note = 'first' WHERE k <= 10 RETURNING began = statement_timestamp(), began >= now();
UPDATE events SET note = 'second' WHERE k > 10 RETURNING began = statement_timestamp(), began > now();
COMMIT;
SELECT note, count(DISTINCT began) FROM events GROUP BY note;
CREATE PROCEDURE own_pid(INOUT pid int) LANGUAGE plpgsql AS $$ BEGIN COMMIT; pid := (pg_backend_pid() = pid)::int; END $$;
CALL own_pid(pg_backend_pid());
DO $$ BEGIN ASSERT pg_backend_pid() IN (SELECT pid FROM pg_stat_activity WHERE query LIKE 'DO %'); END $$;

-- Changes to roles that only dynamic SQL spells out.
CREATE FUNCTION run(code text) RETURNS text LANGUAGE plpgsql AS $$ BEGIN EXECUTE code; RETURN 'ran'; END $$;
CREATE PROCEDURE run_and_commit(code text) LANGUAGE plpgsql AS $$ BEGIN EXECUTE code; COMMIT; END $$;
UPDATE events SET note = run('CREATE ROLE unseen') WHERE k = 1; -- refused
UPDATE events SET note = run('CREATE ROLE unseen') WHERE k = 2; -- refused
CALL run_and_commit('CREATE ROLE unseen'); -- refused
CALL run_and_commit('SELECT 1');
SELECT prosrc FROM pg_proc WHERE proname = 'run_and_commit';
BEGIN;
CREATE ROLE unseen;
UPDATE events SET note = run('SELECT 1');
COMMIT;
DROP ROLE unseen;

-- Statements that code prepares.
DO $$ BEGIN EXECUTE 'PREPARE doubled (int) AS SELECT $1 * 2'; END $$;
EXECUTE doubled(4);
PREPARE doubled AS SELECT 1; -- fails
SELECT name, statement, parameter_types, from_sql FROM pg_prepared_statements;
SELECT run('DEALLOCATE doubled'), run('PREPARE doubled (int) AS SELECT k * 2 AS twice FROM events WHERE k = $1');
EXECUTE doubled(5);
DEALLOCATE doubled;
EXECUTE doubled(5); -- fails
SELECT run('PREPARE doubled AS SELECT 2');
DEALLOCATE ALL;
SELECT run('EXECUTE doubled'); -- fails
PREPARE outside AS SELECT 3;
SELECT run('EXECUTE outside'); -- refused

-- Settings.
CREATE FUNCTION remember(key text, value text) RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.' || key, value, false) $$;
SELECT remember('first', 'a'), set_config('app.' || 'second', 'b', false);
UPDATE events SET note = current_setting('app.' || 'first') || current_setting('app.' || 'second') RETURNING note;
SET synchronous_commit = off;
SHOW synchronous_commit;
SELECT current_setting('synchronous_commit'), setting FROM pg_settings WHERE name = 'synchronous_commit';
BEGIN;
SET LOCAL synchronous_commit = 'LOCAL';
SHOW synchronous_commit;
COMMIT;
SHOW synchronous_commit;
RESET synchronous_commit;
SHOW synchronous_commit;

-- A shard that is added later has the generated columns of the others.
CREATE TABLE log (twice int GENERATED ALWAYS AS (n * 2) STORED, n int, filler text);
SELECT create_distributed_table('log', 'n', 'append');
SET howdah.max_shard_size = '64kB';
INSERT INTO log (n, filler) SELECT n, repeat('x', 500) FROM generate_series(1, 200) n;
INSERT INTO log (n, filler) SELECT n, repeat('x', 500) FROM generate_series(1, 200) n;
INSERT INTO log (n, filler) SELECT n, repeat('x', 500) FROM generate_series(1, 200) n;
SELECT sum(twice) FROM log;

-- SET CONSTRAINTS takes no snapshot, so the isolation level can still change.
ALTER TABLE events ADD CONSTRAINT one_note UNIQUE (k, note) DEFERRABLE;
ALTER TABLE events DROP CONSTRAINT events_pkey;
BEGIN;
SET LOCAL work_mem = '8MB';
SET CONSTRAINTS one_note DEFERRED;
SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;
INSERT INTO events SELECT k, note FROM events;
COMMIT; -- fails

-- A procedure that commits on a shard.
CREATE PROCEDURE mark(who int) LANGUAGE plpgsql AS $$ BEGIN
    COMMIT; UPDATE events SET note = 'marked' WHERE k = who; END $$;
SELECT create_distributed_function('mark(int)', 'who');
CREATE PROCEDURE marks_late(who int) LANGUAGE plpgsql AS $$ BEGIN
    COMMIT; EXECUTE 'SELECT 1'; UPDATE events SET note = 'late' WHERE k = who; END $$;
SELECT create_distributed_function('marks_late(int)', 'who');
CALL marks_late(1);
CALL marks_late(2);
CALL marks_late(3);
SELECT k, pid = pg_backend_pid() FROM events WHERE note = 'late';
CALL mark(1);
CALL mark(2);
CALL mark(3);
SELECT k, pid = pg_backend_pid() FROM events WHERE note = 'marked';
