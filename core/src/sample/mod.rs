//! Sample traffic from the vendors' models, and a fake of each one's API.

mod api;
#[cfg(test)]
mod clients;
mod generator;
#[cfg(test)]
mod lives;
mod processor;
#[cfg(test)]
mod properties;

pub use crate::model::{AccessTruth, Audit, Event, History, Resource, Rows, Truth, same};
pub use api::{Call, FakeApi, Twist};
pub use generator::Generator;
pub use processor::{Endpoint, Processor};
