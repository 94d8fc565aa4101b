-- Lets the coordinator put the rows of a distributed query into a new table or a materialised view, at home.

-- What a REFRESH has to run, and the role to run it as unless that is the caller. No row if the home group can do it
-- alone, or will raise an error.
CREATE FUNCTION howdah.refresh_source(view regclass) RETURNS TABLE (id oid, query text, role name)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    c pg_class := (SELECT c FROM pg_class c WHERE oid = view AND relkind = 'm' AND pg_has_role(relowner, 'USAGE'));
    reads oid[] := ARRAY(SELECT unnest(howdah.reached(named, false)) FROM howdah.named_by_rules(c.oid) named);
    rules oid[] := ARRAY(SELECT oid FROM pg_rewrite WHERE ev_class = ANY (c.oid || reads));
BEGIN
    IF NOT EXISTS (SELECT FROM unnest(reads) relation WHERE howdah.is_distributed(relation))
        AND NOT howdah.read_catalogs(reads) AND (howdah.query_as_run(pg_get_viewdef(c.oid)) <> pg_get_viewdef(c.oid)) IS NOT TRUE THEN
        RETURN;
    END IF;
    role := nullif(pg_get_userbyid(c.relowner), current_user);
    -- PostgreSQL keeps the owner's code from taking back the caller's rights. SET ROLE does not.
    IF role IS NOT NULL AND EXISTS (
        SELECT FROM pg_proc p JOIN pg_roles author ON author.oid = p.proowner
        WHERE NOT author.rolsuper AND author.rolname <> current_user AND p.oid = ANY (
            howdah.called_by('pg_rewrite', rules)
            || howdah.called_by('pg_policy', ARRAY(SELECT oid FROM pg_policy WHERE polrelid = ANY (reads)))
            || howdah.called_by_types(ARRAY(
                SELECT refobjid FROM pg_depend
                WHERE classid = 'pg_rewrite'::regclass AND objid = ANY (rules) AND refclassid = 'pg_type'::regclass
                UNION ALL
                SELECT atttypid FROM pg_attribute WHERE attrelid = ANY (c.oid || reads))))
    ) THEN
        PERFORM howdah.refuse(
            format('only its owner can refresh materialized view "%s", which runs its functions on distributed rows', c.relname),
            format('Run SET ROLE %I first.', role));
    END IF;
    id := c.oid;
    query := rtrim(pg_get_viewdef(c.oid), ';');
    RETURN NEXT;
END $$;
CALL howdah.make_exact('howdah.refresh_source');

-- A materialised view takes no INSERT, so its rows go to a table beside it. Refreshes take turns from here on.
CREATE FUNCTION howdah.create_refill(key text, view regclass) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    name text := 'howdah.refill_' || view::oid;
BEGIN
    PERFORM howdah.check_key(key);
    PERFORM FROM pg_rewrite WHERE ev_class = view FOR UPDATE;
    EXECUTE format('CREATE UNLOGGED TABLE %s (LIKE %s) USING heap; ALTER TABLE %1$s OWNER TO %3$s;
                    CREATE VIEW %1$s_query AS TABLE %1$s',
                   name, view, (SELECT relowner::regrole FROM pg_class WHERE oid = view));
    RETURN name;
END $$;

-- Trades a materialised view's query with the one that reads its table of rows. No other transaction sees that, and
-- PostgreSQL's own REFRESH then gives its locks, its checks and its CONCURRENTLY.
CREATE FUNCTION howdah.trade_queries(key text, view oid, is_done boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    pair oid[] := ARRAY[view, format('howdah.refill_%s_query', view)::regclass];
BEGIN
    PERFORM howdah.check_key(key);
    UPDATE pg_rewrite own SET ev_action = other.ev_action FROM pg_rewrite other
    WHERE own.ev_class = ANY (pair) AND other.ev_class = ANY (pair) AND own.ev_class <> other.ev_class;
    -- This makes PostgreSQL read the rule again.
    UPDATE pg_class SET relhasrules = true WHERE oid = view;
    IF is_done THEN
        EXECUTE format('DROP VIEW howdah.refill_%s_query; DROP TABLE howdah.refill_%1$s', view);
    END IF;
END $$;

-- Says which table takes a relation's rows, and the relation's name. A table goes by another name meanwhile, or it could
-- hide one that the query reads.
CREATE FUNCTION howdah.open_filling(key text, relation regclass, OUT target text, OUT name name)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    mode text := howdah.mode();
BEGIN
    PERFORM howdah.set_mode(key, 'reconcile');
    name := howdah.name_of(relation);
    IF (SELECT relkind = 'm' FROM pg_class WHERE oid = relation) THEN
        target := howdah.create_refill(key, relation);
    ELSE
        EXECUTE format('ALTER TABLE %s RENAME TO howdah_filling_%s', relation, relation::oid);
        target := relation;
    END IF;
    PERFORM howdah.set_mode(key, mode);
END $$;

CREATE FUNCTION howdah.close_filling(key text, relation regclass, name name, is_concurrent boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    mode text := howdah.mode();
BEGIN
    PERFORM howdah.set_mode(key, 'reconcile');
    IF (SELECT relkind = 'm' FROM pg_class WHERE oid = relation) THEN
        PERFORM howdah.trade_queries(key, relation, false);
        EXECUTE format('REFRESH MATERIALIZED VIEW %s %s', CASE WHEN is_concurrent THEN 'CONCURRENTLY' END, relation);
        PERFORM howdah.trade_queries(key, relation, true);
    ELSE
        EXECUTE format('ALTER TABLE %s RENAME TO %I', relation, name);
    END IF;
    PERFORM howdah.set_mode(key, mode);
END $$;
