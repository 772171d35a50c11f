//! `pgcdc monitor` as a child process.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{Background, Database, pgcdc};

/// A running one, killed when dropped.
pub struct Monitor {
    /// Its first line of output.
    pub address: String,
    /// The scheme, host and port of that.
    pub origin: String,
    /// The token in it.
    pub token: String,
    _process: Background,
}

/// A client that takes any status for an answer, and asks no proxy.
pub fn http_client() -> ureq::Agent {
    ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into()
}

impl Monitor {
    /// Starts one for a publisher, on a free port unless `arguments` name one.
    pub fn start(publisher: &Database, arguments: &[&str]) -> Result<Self> {
        let (mut command, conninfo) = (pgcdc()?, publisher.distributor().conninfo());
        command.arg("monitor").args(arguments);
        for default in [["-d", &conninfo], ["--listen", "127.0.0.1:0"]] {
            command.args(default.iter().filter(|_| !arguments.contains(&default[0])));
        }
        let mut process = Background(command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?);
        let output = BufReader::new(process.0.stdout.take().context("it has no output")?);
        let address = output.lines().next().context("pgcdc monitor has ended")??;
        let (origin, token) = address.split_once("/?token=").context("its first line has no token")?;
        Ok(Self { origin: origin.into(), token: token.into(), address, _process: process })
    }

    /// The status and text at a path, asked for with the token.
    pub fn get(&self, path: &str) -> Result<(u16, String)> {
        let request = http_client().get(format!("{}{path}", self.origin));
        let mut response = request.header("Authorization", format!("Bearer {}", self.token)).call()?;
        Ok((response.status().as_u16(), response.body_mut().read_to_string()?))
    }

    /// The JSON at a path under `/api/`, which must be there.
    pub fn json(&self, path: &str) -> Result<Value> {
        let (status, text) = self.get(&format!("/api/{path}"))?;
        anyhow::ensure!(status == 200, "{path} gave {status}: {text}");
        Ok(serde_json::from_str(&text)?)
    }

    /// The status and text that an action gives.
    pub fn post(&self, action: &str, fields: &[(&str, &str)]) -> Result<(u16, String)> {
        let request = http_client().post(format!("{}/api/{action}", self.origin));
        let request = request.header("Authorization", format!("Bearer {}", self.token));
        let mut response = request.send_form(fields.iter().copied())?;
        Ok((response.status().as_u16(), response.body_mut().read_to_string()?))
    }
}
