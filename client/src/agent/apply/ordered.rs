//! Ordered apply: every command as the publisher made it, in its order.
//!
//! Statements are prepared once and sent without waiting for their answers, each of which must say that
//! exactly one row was hit. Behind a pooler none is prepared. A long run of inserts into one table goes by COPY, which keeps their order.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::error::Error;
use std::pin::pin;
use std::rc::Rc;

use bytes::{BufMut, BytesMut};
use futures_util::future::{LocalBoxFuture, MaybeDone, maybe_done};
use futures_util::{FutureExt, SinkExt};
use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{FormatError, Row, Value};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{Client, Statement};

use super::statements::{self, Shape};
use crate::Failure;
use crate::agent::destination::{Destination, all_inserted};
use crate::name::{Quoted, list};
use crate::session::Session;

/// The most statements that may await their answer. Half are collected at a time, so that writes stay large.
const WINDOW: usize = 1024;

/// From this many inserts on, COPY is worth its two round trips.
const COPY_FROM_ROWS: usize = 32;

/// COPY data is sent in pieces of about this size, so that the subscriber starts while we encode.
const COPY_CHUNK: usize = 64 << 10;

/// Each pattern of unchanged large values is a statement of its own, and a wide table has many patterns.
const STATEMENTS_PER_TABLE: usize = 100;

/// A destination, and the statements that the subscriber has prepared for it.
pub struct Prepared {
    pub destination: Destination,
    statements: RefCell<HashMap<Shape, Statement>>,
}

impl Prepared {
    pub fn new(destination: Destination) -> Self {
        Self { destination, statements: RefCell::default() }
    }
}

/// Commands on their way into an open transaction. Nothing else may use the client until `finish`.
pub struct Pipeline<'a> {
    subscriber: &'a Session,
    role: Option<Quoted>,
    /// Inserts that are held back to see how long their run gets.
    run: Option<(Rc<Prepared>, Vec<Row<'a>>)>,
    sent: VecDeque<Sent<'a>>,
}

/// The number of rows that a statement hit.
type Answer<'a> = LocalBoxFuture<'a, Result<u64, Failure>>;

struct Sent<'a> {
    answer: MaybeDone<Answer<'a>>,
    table: Rc<Prepared>,
    /// `None` for a statement whose rows are not counted.
    command: Option<Command<'a>>,
}

impl<'a> Pipeline<'a> {
    pub fn new(subscriber: &'a Session) -> Self {
        Self { subscriber, role: None, run: None, sent: VecDeque::new() }
    }

    pub async fn send(&mut self, table: Rc<Prepared>, command: Command<'a>, may_copy: bool) -> Result<(), Failure> {
        check_fit(&table, command)?;
        match (command, &mut self.run) {
            (Command::Insert(row), Some((run_table, rows))) if Rc::ptr_eq(run_table, &table) => rows.push(row),
            (Command::Insert(row), _) if may_copy => {
                self.end_run().await?;
                self.run = Some((table, vec![row]));
            }
            _ => {
                self.end_run().await?;
                self.execute(table, command).await?;
            }
        }
        Ok(())
    }

    /// Comes before a transaction's first change to a table.
    pub async fn pin(&mut self, table: &Rc<Prepared>) -> Result<(), Failure> {
        self.end_run().await?;
        self.become_owner(table);
        let (subscriber, sql) = (self.subscriber, table.destination.pin());
        let answer = async move {
            match subscriber.run(&sql).await {
                Err(failure) if failure.is(&SqlState::DIVISION_BY_ZERO) => {
                    Err(Failure::again("it was altered on the subscriber"))
                }
                outcome => outcome.map(|()| 0),
            }
        };
        self.enqueue(answer.boxed_local(), Rc::clone(table), None);
        Ok(())
    }

    /// Makes the row what the publisher made it, whatever the subscriber had. False where the command does not say enough.
    pub async fn force(&mut self, table: &Rc<Prepared>, command: Command<'a>) -> Result<bool, Failure> {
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

    async fn count_hits(&mut self, table: &Rc<Prepared>, command: Command<'a>) -> Result<u64, Failure> {
        self.end_run().await?;
        self.become_owner(table);
        self.collect(0).await?;
        let hits = self.request(table, command).await?.await;
        hits.map_err(|failure| table.destination.blame(failure, Some(statements::identifying_row(command))))
    }

    /// Deletes the rows of a partition that the publisher no longer has.
    pub async fn remove(&mut self, table: &Rc<Prepared>, condition: &str) -> Result<(), Failure> {
        self.end_run().await?;
        self.become_owner(table);
        let delete = format!("DELETE FROM {} WHERE {condition}", table.destination.rows);
        self.enqueue_text(table, format!("SET LOCAL enable_seqscan = on; {delete}; SET LOCAL enable_seqscan = off"));
        Ok(())
    }

    /// One statement, since foreign keys may join the tables; and no CASCADE, since only the publisher's count.
    pub async fn truncate(&mut self, tables: &[Rc<Prepared>], is_referred_to: bool) -> Result<(), Failure> {
        let Some(first) = tables.first() else { return Ok(()) };
        self.end_run().await?;
        if !is_referred_to && tables.iter().all(|table| table.destination.owner == first.destination.owner) {
            let names = list(tables.iter().map(|table| &table.destination.rows));
            self.become_owner(first);
            self.enqueue_text(first, format!("TRUNCATE {names}"));
            return Ok(());
        }
        // No one owner may truncate them all, or an article that keeps its rows for now refers to one.
        // A replica's DELETE is not held to foreign keys.
        for table in tables {
            self.become_owner(table);
            self.enqueue_text(table, format!("DELETE FROM {}", table.destination.rows));
        }
        Ok(())
    }

    /// Sends what is held back, and checks every answer.
    pub async fn finish(&mut self) -> Result<(), Failure> {
        self.end_run().await?;
        self.collect(0).await
    }

    async fn end_run(&mut self) -> Result<(), Failure> {
        let Some((table, rows)) = self.run.take() else { return Ok(()) };
        if rows.len() >= COPY_FROM_ROWS {
            self.become_owner(&table);
            self.collect(0).await?;
            let copied = copy(self.subscriber, &table.destination, &rows).await.map_err(Failure::from);
            let checked = copied.and_then(|inserted| all_inserted(rows.len() as u64, inserted));
            return checked.map(drop).map_err(|failure| table.destination.blame(failure, None));
        }
        for row in rows {
            self.execute(Rc::clone(&table), Command::Insert(row)).await?;
        }
        Ok(())
    }

    async fn execute(&mut self, table: Rc<Prepared>, command: Command<'a>) -> Result<(), Failure> {
        self.become_owner(&table);
        let answer = self.request(&table, command).await?;
        self.enqueue(answer, table, Some(command));
        if self.sent.len() >= WINDOW {
            self.collect(WINDOW / 2).await?;
        }
        Ok(())
    }

    /// A command's statement, which is sent when this is first polled.
    async fn request(&mut self, table: &Prepared, command: Command<'a>) -> Result<Answer<'a>, Failure> {
        let subscriber = self.subscriber;
        let (shape, values) = statements::plan(&table.destination, command);
        if subscriber.is_pooled() {
            let sql = shape.sql(&table.destination);
            return Ok(Box::pin(async move {
                let values: Vec<_> = values.into_iter().map(Parameter).collect();
                let values: Vec<_> = values.iter().map(|value| (value as _, Type::UNKNOWN)).collect();
                Ok(subscriber.execute_typed(&sql, &values).await?)
            }));
        }
        let known = table.statements.borrow().get(&shape).cloned();
        let statement = match known {
            Some(statement) => statement,
            None => self.prepare(table, shape).await?,
        };
        Ok(Box::pin(async move { Ok(subscriber.execute_raw(&statement, values.into_iter().map(Parameter)).await?) }))
    }

    async fn prepare(&mut self, table: &Prepared, shape: Shape) -> Result<Statement, Failure> {
        self.collect(0).await?;
        let statement = self.subscriber.prepare(&shape.sql(&table.destination)).await;
        let statement = statement.map_err(|error| table.destination.blame(error.into(), None))?;
        let mut statements = table.statements.borrow_mut();
        if statements.len() >= STATEMENTS_PER_TABLE {
            statements.clear();
        }
        statements.insert(shape, statement.clone());
        Ok(statement)
    }

    fn become_owner(&mut self, table: &Rc<Prepared>) {
        if self.role.as_ref() != Some(&table.destination.owner) {
            self.role = Some(table.destination.owner.clone());
            self.enqueue_text(table, table.destination.become_owner());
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
    async fn collect(&mut self, outstanding: usize) -> Result<(), Failure> {
        while self.sent.len() > outstanding
            && let Some(Sent { mut answer, table, command }) = self.sent.pop_front()
        {
            (&mut answer).await;
            let checked = match (std::pin::Pin::new(&mut answer).take_output(), command) {
                (Some(Err(failure)), _) => Err(failure),
                (Some(Ok(rows)), Some(command)) => hit_one_row(command, rows),
                _ => Ok(()),
            };
            checked.map_err(|failure| table.destination.blame(failure, command.map(statements::identifying_row)))?;
        }
        Ok(())
    }
}

fn check_fit(table: &Prepared, command: Command) -> Result<(), FormatError> {
    let misfit = || FormatError::Malformed("a row does not match its table's description".into());
    statements::fits(&table.destination, command).then_some(()).ok_or_else(misfit)
}

fn hit_one_row(command: Command, rows: u64) -> Result<(), Failure> {
    let missing = |verb| Failure::new(&SqlState::NO_DATA_FOUND, format!("the row to {verb} is not on the subscriber"));
    match (command, rows) {
        (_, 1) => Ok(()),
        (Command::Insert(_), _) => all_inserted(1, rows).map(drop),
        (Command::Update(..), 0) => Err(missing("update")),
        (Command::Delete(_), 0) => Err(missing("delete")),
        _ => Err(Failure::new(&SqlState::TOO_MANY_ROWS, format!("{rows} rows on the subscriber have the same key"))),
    }
}

async fn copy(subscriber: &Client, destination: &Destination, rows: &[Row<'_>]) -> Result<u64, tokio_postgres::Error> {
    let columns = list(destination.columns.iter().map(|column| &column.name));
    let mut sink = pin!(subscriber.copy_in(&format!("COPY {} ({columns}) FROM STDIN", destination.name)).await?);
    let mut data = BytesMut::new();
    for row in rows {
        for (index, value) in row.values().enumerate() {
            put_copy_value(&mut data, value);
            data.put_u8(if index + 1 == row.width() { b'\n' } else { b'\t' });
        }
        if data.len() >= COPY_CHUNK {
            sink.send(data.split().freeze()).await?;
        }
    }
    sink.send(data.freeze()).await?;
    sink.finish().await
}

/// COPY's text format.
fn put_copy_value(data: &mut BytesMut, value: Value) {
    let Value::Text(mut text) = value else { return data.put_slice(b"\\N") };
    while let Some(special) = text.iter().position(|byte| matches!(byte, b'\\' | b'\t' | b'\n' | b'\r')) {
        data.put_slice(&text[..special]);
        data.put_slice(match text[special] {
            b'\t' => b"\\t",
            b'\n' => b"\\n",
            b'\r' => b"\\r",
            _ => b"\\\\",
        });
        text = &text[special + 1..];
    }
    data.put_slice(text);
}

/// A value that goes to the subscriber as text, for its own input function to read.
#[derive(Debug)]
struct Parameter<'a>(Value<'a>);

impl ToSql for Parameter<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        let Value::Text(text) = self.0 else { return Ok(IsNull::Yes) };
        out.put_slice(text);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}
