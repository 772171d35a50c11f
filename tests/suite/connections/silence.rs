//! A peer that vanishes without a word, and one that is only busy. Keepalives are set to give up after 3 s.

use std::io;
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use socket2::{SockFilter, SockRef};
use tokio::time::timeout;

use super::Site;

const KEEPALIVES: &str = "keepalives_idle=1 keepalives_interval=1 keepalives_count=2";

/// Passes one connection on to the server, and gives the socket that faces its client.
fn relay(listener: &TcpListener, port: u16) -> io::Result<TcpStream> {
    let (client, server) = (listener.accept()?.0, TcpStream::connect(("127.0.0.1", port))?);
    for (from, to) in [(&client, &server), (&server, &client)] {
        let (mut from, mut to) = (from.try_clone()?, to.try_clone()?);
        thread::spawn(move || io::copy(&mut from, &mut to));
    }
    Ok(client)
}

#[test]
fn a_server_that_vanishes_with_a_query_on_its_way_is_noticed_as_soon_as_an_idle_one() -> Result<()> {
    /// The filter program "return 0". The kernel then drops all that comes to the socket, and acknowledges none of it.
    const DROP_ALL: [SockFilter; 1] = [SockFilter::new(0x06, 0, 0, 0)];
    let site = Site::start(false)?;
    for length in [1, 16 << 20] {
        let (listener, port) = (TcpListener::bind("127.0.0.1:0")?, site.server.port());
        let text = format!("port={} {KEEPALIVES}", listener.local_addr()?.port());
        let accepting = thread::spawn(move || relay(&listener, port));
        let connection = site.connect(&text, &[])?;
        let peer = accepting.join().unwrap()?;
        SockRef::from(&peer).attach_filter(&DROP_ALL)?;

        let query = " ".repeat(length);
        let sent =
            site.runtime.block_on(async { timeout(Duration::from_secs(30), connection.batch_execute(&query)).await });
        assert!(sent.context("it was not noticed")?.is_err() && connection.is_closed());
    }
    Ok(())
}

#[test]
fn a_server_that_reads_nothing_for_longer_than_that_is_waited_for() -> Result<()> {
    let site = Site::start(false)?;
    let (connection, filler) = (site.connect(KEEPALIVES, &[])?, " ".repeat(32 << 20));
    let (slow, queued) = site.runtime.block_on(async {
        tokio::join!(biased; connection.batch_execute("SELECT pg_sleep(6)"), connection.batch_execute(&filler))
    });
    Ok(slow.and(queued)?)
}

#[test]
fn a_connect_timeout_of_zero_is_none() -> Result<()> {
    let site = Site::start(false)?;
    let (listener, port) = (TcpListener::bind("127.0.0.1:0")?, site.server.port());
    let silent = TcpListener::bind("127.0.0.1:0")?;
    let start = |listener: &TcpListener, text| {
        let target = site.target(&format!("port={} {text}", listener.local_addr()?.port()), &[])?;
        let target = target.with_default_timeout(Duration::from_millis(50));
        anyhow::Ok(site.runtime.spawn(async move { target.connect().await }))
    };
    // The one with the default starts later, so when it has given up, the other has outlasted the default.
    let (patient, hasty) = (start(&listener, "connect_timeout=0")?, start(&silent, "")?);
    assert!(site.runtime.block_on(hasty)?.is_err());
    thread::spawn(move || relay(&listener, port));
    assert_eq!(site.value(&site.runtime.block_on(patient)??, "SELECT 'in'")?, "in");
    Ok(())
}

#[test]
fn a_server_gives_up_on_us_in_a_minute_unless_it_is_sending_a_table() -> Result<()> {
    let site = Site::start(false)?;
    let db = site.server.database("postgres");
    db.run("CREATE TABLE t (source text, destination text DEFAULT current_setting('tcp_user_timeout'))")?;
    let address = site.expand("host=127.0.0.1 port=$PORT user=postgres dbname=postgres");
    let query = "SELECT current_setting('tcp_user_timeout') AS source";
    let mut copy = pg_cdc_tests::pgcdc()?;
    copy.args(["copy", "--from", &address, "--query", query, "--to", &address, "--into", "t", "--mode", "append"]);
    assert!(copy.output()?.status.success());
    assert_eq!(db.rows("TABLE t")?, ["0|60000"]);
    Ok(())
}
