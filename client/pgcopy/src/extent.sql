-- For parts.rs: the size of each table in the JSON array $1, with what inherits from it unless $2.
WITH RECURSIVE members(place, relation) AS (
    SELECT place, id::oid FROM json_array_elements_text($1::json) WITH ORDINALITY listed(id, place)
    UNION
    SELECT place, inhrelid FROM members JOIN pg_inherits ON inhparent = relation
    JOIN pg_class parent ON parent.oid = relation
    WHERE parent.relkind = 'p' OR NOT $2::boolean
), extents AS (
    SELECT place,
           coalesce(sum(pg_relation_size(c.oid) + coalesce(pg_relation_size(nullif(reltoastrelid, 0)), 0)), 0)::bigint
               AS bytes,
           coalesce(max(pg_relation_size(c.oid)), 0) / current_setting('block_size')::bigint AS pages,
           min(CASE WHEN relkind = 'v' THEN 'it is a view'
                    WHEN relkind = 'm' THEN 'it is a materialized view'
                    WHEN relkind = 'f' THEN format('%s is a foreign table', c.oid::regclass)
                    WHEN relkind <> 'p' AND amname IS DISTINCT FROM 'heap'
                        THEN format('%s is not stored as a heap', c.oid::regclass)
                    WHEN current_setting('server_version_num')::integer < 140000 THEN 'the server is older than 14'
               END) AS obstacle
    FROM members JOIN pg_class c ON c.oid = relation LEFT JOIN pg_am a ON a.oid = relam
    GROUP BY place
)
SELECT coalesce(json_agg(extents ORDER BY place), '[]') FROM extents
