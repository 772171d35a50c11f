//! Whether a certificate is for a host, by libpq's rules.
//!
//! OpenSSL's own check would refuse certificates that psql takes: those that have an IP address as their common name
//! or as a DNS name.

use std::net::IpAddr;

use openssl::nid::Nid;
use openssl::x509::X509Ref;

/// The names that a certificate was issued for.
#[derive(Default)]
pub(super) struct ServerNames {
    dns: Vec<String>,
    addresses: Vec<IpAddr>,
    common: Option<String>,
}

impl ServerNames {
    pub fn of(certificate: &X509Ref) -> Self {
        let mut names = Self::default();
        for name in certificate.subject_alt_names().into_iter().flatten() {
            names.dns.extend(name.dnsname().map(String::from));
            names.addresses.extend(name.ipaddress().and_then(address));
        }
        // The bytes as they are, so that a name is not cut short at a zero.
        let common = certificate.subject_name().entries_by_nid(Nid::COMMONNAME).next();
        names.common = common.map(|entry| String::from_utf8_lossy(entry.data().as_slice()).into_owned());
        names
    }

    /// Fails with the names that `host` was compared with.
    pub fn check(&self, host: &str) -> Result<(), Vec<String>> {
        let address = host.parse::<IpAddr>().ok();
        // The common name counts only where there is no alternative name of the host's own kind.
        let has_own_kind = if address.is_some() { !self.addresses.is_empty() } else { !self.dns.is_empty() };
        let patterns = self.dns.iter().chain(self.common.iter().filter(|_| !has_own_kind));
        if address.is_some_and(|address| self.addresses.contains(&address))
            || patterns.clone().any(|pattern| covers(pattern, host))
        {
            return Ok(());
        }
        Err(patterns.cloned().chain(self.addresses.iter().map(IpAddr::to_string)).collect())
    }
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// A leading `*` stands for exactly one label.
fn covers(pattern: &str, host: &str) -> bool {
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((label, rest))) => {
            !label.is_empty() && !domain.is_empty() && domain.eq_ignore_ascii_case(rest)
        }
        _ => pattern.eq_ignore_ascii_case(host),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_is_one_whole_label() {
        assert!(covers("*.example.test", "DB.Example.test"));
        for host in ["example.test", ".example.test", "a.b.example.test", "db.example.test.other"] {
            assert!(!covers("*.example.test", host), "{host}");
        }
        assert!(!covers("d*.example.test", "db.example.test"));
        assert!(!covers("*", "db"));
    }

    #[test]
    fn alternative_names_hide_the_common_name_from_their_own_kind() {
        let names = |dns: &[&str], addresses: &[&str], common: &str| ServerNames {
            dns: dns.iter().map(|&name| name.into()).collect(),
            addresses: addresses.iter().map(|address| address.parse().unwrap()).collect(),
            common: Some(common.into()),
        };
        assert_eq!(names(&["a"], &[], "b").check("b"), Err(vec!["a".into()]));
        assert!(names(&[], &["::1"], "b").check("b").is_ok());
        assert!(names(&["a"], &[], "::2").check("::2").is_ok());
        assert!(names(&[], &["::1"], "::2").check("::2").is_err());
        assert!(names(&["::2"], &["::1"], "b").check("::2").is_ok());
        assert!(names(&[], &["::1"], "b").check("0:0::1").is_ok());
    }
}
