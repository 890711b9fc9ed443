//! Lets the other commands reach a `tallyhook dev` that is running.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use crate::config::{Config, Layers};
use crate::sandbox::home;
use crate::simulate::posting::Target;

/// A running `dev` fills the gaps in the config, unless that names another database.
pub fn config_or_dev(file: Option<&Path>) -> Result<Config> {
    with_dev(Layers::read(file)?, file)
}

/// An application's tests have a `DATABASE_URL` of their own, which is not where `dev` keeps its data.
pub fn config_to_simulate(file: Option<&Path>, target: &Target) -> Result<Config> {
    let mut layers = Layers::read(file)?;
    if home::running().is_some() && !target.is_elsewhere() {
        layers.defaults.retain(|(key, _)| *key != "database.url");
    }
    with_dev(layers, file)
}

pub fn with_dev(mut layers: Layers, file: Option<&Path>) -> Result<Config> {
    let own = layers.clone().resolve();
    let has_database = own.as_ref().is_ok_and(|config| config.database().is_ok());
    let is_named = |saved: &BTreeMap<String, String>| {
        file.is_none()
            && !layers.environment.contains_key("TALLYHOOK_DATABASE__URL")
            && saved.get("database.url") == std::env::var("DATABASE_URL").ok().as_ref()
    };
    let Some(saved) = home::running().filter(|saved| !has_database || is_named(saved)) else {
        return own;
    };
    let has_source = own.is_ok_and(|config| !config.sources.is_empty());
    let wanted =
        home::SETTINGS.into_iter().filter(|key| !(has_source && key.starts_with("sources")));
    layers.defaults.splice(..0, wanted.filter_map(|key| Some((key, saved.get(key)?.clone()))));
    layers.resolve()
}
