-- A distributed transaction has committed if, and only if, its decider holds its row here.
CREATE TABLE howdah.decisions (
    -- The name of the prepared transaction holds its SHA-256.
    token bytea NOT NULL,
    -- Set if the transaction changed the schema.
    schema_version bigint,
    made_by xid8 NOT NULL DEFAULT pg_current_xact_id()
);
GRANT INSERT (token, schema_version) ON howdah.decisions TO PUBLIC;

-- Raft has settled every schema change before `newest_version`, so nobody asks for those rows either.
CREATE FUNCTION howdah.forget_decisions(horizon pg_snapshot, digests_in_doubt text[], newest_version bigint)
RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM howdah.decisions
    WHERE pg_visible_in_snapshot(made_by, horizon)
      AND encode(sha256(token), 'hex') <> ALL (digests_in_doubt)
      AND (schema_version IS NULL OR schema_version < newest_version)
$$;
REVOKE ALL ON FUNCTION howdah.forget_decisions FROM PUBLIC;

-- Tells the worker that the calling statement has its snapshot. PostgreSQL sends INFO at once, whatever the settings.
CREATE FUNCTION howdah.mark_snapshot() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE INFO USING ERRCODE = 'HD002';
    RETURN true;
END
$$;
