//! Whether an API key reads the account that the source's webhooks come from. Nothing that a key finds
//! is stored before this has been asked, since another account's key works just as well.

use anyhow::{Result, ensure};
use chrono::TimeDelta;

use super::pass::await_workers;
use super::sweeps;
use super::upstream::Upstream;
use super::verdict::{Verdict, WrongAccount};
use crate::db::Pool;
use crate::http::api_client::ApiError;
use crate::providers::{self, Account, Pointer};
use crate::sources::keys::{self, Reported, SourceKey};
use crate::sources::replicas;

const TRIED_MAX: i64 = 10;
/// The right key can miss an object or two, such as a draft whose deletion we never heard of.
const MISSES_THAT_CONDEMN: usize = 3;

enum Trial {
    Found,
    Missed(usize),
}

impl Upstream {
    pub async fn last_verdict(&self) -> Option<Verdict> {
        self.verdict.lock().await.clone()
    }

    /// A key that has been proved costs no request. A refusal raises the alert `wrong_account`.
    pub async fn judge_key(&self, pool: &Pool) -> Result<Verdict> {
        let mut last = self.verdict.lock().await;
        let verdict = self.weigh_key(pool).await?;
        if let Verdict::Refused(refusal) = &verdict {
            self.complain(pool, refusal).await?;
        } else if verdict == Verdict::Proved && *last != Some(Verdict::Proved) {
            // These may have been put off while the key, or the one before it, was in doubt.
            sweeps::hurry_fetches(pool, &self.reader.source).await?;
        }
        Ok(last.insert(verdict).clone())
    }

    pub async fn complain(&self, pool: &Pool, refusal: &WrongAccount) -> Result<()> {
        let detail = format!("Refused: {refusal}.");
        Ok(replicas::complain(pool, "wrong_account", &self.reader.source, &detail).await?)
    }

    async fn weigh_key(&self, pool: &Pool) -> Result<Verdict> {
        let (verdict, accepted) = self.examine_key(pool).await?;
        match accepted {
            Some(key) if !keys::accept(pool, &self.reader.source, &key).await? => {
                Ok(self.examine_key(pool).await?.0)
            }
            _ => Ok(verdict),
        }
    }

    /// Changes nothing. Also returns what the source is to remember of the key, if anything.
    pub async fn examine_key(&self, pool: &Pool) -> Result<(Verdict, Option<SourceKey>)> {
        let (source, livemode) = (&self.reader.source, self.reader.default_livemode);
        let mut key = SourceKey {
            owner: self.key_owner().await?.map(String::from),
            livemode: Some(livemode),
            digest: Some(self.digest.clone()),
            is_proved: false,
        };
        let known = keys::load(pool, source).await?;
        let conflict = known.as_ref().and_then(|known| conflict(known, &key));
        let proved = known.as_ref().filter(|known| known.is_proved);
        let refused = |reason| Ok((Verdict::Refused(WrongAccount(reason)), None));
        if let Some((ours, its)) = self.own_account().await?.zip(key.owner.as_ref())
            && ours != *its
        {
            return refused(format!(
                "the API key reads the account {its}, and `account` is {ours}"
            ));
        }
        match (proved, conflict.clone()) {
            (Some(_), Some(conflict)) => return refused(conflict),
            (Some(known), None) if known.digest == key.digest => {
                return Ok((Verdict::Proved, None));
            }
            _ => {}
        }
        // The API has said that it is the same account, which outweighs a miss or two.
        let is_vouched_for =
            proved.is_none_or(|known| known.owner.is_some() && key.owner.is_some());
        match self.try_key(&self.reported(pool).await?).await? {
            Trial::Found => key.is_proved = true,
            Trial::Missed(count)
                if count >= MISSES_THAT_CONDEMN || count > 0 && !is_vouched_for =>
            {
                return refused(format!(
                    "the API key finds none of {count} objects that signed webhooks reported, so it reads another account"
                ));
            }
            Trial::Missed(_) => match conflict {
                Some(conflict) if keys::has_objects(pool, source).await? => {
                    return refused(conflict);
                }
                _ if proved.is_some() => return Ok((Verdict::Unproved, None)),
                _ => {}
            },
        }
        Ok((if key.is_proved { Verdict::Proved } else { Verdict::Unproved }, Some(key)))
    }

    /// What to try a key on. Webhooks that are stored and not yet applied may be all the evidence there is.
    async fn reported(&self, pool: &Pool) -> Result<Vec<Reported>> {
        let (source, livemode) = (&self.reader.source, self.reader.default_livemode);
        // Asked first, since a worker may apply the last of them between the two questions.
        let is_behind = keys::has_untried_webhooks(pool, source).await?;
        let reported = keys::reported(pool, source, livemode, TRIED_MAX).await?;
        if reported.len() >= MISSES_THAT_CONDEMN || !is_behind {
            return Ok(reported);
        }
        let left = await_workers(pool, source).await?;
        let reported = keys::reported(pool, source, livemode, TRIED_MAX).await?;
        ensure!(
            reported.len() >= MISSES_THAT_CONDEMN || left == 0,
            "the API key cannot be checked until a server has applied the stored webhooks"
        );
        Ok(reported)
    }

    async fn try_key(&self, reported: &[Reported]) -> Result<Trial, ApiError> {
        if !self.api.has_own_account() {
            return Ok(Trial::Missed(0));
        }
        let (account, mut missed) = (Account::default(), 0);
        for Reported { kind, id, .. } in reported {
            let pointer = Pointer { id: id.clone(), kind: Some(kind.as_str().into()), path: None };
            match self.api.retrieve(&account, &pointer).await {
                Ok(Some(_)) => return Ok(Trial::Found),
                Ok(None) => missed += 1,
                Err(error) if error.is_hopeless() => missed += 1,
                Err(error) if error.is_refusal() => {}
                Err(error) => return Err(error),
            }
        }
        // The objects may be gone, or the key may not read them, while their events are still listed.
        let newest = reported.iter().max_by_key(|one| one.occurred_at);
        if let Some(Reported { occurred_at, .. }) = newest {
            let around =
                *occurred_at - TimeDelta::seconds(1)..=*occurred_at + TimeDelta::seconds(1);
            let listed = self.api.list_events(&account, around, None).await.map(|page| page.items);
            let mut events = (listed.iter().flatten()).flat_map(|one| {
                providers::unpack(self.reader.provider, &one.headers, one.body.as_bytes())
            });
            if events.any(|event| reported.iter().any(|one| one.event_id == event.event_id)) {
                return Ok(Trial::Found);
            }
        }
        Ok(Trial::Missed(missed))
    }
}

fn conflict(known: &SourceKey, key: &SourceKey) -> Option<String> {
    let mode = |livemode| if livemode { "live" } else { "test" };
    match (known.owner.as_ref().zip(key.owner.as_ref()), known.livemode.zip(key.livemode)) {
        (Some((ours, its)), _) if ours != its => {
            Some(format!("the API key reads the account {its}, and the source is {ours}"))
        }
        (_, Some((ours, its))) if ours != its => Some(format!(
            "the API key reads {} data, and the source has {} data",
            mode(its),
            mode(ours)
        )),
        _ => None,
    }
}
