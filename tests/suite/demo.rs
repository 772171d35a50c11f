//! The demo, by itself and on dumps as people save them.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::Result;
use pg_cdc_tests::{Background, http_client, wait_for};

use crate::stage::assert_mentions;

tag_module!(NotRemote, "they choose their own kind of publisher");

const DUMP: &str = "CREATE DATABASE \"My Shop\";
\\connect \"My Shop\"
CREATE TABLE public.\"Café\" (id int PRIMARY KEY, name text);
ALTER TABLE public.\"Café\" OWNER TO nobody_here;
CREATE TABLE public.links (a int, b int, PRIMARY KEY (a, b));
CREATE TABLE public.notes (body json);
CREATE TABLE public.parts (i int) PARTITION BY LIST (i);
COPY public.\"Café\" (id, name) FROM stdin;
1\tcrème
\\.
INSERT INTO public.links VALUES (1, 2);
";

/// Whether it succeeded, and all that it printed with white space folded.
fn demo(dump: Option<&[u8]>) -> Result<(bool, String)> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, dump.unwrap_or_default())?;
    let output = Command::new(env!("CARGO_BIN_EXE_demo"))
        .env_remove("PG_CDC_SHOW_LOGS")
        .args(dump.map(|_| file.path()))
        .output()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    Ok((output.status.success(), text.split_whitespace().collect::<Vec<_>>().join(" ")))
}

#[test]
fn it_shows_a_change_its_history_and_an_equal_subscriber() -> Result<()> {
    let (is_success, text) = demo(None)?;
    assert!(is_success, "{text}");
    assert_mentions(&text, &[r"4 | \x02 | 1 | Reading lamp | 35.00", "The subscriber is equal"]);
    Ok(())
}

#[test]
fn it_takes_a_dump_however_it_was_saved() -> Result<()> {
    let windows = format!("\u{feff}{}", DUMP.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for dump in [DUMP.as_bytes(), windows.as_bytes(), &utf16] {
        let (is_success, text) = demo(Some(dump))?;
        assert!(is_success && !text.contains("failed"), "{text}");
        assert_mentions(
            &text,
            &[
                "\"Café\" 1 updated name 4 4 equal",
                "links 1 deleted, put back 1, 2 4 equal",
                "notes 0 none: it is empty no key equal",
                "parts 0 none: it is empty no key equal",
                "CRÈME",
            ],
        );
    }
    Ok(())
}

#[test]
fn it_says_what_is_wrong_with_a_dump() -> Result<()> {
    for (dump, is_shown, cause) in [
        (&b""[..], false, "made no table"),
        (b"PGDMP\x01\x0e\0\x04", false, "plain SQL"),
        (b"CREATE TABLE t (v text);\nINSERT INTO t VALUES ('caf\xe9');", true, ":2: ERROR: invalid byte sequence"),
    ] {
        let (is_success, text) = demo(Some(dump))?;
        assert_eq!(is_success, is_shown, "{text}");
        assert_mentions(&text, &[cause]);
    }
    Ok(())
}

#[test]
fn the_live_one_runs_until_enter_is_pressed() -> Result<()> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_demo"));
    let mut demo = Background(command.arg("--live").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    let mut lines = BufReader::new(demo.0.stdout.take().unwrap()).lines().map_while(Result::ok);
    let address = lines.find(|line| line.contains("token=")).unwrap().trim().replace("/?", "/history?");
    let page = || Ok(http_client().get(&address).call()?.body_mut().read_to_string()?.contains("webshop"));
    wait_for("an order in the monitor", page)?;
    drop(demo.0.stdin.take());
    assert!(demo.0.wait()?.success());
    assert!(http_client().get(&address).call().is_err());
    Ok(())
}
