//! Checks that several parts of the config share.

use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::settings::{Span, Text, span_or};

pub const WAIT_MAX: Duration = Duration::from_hours(1);

pub fn retries(attempts_max: u32, base: Duration, max: Option<Span>) -> Result<RetryPolicy> {
    ensure!(
        (1..=1_000_000).contains(&attempts_max),
        "`max_attempts` must be between 1 and 1000000"
    );
    Ok(RetryPolicy { attempts_max, base, max: span_or(max, 3600) })
}

/// One of `options`, in any letter case. The first is the default.
pub fn choice(key: &str, value: Option<Text>, options: &[&'static str]) -> Result<&'static str> {
    let Some(Text(value)) = value else { return Ok(options[0]) };
    match options.iter().find(|option| option.eq_ignore_ascii_case(&value)) {
        Some(option) => Ok(option),
        None => bail!("`{key}` is `{value}`, and must be one of {}", options.join(", ")),
    }
}

/// Names appear in URLs, labels and environment variables, which cannot tell letter case.
pub fn check_name(name: &str) -> Result<()> {
    let allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-');
    ensure!(
        (1..=64).contains(&name.len()) && name.bytes().all(allowed),
        "a name is 1 to 64 of a-z, 0-9, _ and -"
    );
    Ok(())
}

/// Two are for webhooks, and handlers that hang may take half of the others.
pub fn max_connections(given: Option<usize>) -> Result<usize> {
    let connections = given.unwrap_or(20);
    ensure!((6..=1000).contains(&connections), "`database.max_connections` must be from 6 to 1000");
    Ok(connections)
}

/// The arguments of `tallyhook.back_off`.
#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    pub attempts_max: u32,
    pub base: Duration,
    pub max: Duration,
}
