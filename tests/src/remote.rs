//! A publisher that does not have the extension, and the server that is its distributor.
//!
//! A test that was written for one database runs on such a pair unchanged. [`Database::enable`] starts a log reader, and
//! from then on the database's sessions send each statement to the side that it is for (see [`crate::relay`]).

use std::collections::HashMap;
use std::fs;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};

use crate::{Agent, Database, Program, Server};

/// Who the log reader and the agents are on a remote publisher.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It may create event triggers.
    Superuser,
    /// `cdc_reader` has REPLICATION and its tables' owner's rights, and comes over TLS with SCRAM.
    Limited,
}

impl Role {
    /// What `PG_CDC_PUBLISHER` asks for. `make test-all` runs the suite with each.
    pub fn of_this_pass() -> Option<Self> {
        match std::env::var("PG_CDC_PUBLISHER").ok()?.as_str() {
            "limited" => Some(Self::Limited),
            _ => Some(Self::Superuser),
        }
    }
}

/// What a server that stands for a remote publisher has beside it.
pub(crate) struct Remote {
    role: Role,
    pub distributor: Box<Server>,
    /// By enabled database.
    log_readers: Mutex<HashMap<String, Option<Agent>>>,
}

impl Remote {
    pub fn new(role: Role, distributor: Server) -> Self {
        Self { role, distributor: Box::new(distributor), log_readers: Mutex::default() }
    }

    pub fn log_readers(&self) -> MutexGuard<'_, HashMap<String, Option<Agent>>> {
        self.log_readers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Gives a stopped server the role `cdc_reader`, and a certificate. `postgres` is made too, so that it owns no catalog.
pub(crate) fn admit_limited_role(server: &Server) -> Result<()> {
    let roles = "CREATE ROLE postgres SUPERUSER LOGIN; ALTER DATABASE postgres OWNER TO postgres; \
                 CREATE ROLE cdc_reader LOGIN REPLICATION PASSWORD 'sesame' IN ROLE postgres\n";
    server.run_alone(roles)?;
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=127.0.0.1 \
                   -addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.crt";
    let data = server.data_folder();
    Command::new("openssl").args(request.split(' ')).current_dir(&data).succeed()?;
    fs::write(data.join("pg_hba.conf"), "local all all trust\nhostssl all cdc_reader 127.0.0.1/32 scram-sha-256\n")?;
    fs::write(data.join("passwords"), "*:*:*:cdc_reader:sesame\n")?;
    ["server.key", "server.crt", "passwords"].iter().try_for_each(|file| server.hand_over(&data.join(file)))
}

impl<'server> Database<'server> {
    fn remote(&self) -> Result<&'server Remote> {
        self.server().remote.as_ref().context("this server is no remote publisher")
    }

    /// `None` unless its server is a remote publisher.
    pub fn role(&self) -> Option<Role> {
        Some(self.remote().ok()?.role)
    }

    /// Whether the extension is in this database, and so can read its tables and join its transactions.
    pub fn is_local(&self) -> bool {
        self.role().is_none()
    }

    /// Whether DDL is seen as it happens. Otherwise none is refused, and more ends in a marker and a copy.
    pub fn has_event_triggers(&self) -> bool {
        self.role() != Some(Role::Limited)
    }

    /// The database that has the extension: this one, or its namesake on the distributor.
    pub fn distributor(&self) -> Self {
        self.remote().map_or_else(|_| self.clone(), |remote| remote.distributor.database(self.name()))
    }

    pub(crate) fn is_relayed(&self) -> bool {
        self.remote().is_ok_and(|remote| remote.log_readers().contains_key(self.name()))
    }

    /// What `cdc.enable_db()` is given as `publisher`.
    pub fn address(&self) -> String {
        let (data, port) = (self.server().data_folder().display().to_string(), self.server().port());
        let tls = format!("sslmode=verify-full sslrootcert={data}/server.crt channel_binding=require");
        match self.role() {
            Some(Role::Limited) => {
                format!(
                    "host=127.0.0.1 port={port} dbname={} user=cdc_reader passfile={data}/passwords {tls}",
                    self.name()
                )
            }
            _ => self.conninfo(),
        }
    }

    /// Makes the distributor's database anew, with this one's encoding and roles, and the extension.
    pub fn create_distributor(&self) -> Result<Self> {
        self.remote()?.log_readers().remove(self.name());
        let (distributor, postgres) = (self.distributor(), self.remote()?.distributor.database("template1"));
        let create = "SELECT format('CREATE DATABASE %I TEMPLATE template0 ENCODING %s LOCALE %L', datname, encoding, datcollate)
                      FROM pg_database WHERE datname = current_database()";
        postgres.run(&format!("DROP DATABASE IF EXISTS {} WITH (FORCE)", self.name()))?;
        postgres.run(&self.value(create)?)?;
        let (roles, session) =
            ("SELECT oid::regrole FROM pg_roles WHERE rolname !~ '^pg_'", &mut distributor.session()?);
        let known = session.rows(roles)?;
        for role in self.rows(roles)?.iter().filter(|role| !known.contains(role)) {
            session.run(&format!("CREATE ROLE {role}"))?;
        }
        session.run("CREATE EXTENSION pg_cdc").map(|()| distributor)
    }

    pub(crate) fn enable_remotely(&self) -> Result<()> {
        self.create_distributor()?.run(&format!("CALL cdc.enable_db(publisher => $${}$$)", self.address()))?;
        self.start_log_reader()?;
        self.distributor().run("SELECT cdc.wait_for_capture()")
    }

    /// Kills the log reader, if one runs, and starts another.
    pub fn start_log_reader(&self) -> Result<()> {
        self.kill_log_reader()?;
        self.remote()?.log_readers().insert(self.name().into(), Some(Agent::log_reader(self, &[])?));
        self.distributor().wait_until("SELECT cdc_internal.has_remote_reader()")
    }

    /// Returns once the distributor has noticed.
    pub fn kill_log_reader(&self) -> Result<()> {
        self.remote()?.log_readers().insert(self.name().into(), None);
        self.distributor().wait_until("SELECT NOT cdc_internal.has_remote_reader()")
    }

    /// Looks at the log reader that [`Database::enable`] has started.
    pub fn with_log_reader<T>(&self, look: impl FnOnce(&Agent) -> T) -> Option<T> {
        self.remote().ok()?.log_readers().get(self.name())?.as_ref().map(look)
    }
}
