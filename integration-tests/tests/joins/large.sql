-- They take time in proportion to the tables, so they also run on large ones.
SELECT b.region, count(*), sum(s.total), min(s.note) FROM buyers b JOIN sales s USING (buyer) GROUP BY 1;
SELECT count(*), count(b.name), max(b.name || s.note) FROM sales s LEFT JOIN buyers b ON b.buyer = s.buyer AND b.credit > 100;
SELECT count(*), count(s.sale), max(b.name || s.note) FROM sales s RIGHT JOIN buyers b ON b.buyer = s.buyer AND s.total > b.credit;
SELECT count(*), count(s.sale), count(b.buyer), max(b.name || s.note) FROM sales s FULL JOIN buyers b ON b.buyer = s.buyer;
SELECT count(*), max(a.note || b.note) FROM sales a JOIN sales b ON a.buyer = b.buyer AND a.sale < b.sale;
SELECT count(*), max(a.sale - b.sale) FROM sales a JOIN sales b USING (note);
SELECT b.name, sum(l.quantity) FROM buyers b, sales s, lines l WHERE b.buyer = s.buyer AND s.sale = l.sale GROUP BY b.buyer ORDER BY 2 DESC NULLS LAST, 1 LIMIT 7;
SELECT r.name, i.kind, sum(l.price), avg(l.quantity) FROM regions r JOIN buyers b USING (region) JOIN sales s USING (buyer) JOIN lines l USING (sale) JOIN items i USING (item) WHERE r.name = 'region 2' AND i.weight < 9 GROUP BY 1, 2;
SELECT n, count(*) FROM (SELECT b.buyer, count(s.sale) AS n FROM buyers b LEFT JOIN sales s ON s.buyer = b.buyer AND s.note NOT LIKE 'a%' GROUP BY 1) c GROUP BY n;
SELECT count(*), sum(credit) FROM buyers b WHERE NOT EXISTS (SELECT * FROM sales s WHERE s.buyer = b.buyer) AND credit > (SELECT avg(credit) FROM buyers);
SELECT count(*) FROM buyers WHERE buyer IN (SELECT buyer FROM sales WHERE total > 100);
SELECT count(*), sum(s.total) FROM sales s WHERE s.total > (SELECT avg(total) FROM sales o WHERE o.buyer = s.buyer);
SELECT sum((SELECT count(*) FROM sales s WHERE s.buyer = b.buyer)) FROM buyers b WHERE b.region = 1;
SELECT max((SELECT name FROM buyers b WHERE b.buyer = s.buyer) || s.note) FROM sales s;
SELECT count(*), sum(last.total) FROM buyers b, LATERAL (SELECT total FROM sales s WHERE s.buyer = b.buyer ORDER BY day DESC, sale LIMIT 2) last;
SELECT count(*), count(x.sale) FROM buyers b LEFT JOIN LATERAL (SELECT sale FROM sales s WHERE s.buyer = b.buyer AND s.total > b.credit ORDER BY sale LIMIT 1) x ON true;
SELECT b.name, p.total FROM buyers b JOIN spending p USING (buyer) WHERE p.total = (SELECT max(total) FROM spending);
SELECT count(*), max(note) FROM (SELECT buyer, note FROM sales UNION ALL SELECT buyer, name FROM buyers) u JOIN buyers b USING (buyer) WHERE b.region = 3;
