//! The flags of `pgcdc monitor`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use pgcdc_error::Result;
use pgcdc_monitor::web;

use crate::subscribers::Addresses;
use crate::{agent, parse_address};

#[derive(Args)]
#[command(
    after_help = "Its first line has the address to open, with a token: a random one, or that of PGCDC_MONITOR_TOKEN."
)]
pub struct Options {
    /// Serve at this host:port; :port is on every interface
    #[arg(long, value_name = "ADDR", value_parser = parse_address, default_value = "127.0.0.1:9188")]
    listen: SocketAddr,

    /// Offer no action
    #[arg(long)]
    read_only: bool,

    /// Serve HTTPS with this certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// That certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// Serve plain HTTP at an address other than loopback
    #[arg(long, conflicts_with = "tls_cert")]
    allow_http: bool,

    /// Let a validation ask this machine's metadata service for an object store's credentials
    #[arg(long)]
    cloud_identity: bool,
}

impl Options {
    pub fn server(self, addresses: Addresses) -> Result<web::Server> {
        let addresses = Addresses { may_ask_cloud: self.cloud_identity, ..addresses };
        web::Server::new(web::Options {
            distributor: addresses.distributor.target.clone(),
            listen: self.listen,
            tls: self.tls_cert.zip(self.tls_key),
            allows_http: self.allow_http,
            token: std::env::var_os("PGCDC_MONITOR_TOKEN").map(|token| token.to_string_lossy().into()),
            is_read_only: self.read_only,
            validate: Arc::new(move |name| {
                let addresses = addresses.clone();
                Box::pin(async move { addresses.validate(agent::named(&addresses, &name).await?, false).await })
            }),
        })
    }
}
