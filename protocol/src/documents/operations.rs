//! Which kinds of change an article carries, and what that means for its subscribers' rows.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Insert,
    Update,
    Delete,
    /// It includes the loss of a partition.
    Truncate,
}

/// By default all.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Operations(Option<Vec<Operation>>);

impl Operations {
    pub fn are_all(&self) -> bool {
        self.0.is_none()
    }

    pub fn include(&self, operation: Operation) -> bool {
        self.0.as_ref().is_none_or(|listed| listed.contains(&operation))
    }

    /// Whether a subscriber keeps rows that the publisher no longer has, and so is an *archive*.
    pub fn keep_rows(&self) -> bool {
        ![Operation::Update, Operation::Delete, Operation::Truncate].into_iter().all(|it| self.include(it))
    }

    /// Whether the publisher can have rows that a subscriber lacks.
    pub fn miss_rows(&self) -> bool {
        !(self.include(Operation::Insert) && self.include(Operation::Update))
    }
}
