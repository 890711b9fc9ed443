//! `tallyhook send`.

use std::fs::File;
use std::io::{Read, stdin};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::output::say;
use crate::config::{BODY_BYTES_CEILING, Config};
use crate::http::sender::{self, Sender};
use crate::payload::one_line;

#[derive(clap::Args)]
pub struct Arguments {
    /// The source whose secret signs; needed if there are several
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    /// Post here, instead of to the source's route at `server.listen`
    #[arg(long)]
    url: Option<String>,
    /// The event's id, where a header carries it [default: derived from the body]
    #[arg(long)]
    id: Option<String>,
    /// Request bodies, sent byte for byte; `-` is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

pub async fn run(config: &Config, arguments: Arguments) -> Result<()> {
    config.require_sources()?;
    let source = match (&arguments.source, &config.source_names()[..]) {
        (Some(name), _) => config.source(name)?,
        (None, [only]) => config.source(only)?,
        (None, names) => bail!("choose a --source: {}", names.join(", ")),
    };
    ensure!(arguments.id.is_none() || arguments.files.len() == 1, "--id goes with one file only");
    let mut address = config.server.listen;
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    let sender = match &arguments.url {
        Some(url) => Sender::new(url)?,
        None => Sender::to(address, &source.name)?,
    };
    let (scheme, mut failed) = (source.scheme()?, 0);
    scheme.prepare_to_sign()?;
    for file in &arguments.files {
        let sign = |body| sender::sign(&*scheme, arguments.id.as_deref(), body);
        let (acknowledged, result) =
            match read(file).and_then(|body| sign(body).context("cannot sign")) {
                Ok(signed) => {
                    let answer = sender.post(signed).await;
                    ensure!(answer.status != 0, "no answer; is tallyhook running? {}", answer.text);
                    (answer.is_acknowledgement(), format!("{} {}", answer.status, answer.text))
                }
                Err(error) => (false, format!("{error:#}")),
            };
        failed += usize::from(!acknowledged);
        say(&one_line(&format!("{}: {result}", file.display())));
    }
    ensure!(failed == 0, "{failed} of {} were not acknowledged", arguments.files.len());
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
