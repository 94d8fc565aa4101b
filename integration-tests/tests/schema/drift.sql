-- Lists the ways in which one group's shards differ from their shells. It shares no code with the reconciler.
WITH pairs AS (
    SELECT shell.oid AS shell, shard.oid AS shard
    FROM pg_class shard JOIN pg_namespace n ON n.oid = shard.relnamespace
    JOIN pg_depend d ON (d.classid, d.objid, d.refclassid) = ('pg_class'::regclass, shard.oid, 'pg_class'::regclass)
    JOIN pg_class shell ON shell.oid = d.refobjid
    WHERE n.nspname ~ '^howdah_shard_\d' AND shard.relkind IN ('r', 'p')
      AND shell.relnamespace::regnamespace::text !~ '^howdah_shard_'
), facts (relation, fact) AS (
    SELECT oid, concat_ws(' ', relname, relowner, relpersistence, relrowsecurity, relforcerowsecurity, reloptions, relreplident)
    FROM pg_class
    UNION ALL
    SELECT oid, concat_ws(' ', grantee, privilege_type) FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
    UNION ALL
    SELECT attrelid, concat_ws(' ', attnum, attname, atttypid, atttypmod, attcollation, attnotnull, attgenerated, attstorage,
                               attstattarget, substring(attoptions::text FROM 'n_distinct=\d+'), cardinality(attacl))
    FROM pg_attribute WHERE attnum > 0 AND NOT attisdropped
    UNION ALL
    SELECT adrelid, adnum || expression FROM pg_attrdef, pg_get_expr(adbin, adrelid) expression WHERE expression !~ 'nextval|no_sequence'
    UNION ALL
    SELECT oid, concat_ws(' ', pg_get_partkeydef(oid), pg_get_expr(relpartbound, 0)) FROM pg_class WHERE relkind IN ('r', 'p')
    UNION ALL
    SELECT coalesce(indrelid, inhrelid), inhrelid::regclass || ' of ' || inhparent::regclass
    FROM pg_inherits LEFT JOIN pg_index ON indexrelid = inhrelid
    UNION ALL
    SELECT indrelid, concat_ws(' ', indisvalid, pg_get_indexdef(indexrelid)) FROM pg_index
    UNION ALL
    SELECT conrelid, conname || pg_get_constraintdef(oid) FROM pg_constraint WHERE conname <> 'howdah_hash'
    UNION ALL
    SELECT tgrelid, tgenabled::text || pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal AND tgname !~* '^howdah_'
    UNION ALL
    SELECT polrelid, concat_ws(' ', polname, polcmd, polroles, pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))
    FROM pg_policy
), unqualified AS (
    SELECT relation, regexp_replace(fact, '\m[a-z_]\w*\.', '', 'g') AS fact FROM facts
    WHERE relation IN (SELECT shell FROM pairs UNION SELECT shard FROM pairs)
)
SELECT coalesce(string_agg(DISTINCT fact, '; '), 'none')
FROM (SELECT shard, fact FROM pairs JOIN unqualified ON relation = shell) wanted
FULL JOIN (SELECT shard, fact FROM pairs JOIN unqualified ON relation = shard) present USING (shard, fact)
WHERE wanted.shard IS NULL OR present.shard IS NULL
