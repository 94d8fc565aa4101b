CREATE TABLE orders (tenant int, id int, number bigint, PRIMARY KEY (tenant, id));
CREATE TABLE history (entry bigserial, line int GENERATED ALWAYS AS IDENTITY, tenant int, id int);
CREATE SEQUENCE numbers;
SELECT create_distributed_table('orders', 'tenant'), create_distributed_table('history', 'tenant');
CREATE FUNCTION numbered() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        NEW.number := nextval('numbers');
        RETURN NEW;
    EXCEPTION WHEN OTHERS THEN RETURN NULL;
    END $$;
CREATE TRIGGER numbered BEFORE INSERT ON orders FOR EACH ROW EXECUTE FUNCTION numbered();
CREATE FUNCTION recorded() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO history (tenant, id) VALUES (NEW.tenant, NEW.id);
        PERFORM pg_notify('orders', NEW.tenant || '/' || NEW.id);
        NOTIFY "Orders", 'it''s changed';
        RETURN NULL;
    END $$;
CREATE TRIGGER recorded AFTER INSERT OR UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION recorded();
CREATE FUNCTION place(who int) RETURNS bigint LANGUAGE sql
    AS 'INSERT INTO history (tenant, id) VALUES (who, 0) RETURNING entry';
SELECT create_distributed_function('recorded()'), create_distributed_function('place(int)', 'who');

-- One value for each statement leaves no gap.
INSERT INTO orders VALUES (1, 1) RETURNING *;
INSERT INTO orders VALUES (2, 1) RETURNING *;
BEGIN;
INSERT INTO orders VALUES (3, 1) RETURNING *;
INSERT INTO orders VALUES (4, 1) RETURNING *;
SELECT place(5);
SELECT place(6);
UPDATE orders SET id = 2 WHERE tenant = 3;
COMMIT;
SELECT * FROM history;
INSERT INTO orders SELECT n % 11, n + 10 FROM generate_series(1, 200) n;
UPDATE orders SET id = -id;
INSERT INTO orders VALUES (1, -1); -- fails
SELECT count(*), count(DISTINCT number) FROM orders;
SELECT count(*), count(DISTINCT entry), count(DISTINCT line) FROM history;

CREATE PROCEDURE forge(who int) LANGUAGE plpgsql AS 'BEGIN INSERT INTO history (tenant, line) VALUES (who, 0); END';
SELECT create_distributed_function('forge(int)', 'who');
CALL forge(1); -- fails

CREATE FUNCTION serialised() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_advisory_xact_lock(OLD.tenant); RETURN OLD; END';
CREATE TRIGGER serialised BEFORE DELETE ON history FOR EACH ROW EXECUTE FUNCTION serialised();
DELETE FROM history; -- refused
