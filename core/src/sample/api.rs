//! A stateful fake of a processor's read API, on loopback.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde_json::Value;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Processor;
use crate::http::listener;
use crate::model::request::{self, Refusal, Request};
use crate::model::shelves::Shelves;
use crate::model::{Answers, Event, History, Resource};

type Parameters = HashMap<String, String>;
type Twister = Box<dyn FnMut(&Call) -> Option<Twist> + Send>;
const NO_API: Answers = Answers::new(|_, _| Err(StatusCode::NOT_FOUND.into()));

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

struct Books {
    answers: &'static Answers,
    shelves: Shelves,
    calls: Vec<Call>,
    /// By path.
    first_replies: HashMap<String, Value>,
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
    pub const ORGANIZATION_KEY: &str = request::ORGANIZATION_KEY;
    /// The id of the account that the other methods call "".
    pub const ACCOUNT: &str = "acct_own";

    pub fn start(processor: Processor) -> std::io::Result<Self> {
        let books = Arc::new(Mutex::new(Books {
            answers: processor.model().api.as_ref().unwrap_or(&NO_API),
            shelves: Shelves::new(Self::ACCOUNT),
            calls: Vec::new(),
            first_replies: HashMap::new(),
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
        self.books.lock().unwrap().shelves.own_account = id;
        self
    }

    /// The empty `account` is the key's own.
    pub fn load(&self, account: &str, history: &History) {
        history.resources.iter().for_each(|resource| self.put(account, resource));
        history.events.iter().for_each(|event| self.publish(account, event));
    }

    /// Lists an event, at its own time however late this is.
    pub fn publish(&self, account: &str, event: &Event) {
        let value = (self.books.lock().unwrap().answers.listed)(event);
        self.put(account, &Resource { collection: "events", created: event.at, value });
    }

    /// Adds an object, or replaces it.
    pub fn put(&self, account: &str, resource: &Resource) {
        self.books.lock().unwrap().shelves.put(account, resource);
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
    let (twist, reply, answers) = {
        let mut books = books.lock().unwrap();
        books.calls.push(call.clone());
        let Call { path, parameters, headers, body } = &call;
        let (key, number) = (FakeApi::KEY, books.calls.len());
        let request = Request { path, parameters, headers, body, key, number };
        let mut reply = (books.answers.answer)(&books.shelves, &request);
        let twist = (books.twister)(&call);
        if let (Some(Twist::Repeat), Ok(json)) = (&twist, &mut reply) {
            let first = books.first_replies.entry(path.clone()).or_insert_with(|| json.clone());
            json.clone_from(first);
        }
        (twist, reply, books.answers)
    };
    let refuse =
        |refusal: Refusal| (refusal.0, axum::Json((answers.error)(refusal))).into_response();
    match twist {
        Some(Twist::Refuse(status, headers)) => {
            let response = refuse(StatusCode::from_u16(status).unwrap_or_default().into());
            return (axum::response::AppendHeaders(headers.iter().copied()), response)
                .into_response();
        }
        Some(Twist::HoldReply(release)) => release.cancelled().await,
        Some(Twist::Answer(body)) => return axum::Json(body).into_response(),
        Some(Twist::Repeat) | None => {}
    }
    reply.map_or_else(refuse, |json| axum::Json(json).into_response())
}
