//! Changing tables without making the subscriber's readers queue behind us.
//!
//! Whoever waits for a strong lock makes everyone else wait too. So an attempt waits only briefly for each of its
//! locks, and is undone and repeated if one does not come.

use std::time::Duration;

use pg_cdc_protocol::documents::Definition;
use pgcdc_error::{Result, SqlState};
use serde_json::json;

use super::obstacles;
use super::replica::Replica;
use crate::connections::Connections;

const PAUSE: Duration = Duration::from_millis(200);

/// Autovacuum gives way only to one who waits long. Waiting for this lock holds up no reader or writer.
const OUST_VACUUM: &str = "
    SELECT to_json(coalesce('LOCK ' || string_agg(oid::regclass::text, ', ') || ' IN SHARE UPDATE EXCLUSIVE MODE', ''))
    FROM json_array_elements_text($1::json) name JOIN pg_class ON oid = to_regclass(name)::oid
    WHERE relkind IN ('r', 'p') AND pg_has_role(relowner, 'USAGE')";

impl Replica {
    /// Does `work` on these tables. Where all of the subscriber is ours, what is in the way of it is dropped.
    pub async fn attempt<T>(
        &mut self,
        connections: &Connections,
        tables: &[&Definition],
        work: impl AsyncFn(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let Connections { subscriber, subscription, is_waiting, .. } = connections;
        let names = json!(tables.iter().map(|table| table.destination().to_string()).collect::<Vec<_>>()).to_string();
        let lock = subscriber.read::<String>(OUST_VACUUM, &[&names]).await?;
        subscriber.run(&format!("{lock}; SAVEPOINT attempt")).await?;
        let (before, mut is_clearing) = (self.clone(), false);
        loop {
            let attempt = async {
                subscriber.run("SET LOCAL lock_timeout = '100ms'").await?;
                for table in tables.iter().filter(|_| is_clearing) {
                    obstacles::drop_around(subscriber, &self.tables, table).await?;
                }
                let outcome = work(self).await?;
                subscriber.run("SET LOCAL lock_timeout = 0; RELEASE attempt").await.map(|()| outcome)
            };
            let outcome = attempt.await;
            is_waiting.set(outcome.as_ref().is_err_and(|error| error.is(&SqlState::LOCK_NOT_AVAILABLE)));
            match outcome {
                Err(_) if is_waiting.get() => {}
                Err(error) if subscription.is_whole && !is_clearing && !error.is_transient() => is_clearing = true,
                outcome => return outcome,
            }
            subscriber.run("ROLLBACK TO attempt").await?;
            self.clone_from(&before);
            if is_waiting.get() {
                tokio::time::sleep(PAUSE).await;
            }
        }
    }
}
