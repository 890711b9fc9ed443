//! Compares a database with what a sample history should have left in it.

mod access;
mod books;
mod state;

pub use access::{access, prepare, prepare_for};
pub use books::books;
pub use state::state;
