//! The ways to replicate, each as a subscription that can be held back and let go.

use anyhow::Result;
use pg_cdc_tests::{Agent, Database, Server, has_library, wait_within};

use crate::memory::Peaks;
use crate::{PATIENCE, tuned};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contender {
    BuiltIn,
    Pglogical,
    /// Held back at the log reader.
    Ours,
    /// Held back at the agent, so that its changes are queued once `Ours` has run.
    OursQueued,
}

/// A contender's subscriptions. Each is named after its database.
pub struct Feed<'s> {
    pub contender: Contender,
    pub publisher: Database<'s>,
    pub subscribers: Vec<Database<'s>>,
    pub agent: Option<Agent>,
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Self::BuiltIn => "CREATE SUBSCRIPTION",
            Self::Pglogical => "pglogical",
            Self::Ours => "pg_cdc",
            Self::OursQueued => "pg_cdc, already in the queue",
        }
    }

    pub fn is_installed(self) -> bool {
        self != Self::Pglogical || has_library("pglogical")
    }

    /// A publisher's server and a subscriber's, for all that are installed.
    pub fn servers() -> Result<[Server; 2]> {
        if !Self::Pglogical.is_installed() {
            return crate::servers();
        }
        Ok([Self::publishing_server()?, tuned().without_pg_cdc().set("shared_preload_libraries", "pglogical").start()?])
    }

    /// One that both we and pglogical can read.
    pub fn publishing_server() -> Result<Server> {
        let server = tuned().set("shared_preload_libraries", "pg_cdc, pglogical").start()?;
        let postgres = server.database("postgres");
        if postgres.value("SELECT current_setting('output_plugin_libraries', true) IS NOT NULL")? == "t" {
            postgres.run("ALTER SYSTEM SET output_plugin_libraries = pgoutput, pglogical_output")?;
            postgres.run("SELECT pg_reload_conf()")?;
        }
        Ok(server)
    }

    /// Starts a feed of all the publisher's tables to subscribers that have the same rows.
    pub fn feed<'s>(self, publisher: &Database<'s>, subscribers: Vec<Database<'s>>) -> Result<Feed<'s>> {
        let source = publisher.address();
        match self {
            Self::BuiltIn => publisher.run("CREATE PUBLICATION built_in FOR TABLES IN SCHEMA public")?,
            Self::Pglogical => publisher.run(&format!(
                "CREATE EXTENSION pglogical; SELECT pglogical.create_node('publisher', $${source}$$);
                 SELECT pglogical.replication_set_add_all_tables('default', '{{public}}')"
            ))?,
            Self::Ours => {
                publisher.enable()?;
                publisher.run("CALL cdc.create_publication('p', schemas => '{public}')")?;
            }
            Self::OursQueued => {}
        }
        for subscriber in &subscribers {
            let (name, address) = (subscriber.name(), subscriber.conninfo());
            match self {
                Self::BuiltIn => subscriber.run(&format!(
                    "CREATE SUBSCRIPTION {name} CONNECTION $${source}$$ PUBLICATION built_in WITH (copy_data = false)"
                ))?,
                Self::Pglogical => {
                    subscriber.run(&format!(
                        "CREATE EXTENSION pglogical; SELECT pglogical.create_node('{name}', $${address}$$)"
                    ))?;
                    subscriber.run(&format!(
                        "SELECT pglogical.create_subscription('{name}', $${source}$$, synchronize_data => false)"
                    ))?;
                    subscriber.wait_until("SELECT status = 'replicating' FROM pglogical.show_subscription_status()")?;
                }
                Self::Ours | Self::OursQueued => {
                    publisher.run(&format!(
                        "CALL cdc.create_subscription('{name}', 'p', $${address}$$, snapshot => false)"
                    ))?;
                }
            }
        }
        let agent = (self == Self::Ours).then(|| Agent::start(publisher, &[])).transpose()?;
        let feed = Feed { contender: self, publisher: publisher.clone(), subscribers, agent };
        feed.wait_for(&mark(publisher)?, &mut Peaks::default()).map(|()| feed)
    }
}

/// Every database of a feed needs this.
pub const MARKS: &str = "CREATE TABLE marks (id serial PRIMARY KEY)";

/// Commits a row by which to tell that a subscriber has all before it.
pub fn mark(publisher: &Database) -> Result<String> {
    publisher.value("INSERT INTO marks DEFAULT VALUES RETURNING id")
}

impl Feed<'_> {
    pub fn pause(&self) -> Result<()> {
        match self.contender {
            Contender::BuiltIn => self.each("ALTER SUBSCRIPTION {} DISABLE")?,
            Contender::Pglogical => self.each("SELECT pglogical.alter_subscription_disable('{}', true)")?,
            Contender::Ours => return self.publisher.run("CALL cdc.pause_capture()"),
            Contender::OursQueued => return self.each("CALL cdc.pause_subscription('{}')"),
        }
        self.wait_for_senders()
    }

    pub fn resume(&self) -> Result<()> {
        match self.contender {
            Contender::BuiltIn => self.each("ALTER SUBSCRIPTION {} ENABLE"),
            Contender::Pglogical => self.each("SELECT pglogical.alter_subscription_enable('{}', true)"),
            Contender::Ours => self.publisher.distributor().run("CALL cdc.resume_capture()"),
            Contender::OursQueued => self.each("CALL cdc.resume_subscription('{}')"),
        }
    }

    /// Leaves nothing at work that would slow another contender.
    pub fn end(&self) -> Result<()> {
        match self.contender {
            Contender::BuiltIn => self.each("DROP SUBSCRIPTION {}"),
            Contender::Pglogical => self.each("SELECT pglogical.drop_subscription('{}')"),
            Contender::Ours | Contender::OursQueued => self.each("CALL cdc.pause_subscription('{}')"),
        }
    }

    pub fn wait_for(&self, mark: &str, peaks: &mut Peaks) -> Result<()> {
        let mut distributor = self.agent.as_ref().map(|_| self.publisher.distributor().session()).transpose()?;
        self.subscribers.iter().try_for_each(|subscriber| {
            let mut session = subscriber.session()?;
            wait_within(PATIENCE, self.contender.name(), || {
                if let Some(distributor) = &mut distributor {
                    peaks.sample(distributor, self.agent.as_ref())?;
                    self.publisher.with_log_reader(|reader| peaks.sample_program("pgcdc log-reader", reader.pid()));
                }
                Ok(!session.rows(&format!("SELECT id FROM marks WHERE id = {mark}"))?.is_empty())
            })
        })
    }

    fn wait_for_senders(&self) -> Result<()> {
        let names: Vec<_> = self.subscribers.iter().map(Database::name).collect();
        let names = names.join(",");
        self.publisher.wait_until(&format!(
            "SELECT NOT EXISTS (SELECT FROM pg_stat_replication WHERE application_name = ANY ('{{{names}}}'))"
        ))
    }

    /// Runs a statement for each subscription, in the database that steers it.
    fn each(&self, template: &str) -> Result<()> {
        self.subscribers.iter().try_for_each(|subscriber| {
            let is_ours = matches!(self.contender, Contender::Ours | Contender::OursQueued);
            if is_ours { &self.publisher } else { subscriber }.run(&template.replace("{}", subscriber.name()))
        })
    }
}
