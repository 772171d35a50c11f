//! `postgresql://[user[:password]@][host[:port][,…]][/dbname][?keyword=value[&…]]`.
//!
//! General URL parsers do not fit: they take one host, end the text at `#` and read `+` as a space.

use percent_encoding::percent_decode_str;

use crate::error::ConnectionError;
use crate::keywords::{Keywords, unknown_keyword};

/// Parses what follows the scheme and its `://`.
pub(super) fn parse(url: &str) -> Result<Keywords, ConnectionError> {
    let (userinfo, rest) = url.split_once('@').filter(|(userinfo, _)| !userinfo.contains('/')).unwrap_or(("", url));
    let (user, password) = userinfo.split_once(':').unwrap_or((userinfo, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (servers, dbname) = rest.split_once('/').unwrap_or((rest, ""));

    // A bare "@" or "/" in a password pushes the rest of it into the host or the database, which messages show.
    if servers.contains('@') || (dbname.contains('@') && (userinfo.contains(':') || servers.contains(':'))) {
        return Err(malformed("an \"@\" follows the host"));
    }
    let (hosts, ports): (Vec<_>, Vec<_>) = servers.split(',').map(host_and_port).collect::<Result<_, _>>()?;
    let (host, port) = (hosts.join(","), ports.join(","));

    let mut keywords = parameters(query)?;
    for (keyword, part) in
        [("user", user), ("password", password), ("host", &host), ("port", &port), ("dbname", dbname)]
    {
        let part = decode(part)?;
        if !part.is_empty() && keywords.given(keyword).is_none() {
            keywords.insert(keyword, &part);
        }
    }
    Ok(keywords)
}

fn host_and_port(server: &str) -> Result<(&str, &str), ConnectionError> {
    let Some(bracketed) = server.strip_prefix('[') else {
        return Ok(server.split_once(':').unwrap_or((server, "")));
    };
    let (address, rest) = bracketed.split_once(']').ok_or_else(|| malformed("an IPv6 address has no \"]\""))?;
    if address.is_empty() {
        return Err(malformed("an IPv6 address is empty"));
    }
    let port = if rest.is_empty() { Some("") } else { rest.strip_prefix(':') };
    Ok((address, port.ok_or_else(|| malformed("something other than a port follows an IPv6 address"))?))
}

fn parameters(query: &str) -> Result<Keywords, ConnectionError> {
    let mut keywords = Keywords::default();
    for (number, parameter) in (1..).zip(query.split_terminator('&')) {
        let pair = parameter.split_once('=').filter(|(_, value)| !value.contains('='));
        let (name, value) = pair.ok_or_else(|| malformed(&format!("parameter {number} needs exactly one \"=\"")))?;
        let (name, value) = (decode(name)?, decode(value)?);
        if name == "ssl" && value == "true" {
            // JDBC's spelling.
            keywords.insert("sslmode", "require");
        } else if keywords.set(&name, &value).is_err() {
            // With an "@" still to come, we may be in the middle of a password.
            let problem =
                if query.contains('@') { "unknown keyword".into() } else { unknown_keyword(&name, &keywords) };
            return Err(malformed(&format!("{problem} in parameter {number}")));
        }
    }
    Ok(keywords)
}

fn decode(part: &str) -> Result<String, ConnectionError> {
    let is_escape = |after: &str| after.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    if !part.split('%').skip(1).all(is_escape) {
        return Err(malformed("a \"%\" is not followed by two hexadecimal digits"));
    }
    Ok(percent_decode_str(part).decode_utf8().map_err(|_| malformed("its escapes are not UTF-8"))?.into_owned())
}

fn malformed(problem: &str) -> ConnectionError {
    ConnectionError::invalid(format!("invalid connection URL: {problem}")).with_hint(
        "Write postgresql://user:password@host:port/dbname?keyword=value, and within a part write \
         @ as %40, / as %2F, = as %3D, & as %26 and % as %25.",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_is_optional() {
        for (url, expected) in [
            ("", ""),
            ("/", ""),
            (":@:/?", ""),
            ("u:p@h:1/d", "dbname=d|host=h|password=p|port=1|user=u"),
            ("u%40x:a:b?#+%2F@h", "host=h|password=a:b?#+/|user=u@x"),
            ("a:1,[::1],[::2]:3/d", "dbname=d|host=a,::1,::2|port=1,,3"),
            ("%2Frun%2Fpg/d", "dbname=d|host=/run/pg"),
            ("h:1/d?host=/run&user=a@b&", "dbname=d|host=/run|port=1|user=a@b"),
            ("h/a@b", "dbname=a@b|host=h"),
            ("?ssl=true&options=-c%20a%3Db", "options=-c a=b|sslmode=require"),
        ] {
            assert_eq!(parse(url).unwrap().listed(), expected, "{url}");
        }
    }

    #[test]
    fn malformed_urls() {
        for url in ["[::1", "[]", "[::1]x", "h/%", "h/%4", "h/%zz", "h/%ff", "?a", "?user=a=b", "?x=1", "?&", "?ssl=no"]
        {
            assert!(parse(url).is_err_and(|error| error.is_invalid_setting()), "{url}");
        }
    }
}
