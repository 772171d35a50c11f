//! Agents behind pgbouncer in transaction mode.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use anyhow::Result;
use pg_cdc_tests::{Agent, Background, Program, Server, tool, wait_for};

use crate::replica::Replica;
use crate::stage::{assert_never_stopped, server};

pub const PORT: u16 = 6432;

/// Starts pgbouncer, which listens on a socket in the server's folder, and hands each transaction to the next backend.
pub fn start_pooler(server: &Server) -> Result<Background> {
    let (folder, owner) = (server.folder().display(), server.folder().metadata()?);
    let file = server.folder().join("pgbouncer.ini");
    let settings = format!(
        "[databases]\n* = host={folder} port={} user=postgres\n[pgbouncer]\nlisten_port = {PORT}\nunix_socket_dir = {folder}\n\
         auth_type = any\npool_mode = transaction\nserver_round_robin = 1\nmin_pool_size = 3\n",
        server.port()
    );
    std::fs::write(&file, settings)?;
    server.hand_over(&file)?;
    let pooler = Background(
        tool("pgbouncer", server)?.arg(file).uid(owner.uid()).gid(owner.gid()).stderr(Stdio::null()).spawn()?,
    );
    wait_for("pgbouncer", || Ok(server.folder().join(format!(".s.PGSQL.{PORT}")).exists()))?;
    Ok(pooler)
}

#[test]
fn two_agents_deliver_each_row_once_and_leave_no_setting_behind() -> Result<()> {
    let server = server()?;
    let schema =
        "CREATE TYPE e AS ENUM ('a'); CREATE TABLE log (n int, v text, e e); CREATE TABLE other (id int PRIMARY KEY)";
    let replica = Replica::declare(&server, schema, "CALL cdc.create_publication('p', '{log,other}')")?;
    replica.subscriber.run(&format!(
        "{schema}; CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.v := NEW.v || '!'; RETURN NEW; END $$;
         CREATE TRIGGER shout BEFORE INSERT OR UPDATE ON log FOR EACH ROW EXECUTE FUNCTION shout()"
    ))?;
    // It has a sandbox, whose temporary objects are on whichever backend made them.
    replica.subscriber.run("CREATE ROLE app; ALTER TABLE other OWNER TO app")?;
    if replica.publisher.is_local() {
        replica.publisher.run("ALTER TABLE other OWNER TO app")?;
    }
    let _pooler = start_pooler(&server)?;
    let [publisher, subscriber] =
        [&replica.publisher, &replica.subscriber].map(|db| format!("{} port={PORT}", db.conninfo()));
    let distributor =
        if replica.publisher.is_local() { publisher.clone() } else { replica.publisher.distributor().conninfo() };
    let arguments = ["--subscription", "s", "--subscriber", &subscriber];
    let agents = [Agent::start(&replica.publisher, &arguments)?, Agent::start(&replica.publisher, &arguments)?];

    let mut writer = replica.publisher.session()?;
    for n in 1..=60 {
        let rows = if n % 10 == 0 { 50 } else { 1 };
        writer.run(&format!(
            "INSERT INTO log SELECT {n}, 'v', 'a' FROM generate_series(1, {rows}); INSERT INTO other VALUES ({n})"
        ))?;
        writer.run(&format!("UPDATE log SET v = 'w' WHERE n = {n} - 1; DELETE FROM other WHERE id = {n} - 2"))?;
        writer.run("SELECT cdc.wait_for_subscription('s', '80 s')")?;
    }
    replica.catch_up()?;
    assert_never_stopped(&replica.publisher)?;
    drop(agents);

    writer.run("DELETE FROM log WHERE n < 9; CALL cdc.reinitialize_subscription('s', 'other')")?;
    pg_cdc_tests::pgcdc()?.args(["validate", "-d", &distributor]).args(arguments).succeed()?;
    for pooled in [publisher, subscriber] {
        for _ in 0..6 {
            let settings = "SELECT current_setting('session_replication_role'), current_setting('search_path')";
            let shown = server.client("psql").args(["-XAtc", settings, &pooled]).succeed()?;
            assert_eq!(shown, "origin|\"$user\", public\n");
        }
    }
    Ok(())
}
