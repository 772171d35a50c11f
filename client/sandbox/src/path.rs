//! The `search_path` for a user's code, which may name other functions and tables without their schema.
//!
//! All else runs under a pinned path, so it is set only around statements on a table that has such code.

/// The agent's own.
pub const PINNED_PATH: &str = "SET LOCAL search_path = pg_catalog, pg_temp";

/// For a statement in a sandbox, which takes it back.
pub(crate) const DEFAULT_PATH: &str = "SET LOCAL search_path TO DEFAULT";

/// A query for the path of a role. Both arguments are SQL expressions.
pub(crate) fn path_of(user: &str, in_sandbox: &str) -> String {
    include_str!("path.sql").replace("{user}", user).replace("{in_sandbox}", in_sandbox)
}

/// Sets as much of the path as is safe for statements with the agent's rights.
pub(crate) fn set_safe_path() -> String {
    format!("SELECT set_config('search_path', ({}), true)", path_of("current_user", "false"))
}

/// SQL that runs the agent's own `statements` under that path.
pub fn with_users_path(statements: &str) -> String {
    format!("{}; {statements}; {PINNED_PATH}", set_safe_path())
}
