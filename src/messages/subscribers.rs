//! All who may want a message: those in the database, and this replica's own.

use super::Addressed;
use super::handler::{self, Handler};
use super::message::{Interest, Message};
use super::recipients::{Configured, Recipient, RecipientKind, SqlRecipients};
use crate::config::{Config, Destination, Format};

/// The recipients that this replica's config and build give it.
pub struct OwnRecipients {
    pub handlers: Vec<Box<dyn Handler>>,
    /// Those handlers, and its destinations.
    pub configured: Vec<Configured>,
}

impl OwnRecipients {
    pub fn new(config: &Config, handlers: Vec<Box<dyn Handler>>) -> Self {
        Self { configured: configured(config, &handlers), handlers }
    }

    pub fn handler(&self, name: &str) -> Option<&dyn Handler> {
        self.handlers.iter().map(Box::as_ref).find(|handler| handler.name() == name)
    }

    pub fn with<'a>(&'a self, sql: &'a SqlRecipients) -> Subscribers<'a> {
        let (rust, configured) = (&self.handlers, &self.configured);
        Subscribers { sql, rust, configured, has_been_live: sql.has_been_live }
    }
}

fn configured(config: &Config, handlers: &[Box<dyn Handler>]) -> Vec<Configured> {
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

pub struct Subscribers<'a> {
    pub sql: &'a SqlRecipients,
    pub rust: &'a [Box<dyn Handler>],
    /// This replica's own. They count even if it has been slow to register them again.
    pub configured: &'a [Configured],
    /// A live event has been applied, or is being applied now.
    pub has_been_live: bool,
}

impl Subscribers<'_> {
    /// Fills in the mode of a recipient that names none, as the view `usual_mode` does.
    pub fn with_mode<'i>(&self, interest: Interest<'i>) -> Interest<'i> {
        let usual = (self.has_been_live && !self.sql.test_mode).then_some(true);
        Interest { livemode: interest.livemode.or(usual), ..interest }
    }

    /// The destinations and Rust handlers of every replica. Where replicas disagree about one, it gets
    /// whatever any of its versions wants.
    pub fn configured_that<'s>(&'s self, wants: impl Fn(&'s Configured) -> bool) -> Vec<Recipient> {
        let mut found: Vec<Recipient> = Vec::new();
        for one in self.configured.iter().chain(&self.sql.registered) {
            let Configured { kind, name, is_ordered, .. } = one;
            let is_in_sql = *kind == RecipientKind::Handler
                && self.sql.handlers.iter().any(|sql| sql.subscription.name == *name);
            if !is_in_sql
                && !found.iter().any(|known| (&known.kind, &known.name) == (kind, name))
                && wants(one)
            {
                found.push(Recipient { kind: *kind, name: name.clone(), is_ordered: *is_ordered });
            }
        }
        found
    }

    /// The handlers that will run inside an event's transaction, as far as its type alone can tell.
    pub fn inside<'s>(
        &'s self,
        source: &'s str,
        event_type: &'s str,
    ) -> impl Iterator<Item = &'s str> {
        let sql = self.sql.handlers.iter().filter(|one| !one.after_commit && !one.paused);
        let sql = sql.map(|one| (one.subscription.name.as_str(), one.subscription.interest()));
        let rust = self.rust.iter().filter(|one| !one.after_commit());
        sql.chain(rust.map(|one| (one.name(), handler::interest(&**one))))
            .filter(move |(_, interest)| interest.wants(source, true, event_type))
            .map(|(name, _)| name)
    }

    /// `None` if nobody wants it. Every recipient gets announcements as jobs, and in order.
    pub fn address_announcement(&self, event_row: i64, head: Message) -> Option<Addressed> {
        let wants = |interest| self.with_mode(interest).wants_announcement(&head);
        let handlers =
            self.sql.handlers.iter().map(|one| (RecipientKind::Handler, &one.subscription));
        let queues = self.sql.queues.iter().map(|one| (RecipientKind::Queue, one));
        let in_sql = (handlers.chain(queues).filter(|(_, one)| wants(one.interest())))
            .map(|(kind, one)| Recipient { kind, name: one.name.clone(), is_ordered: true });
        let configured = self.configured_that(|one| !one.is_relay && wants(one.interest()));
        let configured = configured.into_iter().map(|one| Recipient { is_ordered: true, ..one });
        let recipients: Vec<Recipient> = in_sql.chain(configured).collect();
        (!recipients.is_empty()).then_some(Addressed {
            event_row,
            head,
            recipients,
            overtaken: false,
            news: None,
        })
    }
}
