-- During transfer.pgbench
SELECT nodename, nodeport FROM pg_dist_node WHERE noderole = 'primary' ORDER BY nodeid DESC LIMIT 1 \gset
SELECT citus_drain_node(:'nodename', :nodeport);
SELECT citus_set_node_property(:'nodename', :nodeport, 'shouldhaveshards', true);
