//! What the two waiting routes check and answer alike.

use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::CACHE_CONTROL;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use crate::config::{Config, Source};
use crate::http::refusal;
use crate::payload::ID_BYTES_MAX;

const WAIT_MAX: Duration = Duration::from_secs(60);

pub enum Refusal {
    Denied(super::tokens::Denied),
    BadRequest(String),
    UnknownSource,
    Unavailable,
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        match self {
            Self::Denied(denied) => denied.into_response(),
            Self::BadRequest(message) => refusal(StatusCode::BAD_REQUEST, "bad_request", &message),
            Self::UnknownSource => {
                refusal(StatusCode::NOT_FOUND, "unknown_source", "no source has this name")
            }
            Self::Unavailable => {
                refusal(StatusCode::SERVICE_UNAVAILABLE, "unavailable", "cannot read now")
            }
        }
    }
}

pub fn source<'a>(config: &'a Config, name: &str) -> Result<&'a Source, Refusal> {
    config.sources.get(name).ok_or(Refusal::UnknownSource)
}

pub fn check_wait(wait: Duration) -> Result<(), Refusal> {
    match wait <= WAIT_MAX {
        true => Ok(()),
        false => Err(Refusal::BadRequest("`wait` must be at most 60s".into())),
    }
}

pub fn is_storable(name: &str) -> bool {
    name.len() <= ID_BYTES_MAX && !name.contains('\0')
}

pub fn answer(body: Value) -> Response {
    ([(CACHE_CONTROL, "no-store")], Json(body)).into_response()
}
