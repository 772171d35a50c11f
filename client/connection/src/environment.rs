//! The variables that settings are taken from.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use crate::error::ConnectionError;

/// Environment variables, `HOME` among them. The default has none, and so no home folder.
///
/// It has no `Debug`, because it may hold `PGPASSWORD`.
#[derive(Clone, Default)]
pub struct Environment {
    variables: HashMap<OsString, OsString>,
}

impl Environment {
    /// The variables of this process. Without `HOME`, the home folder is that of the user's account.
    pub fn of_process() -> Self {
        let environment = Self { variables: std::env::vars_os().collect() };
        match std::env::home_dir() {
            Some(home) => environment.with("HOME", home),
            None => environment,
        }
    }

    /// Sets a variable.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.insert(name.into(), value.as_ref().into());
        self
    }

    pub(super) fn text(&self, name: &str) -> Result<Option<&str>, ConnectionError> {
        let not_text = || ConnectionError::invalid(format!("{name} is not valid UTF-8"));
        self.variables.get(OsStr::new(name)).map(|value| value.to_str().ok_or_else(not_text)).transpose()
    }

    pub(super) fn path(&self, name: &str) -> Option<&Path> {
        self.variables.get(OsStr::new(name)).map(Path::new)
    }

    pub(super) fn in_home(&self, file: &str) -> Option<PathBuf> {
        self.path("HOME").filter(|home| !home.as_os_str().is_empty()).map(|home| home.join(file))
    }
}
