//! The recipients that this replica's config and build give it.

use super::handler::Handler;
use crate::config::{Config, Destination, Format};
use crate::store::recipients::{Configured, RecipientKind};

pub fn recipients_of(config: &Config, handlers: &[Box<dyn Handler>]) -> Vec<Configured> {
    let rust = handlers.iter().map(|handler| Configured {
        kind: RecipientKind::Handler,
        name: handler.name().into(),
        pattern: handler.pattern().into(),
        livemode: handler.livemode(),
        sources: None,
        origins: None,
        is_relay: false,
        is_ordered: true,
    });
    let destination = |one: &Destination| Configured {
        kind: RecipientKind::Destination,
        name: one.name.clone(),
        pattern: one.on.clone(),
        livemode: one.livemode,
        sources: one.sources.clone(),
        origins: Some(one.origins.clone()),
        is_relay: one.format == Format::Relay,
        is_ordered: one.is_ordered,
    };
    rust.chain(config.destinations.iter().map(destination)).collect()
}
