-- What only a coordinator can know or gather, it hands to the home group before each statement that needs it. The
-- planner's `Provision` lists the topics. The client can read them, so each holds only what the client may see.

CREATE FUNCTION howdah.provide(topic text, value jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM set_config('howdah.provided_' || topic, value::text, true);
END $$;

CREATE FUNCTION howdah.provided_if_any(topic text) RETURNS jsonb LANGUAGE sql STABLE
RETURN nullif(current_setting('howdah.provided_' || topic, true), '')::jsonb;

CREATE FUNCTION howdah.refuse_unprovided() RETURNS void LANGUAGE sql
RETURN howdah.refuse('the views and functions that describe the cluster cannot be used from inside a function',
                     'Use them in a statement of its own.');

CREATE FUNCTION howdah.provided(topic text) RETURNS jsonb LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    value jsonb := howdah.provided_if_any(topic);
BEGIN
    IF value IS NULL THEN
        PERFORM howdah.refuse_unprovided();
    END IF;
    RETURN value;
END $$;

-- Takes the arguments of a call whose answer the coordinator has to fetch first.
CREATE FUNCTION howdah.first_argument(command text, parallel boolean DEFAULT true) RETURNS text LANGUAGE sql IMMUTABLE
RETURN command;

CREATE FUNCTION howdah.pg_export_snapshot(snapshot jsonb) RETURNS text LANGUAGE sql STABLE RETURN snapshot ->> 0;

-- The shards that the cluster's catalog gives a co-location.
CREATE FUNCTION howdah.shards_in(layout jsonb, colocation bigint)
RETURNS TABLE (id bigint, min_hash int, max_hash int, "group" int) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT * FROM jsonb_to_recordset(layout #> ARRAY['colocations', colocation::text, 'shards'])
        AS (id bigint, min_hash int, max_hash int, "group" int);
END;

CREATE FUNCTION howdah.nodes() RETURNS TABLE (id int, name text, host text, port int) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT * FROM jsonb_to_recordset(howdah.provided('layout') -> 'nodes') AS (id int, name text, host text, port int);
END;
