//! Refuses a variable that looks like one of ours and is not, since it would be silently ignored.

use anyhow::{Result, bail};

pub const PREFIX: &str = "TALLYHOOK_";
/// Those that are no setting, after the prefix. The last two are an application's, in the examples.
const OTHERS: &[&str] = &["CONFIG", "DATA_DIR", "POSTGRES_BIN", "URL", "APP_TOKEN"];
/// The test suite's.
const OF_TESTS: &[&str] = &["CORPUS", "INSTALLED", "PGBOUNCER"];
const SETTINGS: &str = "DATABASE__URL DATABASE__MIGRATE_URL DATABASE__MAX_CONNECTIONS
    SERVER__LISTEN SERVER__DRAIN SERVER__MAX_BODY_BYTES SERVER__API
    ADMIN__LISTEN ADMIN__TOKEN ADMIN__READ_TOKEN ADMIN__APP_TOKEN WORKER__MAX_ATTEMPTS WORKER__RETRY_BASE
    WORKER__RETRY_MAX WORKER__HANDLER_TIMEOUT RETENTION__PAYLOADS LOG__FORMAT";
/// The keys of sources and destinations that have an underscore themselves, or are nested.
const LONG_KEYS: &str = "RECONCILE__EVENTS_EVERY RECONCILE__OBJECTS_EVERY RECONCILE__REQUESTS_PER_SECOND
    RECONCILE__GRACE RECONCILE__BALANCE API_KEY WRITE_KEY API_URL CLIENT_ID STORE_ID ENDPOINT_ID BASIC_AUTH CERTIFICATE_URL
    CAPTURED_AT_ONCE MAX_ATTEMPTS RETRY_BASE RETRY_MAX";

/// For a name that begins with the prefix, and is not the path of a setting.
pub fn check(name: &str, value: &str) -> Result<()> {
    let rest = &name[PREFIX.len()..];
    // Kubernetes sets these for each service whose name begins with ours.
    let is_of_service = value.contains("://") && rest.ends_with("PORT")
        || ["PORT_", "SERVICE_"]
            .iter()
            .any(|part| rest.starts_with(part) || rest.contains(&format!("_{part}")));
    // Whatever runs us may keep the path of the program in one.
    if is_of_service
        || rest.ends_with("BIN")
        || OTHERS.contains(&rest)
        || cfg!(feature = "sandbox") && OF_TESTS.contains(&rest)
    {
        return Ok(());
    }
    bail!("unknown variable {name}; did you mean {PREFIX}{}?", suggestion(&rest.to_uppercase()))
}

fn suggestion(rest: &str) -> String {
    for section in ["SOURCES", "DESTINATIONS"] {
        let singular = &section[..section.len() - 1];
        let Some(path) = rest.strip_prefix(singular).and_then(|path| path.split_once('_')) else {
            continue;
        };
        let long = LONG_KEYS.split_whitespace().find_map(|key| {
            Some((path.1.strip_suffix(&key.replace("__", "_"))?.strip_suffix('_')?, key))
        });
        let (name, key) = long.or(path.1.rsplit_once('_')).unwrap_or(("NAME", path.1));
        return format!("{section}__{name}__{key}");
    }
    let likeness = |known: &&str| {
        let key = known.rsplit("__").next().unwrap_or_default();
        let likeness = [known, key].map(|one| strsim::jaro(&one.replace("__", "_"), rest));
        (likeness[0].max(likeness[1] * 0.95) * 1e6) as u32
    };
    match rest {
        "PORT" | "LISTEN" => "SERVER__LISTEN".into(),
        _ => SETTINGS
            .split_whitespace()
            .chain(OTHERS[..3].iter().copied())
            .max_by_key(likeness)
            .unwrap_or_default()
            .into(),
    }
}

#[test]
fn a_slip_is_refused_with_the_name_that_was_meant() {
    for (typed, meant) in [
        ("SOURCES_STRIPE_LIVEMODE", "SOURCES__STRIPE__LIVEMODE"),
        ("SOURCE_EU_SHOP_API_KEY", "SOURCES__EU_SHOP__API_KEY"),
        ("SOURCES_STRIPE_RECONCILE_BALANCE", "SOURCES__STRIPE__RECONCILE__BALANCE"),
        ("DESTINATIONS_APP_URL", "DESTINATIONS__APP__URL"),
        ("DATABASE_URL", "DATABASE__URL"),
        ("admin_token", "ADMIN__TOKEN"),
        ("MAX_ATTEMPTS", "WORKER__MAX_ATTEMPTS"),
        ("CONFG", "CONFIG"),
        ("PORT", "SERVER__LISTEN"),
    ] {
        let error = check(&format!("{PREFIX}{typed}"), "8080").unwrap_err().to_string();
        assert!(error.ends_with(&format!("{PREFIX}{meant}?")), "{error}");
    }
    for rest in [
        "PORT",
        "ADMIN_PORT",
        "PORT_8080_TCP_ADDR",
        "SERVICE_HOST",
        "ADMIN_SERVICE_PORT_HTTP",
        "CONFIG",
    ] {
        check(&format!("{PREFIX}{rest}"), "tcp://10.0.0.1:8080").unwrap();
    }
}
