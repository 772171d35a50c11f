//! Points in the WAL, and the transactions that commit at them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::FormatError;

/// A position in the write-ahead log, written as PostgreSQL writes a `pg_lsn`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self, FormatError> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        text.split_once('/')
            .and_then(|(high, low)| Some(Self(half(high)? << 32 | half(low)?)))
            .ok_or_else(|| FormatError::Malformed(format!("{text:?} is not an LSN")))
    }
}

impl Serialize for Lsn {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Lsn {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// A transaction id with its epoch, which never wraps around: an `xid8`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Xid(pub u64);

impl Xid {
    /// Gives `xid` its epoch. `self` is any id within 2³¹ of it, as PostgreSQL keeps all live ones.
    pub fn widen(self, xid: u32) -> Self {
        let distance = xid.wrapping_sub(self.0 as u32).cast_signed();
        Self(self.0.wrapping_add_signed(distance.into()))
    }
}

/// A committed transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transaction {
    /// Where its commit record starts. This is its name, and its place in commit order.
    pub lsn: Lsn,
    /// Its top-level id.
    pub xid: Xid,
    /// Microseconds since 2000, as a `timestamptz` holds them.
    pub commit_time: i64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_lsn_is_read_and_written_as_postgresql_does() {
        assert_eq!("16/B374D848".parse(), Ok(Lsn(0x16_B374_D848)));
        assert_eq!(Lsn(0x1_0000_00A0).to_string(), "1/A0");
        assert!("16B374D848".parse::<Lsn>().is_err());
    }

    #[test]
    fn an_xid_is_widened_across_the_edge_of_an_epoch() {
        assert_eq!(Xid(1000).widen(900), Xid(900));
        assert_eq!(Xid((5 << 32) + 10).widen(u32::MAX - 1), Xid((5 << 32) - 2));
        assert_eq!(Xid((5 << 32) - 10).widen(7), Xid((5 << 32) + 7));
    }
}
