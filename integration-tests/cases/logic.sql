-- declared function whose body reads a distributed table
CREATE FUNCTION budget_of(who bigint) RETURNS numeric LANGUAGE plpgsql STABLE AS $$ BEGIN RETURN (SELECT sum(budget) FROM projects WHERE tenant_id = who); END $$;
SELECT create_distributed_function('budget_of(bigint)', 'who');
SELECT budget_of(3);
SELECT tenant_id, budget_of(tenant_id) FROM tenants;

-- declared row triggers change the row and write an audit record
CREATE FUNCTION count_edit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.name := upper(NEW.name); INSERT INTO usage_daily AS u VALUES (NEW.tenant_id, '2024-01-01', 1) ON CONFLICT (tenant_id, day) DO UPDATE SET hits = u.hits + 1; RETURN NEW; END $$;
SELECT create_distributed_function('count_edit()');
CREATE TRIGGER count_edit BEFORE UPDATE ON projects FOR EACH ROW EXECUTE FUNCTION count_edit();
UPDATE projects SET name = name || '!' WHERE project_id < 3 RETURNING tenant_id, name;
SELECT * FROM usage_daily;
