//! Why a webhook was not stored, and the answer that says so.

use axum::http::StatusCode;
use axum::response::Response;
use tracing::debug;

use crate::http::body::BodyError;
use crate::http::refusal;
use crate::replica::context::Context;
use crate::signature::Rejection;

pub enum Refusal {
    UnknownSource,
    UnknownPath,
    Body(BodyError),
    Signature {
        rejection: Rejection,
        /// It has no signature header, and yet its body is one of the provider's events.
        is_event: bool,
    },
    Overloaded,
    Unavailable,
    WrongRole,
}

impl Refusal {
    /// `is_credible` says that the request seems to come from a processor.
    pub fn answer(&self, context: &Context, source: &str, is_credible: bool) -> Response {
        let (status, reason, message) = self.explain(context);
        // The processor's next try gets past these.
        let is_passing = matches!(reason, "overloaded" | "unavailable");
        context.metrics.rejected(source, reason, is_credible && !is_passing);
        debug!(source, reason, "Refused a request");
        refusal(status, reason, &message)
    }

    fn explain(&self, context: &Context) -> (StatusCode, &'static str, String) {
        let (status, reason, message) = match self {
            Self::Signature { rejection, .. } => {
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
            Self::UnknownPath => (
                StatusCode::NOT_FOUND,
                "not_found",
                "no such route; webhooks go to /webhooks/SOURCE",
            ),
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
