//! Every processor's signature, identity and state.

use tallyhook::internal::Scheme;

use base64::prelude::*;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::support::*;

/// A request that the processor's own verifier accepted.
#[derive(serde::Deserialize)]
pub struct Vector {
    pub provider: String,
    pub body: String,
    secret: String,
    url: Option<String>,
    headers: std::collections::BTreeMap<String, String>,
    signed_at: Option<i64>,
    expect: Value,
}

pub fn vectors() -> Vec<Vector> {
    serde_json::from_str(include_str!("../data/signature-vectors.json")).unwrap()
}

fn vector(provider: &str) -> Vector {
    vectors().into_iter().find(|vector| vector.provider == provider).unwrap()
}

impl Vector {
    /// A source `tested`, and one called `other` that has another secret.
    pub fn settings(&self) -> String {
        self.source_with("other", "00ff00ff") + &self.source("tested")
    }

    pub fn source(&self, name: &str) -> String {
        self.source_with(name, &self.secret)
    }

    fn source_with(&self, name: &str, secret: &str) -> String {
        let mut more = self.url.as_ref().map_or(String::new(), |url| format!("url = '{url}'\n"));
        more.extend(self.signed_at.map(|_| "tolerance = '90years'\n"));
        let has_silent_sandbox =
            ["paddle", "polar", "razorpay", "gocardless", "dodo"].contains(&&*self.provider);
        more.extend(has_silent_sandbox.then_some("livemode = true\n"));
        format!("[sources.{name}]\nprovider = '{}'\nsecrets = ['{secret}']\n{more}", self.provider)
    }

    pub fn scheme(&self) -> Box<dyn Scheme> {
        scheme_at(&self.provider, &self.secret, self.url.as_deref()).unwrap()
    }

    async fn post(&self, app: &App, source: &str, body: &str) -> (u16, String) {
        let request = http().post(format!("http://{}/webhooks/{source}", app.server.public));
        answer(
            self.headers
                .iter()
                .fold(request, |request, (k, v)| request.header(k, v))
                .body(body.to_owned()),
        )
        .await
    }

    async fn send(&self, app: &App, id: Option<&str>, body: &Value) -> sender::Answer {
        let signed = sender::sign(&*self.scheme(), id, body.to_string().into()).unwrap();
        let answer = Sender::to(app.server.public, "tested").unwrap().post(signed).await;
        app.drain().await;
        answer
    }
}

#[tokio::test]
async fn each_vector_is_accepted_and_refused_when_edited_or_under_another_secret() {
    assert_eq!(vectors().len(), 14);
    for vector in vectors() {
        let (app, provider) = (App::start(&vector.settings()).await, &vector.provider);
        app.witness("*").await;
        let edited = match vector.body.contains("pspReference") {
            true => vector.body.replace("EXAMPLE0", "EXAMPLE1"),
            false => vector.body.replacen('e', "E", 1),
        };
        assert_eq!(vector.post(&app, "tested", &edited).await.0, 400, "{provider}");
        assert_eq!(vector.post(&app, "other", &vector.body).await.0, 400, "{provider}");
        for _ in 0..2 {
            let (status, text) = vector.post(&app, "tested", &vector.body).await;
            assert_eq!(
                (status, text == "[accepted]"),
                (200, provider == "adyen"),
                "{provider}: {text}"
            );
        }
        app.drain().await;
        let stored = "SELECT json_build_object('event_ids', json_agg(event_id ORDER BY e.id), 'event_types', json_agg(type ORDER BY e.id))
            FROM events e JOIN seen ON message ->> 'event_id' = event_id AND message ->> 'type' = type";
        assert_eq!(parse(&app.sql(stored).await), vector.expect);
        app.check("SELECT DISTINCT convert_from(raw_body(id), 'UTF8') FROM events", &vector.body)
            .await;

        let (file, url) = (
            tempfile::NamedTempFile::new().unwrap(),
            format!("http://{}/webhooks/other", app.server.public),
        );
        std::fs::write(&file, &vector.body).unwrap();
        app.run(&["send", "--source", "other", "--url", &url, file.path().to_str().unwrap()])
            .await
            .success();
    }
}

#[tokio::test]
async fn each_event_of_a_request_is_deduplicated_by_itself_and_all_are_stored_or_none() {
    let vector = vector("gocardless");
    let app = App::start(&vector.settings()).await;
    let request = |ids: &[&str]| json!({"events": Vec::from_iter(ids.iter().map(|id| json!({"id": id, "resource_type": "payments", "action": "paid"})))});
    assert_has(&vector.send(&app, None, &request(&["a", "b", "a"])).await.text, "stored");
    assert_has(&vector.send(&app, None, &request(&["b", "c"])).await.text, "stored");
    assert_has(&vector.send(&app, None, &request(&["c", "a"])).await.text, "duplicate");
    app.sql("ALTER TABLE events ADD CHECK (event_id <> 'e')").await;
    assert_eq!(vector.send(&app, None, &request(&["d", "e"])).await.status, 503);
    app.check(
        "SELECT string_agg(event_id, '' ORDER BY id), (SELECT count(*) FROM objects) FROM events",
        "abc|0",
    )
    .await;
}

#[tokio::test]
async fn one_bad_adyen_item_or_wrong_credentials_refuse_the_request() {
    let mut vector = vector("adyen");
    let app = App::start(&(vector.settings() + "basic_auth = 'user:pass'")).await;
    assert_has(&vector.post(&app, "tested", &vector.body).await.1, "wrong_credentials");
    vector.headers.insert("authorization".into(), "Basic dXNlcjpwYXNz".into());
    let mut request = parse(&vector.body);
    let forged =
        parse(&request["notificationItems"][0].to_string().replace("EXAMPLE0", "EXAMPLE1"));
    request["notificationItems"].as_array_mut().unwrap().push(forged);
    assert_has(&vector.post(&app, "tested", &request.to_string()).await.1, "wrong_signature");
    app.check("SELECT count(*) FROM events", "0").await;
    assert_eq!(vector.post(&app, "tested", &vector.body).await.0, 200);
}

#[tokio::test]
async fn the_same_razorpay_body_under_a_new_id_is_a_duplicate() {
    let vector = vector("razorpay");
    let app = App::start(&vector.settings()).await;
    assert_has(&vector.send(&app, Some("first"), &parse(&vector.body)).await.text, "stored");
    assert_has(&vector.send(&app, Some("second"), &parse(&vector.body)).await.text, "duplicate");
}

#[tokio::test]
async fn snapshots_with_a_clock_or_a_version_are_guarded() {
    let at = |second: i64| format!("2026-01-01T00:00:0{second}Z");
    for provider in ["square", "razorpay", "lemonsqueezy", "paystack", "polar", "dodo"] {
        let vector = vector(provider);
        let app = App::start(&vector.settings()).await;
        for (second, status) in [(2, "newer"), (1, "older")] {
            let object = json!({"id": "o_1", "status": status, "updated_at": at(second)});
            let body = match provider {
                "square" => {
                    json!({"event_id": status, "created_at": at(0), "data": {"type": "payment", "id": "o_1",
                    "object": {"payment": {"id": "o_1", "status": status, "version": second}}}})
                }
                "razorpay" => {
                    json!({"event": "payment.x", "created_at": EPOCH + second, "payload": {"payment": {"entity": object}}})
                }
                "lemonsqueezy" => {
                    json!({"data": {"type": "orders", "id": "o_1", "attributes": object}})
                }
                "paystack" => json!({"event": "transfer.x", "data": object}),
                "polar" => {
                    json!({"type": "order.x", "data": with(object, json!({"modified_at": at(second)}))})
                }
                _ => {
                    json!({"data": with(object, json!({"payload_type": "Payment", "payment_id": "o_1"}))})
                }
            };
            vector.send(&app, None, &body).await;
        }
        assert_eq!(
            app.sql("SELECT DISTINCT id, status FROM objects").await,
            "o_1|newer",
            "{provider}"
        );
    }
}

#[tokio::test]
async fn dodos_objects_that_have_no_clock_go_by_the_times_of_their_events() {
    let vector = vector("dodo");
    let app = App::start(&vector.settings()).await;
    for (second, status) in [(2, "dispute_won"), (1, "dispute_opened")] {
        let data = json!({"payload_type": "Dispute", "dispute_id": "d_1", "payment_id": "p_1", "dispute_status": status});
        let event = json!({"timestamp": format!("2026-01-01T00:00:0{second}Z"), "data": data});
        vector.send(&app, None, &event).await;
    }
    app.check("SELECT id, status, payment_id FROM disputes", "d_1|dispute_won|p_1").await;
}

#[tokio::test]
async fn paddle_is_relayed_in_its_own_scheme() {
    let (vector, receiver) = (vector("paddle"), Receiver::start(Reply::OK).await);
    let app =
        App::start(&(receiver.settings("app", "format = 'relay'") + &vector.settings())).await;
    vector.post(&app, "tested", &vector.body).await;
    let relayed = receiver.await_count(1).await.remove(0);
    let header = &relayed.headers["paddle-signature"];
    let signed_at = header[3..].split(';').next().unwrap().parse().unwrap();
    let expected =
        scheme("paddle", SECRET).unwrap().sign("", vector.body.clone().into(), signed_at).unwrap();
    assert_eq!((header, &relayed.body), (&expected.headers[0].1, &vector.body));
}

#[tokio::test]
async fn adyens_token_events_of_one_cause_are_all_kept() {
    let app = App::start("sources.adyen = { provider = 'adyen', secrets = ['6b'] }").await;
    let mut vector = vector("adyen");
    let mut send = async |action: &str| {
        let body =
            json!({"eventId": "QBQ", "type": format!("recurring.token.{action}")}).to_string();
        let mac = <Hmac<Sha256> as KeyInit>::new_from_slice(b"k").unwrap().chain_update(&body);
        let signature = BASE64_STANDARD.encode(mac.finalize().into_bytes());
        vector.headers.insert("hmacsignature".into(), signature);
        assert_eq!(vector.post(&app, "adyen", &body).await.0, 200);
    };
    send("created").await;
    app.sql("UPDATE events SET event_id = 'QBQ'").await; // As in format 1.
    for action in ["created", "disabled", "disabled"] {
        send(action).await;
    }
    app.check(
        "SELECT type FROM events ORDER BY id",
        "recurring.token.created\nrecurring.token.disabled",
    )
    .await;
}

#[tokio::test]
async fn two_adyen_merchants_may_have_reports_of_one_name() {
    let vector = vector("adyen");
    let app = App::start(&vector.settings()).await;
    let send = async |merchant: &str| {
        let item = json!({
            "eventCode": "REPORT_AVAILABLE", "pspReference": "settlement_1.csv", "success": "true",
            "merchantAccountCode": merchant, "eventDate": "2026-01-01T00:00:00Z",
        });
        let request =
            json!({"live": "false", "notificationItems": [{"NotificationRequestItem": item}]});
        assert_eq!(vector.send(&app, None, &request).await.status, 200);
    };
    send("Shop").await;
    app.sql("UPDATE events SET event_id = 'REPORT_AVAILABLE:settlement_1.csv:true'").await; // As in format 1.
    for merchant in ["Shop", "ShopTwo", "ShopTwo", "ShopThree"] {
        send(merchant).await;
    }
    app.check(
        "SELECT payload ->> 'merchantAccountCode' FROM events ORDER BY id",
        "Shop\nShopTwo\nShopThree",
    )
    .await;

    app.drain().await;
    app.sql("UPDATE events SET payload = NULL").await;
    send("Shop").await;
    app.check("SELECT count(*) FROM events", "3").await;
}
