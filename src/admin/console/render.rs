//! The templates, which escape everything, and the filters that they use.

use std::sync::LazyLock;

use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use minijinja::value::Serde;
use minijinja::{Environment, Value};
use serde_json::json;

use crate::admin::durations;
use crate::billing::Timestamp;
use crate::store;

macro_rules! templates {
    ($($name:literal),*) => {
        [$((concat!($name, ".html"), include_str!(concat!("templates/", $name, ".html")))),*]
    };
}

static TEMPLATES: LazyLock<Environment> = LazyLock::new(|| {
    let mut environment = Environment::new();
    for (name, text) in templates!(
        "layout", "parts", "sign_in", "problem", "overview", "events", "event", "letters", "group",
        "review", "objects", "object"
    ) {
        environment.add_template(name, text).expect("the templates are well formed");
    }
    let time = |text: &str| text.parse::<Timestamp>().ok();
    environment
        .add_filter("span", |seconds: Option<f64>| seconds.map_or("–".into(), durations::span));
    environment.add_filter("ago", move |at: &str| time(at).map_or(at.into(), durations::ago));
    environment.add_filter("clock", move |at: &str| {
        time(at).map_or(at.into(), |at| at.format("%F %T UTC").to_string())
    });
    environment.add_filter("pretty", |value: Value| serde_json::to_string_pretty(&value).ok());
    environment
});

/// Whoever has signed in.
#[derive(Clone, serde::Serialize)]
pub struct Visitor {
    pub may_act: bool,
    /// What its forms must carry. No other site can make a browser send a bearer header.
    pub form_key: Option<String>,
}

pub fn render(name: &str, visitor: Option<&Visitor>, mut values: serde_json::Value) -> Response {
    (values["visitor"], values["page"]) = (json!(visitor), json!(name));
    let template = TEMPLATES.get_template(&format!("{name}.html"));
    match template.and_then(|template| template.render(Serde(values))) {
        Ok(page) => Html(page).into_response(),
        Err(error) => {
            tracing::error!(%error, "Cannot render a page");
            (StatusCode::INTERNAL_SERVER_ERROR, "Cannot render this page; see the log.")
                .into_response()
        }
    }
}

pub struct Problem(pub StatusCode, pub String);

impl From<store::Error> for Problem {
    fn from(error: store::Error) -> Self {
        match error.is(&["P0002"]) {
            true => Self(StatusCode::CONFLICT, format!("Somebody else got there first: {error}.")),
            false => {
                Self(StatusCode::SERVICE_UNAVAILABLE, format!("The database failed: {error}."))
            }
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let values = json!({"title": self.0.canonical_reason(), "message": self.1});
        (self.0, render("problem", None, values)).into_response()
    }
}
