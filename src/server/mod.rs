//! One running process: what its stages share, and the wiring that starts and stops them.

pub mod context;
pub mod logging;
pub mod metrics;
pub mod signals;
pub mod wiring;
