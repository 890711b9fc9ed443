//! A destination that records what it is sent.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode};
use axum::response::AppendHeaders;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Reply {
    With(u16, &'static [(&'static str, &'static str)]),
    /// Until another reply is set.
    Hang,
}

impl Reply {
    pub const OK: Self = Self::With(200, &[]);
}

#[derive(Clone, serde::Serialize)]
pub struct Received {
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

pub struct Receiver {
    pub url: String,
    received: Arc<Mutex<Vec<Received>>>,
    reply: watch::Sender<Reply>,
    _serving: AbortOnDropHandle<()>,
}

impl Receiver {
    pub async fn start(reply: Reply) -> Self {
        let (reply, received) = (watch::Sender::new(reply), Arc::<Mutex<Vec<_>>>::default());
        let (mut replies, log) = (reply.subscribe(), received.clone());
        let router =
            axum::Router::new().fallback(move |headers: HeaderMap, body: Bytes| async move {
                let token = headers
                    .get("authorization")
                    .map_or("", |token| token.to_str().unwrap())
                    .to_owned();
                let headers =
                    headers.iter().map(|(k, v)| (k.to_string(), v.to_str().unwrap().into()));
                let body = String::from_utf8(body.into()).unwrap();
                log.lock().unwrap().push(Received { headers: headers.collect(), body });
                let reply =
                    replies.wait_for(|reply| *reply != Reply::Hang).await.map(|reply| *reply);
                let (status, headers) = match reply {
                    Ok(Reply::With(status, headers)) => (status, headers),
                    _ => (500, &[][..]),
                };
                let long_text = "sorry ".repeat(if status == 200 { 0 } else { 100_000 });
                (
                    StatusCode::from_u16(status).unwrap(),
                    AppendHeaders(headers.iter().copied()),
                    token + &long_text,
                )
            });
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/billing", listener.local_addr().unwrap());
        let serving = tokio::spawn(async { axum::serve(listener, router).await.unwrap() });
        Self { url, received, reply, _serving: AbortOnDropHandle::new(serving) }
    }

    /// The settings of a destination that points here. `more` continues its inline table.
    pub fn settings(&self, name: &str, more: &str) -> String {
        format!("destinations.{name} = {{ url = '{}', secrets = '{SECRET}', {more} }}\n", self.url)
    }

    pub fn reply(&self, reply: Reply) {
        self.reply.send_replace(reply);
    }

    pub fn received(&self) -> Vec<Received> {
        self.received.lock().unwrap().clone()
    }

    pub async fn await_count(&self, count: usize) -> Vec<Received> {
        until("the deliveries came", async || self.received.lock().unwrap().len() >= count).await;
        self.received()
    }
}
