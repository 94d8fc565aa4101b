CREATE TABLE plans (plan text PRIMARY KEY);
CREATE TABLE tenants (tenant int PRIMARY KEY, plan text REFERENCES plans, email text UNIQUE, pg_type text);
CREATE TABLE orders (tenant int REFERENCES tenants, id int, total int CHECK (total > 0), PRIMARY KEY (tenant, id));
SELECT create_reference_table('plans'), create_distributed_table('tenants', 'tenant'), create_distributed_table('orders', 'tenant');
INSERT INTO tenants SELECT generate_series(1, 20);
INSERT INTO orders SELECT n % 20 + 1, n, n FROM generate_series(1, 3000) n;
ANALYZE;
CREATE TABLE found (what text);

-- What migrations do.
DO $$ DECLARE r record; BEGIN
    FOR r IN SELECT relname FROM pg_class WHERE relkind = 'r' AND relname IN ('tenants', 'orders') LOOP
        EXECUTE format('ALTER TABLE %I ADD seen boolean', r.relname);
    END LOOP;
    FOR r IN SELECT k.conname, c.oid::regclass AS name FROM pg_catalog.pg_constraint AS k, /* both */ PG_CLASS c
             WHERE c.oid = k.conrelid AND contype = 'c' AND relname = 'orders' LOOP
        EXECUTE format('ALTER TABLE %s DROP CONSTRAINT %I', r.name, r.conname);
    END LOOP;
    END $$;
DO $$ DECLARE n int; pg_type text := 'a variable'; BEGIN
    INSERT INTO found SELECT nspname FROM pg_namespace WHERE nspname !~ '^pg_';
    INSERT INTO found SELECT tgrelid::regclass FROM ("pg_trigger" JOIN pg_class ON pg_class.oid = tgrelid) WHERE relhastriggers;
    INSERT INTO found SELECT relname FROM pg_stat_user_tables;
    INSERT INTO found SELECT indexrelid::regclass FROM generate_series(1, 1), pg_index WHERE indexrelid >= 16384
        AND indrelid IN (SELECT oid FROM pg_class WHERE relkind = 'r');
    INSERT INTO found SELECT concat(1, pg_type, 'pg_class'::regclass::oid) WHERE 'x' IS DISTINCT FROM pg_type;
    INSERT INTO found VALUES ('SELECT FROM pg_class'), ($text$ taken from pg_class $text$);
    EXECUTE 'SELECT count(*) FROM pg_attribute WHERE attname = ''total'' AND ''from pg_class'' ~ ''m pg''' INTO n;
    INSERT INTO found VALUES (n);
    EXECUTE $q$SELECT count(*) FROM pg_class WHERE relname = $1$q$ INTO n USING 'orders';
    INSERT INTO found VALUES (n);
    CREATE TEMP TABLE listed AS SELECT relname FROM pg_class WHERE relname = 'orders';
    CREATE VIEW listing AS SELECT relname FROM pg_class WHERE relname = 'orders';
    EXECUTE 'CREATE VIEW listing_too AS ' || 'SELECT relname FROM pg_class';
    END $$;
TABLE found;
TABLE listed;
TABLE listing;
SELECT pg_get_viewdef('listing'), pg_get_viewdef('listing_too');
DO $$ DECLARE query text := 'SELECT relname FROM pg_class'; BEGIN EXECUTE 'CREATE VIEW apart AS ' || query; END $$;
SELECT pg_get_viewdef('apart');
DO $$ BEGIN PERFORM xmin FROM pg_class; END $$; -- refused
DO $$ BEGIN PERFORM relname FROM pg_class GROUP BY oid; END $$; -- refused
DO $$ BEGIN PERFORM missing FROM pg_class; END $$; -- fails

-- Functions, which still read as they were written.
CREATE FUNCTION in_plpgsql(name) RETURNS bigint LANGUAGE plpgsql AS $$ BEGIN
    RETURN (SELECT count(*) FROM Pg_Catalog.pg_class WHERE relname = $1); END $$;
CREATE FUNCTION in_sql(name) RETURNS bigint LANGUAGE sql STABLE AS 'SELECT count(*) FROM pg_class WHERE relname = $1';
CREATE FUNCTION in_tree(name) RETURNS bigint BEGIN ATOMIC
    SELECT count(*) FROM pg_class c JOIN pg_namespace ON pg_namespace.oid = c.relnamespace
    WHERE relname = $1 AND pg_total_relation_size(c.oid) > 0; END;
CREATE FUNCTION in_figures(regclass, OUT rows real, OUT is_large boolean, OUT has_statistics boolean) LANGUAGE plpgsql AS $$ BEGIN
    SELECT reltuples, pg_relation_size(oid, 'main') > 100000 AND pg_database_size(current_database()) > 0
    INTO rows, is_large FROM pg_class WHERE oid = $1;
    has_statistics := EXISTS (SELECT FROM pg_stats WHERE tablename = $1::text); END $$;
CREATE FUNCTION pg_temp.for_now() RETURNS bigint LANGUAGE sql AS $$ SELECT count(*) FROM pg_class WHERE relname = 'orders' $$;
SELECT in_plpgsql('orders'), in_sql('orders'), in_tree('orders'), pg_temp.for_now();
SELECT * FROM in_figures('orders');
DO $$ BEGIN ASSERT (in_figures('orders')).is_large AND pg_table_size('orders') > 100000; END $$;
SELECT prosrc, pg_get_functiondef(oid), pg_get_function_sqlbody(oid) FROM pg_proc WHERE proname LIKE 'in\_%' AND oid >= 16384;
SELECT routine_definition FROM information_schema.routines WHERE routine_schema = 'public';
DO $$ BEGIN EXECUTE replace(pg_get_functiondef('in_sql'::regproc), 'in_sql', 'in_copy'); END $$;
SELECT in_copy('orders'), pg_get_functiondef('in_copy'::regproc);
CREATE PROCEDURE measure(name text) LANGUAGE plpgsql AS $$ BEGIN COMMIT; PERFORM pg_table_size(name); END $$;
CALL measure('found');
CALL measure('orders'); -- refused

CREATE FUNCTION count_tables() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    NEW.total := (SELECT count(*) FROM pg_class WHERE relname = TG_TABLE_NAME); RETURN NEW; END $$;
CREATE TRIGGER counts BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION count_tables();
UPDATE orders SET total = 0 WHERE id <= 20 RETURNING total;

SELECT attname, histogram_bounds IS NULL FROM pg_stats WHERE tablename = 'orders';
SELECT bounds[1] < 100, bounds[cardinality(bounds) / 2 + 1] BETWEEN 1300 AND 1700, bounds[cardinality(bounds)] > 2900
    FROM pg_stats, CAST(histogram_bounds::text AS int[]) bounds WHERE tablename = 'orders' AND attname = 'id';
