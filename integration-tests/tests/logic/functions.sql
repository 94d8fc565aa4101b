CREATE TABLE rates (kind text PRIMARY KEY, fee numeric);
CREATE TABLE tenants (tenant bigint PRIMARY KEY, name text);
CREATE TABLE accounts (tenant bigint, id int, balance numeric CHECK (balance >= 0), PRIMARY KEY (tenant, id));
CREATE TABLE ledger (tenant bigint, id int, amount numeric, note text, at timestamptz DEFAULT now());
CREATE TABLE payments (payment int PRIMARY KEY, tenant bigint, amount numeric);
SELECT create_reference_table('rates'), create_distributed_table('payments', 'payment', shard_count => 3);
SELECT create_distributed_table(name, 'tenant') FROM unnest('{tenants,accounts,ledger}'::regclass[]) name;
INSERT INTO rates VALUES ('transfer', 1);
INSERT INTO tenants SELECT n, 'tenant ' || n FROM generate_series(1, 12) n;
INSERT INTO accounts SELECT t, id, 100 * t FROM generate_series(1, 12) t, generate_series(1, 3) id;
INSERT INTO payments SELECT n, n % 12, n FROM generate_series(1, 60) n;

-- Reading.
CREATE FUNCTION total(who bigint) RETURNS numeric LANGUAGE plpgsql STABLE AS $$ BEGIN
        RETURN (SELECT sum(balance) FROM accounts WHERE tenant = who);
    END $$;
SELECT total(3); -- refused
BEGIN;
SELECT create_distributed_function('total(bigint)', 'who', colocate_with => 'accounts');
SELECT total(3);
ROLLBACK;
SELECT total(3); -- refused
SELECT create_distributed_function('total(bigint)', '$1');
SELECT total(1);
SELECT total(2), total(who => 2) + 1;
SELECT * FROM public.total(1 + 2);
SELECT total(NULL);
SELECT total(4) * fee FROM rates;
PREPARE one (int) AS SELECT total($1);
EXECUTE one (5);
EXECUTE one (6);
SELECT tenant, total(tenant) FROM tenants;
SELECT name FROM tenants WHERE total(tenant) > 1000 ORDER BY total(tenant) DESC LIMIT 3;
SELECT sum(total(tenant)) FROM tenants;
UPDATE tenants SET name = total(tenant) WHERE tenant > 9 RETURNING *;
SELECT total(tenant + 1) FROM tenants; -- refused
SELECT total(max(tenant)) FROM tenants; -- refused
SELECT total(n) FROM generate_series(1, 12) n; -- refused
SELECT total(tenant) FROM payments; -- refused
SELECT total(1), total(2), total(3), total(4); -- refused

CREATE FUNCTION richest(bigint) RETURNS SETOF accounts LANGUAGE sql STABLE AS $$
        SELECT a.* FROM accounts a JOIN tenants t USING (tenant) WHERE t.tenant = $1 ORDER BY balance DESC, id LIMIT 2
    $$;
CREATE FUNCTION described(who bigint) RETURNS text LANGUAGE sql STABLE BEGIN ATOMIC
        SELECT t.name || count(a.id) || total(who) FROM tenants t LEFT JOIN accounts a ON a.tenant = t.tenant
        WHERE t.tenant = who GROUP BY t.tenant;
    END;
SELECT create_distributed_function('richest(bigint)', '$1'), create_distributed_function('described(bigint)', 'who');
SELECT * FROM richest(7);
SELECT r FROM tenants, richest(tenant) r;
SELECT described(8);
SELECT described(tenant) FROM tenants;

CREATE FUNCTION listed(tenant bigint) RETURNS TABLE (id int, balance numeric) LANGUAGE plpgsql AS $$ BEGIN
        RETURN QUERY SELECT a.id, a.balance FROM accounts a WHERE a.tenant = listed.tenant;
    END $$;
SELECT create_distributed_function('listed(bigint)', 'tenant');
SELECT * FROM listed(5);

-- It never sees a part of a table, and cannot catch the refusal.
CREATE FUNCTION reach(who bigint, how text) RETURNS numeric LANGUAGE plpgsql AS $$
    DECLARE n numeric := 0; other bigint; everyone bigint[] := ARRAY(SELECT generate_series(1, 12));
    BEGIN
        PERFORM FROM tenants WHERE tenant = who;
        FOREACH other IN ARRAY everyone LOOP
            CASE how
            WHEN 'all' THEN SELECT count(*) INTO n FROM accounts;
            WHEN 'each' THEN SELECT count(*) INTO n FROM ledger WHERE tenant = other;
            WHEN 'any' THEN SELECT count(*) INTO n FROM ledger WHERE tenant = ANY (everyone);
            WHEN 'own' THEN SELECT count(*) INTO n FROM accounts WHERE tenant = ANY (everyone[who:who]) AND tenant = who;
            WHEN 'or' THEN SELECT count(*) INTO n FROM accounts WHERE tenant = who OR id = 1;
            WHEN 'anti' THEN SELECT count(*) INTO n FROM accounts a WHERE tenant = who
                             AND NOT EXISTS (SELECT FROM ledger l WHERE l.tenant = other AND l.id = a.id);
            WHEN 'outer' THEN SELECT count(l.id) INTO n FROM accounts a LEFT JOIN ledger l ON l.tenant = other AND l.id = a.id
                              WHERE a.tenant = who;
            WHEN 'nested' THEN SELECT count(l.id) INTO n FROM rates
                               LEFT JOIN (SELECT * FROM ledger WHERE tenant = other) l ON l.amount = fee;
            WHEN 'dynamic' THEN EXECUTE 'SELECT count(*) FROM accounts' INTO n;
            WHEN 'apart' THEN SELECT sum(amount) INTO n FROM payments WHERE tenant = who;
            WHEN 'update' THEN UPDATE ledger SET amount = 0 WHERE tenant = other;
            WHEN 'delete' THEN DELETE FROM ledger WHERE id = 1;
            WHEN 'insert' THEN INSERT INTO ledger (tenant) VALUES (other);
            WHEN 'move' THEN UPDATE accounts SET tenant = other + 100 WHERE tenant = who AND id = other % 3 + 1;
            WHEN 'reference' THEN UPDATE rates SET fee = 2;
            END CASE;
        END LOOP;
        RETURN n;
    EXCEPTION WHEN OTHERS THEN RETURN -1;
    END $$;
SELECT create_distributed_function('reach(bigint, text)', 'who');
SELECT reach(2, 'own');
SELECT reach(2, 'all'); -- refused
SELECT reach(2, 'each'); -- refused
SELECT reach(2, 'any'); -- refused
SELECT reach(2, 'or'); -- refused
SELECT reach(2, 'anti'); -- refused
SELECT reach(2, 'outer'); -- refused
SELECT reach(2, 'nested'); -- refused
SELECT reach(2, 'dynamic'); -- refused
SELECT reach(2, 'apart'); -- refused
SELECT reach(2, 'update'); -- refused
SELECT reach(2, 'delete'); -- refused
SELECT reach(2, 'insert'); -- refused
SELECT reach(2, 'move'); -- refused
SELECT reach(2, 'reference'); -- refused

-- Procedures.
CREATE PROCEDURE transfer(who bigint, source int, target int, amount numeric, OUT remaining numeric)
    LANGUAGE plpgsql AS $$
    #variable_conflict use_column
    <<work>> DECLARE account accounts; entry record; locked CURSOR FOR SELECT * FROM accounts WHERE tenant = who FOR UPDATE;
    BEGIN
        FOR entry IN locked LOOP NULL; END LOOP;
        SELECT * INTO STRICT account FROM accounts WHERE (tenant, id) = (who, source) FOR UPDATE;
        IF NOT EXISTS (SELECT FROM public.accounts WHERE public.accounts.tenant = account.tenant AND id = target) THEN
            RAISE no_data_found;
        END IF;
        UPDATE accounts SET balance = balance - amount - fee FROM rates WHERE tenant = who AND id = source
        RETURNING balance INTO remaining;
        FOR entry IN UPDATE accounts SET balance = balance + amount WHERE tenant = who AND id = target RETURNING * LOOP
            INSERT INTO ledger (tenant, id, amount, note) VALUES (entry.tenant, entry.id, transfer.amount, total(who));
        END LOOP;
    END work $$;
CALL transfer(1, 1, 2, 10, NULL); -- refused
SELECT create_distributed_function('transfer(bigint, int, int, numeric)', 'who');
CALL transfer(1, 1, 2, 10, NULL);
CALL transfer(source => 1, who => 2, target => 3, amount => 10, remaining => NULL);
CALL transfer(3, 1, 9, 10, NULL); -- fails
CALL transfer(3, 1, 2, 1000, NULL); -- fails
BEGIN;
CALL transfer(4, 1, 2, 10, NULL);
CALL transfer(5, 1, 2, 10, NULL);
CALL transfer(6, 1, 2, 10, NULL);
SELECT tenant, id, amount, note, at = now() FROM ledger;
COMMIT;
CREATE PROCEDURE in_steps(who bigint) LANGUAGE plpgsql AS $$ DECLARE rest numeric; BEGIN
        CALL transfer(who, 1, 2, 1, rest); COMMIT;
        DELETE FROM accounts WHERE tenant = who; ROLLBACK;
    END $$;
SELECT create_distributed_function('in_steps(bigint)', 'who');
CALL in_steps(7);
CALL in_steps(8);
SELECT * FROM accounts;

-- Triggers.
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO ledger (tenant, id, amount, note)
        SELECT coalesce(NEW.tenant, OLD.tenant), coalesce(NEW.id, OLD.id), sum(balance) FILTER (WHERE id = NEW.id),
               concat_ws(' ', TG_OP, TG_TABLE_SCHEMA, TG_TABLE_NAME, TG_RELID::regclass)
        FROM accounts WHERE tenant IN (NEW.tenant, OLD.tenant);
        RETURN NULL;
    END $$;
CREATE TRIGGER audit AFTER INSERT OR UPDATE OR DELETE ON accounts FOR EACH ROW EXECUTE FUNCTION audit();
UPDATE accounts SET balance = balance + 1; -- refused
SELECT create_distributed_function('audit()');
UPDATE accounts SET balance = balance + 1 WHERE id < 3;
INSERT INTO accounts VALUES (1, 4, 0), (2, 4, 0), (3, 1, 0) ON CONFLICT (tenant, id) DO UPDATE SET balance = 50;
ALTER TABLE accounts ADD COLUMN extra int;
DELETE FROM accounts WHERE id = 4;
CALL transfer(9, 1, 2, 10, NULL);
ALTER TABLE accounts DISABLE TRIGGER audit;
UPDATE accounts SET extra = 1;
ALTER TABLE accounts ENABLE TRIGGER audit;
UPDATE accounts SET extra = 2 WHERE id = 3;
SELECT tenant, id, amount, note FROM ledger;
CREATE FUNCTION sign() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN NEW.name := TG_TABLE_SCHEMA || '.' || TG_RELID::regclass; RETURN NEW; END $$;
CREATE TRIGGER sign BEFORE UPDATE ON tenants FOR EACH ROW EXECUTE FUNCTION sign();
UPDATE tenants SET name = '' RETURNING *;
CREATE OR REPLACE FUNCTION sign() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.name := 'plain'; RETURN NEW; END $$;
UPDATE tenants SET name = '' RETURNING *;
CREATE TRIGGER whole AFTER UPDATE ON tenants REFERENCING NEW TABLE AS changed FOR EACH STATEMENT EXECUTE FUNCTION sign(); -- refused

-- Global indexes.
CREATE TABLE logins (tenant bigint, email text UNIQUE);
SELECT create_distributed_table('logins', 'tenant');
CREATE FUNCTION enrol(who bigint, address text) RETURNS void LANGUAGE sql AS 'INSERT INTO logins VALUES (who, address)';
SELECT create_distributed_function('enrol(bigint, text)', 'who');
SELECT enrol(1, 'a');
SELECT enrol(2, 'a'); -- fails
SELECT enrol(tenant, 'of ' || tenant) FROM tenants;
SELECT * FROM logins WHERE email = 'of 5';

-- The declaration follows the function and its tables.
CREATE OR REPLACE FUNCTION total(who bigint) RETURNS numeric LANGUAGE sql STABLE
    AS 'SELECT -sum(balance) FROM accounts WHERE tenant = who';
SELECT total(3), described(3);
SELECT tenant, described(tenant) FROM tenants;
CREATE SCHEMA other;
ALTER FUNCTION richest RENAME TO best;
ALTER FUNCTION best SET SCHEMA other;
SELECT id FROM other.best(7);
CREATE TABLE other.accounts (LIKE accounts);
SET search_path = other, public;
SELECT total(3); -- refused
RESET search_path;
CREATE FUNCTION later(who bigint) RETURNS bigint LANGUAGE sql SET search_path = other
    AS 'SELECT count(*) FROM accounts WHERE tenant = who';
SELECT create_distributed_function('later(bigint)', 'who');
INSERT INTO other.accounts SELECT * FROM accounts;
SELECT later(2);
SELECT create_distributed_table('other.accounts', 'tenant');
SELECT later(2);
SELECT later(tenant) FROM tenants;
DROP FUNCTION later;
CREATE FUNCTION later(who bigint) RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM other.accounts WHERE tenant = who';
SELECT later(2); -- refused

-- Privileges.
CREATE ROLE teller;
REVOKE EXECUTE ON FUNCTION total FROM PUBLIC;
SET ROLE teller;
SELECT total(2); -- fails
SELECT described(2); -- fails
RESET ROLE;
ALTER FUNCTION described SECURITY DEFINER;
SET ROLE teller;
SELECT described(2);
SELECT described(3);
RESET ROLE;
DROP FUNCTION audit CASCADE;
DROP SCHEMA other CASCADE;
DROP TABLE tenants, accounts, ledger CASCADE;
DROP ROLE teller;
