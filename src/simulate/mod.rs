//! Plays one step of a user's story against a running server, with no processor account.

pub mod posting;
mod progress;

use anyhow::{Context, Result, ensure};
use chrono::{SubsecRound, TimeDelta, Utc};

use crate::billing::NewEvent;
use crate::config::{Config, Source};
use crate::db::Pool;
use crate::providers::simulation::{Scene, Simulator, Step, Terms};
use posting::{Poster, Target, require_answer};
pub use progress::policy;

pub struct Stage<'a> {
    config: &'a Config,
    pool: &'a Pool,
    source: &'a Source,
    simulator: &'static dyn Simulator,
}

pub fn is_live_only(source: &Source) -> bool {
    source.reader.only_livemode == Some(true)
}

impl<'a> Stage<'a> {
    pub fn new(config: &'a Config, pool: &'a Pool, source: &'a Source) -> Result<Self> {
        let name = &source.name;
        ensure!(
            !is_live_only(source),
            "source `{name}` takes live events only; use `tallyhook dev`, or a source with `livemode = false`"
        );
        let simulator = source.provider().simulator().with_context(|| {
            format!("source `{name}` is of {}, which cannot be simulated; `can` works alike for a source that can be", source.provider_name)
        })?;
        Ok(Self { config, pool, source, simulator })
    }

    pub async fn customer_of(&self, user_id: &str) -> Result<String> {
        let mut times_erased = 0;
        loop {
            let id = self.simulator.customer_id(user_id, times_erased);
            if !progress::is_erased(self.pool, &self.source.name, &id).await? {
                return Ok(id);
            }
            times_erased += 1;
        }
    }

    /// Returns its events, once they have been applied.
    pub async fn play(
        &self,
        step: Step,
        user_id: &str,
        product: &str,
        mut terms: Terms,
        target: &Target,
    ) -> Result<Vec<NewEvent>> {
        let (name, customer_id) = (&self.source.name, self.customer_of(user_id).await?);
        let objects = progress::test_objects(self.pool, name, &customer_id).await?;
        // Each step gets a second of its own, so that quick steps keep their order.
        let after_last = objects.iter().map(|(_, as_of)| *as_of + TimeDelta::seconds(1));
        let bare = |id: &str| id.strip_prefix(&format!("{name}:")).unwrap_or(id).to_owned();
        terms.from = terms.from.as_deref().map(bare);
        let user_key = policy(self.pool).await?.user_keys.into_iter().next();
        let scene = Scene {
            step,
            terms,
            user_id: user_id.into(),
            customer_id,
            user_key: user_key.context("the policy has no `user_keys` to put the user's id in")?,
            product_id: bare(product),
            at: after_last.fold(Utc::now().trunc_subsecs(0), Ord::max),
            objects: objects.into_iter().map(|(object, _)| object.0).collect(),
        };

        let (poster, mut events) = (Poster::new(self.config, self.source, target)?, Vec::new());
        for body in self.simulator.play(&scene)? {
            let (answer, posted) = poster.post(None, serde_json::to_vec_pretty(&body)?).await?;
            require_answer(&answer)?;
            ensure!(
                answer.is_acknowledgement(),
                "the server answered {} {}",
                answer.status,
                answer.text
            );
            events.extend(posted);
        }
        let deadline = poster.deadline();
        for event in &events {
            let applied = poster.until_applied(self.pool, event, deadline).await;
            applied.with_context(|| format!("{} ({})", event.event_type, event.event_id))?;
        }
        Ok(events)
    }
}
