//! The backfill: lists every kind of object, a page at a time.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Pass;
use crate::providers::{Account, Listing, Reason};
use crate::store::sweeps::{self, Track};

/// This is a stored format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Cursor {
    listed: Vec<Listing>,
    /// The listing under way, and the last id read from it.
    place: Option<(Listing, String)>,
    finished: bool,
}

impl Pass<'_> {
    pub(super) async fn backfill(&mut self, account: &Account) -> Result<()> {
        let source = self.source;
        let track = Track { source: &source.name, account: &account.id, sweep: "backfill" };
        let mut cursor: Cursor = sweeps::cursor(self.pool, track).await?;
        let listings = self.settings.client.api.everything();
        while let Some(listing) = listings.iter().find(|listing| !cursor.listed.contains(listing)) {
            let after = cursor.place.take().filter(|(of, _)| of == listing).map(|(_, id)| id);
            let (found, next) = self.list(account, listing, after.as_deref()).await?;
            match next {
                Some(id) => cursor.place = Some((listing.clone(), id)),
                None => cursor.listed.push(listing.clone()),
            }
            cursor.finished = listings.iter().all(|listing| cursor.listed.contains(listing));
            self.store_differences(track, &cursor, found, &[], Reason::Backfill).await?;
        }
        Ok(())
    }
}
