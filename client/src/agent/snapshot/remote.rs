//! A snapshot of a remote publisher, which shows neither the queue nor the articles.
//!
//! The distributor is asked first. Its start of the stream is settled under an earlier snapshot of the publisher, so ours
//! sees all before it. Its articles are ours if the snapshot finds the very portraits that they were made from: every
//! schema change and every request that is carried out gives a table's portrait a new serial, in the transaction at which
//! it takes effect. A table that was added meanwhile is not among those compared, so the distributor is asked again.

use std::collections::BTreeMap;

use pg_cdc_protocol::{ArticleId, Lsn, Xid};
use serde::Deserialize;
use serde_json::{Value, json};

use super::reading::{chosen, lock, not_locked};
use crate::Failure;
use crate::agent::distributor::{Article, Moment};
use crate::agent::ends::Ends;
use crate::agent::remote::Remote;
use crate::session::Session;

/// `cdc_internal.agent_meeting()`.
#[derive(Deserialize)]
struct Expected {
    articles: Vec<Article>,
    serials: BTreeMap<String, u64>,
    schemas: Vec<String>,
    lsn_offset: u64,
    #[serde(flatten)]
    meeting: Value,
}

/// `cdc_internal.visibility()`.
#[derive(Deserialize)]
struct Seen {
    xmax: Xid,
    running: Vec<Xid>,
    serials: BTreeMap<String, u64>,
    outdated: Vec<u32>,
}

fn relations<'a>(articles: impl IntoIterator<Item = &'a Article>) -> String {
    oids(articles.into_iter().map(|article| article.definition.relation.0))
}

fn oids(ids: impl Iterator<Item = u32>) -> String {
    format!("{{{}}}", crate::name::list(ids))
}

pub async fn open(ends: &Ends, remote: &Remote, wanted: Option<&[ArticleId]>) -> Result<(Session, Moment), Failure> {
    let Ends { distributor, subscription, .. } = ends;
    let Expected { articles, serials, schemas, lsn_offset, mut meeting } = loop {
        match distributor
            .ask("agent_meeting", subscription, (", nullif($3, 'null')::jsonb", &[&json!(wanted).to_string()]))
            .await?
        {
            Some(expected) => break expected,
            None => _ = distributor.wait_for_capture().await?,
        }
    };
    let (marks, all, articles) = (Article::marks(&articles), relations(&articles), chosen(articles, wanted));
    let publisher = remote.connect().await?;
    if let Err(failure) = lock(&publisher, &articles).await {
        publisher.close().await;
        return Err(not_locked(ends, failure, &articles, wanted).await?);
    }

    let sql =
        "SELECT cdc_internal.visibility($1::oid[], $2::oid[], ARRAY(SELECT json_array_elements_text($3::json)::name))";
    let seen: Seen = publisher.read(sql, &[&all, &relations(&articles), &json!(schemas).to_string()]).await?;
    // Were the log not flushed, a crash could undo an asynchronous commit that has been copied.
    let sql = "SELECT to_json(cdc_internal.flush_log()) FROM cdc_internal.forget_stamps($1::oid[])";
    let horizon: Lsn = remote.fetch(sql, &[&oids(seen.outdated.iter().copied())]).await?;
    if seen.serials != serials
        || !seen.outdated.is_empty()
        || Article::marks(&distributor.articles(subscription).await?) != marks
    {
        publisher.close().await;
        distributor.wait_for_capture().await?;
        return Err(Failure::again("the distributor had yet to hear of a change to a table"));
    }
    meeting["visibility"] =
        json!({"xmax": seen.xmax, "running": seen.running, "horizon_lsn": Lsn(horizon.0 + lsn_offset)});
    Ok((publisher, Moment { meeting: serde_json::from_value(meeting)?, articles }))
}
