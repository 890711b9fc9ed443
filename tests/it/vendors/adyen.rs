//! Adyen, as its own sources describe it.
