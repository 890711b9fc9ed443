//! A source is one account: its registration, its key, and the replicas that serve it.

pub mod accounts;
pub mod keys;
pub mod replicas;
