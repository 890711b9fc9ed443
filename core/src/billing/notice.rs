//! Which changes the announcer has to look at. `access/announcements.sql` says what it does with them.

use serde::Serialize;

use super::claim::Target;
use super::{Claims, Kind, LedgerGroup, Object, Origin, Timestamp};

/// A row of `notices`.
#[derive(Clone, Debug, Serialize)]
pub struct Notice {
    source: String,
    kind: &'static str,
    id: String,
    pub became_paid: bool,
    /// `None` if the change is only to be remembered.
    #[serde(flatten)]
    pub event: Option<NoticedEvent>,
}

#[derive(Clone, Debug, Serialize)]
pub struct NoticedEvent {
    pub origin: Origin,
    pub event_id: String,
    pub occurred_at: Timestamp,
}

impl Notice {
    /// For a row that was just written, whose own notice comes first. `claims` are those that it
    /// gained or lost, and `group` is its payment's.
    pub fn all_for(row: &Object, claims: &[Target], group: Option<&LedgerGroup>) -> Vec<Self> {
        let Object { key, state, guard_state, .. } = row;
        let has_returns = group.is_some_and(|group| {
            group.members > 1 || group.payment.as_ref().is_none_or(|payment| payment.refunded > 0)
        });
        let is_short =
            state.amount_captured < state.amount && state.status.as_deref() != Some("failed");
        let own = match &key.kind {
            Kind::Subscription | Kind::Checkout | Kind::Invoice => {
                guard_state.standing.and(Claims::kind_for(&key.kind)).map(|kind| (kind, &key.id))
            }
            Kind::Payment | Kind::Refund | Kind::Dispute => (has_returns || is_short)
                .then(|| ("payment", state.payment_id.as_ref().unwrap_or(&key.id))),
            kind if *kind == Kind::lines() => Some(("line_items", &key.id)),
            // What links an invoice to its payment may also link it to a refund.
            _ => state.invoice_id.as_ref().map(|id| ("order", id)),
        };
        let mut about = Vec::from_iter(own);
        // The order that started a subscription turns out to be no purchase.
        let first_order = state.invoice_id.as_ref().filter(|_| key.kind == Kind::Subscription);
        about.extend(first_order.map(|id| ("order", id)));
        for claim in claims {
            if !about.contains(&(claim.kind, &claim.id)) {
                about.push((claim.kind, &claim.id));
            }
        }
        let notice = |(kind, id): (_, &String)| Self {
            source: key.source.clone(),
            kind,
            id: id.clone(),
            became_paid: false,
            event: None,
        };
        about.into_iter().map(notice).collect()
    }
}
