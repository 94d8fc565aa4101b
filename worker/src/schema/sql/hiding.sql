-- Which objects clients must not see in the catalogs. disguises.sql filters each catalog by these.
--
-- PostgreSQL inlines them, so they cost one index probe for a look-up and one hash table for a scan. They are not views,
-- because pg_dump forbids itself all but the system's own.

CREATE FUNCTION howdah.hidden_schemas() RETURNS TABLE (id oid) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT oid FROM pg_namespace WHERE howdah.is_hidden(nspname);
END;

-- A TOAST table and its index are named after their table.
CREATE FUNCTION howdah.hidden_relations() RETURNS TABLE (id oid) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT c.oid FROM pg_class c
    WHERE c.oid >= 16384 AND (CASE WHEN c.relnamespace = 'pg_toast'::regnamespace AND c.relname ~ '^pg_toast_\d+(_|$)'
                                   THEN (SELECT relnamespace FROM pg_class WHERE oid = split_part(c.relname, '_', 3)::oid)
                                   ELSE c.relnamespace END IN (SELECT id FROM howdah.hidden_schemas())) IS TRUE;
END;

CREATE FUNCTION howdah.hidden_functions() RETURNS TABLE (id oid) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT oid FROM pg_proc WHERE oid >= 16384 AND (pronamespace IN (SELECT id FROM howdah.hidden_schemas())) IS TRUE;
END;

-- Those that run Howdah's functions, and those that a shard's foreign key puts on a reference table.
CREATE FUNCTION howdah.hidden_triggers() RETURNS TABLE (id oid, relation oid, name name) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT oid, tgrelid, tgname FROM pg_trigger
    WHERE EXISTS (SELECT FROM howdah.hidden_functions() WHERE id = tgfoid)
       OR EXISTS (SELECT FROM howdah.hidden_relations() WHERE id = tgrelid)
       OR EXISTS (SELECT FROM howdah.hidden_relations() WHERE id = tgconstrrelid);
END;

-- Every object that is in a hidden schema, or is a part of a hidden relation.
DO $$ BEGIN
    EXECUTE (SELECT format($sql$
        CREATE FUNCTION howdah.hidden_objects() RETURNS TABLE (catalog oid, id oid) LANGUAGE sql STABLE BEGIN ATOMIC
            SELECT 'pg_namespace'::regclass::oid, id FROM howdah.hidden_schemas()
            UNION ALL SELECT 'pg_class'::regclass::oid, id FROM howdah.hidden_relations()
            UNION ALL SELECT 'pg_trigger'::regclass::oid, id FROM howdah.hidden_triggers()
            UNION ALL SELECT 'pg_event_trigger'::regclass::oid, oid FROM pg_event_trigger
                      WHERE evtfoid IN (SELECT id FROM howdah.hidden_functions())
            UNION ALL %s;
        END $sql$,
        string_agg(format('SELECT %s::oid, o.oid FROM %s o
                           WHERE o.oid >= 16384 AND EXISTS (SELECT FROM howdah.hidden_%s() h WHERE h.id = o.%I)',
                          c.oid, c.relname, CASE WHEN a.attname ~ 'namespace$' THEN 'schemas' ELSE 'relations' END, a.attname),
                   ' UNION ALL '))
        FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid
        WHERE c.relnamespace = 'pg_catalog'::regnamespace AND c.relkind = 'r' AND c.relname <> 'pg_class'
          AND a.attname ~ 'namespace$|^(adrelid|polrelid|ev_class|stxrelid)$'
          AND has_table_privilege('public', c.oid, 'SELECT'));
END $$;

-- Whether a table has a trigger that clients see, or else no hidden one that could have set relhastriggers.
CREATE FUNCTION howdah.shows_triggers(relation oid) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT bool_and(howdah.is_own_function(t.tgfoid) OR EXISTS (SELECT FROM howdah.stores WHERE shard = t.tgconstrrelid))
            FROM pg_trigger t WHERE t.tgrelid = relation) IS NOT TRUE;
END $$;

-- On a reference table the triggers of a shell's foreign key are turned off, because those of its shards' keys act.
CREATE FUNCTION howdah.shown_trigger_state(state "char", is_internal boolean, relation oid, other oid) RETURNS "char"
LANGUAGE sql STABLE
RETURN CASE WHEN state = 'D' AND is_internal AND howdah.is_reference(relation) AND howdah.is_distributed(other) THEN 'O'
            ELSE state END;

-- Whether users' views among these relations must be replaced by their definitions, for the planner to filter what they
-- read. PostgreSQL records no dependency on its own catalogs. Those that few roles may read need the owner's rights.
CREATE FUNCTION howdah.read_catalogs(relations oid[]) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT bool_or(definition ~ '\m(pg_|citus_|howdah[_.]|get_shard_id_)')
                   AND (current_setting('is_superuser')::boolean
                        OR NOT bool_or(definition ~ '\mpg_(authid|statistic|largeobject|subscription|user_mapping)'))
            FROM pg_class, pg_get_viewdef(oid) definition WHERE oid = ANY (relations) AND oid >= 16384 AND relkind = 'v'
                                                              AND relnamespace <> 'pg_catalog'::regnamespace) IS TRUE;
END $$;

-- These views leave hidden objects out by themselves, whoever reads them. The catalogs' own tables cannot be made to.
DO $$
DECLARE
    view record;
BEGIN
    FOR view IN
        SELECT c.oid::regclass AS name, string_agg(CASE a.attname
            WHEN 'trigger_name' THEN 'EXISTS (SELECT FROM howdah.hidden_triggers() WHERE name = trigger_name AND relation =
                                              howdah.find(format(''%I.%I'', event_object_schema, event_object_table)))'
            ELSE format('howdah.is_hidden(%I)', a.attname) END, ' OR ') AS is_hidden
        FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid
        WHERE c.relkind = 'v' AND a.attname ~ '_schema$|^schema_?name$|^trigger_name$'
          AND (c.relnamespace = 'information_schema'::regnamespace
               OR c.relname ~ '^pg_(tables|indexes|views|sequences|policies)$')
        GROUP BY c.oid
    LOOP
        EXECUTE format('CREATE OR REPLACE VIEW %s AS SELECT * FROM (%s) every_row WHERE (%s) IS NOT TRUE',
                       view.name, regexp_replace(replace(rtrim(pg_get_viewdef(view.name), ';'), 'p.prosrc', 'howdah.as_given(p.prosrc)'),
                                                 '\m(pg_get_viewdef|pg_column_is_updatable)\(', 'howdah.\&', 'g'), view.is_hidden);
    END LOOP;
END $$;
