//! The sessions that one call on a [`Database`](crate::Database) leaves for the next. A new backend costs more than
//! most statements do, above all one that has to compile our functions again.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use regex::Regex;

use crate::Session;

/// DISCARD ALL, but for the plans. It fails in a failed transaction, and that session is closed.
const RESET: &str = "BEGIN; ROLLBACK; CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; DEALLOCATE ALL;
                     UNLISTEN *; SELECT pg_catalog.pg_advisory_unlock_all(); DISCARD TEMP; DISCARD SEQUENCES";

/// By database, and by whether the session relays to a distributor. Each test is a process, so this is one test's.
static IDLE: LazyLock<Mutex<HashMap<(String, bool), Session>>> = LazyLock::new(Mutex::default);

fn idle() -> MutexGuard<'static, HashMap<(String, bool), Session>> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether `sql` needs a database to itself, looks at sessions, or sets what only a new session takes up.
pub(crate) fn conflicts_with(sql: &str) -> bool {
    static WORDS: LazyLock<Regex> = LazyLock::new(|| {
        let words = r"\bDATABASE\b|ALTER (ROLE|USER|SYSTEM)|pg_stat_|pg_replication_origin|pg_reload_conf";
        Regex::new(words).expect("it is valid")
    });
    WORDS.is_match(sql)
}

/// A session that has been left, unless its server has ended it since.
pub(crate) fn take(key: &(String, bool)) -> Option<Session> {
    let mut session = idle().remove(key)?;
    session.run_on_each_side("").then_some(session)
}

pub(crate) fn leave(key: (String, bool), mut session: Session) {
    if session.run_on_each_side(RESET) {
        idle().insert(key, session);
    }
}

pub(crate) fn close_all() {
    idle().clear();
}
