-- The ways in which one group's shards differ from their shells, as `howdah check` finds them.
SELECT coalesce(string_agg(relation::regclass || ': ' || drift, '; '), 'none') FROM howdah.tables, howdah.drift(relation)
