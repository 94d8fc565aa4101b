-- How a table's rows are divided among its shards. `Layout` in the crate `common` says what the JSON means.

CREATE FUNCTION howdah.is_appended(relation oid) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM howdah.tables t WHERE t.relation = is_appended.relation AND t.layout ? 'Append');

-- The position of the rows of an append table's shard.
CREATE FUNCTION howdah.shard_of(store oid) RETURNS int LANGUAGE plpgsql STABLE PARALLEL SAFE
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT min_hash FROM howdah.stores WHERE shard = store);
END $$;

-- SQL for a row's position. `prefix` goes before a column's name, and `store` is SQL for the row's shard.
CREATE FUNCTION howdah.position_expression(relation oid, prefix text DEFAULT '', store text DEFAULT 'tableoid')
RETURNS text LANGUAGE sql STABLE
RETURN (SELECT CASE
            WHEN t.layout ? 'Append' THEN format('howdah.shard_of(%s)', store)
            WHEN t.layout ? 'Single' THEN '0'
            WHEN points IS NULL THEN format('coalesce(howdah.hash(%s), 0)', key_name)
            ELSE format('coalesce(width_bucket(%s::%s%s, %L::%2$s[]), 0)', key_name, points ->> 'sql_type',
                        ' COLLATE ' || (points ->> 'collation'), ARRAY(SELECT jsonb_array_elements_text(points -> 'values')))
            END
        FROM howdah.tables t, howdah.column_list(t.relation, ARRAY[t.key], prefix || '%I') key_name,
             jsonb_extract_path(t.layout, 'Range') points
        WHERE t.relation = position_expression.relation AND t.key IS NOT NULL);

-- The text of a split point or a bound, which reads the same in every session.
CREATE FUNCTION howdah.bound_text(value anyelement) RETURNS text LANGUAGE plpgsql STABLE SET TimeZone = UTC AS $$
BEGIN
    RETURN value::text;
END $$;
CALL howdah.make_exact('howdah.bound_text');

-- The type and the collation by which a range table's keys are ordered.
CREATE FUNCTION howdah.key_order(relation oid, key int2) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT jsonb_build_object(
                'sql_type', CASE WHEN base = ANY ('{int2,int4}'::regtype[]) THEN 'bigint'
                                 WHEN base = 'varchar'::regtype THEN 'text' ELSE format_type(base, -1) END,
                'collation', nullif(attcollation, 0)::regcollation::text)
            FROM pg_attribute, howdah.type_chain(atttypid) chain, LATERAL (SELECT chain[cardinality(chain)]) types (base)
            WHERE (attrelid, attnum) = (relation, key));
END $$;

-- The given split points, or else those that divide the table's rows evenly.
CREATE FUNCTION howdah.split_points(shell regclass, key int2, given jsonb, count int) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    ordering jsonb := howdah.key_order(shell, key);
    name text := howdah.column_list(shell, ARRAY[key], '%I');
    candidates text := 'SELECT jsonb_array_elements_text($1)';
    points text[];
BEGIN
    IF given IS NULL THEN
        candidates := format('SELECT unnest(percentile_disc($2) WITHIN GROUP (ORDER BY %s)) FROM %s', name, shell);
    ELSIF given @> '[null]' THEN
        RAISE null_value_not_allowed USING MESSAGE = 'split_points must not hold NULL';
    END IF;
    EXECUTE format('SELECT ARRAY(SELECT howdah.bound_text(point)
                                 FROM (SELECT DISTINCT value::%s%s FROM (%s) candidates (value)) points (point)
                                 WHERE point IS NOT NULL ORDER BY point)',
                   ordering ->> 'sql_type', ' COLLATE ' || (ordering ->> 'collation'), candidates)
    INTO points USING given, ARRAY(SELECT n::float8 / count FROM generate_series(1, count - 1) n);
    IF given IS NULL AND points = '{}' AND count > 1 THEN
        RAISE NOTICE USING MESSAGE = format('table "%s" has no rows to take bounds from, so it gets one shard', shell),
            HINT = 'Pass split_points to create_distributed_table.';
    END IF;
    RETURN ordering || jsonb_build_object('values', points);
END $$;

CREATE FUNCTION howdah.max_shard_size() RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    size bigint := pg_catalog.pg_size_bytes(
        coalesce(nullif(pg_catalog.current_setting('howdah.max_shard_size', true), ''), '1GB'));
BEGIN
    IF size < 8192 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'howdah.max_shard_size must be at least 8kB';
    END IF;
    RETURN size;
END $$;

-- The layout and the shard count that a request asks for. `peer` is the table to share them with, if any.
CREATE FUNCTION howdah.choose_layout(shell regclass, key int2, request jsonb, peer howdah.tables) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    kind text := request ->> 'type';
    count int := request ->> 'shard_count';
    layout jsonb := '"Hash"';
BEGIN
    IF peer.relation IS NOT NULL THEN
        layout := peer.layout;
        IF NOT layout ? initcap(kind) OR (layout -> 'Range') - 'values' <> howdah.key_order(shell, key) THEN
            RAISE invalid_parameter_value USING
                MESSAGE = format('cannot colocate tables %s and %s', howdah.name_of(peer.relation), howdah.name_of(shell)),
                DETAIL = 'Their distribution types differ, or the order of their distribution columns.';
        END IF;
    ELSIF kind = 'range' THEN
        layout := jsonb_build_object('Range', howdah.split_points(shell, key, nullif(request -> 'split_points', 'null'), count));
        count := jsonb_array_length(layout #> '{Range,values}') + 1;
    ELSIF kind = 'append' THEN
        layout := '{"Append": {"open": null}}';
        count := greatest(ceil(pg_relation_size(shell)::numeric / howdah.max_shard_size()), 1);
    END IF;
    RETURN jsonb_build_object('layout', layout, 'shard_count', count);
END $$;
