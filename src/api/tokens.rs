//! Who may read, and who may act: by a bearer token, or by a browser's signed cookie.

use std::time::Duration;

use axum::http::header::{AUTHORIZATION, COOKIE, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use chrono::Utc;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::config::Config;
use crate::http::refusal;
use crate::signature::{Algorithm, Keys};

pub const COOKIE_NAME: &str = "tallyhook_session";
pub const SESSION_LIFE: Duration = Duration::from_hours(12);

#[derive(Clone, Copy)]
pub struct Grant<'a> {
    token: &'a str,
    pub may_act: bool,
}

pub enum Denied {
    /// No token is configured.
    Off,
    Unknown,
    ReadOnly,
}

impl IntoResponse for Denied {
    fn into_response(self) -> Response {
        match self {
            Self::Off => {
                refusal(StatusCode::NOT_FOUND, "admin_off", "set `admin.token` to use this")
            }
            Self::ReadOnly => {
                refusal(StatusCode::FORBIDDEN, "read_only", "`admin.read_token` may only read")
            }
            Self::Unknown => {
                let message = "send `Authorization: Bearer` with a token";
                let challenge = [(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))];
                (challenge, refusal(StatusCode::UNAUTHORIZED, "unauthorized", message))
                    .into_response()
            }
        }
    }
}

fn find(config: &Config, fits: impl Fn(&Grant) -> bool) -> Result<Grant<'_>, Denied> {
    let tokens = [(&config.admin.token, true), (&config.admin.read_token, false)];
    let grants: Vec<Grant> = (tokens.into_iter())
        .filter_map(|(token, may_act)| Some(Grant { token: &token.as_ref()?.0, may_act }))
        .collect();
    let denied = if grants.is_empty() { Denied::Off } else { Denied::Unknown };
    grants.into_iter().find(fits).ok_or(denied)
}

pub fn by_token<'a>(config: &'a Config, offered: &str) -> Result<Grant<'a>, Denied> {
    find(config, |grant| is_same(grant.token, offered))
}

/// Hashing first hides the token's length.
fn is_same(token: &str, offered: &str) -> bool {
    Sha256::digest(token).ct_eq(&Sha256::digest(offered.trim())).into()
}

fn bearer(headers: &HeaderMap) -> &str {
    let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let bearer = header.and_then(|value| value.split_once(' '));
    bearer
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map_or("", |(_, token)| token)
}

pub fn by_bearer<'a>(config: &'a Config, headers: &HeaderMap) -> Result<Grant<'a>, Denied> {
    by_token(config, bearer(headers))
}

/// The application's routes take `admin.app_token` too, which opens nothing else.
pub fn for_application(
    config: &Config,
    headers: &HeaderMap,
    is_reading: bool,
) -> Result<(), Denied> {
    let grant = match &config.admin.app_token {
        Some(token) if is_same(&token.0, bearer(headers)) => return Ok(()),
        Some(_) => by_bearer(config, headers).map_err(|_| Denied::Unknown)?,
        None => by_bearer(config, headers)?,
    };
    if grant.may_act || is_reading { Ok(()) } else { Err(Denied::ReadOnly) }
}

/// One sign-in.
#[derive(Clone)]
pub struct Session {
    pub id: String,
    /// What the visitor calls themselves. Nothing checks it.
    pub name: String,
}

pub fn by_cookie<'a>(
    config: &'a Config,
    headers: &HeaderMap,
) -> Result<(Grant<'a>, Session), Denied> {
    // Other software on the same host may set cookies with any bytes.
    let lines: Vec<_> = headers
        .get_all(COOKIE)
        .iter()
        .map(|line| String::from_utf8_lossy(line.as_bytes()))
        .collect();
    let (signed, signature) = (lines.iter().flat_map(|line| line.split(';')))
        .find_map(|pair| pair.trim().strip_prefix(COOKIE_NAME)?.strip_prefix('=')?.rsplit_once('.'))
        .unwrap_or_default();
    let grant = find(config, |grant| {
        grant.keys().verify(&[b"session", signed.as_bytes()], &[signature]).is_ok()
    })?;
    let session = || {
        let [expiry, id, name] = Vec::from_iter(signed.split('.')).try_into().ok()?;
        let name = String::from_utf8(hex::decode(name).ok()?).ok()?;
        (expiry.parse::<i64>().ok()? > Utc::now().timestamp())
            .then(|| Session { id: id.into(), name })
    };
    Ok((grant, session().ok_or(Denied::Unknown)?))
}

impl Grant<'_> {
    fn keys(&self) -> Keys {
        Keys::new(Algorithm::Sha256Hex, [(0, self.token.into())].into_iter())
    }

    /// It works on every replica, holds no token, and ends when the token changes.
    pub fn cookie(&self, name: &str) -> String {
        let expiry = (Utc::now() + SESSION_LIFE).timestamp();
        let signed = format!("{expiry}.{:016x}.{}", fastrand::u64(..), hex::encode(name));
        format!("{signed}.{}", self.keys().sign(&[b"session", signed.as_bytes()])[0])
    }

    /// Our own forms carry this, and another site cannot read it.
    pub fn form_key(&self) -> String {
        self.keys().sign(&[b"form"]).swap_remove(0)
    }
}
