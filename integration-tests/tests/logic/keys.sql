CREATE TABLE colours (id int PRIMARY KEY);
CREATE TABLE parents (tenant int, id int, PRIMARY KEY (tenant, id));
SELECT create_reference_table('colours'), create_distributed_table('parents', 'tenant');
INSERT INTO colours SELECT generate_series(0, 9);
INSERT INTO parents SELECT t, id FROM generate_series(1, 8) t, generate_series(0, 9) id;
CREATE TABLE children (
    tenant int NOT NULL, id int, cascaded int, nulled int, defaulted int DEFAULT 0, restricted int, deferred int,
    cascaded_colour int REFERENCES colours ON DELETE CASCADE ON UPDATE CASCADE,
    nulled_colour int REFERENCES colours ON DELETE SET NULL ON UPDATE SET NULL,
    defaulted_colour int DEFAULT 0 REFERENCES colours ON DELETE SET DEFAULT ON UPDATE SET DEFAULT,
    restricted_colour int REFERENCES colours ON DELETE RESTRICT ON UPDATE RESTRICT,
    deferred_colour int REFERENCES colours DEFERRABLE INITIALLY DEFERRED,
    FOREIGN KEY (tenant, cascaded) REFERENCES parents ON DELETE CASCADE ON UPDATE CASCADE,
    FOREIGN KEY (tenant, nulled) REFERENCES parents ON DELETE SET NULL (nulled),
    FOREIGN KEY (tenant, defaulted) REFERENCES parents ON DELETE SET DEFAULT (defaulted),
    FOREIGN KEY (tenant, restricted) REFERENCES parents ON DELETE RESTRICT,
    FOREIGN KEY (deferred, tenant) REFERENCES parents (id, tenant) DEFERRABLE INITIALLY DEFERRED);
SELECT create_distributed_table('children', 'tenant');
INSERT INTO children SELECT t, id, id, 3, 4, 5, 6, id, 3, 4, 5, 6 FROM generate_series(1, 8) t, generate_series(1, 2) id;

UPDATE parents SET id = 11 WHERE id = 1;
DELETE FROM parents WHERE id IN (3, 4) OR id = 2 AND tenant < 4;
DELETE FROM parents WHERE id = 5; -- fails
BEGIN;
DELETE FROM parents WHERE id = 6;
COMMIT; -- fails
DELETE FROM parents WHERE id = 0 AND tenant = 3; -- fails
UPDATE colours SET id = id + 10 WHERE id IN (1, 3, 4);
SELECT * FROM children;
UPDATE children SET nulled_colour = 13, defaulted_colour = 14;
DELETE FROM colours WHERE id IN (2, 13, 14);
DELETE FROM colours WHERE id = 5; -- fails
UPDATE colours SET id = 15 WHERE id = 5; -- fails
BEGIN;
DELETE FROM colours WHERE id = 6;
COMMIT; -- fails
DELETE FROM colours WHERE id = 0; -- fails
SELECT * FROM children;
INSERT INTO children (tenant, cascaded) VALUES (1, 11), (2, 77); -- fails
INSERT INTO children (tenant, cascaded_colour) VALUES (1, 11), (2, 77); -- fails
TRUNCATE parents; -- fails
TRUNCATE colours; -- fails

BEGIN;
DELETE FROM parents WHERE id = 6;
DELETE FROM colours WHERE id = 6;
INSERT INTO children (tenant, deferred, deferred_colour) SELECT t, 20, 20 FROM generate_series(1, 8) t;
INSERT INTO parents SELECT t, id FROM generate_series(1, 8) t, unnest('{6,20}'::int[]) id;
INSERT INTO colours VALUES (6), (20);
COMMIT;
BEGIN;
UPDATE children SET deferred_colour = 21 WHERE tenant = 2;
UPDATE children SET id = -id;
COMMIT; -- fails
BEGIN;
DELETE FROM parents WHERE id = 20;
SET CONSTRAINTS ALL IMMEDIATE; -- fails
ROLLBACK;
SELECT * FROM children;

CREATE TABLE whole (tenant int, parent int, FOREIGN KEY (tenant, parent) REFERENCES parents MATCH FULL);
SELECT create_distributed_table('whole', 'tenant');
INSERT INTO whole VALUES (NULL, NULL), (1, 7), (2, 7);
INSERT INTO whole VALUES (1, NULL); -- fails
INSERT INTO whole VALUES (NULL, 7); -- fails
CREATE TABLE loose (tenant int, parent int);
SELECT create_distributed_table('loose', 'tenant');
INSERT INTO loose SELECT t, 50 FROM generate_series(1, 8) t;
ALTER TABLE loose ADD FOREIGN KEY (tenant, parent) REFERENCES parents; -- fails
ALTER TABLE loose ADD CONSTRAINT late FOREIGN KEY (tenant, parent) REFERENCES parents NOT VALID;
ALTER TABLE loose VALIDATE CONSTRAINT late; -- fails
INSERT INTO loose VALUES (1, 51); -- fails
TRUNCATE parents CASCADE;
SELECT count(*) FROM children;

-- What no shard could enforce.
ALTER TABLE loose ADD FOREIGN KEY (parent, tenant) REFERENCES parents; -- refused
ALTER TABLE loose ADD FOREIGN KEY (tenant, parent) REFERENCES parents ON DELETE SET NULL; -- refused
ALTER TABLE loose ADD FOREIGN KEY (tenant) REFERENCES colours ON UPDATE CASCADE; -- refused
CREATE TABLE apart (tenant int, parent int, FOREIGN KEY (tenant, parent) REFERENCES parents);
INSERT INTO apart VALUES (1, 1); -- refused
SELECT create_distributed_table('apart', 'tenant', colocate_with => 'none'); -- refused
SELECT create_reference_table('apart'); -- refused
