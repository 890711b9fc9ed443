//! Logs go to standard error, as text or as JSON. `RUST_LOG` chooses how much.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::EnvFilter;

use crate::config::Config;

/// Leaves alone a subscriber that an embedding program has set.
pub fn start(config: &Config) {
    let usual = |_| EnvFilter::new("warn,tallyhook=info");
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(usual))
        .with_target(false)
        .with_writer(stderr);
    let _already_set = match config.json_logs {
        true => logs.json().flatten_event(true).try_init(),
        false => logs.with_ansi(stderr().is_terminal()).try_init(),
    };
}
