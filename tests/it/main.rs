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
mod fairness;
mod faults;
mod fetches;
mod formats;
mod ingest;
mod layering;
mod ledger;
mod limits;
mod messages;
mod migrations;
mod monitoring;
mod order;
mod outages;
mod outside;
mod overtaken;
mod providers;
mod reading;
mod rebuild;
mod reconcile;
mod settings;
mod state;
mod uncertain;
mod upgrade;
mod workers;
