-- The functions that add, drain and remove workers, and that run the rebalancer.
--
-- Those that wait only leave an order. The coordinator carries it out once the statement's transaction has ended, so
-- that nothing is held which a move would wait for.

CREATE FUNCTION howdah.weigh_shards() RETURNS TABLE (id bigint, bytes numeric, rows numeric)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp BEGIN ATOMIC
    SELECT id, sum(pg_total_relation_size(shard)),
           sum(pg_stat_get_tuples_returned(shard) + pg_stat_get_tuples_inserted(shard) + pg_stat_get_tuples_updated(shard)
               + pg_stat_get_tuples_deleted(shard)
               + (SELECT coalesce(sum(pg_stat_get_tuples_returned(indexrelid)), 0) FROM pg_index WHERE indrelid = shard))
    FROM howdah.shards GROUP BY id;
END;

CREATE FUNCTION howdah.check_superuser() RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT pg_catalog.current_setting('is_superuser')::boolean THEN
        RAISE insufficient_privilege USING MESSAGE = 'must be superuser to manage workers and shards';
    END IF;
END $$;

-- `details` is the rest of the coordinator's `Order`.
CREATE FUNCTION howdah.leave_order(action text, details jsonb DEFAULT '{}') RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_superuser();
    PERFORM howdah.provide('orders', howdah.provided('orders') || (details || jsonb_build_object('action', action)));
END $$;

-- Any role can write the setting that holds them, so the role is checked again.
CREATE FUNCTION howdah.take_orders() RETURNS jsonb LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_superuser() WHERE howdah.provided('orders') <> '[]';
    RETURN howdah.provided('orders');
END $$;

CREATE FUNCTION howdah.group_at(nodename text, nodeport int) RETURNS int
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known int := (SELECT min(id) FROM jsonb_to_recordset(howdah.provided('layout') -> 'roster') AS (id int, host text, port int)
                  WHERE port = nodeport AND (host = nodename OR ARRAY[host, nodename] <@ '{localhost,127.0.0.1}'));
BEGIN
    IF known IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = format('no worker has registered at %s:%s', nodename, nodeport),
            HINT = 'A worker registers when "howdah worker" starts. pg_dist_node lists their addresses.';
    END IF;
    RETURN known;
END $$;

CREATE FUNCTION pg_catalog.citus_add_node(nodename text, nodeport int) RETURNS int LANGUAGE sql STRICT BEGIN ATOMIC
    SELECT howdah.leave_order('add', jsonb_build_object('group', howdah.group_at(nodename, nodeport)));
    SELECT howdah.group_at(nodename, nodeport);
END;

CREATE FUNCTION pg_catalog.master_add_node(nodename text, nodeport int) RETURNS int LANGUAGE sql STRICT
RETURN pg_catalog.citus_add_node(nodename, nodeport);

CREATE FUNCTION pg_catalog.citus_remove_node(nodename text, nodeport int) RETURNS void LANGUAGE sql STRICT
RETURN howdah.leave_order('remove', jsonb_build_object('group', howdah.group_at(nodename, nodeport)));

CREATE FUNCTION pg_catalog.citus_set_node_property(nodename text, nodeport int, property text, value boolean) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF property <> 'shouldhaveshards' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'only the property "shouldhaveshards" can be set';
    END IF;
    PERFORM howdah.leave_order('mark', jsonb_build_object('group', howdah.group_at(nodename, nodeport), 'is_draining', NOT value));
END $$;

-- The coordinator's `Asked`. Writes never wait for a copy, whatever the mode.
CREATE FUNCTION howdah.rebalance_wish(relation regclass, threshold real, max_shard_moves int, excluded_shard_list bigint[],
                                      shard_transfer_mode text, drain_only boolean, rebalance_strategy name) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF shard_transfer_mode IN ('auto', 'force_logical', 'block_writes') IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = format('unknown shard_transfer_mode %L', shard_transfer_mode);
    ELSIF rebalance_strategy NOT IN ('by_size_and_load', 'by_disk_size', 'by_shard_count') THEN
        RAISE invalid_parameter_value USING MESSAGE = format('unknown rebalance_strategy %L', rebalance_strategy),
            HINT = 'There are by_size_and_load, by_disk_size and by_shard_count.';
    ELSIF max_shard_moves < 0 OR threshold NOT BETWEEN 0 AND 1 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'max_shard_moves must not be negative, and threshold must be a fraction';
    END IF;
    RETURN jsonb_strip_nulls(jsonb_build_object(
        'colocation', CASE WHEN relation IS NOT NULL THEN coalesce((howdah.placed(relation)).colocation, 0) END,
        'parallelism', nullif(current_setting('howdah.rebalance_parallelism', true), '')::int,
        'bytes_per_second', nullif(pg_size_bytes(nullif(current_setting('howdah.rebalance_bandwidth', true), '')), 0),
        'wish', jsonb_build_object('strategy', substr(rebalance_strategy, length('by_') + 1), 'tolerance', threshold,
                                   'only_drains', drain_only, 'max_moves', max_shard_moves,
                                   'excluded', ARRAY(SELECT id & 2147483647 FROM unnest(excluded_shard_list) id WHERE id >= 0))));
END $$;

CREATE FUNCTION pg_catalog.citus_drain_node(nodename text, nodeport int, shard_transfer_mode text DEFAULT 'auto',
                                            rebalance_strategy name DEFAULT NULL) RETURNS void LANGUAGE sql
RETURN howdah.leave_order('drain', jsonb_build_object(
    'group', howdah.group_at(nodename, nodeport),
    'asked', howdah.rebalance_wish(NULL, NULL, NULL, NULL, shard_transfer_mode, true, rebalance_strategy)));

CREATE FUNCTION pg_catalog.rebalance_table_shards(
    relation regclass DEFAULT NULL, threshold real DEFAULT NULL, max_shard_moves int DEFAULT NULL,
    excluded_shard_list bigint[] DEFAULT '{}', shard_transfer_mode text DEFAULT 'auto', drain_only boolean DEFAULT false,
    rebalance_strategy name DEFAULT NULL
) RETURNS void LANGUAGE sql
RETURN howdah.leave_order('rebalance', jsonb_build_object('asked', howdah.rebalance_wish(
    relation, threshold, max_shard_moves, excluded_shard_list, shard_transfer_mode, drain_only, rebalance_strategy)));

CREATE FUNCTION pg_catalog.citus_rebalance_wait() RETURNS void LANGUAGE sql RETURN howdah.leave_order('wait');

CREATE FUNCTION pg_catalog.citus_rebalance_stop() RETURNS void LANGUAGE sql RETURN howdah.leave_order('stop');

-- The next two functions have a result, so the coordinator does their work before the statement. It learns their
-- arguments from these, and provides its answers under what these return.
CREATE FUNCTION howdah.citus_rebalance_start(rebalance_strategy name DEFAULT NULL, drain_only boolean DEFAULT false,
                                             shard_transfer_mode text DEFAULT 'auto') RETURNS jsonb LANGUAGE sql BEGIN ATOMIC
    SELECT howdah.check_superuser();
    SELECT howdah.rebalance_wish(NULL, NULL, NULL, NULL, shard_transfer_mode, drain_only, rebalance_strategy) || '{"starts": true}';
END;

CREATE FUNCTION howdah.get_rebalance_table_shards_plan(
    relation regclass DEFAULT NULL, threshold real DEFAULT NULL, max_shard_moves int DEFAULT NULL,
    excluded_shard_list bigint[] DEFAULT '{}', drain_only boolean DEFAULT false, rebalance_strategy name DEFAULT NULL
) RETURNS jsonb LANGUAGE sql BEGIN ATOMIC
    SELECT howdah.check_superuser();
    SELECT howdah.rebalance_wish(relation, threshold, max_shard_moves, excluded_shard_list, 'auto', drain_only, rebalance_strategy);
END;

CREATE FUNCTION howdah.answer_to(asked jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    answer jsonb := howdah.provided('rebalance') -> asked::text;
BEGIN
    IF answer IS NULL THEN
        PERFORM howdah.refuse('the rebalancer needs arguments that are known before the statement runs',
                              'Pass constants or parameters.');
    END IF;
    RETURN nullif(answer, 'null');
END $$;

-- NULL if nothing has to move.
CREATE FUNCTION pg_catalog.citus_rebalance_start(rebalance_strategy name DEFAULT NULL, drain_only boolean DEFAULT false,
                                                 shard_transfer_mode text DEFAULT 'auto') RETURNS bigint LANGUAGE sql
RETURN howdah.answer_to(howdah.citus_rebalance_start(rebalance_strategy, drain_only, shard_transfer_mode))::bigint;

-- A move in another database has one row, with no table.
CREATE FUNCTION pg_catalog.get_rebalance_table_shards_plan(
    relation regclass DEFAULT NULL, threshold real DEFAULT NULL, max_shard_moves int DEFAULT NULL,
    excluded_shard_list bigint[] DEFAULT '{}', drain_only boolean DEFAULT false, rebalance_strategy name DEFAULT NULL
) RETURNS TABLE (table_name regclass, shardid bigint, shard_size bigint, sourcename text, sourceport int, targetname text,
                 targetport int) LANGUAGE sql BEGIN ATOMIC
    SELECT t.relation::regclass, howdah.citus_shard_id(t.relation, m.shard), coalesce(s.shard_size, m.bytes),
           source.host, source.port, target.host, target.port
    FROM ROWS FROM (jsonb_to_recordset(howdah.answer_to(howdah.get_rebalance_table_shards_plan(
                        $1, threshold, max_shard_moves, excluded_shard_list, drain_only, rebalance_strategy)))
                    AS (database oid, colocation bigint, shard bigint, "from" int, "to" int, bytes bigint)) WITH ORDINALITY m
    JOIN howdah.nodes() source ON source.id = m."from"
    JOIN howdah.nodes() target ON target.id = m."to"
    LEFT JOIN howdah.tables t
        ON t.colocation = m.colocation AND m.database = (SELECT oid FROM pg_database WHERE datname = current_database())
    LEFT JOIN pg_catalog.citus_shards s ON s.shardid = howdah.citus_shard_id(t.relation, m.shard)
    ORDER BY m.ordinality, t.relation;
END;

CREATE FUNCTION pg_catalog.citus_rebalance_status()
RETURNS TABLE (job_id bigint, state text, job_type name, description text, started_at timestamptz, details jsonb)
LANGUAGE sql BEGIN ATOMIC
    SELECT howdah.check_superuser();
    SELECT id, job.state, purpose, format('Move %s shards', moves), to_timestamp(started / 1e6), job.details
    FROM jsonb_to_recordset(howdah.provided('jobs')) job (id bigint, state text, purpose name, moves int, started bigint, details jsonb);
END;
