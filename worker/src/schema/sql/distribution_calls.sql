-- The statements that distribute a database's tables again after a restore, for `howdah distribution`.

-- `first` is the table whose shards this one is to share, unless it is that table itself.
CREATE FUNCTION howdah.distribution_call(t howdah.tables, first regclass, cluster_layout jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    name text := t.relation::regclass;
    points jsonb := t.layout -> 'Range';
    options text[];
BEGIN
    IF t.key IS NULL THEN
        RETURN format('SELECT create_reference_table(%L);', name);
    END IF;
    options := ARRAY[CASE WHEN t.layout ? 'Append' THEN '''append''' WHEN t.layout ? 'Range' THEN '''range''' END];
    IF first <> t.relation THEN
        options := options || format('colocate_with => %L', first);
    ELSIF NOT t.layout ? 'Append' THEN
        options := options || ARRAY[
            CASE WHEN NOT (cluster_layout #> ARRAY['colocations', t.colocation::text, 'is_default'])::boolean
                 THEN 'colocate_with => ''none''' END,
            CASE WHEN t.key = 0 THEN NULL
                 WHEN points IS NULL THEN 'shard_count => ' || (SELECT count(*) FROM howdah.shards_in(cluster_layout, t.colocation))
                 ELSE format('split_points => %L::%s[]', ARRAY(SELECT jsonb_array_elements_text(points -> 'values')),
                             points ->> 'sql_type') END];
    END IF;
    RETURN format('SELECT create_distributed_table(%s);',
                  array_to_string(ARRAY[quote_literal(name), coalesce(howdah.column_list(t.relation, ARRAY[t.key], '%L'), 'NULL')]
                                  || options, ', '));
END $$;

-- In an order that works. Foreign keys allow any, but none is left pending if reference tables come first. A dump makes
-- a global index that is not unique as an ordinary one, which has to give way.
CREATE FUNCTION howdah.distribution_calls(cluster_layout jsonb) RETURNS TABLE (section text, statement text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT 'tables', howdah.distribution_call(t, first_value(t.relation) OVER peers, cluster_layout)
    FROM howdah.tables t JOIN pg_class c ON c.oid = t.relation
    WHERE NOT c.relispartition AND howdah.schema_colocation(c.oid) IS NULL
    WINDOW peers AS (PARTITION BY t.colocation ORDER BY t.relation::regclass::text)
    ORDER BY t.key IS NOT NULL, first_value(t.relation::regclass::text) OVER peers, t.relation::regclass::text;

    RETURN QUERY
    SELECT 'tables', format('SELECT citus_schema_distribute(%L);', namespace::regnamespace)
    FROM howdah.schemas ORDER BY namespace::regnamespace::text;

    RETURN QUERY
    SELECT 'indexes', format('DROP INDEX IF EXISTS %s; SELECT create_global_index(%L, %L, %L);', g.index::regclass,
                             t.relation::regclass, substring(pg_get_indexdef(g.index) FROM ' USING btree \((.*)\)$'),
                             howdah.name_of(g.index))
    FROM howdah.tables t, howdah.global_indexes(t.relation) g JOIN pg_index i ON i.indexrelid = g.index
    WHERE NOT i.indisunique ORDER BY g.index::regclass::text;

    -- A declaration keeps the search path that it was made with.
    RETURN QUERY
    SELECT 'indexes', format('SELECT set_config(''search_path'', %L, true), create_distributed_function(%L, %L, %L);',
                             array_to_string(ARRAY(SELECT quote_ident(unnest(d.path))), ', '), d.function::regprocedure,
                             '$' || d.argument + 1, coalesce(t.relation::regclass::text, 'default'))
    FROM howdah.declarations d LEFT JOIN howdah.tables t ON t.relation = d.peer ORDER BY d.function::regprocedure::text;
END $$;
CALL howdah.make_exact('howdah.distribution_calls');

CREATE VIEW pg_catalog.howdah_distribution AS
SELECT position, section, statement
FROM howdah.distribution_calls(howdah.provided('layout')) WITH ORDINALITY calls (section, statement, position);

GRANT SELECT ON pg_catalog.howdah_distribution TO PUBLIC;
