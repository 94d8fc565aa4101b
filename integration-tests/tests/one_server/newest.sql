CREATE TABLE sums (k int, n int, next int GENERATED ALWAYS AS (n + 1) VIRTUAL);
SELECT create_distributed_table('sums', 'k');
INSERT INTO sums SELECT n, n FROM generate_series(1, 20) n;
ALTER TABLE sums ALTER next SET EXPRESSION AS (n + 2);
TABLE sums;
