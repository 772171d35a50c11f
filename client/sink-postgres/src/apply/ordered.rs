//! Ordered apply: every command as the publisher made it, in its order.
//!
//! Statements are sent without waiting for their answers, each of which must say that exactly one row was hit. Each is
//! prepared beside its first use, unless there is a pooler. A long run of inserts into one table goes as sets, or by
//! COPY, and both keep their order. A table whose owner lacks the agent's rights gets each statement through that
//! owner's `sandbox`, which COPY cannot enter.

use std::collections::VecDeque;
use std::rc::Rc;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, MaybeDone, maybe_done};
use pg_cdc_protocol::name::list;
use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{FormatError, Row, Value};
use pgcdc_connection::Session;
use pgcdc_error::{Error, Result, SqlState};
use pgcdc_sandbox::{Owner, PINNED_PATH};
use tokio_postgres::types::Type;

use super::prepared::{Prepared, Sql};
use super::properties::Properties;
use super::values::{Array, Parameter, constant, copy};
use super::{set_statements, statements};
use crate::destination::{Destination, all_inserted};

/// The most statements that may await their answer. Half are collected at a time, so that writes stay large.
const WINDOW: usize = 1024;

/// From this many inserts on, they go together.
const SET_FROM_ROWS: usize = 32;

/// The subscriber works on one statement while we encode the next.
pub const ROWS_PER_STATEMENT: usize = 1000;

/// COPY waits for the subscriber four times. In the time of one, it gains on a set what this many bytes of rows save.
const COPY_BYTES_PER_MICROSECOND: u128 = 200;

/// More is sent by COPY however far the subscriber is, since a set would hold its rows a second time.
const LARGEST_SET: u128 = 16 << 20;

/// Each pattern of unchanged large values is a statement of its own, and a wide table has many patterns.
const STATEMENTS_PER_TABLE: usize = 100;

/// Commands on their way into an open transaction. Nothing else may use the client until `finish`.
pub struct Pipeline<'a> {
    subscriber: &'a Session,
    /// The owner of the last table that something was sent to.
    role: Option<Owner>,
    /// The owners whose sandboxes are known to be there.
    provided: Vec<Owner>,
    /// Inserts that are held back to see how long their run gets.
    run: Option<(Rc<Prepared>, Vec<Row<'a>>)>,
    /// The tables that are to be pinned before the next statement.
    unpinned: Vec<Rc<Prepared>>,
    sent: VecDeque<Sent<'a>>,
    /// The updates and deletes that were sent one by one.
    pub singles: usize,
}

/// The number of rows that a statement hit.
type Answer<'a> = LocalBoxFuture<'a, Result<u64>>;

struct Sent<'a> {
    answer: MaybeDone<Answer<'a>>,
    table: Rc<Prepared>,
    /// `None` for a statement whose rows are not counted.
    command: Option<Command<'a>>,
}

impl<'a> Pipeline<'a> {
    pub fn new(subscriber: &'a Session) -> Self {
        let (role, provided, run, unpinned, sent, singles) = Default::default();
        Self { subscriber, role, provided, run, unpinned, sent, singles }
    }

    pub async fn send(&mut self, table: Rc<Prepared>, command: Command<'a>, may_copy: bool) -> Result<()> {
        check_fit(&table, command)?;
        let may_copy = may_copy && command.size() < Value::HUGE;
        match (command, &mut self.run) {
            (Command::Insert(row), Some((run_table, rows))) if may_copy && Rc::ptr_eq(run_table, &table) => {
                rows.push(row)
            }
            (Command::Insert(row), _) if may_copy && !table.destination.has_rules => {
                self.end_run().await?;
                self.run = Some((table, vec![row]));
            }
            _ => {
                self.end_run().await?;
                self.singles += 1;
                self.execute(table, command).await?;
            }
        }
        Ok(())
    }

    /// Sends a statement that must hit just so many rows.
    pub async fn send_set(&mut self, table: &Rc<Prepared>, sql: String, arrays: Vec<Array>, rows: u64) -> Result<()> {
        self.end_run().await?;
        self.become_owner(table);
        let hits = self.request_set(table, sql, arrays);
        let answer = async move {
            match hits.await? {
                hits if hits == rows => Ok(hits),
                hits => Err(Error::new(&SqlState::NO_DATA_FOUND, format!("a set hit {hits} rows, not {rows}"))),
            }
        };
        self.enqueue(answer.boxed_local(), Rc::clone(table), None);
        Ok(())
    }

    /// The row count of a statement for a set, once all that was sent is done.
    pub async fn count_set(&mut self, table: &Rc<Prepared>, sql: String, arrays: Vec<Array>) -> Result<u64> {
        self.end_run().await?;
        self.become_owner(table);
        self.collect(0).await?;
        let hits = self.request_set(table, sql, arrays);
        self.collect(0).await?;
        hits.await
    }

    /// Sends a statement whose rows are not counted.
    async fn send_text(&mut self, table: &Rc<Prepared>, sql: String) -> Result<()> {
        self.end_run().await?;
        self.become_owner(table);
        if table.destination.owner.is_trusted {
            self.enqueue_text(table, sql);
        } else {
            self.enqueue(self.request_in_sandbox(table, sql, Vec::new()), Rc::clone(table), None);
        }
        Ok(())
    }

    /// Sends a SET LOCAL, which a sandbox would take back.
    pub async fn send_setting(&mut self, table: &Rc<Prepared>, sql: String) -> Result<()> {
        self.end_run().await?;
        self.enqueue_text(table, sql);
        Ok(())
    }

    /// Has a table locked and checked before the next statement. That comes before a transaction's first change to it.
    pub fn pin(&mut self, table: &Rc<Prepared>) {
        self.unpinned.push(Rc::clone(table));
    }

    fn send_pins(&mut self) {
        let unpinned = std::mem::take(&mut self.unpinned);
        for tables in unpinned.chunk_by(|one, next| one.destination.owner == next.destination.owner) {
            self.send_check(tables, async |subscriber, tables| {
                Destination::pin(subscriber, &tables.iter().map(|table| &table.destination).collect::<Vec<_>>()).await
            });
        }
    }

    /// Has the transaction fail unless these tables still have the properties that were read.
    pub async fn confirm(&mut self, tables: &[Rc<Prepared>]) -> Result<()> {
        self.end_run().await?;
        self.send_pins();
        for tables in tables.chunk_by(|one, next| one.destination.owner == next.destination.owner) {
            self.send_check(tables, Properties::confirm);
        }
        Ok(())
    }

    /// Sends a check of one owner's tables, which runs with that owner's rights and our own `search_path`.
    fn send_check(
        &mut self,
        tables: &[Rc<Prepared>],
        check: impl AsyncFnOnce(&Session, &[Rc<Prepared>]) -> Result<()> + 'a,
    ) {
        let Some(first) = tables.first() else { return };
        self.take_role(first, &Owner { has_code: false, ..first.destination.owner.clone() });
        let (subscriber, tables) = (self.subscriber, tables.to_vec());
        self.enqueue(async move { check(subscriber, &tables).await.map(|()| 0) }.boxed_local(), Rc::clone(first), None);
    }

    /// Makes the row what the publisher made it, whatever the subscriber had. False where the command does not say
    /// enough.
    pub async fn force(&mut self, table: &Rc<Prepared>, command: Command<'a>) -> Result<bool> {
        check_fit(table, command)?;
        let has_key = table.destination.has_key;
        let new = match command {
            Command::Insert(new) => new,
            // Without a key, a row that is not found may be there with other values.
            Command::Delete(_) => return Ok(self.count_hits(table, command).await? > 0 || has_key),
            Command::Update(_, new) => {
                let is_done = self.count_hits(table, command).await? > 0;
                if is_done || !has_key || new.values().any(|value| value == Value::Unchanged) {
                    return Ok(is_done);
                }
                new
            }
        };
        if !has_key || self.count_hits(table, Command::Update(None, new)).await? == 0 {
            all_inserted(1, self.count_hits(table, Command::Insert(new)).await?)?;
        }
        Ok(true)
    }

    /// Sends a command that may find no row.
    pub async fn count_hits(&mut self, table: &Rc<Prepared>, command: Command<'a>) -> Result<u64> {
        self.end_run().await?;
        self.become_owner(table);
        self.collect(0).await?;
        let hits = self.request_row(table, command).await?;
        self.collect(0).await?;
        let hits = hits.await;
        hits.map_err(|error| table.destination.blame(error, Some(statements::identifying_row(command))))
    }

    /// Deletes the rows of a partition that the publisher no longer has.
    pub async fn remove(&mut self, table: &Rc<Prepared>, condition: &str) -> Result<()> {
        self.send_setting(table, "SET LOCAL enable_seqscan = on".into()).await?;
        let Destination { rows, share, .. } = &table.destination;
        let share = share.as_deref().unwrap_or("true");
        self.send_text(table, format!("DELETE FROM {rows} WHERE ({condition}) AND {share}")).await?;
        self.send_setting(table, "SET LOCAL enable_seqscan = off".into()).await
    }

    /// One statement, since foreign keys may join the tables; and no CASCADE, since only the publisher's count.
    pub async fn truncate(&mut self, tables: &[Rc<Prepared>], is_referred_to: bool) -> Result<()> {
        let Some(first) = tables.first() else { return Ok(()) };
        if first.destination.share.is_some() {
            for table in tables {
                self.remove(table, "true").await?;
            }
            return Ok(());
        } else if !is_referred_to && tables.iter().all(|table| table.destination.owner == first.destination.owner) {
            let names = list(tables.iter().map(|table| &table.destination.rows));
            return self.send_text(first, format!("TRUNCATE {names}")).await;
        }
        // No one owner may truncate them all, or an article that keeps its rows for now refers to one.
        // A replica's DELETE is not held to foreign keys.
        for table in tables {
            self.send_text(table, format!("DELETE FROM {}", table.destination.rows)).await?;
        }
        Ok(())
    }

    /// Sends what is held back, and checks every answer.
    pub async fn finish(&mut self) -> Result<()> {
        self.end_run().await?;
        self.send_pins();
        self.collect(0).await?;
        self.pin_path().await?;
        // The caller may change the role, roll back, or get another backend.
        self.role = None;
        self.provided.clear();
        Ok(())
    }

    /// The connection, for a statement with the agent's own rights, once all that was sent is done.
    pub async fn as_agent(&mut self) -> Result<&'a Session> {
        self.finish().await?;
        self.subscriber.run("SET LOCAL ROLE NONE").await.map(|()| self.subscriber)
    }

    async fn end_run(&mut self) -> Result<()> {
        let Some((table, rows)) = self.run.take() else { return Ok(()) };
        let Destination { owner, columns, .. } = &table.destination;
        let (count, bytes) = (rows.len(), rows.iter().map(Row::size).sum::<usize>() as u128);
        let worth_copying = (self.subscriber.round_trip().as_micros() * COPY_BYTES_PER_MICROSECOND).min(LARGEST_SET);
        if owner.is_trusted && count >= SET_FROM_ROWS && bytes >= worth_copying && !columns.is_empty() {
            self.become_owner(&table);
            self.collect(0).await?;
            let copied = copy(self.subscriber, &table.destination, &rows).await.map_err(Error::from);
            let checked = copied.and_then(|inserted| all_inserted(count as u64, inserted));
            return checked.map(drop).map_err(|error| table.destination.blame(error, None));
        } else if count < SET_FROM_ROWS || columns.is_empty() || columns.iter().any(|column| column.is_nameless) {
            for row in rows {
                self.execute(Rc::clone(&table), Command::Insert(row)).await?;
            }
            return Ok(());
        }
        self.become_owner(&table);
        for rows in rows.chunks(ROWS_PER_STATEMENT) {
            let (sent, arrays) = (rows.len() as u64, Array::columns(rows.iter().map(|row| row.values().collect())));
            let inserted = self.request_set(&table, set_statements::insert(&table.destination), arrays);
            self.enqueue(async move { all_inserted(sent, inserted.await?) }.boxed_local(), Rc::clone(&table), None);
        }
        Ok(())
    }

    async fn execute(&mut self, table: Rc<Prepared>, command: Command<'a>) -> Result<()> {
        self.become_owner(&table);
        let answer = self.request_row(&table, command).await?;
        self.enqueue(answer, table, Some(command));
        if self.sent.len() >= WINDOW {
            self.collect(WINDOW / 2).await?;
        }
        Ok(())
    }

    async fn request_row(&mut self, table: &Rc<Prepared>, command: Command<'a>) -> Result<Answer<'a>> {
        let (shape, values) = statements::plan(&table.destination, command);
        if table.destination.owner.is_trusted {
            let sql = Sql::Row(shape);
            if !table.destination.has_known_types {
                self.prepare_alone(table, &sql).await?;
            }
            return Ok(self.request(table, sql, values.into_iter().map(Parameter::One).collect()));
        }
        let constants = values.into_iter().map(constant).collect::<Result<Vec<_>, _>>();
        let constants =
            constants.map_err(|error| table.destination.blame(error, Some(statements::identifying_row(command))))?;
        let sql = shape.sql(&table.destination, &|number| constants[number - 1].clone());
        Ok(self.request_in_sandbox(table, sql, Vec::new()))
    }

    fn request_set(&mut self, table: &Rc<Prepared>, sql: String, arrays: Vec<Array>) -> Answer<'a> {
        if table.destination.owner.is_trusted {
            return self.request(table, Sql::Set(sql), arrays.into_iter().map(Parameter::Many).collect());
        }
        self.request_in_sandbox(table, sql, arrays)
    }

    fn request_in_sandbox(&self, table: &Prepared, sql: String, arrays: Vec<Array>) -> Answer<'a> {
        let (subscriber, call) = (self.subscriber, table.destination.owner.call("$1", "$2"));
        Box::pin(async move {
            let sent = Parameter::Stacked(arrays);
            let row = subscriber.query_typed_one(&call, &[(&sql, Type::TEXT), (&sent, Type::VARCHAR_ARRAY)]).await?;
            Ok(row.try_get::<_, i64>(0)?.unsigned_abs())
        })
    }

    /// The statement is sent when its answer is first polled.
    fn request(&mut self, table: &Rc<Prepared>, sql: Sql, values: Vec<Parameter<'a>>) -> Answer<'a> {
        let (subscriber, known) = (self.subscriber, table.statements.borrow().get(&sql).cloned());
        match known {
            _ if subscriber.is_pooled() => {}
            Some(Some(statement)) => {
                return Box::pin(async move { Ok(subscriber.execute_raw(&statement, values).await?) });
            }
            None if table.destination.has_known_types || matches!(sql, Sql::Set(_)) => self.prepare(table, sql.clone()),
            _ => {}
        }
        let text = sql.text(&table.destination);
        Box::pin(async move {
            let values: Vec<_> = values.iter().map(|value| (value as _, Type::UNKNOWN)).collect();
            Ok(subscriber.execute_typed(&text, &values).await?)
        })
    }

    /// For a statement whose parameters' types must be looked up, which takes round trips with nothing in between.
    async fn prepare_alone(&mut self, table: &Rc<Prepared>, sql: &Sql) -> Result<()> {
        let is_near = self.subscriber.is_near() && !self.subscriber.is_pooled();
        if is_near && !table.statements.borrow().contains_key(sql) {
            self.collect(0).await?;
            self.prepare(table, sql.clone());
            self.collect(0).await?;
        }
        Ok(())
    }

    fn prepare(&mut self, table: &Rc<Prepared>, sql: Sql) {
        let mut statements = table.statements.borrow_mut();
        if statements.len() >= STATEMENTS_PER_TABLE {
            statements.clear();
        }
        statements.insert(sql.clone(), None);
        // The answer may be there at the first poll.
        drop(statements);
        let (subscriber, prepared) = (self.subscriber, Rc::clone(table));
        let answer = async move {
            let statement = subscriber.prepare(&sql.text(&prepared.destination)).await?;
            prepared.statements.borrow_mut().insert(sql, Some(statement));
            Ok(0)
        };
        self.enqueue(answer.boxed_local(), Rc::clone(table), None);
    }

    fn become_owner(&mut self, table: &Rc<Prepared>) {
        self.send_pins();
        self.take_role(table, &table.destination.owner);
    }

    /// Takes back the `search_path` of a table's code, once all that was sent is done.
    async fn pin_path(&mut self) -> Result<()> {
        if self.role.take_if(|owner| owner.has_code).is_some() {
            self.collect(0).await?;
            self.subscriber.run(PINNED_PATH).await?;
        }
        Ok(())
    }

    fn take_role(&mut self, table: &Rc<Prepared>, owner: &Owner) {
        if self.role.as_ref().is_some_and(|role| role == owner && role.has_code == owner.has_code) {
            return;
        }
        if owner.has_code || !owner.is_trusted {
            self.subscriber.unpin();
        }
        if self.role.replace(owner.clone()).is_some_and(|former| former.has_code) {
            self.enqueue_text(table, PINNED_PATH.into());
        }
        self.enqueue_text(table, if owner.is_trusted { owner.set_role() } else { "SET LOCAL ROLE NONE".into() });
        if !owner.is_trusted && !self.provided.contains(owner) {
            self.provided.push(owner.clone());
            self.enqueue_text(table, owner.provision());
        }
    }

    fn enqueue_text(&mut self, table: &Rc<Prepared>, sql: String) {
        let subscriber = self.subscriber;
        self.enqueue(async move { subscriber.run(&sql).await.map(|()| 0) }.boxed_local(), Rc::clone(table), None);
    }

    /// A request is written when its future is first polled, so that is done here, in order.
    fn enqueue(&mut self, answer: Answer<'a>, table: Rc<Prepared>, command: Option<Command<'a>>) {
        let mut answer = maybe_done(answer);
        (&mut answer).now_or_never();
        self.sent.push_back(Sent { answer, table, command });
    }

    /// Checks answers, oldest first, until no more than `outstanding` are left.
    async fn collect(&mut self, outstanding: usize) -> Result<()> {
        while self.sent.len() > outstanding
            && let Some(Sent { mut answer, table, command }) = self.sent.pop_front()
        {
            (&mut answer).await;
            let checked = match (std::pin::Pin::new(&mut answer).take_output(), command) {
                (Some(Err(error)), _) => Err(error),
                (Some(Ok(rows)), Some(command)) => hit_one_row(command, rows),
                _ => Ok(()),
            };
            checked.map_err(|error| table.destination.blame(error, command.map(statements::identifying_row)))?;
        }
        Ok(())
    }
}

pub fn check_fit(table: &Prepared, command: Command) -> Result<(), FormatError> {
    let misfit = || FormatError::Malformed("a row does not match its table's description".into());
    statements::fits(&table.destination, command).then_some(()).ok_or_else(misfit)
}

fn hit_one_row(command: Command, rows: u64) -> Result<()> {
    let missing = |verb| Error::new(&SqlState::NO_DATA_FOUND, format!("the row to {verb} is not on the subscriber"));
    match (command, rows) {
        (_, 1) => Ok(()),
        (Command::Insert(_), _) => all_inserted(1, rows).map(drop),
        (Command::Update(..), 0) => Err(missing("update")),
        (Command::Delete(_), 0) => Err(missing("delete")),
        _ => Err(Error::new(&SqlState::TOO_MANY_ROWS, format!("{rows} rows on the subscriber have the same key"))),
    }
}
