//! Stripe's read API.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::http::StatusCode;
use chrono::Utc;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::{access, balance};
use crate::billing::{Key, Kind, Timestamp};
use crate::http::api_client::{
    ApiClient, ApiError, ApiRequest, Dated, Diagnosis, ErrorReply, escaped,
};
use crate::http::id_pages::IdPages;
use crate::payload::fields::Fields;
use crate::providers::api::{
    Api, ApiSpec, BalanceApi, ListedEvent, Listing, Page, WebhookEndpoint,
};
use crate::providers::content::{Account, Pointer};
use crate::providers::fetched::asked_for;

pub const SPEC: ApiSpec = ApiSpec {
    live_url: "https://api.stripe.com",
    test_url: "https://api.stripe.com",
    requests_per_second: 5.0,
    livemode_of_key: |key| {
        key.split('_').find_map(|part| matches!(part, "live" | "test").then_some(part == "live"))
    },
    needs_client_id: false,
    connect: |client, _, own| Box::new(StripeApi::new(client, own)),
};

const PAGES: IdPages =
    IdPages { after_parameter: "starting_after", id_path: "id", has_more: "has_more" };
const SUBSCRIPTIONS: &str = "/v1/subscriptions?limit=100&status=all";
const INVOICE_PAYMENTS: &str = "/v1/invoice_payments?limit=100";
const EMBEDDED_ITEMS_MAX: usize = 1000;
/// Stripe goes on serving its old versions.
pub const VERSION: &str = "2026-12-16.endive";

/// Each kind, the prefixes of its ids, and its path, in the order of a backfill.
const RESOURCES: &[(&str, &[&str], &str)] = &[
    ("subscription", &["sub_"], "/v1/subscriptions"),
    ("customer", &["cus_"], "/v1/customers"),
    ("product", &["prod_"], "/v1/products"),
    ("price", &["price_"], "/v1/prices"),
    ("invoice", &["in_"], "/v1/invoices"),
    ("payment_intent", &["pi_"], "/v1/payment_intents"),
    ("refund", &["re_", "pyr_"], "/v1/refunds"),
    ("payment", &["ch_", "py_"], "/v1/charges"),
    ("dispute", &["dp_", "du_"], "/v1/disputes"),
    ("checkout", &["cs_"], "/v1/checkout/sessions"),
];

/// Kinds that have no table of their own, and so are read only when a row is uncertain.
const RETRIEVED_ONLY: &[(&str, &[&str], &str)] = &[
    ("balance_transaction", &[], "/v1/balance_transactions"),
    ("credit_note", &[], "/v1/credit_notes"),
    ("invoice_payment", &[], "/v1/invoice_payments"),
    ("payment_method", &[], "/v1/payment_methods"),
    ("payout", &[], "/v1/payouts"),
    ("setup_intent", &[], "/v1/setup_intents"),
    ("subscription_schedule", &[], "/v1/subscription_schedules"),
];

/// A context is a path of accounts, and leads to the last.
pub fn account_in(context: &str) -> &str {
    context.rsplit('/').next().unwrap_or(context)
}

fn account_refused_on(refusal: &str) -> Option<String> {
    Some(refusal.split_once("on account '")?.1.split_once('\'')?.0.into())
}

pub(super) struct StripeApi {
    pub(super) client: Arc<ApiClient>,
    /// The setting `account`.
    own: Option<String>,
    key_owner: OnceCell<Option<String>>,
}

impl StripeApi {
    pub(super) fn new(client: Arc<ApiClient>, own: Option<&str>) -> Self {
        Self { client, own: own.map(String::from), key_owner: OnceCell::new() }
    }

    fn has_organization_key(&self) -> bool {
        self.client.key().split('_').nth(1) == Some("org")
    }

    /// The header that chooses an account. A context starts from the owner of the key.
    fn account_header(&self, account: &Account) -> Option<(&'static str, String)> {
        // Format 1 stored contexts that lead elsewhere.
        let context =
            account.context.as_deref().filter(|context| account_in(context) == account.id);
        let context = match (context, self.has_organization_key()) {
            (Some(context), true) => context.into(),
            (None, true) => {
                let path = self.own.iter().chain([&account.id]).filter(|id| !id.is_empty());
                Vec::from_iter(path.map(String::as_str)).join("/")
            }
            (Some(context), false) => {
                let below_own = |own| context.strip_prefix(own)?.strip_prefix('/');
                self.own.as_deref().and_then(below_own).unwrap_or(context).into()
            }
            (None, false) if account.id.is_empty() => return None,
            (None, false) => return Some(("stripe-account", account.id.clone())),
        };
        (!context.is_empty()).then_some(("stripe-context", context))
    }

    pub(super) fn get(&self, account: &Account, path: String) -> ApiRequest {
        let mut headers = vec![
            ("authorization", format!("Bearer {}", self.client.key())),
            ("stripe-version", VERSION.into()),
        ];
        let for_connected_account = !account.id.is_empty();
        headers.extend(self.account_header(account));
        ApiRequest { path, headers, for_connected_account, ..ApiRequest::default() }
    }

    async fn page(
        &self,
        request: &ApiRequest,
        after: Option<&str>,
    ) -> Result<Page<Dated<Value>>, ApiError> {
        let Page { items, next, .. } =
            Page::after_id(&self.client, request.clone(), diagnose, &PAGES, after).await?;
        Ok(Page::new(items.iter().map(|item| item.parse(request)).collect::<Result<_, _>>()?, next))
    }

    /// Makes an object what we store. A subscription embeds only its first items, so this replaces
    /// them with the whole list.
    async fn prepare(&self, account: &Account, object: &mut Dated<Value>) -> Result<(), ApiError> {
        balance::drop_personal_fields(&mut object.value);
        let truncated =
            object.value["object"] == "subscription" && object.value.at("items.has_more") == true;
        let Some(id) = object.value.id("id").filter(|_| truncated).as_deref().and_then(escaped)
        else {
            return Ok(());
        };
        let path = format!("/v1/subscription_items?limit=100&subscription={id}");
        let Dated { value, read_by, .. } = self.whole_list(&self.get(account, path)).await?;
        (object.value["items"]["data"], object.read_by) = (value["data"].clone(), read_by);
        object.value["items"]["has_more"] = value["has_more"].clone();
        Ok(())
    }

    /// An order's lines, as an object of their own. For an order that the API does not have, it is
    /// an empty part of a list, which tells nothing and is not asked for again.
    async fn lines(&self, account: &Account, id: &str) -> Result<Option<Dated<Value>>, ApiError> {
        let Some(order) = id.strip_suffix(Key::LINES_SUFFIX).and_then(escaped) else {
            return Ok(None);
        };
        let path = match order.starts_with("in_") {
            true => format!("/v1/invoices/{order}/lines?limit=100"),
            false => format!("/v1/checkout/sessions/{order}/line_items?limit=100"),
        };
        let mut list = match self.whole_list(&self.get(account, path)).await {
            Err(ApiError::Status { status: StatusCode::NOT_FOUND, .. }) => {
                let now = Utc::now();
                Dated { value: json!({"data": [], "has_more": true}), as_of: now, read_by: now }
            }
            list => list?,
        };
        (list.value["id"], list.value["object"]) = (json!(id), json!(Kind::lines()));
        Ok(Some(list))
    }

    /// What a summary's event would say, with the whole of its list.
    async fn summary(
        &self,
        account: &Account,
        customer: &str,
    ) -> Result<Option<Dated<Value>>, ApiError> {
        let Some(escaped) = escaped(customer) else { return Ok(None) };
        let path = format!("/v1/entitlements/active_entitlements?limit=100&customer={escaped}");
        let list = match self.whole_list(&self.get(account, path)).await {
            Err(ApiError::Status { status: StatusCode::NOT_FOUND, .. }) => return Ok(None),
            list => list?,
        };
        let value = json!({
            "id": access::summary_id(customer), "object": access::SUMMARY, "customer": customer,
            "entitlements": list.value,
        });
        Ok(Some(Dated { value, ..list }))
    }

    /// Up to `EMBEDDED_ITEMS_MAX` items, in the shape of one page.
    pub(super) async fn whole_list(&self, request: &ApiRequest) -> Result<Dated<Value>, ApiError> {
        let reply = self.client.call(request, diagnose).await?;
        let (_, mut after) = PAGES.read(&reply.value).map_err(|cause| request.failed(cause))?;
        let mut first = reply.parse(request)?;
        let mut items = first.items(request, "data")?.to_vec();
        while after.is_some() && items.len() < EMBEDDED_ITEMS_MAX {
            let page = self.page(request, after.as_deref()).await?;
            for item in page.items {
                first.read_by = item.read_by;
                items.push(item.value);
            }
            after = page.next;
        }
        Ok(Dated { value: json!({"data": items, "has_more": after.is_some()}), ..first })
    }

    /// The account to which a key belongs, unless it is an organization's.
    async fn account_of_key(&self) -> Result<Option<String>, ApiError> {
        let request = self.get(&Account::default(), "/v1/account".into());
        match self.client.read(&request, diagnose).await {
            Ok(reply) => reply
                .value
                .id("id")
                .map(Some)
                .ok_or_else(|| request.failed("the reply is no account")),
            // Few restricted keys may read the account, but the refusal names it.
            Err(ApiError::Forbidden { detail, .. }) => Ok(account_refused_on(&detail)),
            Err(error) if error.is_refusal() || error.is_hopeless() => Ok(None),
            Err(error) => Err(error),
        }
    }
}

pub(super) fn diagnose(reply: &ErrorReply) -> Diagnosis {
    let code = reply.body.at("error.code");
    let advice = reply.headers.get("stripe-should-retry").map(|advice| advice == "true");
    Diagnosis {
        detail: reply.body.text("error.message"),
        retry: advice.or((code == "rate_limit").then_some(true)),
        account_gone: code == "account_invalid",
    }
}

#[async_trait]
impl Api for StripeApi {
    async fn webhook_endpoints(&self) -> Result<Option<Vec<WebhookEndpoint>>, ApiError> {
        let request = self.get(&Account::default(), "/v1/webhook_endpoints?limit=100".into());
        let reply = self.client.read(&request, diagnose).await?;
        let is_enabled = |one: &Value| one["status"] == "enabled";
        let list = reply.items(&request, "data")?;
        Ok(Some(WebhookEndpoint::all_in(list, "url", "enabled_events", is_enabled)))
    }

    fn has_own_account(&self) -> bool {
        self.own.is_some() || !self.has_organization_key()
    }

    async fn own_account(&self) -> Result<Option<String>, ApiError> {
        match &self.own {
            Some(own) => Ok(Some(own.clone())),
            None => self.key_owner().await,
        }
    }

    /// The setting `account` chooses what an organization's key reads, and proves nothing of another.
    async fn key_owner(&self) -> Result<Option<String>, ApiError> {
        match self.has_organization_key() {
            true => Ok(self.own.clone()),
            false => self.key_owner.get_or_try_init(|| self.account_of_key()).await.cloned(),
        }
    }

    fn allowance(&self, payments: i64) -> Option<i64> {
        Some((500 * payments).max(10_000))
    }

    fn event_retention(&self) -> Option<Duration> {
        Some(Duration::from_hours(30 * 24))
    }

    async fn list_events(
        &self,
        account: &Account,
        period: RangeInclusive<Timestamp>,
        page: Option<&str>,
    ) -> Result<Page<ListedEvent>, ApiError> {
        let [from, to] = [period.start(), period.end()].map(Timestamp::timestamp);
        let request = self
            .get(account, format!("/v1/events?limit=100&created[gte]={from}&created[lte]={to}"));
        Ok(Page::after_id(&self.client, request, diagnose, &PAGES, page).await?.into_events())
    }

    fn swept_listings(&self) -> Vec<Listing> {
        vec![SUBSCRIPTIONS.into()]
    }

    fn all_listings(&self) -> Vec<Listing> {
        let listings = RESOURCES.iter().flat_map(|(kind, _, path)| match *kind {
            "subscription" => vec![SUBSCRIPTIONS.into()],
            "price" => vec![format!("{path}?limit=100"), format!("{path}?limit=100&active=false")],
            _ => vec![format!("{path}?limit=100")],
        });
        listings.chain([INVOICE_PAYMENTS.into()]).collect()
    }

    fn is_not_offered(&self, listing: &str, refusal: &ApiError) -> bool {
        // An API that does not know them still names the invoice on its charge.
        listing == INVOICE_PAYMENTS
            && matches!(refusal, ApiError::Status { status: StatusCode::NOT_FOUND, .. })
    }

    async fn list(
        &self,
        account: &Account,
        listing: &str,
        page: Option<&str>,
    ) -> Result<Page<Dated<Value>>, ApiError> {
        let mut page = self.page(&self.get(account, listing.into()), page).await?;
        for mut object in std::mem::take(&mut page.items) {
            match self.prepare(account, &mut object).await {
                Ok(()) => page.items.push(object),
                Err(error @ ApiError::AccountGone) => return Err(error),
                Err(error) if error.is_refusal() || error.is_hopeless() => page.skipped.push(error),
                Err(error) => return Err(error),
            }
        }
        Ok(page)
    }

    fn has_catalogue(&self) -> bool {
        true
    }

    async fn retrieve(
        &self,
        account: &Account,
        pointer: &Pointer,
    ) -> Result<Option<Dated<Value>>, ApiError> {
        if pointer.kind == Some(Kind::lines()) {
            return self.lines(account, &pointer.id).await;
        } else if let Some(customer) = access::customer_of_summary(&pointer.id) {
            return self.summary(account, customer).await;
        }
        let Some(path) = locate(pointer) else { return Ok(None) };
        let request = self.get(account, path);
        let Some(mut object) = self.client.retrieve(&request, diagnose).await? else {
            return Ok(None);
        };
        asked_for(&request, &pointer.id, &object.value)?;
        self.prepare(account, &mut object).await?;
        Ok(Some(object))
    }

    fn balance(&self) -> Option<&dyn BalanceApi> {
        Some(self)
    }

    fn livemode_of(&self, object: &Value) -> Option<bool> {
        object.flag("livemode")
    }
}

/// The path at which to read one object, if there is one.
fn locate(pointer: &Pointer) -> Option<String> {
    let known =
        RESOURCES.iter().chain(RETRIEVED_ONLY).find(|(kind, prefixes, _)| match &pointer.kind {
            Some(wanted) => wanted.as_str() == *kind,
            None => prefixes.iter().any(|prefix| pointer.id.starts_with(prefix)),
        });
    if let Some((_, _, path)) = known {
        return Some(format!("{path}/{}", escaped(&pointer.id)?));
    }
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/_-".contains(&byte);
    let on_the_api = |path: &String| {
        (path.starts_with("/v1/") || path.starts_with("/v2/")) && path.bytes().all(plain)
    };
    pointer.path.clone().filter(on_the_api)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_keys_account() {
        let refusal = "The provided key 'rk_live_***x' does not have the required permissions for this endpoint on account 'acct_1A2b'. Having the 'rak_x' permission would allow this request to continue.";
        assert_eq!(account_refused_on(refusal).as_deref(), Some("acct_1A2b"));
        assert_eq!(account_refused_on("Forbidden"), None);
    }
}
