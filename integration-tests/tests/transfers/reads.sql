SELECT id, email, plan, md5(story), moods, detail FROM tenants
SELECT * FROM orders
SELECT tenant, md5("the ""body"""), at, doc, ratio, span FROM "odd ""one""".notes
SELECT tableoid::regclass, * FROM visits
SELECT * FROM carts
SELECT * FROM ranks
SELECT tenant, id, name, md5(story) FROM latecomers
SELECT * FROM spending
SELECT spent(2)
SELECT spent(3)
SELECT tenant FROM orders WHERE id = 8
SELECT id FROM tenants WHERE email = '3-new-1'
INSERT INTO tenants (id, email) VALUES (-1, '4-new-1')
INSERT INTO orders (tenant, id, total) VALUES (-1, 1, 1)
DELETE FROM plans WHERE name = 'paid'
SET ROLE clerk
SELECT * FROM orders
RESET ROLE
