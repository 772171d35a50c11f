//! A snapshot of a remote publisher, which shows neither the queue nor the articles.
//!
//! The distributor is asked first. Its start of the stream is settled under an earlier snapshot of the publisher, so
//! ours sees all before it. Its articles are ours if the snapshot finds the very descriptions that they were made from:
//! every schema change and every request that is carried out gives a table's description a new serial, in the
//! transaction at which it takes effect. A table that was added meanwhile is not among those compared, so the
//! distributor is asked again.

use std::collections::BTreeMap;

use pg_cdc_protocol::documents::{Article, Meeting, RemotePublisher, SnapshotInfo, Visibility};
use pg_cdc_protocol::name::list;
use pg_cdc_protocol::{ArticleId, Lsn, Xid};
use pgcdc_connection::Session;
use pgcdc_delivery::{Blocker, Source};
use pgcdc_error::{Error, Result};
use serde::Deserialize;
use serde_json::json;

use crate::locking::{chosen, lock, relations};
use crate::publisher::Publisher;
use crate::remote;

/// `cdc_internal.agent_meeting()`.
#[derive(Deserialize)]
struct Expected {
    articles: Vec<Article>,
    serials: BTreeMap<String, u64>,
    schemas: Vec<String>,
    lsn_offset: u64,
    start_lsn: Lsn,
    mark: i64,
    next_lsn: Option<Lsn>,
}

/// `cdc_internal.visibility()`.
#[derive(Deserialize)]
struct Seen {
    xmax: Xid,
    running: Vec<Xid>,
    serials: BTreeMap<String, u64>,
    outdated: Vec<u32>,
}

fn oids(ids: &[u32]) -> String {
    format!("{{{}}}", list(ids))
}

pub async fn open(
    publisher: &Publisher,
    remote: &RemotePublisher,
    wanted: Option<&[ArticleId]>,
) -> Result<Result<(Session, SnapshotInfo), Blocker>> {
    let Expected { articles, serials, schemas, lsn_offset, start_lsn, mark, next_lsn } = publisher
        .ask_until_known("agent_meeting", ", nullif($3, 'null')::jsonb", &[&json!(wanted).to_string()])
        .await?;
    let (versions, all, articles) = (Article::versions(&articles), relations(&articles), chosen(articles, wanted));
    let session = match lock(publisher, remote::connect(remote).await?, &articles, wanted).await? {
        Ok(session) => session,
        Err(blocker) => return Ok(Err(blocker)),
    };

    let sql =
        "SELECT cdc_internal.visibility($1::oid[], $2::oid[], ARRAY(SELECT json_array_elements_text($3::json)::name))";
    let seen: Seen =
        session.read(sql, &[&oids(&all), &oids(&relations(&articles)), &json!(schemas).to_string()]).await?;
    // Were the WAL not flushed, a crash could undo an asynchronous commit that has been copied.
    let sql = "SELECT to_json(cdc_internal.flush_log()) FROM cdc_internal.forget_stamps($1::oid[])";
    let horizon: Lsn = publisher.fetch(sql, &[&oids(&seen.outdated)]).await?;
    // It must not wait for the log reader, which may need the session's locks.
    let now: Option<Vec<Article>> = publisher.ask("agent_articles", "", &[]).await?;
    if seen.serials != serials || !seen.outdated.is_empty() || now.is_none_or(|now| Article::versions(&now) != versions)
    {
        session.close().await;
        publisher.wait_for_capture().await?;
        return Err(Error::restart("the distributor had yet to hear of a change to a table"));
    }
    let visibility = Visibility { xmax: seen.xmax, running: seen.running, horizon_lsn: Lsn(horizon.0 + lsn_offset) };
    Ok(Ok((
        session,
        SnapshotInfo {
            meeting: Meeting { start_lsn, mark, next_lsn, visibility, peers: Default::default() },
            articles,
        },
    )))
}
