//! `tallyhook dev`: a server on loopback, with a private Postgres that is kept between runs.

mod demo;
mod pages;
mod processor;

use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::Result;

use super::Postgres;
use super::home::{self, Home};
use crate::config::{Config, Layers};
use crate::db;
use crate::replica::logging;
use crate::replica::signals::Signals;
use crate::server::{Options, Server};

const SECRET: &str = "sources.stripe.secrets";
const TOKEN: &str = "admin.token";
const FIRST_EVENT: &str = r#"{"id":"evt_1","type":"customer.created","created":1767225600,"data":{"object":{"object":"customer","id":"cus_1"}}}"#;

/// Once it listens, `greet` is given the text that tells the user where.
pub async fn run(
    layers: Layers,
    folder: Option<PathBuf>,
    with_demo: bool,
    greet: fn(&str),
) -> Result<()> {
    let mut signals = Signals::listen()?;
    let mut home = Home::open(folder)?;
    let mut layers = complete(layers, &mut home, with_demo);
    let own_secret = home.saved.get(SECRET).cloned();
    let own_secret =
        own_secret.filter(|secret| layers.defaults.contains(&(SECRET, secret.clone())));
    // A wrong config is refused before anything slow is started.
    let filter = if with_demo { demo::LOG_FILTER } else { logging::USUAL };
    logging::start_with(&layers.clone().resolve()?, filter);

    let folder = home.folder.join("postgres");
    let postgres = tokio::select! {
        postgres = Postgres::kept(&folder) => postgres?,
        _ = signals.next() => return Ok(()),
    };
    let url =
        if with_demo { demo::fresh_database(&postgres).await? } else { postgres.url("postgres") };
    layers.overrides.extend(["database.url", "database.migrate_url"].map(|key| (key, url.clone())));
    let mut config = layers.resolve()?;
    for address in [&mut config.server.listen, &mut config.admin.listen] {
        if !address.ip().is_loopback() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
    }
    let demo_api = with_demo.then(|| demo::stand_in_for_apis(&mut config)).transpose()?;

    let stand_in = pages::StandIn::listen()?;
    let simulated = stand_in.sellers(&config);
    let server = Server::start(config, Options { simulated, ..Options::default() }).await?;
    stand_in.serve(&server)?;
    // Unless its user has decided otherwise.
    let allow_test_data = "SELECT tallyhook.set_policy(test_mode => true) WHERE NOT EXISTS (
        SELECT FROM tallyhook.audit_log WHERE action = 'set_policy' AND details ? 'test_mode')";
    let mut database = db::connect(server.context.config.database()?).await?;
    sqlx::raw_sql(allow_test_data).execute(&mut database).await?;
    sqlx::Connection::close(database).await?;
    home.saved.insert("database.url".into(), url.clone());
    home.saved.insert("server.listen".into(), server.public.to_string());
    home.save()?;
    let traffic = match demo_api {
        Some(api) => Some(demo::start(&server, api).await?),
        None => None,
    };
    greet(&greeting(&server, &home, own_secret, &url));
    let ended = server.run(&mut signals).await;
    traffic.inspect(|traffic| traffic.abort());
    ended
}

/// Adds what the user has not set.
fn complete(mut layers: Layers, home: &mut Home, with_demo: bool) -> Layers {
    layers.defaults.retain(|(key, _)| *key != "database.url");
    layers.defaults.extend([("server.drain", "0s".into()), (TOKEN, home.secret(TOKEN, ""))]);
    if with_demo {
        layers.defaults.extend(demo::SETTINGS.map(|(key, value)| (key, value.into())));
    }
    let has_source = layers.clone().resolve().is_ok_and(|config| !config.sources.is_empty());
    if !has_source && !layers.mention(SECRET) {
        let given = std::env::var("STRIPE_WEBHOOK_SECRET");
        layers.defaults.push((SECRET, given.unwrap_or_else(|_| home.secret(SECRET, "whsec_"))));
    }
    layers
}

/// Shows only the secrets that `dev` made itself.
fn greeting(server: &Server, home: &Home, secret: Option<String>, database_url: &str) -> String {
    let config: &Config = &server.context.config;
    let program = std::env::args().next().unwrap_or("tallyhook".into());
    let mut lines = vec!["tallyhook is running. Ctrl-C stops it, and its Postgres.\n".to_owned()];
    for name in config.sources.keys() {
        lines.push(format!("  Webhooks  http://{}/webhooks/{name}", server.public));
    }
    lines.extend(secret.map(|secret| format!("  Secret    {secret}")));
    lines.push(format!("  Console   http://{}/", server.admin));
    let token = config.admin.token.as_ref().filter(|token| home.saved.get(TOKEN) == Some(&token.0));
    lines.extend(token.map(|token| format!("  Token     {}", token.0)));
    lines.push(format!("  Database  {database_url}"));
    lines.push(format!("  Data      {}", home.folder.display()));
    lines.push("\nFrom another terminal:\n".into());
    if home.folder != home::default_folder() {
        lines.push(format!("  export {}='{}'", home::FOLDER_VARIABLE, home.folder.display()));
    }
    lines.push(match config.sources.contains_key("stripe") {
        true => format!("  {program} simulate subscribe --user 42 --product prod_pro\n  echo '{FIRST_EVENT}' |\n    {program} send --wait --source stripe -"),
        false => format!("  {program} send --wait --config FILE --source NAME event.json"),
    });
    lines.push(format!("  {program} status"));
    lines.push(format!("  psql {database_url} -c 'TABLE tallyhook.objects'\n"));
    lines.join("\n")
}
