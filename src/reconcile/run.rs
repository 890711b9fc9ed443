//! Takes a pass through each of a source's accounts, and records how it went.

use anyhow::{Result, anyhow, bail, ensure};
use tokio::time::sleep;
use tracing::{instrument, warn};

use super::pass::{Job, LEASE_LOST, Pass};
use super::sweeps::{self, LEASE, Lease, Verdict};
use super::verdict::{self, WrongAccount};
use crate::db::{self, Pool};
use crate::http::api_client::ApiError;
use crate::payload::one_line;
use crate::providers::Account;
use crate::sources::{accounts, keys};

const PAUSED: &str =
    "the object sweep is paused: half of the API's read allowance for 30 days is used";
const BALANCE_PAUSED: &str = "the object sweep is paused, and so is the balance sweep: half of the API's read allowance for 30 days is used";
const NO_ACCOUNT: &str =
    "an organization's key reads the accounts that events have named, and none has; set `account`";

impl Pass<'_> {
    /// Does the job, records how it went, and gives up the lease.
    #[instrument(name = "reconcile", level = "debug", skip_all, fields(source = self.source.name))]
    pub async fn run(&mut self, job: Job) -> Result<()> {
        let (context, pool, lease) = (self.context, self.pool, self.lease);
        let ended = tokio::select! {
            result = self.cover_accounts(job) => Some(result),
            () = hold(pool, lease) => Some(Err(anyhow!(LEASE_LOST))),
            () = context.stopping.cancelled() => None,
        };
        let failure = ended.as_ref().and_then(|result| result.as_ref().err());
        // Our own database's trouble passes quickly, so it does not wait for the next turn.
        let ours = failure.and_then(|error| error.downcast_ref::<db::Error>());
        let ours = ours.is_some_and(|error| error.is_transient() || error.is_statement_timeout());
        let error = failure.map(|error| one_line(&format!("{error:#}")));
        let paused =
            self.paused.then_some(if self.settings.balance { BALANCE_PAUSED } else { PAUSED });
        let verdict = Verdict { succeeded: error.is_none(), remark: error.as_deref().or(paused) };
        if let Some(paused) = paused {
            warn!(source = self.source.name, "{paused}");
        }
        let is_refused = failure.is_some_and(anyhow::Error::is::<WrongAccount>);
        let counts = ended.is_some() && job != Job::Backfill && !ours && !is_refused;
        let reads = self.upstream.client.take_reads();
        self.summary.requests += reads.own + reads.connected;
        let released = sweeps::release(pool, lease, reads, counts.then_some(verdict)).await;
        ended.unwrap_or_else(|| Err(anyhow!("interrupted; the next run resumes here")))?;
        Ok(released?)
    }

    async fn cover_accounts(&mut self, job: Job) -> Result<()> {
        if let verdict::Verdict::Refused(refusal) = self.upstream.judge_key(self.pool).await? {
            return Err(refusal.into());
        }
        if let Some(older) = keys::older_source(self.pool, &self.source.name).await? {
            bail!(
                "it is the same account as the source {older}, so it is not swept; see the alert `same_account`"
            );
        }
        if job != Job::Scheduled {
            sweeps::skip_back_off(self.pool, &self.source.name).await?;
        }
        let (source, mut first_error) = (self.source.name.as_str(), None);
        let (mut unreadable, mut key_works) = (Vec::new(), false);
        for account in self.accounts(job).await? {
            let skipped_before = self.summary.skipped_for.len();
            let covered = self.cover(&account, job).await;
            if account.is_connected() {
                let reasons = self.summary.skipped_for[skipped_before..].iter_mut();
                reasons.for_each(|reason| *reason = format!("account {}: {reason}", account.id));
            }
            let Err(error) = covered else {
                key_works |= self.summary.skipped_for.len() == skipped_before;
                continue;
            };
            // One account's trouble is no reason to neglect the others.
            match error.downcast_ref() {
                Some(ApiError::BadKey { .. }) if account.id.is_empty() => return Err(error),
                None => return Err(error),
                Some(_) if account.id.is_empty() => first_error = first_error.or(Some(error)),
                Some(cause) if cause.is_lasting() => unreadable.push((account.id, error)),
                Some(_) => {
                    first_error =
                        first_error.or(Some(error.context(format!("account {}", account.id))))
                }
            }
        }
        for (account, error) in unreadable {
            // If no account could be read, the key is the likelier cause.
            if key_works || matches!(error.downcast_ref(), Some(ApiError::AccountGone)) {
                let error = one_line(&format!("{error:#}"));
                warn!(
                    source,
                    account, error, "An account cannot be read; sweeps leave it out for a day"
                );
                accounts::set_aside(self.pool, source, &account, &error).await?;
            } else {
                first_error.get_or_insert(error.context(format!("account {account}")));
            }
        }
        if job == Job::Backfill {
            sweeps::forget_finished_backfills(self.pool, source).await?;
        }
        first_error.map_or_else(|| self.summary.require_whole(), Err)
    }

    /// The source's own comes first.
    async fn accounts(&self, job: Job) -> Result<Vec<Account>> {
        let source = &self.source.name;
        // If asking fails, the sweeps report the same trouble, and the next pass asks again.
        if let Ok(Some(id)) = self.upstream.own_account().await {
            accounts::set_own(self.pool, source, &id).await?;
        }
        let own = self.upstream.api.has_own_account().then(Account::default);
        let connected = accounts::connected(self.pool, source).await?.into_iter();
        let connected = connected.map(|one| Account { id: one.account, context: one.context });
        let all = Vec::from_iter(own.into_iter().chain(connected));
        ensure!(job != Job::Backfill || !all.is_empty(), NO_ACCOUNT);
        Ok(all)
    }

    async fn cover(&mut self, account: &Account, job: Job) -> Result<()> {
        if job == Job::Backfill {
            self.backfill(account).await?;
        } else {
            let swept = self.sweep_events(account).await;
            self.go_on_after(swept, account)?;
            self.sweep_objects(account, job).await?;
        }
        let swept = self.sweep_balance(account, job).await;
        self.go_on_after(swept, account)
    }

    /// A key may read objects though it may not read events, or the balance.
    fn go_on_after(&mut self, swept: Result<()>, account: &Account) -> Result<()> {
        match swept.as_ref().err().and_then(|error| error.downcast_ref::<ApiError>()) {
            Some(error) if !error.is_about_account(account.is_connected()) => {
                self.summary.skip_list(error);
                Ok(())
            }
            _ => swept,
        }
    }
}

/// Keeps the lease, and returns once it is lost.
async fn hold(pool: &Pool, lease: &Lease) {
    loop {
        sleep(LEASE / 4).await;
        let renewed = async {
            let mut tx = pool.begin().await?;
            let held = sweeps::renew(&mut tx, lease).await?;
            tx.commit().await.map(|()| held)
        };
        if let Ok(false) = renewed.await {
            return;
        }
    }
}
