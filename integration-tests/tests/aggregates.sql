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
SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY fine DESC) FROM readings -- gathered
SELECT percentile_cont(1.5) WITHIN GROUP (ORDER BY fine) FROM readings -- fails
