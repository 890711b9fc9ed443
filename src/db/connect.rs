//! Opens a connection to whichever of a URL's hosts is the one that it asks for.

use std::sync::atomic::Ordering::Relaxed;

use sqlx::postgres::{PgConnectOptions, PgConnection};
use sqlx::{ConnectOptions, Row, raw_sql};
use tokio::time::timeout;

use super::error::{Error, Result};
use crate::config::{DatabaseUrl, Wanted};

pub async fn connect(url: &DatabaseUrl) -> Result<PgConnection> {
    match url.wanted {
        Wanted::PreferStandby => match find(url, Wanted::Standby).await {
            Err(_) => find(url, Wanted::Any).await,
            found => found,
        },
        wanted => find(url, wanted).await,
    }
}

async fn find(url: &DatabaseUrl, wanted: Wanted) -> Result<PgConnection> {
    // Any host will do for `Any`, so to keep to one could mean keeping to a standby for good.
    let keeps_to_host = wanted != Wanted::Any;
    let first = if keeps_to_host { url.first_host.load(Relaxed) } else { 0 };
    let mut failure = Error::NoSuchSession;
    for at in (first..url.hosts.len()).chain(0..first) {
        // The caller may give up meanwhile. The next one must not wait for the same dead host.
        if keeps_to_host {
            url.first_host.store(at, Relaxed);
        }
        match timeout(url.connect_timeout, open(&url.hosts[at], wanted)).await {
            Ok(Ok(Some(connection))) => return Ok(connection),
            Ok(Ok(None)) => {}
            Ok(Err(error)) => {
                failure = Error::Connect(error);
                // This is the host that fitted last, and the caller may have a connection to it already.
                if keeps_to_host && at == first && failure.is(&["53300"]) {
                    break;
                }
            }
            Err(_) => failure = Error::Silent,
        }
    }
    url.first_host.store(first, Relaxed);
    Err(failure)
}

async fn open(host: &PgConnectOptions, wanted: Wanted) -> sqlx::Result<Option<PgConnection>> {
    let mut connection = host.connect().await?;
    let question = match wanted {
        Wanted::Any => return Ok(Some(connection)),
        Wanted::ReadWrite => "SELECT NOT current_setting('transaction_read_only')::boolean",
        Wanted::ReadOnly => "SELECT current_setting('transaction_read_only')::boolean",
        Wanted::Primary => "SELECT NOT pg_is_in_recovery()",
        Wanted::Standby | Wanted::PreferStandby => "SELECT pg_is_in_recovery()",
    };
    let fits: bool =
        sqlx::Executor::fetch_one(&mut connection, raw_sql(question)).await?.try_get(0)?;
    Ok(fits.then_some(connection))
}
