//! Square, as its own sources describe it.
