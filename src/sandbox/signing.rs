//! A provider's signature scheme from one secret, for making sample requests.

use anyhow::{Context, Result};

use crate::providers;
use crate::signature::{Credentials, Scheme};

pub fn scheme(provider: &str, secret: &str) -> Result<Box<dyn Scheme>> {
    scheme_at(provider, secret, None)
}

/// For a provider that signs the URL too.
pub fn scheme_at(provider: &str, secret: &str, url: Option<&str>) -> Result<Box<dyn Scheme>> {
    let options = url.map(|url| ("url".into(), url.into())).into_iter().collect();
    let credentials =
        Credentials { secrets: vec![secret.into()], options, ..Credentials::default() };
    providers::named(provider).context("unknown provider")?.scheme(&credentials)
}
