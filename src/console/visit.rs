//! One request for a page: who asks, and with which parameters.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::queries::Asker;
use super::render::{Problem, Visitor, render};
use crate::api::Admin;

pub type Page = Result<Response, Problem>;

pub const NOTE_CHARS_MAX: usize = 1000;

/// They come along when an id or an address is copied from a mail or a chat.
const INVISIBLE: [char; 8] =
    ['\u{ad}', '\u{200b}', '\u{200c}', '\u{200d}', '\u{200e}', '\u{200f}', '\u{2060}', '\u{feff}'];

/// The fields of an address or a form, in which a name may repeat.
pub struct Fields(pub Vec<(String, String)>);

impl Fields {
    pub fn parse(encoded: &[u8]) -> Self {
        let cleaned = |(name, value): (String, String)| (name, value.replace('\0', "\u{fffd}"));
        Self(url::form_urlencoded::parse(encoded).into_owned().map(cleaned).collect())
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn has(&self, name: &str) -> bool {
        self.all(name).next().is_some()
    }

    /// Empty if it is not given.
    pub fn text(&self, name: &str) -> &str {
        self.all(name).next().unwrap_or_default()
    }

    /// For what somebody has typed or pasted.
    pub fn typed(&self, name: &str) -> String {
        self.text(name).replace(INVISIBLE, "").trim().into()
    }

    /// The same, for a person. A mail program copies an address as `Name <a@b>` or `mailto:a@b`.
    pub fn person(&self, name: &str) -> String {
        let text = self.typed(name);
        let inner = text
            .strip_suffix('>')
            .and_then(|rest| rest.rsplit_once('<'))
            .map_or(&*text, |(_, inner)| inner);
        let address = inner
            .strip_prefix("mailto:")
            .map_or(inner, |rest| rest.split('?').next().unwrap_or(rest));
        if address.contains('@') { address.trim().into() } else { text }
    }

    /// A form that is sent twice has one id. A program may leave it out.
    pub fn form_id(&self) -> String {
        let id = self.text("form_id");
        let is_ours = id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_ours { id.into() } else { new_form_id() }
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, Problem> {
        let given = Some(self.text(name)).filter(|text| !text.is_empty());
        given
            .map(|text| {
                text.parse().map_err(|_| bad_request(format!("`{name}` must be a whole number.")))
            })
            .transpose()
    }
}

pub fn new_form_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

pub fn bad_request(message: impl Into<String>) -> Problem {
    Problem(StatusCode::BAD_REQUEST, message.into())
}

pub struct Visit {
    pub admin: Arc<Admin>,
    pub visitor: Visitor,
    pub fields: Fields,
}

impl FromRequestParts<Arc<Admin>> for Visit {
    type Rejection = StatusCode;

    async fn from_request_parts(parts: &mut Parts, admin: &Arc<Admin>) -> Result<Self, StatusCode> {
        let visitor = parts
            .extensions
            .get::<Option<Visitor>>()
            .cloned()
            .flatten()
            .ok_or(StatusCode::UNAUTHORIZED)?;
        let fields = Fields::parse(parts.uri.query().unwrap_or_default().as_bytes());
        Ok(Self { admin: admin.clone(), visitor, fields })
    }
}

impl Visit {
    pub fn asker(&self) -> Asker<'_> {
        Asker { pool: &self.admin.pool, parameters: &self.fields.0 }
    }

    /// Shows a page's form again, with what is wrong in it.
    pub fn complain(&self, template: &str, mut values: Value, complaint: &str) -> Page {
        values["complaint"] = json!(complaint);
        Ok((StatusCode::BAD_REQUEST, self.render(template, values)?).into_response())
    }

    pub fn render(&self, template: &str, mut values: Value) -> Page {
        let sources = self.admin.context.config.sources.values();
        values["providers"] =
            json!(BTreeMap::from_iter(sources.map(|source| (&source.name, source.provider_name))));
        values["parameters"] = json!(self.fields.0);
        values["given"] = json!(BTreeMap::from_iter(self.fields.0.iter().rev().cloned()));
        Ok(render(template, Some(&self.visitor), values))
    }
}
