-- For each entry that this group's rows need, and for each that it holds: its index, value, key hash and signed count.
SELECT concat_ws(' ', g.id, line[1], line[2]), (line[3])::bigint
FROM howdah.tables t, howdah.global_indexes(t.relation) g JOIN pg_index i ON i.indexrelid = g.index,
LATERAL (
    SELECT format('SELECT ARRAY[regexp_replace(e::text, ''(,[^,]*){2}$'', '')''), key_hash::text, (-rows)::text] AS line FROM %s e',
                  g.entries)
    UNION ALL
    SELECT format('SELECT ARRAY[%s(%s), %s::text, ''1''] AS line FROM %s', howdah.index_part('entry', g.id),
                  howdah.column_list(t.relation, howdah.index_inputs(i), '%I'), howdah.position_expression(t.relation), shard::regclass)
    FROM howdah.shards WHERE relation = t.relation) queries (query),
pg_temp.lines(query) line
WHERE line[1] IS NOT NULL
