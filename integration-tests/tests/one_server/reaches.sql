CREATE EXTENSION tablefunc;
CREATE TABLE orders (tenant int, id int, pg_type text DEFAULT 'column', PRIMARY KEY (tenant, id));
SELECT create_distributed_table('orders', 'tenant', shard_count => 4);
INSERT INTO orders SELECT n % 20, n FROM generate_series(1, 300) n;
ANALYZE orders;

-- SQL that arrives as an argument.
CREATE FUNCTION answer(query text) RETURNS text LANGUAGE plpgsql AS $$ DECLARE found text; BEGIN
    EXECUTE query INTO found; RETURN found; END $$;
CREATE FUNCTION each_way(query varchar) RETURNS SETOF name LANGUAGE plpgsql AS $$ DECLARE r record; c refcursor; n int; BEGIN
    RETURN QUERY EXECUTE query;
    <<again>> FOR r IN EXECUTE(query) LOOP RETURN NEXT r.relname; END LOOP;
    OPEN c FOR EXECUTE CASE WHEN true THEN query ELSE '' END -- a comment
        || ' AND $1' USING true;
    LOOP FETCH c INTO r; EXIT WHEN NOT FOUND; RETURN NEXT r.relname; END LOOP;
    EXECUTE string_agg(part, ' UNION ALL ') FROM unnest(ARRAY[query, query]) part;
    GET DIAGNOSTICS n = ROW_COUNT;
    RETURN NEXT concat(n, FOUND);
    END $$;
SELECT each_way('SELECT relname FROM pg_class WHERE relname = ''orders''');
SELECT answer(NULL); -- fails
SELECT answer(format('SELECT count(*) FROM %s WHERE relname = ''orders''', name)) FROM unnest(ARRAY[
    'pg_class', '"pg_class"', '"pg_catalog"."pg_class"', 'pg_catalog . PG_CLASS', 'ONLY pg_class', '(TABLE pg_class) c',
    '/* a /* nested '' */ comment */ pg_class', '(SELECT $a$ it''s $b$ -- $a$) a, pg_class', '(SELECT E''\'''' AS a$b$) a, pg_class',
    '(SELECT) a JOIN (SELECT) b ON CASE WHEN true THEN true END, pg_class', '(SELECT 1 AS "a""--") a, pg_class',
    '(SELECT pg_catalog.pg_class.relname FROM pg_catalog.pg_class) c',
    '(WITH pg_class AS (SELECT relname FROM pg_class UNION ALL SELECT ''orders'') SELECT * FROM pg_class) c',
    '(WITH RECURSIVE pg_class (relname) AS (SELECT ''orders'' UNION SELECT relname FROM pg_class) TABLE pg_class) c',
    '(WITH pg_class AS (SELECT) SELECT) a, pg_class']) name;
SELECT answer('SELECT count(*) FROM"pg_namespace"'), answer('SELECT pg_backend_pid()') = pg_backend_pid()::text;
SELECT answer('SELECT reltuples FROM pg_class WHERE relname = ''orders'''); -- refused
SELECT query_to_xml('SELECT relname FROM pg_class WHERE relname = ''orders''', true, false, '');
SELECT * FROM ts_stat('SELECT to_tsvector(relname) FROM pg_class WHERE relname = ''orders''');
SELECT ts_rewrite('a', 'SELECT ''a''::tsquery, count(*)::text::tsquery FROM pg_class WHERE relname = ''orders''');
SELECT * FROM crosstab('SELECT ''n''::text, 1, count(*) FROM pg_class WHERE relname = ''orders''', 1) AS (a text, n bigint);
CREATE VIEW crossed AS SELECT * FROM crosstab('SELECT ''n''::text, 1, count(*) FROM pg_class WHERE relname = ''orders''',
    'SELECT 1 FROM pg_class WHERE relname = ''orders''') AS (a text, n bigint);
SELECT n, answer('SELECT n FROM crossed'), pg_get_viewdef('crossed') FROM crossed;
SELECT answer($$SELECT query_to_xml('SELECT count(*) FROM pg_namespace', true, false, '')$$);
SELECT table_to_xml('pg_namespace', true, false, ''); -- refused
SELECT table_to_xml('crossed', true, false, '');

-- Users' views.
CREATE VIEW listed AS SELECT c.relname, c.reltuples, pg_relation_size(c.oid) > 0 AS has_rows, t.tablename
    FROM pg_class c JOIN pg_tables t ON t.tablename = c.relname WHERE relname = 'orders';
CREATE VIEW above WITH (security_barrier) AS SELECT relname, reltuples, has_rows FROM listed;
CREATE FUNCTION through_views() RETURNS SETOF above LANGUAGE sql AS 'TABLE above';
SELECT * FROM through_views();
TABLE above;
CREATE TEMP VIEW schemas AS SELECT nspname FROM pg_namespace WHERE nspname !~ '^pg_';
SELECT answer('SELECT count(*) FROM schemas');
SELECT pg_get_viewdef('listed'), pg_get_viewdef(ev_class, true), pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = 'listed'::regclass;
SELECT definition, view_definition FROM pg_views, information_schema.views WHERE viewname = 'listed' AND table_name = viewname;
SELECT refobjid::regclass FROM pg_depend JOIN pg_rewrite r ON r.oid = objid WHERE ev_class = 'listed'::regclass;
CREATE VIEW by_key AS SELECT relname FROM pg_class WHERE relname = 'orders' GROUP BY oid;
TABLE by_key;
DO $$ BEGIN PERFORM FROM by_key; END $$; -- refused
SELECT answer('SELECT count(*) FROM by_key'); -- refused
CREATE MATERIALIZED VIEW kept AS SELECT relname FROM pg_class WHERE relname = 'orders';
REFRESH MATERIALIZED VIEW kept;
TABLE kept;
DO $$ BEGIN REFRESH MATERIALIZED VIEW kept; END $$; -- refused
DO $$ BEGIN CREATE MATERIALIZED VIEW kept_too AS SELECT relname FROM listed; END $$;
TABLE kept_too;

-- What only looks like a catalog.
CREATE SCHEMA own;
CREATE TABLE own.pg_class AS SELECT 'own' AS relname, 2 AS pg_type;
CREATE TABLE "PG_CLASS" AS SELECT 'capitals' AS relname;
CREATE FUNCTION alike() RETURNS SETOF text LANGUAGE plpgsql AS $$ DECLARE show text := 'SELECT 1 FROM pg_class'; BEGIN
    EXECUTE show;
    show := show || $q$ it's FROM pg_class $q$;
    RETURN NEXT show;
    RETURN QUERY SELECT substring(relname FROM pg_type) FROM own.pg_class;
    RETURN QUERY SELECT a.relname FROM "PG_CLASS" a JOIN own.pg_class ON 2 = ANY (ARRAY[1, pg_type]);
    DELETE FROM "PG_CLASS" USING pg_namespace WHERE nspname = 'howdah';
    RETURN NEXT FOUND;
    END $$;
CREATE FUNCTION on_own_path() RETURNS text LANGUAGE sql SET search_path = own, pg_catalog AS 'SELECT relname FROM pg_class';
SELECT alike(), on_own_path();
SET search_path = own, pg_catalog, public;
SELECT answer('SELECT relname FROM pg_class');
RESET search_path;
SELECT answer($a$SELECT 1; DO $b$ BEGIN ASSERT NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'howdah'); END $b$;
    DO 'BEGIN ASSERT NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = ''howdah''); END'; SELECT 2$a$);

-- Other languages.
CREATE LANGUAGE other HANDLER plpgsql_call_handler INLINE plpgsql_inline_handler;
DO LANGUAGE other $$ BEGIN PERFORM FROM pg_class; END $$; -- refused
CREATE FUNCTION in_other() RETURNS bigint LANGUAGE other AS 'BEGIN RETURN (SELECT count(*) FROM pg_class); END'; -- refused
CREATE FUNCTION in_other() RETURNS bigint LANGUAGE other AS 'BEGIN RETURN (SELECT count(*) FROM listed); END';
SELECT in_other();

-- Changes to roles, however far from the statement.
CREATE FUNCTION run(code text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE code; END $$;
CREATE FUNCTION add_role() RETURNS void LANGUAGE sql AS 'CREATE ROLE far';
CREATE PROCEDURE commits(code text) LANGUAGE plpgsql AS $$ BEGIN COMMIT; PERFORM run(code); END $$;
CALL commits('CREATE ROLE far'); -- refused
CALL commits('SELECT add_role()'); -- refused
CALL commits('SELECT ''CREATE ROLE far''');
SELECT run('SELECT add_role()');
GRANT SELECT ON orders TO far;
DROP OWNED BY far;
SELECT run('DROP ROLE far');
CREATE PROCEDURE in_batches(INOUT n int) LANGUAGE plpgsql AS $$ BEGIN
    EXECUTE 'DELETE FROM own.pg_class WHERE false'; GET DIAGNOSTICS n = ROW_COUNT; COMMIT; END $$;
CALL in_batches(7);

-- The setting that stays on.
CREATE FUNCTION durability(name text) RETURNS text LANGUAGE plpgsql AS $$ DECLARE shown text; BEGIN
    SHOW synchronous_commit INTO shown;
    RETURN concat_ws(' ', shown, current_setting(name), current_setting('Synchronous_Commit'), answer('SHOW synchronous_commit')); END $$;
CREATE FUNCTION among_all() RETURNS text LANGUAGE plpgsql AS $$ DECLARE r record; BEGIN
    FOR r IN SHOW ALL LOOP IF r.name = 'synchronous_commit' THEN RETURN r.setting; END IF; END LOOP; END $$;
SET synchronous_commit = off;
SELECT durability('synchronous_commit'), among_all(), current_setting('synchronous_' || 'commit');
SELECT prosrc FROM pg_proc WHERE pronamespace = 'public'::regnamespace AND prolang <> 13;

-- A mode that is applied within a savepoint outlasts it.
ALTER TABLE orders ADD CONSTRAINT once UNIQUE (tenant, pg_type, id) DEFERRABLE, DROP CONSTRAINT orders_pkey;
BEGIN;
SET CONSTRAINTS once DEFERRED;
SAVEPOINT first;
SAVEPOINT second;
INSERT INTO orders VALUES (1, 1);
RELEASE second;
ROLLBACK TO first;
INSERT INTO orders VALUES (1, 1), (2, 2), (3, 3);
COMMIT; -- fails
BEGIN;
SAVEPOINT first;
SET CONSTRAINTS once DEFERRED;
ROLLBACK TO first;
INSERT INTO orders VALUES (1, 1); -- fails
ROLLBACK;

BEGIN;
UPDATE orders SET pg_type = 'locked';
SELECT locktype, relation::regclass, mode, granted FROM pg_locks WHERE pid = pg_backend_pid();
SELECT count(DISTINCT virtualtransaction) FROM pg_locks WHERE pid = pg_backend_pid();
COMMIT;
