CREATE TABLE t (k int PRIMARY KEY, n int NOT NULL DEFAULT 0, note text);
SELECT create_distributed_table('t', 'k', shard_count => 4);
INSERT INTO t (k) SELECT generate_series(1, 8);
CREATE TABLE events (k int, id bigserial, other serial);
SELECT create_distributed_table('events', 'k', colocate_with => 't');
CREATE SCHEMA books;
CREATE TABLE books.lines (
    k int CONSTRAINT owner REFERENCES t DEFERRABLE,
    n int,
    CONSTRAINT one_line UNIQUE (k, n) DEFERRABLE INITIALLY DEFERRED
);
SELECT create_distributed_table('books.lines', 'k', colocate_with => 't');
CREATE ROLE reader;
GRANT SELECT ON t TO reader;
CREATE FUNCTION assign(name text, value text, is_local boolean) RETURNS void LANGUAGE plpgsql
    AS $$ BEGIN PERFORM set_config('app.' || name, value, is_local); END $$;
CREATE FUNCTION tenant() RETURNS text STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN current_setting('app.tenant', true); END $$;
CREATE PROCEDURE become_reader() LANGUAGE plpgsql AS $$ BEGIN SET ROLE reader; SET TIME ZONE 'Asia/Tokyo'; END $$;
CREATE TABLE watched (k int);
SELECT create_distributed_table('watched', 'k', colocate_with => 't');
CREATE FUNCTION remember() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM set_config('app.lasting', NEW.k::text, false), set_config('app.brief', NEW.k::text, true);
    RETURN NEW;
END $$;
CREATE TRIGGER remember AFTER INSERT ON watched FOR EACH ROW EXECUTE FUNCTION remember();
