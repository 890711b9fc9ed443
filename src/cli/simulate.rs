//! `tallyhook simulate`: one step of a user's story, with no processor account.

use anyhow::{Context, Result, bail, ensure};
use chrono::{SubsecRound, TimeDelta, Utc};

use super::output::say;
use super::posting::{Poster, Target, require_answer};
use super::progress;
use crate::config::{Config, Source};
use crate::db::Pool;
use crate::payload::one_line;
use crate::providers::simulation::{Scene, Step};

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
    /// What `subscribe` or `buy` pays, in minor units
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(i64).range(1..100_000_000))]
    amount: i64,
    /// Its currency
    #[arg(long, default_value = "usd", value_parser = currency, value_name = "CODE")]
    currency: String,
    /// With `cancel`, end the subscription at once
    #[arg(long)]
    now: bool,
    #[command(flatten)]
    target: Target,
}

fn name(text: &str) -> Result<String, String> {
    let fits = (1..=NAME_BYTES_MAX).contains(&text.trim().len());
    fits.then(|| text.trim().into()).ok_or(format!("it must have 1 to {NAME_BYTES_MAX} bytes"))
}

fn currency(text: &str) -> Result<String, &'static str> {
    let known = iso_currency::Currency::from_code(&text.to_uppercase());
    known.map(|_| text.to_lowercase()).ok_or("it must be a code such as usd or eur")
}

fn is_live_only(source: &Source) -> bool {
    source.reader.only_livemode == Some(true)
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
    let Arguments { step, user, product, amount, currency, now, target } = arguments;
    ensure!(!now || step == Step::Cancel, "--now goes with `cancel` only");
    let source = choose(config, target.source.as_deref())?;
    let name = &source.name;
    ensure!(
        !is_live_only(source),
        "source `{name}` takes live events only; use `tallyhook dev`, or a source with `livemode = false`"
    );
    let simulator = source.provider().simulator().with_context(|| {
        format!("source `{name}` is of {}, and only a source of stripe can be simulated; `can` works alike for both", source.provider_name)
    })?;

    let policy = progress::policy(pool).await?;
    let mut times_erased = 0;
    while progress::is_erased(pool, name, &simulator.customer_id(&user, times_erased)).await? {
        times_erased += 1;
    }
    let customer_id = simulator.customer_id(&user, times_erased);
    let objects = progress::test_objects(pool, name, &customer_id).await?;
    // Each step gets a second of its own, so that quick steps keep their order.
    let after_last = objects.iter().map(|(_, as_of)| *as_of + TimeDelta::seconds(1));
    let scene = Scene {
        step,
        ends_now: now,
        user_id: user,
        customer_id,
        user_key: policy
            .user_keys
            .first()
            .cloned()
            .context("the policy has no `user_keys` to put the user's id in")?,
        product_id: product.strip_prefix(&format!("{name}:")).unwrap_or(&product).into(),
        amount,
        currency,
        at: after_last.fold(Utc::now().trunc_subsecs(0), Ord::max),
        objects: objects.into_iter().map(|(object, _)| object.0).collect(),
    };

    let (poster, mut events) = (Poster::new(config, source, &target)?, Vec::new());
    for body in simulator.play(&scene)? {
        let (answer, posted) = poster.post(None, serde_json::to_vec_pretty(&body)?).await?;
        require_answer(&answer)?;
        ensure!(
            answer.is_acknowledgement(),
            "the server answered {} {}",
            answer.status,
            answer.text
        );
        events.extend(posted);
    }
    let deadline = poster.deadline();
    for event in &events {
        let applied = poster.until_applied(pool, event, deadline).await;
        applied.with_context(|| format!("{} ({})", event.event_type, event.event_id))?;
        say(&one_line(&format!(
            "{:<32}{}",
            event.event_type,
            event.object_id.as_deref().unwrap_or_default()
        )));
    }
    if !policy.test_mode {
        eprintln!(
            "warning: test data gives no access here. To let it, run: SELECT tallyhook.set_policy(test_mode => true);"
        );
    }
    Ok(())
}
