CREATE TABLE kinds (kind text PRIMARY KEY, weight int);
CREATE TABLE projects (tenant int, project int, name text, PRIMARY KEY (tenant, project));
CREATE TABLE tasks (tenant int, task serial, project int DEFAULT 1, kind text, cost int, secret text,
    made timestamptz DEFAULT now(), PRIMARY KEY (tenant, task));
SELECT create_reference_table('kinds'), create_distributed_table('projects', 'tenant'), create_distributed_table('tasks', 'tenant');
INSERT INTO kinds VALUES ('bug', 1), ('idea', 2);
INSERT INTO projects SELECT t, p, 'project ' || p FROM generate_series(1, 9) t, generate_series(1, 2) p;
INSERT INTO tasks (tenant, task, project, kind, cost, secret)
    SELECT n % 9 + 1, -n, n % 2 + 1, (ARRAY['bug', 'idea'])[n % 2 + 1], n, 's' || n FROM generate_series(1, 60) n;

-- The owner's rights.
CREATE ROLE visitor;
CREATE VIEW cheap AS SELECT tenant, task, kind, cost, cost * 2 AS doubled FROM tasks WHERE cost < 30;
CREATE VIEW mine AS SELECT task, cost FROM tasks WHERE tenant = current_setting('app.tenant')::int;
CREATE VIEW costs AS SELECT p.tenant, p.name, sum(t.cost * k.weight) AS cost
    FROM projects p LEFT JOIN tasks t USING (tenant, project) LEFT JOIN kinds k USING (kind) GROUP BY p.tenant, p.project;
CREATE VIEW cheap_bugs AS SELECT * FROM cheap WHERE kind = 'bug';
CREATE VIEW totals AS SELECT kind, count(*) FROM tasks GROUP BY kind;
CREATE VIEW cheap_totals AS SELECT kind, count(*) FROM cheap GROUP BY kind;
CREATE VIEW invoked WITH (security_invoker) AS SELECT * FROM tasks;
GRANT SELECT ON cheap, mine, costs, totals, cheap_totals, invoked TO visitor;
GRANT SELECT (tenant, cost) ON cheap_bugs TO visitor;
SET app.tenant = 4;
SET ROLE visitor;
SELECT * FROM tasks; -- fails
SELECT * FROM invoked; -- fails
SELECT * FROM cheap;
SELECT * FROM cheap WHERE tenant = 3;
SELECT c, public.cheap.cost FROM cheap c JOIN public.cheap USING (tenant, task) ORDER BY 2 LIMIT 5;
SELECT kind, avg(doubled), count(DISTINCT tenant) FROM cheap GROUP BY 1;
SELECT a.task, b.task FROM cheap a JOIN cheap b ON a.cost = b.doubled;
SELECT * FROM mine;
SELECT count(*), max(mine.cost) FROM mine JOIN cheap USING (task) WHERE mine.task < 0;
SELECT * FROM costs;
SELECT *, rank() OVER (ORDER BY cost) FROM costs WHERE tenant IN (1, 2, 3);
SELECT tenant, cost FROM cheap_bugs;
SELECT kind FROM cheap_bugs; -- fails
SELECT * FROM cheap_totals;
SELECT * FROM totals; -- refused
UPDATE cheap SET cost = 0; -- fails
SELECT * FROM cheap WHERE tenant = 1 FOR UPDATE; -- fails
RESET ROLE;
GRANT INSERT, UPDATE, DELETE ON cheap, mine TO visitor;
GRANT USAGE ON SEQUENCE tasks_task_seq TO visitor;
SET ROLE visitor;
INSERT INTO cheap (tenant, kind, cost) VALUES (1, 'bug', 1), (2, 'bug', 2), (3, 'bug', 99) RETURNING *;
INSERT INTO cheap (tenant, task, cost) SELECT tenant + 1, task - 100, 5 FROM cheap WHERE cost < 4;
UPDATE cheap SET cost = cost + 1 WHERE kind = 'idea' RETURNING *;
UPDATE mine SET cost = cost + 1 RETURNING *;
DELETE FROM cheap WHERE cost = 5 RETURNING task;
DELETE FROM mine WHERE cost > 50;
SELECT * FROM cheap FOR UPDATE;
INSERT INTO mine VALUES (1, 1); -- refused
UPDATE cheap SET tenant = tenant + 1; -- refused
RESET ROLE;
SELECT tenant, task, project, kind, cost, secret, made IS NULL FROM tasks;

-- The copies follow the view, its privileges and its tables.
REVOKE SELECT ON mine FROM visitor;
CREATE OR REPLACE VIEW cheap AS SELECT tenant, task, kind, cost, cost * 3 AS doubled, project FROM tasks WHERE cost < 20;
ALTER TABLE tasks RENAME cost TO price;
ALTER TABLE tasks RENAME TO jobs;
ALTER VIEW cheap RENAME kind TO sort;
CREATE SCHEMA api;
GRANT USAGE ON SCHEMA api TO visitor;
ALTER VIEW costs SET SCHEMA api;
SET ROLE visitor;
SELECT * FROM mine; -- fails
SELECT * FROM cheap;
SELECT tenant, cost FROM cheap_bugs;
SELECT * FROM api.costs;
RESET ROLE;
DROP VIEW invoked;
ALTER TABLE jobs ALTER secret TYPE varchar(9);
DROP VIEW mine;
DROP VIEW cheap CASCADE;

-- Check options, defaults, barriers and upserts.
CREATE VIEW dear AS SELECT tenant, task, kind, price FROM jobs WHERE price > 40 WITH CHECK OPTION;
CREATE VIEW dear_bugs AS SELECT * FROM dear WHERE kind = 'bug' WITH LOCAL CHECK OPTION;
ALTER VIEW dear_bugs ALTER kind SET DEFAULT 'bug';
UPDATE dear SET price = 0; -- fails
UPDATE dear SET price = price + 1 RETURNING *;
INSERT INTO dear VALUES (1, 500, 'bug', 1); -- fails
INSERT INTO dear_bugs (tenant, task, price) VALUES (1, 500, 50), (2, 500, 50), (3, 500, 50) RETURNING *;
INSERT INTO dear_bugs VALUES (1, 501, 'idea', 50); -- fails
INSERT INTO dear_bugs VALUES (1, 501, DEFAULT, 5); -- fails
INSERT INTO dear AS d VALUES (1, 500, 'idea', 60), (4, 500, 'idea', 60)
    ON CONFLICT (tenant, task) DO UPDATE SET price = d.price + excluded.price RETURNING *;
INSERT INTO dear VALUES (2, 500, 'idea', 60) ON CONFLICT (tenant, task) DO UPDATE SET price = 0; -- fails
UPDATE dear d SET price = price + p.project FROM projects p WHERE p.tenant = d.tenant AND p.project = 2 RETURNING d.*;
CREATE VIEW guarded WITH (security_barrier) AS SELECT tenant, task, price FROM jobs WHERE price % 2 = 0;
UPDATE guarded SET price = price + 2 WHERE 1 / (1 - price % 2) > 0 RETURNING *;
SELECT count(*) FROM guarded WHERE 1 / (1 - price % 2) > 0;
CREATE VIEW heavy AS SELECT * FROM kinds WHERE weight > 1 WITH CHECK OPTION;
UPDATE heavy SET weight = 0; -- fails
INSERT INTO heavy VALUES ('idea', 5), ('chore', 3) ON CONFLICT (kind) DO UPDATE SET weight = excluded.weight;
SELECT DISTINCT tenant, kind, weight FROM jobs JOIN kinds USING (kind);

-- INSTEAD OF triggers.
CREATE VIEW named AS SELECT j.tenant, j.task, p.name, j.price FROM jobs j JOIN projects p USING (tenant, project);
CREATE FUNCTION write_named() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        DELETE FROM jobs WHERE tenant = OLD.tenant AND task = OLD.task;
        INSERT INTO jobs (tenant, task, project, price, secret)
        SELECT tenant, NEW.task, project, NEW.price, TG_TABLE_SCHEMA FROM projects WHERE tenant = NEW.tenant AND name = NEW.name;
        RETURN CASE WHEN FOUND THEN NEW ELSE OLD END;
    END $$;
CREATE TRIGGER write INSTEAD OF INSERT OR UPDATE OR DELETE ON named FOR EACH ROW EXECUTE FUNCTION write_named();
DELETE FROM named; -- refused
SELECT create_distributed_function('write_named()');
INSERT INTO named VALUES (1, 600, 'project 2', 1), (2, 600, 'project 1', 2), (3, 600, 'none', 3) RETURNING *;
UPDATE named SET name = 'project 2' WHERE price < 15 RETURNING *;
DELETE FROM named WHERE price > 55;
SELECT tenant, task, project, price, secret FROM jobs;
CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
CREATE TRIGGER once BEFORE DELETE ON named FOR EACH STATEMENT EXECUTE FUNCTION nothing();
DELETE FROM named; -- refused

-- A global index below a view.
CREATE UNIQUE INDEX ON projects (name) WHERE project > 2;
CREATE VIEW late AS SELECT * FROM projects WHERE project > 2 WITH CHECK OPTION;
INSERT INTO late VALUES (1, 3, 'a'), (2, 3, 'b');
INSERT INTO late VALUES (3, 3, 'a'); -- fails
UPDATE late SET name = 'b' WHERE tenant = 1; -- fails
INSERT INTO late VALUES (3, 3, 'a') ON CONFLICT DO NOTHING; -- refused
DROP TABLE jobs, projects CASCADE;
