//! The templates, which escape everything, and the page for an error.

use std::sync::LazyLock;

use axum::Extension;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{Html, IntoResponse, Response};
use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::json;

use super::filters;
use crate::db;

macro_rules! templates {
    ($($name:literal),*) => {
        [$((concat!($name, ".html"), include_str!(concat!("templates/", $name, ".html")))),*]
    };
}

static TEMPLATES: LazyLock<Environment> = LazyLock::new(|| {
    let mut environment = Environment::new();
    for (name, text) in templates!(
        "layout",
        "parts",
        "sign_in",
        "problem",
        "overview",
        "events",
        "event",
        "letters",
        "group",
        "review",
        "person",
        "object",
        "search",
        "uncertain",
        "plans",
        "recipients",
        "books",
        "audit",
        "correct"
    ) {
        environment.add_template(name, text).expect("the templates are well formed");
    }
    filters::add_to(&mut environment);
    environment
});

/// Whoever has signed in.
#[derive(Clone, serde::Serialize)]
pub struct Visitor {
    pub may_act: bool,
    /// What its forms must carry. No other site can make a browser send a bearer header.
    pub form_key: Option<String>,
    #[serde(skip)]
    pub session_id: Option<String>,
    /// How `audit_log` names it, after the database role.
    pub via: String,
}

pub fn render(name: &str, visitor: Option<&Visitor>, mut values: serde_json::Value) -> Response {
    (values["visitor"], values["page"]) = (json!(visitor), json!(name));
    let template = TEMPLATES.get_template(&format!("{name}.html"));
    match template.and_then(|template| template.render(Serde(values))) {
        Ok(page) => Html(page).into_response(),
        Err(error) => {
            tracing::error!(%error, "Cannot render a page");
            Problem(
                StatusCode::INTERNAL_SERVER_ERROR,
                "Cannot render this page; see the log.".into(),
            )
            .into_response()
        }
    }
}

/// `as_page` gives it the console's navigation.
#[derive(Clone)]
pub struct Problem(pub StatusCode, pub String);

impl From<db::Error> for Problem {
    fn from(error: db::Error) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, format!("The database failed: {error}."))
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.0, Extension(self)).into_response()
    }
}

/// Makes a page of a `Problem`, or of a refusal that came from the router or a parser.
pub fn as_page(response: Response, visitor: Option<&Visitor>) -> Response {
    let status = response.status();
    let is_plain = response
        .headers()
        .get(CONTENT_TYPE)
        .is_none_or(|kind| kind.as_bytes().starts_with(b"text/plain"));
    let message = match (response.extensions().get::<Problem>(), status) {
        (Some(Problem(_, message)), _) => message,
        (None, StatusCode::METHOD_NOT_ALLOWED) => {
            "This address is not meant to be opened in that way."
        }
        (None, _) if status.is_client_error() && is_plain => {
            "That is not an address or a form of this console."
        }
        (None, _) => return response,
    };
    (
        status,
        render("problem", visitor, json!({"title": status.canonical_reason(), "message": message})),
    )
        .into_response()
}
