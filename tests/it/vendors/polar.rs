//! Polar, as its own sources describe it.
