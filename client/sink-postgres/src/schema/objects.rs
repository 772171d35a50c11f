//! The objects that tables share. Each is known by its OID on the publisher, so a rename is followed once for all.

use pg_cdc_protocol::documents::{Definition, NeedKind};
use pgcdc_delivery::Articles;
use pgcdc_error::Result;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::needs::Needs;
use super::obstacles;
use super::types::Types;
use crate::connections::Connections;

/// The publisher's objects as the subscriber last had them made.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Objects {
    /// OIDs mean something only beside the same one.
    installation: String,
    #[serde(rename = "known")]
    pub types: Types,
    #[serde(default)]
    pub needs: Needs,
}

/// Which of a definition's objects to look at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Those that have changed, of those that the subscriber has been given.
    Known,
    Changed,
    All,
}

impl Scope {
    fn includes<T: PartialEq>(self, old: Option<&T>, new: &T) -> bool {
        self == Self::All || old.map_or(self == Self::Changed, |old| old != new)
    }
}

impl Objects {
    /// Takes those of a definition as made, since they come by another way.
    pub fn assume(&mut self, definition: &Definition) {
        if self.installation != definition.installation {
            *self = Self { installation: definition.installation.clone(), ..Self::default() };
        }
        definition.types.iter().for_each(|new| self.types.record(new));
        definition.needs.iter().for_each(|new| self.needs.record(new));
    }

    /// Gives the subscriber those that a definition needs, and returns the names of the ones that it had to make.
    pub async fn provide<'d>(
        &mut self,
        connections: &Connections,
        articles: &Articles,
        definition: &'d Definition,
        scope: Scope,
    ) -> Result<Vec<&'d str>> {
        let subscriber = &connections.subscriber;
        if self.installation != definition.installation {
            *self = Self { installation: definition.installation.clone(), ..Self::default() };
        }
        let (mut functions, others): (Vec<_>, Vec<_>) = (definition.needs.iter())
            .filter(|need| scope.includes(self.needs.get(need), need))
            .partition(|need| need.kind == NeedKind::Function);
        let mut made = Vec::new();
        for need in others {
            made.extend(self.needs.fit(subscriber, need).await?.then_some(need.name.as_str()));
        }

        // A function may take a type, and a domain may call a function.
        let types = definition.types.iter().filter(|new| scope.includes(self.types.get(new), new)).collect::<Vec<_>>();
        for new in types.into_iter().map(Some).chain([None]) {
            for function in std::mem::take(&mut functions) {
                match self.needs.fit_function(connections, function).await? {
                    Err(_) if new.is_some() => functions.push(function),
                    Err(error) => warn!("function {} stays behind: {error}", function.name),
                    Ok(()) => {}
                }
            }
            let Some(new) = new else { break };
            if definition.origin.is_some() {
                // Other publishers still use the type as it was, so it may only gain labels.
                self.types = Types::default();
            }
            self.types.set_aside(subscriber, (&new.schema, &new.name), Some(new.id)).await?;
            // One that the stream has not been following may be out of date.
            let is_newcomer = self.types.get(new).is_none_or(|old| old.qualified_name() != new.qualified_name());
            if connections.subscription.is_whole && is_newcomer {
                obstacles::drop_type(subscriber, articles, new).await?;
            }
            self.types.fit(connections, new).await?;
        }
        Ok(made)
    }
}
