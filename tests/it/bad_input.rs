//! A verified event is never refused for its content.

use axum::http::{HeaderMap, HeaderValue};

use crate::support::*;

#[tokio::test]
async fn unknown_shapes_are_stored_and_processed() {
    let app = App::start("").await;
    let novel =
        event("e1", "gizmo.spun", 0, json!({"object": "gizmo", "id": "gz_1", "status": "dizzy"}));
    app.apply(&[
        &with(novel, json!({"api_version": "2099-01-01.zucchini"})),
        &event("e2", "balance.available", 0, json!({"object": "balance"})),
        &event("e3", "customer.updated", 0, Value::Null),
        &json!({"id": "e4"}),
        &event(
            "e5",
            "invoice.updated",
            0,
            json!({"object": "invoice", "id": "in_1", "status": "odd"}),
        ),
    ])
    .await;
    let outcomes =
        "SELECT string_agg(outcome, ' ' ORDER BY id) FROM events WHERE status = 'processed'";
    app.check(outcomes, "applied ignored ignored ignored applied").await;
    app.check("SELECT kind, status FROM objects ORDER BY id", "gizmo|dizzy\ninvoice|odd").await;
    app.check("SELECT num_nulls(customer_id, amount_due, currency) FROM invoices", "3").await;
}

#[tokio::test]
async fn text_that_postgres_cannot_hold_is_applied_and_kept_raw() {
    let app = App::start("").await;
    app.witness("customer.created").await;
    let oddities: [&[u8]; 4] = [br#""a\u0000b""#, br#""a\ud800b""#, b"\"a\xffb\"", b"1e400"];
    for (number, odd) in oddities.into_iter().enumerate() {
        let mut event = signup(number);
        event["data"]["object"]["name"] = json!("ODD");
        let text = event.to_string();
        let (before, after) = text.split_once("\"ODD\"").unwrap();
        let body = [before.as_bytes(), odd, after.as_bytes()].concat();
        assert_eq!(send(&app.server, body.clone()).await.status, 200);
        let raw = format!(
            "SELECT encode(raw_body(id), 'hex') FROM events WHERE event_id = 'evt_{number}'"
        );
        app.check(&raw, &hex::encode(body)).await;
    }
    app.drain().await;
    app.check("SELECT name FROM customers ORDER BY id", &("a\u{fffd}b\n".repeat(3) + "1e400"))
        .await;
    app.check("SELECT count(payload::jsonb), count(payload ->> 'id'), (SELECT count(*) FROM seen) FROM events", "4|4|4").await;
}

#[tokio::test]
async fn an_unreadable_body_is_acknowledged_and_dead_lettered() {
    let app = App::start("").await;
    let deep = format!(r#"{{"id":"evt_deep","x":{}{}}}"#, "[".repeat(50_000), "]".repeat(50_000));
    let long_id = json!({"id": "x".repeat(5000)}).to_string();
    for (body, cause) in [
        ("not json", "not JSON"),
        ("", "not JSON"),
        (r#"{"type":"x"}"#, "`id`"),
        (&deep, "nested deeper than 100"),
        (&long_id, "255 bytes"),
    ] {
        assert_has(&send(&app.server, body.into()).await.text, "stored");
        assert_has(&send(&app.server, body.into()).await.text, "duplicate");
        app.drain().await;
        assert_has(
            &app.sql("SELECT last_error FROM dead_letters ORDER BY id DESC LIMIT 1").await,
            cause,
        );
        let last = "SELECT payload IS NULL, '<' || convert_from(raw_body(id), 'UTF8') || '>' FROM events ORDER BY id DESC LIMIT 1";
        app.check(last, &format!("t|<{body}>")).await;
    }
    let named = "SELECT count(*) FROM events WHERE event_id = 'sha256:' || encode(sha256(raw_body(id)), 'hex')";
    app.check(named, "4").await;
}

#[tokio::test]
async fn an_unreadable_amount_is_a_dead_letter_that_names_the_field() {
    let app = App::start("").await;
    for (number, amount) in [json!("lots"), json!(10.5), json!(-1), json!(1e30)].iter().enumerate()
    {
        let odd = charge(json!({"amount_captured": amount}));
        app.apply(&[&event(&format!("e{number}"), "charge.succeeded", 0, odd)]).await;
    }
    app.check("SELECT count(*) FROM dead_letters WHERE last_error LIKE '%`amount_captured`%'", "4")
        .await;
    app.check("SELECT (SELECT count(*) FROM payments), count(*) FROM ledger", "0|0").await;
}

/// Valid JSON with awkward pieces spliced in, or noise.
fn mangle(rng: &mut fastrand::Rng, sample: &str) -> Vec<u8> {
    #[rustfmt::skip]
    const PIECES: [&[u8]; 20] = [
        b"\\u0000", b"\\ud800", b"\\udc00", b"\\ud83d\\ude00", b"\\\\", b"\\", b"\"", b"\0", b"\xff", b"\xed\xa0\x80",
        b"e400", b"e-20000", b"0000000000000000000000", b"[", b"{\"a\":", b"}", b",", b"=", b"-", b"\n",
    ];
    if rng.u8(..20) == 0 {
        return (0..rng.usize(..64)).map(|_| rng.u8(..)).collect();
    }
    let mut bytes = sample.as_bytes().to_vec();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..=bytes.len());
        bytes.splice(at..at, PIECES[rng.usize(..PIECES.len())].iter().copied());
    }
    bytes
}

#[tokio::test]
async fn whatever_the_cleaner_passes_postgres_accepts() {
    let (database, mut rng) = (Database::new("").await, fastrand::Rng::with_seed(1));
    let sample = r#"{"a long key": ["some long text", 1, 2.5, "more text"], "n": 7}"#;
    let clean = |body: Vec<u8>| Some(tallyhook::internal::clean(&body).ok()?.text.into_owned());
    let passed: Vec<String> = (0..30_000).filter_map(|_| clean(mangle(&mut rng, sample))).collect();
    assert!(passed.len() > 3000);
    passed.iter().for_each(|text| drop(parse(text)));
    let count =
        sqlx::query_scalar("SELECT count(text::json::jsonb) FROM unnest($1) text").bind(&passed);
    assert_eq!(count.fetch_one(&database.pool).await.ok(), Some(passed.len() as i64));
}

#[tokio::test]
async fn no_mangled_signature_header_passes_for_another_body() {
    let mut rng = fastrand::Rng::with_seed(2);
    for provider in ["stripe", "paddle", "standard_webhooks", "razorpay", "paystack", "adyen"] {
        let scheme = scheme(provider, "00ff00ff").unwrap();
        let signed = scheme.sign("id", b"{}".into(), EPOCH).unwrap();
        let name = |name: &str| name.parse::<axum::http::HeaderName>().unwrap();
        let intact = signed.headers.iter().map(|(key, line)| (name(key), line.parse().unwrap()));
        assert_eq!(
            scheme.verify(&intact.collect(), b"{}", EPOCH).await,
            Ok([0].into()),
            "{provider}"
        );
        for _ in 0..3000 {
            let mut headers = HeaderMap::new();
            for (key, line) in &signed.headers {
                let line = if rng.bool() { mangle(&mut rng, line) } else { line.clone().into() };
                headers.extend(HeaderValue::from_bytes(&line).map(|line| (name(key), line)));
            }
            assert!(scheme.verify(&headers, b"{ }", EPOCH).await.is_err());
        }
    }
}

#[tokio::test]
async fn every_providers_envelope_parser_survives_mangled_bodies() {
    let mut rng = fastrand::Rng::with_seed(3);
    for vector in crate::providers::vectors() {
        let app = App::start(&vector.settings()).await;
        let scheme = vector.scheme();
        let signed = (0..70)
            .filter_map(|_| sender::sign(&*scheme, None, mangle(&mut rng, &vector.body)).ok());
        let sender = Sender::to(app.server.public, "tested").unwrap();
        for answer in join_all(signed.map(|signed| sender.post(signed))).await {
            // Adyen's signature is inside the body, where mangling can hide it.
            let hidden = vector.provider == "adyen" && answer.status == 400;
            assert!(answer.status == 200 || hidden, "{}: {}", vector.provider, answer.text);
        }
        app.drain().await;
        // A fault in our own code or SQL would have been retried.
        app.check("SELECT last_error FROM dead_letters WHERE attempts > 1", "").await;
    }
}
