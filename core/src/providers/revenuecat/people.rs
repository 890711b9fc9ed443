//! RevenueCat's customers are the application's own user ids, and anonymous ids that may turn out to be theirs.

use serde_json::Value;

use crate::billing::{Kind, Move, Snapshot, State, Timestamp, digest};
use crate::payload::fields::Fields;

/// One person's devices make few. The rest name nobody.
const IDS_MAX: usize = 50;

fn is_anonymous(id: &str) -> bool {
    id.starts_with("$RCAnonymousID:")
}

/// A customer's id outlives their erasure, so it must not be the user's own. `erase` knows this rule too.
pub fn customer_id(id: &str) -> String {
    if is_anonymous(id) { id.into() } else { format!("user_{}", digest(id)) }
}

/// All the ids of one customer. The first is the one that they go by.
pub struct Person<'a>(Vec<&'a str>);

impl<'a> Person<'a> {
    /// They go by the first id that is not anonymous, or else by the first.
    pub fn new(ids: impl IntoIterator<Item = &'a Value>) -> Option<Self> {
        let mut ids =
            Vec::from_iter(ids.into_iter().filter_map(Value::as_str).filter(|id| !id.is_empty()));
        ids.sort_by_key(|id| is_anonymous(id));
        ids.truncate(IDS_MAX);
        (!ids.is_empty()).then_some(Self(ids))
    }

    /// `app_user_id` is only the last id that was seen, so among anonymous ones the original comes first.
    pub fn of_event(event: &'a Value) -> Option<Self> {
        let last = &event["app_user_id"];
        let named = last.as_str().is_some_and(|id| !is_anonymous(id)).then_some(last);
        Self::new(
            named
                .into_iter()
                .chain([&event["original_app_user_id"], last])
                .chain(event.list("aliases")),
        )
    }

    pub fn customer_id(&self) -> String {
        customer_id(self.0[0])
    }

    /// Their own, and then the anonymous ones under which they may have bought before.
    pub fn customer_ids(&self) -> impl Iterator<Item = String> {
        let aliases = self.0[1..].iter().filter(|id| is_anonymous(id));
        [&self.0[0]].into_iter().chain(aliases).map(|id| customer_id(id))
    }

    /// Their own row, which names the user, and one for each anonymous id, which leads to that.
    pub fn customers(&self, subject: &Snapshot) -> Vec<Snapshot> {
        let (own_id, user_id) =
            (self.customer_id(), Some(self.0[0]).filter(|id| !is_anonymous(id)));
        let alias = |id: &&str| {
            let mut state = State::default();
            Move::note_alias(&mut state.facts, &own_id, user_id.is_some());
            subject.about_other(Kind::Customer, (*id).into(), state)
        };
        let own = subject.about_other(
            Kind::Customer,
            own_id.clone(),
            State { user_id: user_id.map(String::from), ..State::default() },
        );
        self.0
            .iter()
            .filter(|id| is_anonymous(id) && **id != own_id)
            .map(alias)
            .chain([own])
            .collect()
    }

    /// The rows that send what this person had bought at a store to another.
    pub fn transfer(
        &self,
        subject: &Snapshot,
        to: &Self,
        store: &str,
        at: Timestamp,
    ) -> Vec<Snapshot> {
        let mut state = State::default();
        Move { to: &to.customer_id(), store, at }.note(&mut state.facts, &subject.id);
        // Its date is then bounded as any other is.
        let from = |id: &&str| Snapshot {
            created_at: Some(at),
            ..subject.about_other(Kind::Customer, customer_id(id), state.clone())
        };
        self.0.iter().map(from).collect()
    }
}
