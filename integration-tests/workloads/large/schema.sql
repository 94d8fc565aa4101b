-- One shard whose table takes a gigabyte, without its indexes.
CREATE TABLE readings (id bigint PRIMARY KEY, sensor int NOT NULL, taken timestamptz NOT NULL, value float8, note text);
CREATE INDEX ON readings (sensor, taken);
