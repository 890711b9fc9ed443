//! The fields that we derive nothing from, which give a payload its real size of 3 to 6 kB.

use serde_json::{Value, json};

use crate::model::story::Story;

pub fn fill(object: &mut Value, story: &mut Story) {
    let (nulls, values) = match object["object"].as_str().unwrap_or_default() {
        "subscription" => subscription(object, story),
        "invoice" => invoice(object, story),
        "charge" => charge(story),
        "checkout.session" => (
            "after_expiration allow_promotion_codes billing_address_collection client_secret consent \
             consent_collection currency_conversion invoice locale payment_link recovered_from setup_intent \
             shipping_address_collection shipping_cost submit_type url",
            json!({
                "automatic_tax": automatic_tax(), "payment_method_types": ["card", "link"], "ui_mode": "hosted",
                "cancel_url": "https://shop.example.com/cart", "success_url": "https://shop.example.com/thanks",
                "customer_details": {"address": address(), "phone": null, "tax_exempt": "none", "tax_ids": []},
            }),
        ),
        "customer" => (
            "default_source description discount phone shipping test_clock",
            json!({
                "address": address(), "balance": 0, "delinquent": false, "preferred_locales": [], "tax_exempt": "none",
                "invoice_settings": nulls("custom_fields default_payment_method footer rendering_options"),
            }),
        ),
        _ => ("description payment_intent reason receipt_number transfer_reversal", json!({})),
    };
    add(object, self::nulls(nulls));
    add(object, values);
}

/// Never replaces what the model has set.
fn add(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        more.into_iter().for_each(|(key, value)| _ = object.entry(key).or_insert(value));
    }
}

fn nulls(names: &str) -> Value {
    names.split_whitespace().map(|name| (name, Value::Null)).collect()
}

fn address() -> Value {
    json!({"city": "Portland", "country": "US", "line1": "1 Example Street", "line2": null, "postal_code": "97201", "state": "OR"})
}

fn automatic_tax() -> Value {
    json!({"disabled_reason": null, "enabled": false, "liability": null})
}

fn subscription(object: &mut Value, story: &mut Story) -> (&'static str, Value) {
    let created = object["created"].clone();
    let item = &mut object["items"]["data"][0];
    add(
        &mut item["price"],
        nulls("custom_unit_amount lookup_key nickname tiers_mode transform_quantity"),
    );
    let price = json!({
        "active": true, "billing_scheme": "per_unit", "created": 1_700_000_000, "livemode": false, "metadata": {},
        "tax_behavior": "unspecified", "type": "recurring",
    });
    add(&mut item["price"], price);
    add(
        &mut item["price"]["recurring"],
        json!({"meter": null, "trial_period_days": null, "usage_type": "licensed"}),
    );
    let plan = json!({
        "id": item["price"]["id"], "object": "plan", "product": item["price"]["product"], "active": true,
        "amount": item["price"]["unit_amount"], "billing_scheme": "per_unit", "created": 1_700_000_000,
        "currency": "usd", "interval": "month", "interval_count": 1, "livemode": false, "metadata": {},
        "meter": null, "nickname": null, "tiers_mode": null, "transform_usage": null, "usage_type": "licensed",
    });
    add(
        item,
        json!({"plan": plan, "billing_thresholds": null, "created": created, "discounts": [], "metadata": {}, "tax_rates": []}),
    );
    let values = json!({
        "automatic_tax": automatic_tax(), "billing_cycle_anchor": created, "start_date": created, "plan": plan,
        "collection_method": "charge_automatically",
        "currency": "usd", "default_payment_method": format!("pm_{}", story.token(24)), "default_tax_rates": [],
        "discounts": [], "invoice_settings": {"account_tax_ids": null, "issuer": {"type": "self"}},
        "latest_invoice": format!("in_{}", story.token(24)), "payment_settings": payment_settings(),
        "trial_settings": {"end_behavior": {"missing_payment_method": "create_invoice"}},
    });
    let nulls = "application application_fee_percent billing_cycle_anchor_config billing_thresholds cancel_at \
         canceled_at days_until_due default_source description next_pending_invoice_item_invoice on_behalf_of \
         pause_collection pending_invoice_item_interval pending_setup_intent pending_update schedule test_clock \
         transfer_data trial_start";
    (nulls, values)
}

fn payment_settings() -> Value {
    let options =
        nulls("acss_debit bancontact card customer_balance konbini sepa_debit us_bank_account");
    json!({"payment_method_options": options, "payment_method_types": null, "default_mandate": null})
}

fn invoice(object: &mut Value, story: &mut Story) -> (&'static str, Value) {
    let (id, amount, created) =
        (object["id"].clone(), object["amount_due"].clone(), object["created"].clone());
    // Stripe mints these links afresh for each event.
    let link = format!("acct_1Example/test_{}", story.token(110));
    for line in object["lines"]["data"].as_array_mut().into_iter().flatten() {
        let values = json!({
            "id": format!("il_{}", story.token(24)), "currency": "usd", "description": "Monthly plan, billed in advance",
            "discount_amounts": [], "discountable": true, "discounts": [], "invoice": id, "livemode": false, "metadata": {},
            "pretax_credit_amounts": [], "subscription_item": format!("si_{}", story.token(14)), "taxes": [],
        });
        add(line, values);
    }
    let values = json!({
        "account_country": "US", "account_name": "Example Software", "amount_shipping": 0, "auto_advance": true,
        "automatic_tax": automatic_tax(), "customer_address": address(),
        "collection_method": "charge_automatically", "customer_tax_exempt": "none", "customer_tax_ids": [],
        "default_tax_rates": [], "discounts": [], "ending_balance": 0, "starting_balance": 0, "issuer": {"type": "self"},
        "hosted_invoice_url": format!("https://invoice.example.com/i/{link}?s=ap"),
        "invoice_pdf": format!("https://pay.example.com/invoice/{link}/pdf?s=ap"),
        "payment_settings": payment_settings(), "period_start": created, "period_end": created,
        "status_transitions": nulls("finalized_at marked_uncollectible_at paid_at voided_at"),
        "subtotal": amount, "total": amount, "total_excluding_tax": amount, "total_discount_amounts": [],
    });
    let nulls = "account_tax_ids application automatically_finalizes_at custom_fields customer_phone customer_shipping \
         default_payment_method default_source description due_date effective_at footer from_invoice \
         last_finalization_error latest_revision number on_behalf_of receipt_number rendering shipping_cost \
         shipping_details statement_descriptor test_clock webhooks_delivered_at";
    (nulls, values)
}

fn charge(story: &mut Story) -> (&'static str, Value) {
    let unavailable = json!({"status": "unavailable"});
    let card = json!({
        "authorization_code": story.rng.u32(100_000..999_999).to_string(), "brand": "visa", "country": "US",
        "checks": {"address_line1_check": "pass", "address_postal_code_check": "pass", "cvc_check": "pass"},
        "exp_month": 4, "exp_year": 2031, "fingerprint": story.token(16), "funding": "credit", "last4": "4242",
        "extended_authorization": {"status": "disabled"}, "incremental_authorization": unavailable,
        "multicapture": unavailable, "overcapture": unavailable, "network": "visa", "network_token": {"used": false},
        "network_transaction_id": story.rng.u64(..).to_string(), "regulated_status": "unregulated",
        "installments": null, "mandate": null, "three_d_secure": null, "wallet": null,
    });
    let values = json!({
        "balance_transaction": format!("txn_{}", story.token(24)), "payment_method": format!("pm_{}", story.token(24)),
        "billing_details": {"address": address(), "email": null, "name": null, "phone": null, "tax_id": null},
        "calculated_statement_descriptor": "EXAMPLE SOFTWARE", "description": "Payment to Example Software",
        "fraud_details": {}, "radar_options": {}, "payment_method_details": {"type": "card", "card": card},
        "outcome": {
            "advice_code": null, "network_advice_code": null, "network_decline_code": null, "reason": null,
            "network_status": "approved_by_network", "risk_level": "normal", "risk_score": story.rng.u8(..60),
            "seller_message": "Payment complete.", "type": "authorized",
        },
        "receipt_url": format!("https://pay.example.com/receipts/payment/{}", story.token(130)),
    });
    let nulls = "application application_fee application_fee_amount destination dispute failure_balance_transaction \
         failure_message on_behalf_of order receipt_email receipt_number review shipping source source_transfer \
         statement_descriptor statement_descriptor_suffix transfer_data transfer_group";
    (nulls, values)
}
