//! Lemon Squeezy, as its own sources describe it.
