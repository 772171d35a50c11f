//! A server that lets clients in by every method, and psql to compare with.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use pg_cdc_tests::Server;
use pgcdc_connection::{Connection, ConnectionError, Environment, Target};
use tempfile::TempDir;
use tokio::runtime::Runtime;

/// Each role is named for the way that it is let in.
const HBA: &str = "
    local     all postgres               trust
    local     all scram                  scram-sha-256
    host      all postgres  127.0.0.1/32 trust
    host      all scram     127.0.0.1/32 scram-sha-256
    host      all md5       127.0.0.1/32 md5
    host      all clear     127.0.0.1/32 password
    hostssl   all tls_only  127.0.0.1/32 scram-sha-256
    hostnossl all no_tls    127.0.0.1/32 trust
    hostssl   all certified 127.0.0.1/32 cert
";

const ROLES: &str = r"
    CREATE ROLE scram LOGIN PASSWORD 'se:cr\et é'; CREATE ROLE tls_only LOGIN PASSWORD 'sesame';
    CREATE ROLE clear LOGIN PASSWORD 'sesame'; CREATE ROLE no_tls LOGIN; CREATE ROLE certified LOGIN;
    SET password_encryption = md5; CREATE ROLE md5 LOGIN PASSWORD 'sesame'";

pub const SCRAM_PASSWORD: &str = r"se:cr\et é";

/// An authority and what it has signed, another that has signed nothing, and revocation lists.
const CERTIFICATES: &str = r#"
    set -e; umask 077
    printf '[req]\ndistinguished_name=dn\n[dn]\n[ca]\ndefault_ca=d\n[d]\ndatabase=index\ndefault_md=sha256\n' > conf
    new() {
        name=$1 subject=$2; shift 2
        openssl req -config conf -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
            -subj "/CN=$subject" -keyout $name.key -out $name.crt "$@"
    }
    new ca authority -addext basicConstraints=critical,CA:TRUE
    new other stranger -addext basicConstraints=critical,CA:TRUE
    new server 127.0.0.1 -CA ca.crt -CAkey ca.key -addext 'subjectAltName=DNS:localhost,DNS:*.db.test'
    new client certified -CA ca.crt -CAkey ca.key
    openssl pkey -in client.key -aes128 -passout pass:sesame -out locked.key
    openssl pkey -in client.key -outform DER -out der.key
    cp client.key shared.key; chmod 644 shared.key
    ca() { openssl ca -config conf -cert ca.crt -keyfile ca.key "$@"; }
    touch index; ca -gencrl -crldays 2 -out clean.crl
    ca -revoke server.crt; ca -gencrl -crldays 2 -out revoked.crl
    for list in clean revoked; do mkdir $list; cp $list.crl $list; openssl rehash $list; done
"#;

pub const SESSION: &str = "
    SELECT concat_ws(' ', current_user, current_database(),
                     CASE WHEN ssl THEN version WHEN inet_server_port() IS NULL THEN 'socket' ELSE 'plain' END,
                     client_dn, nullif(current_setting('test.mark', true), ''))
    FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

/// A server, and a home folder for its clients. In a text, `~`, `$SOCKET` and `$PORT` stand for theirs.
pub struct Site {
    pub server: Server,
    pub home: TempDir,
    pub runtime: Runtime,
}

pub type Variables<'a> = &'a [(&'a str, &'a str)];

impl Site {
    pub fn start(has_tls: bool) -> Result<Self> {
        let home = TempDir::new()?;
        let made = Command::new("sh").args(["-c", CERTIFICATES]).current_dir(&home).output()?;
        ensure!(made.status.success(), "no certificates: {}", String::from_utf8_lossy(&made.stderr));

        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
        let builder = Server::builder().without_pg_cdc().set("listen_addresses", "127.0.0.1").set("port", &port);
        let server = builder.set("ssl", &has_tls.to_string()).set("ssl_ca_file", "ca.crt").create()?;
        for name in ["server.crt", "server.key", "ca.crt"] {
            fs::copy(home.path().join(name), server.data_folder().join(name))?;
            server.hand_over(&server.data_folder().join(name))?;
        }
        fs::write(server.data_folder().join("pg_hba.conf"), HBA)?;
        server.start()?;
        server.database("postgres").run(ROLES)?;
        Ok(Self { server, home, runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()? })
    }

    pub fn expand(&self, text: &str) -> String {
        text.replace('~', &self.home.path().to_string_lossy())
            .replace("$SOCKET", &self.server.folder().to_string_lossy())
            .replace("$PORT", &self.server.port().to_string())
    }

    /// Writes a private file in the home folder.
    pub fn write(&self, name: &str, contents: &str) -> Result<PathBuf> {
        let path = self.home.path().join(name);
        fs::create_dir_all(path.parent().context("no folder")?)?;
        fs::write(&path, self.expand(contents))?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
        Ok(path)
    }

    pub fn install(&self, from: &str, to: &str) -> Result<()> {
        self.write(to, &fs::read_to_string(self.home.path().join(from))?).map(drop)
    }

    /// Whatever a text leaves out still leads to this server, and to no file outside the home folder.
    pub fn variables<'a>(&self, more: Variables<'a>) -> Vec<(&'a str, String)> {
        let always = [
            ("HOME", "~"),
            ("PGSYSCONFDIR", "~/system"),
            ("PGHOST", "127.0.0.1"),
            ("PGPORT", "$PORT"),
            ("PGUSER", "postgres"),
            ("PGDATABASE", "postgres"),
            ("PGGSSENCMODE", "disable"),
        ];
        always.iter().chain(more).map(|&(name, value)| (name, self.expand(value))).collect()
    }

    pub fn target(&self, text: &str, variables: Variables) -> Result<Target, ConnectionError> {
        let variables = self.variables(variables).into_iter();
        let environment = variables.fold(Environment::default(), |all, (name, value)| all.with(name, value));
        Target::parse_in(&self.expand(text), &environment)
    }

    pub fn connect(&self, text: &str, variables: Variables) -> Result<Connection, ConnectionError> {
        self.runtime.block_on(self.target(text, variables)?.connect())
    }

    pub fn value(&self, connection: &Connection, query: &str) -> Result<String> {
        Ok(self.runtime.block_on(connection.query_one(query, &[]))?.get(0))
    }

    /// What psql sees of its session, or its error.
    pub fn psql(&self, text: &str, variables: Variables) -> Result<Result<String, String>> {
        let mut psql = self.server.client("psql");
        psql.env_clear().envs(self.variables(variables));
        let output = psql.args(["-XAtw", "-c", SESSION, "-d", &self.expand(text)]).output()?;
        let shown = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
        Ok(if output.status.success() { Ok(shown(&output.stdout)) } else { Err(shown(&output.stderr)) })
    }

    /// Both we and psql get the session `expected`: user, database, transport, certificate and `test.mark`.
    pub fn admits(&self, text: &str, variables: Variables, expected: &str) -> Result<()> {
        let theirs = self.psql(text, variables)?;
        ensure!(theirs.as_deref() == Ok(expected), "{text}: psql got {theirs:?}, not {expected}");
        let ours = self.value(&self.connect(text, variables).context(text.to_owned())?, SESSION)?;
        ensure!(ours == expected, "{text}: we got {ours}, not {expected}");
        Ok(())
    }

    /// Neither we nor psql get a session, and our message or hint has `expected` in it.
    pub fn refuses(&self, text: &str, variables: Variables, expected: &str) -> Result<ConnectionError> {
        ensure!(self.psql(text, variables)?.is_err(), "{text}: psql connected");
        let Err(error) = self.connect(text, variables) else { bail!("{text}: we connected") };
        let told = format!("{error}\n{}", error.hint().unwrap_or_default());
        ensure!(told.contains(&self.expand(expected)), "{text}: \"{expected}\" is not in: {told}");
        ensure!(!format!("{error:?}").contains("sesame"), "{text}: a password is in: {told}");
        Ok(error)
    }
}
