//! A set whose members expire.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Mutex;
use std::time::{Duration, Instant};

pub struct Recent<K>(Mutex<HashMap<K, Instant>>);

impl<K> Default for Recent<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash> Recent<K> {
    pub fn extend(&self, keys: impl IntoIterator<Item = K>, life: Duration) {
        let (mut expiries, now) = (self.0.lock().unwrap(), Instant::now());
        expiries.retain(|_, expiry| *expiry > now);
        expiries.extend(keys.into_iter().map(|key| (key, now + life)));
    }

    pub fn contains<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.0.lock().unwrap().get(key).is_some_and(|expiry| *expiry > Instant::now())
    }
}
