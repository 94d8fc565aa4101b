INSERT INTO readings
SELECT n, n % 1000, timestamptz '2025-01-01Z' + n * interval '1 s', n / 7.0, repeat(md5(n::text), 6)
FROM generate_series(1, 4200000) n;
CHECKPOINT;
