-- Makes the values that have been drawn from sequences survive a crash. It must be its transaction's only work.
--
-- It returns the values of one sequence that have lately been drawn, or can be before it needs the log again, unless
-- those cannot be read at once. Earlier ones are left out, because setval could make them need the log anew.
CREATE FUNCTION howdah.secure_draws(key text, sequence oid, OUT behind bigint, OUT ahead bigint)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '20ms' AS $$
DECLARE
    settings pg_sequence;
BEGIN
    PERFORM howdah.check_key(key);
    SELECT s.* INTO settings FROM pg_sequence s JOIN pg_class c ON c.oid = seqrelid
    WHERE seqrelid = sequence AND c.relpersistence <> 't' AND NOT seqcycle;
    IF FOUND THEN
        BEGIN
            EXECUTE format('SELECT last_value - 64 * $1 * $2, last_value + log_cnt * $1 FROM %s', sequence::regclass)
            INTO behind, ahead USING settings.seqincrement, settings.seqcache;
        EXCEPTION WHEN lock_not_available OR undefined_table OR syntax_error OR numeric_value_out_of_range THEN
            ahead := NULL;
        END;
    END IF;
    -- A commit waits for the log only if its transaction has added to it. What is flushed may not be on a standby.
    IF pg_current_wal_flush_lsn() < pg_current_wal_insert_lsn() OR current_setting('synchronous_standby_names') <> '' THEN
        PERFORM pg_logical_emit_message(true, 'howdah', '');
    END IF;
END $$;
