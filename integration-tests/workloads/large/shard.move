SELECT shardid, s.nodename AS source, s.nodeport AS source_port, n.nodename AS target, n.nodeport AS target_port
FROM citus_shards s JOIN pg_dist_node n ON n.shouldhaveshards AND (n.nodename, n.nodeport) <> (s.nodename, s.nodeport)
WHERE table_name = 'readings'::regclass AND n.noderole = 'primary' LIMIT 1 \gset
SELECT citus_move_shard_placement(:shardid, :'source', :source_port, :'target', :target_port);
