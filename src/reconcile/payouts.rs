//! Reads which entries each payout paid out.

use anyhow::Result;
use serde_json::Value;

use super::balance::{BalanceSweep, Step};
use super::pages::Pages;
use super::pass::{FAILURES_MAX, Job};
use super::upstream::Found;
use crate::books::balance::{self, Itemisation};
use crate::http::api_client::{ApiError, Dated};
use crate::payload::ID_BYTES_MAX;

impl BalanceSweep<'_, '_> {
    pub(super) async fn plan_itemisations(&self, payouts: &[Dated<Value>]) -> Result<()> {
        let ids: Vec<String> = (payouts.iter())
            .filter(|payout| self.api.can_itemise(&payout.value))
            .filter_map(|payout| self.pass.upstream.api.id_of(&payout.value))
            .filter(|id| id.len() <= ID_BYTES_MAX)
            .collect();
        let again = self.job != Job::Scheduled;
        Ok(balance::plan_itemisations(self.pass.pool, self.key, &ids, again).await?)
    }

    /// A payout that cannot be read does not keep the others from being read.
    pub(super) async fn itemise_payouts(&mut self) -> Result<Step> {
        let (mut after, mut first_error, mut failures) = (String::new(), None, 0);
        while failures < FAILURES_MAX
            && let Some(next) = balance::next_itemisation(self.pass.pool, self.key, &after).await?
        {
            after.clone_from(&next.payout_id);
            match self.itemise(next).await {
                Ok(Step::Done) => failures = 0,
                Err(error) if error.is::<ApiError>() => {
                    failures += 1;
                    first_error.get_or_insert(error);
                }
                paused_or_failed => return paused_or_failed,
            }
        }
        first_error.map_or(Ok(Step::Done), Err)
    }

    async fn itemise(&mut self, mut read: Itemisation) -> Result<Step> {
        let mut pages = Pages::of("of a payout's entries", false);
        while !self.must_pause().await? {
            let Itemisation { payout_id, next_page, .. } = &read;
            let page =
                self.api.list_paid_out(self.account, payout_id, next_page.as_deref()).await?;
            let page = pages.check(page, |object| self.pass.upstream.api.id_of(&object.value))?;
            let found = self.found(page.items);
            let is_its_own = |one: &&Found| {
                let mut abouts = one.balance_entries().filter_map(|entry| entry.about.as_ref());
                abouts.any(|(_, id)| id == payout_id)
            };
            read.entries += (found.len() - found.iter().filter(is_its_own).count()) as i64;
            read.next_page = page.next;
            // A crash between these two only has the page read again.
            self.store(found).await?;
            balance::save_itemisation(self.pass.pool, self.key, &read).await?;
            if read.next_page.is_none() {
                return Ok(Step::Done);
            }
        }
        Ok(Step::Paused)
    }
}
