-- The two servers' times differ, so each query compares times with one another.
CREATE TABLE stamped (k int PRIMARY KEY, made timestamptz DEFAULT now(), changed timestamptz, coarse timestamp, note text,
    CHECK (made <= CURRENT_TIMESTAMP));
CREATE TABLE local (k int, made timestamptz DEFAULT CURRENT_TIMESTAMP, changed timestamptz, coarse timestamp, note text);
CREATE TABLE shared (LIKE local INCLUDING DEFAULTS, CHECK (changed = now()));
SELECT create_distributed_table('stamped', 'k'), create_reference_table('shared');
CREATE FUNCTION moment(at timestamptz DEFAULT now()) RETURNS timestamptz LANGUAGE sql STABLE
    RETURN CASE WHEN at = transaction_timestamp() THEN at END;
CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE labelled record;
    BEGIN
        -- It isn't now() that a comment reads.
        SELECT CURRENT_TIMESTAMP, LOCALTIMESTAMP (5) INTO labelled;
        EXECUTE 'SELECT pg_catalog.now()' INTO NEW.changed;
        NEW.changed := CASE WHEN NEW.changed = labelled."current_timestamp" AND NEW.changed = moment() THEN NOW() END;
        NEW.coarse := labelled."localtimestamp";
        NEW.note := 'now() stays ' || $q$text$q$;
        RETURN NEW;
    END $$;
CREATE TRIGGER stamp BEFORE INSERT OR UPDATE ON stamped FOR EACH ROW EXECUTE FUNCTION stamp();
CREATE TRIGGER stamp BEFORE INSERT OR UPDATE ON local FOR EACH ROW EXECUTE FUNCTION stamp();
CREATE TRIGGER stamp BEFORE INSERT OR UPDATE ON shared FOR EACH ROW EXECUTE FUNCTION stamp();
SELECT pg_get_functiondef('stamp'::regproc), pg_get_functiondef('moment'::regproc);

INSERT INTO stamped (k) SELECT generate_series(1, 30);
SELECT count(DISTINCT changed), bool_and(made = changed AND coarse = changed::timestamp(5)), min(note), max(note) FROM stamped;
UPDATE stamped SET note = '' RETURNING k, changed = now();
UPDATE stamped SET note = '' WHERE k = 3 RETURNING k, changed = now();

-- Whichever group a transaction starts in.
CREATE FUNCTION add_local() RETURNS void LANGUAGE sql AS 'INSERT INTO local (k) VALUES (0)';
BEGIN;
UPDATE stamped SET note = '' WHERE k = 1;
UPDATE stamped SET note = '' WHERE k = 2;
SAVEPOINT s;
UPDATE stamped SET note = '' WHERE k = 3;
ROLLBACK TO s;
UPDATE stamped SET note = '' WHERE k IN (3, 4, 5, 6);
SELECT add_local();
INSERT INTO shared (k) VALUES (1);
SELECT count(*) FROM (SELECT changed FROM stamped UNION ALL SELECT made FROM local UNION ALL SELECT changed FROM shared) t
    WHERE changed = now();
COMMIT;
BEGIN;
SELECT now() > made FROM stamped WHERE k = 2;
SELECT now() > made FROM stamped WHERE k = 3;
DO $$ BEGIN INSERT INTO local (k, made) VALUES (1, now()); END $$;
SELECT made = now(), changed = now(), moment() = now() FROM local WHERE k = 1;
COMMIT;
BEGIN ISOLATION LEVEL SERIALIZABLE;
UPDATE stamped SET note = '' WHERE k = 2 RETURNING changed = now();
UPDATE stamped SET note = '' WHERE k = 2 RETURNING changed = now();
COMMIT;
BEGIN ISOLATION LEVEL REPEATABLE READ;
UPDATE stamped SET note = '' RETURNING k, changed = now();
COMMIT;

-- SQL that arrives as an argument.
CREATE FUNCTION time_of(query text) RETURNS timestamptz LANGUAGE plpgsql AS $$ DECLARE t timestamptz; BEGIN
    EXECUTE query INTO t; RETURN t; END $$;
UPDATE stamped SET note = '' RETURNING k, time_of('SELECT now()') = changed, time_of('SELECT CURRENT_TIMESTAMP') = changed;
SELECT time_of('SELECT now()') = now();
UPDATE stamped SET note = time_of('DO $$ BEGIN PERFORM now(); END $$; SELECT NULL'); -- refused

-- Policies and views.
CREATE ROLE timekeeper;
ALTER TABLE stamped ENABLE ROW LEVEL SECURITY;
CREATE POLICY fresh ON stamped USING (changed = now());
CREATE VIEW recent AS SELECT k, CURRENT_TIMESTAMP(3) AS at FROM stamped WHERE changed = now();
GRANT SELECT ON stamped, recent TO timekeeper;
BEGIN;
UPDATE stamped SET note = '' WHERE k <= 12;
SET LOCAL ROLE timekeeper;
SELECT count(*) FROM stamped;
SELECT k, at = CURRENT_TIMESTAMP(3) FROM recent;
COMMIT;

CREATE EXTENSION moddatetime;
CREATE TABLE modified (k int, at timestamptz);
SELECT create_distributed_table('modified', 'k');
CREATE TRIGGER touch BEFORE UPDATE ON modified FOR EACH ROW EXECUTE FUNCTION moddatetime(at);
INSERT INTO modified SELECT generate_series(1, 20);
UPDATE modified SET at = NULL RETURNING k, at = now();
