-- Every join has NULLs, and rows without a partner on both sides.
INSERT INTO regions SELECT i, 'region ' || i FROM generate_series(0, 6) i;
INSERT INTO buyers SELECT i, nullif(i % 9, 5), 'buyer ' || i, 'c' || nullif(i % 23, 7), i % 400 * 1.25 FROM generate_series(0, {sales} / 4) i;
INSERT INTO sales SELECT i, nullif(abs(hashint4(i) % ({sales} / 5)) * 3 / 2, 9), date '2024-01-01' + i % 90, 'c' || nullif(i % 29, 3), round(i % 997 / 3.0, i % 3), repeat(md5(i::text), 5) FROM generate_series(1, {sales}) i;
INSERT INTO lines SELECT i, n, nullif((i * 7 + n * 13) % 70, 11), nullif((i + n) % 6, 0), i % 50 / 4.0 FROM generate_series(3, {sales} + 5) i, generate_series(1, i % 4) n;
INSERT INTO items SELECT i, 'kind ' || nullif(i % 5, 4), i * i % 31, ARRAY['t' || i % 3, NULL] FROM generate_series(5, 80) i;
INSERT INTO watched VALUES (3, 'late'), (3, 'rude'), (12, NULL), (NULL, 'unknown'), (-1, 'gone');
ANALYZE;
