//! `tallyhook init`: a first config and the SQL for roles, and what to set up at the processor.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;

use super::output::say;
use crate::providers::{self, Guide, PROVIDERS, Provider};
use crate::signature::secret::random_token;

const CONFIG_FILE: &str = "tallyhook.toml";
const ROLES_FILE: &str = "tallyhook-roles.sql";

#[derive(clap::Args)]
pub struct Arguments {
    /// Your payment processor
    #[arg(long, value_name = "NAME", default_value = "stripe", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(PROVIDERS.iter().map(|(name, _)| *name)))]
    provider: String,
}

/// `config_file` is where to write the config, if not in the usual place.
pub fn run(config_file: Option<&Path>, arguments: Arguments) -> Result<()> {
    let name = arguments.provider.to_lowercase();
    let provider = providers::named(&name).context("the provider is not registered")?;
    let config_file = config_file.unwrap_or(Path::new(CONFIG_FILE));
    let roles_file = config_file.with_file_name(ROLES_FILE);
    // The config holds a token, so only its owner may read it.
    let files = [
        (config_file, config(&name, provider), 0o600),
        (&roles_file, include_str!("roles.sql").into(), 0o644),
    ];
    for (path, ..) in &files {
        ensure!(
            path.symlink_metadata().is_err(),
            "{} already exists, so nothing was written",
            path.display()
        );
    }
    for (path, text, mode) in files {
        let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path);
        file.and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    say(&steps(&name, &provider.guide(), config_file, &roles_file));
    Ok(())
}

/// It has no made-up secret: one that was left in place would let anybody sign.
fn config(name: &str, provider: &dyn Provider) -> String {
    let (guide, variable) =
        (provider.guide(), format!("TALLYHOOK_SOURCES__{}", name.to_uppercase()));
    let mut text = format!(
        "# The database is DATABASE_URL. Webhooks come in on port 8080.\n\n\
         [admin]\n# Opens the console, at http://127.0.0.1:9090/.\ntoken = \"{}\"\n\n\
         [sources.{name}]\nprovider = \"{name}\"\n",
        random_token()
    );
    if !provider.is_app_store() {
        text +=
            "# Test events have no effect. Give a sandbox a source of its own.\nlivemode = true\n";
    }
    if !guide.secret.is_empty() {
        text += &format!("# Fill this in, or set {variable}__SECRETS.\n#secrets = [\"\"]\n");
    }
    if guide.key.is_some() {
        text += &format!(
            "# Heals lost webhooks. Fill it in, or set {variable}__API_KEY.\n#api_key = \"\"\n"
        );
    }
    if let Some(checkout) = provider.checkout() {
        text += &format!(
            "# Makes checkouts and portals, if you want that. It is {}.\n#write_key = \"\"\n",
            checkout.key
        );
    }
    text + guide.settings
}

fn steps(name: &str, guide: &Guide, config_file: &Path, roles_file: &Path) -> String {
    let (config_file, roles_file) = (config_file.display(), roles_file.display());
    let events = match guide.events {
        "" => "whichever events you want to hear of.".into(),
        events => events
            .split_whitespace()
            .fold("these events:\n".to_owned(), |list, event| list + "\n     " + event),
    };
    let key = guide.key.map(|key| format!("\n   Set `api_key` to {key}")).unwrap_or_default();
    let needed = match guide.secret {
        "" => "fill in what it asks for".into(),
        secret => format!("set `secrets` to {secret}"),
    };
    format!(
        "Wrote {config_file} and {roles_file}.\n\n\
         1. At the processor, add a webhook endpoint at https://YOUR-HOST/webhooks/{name}, with {events}\n\n\
         2. In {config_file}, {needed}.{key}\n\n\
         3. As the database's owner, make the schema and the roles:\n\n     \
         export TALLYHOOK_CONFIG='{config_file}' DATABASE_URL=postgres://OWNER:PASSWORD@HOST/DATABASE\n     \
         tallyhook migrate\n     \
         psql \"$DATABASE_URL\" -f '{roles_file}' -c '\\password tallyhook_server'\n\n\
         4. As the server's role, check it all, and serve:\n\n     \
         export DATABASE_URL=postgres://tallyhook_server:PASSWORD@HOST/DATABASE\n     \
         tallyhook check\n     \
         tallyhook serve --no-migrate"
    )
}
