-- pg_dump writes out the privileges on objects in pg_catalog, unless they are the initial ones.
INSERT INTO pg_init_privs
SELECT oid, 'pg_class'::regclass, 0, 'i'::"char", relacl FROM pg_class
WHERE relnamespace = 'pg_catalog'::regnamespace AND oid >= 16384 AND relacl IS NOT NULL
UNION ALL
SELECT oid, 'pg_proc'::regclass, 0, 'i', proacl FROM pg_proc
WHERE pronamespace = 'pg_catalog'::regnamespace AND oid >= 16384 AND proacl IS NOT NULL;
