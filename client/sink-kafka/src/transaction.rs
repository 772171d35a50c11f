//! A subscription's turn at Kafka, and its transactions there.
//!
//! An agent that starts takes the turn at once, which fences any other. One that has been fenced waits until the state's
//! topic is still. Otherwise two would fence each other for ever, and neither would finish a snapshot.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pg_cdc_fail_points::Point;
use pgcdc_delivery::{Position, overtaken};
use pgcdc_error::{Error, Result, SqlState};
use tracing::info;

use crate::cluster::Cluster;
use crate::producer::{Message, Producer};
use crate::settings::Settings;
use crate::state::{HEARTBEAT, Place, State};

/// So often a transaction writes to the state's topic, and so long another agent waits for that.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const STILLNESS: Duration = Duration::from_secs(4);

/// What outlasts one attempt at a delivery.
#[derive(Default)]
pub struct Turn {
    is_lost: Cell<bool>,
    /// It has a transaction open.
    busy: RefCell<Option<Producer>>,
}

impl Turn {
    pub async fn abort(&self) {
        let Some(producer) = self.busy.take() else { return };
        producer.abandon().await;
    }

    /// Shows other agents that a transaction is open, also while that has nothing to send.
    pub async fn beat(self: Rc<Self>, topic: String) -> Infallible {
        loop {
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
            self.busy.borrow().iter().for_each(|producer| producer.offer(heartbeat(&topic)));
        }
    }
}

fn heartbeat(topic: &str) -> Message<'_> {
    Message { topic, partition: Some(0), key: Some(HEARTBEAT), value: Some(b"{}"), header: None }
}

pub struct Transactions {
    pub settings: Arc<Settings>,
    pub cluster: Cluster,
    /// With the changes of the open transaction.
    pub state: State,
    pub turn: Rc<Turn>,
    /// The last change that has been sent.
    pub last_sent: Option<Place>,
    /// While it has the turn.
    producer: Option<Producer>,
    begun_at: Instant,
}

impl Transactions {
    pub fn new(settings: Settings, turn: Rc<Turn>) -> Result<Self> {
        let settings = Arc::new(settings);
        let (cluster, state) = (Cluster::new(Arc::clone(&settings))?, State::default());
        Ok(Self { settings, cluster, state, turn, last_sent: None, producer: None, begun_at: Instant::now() })
    }

    /// Reads the state, unless nobody else can have changed it. True if it has changed.
    pub async fn refresh(&mut self) -> Result<bool> {
        if self.producer.is_some() {
            return Ok(false);
        }
        let number = self.state.head.number;
        self.state = State::read(&self.cluster, self.settings.state_topic()).await?;
        Ok(self.state.head.number != number)
    }

    async fn take_turn(&mut self) -> Result<Producer> {
        let topic = self.settings.state_topic();
        self.cluster.ensure(&[&topic]).await?;
        let mut last_seen = None;
        while self.turn.is_lost.get() {
            let offset = Some(self.cluster.end_offset(topic.clone()).await?);
            if self.refresh().await? {
                tokio::time::sleep(HEARTBEAT_INTERVAL).await;
                return Err(Error::restart("another agent is delivering"));
            } else if std::mem::replace(&mut last_seen, offset) == offset {
                info!("no other agent is delivering, so this one goes on");
                self.turn.is_lost.set(false);
            } else {
                tokio::time::sleep(STILLNESS).await;
            }
        }
        let producer = Producer::start(&self.settings).await?;
        if self.refresh().await? { Err(Error::restart("another agent was quicker")) } else { Ok(producer) }
    }

    /// It fails if the state is no longer as it was read.
    pub async fn begin(&mut self) -> Result<()> {
        if self.producer.is_none() {
            self.producer = Some(self.take_turn().await?);
        }
        self.noting(self.producer()?.begin())?;
        self.turn.busy.replace(self.producer.clone());
        self.begun_at = Instant::now();
        Ok(())
    }

    fn producer(&self) -> Result<&Producer> {
        self.producer.as_ref().ok_or_else(overtaken)
    }

    fn noting<T>(&self, outcome: Result<T>) -> Result<T> {
        let is_fenced = outcome.as_ref().is_err_and(|error| error.is(&SqlState::T_R_SERIALIZATION_FAILURE));
        self.turn.is_lost.set(is_fenced);
        outcome
    }

    pub async fn send(&self, message: Message<'_>) -> Result<()> {
        self.noting(self.producer()?.send(message).await)
    }

    /// Returns once the brokers have taken all that was sent.
    pub async fn drain(&self) -> Result<()> {
        self.noting(self.producer()?.drain_to(0).await)
    }

    /// Fails if another agent has taken the turn, which a producer learns only by sending.
    pub async fn confirm_turn(&self) -> Result<()> {
        self.send(heartbeat(&self.settings.state_topic())).await?;
        self.drain().await
    }

    /// Commits what has been sent, if the transaction has run long, and begins the next.
    pub async fn commit_if_overdue(&mut self) -> Result<()> {
        if self.begun_at.elapsed() < self.settings.longest_transaction {
            return Ok(());
        }
        self.state.head.sent = self.state.head.sent.max(self.last_sent);
        self.commit(None).await?;
        Point::CommittedEarly.pass();
        self.begin().await
    }

    /// Without a `position` it is an early commit.
    pub async fn commit(&mut self, position: Option<&Position>) -> Result<()> {
        let topic = &self.settings.state_topic();
        for (key, value) in self.state.commit(position)? {
            let (key, value) = (Some(key.as_bytes()), value.as_deref());
            self.send(Message { topic, partition: Some(0), key, value, header: None }).await?;
        }
        self.noting(self.producer()?.commit().await)?;
        self.turn.busy.take();
        Ok(())
    }
}
