//! What a program that embeds tallyhook implements.

use async_trait::async_trait;
use sqlx::PgConnection;

use crate::billing::message::Message;

/// Why a [`Handler`] failed. Its text becomes the event's `last_error`.
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

/// Rust code that runs inside an event's transaction.
///
/// What it writes through `transaction` commits with the event, exactly once. An error, a panic
/// or `worker.handler_timeout` rolls the event back and costs one attempt. Anything else that it
/// does may happen again, so send mail and the like through a destination.
#[async_trait]
pub trait Handler: Send + Sync + 'static {
    /// Names it in errors and in `dead_letters`.
    fn name(&self) -> &str;

    /// The message types that it wants. `*` matches anything, dots included.
    fn pattern(&self) -> &str;

    /// Acts on one message. It must not block its thread.
    ///
    /// `transaction.begin()` makes a savepoint. A COMMIT of its own fails, and a ROLLBACK makes the
    /// event a dead letter at once. Whatever it sets, such as its role, is undone afterwards.
    async fn handle(
        &self,
        message: &Message,
        transaction: &mut PgConnection,
    ) -> Result<(), HandlerError>;
}
