-- Adds up the shards' partial sums and counts. Unlike sum(), it keeps their type, so the result has the type that
-- PostgreSQL gives the whole sum.

CREATE AGGREGATE howdah.sum(int8) (SFUNC = int8pl, STYPE = int8, PARALLEL = SAFE);
CREATE AGGREGATE howdah.sum(numeric) (SFUNC = numeric_add, STYPE = numeric, PARALLEL = SAFE);
CREATE AGGREGATE howdah.sum(float4) (SFUNC = float4pl, STYPE = float4, PARALLEL = SAFE);
CREATE AGGREGATE howdah.sum(float8) (SFUNC = float8pl, STYPE = float8, PARALLEL = SAFE);
CREATE AGGREGATE howdah.sum(interval) (SFUNC = interval_pl, STYPE = interval, PARALLEL = SAFE);
CREATE AGGREGATE howdah.sum(money) (SFUNC = cash_pl, STYPE = money, PARALLEL = SAFE);
