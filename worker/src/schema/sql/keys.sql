-- Shard keys and their hashes.

-- howdah.hash(value) is PostgreSQL's own hash of the value. Many of its hash functions cannot be called from SQL with
-- the types that they serve, so each type gets an alias.
DO $$
DECLARE
    class record;
BEGIN
    FOR class IN
        SELECT c.opcintype::regtype AS type, p.prosrc
        FROM pg_opclass c
        JOIN pg_am am ON am.oid = c.opcmethod AND am.amname = 'hash'
        JOIN pg_type t ON t.oid = c.opcintype AND t.typtype = 'b'
        JOIN pg_amproc a ON (a.amprocfamily, a.amproclefttype, a.amprocnum) = (c.opcfamily, c.opcintype, 1)
        JOIN pg_proc p ON p.oid = a.amproc
        WHERE c.opcdefault AND c.oid < 16384
    LOOP
        EXECUTE format('CREATE FUNCTION howdah.hash(%s) RETURNS int
                        LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE AS %L',
                       class.type, class.prosrc);
    END LOOP;
END $$;

-- The hash operator family of a column. Refuses a column whose equal values might hash differently in two groups.
CREATE FUNCTION howdah.key_family(relation oid, key int2) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    a pg_attribute := (SELECT a FROM pg_attribute a WHERE attrelid = relation AND attnum = key);
    type oid := a.atttypid;
    family text;
BEGIN
    IF a.attisdropped THEN
        PERFORM howdah.refuse(format('the distribution column of table "%s" cannot be dropped',
                                     howdah.name_of(relation)),
                              'Copy the rows into a table that is distributed by another column.');
    ELSIF a.attgenerated <> '' THEN
        PERFORM howdah.refuse(format('generated column "%s" cannot be a distribution column', a.attname),
                              'Distribute the table by an ordinary column.');
    ELSIF EXISTS (SELECT FROM pg_collation WHERE oid = a.attcollation AND NOT collisdeterministic) THEN
        PERFORM howdah.refuse(format('distribution column "%s" cannot have a nondeterministic collation', a.attname),
                              'Give the column a deterministic collation.');
    END IF;
    WHILE (SELECT typtype = 'd' FROM pg_type WHERE oid = type) LOOP
        type := (SELECT typbasetype FROM pg_type WHERE oid = type);
    END LOOP;
    SELECT f.opfname INTO family
    FROM pg_opclass c JOIN pg_opfamily f ON f.oid = c.opcfamily JOIN pg_am am ON am.oid = c.opcmethod
    WHERE am.amname = 'hash' AND c.opcdefault AND c.oid < 16384
      AND c.opcintype = CASE type WHEN 'varchar'::regtype THEN 'text'::regtype WHEN 'cidr'::regtype THEN 'inet'
          ELSE type::regtype END;
    IF family IS NULL THEN
        PERFORM howdah.refuse(format('a distribution column cannot have type %s', a.atttypid::regtype),
                              'Use a built-in scalar type, such as bigint, text or uuid, or a domain over one.');
    END IF;
    RETURN family;
END $$;

-- A statement that waits for a shard goes on with whatever has that name afterwards, and so must not have chosen it by
-- a column that is no longer the key. This is the co-location in which the table's name had such a key when the
-- transaction first changed the schema. It leaves a new key of the same table to the coordinator.
CREATE FUNCTION howdah.confusable_colocation(shell oid, key_name name) RETURNS bigint LANGUAGE sql STABLE
RETURN (SELECT former.colocation
        FROM jsonb_to_record(nullif(current_setting('howdah.former_keys', true), '')::jsonb -> shell::regclass::text)
                 former ("table" oid, number int2, name name, colocation bigint)
        JOIN pg_attribute a ON (a.attrelid, a.attname) = (shell, former.name)
        WHERE former.name <> key_name AND (former.table, former.number) <> (shell, a.attnum));
