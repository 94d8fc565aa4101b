-- Made-up rows with the real data's quirks: flights with no tail number or an unknown one, cancelled flights,
-- destinations that are not among the airports, and hours without weather.
CREATE FUNCTION pick(seed int, salt int, choices int) RETURNS int IMMUTABLE RETURN abs(hashint4(seed * 31 + salt) % choices);

INSERT INTO airlines SELECT 'C' || i, 'Carrier "' || i || '", Inc.' FROM generate_series(0, 15) i;

INSERT INTO airports
SELECT 'A' || i, 'Airport ' || i, 25 + pick(i, 1, 2000) / 100.0, -120 + pick(i, 2, 5000) / 100.0, pick(i, 3, 6000),
       -5 - i % 4, 'A', (ARRAY['America/New_York', 'America/Chicago', 'America/Denver', NULL])[1 + i % 4]
FROM generate_series(0, 99) i;

INSERT INTO planes
SELECT 'N' || i, nullif(1980 + pick(i, 4, 34), 1980), 'Fixed wing', (ARRAY['BOEING', 'AIRBUS', 'EMBRAER'])[1 + i % 3],
       'M-' || pick(i, 5, 40), 2, 50 + pick(i, 6, 300), NULL, 'Turbo-fan'
FROM generate_series(0, 599) i;

INSERT INTO weather
SELECT 'A' || i % 3, 2013, extract(month FROM at), extract(day FROM at), extract(hour FROM at), pick(i, 7, 9000) / 100.0,
       pick(i, 8, 70), pick(i, 9, 100), pick(i, 10, 36) * 10, nullif(pick(i, 11, 30), 0) * 1.15078, NULL,
       greatest(pick(i, 12, 100) - 90, 0) / 100.0, 1000 + pick(i, 13, 40), pick(i, 14, 11), at
FROM generate_series(0, 8759) i, LATERAL (SELECT timestamptz '2013-01-01 00:00+00' + i / 3 * interval '3 hours') t (at)
WHERE i % 97 <> 0;

INSERT INTO flights
SELECT 2013, extract(month FROM at), extract(day FROM at), 600 + delay, 600, delay, 900 + delay, 900,
       delay + pick(i, 15, 41) - 20, 'C' || pick(i, 16, 15), pick(i, 17, 2000), 'N' || nullif(pick(i, 18, 700), 699),
       'A' || pick(i, 19, 3), 'A' || pick(i, 20, 104), 30 + pick(i, 21, 300) + delay * 0, 100 + pick(i, 22, 2500),
       extract(hour FROM at), pick(i, 23, 60), at
FROM generate_series(1, 30000) i,
     LATERAL (SELECT timestamptz '2013-01-01 00:00+00' + pick(i, 24, 2920) * interval '3 hours',
                     CASE WHEN i % 40 <> 0 THEN pick(i, 25, 20) * pick(i, 26, 12) - 10 END) t (at, delay);
