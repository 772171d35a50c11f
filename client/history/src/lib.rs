//! `pgcdc changes`: history in a terminal, or for a script.

#![forbid(unsafe_code)]

mod printer;

use std::time::Duration;

use pg_cdc_protocol::Lsn;
use pgcdc_connection::Target;
use pgcdc_distributor::{Distributor, Range};
use pgcdc_error::Result;
use pgcdc_error::retry::despite_outages;
use tracing::warn;

use self::printer::Printer;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// What to print, and how.
pub struct Options {
    /// Only this table's changes.
    pub table: Option<String>,
    /// An LSN, a time, or how long ago.
    pub since: Option<String>,
    /// Whose windows to print and acknowledge, in place of the two above.
    pub consumer: Option<String>,
    /// Go on with what comes later, and outlive a restart of the server.
    pub follow: bool,
    /// JSON Lines.
    pub json: bool,
}

/// Returns when all is printed, or nobody reads any more.
pub async fn run(target: &Target, options: Options) -> Result<()> {
    let connect = async || Distributor::connect(target).await;
    let first = connect().await?;
    let mut reader = Reader { range: range(&first, &options).await?, printer: Printer::new(options.json), options };
    first.await_history().await?;
    let outcome = match reader.options.follow {
        true => {
            first.close().await;
            despite_outages(connect, async |distributor| reader.follow(&distributor).await).await
        }
        false => reader.catch_up(&first, &mut None).await,
    };
    // A consumer has not acknowledged its last window then, which its caller must know.
    if reader.printer.is_closed && reader.options.consumer.is_none() { Ok(()) } else { outcome }
}

async fn range(distributor: &Distributor, Options { table, since, .. }: &Options) -> Result<Range> {
    let mut range = Range::default();
    if let Some(table) = table {
        range.instances = Some(distributor.instances_of(table).await?);
    }
    match since.as_deref().map(|since| (since, since.parse::<Lsn>())) {
        None => {}
        Some((_, Ok(lsn))) => range.from_lsn = Some(lsn),
        Some((time, _)) => range.since = Some(distributor.moment(time).await?),
    }
    Ok(range)
}

struct Reader {
    options: Options,
    /// What is yet to be printed, unless there is a consumer.
    range: Range,
    printer: Printer,
}

impl Reader {
    async fn follow(&mut self, distributor: &Distributor) -> Result<()> {
        let mut seen = None;
        loop {
            self.catch_up(distributor, &mut seen).await?;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Prints all that is captured. `seen` is the end of history and the state of capture at the last call.
    async fn catch_up(&mut self, distributor: &Distributor, seen: &mut Option<(Lsn, String)>) -> Result<()> {
        let (end, state) = distributor.captured().await?;
        let (former_end, former_state) = seen.replace((end, state.clone())).unzip();
        if !matches!(&state[..], "running" | "starting" | "standby") && former_state.as_ref() != Some(&state) {
            warn!("capture is not running, so history ends at {end}: its state is \"{state}\"");
        }
        match self.options.consumer.clone() {
            _ if former_end == Some(end) => {}
            Some(consumer) => while self.print_window(distributor, &consumer).await?.is_some_and(|lsn| lsn < end) {},
            None => {
                self.printer.start_over();
                distributor.begin_reading().await?;
                distributor.read_changes(&self.range, end, |event| self.printer.print_once(&event)).await?;
                self.range.from_lsn = self.range.from_lsn.max(Some(Lsn(end.0 + 1)));
                // Once that time is passed, it would only make a gap of what expires behind us.
                self.range.since.take_if(|_| self.printer.has_printed());
                self.printer.flush()?;
                distributor.end_reading().await?;
            }
        }
        Ok(())
    }

    /// Returns where the window ended, if there was one.
    async fn print_window(&mut self, distributor: &Distributor, consumer: &str) -> Result<Option<Lsn>> {
        distributor.begin_reading().await?;
        let window = distributor.next_window(consumer).await?;
        if let Some(window) = &window {
            let range = Range { since: None, from_lsn: Some(window.from_lsn), instances: Some(window.changed.clone()) };
            distributor.read_changes(&range, window.to_lsn, |event| self.printer.print(&event)).await?;
            for instance in &window.reload {
                distributor.read_table(instance, window.to_lsn, |event| self.printer.print(&event)).await?;
            }
            self.printer.flush()?;
            distributor.acknowledge(consumer, window).await?;
        }
        distributor.end_reading().await.map(|()| window.map(|window| window.to_lsn))
    }
}
