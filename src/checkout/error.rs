//! Why there is no link.

use crate::db;
use crate::http::api_client::ApiError;
use crate::providers::checkout::SaleError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    BadRequest(String),
    #[error("no source has this name")]
    UnknownSource,
    #[error("{0}")]
    NoWriteKey(String),
    #[error("source `{source_name}` has no `{price}` to sell")]
    UnknownPrice { source_name: String, price: String },
    #[error(
        "neither `{0}` nor its product is in a plan, so its buyer would get nothing; add it with define_plan"
    )]
    NotInPlan(String),
    #[error("this user already pays for the plan `{plan}` at `{source_name}`")]
    AlreadySubscribed { plan: String, source_name: String },
    #[error("this user has no customer of their own with anything to manage")]
    NoCustomer,
    #[error("`write_key` belongs to the account {of_key}, and the source to {of_source}")]
    WrongAccount { of_key: String, of_source: String },
    #[error(transparent)]
    Sale(#[from] SaleError),
    #[error("the processor did not answer in time")]
    Slow,
    #[error("too many links are being made; try again")]
    Overloaded,
    #[error(transparent)]
    Database(#[from] db::Error),
}

impl From<ApiError> for Error {
    fn from(error: ApiError) -> Self {
        Self::Sale(error.into())
    }
}
