//! The backfill: lists every kind of object, a page at a time.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::pass::Pass;
use crate::billing::FetchReason;
use crate::http::api_client::ApiError;
use crate::providers::{Account, Listing};
use crate::store::sweeps::{self, Sweep, SweepKey};

/// This is a stored format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Cursor {
    listed: Vec<Listing>,
    /// The listing under way, and where its next page begins.
    place: Option<(Listing, String)>,
    finished: bool,
}

impl Pass<'_> {
    pub(super) async fn backfill(&mut self, account: &Account) -> Result<()> {
        let source = self.source;
        let sweep_key =
            SweepKey { source: &source.name, account: &account.id, sweep: Sweep::Backfill };
        let mut cursor: Cursor = sweeps::cursor(self.pool, sweep_key).await?;
        let listings = self.upstream.api.all_listings();
        let mut forbidden = None;
        while let Some(listing) = listings.iter().find(|listing| !cursor.listed.contains(listing)) {
            let after = cursor.place.take().filter(|(of, _)| of == listing).map(|(_, id)| id);
            let (found, next) = match self.list(account, listing, after.as_deref()).await {
                Err(error)
                    if error.downcast_ref().is_some_and(|refusal| {
                        self.upstream.api.is_not_offered(listing, refusal)
                    }) =>
                {
                    tracing::warn!(source = source.name, %error, "the backfill goes on without this list");
                    (Vec::new(), None)
                }
                // The key may read the other kinds.
                Err(error) if matches!(error.downcast_ref(), Some(ApiError::Forbidden { .. })) => {
                    forbidden.get_or_insert(error);
                    (Vec::new(), None)
                }
                page => page?,
            };
            match next {
                Some(id) => cursor.place = Some((listing.clone(), id)),
                None => cursor.listed.push(listing.clone()),
            }
            cursor.finished = listings.iter().all(|listing| cursor.listed.contains(listing));
            self.store_differences(sweep_key, &cursor, found, &[], FetchReason::Backfill).await?;
        }
        forbidden.map_or(Ok(()), Err)
    }
}
