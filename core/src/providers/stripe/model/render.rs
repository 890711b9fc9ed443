//! The model's facts as Stripe's objects, in the shape of an API version.

use serde_json::{Value, json};

use super::{Account, Version};
use crate::model::story::merge;

impl Account {
    pub(super) fn render(&self, id: &str, version: Version) -> Value {
        let facts = &self.facts[id];
        let kind = facts["_kind"].as_str().unwrap_or_default();
        let mut object =
            json!({"id": id, "object": kind, "created": facts["_created"], "metadata": {}});
        for name in ["status", "currency", "amount", "metadata", "email", "name"] {
            if let Some(value) = facts.get(name) {
                object[name] = value.clone();
            }
        }
        for name in ["balance_transaction", "failure_balance_transaction"] {
            if let Some(id) = facts.get(format!("_{name}")) {
                object[name] = id.clone();
            }
        }
        if kind != "refund" {
            object["livemode"] = json!(false);
        }
        if let Some(customer) = facts.get("customer_id") {
            object["customer"] = customer.clone();
        }
        let particulars = match kind {
            "subscription" => subscription(id, facts, version),
            "invoice" => invoice(facts, version),
            "payment" => self.render_charge(id, facts, version),
            "invoice_payment" => json!({
                "invoice": facts["invoice_id"],
                "payment": {"type": "charge", "charge": facts["payment_id"]},
            }),
            "refund" => json!({"charge": facts["payment_id"]}),
            "dispute" => {
                json!({"charge": facts["payment_id"], "balance_transactions": facts["_transactions"]})
            }
            "checkout" => json!({
                "object": "checkout.session", "mode": facts["mode"],
                "status": if facts["status"] == "expired" { "expired" } else { "complete" },
                "payment_status": match facts["status"].as_str() {
                    Some("paid") => "paid",
                    Some("saved") => "no_payment_required",
                    _ => "unpaid",
                },
                "subscription": facts["subscription_id"], "payment_intent": facts["payment_intent_id"],
                "client_reference_id": facts["reference"], "amount_total": facts["amount"],
            }),
            _ => Value::Null,
        };
        merge(&mut object, particulars);
        object
    }

    fn render_charge(&self, id: &str, facts: &Value, version: Version) -> Value {
        // Only an event's type tells that a hold has expired.
        let status =
            if facts["status"] == "expired" { &json!("succeeded") } else { &facts["status"] };
        let mut charge = json!({
            "object": "charge", "status": status, "amount_captured": facts["amount_captured"], "captured": facts["_captured"],
            "amount_refunded": facts["_refunded"], "refunded": facts["_refunded"] == facts["amount"],
            "paid": status == "succeeded", "failure_code": facts["failure_code"],
            "payment_intent": facts["payment_intent_id"],
        });
        if version < Version::Basil {
            charge["invoice"] = facts["_invoice"].clone();
        }
        if version == Version::Old {
            let ours = |(_, facts): &(&String, &Value)| {
                facts["_kind"] == "refund" && facts["payment_id"] == id
            };
            let refunds = self.facts.iter().filter(ours).map(|(id, _)| self.render(id, version));
            charge["refunds"] = list(refunds.collect(), format!("/v1/charges/{id}/refunds"));
        }
        charge
    }
}

fn list(data: Vec<Value>, url: String) -> Value {
    json!({"object": "list", "total_count": data.len(), "data": data, "has_more": false, "url": url})
}

fn subscription(id: &str, facts: &Value, version: Version) -> Value {
    let plan = &facts["items"][0];
    let mut item = json!({
        "id": id.replace("sub_", "si_"), "object": "subscription_item", "subscription": id,
        "quantity": plan["quantity"],
        "price": {
            "id": plan["price_id"], "object": "price", "product": plan["product_id"],
            "unit_amount": facts["_unit_amount"], "currency": "usd", "recurring": {"interval": "month", "interval_count": 1},
        },
    });
    let mut subscription = json!({
        "cancel_at_period_end": facts["cancel_at_period_end"] == true && facts["_flexible"] != true,
        "cancel_at": facts["cancel_at"], "trial_end": facts["trial_end"], "ended_at": facts["ended_at"],
        "cancellation_details": {"comment": null, "feedback": null, "reason": facts["_reason"]},
        "pause_collection": (facts["_collection_paused"] == true).then(|| json!({"behavior": "void"})),
    });
    let holder = if version == Version::Basil { &mut item } else { &mut subscription };
    for name in ["current_period_start", "current_period_end"] {
        holder[name] = facts[name].clone();
    }
    subscription["items"] = list(vec![item], format!("/v1/subscription_items?subscription={id}"));
    subscription
}

fn invoice(facts: &Value, version: Version) -> Value {
    let mut invoice = json!({
        "amount_due": facts["amount_due"], "amount_paid": facts["amount_paid"],
        "attempt_count": facts["attempt_count"], "attempted": facts["attempt_count"] != 0,
        "next_payment_attempt": facts["next_attempt_at"], "billing_reason": facts["billing_reason"],
    });
    let lines = facts["_lines"].as_array().into_iter().flatten().map(|facts| line(facts, version));
    invoice["lines"] = list(lines.collect(), "/v1/invoices/lines".into());
    let link = json!({"subscription": facts["subscription_id"]});
    match version {
        Version::Basil => {
            invoice["parent"] =
                json!({"type": "subscription_details", "subscription_details": link})
        }
        _ => merge(&mut invoice, link),
    }
    invoice
}

fn line(facts: &Value, version: Version) -> Value {
    let item = &facts["item"];
    let mut line = json!({
        "object": "line_item", "amount": facts["amount"], "quantity": item["quantity"], "period": {"start": facts["start"], "end": facts["end"]},
    });
    let particulars = match version {
        Version::Basil => json!({
            "pricing": {"type": "price_details", "price_details": {"price": item["price_id"], "product": item["product_id"]}},
            "parent": {"type": "subscription_item_details", "subscription_item_details": {"proration": facts["proration"]}},
        }),
        _ => {
            json!({"type": "subscription", "proration": facts["proration"], "price": {"id": item["price_id"], "product": item["product_id"]}})
        }
    };
    merge(&mut line, particulars);
    line
}
