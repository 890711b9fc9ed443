//! Why a webhook was not stored, and the answer that says so.

use axum::http::StatusCode;
use axum::response::Response;
use tracing::debug;

use crate::http::body::BodyError;
use crate::http::refusal;
use crate::server::context::Context;
use crate::signature::Rejection;

pub enum Refusal {
    UnknownSource,
    Body(BodyError),
    Signature(Rejection),
    Overloaded,
    Unavailable,
    WrongRole,
}

impl Refusal {
    pub fn answer(&self, context: &Context, source: &str) -> Response {
        let (status, reason, message) = self.explain(context);
        context.metrics.rejected(source, reason);
        debug!(source, reason, "Refused a request");
        refusal(status, reason, &message)
    }

    fn explain(&self, context: &Context) -> (StatusCode, &'static str, String) {
        let (status, reason, message) = match self {
            Self::Signature(rejection) => {
                let status = match rejection {
                    Rejection::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
                    _ => StatusCode::BAD_REQUEST,
                };
                return (status, rejection.code(), rejection.to_string());
            }
            Self::Body(BodyError::TooLarge) => {
                let limit = context.config.server.max_body_bytes;
                let message = format!("the body is over `server.max_body_bytes` ({limit})");
                return (StatusCode::PAYLOAD_TOO_LARGE, "too_large", message);
            }
            Self::UnknownSource => {
                (StatusCode::NOT_FOUND, "unknown_source", "no source has this name")
            }
            Self::Body(BodyError::TooSlow) => {
                (StatusCode::REQUEST_TIMEOUT, "too_slow", "the body did not arrive in time")
            }
            Self::Body(BodyError::Broken) => {
                (StatusCode::BAD_REQUEST, "incomplete_body", "the body was cut short")
            }
            Self::Body(BodyError::OverBudget) | Self::Overloaded => {
                (StatusCode::SERVICE_UNAVAILABLE, "overloaded", "too much is in flight; try again")
            }
            Self::WrongRole => {
                (StatusCode::SERVICE_UNAVAILABLE, "wrong_role", "this replica has --role worker")
            }
            Self::Unavailable => {
                (StatusCode::SERVICE_UNAVAILABLE, "unavailable", "cannot commit now; try again")
            }
        };
        (status, reason, message.into())
    }
}
