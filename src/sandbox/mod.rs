//! All that is for trying tallyhook rather than running it: `dev`, `drill`, a private Postgres, and
//! its comparison with the sample accounts' truth. The feature `sandbox` leaves it out of a production build.

pub mod audit;
pub mod binaries;
pub mod dev;
pub mod drill;
pub mod home;
mod postgres;
pub mod replica;
pub mod signing;

pub use postgres::Postgres;
