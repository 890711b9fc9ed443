//! Logs go to standard error, as text or as JSON. `RUST_LOG` chooses how much.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::EnvFilter;

use crate::config::Config;

pub const USUAL: &str = "warn,tallyhook=info";

pub fn start(config: &Config) {
    start_with(config, USUAL);
}

/// Leaves alone a subscriber that an embedding program has set.
pub fn start_with(config: &Config, filter: &str) {
    let usual = |_| EnvFilter::new(filter);
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(usual))
        .with_target(false)
        .with_writer(stderr);
    let _already_set = match config.json_logs {
        true => logs.json().flatten_event(true).try_init(),
        false => logs.with_ansi(stderr().is_terminal()).try_init(),
    };
    config
        .ignored_parameters()
        .iter()
        .for_each(|sentence| tracing::warn!("In the config, {sentence}"));
}
