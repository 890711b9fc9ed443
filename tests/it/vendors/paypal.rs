//! PayPal, as its own sources describe it. Nothing here reaches PayPal: each source has a stand-in.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use axum::extract::Query;
use axum::http::{StatusCode, Uri};
use chrono::{SecondsFormat, TimeDelta, Utc};

use crate::support::*;

/// Answers every request for a certificate alike, and counts them.
pub struct StandIn {
    pub url: String,
    pub reply: Arc<Mutex<(StatusCode, String)>>,
    pub requests: Arc<AtomicUsize>,
}

impl StandIn {
    pub async fn start(pem: &str) -> Self {
        let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", socket.local_addr().unwrap());
        let (reply, requests) =
            (Arc::new(Mutex::new((StatusCode::OK, pem.to_owned()))), Arc::new(AtomicUsize::new(0)));
        let (answer, count) = (reply.clone(), requests.clone());
        let router = axum::Router::new().fallback(async move || {
            count.fetch_add(1, Ordering::SeqCst);
            let (status, text) = answer.lock().unwrap().clone();
            (status, [("location", "/elsewhere")], text)
        });
        tokio::spawn(async { axum::serve(socket, router).await });
        Self { url, reply, requests }
    }

    pub fn settings(&self, webhook_id: &str) -> String {
        format!(
            "sources.paypal = {{ provider = 'paypal', secrets = ['other', '{webhook_id}'], certificate_url = '{}' }}",
            self.url
        )
    }
}

/// A certificate for `key`, under an issuer that nobody trusts.
pub fn certificate(key: &impl rcgen::PublicKeyData, name: &str, last_year: i32) -> String {
    let issuer = rcgen::Issuer::new(
        rcgen::CertificateParams::default(),
        rcgen::KeyPair::generate().unwrap(),
    );
    let mut parameters = rcgen::CertificateParams::default();
    parameters.distinguished_name.push(rcgen::DnType::CommonName, name);
    parameters.not_after = rcgen::date_time_ymd(last_year, 1, 1);
    parameters.signed_by(key, &issuer).unwrap().pem()
}

pub const NAME: &str = "messageverificationcerts.paypal.com";
const CERTIFICATES: &str = "https://api.paypal.com/v1/notifications/certs";

/// Signed by hand, from PayPal's formula.
fn request(key: &rcgen::KeyPair, transmission: &str, url: &str, body: &str) -> Signed {
    use base64::prelude::*;
    use rcgen::SigningKey;
    let text = format!(
        "{transmission}|2026-01-01T00:00:00Z|8PT597110X|{}",
        crc32fast::hash(body.as_bytes())
    );
    let headers = vec![
        ("paypal-transmission-id", transmission.into()),
        ("paypal-transmission-time", "2026-01-01T00:00:00Z".into()),
        ("paypal-transmission-sig", BASE64_STANDARD.encode(key.sign(text.as_bytes()).unwrap())),
        ("paypal-cert-url", url.into()),
        ("paypal-auth-algo", "SHA256withRSA".into()),
    ];
    Signed { headers, body: body.into() }
}

async fn start() -> (App, StandIn, Sender, rcgen::KeyPair) {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
    let stand_in = StandIn::start(&certificate(&key, NAME, 2200)).await;
    let app = App::start(&stand_in.settings("8PT597110X")).await;
    let sender = Sender::to(app.server.public, "paypal").unwrap();
    (app, stand_in, sender, key)
}

#[tokio::test]
async fn a_certificate_is_fetched_once_and_a_failed_fetch_is_a_503() {
    let (app, stand_in, sender, key) = start().await;
    let post =
        async |url: &str| sender.post(request(&key, "t-1", url, r#"{"id":"WH-1"}"#)).await.status;
    let (url, good) = (format!("{CERTIFICATES}/CERT-1"), stand_in.reply.lock().unwrap().clone());
    let bad = [
        (StatusCode::INTERNAL_SERVER_ERROR, good.1.clone()),
        (StatusCode::FOUND, good.1.clone()),
        (StatusCode::OK, "<html>".into()),
        (StatusCode::OK, good.1.clone() + &" ".repeat(20_000)),
        (StatusCode::OK, certificate(&key, "www.paypal.com", 2200)),
    ];
    for reply in bad {
        *stand_in.reply.lock().unwrap() = reply;
        assert_eq!(post(&url).await, 503);
    }
    *stand_in.reply.lock().unwrap() = (StatusCode::OK, certificate(&key, NAME, 2020));
    assert_eq!(post(&format!("{CERTIFICATES}/CERT-expired")).await, 400);
    assert_eq!(post(&format!("{}/v1/notifications/certs/CERT-1", stand_in.url)).await, 400);
    app.check("SELECT count(*) FROM events", "0").await;

    *stand_in.reply.lock().unwrap() = good;
    assert_eq!(join_all((0..10).map(|_| post(&url))).await, [200; 10]);
    assert_eq!(stand_in.requests.load(Ordering::SeqCst), 7);

    // Unknown certificates use up the allowance, and the known one still works.
    stand_in.reply.lock().unwrap().0 = StatusCode::NOT_FOUND;
    for number in 0..40 {
        assert_eq!(post(&format!("{CERTIFICATES}/CERT-unknown-{number}")).await, 503);
    }
    assert!(stand_in.requests.load(Ordering::SeqCst) < 41);
    assert_eq!(post(&url).await, 200);
}

#[tokio::test]
async fn a_transmission_cannot_be_reused_for_a_body_with_the_same_crc() {
    let (app, _stand_in, sender, key) = start().await;
    // Words of one length and one CRC32 can replace each other anywhere.
    let [real, forged] = ["plumless", "buckeroo"].map(|id| format!(r#"{{"id":"{id}"}}"#));
    assert_eq!(crc32fast::hash(real.as_bytes()), crc32fast::hash(forged.as_bytes()));
    let url = format!("{CERTIFICATES}/CERT-1");
    // The second is a resend, which stores no event.
    for transmission in ["t-1", "t-2"] {
        assert_eq!(sender.post(request(&key, transmission, &url, &real)).await.status, 200);
        let answer = sender
            .post(Signed {
                body: forged.clone().into(),
                ..request(&key, transmission, &url, &real)
            })
            .await;
        assert_eq!(answer.status, 400);
        assert_has(&answer.text, "already been used with another body");
    }
    app.check("SELECT event_id FROM events", "plumless").await;
}

#[tokio::test]
async fn unsafe_or_partial_settings_are_refused() {
    for (settings, error) in [
        ("secrets = ['WEBHOOK_ID']", "needs `livemode = false`"),
        ("secrets = ['1'], certificate_url = 'http://example.com'", "must be a loopback address"),
        (
            "secrets = ['1'], api_key = 'secret', api_url = 'http://127.0.0.1:1'",
            "`client_id` is missing",
        ),
    ] {
        let database =
            Database::new(&format!("sources.paypal = {{ provider = 'paypal', {settings} }}")).await;
        assert_has(&database.run(&["status"]).await.failure(), error);
    }
    let database = Database::new("sources.paypal = { provider = 'paypal', secrets = ['1'] }").await;
    assert_has(
        &database.run(&["send", "--source", "paypal", "-"]).await.failure(),
        "`certificate_url`",
    );
}

/// An API whose every status and body the test chooses, given a path and its query. Returns the
/// settings that point a source at it.
pub async fn scripted_api(
    source: &str,
    script: impl Fn(&str, &HashMap<String, String>) -> (u16, Value) + Clone + Send + Sync + 'static,
) -> String {
    let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    let answer = async move |uri: Uri, Query(query): Query<HashMap<String, String>>| {
        let (status, body) = script(uri.path(), &query);
        (StatusCode::from_u16(status).unwrap(), axum::Json(body))
    };
    tokio::spawn(async { axum::serve(socket, axum::Router::new().fallback(answer)).await });
    format!(
        "sources.{source}.api_key = 'secret-key'\nsources.{source}.api_url = '{url}'
         sources.{source}.reconcile = {{ grace = '0s', requests_per_second = 10000 }}\n"
    )
}

/// What an account with nothing in it answers.
fn nothing_at(path: &str) -> (u16, Value) {
    let body = match path.rsplit('/').next().unwrap() {
        "token" => json!({"access_token": "t"}),
        "balances" => json!({"account_id": "OURS"}),
        "webhooks-events" => json!({"events": []}),
        "transactions" => json!({"transaction_details": [], "total_pages": 0}),
        "plans" | "subscriptions" | "disputes" => json!({"links": []}),
        _ => return (404, json!({"name": "RESOURCE_NOT_FOUND"})),
    };
    (200, body)
}

fn days_ago(days: i64) -> String {
    (Utc::now() - TimeDelta::days(days)).to_rfc3339_opts(SecondsFormat::Secs, true)
}

fn usd(value: &str) -> Value {
    json!({"value": value, "currency_code": "USD"})
}

fn told(name: &str, days: i64, resource: &Value) -> Value {
    json!({"id": format!("WH-{}", fastrand::u64(..)), "event_type": name, "create_time": days_ago(days), "resource": resource})
}

/// It pays the order with the same id.
fn capture(id: &str, status: &str) -> Value {
    json!({
        "id": id, "status": status, "amount": usd("50.00"), "custom_id": "42", "create_time": "2026-01-01T00:00:00Z",
        "supplementary_data": {"related_ids": {"order_id": format!("O{id}")}},
    })
}

fn row(id: &str, code: &str, value: &str, days: i64) -> Value {
    json!({
        "transaction_id": id, "transaction_event_code": code, "transaction_amount": usd(value), "transaction_status": "S",
        "transaction_initiation_date": days_ago(days).replace('Z', "+0000"), "paypal_reference_id": "C1",
    })
}

/// A search that refuses a window with more than three rows.
fn search(rows: &[Value], query: &HashMap<String, String>) -> (u16, Value) {
    let window = query["start_date"].as_str()..query["end_date"].as_str();
    let rows = rows
        .iter()
        .filter(|row| window.contains(&row["transaction_initiation_date"].as_str().unwrap()));
    match Vec::from_iter(rows.map(|row| json!({"transaction_info": row}))) {
        rows if rows.len() > 3 => {
            (400, json!({"name": "RESULTSET_TOO_LARGE", "message": "Narrow it"}))
        }
        rows => (200, json!({"transaction_details": rows, "total_pages": 1})),
    }
}

/// An account with these rows, in which the app may read the captures whose ids begin with C.
async fn seller_with(rows: Vec<Value>) -> Seller {
    let api = scripted_api("paypal", move |path, query| {
        match path.strip_prefix("/v2/payments/captures/") {
            Some(id) if id.starts_with('C') => (200, capture(id, "COMPLETED")),
            Some("FOREIGN") => (403, json!({"name": "NOT_AUTHORIZED"})),
            _ if path.ends_with("/transactions") => search(&rows, query),
            _ => nothing_at(path),
        }
    });
    Seller::start(Processor::named("paypal"), &api.await).await
}

const PAYMENTS: &str = "SELECT string_agg(id, ' ' ORDER BY id) FROM payments";
const NET: &str = "SELECT (SELECT sum(amount) FROM ledger), sum(gross) FROM balance_entries";
const PURCHASE: &str = "SELECT status, amount_returned FROM purchases";

#[tokio::test]
async fn a_backfill_goes_past_payments_that_the_app_may_not_read() {
    let rows = [("C1", 1), ("FOREIGN", 40), ("UNKNOWN", 41), ("C2", 42), ("C3", 400)];
    let shop = seller_with(rows.map(|(id, days)| row(id, "T0006", "50.00", days)).into()).await;
    shop.run(&["backfill"]).await;
    shop.until(PAYMENTS, "C1 C2 C3").await;
}

#[tokio::test]
async fn a_backfill_divides_a_month_that_has_too_many_rows() {
    let days = [32, 34, 36, 38, 50, 52, 200].into_iter().enumerate();
    let shop = seller_with(
        days.map(|(at, days)| row(&format!("C{at}"), "T0006", "50.00", days)).collect(),
    )
    .await;
    shop.run(&["backfill"]).await.success();
    shop.until(PAYMENTS, "C0 C1 C2 C3 C4 C5 C6").await;
}

#[tokio::test]
async fn a_subscriptions_payment_is_imported_though_the_path_of_sales_does_not_know_it() {
    let shop = seller_with(vec![row("C1", "T0002", "50.00", 3)]).await;
    shop.run(&["backfill"]).await.success();
    shop.until(NET, "5000|5000").await;
}

#[tokio::test]
async fn a_backfill_finds_a_chargeback_and_its_event_does_not_book_it_again() {
    let shop =
        seller_with(vec![row("C1", "T0006", "50.00", 9), row("T1", "T1201", "-50.00", 5)]).await;
    shop.run(&["backfill"]).await.success();
    shop.drain().await;
    shop.check(NET, "0|0").await;
    shop.check(PURCHASE, "disputed|5000").await;
    shop.hear(&[&told("PAYMENT.CAPTURE.REVERSED", 5, &reversal("R1"))]).await;
    shop.check(NET, "0|0").await;
    shop.check(PURCHASE, "disputed|5000").await;
}

#[tokio::test]
async fn only_an_app_without_subscriptions_is_whole_without_a_list() {
    for (refused, is_whole) in [
        (&["/plans", "/subscriptions"][..], true),
        (&["/subscriptions"], false),
        (&["/transactions"], false),
        (&["/disputes"], false),
    ] {
        let api = scripted_api("paypal", move |path, _| {
            match refused.iter().any(|list| path.ends_with(list)) {
                true => (403, json!({"name": "NOT_AUTHORIZED"})),
                false => nothing_at(path),
            }
        });
        let shop = Seller::start(Processor::named("paypal"), &api.await).await;
        let ran = shop.run(&["backfill"]).await;
        drop(if is_whole { ran.success() } else { ran.failure() });
    }
}

#[tokio::test]
async fn an_error_with_the_status_200_is_neither_a_list_nor_an_object() {
    for (wrong, error) in [
        ("/plans", "no list `plans`"),
        ("/transactions", "no list `transaction_details`"),
        ("/C1", "not the object"),
    ] {
        let api = scripted_api("paypal", move |path, query| match path {
            _ if path.ends_with(wrong) => (200, json!({"name": "INTERNAL_ERROR", "links": []})),
            "/v1/reporting/transactions" => search(&[row("C1", "T0006", "50.00", 3)], query),
            _ => nothing_at(path),
        });
        let shop = Seller::start(Processor::named("paypal"), &api.await).await;
        assert_has(&shop.run(&["backfill"]).await.failure(), error);
    }
}

#[tokio::test]
async fn a_subscription_that_is_fetched_fails_from_its_failed_payment() {
    let api = FakeApi::start(Processor::named("paypal")).unwrap();
    let billing = json!({"failed_payments_count": 1, "last_payment": {"time": "2026-01-01T10:00:00Z"}, "last_failed_payment": {"time": "2026-02-01T10:00:00Z"}});
    put(
        &api,
        "",
        "subscriptions",
        json!({"id": "I-1", "status": "ACTIVE", "plan_id": "P-1", "billing_info": billing}),
    );
    let shop = Seller::start(Processor::named("paypal"), &api_settings("paypal", &api)).await;
    shop.run(&["backfill"]).await.success();
    shop.until("SELECT state ->> 'failing_since' FROM stored_objects", "2026-02-01T10:00:00Z")
        .await;
    assert_eq!(shop.reconcile().await["differences"], 0);
}

#[tokio::test]
async fn a_refund_is_a_refund_whatever_its_event_calls_it() {
    let shop = Seller::start(Processor::named("paypal"), "").await;
    let amount = json!({"total": "30.00", "currency": "USD"});
    let sale = json!({"id": "S1", "state": "completed", "amount": amount});
    let refund = json!({"id": "R1", "sale_id": "S1", "state": "completed", "amount": amount});
    for resource in [refund, with(sale.clone(), json!({"state": "refunded"}))] {
        let event = told("PAYMENT.SALE.REFUNDED", 1, &resource);
        shop.hear(&[&with(event, json!({"resource_type": "sale"}))]).await;
    }
    shop.hear(&[&told("PAYMENT.SALE.COMPLETED", 2, &sale)]).await;
    shop.check("SELECT id, status FROM payments", "S1|refunded").await;
    shop.check("SELECT payment_id, amount FROM ledger ORDER BY 2", "S1|-3000\nS1|3000").await;
}

#[tokio::test]
async fn an_orders_discount_and_tax_are_shared_by_its_items() {
    let items = [("a", "10.00", "1"), ("b", "10.00", "2"), ("free", "0.00", "1")].map(
        |(sku, price, count)| json!({"sku": sku, "unit_amount": usd(price), "quantity": count}),
    );
    let breakdown =
        json!({"discount": usd("12.00"), "tax_total": usd("2.00"), "shipping": usd("30.00")});
    let unit =
        json!({"amount": with(usd("50.00"), json!({"breakdown": breakdown})), "items": items});
    let order = json!({"id": "OC1", "status": "APPROVED", "purchase_units": [unit]});
    let api = FakeApi::start(Processor::named("paypal")).unwrap();
    put(&api, "", "orders", order.clone());
    // With a key, the lines come from the API alone.
    for (settings, events) in [(String::new(), 2), (api_settings("paypal", &api), 1)] {
        let shop = Seller::start(Processor::named("paypal"), &settings).await;
        let paid = told("PAYMENT.CAPTURE.COMPLETED", 1, &capture("C1", "COMPLETED"));
        shop.hear(&[&paid, &told("CHECKOUT.ORDER.APPROVED", 2, &order)][..events]).await;
        shop.until("SELECT product_id, amount FROM purchases ORDER BY 1", "a|666\nb|1334\nfree|0")
            .await;
    }
}

#[tokio::test]
async fn an_order_fails_with_its_pending_capture_and_is_paid_by_another() {
    let shop = Seller::start(Processor::named("paypal"), "").await;
    let second = with(capture("C1", "COMPLETED"), json!({"id": "C2"}));
    for (name, days, resource, status) in [
        ("PAYMENT.CAPTURE.PENDING", 9, capture("C1", "PENDING"), "pending"),
        ("CHECKOUT.ORDER.COMPLETED", 9, json!({"id": "OC1", "status": "COMPLETED"}), "pending"),
        ("PAYMENT.CAPTURE.DENIED", 5, capture("C1", "DECLINED"), "failed"),
        ("PAYMENT.CAPTURE.PENDING", 8, capture("C1", "PENDING"), "failed"),
        ("PAYMENT.CAPTURE.COMPLETED", 1, second, "paid"),
    ] {
        shop.hear(&[&told(name, days, &resource)]).await;
        shop.check("SELECT status FROM purchases", status).await;
    }
    shop.check(NET, "5000|5000").await;
}

#[tokio::test]
async fn an_old_plan_has_its_price_and_its_interval() {
    let shop = Seller::start(Processor::named("paypal"), "").await;
    let definitions = [("REGULAR", "Month", "3", "27"), ("TRIAL", "Day", "7", "1")].map(|(kind, unit, count, price)| {
        json!({"type": kind, "frequency": unit, "frequency_interval": count, "amount": {"value": price, "currency": "EUR"}})
    });
    let plan = json!({"id": "P-1", "state": "ACTIVE", "payment_definitions": definitions});
    shop.hear(&[&told("BILLING.PLAN.UPDATED", 1, &plan)]).await;
    shop.check(
        "SELECT unit_amount, currency, interval, interval_count FROM prices",
        "2700|eur|month|3",
    )
    .await;
}

fn reversal(id: &str) -> Value {
    let up = json!({"rel": "up", "href": "https://example.com/v2/payments/captures/C1"});
    json!({"id": id, "status": "COMPLETED", "amount": usd("-50.00"), "links": [up]})
}

#[tokio::test]
async fn a_chargeback_withholds_a_purchase_until_it_is_won_and_then_its_money_comes_back() {
    let case = |days, stage: &str, status: &str, outcome: Option<&str>| {
        let case = json!({
            "dispute_id": "D1", "status": status, "dispute_life_cycle_stage": stage, "dispute_outcome": {"outcome_code": outcome},
            "dispute_amount": usd("50.00"), "disputed_transactions": [{"seller_transaction_id": "C1"}], "update_time": days_ago(days),
        });
        told("CUSTOMER.DISPUTE.UPDATED", days, &case)
    };
    let reversed = |days, id| {
        told(
            "PAYMENT.CAPTURE.REVERSED",
            days,
            &with(reversal(id), json!({"create_time": days_ago(days)})),
        )
    };
    let steps = [
        (told("PAYMENT.CAPTURE.COMPLETED", 20, &capture("C1", "COMPLETED")), "paid|0", 5000),
        (case(19, "INQUIRY", "OPEN", None), "paid|0", 5000),
        (case(18, "CHARGEBACK", "UNDER_REVIEW", None), "disputed|5000", 5000),
        (reversed(17, "R1"), "disputed|5000", 0),
        (case(16, "CHARGEBACK", "RESOLVED", Some("RESOLVED_SELLER_FAVOUR")), "paid|0", 5000),
        (case(15, "ARBITRATION", "RESOLVED", Some("A_NEW_OUTCOME")), "disputed|5000", 5000),
        (reversed(14, "R2"), "disputed|5000", 0),
    ];
    let shop = Seller::start(Processor::named("paypal"), "").await;
    for (event, purchase, net) in &steps {
        shop.hear(&[event]).await;
        shop.check(PURCHASE, purchase).await;
        shop.check(NET, &format!("{net}|{net}")).await;
    }
    assert_has(
        &shop.run(&["rebuild", "--dry-run"]).await.success(),
        "0 objects would change, 0 ledger entries",
    );

    let shop = Seller::start(Processor::named("paypal"), "").await;
    shop.hear(&Vec::from_iter(steps[..5].iter().rev().map(|step| &step.0))).await;
    shop.check(PURCHASE, "paid|0").await;
    shop.check(NET, "5000|5000").await;
}
