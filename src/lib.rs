//! A payment-webhook server on Postgres: it verifies each request, commits the raw event,
//! acknowledges it, and applies its effects exactly once.
//!
//! Most people run the `tallyhook` command. Embed the library to run Rust code inside each
//! event's transaction: implement [`Handler`], and pass it to [`run`]. `examples/fulfil.rs` is a
//! whole program.

#![forbid(unsafe_code)]

mod access;
mod api;
mod apply;
mod books;
mod checkout;
mod cli;
mod config;
mod console;
mod db;
mod destinations;
mod erasure;
mod handlers;
mod health;
mod ingest;
mod jobs;
mod messages;
mod rebuild;
mod reconcile;
mod replica;
#[cfg(feature = "sandbox")]
mod sandbox;
mod server;
mod simulate;
mod sources;
mod state;

#[cfg(feature = "sandbox")]
use tallyhook_core::sample;
use tallyhook_core::{billing, http, payload, providers, signature};

pub use async_trait::async_trait;
pub use billing::Origin;
pub use billing::message::Message;
pub use config::Config;
pub use messages::handler::{Handler, HandlerError};
use replica::signals::Signals;
pub use server::Role;
use server::{Options, serve};
/// The version whose connection a [`Handler`] is given.
pub use sqlx;

/// Does what `tallyhook serve` does, with `handlers` added, until SIGTERM or SIGINT.
///
/// Every replica that applies events must have the same handlers: an event is applied once, by
/// whichever claims it.
pub async fn run(config: Config, handlers: Vec<Box<dyn Handler>>) -> anyhow::Result<()> {
    replica::logging::start(&config);
    serve(config, Options { handlers, ..Options::default() }, Signals::listen()?).await
}

/// Like [`run`], for a program that has other work too. It runs one `role`, and leaves the process's
/// signals alone. When `shutdown` completes, it drains and stops as it would on SIGTERM.
pub async fn run_until(
    config: Config,
    handlers: Vec<Box<dyn Handler>>,
    role: Role,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> anyhow::Result<()> {
    replica::logging::start(&config);
    serve(config, Options { role, handlers, ..Options::default() }, Signals::own(shutdown)).await
}

/// For this package's own binary, tests and benchmark. Any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::billing::message::ANNOUNCEMENTS;
    pub use crate::cli::main;
    pub use crate::http::sender;
    pub use crate::payload::json::clean;
    pub use crate::providers::PROVIDERS;
    #[cfg(feature = "sandbox")]
    pub use crate::sample::*;
    #[cfg(feature = "sandbox")]
    pub use crate::sandbox::{Postgres, audit, binaries, replica, signing::*};
    pub use crate::signature::{Scheme, Signed};
}
