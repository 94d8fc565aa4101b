-- Which columns a sealed shard keeps bounds of. The planner's `Ordering` says what each field means.

-- Whether `<` on a type means its default order, which is the same in every group.
CREATE FUNCTION howdah.is_orderable(t pg_type) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF t.typtype = 'e' THEN
        RETURN NOT EXISTS (SELECT FROM pg_operator WHERE oprname IN ('<', '<=', '=', '>=', '>') AND oprleft = t.oid);
    ELSIF t.oid < 16384 AND (t.typtype IN ('r', 'm') OR t.typname IN ('varchar', 'cidr')) THEN
        RETURN true;
    ELSIF t.oid < 16384 AND t.typcategory = 'A' THEN
        RETURN t.typinput = 'array_in'::regproc
           AND (SELECT e.typname <> 'money' AND howdah.is_orderable(e) FROM pg_type e WHERE oid = t.typelem);
    END IF;
    RETURN EXISTS (
        SELECT FROM pg_opclass c
        JOIN pg_amop a ON (a.amopfamily, a.amoplefttype, a.amoprighttype, a.amopstrategy) = (c.opcfamily, t.oid, t.oid, 1)
        JOIN pg_operator o ON o.oid = a.amopopr
        WHERE c.opcmethod = 403 AND c.opcdefault AND c.opcintype = t.oid
          AND (o.oprname, o.oprnamespace) = ('<', t.typnamespace));
END $$;

-- `t` is the column's type, or the one below its domain. NULL if the column has no bounds.
CREATE FUNCTION howdah.ordering(a pg_attribute, t pg_type) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    collating text := nullif(a.attcollation, 0)::regcollation;
    postgis text;
    has_spatial_index boolean := false;
    spelling text;
BEGIN
    -- The common types need no look-up.
    IF t.oid <> ALL ('{int2,int4,int8,numeric,float8,text,bool,date,timestamp,timestamptz,uuid}'::regtype[]) THEN
        IF t.typname IN ('geometry', 'geography', 'raster')
            AND starts_with(howdah.extension_of('pg_type', t.oid), 'postgis') THEN
            IF t.typname <> 'geometry' THEN
                RETURN NULL;
            END IF;
            postgis := t.typnamespace::regnamespace;
            has_spatial_index := EXISTS (
                SELECT FROM pg_index i JOIN pg_opclass c ON c.oid = i.indclass[0]
                WHERE i.indrelid = a.attrelid AND i.indkey[0] = a.attnum AND i.indisvalid AND i.indpred IS NULL
                  AND c.opcname IN ('gist_geometry_ops_2d', 'spgist_geometry_ops_2d'));
        ELSIF NOT howdah.is_orderable(t) THEN
            RETURN NULL;
        ELSIF t.typtype = 'e' THEN
            spelling := ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder);
        ELSIF t.typname = 'money' THEN
            spelling := current_setting('lc_monetary');
        END IF;
    END IF;
    RETURN json_build_object(
        'signature', hashtextextended(concat_ws(' ', quote_ident(a.attname), t.oid::regtype, collating, spelling), 0),
        'collation', collating, 
        'is_bytewise', collating IS NULL OR howdah.is_bytewise(a.attcollation), 'has_own_operators', t.oid >= 16384 AND t.typtype <> 'e',
        'postgis', postgis, 'has_spatial_index', has_spatial_index);
END $$;
