//! Gathers settings from the file and the environment.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use config::{Environment, File, FileFormat};

use super::{Config, variables};

/// A variable whose name ends so names a file that holds its value.
const FILE_SUFFIX: &str = "_FILE";
const SECRET_FILE_BYTES_MAX: u64 = 64 << 10;

/// Where settings come from, weakest first.
#[derive(Clone, Default)]
pub struct Layers {
    /// `PORT`, which many hosts set.
    pub port: Option<String>,
    pub defaults: Vec<(&'static str, String)>,
    pub file: Option<String>,
    pub environment: HashMap<String, String>,
    pub overrides: Vec<(&'static str, String)>,
    /// A job that migrates need not be given the secrets of sources and destinations.
    pub is_for_migrating: bool,
}

/// Variables that stand for a setting. Those of a source count only without a file.
const SHORTHANDS: [(&str, &str); 4] = [
    ("DATABASE_URL", "database.url"),
    ("STRIPE_WEBHOOK_SECRET", "sources.stripe.secrets"),
    ("STRIPE_API_KEY", "sources.stripe.api_key"),
    ("STRIPE_WRITE_KEY", "sources.stripe.write_key"),
];

impl Layers {
    pub fn read(file: Option<&Path>) -> Result<Self> {
        let read = |path| {
            std::fs::read_to_string(path)
                .with_context(|| format!("cannot read {}", Path::display(path)))
        };
        let mut layers = Self { file: file.map(read).transpose()?, ..Self::default() };
        for (given, value) in std::env::vars_os() {
            let (given, value) = (given.to_string_lossy(), value.to_string_lossy().into_owned());
            let name = given.strip_suffix(FILE_SUFFIX).unwrap_or(&given);
            let content = || {
                if name == given {
                    return Ok(value.clone());
                }
                ensure!(
                    std::env::var_os(name).is_none_or(|other| other.is_empty()),
                    "both {name} and {given} are set; keep one"
                );
                read_secret(&value)
                    .with_context(|| format!("cannot use the file that {given} names"))
            };
            let is_replaced = || {
                std::env::var_os(format!("{given}{FILE_SUFFIX}"))
                    .is_some_and(|path| !path.is_empty())
            };
            if value.is_empty() && (name != given || is_replaced()) {
                // Compose files often pass on a variable that is not set.
            } else if name.starts_with(variables::PREFIX) && name.contains("__") {
                layers.environment.insert(name.into(), content()?);
            } else if name.starts_with(variables::PREFIX) {
                variables::check(&given, &value)?;
            } else if given == "PORT" {
                layers.port = Some(value).filter(|port| !port.trim().is_empty());
            } else if let Some((_, key)) = SHORTHANDS.iter().find(|(known, _)| *known == name) {
                let applies = match *key {
                    "database.url" => true,
                    "sources.stripe.api_key" | "sources.stripe.write_key" => {
                        file.is_none() && !value.is_empty()
                    }
                    _ => file.is_none(),
                };
                if applies {
                    layers.defaults.push((*key, content()?));
                }
            }
        }
        Ok(layers)
    }

    /// Whether a default or a variable gives `key`, or anything under it.
    #[cfg(feature = "sandbox")]
    pub fn mention(&self, key: &str) -> bool {
        let variable = format!("TALLYHOOK_{}", key.replace('.', "__").to_uppercase());
        self.defaults.iter().any(|(known, _)| known.starts_with(key))
            || self.environment.keys().any(|name| name.starts_with(&variable))
    }

    pub fn resolve(self) -> Result<Config> {
        let mut builder = config::Config::builder();
        for (key, value) in
            self.port.map(|port| ("server.listen", port)).into_iter().chain(self.defaults)
        {
            if key.starts_with("sources.stripe.") {
                builder = builder.set_default("sources.stripe.provider", "stripe")?;
            }
            builder = builder.set_default(key, value)?;
        }
        for (key, value) in self.overrides {
            builder = builder.set_override(key, value)?;
        }
        let has_file = self.file.is_some();
        let environment =
            Environment::with_prefix("TALLYHOOK").prefix_separator("_").separator("__");
        let merged = builder
            .add_source(File::from_str(&self.file.unwrap_or_default(), FileFormat::Toml))
            .add_source(environment.source(Some(self.environment)))
            .build()
            .map_err(|error| anyhow!(without_excerpt(&error.to_string())))?;
        let mut sections = merged.cache.into_table()?;
        sections.retain(|name, _| {
            !self.is_for_migrating || ["database", "log"].contains(&name.as_str())
        });
        let settings =
            serde_path_to_error::deserialize(config::Value::from(sections)).map_err(|error| {
                let cause = error.inner().to_string();
                anyhow!(
                    "setting `{}`: {}",
                    error.path(),
                    cause.split(" for key `").next().unwrap_or_default()
                )
            })?;
        Config::check(settings, has_file)
    }
}

/// A syntax error quotes its line, which may hold a secret.
fn without_excerpt(error: &str) -> String {
    let quoted = |line: &&str| {
        line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit()).starts_with('|')
    };
    error.lines().filter(|line| !quoted(line)).collect::<Vec<_>>().join(": ")
}

/// Each line is one entry of a list.
fn read_secret(path: &str) -> Result<String> {
    let mut text = String::new();
    std::fs::File::open(path)?.take(SECRET_FILE_BYTES_MAX + 1).read_to_string(&mut text)?;
    ensure!(
        text.len() as u64 <= SECRET_FILE_BYTES_MAX,
        "it has more than {SECRET_FILE_BYTES_MAX} bytes"
    );
    let lines =
        text.trim_start_matches('\u{feff}').lines().map(str::trim).filter(|line| !line.is_empty());
    let value = Vec::from_iter(lines).join(",");
    ensure!(!value.is_empty(), "it is empty");
    Ok(value)
}

/// Whether logs are to be JSON, even where the rest of the settings cannot be used.
pub fn asks_for_json_logs(file: Option<&Path>) -> bool {
    let in_file = || {
        let settings =
            config::Config::builder().add_source(File::from(file?).format(FileFormat::Toml));
        settings.build().ok()?.get_string("log.format").ok()
    };
    let format = std::env::var("TALLYHOOK_LOG__FORMAT").ok().or_else(in_file);
    format.is_some_and(|format| format.trim().eq_ignore_ascii_case("json"))
}
