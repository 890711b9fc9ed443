//! `tallyhook send`.

use std::fs::File;
use std::io::{Read, stdin};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::output::say;
use crate::config::{BODY_BYTES_CEILING, Config};
use crate::db::Pool;
use crate::payload::one_line;
use crate::simulate::posting::{Poster, Target, require_answer};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// The event's id, where a header carries it [default: derived from the body]
    #[arg(long)]
    id: Option<String>,
    /// Return only once each event is applied, and fail if one died. It needs the database
    #[arg(long)]
    pub wait: bool,
    /// Request bodies, sent byte for byte; `-` is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

/// With a `pool`, it waits.
pub async fn run(config: &Config, pool: Option<&Pool>, arguments: Arguments) -> Result<()> {
    config.require_sources()?;
    let source = match (&arguments.target.source, &config.source_names()[..]) {
        (Some(name), _) => config.source(name)?,
        (None, [only]) => config.source(only)?,
        (None, names) => bail!("choose a --source: {}", names.join(", ")),
    };
    ensure!(arguments.id.is_none() || arguments.files.len() == 1, "--id goes with one file only");
    let (poster, mut failed, mut events) =
        (Poster::new(config, source, &arguments.target)?, 0, Vec::new());
    for file in &arguments.files {
        let posted = async { poster.post(arguments.id.as_deref(), read(file)?).await };
        let (acknowledged, result) = match posted.await {
            Ok((answer, posted)) => {
                require_answer(&answer)?;
                events.extend(posted.into_iter().filter(|_| answer.is_acknowledgement()));
                (answer.is_acknowledgement(), format!("{} {}", answer.status, answer.text))
            }
            Err(error) => (false, format!("{error:#}")),
        };
        failed += usize::from(!acknowledged);
        say(&one_line(&format!("{}: {result}", file.display())));
    }
    let (deadline, mut unapplied) = (poster.deadline(), 0);
    if let Some(pool) = pool {
        for event in &events {
            let applied = poster.until_applied(pool, event, deadline).await;
            unapplied += usize::from(applied.is_err());
            say(&one_line(&format!(
                "{}: {}",
                event.event_id,
                applied.unwrap_or_else(|error| format!("{error:#}"))
            )));
        }
    }
    ensure!(failed == 0, "{failed} of {} were not acknowledged", arguments.files.len());
    ensure!(unapplied == 0, "{unapplied} of {} events were not applied", events.len());
    Ok(())
}

fn read(file: &Path) -> Result<Vec<u8>> {
    let reader: Box<dyn Read> = match file == Path::new("-") {
        true => Box::new(stdin()),
        false => Box::new(File::open(file).context("cannot read")?),
    };
    let mut body = Vec::new();
    reader.take(BODY_BYTES_CEILING as u64 + 1).read_to_end(&mut body).context("cannot read")?;
    ensure!(
        body.len() <= BODY_BYTES_CEILING,
        "over {BODY_BYTES_CEILING} bytes, which no server takes"
    );
    Ok(body)
}
