UPDATE tenants SET moods = moods || 'wild'::mood WHERE id % 2 = {n} % 2
UPDATE tenants SET email = id || '-{n}@example.org' WHERE id % 3 = {n} % 3
INSERT INTO tenants (id, email, plan, story) SELECT {n} * 100 + k, k || '-new-{n}', 'paid', repeat(k::text, 5000) FROM generate_series(1, 8) k
UPDATE tenants SET plan = 'free' WHERE id > {n} * 100
UPDATE orders SET id = id + 1000 * {n}, total = total + 2 WHERE id % 5 = {n} % 5
DELETE FROM tenants WHERE id = 10 + {n}
DELETE FROM plans WHERE name = 'doomed'
UPDATE "odd ""one""".notes SET ratio = ratio / 7 WHERE tenant % 2 = {n} % 2
DELETE FROM "odd ""one""".notes WHERE tenant IN ({n}, {n} + 10)
INSERT INTO "odd ""one""".notes (tenant) SELECT k % 4 FROM generate_series(1, 8) k
UPDATE visits SET day = day + 1
UPDATE carts SET item = item || '{n}'
UPDATE ranks SET place = (place + 1) % 3
UPDATE latecomers SET tenant = tenant + 1 WHERE id % 4 = {n} % 4
DELETE FROM latecomers WHERE id = {n}
