//! `tallyhook simulate`: one step of a user's story, with no processor account.

use anyhow::{Context, Result, bail};

use super::output::say;
use crate::config::{Config, Source};
use crate::db::Pool;
use crate::payload::one_line;
use crate::providers::simulation::{Step, Terms};
use crate::simulate::posting::Target;
use crate::simulate::{self, Stage, is_live_only};

/// With a prefix before it, an id must still fit `ID_BYTES_MAX`.
const NAME_BYTES_MAX: usize = 240;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_enum, ignore_case = true)]
    step: Step,
    /// Your application's id for the user
    #[arg(long, value_name = "ID", value_parser = name, allow_hyphen_values = true)]
    user: String,
    /// A product or a price, as a plan lists it
    #[arg(long, value_name = "ID", value_parser = name)]
    product: String,
    #[command(flatten)]
    terms: Terms,
    #[command(flatten)]
    pub target: Target,
}

fn name(text: &str) -> Result<String, String> {
    let fits = (1..=NAME_BYTES_MAX).contains(&text.trim().len());
    fits.then(|| text.trim().into()).ok_or(format!("it must have 1 to {NAME_BYTES_MAX} bytes"))
}

/// Unless one is named, the only source that can take the events, or else one to explain why none can.
fn choose<'a>(config: &'a Config, named: Option<&str>) -> Result<&'a Source> {
    config.require_sources()?;
    let simulated =
        || config.sources.values().filter(|source| source.provider().simulator().is_some());
    let fitting = Vec::from_iter(
        simulated().filter(|source| !is_live_only(source)).map(|source| &*source.name),
    );
    match (named, &fitting[..]) {
        (Some(name), _) | (None, &[name]) => config.source(name),
        (None, []) => {
            simulated().chain(config.sources.values()).next().context("there is no source")
        }
        (None, names) => bail!("choose a --source: {}", names.join(", ")),
    }
}

pub async fn run(config: &Config, pool: &Pool, arguments: Arguments) -> Result<()> {
    let Arguments { step, user, product, terms, target } = arguments;
    if let Some(option) = terms.out_of_place(step) {
        bail!("{option} does not go with this step; see --help");
    }
    let stage = Stage::new(config, pool, choose(config, target.source.as_deref())?)?;
    for event in stage.play(step, &user, &product, terms, &target).await? {
        say(&one_line(&format!(
            "{:<32}{}",
            event.event_type,
            event.object_id.as_deref().unwrap_or_default()
        )));
    }
    if !simulate::policy(pool).await?.test_mode {
        eprintln!(
            "warning: test data gives no access here. To let it, run: SELECT tallyhook.set_policy(test_mode => true);"
        );
    }
    Ok(())
}
