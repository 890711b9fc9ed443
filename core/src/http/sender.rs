//! Signs and posts events, as a processor would.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, anyhow};
use chrono::Utc;
use futures_util::{StreamExt, stream};
use reqwest::header::CONTENT_TYPE;

use super::client as http;
use crate::payload::hash_id;
use crate::signature::{Scheme, Signed};

const TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_BYTES_MAX: usize = 4096;

#[derive(Debug, PartialEq)]
pub struct Answer {
    /// Zero if none came.
    pub status: u16,
    pub text: String,
}

impl Answer {
    pub fn is_acknowledgement(&self) -> bool {
        (200..300).contains(&self.status)
    }
}

/// Where the id travels in a header, the same body gets the same id, and so is a duplicate.
pub fn id_for(body: &[u8]) -> String {
    hash_id(body).replace("sha256:", "msg_")[..36].into()
}

pub fn sign(scheme: &dyn Scheme, id: Option<&str>, body: Vec<u8>) -> Result<Signed> {
    scheme.sign(&id.map_or_else(|| id_for(&body), String::from), body, Utc::now().timestamp())
}

#[derive(Clone)]
pub struct Sender {
    http: reqwest::Client,
    url: String,
}

impl Sender {
    pub fn new(url: &str) -> Result<Self> {
        let http =
            http::build(url, TIMEOUT).map_err(|error| anyhow!("cannot post to {url}: {error}"))?;
        Ok(Self { http, url: url.into() })
    }

    pub fn to(address: SocketAddr, source: &str) -> Result<Self> {
        Self::new(&format!("http://{address}/webhooks/{source}"))
    }

    pub async fn post(&self, signed: Signed) -> Answer {
        let mut request = self.http.post(&self.url).header(CONTENT_TYPE, "application/json");
        for (name, value) in signed.headers {
            request = request.header(name, value);
        }
        match request.body(signed.body).send().await {
            Ok(response) => {
                let status = response.status().as_u16();
                let reply = http::read_up_to(response, REPLY_BYTES_MAX).await.unwrap_or_default();
                Answer { status, text: String::from_utf8_lossy(&reply).into() }
            }
            Err(error) => Answer { status: 0, text: http::describe(error) },
        }
    }

    pub async fn send(&self, scheme: &dyn Scheme, body: Vec<u8>) -> Answer {
        match sign(scheme, None, body) {
            Ok(signed) => self.post(signed).await,
            Err(error) => Answer { status: 0, text: format!("cannot sign: {error}") },
        }
    }

    /// The answers come in the order of the bodies.
    pub async fn send_all(
        &self,
        scheme: &dyn Scheme,
        bodies: Vec<Vec<u8>>,
        at_once: usize,
    ) -> Vec<Answer> {
        stream::iter(bodies).map(|body| self.send(scheme, body)).buffered(at_once).collect().await
    }
}
