//! The rules of tallyhook, and all that differs between processors. Nothing here uses a database.
//!
//! This crate is a part of `tallyhook`, and any release may change it.

#![forbid(unsafe_code)]

pub mod access;
pub mod billing;
pub mod http;
#[cfg(any(test, feature = "sample"))]
pub mod model;
pub mod payload;
pub mod providers;
#[cfg(any(test, feature = "sample"))]
pub mod sample;
pub mod signature;
