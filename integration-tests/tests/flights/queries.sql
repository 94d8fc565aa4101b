-- Totals, and the rows whose shard key is NULL.
SELECT count(*), count(tailnum), count(DISTINCT tailnum), sum(distance), avg(dep_delay), min(time_hour), max(time_hour) FROM flights;
SELECT carrier, count(*) FROM flights WHERE tailnum IS NULL GROUP BY 1;
SELECT * FROM flights WHERE tailnum = (SELECT min(tailnum) FROM planes);

-- Joins: co-located, with a reference table, with an ordinary table, and off the key.
SELECT p.manufacturer, count(*), avg(f.arr_delay), sum(p.seats) FROM flights f JOIN planes p USING (tailnum) GROUP BY 1 ORDER BY 2 DESC, 1;
SELECT a.name, count(f.flight), count(p.tailnum) FROM airlines a LEFT JOIN flights f USING (carrier) LEFT JOIN planes p USING (tailnum) GROUP BY 1;
SELECT f.dest, a.name, count(*), avg(a.lat) FROM flights f LEFT JOIN airports a ON a.faa = f.dest GROUP BY 1, 2;
SELECT w.precip > 0 AS wet, count(*), avg(f.dep_delay), corr(w.wind_speed, f.dep_delay) FROM flights f LEFT JOIN weather w USING (origin, time_hour) GROUP BY 1;
SELECT carrier, count(*) FROM flights f WHERE NOT EXISTS (SELECT FROM planes p WHERE p.tailnum = f.tailnum) GROUP BY 1;
SELECT count(*) FROM planes WHERE tailnum NOT IN (SELECT tailnum FROM flights WHERE month = 2);
SELECT count(*), count(f.tailnum), count(p.tailnum) FROM (SELECT * FROM flights WHERE day = 1) f FULL JOIN planes p ON p.tailnum = f.tailnum;

-- Windows, by the key and across it.
SELECT tailnum, max(gap) FROM (SELECT tailnum, time_hour - lag(time_hour) OVER (PARTITION BY tailnum ORDER BY time_hour) AS gap FROM flights) s GROUP BY 1;
SELECT * FROM (SELECT origin, carrier, flight, dep_delay, rank() OVER (PARTITION BY origin ORDER BY dep_delay DESC NULLS LAST) FROM flights) s WHERE rank <= 3;
SELECT month, day, avg(count(*)) OVER (ORDER BY month, day ROWS 6 PRECEDING), sum(sum(distance)) OVER (PARTITION BY month ORDER BY day) FROM flights GROUP BY 1, 2 ORDER BY 1, 2;

-- Percentiles and other statistics.
SELECT carrier, percentile_cont(0.5) WITHIN GROUP (ORDER BY arr_delay), percentile_disc(ARRAY[0.9, 0.99]) WITHIN GROUP (ORDER BY dep_delay), mode() WITHIN GROUP (ORDER BY dest) FROM flights GROUP BY 1;
SELECT origin, stddev(dep_delay), regr_slope(air_time, distance), count(DISTINCT dest), count(*) FILTER (WHERE dep_time IS NULL) FROM flights GROUP BY 1;

-- Rollups.
SELECT origin, month, grouping(origin, month), count(*), avg(arr_delay) FROM flights GROUP BY ROLLUP (origin, month) ORDER BY 1, 2;
SELECT a.name, p.engines, count(*) FROM flights f JOIN airlines a USING (carrier) LEFT JOIN planes p USING (tailnum) GROUP BY CUBE (1, 2);

-- Top rows, and every row.
SELECT carrier, flight, time_hour, arr_delay FROM flights ORDER BY arr_delay DESC NULLS LAST, time_hour, carrier, flight LIMIT 20 OFFSET 5;
SELECT DISTINCT ON (dest) dest, air_time FROM flights ORDER BY dest, air_time;
SELECT * FROM flights;
