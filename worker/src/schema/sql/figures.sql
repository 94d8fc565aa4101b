-- Sizes, row estimates and counters that cover all the shards of a table.
--
-- Each group reports them by the name of the shell and of its part, since object ids differ between groups. The home
-- group adds them up and keeps them by its own ids, where the planner's rewritten statements look for them.

-- The bytes in each fork of a relation. Unlike pg_relation_size this takes no lock, so a statement that asks about one
-- table does not wait for DDL on another.
CREATE FUNCTION howdah.fork_sizes(relation oid) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    path text := pg_relation_filepath(relation);
    sizes jsonb := '{}';
    fork text;
    segment int;
    size bigint;
    total bigint;
BEGIN
    FOREACH fork IN ARRAY '{main,fsm,vm,init}'::text[] LOOP
        segment := 0;
        total := 0;
        LOOP
            size := (pg_stat_file(path || concat('_' || nullif(fork, 'main'), '.' || nullif(segment, 0)), true)).size;
            EXIT WHEN size IS NULL;
            segment := segment + 1;
            total := total + size;
        END LOOP;
        sizes := sizes || jsonb_build_object(fork, total);
    END LOOP;
    RETURN sizes;
END $$;

-- A table and the relations that belong to it. A shard's parts have the names of its shell's.
CREATE FUNCTION howdah.stored_parts(relation oid) RETURNS TABLE (part text, id oid) LANGUAGE plpgsql STABLE ROWS 4
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    toast oid := (SELECT reltoastrelid FROM pg_class WHERE oid = relation);
BEGIN
    RETURN QUERY
    SELECT 'table', relation
    UNION ALL SELECT 'toast', toast WHERE toast <> 0
    UNION ALL SELECT 'toast index', indexrelid FROM pg_index WHERE indrelid = toast
    UNION ALL SELECT 'index ' || relname, oid FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = relation;
END $$;

-- Makes one set of figures from those of many shards. -1 means that PostgreSQL has yet to count.
CREATE FUNCTION howdah.combine_figures(reports jsonb) RETURNS TABLE (shell text, part text, figures jsonb)
LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT shell, part, jsonb_object_agg(name, value) FROM (
        SELECT r.shell, r.part, f.name, CASE
            WHEN max(number) IS NULL THEN to_jsonb(max(time))
            WHEN max(number) < 0 OR f.name ~ '(vacuum|analyze)_count$' THEN to_jsonb(max(number))
            WHEN f.name ~ '^rel(pages|all)' THEN to_jsonb(least(sum(greatest(number, 0)), 2147483647))
            ELSE to_jsonb(sum(greatest(number, 0))) END AS value
        FROM jsonb_to_recordset(reports) r (shell text, part text, figures jsonb), jsonb_each(r.figures) f (name, value),
             LATERAL (SELECT CASE jsonb_typeof(f.value) WHEN 'number' THEN f.value::numeric END,
                             CASE jsonb_typeof(f.value) WHEN 'string' THEN (f.value ->> 0)::timestamptz END) v (number, time)
        GROUP BY r.shell, r.part, f.name) combined
    GROUP BY shell, part;
END;

-- These columns of a catalog, whose column `id` names the relation.
CREATE FUNCTION howdah.report_figures(catalog name, id name, columns name[]) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    reports jsonb;
BEGIN
    EXECUTE format('SELECT jsonb_agg(jsonb_build_object(''shell'', s.relation::regclass::text, ''part'', p.part,
                                                        ''figures'', jsonb_build_object(%s)))
                    FROM howdah.held_shards() s, howdah.stored_parts(s.shard) p, pg_catalog.%I c WHERE c.%I = p.id',
                   (SELECT string_agg(format('%L, c.%1$I', name), ', ') FROM unnest(columns) name), catalog, id)
    INTO reports;
    RETURN (SELECT coalesce(jsonb_agg(combined), '[]') FROM howdah.combine_figures(reports) combined);
END $$;
CALL howdah.make_exact('howdah.report_figures');

-- The entries of a global index count towards that index.
CREATE FUNCTION howdah.report_files(with_copies boolean) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT coalesce(jsonb_agg(combined), '[]') FROM howdah.combine_figures((
        SELECT jsonb_agg(jsonb_build_object('shell', relation::regclass::text, 'part', part, 'figures', howdah.fork_sizes(id)))
        FROM (SELECT s.relation, p.* FROM howdah.held_shards() s, howdah.stored_parts(s.shard) p
              UNION ALL
              SELECT t.relation, p.* FROM howdah.tables t, howdah.stored_parts(t.relation) p
              WHERE with_copies AND t.key IS NULL
              UNION ALL
              SELECT t.relation, 'index ' || howdah.name_of(g.index), p.id
              FROM howdah.tables t, howdah.global_indexes(t.relation) g, howdah.stored_parts(g.entries) p) stores)) combined);
END $$;

-- `groups` holds each group's report.
CREATE FUNCTION howdah.provide_figures(topic text, groups jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.provide(topic, coalesce(jsonb_object_agg(p.id, f.figures), '{}'))
    FROM howdah.combine_figures(jsonb_path_query_array(groups, '$[*][*]')) f
    JOIN LATERAL howdah.stored_parts(howdah.find(f.shell)) p USING (part) WHERE p.id IS NOT NULL;
END $$;

-- Whether a catalog's figures were provided, or need not be.
CREATE FUNCTION howdah.has_figures(topic text) RETURNS boolean LANGUAGE sql STABLE
RETURN coalesce(current_setting('howdah.provided_' || topic, true) <> '', false) OR NOT EXISTS (SELECT FROM howdah.tables);

-- Refuses unless this group's own figures are all that a relation has.
CREATE FUNCTION howdah.check_is_whole(relation oid) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF relation >= 16384 AND (howdah.is_distributed(howdah.relation_of('pg_class', relation)) OR NOT howdah.is_home()) THEN
        PERFORM howdah.refuse_unprovided();
    END IF;
    RETURN true;
END $$;

-- The bytes in those parts of a relation whose names match a pattern. NULL unless it has shards.
CREATE FUNCTION howdah.size_of_parts(files jsonb, relation oid, pattern text) RETURNS bigint LANGUAGE sql STABLE
RETURN CASE WHEN files ? relation::text THEN (
    SELECT coalesce(sum(fork.value::bigint), 0)
    FROM howdah.stored_parts(relation) p, jsonb_each(files -> p.id::text) fork WHERE p.part ~ pattern) END;

-- The first arguments of the functions below, as stored code passes them.
CREATE FUNCTION howdah.files() RETURNS jsonb LANGUAGE sql STABLE RETURN howdah.provided_if_any('files');
CREATE FUNCTION howdah.databases() RETURNS jsonb LANGUAGE sql STABLE RETURN howdah.provided('databases');

-- Returns the relation, unless its size needs a report that was not provided.
CREATE FUNCTION howdah.measurable(files jsonb, relation regclass) RETURNS regclass
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_is_whole(relation) WHERE files IS NULL;
    RETURN relation;
END $$;

-- These are called in place of the built-in functions, which is why they have those names.
CREATE FUNCTION howdah.pg_relation_size(files jsonb, relation regclass, fork text DEFAULT 'main') RETURNS bigint LANGUAGE sql
RETURN coalesce((files #>> ARRAY[relation::oid::text, fork])::bigint, pg_relation_size(howdah.measurable(files, relation), fork));

CREATE FUNCTION howdah.pg_table_size(files jsonb, relation regclass) RETURNS bigint LANGUAGE sql
RETURN coalesce(howdah.size_of_parts(files, relation, '^(table|toast)'), pg_table_size(howdah.measurable(files, relation)));

CREATE FUNCTION howdah.pg_indexes_size(files jsonb, relation regclass) RETURNS bigint LANGUAGE sql
RETURN coalesce(howdah.size_of_parts(files, relation, '^index'), pg_indexes_size(howdah.measurable(files, relation)));

CREATE FUNCTION howdah.pg_total_relation_size(files jsonb, relation regclass) RETURNS bigint LANGUAGE sql
RETURN coalesce(howdah.size_of_parts(files, relation, ''), pg_total_relation_size(howdah.measurable(files, relation)));

CREATE FUNCTION howdah.report_databases() RETURNS jsonb LANGUAGE sql STABLE
RETURN (SELECT coalesce(jsonb_object_agg(datname, pg_database_size(oid)), '{}') FROM pg_database
        WHERE has_database_privilege(oid, 'CONNECT') OR pg_has_role('pg_read_all_stats', 'USAGE'));

-- `others` holds the report of each group but this one.
CREATE FUNCTION howdah.pg_database_size(others jsonb, database name) RETURNS bigint LANGUAGE sql
RETURN pg_database_size(database)
     + (SELECT coalesce(sum((report ->> database)::bigint), 0) FROM jsonb_array_elements(others) report);

CREATE FUNCTION howdah.pg_database_size(others jsonb, database oid) RETURNS bigint LANGUAGE sql
RETURN coalesce(howdah.pg_database_size(others, (SELECT datname FROM pg_database WHERE oid = database)),
                pg_database_size(database));

-- The size of each shard and reference table in this group. A reference table counts as shard 0.
CREATE FUNCTION howdah.report_shards() RETURNS jsonb LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
RETURN (SELECT coalesce(jsonb_agg(jsonb_build_object('name', t.relation::regclass::text, 'shard', coalesce(s.id, 0), 'size', (
            SELECT sum(fork.value::bigint)
            FROM howdah.stored_parts(coalesce(s.shard, t.relation)) p, jsonb_each(howdah.fork_sizes(p.id)) fork))), '[]')
        FROM howdah.tables t LEFT JOIN howdah.held_shards() s USING (relation) WHERE t.key IS NULL OR s.shard IS NOT NULL);
