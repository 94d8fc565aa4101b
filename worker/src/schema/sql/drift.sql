-- How a group's shards differ from their shell. This shares no code with the reconciler, whose work it checks.

-- A group that joined later never had the columns that were dropped before. A shard must have its own shell's numbers.
CREATE FUNCTION howdah.column_rank(shell oid, number int2) RETURNS bigint LANGUAGE sql STABLE
RETURN number - (SELECT count(*) FROM pg_attribute WHERE attrelid = shell AND attisdropped AND attnum < number);

-- Shards, and the shells of a group that joined later, are made from printed definitions. Parsing one again drops needless
-- parentheses, as printing it in the pretty form does, and moves the cast of an IN list to its items.
CREATE FUNCTION howdah.as_first_parsed(definition text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN regexp_replace(howdah.as_written(definition),
                          '(::character varying(?:\(\d+\))?)(?:::text(?=[],])|(\])::text\[\])', '\1\2', 'g');
END $$;

-- What a shell or one of its shards is like, in words that are the same for both and in every group.
CREATE FUNCTION howdah.traits(relation regclass, shell regclass) RETURNS SETOF text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own text := format(' ON %s ', relation);
    shard_id bigint := (SELECT id FROM howdah.shards WHERE shard = traits.relation);
    shown text := format(' ON %s ', shell);
BEGIN
    RETURN QUERY
    SELECT unnest(ARRAY['name ' || relname, 'owner ' || relowner::regrole, 'persistence ' || relpersistence::text,
                        'replica identity ' || howdah.own_identity(oid, relreplident)::text,
                        CASE WHEN relrowsecurity THEN 'row security' END,
                        CASE WHEN relforcerowsecurity THEN 'forced row security' END,
                        'partitioning by ' || pg_get_partkeydef(oid), 'bound ' || pg_get_expr(relpartbound, 0)]
                  || ARRAY(SELECT 'option ' || unnest(reloptions))
                  || ARRAY(SELECT format('privilege %s for %s', privilege_type, grantee::regrole)
                           FROM aclexplode(coalesce(relacl, acldefault('r', relowner)))))
    FROM pg_class WHERE oid = relation
    UNION
    SELECT unnest(concat_ws(' ', 'column', howdah.column_rank(shell, attnum), attname, format_type(atttypid, atttypmod),
                            'collation ' || nullif(attcollation, 0)::regcollation, CASE WHEN attnotnull THEN 'not null' END,
                            'generated ' || nullif(attgenerated::text, ''), 'storage ' || attstorage::text,
                            'compression ' || nullif(attcompression::text, ''), 'statistics ' || nullif(attstattarget, -1),
                            substring(attoptions::text FROM 'n_distinct=[-.\d]+'))
                  || ARRAY(SELECT format('privilege %s (%s) for %s', privilege_type, attname, grantee::regrole)
                           FROM aclexplode(attacl)))
    FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped
    UNION
    -- Shards draw from no sequence.
    SELECT format('default %s of column %s', howdah.as_first_parsed(expression), howdah.column_rank(shell, adnum))
    FROM pg_attrdef, pg_get_expr(adbin, adrelid, true) expression
    WHERE adrelid = relation AND expression !~ 'nextval\(|howdah\.no_sequence\('
    UNION
    -- A failed concurrent build may leave an invalid index anywhere, but that of a partitioned table only lacks partitions.
    SELECT concat_ws(' ', 'index', howdah.as_first_parsed(
                         replace(replace(pg_get_indexdef(indexrelid, 0, true), ' ON ONLY ', ' ON '), own, shown)),
                     CASE WHEN NOT indisvalid THEN 'invalid' END, 'partition of ' || howdah.name_of(inhparent),
                     CASE WHEN indisclustered THEN 'clustered' END, CASE WHEN indisreplident THEN 'identifying' END)
    FROM pg_index LEFT JOIN pg_inherits ON inhrelid = indexrelid
    WHERE indrelid = relation AND (indisvalid OR howdah.is_partitioned(relation))
    UNION
    SELECT format('parent %s', coalesce(parent.relation, inhparent)::regclass)
    FROM pg_inherits LEFT JOIN howdah.shards parent ON (parent.shard, parent.id) = (inhparent, shard_id)
    WHERE inhrelid = traits.relation
    UNION
    -- A shard's foreign key refers to the shard that has the same id, and a pending one is the shell's alone.
    SELECT concat_ws(' ', 'constraint', conname,
                     replace(CASE contype WHEN 'f' THEN pg_get_constraintdef(c.oid)
                                          ELSE howdah.as_first_parsed(pg_get_constraintdef(c.oid, true)) END,
                             format('REFERENCES %s(', c.confrelid::regclass),
                             format('REFERENCES %s(', coalesce(target.relation, c.confrelid)::regclass)),
                     (SELECT 'disabled' FROM pg_trigger WHERE (tgconstraint, tgrelid) = (c.oid, c.conrelid) AND tgenabled = 'D'
                                                          AND howdah.is_distributed(shell) LIMIT 1))
    FROM pg_constraint c
    LEFT JOIN howdah.shards target ON (target.shard, target.id) = (c.confrelid, shard_id)
    WHERE c.conrelid = traits.relation AND contype IN ('c', 'f', 'p', 'u', 'x') AND conname <> 'howdah_hash'
      AND (contype <> 'f' OR c.conrelid <> shell OR howdah.enforcement(c) <> 'pending')
    UNION
    SELECT concat_ws(' ', 'trigger', howdah.as_first_parsed(replace(pg_get_triggerdef(oid, true), own, shown)),
                     CASE WHEN howdah.is_distributed(shell) THEN 'in state ' || tgenabled::text END)
    FROM pg_trigger WHERE tgrelid = relation AND tgtype & 1 = 1 AND NOT tgisinternal AND NOT howdah.is_own_function(tgfoid)
    UNION
    SELECT concat_ws(' ', 'policy', polname, polcmd, polpermissive, polroles::regrole[],
                     howdah.as_first_parsed(pg_get_expr(polqual, polrelid, true)),
                     howdah.as_first_parsed(pg_get_expr(polwithcheck, polrelid, true)))
    FROM pg_policy WHERE polrelid = relation;
END $$;
CALL howdah.make_exact('howdah.traits');

-- Says what the second set of traits lacks or has besides.
CREATE FUNCTION howdah.differences(wanted text[], present text[]) RETURNS SETOF text LANGUAGE sql IMMUTABLE BEGIN ATOMIC
    (SELECT 'lacks ' || unnest(wanted) EXCEPT SELECT 'lacks ' || unnest(present))
    UNION ALL
    (SELECT 'has an extra ' || unnest(present) EXCEPT SELECT 'has an extra ' || unnest(wanted));
END;

-- The guards and triggers of Howdah's own that a table or its shards in this group have lost.
CREATE FUNCTION howdah.lost_guards(shell regclass) RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT 'the table lacks its guard against reads' WHERE howdah.is_distributed(shell)
        AND NOT EXISTS (SELECT FROM pg_statistic_ext WHERE stxrelid = shell AND stxnamespace = 'howdah'::regnamespace)
    UNION ALL
    SELECT 'the table lacks trigger ' || name
    FROM unnest(ARRAY['howdah_guard', CASE WHEN howdah.is_reference(shell) AND howdah.is_home() THEN 'howdah_capture' END]) name
    WHERE name IS NOT NULL AND NOT EXISTS (SELECT FROM pg_trigger WHERE (tgrelid, tgname, tgenabled) = (shell, name, 'A'))
    UNION ALL
    SELECT format('shard %s lacks the check of its keys', id) FROM howdah.shards
    WHERE relation = shell AND NOT howdah.is_partitioned(shell)
      AND (SELECT layout ?| '{Hash,Range}' FROM howdah.tables WHERE relation = shell)
      AND NOT EXISTS (SELECT FROM pg_constraint WHERE (conrelid, conname) = (shard, 'howdah_hash'))
    UNION ALL
    SELECT format('shard %s lacks the trigger of global index %s', s.id, g.index::regclass)
    FROM howdah.shards s, howdah.global_indexes(shell) g
    WHERE s.relation = shell
      AND NOT EXISTS (SELECT FROM pg_trigger WHERE (tgrelid, tgname, tgenabled) = (s.shard, 'Howdah_index_' || g.id, 'A'));
END $$;

CREATE FUNCTION howdah.drift(shell regclass) RETURNS SETOF text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    wanted text[] := ARRAY(SELECT howdah.traits(shell, shell));
BEGIN
    RETURN QUERY
    SELECT format('shard %s %s', s.id, difference)
    FROM howdah.shards s, howdah.differences(wanted, ARRAY(SELECT howdah.traits(s.shard, shell))) difference
    WHERE s.relation = shell AND difference IS NOT NULL AND EXISTS (SELECT FROM pg_class WHERE oid = s.shard)
    UNION ALL
    SELECT howdah.lost_guards(shell);
END $$;
