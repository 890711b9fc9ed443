//! PayPal's resources as neutral snapshots. A resource's type is one of our words for PayPal's shapes,
//! since it has two of payments and three of taking money back.

use serde_json::Value;

use super::{amount, contested, money, orders, subscriptions};
use crate::billing::{Kind, Length, Snapshot, State, Timestamp};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, compact};

pub const REVERSAL_PREFIX: &str = "reversal_";

/// An event's name says it better than its `resource_type`, which may call a reversal or a refund a sale.
pub fn type_in(event: &Value) -> &str {
    let name = event["event_type"].as_str().unwrap_or_default();
    match name.rsplit_once('.').unwrap_or_default() {
        ("PAYMENT.SALE" | "PAYMENT.CAPTURE", "REVERSED") => "reversal",
        ("PAYMENT.SALE" | "PAYMENT.CAPTURE", "REFUNDED")
            if !money::is_refunded_payment(&event["resource"]) =>
        {
            "refund"
        }
        ("PAYMENT.SALE", _) => "sale",
        ("PAYMENT.CAPTURE", _) => "capture",
        ("PAYMENT.AUTHORIZATION", _) => "authorization",
        ("PAYMENT.REFUND", _) => "refund",
        ("CUSTOMER.DISPUTE", _) => "dispute",
        ("CHECKOUT.ORDER", _) => "order",
        ("CATALOG.PRODUCT", _) => "product",
        _ if name.starts_with("BILLING.SUBSCRIPTION.") => "subscription",
        _ if name.starts_with("BILLING.PLAN.") => "plan",
        _ => "",
    }
}

pub fn kind_of(r#type: &str) -> Kind {
    match r#type {
        "sale" | "capture" => Kind::Payment,
        "reversal" => Kind::Dispute,
        "order" => Kind::Checkout,
        "plan" => Kind::Price,
        same => same.into(),
    }
}

pub fn id_of(r#type: &str, resource: &Value) -> Option<String> {
    let id = resource.id("id").or(resource.id("dispute_id"))?;
    // A reversal may have its sale's id, and must not be taken for the sale.
    Some(if r#type == "reversal" { format!("{REVERSAL_PREFIX}{id}") } else { id })
}

/// There is no customer object. A subscription or an order describes its payer.
pub fn payer(resource: &Value) -> &Value {
    let places = ["subscriber", "payer.payer_info", "payer"].map(|path| resource.at(path));
    places.into_iter().find(|payer| payer.is_object()).unwrap_or(&Value::Null)
}

/// `event_type` is empty for a resource that was fetched. Its own snapshot comes first.
pub fn read(
    r#type: &str,
    resource: &Value,
    event_type: &str,
    as_of: Timestamp,
) -> Result<Vec<Snapshot>, Unreadable> {
    let Some(id) = id_of(r#type, resource).filter(|_| !r#type.is_empty()) else {
        return Ok(Vec::new());
    };
    let state = State {
        status: resource.text("status").or(resource.text("state")),
        customer_id: payer(resource).id("payer_id"),
        ..State::default()
    };
    let (created_at, data) = (resource.time("create_time"), compact(resource));
    let mut own = Snapshot {
        kind: kind_of(r#type),
        id,
        as_of,
        created_at,
        updated_at: resource.time("update_time").max(resource.time("status_update_time")),
        state,
        data,
        ..Snapshot::default()
    };
    own.evidence.first = event_type.ends_with(".CREATED");
    let mut derived = Vec::new();
    match r#type {
        "subscription" => subscriptions::read(resource, event_type, &mut own),
        "sale" | "capture" => derived.extend(money::payment(r#type, resource, &mut own)?),
        "authorization" => derived.extend(money::authorization(resource, &mut own)?),
        "refund" => money::taken_back(r#type, resource, &mut own)?,
        "reversal" => {
            money::taken_back(r#type, resource, &mut own)?;
            derived.extend(contested::told_by_reversal(&own));
        }
        "dispute" => {
            money::dispute(resource, &mut own)?;
            derived.extend(contested::told_by_case(&own, resource));
        }
        "order" => derived.extend(orders::read(resource, &mut own)?),
        "plan" => plan(resource, &mut own.state),
        _ => own.state.name = resource.text("name"),
    }
    derived.extend(customer(payer(resource), &own));
    derived.insert(0, own);
    Ok(derived)
}

fn customer(payer: &Value, own: &Snapshot) -> Option<Snapshot> {
    let names =
        ["name.given_name", "name.surname", "first_name", "last_name"].map(|path| payer.text(path));
    let name =
        Some(Vec::from_iter(names.into_iter().flatten()).join(" ")).filter(|name| !name.is_empty());
    let state = State {
        email: payer.text("email_address").or(payer.text("email")),
        name,
        ..State::default()
    };
    Some(Snapshot {
        as_of: own.as_of,
        ..own.about_other(Kind::Customer, payer.id("payer_id")?, state)
    })
}

/// The first version of plans has other names, and counts in text.
fn plan(plan: &Value, state: &mut State) {
    let last_regular = |cycles, field: &str| {
        let mut cycles = plan.list(cycles).iter().rev();
        cycles.find(|cycle| cycle[field] == "REGULAR").unwrap_or(&Value::Null)
    };
    let (new, old) = (
        last_regular("billing_cycles", "tenure_type"),
        last_regular("payment_definitions", "type"),
    );
    let price = |cycle, path| amount::read(cycle, path).ok().flatten();
    (state.unit_amount, state.currency) =
        price(new, "pricing_scheme.fixed_price").or(price(old, "amount")).unzip();
    state.product_id = plan.id("product_id");
    state.active = state.status.as_ref().map(|status| status == "ACTIVE");
    let unit = new.text("frequency.interval_unit").or(old.text("frequency"));
    state.interval = unit.map(|unit| unit.to_lowercase());
    let old_count = old.text("frequency_interval").and_then(|count| count.parse().ok());
    state.interval_count = new.at("frequency.interval_count").as_i64().or(old_count);
    let trials = plan.list("billing_cycles").iter().filter(|cycle| cycle["tenure_type"] == "TRIAL");
    let length = |cycle: &Value| {
        let [count, cycles] = ["frequency.interval_count", "total_cycles"]
            .map(|path| cycle.at(path).as_i64().unwrap_or(1));
        Length::of(
            &cycle.text("frequency.interval_unit")?.to_lowercase(),
            count.saturating_mul(cycles),
        )
    };
    state.trial = trials.filter_map(length).reduce(Length::plus);
}
