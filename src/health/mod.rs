//! What operators ask: how each source is doing, and what is wrong now.

pub mod alerts;
pub mod counts;
pub mod durations;
pub mod operations;
