//! What the stages of one process stand on.

pub mod context;
pub mod logging;
pub mod metrics;
pub mod pending;
pub mod signals;
