//! Every way in which a `/v1` route says no, with its status and its code.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use tracing::warn;

use super::tokens::Denied;
use crate::checkout::Error;
use crate::db;
use crate::http::api_client::ApiError;
use crate::http::refusal;
use crate::providers::checkout::SaleError;

pub enum Refusal {
    Denied(Denied),
    Plain(StatusCode, &'static str, String),
}

impl Refusal {
    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::Plain(StatusCode::BAD_REQUEST, "bad_request", message.into())
    }

    pub fn unknown_source() -> Self {
        Error::UnknownSource.into()
    }

    pub fn unavailable() -> Self {
        Self::Plain(
            StatusCode::SERVICE_UNAVAILABLE,
            "unavailable",
            "the database cannot answer now; try again".into(),
        )
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        match self {
            Self::Denied(denied) => denied.into_response(),
            Self::Plain(status, code, message) => refusal(status, code, &message),
        }
    }
}

/// tallyhook's SQL functions check their own arguments, and their messages name the fault.
impl From<db::Error> for Refusal {
    fn from(error: db::Error) -> Self {
        let message = error.message().unwrap_or_default().to_owned();
        if error.is(&["22", "54000"]) {
            return Self::bad_request(message);
        } else if error.is(&["P0002"]) {
            return Self::Plain(StatusCode::NOT_FOUND, "not_found", message);
        } else if !error.is_transient() && !error.is_deadlock() {
            warn!(%error, "Cannot answer the application");
        }
        Self::unavailable()
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let mut message = error.to_string();
        let (status, code) = match error {
            Error::Database(error) => return error.into(),
            Error::BadRequest(_) | Error::Sale(SaleError::Unsupported(_)) => {
                (StatusCode::BAD_REQUEST, "bad_request")
            }
            Error::UnknownPrice { .. } => (StatusCode::BAD_REQUEST, "unknown_price"),
            Error::NotInPlan(_) => (StatusCode::BAD_REQUEST, "not_in_plan"),
            Error::UnknownSource => (StatusCode::NOT_FOUND, "unknown_source"),
            Error::NoCustomer => (StatusCode::NOT_FOUND, "no_customer"),
            Error::NoWriteKey(_) => (StatusCode::CONFLICT, "no_write_key"),
            Error::AlreadySubscribed { .. } => (StatusCode::CONFLICT, "already_subscribed"),
            Error::Sale(SaleError::TrialUsed) => (StatusCode::CONFLICT, "trial_used"),
            Error::WrongAccount { .. } => (StatusCode::CONFLICT, "wrong_account"),
            Error::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, "overloaded"),
            Error::Slow => (StatusCode::GATEWAY_TIMEOUT, "processor_timeout"),
            Error::Sale(SaleError::Api(error)) => {
                message = message.replace("api_key", "write_key");
                let is_down = match error {
                    ApiError::Status { status, .. } => {
                        status.is_server_error() || matches!(status.as_u16(), 409 | 429)
                    }
                    other => matches!(other, ApiError::Failed { .. }),
                };
                (
                    StatusCode::BAD_GATEWAY,
                    if is_down { "processor_unavailable" } else { "processor_refused" },
                )
            }
        };
        if status.is_server_error() || code == "wrong_account" {
            // The processor's own words may quote the buyer's email.
            warn!(reason = code, "Cannot make a link");
        }
        Self::Plain(status, code, message)
    }
}
