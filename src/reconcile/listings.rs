//! Reads some of the API's lists to their ends. One that fails does not keep the others from being read.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::pages::Pages;
use super::pass::{FAILURES_MAX, Job, Pass};
use super::sweeps::SweepKey;
use super::upstream::Found;
use crate::billing::FetchReason;
use crate::http::api_client::ApiError;
use crate::providers::{Account, Listing};

/// This is a stored format, and a part of a sweep's cursor.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// Those that were read to their ends. One that was refused is not, so the next run asks again.
    pub listed: Vec<Listing>,
    /// Where the next page of each unfinished one begins.
    places: BTreeMap<Listing, String>,
    /// The objects on their pages that could not be read, and why the first could not.
    skipped: u64,
    skipped_for: Option<String>,
}

pub trait HasProgress: Serialize + Sync {
    fn progress(&mut self) -> &mut Progress;
}

#[derive(Default)]
pub struct Unread {
    /// Lists that failed for a reason that may pass.
    pub failed: Vec<Listing>,
    /// The allowance is used up, or the API is down, so some were not tried.
    pub has_stopped: bool,
}

impl Pass<'_> {
    pub(super) async fn read_listings(
        &mut self,
        account: &Account,
        sweep_key: SweepKey<'_>,
        cursor: &mut impl HasProgress,
        listings: &[Listing],
        job: Job,
    ) -> Result<Unread> {
        let (mut unread, mut failures) = (Unread::default(), 0);
        for listing in listings {
            let mut pages = self.upstream.pages(listing);
            while !cursor.progress().listed.contains(listing) {
                if failures == FAILURES_MAX || self.must_pause(account, job).await? {
                    return Ok(Unread { has_stopped: true, ..unread });
                }
                let found =
                    match self.next_page(account, listing, &mut pages, cursor.progress()).await {
                        Ok(found) => found,
                        Err(error) if error.is_about_account(account.is_connected()) => {
                            return Err(error.into());
                        }
                        Err(error) => {
                            // An old place in a list may have expired.
                            let had_place = error.is_lasting()
                                && cursor.progress().places.remove(listing).is_some();
                            if had_place || !(error.is_refusal() || error.is_lasting()) {
                                unread.failed.push(listing.clone());
                                failures += 1;
                            }
                            self.summary.skip_list(&error);
                            break;
                        }
                    };
                failures = 0;
                self.store_page(account, sweep_key, cursor, found, job).await?;
            }
        }
        if let Progress { skipped, skipped_for: Some(reason), .. } = cursor.progress() {
            self.summary.skip_objects(*skipped, reason);
        }
        Ok(unread)
    }

    async fn next_page(
        &self,
        account: &Account,
        listing: &Listing,
        pages: &mut Pages,
        progress: &mut Progress,
    ) -> Result<Vec<Found>, ApiError> {
        let (api, place) = (&self.upstream.api, progress.places.get(listing));
        let page = match api.list(account, listing, place.map(String::as_str)).await {
            Err(error) if place.is_none() && api.is_not_offered(listing, &error) => {
                progress.listed.push(listing.clone());
                return Ok(Vec::new());
            }
            page => pages.check(page?, |object| api.id_of(&object.value))?,
        };
        page.skipped.iter().for_each(|error| progress.skip(error));
        match page.next {
            Some(next) => drop(progress.places.insert(listing.clone(), next)),
            None => {
                progress.places.remove(listing);
                progress.listed.push(listing.clone());
            }
        }
        Ok(page
            .items
            .into_iter()
            .map(|object| self.upstream.found(account, object, None))
            .collect())
    }

    async fn store_page(
        &mut self,
        account: &Account,
        sweep_key: SweepKey<'_>,
        cursor: &mut impl HasProgress,
        found: Vec<Found>,
        job: Job,
    ) -> Result<()> {
        if job != Job::Backfill {
            let seen: Vec<String> = found.iter().filter_map(|one| one.id.clone()).collect();
            return self
                .store_differences(sweep_key, cursor, found, &seen, FetchReason::Sweep)
                .await;
        }
        // An order gives nothing until its lines are known, so they are stored with it.
        let mut objects = self.lines_of(account, &found, cursor.progress()).await?;
        objects.extend(found);
        self.store_differences(sweep_key, cursor, objects, &[], FetchReason::Backfill).await
    }
}

impl Progress {
    pub fn skip(&mut self, reason: &impl ToString) {
        self.skipped += 1;
        self.skipped_for.get_or_insert_with(|| reason.to_string());
    }
}
