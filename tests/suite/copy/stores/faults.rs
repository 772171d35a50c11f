//! A store that fails for a while, and roles that may do less than all.

use std::collections::HashSet;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::mock::{Fate, Mock, Request};
use crate::copy::Desk;

const ROWS: &str = "id\n1\n2\n";

/// Its CSV is more than one part of an upload.
const LARGE: &str = "CREATE TABLE large AS SELECT repeat('x', 1000) AS v FROM generate_series(1, 18000)";

fn desk() -> Result<(Desk, Mock)> {
    let (mut desk, (mock, variables)) = (Desk::new(LARGE)?, Mock::start()?);
    desk.variables = variables;
    desk.write("t.csv", ROWS)?;
    Ok((desk, mock))
}

fn is_commit(request: &Request) -> bool {
    request.method == "PUT" && request.key.contains("_delta_log/")
}

#[test]
fn a_copy_outlasts_an_outage_but_not_an_endpoint_that_never_answers() -> Result<()> {
    let (mut desk, mock) = desk()?;
    let (mut began, mut tries) = (None, 0);
    mock.obey(move |request, _| {
        if request.method != "PUT" || began.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(5) {
            return Fate::Served;
        }
        tries += 1;
        if tries % 2 == 0 { Fate::Cut } else { Fate::Status(503) }
    });
    desk.copy("--from t.csv --to s3://lake/t.csv")?;
    assert_eq!(mock.object("t.csv"), Some(ROWS.into()));

    let mute = TcpListener::bind("127.0.0.1:0")?;
    desk.variables.push(("AWS_ENDPOINT_URL", format!("http://{}", mute.local_addr()?)));
    std::thread::spawn(move || mute.incoming().for_each(drop));
    desk.refuse("--from s3://lake/t.csv --to back.csv", &["after 3 retries", "endpoint"])
}

#[test]
fn a_request_that_gets_no_answer_is_sent_again() -> Result<()> {
    let (mut desk, mock) = desk()?;
    desk.variables.push(("AWS_READ_TIMEOUT", "500ms".into()));
    let mut seen = HashSet::new();
    mock.obey(move |request, _| {
        let is_part = request.query.get("partNumber").is_some_and(|number| number == "1");
        let is_chosen = is_part || is_commit(request) || request.headers.contains_key("range");
        if is_chosen && seen.insert((request.method.clone(), request.key.clone())) {
            Fate::Unanswered
        } else {
            Fate::Served
        }
    });
    desk.copy("--from t.csv --to s3://lake/t.delta")?;
    desk.copy("--from t.csv --to s3://lake/t.delta --mode append")?;
    assert_eq!(desk.show("s3://lake/t.delta")?, "id\n1\n2\n1\n2\n");
    desk.copy("--from DB --table large --to s3://lake/large.csv")?;
    assert_eq!(mock.object("large.csv").map(|object| object.len()), Some(2 + 18000 * 1001));
    Ok(())
}

#[test]
fn a_delta_commit_that_meets_another_write_in_flight_is_sent_again() -> Result<()> {
    let (desk, mock) = desk()?;
    let mut seen = HashSet::new();
    mock.obey(
        move |request, _| {
            if is_commit(request) && seen.insert(request.key.clone()) { Fate::Status(409) } else { Fate::Served }
        },
    );
    desk.copy("--from t.csv --to s3://lake/t.delta")?;
    desk.copy("--from t.csv --to s3://lake/t.delta --mode append")?;
    assert_eq!(desk.show("s3://lake/t.delta")?, "id\n1\n2\n1\n2\n");
    Ok(())
}

#[test]
fn a_role_that_may_list_only_its_own_folder_reads_and_writes() -> Result<()> {
    let (desk, mock) = desk()?;
    mock.obey(|request, objects| {
        let is_forbidden = match request.query.get("prefix") {
            Some(prefix) => !prefix.starts_with("own/"),
            None => ["HEAD", "GET"].contains(&request.method.as_str()) && !objects.contains_key(&request.key),
        };
        if is_forbidden { Fate::Status(403) } else { Fate::Served }
    });
    for place in ["s3://lake/t.csv", "s3://lake/t.parquet", "s3://lake/own/t.delta"] {
        desk.copy(&format!("--from t.csv --to {place}"))?;
        desk.refuse(&format!("--from t.csv --to {place}"), &["already exists"])?;
        desk.copy(&format!("--from t.csv --to {place} --mode append"))?;
        assert_eq!(desk.show(place)?, "id\n1\n2\n1\n2\n");
    }
    desk.refuse("--from s3://lake/missing.csv --to back.csv", &["missing.csv", "s3:ListBucket"])
}

#[test]
fn a_file_that_a_role_may_not_read_is_never_written_over() -> Result<()> {
    let (desk, mock) = desk()?;
    mock.obey(
        |request, _| if ["HEAD", "GET"].contains(&request.method.as_str()) { Fate::Status(403) } else { Fate::Served },
    );
    desk.copy("--from t.csv --to s3://lake/t.csv")?;
    desk.write("other.csv", "id\n3\n")?;
    for source in ["other.csv", "other.csv --mode append", "DB --table large"] {
        desk.refuse(&format!("--from {source} --to s3://lake/t.csv"), &["already exists", "s3:GetObject"])?;
    }
    assert_eq!(mock.object("t.csv"), Some(ROWS.into()));

    // Where a listing shows it, it is not said to be missing.
    mock.obey(|request, _| if request.key.is_empty() { Fate::Served } else { Fate::Status(403) });
    desk.refuse("--from s3://lake/t.csv --to back.csv", &["403", "credentials"])
}
