//! A source's settings, and its API key.

use std::time::Duration;

use anyhow::Result;
use chrono::Utc;

use super::endpoints;
use super::findings::{Findings, Verdict};
use crate::checkout::Seller;
use crate::config::Source;
use crate::db::Pool;
use crate::http::api_client::ApiError;
use crate::messages::recipients::Listener;
use crate::providers::{Account, Api};
use crate::reconcile::{self, Upstream};
use crate::sources::keys;

pub async fn check(
    source: &Source,
    pool: Option<&Pool>,
    listeners: &[Listener],
    findings: &mut Findings,
) -> Result<()> {
    let (subject, provider) = (&format!("source {}", source.name), source.provider());
    if let Some(advice) = provider.advice(&source.reader.options) {
        findings.add(Verdict::Warning, subject, advice);
    }
    if let Some(seller) = Seller::of(source)? {
        let proved = match pool {
            Some(pool) => {
                keys::load(pool, &source.name).await.ok().flatten().filter(|key| key.is_proved)
            }
            None => None,
        };
        // No such price exists, but to be told so proves the key.
        let tried = async {
            seller
                .api
                .offer("0")
                .await
                .or_else(|error| if error.is_malformed() { Ok(None) } else { Err(error) })?;
            seller.require_account(proved.and_then(|key| key.owner).as_deref()).await
        };
        match tried.await {
            Ok(()) => findings.add(Verdict::Ok, subject, "`write_key` reads prices"),
            Err(error) => findings.add(
                Verdict::Failure,
                subject,
                format!("with `write_key`: {}", error.to_string().replace("api_key", "write_key")),
            ),
        }
    }
    let Some(settings) = &source.reconciliation else {
        match provider.api() {
            Some(_) => findings.add(Verdict::Warning, subject, "no `api_key`, so lost webhooks will not heal, and the endpoint's events cannot be checked"),
            None => findings.add(Verdict::Unknown, subject, format!("{} has no API by which to check the endpoint", source.provider_name)),
        }
        return Ok(());
    };
    let upstream = Upstream::connect(source, settings)?;
    let api = &*upstream.api;
    // Whatever keeps this from being known is reported below, or with the database.
    if let Some(pool) = pool
        && let Ok((reconcile::Verdict::Refused(refusal), _)) = upstream.examine_key(pool).await
    {
        findings.add(Verdict::Failure, subject, refusal);
    }
    if !api.has_own_account() {
        findings.add(
            Verdict::Unknown,
            subject,
            "an organization's key is not tried without `account`",
        );
    } else if check_key(subject, api, settings.balance, findings).await {
        let unknown = |finding| vec![(Verdict::Unknown, finding)];
        let judged = match api.webhook_endpoints().await {
            Ok(Some(endpoints)) => endpoints::judge(source, listeners, &endpoints),
            Ok(None) => unknown("its API does not say which events the endpoint sends".into()),
            Err(error) => unknown(format!("cannot see which events the endpoint sends: {error}")),
        };
        judged.into_iter().for_each(|(verdict, finding)| findings.add(verdict, subject, finding));
    }
    Ok(())
}

/// Each kind needs a permission of its own. Returns whether the key works at all.
async fn check_key(
    subject: &str,
    api: &dyn Api,
    reads_balance: bool,
    findings: &mut Findings,
) -> bool {
    let (failures, account) = (findings.failures, Account::default());
    let mut listings = api.all_listings();
    listings.dedup_by(|a, b| a.split('?').next() == b.split('?').next());
    let last_minute = || Utc::now() - Duration::from_mins(1)..=Utc::now();
    if let Some(balance) = api.balance().filter(|_| reads_balance) {
        listings.extend([balance.entries_in(last_minute()), balance.payouts_in(last_minute())]);
    }
    for listing in [None].into_iter().chain(listings.iter().map(Some)) {
        let error = match listing {
            None => api.list_events(&account, last_minute(), None).await.err(),
            Some(listing) => match api.list(&account, listing, None).await {
                Err(error) if api.is_not_offered(listing, &error) => None,
                page => page.err(),
            },
        };
        let others_may_work = matches!(error, None | Some(ApiError::Forbidden { .. }));
        error.into_iter().for_each(|error| findings.add(Verdict::Failure, subject, error));
        if !others_may_work {
            return false;
        }
    }
    if findings.failures == failures {
        let balance = if reads_balance { ", and the balance" } else { "" };
        findings.add(
            Verdict::Ok,
            subject,
            format!("the API key reads events and every kind that has a table{balance}"),
        );
    }
    true
}
