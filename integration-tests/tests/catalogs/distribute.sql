SELECT create_reference_table('plans');
SELECT create_reference_table('colours');
SELECT create_distributed_table('tenants', 'tenant', shard_count => 4);
SELECT create_distributed_table('orders', 'tenant', colocate_with => 'tenants');
SELECT create_distributed_table('visits', 'tenant', colocate_with => 'tenants');
SELECT create_distributed_table('loners', 'k', colocate_with => 'none', shard_count => 4);
SELECT create_distributed_table('howdah_notes', 'id', shard_count => 3);
SELECT create_distributed_table('"Back Office"."Day Book"', 'The Day', 'range',
                                split_points => ARRAY[date '2024-02-01', '2024-03-01']);
SELECT create_distributed_table('"Back Office".weeks', 'day', 'range', colocate_with => '"Back Office"."Day Book"');
SELECT create_distributed_table('events', 'at', 'append');
SELECT create_global_index('orders', 'id, lower(note)');
SELECT citus_schema_distribute('acme');
SELECT create_distributed_table('invoices', NULL, colocate_with => 'none');
SELECT create_distributed_table('invoice_lines', NULL, colocate_with => 'invoices');
SELECT create_distributed_function('spent(bigint)', 'who', 'tenants');
