//! When one table takes another's place, the subscriber's views and grants stay with the name.
//!
//! PostgreSQL ties them to the table, so they would follow the one that is renamed or set aside, and show its last rows
//! for ever. They are read before it gives up its name. If another article has that name at the commit, they are made
//! anew for that one. What cannot be moved so stops the subscription: grants without the policies would leak rows.
//!
//! Where the name is taken in a later transaction, a view may have come to mean the renamed table. So it is left alone
//! while that table is fed, and a person is asked once it is not.

use std::collections::HashSet;

use pg_cdc_protocol::ArticleId;
use pg_cdc_protocol::name::{Quoted, list};
use pgcdc_connection::Session;
use pgcdc_delivery::Articles;
use pgcdc_error::{Error, Result, SqlState};
use pgcdc_sandbox::Owner;
use serde::Deserialize;
use serde_json::json;
use tracing::info;

use crate::destination::Found;

/// A name that an article's table has given up in the open transaction.
#[derive(Clone)]
struct Vacated {
    name: Quoted,
    by: ArticleId,
    dependents: Dependents,
}

#[derive(Clone, Deserialize)]
struct Dependents {
    /// Names, and the statements that replace them.
    views: Vec<(String, String)>,
    /// Unless it is the agent's role.
    owner: Option<String>,
    /// Each with the column that it is for, if any.
    grants: Vec<(Option<String>, String)>,
    others: Vec<String>,
}

#[derive(Clone, Default)]
pub struct VacatedNames(Vec<Vacated>);

impl VacatedNames {
    /// For just before the table of article `by` is renamed.
    pub async fn add(&mut self, subscriber: &Session, tables: &Articles, by: ArticleId, name: Quoted) -> Result<()> {
        let dependents = dependents_of(subscriber, tables, &name).await?;
        self.0.push(Vacated { name, by, dependents });
        Ok(())
    }

    pub async fn move_dependents(&mut self, subscriber: &Session, tables: &mut Articles) -> Result<()> {
        // A view of two such tables is replaced once, as it was before either was renamed.
        let mut replaced = HashSet::new();
        for Vacated { name, by, dependents } in std::mem::take(&mut self.0) {
            let successor = tables.live().find(|&(id, table)| id != by && table.destination() == name);
            let (Some((_, table)), Some(former)) = (successor, tables.get(by)) else { continue };
            let Some(found) = Found::read(subscriber, &name).await? else { continue };
            let shown = table.shown();
            let blame = |error: Error| {
                let hint = format!(
                    "Remove that on the subscriber, and create it again afterwards; a view is moved if its owner may \
                     create in its schema. Or, to leave all of it with the \
                     former table, rename that one to {} there.",
                    former.definition.destination()
                );
                error
                    .context(format_args!("another table takes the place of {shown}"))
                    .hint(hint)
                    .in_table(shown.clone())
            };
            let Dependents { views, owner, grants, others } = dependents;
            if !others.is_empty() {
                let message = format!("the subscriber's own objects cannot be moved to it: {}", list(others));
                return Err(blame(Error::new(&SqlState::DEPENDENT_OBJECTS_STILL_EXIST, message)));
            }

            let grants =
                grants.into_iter().filter(|(column, _)| column.iter().all(|name| found.column(name).is_some()));
            let owner = owner.map(|owner| format!("ALTER TABLE {name} OWNER TO {}", Quoted::new(&owner)));
            for statement in owner.into_iter().chain(grants.map(|(_, grant)| grant)) {
                subscriber.run(&statement).await.map_err(|error| blame(error.context("could not move a right")))?;
            }
            for (view, statement) in views.into_iter().filter(|(view, _)| replaced.insert(view.clone())) {
                // Parsing a constant can run a domain's checks.
                let owner = Owner::find(subscriber, &view).await?;
                let moved = subscriber.run(&owner.map_or(statement.clone(), |owner| owner.script(&statement))).await;
                moved.map_err(|error| blame(error.context(format_args!("could not move view {view}"))))?;
                info!("view {view} now reads the table that has taken the place of {shown}");
            }
            forget_rename(tables, by);
        }
        Ok(())
    }
}

async fn dependents_of(subscriber: &Session, tables: &Articles, table: &Quoted) -> Result<Dependents> {
    let fed = json!(tables.live().map(|(_, table)| table.destination().to_string()).collect::<Vec<_>>()).to_string();
    subscriber.read(include_str!("dependents.sql"), &[table.as_str(), &fed]).await
}

/// Fails if something has followed a table through a rename, and that table has since been replaced and has left.
pub async fn refuse_stranded_views(subscriber: &Session, tables: &mut Articles) -> Result<()> {
    let replaced = tables.all().filter(|(_, copy)| copy.is_former).filter_map(|(id, copy)| {
        let (schema, name) = copy.renamed_from.as_ref()?;
        let (_, successor) = tables.live().find(|(_, table)| (&table.schema, &table.name) == (schema, name))?;
        Some((id, copy.definition.destination(), successor.shown()))
    });
    for (id, former, successor) in replaced.collect::<Vec<_>>() {
        if Found::read(subscriber, &former).await?.is_some() {
            let Dependents { views, others, .. } = dependents_of(subscriber, tables, &former).await?;
            let stranded = list(views.into_iter().map(|(view, _)| format!("view {view}")).chain(others));
            if !stranded.is_empty() {
                let message = format!(
                    "another table takes the place of {successor}, and the subscriber's own objects are left with \
                     {former}, which gets no more rows: {stranded}"
                );
                let hint = "Drop them there, or point them at the new table. To keep them as they are, give the \
                            former table any other name there. Its grants have not been moved either.";
                let error = Error::new(&SqlState::DEPENDENT_OBJECTS_STILL_EXIST, message);
                return Err(error.hint(hint).in_table(successor));
            }
        }
        forget_rename(tables, id);
    }
    Ok(())
}

fn forget_rename(tables: &mut Articles, id: ArticleId) {
    if let Some(copy) = tables.get_mut(id) {
        copy.renamed_from = None;
    }
}
