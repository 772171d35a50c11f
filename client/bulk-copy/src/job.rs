//! A planned copy on its way: the source's parts, through the steps, to whatever writes them.

use pgcdc_error::Result;
use pgcdc_pgcopy::{Engine, Progress};
use pgcdc_tabular::pipeline::in_order;

use crate::batch::BadRow;
use crate::rejects::Rejects;
use crate::source::{Part, Source};
use crate::steps::Steps;

pub struct Job<'j> {
    pub engine: Engine,
    pub source: &'j dyn Source,
    pub steps: &'j Steps,
    pub rejects: &'j mut Rejects,
    pub progress: &'j Progress,
}

/// What comes of a part.
pub enum Yield<P> {
    /// Rows in the destination's format.
    Piece(P),
    BadRows(Vec<BadRow>),
}

pub type Give<'g, P> = &'g mut dyn FnMut(Yield<P>) -> Result<()>;

impl Job<'_> {
    /// `encode` runs on the fast engine's threads, each up to `ahead` pieces ahead. `write` gets them in the source's
    /// order.
    pub fn run<P: Send>(
        &mut self,
        ahead: usize,
        encode: impl Fn(Part, Give<P>) -> Result<()> + Sync,
        mut write: impl FnMut(P, &mut Rejects) -> Result<()>,
    ) -> Result<()> {
        let (wanted, progress) = (self.steps.wanted(), self.progress);
        let parts = self.source.parts(self.engine, &wanted, progress)?;
        let jobs = match self.engine {
            Engine::Fast { jobs } => jobs.min(parts.most_jobs),
            Engine::Standard => 0,
        };
        let parts = parts.parts.inspect(|_| progress.add_part());
        in_order((jobs, ahead), parts, encode, |yielded| match yielded {
            Yield::Piece(piece) => write(piece, self.rejects),
            Yield::BadRows(rows) => rows.into_iter().try_for_each(|row| self.rejects.add(row)),
        })
    }
}
