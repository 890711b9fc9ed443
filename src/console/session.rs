//! Signing in and out, and the check before every page.

use std::sync::Arc;

use axum::body::{Bytes, to_bytes};
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, SET_COOKIE};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use serde_json::json;
use subtle::ConstantTimeEq;

use super::queries::sessions;
use super::render::{Problem, Visitor, render};
use super::visit::{Fields, Page, Visit};
use crate::api::Admin;
use crate::api::tokens::{self, COOKIE_NAME, Denied, SESSION_LIFE, Session};
use crate::payload::one_line;

/// Where each form is sent, and the page that shows it.
const FORMS: [(&str, &str); 2] =
    [("/dead-letters/close", "/dead-letters/review"), ("/correct/confirm", "/correct")];
const NAME_CHARS_MAX: usize = 40;
/// A form that is kept through a sign-in has to fit in an address.
const KEPT_FORM_BYTES_MAX: usize = 16 << 10;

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
            false => {
                Err(Problem(StatusCode::FORBIDDEN, "The read token cannot change anything.".into()))
            }
        }
    }
}

/// `None` for somebody who has not signed in. It fails if the console is off, or the database cannot say.
pub async fn identify(admin: &Admin, headers: &HeaderMap) -> Result<Option<Visitor>, Response> {
    let config = &admin.context.config;
    if let Ok(grant) = tokens::by_bearer(config, headers) {
        return Ok(Some(Visitor {
            may_act: grant.may_act,
            form_key: None,
            session_id: None,
            via: "console".into(),
        }));
    }
    let (grant, Session { id, name }) = match tokens::by_cookie(config, headers) {
        Ok(signed_in) => signed_in,
        Err(Denied::Unknown) => return Ok(None),
        Err(off) => return Err(off.into_response()),
    };
    let has_ended = sessions::has_ended(&admin.pool, &id)
        .await
        .map_err(|error| Problem::from(error).into_response())?;
    let via = if name.is_empty() {
        format!("console (session {})", &id[..6])
    } else {
        format!("console ({name})")
    };
    Ok((!has_ended).then(|| Visitor {
        may_act: grant.may_act,
        form_key: Some(grant.form_key()),
        session_id: Some(id),
        via,
    }))
}

pub async fn require(request: Request, next: Next) -> Response {
    if matches!(request.extensions().get::<Option<Visitor>>(), Some(Some(_))) {
        return next.run(request).await;
    }
    let (head, body) = request.into_parts();
    let mut values = json!({"next": "/", "wrong": head.headers.contains_key(AUTHORIZATION)});
    if head.method == Method::GET {
        values["next"] = json!(head.uri.path_and_query().map(|wanted| wanted.as_str()));
    } else if let Some((_, page)) = FORMS.iter().find(|(path, _)| head.uri.path() == *path) {
        let Fields(fields) =
            Fields::parse(&to_bytes(body, KEPT_FORM_BYTES_MAX).await.unwrap_or_default());
        let mut kept = url::form_urlencoded::Serializer::new(String::new());
        kept.extend_pairs(fields.iter().filter(|(name, _)| name != "form_key"));
        values["next"] = json!(format!("{page}?{}", kept.finish()));
        values["was_interrupted"] = json!(true);
    }
    (StatusCode::UNAUTHORIZED, render("sign_in", None, values)).into_response()
}

pub async fn sign_in_page() -> Response {
    render("sign_in", None, json!({"next": "/"}))
}

/// Whether a browser that is sent there stays on this host.
pub fn is_own_address(address: &str) -> bool {
    address.strip_prefix('/').is_some_and(|rest| {
        !rest.starts_with(['/', '\\']) && rest.bytes().all(|byte| byte.is_ascii_graphic())
    })
}

pub async fn sign_in(State(admin): State<Arc<Admin>>, headers: HeaderMap, body: Bytes) -> Response {
    let form = Fields::parse(&body);
    let (next, name) = (
        form.text("next"),
        String::from_iter(one_line(&form.typed("name")).chars().take(NAME_CHARS_MAX)),
    );
    let Ok(grant) = tokens::by_token(&admin.context.config, form.text("token")) else {
        let page = render("sign_in", None, json!({"next": next, "name": name, "wrong": true}));
        return (StatusCode::UNAUTHORIZED, page).into_response();
    };
    let behind_tls = headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
    let cookie = format!(
        "{COOKIE_NAME}={}; Path=/; Max-Age={}; HttpOnly; SameSite=Lax{}",
        grant.cookie(&name),
        SESSION_LIFE.as_secs(),
        if behind_tls { "; Secure" } else { "" }
    );
    ([(SET_COOKIE, cookie)], Redirect::to(if is_own_address(next) { next } else { "/" }))
        .into_response()
}

pub async fn sign_out(Visit { admin, visitor, .. }: Visit, body: Bytes) -> Page {
    visitor.check_form(Fields::parse(&body).text("form_key"))?;
    if let Some(id) = &visitor.session_id {
        sessions::end(&admin.pool, id, SESSION_LIFE).await?;
    }
    Ok(([(SET_COOKIE, format!("{COOKIE_NAME}=; Path=/; Max-Age=0"))], Redirect::to("/"))
        .into_response())
}
