//! A server that ships each paid order exactly once, from Rust.
//!
//! It takes the settings of `tallyhook serve` from the environment, and needs one table:
//! `CREATE TABLE shipments (order_id text NOT NULL)`.

use tallyhook::sqlx::{PgConnection, query};
use tallyhook::{Config, Handler, HandlerError, Message, async_trait};

struct Fulfil;

#[async_trait]
impl Handler for Fulfil {
    fn name(&self) -> &str {
        "fulfil"
    }

    fn pattern(&self) -> &str {
        "became.checkout.paid"
    }

    /// A failure here must not keep the checkout from being recorded.
    fn after_commit(&self) -> bool {
        true
    }

    fn livemode(&self) -> Option<bool> {
        Some(true)
    }

    async fn handle(
        &self,
        message: &Message,
        transaction: &mut PgConnection,
    ) -> Result<(), HandlerError> {
        let order = message.object["reference"].as_str().ok_or("the checkout has no reference")?;
        // This commits with the message or not at all, so it need not be idempotent.
        query("INSERT INTO shipments (order_id) VALUES ($1)")
            .bind(order)
            .execute(transaction)
            .await?;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tallyhook::run(Config::load(None)?, vec![Box::new(Fulfil)]).await
}
