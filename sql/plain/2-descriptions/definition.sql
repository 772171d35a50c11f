/*
 * An article's definition: all that a subscriber needs to make its table, as crate sink-postgres
 * reads it.  The agent turns the difference between two definitions into DDL, so each part has an identity that a
 * rename keeps: a column its number, a type or label its OID, an index or constraint a fingerprint of its structure.
 *
 * A default, check or index stays behind if it needs something that cannot travel.  So does a check that could refuse a
 * row which the publisher has: one that is not immutable, or not valid.  Everything is named in full, because
 * search_path is pinned.
 */

/* Whether a subscriber that has the table and these types has, or can be given, all that an object refers to. */
CREATE FUNCTION cdc_internal.can_travel(class regclass, object oid, source regclass, types oid[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT EXISTS (
        SELECT FROM pg_depend
        WHERE (classid, objid) = (class, object) AND deptype = 'n' AND refobjid >= 16384
          AND cdc_internal.extension_of(refclassid, refobjid) IS NULL
          AND NOT CASE refclassid
              WHEN 'pg_type'::regclass
                  THEN refobjid = ANY (types) OR (SELECT typelem = ANY (types) FROM pg_type WHERE oid = refobjid)
              WHEN 'pg_class'::regclass
                  THEN (SELECT oid = source OR relkind = 'S' OR reltype = ANY (types) FROM pg_class
                        WHERE oid = refobjid)
              WHEN 'pg_proc'::regclass THEN cdc_internal.function_travels(
                  refobjid, class = 'pg_type'::regclass OR EXISTS (
                      SELECT FROM pg_constraint WHERE (tableoid, oid) = (class, object) AND contypid <> 0))
              ELSE refclassid IN ('pg_namespace'::regclass, 'pg_collation'::regclass) END);
END $$;

CREATE FUNCTION cdc_internal.constraint_travels(c pg_constraint, source regclass, types oid[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN c.convalidated AND cdc_internal.can_travel('pg_constraint', c.oid, source, types)
       AND cdc_internal.can_travel('pg_class', c.conindid, source, types)
       AND coalesce(c.conbin::text, '') !~ '\{SQLVALUEFUNCTION '
       AND NOT EXISTS (SELECT FROM regexp_matches(c.conbin::text, ' :(?:op)?funcid (\d+)', 'g') called
                       WHERE (SELECT provolatile <> 'i' FROM pg_proc WHERE oid = called[1]::oid));
END $$;

/* Whether an object reads no column of the table but these. */
CREATE FUNCTION cdc_internal.reads_only(class regclass, object oid, source regclass, numbers smallint[]) RETURNS boolean
LANGUAGE sql STABLE
RETURN NOT EXISTS (SELECT FROM pg_depend
                   WHERE (classid, objid, refclassid, refobjid) = (class, object, 'pg_class'::regclass, source)
                     AND refobjsubid > 0 AND refobjsubid <> ALL (numbers));

CREATE FUNCTION cdc_internal.collate_clause(id oid) RETURNS text
LANGUAGE sql STABLE
RETURN coalesce((SELECT format(' COLLATE %s.%I', collnamespace::regnamespace, collname) FROM pg_collation
                 WHERE oid = id AND collname <> 'default'), '');

CREATE FUNCTION cdc_internal.sequence_options(id oid) RETURNS text
LANGUAGE sql STABLE
RETURN (
    SELECT format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %s', seqincrement, seqmin, seqmax, seqstart,
                  seqcache, CASE WHEN seqcycle THEN 'CYCLE' ELSE 'NO CYCLE' END)
    FROM pg_sequence WHERE seqrelid = id);

/* The sequences that a table's columns own: as an identity, or else as a serial does. */
CREATE FUNCTION cdc_internal.owned_sequences(source regclass)
RETURNS TABLE (number smallint, sequence regclass, is_identity boolean)
LANGUAGE sql STABLE AS $$
    SELECT refobjsubid, objid, deptype = 'i' FROM pg_depend
    WHERE (refclassid, refobjid, classid) = ('pg_class'::regclass, source, 'pg_class'::regclass) AND refobjsubid > 0
      AND (SELECT true FROM pg_sequence WHERE seqrelid = objid)
$$;

/* A hash of a parse tree's structure, which no rename changes. */
CREATE FUNCTION cdc_internal.fingerprint(tree text) RETURNS text
LANGUAGE sql STABLE
RETURN encode(sha256(textsend(regexp_replace(tree, ':location -?\d+', '', 'g'))), 'hex');

CREATE FUNCTION cdc_internal.define_columns(source regclass, numbers smallint[], types oid[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_jsonb(ARRAY(
        SELECT jsonb_build_object(
            'number', attnum, 'name', attname, 'type', format_type(atttypid, atttypmod),
            'type_id', jsonb_build_array(atttypid::bigint, atttypmod),
            'collate', CASE WHEN attcollation > 100 THEN cdc_internal.collate_clause(attcollation) ELSE '' END,
            'is_not_null', attnotnull AND cdc_internal.is_validated(attrelid, attnum),
            'generated', CASE WHEN attgenerated <> '' THEN expression END,
            'generated_print', CASE WHEN attgenerated <> '' THEN cdc_internal.fingerprint(adbin::text) END,
            'default', CASE WHEN attgenerated = '' AND travels THEN expression END,
            'is_default_left', attgenerated = '' AND travels IS FALSE,
            'identity', CASE WHEN attidentity <> '' AND identity IS NOT NULL THEN jsonb_build_object(
                'is_always', attidentity = 'a', 'sequence', identity,
                'options', cdc_internal.sequence_options(identity)) END,
            'sequences', coalesce(serials, '{}'))
        FROM pg_attribute
        LEFT JOIN (SELECT adnum, adbin, pg_get_expr(adbin, adrelid),
                          cdc_internal.can_travel(tableoid, oid, source, types)
                   FROM pg_attrdef WHERE adrelid = source OFFSET 0) d(number, adbin, expression, travels)
            ON d.number = attnum
        LEFT JOIN (SELECT number, min(sequence) FILTER (WHERE is_identity)::regclass,
                          array_agg(sequence ORDER BY sequence) FILTER (WHERE NOT is_identity)
                   FROM cdc_internal.owned_sequences(source) GROUP BY number) s(number, identity, serials)
            ON s.number = attnum
        WHERE attrelid = source AND attnum = ANY (numbers) ORDER BY attnum));
END $$;

/*
 * Indexes and constraints, other than foreign keys.  One that stays behind has no body.  "own_only" leaves out those
 * that a partition has from its parent.  An index counts as that once the parent's has all its partitions.
 */
CREATE FUNCTION cdc_internal.define_parts(source regclass, numbers smallint[], types oid[], own_only boolean)
RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_jsonb(ARRAY(
        SELECT jsonb_build_object(
            'name', coalesce(conname, relname), 'is_unique', indisunique IS TRUE,
            'kind', CASE WHEN c.oid IS NULL THEN 'index' WHEN contype = 'c' THEN 'check'
                         WHEN contype = 'p' THEN 'primary key' ELSE 'key' END,
            'print', cdc_internal.fingerprint(
                ROW(contype, condeferrable, condeferred, connoinherit, conexclop, conbin, relam, indisunique,
                    indnullsnotdistinct, indnkeyatts, indkey, indcollation, indclass, indoption, indexprs,
                    indpred)::text),
            'body', CASE
                WHEN c.oid IS NOT NULL
                    THEN CASE WHEN cdc_internal.constraint_travels(c, source, types)
                              THEN pg_get_constraintdef(c.oid) END
                WHEN cdc_internal.can_travel('pg_class', indexrelid, source, types)
                    -- It prints the latest names, which may not be those of our snapshot.
                    THEN substring(pg_get_indexdef(indexrelid)
                                   FROM '^CREATE (?:UNIQUE )?INDEX (?:[^" ]|"[^"]*")+ '
                                        'ON (?:ONLY )?(?:[^" ]|"[^"]*")+ (USING .*)$') END)
        FROM (SELECT oid, conindid FROM pg_constraint
              WHERE conrelid = source AND contype IN ('p', 'u', 'x', 'c')) own(id, index)
        FULL JOIN (SELECT * FROM pg_index WHERE indrelid = source AND indisvalid) i ON indexrelid = own.index
        LEFT JOIN LATERAL (SELECT * FROM pg_class WHERE oid = indexrelid OFFSET 0) r ON true
        LEFT JOIN pg_constraint c ON c.oid = own.id
        WHERE (contype = 'c' OR indexrelid IS NOT NULL)
          AND NOT (own_only AND CASE WHEN indexrelid IS NULL THEN coninhcount > 0 ELSE EXISTS (
              SELECT FROM pg_inherits JOIN pg_index above ON above.indexrelid = inhparent
              WHERE inhrelid = r.oid AND above.indisvalid) END)
          AND cdc_internal.reads_only('pg_constraint', c.oid, source, numbers)
          AND cdc_internal.reads_only('pg_class', indexrelid, source, numbers)
        ORDER BY coalesce(conname, relname)));
END $$;

/* A table's foreign keys.  The agent makes those whose target is an article too. */
CREATE FUNCTION cdc_internal.define_foreign_keys(source regclass, numbers smallint[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    actions constant jsonb :=
        '{"a": "NO ACTION", "r": "RESTRICT", "c": "CASCADE", "n": "SET NULL", "d": "SET DEFAULT"}';
BEGIN
    RETURN to_jsonb(ARRAY(
        SELECT jsonb_build_object(
            'name', conname, 'columns', conkey, 'target', confrelid::bigint, 'target_columns', confkey,
            'is_valid', convalidated, 'has_period', to_jsonb(c) @> '{"conperiod": true}',
            'options', concat(
                CASE WHEN confmatchtype = 'f' THEN 'MATCH FULL ' END,
                'ON UPDATE ', actions->>confupdtype::text, ' ON DELETE ', actions->>confdeltype::text,
                (SELECT ' (' || string_agg(quote_ident(n), ', ') || ')'
                 FROM unnest(cdc_internal.names_of(source, confdelsetcols)) n),
                CASE WHEN condeferrable THEN ' DEFERRABLE' END, CASE WHEN condeferred THEN ' INITIALLY DEFERRED' END,
                CASE WHEN to_jsonb(c) @> '{"conenforced": false}' THEN ' NOT ENFORCED' END))
        FROM pg_constraint c
        WHERE conrelid = source AND contype = 'f' AND conkey <@ numbers
          -- A key that refers to a partitioned table has a further row for each partition.
          AND NOT EXISTS (SELECT FROM pg_constraint WHERE oid = c.conparentid AND conrelid = source)
        ORDER BY conname));
END $$;

CREATE FUNCTION cdc_internal.define_types(source regclass, types oid[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_jsonb(ARRAY(
        SELECT jsonb_build_object('id', t.oid::bigint, 'schema', nspname, 'name', typname) || CASE typtype
            WHEN 'e' THEN jsonb_build_object('kind', 'enum', 'labels', ARRAY(
                SELECT jsonb_build_object('id', oid::bigint, 'name', enumlabel) FROM pg_enum WHERE enumtypid = t.oid
                ORDER BY enumsortorder))
            WHEN 'c' THEN jsonb_build_object('kind', 'composite', 'attributes', ARRAY(
                SELECT jsonb_build_object('id', attnum, 'name', attname, 'type', format_type(atttypid, atttypmod),
                                          'collate', cdc_internal.collate_clause(attcollation))
                FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum))
            WHEN 'r' THEN (
                SELECT jsonb_build_object('kind', 'range', 'base', rngsubtype::regtype, 'options', concat(
                    'multirange_type_name = ', rngmultitypid::regtype,
                    replace(cdc_internal.collate_clause(rngcollation), ' COLLATE', ', collation ='),
                    (SELECT format(', subtype_opclass = %s.%I', opcnamespace::regnamespace, opcname) FROM pg_opclass
                     WHERE oid = rngsubopc AND NOT opcdefault)))
                FROM pg_range WHERE rngtypid = t.oid)
            ELSE jsonb_build_object(
                'kind', 'domain', 'base', format_type(typbasetype, typtypmod),
                'collate', cdc_internal.collate_clause(typcollation), 'is_not_null', typnotnull,
                'default', CASE WHEN cdc_internal.can_travel('pg_type', t.oid, source, types)
                                THEN pg_get_expr(typdefaultbin, 0) END,
                'checks', (
                    SELECT coalesce(jsonb_object_agg(
                               conname, CASE WHEN cdc_internal.constraint_travels(c, source, types)
                                             THEN pg_get_constraintdef(c.oid) END), '{}')
                    FROM pg_constraint c WHERE conrelid = 0 AND contypid = t.oid AND contype = 'c'))
            END
        FROM unnest(types) WITH ORDINALITY u(id, place) JOIN pg_type t ON t.oid = id
        JOIN pg_namespace n ON n.oid = typnamespace
        WHERE typtype IN ('e', 'c', 'r', 'd') AND cdc_internal.extension_of('pg_type', t.oid) IS NULL ORDER BY place));
END $$;

/* What CREATE COLLATION takes for a row of pg_collation, or of pg_database.  Each version has only some fields. */
CREATE FUNCTION cdc_internal.locale_options(fields jsonb) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT CASE coalesce(f->>'provider', f->>'locprovider')
        WHEN 'i' THEN format('provider = icu, locale = %L', coalesce(f->>'locale', f->>'iculocale'))
                      || coalesce(', rules = ' || quote_literal(f->>'icurules'), '')
        WHEN 'b' THEN format('provider = builtin, locale = %L', f->>'locale')
        ELSE format('lc_collate = %L, lc_ctype = %L', f->>'collate', f->>'ctype') END
    FROM (SELECT jsonb_object_agg(regexp_replace(key, '^(coll|dat)', ''), value) FROM jsonb_each(fields)) bare(f)
$$;

/*
 * The extensions, collations, sequences and functions that the rest refers to, in the order to create them in.  A
 * function has an "author" unless it is a superuser's.
 */
CREATE FUNCTION cdc_internal.define_needs(source regclass, numbers smallint[], types oid[], functions oid[])
RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_jsonb(ARRAY(
        WITH called AS (
            SELECT * FROM cdc_internal.function_closure(functions) WHERE class = 'pg_proc'::regclass
        ), used(class, id) AS (
            SELECT refclassid, refobjid
            FROM cdc_internal.holders_of(source, numbers, types),
                 LATERAL (SELECT * FROM pg_depend WHERE (classid, objid) = (class, id) AND deptype = 'n' OFFSET 0) d
            WHERE cdc_internal.reads_only(class, id, source, numbers)
            UNION SELECT class, object FROM called
            UNION SELECT 'pg_type'::regclass, unnest(types)
            UNION SELECT 'pg_class'::regclass, sequence FROM cdc_internal.owned_sequences(source)
                  WHERE number = ANY (numbers) AND NOT is_identity
            UNION SELECT 'pg_collation'::regclass, attcollation FROM pg_attribute
                  WHERE attrelid = source AND attnum = ANY (numbers)
            UNION SELECT 'pg_collation'::regclass, attcollation FROM pg_attribute
                  WHERE attrelid = ANY (ARRAY(SELECT typrelid FROM pg_type WHERE oid = ANY (types)))
        ), owned AS (
            SELECT class, id, cdc_internal.extension_of(class, id) AS extension FROM used WHERE id >= 16384
        ), needs(stage, id, schema, kind, bare_name, name, statement, author) AS (
            SELECT 1, oid, extnamespace, 'extension', extname, extname::text,
                   format('CREATE EXTENSION %I SCHEMA %s CASCADE', extname, extnamespace::regnamespace), NULL::name
            FROM pg_extension WHERE oid IN (SELECT extension FROM owned)
            UNION ALL
            SELECT 2, oid, collnamespace, 'collation', collname, oid::regcollation::text,
                   format('CREATE COLLATION %s (%s, deterministic = %L)', oid::regcollation,
                          cdc_internal.locale_options(to_jsonb(c)), collisdeterministic::text), NULL
            FROM pg_collation c
            WHERE oid = ANY (ARRAY(SELECT id FROM owned WHERE class = 'pg_collation'::regclass AND extension IS NULL))
            UNION ALL
            SELECT 3, seqrelid, relnamespace, 'sequence', relname, seqrelid::regclass::text,
                   format('CREATE SEQUENCE %s AS %s %s',
                          seqrelid::regclass, seqtypid::regtype, cdc_internal.sequence_options(seqrelid)), NULL
            FROM pg_sequence, LATERAL (SELECT * FROM pg_class WHERE oid = seqrelid OFFSET 0) c
            WHERE seqrelid = ANY (ARRAY(SELECT id FROM owned WHERE class = 'pg_class'::regclass AND extension IS NULL))
            UNION ALL
            SELECT 100 - depth, object, pronamespace, 'function', proname, object::regprocedure::text,
                   -- Only a generated column brings such a function, which must lend nobody the agent's rights.
                   regexp_replace(pg_get_functiondef(object), '(\n LANGUAGE \S+\n[A-Z ]*) SECURITY DEFINER', '\1'),
                   (SELECT rolname FROM pg_roles WHERE oid = proowner AND NOT rolsuper)
            FROM called, LATERAL (SELECT * FROM pg_proc WHERE oid = object OFFSET 0) p
            WHERE cdc_internal.extension_of(class, object) IS NULL AND prokind = 'f'
              AND prolang IN (SELECT oid FROM pg_language WHERE lanpltrusted)
        )
        SELECT jsonb_strip_nulls(jsonb_build_object(
                   'id', id::bigint, 'schema', nspname, 'kind', kind, 'bare_name', bare_name, 'name', name,
                   'statement', statement, 'author', author))
        FROM needs JOIN pg_namespace n ON n.oid = schema ORDER BY stage, name));
END $$;

/* A partition's columns in their order, each with its expression if it is generated. */
CREATE FUNCTION cdc_internal.layout_of(relation regclass) RETURNS jsonb
LANGUAGE sql STABLE
RETURN (SELECT jsonb_agg(jsonb_build_array(attname, (
                   SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef
                   WHERE (adrelid, adnum) = (attrelid, attnum) AND attgenerated <> '')) ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped);

/* What a partition has of its own.  Its "layout" is there only if it differs from its parent's. */
CREATE FUNCTION cdc_internal.define_partition(partition regclass, names name[], types oid[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    numbers smallint[] := ARRAY(SELECT attnum FROM pg_attribute WHERE attrelid = partition AND attname = ANY (names));
BEGIN
    RETURN (SELECT jsonb_strip_nulls(jsonb_build_object(
                       'parent', inhparent::bigint, 'schema', nspname, 'name', relname,
                       'bound', pg_get_expr(relpartbound, 0), 'partition_key', pg_get_partkeydef(c.oid),
                       'parts', nullif(cdc_internal.define_parts(partition, numbers, types, own_only => true), '[]'),
                       'layout', nullif(cdc_internal.layout_of(partition), cdc_internal.layout_of(inhparent))))
            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_inherits ON inhrelid = c.oid
            WHERE c.oid = partition);
END $$;

/* A table's partitions at all levels, by OID.  Those that are not "among" the changed ones are as they "were". */
CREATE FUNCTION cdc_internal.define_partitions(
    source regclass, numbers smallint[], types oid[], were jsonb, among oid[]) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    names name[] := cdc_internal.names_of(source, numbers);
BEGIN
    RETURN (SELECT coalesce(jsonb_object_agg(relation::oid, coalesce(
                       CASE WHEN relation <> ALL (among) THEN were->relation::oid::text END,
                       cdc_internal.define_partition(relation, names, types))), '{}')
            FROM cdc_internal.tree(source) WHERE relation <> source);
END $$;

/* All of a definition that follows from the table and the published columns. */
CREATE FUNCTION cdc_internal.define_table(
    relation regclass, numbers smallint[], former jsonb DEFAULT NULL, among oid[] DEFAULT NULL) RETURNS jsonb
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    types     oid[] := cdc_internal.type_closure(
        ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = relation AND attnum = ANY (numbers)));
    functions oid[] := cdc_internal.functions_needed(relation, numbers, types);
    key       text := pg_get_partkeydef(relation);
BEGIN
    IF functions IS NOT NULL THEN
        types := cdc_internal.type_closure(types || ARRAY(
            SELECT object FROM cdc_internal.function_closure(functions) JOIN pg_type t ON t.oid = object
            LEFT JOIN pg_class c ON c.oid = typrelid
            WHERE class = 'pg_type'::regclass AND coalesce(relkind = 'c', true)));
    END IF;
    RETURN jsonb_build_object(
        'relation', relation::oid::bigint,
        'locale', (SELECT cdc_internal.locale_options(to_jsonb(d)) FROM pg_database d
                   WHERE datname = current_database()),
        'columns', cdc_internal.define_columns(relation, numbers, types),
        'parts', cdc_internal.define_parts(relation, numbers, types, own_only => false),
        'foreign_keys', cdc_internal.define_foreign_keys(relation, numbers),
        'parents', ARRAY(SELECT inhparent::bigint FROM pg_inherits
                         WHERE inhrelid = relation AND (SELECT relkind = 'r' FROM pg_class WHERE oid = inhparent)
                         ORDER BY inhseqno),
        'types', cdc_internal.define_types(relation, types),
        'needs', cdc_internal.define_needs(relation, numbers, types, functions)
    ) || CASE WHEN key IS NULL THEN '{}' ELSE jsonb_build_object(
        'partition_key', key,
        'partitions', cdc_internal.define_partitions(relation, numbers, types, former->'partitions', among)) END;
END $$;
