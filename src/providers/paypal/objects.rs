//! PayPal's resources as neutral snapshots. A resource's type is one of our words for PayPal's shapes,
//! since it has two of payments and three of taking money back.

use serde_json::Value;

use super::{money, subscriptions};
use crate::billing::{Extent, Key, Kind, Line, Snapshot, State, Timestamp};
use crate::payload::Unreadable;
use crate::payload::fields::{Fields, compact, step};
use crate::providers::fetched::lines_snapshot;

const ORDER_STATUSES: &[&[&str]] = &[&["CREATED"], &["APPROVED"], &["COMPLETED", "VOIDED"]];

/// An event's name says it better than its `resource_type`, which calls a reversal a sale.
pub fn type_in(event: &Value) -> &str {
    let name = event["event_type"].as_str().unwrap_or_default();
    let stated = event["resource_type"].as_str().unwrap_or_default();
    match name.rsplit_once('.').unwrap_or_default() {
        ("PAYMENT.SALE" | "PAYMENT.CAPTURE", "REVERSED") => "reversal",
        ("PAYMENT.SALE" | "PAYMENT.CAPTURE", "REFUNDED")
            if !matches!(stated, "sale" | "capture") =>
        {
            "refund"
        }
        ("PAYMENT.SALE", _) => "sale",
        ("PAYMENT.CAPTURE", _) => "capture",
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
    Some(if r#type == "reversal" { format!("reversal_{id}") } else { id })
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
        state,
        data,
        ..Snapshot::default()
    };
    own.evidence.first = event_type.ends_with(".CREATED");
    let mut derived = Vec::new();
    match r#type {
        "subscription" => subscriptions::read(resource, event_type, &mut own),
        "sale" | "capture" => derived.extend(money::payment(r#type, resource, &mut own)?),
        "refund" | "reversal" => money::taken_back(r#type, resource, &mut own)?,
        "dispute" => money::dispute(resource, &mut own)?,
        "order" => derived.extend(order(resource, &mut own)?),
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

fn plan(plan: &Value, state: &mut State) {
    let cycles = plan.list("billing_cycles").iter();
    let regular =
        cycles.rev().find(|cycle| cycle["tenure_type"] == "REGULAR").unwrap_or(&Value::Null);
    (state.unit_amount, state.currency) =
        money::read(regular, "pricing_scheme.fixed_price").ok().flatten().unzip();
    state.product_id = plan.id("product_id");
    state.active = state.status.as_ref().map(|status| status == "ACTIVE");
    state.interval = regular.text("frequency.interval_unit").map(|unit| unit.to_lowercase());
    state.interval_count = regular.at("frequency.interval_count").as_i64();
}

/// An order is paid only by a capture's own event, which adds to the same row.
fn order(order: &Value, own: &mut Snapshot) -> Result<Option<Snapshot>, Unreadable> {
    let units = order.list("purchase_units");
    let amounts: Vec<_> =
        units.iter().map(|unit| money::read(unit, "amount")).collect::<Result<_, _>>()?;
    let total = amounts
        .into_iter()
        .flatten()
        .reduce(|(sum, currency), (amount, _)| (sum.saturating_add(amount), currency));
    (own.state.amount, own.state.currency) = total.unzip();
    own.state.reference = units.iter().find_map(|unit| unit.text("custom_id"));
    (own.state.payment_intent_id, own.state.mode) = (Some(own.id.clone()), Some("payment".into()));
    // Its events can share a second, and a partial snapshot has no other evidence.
    own.sequence = step(own.state.status.as_deref(), ORDER_STATUSES);
    own.extent = Extent::Partial;
    let id = own.id.clone() + Key::LINES_SUFFIX;
    Ok(lines(order).map(|lines| lines_snapshot(id, own.as_of, Some(lines))))
}

/// `None` unless the order lists its items. An item's `sku` is its product.
pub fn lines(order: &Value) -> Option<Vec<Line>> {
    let line = |item: &Value| {
        let quantity: Option<i64> =
            item["quantity"].as_str().and_then(|quantity| quantity.parse().ok());
        let [unit, tax] = ["unit_amount", "tax"]
            .map(|path| money::read(item, path).ok().flatten().map(|money| money.0));
        let amount = unit
            .zip(quantity)
            .and_then(|(unit, quantity)| (unit + tax.unwrap_or(0)).checked_mul(quantity));
        Line { product_id: item.id("sku"), quantity, amount, ..Line::default() }
    };
    let items = order.list("purchase_units").iter().flat_map(|unit| unit.list("items"));
    Some(Vec::from_iter(items.map(line))).filter(|lines| !lines.is_empty())
}
