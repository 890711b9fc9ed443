//! What a program that embeds tallyhook implements.

use async_trait::async_trait;
use sqlx::PgConnection;

use crate::billing::message::Message;

/// Why a [`Handler`] failed. Its text becomes the event's `last_error`.
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

/// Rust code that runs just after an event has committed, or inside the event's transaction.
///
/// What it writes through `transaction` commits exactly once. An error, a panic or
/// `worker.handler_timeout` rolls that back and costs one attempt. Anything else that it does may
/// happen again, so send mail and the like through a destination.
#[async_trait]
pub trait Handler: Send + Sync + 'static {
    /// Names it in errors and in `dead_letters`.
    fn name(&self) -> &str;

    /// The message types that it wants. `*` matches anything, dots included, and commas separate
    /// several patterns.
    fn pattern(&self) -> &str;

    /// With `true`, each message runs in a transaction of its own once its event has committed, so
    /// a failure holds up no billing state. With `false`, its writes commit together with the event's,
    /// and a failure rolls the event back: a new subscriber has no access until it is mended.
    fn after_commit(&self) -> bool;

    /// The only mode that it wants. With `None` it hears live data, and also test data while the
    /// policy's `test_mode` is on or no live event has ever come.
    fn livemode(&self) -> Option<bool> {
        None
    }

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
