//! PayPal's certificates and transmissions. Nothing here reaches PayPal: each source has a stand-in.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use axum::http::StatusCode;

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
        assert_has(&database.run(&["migrate"]).await.failure(), error);
    }
    let database = Database::new("sources.paypal = { provider = 'paypal', secrets = ['1'] }").await;
    assert_has(
        &database.run(&["send", "--source", "paypal", "-"]).await.failure(),
        "`certificate_url`",
    );
}
