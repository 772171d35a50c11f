//! The contents of a database that no stream carries: unlogged tables, extensions' own rows, large objects,
//! materialized views and statistics.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use pg_cdc_protocol::Table;
use pg_cdc_protocol::name::{Quoted, list};
use pgcdc_connection::Session;
use pgcdc_error::Result;
use pgcdc_pgcopy::Progress;
use pgcdc_pgcopy::relay::{Format, Inlet, relay};
use serde::Deserialize;

use super::Outcome;
use crate::destination::Destination;
use crate::sink::PostgresSink;
use crate::writing::{Lock, could_not_copy, send};

/// The tables whose rows `pg_dump` would dump and the WAL does not bring, each with the WHERE clause for those rows.
const UNSTREAMED: &str = "
    SELECT to_json(ARRAY(
        SELECT json_build_array(json_build_object(
            'relation', c.oid::bigint, 'schema', nspname, 'name', relname, 'key', '[]'::json, 'columns', ARRAY(
                SELECT json_build_object('number', attnum, 'name', attname, 'type', format_type(atttypid, atttypmod),
                                         'type_oid', atttypid::bigint, 'typmod', atttypmod)
                FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
                ORDER BY attnum)), condition)
        FROM (SELECT oid, '' FROM pg_class c WHERE relpersistence = 'u'
                AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e'))
              UNION SELECT unnest(extconfig), unnest(extcondition) FROM pg_extension WHERE extname !~ '^pg_cdc'
             ) dumped(id, condition)
        JOIN pg_class c ON c.oid = id AND relkind = 'r' JOIN pg_namespace n ON n.oid = relnamespace))";

/// Each large object's owner, grants and comment as statements, and a digest of its bytes, which it reads in pieces.
const LARGE_OBJECTS: &str = "
    WITH RECURSIVE pieces(id, next, digest, size) AS (
        SELECT oid, 0::bigint, '', 4194304 FROM pg_largeobject_metadata
        UNION ALL
        SELECT id, next + size, encode(sha256(digest::bytea || bytes), 'hex'), length(bytes)
        FROM pieces, lo_get(id, next, size) bytes WHERE size = 4194304)
    SELECT coalesce(json_object_agg(id, json_build_object('digest', digest, 'size', next - 4194304 + size, 'rest',
        concat_ws(
        '; ', format('ALTER LARGE OBJECT %s OWNER TO %s', id, lomowner::regrole),
        (SELECT string_agg(format('GRANT %s ON LARGE OBJECT %s TO %s %s', privilege_type, id, role,
                                  CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END), '; ' ORDER BY role,
                                      privilege_type)
         FROM aclexplode(lomacl), coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') role WHERE grantee <> lomowner),
        format('COMMENT ON LARGE OBJECT %s IS %L', id, obj_description(id, 'pg_largeobject'))))), '{}')
    FROM pieces JOIN pg_largeobject_metadata ON oid = id WHERE size < 4194304";

/// The materialized views, each after those that it reads, and with a value that changes when it is refreshed.
const VIEWS: &str = "
    WITH RECURSIVE read(root, id, depth) AS (
        SELECT oid, oid, 0 FROM pg_class WHERE relkind = 'm'
        UNION
        SELECT root, refobjid, depth + 1 FROM read JOIN pg_rewrite w ON ev_class = id AND rulename = '_RETURN'
        JOIN pg_depend ON (classid, objid, refclassid) = (w.tableoid, w.oid, 'pg_class'::regclass::oid)
        WHERE refobjid <> id AND depth < 100)
    SELECT to_json(ARRAY(
        SELECT json_build_array(c.oid::regclass, CASE WHEN relispopulated THEN concat_ws(
            ' ', relfilenode, pg_stat_get_tuples_inserted(c.oid), pg_stat_get_tuples_deleted(c.oid)) END)
        FROM read JOIN pg_class c ON c.oid = root GROUP BY c.oid, relispopulated, relfilenode ORDER BY max(depth)))";

/// The tables whose statistics are missing or out of date.
const UNANALYZED: &str = "
    SELECT to_json(ARRAY(
        SELECT c.oid::regclass FROM pg_class c
        WHERE oid >= 16384::oid AND relkind IN ('r', 'p', 'm') AND relispopulated AND relpersistence <> 't'
          AND relnamespace::regnamespace::text !~ '^(cdc|cdc_internal|pgcdc)$' AND pg_has_role(relowner, 'USAGE')
          AND (reltuples < 0 OR reltuples = 0 AND pg_relation_size(oid) > 0
               OR EXISTS (SELECT FROM pg_statistic_ext WHERE stxrelid = c.oid))))";

#[derive(PartialEq, Deserialize)]
pub struct LargeObject {
    digest: String,
    size: u64,
    rest: String,
}

pub type LargeObjects = BTreeMap<u32, LargeObject>;

/// A row of `VIEWS`.
type View = (String, Option<String>);

/// The materialized views that have been refreshed here, each as the publisher's was then.
pub type Refreshed = HashMap<String, String>;

/// The rows of unlogged tables, and those that users have put into extensions' tables.
pub async fn copy_tables(sink: &mut PostgresSink, publisher: &Session, outcome: &mut Outcome) -> Result<()> {
    let connections = Rc::clone(&sink.connections);
    let subscriber = &connections.subscriber;
    for (table, condition) in publisher.fetch::<Vec<(Table, String)>>(UNSTREAMED, &[]).await? {
        tokio::try_join!(sink.begin_for_ddl(), publisher.begin())?;
        let copy = async {
            let destination = Destination::find_as(subscriber, &table, None).await?;
            let Destination { rows, owner, columns, name, .. } = &destination;
            subscriber
                .run(&format!("LOCK {rows}; {}", owner.script(&format!("DELETE FROM {rows} {condition}"))))
                .await?;
            let names = list(columns.iter().map(|column| &column.name));
            // No query is planned for the first form, and so no code runs.
            let part = match condition.is_empty() && !names.is_empty() {
                true => format!("{name} ({names})"),
                false => format!("(SELECT {names} FROM {rows} {condition})"),
            };
            let (parts, progress) = ([part], Progress::default());
            let sent =
                send(&[publisher], &parts, (subscriber, &destination), (Format::Text, Lock::Exclusive), &progress)
                    .await;
            sent.map_err(|error| could_not_copy(error, &destination))
        };
        match copy.await {
            Ok(_) => subscriber.commit().await?,
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => {
                outcome.failures.push(format!("{error:#}"));
                subscriber.roll_back().await?;
            }
        }
        publisher.roll_back().await?;
    }
    Ok(())
}

pub async fn large_objects(database: &Session) -> Result<LargeObjects> {
    database.fetch(LARGE_OBJECTS, &[]).await
}

/// Those of the publisher's, `ours`, that differ. One that only the subscriber has stays, unless we have brought it.
pub async fn copy_large_objects(sink: &mut PostgresSink, publisher: &Session, ours: &LargeObjects) -> Result<()> {
    let connections = Rc::clone(&sink.connections);
    let subscriber = &connections.subscriber;
    let theirs = large_objects(subscriber).await?;
    let sql = "SELECT to_json(ARRAY(SELECT id::bigint FROM pgcdc.large_objects))";
    let brought: Vec<u32> = subscriber.fetch(sql, &[]).await?;
    let gone = brought.iter().filter(|id| !ours.contains_key(id));
    let changed: Vec<_> = ours.keys().filter(|id| ours.get(id) != theirs.get(id)).chain(gone).collect();

    let pieces = Quoted::qualified("pg_temp", "pgcdc_pieces");
    for batch in changed.chunks(1000) {
        tokio::try_join!(sink.begin_for_ddl(), publisher.begin())?;
        let (ids, kept) = (list(batch), batch.iter().filter_map(|id| Some((id, ours.get(id)?))).collect::<Vec<_>>());
        subscriber
            .run(&format!(
                "SELECT lo_unlink(oid) FROM pg_largeobject_metadata WHERE oid = ANY ('{{{ids}}}'::oid[]);
             DELETE FROM pgcdc.large_objects WHERE id = ANY ('{{{ids}}}'::oid[]);
             CREATE TABLE {pieces} (id oid, start bigint, bytes bytea) ON COMMIT DROP"
            ))
            .await?;
        let (ids, sizes) = (list(kept.iter().map(|(id, _)| id)), list(kept.iter().map(|(_, object)| object.size)));
        let read = format!(
            "(SELECT id, start, lo_get(id, start, 1048576)
              FROM unnest('{{{ids}}}'::oid[], '{{{sizes}}}'::bigint[]) wanted(id, size), generate_series(0, size,
                  1048576) start)"
        );
        let inlet = Inlet::new(&pieces, std::iter::empty(), Format::Binary, false);
        relay(&[publisher], &[read], (&[subscriber], &inlet), &Progress::default()).await?;
        let rest: Vec<_> = kept.iter().map(|(_, object)| object.rest.as_str()).collect();
        subscriber
            .run(&format!(
                "INSERT INTO pgcdc.large_objects SELECT lo_create(id) FROM unnest('{{{ids}}}'::oid[]) id;
             SELECT count(*) FROM {pieces}, lo_put(id, start, bytes); {}",
                rest.join("; ")
            ))
            .await?;
        tokio::try_join!(subscriber.commit(), publisher.commit())?;
    }
    Ok(())
}

/// Those that are populated on the publisher, unless they have been `refreshed` and the publisher's has not been since.
pub async fn refresh_views(sink: &mut PostgresSink, refreshed: &mut Refreshed, outcome: &mut Outcome) -> Result<()> {
    let connections = Rc::clone(&sink.connections);
    let (ours, theirs): (Vec<View>, Vec<View>) =
        tokio::try_join!(connections.publisher.fetch(VIEWS, &[]), connections.subscriber.fetch(VIEWS, &[]))?;
    for (name, stamp) in ours {
        let Some((stamp, (_, own))) = stamp.zip(theirs.iter().find(|(other, _)| *other == name)) else { continue };
        if own.is_some() && refreshed.get(&name) == Some(&stamp) {
            continue;
        }
        // The server runs its query as its owner.
        let refresh =
            format!("SET LOCAL search_path TO DEFAULT; SET LOCAL row_security = on; REFRESH MATERIALIZED VIEW {name}");
        for done in sink.run_each(vec![(format!("could not refresh {name}"), refresh)]).await? {
            match done {
                Ok(()) => _ = refreshed.insert(name.clone(), stamp.clone()),
                Err(error) => outcome.failures.push(format!("{error:#}")),
            }
        }
    }
    Ok(())
}

pub async fn analyze(sink: &mut PostgresSink, outcome: &mut Outcome) -> Result<()> {
    let tables: Vec<String> = sink.connections.subscriber.fetch(UNANALYZED, &[]).await?;
    let analyses = tables
        .into_iter()
        .map(|name| (format!("could not analyze {name}"), format!("SET LOCAL search_path TO DEFAULT; ANALYZE {name}")));
    let outcomes = sink.run_each(analyses.collect()).await?;
    outcome.failures.extend(outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")));
    Ok(())
}
