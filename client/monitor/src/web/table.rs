//! A list with columns. On a phone each row is a block, in which every value has its heading.

use maud::{Markup, Render, html};

/// A kind of column, with its heading.
#[derive(Clone, Copy)]
pub enum Column {
    /// It stays on one line.
    Word(&'static str),
    Number(&'static str),
    Prose(&'static str),
}

impl Column {
    fn class_and_heading(self) -> (&'static str, &'static str) {
        match self {
            Self::Word(heading) => ("word", heading),
            Self::Number(heading) => ("number", heading),
            Self::Prose(heading) => ("prose", heading),
        }
    }
}

pub fn cell(value: impl Render) -> Markup {
    value.render()
}

pub fn table<const N: usize>(label: &str, columns: [Column; N], rows: impl Iterator<Item = [Markup; N]>) -> Markup {
    let columns = columns.map(Column::class_and_heading);
    html! {
        div.card.list role="region" aria-label=(label) tabindex="0" {
            table {
                thead { tr { @for (class, heading) in columns { th class=(class) scope="col" { (heading) } } } }
                tbody {
                    @for row in rows {
                        tr { @for ((class, heading), cell) in columns.iter().zip(row) { td class=(class) data-heading=(heading) { div { (cell) } } } }
                    }
                }
            }
        }
    }
}
