//! The part of four processors' APIs that makes customers, checkouts and portals. It records every request.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::*;

pub const WRITE_KEY: &str = "rk_test_only_for_writing";
/// The user has the plan `pro` by the first of each pair, and a pack by the second.
pub const PRICES: [(&str, [&str; 2]); 4] = [
    ("stripe", ["price_1", "price_pack"]),
    ("paddle", ["pri_1", "pri_pack"]),
    ("polar", ["prod_1", "prod_pack"]),
    ("lemonsqueezy", ["11", "12"]),
];

#[derive(Clone, serde::Serialize)]
pub struct Call {
    pub method: String,
    pub path: String,
    /// A form's fields keep their brackets.
    pub body: Value,
}

#[derive(Default)]
pub struct Shelf {
    pub calls: Vec<Call>,
    /// What was made, by id.
    pub made: HashMap<String, Value>,
    /// Requests to a path that begins so get this status: before they take effect, or after if the flag is set.
    pub fault: Option<(&'static str, u16, bool)>,
    by_idempotency_key: HashMap<String, (u16, Value)>,
}

pub struct Storefront {
    pub url: String,
    shelf: Arc<Mutex<Shelf>>,
    held: watch::Sender<Option<&'static str>>,
    _serving: AbortOnDropHandle<()>,
}

type Shared = (Arc<Mutex<Shelf>>, watch::Receiver<Option<&'static str>>);

impl Storefront {
    pub async fn start() -> Self {
        let (shelf, held) = (Arc::<Mutex<Shelf>>::default(), watch::Sender::new(None));
        let router =
            axum::Router::new().fallback(serve).with_state((shelf.clone(), held.subscribe()));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let serving = tokio::spawn(async { axum::serve(listener, router).await.unwrap() });
        Self { url, shelf, held, _serving: AbortOnDropHandle::new(serving) }
    }

    /// For a source that is named after its provider.
    pub fn settings(&self, provider: &str) -> String {
        let own = if provider == "stripe" { String::new() } else { source(provider) };
        format!(
            "{own}sources.{provider}.write_key = '{WRITE_KEY}'\nsources.{provider}.api_url = '{}'\nsources.{provider}.livemode = false\n",
            self.url
        )
    }

    pub fn shelf(&self) -> MutexGuard<'_, Shelf> {
        self.shelf.lock().unwrap()
    }

    /// Requests to a path that begins so take effect, and are not answered until this is changed.
    pub fn hold(&self, path: Option<&'static str>) {
        self.held.send_replace(path);
    }

    pub fn posts_to(&self, path: &str) -> Vec<Value> {
        self.shelf()
            .calls
            .iter()
            .filter(|call| call.method == "POST" && call.path == path)
            .map(|call| call.body.clone())
            .collect()
    }

    /// How many objects have an id that begins so.
    pub fn count(&self, prefix: &str) -> usize {
        self.shelf().made.keys().filter(|id| id.starts_with(prefix)).count()
    }

    pub fn set_status(&self, id: &Value, status: &str) {
        self.shelf().made.get_mut(id.as_str().unwrap()).unwrap()["status"] = json!(status);
    }
}

async fn serve(
    State((shelf, mut held)): State<Shared>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    text: String,
) -> (StatusCode, axum::Json<Value>) {
    let form = || url::form_urlencoded::parse(text.as_bytes()).into_owned().collect();
    let call = Call {
        method: method.to_string(),
        path: uri.path().into(),
        body: serde_json::from_str(&text).unwrap_or_else(|_| form()),
    };
    let key = headers.get("idempotency-key").map(|key| key.to_str().unwrap().to_owned());
    let (status, reply) = match headers["authorization"] == format!("Bearer {WRITE_KEY}") {
        true => shelf.lock().unwrap().take(call, key),
        false => (401, json!({})),
    };
    held.wait_for(|path| path.is_none_or(|path| !uri.path().starts_with(path))).await.ok();
    (StatusCode::from_u16(status).unwrap(), axum::Json(reply))
}

impl Shelf {
    fn take(&mut self, call: Call, key: Option<String>) -> (u16, Value) {
        self.calls.push(call.clone());
        let fault = self.fault.filter(|(path, ..)| call.path.starts_with(path));
        let failure =
            |status| (status, json!({"error": {"message": format!("no luck for {WRITE_KEY}")}}));
        let remembered = key.as_ref().and_then(|key| self.by_idempotency_key.get(key).cloned());
        let reply = match (remembered, fault) {
            (Some(reply), _) => reply,
            (None, Some((_, status @ (400 | 500), false))) => failure(status),
            (None, Some((_, status, false))) => return failure(status),
            _ => self.answer(&call),
        };
        self.by_idempotency_key.extend(key.map(|key| (key, reply.clone())));
        fault.map_or(reply, |(_, status, _)| failure(status))
    }

    fn make(&mut self, prefix: &str, fields: &Value) -> Value {
        let id = format!("{prefix}{}", 100 + self.made.len());
        let url = format!("https://pay.example/{id}");
        let object = json!({"id": id, "url": url, "checkout": {"url": url}, "attributes": {"url": url}, "status": "open", "expires_at": now() + DAY});
        self.made.entry(id).or_insert(with(fields.clone(), object)).clone()
    }

    fn answer(&mut self, Call { method, path, body }: &Call) -> (u16, Value) {
        let parts = Vec::from_iter(path.split('/').filter(|part| !matches!(*part, "" | "v1")));
        let portal = |customer: &str| format!("https://portal.example/{customer}");
        let recurs = !path.contains("pack");
        let resource = |list, id, attributes| json!({"data": {"type": list, "id": id, "attributes": attributes}});
        let is_of_paddle = !path.starts_with("/v1/");
        let reply = match (method.as_str(), &parts[..]) {
            ("GET", [_, "price_unknown" | "0"]) => return (404, json!({})),
            ("GET", ["account"]) => json!({"id": "acct_of_the_write_key"}),
            ("GET", ["prices", id]) if is_of_paddle => json!({"data": {
                "id": id, "product_id": if recurs { "prod_1" } else { "prod_pack" }, "billing_cycle": recurs.then(|| json!({"interval": "month"})),
                "trial_period": id.contains("trial").then(|| json!({"interval": "week", "frequency": 2})),
            }}),
            ("GET", ["prices", id]) => json!({
                "id": id, "product": id.replace("price", "prod").replace("yearly", "1"), "recurring": recurs.then(|| json!({"interval": "month"})),
            }),
            ("GET", ["variants", id]) => resource(
                "variants",
                id,
                json!({"product_id": if *id == "11" { 1 } else { 2 }, "is_subscription": *id == "11"}),
            ),
            ("GET", ["products", id @ ("1" | "2")]) => {
                resource("products", id, json!({"store_id": 7}))
            }
            ("GET", ["products", id]) => {
                json!({"id": id, "is_recurring": recurs, "prices": [{"amount_type": "seat_based"}]})
            }
            ("POST", ["customers"]) if is_of_paddle => {
                match self.made.values().find(|one| one["email"] == body["email"]) {
                    Some(other) => {
                        return (
                            409,
                            json!({"error": {"detail": format!("customer email conflicts with customer of id {}", other["id"].as_str().unwrap())}}),
                        );
                    }
                    None => json!({"data": self.make("ctm_", body)}),
                }
            }
            ("POST", ["customers"]) if body["data"].is_object() => {
                json!({"data": self.make("9", body)})
            }
            ("POST", ["customers"]) => self.make("cus_", body),
            ("POST", ["transactions"]) => {
                let id = self.make("txn_", body)["id"].as_str().unwrap().to_owned();
                self.made.get_mut(&id).unwrap()["status"] = json!("ready");
                json!({"data": self.made[&id]})
            }
            ("POST", ["checkouts"]) if body["data"].is_object() => {
                json!({"data": self.make("link_", body)})
            }
            ("POST", ["checkouts"] | ["checkout", "sessions"]) => self.make("cs_", body),
            ("POST", ["checkout", "sessions", id, "expire"]) => {
                match &mut self.made.get_mut(*id).unwrap()["status"] {
                    status if status == "open" => std::mem::replace(status, json!("expired")),
                    _ => return (400, json!({})),
                }
            }
            ("GET", ["customers" | "transactions", id]) if is_of_paddle => {
                json!({"data": self.made[*id]})
            }
            ("GET", ["customers", id]) => {
                resource("customers", id, json!({"urls": {"customer_portal": portal(id)}}))
            }
            ("GET", ["checkouts", id] | ["checkout", "sessions", id]) => self.made[*id].clone(),
            ("POST", ["billing_portal", "sessions"]) => {
                json!({"url": portal(body["customer"].as_str().unwrap())})
            }
            ("POST", ["customer-sessions"]) => {
                json!({"customer_portal_url": portal(body["customer_id"].as_str().unwrap())})
            }
            ("POST", ["customers", id, "portal-sessions"]) => {
                json!({"data": {"urls": {"general": {"overview": portal(id)}}}})
            }
            _ => return (404, json!({})),
        };
        (200, reply)
    }
}
