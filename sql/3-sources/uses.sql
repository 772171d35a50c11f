/* What each source is used for, as far as its table and its owner's DDL must allow for that. */

/* Whether require_details() has been called for a publication. */
CREATE FUNCTION cdc_internal.has_details(publication integer) RETURNS boolean
LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM cdc_internal.publications WHERE id = publication AND has_details);

/* A row for each instance and article.  A remote publisher is sent these, so no rename may change them. */
CREATE VIEW cdc_internal.uses AS
    SELECT source_id, 'captured' AS use, id, name, true AS needs_old_rows, on_truncate = 'refuse' AS refuses_truncate,
           NULL::smallint[] AS columns, '{}'::smallint[] AS filter_columns
    FROM cdc_internal.instances WHERE source_id IS NOT NULL
    UNION ALL
    SELECT source_id, 'published', id, (SELECT name FROM cdc_internal.publications WHERE id = publication_id),
           filter IS NOT NULL OR cdc_internal.has_details(publication_id), false,
           CASE WHEN columns IS NOT NULL THEN ARRAY(
               SELECT number FROM cdc_internal.sources s, cdc_internal.columns_of(description)
               WHERE s.id = source_id AND name = ANY (columns) ORDER BY number) END,
           cdc_internal.filter_columns(filter_tree)
    FROM cdc_internal.articles;
