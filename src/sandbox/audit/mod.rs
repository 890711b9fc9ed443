//! Compares a database with what a sample history should have left in it.

mod access;
mod books;
mod orders;
mod state;

use std::time::{Duration, Instant};

use sqlx::{PgConnection, query_scalar};

pub use access::{access, prepare, prepare_for};
pub use books::books;
pub use orders::{orders, prepare_orders};
pub use state::state;

/// How long the messages may take to catch up with the views.
const PATIENCE: Duration = Duration::from_secs(60);

/// What `select` still finds, once it has had time to find nothing.
async fn disagreements(
    select: &'static str,
    database: &mut PgConnection,
) -> sqlx::Result<Vec<String>> {
    let started = Instant::now();
    loop {
        let found = query_scalar(select).fetch_all(&mut *database).await?;
        if found.is_empty() || started.elapsed() > PATIENCE {
            return Ok(found);
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
