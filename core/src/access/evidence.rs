//! The stored objects that bear on some holders, and the links between them.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use super::subscription::Seen;
use crate::billing::{Key, Kind, Object, Signal, Standing, State, Timestamp};

/// What is known of one source.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Evidence {
    /// One may come more than once.
    pub rows: Vec<Row>,
    pub refunded: Vec<Refunded>,
    pub histories: Vec<History>,
    pub recurring: Vec<Recurring>,
    /// All that has been looked for, whether or not it was found.
    #[serde(skip)]
    pub asked: Wanted,
}

/// As much of an [`Object`] as the rules read.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Row {
    pub kind: Kind,
    pub id: String,
    pub account: String,
    pub livemode: bool,
    pub as_of: Timestamp,
    pub standing: Option<Standing>,
    pub created_at: Option<Timestamp>,
    pub paid_at: Option<Timestamp>,
    pub failures: Option<[Timestamp; 2]>,
    pub has_unknown_status: bool,
    /// It is due for a rebuild, and may lack what today's release reads.
    pub is_outdated: bool,
    pub signal: Option<Signal>,
    pub was_held: bool,
    /// With the place of its key among the policy's `order_keys`.
    pub order_number: Option<(usize, String)>,
    pub state: State,
}

/// What the ledger says has been refunded of a payment.
#[derive(Deserialize)]
pub struct Refunded {
    pub payment_id: String,
    pub account: String,
    pub livemode: bool,
    pub currency: String,
    pub amount: i64,
}

#[derive(Deserialize)]
pub struct History {
    pub subscription_id: String,
    pub account: String,
    pub livemode: bool,
    pub seen: Vec<Seen>,
}

/// A price that some subscription has, with one of its periods if that is known.
#[derive(Clone, Deserialize)]
pub struct Recurring {
    pub price_id: String,
    pub period: Option<[Timestamp; 2]>,
}

/// Evidence that few holders need, and so is read only when the rules ask for it.
#[derive(Clone, Default, Serialize)]
pub struct Wanted {
    pub histories: BTreeSet<String>,
    pub objects: BTreeSet<String>,
    pub recurring: BTreeSet<String>,
}

impl Wanted {
    pub fn is_empty(&self) -> bool {
        self.histories.is_empty() && self.objects.is_empty() && self.recurring.is_empty()
    }
}

impl Evidence {
    /// `found` is the answer to `wanted`.
    pub fn add(&mut self, wanted: Wanted, found: Self) {
        self.rows.extend(found.rows);
        self.histories.extend(found.histories);
        self.recurring.extend(found.recurring);
        self.asked.histories.extend(wanted.histories);
        self.asked.objects.extend(wanted.objects);
        self.asked.recurring.extend(wanted.recurring);
    }
}

impl From<&Object> for Row {
    fn from(Object { key, as_of, state, guard_state: memory, .. }: &Object) -> Self {
        Self {
            kind: key.kind.clone(),
            id: key.id.clone(),
            account: key.account.clone(),
            livemode: key.livemode,
            as_of: *as_of,
            standing: memory.standing,
            created_at: memory.created_at,
            paid_at: memory.paid_at,
            failures: memory.failures,
            has_unknown_status: memory.has_unknown_status,
            is_outdated: false,
            signal: memory.signal,
            was_held: memory.was_held,
            order_number: None,
            state: state.clone(),
        }
    }
}

/// The column of a row in which an id is looked for.
#[derive(Clone, Copy)]
pub(super) enum By {
    Id,
    Subscription,
    Invoice,
    Intent,
    Payment,
    /// The order whose fetched lines it has.
    Order,
}

pub(super) struct Index<'a> {
    evidence: &'a Evidence,
    rows: [HashMap<&'a str, Vec<&'a Row>>; 6],
    refunded: HashMap<&'a str, Vec<&'a Refunded>>,
    pub wanted: RefCell<Wanted>,
}

impl<'a> Index<'a> {
    pub fn new(evidence: &'a Evidence) -> Self {
        let (mut rows, mut refunded) =
            (<[HashMap<_, Vec<&Row>>; 6]>::default(), HashMap::<_, Vec<_>>::new());
        for row @ Row { state, .. } in &evidence.rows {
            let is_same = |other: &&Row| {
                (&other.kind, &other.account, other.livemode)
                    == (&row.kind, &row.account, row.livemode)
            };
            if rows[By::Id as usize]
                .get(row.id.as_str())
                .is_some_and(|known| known.iter().any(is_same))
            {
                continue;
            }
            let ids = [
                (By::Id, Some(row.id.as_str())),
                (By::Subscription, state.subscription_id.as_deref()),
                (By::Invoice, state.invoice_id.as_deref()),
                (By::Intent, state.payment_intent_id.as_deref()),
                (By::Payment, state.payment_id.as_deref()),
                (By::Order, row.id.strip_suffix(Key::LINES_SUFFIX)),
            ];
            for (by, id) in ids.into_iter().filter_map(|(by, id)| Some((by, id?))) {
                rows[by as usize].entry(id).or_default().push(row);
            }
        }
        evidence
            .refunded
            .iter()
            .for_each(|one| refunded.entry(one.payment_id.as_str()).or_default().push(one));
        Self { evidence, rows, refunded, wanted: RefCell::default() }
    }

    pub fn rows(&self, by: By, id: &str) -> &[&'a Row] {
        self.rows[by as usize].get(id).map_or(&[], Vec::as_slice)
    }
}

/// The evidence as one holder sees it: only that of its own account and mode.
pub(super) struct Scope<'a, 'i> {
    pub index: &'i Index<'a>,
    pub holder: &'a Row,
    /// The rows that have been read.
    pub used: RefCell<Vec<&'a Row>>,
    /// The payments whose refunds have been read. Those can come before a payment has a row.
    payments: RefCell<Vec<String>>,
}

impl<'a, 'i> Scope<'a, 'i> {
    pub fn new(index: &'i Index<'a>, holder: &'a Row) -> Self {
        Self { index, holder, used: RefCell::new(vec![holder]), payments: RefCell::default() }
    }

    /// The ids of all that has been read. A change is news only if an event bears on one of them.
    pub fn ids_read(&self) -> Vec<String> {
        let rows = self.used.borrow();
        rows.iter().map(|row| &row.id).chain(&*self.payments.borrow()).cloned().collect()
    }

    fn has(&self, account: &str, livemode: bool) -> bool {
        (account, livemode) == (&self.holder.account, self.holder.livemode)
    }

    pub fn all(&self, kind: &Kind, by: By, id: Option<&str>) -> Vec<&'a Row> {
        self.matching(by, id, |row| row.kind == *kind)
    }

    pub fn matching(&self, by: By, id: Option<&str>, fits: impl Fn(&Row) -> bool) -> Vec<&'a Row> {
        let rows = id.into_iter().flat_map(|id| self.index.rows(by, id));
        let found = Vec::from_iter(
            rows.copied().filter(|row| fits(row) && self.has(&row.account, row.livemode)),
        );
        self.used.borrow_mut().extend(&found);
        found
    }

    pub fn one(&self, kind: &Kind, id: Option<&str>) -> Option<&'a Row> {
        self.all(kind, By::Id, id).pop()
    }

    /// An object that is not loaded with every holder.
    pub fn wanted(&self, kind: &Kind, id: &str) -> Option<&'a Row> {
        let found = self.one(kind, Some(id));
        if found.is_none() && !self.index.evidence.asked.objects.contains(id) {
            self.index.wanted.borrow_mut().objects.insert(id.into());
        }
        found
    }

    pub fn history(&self) -> Vec<Seen> {
        let (evidence, id) = (self.index.evidence, &self.holder.id);
        if !evidence.asked.histories.contains(id) {
            self.index.wanted.borrow_mut().histories.insert(id.clone());
        }
        let mut histories = evidence.histories.iter();
        let found = histories
            .find(|one| one.subscription_id == *id && self.has(&one.account, one.livemode));
        found.map(|history| history.seen.clone()).unwrap_or_default()
    }

    /// The subscription that shows it may have come with the holder, and have no rows yet.
    pub fn recurring(&self, price_id: &str) -> Option<Recurring> {
        let evidence = self.index.evidence;
        if !evidence.asked.recurring.contains(price_id) {
            self.index.wanted.borrow_mut().recurring.insert(price_id.into());
        }
        let stored = evidence.recurring.iter().find(|one| one.price_id == price_id).cloned();
        stored.or_else(|| {
            let subscriptions = evidence.rows.iter().filter(|row| row.kind == Kind::Subscription);
            let mut items = subscriptions.flat_map(|row| &row.state.items);
            items
                .any(|item| item.price_id.as_deref() == Some(price_id))
                .then(|| Recurring { price_id: price_id.into(), period: None })
        })
    }

    pub fn refunded(&self, payment_id: &str, currency: Option<&str>) -> i64 {
        self.payments.borrow_mut().push(payment_id.into());
        let entries = self.index.refunded.get(payment_id).into_iter().flatten();
        let ours = entries
            .filter(|one| self.has(&one.account, one.livemode) && Some(&*one.currency) == currency);
        ours.map(|one| one.amount).sum()
    }
}
