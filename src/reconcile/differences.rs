//! Compares what the API holds with what we do, and stores the differences as events.

use std::collections::HashSet;

use anyhow::Result;
use serde::Serialize;

use super::pass::Pass;
use super::sweeps::{self, SweepKey};
use super::upstream::Found;
use crate::billing::{FetchReason, Key, Snapshot, guard};
use crate::state;
use crate::state::load::{self, LoadKeys, Loaded};

impl Pass<'_> {
    /// Agreement writes nothing but the cursor.
    pub(super) async fn store_differences(
        &mut self,
        sweep_key: SweepKey<'_>,
        cursor: &(impl Serialize + Sync),
        found: Vec<Found>,
        checked_ids: &[String],
        reason: FetchReason,
    ) -> Result<()> {
        let (source, reader) = (sweep_key.source, &self.source.reader);
        let ids: Vec<&str> = found
            .iter()
            .flat_map(|one| one.snapshots.iter().flatten())
            .map(|one| one.id.as_str())
            .collect();
        let objects = ids.iter().map(|id| (source, *id)).collect();
        let mut tx = self.fenced().await?;
        let uncertain = state::uncertain(&mut tx, &ids).await?;
        let mut loaded =
            load::load(&mut tx, &LoadKeys { objects, maybe_erased: ids, ..LoadKeys::default() })
                .await?;
        reader.refresh(&mut loaded.mirror, &loaded.data);
        // Another read of those would only add another dead letter.
        let ids: Vec<String> = found.iter().filter_map(|one| one.id.clone()).collect();
        let stuck = sweeps::fetched_in_vain(&mut tx, source, &ids).await?;
        self.summary.objects_read += found.len() as u64;

        // One that cannot be read is stored too, to become a dead letter.
        let differs = |one: &Found| {
            let differs =
                |snapshot| self.differs(sweep_key, one.livemode, snapshot, &loaded, &uncertain);
            one.snapshots.as_ref().is_none_or(|snapshots| snapshots.iter().any(differs))
        };
        let arrivals: Vec<_> = (found.into_iter())
            .filter(|one| reader.takes(one.livemode))
            .filter(|one| differs(one) && one.id.as_ref().is_none_or(|id| !stuck.contains(id)))
            .map(|one| one.into_arrival(source, reason))
            .collect();
        sweeps::check_off(&mut tx, sweep_key, checked_ids).await?;
        self.summary.differences += self.commit(tx, sweep_key, cursor, &arrivals).await?;
        Ok(())
    }

    /// Compares what we derive, so another API version's shape is no difference.
    fn differs(
        &self,
        sweep_key: SweepKey<'_>,
        livemode: bool,
        snapshot: &Snapshot,
        loaded: &Loaded,
        uncertain: &HashSet<Key>,
    ) -> bool {
        let (source, account) = (sweep_key.source.into(), sweep_key.account.into());
        let key =
            Key { source, account, livemode, kind: snapshot.kind.clone(), id: snapshot.id.clone() };
        let Some(stored) = loaded.mirror.current(&key) else {
            return !loaded.is_newer(&key.source, &key.id);
        };
        let mut state = guard::state_after(self.source.provider().rules(), Some(stored), snapshot);
        if loaded.is_erased(&key.source, key.identity()) {
            state.erase();
        }
        let has_ended = !stored.terminal && !snapshot.in_progress;
        let is_newer = guard::rank(snapshot, stored).is_ge()
            && (!guard::agrees(stored, &state) || has_ended || uncertain.contains(&key));
        // Facts count whichever snapshot wins.
        is_newer || state.facts != stored.state.facts
    }
}
