//! The parts of a request to a `/v1` route. Each refuses in the shape that all errors have.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Path, Query, RawPathParams, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use serde::de::DeserializeOwned;

use super::Admin;
use super::refusal::Refusal;
use crate::http::body::BodyError;
use crate::payload::ID_BYTES_MAX;

pub const BODY_BYTES_MAX: usize = 16 << 10;
const WAIT_MAX: Duration = Duration::from_secs(60);

pub fn check_name(field: &str, value: &str) -> Result<(), Refusal> {
    match value.trim().is_empty() || value.len() > ID_BYTES_MAX || value.contains('\0') {
        true => Err(Refusal::bad_request(format!(
            "`{field}` must be 1 to {ID_BYTES_MAX} bytes, not blank, with no NUL"
        ))),
        false => Ok(()),
    }
}

pub fn check_names<const N: usize>(fields: [(&str, &Option<String>); N]) -> Result<(), Refusal> {
    fields
        .into_iter()
        .try_for_each(|(field, value)| value.iter().try_for_each(|value| check_name(field, value)))
}

pub fn check_wait(wait: Duration) -> Result<(), Refusal> {
    if wait <= WAIT_MAX { Ok(()) } else { Err(Refusal::bad_request("`wait` must be at most 60s")) }
}

/// The ids in the path.
pub struct Ids<T>(pub T);

impl<T: DeserializeOwned + Send> FromRequestParts<Arc<Admin>> for Ids<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, admin: &Arc<Admin>) -> Result<Self, Refusal> {
        let named = RawPathParams::from_request_parts(parts, admin)
            .await
            .map_err(|error| Refusal::bad_request(error.body_text()))?;
        named.iter().try_for_each(|(field, value)| check_name(field, value))?;
        let ids = Path::from_request_parts(parts, admin).await;
        ids.map(|Path(ids)| Self(ids)).map_err(|error| Refusal::bad_request(error.body_text()))
    }
}

/// The query.
pub struct Asked<T>(pub T);

impl<T: DeserializeOwned> FromRequestParts<Arc<Admin>> for Asked<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Admin>) -> Result<Self, Refusal> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(asked)| Self(asked))
            .map_err(|error| Refusal::bad_request(error.body_text()))
    }
}

/// The body, as JSON whatever its stated type.
pub struct Sent<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<Admin>> for Sent<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, admin: &Arc<Admin>) -> Result<Self, Refusal> {
        let (bytes, _) =
            admin.bodies.read(request.into_body()).await.map_err(|error| match error {
                BodyError::TooLarge => Refusal::Plain(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    "too_large",
                    format!("the body is over {BODY_BYTES_MAX} bytes"),
                ),
                _ => Refusal::bad_request("the body did not arrive whole"),
            })?;
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let fields: serde_json::Map<_, _> = serde_json::from_slice(bytes).map_err(|error| {
            Refusal::bad_request(format!("the body must be a JSON object: {error}"))
        })?;
        serde_path_to_error::deserialize(fields)
            .map(Self)
            .map_err(|error| Refusal::bad_request(error.to_string()))
    }
}

/// The answer to a request that has nothing to tell.
#[derive(serde::Serialize, utoipa::ToSchema)]
pub struct Done {}
