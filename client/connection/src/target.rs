//! The settings of a connection, gathered from every source and checked.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use tokio_postgres::config::ChannelBinding;

use crate::environment::Environment;
use crate::error::ConnectionError;
use crate::hosts::Host;
use crate::keywords::{self, Keywords};
use crate::password_file::{self, Password};
use crate::socket::SocketSettings;
use crate::tls::TlsSettings;
use crate::{conninfo, service_file};

/// A database and how to reach it. `Display` and `Debug` show its name, user, hosts and ports, and no more.
#[derive(Clone)]
pub struct Target {
    /// As it was given.
    text: String,
    pub(super) hosts: Vec<Host>,
    pub(super) user: String,
    pub(super) dbname: String,
    password: PasswordSource,
    passfile: Option<PathBuf>,
    pub(super) application_name: String,
    pub(super) options: Option<String>,
    pub(super) channel_binding: ChannelBinding,
    /// Zero waits for ever, whatever the default.
    pub(super) connect_timeout: Option<Duration>,
    pub(super) shuffle_hosts: bool,
    /// The kinds of server to look for. Every host is tried for one before any is for the next.
    pub(super) wanted: &'static [ServerKind],
    pub(super) socket: SocketSettings,
    pub(super) tls: TlsSettings,
}

/// Where a password comes from before the password file.
#[derive(Clone)]
enum PasswordSource {
    /// The text or `PGPASSWORD`, if either has one.
    Fixed(Option<String>),
    /// A service, whose file may be given a new one at any time. It holds the text and variables that led to it.
    Service(String, Environment),
}

/// What `target_session_attrs` can ask for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ServerKind {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
}

const SESSION_ATTRIBUTES: &[(&str, &[ServerKind])] = &[
    ("any", &[ServerKind::Any]),
    ("read-write", &[ServerKind::ReadWrite]),
    ("read-only", &[ServerKind::ReadOnly]),
    ("primary", &[ServerKind::Primary]),
    ("standby", &[ServerKind::Standby]),
    ("prefer-standby", &[ServerKind::Standby, ServerKind::Any]),
];

const CHANNEL_BINDINGS: &[(&str, ChannelBinding)] =
    &[("disable", ChannelBinding::Disable), ("prefer", ChannelBinding::Prefer), ("require", ChannelBinding::Require)];

impl Target {
    /// Reads what `psql -d` takes: a name, keywords, a URL, or nothing.
    ///
    /// What the text leaves out comes from its service, then the `PG*` variables, then the defaults.
    pub fn parse(text: &str) -> Result<Self, ConnectionError> {
        Self::parse_in(text, &Environment::of_process())
    }

    /// [`Self::parse`] with other variables than the process's.
    pub fn parse_in(text: &str, environment: &Environment) -> Result<Self, ConnectionError> {
        let keywords = gather(text, environment)?;
        let owned = |keyword| keywords.text(keyword).map(String::from);
        let user = owned("user").map_or_else(system_user, Ok)?;
        Ok(Self {
            text: text.into(),
            hosts: Host::list(&keywords)?,
            dbname: owned("dbname").unwrap_or_else(|| user.clone()),
            user,
            password: match keywords.text("service") {
                Some(_) => PasswordSource::Service(text.into(), environment.clone()),
                None => PasswordSource::Fixed(owned("password")),
            },
            passfile: keywords.path("passfile").or_else(|| environment.in_home(".pgpass")),
            application_name: owned("application_name")
                .or_else(|| owned("fallback_application_name"))
                .unwrap_or_else(|| "pgcdc".into()),
            options: owned("options"),
            channel_binding: keywords.choice("channel_binding", CHANNEL_BINDINGS)?.unwrap_or(ChannelBinding::Prefer),
            connect_timeout: keywords.duration("connect_timeout", Duration::from_secs(1))?,
            shuffle_hosts: keywords.choice("load_balance_hosts", &[("disable", false), ("random", true)])?
                == Some(true),
            wanted: keywords.choice("target_session_attrs", SESSION_ATTRIBUTES)?.unwrap_or(&[ServerKind::Any]),
            socket: SocketSettings::new(&keywords)?,
            tls: TlsSettings::new(&keywords, environment)?,
        })
    }

    /// Whether a text that starts with `word=` is meant as keywords.
    pub fn is_keyword(word: &str) -> bool {
        keywords::is_known(word)
    }

    /// For a program that uses libpq: keywords that are safe on its command line, and the password for its environment.
    pub fn for_libpq(&self) -> Result<(String, Option<String>), ConnectionError> {
        let given = conninfo::parse(&self.text)?;
        let defaults = String::from("fallback_application_name=pgcdc connect_timeout=10 ");
        Ok((defaults + &without_passwords(&given), given.given("password").map(String::from)))
    }

    /// Keywords that can be stored. They hold no password, and mean this database whatever the `PG*` variables say.
    pub fn to_store(&self) -> Result<String, ConnectionError> {
        let mut keywords = conninfo::parse(&self.text)?;
        if keywords.given("service").is_none() {
            let each = |part: &dyn Fn(&Host) -> String| self.hosts.iter().map(part).collect::<Vec<_>>().join(",");
            keywords.insert("host", &each(&|host| host.name.clone()));
            keywords.insert("port", &each(&|host| host.port.to_string()));
            keywords.insert("user", &self.user);
            keywords.insert("dbname", &self.dbname);
        }
        Ok(without_passwords(&keywords).trim_end().into())
    }

    /// The role that it logs in as.
    pub fn user(&self) -> &str {
        &self.user
    }

    /// The name of the database.
    pub fn dbname(&self) -> &str {
        &self.dbname
    }

    /// Limits each attempt to `limit`, unless `connect_timeout` is set.
    #[must_use]
    pub fn with_default_timeout(mut self, limit: Duration) -> Self {
        self.connect_timeout.get_or_insert(limit);
        self
    }

    /// The password for `host`, as the service file or the password file has it now. A token expires within minutes.
    pub(super) fn password_for(&self, host: &Host) -> Password {
        let given = match &self.password {
            PasswordSource::Fixed(password) => password.clone(),
            PasswordSource::Service(text, environment) => match gather(text, environment) {
                Ok(keywords) => keywords.text("password").map(String::from),
                Err(error) => return Password::Missing(Some(error.to_string())),
            },
        };
        match (given, &self.passfile) {
            (Some(password), _) => Password::Given(password.into_bytes()),
            (None, Some(file)) => {
                let (name, port) = (host.name_in_password_file(), host.port.to_string());
                password_file::look_up(file, [&name, &port, &self.dbname, &self.user])
            }
            (None, None) => Password::Missing(None),
        }
    }
}

fn without_passwords(keywords: &Keywords) -> String {
    let pairs = keywords.pairs().filter(|(keyword, _)| !keyword.ends_with("password"));
    pairs.map(|(keyword, value)| format!("{keyword}='{}' ", value.replace('\\', "\\\\").replace('\'', "\\'"))).collect()
}

fn gather(text: &str, environment: &Environment) -> Result<Keywords, ConnectionError> {
    let mut keywords = conninfo::parse(text)?;
    if let (None, Some(service)) = (keywords.given("service"), environment.text("PGSERVICE")?) {
        keywords.insert("service", service);
    }
    // Before the service is looked up as well as after, since an error would quote its name.
    keywords.refuse_garbled()?;
    if let Some(service) = keywords.text("service") {
        keywords.fill_from(service_file::look_up(service, environment)?);
    }
    keywords.fill_from_variables(environment)?;
    keywords.refuse_garbled()?;
    keywords.refuse_unsupported()?;
    Ok(keywords)
}

fn system_user() -> Result<String, ConnectionError> {
    whoami::username().map_err(|error| {
        ConnectionError::invalid(format!("could not find the name of the system user: {error}"))
            .with_hint("Name the role with user or PGUSER.")
    })
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(Host::to_string).collect();
        write!(f, "database \"{}\" as \"{}\" on {}", self.dbname, self.user, hosts.join(" or "))
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Target({self})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Target, ConnectionError> {
        Target::parse_in(text, &Environment::default())
    }

    #[test]
    fn an_empty_value_hides_the_variable() {
        let environment = Environment::default().with("PGHOST", "h").with("PGPORT", "1").with("PGDATABASE", "d");
        let shown = |text| Target::parse_in(text, &environment).unwrap().to_string();
        assert_eq!(shown("user=u"), "database \"d\" as \"u\" on h port 1");
        assert_eq!(shown("user=u port='' dbname=''"), "database \"u\" as \"u\" on h port 5432");
    }

    #[test]
    fn a_password_is_never_shown() {
        for text in [
            "password=hunter2 sslpassword=hunter2",
            "password=a hunter2",
            "password=a hunter2=b",
            "password='hunter2",
            "user= password=hunter2",
            "port= password=hunter2",
            "service= password=hunter2",
            "host=h,password=hunter2",
            "host=h;Password=hunter2",
            "dbname=postgres://u:hunter2@h/d",
            "postgres://u:hunter2@h/d",
            "postgres://u:hunter2",
            "postgres://u:hunter2%@h",
            "postgres://u:hunter2@[h",
            "postgres://u:a@hunter2@h/d",
            "postgres://u:a@hunter2/b@h/d",
            "postgres://u:hunter2/a@h/d",
            "postgres://u:1/hunter2@h/d",
            "postgres://u:1/a?hunter2=b@h/d",
            "postgres://h?password=a&hunter2=b",
            "postgres://h?password=a=hunter2",
            "postgres://h/d&password=hunter2",
            "postgress://u:hunter2@h/d",
            "postgress://u:hunter2@h/d?sslmode=require",
        ] {
            let shown = format!("{:?}", parse(text));
            assert!(!shown.contains("hunter2"), "{text}: {shown}");
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_refused() {
        for text in [
            "gssencmode=require",
            "require_auth=scram-sha-256",
            "sslcertmode=require",
            "sslnegotiation=direct",
            "replication=database",
            "oauth_issuer=x",
            "min_protocol_version=3.2",
            "sslmode=verify",
            "sslmode=''",
            "sslmode=require sslrootcert=system",
            "ssl_min_protocol_version=SSLv3",
            "ssl_max_protocol_version=TLSv1.1",
            "channel_binding=yes",
            "connect_timeout=1s",
            "keepalives=on",
            "target_session_attrs=master",
            "user=a\0b",
        ] {
            let keyword = text.split('=').next().unwrap();
            assert!(parse(text).is_err_and(|e| e.is_invalid_setting() && e.to_string().contains(keyword)), "{text}");
        }
        assert!(Target::parse_in("", &Environment::default().with("PGREQUIREAUTH", "md5")).is_err());
        parse("gssencmode=prefer sslcompression=0 replication=off client_encoding=auto options=-cx.password=1")
            .unwrap();
    }
}
