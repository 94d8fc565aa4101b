-- The statements that decide who may use a shard, and which writes it refuses.

-- GRANT and REVOKE statements that turn one access list into another. Who granted a privilege is not copied.
CREATE FUNCTION howdah.grant_changes(wanted aclitem[], present aclitem[], object text) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT format(CASE WHEN w.grantee IS NULL THEN 'REVOKE %s %s FROM %s' ELSE 'GRANT %s %s TO %s' END,
                  privilege_type, object, howdah.role_name(grantee))
    FROM (SELECT DISTINCT grantee, privilege_type FROM aclexplode(wanted)) w
    FULL JOIN (SELECT DISTINCT grantee, privilege_type FROM aclexplode(present)) p USING (grantee, privilege_type)
    WHERE w.grantee IS NULL OR p.grantee IS NULL;
END $$;

CREATE FUNCTION howdah.owner_change(shell oid, shard oid) RETURNS text[] LANGUAGE sql STABLE
RETURN howdah.alter_table(shard, ARRAY(
    SELECT 'OWNER TO ' || want.relowner::regrole FROM pg_class want, pg_class have
    WHERE want.oid = shell AND have.oid = shard AND want.relowner <> have.relowner));

-- Anyone may create in a shard's schema, because owners build their shards' indexes with their own rights. The event
-- triggers refuse that to everyone but the coordinator.
CREATE FUNCTION howdah.table_grants(shell oid, shard oid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT howdah.grant_changes(coalesce(want.relacl, acldefault('r', want.relowner)),
                                    coalesce(have.relacl, acldefault('r', have.relowner)),
                                    format('ON TABLE %s', shard::regclass))
        FROM pg_class want, pg_class have WHERE want.oid = shell AND have.oid = shard
        UNION ALL
        SELECT howdah.grant_changes(
            coalesce(want.nspacl, acldefault('n', want.nspowner)) || acldefault('n', have.nspowner)
                || makeaclitem(0, have.nspowner, 'CREATE', false),
            coalesce(have.nspacl, acldefault('n', have.nspowner)), format('ON SCHEMA %I', have.nspname))
        FROM pg_namespace want, pg_namespace have
        WHERE want.oid = (SELECT relnamespace FROM pg_class WHERE oid = shell)
          AND have.oid = (SELECT relnamespace FROM pg_class WHERE oid = shard));
END $$;

-- For shards that have just entered their schemas. Some of those may be left from earlier tables and others new, so the
-- model does not stand for all.
CREATE FUNCTION howdah.grant_to_newcomers(shell oid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM howdah.on_shards(shell, howdah.table_grants(shell, howdah.model_shard(shell)));
    PERFORM howdah.execute(howdah.table_grants(shell, s.shard))
    FROM howdah.shards s JOIN pg_class c ON c.oid = s.shard JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE s.relation = shell AND n.nspacl IS DISTINCT FROM (
        SELECT nspacl FROM pg_class model JOIN pg_namespace own ON own.oid = model.relnamespace
        WHERE model.oid = howdah.model_shard(shell));
END $$;

CREATE FUNCTION howdah.column_grants(shell oid, shard oid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT howdah.grant_changes(want.attacl, have.attacl, format('(%I) ON TABLE %s', want.attname, shard::regclass))
        FROM pg_attribute want JOIN pg_attribute have USING (attnum)
        WHERE want.attrelid = shell AND have.attrelid = shard AND NOT want.attisdropped
          AND (want.attacl IS NOT NULL OR have.attacl IS NOT NULL));
END $$;

-- Stands in for a pending foreign key, whose object id is its argument.
CREATE FUNCTION howdah.refuse_unenforced() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.refuse(
        format('foreign key "%s" cannot be enforced while table "%s" is not distributed', conname, other),
        format('Distribute "%s" with the same shard key, make it a reference table, or drop the constraint.', other))
    FROM pg_constraint, howdah.name_of(CASE WHEN howdah.is_distributed(conrelid) THEN confrelid ELSE conrelid END) other
    WHERE oid = TG_ARGV[0]::oid;
    RETURN NULL;
END $$;

-- The triggers that a table's shards need for its pending foreign keys. The undistributed side needs none: its checks
-- run into the shell's guard.
CREATE FUNCTION howdah.stand_ins(shell oid)
RETURNS TABLE (name name, foreign_key oid, claims_rows boolean, event text, condition text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT format('howdah_unenforced_%s_%s_%s', c.oid, c.convalidated, lower(e.event))::name, c.oid,
           c.conrelid = shell AND c.convalidated, e.event, e.condition
    FROM howdah.foreign_keys(shell) c,
         LATERAL (SELECT CASE shell WHEN c.conrelid THEN c.conkey ELSE c.confkey END) own (columns),
         howdah.column_list(shell, own.columns, 'OLD.%I') old_key,
         howdah.column_list(shell, own.columns, 'NEW.%I') new_key,
         LATERAL (VALUES
             ('UPDATE', format('record_image_ne(ROW(%s), ROW(%s))', old_key, new_key)),
             (CASE shell WHEN c.conrelid THEN 'INSERT' ELSE 'DELETE' END,
              format('num_nonnulls(%s) > 0', CASE shell WHEN c.conrelid THEN new_key ELSE old_key END))) e (event,
                                                                                                            condition)
    WHERE howdah.enforcement(c) = 'pending';
END $$;

CREATE FUNCTION howdah.stand_in_changes(shell oid, shard oid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN want.name IS NULL THEN format('DROP TRIGGER %I ON %s', have.tgname, shard::regclass)
            ELSE format('CREATE TRIGGER %I AFTER %s ON %s FOR EACH ROW WHEN (%s)
                         EXECUTE FUNCTION howdah.refuse_unenforced(%L)',
                        want.name, want.event, shard::regclass, want.condition, want.foreign_key) END
        FROM howdah.stand_ins(shell) want
        FULL JOIN (SELECT tgname FROM pg_trigger
                   WHERE tgrelid = shard AND tgfoid = 'howdah.refuse_unenforced'::regproc) have
               ON have.tgname = want.name
        WHERE want.name IS NULL OR have.tgname IS NULL);
END $$;

-- PostgreSQL validated a new pending key against the empty shell, which proves nothing about the rows of the shards.
CREATE FUNCTION howdah.check_new_pending_keys(shell oid, shard oid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    c pg_constraint;
    has_rows boolean;
BEGIN
    FOR c IN
        SELECT k.* FROM howdah.stand_ins(shell) s JOIN pg_constraint k ON k.oid = s.foreign_key
        WHERE s.claims_rows AND s.event = 'INSERT'
            AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = shard AND tgname = s.name)
    LOOP
        EXECUTE (SELECT format('SELECT EXISTS (%s)', string_agg(
                     format('SELECT FROM %s WHERE num_nonnulls(%s) > 0', s.shard::regclass,
                            howdah.column_list(shell, c.conkey, '%I')),
                     ' UNION ALL '))
                 FROM howdah.shards s WHERE s.relation = shell) INTO has_rows;
        IF has_rows THEN
            PERFORM howdah.refuse(
                format('foreign key "%s" cannot be validated while table "%s" is not distributed', c.conname,
                       howdah.name_of(c.confrelid)),
                'Distribute that table, or make it a reference table, before adding the key.');
        END IF;
    END LOOP;
END $$;
