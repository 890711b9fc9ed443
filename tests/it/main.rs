//! The promises, tested through HTTP and SQL against the built binary and real Postgres.

mod support;

mod bad_input;
mod commands;
mod console;
mod data_care;
mod deploys;
mod destinations;
mod dev;
mod docs;
mod drill;
mod embedding;
mod faults;
mod fetches;
mod ingest;
mod ledger;
mod limits;
mod messages;
mod monitoring;
mod outages;
mod outside;
mod providers;
mod reconcile;
mod settings;
mod state;
mod workers;
