//! Logs go to standard error, as text or as JSON. `RUST_LOG` chooses how much.

use std::io::{IsTerminal, stderr};

use chrono::Utc;
use serde_json::json;
use tracing_subscriber::EnvFilter;

use crate::config::Config;
use crate::payload::one_line;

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
        true => (logs.json().flatten_event(true).try_init()).inspect(|()| {
            std::panic::set_hook(Box::new(|panic| say_fatal(&panic.to_string(), true)))
        }),
        false => logs.with_ansi(stderr().is_terminal()).try_init(),
    };
    config
        .ignored_parameters()
        .iter()
        .for_each(|sentence| tracing::warn!("In the config, {sentence}"));
}

/// Says why the process, or one of its tasks, has ended. No filter hides it, and logging need not have started.
pub fn say_fatal(reason: &str, as_json: bool) {
    let reason = one_line(reason);
    match as_json {
        true => {
            eprintln!("{}", json!({"timestamp": Utc::now(), "level": "ERROR", "message": reason}))
        }
        false => eprintln!("error: {reason}"),
    }
}
