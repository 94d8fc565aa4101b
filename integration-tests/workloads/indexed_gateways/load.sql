INSERT INTO gateways (source_name, source_id, tenant_id)
SELECT (i % 5000)::text, i::text, md5((i % 997)::text)::uuid FROM generate_series(1, 100000) i;
-- A system that has no global indexes gets the ordinary one.
SELECT to_regproc('create_global_index') IS NOT NULL AS has_global_indexes \gset
\if :has_global_indexes
SELECT create_global_index('gateways', 'source_name, lower(source_id)');
\else
CREATE INDEX ON gateways (source_name, lower(source_id));
\endif
ANALYZE gateways;
