//! Creating on the subscriber the tables that it lacks, and what they need. `schema.sql` says what that is.

use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tracing::warn;

use crate::Failure;
use crate::agent::distributor::Article;

pub struct Schema {
    steps: Vec<Step>,
}

struct Step {
    /// Keys and indexes are built after the load, which is faster.
    is_after_load: bool,
    /// `schema`, `type`, `table`, `index`, …, and the object's name as SQL spells it.
    kind: String,
    name: String,
    /// `None` for an object that stays behind.
    statement: Option<String>,
}

impl Schema {
    /// Reads the publisher's catalog, under the snapshot's locks.
    pub async fn read(publisher: &Client, articles: &[&Article]) -> Result<Self, Failure> {
        let tables: Vec<_> = articles.iter().map(|article| article.relation.0).collect();
        let steps = publisher.query(include_str!("schema.sql"), &[&tables]).await?.into_iter().map(|row| {
            Ok(Step {
                is_after_load: row.try_get(0)?,
                kind: row.try_get(1)?,
                name: row.try_get(2)?,
                statement: row.try_get(3)?,
            })
        });
        Ok(Self { steps: steps.collect::<Result<_, Failure>>()? })
    }

    /// All that the rows need.
    pub async fn create_tables(&self, subscriber: &Client) -> Result<(), Failure> {
        self.run(subscriber, false).await
    }

    /// Keys, indexes, checks and foreign keys.
    pub async fn finish_tables(&self, subscriber: &Client) -> Result<(), Failure> {
        self.run(subscriber, true).await
    }

    async fn run(&self, subscriber: &Client, is_after_load: bool) -> Result<(), Failure> {
        for Step { kind, name, statement, .. } in self.steps.iter().filter(|step| step.is_after_load == is_after_load) {
            let Some(statement) = statement else {
                warn!("{kind} {name} stays behind: it needs something that is not published, or is not immutable");
                continue;
            };
            create(subscriber, kind, name, statement).await.map_err(|error| {
                let failure =
                    Failure::from(error).context(format_args!("could not create {kind} {name} on the subscriber"));
                let advice = if failure.is(&SqlState::OUT_OF_MEMORY) {
                    "Raise max_locks_per_transaction"
                } else {
                    "Functions and grants are not copied: provide what is missing, or create the table yourself,"
                };
                failure.hint(format!("Nothing was changed there. {advice} and run the agent again."))
            })?;
        }
        Ok(())
    }
}

async fn create(subscriber: &Client, kind: &str, name: &str, statement: &str) -> Result<(), tokio_postgres::Error> {
    if exists(subscriber, kind, name).await? {
        return Ok(());
    }
    if kind != "foreign key" {
        return subscriber.batch_execute(statement).await;
    }
    // A publisher that was loaded with its triggers off can hold rows that break its own foreign keys.
    match subscriber.batch_execute(&format!("SAVEPOINT validating; {statement}; RELEASE validating")).await {
        Err(error) if error.code() == Some(&SqlState::FOREIGN_KEY_VIOLATION) => {
            warn!("{kind} {name} is NOT VALID on the subscriber, since published rows violate it");
            subscriber
                .batch_execute(&format!("ROLLBACK TO validating; RELEASE validating; {statement} NOT VALID"))
                .await
        }
        outcome => outcome,
    }
}

/// What tables can share is used if it is there. IF NOT EXISTS would still ask for the right to create it.
async fn exists(subscriber: &Client, kind: &str, name: &str) -> Result<bool, tokio_postgres::Error> {
    let lookup = match kind {
        "schema" => "SELECT to_regnamespace($1) IS NOT NULL",
        "type" => "SELECT to_regtype($1) IS NOT NULL",
        "collation" => "SELECT to_regcollation($1) IS NOT NULL",
        "sequence" => "SELECT to_regclass($1) IS NOT NULL",
        _ => return Ok(false),
    };
    subscriber.query_one(lookup, &[&name]).await?.try_get(0)
}
