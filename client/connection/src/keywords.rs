//! libpq's keywords, and their values as text.
//!
//! No error here quotes a value: a slip in the quoting can put a password into any of them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use crate::environment::Environment;
use crate::error::ConnectionError;

pub fn is_known(word: &str) -> bool {
    KEYWORDS.iter().any(|&(keyword, _)| keyword == word)
}

/// Each keyword, with the variable that stands in for it.
const KEYWORDS: &[(&str, Option<&str>)] = &[
    ("application_name", Some("PGAPPNAME")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("client_encoding", None),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("dbname", Some("PGDATABASE")),
    ("fallback_application_name", None),
    ("gssdelegation", None),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("gsslib", None),
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("keepalives", None),
    ("keepalives_count", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("krbsrvname", None),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS")),
    ("max_protocol_version", None),
    ("min_protocol_version", Some("PGMINPROTOCOLVERSION")),
    ("oauth_client_id", None),
    ("oauth_client_secret", None),
    ("oauth_issuer", None),
    ("oauth_scope", None),
    ("options", Some("PGOPTIONS")),
    ("passfile", Some("PGPASSFILE")),
    ("password", Some("PGPASSWORD")),
    ("port", Some("PGPORT")),
    ("replication", None),
    ("require_auth", Some("PGREQUIREAUTH")),
    ("requirepeer", Some("PGREQUIREPEER")),
    ("scram_client_key", None),
    ("scram_server_key", None),
    ("service", Some("PGSERVICE")),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION")),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslcertmode", Some("PGSSLCERTMODE")),
    ("sslcompression", None),
    ("sslcrl", Some("PGSSLCRL")),
    ("sslcrldir", Some("PGSSLCRLDIR")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslkeylogfile", None),
    ("sslmode", Some("PGSSLMODE")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("sslpassword", None),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslsni", Some("PGSSLSNI")),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS")),
    ("tcp_user_timeout", None),
    ("user", Some("PGUSER")),
];

/// What we cannot honour in full: the keyword, the values that ask nothing of us, and the advice for any other.
const LIMITED: &[(&str, &[&str], &str)] = &[
    ("gssencmode", &["disable", "prefer"], "There is no GSSAPI encryption. Use sslmode=verify-full."),
    ("min_protocol_version", &["3.0"], "Only version 3.0 of the protocol is spoken."),
    ("oauth_client_id", &[], NO_SUCH_METHOD),
    ("oauth_client_secret", &[], NO_SUCH_METHOD),
    ("oauth_issuer", &[], NO_SUCH_METHOD),
    ("oauth_scope", &[], NO_SUCH_METHOD),
    ("replication", &["0", "false", "no", "off"], "Leave it out: pgcdc chooses the kind of connection."),
    ("require_auth", &[], "To insist on SCRAM, use channel_binding=require over TLS."),
    ("scram_client_key", &[], NO_SUCH_METHOD),
    ("scram_server_key", &[], NO_SUCH_METHOD),
    (
        "sslcertmode",
        &["allow", "disable"],
        "Have the server insist on the certificate, with clientcert in pg_hba.conf.",
    ),
    ("sslkeylogfile", &[], "Leave it out: TLS keys are never logged."),
    ("sslnegotiation", &["postgres"], "Use sslnegotiation=postgres, which every server takes."),
];

const NO_SUCH_METHOD: &str = "Authenticate with a password or a client certificate.";

/// A name that is not one of libpq's keywords.
pub(super) struct UnknownKeyword;

/// The keywords that have been given. An empty value counts as given, and so hides the sources after it.
#[derive(Default)]
pub(super) struct Keywords(BTreeMap<&'static str, String>);

impl Keywords {
    /// Gives `name` a value, in place of any that it had.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), UnknownKeyword> {
        if name == "requiressl" {
            return self.set("sslmode", if value.starts_with('1') { "require" } else { "prefer" });
        }
        let (keyword, _) = KEYWORDS.iter().find(|(keyword, _)| *keyword == name).ok_or(UnknownKeyword)?;
        self.insert(keyword, value);
        Ok(())
    }

    /// [`Self::set`] for a keyword that the code names.
    pub fn insert(&mut self, keyword: &'static str, value: &str) {
        self.0.insert(keyword, value.into());
    }

    /// Each that has been given, with its value.
    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(keyword, value)| (*keyword, value.as_str()))
    }

    /// Takes from `other` what has not been given here.
    pub fn fill_from(&mut self, other: Self) {
        for (keyword, value) in other.0 {
            self.0.entry(keyword).or_insert(value);
        }
    }

    /// Takes from the `PG*` variables what has not been given here.
    pub fn fill_from_variables(&mut self, environment: &Environment) -> Result<(), ConnectionError> {
        for &(keyword, variable) in KEYWORDS {
            if let (None, Some(variable)) = (self.given(keyword), variable)
                && let Some(value) = environment.text(variable)?
            {
                self.insert(keyword, value);
            }
        }
        if self.given("sslmode").is_none() && environment.text("PGREQUIRESSL")?.is_some_and(|on| on.starts_with('1')) {
            self.insert("sslmode", "require");
        }
        Ok(())
    }

    /// The value, even if it is empty.
    pub fn given(&self, keyword: &str) -> Option<&str> {
        self.0.get(keyword).map(String::as_str)
    }

    /// The value, unless it is empty.
    pub fn text(&self, keyword: &str) -> Option<&str> {
        self.given(keyword).filter(|value| !value.is_empty())
    }

    pub fn path(&self, keyword: &str) -> Option<PathBuf> {
        self.text(keyword).map(PathBuf::from)
    }

    pub fn integer(&self, keyword: &str) -> Result<Option<i32>, ConnectionError> {
        let parse = |value: &str| value.trim_ascii().parse().map_err(|_| invalid_value(keyword, "a whole number"));
        self.given(keyword).map(parse).transpose()
    }

    /// A number for which zero or less means "not set".
    pub fn positive(&self, keyword: &str) -> Result<Option<u32>, ConnectionError> {
        Ok(self.integer(keyword)?.filter(|&number| number > 0).map(i32::unsigned_abs))
    }

    /// A number of `unit`s. Zero or less gives zero, which means no limit.
    pub fn duration(&self, keyword: &str, unit: Duration) -> Result<Option<Duration>, ConnectionError> {
        Ok(self.integer(keyword)?.map(|number| unit * number.max(0).unsigned_abs()))
    }

    /// The meaning of a value that must be one of `choices`.
    pub fn choice<T: Copy>(&self, keyword: &str, choices: &[(&str, T)]) -> Result<Option<T>, ConnectionError> {
        let Some(value) = self.given(keyword) else { return Ok(None) };
        let Some(&(_, meaning)) = choices.iter().find(|(name, _)| *name == value) else {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            return Err(invalid_value(keyword, &format!("one of {}", names.join(", "))));
        };
        Ok(Some(meaning))
    }

    /// Refuses what we cannot honour, so that nothing that a user relies on is ignored.
    pub fn refuse_unsupported(&self) -> Result<(), ConnectionError> {
        for &(keyword, harmless, advice) in LIMITED {
            if self.text(keyword).is_some_and(|value| !harmless.contains(&value)) {
                let but =
                    if harmless.is_empty() { String::new() } else { format!(", except as {}", harmless.join(" or ")) };
                return Err(
                    ConnectionError::invalid(format!("{} is not supported{but}", label(keyword))).with_hint(advice)
                );
            }
        }
        Ok(())
    }

    /// Refuses a value that a C string cannot hold, or that has swallowed a password, which messages would then show.
    ///
    /// `user= password=x` makes `password=x` the user, and a URL with a misspelt scheme is the name of a database.
    pub fn refuse_garbled(&self) -> Result<(), ConnectionError> {
        let has_userinfo = |text: &str| text.split_once(':').is_some_and(|(_, rest)| rest.contains('@'));
        for (&keyword, value) in &self.0 {
            if value.contains('\0') {
                return Err(invalid_value(keyword, "free of zero bytes"));
            }
            let has_keyword = value.to_ascii_lowercase().contains("password=");
            let holds_password = match keyword {
                "password" | "sslpassword" => false,
                "options" => has_keyword && !value.trim_ascii_start().starts_with('-'),
                "host" => has_keyword || value.split(',').any(has_userinfo),
                "dbname" | "service" | "user" => has_keyword || has_userinfo(value),
                _ => has_keyword,
            };
            if holds_password {
                return Err(ConnectionError::invalid(format!("{} seems to hold a password", label(keyword))).with_hint(
                    "Separate keywords with spaces, write an empty value as '', and start a URL with postgresql://.",
                ));
            }
        }
        Ok(())
    }
}

/// `expected` completes "it must be …".
pub(super) fn invalid_value(keyword: &str, expected: &str) -> ConnectionError {
    ConnectionError::invalid(format!("invalid {}: it must be {expected}", label(keyword)))
}

/// Names the variable too, since a forgotten one is the hardest source to find.
fn label(keyword: &str) -> String {
    match KEYWORDS.iter().find(|(name, _)| *name == keyword) {
        Some((_, Some(variable))) => format!("{keyword} (or {variable})"),
        _ => keyword.into(),
    }
}

#[cfg(test)]
impl Keywords {
    /// `keyword=value|…`, in the order of the keywords.
    pub fn listed(&self) -> String {
        self.0.iter().map(|(keyword, value)| format!("{keyword}={value}")).collect::<Vec<_>>().join("|")
    }
}

/// Names the keyword only if it cannot be the tail of a password, or a URL that we did not recognise.
pub(super) fn unknown_keyword(name: &str, before: &Keywords) -> String {
    let follows_password = before.given("password").or(before.given("sslpassword")).is_some();
    let is_word = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-');
    if is_word && !follows_password { format!("unknown keyword \"{name}\"") } else { "unknown keyword".into() }
}
