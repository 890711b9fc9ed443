//! Lets the other commands reach a `tallyhook dev` that is running.

use std::path::Path;

use anyhow::Result;

use crate::config::{Config, Layers};
use crate::sandbox::home;

/// With no database configured, a running `dev` fills the gaps in the config.
pub fn config_or_dev(file: Option<&Path>) -> Result<Config> {
    let mut layers = Layers::read(file)?;
    let own = layers.clone().resolve();
    let has_database = own.as_ref().is_ok_and(|config| config.database().is_ok());
    let Some(saved) = home::running().filter(|_| !has_database) else { return own };
    let has_source = own.is_ok_and(|config| !config.sources.is_empty());
    let wanted =
        home::SETTINGS.into_iter().filter(|key| !(has_source && key.starts_with("sources")));
    layers.defaults.splice(..0, wanted.filter_map(|key| Some((key, saved.get(key)?.clone()))));
    layers.resolve()
}
