/*
 * The statements that create the tables in $1 somewhere else, in order: whether each comes after the load,
 * the object's kind and name, and the statement.  It needs no extension, and names everything in full
 * because search_path is pinned.
 *
 * No function of a user's travels: it would run with the agent's rights.  A default, check or index that
 * needs one gets a NULL statement and stays behind.  So does a check that is not immutable, which could
 * also refuse a row tomorrow that the publisher took today.
 */
WITH RECURSIVE
columns AS (
    SELECT * FROM pg_attribute WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped
),
type_tree(oid, depth) AS (
    SELECT atttypid, 0 FROM columns
    UNION
    SELECT part, depth + 1
    FROM type_tree JOIN pg_type t USING (oid),
         LATERAL (SELECT t.typbasetype
                  UNION ALL SELECT t.typelem
                  UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
                  UNION ALL SELECT CASE t.oid WHEN rngtypid THEN rngsubtype ELSE rngtypid END
                            FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)) parts(part)
),
extension_members AS (
    SELECT classid, objid, refobjid AS extension FROM pg_depend WHERE deptype = 'e'
),
types AS (
    SELECT t.*, (SELECT max(depth) FROM type_tree WHERE oid = t.oid) AS depth
    FROM pg_type t
    WHERE oid IN (SELECT oid FROM type_tree) AND typnamespace <> 'pg_catalog'::regnamespace
      AND ('pg_type'::regclass, oid) NOT IN (SELECT classid, objid FROM extension_members)
),
constraints AS (
    SELECT * FROM pg_constraint
    WHERE conrelid = ANY ($1) AND contype IN ('p', 'u', 'x', 'c', 'f') OR contypid IN (SELECT oid FROM types) AND contype = 'c'
),
-- What holds an expression, and all that it refers to beyond what initdb makes (OIDs below 16384).
needs AS (
    SELECT d.classid, d.objid, d.refclassid, d.refobjid
    FROM pg_depend d
    WHERE d.deptype = 'n' AND d.refobjid >= 16384 AND (d.classid, d.objid) IN (
        SELECT 'pg_attrdef'::regclass, oid FROM pg_attrdef WHERE adrelid = ANY ($1)
        UNION ALL SELECT 'pg_constraint'::regclass, oid FROM constraints WHERE contype <> 'f'
        UNION ALL SELECT 'pg_class'::regclass, indexrelid FROM pg_index WHERE indrelid = ANY ($1)
        UNION ALL SELECT 'pg_type'::regclass, oid FROM types WHERE typtype = 'd')
),
sequences AS (
    SELECT s.*, c.relnamespace,
           format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %s', seqincrement, seqmin, seqmax, seqstart,
                  seqcache, CASE WHEN seqcycle THEN 'CYCLE' END) AS options,
           owner.refobjid AS owner_table, owner.refobjsubid AS owner_column, owner.deptype = 'i' AS is_identity
    FROM pg_sequence s JOIN pg_class c ON c.oid = s.seqrelid
    LEFT JOIN pg_depend owner ON (owner.classid, owner.objid, owner.refclassid) = (c.tableoid, c.oid, c.tableoid)
                             AND owner.deptype IN ('a', 'i') AND owner.refobjid = ANY ($1)
    WHERE owner.objid IS NOT NULL OR (c.tableoid, c.oid) IN (SELECT refclassid, refobjid FROM needs)
),
left_behind(classid, objid) AS (
    SELECT classid, objid FROM needs
    WHERE refclassid NOT IN ('pg_namespace'::regclass, 'pg_collation'::regclass) AND (refclassid, refobjid) NOT IN (
        SELECT classid, objid FROM extension_members
        UNION ALL SELECT 'pg_type'::regclass, oid FROM pg_type WHERE oid IN (SELECT oid FROM type_tree)
                                                                  OR typelem IN (SELECT oid FROM type_tree)
        UNION ALL SELECT 'pg_class'::regclass, seqrelid FROM sequences
        UNION ALL SELECT 'pg_class'::regclass, typrelid FROM types
        UNION ALL SELECT 'pg_class'::regclass, unnest($1))
    UNION
    SELECT 'pg_constraint'::regclass, oid FROM constraints
    WHERE contype = 'f' AND confrelid <> ALL ($1)
       OR contypid <> 0 AND NOT convalidated
       OR conbin::text ~ '\{SQLVALUEFUNCTION '
       OR EXISTS (SELECT FROM regexp_matches(conbin::text, ' :(?:op)?funcid (\d+)', 'g') called
                  JOIN pg_proc p ON p.oid = called[1]::oid WHERE p.provolatile <> 'i')
),
extensions AS (
    SELECT * FROM pg_extension WHERE oid IN (
        SELECT extension FROM extension_members
        WHERE (classid, objid) IN (SELECT refclassid, refobjid FROM needs
                                   UNION ALL SELECT 'pg_type'::regclass, oid FROM type_tree))
),
collations AS (
    SELECT c.oid, format(' COLLATE %s.%I', c.collnamespace::regnamespace, c.collname) AS clause
    FROM pg_collation c WHERE c.collname <> 'default'
),
own_collations AS (
    SELECT * FROM pg_collation
    WHERE collnamespace <> 'pg_catalog'::regnamespace AND oid IN (
        SELECT attcollation FROM pg_attribute WHERE attrelid = ANY ($1) OR attrelid IN (SELECT typrelid FROM types)
        UNION ALL SELECT typcollation FROM types
        UNION ALL SELECT rngcollation FROM pg_range WHERE rngtypid IN (SELECT oid FROM types)
        UNION ALL SELECT refobjid FROM needs WHERE refclassid = 'pg_collation'::regclass)
),
steps(stage, place, kind, name, is_left_behind, statement) AS (
    SELECT 1, oid::bigint, 'schema', oid::regnamespace::text, false, format('CREATE SCHEMA %I', nspname)
    FROM pg_namespace
    WHERE oid IN (SELECT relnamespace FROM pg_class WHERE oid = ANY ($1) UNION SELECT typnamespace FROM types
                  UNION SELECT relnamespace FROM sequences UNION SELECT extnamespace FROM extensions
                  UNION SELECT collnamespace FROM own_collations)
    UNION ALL
    SELECT 2, oid::bigint, 'extension', quote_ident(extname), false,
           format('CREATE EXTENSION IF NOT EXISTS %I SCHEMA %s CASCADE', extname, extnamespace::regnamespace)
    FROM extensions
    UNION ALL
    SELECT 3, oid::bigint, 'collation', oid::regcollation::text, false,
           format('CREATE COLLATION %s (%s, deterministic = %L)', oid::regcollation,
                  CASE collprovider WHEN 'i' THEN format('provider = icu, locale = %L', colliculocale)
                                    ELSE format('lc_collate = %L, lc_ctype = %L', collcollate, collctype) END,
                  collisdeterministic::text)
    FROM own_collations
    UNION ALL
    SELECT 3, seqrelid::bigint, 'sequence', seqrelid::regclass::text, false,
           format('CREATE SEQUENCE %s AS %s %s', seqrelid::regclass, seqtypid::regtype, options)
    FROM sequences WHERE is_identity IS NOT TRUE
    UNION ALL
    SELECT 4, -depth, 'type', t.oid::regtype::text, false, CASE typtype
        WHEN 'e' THEN format('CREATE TYPE %s AS ENUM (%s)', t.oid::regtype,
            (SELECT string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = t.oid))
        WHEN 'c' THEN format('CREATE TYPE %s AS (%s)', t.oid::regtype,
            (SELECT string_agg(format('%I %s%s', attname, format_type(atttypid, atttypmod),
                                      (SELECT clause FROM collations WHERE oid = attcollation)), ', ' ORDER BY attnum)
             FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped))
        WHEN 'r' THEN (SELECT format('CREATE TYPE %s AS RANGE (subtype = %s, multirange_type_name = %s%s)',
                                     rngtypid::regtype, rngsubtype::regtype, rngmultitypid::regtype,
                                     (SELECT replace(clause, ' COLLATE', ', collation =') FROM collations WHERE oid = rngcollation))
                       FROM pg_range WHERE rngtypid = t.oid)
        WHEN 'd' THEN concat(
            format('CREATE DOMAIN %s AS %s', t.oid::regtype, format_type(typbasetype, typtypmod)),
            (SELECT clause FROM collations WHERE oid = typcollation),
            CASE WHEN (t.tableoid, t.oid) NOT IN (SELECT * FROM left_behind)
                 THEN ' DEFAULT ' || pg_get_expr(typdefaultbin, 0) END,
            CASE WHEN typnotnull THEN ' NOT NULL' END,
            (SELECT string_agg(format(' CONSTRAINT %I %s', conname, pg_get_constraintdef(oid)), '') FROM pg_constraint
             WHERE contypid = t.oid AND contype = 'c' AND (tableoid, oid) NOT IN (SELECT * FROM left_behind)))
        END
    FROM pg_type t JOIN (SELECT oid, depth FROM types) used USING (oid)
    WHERE typtype IN ('e', 'r', 'd') OR typtype = 'c' AND (SELECT relkind FROM pg_class WHERE oid = typrelid) = 'c'
    UNION ALL
    SELECT 5, attrelid::bigint, 'table', attrelid::regclass::text, false,
           format('CREATE TABLE %s (%s)', attrelid::regclass, string_agg(concat(
               format('%I %s', attname, format_type(atttypid, atttypmod)),
               (SELECT clause FROM collations WHERE oid = attcollation),
               CASE WHEN attnotnull THEN ' NOT NULL' END,
               (SELECT format(' GENERATED %s AS IDENTITY (SEQUENCE NAME %s %s)',
                              CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END, seqrelid::regclass, options)
                FROM sequences WHERE is_identity AND (owner_table, owner_column) = (attrelid, attnum)),
               (SELECT format(' GENERATED ALWAYS AS (%s) STORED', pg_get_expr(adbin, adrelid)) FROM pg_attrdef
                WHERE attgenerated <> '' AND (adrelid, adnum) = (attrelid, attnum))), ', ' ORDER BY attnum))
    FROM columns GROUP BY attrelid
    UNION ALL
    SELECT 6, d.oid::bigint, 'default of', format('%s.%I', adrelid::regclass, attname),
           (d.tableoid, d.oid) IN (SELECT * FROM left_behind),
           format('ALTER TABLE %s ALTER %I SET DEFAULT %s', adrelid::regclass, attname, pg_get_expr(adbin, adrelid))
    FROM pg_attrdef d JOIN columns ON (attrelid, attnum) = (adrelid, adnum) WHERE attgenerated = ''
    UNION ALL
    SELECT 6, seqrelid::bigint, 'owner of', seqrelid::regclass::text, false,
           format('ALTER SEQUENCE %s OWNED BY %s.%I', seqrelid::regclass, attrelid::regclass, attname)
    FROM sequences JOIN columns ON (attrelid, attnum) = (owner_table, owner_column) WHERE NOT is_identity
    UNION ALL
    SELECT 7, indexrelid::bigint, 'index', indexrelid::regclass::text,
           ('pg_class'::regclass, indexrelid) IN (SELECT * FROM left_behind), pg_get_indexdef(indexrelid)
    FROM pg_index
    WHERE indrelid = ANY ($1) AND indisvalid AND indexrelid NOT IN (SELECT conindid FROM constraints WHERE contype <> 'f')
    UNION ALL
    SELECT CASE contype WHEN 'f' THEN 8 ELSE 7 END, oid::bigint,
           CASE contype WHEN 'f' THEN 'foreign key' ELSE 'constraint' END,
           format('%I of %s', conname, CASE conrelid WHEN 0 THEN contypid::regtype::text ELSE conrelid::regclass::text END),
           verdict.is_left_behind,
           format('ALTER TABLE %s ADD CONSTRAINT %I %s', conrelid::regclass, conname, pg_get_constraintdef(oid))
    FROM constraints,
         LATERAL (SELECT ('pg_constraint'::regclass, oid) IN (SELECT * FROM left_behind)
                      OR ('pg_class'::regclass, conindid) IN (SELECT * FROM left_behind)) verdict(is_left_behind)
    WHERE conrelid <> 0 OR verdict.is_left_behind
    UNION ALL
    SELECT 9, oid::bigint, 'statistics of', oid::regclass::text, false, format('ANALYZE %s', oid::regclass) FROM unnest($1) oid
)
SELECT stage >= 7, kind, name, CASE WHEN NOT is_left_behind THEN statement END FROM steps ORDER BY stage, place
