//! Reads Stripe's balance, and all that bears on one payment's money.

use std::ops::RangeInclusive;

use async_trait::async_trait;
use serde_json::{Value, json};

use super::api::StripeApi;
use super::balance;
use crate::billing::{Kind, Timestamp};
use crate::http::api_client::{ApiError, Dated, escaped};
use crate::payload::fields::Fields;
use crate::providers::api::{Api, BalanceApi, Listing, Page};
use crate::providers::content::{Account, Pointer};

fn made_in(path: &str, period: RangeInclusive<Timestamp>) -> Listing {
    let [from, to] = [period.start(), period.end()].map(Timestamp::timestamp);
    format!("{path}?limit=100&created[gte]={from}&created[lte]={to}")
}

#[async_trait]
impl BalanceApi for StripeApi {
    fn entries_in(&self, period: RangeInclusive<Timestamp>) -> Listing {
        made_in("/v1/balance_transactions", period)
    }

    fn payouts_in(&self, period: RangeInclusive<Timestamp>) -> Listing {
        made_in("/v1/payouts", period)
    }

    /// Manual and instant payouts never get this far.
    fn can_itemise(&self, payout: &Value) -> bool {
        payout["reconciliation_status"] == "completed"
    }

    async fn list_paid_out(
        &self,
        account: &Account,
        payout_id: &str,
        page: Option<&str>,
    ) -> Result<Page<Dated<Value>>, ApiError> {
        let id = escaped(payout_id).unwrap_or_default();
        let listing = format!("/v1/balance_transactions?limit=100&payout={id}");
        let mut page = self.list(account, &listing, page).await?;
        for fields in page.items.iter_mut().filter_map(|item| item.value.as_object_mut()) {
            fields.insert(balance::PAYOUT.into(), json!(payout_id));
        }
        Ok(page)
    }

    /// The charge gets its refunds inside it, as old API versions have them.
    async fn complete_money(
        &self,
        account: &Account,
        mut charge: Dated<Value>,
    ) -> Result<Vec<Dated<Value>>, ApiError> {
        let id = charge.value.id("id").as_deref().and_then(escaped).unwrap_or_default();
        let request = |list| self.get(account, format!("/v1/{list}?limit=100&charge={id}"));
        let refunds = self.whole_list(&request("refunds")).await?;
        (charge.value["refunds"], charge.read_by) = (refunds.value, refunds.read_by);

        // Only its transaction tells whether the rest of a hold is counted as a refund.
        if charge.value["amount_captured"] != charge.value["amount"]
            && let Some(id) = charge.value.id("balance_transaction")
            && let pointer = (Pointer { id, kind: Some(Kind::balance_transaction()), path: None })
            && let Some(transaction) = self.retrieve(account, &pointer).await?
        {
            charge.value["balance_transaction"] = transaction.value;
        }
        let disputes = self.whole_list(&request("disputes")).await?;
        let disputes = disputes.value.list("data").iter().map(|one| disputes.with(one.clone()));
        Ok([charge].into_iter().chain(disputes).collect())
    }

    fn entries_named_by(&self, object: &Value) -> Vec<String> {
        let holders = [object].into_iter().chain(object.list("refunds.data"));
        let own = holders.flat_map(|holder| {
            ["balance_transaction", "failure_balance_transaction"].map(|field| holder.id(field))
        });
        own.chain(object.list("balance_transactions").iter().map(|one| one.id("")))
            .flatten()
            .collect()
    }
}
