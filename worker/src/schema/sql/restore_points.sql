-- The coordinator has taken the restore point by now. The result is its place in the home group's WAL.
CREATE FUNCTION pg_catalog.citus_create_restore_point(name text) RETURNS pg_lsn
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    place pg_lsn := howdah.provided('restore_points') ->> name;
BEGIN
    IF place IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'the name of a restore point changed while the statement ran',
            HINT = 'Pass a constant or a parameter.';
    END IF;
    RETURN place;
END $$;
REVOKE ALL ON FUNCTION pg_catalog.citus_create_restore_point FROM PUBLIC;

-- Takes the arguments of that call. It is NULL for a role whose statement is about to be refused.
CREATE FUNCTION howdah.restore_point_name(name text) RETURNS text LANGUAGE sql STABLE
RETURN CASE WHEN has_function_privilege('pg_catalog.citus_create_restore_point(pg_catalog.text)', 'EXECUTE') THEN name END;
