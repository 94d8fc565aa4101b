-- Inner joins
SELECT * FROM buyers JOIN sales USING (buyer);
SELECT * FROM buyers NATURAL JOIN sales;
SELECT b.name, s.sale FROM buyers b JOIN sales s ON s.code = b.code WHERE s.total < 5;
SELECT b, s.sale FROM buyers b JOIN sales s ON s.buyer = b.buyer WHERE s.sale IN (4, 5, 6, 7, 8);
SELECT b.name, s.sale FROM buyers b JOIN sales s ON s.buyer = b.buyer WHERE b.buyer = 12;
SELECT public.buyers.name, i.tags FROM public.buyers, items i WHERE public.buyers.buyer = i.weight;
SELECT x.a, y.sale FROM buyers x (a, b, c) JOIN sales y ON y.buyer = x.a AND y.code = x.code;
SELECT j.buyer, j.note FROM (buyers JOIN sales USING (buyer)) j WHERE j.credit > 30;
SELECT b.name, w.reason, s.sale FROM buyers b JOIN watched w USING (buyer) JOIN sales s USING (buyer);
SELECT count(*) FROM lines l, items i WHERE l.item = i.item AND i.kind = 'kind 1' AND l.quantity = 2 OR l.item = i.item AND i.weight < 5 AND l.quantity > 3;
-- Without an equality of columns
SELECT count(*), sum(i.weight) FROM buyers b, items i;
SELECT b.buyer, count(*) FROM buyers b JOIN items i ON i.weight BETWEEN b.buyer AND b.buyer + 3 GROUP BY 1;
SELECT b.buyer, i.item FROM buyers b LEFT JOIN items i ON i.weight > b.credit + 25;
SELECT b.buyer, i.item FROM buyers b RIGHT JOIN items i ON i.item = b.buyer * 2 + 1;
SELECT count(*) FROM buyers b JOIN sales s ON s.buyer IS NOT DISTINCT FROM b.region;
SELECT b.buyer, s.sale FROM buyers b JOIN sales s ON s.total = b.credit;
-- Outer joins
SELECT b.buyer, s.sale FROM buyers b LEFT JOIN sales s ON s.buyer = b.buyer AND b.region = 2;
SELECT b.buyer FROM buyers b LEFT JOIN sales s ON s.buyer = b.buyer WHERE s.sale IS NULL;
SELECT b.buyer, s.sale FROM buyers b LEFT JOIN sales s ON s.buyer = b.buyer WHERE coalesce(s.total, 0) < 20;
SELECT buyer, b.name, s.sale FROM buyers b FULL JOIN sales s USING (buyer);
SELECT b.buyer, i.item FROM buyers b FULL JOIN items i ON i.weight = b.region AND i.item > 20;
SELECT buyer, count(*) FROM buyers FULL JOIN sales USING (buyer) GROUP BY 1;
SELECT b.buyer, s.sale, l.line FROM buyers b FULL JOIN sales s ON s.buyer = b.buyer LEFT JOIN lines l ON l.sale = s.sale;
SELECT b.buyer, s.sale, i.item FROM buyers b FULL JOIN sales s ON s.buyer = b.buyer FULL JOIN items i ON i.item = s.buyer;
SELECT r.name, count(b.buyer), count(*) FROM regions r LEFT JOIN buyers b USING (region) GROUP BY 1;
SELECT r.name, b.name FROM regions r LEFT JOIN buyers b ON b.buyer = r.region - 3;
SELECT w.reason, s.sale FROM watched w LEFT JOIN sales s USING (buyer);
SELECT b.buyer, count(l.line), sum(l.quantity), count(*) FROM buyers b LEFT JOIN (sales s JOIN lines l USING (sale)) ON s.buyer = b.buyer GROUP BY 1;
SELECT b.region, sum(coalesce(s.total, 1)), avg(s.total), max(s.day) FROM buyers b LEFT JOIN sales s USING (buyer) GROUP BY 1;
SELECT i.item, x.one FROM items i LEFT JOIN (SELECT 1 AS one, b.buyer FROM sales s LEFT JOIN buyers b USING (buyer)) x ON x.buyer = i.item;
SELECT s.sale, b FROM sales s LEFT JOIN buyers b USING (buyer);
-- Semi-joins and anti-joins
SELECT buyer FROM buyers b WHERE EXISTS (SELECT FROM sales s WHERE s.buyer = b.buyer AND s.total > b.credit);
SELECT sale FROM sales s WHERE NOT EXISTS (SELECT * FROM buyers b WHERE s.buyer = b.buyer AND b.region < 4);
SELECT buyer FROM buyers WHERE buyer NOT IN (SELECT buyer FROM sales);
SELECT buyer FROM buyers WHERE buyer NOT IN (SELECT buyer FROM sales WHERE buyer IS NOT NULL);
SELECT sale, buyer IN (SELECT region FROM buyers) FROM sales;
SELECT sale FROM sales WHERE (buyer, code) IN (SELECT buyer, code FROM buyers) OR sale = 1;
SELECT item FROM items WHERE weight >= ALL (SELECT quantity * 5 FROM lines WHERE quantity IS NOT NULL);
SELECT item FROM items i WHERE EXISTS (SELECT FROM buyers b WHERE b.credit < i.weight - 25);
SELECT count(*) FROM items WHERE EXISTS (SELECT FROM sales WHERE total < 0) OR NOT EXISTS (SELECT FROM buyers WHERE region = 5);
SELECT name FROM regions WHERE region IN (SELECT region FROM buyers WHERE buyer IN (SELECT buyer FROM sales JOIN lines USING (sale) WHERE item IN (SELECT item FROM items WHERE weight = 2)));
-- Correlated subqueries
SELECT buyer, (SELECT count(*) FROM sales s WHERE s.buyer = b.buyer), (SELECT coalesce(sum(total), -1) + b.credit FROM sales s WHERE s.buyer = b.buyer AND s.day > '2024-02-01') AS x FROM buyers b;
SELECT buyer FROM buyers b WHERE 0 = (SELECT count(note) FROM sales s WHERE s.buyer = b.buyer AND s.code = b.code);
SELECT sale, line FROM lines l JOIN items i USING (item) WHERE i.kind = 'kind 2' AND l.quantity < (SELECT 0.9 * avg(quantity) FROM lines WHERE item = i.item);
SELECT buyer, ARRAY(SELECT sale FROM sales s WHERE s.buyer = b.buyer ORDER BY 1) FROM buyers b;
SELECT buyer, (SELECT sale FROM sales s WHERE s.buyer = b.buyer) FROM buyers b; -- fails
SELECT region, (SELECT count(*) FROM items i WHERE i.weight = b.region) FROM buyers b GROUP BY region;
SELECT code, count(*) FROM sales GROUP BY code HAVING count(*) > (SELECT count(*) / 8 FROM buyers);
SELECT item, (SELECT max(total) FROM sales s WHERE s.buyer < i.item) FROM items i;
-- Lateral
SELECT b.buyer, x.* FROM buyers b, LATERAL (SELECT count(*), max(total) FROM sales s WHERE s.buyer = b.buyer) x;
SELECT s.sale, x.name FROM sales s LEFT JOIN LATERAL (SELECT name || s.note AS name FROM buyers b WHERE b.buyer = s.buyer) x ON true;
SELECT i.item, x.sale FROM items i CROSS JOIN LATERAL (SELECT sale FROM sales s ORDER BY abs(s.total - i.weight), sale LIMIT 2) x;
SELECT i.item, x.sale FROM items i LEFT JOIN LATERAL (SELECT sale, total FROM sales s WHERE s.buyer = i.item ORDER BY total DESC, sale LIMIT 2 OFFSET 1) x ON x.total > 20;
SELECT tag, count(*) FROM lines l JOIN items i USING (item), unnest(i.tags) tag GROUP BY 1;
-- Subqueries, CTEs and set operations
SELECT b.name, t.total FROM buyers b JOIN (SELECT buyer, total FROM sales ORDER BY total DESC, sale LIMIT 9) t USING (buyer);
SELECT b.name, t.rank FROM buyers b JOIN (SELECT buyer, rank() OVER (ORDER BY total) FROM sales) t USING (buyer) WHERE b.region = 1;
SELECT b.name, t.n FROM buyers b JOIN (SELECT buyer, count(*) AS n FROM sales GROUP BY ROLLUP (buyer)) t USING (buyer);
WITH big AS (SELECT buyer, total FROM sales WHERE total > 30) SELECT a.buyer, count(*) FROM big a JOIN big c USING (buyer) JOIN buyers USING (buyer) GROUP BY 1;
WITH p (who, spent) AS (SELECT buyer, sum(total) FROM sales GROUP BY 1) SELECT name FROM buyers, p WHERE buyer = who AND spent > (SELECT avg(spent) FROM p);
WITH RECURSIVE chain AS (SELECT buyer, 0 AS depth FROM buyers WHERE buyer = 3 UNION SELECT s.sale::int, depth + 1 FROM chain JOIN sales s USING (buyer) WHERE depth < 3) SELECT * FROM chain JOIN buyers USING (buyer);
SELECT buyer FROM buyers EXCEPT SELECT s.buyer FROM sales s JOIN items i ON i.item = s.buyer;
SELECT name, NULL FROM buyers JOIN items ON item = buyer UNION ALL SELECT note, total FROM sales JOIN buyers USING (buyer);
SELECT u.k, count(*) FROM (SELECT buyer AS k FROM sales UNION ALL SELECT item FROM lines UNION ALL SELECT region FROM regions) u JOIN items i ON i.item = u.k GROUP BY 1;
-- What follows the join
SELECT DISTINCT b.region, s.code FROM buyers b JOIN sales s USING (buyer) ORDER BY 1, 2 LIMIT 30 OFFSET 4;
SELECT DISTINCT ON (b.region) b.region, s.sale FROM buyers b JOIN sales s USING (buyer) ORDER BY b.region, s.total DESC, s.sale;
SELECT s.sale, sum(s.total) OVER (PARTITION BY s.buyer ORDER BY s.sale), rank() OVER (ORDER BY b.credit) FROM buyers b JOIN sales s USING (buyer);
SELECT b.region, i.kind, count(DISTINCT s.buyer), sum(l.quantity) FROM buyers b JOIN sales s USING (buyer) JOIN lines l USING (sale) JOIN items i USING (item) GROUP BY CUBE (1, 2);
SELECT b.*, sum(l.quantity), string_agg(l.line::text, ',' ORDER BY l.sale, l.line) FROM buyers b JOIN sales s ON s.buyer = b.buyer JOIN lines l ON l.sale = s.sale GROUP BY b.buyer;
SELECT count(*), sum(l.quantity), min(i.kind) FROM lines l JOIN items i USING (item) WHERE i.weight < 0;
