-- pg_dump writes out the privileges on objects in pg_catalog, unless they are the initial ones.
INSERT INTO pg_init_privs
SELECT oid, 'pg_class'::regclass, 0, 'i'::"char", relacl FROM pg_class
WHERE relnamespace = 'pg_catalog'::regnamespace AND oid >= 16384 AND relacl IS NOT NULL
UNION ALL
SELECT oid, 'pg_proc'::regclass, 0, 'i', proacl FROM pg_proc
WHERE pronamespace = 'pg_catalog'::regnamespace AND oid >= 16384 AND proacl IS NOT NULL;

-- pg_dump forbids itself every view but the system's own, and these functions read one of Howdah's on its behalf.
DO $$
DECLARE
    reader regprocedure;
BEGIN
    FOR reader IN
        SELECT oid FROM pg_proc
        WHERE pronamespace = 'howdah'::regnamespace AND concat(prosrc, pg_get_function_sqlbody(oid)) ~ 'code_objects'
          AND current_setting('restrict_nonsystem_relation_kind', true) IS NOT NULL
    LOOP
        EXECUTE format('ALTER ROUTINE %s SET restrict_nonsystem_relation_kind = ''''', reader);
    END LOOP;
END $$;
