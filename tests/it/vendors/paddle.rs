//! Paddle, as its own sources describe it.
