-- One now() for a transaction, also in the code that the database stores.
--
-- Clients see the home group's catalogs, so there that code stays as it was written, and a database that has any takes
-- its transactions' time from home. In the other groups it is rewritten to read that time from a setting.

-- The coordinator's `Executor::digest`.
CREATE FUNCTION howdah.digest(message text, key text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN encode(sha256(textsend(message || ' ' || key)), 'hex');

-- The setting has times in microseconds since 2000, and then a signature. Policies trust them, so no role may choose them.
CREATE FUNCTION howdah.signed_times(setting text) RETURNS timestamptz[]
LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts text[] := string_to_array(setting, ' ');
    epoch timestamptz := '2000-01-01 00:00+00';
BEGIN
    IF NOT EXISTS (SELECT FROM howdah.installation
                   WHERE howdah.digest(concat_ws(' ', 'clock', parts[1], parts[2]), cluster_key) = parts[3]) THEN
        RAISE insufficient_privilege USING MESSAGE = 'only Howdah''s daemons may set howdah.clock';
    END IF;
    RETURN ARRAY[epoch + parts[1]::bigint * interval '1 microsecond', epoch + parts[2]::bigint * interval '1 microsecond'];
END $$;

-- The second time is when the coordinator sent the first, so no role can bring that from an earlier transaction.
CREATE FUNCTION howdah.given_time(setting text) RETURNS timestamptz
LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    times timestamptz[] := howdah.signed_times(setting);
BEGIN
    IF times[2] < now() - interval '1 minute' THEN
        RAISE system_error USING MESSAGE = 'the coordinator''s clock is more than a minute behind a worker''s';
    END IF;
    RETURN times[1];
END $$;

CREATE FUNCTION howdah.clock_keywords() RETURNS TABLE (name text, type text) LANGUAGE sql IMMUTABLE BEGIN ATOMIC
    VALUES ('current_timestamp', 'timestamptz'), ('localtimestamp', 'timestamp'), ('current_date', 'date'),
           ('current_time', 'timetz'), ('localtime', 'time');
END;

-- Each has the name of what it replaces, because a select list takes its labels from that.
DO $$
DECLARE
    alias text;
BEGIN
    FOREACH alias IN ARRAY '{now,transaction_timestamp}' || ARRAY(SELECT name FROM howdah.clock_keywords()) LOOP
        EXECUTE format($sql$CREATE FUNCTION howdah.%I() RETURNS timestamptz LANGUAGE sql STABLE PARALLEL SAFE
                            RETURN coalesce(howdah.given_time(nullif(current_setting('howdah.clock', true), '')), now())$sql$,
                       alias);
    END LOOP;
END $$;

-- Replaces a pattern outside comments, quoted names and strings. With `in_dynamic_sql`, a string that looks like SQL
-- counts as code if the source has EXECUTE.
CREATE FUNCTION howdah.replace_in_code(source text, pattern text, replacement text, in_dynamic_sql boolean DEFAULT true)
RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $body$
DECLARE
    inert text := $re$--[^\n]*|/\*(?:[^*]|\*(?!/))*\*/|"[^"]*"|\m[eE]'(?:[^'\\]|\\.|'')*'|'(?:[^']|'')*'$re$
               || $re$|\$\$(?:[^$]|\$(?!\$))*\$\$(?:)$re$;
    is_dynamic boolean := in_dynamic_sql AND source ~* '\mexecute\M(?!\s+function)';
BEGIN
    IF source !~* pattern THEN
        RETURN source;
    END IF;
    RETURN (SELECT string_agg(concat(
                       regexp_replace(code, pattern, replacement, 'gi'),
                       CASE WHEN is_dynamic AND rest[1] ~* '^(e?''|\$).*\m(select|insert|update|delete|where|values)\M'
                            THEN regexp_replace(rest[1], pattern, replacement, 'gi') ELSE rest[1] END), '' ORDER BY n)
            FROM ROWS FROM (regexp_split_to_table(source, inert), regexp_matches(source, inert, 'g'))
                 WITH ORDINALITY piece (code, rest, n));
END $body$;

-- SQL or PL/pgSQL that reads the transaction's time wherever `source` reads the group's.
CREATE FUNCTION howdah.with_shared_clock(source text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    keyword record;
BEGIN
    source := howdah.replace_in_code(source, '(?<![\w.])(?:pg_catalog\.)?(now|transaction_timestamp)\s*\(\s*\)',
                                     'howdah.\1()');
    FOR keyword IN SELECT * FROM howdah.clock_keywords() LOOP
        source := howdah.replace_in_code(source, format('(?<![\w.]|\mas\s)(%s)\M(\s*\(\s*\d+\s*\))?', keyword.name),
                                         format('CAST(howdah.\1() AS pg_catalog.%s\2)', keyword.type));
    END LOOP;
    RETURN source;
END $$;

-- For text that is about to be run, of which the coordinator could not know that it reads the time. DDL would store the
-- change, so it runs as it is or not at all.
CREATE FUNCTION howdah.on_transactions_clock(source text) RETURNS text
LANGUAGE plpgsql STABLE PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    shared text := howdah.with_shared_clock(source);
    is_ddl boolean := source ~* '(^|;)\s*(create|alter|do)\M';
BEGIN
    IF shared = source AND NOT is_ddl THEN
        RETURN source;
    ELSIF current_setting('howdah.clock', true) <> '' AND NOT is_ddl THEN
        RETURN shared;
    ELSIF current_setting('howdah.keeps_time', true) = 'false' OR NOT is_ddl AND NOT howdah.is_home() AND howdah.has_clock_code() THEN
        PERFORM howdah.refuse('SQL that is passed to a function cannot read the time in this worker group',
                              'Pass the time as a value, or read it in the function''s own code.');
    END IF;
    RETURN source;
END $$;

-- moddatetime is the trigger function of PostgreSQL's extension of that name.
CREATE FUNCTION howdah.mentions_clock(source text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN source ~* '\m((now|(transaction|statement)_timestamp)\s*\(|(current_|local)(date|time|timestamp)\M|moddatetime\M)';

-- The users' objects that hold code. `is_new` may also hold for those of later transactions.
CREATE VIEW howdah.code_objects AS
SELECT kind, id, relation, age(made) <= 0 AS is_new,
       -- These are now(), transaction_timestamp() and the keywords.
       CASE WHEN is_users THEN tree ~ ':funcid (1299|2647) |SQLVALUEFUNCTION :op [0-8] ' OR howdah.mentions_clock(source) END
           AS reads_clock,
       -- These are nextval() and pg_notify().
       CASE WHEN is_users THEN kind = 'function' AND (tree ~ ':funcid (1574|3036) ' OR howdah.mentions_errand(source)) END
           AS has_errands
FROM (SELECT 'function', oid, 0::oid, pronamespace, xmin, concat(prosqlbody, proargdefaults), prosrc FROM pg_proc
      WHERE oid >= 16384 AND (prosrc = 'moddatetime' OR NOT EXISTS (
          SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_proc'::regclass, pg_proc.oid, 'e')))
      UNION ALL
      SELECT 'domain default', oid, 0, typnamespace, xmin, typdefaultbin::text, '' FROM pg_type WHERE typtype = 'd'
      UNION ALL
      SELECT 'check', oid, conrelid, connamespace, xmin, conbin::text, '' FROM pg_constraint WHERE contype = 'c'
      UNION ALL
      SELECT part.kind, part.id, c.oid, c.relnamespace, part.made, part.tree, ''
      FROM (SELECT 'default', oid, adrelid, xmin, adbin::text FROM pg_attrdef
            UNION ALL
            SELECT 'policy', oid, polrelid, xmin, concat(polqual, polwithcheck) FROM pg_policy
            UNION ALL
            SELECT 'trigger', oid, tgrelid, xmin, tgqual::text FROM pg_trigger WHERE tgqual IS NOT NULL
            UNION ALL
            SELECT 'rule', oid, ev_class, xmin, ev_action::text FROM pg_rewrite WHERE oid >= 16384
           ) part (kind, id, relation, made, tree)
      JOIN pg_class c ON c.oid = part.relation) code (kind, id, relation, namespace, made, tree, source),
     -- PostgreSQL takes a search for cheap, and without each CASE would search Howdah's own code before it leaves that out.
     LATERAL (SELECT namespace <> 'pg_catalog'::regnamespace AND NOT howdah.is_hidden(namespace::regnamespace::text)) owner (is_users)
WHERE id >= 16384 AND is_users;
GRANT SELECT ON howdah.code_objects TO PUBLIC;

-- The coordinator writes out the defaults of a distributed table, for every statement that it can see.
CREATE FUNCTION howdah.has_clock_code() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM howdah.code_objects
                   WHERE reads_clock AND (kind <> 'default' OR NOT howdah.is_distributed(relation)));
END $$;

-- Whether using these relations reads a group's own clock.
CREATE FUNCTION howdah.relations_read_clock(relations oid[], kinds text[]) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN relations <> '{}' AND EXISTS (
        SELECT FROM howdah.code_objects
        WHERE relation = ANY (relations) AND kind = ANY (kinds) AND kind NOT IN ('function', 'domain default') AND reads_clock);
END $$;

-- The statement that defines one of howdah.code_objects anew, as it is. NULL if it follows another object's.
CREATE FUNCTION howdah.redefinition(kind text, id oid) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE kind
        WHEN 'function' THEN (
            SELECT CASE WHEN prosrc = 'moddatetime' THEN format(
                'CREATE OR REPLACE FUNCTION %s RETURNS trigger LANGUAGE plpgsql AS $body$ BEGIN
                     RETURN pg_catalog.jsonb_populate_record(NEW, pg_catalog.jsonb_build_object(TG_ARGV[0], now()));
                 END $body$', oid::regprocedure) ELSE pg_get_functiondef(oid) END
            FROM pg_proc WHERE oid = id
              AND (prosrc = 'moddatetime' OR prolang IN (SELECT oid FROM pg_language WHERE lanname IN ('sql', 'plpgsql'))))
        WHEN 'domain default' THEN (
            SELECT format('ALTER DOMAIN %s SET DEFAULT %s', oid::regtype, pg_get_expr(typdefaultbin, 0))
            FROM pg_type WHERE oid = id)
        WHEN 'check' THEN (
            SELECT format('ALTER %s DROP CONSTRAINT %I; ALTER %1$s ADD CONSTRAINT %2$I %s',
                          CASE conrelid WHEN 0 THEN 'DOMAIN ' || contypid::regtype ELSE 'TABLE ' || conrelid::regclass END,
                          conname, pg_get_constraintdef(oid))
            FROM pg_constraint WHERE oid = id AND coninhcount = 0)
        WHEN 'default' THEN (
            SELECT format('ALTER TABLE ONLY %s ALTER %s SET DEFAULT %s', adrelid::regclass,
                          howdah.column_list(adrelid, ARRAY[adnum], '%I'), pg_get_expr(adbin, adrelid))
            FROM pg_attrdef WHERE oid = id)
        WHEN 'policy' THEN (
            SELECT format('ALTER POLICY %I ON %s', polname, polrelid::regclass) || howdah.policy_clauses(p)
            FROM pg_policy p WHERE oid = id)
        WHEN 'trigger' THEN (
            SELECT 'CREATE OR REPLACE' || substr(pg_get_triggerdef(oid), length('CREATE') + 1)
            FROM pg_trigger WHERE oid = id AND tgconstraint = 0 AND tgparentid = 0)
        WHEN 'rule' THEN (
            SELECT format('CREATE OR REPLACE VIEW %s %s AS %s', c.oid::regclass, howdah.view_options(c), pg_get_viewdef(c.oid))
            FROM pg_rewrite r JOIN pg_class c ON c.oid = r.ev_class WHERE r.oid = id AND ev_type = '1' AND relkind = 'v')
        END;
END $$;
CALL howdah.make_exact('howdah.redefinition');

CREATE FUNCTION howdah.policy_clauses(p pg_policy) RETURNS text LANGUAGE sql STABLE
RETURN concat(' USING (' || pg_get_expr((p).polqual, (p).polrelid) || ')',
              ' WITH CHECK (' || pg_get_expr((p).polwithcheck, (p).polrelid) || ')');

CREATE FUNCTION howdah.view_options(view pg_class) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT coalesce('WITH (' || string_agg(format('%I = %L', option_name, option_value), ', ') || ')', '')
        FROM pg_options_to_table((view).reloptions));

-- Follows DDL outside home, before the shards are made like their shells. The client has just defined these objects,
-- so it has the rights to define them again.
CREATE FUNCTION howdah.adapt_code(key text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET check_function_bodies = off SET jit = off AS $$
DECLARE
    reader record;
    definition text;
    adapted text;
BEGIN
    PERFORM howdah.set_mode(key, 'reconcile');
    FOR reader IN SELECT kind, id FROM howdah.code_objects WHERE is_new AND (reads_clock OR has_errands) LOOP
        definition := howdah.redefinition(reader.kind, reader.id);
        adapted := CASE reader.kind WHEN 'function' THEN howdah.away_from_home(definition, definition ~ '\mLANGUAGE plpgsql\M')
                                    ELSE howdah.with_shared_clock(definition) END;
        IF adapted <> definition THEN
            EXECUTE adapted;
        END IF;
    END LOOP;
    PERFORM howdah.set_mode(key, NULL);
END $$;
