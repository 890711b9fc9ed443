//! Reading what other people send: JSON bodies, their fields, and text that must stay text.

mod extract;
pub mod fields;
pub mod json;
mod text;

use sha2::{Digest, Sha256};

pub use extract::{Raw, extract_fields};
pub use fields::{ID_BYTES_MAX, Unreadable};
pub use text::one_line;

/// The id of an event that has none of its own.
pub fn hash_id(body: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(body)))
}
