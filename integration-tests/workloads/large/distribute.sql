SELECT create_distributed_table('readings', 'id', shard_count => 1);
