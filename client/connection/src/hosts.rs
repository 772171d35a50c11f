//! The servers that the lists in `host`, `hostaddr` and `port` name.

use std::fmt;
use std::net::IpAddr;
use std::path::Path;

use crate::error::ConnectionError;
use crate::keywords::{Keywords, invalid_value};

const DEFAULT_PORT: u16 = 5432;

/// One server.
#[derive(Clone)]
pub(super) struct Host {
    /// A host name, an address, or the folder of a socket. Empty only if there is an `address`.
    pub name: String,
    /// Where to connect, in place of looking up the name.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Host {
    pub fn list(keywords: &Keywords) -> Result<Vec<Self>, ConnectionError> {
        let split = |keyword| keywords.text(keyword).map_or(Vec::new(), |list| list.split(',').collect());
        let (names, addresses, mut ports) = (split("host"), split("hostaddr"), split("port"));
        let count = names.len().max(addresses.len()).max(1);
        if !names.is_empty() && !addresses.is_empty() && names.len() != addresses.len() {
            return Err(invalid_value("hostaddr", &format!("a list as long as that of the hosts, {}", names.len())));
        }
        if let [port] = ports[..] {
            ports = vec![port; count];
        }
        if !ports.is_empty() && ports.len() != count {
            return Err(invalid_value("port", &format!("one number, or a list as long as that of the hosts, {count}")));
        }
        let item = |index| [&names, &addresses, &ports].map(|list| list.get(index).copied().unwrap_or_default());
        (0..count).map(item).map(Self::new).collect()
    }

    fn new([name, address, port]: [&str; 3]) -> Result<Self, ConnectionError> {
        let address = match address {
            "" => None,
            _ => Some(address.parse().map_err(|_| invalid_value("hostaddr", "a numeric IP address"))?),
        };
        let port = match port {
            "" => Some(DEFAULT_PORT),
            _ => port.trim_ascii().parse().ok().filter(|&port| port != 0),
        };
        let port = port.ok_or_else(|| invalid_value("port", "a number from 1 to 65535"))?;
        let name = if name.is_empty() && address.is_none() { default_socket_folder() } else { name };
        Ok(Self { name: name.into(), address, port })
    }

    /// Whether it is a Unix socket: in a folder, or after `@` in the abstract namespace.
    pub fn is_socket(&self) -> bool {
        self.address.is_none() && self.name.starts_with(['/', '@'])
    }

    /// The host that a line of the password file must have.
    pub fn name_in_password_file(&self) -> String {
        match self.address {
            Some(address) if self.name.is_empty() => address.to_string(),
            _ if self.name == default_socket_folder() => "localhost".into(),
            _ => self.name.clone(),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, address, port } = self;
        match address {
            None => write!(f, "{name} port {port}"),
            Some(address) if name.is_empty() => write!(f, "{address} port {port}"),
            Some(address) => write!(f, "{name} ({address}) port {port}"),
        }
    }
}

/// libpq has one compiled in: that of the distributions' packages, or that of a build from source.
fn default_socket_folder() -> &'static str {
    const PACKAGED: &str = "/var/run/postgresql";
    if Path::new(PACKAGED).is_dir() { PACKAGED } else { "/tmp" }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conninfo;

    fn list(text: &str) -> Result<Vec<Host>, ConnectionError> {
        Host::list(&conninfo::parse(text)?)
    }

    #[test]
    fn lists_are_matched_by_place() {
        let shown = |text| list(text).unwrap().iter().map(Host::to_string).collect::<Vec<_>>().join(", ");
        assert_eq!(shown("host=a,b port=1"), "a port 1, b port 1");
        assert_eq!(shown("host=a,,c hostaddr=::1,::2, port=1,,3"), "a (::1) port 1, ::2 port 5432, c port 3");
        for text in ["host=a,b port=1,2,3", "port=1,2", "host=a hostaddr=::1,::2", "hostaddr=a", "port=0", "port=65536"]
        {
            assert!(list(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_the_default_socket_is_localhost_in_the_password_file() {
        let name = |text: &str| list(text).unwrap()[0].name_in_password_file();
        assert_eq!(name(""), "localhost");
        assert_eq!(name(&format!("host={}", default_socket_folder())), "localhost");
        assert_eq!(name("host=/elsewhere"), "/elsewhere");
        assert_eq!(name("host=a hostaddr=::1"), "a");
        assert_eq!(name("hostaddr=::1"), "::1");
    }
}
