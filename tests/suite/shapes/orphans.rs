//! One node removes a parent while another gives it a child.

use anyhow::Result;
use pg_cdc_tests::{Agent, Database, Server, wait_for};

use super::two_way::{exchange, join};
use super::{ONCE, node};
use crate::replica::command;
use crate::stage::{assert_mentions, server};

tag_module!(NotRemote, "a node needs the extension");

const FAMILY: &str = "
    CREATE TABLE parents (id bigint PRIMARY KEY, code text UNIQUE);
    CREATE TABLE t (id int PRIMARY KEY, parent int REFERENCES parents ON DELETE CASCADE, v text);
    INSERT INTO parents VALUES (1, 'one'), (2, 'two'), (5000000000, 'large')";
const ORPHANS: &str = "SELECT table_name, key FROM pgcdc.conflicts WHERE conflict = 'parent_missing' ORDER BY 1, 2";

fn pair<'s>(server: &'s Server, schema: &str, rule: &str) -> Result<[Database<'s>; 2]> {
    let nodes = [node(server, "a", schema)?, node(server, "b", "")?];
    join(&nodes, rule).map(|()| nodes)
}

#[test]
fn without_a_rule_both_directions_stop_until_a_person_lets_the_orphan_in() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, FAMILY, "error")?;
    for id in [1, 2] {
        a.run(&format!("DELETE FROM parents WHERE id = {id}"))?;
        b.run(&format!("INSERT INTO t VALUES ({id}, {id})"))?;
    }
    for (db, name, choice) in [(a, "b", "overwrite"), (b, "a", "keep")] {
        for key in ["(parent)=(1)", "(parent)=(2)"] {
            let words = ["no parent in public.parents", "t_parent_fkey", key, "'overwrite'"];
            assert_mentions(&command(db, 1, ONCE)?, &words);
            db.run(&format!("CALL cdc.resume_subscription('{name}', on_conflict => '{choice}')"))?;
        }
        Agent::once(db)?;
    }
    a.run("DELETE FROM t WHERE id = 1; INSERT INTO parents VALUES (2, 'two')")?;
    assert_eq!(exchange(nodes)?, ["2|2|NULL"]);
    for db in nodes {
        assert_eq!(db.rows(ORPHANS)?, [r#"public.t|{"parent": "1"}"#, r#"public.t|{"parent": "2"}"#]);
    }
    Ok(())
}

#[test]
fn under_a_rule_each_node_records_every_kind_of_orphan() -> Result<()> {
    let server = server()?;
    let schema = format!(
        "{FAMILY}; INSERT INTO t VALUES (1, 1);
         CREATE TABLE keyless (code varchar(9) REFERENCES parents (code));
         CREATE TYPE kind AS ENUM ('x');
         CREATE TABLE tree (id int, kind kind, up int, PRIMARY KEY (kind, id), FOREIGN KEY (up, kind) REFERENCES tree (id, kind))
             PARTITION BY HASH (id);
         CREATE TABLE leaves PARTITION OF tree FOR VALUES WITH (MODULUS 1, REMAINDER 0);
         INSERT INTO tree VALUES (1, 'x')"
    );
    let nodes @ [a, b] = &pair(&server, &schema, "latest")?;
    b.run("CREATE ROLE clerk; ALTER TABLE t OWNER TO clerk; ALTER TYPE kind OWNER TO clerk")?;
    a.run("ALTER TABLE parents OWNER TO clerk")?;
    a.run("DELETE FROM parents WHERE id <> 2; UPDATE parents SET code = 'zwei'; DELETE FROM tree")?;
    b.run("UPDATE t SET v = 'later'; INSERT INTO keyless VALUES ('two'), (NULL); INSERT INTO tree VALUES (2, 'x', 1)")?;
    assert_eq!(exchange(nodes)?, ["1|1|later"]);
    let orphans =
        [r#"public.keyless|{"code": "two"}"#, r#"public.t|{"parent": "1"}"#, r#"public.tree|{"up": "1", "kind": "x"}"#];
    for db in nodes {
        assert_eq!(db.rows(ORPHANS)?, orphans, "in {}", db.name());
    }
    Ok(())
}

#[test]
fn what_one_node_has_held_to_its_foreign_keys_is_no_conflict() -> Result<()> {
    let server = server()?;
    let schema = format!("{FAMILY}; ALTER TABLE t ALTER CONSTRAINT t_parent_fkey DEFERRABLE INITIALLY DEFERRED");
    let nodes @ [a, b] = &pair(&server, &schema, "error")?;
    let steps = [
        // A migration ends the run between the child and its parent.
        "INSERT INTO t VALUES (3, 3); ALTER TABLE parents RENAME id TO number; INSERT INTO parents VALUES (3)",
        "INSERT INTO t VALUES (1, 1), (2, 2)",
        "DELETE FROM parents WHERE number = 1",
        // The copy that this calls for has none of these parents.
        "ALTER TABLE parents ALTER code TYPE text USING upper(code)",
        "INSERT INTO t VALUES (5, 2); CREATE INDEX ON parents (code)",
        "DELETE FROM parents WHERE number = 2",
    ];
    steps.into_iter().try_for_each(|step| a.run(step))?;
    assert_eq!(exchange(nodes)?, ["3|3|NULL"]);
    assert_eq!(b.value("SELECT count(*) FROM pgcdc.conflicts")?, "0");
    Ok(())
}

#[test]
fn in_a_mesh_a_child_may_come_after_the_copy_that_lacks_its_parent() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b, c] = &[node(&server, "a", FAMILY)?, node(&server, "b", "")?, node(&server, "c", "")?];
    let deliver = |from, status, to| command(from, status, &["agent", "--once", "--subscription", to]);
    join(nodes, "error").and_then(|()| c.run("ALTER TABLE parents ALTER code TYPE text USING upper(code)"))?;
    a.run("INSERT INTO t VALUES (1, 1)").and_then(|()| deliver(a, 0, "c"))?;
    c.run("DELETE FROM parents WHERE id = 1")?;
    assert_mentions(&deliver(c, 1, "b")?, &["may build on changes"]);
    assert_eq!(b.rows("SELECT code FROM parents WHERE id < 3")?, ["TWO"]);
    deliver(a, 0, "b")?;
    assert!(exchange(nodes)?.is_empty());
    Ok(())
}

#[test]
fn it_takes_what_the_servers_own_check_takes() -> Result<()> {
    let server = server()?;
    let schema = "
        CREATE FUNCTION filler() RETURNS text LANGUAGE sql RETURN '-';
        CREATE TABLE parents (code char(4) PRIMARY KEY); INSERT INTO parents VALUES ('ab'), ('cd');
        CREATE TABLE t (id int PRIMARY KEY, code text, v text DEFAULT filler()); INSERT INTO t VALUES (1, 'none');
        ALTER TABLE t ADD FOREIGN KEY (code) REFERENCES parents NOT VALID";
    let nodes @ [a, b] = &pair(&server, schema, "error")?;
    a.run(
        "CREATE ROLE clerk; ALTER FUNCTION filler OWNER TO clerk;
         CREATE SCHEMA own; CREATE TABLE own.secrets (code text REFERENCES parents);
         ALTER TABLE own.secrets OWNER TO clerk, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
    )?;
    b.run("UPDATE t SET id = 2; INSERT INTO t VALUES (3, 'ab '); DELETE FROM parents WHERE code = 'cd'")?;
    assert_mentions(&Agent::once(b)?, &["\"secrets_code_fkey\" is not checked"]);
    assert_eq!(exchange(nodes)?, ["2|none|-", "3|ab |-"]);
    Ok(())
}

#[test]
fn a_lesser_roles_cast_does_not_run_with_the_agents_rights() -> Result<()> {
    let server = server()?;
    let schema = "CREATE TABLE parents (id int PRIMARY KEY); CREATE TYPE kind AS ENUM ('1'); CREATE TABLE t (id kind)";
    let nodes @ [a, b] = &pair(&server, schema, "error")?;
    a.run(
        "CREATE ROLE clerk; ALTER TYPE kind OWNER TO clerk; ALTER TABLE t OWNER TO clerk;
         CREATE FUNCTION trap(kind) RETURNS int LANGUAGE plpgsql AS $$ BEGIN RAISE 'sprung'; END $$;
         CREATE CAST (kind AS int) WITH FUNCTION trap AS IMPLICIT; ALTER TABLE t ADD FOREIGN KEY (id) REFERENCES parents",
    )?;
    b.run("INSERT INTO parents VALUES (1); INSERT INTO t VALUES ('1')").and_then(|()| Agent::once(b))?;
    assert_eq!(nodes[0].rows("TABLE t")?, ["1"]);
    Ok(())
}

#[test]
fn a_foreign_key_counts_as_soon_as_the_subscriber_has_added_it() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, FAMILY, "latest")?;
    let _agent = Agent::start(a, &[])?;
    a.run("DELETE FROM parents WHERE id = 2")?;
    b.wait_until("SELECT count(*) = 2 FROM parents")?;
    b.run(
        "CREATE SCHEMA own; CREATE TABLE own.notes (about int REFERENCES parents); INSERT INTO own.notes VALUES (1)",
    )?;
    a.run("DELETE FROM parents WHERE id = 1").and_then(|()| exchange(nodes))?;
    assert_eq!(b.rows(ORPHANS)?, [r#"own.notes|{"about": "1"}"#]);
    Ok(())
}

#[test]
fn a_delete_that_is_under_way_on_the_subscriber_is_waited_for() -> Result<()> {
    let server = server()?;
    let [a, b] = &pair(&server, FAMILY, "latest")?;
    let mut deleting = b.session()?;
    deleting.run("BEGIN; DELETE FROM parents WHERE id = 1").and_then(|()| a.run("INSERT INTO t VALUES (1, 1)"))?;
    let _agent = Agent::start(a, &[])?;
    wait_for("the agent to wait", || Ok(b.value("SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted)")? == "t"))?;
    deleting.run("COMMIT").and_then(|()| b.wait_until("SELECT EXISTS (TABLE t)"))?;
    assert_eq!(b.rows(ORPHANS)?, [r#"public.t|{"parent": "1"}"#]);
    Ok(())
}
