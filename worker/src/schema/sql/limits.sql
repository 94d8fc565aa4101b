-- What distributed and reference tables may have. The home group checks each table that a statement has touched.

-- How a foreign key is kept:
--   whole       neither table is distributed, so PostgreSQL keeps it at home
--   sharded     each shard has a key of its own
--   pending     one table is distributed and the other not yet, so the writes that it would check are refused
--   impossible  no shard could ever see the rows that it needs
CREATE FUNCTION howdah.enforcement(c pg_constraint) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT CASE
            WHEN source.key IS NULL AND target.key IS NULL THEN 'whole'
            WHEN source.relation IS NULL OR target.relation IS NULL THEN 'pending'
            WHEN target.key IS NULL OR target.key = 0 AND source.colocation = target.colocation THEN 'sharded'
            WHEN source.colocation = target.colocation AND NOT howdah.is_appended(source.relation)
                 AND (c).conkey[array_position((c).confkey, target.key)] = source.key THEN 'sharded'
            ELSE 'impossible' END
        FROM (SELECT) one
        LEFT JOIN howdah.tables source ON source.relation = (c).conrelid
        LEFT JOIN howdah.tables target ON target.relation = (c).confrelid);

-- The foreign keys from and to a table. pg_constraint has no index for the latter, but their triggers have.
CREATE FUNCTION howdah.foreign_keys(relation oid) RETURNS SETOF pg_constraint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT * FROM pg_constraint c
    WHERE c.oid = ANY (ARRAY(SELECT tgconstraint FROM pg_trigger WHERE tgrelid = relation AND tgconstrrelid <> 0))
      AND c.contype = 'f' AND NOT EXISTS (SELECT FROM howdah.stores WHERE shard = c.conrelid);
END $$;

CREATE FUNCTION howdah.check_foreign_keys(relation oid) RETURNS void LANGUAGE plpgsql STABLE AS $$
DECLARE
    c pg_constraint;
    key pg_attribute;
    sets_key boolean;
BEGIN
    FOR c IN SELECT * FROM howdah.foreign_keys(relation) LOOP
        IF howdah.enforcement(c) = 'impossible' THEN
            PERFORM howdah.refuse(
                format('foreign key "%s" from table "%s" to distributed table "%s" cannot be enforced',
                       c.conname, howdah.name_of(c.conrelid), howdah.name_of(c.confrelid)),
                'Co-locate the tables and pair their distribution columns in the key, or use a reference table.');
        END IF;
        SELECT a.* INTO key FROM howdah.tables t JOIN pg_attribute a ON (a.attrelid, a.attnum) = (t.relation, t.key)
        WHERE t.relation = c.conrelid AND t.key = ANY (c.conkey) AND NOT howdah.is_appended(t.relation);
        CONTINUE WHEN NOT FOUND;
        -- SET NULL on a NOT NULL column fails as it would on one server, before any row could be misplaced.
        sets_key := (c.confdeltype = 'd' OR c.confdeltype = 'n' AND NOT key.attnotnull)
                    AND key.attnum = ANY (coalesce(c.confdelsetcols, c.conkey))
                 OR c.confupdtype = 'd' OR c.confupdtype = 'n' AND NOT key.attnotnull
                 OR c.confupdtype = 'c' AND howdah.is_reference(c.confrelid);
        IF sets_key THEN
            PERFORM howdah.refuse(
                format('an action of foreign key "%s" would change distribution column "%s"', c.conname, key.attname),
                'Use NO ACTION, RESTRICT or ON DELETE CASCADE, or list the other columns after SET NULL.');
        END IF;
    END LOOP;
END $$;

-- A unique index without the shard key becomes a global index, which is checked by the end of each statement.
CREATE FUNCTION howdah.check_uniqueness(relation oid, key int2) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM howdah.refuse(
        format('"%s" cannot be enforced across the shards of table "%s"', howdah.name_of(i.indexrelid),
               howdah.name_of(relation)),
        format('Include distribution column %s in each exclusion constraint and deferrable key.',
               howdah.column_list(relation, ARRAY[key], '"%s"')))
    FROM pg_index i
    WHERE i.indrelid = relation AND (i.indisexclusion OR NOT i.indimmediate) AND NOT howdah.is_keyed(i, key);
END $$;

CREATE FUNCTION howdah.check_distributed_table(t howdah.tables) RETURNS void LANGUAGE plpgsql STABLE AS $$
DECLARE
    trigger name;
BEGIN
    IF t.key = 0 THEN
        PERFORM howdah.refuse(format('single-shard table "%s" needs a column that is not generated', howdah.name_of(t.relation)),
                              'Give it one, or leave the table undistributed.')
        WHERE howdah.stored_columns(t.relation) = '{}';
    ELSIF howdah.key_family(t.relation, t.key) <> t.key_family
        OR (t.layout -> 'Range') - 'values' <> howdah.key_order(t.relation, t.key) THEN
        PERFORM howdah.refuse(
            format('the distribution column of table "%s" cannot change to a type that hashes or sorts differently',
                   howdah.name_of(t.relation)),
            'Copy the rows into a new distributed table that has the new type.');
    END IF;
    PERFORM howdah.check_uniqueness(t.relation, t.key);
    SELECT tgname INTO trigger FROM pg_trigger WHERE tgrelid = t.relation AND (tgoldtable IS NOT NULL OR tgnewtable IS NOT NULL);
    IF FOUND THEN
        PERFORM howdah.refuse(
            format('trigger "%s" on distributed table "%s" would see only one shard of a statement',
                   trigger, howdah.name_of(t.relation)),
            'Use a FOR EACH ROW trigger without transition tables.');
    END IF;
    -- The one statement that fires them would fire both.
    PERFORM howdah.refuse(format('distributed table "%s" cannot have statement triggers both before and after %s',
                                 howdah.name_of(t.relation), event),
                          'Keep one of them, or make the other a row trigger.')
    FROM howdah.statement_triggers(t.relation) GROUP BY event HAVING count(DISTINCT is_before) > 1;
END $$;

-- A snapshot from before a table was distributed shows neither its record nor its shards, so DDL would miss them.
-- pg_get_object_address looks past the snapshot.
CREATE FUNCTION howdah.check_still_undistributed(c pg_class) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM pg_get_object_address('trigger', ARRAY[nspname, c.relname, 'howdah_guard']::text[], '{}')
    FROM pg_namespace WHERE oid = c.relnamespace;
    RAISE serialization_failure
        USING MESSAGE = format('table "%s" was distributed after this transaction began', c.relname);
EXCEPTION WHEN undefined_object THEN
    RETURN;
END $$;

CREATE FUNCTION howdah.check_table(relation oid) RETURNS void LANGUAGE plpgsql STABLE AS $$
DECLARE
    t howdah.tables := (SELECT t FROM howdah.tables t WHERE t.relation = check_table.relation);
    c pg_class := (SELECT c FROM pg_class c WHERE oid = relation);
    feature text;
BEGIN
    IF t.relation IS NULL AND c.relkind IN ('r', 'p') AND howdah.has_fixed_snapshot() THEN
        PERFORM howdah.check_still_undistributed(c);
    END IF;
    PERFORM howdah.check_hierarchy(c, t);
    IF t.relation IS NOT NULL AND howdah.follows_schema(c.oid)
        AND howdah.schema_colocation(c.oid) <> coalesce(t.colocation, 0) THEN
        PERFORM howdah.refuse(format('table "%s" is not distributed as its schema is', c.relname),
                              'Undistribute the table before moving it to that schema.');
    END IF;
    IF t.relation IS NOT NULL THEN
        feature := CASE
            WHEN c.relam NOT IN (0, (SELECT oid FROM pg_am WHERE amname = 'heap')) THEN 'an access method other than heap'
            WHEN EXISTS (SELECT FROM pg_rewrite WHERE ev_class = c.oid) THEN 'rules'
            WHEN t.key IS NULL AND c.relforcerowsecurity THEN 'FORCE ROW LEVEL SECURITY' END;
        IF feature IS NOT NULL THEN
            PERFORM howdah.refuse(
                format('%s table "%s" cannot use %s',
                       CASE WHEN t.key IS NULL THEN 'reference' ELSE 'distributed' END, c.relname, feature),
                'Do without it, or leave the table undistributed.');
        END IF;
    END IF;
    IF t.key IS NOT NULL THEN
        PERFORM howdah.check_distributed_table(t);
    END IF;
    PERFORM howdah.check_foreign_keys(relation);
END $$;
