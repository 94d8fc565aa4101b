-- What a global index is made of.
--
-- It is an index of the shell, which the shards have too, and a table of entries in each group. An entry lives in the
-- group that owns the hash of the indexed value, among the table's own shards, and holds the hash of the row's shard
-- key. The entries of a unique index hold the values as well. The others only count rows.

-- Anyone may create here, as in a shard's schema and for the same reason.
CREATE SCHEMA howdah_shard_index;
GRANT USAGE, CREATE ON SCHEMA howdah_shard_index TO PUBLIC;

-- One of the objects of the global index `id`, which is the object id that its index first had at home.
CREATE FUNCTION howdah.index_part(kind text, id bigint) RETURNS text LANGUAGE sql IMMUTABLE
RETURN 'howdah_shard_index.' || kind || '_' || id;

CREATE FUNCTION howdah.global_indexes(shell oid) RETURNS TABLE (id bigint, index oid, entries regclass)
LANGUAGE plpgsql STABLE ROWS 2 AS $$
BEGIN
    RETURN QUERY
    SELECT split_part(c.relname, '_', 2)::bigint, i.indexrelid, c.oid::regclass
    FROM pg_index i
    JOIN pg_depend d ON (d.refclassid, d.refobjid, d.classid) = ('pg_class'::regclass, i.indexrelid, d.refclassid)
    JOIN pg_class c ON c.oid = d.objid AND c.relkind = 'r'
    WHERE i.indrelid = shell ORDER BY 1;
END $$;

CREATE FUNCTION howdah.index_of_entries(id bigint) RETURNS pg_index LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT i FROM pg_depend d JOIN pg_index i ON i.indexrelid = d.refobjid
            WHERE (d.classid, d.objid, d.refclassid)
                = ('pg_class'::regclass, howdah.index_part('entries', id)::regclass, d.classid));
END $$;

-- Whether rows that conflict in the index must have equal shard keys, so that each shard can enforce it alone.
CREATE FUNCTION howdah.is_keyed(i pg_index, key int2) RETURNS boolean LANGUAGE sql STABLE
RETURN key = 0 OR EXISTS (
    SELECT FROM generate_series(0, (i).indnkeyatts - 1) n
    LEFT JOIN pg_constraint c ON (c.conrelid, c.conindid, c.contype) = ((i).indrelid, (i).indexrelid, 'x')
    WHERE (i).indkey[n] = key AND NOT howdah.is_appended((i).indrelid)
      AND NOT EXISTS (SELECT FROM pg_collation WHERE oid = (i).indcollation[n] AND NOT collisdeterministic)
      AND (c.oid IS NULL OR (SELECT oprcanhash FROM pg_operator WHERE oid = c.conexclop[n + 1])));

-- The table's columns that an index's keys and predicate read. 0 stands for the whole row.
CREATE FUNCTION howdah.index_inputs(i pg_index) RETURNS int2[] LANGUAGE sql STABLE
RETURN ARRAY(SELECT (i).indkey[n] FROM generate_series(0, (i).indnkeyatts - 1) n WHERE (i).indkey[n] <> 0
             UNION
             SELECT hit[1]::int2 FROM regexp_matches(concat((i).indexprs, (i).indpred), ':varattno (\d+)', 'g') hit
             ORDER BY 1);

-- An index's keys. `name` is the key's column among the entries, and `type` is never a domain. A key is hashed only if
-- values that the index calls equal hash alike in every group. `equality` is a format() for two of its values.
CREATE FUNCTION howdah.index_keys(i pg_index)
RETURNS TABLE (name text, expression text, type text, collating text, class text, equality text, is_hashed boolean)
LANGUAGE plpgsql STABLE ROWS 2 AS $$
BEGIN
    RETURN QUERY
    SELECT 'v' || n + 1, pg_get_indexdef(i.indexrelid, n + 1, false), format_type(base, -1),
           CASE WHEN i.indcollation[n] = 0 THEN '' ELSE ' COLLATE ' || i.indcollation[n]::regcollation END,
           format('%s.%I', c.opcnamespace::regnamespace, c.opcname),
           format('%%s%1$s OPERATOR(%2$s.%3$s) %%s%1$s',
                  (SELECT '::' || replace(format_type(oid, -1), '%', '%%') FROM pg_type
                   WHERE oid = c.opcintype AND typtype <> 'p'),
                  replace(o.oprnamespace::regnamespace::text, '%', '%%'), replace(o.oprname, '%', '%%')),
           c.oid < 16384 AND c.opcintype = CASE base WHEN 'varchar'::regtype THEN 'text'::regtype ELSE base END
               AND EXISTS (SELECT FROM pg_proc WHERE proname = 'hash' AND pronamespace = 'howdah'::regnamespace
                                                 AND proargtypes[0] = c.opcintype)
               AND NOT EXISTS (SELECT FROM pg_collation WHERE oid = i.indcollation[n] AND NOT collisdeterministic)
    FROM generate_series(0, i.indnkeyatts - 1) n
    JOIN pg_attribute a ON (a.attrelid, a.attnum) = (i.indexrelid, n + 1)
    JOIN pg_opclass c ON c.oid = i.indclass[n]
    JOIN pg_amop m ON (m.amopfamily, m.amoplefttype, m.amoprighttype, m.amopstrategy)
                    = (c.opcfamily, c.opcintype, c.opcintype, 3)
    JOIN pg_operator o ON o.oid = m.amopopr,
    howdah.type_chain(CASE c.opckeytype WHEN 0 THEN a.atttypid ELSE c.opcintype END) chain,
    LATERAL (SELECT chain[cardinality(chain)]::regtype) bottom (base)
    ORDER BY n;
END $$;

CREATE FUNCTION howdah.exact_text(value anyelement) RETURNS text LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN pg_catalog.concat(value);
END $$;
CALL howdah.make_exact('howdah.exact_text');

-- A query for the entry of the one row in `source`, as the text of a row that begins with the hash. A row has no entry
-- if the index leaves it out, or if no equality could find it.
CREATE FUNCTION howdah.entry_query(i pg_index, source text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT format('SELECT howdah.exact_text(ROW(%s)) FROM (SELECT %s FROM %s WHERE %s) AS keys WHERE %s',
                      concat_ws(', ',
                          coalesce(string_agg(format('coalesce(howdah.hash(%s%s), 0)', name,
                                                     CASE WHEN collating <> '' THEN ' COLLATE pg_catalog."C"' END),
                                              ' OPERATOR(pg_catalog.#) ') FILTER (WHERE is_hashed), '0'),
                          string_agg(name, ', ') FILTER (WHERE i.indisunique)),
                      string_agg(format('CAST(%s AS %s) AS %s', expression, type, name), ', '),
                      source, coalesce(pg_get_expr(i.indpred, i.indrelid), 'true'),
                      CASE WHEN i.indnullsnotdistinct THEN 'true'
                           ELSE format('pg_catalog.num_nulls(%s) = 0', string_agg(name, ', ')) END)
        FROM howdah.index_keys(i));
END $$;
CALL howdah.make_exact('howdah.entry_query');

-- The columns whose change can change an entry.
CREATE FUNCTION howdah.watched_columns(i pg_index) RETURNS int2[] LANGUAGE sql STABLE
RETURN howdah.index_inputs(i) || (SELECT key FROM howdah.tables WHERE relation = (i).indrelid);

-- Whether a BEFORE ROW trigger fires for an event. In tgtype, 4 means INSERT and 16 UPDATE.
CREATE FUNCTION howdah.rewrites_rows(relation oid, event int) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM pg_trigger WHERE tgrelid = relation AND tgtype & (3 + event) = 3 + event);

-- Whether an UPDATE can change these columns without assigning them.
CREATE FUNCTION howdah.changes_unassigned(relation oid, columns int2[]) RETURNS boolean LANGUAGE sql STABLE
RETURN howdah.rewrites_rows(relation, 16)
    OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = relation AND attnum = ANY (columns) AND attgenerated <> '');

-- The planner's `Indexing`. `writes` holds the relations that a write to this one can reach, itself included.
CREATE FUNCTION howdah.index_facts(shell oid, writes oid[]) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    indexed oid[] := ARRAY(SELECT w FROM unnest(writes) w WHERE EXISTS (SELECT FROM howdah.global_indexes(w)));
    own pg_index[];
    below pg_index[];
    watched int2[];
    capitals text := 'ABCDEFGHIJKLMNOPQRSTUVWXYZ';
    letters text := 'abcdefghijklmnopqrstuvwxyz';
BEGIN
    IF indexed = '{}' THEN
        RETURN NULL;
    END IF;
    own := ARRAY(SELECT i FROM howdah.global_indexes(shell) g JOIN pg_index i ON i.indexrelid = g.index ORDER BY g.id);
    below := ARRAY(SELECT i FROM howdah.leaves(shell) leaf, howdah.global_indexes(leaf) g, pg_index i
                   WHERE leaf <> shell AND i.indexrelid = g.index);
    watched := ARRAY(
        SELECT unnest(howdah.watched_columns(i)) FROM unnest(own) i
        UNION
        SELECT unnest(k.confkey) FROM howdah.foreign_keys(shell) k
        WHERE k.confrelid = shell AND k.confupdtype NOT IN ('a', 'r'));
    RETURN json_build_object(
        'watched', watched, 'watches_all', howdah.changes_unassigned(shell, watched) OR below <> '{}',
        'has_indexed_partitions', below <> '{}',
        'has_unique_partitions', EXISTS (SELECT FROM unnest(below) i WHERE i.indisunique),
        'rewrites_inserts', howdah.rewrites_rows(shell, 4),
        'may_select', has_table_privilege(shell, 'SELECT'),
        'sees_all', has_table_privilege(shell, 'SELECT') AND NOT row_security_active(shell),
        'folds_ascii', lower(capitals COLLATE "default") = letters AND upper(letters COLLATE "default") = capitals,
        'indexes', ARRAY(
            SELECT json_build_object(
                'id', g.id, 'name', howdah.name_of(g.index), 'unique', i.indisunique,
                'columns', howdah.column_facts(g.index), 'predicate', pg_get_expr(i.indpred, shell),
                'keys', ARRAY(SELECT expression FROM howdah.index_keys(i)),
                'is_hashed', (SELECT bool_and(is_hashed) FROM howdah.index_keys(i)),
                'inputs', ARRAY(
                    SELECT json_build_object('number', attnum, 'collation', nullif(attcollation, 0)::regcollation::text)
                    FROM pg_attribute WHERE attrelid = shell AND attnum = ANY (howdah.index_inputs(i))),
                'entry', howdah.entry_query(i, 'howdah_proposed'))
            FROM howdah.global_indexes(shell) g JOIN pg_index i ON i.indexrelid = g.index ORDER BY g.id));
END $$;
