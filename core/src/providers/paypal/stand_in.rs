//! Signs in PayPal's place, for `send` and the drill. The key is made for this process, and its
//! certificate is served at the source's `certificate_url` for as long as that is needed.

use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::Router;
use axum::routing::get;
use rcgen::{CertificateParams, DnType, KeyPair, PKCS_RSA_SHA256, SigningKey};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::certificates::{HOSTS, NAMES, PATH};
use crate::http::listener;

struct Signer {
    key: KeyPair,
    certificate: String,
    /// It names this key, since a server remembers a certificate by its URL.
    path: String,
}

static SIGNER: LazyLock<Result<Signer, rcgen::Error>> = LazyLock::new(|| {
    let (key, mut parameters) =
        (KeyPair::generate_for(&PKCS_RSA_SHA256)?, CertificateParams::default());
    parameters.distinguished_name.push(DnType::CommonName, NAMES[1]);
    let certificate = parameters.self_signed(&key)?.pem();
    let path = format!("{PATH}CERT-stand-in-{:08x}", crc32fast::hash(certificate.as_bytes()));
    Ok(Signer { key, certificate, path })
});

fn signer() -> Result<&'static Signer> {
    SIGNER.as_ref().map_err(|error| anyhow!("cannot make a key: {error}"))
}

pub struct StandIn {
    _serving: DropGuard,
}

impl StandIn {
    pub fn serve(address: SocketAddr) -> Result<Self> {
        let Signer { certificate, path, .. } = signer()?;
        let socket = listener::bind(address)
            .with_context(|| format!("cannot listen on {address} (`certificate_url`)"))?;
        let (router, stop) =
            (Router::new().route(path, get(certificate.as_str())), CancellationToken::new());
        tokio::spawn(listener::serve(
            socket,
            router,
            Duration::from_secs(10),
            stop.clone(),
            stop.clone(),
        ));
        Ok(Self { _serving: stop.drop_guard() })
    }

    /// Returns the signature, and the URL that PayPal would have for its certificate.
    pub fn sign(text: &[u8], is_test: bool) -> Result<(Vec<u8>, String)> {
        let Signer { key, path, .. } = signer()?;
        let [live, _, sandbox, _] = HOSTS;
        Ok((key.sign(text)?, format!("https://{}{path}", if is_test { sandbox } else { live })))
    }
}
