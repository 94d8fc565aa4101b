-- Rows that an UPDATE of the shard key takes out of their shard.
--
-- PostgreSQL lets a concurrent writer pass over such a row as deleted. So each departure is recorded, and a statement
-- that writes or locks many shards ends by looking for one that committed after its snapshot was taken.

CREATE TABLE howdah.departures (
    -- That of the shell.
    row_type oid NOT NULL,
    shard oid NOT NULL,
    rows tid[] NOT NULL,
    made_by xid8 NOT NULL
);
CREATE INDEX ON howdah.departures (row_type, made_by);
GRANT SELECT, INSERT ON howdah.departures TO PUBLIC;
ALTER TABLE howdah.departures ENABLE ROW LEVEL SECURITY;
CREATE POLICY readers ON howdah.departures FOR SELECT USING (true);
CREATE POLICY movers ON howdah.departures FOR INSERT
WITH CHECK (has_table_privilege(shard, 'DELETE') AND made_by = pg_current_xact_id()
            AND EXISTS (SELECT FROM howdah.shards s JOIN pg_class c ON c.oid = s.relation
                        WHERE s.shard = departures.shard AND c.reltype = row_type));

-- Every running statement sees these, so none will look for them.
CREATE FUNCTION howdah.forget_departures() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    horizon int;
BEGIN
    PERFORM pg_stat_clear_snapshot();
    horizon := (SELECT max(age(backend_xmin)) FROM pg_stat_get_activity(NULL));
    DELETE FROM howdah.departures WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM howdah.departures WHERE age(made_by::xid) > horizon FOR UPDATE SKIP LOCKED));
END $$;

-- Deleting a row must have the effect on its children that changing its key would have.
CREATE FUNCTION howdah.check_children(shard regclass, leaving tid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    c pg_constraint;
    has_children boolean;
BEGIN
    FOR c IN
        SELECT * FROM pg_constraint
        WHERE oid = ANY (ARRAY(SELECT tgconstraint FROM pg_trigger WHERE tgrelid = shard)) AND confrelid = shard
          AND NOT (confupdtype = confdeltype AND confupdtype IN ('a', 'r'))
    LOOP
        has_children := NULL;
        IF has_table_privilege(c.conrelid, 'SELECT') AND NOT row_security_active(c.conrelid) THEN
            EXECUTE (SELECT format('SELECT EXISTS (SELECT FROM %s parent JOIN %s child ON %s WHERE parent.ctid = ANY ($1))',
                                   shard, c.conrelid::regclass,
                                   string_agg(format('%s OPERATOR(%s.%s) %s',
                                                     howdah.column_list(shard, ARRAY[theirs], 'parent.%I'),
                                                     o.oprnamespace::regnamespace, o.oprname,
                                                     howdah.column_list(c.conrelid, ARRAY[ours], 'child.%I')), ' AND '))
                     FROM unnest(c.confkey, c.conkey, c.conpfeqop) pair (theirs, ours, operator)
                     JOIN pg_operator o ON o.oid = operator)
            INTO has_children USING leaving;
        END IF;
        IF has_children AND c.confupdtype IN ('a', 'r') AND NOT c.condeferrable AND c.conrelid <> shard THEN
            RAISE foreign_key_violation USING CONSTRAINT = c.conname, TABLE = howdah.name_of(c.conrelid), MESSAGE = format(
                'update or delete on table "%s" violates foreign key constraint "%s" on table "%s"',
                howdah.name_of(shard), c.conname, howdah.name_of(c.conrelid));
        ELSIF has_children IS NOT false THEN
            PERFORM howdah.refuse(
                format('a row of table "%s" cannot move to another shard while foreign key "%s" may refer to it',
                       howdah.name_of(shard), c.conname),
                'Insert the new row, move the rows that refer to the old one, and then delete that.');
        END IF;
    END LOOP;
END $$;

-- Deletes rows that the caller has locked, and returns the record of their departure.
CREATE FUNCTION howdah.take_rows(shard_schema name, table_name name, leaving tid[]) RETURNS SETOF howdah.departures
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source regclass := format('%I.%I', shard_schema, table_name);
    obstacle text;
BEGIN
    IF leaving = '{}' THEN
        RETURN;
    END IF;
    obstacle := CASE
        WHEN NOT (has_table_privilege(source, 'DELETE') AND has_table_privilege(source, 'INSERT'))
            THEN 'without the privileges to delete and insert it'
        WHEN row_security_active(source) THEN 'under row-level security'
        WHEN EXISTS (SELECT FROM pg_trigger WHERE tgrelid = source AND NOT tgisinternal AND tgenabled <> 'D'
                                              AND NOT howdah.is_own_function(tgfoid)) THEN 'while the table has triggers' END;
    IF obstacle IS NOT NULL THEN
        PERFORM howdah.refuse(format('a row of table "%s" cannot move to another shard %s', table_name, obstacle),
                              'Delete the row and insert it with the new key, in one transaction.');
    END IF;
    -- This lock keeps new children away.
    EXECUTE format('SELECT FROM %s WHERE ctid = ANY ($1) FOR UPDATE', source) USING leaving;
    PERFORM howdah.check_children(source, leaving);
    EXECUTE format('DELETE FROM %s WHERE ctid = ANY ($1)', source) USING leaving;
    IF NOT howdah.has_fixed_snapshot() THEN
        PERFORM howdah.forget_departures();
    END IF;
    RETURN QUERY SELECT c.reltype, s.shard, leaving, pg_current_xact_id()
                 FROM howdah.shards s JOIN pg_class c ON c.oid = s.relation WHERE s.shard = source;
    RETURN QUERY SELECT * FROM howdah.ancestral_departures(source);
END $$;

CREATE FUNCTION howdah.fail_on_moved_row() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE serialization_failure
        USING MESSAGE = 'could not serialize access due to a concurrent update of a row''s shard key';
END $$;

-- Being volatile, it sees what has committed since `seen`.
CREATE FUNCTION howdah.departures_since(wanted oid, seen pg_snapshot) RETURNS howdah.departures[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT d FROM howdah.departures d
                 WHERE row_type = wanted AND made_by >= pg_catalog.pg_snapshot_xmin(seen)
                   AND NOT pg_catalog.pg_visible_in_snapshot(made_by, seen)
                   AND made_by IS DISTINCT FROM pg_catalog.pg_current_xact_id_if_assigned());
END $$;

-- The rows of a table that have left this group's shards since the calling statement began, as that statement saw them.
-- `since` is the snapshot that it has retained from an earlier step, if it has.
-- It runs at the end of every write to many shards, so it has no SET clause. It has only the caller's rights.
CREATE FUNCTION howdah.moved_rows(sample anyelement, since pg_snapshot DEFAULT NULL) RETURNS SETOF anyelement
LANGUAGE plpgsql STABLE AS $$
DECLARE
    departure howdah.departures;
    seen bigint;
BEGIN
    -- PostgreSQL itself fails a transaction with a fixed snapshot that meets a deleted row.
    IF howdah.has_fixed_snapshot() THEN
        RETURN;
    END IF;
    FOREACH departure IN ARRAY howdah.departures_since(pg_catalog.pg_typeof(sample),
                                                       coalesce(since, pg_catalog.pg_current_snapshot()))
    LOOP
        seen := 0;
        IF pg_catalog.has_table_privilege(departure.shard, 'SELECT') THEN
            RETURN QUERY EXECUTE pg_catalog.format('SELECT * FROM %s WHERE ctid = ANY ($1)', departure.shard::pg_catalog.regclass)
            USING departure.rows;
            GET DIAGNOSTICS seen = ROW_COUNT;
        END IF;
        -- The statement may have seen an older version of any other.
        IF seen < pg_catalog.cardinality(departure.rows) THEN
            PERFORM howdah.fail_on_moved_row();
        END IF;
    END LOOP;
END $$;
