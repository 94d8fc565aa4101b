-- Commands on roles and databases fire no event trigger. What a DO block or a function did to them is found by
-- comparing two surveys.

CREATE FUNCTION howdah.commits(source text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN source ~* '\m(commit|rollback)(\s+and\s+(no\s+)?chain)?\s*;';

-- The planner's enum `RoleChanges` for code with this source.
CREATE FUNCTION howdah.role_changes_in(source text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    code text := regexp_replace(source, '--[^\n]*', '', 'g');
    is_dynamic boolean := code ~* '\mexecute\M';
    commits boolean := howdah.commits(code);
    start text := '(^|\m(begin|then|else|loop)\M|' || CASE WHEN is_dynamic THEN '[;''$])\s*' ELSE ';)\s*' END;
BEGIN
    IF code ~* (start || '((create|alter|drop)\s+(role|user|group|database)\s|(grant|revoke)\s)') THEN
        RETURN CASE WHEN commits THEN 'committed' ELSE 'likely' END;
    END IF;
    RETURN CASE WHEN is_dynamic AND NOT commits THEN 'possible' END;
END $$;

-- Passwords are left out: clients log in against the home group alone.
CREATE FUNCTION howdah.survey_roles() RETURNS jsonb LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
RETURN jsonb_build_object(
    'roles', (SELECT jsonb_object_agg(oid, jsonb_build_object('name', rolname, 'options', concat(
                  CASE WHEN NOT rolsuper THEN 'NO' END, 'SUPERUSER ',
                  CASE WHEN NOT rolinherit THEN 'NO' END, 'INHERIT ',
                  CASE WHEN NOT rolcreaterole THEN 'NO' END, 'CREATEROLE ',
                  CASE WHEN NOT rolcreatedb THEN 'NO' END, 'CREATEDB ',
                  CASE WHEN NOT rolcanlogin THEN 'NO' END, 'LOGIN ',
                  CASE WHEN NOT rolreplication THEN 'NO' END, 'REPLICATION ',
                  CASE WHEN NOT rolbypassrls THEN 'NO' END, 'BYPASSRLS ',
                  'CONNECTION LIMIT ', rolconnlimit)))
              FROM pg_roles),
    'members', ARRAY(SELECT jsonb_build_object('role', pg_get_userbyid(roleid), 'member', pg_get_userbyid(member),
                                               'admin', admin_option)
                     FROM pg_auth_members ORDER BY roleid, member),
    'access', (SELECT jsonb_object_agg(datname, coalesce(datacl, acldefault('d', datdba))::text) FROM pg_database),
    'owners', (SELECT jsonb_object_agg(datname, datdba) FROM pg_database),
    'settings', ARRAY(SELECT s::text FROM pg_db_role_setting s ORDER BY setdatabase, setrole));

-- Makes here the changes between two surveys of the home group. New roles come before the block's other commands, and
-- removals after them. Each step can be repeated, as the surveys may also show what another transaction has committed.
CREATE FUNCTION howdah.add_roles(key text, before jsonb, after jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key);
    IF NOT after -> 'settings' <@ (before -> 'settings')
       OR EXISTS (SELECT FROM jsonb_each(after -> 'owners') o WHERE o.value <> before -> 'owners' -> o.key)
       OR EXISTS (SELECT FROM jsonb_each(after -> 'roles') r
                  WHERE r.value -> 'name' <> before -> 'roles' -> r.key -> 'name') THEN
        PERFORM howdah.refuse(
            'a function or DO block cannot rename a role, or change the owner or settings of a role or database',
            'Run that command as a statement of its own.');
    END IF;
    PERFORM howdah.execute(ARRAY(
        SELECT format('%s ROLE %I %s', CASE WHEN known.oid IS NULL THEN 'CREATE'
                      ELSE 'ALTER' END, r.value ->> 'name', r.value ->> 'options')
        FROM jsonb_each(after -> 'roles') r LEFT JOIN pg_roles known ON known.rolname = r.value ->> 'name'
        WHERE r.value IS DISTINCT FROM before -> 'roles' -> r.key));
    PERFORM howdah.execute(ARRAY(
        SELECT format('REVOKE %I FROM %I', m ->> 'role', m ->> 'member')
        FROM (SELECT jsonb_array_elements(before -> 'members') EXCEPT
              SELECT jsonb_array_elements(after -> 'members')) gone (m)));
    PERFORM howdah.execute(ARRAY(
        SELECT format('GRANT %I TO %I %s', m ->> 'role', m ->> 'member', CASE
                      WHEN (m -> 'admin')::boolean THEN 'WITH ADMIN OPTION' END)
        FROM (SELECT jsonb_array_elements(after -> 'members') EXCEPT
              SELECT jsonb_array_elements(before -> 'members')) added (m)));
    PERFORM howdah.execute(ARRAY(
        SELECT howdah.grant_changes(a.value::aclitem[], coalesce(d.datacl, acldefault('d', d.datdba)),
                                    format('ON DATABASE %I', d.datname))
        FROM jsonb_each_text(after -> 'access') a JOIN pg_database d ON d.datname = a.key
        WHERE a.value <> before -> 'access' ->> a.key));
END $$;

CREATE FUNCTION howdah.remove_roles(key text, before jsonb, after jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM howdah.check_key(key);
    PERFORM howdah.execute(ARRAY(
        SELECT format('DROP ROLE IF EXISTS %I', name)
        FROM (SELECT value ->> 'name' FROM jsonb_each(before -> 'roles')
              EXCEPT SELECT value ->> 'name' FROM jsonb_each(after -> 'roles')) gone (name)));
END $$;
