//! A connection URL, read as psql reads it. sqlx knows one host and some of the parameters, so
//! this takes the rest out and acts on them.

use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use url::{Url, form_urlencoded};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const CONNECT_SECONDS_MAX: u64 = 60;
const HOSTS_MAX: usize = 16;
const ROOT_CERTIFICATE: [&str; 3] = ["sslrootcert", "ssl-root-cert", "ssl-ca"];
/// sqlx would log any other parameter with its value.
const KNOWN_TO_SQLX: &str = "sslmode ssl-mode sslcert ssl-cert sslkey ssl-key statement-cache-capacity \
    dbname user password application_name options";

#[derive(Clone)]
pub struct DatabaseUrl {
    pub hosts: Vec<PgConnectOptions>,
    pub wanted: Wanted,
    /// For each host.
    pub connect_timeout: Duration,
    /// The host to try first. All the pools of a process share it.
    pub first_host: Arc<AtomicUsize>,
    /// The names of the parameters that have no effect.
    pub ignored: Vec<String>,
}

/// `target_session_attrs`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wanted {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
}

impl Wanted {
    fn named(name: &str) -> Option<Self> {
        Some(match name {
            "any" => Self::Any,
            "read-write" => Self::ReadWrite,
            "read-only" => Self::ReadOnly,
            "primary" => Self::Primary,
            "standby" => Self::Standby,
            "prefer-standby" => Self::PreferStandby,
            _ => return None,
        })
    }
}

struct Parameters(Vec<(String, String)>);

impl Parameters {
    /// Of a repeated parameter, the last counts.
    fn take(&mut self, names: &[&str]) -> Option<String> {
        self.0.extract_if(.., |(name, _)| names.contains(&name.as_str())).last().map(|pair| pair.1)
    }

    /// Leaves a value that `read` refuses, so that it counts as ignored.
    fn take_valid<T>(&mut self, name: &str, read: impl Fn(&str) -> Option<T>) -> Option<T> {
        let value = read(&self.0.iter().rfind(|pair| pair.0 == name)?.1)?;
        self.take(&[name]).and(Some(value))
    }

    fn take_list(&mut self, name: &str) -> Vec<String> {
        self.take(&[name]).map_or(Vec::new(), |list| list.split(',').map(String::from).collect())
    }

    fn take_unknown(&mut self) -> Vec<String> {
        let is_known = |name: &str| {
            KNOWN_TO_SQLX.split(' ').any(|known| known == name) || name.starts_with("options[")
        };
        // A password that was not escaped can end up here, as a name with no value.
        let shown = |(name, value): (String, String)| {
            let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
            if is_plain && !value.is_empty() { name } else { "(unreadable)".into() }
        };
        self.0.extract_if(.., |(name, _)| !is_known(name)).map(shown).collect()
    }
}

impl FromStr for DatabaseUrl {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (scheme, rest) = text.split_once("://").unwrap_or_default();
        ensure!(
            ["postgres", "postgresql"].contains(&scheme.to_lowercase().as_str()),
            "must begin with postgres://"
        );
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (user, addresses) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let query = Url::parse(&format!("postgres://localhost{tail}"))?;
        let mut parameters = Parameters(query.query_pairs().into_owned().collect());

        let lists = ["host", "hostaddr", "port"].map(|name| (name, parameters.take_list(name)));
        let wanted = parameters.take_valid("target_session_attrs", Wanted::named);
        let seconds = parameters.take_valid("connect_timeout", |text| {
            text.parse().ok().filter(|seconds| (1..=CONNECT_SECONDS_MAX).contains(seconds))
        });
        let name = parameters.take(&["fallback_application_name"]).unwrap_or("tallyhook".into());
        // sqlx reads a certificate that is given there in full.
        let from_environment =
            std::env::var("PGSSLROOTCERT").ok().filter(|text| !text.contains("-----BEGIN"));
        let authorities = parameters.take(&ROOT_CERTIFICATE).or(from_environment);
        // These only allow what happens anyway.
        for name in ["channel_binding", "gssencmode"] {
            parameters
                .take_valid(name, |value| matches!(value, "disable" | "prefer").then_some(()));
        }
        let needs_tls = parameters.0.contains(&("channel_binding".into(), "require".into()));
        let ignored = parameters.take_unknown();

        let addresses = Vec::from_iter(addresses.split(','));
        let count = match lists[0].1.len().max(lists[1].1.len()) {
            0 => addresses.len(),
            listed => listed,
        };
        ensure!(count <= HOSTS_MAX, "lists more than {HOSTS_MAX} hosts");
        let host = |at: usize| {
            let mut own = parameters.0.clone();
            for (name, list) in &lists {
                let fits = list.len() == count || list.len() <= usize::from(*name == "port");
                ensure!(fits, "`{name}` must have as many values as there are hosts");
                let value = list.get(at).or(list.first()).filter(|value| !value.is_empty());
                own.extend(value.map(|value| (name.to_string(), value.clone())));
            }
            let address = addresses.get(at).unwrap_or(&addresses[0]);
            let options = for_one_host(user, address, query.path(), own)?;
            let name = options.get_application_name().unwrap_or(&name).to_owned();
            let options = options.application_name(&name).extra_float_digits(None);
            with_tls(options.disable_statement_logging(), authorities.as_deref(), needs_tls)
        };
        Ok(Self {
            hosts: (0..count).map(host).collect::<Result<_>>()?,
            wanted: wanted.unwrap_or(Wanted::Any),
            connect_timeout: seconds.map_or(CONNECT_TIMEOUT, Duration::from_secs),
            first_host: Arc::default(),
            ignored,
        })
    }
}

fn for_one_host(
    user: &str,
    address: &str,
    path: &str,
    mut parameters: Vec<(String, String)>,
) -> Result<PgConnectOptions> {
    let read = |start: &str, parameters: &[(String, String)]| {
        let query =
            form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish();
        format!("postgres://{start}?{query}").parse::<PgConnectOptions>()
    };
    // sqlx's own error would quote the value.
    for parameter @ (name, _) in &parameters {
        read("localhost", std::slice::from_ref(parameter))
            .map_err(|_| anyhow!("the value of `{name}` is not valid"))?;
    }
    // The URL parser wants a host wherever there is a user or a port.
    let lacks_host = address.is_empty() || address.starts_with(':');
    if lacks_host && !parameters.iter().any(|(name, _)| name == "host") {
        parameters.push(("host".into(), PgConnectOptions::new().get_host().into()));
    }
    let stand_in = if lacks_host { "localhost" } else { "" };
    Ok(read(&format!("{user}{stand_in}{address}{path}"), &parameters)?)
}

fn with_tls(
    mut options: PgConnectOptions,
    authorities: Option<&str>,
    needs_tls: bool,
) -> Result<PgConnectOptions> {
    use PgSslMode::{Allow, Disable, Prefer, Require, VerifyCa, VerifyFull};
    if needs_tls && matches!(options.get_ssl_mode(), Allow | Prefer) {
        options = options.ssl_mode(Require);
    }
    Ok(match (authorities, options.get_ssl_mode()) {
        (None, _) | (_, Disable) => options,
        // Anybody can get a certificate from these, so the name must be checked too.
        (Some("system"), _) => options.ssl_mode(VerifyFull).ssl_root_cert_from_pem(system_pem()?),
        (Some(file), Require) if Path::new(file).exists() => {
            options.ssl_mode(VerifyCa).ssl_root_cert(file)
        }
        (Some(file), _) => options.ssl_root_cert(file),
    })
}

fn system_pem() -> Result<Vec<u8>> {
    let certificates = rustls_native_certs::load_native_certs().certs;
    certificates
        .first()
        .context("`sslrootcert` asks for the system's authorities, and it has none")?;
    let pem = certificates.iter().map(|certificate| {
        let text = BASE64_STANDARD.encode(certificate);
        format!("-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n")
    });
    Ok(String::from_iter(pem).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(url: &str) -> Vec<String> {
        let describe = |host: &PgConnectOptions| {
            let place = host.get_socket().map_or(host.get_host(), |path| path.to_str().unwrap());
            let (user, database) = (host.get_username(), host.get_database().unwrap());
            format!("{user} {place} {} {database}", host.get_port())
        };
        url.parse::<DatabaseUrl>().unwrap().hosts.iter().map(describe).collect()
    }

    #[test]
    fn hosts_are_listed_in_either_of_psqls_ways() {
        assert_eq!(hosts("postgres://u:p%40,@a:1,[::1]:2/d"), ["u a 1 d", "u [::1] 2 d"]);
        assert_eq!(hosts("postgres://u@/d?host=a,b&port=1,2"), ["u a 1 d", "u b 2 d"]);
        assert_eq!(hosts("POSTGRESQL://u@a,b/d?port=7"), ["u a 7 d", "u b 7 d"]);
        assert_eq!(hosts("postgres://u@:7/d?host=/run/db"), ["u /run/db 7 d"]);
        assert_eq!(hosts("postgres://u@%2Frun%2Fdb:7/d%20e"), ["u /run/db 7 d e"]);
    }

    #[test]
    fn what_has_no_effect_is_named_without_its_value() {
        let url = "postgres://a/d?ssl_mode=hunter2&connect_timeout=9&channel_binding=require&gssencmode=disable\
            &target_session_attrs=hunter2&options=-c%20x%3D1&hunter2";
        let url: DatabaseUrl = url.parse().unwrap();
        assert_eq!(
            url.ignored,
            ["ssl_mode", "channel_binding", "target_session_attrs", "(unreadable)"]
        );
        assert_eq!(url.connect_timeout.as_secs(), 9);
        assert!(matches!(url.hosts[0].get_ssl_mode(), PgSslMode::Require));
    }

    #[test]
    fn a_wrong_value_is_refused_by_its_name() {
        let refusal = |query| {
            format!("postgres://a/d?{query}").parse::<DatabaseUrl>().err().unwrap().to_string()
        };
        assert_eq!(refusal("sslmode=hunter2"), "the value of `sslmode` is not valid");
        assert_eq!(
            refusal("host=a,b&port=1,2,3"),
            "`port` must have as many values as there are hosts"
        );
    }
}
