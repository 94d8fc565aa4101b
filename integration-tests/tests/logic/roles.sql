-- A role that some group lacked could not read every shard.
CREATE TABLE t (k int PRIMARY KEY);
SELECT create_distributed_table('t', 'k');
INSERT INTO t SELECT generate_series(1, 30);
CREATE ROLE readers;
GRANT SELECT ON t TO readers;
CREATE FUNCTION onboard(who text) RETURNS text LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN
        EXECUTE format('CREATE ROLE %I', who);
        EXECUTE format('GRANT SELECT ON t TO %I', who);
        RETURN who;
    END $$;
CREATE FUNCTION run(command text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE command; END';
CREATE PROCEDURE dismiss() LANGUAGE plpgsql AS 'BEGIN REVOKE readers FROM bob; END';
SELECT onboard('ann');
SET ROLE ann;
SELECT count(*) FROM t;
RESET ROLE;
SELECT run('CREATE ROLE bob IN ROLE readers');
SET ROLE bob;
SELECT count(*) FROM t;
RESET ROLE;
CALL dismiss();
SET ROLE bob;
SELECT * FROM t WHERE k = 1; -- fails
SELECT * FROM t WHERE k = 2; -- fails
SELECT * FROM t WHERE k = 3; -- fails
RESET ROLE;
BEGIN;
SELECT onboard('cat');
ROLLBACK;
SELECT run('DROP ROLE bob');
CREATE ROLE bob;
CREATE ROLE cat;

CREATE TABLE accounts (name text);
CREATE FUNCTION add_account() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        EXECUTE format('CREATE ROLE %I IN ROLE readers', 'user_' || to_jsonb(NEW)::text);
        RETURN NEW;
    END $$;
CREATE TRIGGER add_account AFTER INSERT ON accounts FOR EACH ROW EXECUTE FUNCTION add_account();
INSERT INTO accounts VALUES ('dan');
SET ROLE "user_{""name"": ""dan""}";
SELECT count(*) FROM t;
RESET ROLE;
CREATE TRIGGER add_account AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION add_account();
INSERT INTO t VALUES (31); -- refused
CREATE PROCEDURE hire() LANGUAGE plpgsql AS 'BEGIN CREATE ROLE eve; COMMIT; END';
CALL hire(); -- refused
SELECT run('ALTER ROLE ann RENAME TO anna'); -- refused
