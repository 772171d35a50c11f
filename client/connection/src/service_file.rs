//! Named groups of keywords, in the user's service file or the system's.

use std::fs;
use std::path::{Path, PathBuf};

use crate::environment::Environment;
use crate::error::ConnectionError;
use crate::keywords::Keywords;

/// libpq compiles in one folder. We take the first that exists of Debian's, the RPMs' and a source build's.
const SYSTEM_FOLDERS: [&str; 3] = ["/etc/postgresql-common", "/etc/sysconfig/pgsql", "/usr/local/pgsql/etc"];

/// The keywords of `service`, from the first file that has it.
pub(super) fn look_up(service: &str, environment: &Environment) -> Result<Keywords, ConnectionError> {
    // Only a file that was asked for by name has to exist.
    let named = environment.path("PGSERVICEFILE").map(PathBuf::from);
    let own = named.or_else(|| environment.in_home(".pg_service.conf").filter(|file| file.exists()));
    let folder =
        environment.path("PGSYSCONFDIR").or_else(|| SYSTEM_FOLDERS.map(Path::new).into_iter().find(|f| f.is_dir()));
    let system = folder.map(|folder| folder.join("pg_service.conf")).filter(|file| file.exists());

    for file in own.iter().chain(&system) {
        let invalid = |problem| ConnectionError::invalid(format!("service file \"{}\": {problem}", file.display()));
        let contents = fs::read(file).map_err(|error| invalid(error.to_string()))?;
        if let Some(keywords) = section(&contents, service).map_err(invalid)? {
            return Ok(keywords);
        }
    }
    Err(ConnectionError::invalid(format!("service \"{service}\" is not defined")).with_hint(format!(
        "Add a [{service}] section to ~/.pg_service.conf, or to the file that PGSERVICEFILE names."
    )))
}

/// Other sections are not checked: they may be meant for another version of libpq.
fn section(contents: &[u8], service: &str) -> Result<Option<Keywords>, String> {
    let header = format!("[{service}]");
    let lines = (1..).zip(contents.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii));
    let mut lines = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with(b"#"));
    if !lines.any(|(_, line)| line.starts_with(header.as_bytes())) {
        return Ok(None);
    }
    let mut keywords = Keywords::default();
    for (number, line) in lines.take_while(|(_, line)| !line.starts_with(b"[")) {
        // The first value of a keyword stands, unlike in a connection string.
        keywords.fill_from(setting(line).map_err(|problem| format!("line {number} {problem}"))?);
    }
    Ok(Some(keywords))
}

fn setting(line: &[u8]) -> Result<Keywords, &'static str> {
    let line = str::from_utf8(line).map_err(|_| "is not valid UTF-8")?;
    if line.starts_with("ldap") {
        return Err("asks for an LDAP look-up, which is not supported");
    }
    let (name, value) = line.split_once('=').ok_or("is not keyword=value")?;
    if name == "service" {
        return Err("names another service");
    }
    if name.ends_with([' ', '\t']) {
        return Err("has a space before \"=\"");
    }
    let mut keywords = Keywords::default();
    keywords.set(name, value).map_err(|_| "has an unknown keyword")?;
    Ok(keywords)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_section_of_the_name_counts() {
        let file = b"# caf\xe9\r\n[ab]\r\nnonsense\r\n [a] \r\n\r\n  # x\r\nport=1\r\nport=2\r\n\
                     password='a #=b \r\n[a]\nuser=u";
        assert_eq!(section(file, "a").unwrap().unwrap().listed(), "password='a #=b|port=1");
        assert!(section(file, "b").unwrap().is_none());
    }

    #[test]
    fn errors_give_the_line() {
        for line in ["host", "host = a", "hots=a", "service=b", "ldap://directory/?a=b"] {
            assert!(section(format!("[a]\n\n{line}").as_bytes(), "a").err().unwrap().starts_with("line 3 "), "{line}");
        }
    }
}
