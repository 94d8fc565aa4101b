-- How each system catalog is made to read as one server's. The planner applies this to the statements that it can see, and
-- stored code reads the views at the end of this script.
--
-- The SQL here runs under the client's search_path, so every name in it is qualified.

-- The condition that a catalog's hidden rows pass, where the catalog has its own name. NULL if it has none.
CREATE FUNCTION howdah.hidden_rows(catalog oid, name name) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    among text := 'EXISTS (SELECT FROM howdah.hidden_%s() hidden WHERE hidden.id OPERATOR(pg_catalog.=) ' || name || '.%s)';
    object text := 'EXISTS (SELECT FROM howdah.hidden_objects() hidden WHERE hidden.catalog OPERATOR(pg_catalog.=) %s '
        || 'AND hidden.id OPERATOR(pg_catalog.=) ' || name || '.%s)';
    -- Another database's object ids mean nothing in this one.
    in_database text := name || '.%s OPERATOR(pg_catalog.=) (SELECT d.oid FROM pg_catalog.pg_database d '
        || 'WHERE d.datname OPERATOR(pg_catalog.=) pg_catalog.current_database()) AND (%s)';
    by_column text := (
        SELECT string_agg(CASE
            WHEN attname IN ('nspname', 'schemaname', 'statistics_schemaname') THEN format('howdah.is_hidden(%s.%s)', name, attname)
            WHEN attname LIKE '%namespace' THEN format(among, 'schemas', attname)
            WHEN attname ~ '^(ad|att|ft|ind|inh|part|pol|seq|sta|stx)?relid$|^ev_class$' THEN format(among, 'relations', attname)
            WHEN attname IN ('aggfnoid', 'evtfoid') THEN format(among, 'functions', attname)
            WHEN attname IN ('objid', 'refobjid', 'objoid')
                THEN format(object, name || '.' || replace(attname, 'obj', 'class'), attname) END, ' OR ' ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = catalog AND attnum > 0);
BEGIN
    RETURN CASE name
        WHEN 'pg_class' THEN format(among, 'relations', 'oid')
        WHEN 'pg_trigger' THEN format(among, 'triggers', 'oid')
        WHEN 'pg_statistic_ext_data' THEN format(object, $sql$'pg_catalog.pg_statistic_ext'::pg_catalog.regclass$sql$, 'stxoid')
        WHEN 'pg_locks' THEN format(in_database, 'database', concat_ws(
            ' OR ', by_column, format(among, 'relations', 'relation'),
            $sql$classid OPERATOR(pg_catalog.=) CAST(pg_catalog.hashtext('howdah schema') AS pg_catalog.oid)$sql$))
        WHEN 'pg_shdepend' THEN format(in_database, 'dbid', by_column)
        WHEN 'pg_prepared_xacts' THEN $sql$pg_catalog.starts_with(gid, 'howdah')$sql$
        -- Only replica sync makes publications.
        WHEN 'pg_publication' THEN 'true'
        WHEN 'pg_publication_rel' THEN 'true'
        WHEN 'pg_publication_tables' THEN 'true'
        WHEN 'pg_shdescription' THEN NULL
        WHEN 'pg_shseclabel' THEN NULL
        ELSE by_column END;
END $$;

-- The planner's struct `Figures`. NULL for a catalog that has none.
CREATE FUNCTION howdah.figures_of(catalog oid, name name) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT jsonb_build_object('catalog', name, 'columns', array_agg(attname ORDER BY attnum), 'id',
                                      CASE WHEN name = 'pg_class' THEN 'oid' WHEN name ~ 'tables$' THEN 'relid' ELSE 'indexrelid' END)
            FROM pg_attribute
            WHERE attrelid = catalog AND attnum > 0
              AND CASE WHEN name = 'pg_class' THEN attname IN ('relpages', 'reltuples', 'relallvisible', 'relallfrozen')
                       ELSE name ~ '^pg_stat.*_(tables|indexes)$' AND attname !~ '(name|relid)$' END
            HAVING count(*) > 0);
END $$;

-- Whether its column `pid` is that of a backend, which may be serving a session.
CREATE FUNCTION howdah.lists_backends(name name) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN name ~ '^pg_(locks$|stat_(ssl|gssapi|progress_))';

-- What clients see in place of a catalog's column. NULL if that is the column itself.
CREATE FUNCTION howdah.shown_column(name name, a pg_attribute, figures jsonb) RETURNS text LANGUAGE sql STABLE
RETURN CASE
    WHEN (name, (a).attname) = ('pg_class', 'relhastriggers') THEN 'relhastriggers AND howdah.shows_triggers(oid)'
    WHEN (name, (a).attname) = ('pg_tables', 'hastriggers')
        THEN $sql$hastriggers AND howdah.shows_triggers(howdah.find(pg_catalog.format('%I.%I', schemaname, tablename)))$sql$
    WHEN (name, (a).attname) = ('pg_trigger', 'tgenabled')
        THEN 'howdah.shown_trigger_state(tgenabled, tgisinternal, tgrelid, tgconstrrelid)'
    WHEN (name, (a).attname) = ('pg_settings', 'setting') THEN
        $sql$CASE WHEN name OPERATOR(pg_catalog.=) 'synchronous_commit' THEN howdah.current_setting(name) ELSE setting END$sql$
    WHEN (name, (a).attname) = ('pg_rewrite', 'ev_action') THEN $sql$coalesce((SELECT action FROM howdah.given_views $sql$
        || $sql$WHERE relation OPERATOR(pg_catalog.=) ev_class AND ev_type OPERATOR(pg_catalog.=) '1'), ev_action)$sql$
    WHEN (name, (a).attname) = ('pg_proc', 'prosrc') THEN 'howdah.as_given(prosrc)'
    WHEN (a).attname = 'pid' AND howdah.lists_backends(name) AND name <> 'pg_locks' THEN $sql$coalesce(CAST(pg_catalog.jsonb_extract_path_text($sql$
        || $sql$(SELECT howdah.provided_if_any('backends')), CAST(pid AS pg_catalog.text)) AS pg_catalog.int4), pid)$sql$
    WHEN figures -> 'columns' ? (a).attname THEN format(
        'coalesce(CAST(pg_catalog.jsonb_extract_path_text((SELECT howdah.provided_if_any(%L)), '
        'CAST(%s AS pg_catalog.text), %L) AS %s), '
        'CASE WHEN (SELECT howdah.has_figures(%1$L)) OR howdah.check_is_whole(%2$s) THEN %3$s END)',
        name, figures ->> 'id', (a).attname, howdah.qualified_type_name((a).atttypid)) END;

-- What is read in place of a catalog that lacks rows. A shell's own statistics date from before it was emptied.
CREATE FUNCTION howdah.completed_catalog(catalog oid, name name) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE name
        WHEN 'pg_stat_activity' THEN 'howdah.session_activity() AS pg_stat_activity'
        WHEN 'pg_locks' THEN 'howdah.session_locks() AS pg_locks'
        WHEN 'pg_stats' THEN (
            SELECT format($sql$(SELECT * FROM pg_catalog.pg_stats
                                WHERE NOT howdah.is_distributed(howdah.find(pg_catalog.format('%%I.%%I', schemaname, tablename)))
                                UNION ALL SELECT %s FROM howdah.column_statistics()) AS pg_stats$sql$, string_agg(CASE
                WHEN attname IN ('most_common_vals', 'histogram_bounds')
                    THEN format('pg_catalog.array_in(CAST(%s AS pg_catalog.cstring), type, -1)', attname)
                WHEN attname = ANY (p.proargnames) THEN attname
                ELSE 'NULL' END, ', ' ORDER BY attnum))
            FROM pg_attribute, pg_proc p WHERE attrelid = catalog AND attnum > 0 AND p.oid = 'howdah.column_statistics'::regproc)
        END;
END $$;

-- The planner's struct `Disguise` for each catalog that needs one.
CREATE TABLE howdah.disguises (catalog oid PRIMARY KEY, disguise jsonb NOT NULL);
GRANT SELECT ON howdah.disguises TO PUBLIC;

INSERT INTO howdah.disguises
SELECT c.oid, jsonb_build_object(
    'filter', coalesce('(' || hidden || ') IS NOT TRUE', 'true'), 'source', coalesce(source, 'pg_catalog.' || relname),
    'figures', figures, 'columns', coalesce(shown.columns, '{}'), 'lists_backends', howdah.lists_backends(relname))
FROM pg_class c, howdah.hidden_rows(c.oid, relname) hidden, howdah.figures_of(c.oid, relname) figures,
     howdah.completed_catalog(c.oid, relname) source,
     LATERAL (SELECT jsonb_object_agg(attname, shown) FROM pg_attribute a, howdah.shown_column(relname, a, figures) shown
              WHERE attrelid = c.oid AND shown IS NOT NULL) shown (columns)
WHERE relnamespace = 'pg_catalog'::regnamespace AND relkind IN ('r', 'v') AND c.oid < 16384
  AND num_nonnulls(hidden, source, shown.columns) > 0;

-- A view cannot have a column of type anyarray, so such a one is text.
DO $$ BEGIN
    EXECUTE (
        SELECT string_agg(format(
            'CREATE VIEW howdah.%I WITH (security_invoker) AS SELECT %s FROM %s WHERE %s; GRANT SELECT ON howdah.%1$I TO PUBLIC',
            relname,
            (SELECT string_agg(format('%s%s AS %I', coalesce(disguise -> 'columns' ->> attname, quote_ident(attname)),
                                      CASE WHEN atttypid = 'anyarray'::regtype THEN '::text' END, attname), ', ' ORDER BY attnum)
             FROM pg_attribute WHERE attrelid = catalog AND attnum > 0),
            disguise ->> 'source', disguise ->> 'filter'), '; ')
        FROM howdah.disguises JOIN pg_class ON oid = catalog);
END $$;
