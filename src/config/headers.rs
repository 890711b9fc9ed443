//! A destination's extra headers. Their values are secrets, so no error quotes one.

use anyhow::{Result, anyhow, ensure};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

use super::settings::{Table, Text};

const HEADERS_MAX: usize = 32;
const VALUE_BYTES_MAX: usize = 8192;
/// Those that frame the request, besides any that signs it.
const RESERVED: [&str; 6] = [
    "connection",
    "content-encoding",
    "content-length",
    "content-type",
    "transfer-encoding",
    "upgrade",
];
/// A shorter word is no secret, and may be in a reply by chance.
const SECRET_BYTES_MIN: usize = 6;

#[derive(Default)]
pub struct Headers(pub HeaderMap);

impl Headers {
    pub fn check(Table::Entries(given): Table) -> Result<Self> {
        ensure!(given.len() <= HEADERS_MAX, "`headers` may have at most {HEADERS_MAX} entries");
        let mut headers = HeaderMap::new();
        for (name, Text(value)) in given {
            // The name of a variable cannot hold a hyphen.
            let name = HeaderName::try_from(name.replace('_', "-"))
                .map_err(|_| anyhow!("a name in `headers` is not one that a header can have"))?;
            let signs =
                name.as_str().starts_with("webhook-") || name.as_str().ends_with("-signature");
            ensure!(
                !signs && !RESERVED.contains(&name.as_str()),
                "`headers` cannot set `{name}`, which is tallyhook's to set"
            );
            let mut value = (HeaderValue::try_from(value).ok())
                .filter(|value| value.len() <= VALUE_BYTES_MAX && value.to_str().is_ok())
                .ok_or(anyhow!("`headers.{name}` must be one line of at most {VALUE_BYTES_MAX} ASCII characters"))?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        Ok(Self(headers))
    }

    /// A receiver that refuses a token often quotes it, and its reply is stored.
    pub fn hidden_in(&self, reply: &str) -> String {
        let last_words =
            self.0.values().filter_map(|value| value.to_str().ok()?.split(' ').next_back());
        let secrets = last_words.filter(|word| word.len() >= SECRET_BYTES_MIN);
        secrets.fold(reply.into(), |reply: String, secret| {
            // The reply may have been cut off in the middle of it.
            let start = (SECRET_BYTES_MIN..secret.len())
                .rev()
                .find_map(|length| reply.strip_suffix(&secret[..length]));
            start
                .map_or(reply.clone(), |start| format!("{start}[hidden]"))
                .replace(secret, "[hidden]")
        })
    }
}
