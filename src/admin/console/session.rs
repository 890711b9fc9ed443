//! Signing in and out, and the check before every page.

use std::sync::Arc;

use axum::Form;
use axum::extract::{Extension, Request, State};
use axum::http::header::{AUTHORIZATION, SET_COOKIE};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use serde::Deserialize;
use serde_json::json;
use subtle::ConstantTimeEq;

use super::render::{Problem, Visitor, render};
use crate::admin::Admin;
use crate::admin::access::{self, COOKIE_NAME, Denied, SESSION_LIFE};

impl Visitor {
    fn check_form(&self, offered: &str) -> Result<(), Problem> {
        match self
            .form_key
            .as_ref()
            .is_none_or(|key| key.as_bytes().ct_eq(offered.as_bytes()).into())
        {
            true => Ok(()),
            false => Err(Problem(
                StatusCode::FORBIDDEN,
                "That form did not come from this console.".into(),
            )),
        }
    }

    pub fn check_action(&self, form_key: &str) -> Result<(), Problem> {
        match self.may_act {
            true => self.check_form(form_key),
            false => Err(Problem(
                StatusCode::FORBIDDEN,
                "The read token cannot replay or resolve.".into(),
            )),
        }
    }
}

pub async fn require(
    State(admin): State<Arc<Admin>>,
    mut request: Request,
    next: Next,
) -> Response {
    let (config, headers) = (&admin.context.config, request.headers());
    let visitor = match access::by_bearer(config, headers) {
        Ok(grant) => Ok(Visitor { may_act: grant.may_act, form_key: None }),
        Err(_) => access::by_cookie(config, headers)
            .map(|grant| Visitor { may_act: grant.may_act, form_key: Some(grant.form_key()) }),
    };
    match visitor {
        Ok(visitor) => {
            request.extensions_mut().insert(visitor);
            next.run(request).await
        }
        Err(Denied::Unknown) => {
            let wanted = request.uri().path_and_query().filter(|_| request.method() == Method::GET);
            ask_for_token(
                wanted.map_or("/", |wanted| wanted.as_str()),
                headers.contains_key(AUTHORIZATION),
            )
        }
        Err(off) => off.into_response(),
    }
}

fn ask_for_token(next: &str, wrong: bool) -> Response {
    (StatusCode::UNAUTHORIZED, render("sign_in", None, json!({"next": next, "wrong": wrong})))
        .into_response()
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Fields {
    token: String,
    next: String,
    form_key: String,
}

pub async fn sign_in(
    State(admin): State<Arc<Admin>>,
    headers: HeaderMap,
    Form(form): Form<Fields>,
) -> Response {
    let grant = match access::by_token(&admin.context.config, &form.token) {
        Ok(grant) => grant,
        Err(Denied::Unknown) => return ask_for_token(&form.next, true),
        Err(off) => return off.into_response(),
    };
    let is_ours = form.next.strip_prefix('/').is_some_and(|rest| {
        !rest.starts_with(['/', '\\']) && rest.bytes().all(|byte| byte.is_ascii_graphic())
    });
    let behind_tls = headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
    let cookie = format!(
        "{COOKIE_NAME}={}; Path=/; Max-Age={}; HttpOnly; SameSite=Lax{}",
        grant.session(),
        SESSION_LIFE.as_secs(),
        if behind_tls { "; Secure" } else { "" }
    );
    ([(SET_COOKIE, cookie)], Redirect::to(if is_ours { &form.next } else { "/" })).into_response()
}

pub async fn sign_out(
    Extension(visitor): Extension<Visitor>,
    Form(form): Form<Fields>,
) -> Result<Response, Problem> {
    visitor.check_form(&form.form_key)?;
    Ok(([(SET_COOKIE, format!("{COOKIE_NAME}=; Path=/; Max-Age=0"))], Redirect::to("/"))
        .into_response())
}
