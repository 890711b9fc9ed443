//! Tells news from the past, at the first sight of an object from before its source's `since`.
//!
//! Somebody edits an invoice that was paid last year. The event shows it as `paid`, and we have no
//! row that says it already was. Only the event itself can keep us from sending a receipt.

use chrono::TimeDelta;

use super::{Kind, Rules, Snapshot, Standing, Timestamp};

/// The events that one change raises are at most this far apart.
pub const SAME_MOMENT: TimeDelta = TimeDelta::minutes(1);
/// How long a new object may take to reach its usual status. A card can be held for 30 days.
const SUBSCRIPTION_STARTS_WITHIN: TimeDelta = TimeDelta::days(1);
const PAYMENT_SETTLES_WITHIN: TimeDelta = TimeDelta::days(31);

const PAID_STATUSES: [&str; 5] = ["paid", "succeeded", "success", "completed", "captured"];
/// The last words of event types.
const STARTING_VERBS: [&str; 4] = ["created", "activated", "resumed", "unpaused"];
const ENDING_VERBS: [&str; 5] = ["deleted", "canceled", "cancelled", "expired", "revoked"];

pub struct FirstSight<'a> {
    pub snapshot: &'a Snapshot,
    /// `None` if the object was fetched, or only came along in an event about another.
    pub event_type: Option<&'a str>,
    pub since: Timestamp,
    pub rules: &'a dyn Rules,
}

impl FirstSight<'_> {
    /// Whether the object has just taken its status. Where nothing tells, news of money or of an
    /// ending is announced, since to lose it would be the worse error.
    pub fn reports_status(&self) -> bool {
        let Snapshot { kind, state, evidence, .. } = self.snapshot;
        let status = state.status.as_deref().unwrap_or_default().to_lowercase();
        let event_type = self.event_type.map(str::to_lowercase);
        let standing = self.rules.standing(kind, state);
        let ends_with = |words: &[&str]| {
            event_type.as_ref().is_some_and(|name| words.iter().any(|word| name.ends_with(word)))
        };
        if evidence.first
            || ends_with(&[&status])
            || ends_with(&STARTING_VERBS)
            || ends_with(&ENDING_VERBS) && standing == Some(Standing::Ended)
        {
            return true;
        }
        if let Some(changed) = evidence.previous.as_ref().and_then(|fields| fields.as_object()) {
            return changed.keys().any(|field| field.ends_with("status"));
        }
        let is_paid = PAID_STATUSES.contains(&status.as_str());
        let took_status_at = match standing {
            Some(Standing::Ended) => state.ended_at,
            Some(Standing::Failing) => state.failing_since.or(state.current_period_start),
            _ => self.snapshot.captured_at.filter(|_| is_paid),
        };
        if let Some(is_new) = took_status_at.and_then(|at| self.is_new(at)) {
            return is_new;
        }
        let is_update = ends_with(&["updated"]);
        if self.may_be_settling() || is_update && self.rules.updates_list_their_changes() {
            return true;
        }
        match kind {
            Kind::Dispute => true,
            Kind::Subscription => !matches!(standing, Some(Standing::Trial | Standing::Active)),
            Kind::Payment => !is_paid,
            _ => !is_update && event_type.is_some(),
        }
    }

    /// The same for a status that its own implies, as a refunded order was once paid.
    pub fn reports_implied_status(&self) -> bool {
        let paid_at = self.snapshot.captured_at;
        paid_at.and_then(|at| self.is_new(at)).unwrap_or_else(|| {
            let status = self.snapshot.state.status.as_deref().unwrap_or_default();
            self.may_be_settling() && !status.contains("refund") || PAID_STATUSES.contains(&status)
        })
    }

    /// `None` for the object's creation time, which some processors give for want of a better.
    fn is_new(&self, changed_at: Timestamp) -> Option<bool> {
        let is_new = changed_at >= self.since.min(self.snapshot.as_of - SAME_MOMENT);
        (is_new || Some(changed_at) != self.snapshot.created_at).then_some(is_new)
    }

    fn may_be_settling(&self) -> bool {
        let Snapshot { kind, as_of, created_at, .. } = self.snapshot;
        let within = match kind {
            Kind::Subscription => SUBSCRIPTION_STARTS_WITHIN,
            _ => PAYMENT_SETTLES_WITHIN,
        };
        *as_of < self.since || created_at.is_none_or(|created_at| *as_of - created_at < within)
    }
}
