//! Querying a table, on either server, whose owner may have put code in the planner's way.

use pg_cdc_protocol::name::list;
use pgcdc_connection::Session;
use pgcdc_error::{Error, Result, SqlState};
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;

use crate::code::UntrustedCode;
use crate::path::path_of;

/// Whether an index, statistics or a check of table `c` calls a user's function.
const PLANS_CODE: &str = "EXISTS (
    SELECT FROM pg_depend part, LATERAL (
        SELECT FROM pg_depend
        WHERE (classid, objid, refclassid) = (part.classid, part.objid, 'pg_proc'::regclass::oid) OFFSET 0) calls
    WHERE (part.refclassid, part.refobjid, part.deptype) = (c.tableoid, c.oid, 'a')
      AND part.classid::regclass::text IN ('pg_class', 'pg_statistic_ext', 'pg_constraint'))";

/// How queries on one table are run.
pub enum Reader {
    /// As they are.
    Direct,
    /// In this role's sandbox.
    Sandbox(u32),
    /// The same through a temporary view, since the role may not read every row by itself.
    View(u32),
    /// Not at all: the table has such code, and the agent cannot take the rights of its owner, who is named.
    Refused(UntrustedCode, String),
}

#[derive(Deserialize)]
struct Found {
    role: u32,
    name: String,
    has_sandbox: bool,
    may_read: bool,
}

impl Reader {
    /// Makes the sandboxes for these tables, where the agent's role can. It takes no lock on them.
    pub fn provision(tables: &[u32]) -> String {
        let path = path_of("pg_get_userbyid(owner::oid)", "NOT pg_has_role(owner::oid, session_user, 'USAGE')");
        let template = include_str!("read.sql").replace("{plans_code}", PLANS_CODE).replace("{path}", &path);
        template.replace("{tables}", &list(tables))
    }

    /// For tables that are locked, after their `provision`.
    pub async fn of(session: &Session, tables: &[u32]) -> Result<Vec<Self>> {
        let oids = format!("{{{}}}", list(tables));
        let found: Vec<Option<Found>> =
            session.read_often(&include_str!("readers.sql").replace("{plans_code}", PLANS_CODE), &[&oids]).await?;
        let mut readers = Vec::new();
        for (&table, found) in tables.iter().zip(found) {
            readers.push(match found {
                None => Self::Direct,
                Some(Found { role, has_sandbox: true, may_read: true, .. }) => Self::Sandbox(role),
                Some(Found { role, has_sandbox: true, .. }) => Self::View(role),
                Some(Found { name, .. }) => UntrustedCode::of_table(session, table, None)
                    .await?
                    .map_or(Self::Direct, |code| Self::Refused(code, name)),
            });
        }
        Ok(readers)
    }

    /// Both steps, in a transaction that may write. It serves until the table is next changed.
    pub async fn new(session: &Session, table: u32) -> Result<Self> {
        session.run(&format!("SET LOCAL ROLE NONE; {}", Self::provision(&[table]))).await?;
        Ok(Self::of(session, &[table]).await?.pop().unwrap_or(Self::Direct))
    }

    /// A query for the rows of `query`, in their order, which have columns of these `types`.
    pub fn query(&self, query: &str, types: &[&str]) -> Result<String> {
        let names = list((1..=types.len()).map(|number| format!("c{number}")));
        let columns = format!("({})", list(types.iter().zip(1..).map(|(name, number)| format!("c{number} {name}"))));
        match self {
            Self::Direct => Ok(query.into()),
            Self::Sandbox(role) => {
                Ok(format!("SELECT * FROM pg_temp.pgcdc_read_{role}({}::text) AS {columns}", escape_literal(query)))
            }
            Self::View(role) => Ok(format!(
                "SELECT * FROM pg_temp.pgcdc_read_view_{role}({}::text, {}::text) AS {columns}",
                escape_literal(&format!("SELECT * FROM ({query}) found({names})")),
                escape_literal(&columns)
            )),
            Self::Refused(UntrustedCode { name, owner: author }, owner) => {
                let message = format!("a query on the table could run {name} of {author} with the agent's rights");
                let hint = format!(
                    "Make the agent's role a member of {owner}, and let both create temporary objects. \
                     The query then runs as {owner}."
                );
                Err(Error::new(&SqlState::INSUFFICIENT_PRIVILEGE, message).hint(hint))
            }
        }
    }
}
