-- Partitioned tables. Each member of a hierarchy is a distributed table of its own, and all are co-located. The shard of
-- a partitioned table is partitioned alike, and has the same shard of each partition attached.

CREATE FUNCTION howdah.is_partitioned(relation oid) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM pg_partitioned_table WHERE partrelid = relation);

-- The table or index of which this one is a partition or a child.
CREATE FUNCTION howdah.parent_of(relation oid) RETURNS oid LANGUAGE sql STABLE
RETURN (SELECT inhparent FROM pg_inherits WHERE inhrelid = relation AND inhseqno = 1);

CREATE FUNCTION howdah.depth_of(relation oid) RETURNS int LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN coalesce(1 + howdah.depth_of(howdah.parent_of(relation)), 0);
END $$;

-- A table or index and its partitions, parents first. Unlike pg_partition_tree, this locks none of them.
CREATE FUNCTION howdah.with_partitions(relation oid) RETURNS SETOF oid LANGUAGE plpgsql STABLE STRICT ROWS 2 AS $$
BEGIN
    RETURN NEXT relation;
    IF (SELECT relkind IN ('p', 'I') FROM pg_class WHERE oid = relation) THEN
        RETURN QUERY SELECT howdah.with_partitions(inhrelid) FROM pg_inherits WHERE inhparent = relation ORDER BY inhrelid;
    END IF;
END $$;

-- The members of a hierarchy that can hold rows. A plain table is its own.
CREATE FUNCTION howdah.leaves(relation oid) RETURNS SETOF oid LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT member FROM howdah.with_partitions(relation) member WHERE NOT howdah.is_partitioned(member);
END;

CREATE FUNCTION howdah.check_hierarchy(c pg_class, t howdah.tables) RETURNS void LANGUAGE plpgsql STABLE AS $$
DECLARE
    parent howdah.tables := (SELECT p FROM howdah.tables p WHERE p.relation = howdah.parent_of(c.oid));
BEGIN
    IF EXISTS (SELECT FROM pg_inherits i JOIN howdah.tables placed ON placed.relation IN (i.inhrelid, i.inhparent)
               WHERE (i.inhrelid = c.oid OR i.inhparent = c.oid) AND NOT howdah.is_partitioned(i.inhparent)) THEN
        PERFORM howdah.refuse('distributed and reference tables cannot take part in inheritance',
                              'Use declarative partitioning, or leave the hierarchy undistributed.');
    ELSIF c.relkind = 'p' AND t.relation IS NOT NULL AND (t.key IS NULL OR howdah.is_appended(c.oid)) THEN
        PERFORM howdah.refuse(format('partitioned table "%s" cannot be a reference or append table', c.relname),
                              'Distribute it by hash or by range.');
    ELSIF c.relispartition AND t.relation IS NOT NULL AND parent.relation IS NULL THEN
        PERFORM howdah.refuse(format('partition "%s" cannot be distributed unless its parent is', c.relname),
                              format('Distribute table "%s" first.', howdah.name_of(howdah.parent_of(c.oid))));
    ELSIF c.relispartition AND (t.colocation, howdah.column_list(t.relation, ARRAY[t.key], '%I'))
        IS DISTINCT FROM (parent.colocation, howdah.column_list(parent.relation, ARRAY[parent.key], '%I')) THEN
        PERFORM howdah.refuse(
            format('partition "%s" must be distributed as table "%s" is', c.relname, howdah.name_of(parent.relation)),
            'Co-locate them by the same column with alter_distributed_table, or undistribute the partition first.');
    END IF;
END $$;

-- Attaches a partition's shard, which by now has the columns, constraints and indexes that this needs.
CREATE FUNCTION howdah.table_attachment(shell oid, shard oid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT format('ALTER TABLE %s ATTACH PARTITION %s %s', howdah.model_shard(howdah.parent_of(shell))::regclass,
                      shard::regclass, pg_get_expr(relpartbound, 0))
        FROM pg_class WHERE oid = shell AND relispartition AND howdah.parent_of(shard) IS NULL);
END $$;
CALL howdah.make_exact('howdah.table_attachment');

CREATE FUNCTION howdah.index_attachments(shell oid, shard oid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT format('ALTER INDEX %s ATTACH PARTITION %s', parent.indexrelid::regclass, have.indexrelid::regclass)
        FROM pg_index want
        JOIN pg_index have ON have.indrelid = shard AND howdah.name_of(have.indexrelid) = howdah.name_of(want.indexrelid)
        JOIN pg_index parent ON parent.indrelid = howdah.parent_of(shard)
            AND howdah.name_of(parent.indexrelid) = howdah.name_of(howdah.parent_of(want.indexrelid))
        WHERE want.indrelid = shell AND howdah.parent_of(have.indexrelid) IS NULL);
END $$;

CREATE FUNCTION howdah.attach_shards(shell oid, path text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    model oid := howdah.model_shard(shell);
    attachment text[] := howdah.table_attachment(shell, model);
BEGIN
    PERFORM howdah.on_shards(shell, attachment, path);
    -- A seal from before would not notice rows that come through the parent.
    PERFORM howdah.break_seals(shell) WHERE attachment <> '{}';
    PERFORM howdah.on_shards(shell, howdah.index_attachments(shell, model));
END $$;

CREATE FUNCTION howdah.detach_shards(shell oid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    model oid := howdah.model_shard(shell);
    former howdah.shards;
BEGIN
    FOR former IN
        SELECT s.* FROM pg_inherits JOIN howdah.shards s ON s.shard = inhrelid
        WHERE inhparent = model AND howdah.parent_of(s.relation) IS DISTINCT FROM shell
    LOOP
        PERFORM howdah.on_shards(shell, howdah.alter_table(model, ARRAY['DETACH PARTITION ' || former.shard::regclass]));
        PERFORM howdah.tie_parts(former.relation);
    END LOOP;
END $$;

-- PostgreSQL derives a foreign key for each partition at either end, and chooses its name. Errors show that name, so the
-- shard's gets the shell's. Two may have to trade names.
CREATE FUNCTION howdah.derived_key_renames(shell oid, shard oid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH derived AS (
            SELECT c.oid, c.conrelid, c.conname, coalesce(s.relation, c.confrelid) AS target, c.conkey, c.confkey,
                   row_number() OVER (PARTITION BY c.conrelid, c.confrelid, c.conkey, c.confkey ORDER BY c.conname) AS copy
            FROM pg_constraint c LEFT JOIN howdah.shards s ON s.shard = c.confrelid
            WHERE c.conrelid IN (shell, derived_key_renames.shard) AND c.contype = 'f' AND c.conparentid <> 0)
        SELECT format('ALTER TABLE %s RENAME CONSTRAINT %I TO %I', shard::regclass, old, new)
        FROM derived want JOIN derived have USING (target, conkey, confkey, copy),
             LATERAL (VALUES (1, have.conname::text, 'howdah_' || have.oid), (2, 'howdah_' || have.oid, want.conname::text))
                 renames (step, old, new)
        WHERE want.conrelid = shell AND have.conrelid = shard AND want.conname <> have.conname
        ORDER BY step);
END $$;

-- What DETACH PARTITION … CONCURRENTLY does besides detaching. NULL if the table is no partition of that parent.
CREATE FUNCTION howdah.parting_constraint(parent_name text, partition_name text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parent pg_partitioned_table := (SELECT p FROM pg_partitioned_table p WHERE partrelid = howdah.find(parent_name));
    part regclass := howdah.find(partition_name);
BEGIN
    PERFORM howdah.check_owner(howdah.find(parent_name));
    IF parent.partdefid <> 0 THEN
        RAISE object_not_in_prerequisite_state
            USING MESSAGE = 'cannot detach partitions concurrently when a default partition exists';
    END IF;
    RETURN CASE WHEN howdah.parent_of(part) = parent.partrelid AND parent.partstrat <> 'h'
                     AND pg_get_partition_constraintdef(part) NOT LIKE '%satisfies_hash_partition%'
                THEN format('ALTER TABLE %s ADD CHECK (%s)', part, pg_get_partition_constraintdef(part)) END;
END $$;
CALL howdah.make_exact('howdah.parting_constraint');

-- SQL for the object id of the partition that holds a row, in terms of the row's columns.
CREATE FUNCTION howdah.partition_expression(shell oid) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    choices text;
    member oid;
BEGIN
    SELECT string_agg(format('WHEN %s THEN %s', coalesce(pg_get_partition_constraintdef(leaf), 'true'), leaf), ' ')
    INTO choices FROM howdah.leaves(shell) leaf;
    -- A hash partition's constraint names its parent by an object id, which differs between groups.
    FOR member IN SELECT partrelid FROM pg_partitioned_table WHERE partstrat = 'h' LOOP
        choices := replace(choices, format('satisfies_hash_partition(''%s''::oid', member),
                           format('satisfies_hash_partition(%L::regclass::oid', member::regclass));
    END LOOP;
    RETURN format('CAST(CASE %s END AS pg_catalog.oid)', coalesce(choices, 'WHEN false THEN 0'));
END $$;

-- DDL locks a shell at home before any shard. A load that does the same cannot deadlock with it between groups.
CREATE FUNCTION howdah.lock_for_load(key text, shell oid) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    locked regclass;
BEGIN
    PERFORM howdah.check_key(key);
    FOR locked IN
        SELECT oid FROM pg_class WHERE oid = ANY (shell || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(shell)))
        ORDER BY howdah.depth_of(oid)
    LOOP
        EXECUTE format('LOCK TABLE ONLY %s IN ROW EXCLUSIVE MODE', locked);
    END LOOP;
END $$;
