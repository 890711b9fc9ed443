//! A stateful fake of a processor's read API, on loopback.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use chrono::{DateTime, SubsecRound};
use serde_json::{Value, json};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Processor;
use crate::billing::Timestamp;
use crate::http::listener;
use crate::model::request::{Period, Request, Shelves};
use crate::model::{Event, History, Resource};

type Parameters = HashMap<String, String>;
type Twister = Box<dyn FnMut(&Call) -> Option<Twist> + Send>;
type Refusal = (StatusCode, &'static str);

#[derive(Clone, Debug)]
pub struct Call {
    pub path: String,
    pub parameters: Parameters,
    pub headers: HeaderMap,
    /// Null unless it is JSON.
    pub body: Value,
}

/// How one call goes wrong.
pub enum Twist {
    Refuse(u16, &'static [(&'static str, &'static str)]),
    /// The status is 200, and this is the body.
    Answer(Value),
    /// Whatever the same path first answered under this twist, as from a cache that ignores the query.
    Repeat,
    /// The object is read at once, and the reply waits for this.
    HoldReply(CancellationToken),
}

struct Item {
    /// Those fields that lists filter on.
    marks: Value,
    json: String,
}

#[derive(Default)]
struct Collection {
    items: BTreeMap<(Timestamp, String), Item>,
    created: HashMap<String, Timestamp>,
    /// In `line_items`, the lines of each order.
    orders: HashMap<String, Collection>,
}

struct Books {
    processor: Processor,
    own_account: &'static str,
    /// By account and name.
    collections: HashMap<(String, String), Collection>,
    calls: Vec<Call>,
    /// By path.
    first_replies: HashMap<String, String>,
    twister: Twister,
}

pub struct FakeApi {
    pub url: String,
    pub processor: Processor,
    books: Arc<Mutex<Books>>,
    _running: DropGuard,
}

impl FakeApi {
    pub const KEY: &str = "rk_test_sdbx_sample";
    /// Works only with a `Stripe-Context`.
    pub const ORGANIZATION_KEY: &str = "sk_org_test_fake";
    /// The id of the account that the other methods call "".
    pub const ACCOUNT: &str = "acct_own";

    pub fn start(processor: Processor) -> std::io::Result<Self> {
        let (collections, calls, first_replies) = Default::default();
        let books = Arc::new(Mutex::new(Books {
            processor,
            own_account: Self::ACCOUNT,
            collections,
            calls,
            first_replies,
            twister: Box::new(|_| None),
        }));
        let (socket, stop) =
            (listener::bind(([127, 0, 0, 1], 0).into())?, CancellationToken::new());
        let url = format!("http://{}", socket.local_addr()?);
        let router = Router::new().fallback(answer).with_state(books.clone());
        tokio::spawn(listener::serve(
            socket,
            router,
            std::time::Duration::from_secs(10),
            stop.clone(),
            stop.clone(),
        ));
        Ok(Self { url, processor, books, _running: stop.drop_guard() })
    }

    /// The key that its processor takes.
    pub fn key(&self) -> &'static str {
        self.processor.keys().map_or(Self::KEY, |keys| &keys.api_key)
    }

    /// Gives the key's own account another id than `ACCOUNT`.
    pub fn of_account(self, id: &'static str) -> Self {
        self.books.lock().unwrap().own_account = id;
        self
    }

    /// The empty `account` is the key's own.
    pub fn load(&self, account: &str, history: &History) {
        history.resources.iter().for_each(|resource| self.put(account, resource));
        history.events.iter().for_each(|event| self.publish(account, event));
    }

    /// Lists an event, at its own time however late this is.
    pub fn publish(&self, account: &str, event: &Event) {
        let mut value = event.body.clone();
        if self.processor.model().answer.is_some() {
            value = json!({"id": event.id, "body": value});
        }
        value.as_object_mut().map(|body| body.remove("notification_id"));
        self.put(account, &Resource { collection: "events", created: event.at, value });
    }

    /// Adds an object, or replaces it. One of `line_items` has the id of its `order`, and a balance
    /// transaction that of its `_payout`, which the API does not show.
    pub fn put(&self, account: &str, Resource { collection, created, value }: &Resource) {
        let id = value["id"]
            .as_str()
            .or(value["event_id"].as_str())
            .or(value["dispute_id"].as_str())
            .unwrap_or_default()
            .to_owned();
        let marks = ["status", "deleted", "active", "subscription", "customer", "charge"]
            .map(|key| (key, value[key].clone()));
        let mut value = value.clone();
        let payout = value.as_object_mut().and_then(|fields| fields.remove("_payout"));
        let marks = marks.into_iter().chain([("payout", payout.unwrap_or_default())]);
        let mut books = self.books.lock().unwrap();
        let collection =
            books.collections.entry((account.into(), (*collection).into())).or_default();
        let collection = match value["order"].as_str() {
            Some(order) => collection.orders.entry(order.into()).or_default(),
            None => collection,
        };
        let created = *collection.created.entry(id.clone()).or_insert(*created);
        let item = Item { marks: marks.collect(), json: value.to_string() };
        collection.items.insert((created, id), item);
    }

    pub fn twist(&self, twister: impl FnMut(&Call) -> Option<Twist> + Send + 'static) {
        self.books.lock().unwrap().twister = Box::new(twister);
    }

    pub fn calls(&self) -> Vec<Call> {
        self.books.lock().unwrap().calls.clone()
    }
}

async fn answer(
    State(books): State<Arc<Mutex<Books>>>,
    Query(parameters): Query<Parameters>,
    uri: Uri,
    headers: HeaderMap,
    body: String,
) -> Response {
    let call = Call {
        path: uri.path().into(),
        parameters,
        headers,
        body: serde_json::from_str(&body).unwrap_or_default(),
    };
    let (twist, reply, processor) = {
        let mut books = books.lock().unwrap();
        books.calls.push(call.clone());
        let (twist, mut reply) = ((books.twister)(&call), books.read(&call));
        if let (Some(Twist::Repeat), Ok(json)) = (&twist, &mut reply) {
            let first =
                books.first_replies.entry(call.path.clone()).or_insert_with(|| json.clone());
            json.clone_from(first);
        }
        (twist, reply, books.processor)
    };
    let refuse =
        |refusal: Refusal| (refusal.0, axum::Json(error_body(processor, refusal))).into_response();
    match twist {
        Some(Twist::Refuse(status, headers)) => {
            let response = refuse((StatusCode::from_u16(status).unwrap_or_default(), "refused"));
            return (axum::response::AppendHeaders(headers.iter().copied()), response)
                .into_response();
        }
        Some(Twist::HoldReply(release)) => release.cancelled().await,
        Some(Twist::Answer(body)) => return axum::Json(body).into_response(),
        Some(Twist::Repeat) | None => {}
    }
    reply.map_or_else(refuse, |json| ([("content-type", "application/json")], json).into_response())
}

fn error_body(processor: Processor, (status, code): Refusal) -> Value {
    match processor.name() {
        "paddle" => {
            json!({"error": {"type": "request_error", "code": code, "detail": code}})
        }
        "polar" => json!({"error": status.canonical_reason(), "detail": code}),
        "lemonsqueezy" => json!({"errors": [{"status": status.as_str(), "detail": code}]}),
        _ => {
            json!({"error": {"type": "invalid_request_error", "code": code, "message": code, "detail": code}})
        }
    }
}

impl Books {
    fn read(&self, call: &Call) -> Result<String, Refusal> {
        if let Some(answer) = self.processor.model().answer {
            let (authorization, body) = (call.headers.get("authorization"), &call.body);
            let authorization =
                authorization.and_then(|value| value.to_str().ok()).unwrap_or_default();
            let Call { path, parameters, .. } = call;
            let request = Request {
                path,
                parameters,
                body,
                authorization,
                key: FakeApi::KEY,
                number: self.calls.len(),
            };
            return answer(self, &request)
                .map(|reply| reply.to_string())
                .map_err(|status| (status, "refused"));
        }
        let header = |name| call.headers.get(name).and_then(|value| value.to_str().ok());
        let has_key = |key| header("authorization") == Some(&format!("Bearer {key}"));
        if has_key(FakeApi::ORGANIZATION_KEY) && header("stripe-context").is_none() {
            return Err((StatusCode::BAD_REQUEST, "missing_context"));
        } else if !has_key(FakeApi::KEY) && !has_key(FakeApi::ORGANIZATION_KEY) {
            return Err((StatusCode::UNAUTHORIZED, "invalid_api_key"));
        } else if self.processor == Processor::STRIPE && call.path == "/v1/account" {
            return Ok(format!(r#"{{"object":"account","id":"{}"}}"#, self.own_account));
        }
        let context = header("stripe-context").or(header("stripe-account")).unwrap_or_default();
        let account =
            context.rsplit('/').next().filter(|id| *id != self.own_account).unwrap_or_default();
        let is_stripe = self.processor == Processor::STRIPE;
        let path = call.path.trim_start_matches(if is_stripe { "/v1/" } else { "/" });
        let mut parameters = call.parameters.clone();
        let (name, id) = match path.rsplit_once('/') {
            Some((order, "line_items" | "lines")) => {
                parameters
                    .insert("order".into(), order.rsplit('/').next().unwrap_or_default().into());
                ("line_items", None)
            }
            Some((name, id)) if id != "sessions" && id != "active_entitlements" => (name, Some(id)),
            _ => (path, None),
        };
        if !account.is_empty() && !self.collections.keys().any(|(known, _)| known == account) {
            return Err((StatusCode::FORBIDDEN, "account_invalid"));
        }
        let empty = Collection::default();
        let collection = self.collections.get(&(account.into(), name.into())).unwrap_or(&empty);
        if let Some(order) = parameters.get("order")
            && !collection.orders.contains_key(order)
        {
            return Err((StatusCode::NOT_FOUND, "resource_missing"));
        }
        let collection =
            parameters.get("order").map_or(collection, |order| &collection.orders[order]);
        let Some(id) = id else { return collection.list(is_stripe, name, &parameters) };
        let created =
            collection.created.get(id).ok_or((StatusCode::NOT_FOUND, "resource_missing"))?;
        let json = &collection.items[&(*created, id.into())].json;
        Ok(if is_stripe { json.clone() } else { format!(r#"{{"data":{json}}}"#) })
    }
}

impl Shelves for Books {
    fn one(&self, name: &str, id: &str) -> Option<Value> {
        let collection = self.collections.get(&(String::new(), name.into()))?;
        serde_json::from_str(&collection.items[&(*collection.created.get(id)?, id.into())].json)
            .ok()
    }

    fn page(&self, name: &str, made: Period, skip: usize, size: usize) -> (Vec<Value>, usize) {
        let collection = self.collections.get(&(String::new(), name.into()));
        let items = collection.into_iter().flat_map(|collection| collection.items.iter().rev());
        let items = Vec::from_iter(items.filter(|((created, _), _)| made.contains(created)));
        let page = items
            .iter()
            .skip(skip)
            .take(size)
            .filter_map(|(_, item)| serde_json::from_str(&item.json).ok());
        (page.collect(), items.len())
    }
}

impl Collection {
    /// Newest first.
    fn list(
        &self,
        is_stripe: bool,
        name: &str,
        parameters: &Parameters,
    ) -> Result<String, Refusal> {
        let get = |stripe, paddle| parameters.get(if is_stripe { stripe } else { paddle });
        let size = get("limit", "per_page").map_or(Ok(10), |size| size.parse());
        let size = size.ok().filter(|size| (1..=if is_stripe { 100 } else { 200 }).contains(size));
        let size: usize = size.ok_or((StatusCode::BAD_REQUEST, "parameter_invalid_integer"))?;
        let end = match get("starting_after", "after") {
            Some(id) => {
                let created =
                    self.created.get(id).ok_or((StatusCode::BAD_REQUEST, "resource_missing"))?;
                Excluded((*created, id.clone()))
            }
            None => Unbounded,
        };
        let time = |text: &String| {
            let unix = text.parse().ok().and_then(|seconds| DateTime::from_timestamp(seconds, 0));
            unix.or_else(|| text.parse().ok())
        };
        let (from, to) =
            (get("created[gte]", "from").and_then(time), get("created[lte]", "to").and_then(time));
        let shown = |((created, id), item): &(&(Timestamp, String), &Item)| {
            let created = if is_stripe { created.trunc_subsecs(0) } else { *created };
            from.is_none_or(|from| created >= from)
                && to.is_none_or(|to| created <= to)
                && parameters.get("id").is_none_or(|wanted| wanted == id)
                && is_shown(is_stripe, name, &item.marks, parameters)
        };
        let newest_first = self.items.range((Unbounded, end)).rev().filter(shown);
        let mut page: Vec<&str> =
            newest_first.take(size + 1).map(|(_, item)| item.json.as_str()).collect();
        let has_more = page.len() > size;
        page.truncate(size);
        let data = page.join(",");
        Ok(match is_stripe {
            true => format!(
                r#"{{"object":"list","url":"/v1/{name}","has_more":{has_more},"data":[{data}]}}"#
            ),
            false => {
                format!(r#"{{"data":[{data}],"meta":{{"pagination":{{"has_more":{has_more}}}}}}}"#)
            }
        })
    }
}

/// What each list leaves out unless asked.
fn is_shown(is_stripe: bool, name: &str, marks: &Value, parameters: &Parameters) -> bool {
    let has_status = |status: &str| marks["status"] == status;
    let by_status = match parameters.get("status").map(String::as_str) {
        Some("all") => true,
        Some(statuses) => statuses.split(',').any(has_status),
        None if is_stripe => name != "subscriptions" || !has_status("canceled"),
        None => !has_status("archived"),
    };
    let inactive = parameters.get("active").is_some_and(|active| active == "false");
    by_status
        && marks["deleted"] != true
        && (!is_stripe || name != "prices" || (marks["active"] == false) == inactive)
        && ["subscription", "customer", "charge", "payout"]
            .iter()
            .all(|key| parameters.get(*key).is_none_or(|id| marks[key] == **id))
}
