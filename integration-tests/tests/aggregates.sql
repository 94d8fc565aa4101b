-- Variance, with each type's own scale.
SELECT variance(kind), var_pop(small), stddev(small), stddev_pop(large), var_samp(exact), stddev_samp(exact) FROM readings
SELECT site, variance(rough), stddev(fine), stddev_pop(fine) FILTER (WHERE kind = 1), stddev(exact / 3) FROM readings GROUP BY 1
SELECT small, variance(exact), stddev_pop(large), stddev(rough), var_pop(wild) FROM readings WHERE small < 200 GROUP BY 1
SELECT variance(wild), stddev(wild) FILTER (WHERE id > 1), stddev(wild) FILTER (WHERE id > 2), stddev(wild) FILTER (WHERE id = 1), var_pop(wild) FILTER (WHERE id = 1) FROM readings
SELECT variance(small), stddev(fine), corr(fine, id), regr_count(fine, id), count(DISTINCT site) FROM readings WHERE fine < 0
-- Regression and the rest.
SELECT kind, corr(fine, id), covar_pop(fine, large), covar_samp(id, fine), regr_count(small, id), regr_slope(fine, id), regr_intercept(fine, id), regr_r2(fine, id), regr_avgx(fine, small), regr_avgy(fine, small), regr_sxx(id, rough), regr_syy(id, rough), regr_sxy(id, fine) FROM readings GROUP BY 1
SELECT bit_xor(small), range_agg(int4range(small, small + 1)), avg(span), avg(rough), sum(large) FROM readings WHERE small IS NOT NULL
-- Distinct values.
SELECT count(DISTINCT token), sum(exact), avg(fine), stddev(small) FROM readings
SELECT count(DISTINCT small), sum(DISTINCT small), avg(DISTINCT small), count(*) FROM readings
SELECT site, count(DISTINCT small), avg(DISTINCT small), min(span) FROM readings GROUP BY site ORDER BY 2, 1 LIMIT 4
SELECT count(DISTINCT site) FILTER (WHERE kind = 1), count(DISTINCT kind), count(DISTINCT site) FROM readings
SELECT site, count(DISTINCT id), count(DISTINCT id) FILTER (WHERE kind = 0) FROM readings GROUP BY 1
-- Grouping sets.
SELECT site, kind, grouping(site, kind), count(*), avg(exact), stddev(small) FROM readings GROUP BY CUBE (site, kind) ORDER BY 3, 1, 2
SELECT small % 2 AS odd, site, sum(large) FROM readings r GROUP BY ROLLUP (odd, 2), r.kind HAVING grouping(site) = 1
SELECT site, count(*), count(DISTINCT kind), sum(kind) FROM readings GROUP BY DISTINCT GROUPING SETS ((site, kind), (site), (), ())
SELECT count(*), max(site) FROM readings WHERE fine < 0 GROUP BY ROLLUP (site)
SELECT kind, count(DISTINCT id) FROM readings GROUP BY ROLLUP (kind) -- gathered
SELECT r.kind + 1 FROM readings r GROUP BY GROUPING SETS ((kind + 1), (kind)) -- gathered
-- Groups that are finished where they meet.
SELECT small, count(*), sum(exact) FROM readings GROUP BY 1 HAVING count(*) > 2
SELECT count(*) AS n, small FROM readings GROUP BY small ORDER BY sum(id) DESC, n, small LIMIT 5 OFFSET 2
SELECT DISTINCT count(*) FROM readings GROUP BY small
WITH recent AS (SELECT * FROM readings WHERE id > 100) SELECT site, kind, rank() OVER (PARTITION BY site ORDER BY sum(id)) FROM recent GROUP BY 1, 2
SELECT site, percentile_cont(ARRAY[0.1, 0.5]) WITHIN GROUP (ORDER BY fine), mode() WITHIN GROUP (ORDER BY small), md5(string_agg(id::text, ',' ORDER BY id)) FROM readings GROUP BY 1
SELECT id, sum(small) OVER w, lag(exact) OVER w FROM readings WINDOW w AS (PARTITION BY site ORDER BY id) ORDER BY id DESC LIMIT 20
-- Percentiles of a whole table.
SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY fine), percentile_cont(0.99) WITHIN GROUP (ORDER BY small), percentile_cont(0.3) WITHIN GROUP (ORDER BY span) FROM readings
SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY token), percentile_disc(0.1) WITHIN GROUP (ORDER BY site), count(*) FROM readings
SELECT percentile_cont(0) WITHIN GROUP (ORDER BY large), percentile_cont(1) WITHIN GROUP (ORDER BY exact), percentile_disc(0) WITHIN GROUP (ORDER BY id), percentile_disc(1) WITHIN GROUP (ORDER BY id) FROM readings
SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY rough), percentile_cont(0.7) WITHIN GROUP (ORDER BY fine) FROM readings WHERE id < 5
SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY fine), percentile_disc(0.5) WITHIN GROUP (ORDER BY site) FROM readings WHERE fine < 0
SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY fine DESC), percentile_disc(0.25) WITHIN GROUP (ORDER BY site DESC NULLS LAST), percentile_cont(1 / 3.0) WITHIN GROUP (ORDER BY small DESC) FILTER (WHERE kind = 1) FROM readings
SELECT percentile_cont(ARRAY[0.9, 0.1, NULL, 0.9, 0, 1]) WITHIN GROUP (ORDER BY fine), percentile_disc(ARRAY[0.3, 0.301]) WITHIN GROUP (ORDER BY token DESC) FROM readings
SELECT percentile_cont('[0:1][3:4]={{0.2,0.4},{NULL,0.1}}'::float8[]) WITHIN GROUP (ORDER BY span DESC), percentile_disc('[2:3]={0.5,0.6}'::numeric[]) WITHIN GROUP (ORDER BY site) FROM readings
SELECT percentile_cont('{}'::float8[]) WITHIN GROUP (ORDER BY fine), percentile_disc(NULL::float8[]) WITHIN GROUP (ORDER BY site), percentile_disc(NULL::float8) WITHIN GROUP (ORDER BY kind) FROM readings
SELECT percentile_cont(ARRAY[0.5, 7]) WITHIN GROUP (ORDER BY fine), percentile_disc(ARRAY[0.5]) WITHIN GROUP (ORDER BY site) FROM readings WHERE fine < 0
SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY wild + 'infinity'), percentile_disc(0.5) WITHIN GROUP (ORDER BY ARRAY[kind, small]) FROM readings
SELECT percentile_disc(sqrt(0.5)) WITHIN GROUP (ORDER BY fine) FROM readings -- gathered
SELECT percentile_disc(ARRAY[0.5, -1]) WITHIN GROUP (ORDER BY fine) FROM readings -- fails
SELECT percentile_cont(1.5) WITHIN GROUP (ORDER BY fine) FROM readings -- fails
-- Groups and windows of an expression.
SELECT small / 2, count(*), avg(exact) FROM readings GROUP BY 1 ORDER BY 3, 1 LIMIT 5
SELECT upper(site) AS c1, mode() WITHIN GROUP (ORDER BY small), max(r.fine) FROM readings r GROUP BY c1 HAVING min(id) > 1
SELECT *, rank() OVER (PARTITION BY date_trunc('day', span) ORDER BY small) FROM readings
SELECT DISTINCT kind, sum(id) OVER (w ORDER BY kind) FROM readings WINDOW w AS (PARTITION BY exact * 1.0, kind + 1) ORDER BY 2 DESC, kind LIMIT 7
SELECT site, count(*) OVER (PARTITION BY small % 5), lag(id) OVER (PARTITION BY site, small % 5 ORDER BY id) FROM readings
SELECT id, count(*) OVER (PARTITION BY kind::int::money), count(*) OVER (PARTITION BY kind::int::money, site) FROM readings
SELECT id, count(*) OVER (PARTITION BY small % 5), count(*) OVER (PARTITION BY small % 6) FROM readings -- gathered
-- Windows of all the rows.
SELECT *, count(*) OVER () FROM readings WHERE kind = 1 ORDER BY small, id LIMIT 5
SELECT id, exact / sum(exact) OVER w, stddev(small) FILTER (WHERE kind = 0) OVER w, rank() OVER (PARTITION BY site ORDER BY id) FROM readings WINDOW w AS ()
SELECT id, row_number() OVER (ORDER BY small, id), rank() OVER (ORDER BY small), count(*) OVER () FROM readings
SELECT id, rank() OVER w, sum(exact) OVER w, avg(small) OVER w, min(site) OVER w, bit_xor(id) OVER w FROM readings WINDOW w AS (ORDER BY small DESC)
SELECT id, avg(span) FILTER (WHERE kind = 1) OVER w, count(site) OVER w, bool_and(id < 2900) OVER w FROM readings WINDOW w AS (ORDER BY site NULLS FIRST, -id ROWS UNBOUNDED PRECEDING)
SELECT id, row_number() OVER (ORDER BY token DESC NULLS LAST) FROM readings LIMIT 4
SELECT * FROM (SELECT id, row_number() OVER (ORDER BY fine) AS place FROM readings WHERE kind > 0) ranked WHERE place % 500 = 0
SELECT id, sum(id) OVER (ORDER BY id ROWS 1 PRECEDING) FROM readings -- gathered
SELECT id, rank() OVER (), dense_rank() OVER (ORDER BY kind) FROM readings -- gathered
