//! Compares the ledger with the balance, and fetches each payment about which they differ.

use std::collections::HashSet;

use anyhow::Result;
use serde_json::Value;

use super::balance::{BalanceSweep, Step};
use super::pass::{FAILURES_MAX, await_workers};
use crate::billing::Kind;
use crate::books::balance;
use crate::books::breaks::{self, Compared};
use crate::http::api_client::{ApiError, Dated};
use crate::providers::Pointer;

const ROWS_PER_COMPARISON: i64 = 200;
/// For one payment. A backfill reads any others.
const MISSING_ENTRIES_MAX: usize = 100;

impl BalanceSweep<'_, '_> {
    /// With `retry`, it also fetches the breaks that an earlier fetch did not heal.
    pub(super) async fn heal_breaks(&mut self, retry: bool) -> Result<Step> {
        let fetched_before = self.pass.summary.payments_fetched;
        match self.compare_all(retry).await? {
            // The second round proves what the first has healed.
            Step::Done if self.pass.summary.payments_fetched > fetched_before => {
                self.compare_all(false).await
            }
            step => Ok(step),
        }
    }

    /// A payment that cannot be fetched does not keep the others from being fetched.
    async fn compare_all(&mut self, retry: bool) -> Result<Step> {
        let (pool, key) = (self.pass.pool, self.key);
        let (mut step, mut last, mut first_error, mut failures) = (Step::Done, None, None, 0);
        loop {
            let mut page =
                breaks::compare(pool, key, last.as_ref(), ROWS_PER_COMPARISON, retry).await?;
            let (mut seen_ids, mut fetched) = (HashSet::new(), Vec::<&Compared>::new());
            // Past a pause it goes on comparing, which costs no read.
            for row in page.iter().filter(|row| row.needs_fetch) {
                if seen_ids.contains(&row.payment_id) {
                    fetched.push(row);
                } else if step == Step::Paused
                    || failures == FAILURES_MAX
                    || self.must_pause().await?
                {
                    step = Step::Paused;
                } else {
                    match self.fetch(&row.payment_id, &mut seen_ids).await {
                        Ok(()) => {
                            fetched.push(row);
                            failures = 0;
                        }
                        Err(error) if error.is::<ApiError>() => {
                            failures += 1;
                            first_error.get_or_insert(error);
                        }
                        Err(error) => return Err(error),
                    }
                }
            }
            if !fetched.is_empty() {
                match await_workers(pool, key.source).await? {
                    0 => breaks::note_fetched(pool, key, &fetched).await?,
                    _ => step = Step::Paused,
                }
            }
            last = page.pop();
            if last.is_none() {
                return first_error.map_or(Ok(step), Err);
            }
        }
    }

    /// Either side may be the one that is short, so it reads the payment's objects, and then any of
    /// their entries that we lack. `id` is that of a refund or a dispute if we do not know its payment.
    async fn fetch(&mut self, id: &str, seen_ids: &mut HashSet<String>) -> Result<()> {
        let (mut objects, mut named) = (Vec::new(), self.retrieve(id, None).await?);
        let mut payment_id = id.to_owned();
        if let Some(part) = named.take_if(|object| self.payment_of(object).as_deref() != Some(id)) {
            payment_id = self.payment_of(&part).unwrap_or(payment_id);
            if payment_id != id && !seen_ids.contains(&payment_id) {
                named = self.retrieve(&payment_id, Some(Kind::Payment)).await?;
            }
            objects.push(part);
        }
        if let Some(payment) = named {
            // If this fails, its other refunds and disputes are not to fail over it again.
            seen_ids.insert(payment_id.clone());
            objects.extend(self.api.complete_money(self.account, payment).await?);
        }
        let entries = objects.iter().flat_map(|object| self.api.entries_named_by(&object.value));
        let missing = balance::missing(self.pass.pool, self.key, &Vec::from_iter(entries)).await?;
        for id in missing.iter().take(MISSING_ENTRIES_MAX) {
            objects.extend(self.retrieve(id, Some(Kind::balance_transaction())).await?);
        }
        let found = self.found(objects);
        let snapshots = found.iter().flat_map(|one| one.snapshots.iter().flatten());
        seen_ids
            .extend(snapshots.map(|snapshot| snapshot.id.clone()).chain([id.into(), payment_id]));
        self.pass.summary.payments_fetched += 1;
        self.store(found).await
    }

    async fn retrieve(&self, id: &str, kind: Option<Kind>) -> Result<Option<Dated<Value>>> {
        let pointer = Pointer { id: id.into(), kind, path: None };
        match self.pass.upstream.api.retrieve(self.account, &pointer).await {
            Err(error) if error.is_hopeless() => Ok(None),
            object => Ok(object?),
        }
    }

    /// A payment's own id, or the one that a refund or a dispute names.
    fn payment_of(&self, object: &Dated<Value>) -> Option<String> {
        let read = self.pass.source.provider().read_object(object.value.clone(), object.as_of);
        let snapshot = read.ok()?.into_iter().next()?;
        if snapshot.kind == Kind::Payment { Some(snapshot.id) } else { snapshot.state.payment_id }
    }
}
