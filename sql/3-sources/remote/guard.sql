/* Keeping users from changing a shadow. */

/* A hash of all that only we may change in a shadow.  Its owner, grants and comments are its administrator's. */
CREATE FUNCTION cdc_internal.shape_of(shadow regclass) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT md5(ROW(relname, relnamespace, relkind, relpersistence, relreplident, relchecks, relhasindex, relhasrules,
                   relhastriggers, relhassubclass, relispartition, relrowsecurity, relforcerowsecurity,
                   EXISTS (SELECT FROM pg_policy WHERE polrelid = c.oid),
                   ARRAY(SELECT (attname, atttypid, atttypmod, attcollation, atthasdef, attinhcount) FROM pg_attribute
                         WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
                   ARRAY(SELECT oid FROM pg_constraint WHERE conrelid = c.oid AND contype <> 'n' ORDER BY oid),
                   EXISTS (SELECT FROM pg_statistic_ext WHERE stxrelid = c.oid))::text)
    FROM pg_class c WHERE oid = shadow
$$;

/* Whatever a user added to a shadow would run with the log reader's rights when it is next altered. */
CREATE FUNCTION cdc_internal.refuse_shadow_change(shadow text) RETURNS void
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RAISE feature_not_supported USING
        MESSAGE = format('cannot change or drop %s, which is the shadow of a table on the publisher', shadow),
        HINT = 'Make the change on the publisher.  Here it takes only grants, an owner and comments.';
END $$;

/* Refuses a DDL command that has changed a shadow. */
CREATE FUNCTION cdc_internal.check_shadows(everything boolean) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM cdc_internal.refuse_shadow_change(cdc_internal.name_in(full_description->'description'))
    FROM cdc_internal.shadows
    WHERE CASE WHEN everything OR cdc_internal.may_be_altered(relation)
               THEN shape IS DISTINCT FROM cdc_internal.shape_of(relation) END
      AND serial > 0 AND cdc_internal.is_at_home();
END $$;

/* The library calls this before CREATE INDEX CONCURRENTLY, which an error at its end would not undo. */
CREATE FUNCTION cdc_internal.check_index_build(indexed oid) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.refuse_shadow_change(relation::text) FROM cdc_internal.shadows WHERE relation = indexed
$$;
