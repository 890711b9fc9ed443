//! The `/v1` routes, and the OpenAPI description that is generated from them.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::middleware::{self, Next};
use axum::response::IntoResponse;
use axum::routing::get;
use utoipa::PartialSchema;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Info, OpenApi, Ref, Response};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::refusal::Refusal;
use super::{Admin, access, account_tokens, checkout, credits, links, members, objects, tokens};
use crate::http::refusal;

pub fn application_routes(admin: &Arc<Admin>) -> Router<Arc<Admin>> {
    let (router, description) = OpenApiRouter::new()
        .routes(routes!(access::get_access))
        .routes(routes!(account_tokens::get_account_token))
        .routes(routes!(credits::spend))
        .routes(routes!(credits::adjust_spend))
        .routes(routes!(checkout::create_checkout))
        .routes(routes!(checkout::create_portal))
        .routes(routes!(links::list_customers))
        .routes(routes!(links::link_user, links::unlink_user))
        .routes(routes!(members::list_members))
        .routes(routes!(members::add_member, members::remove_member))
        .routes(routes!(objects::get_object))
        .split_for_parts();
    let description = completed(description).to_json().expect("its keys are strings");
    router
        .route_layer(middleware::from_fn_with_state(admin.clone(), guard))
        .route(
            "/v1/openapi.json",
            get(async move || ([(CONTENT_TYPE, "application/json")], description)),
        )
        .method_not_allowed_fallback(async || {
            refusal(
                StatusCode::METHOD_NOT_ALLOWED,
                "wrong_method",
                "this route takes another method",
            )
        })
}

async fn guard(
    State(admin): State<Arc<Admin>>,
    request: Request,
    next: Next,
) -> Result<impl IntoResponse, Refusal> {
    tokens::for_application(&admin.context.config, request.headers(), request.method().is_safe())
        .map_err(Refusal::Denied)?;
    Ok(([(CACHE_CONTROL, "no-store")], next.run(request).await))
}

#[derive(utoipa::ToSchema)]
#[expect(dead_code, reason = "it describes what `http::refusal` writes")]
struct Error {
    /// A code that does not change, such as `already_subscribed`.
    error: String,
    /// A sentence for people.
    message: String,
}

/// Adds what every route shares: its token, and its errors.
fn completed(mut description: OpenApi) -> OpenApi {
    description.info = Info::new("tallyhook", env!("CARGO_PKG_VERSION"));
    description.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    let components = description.components.get_or_insert_default();
    components
        .add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    components.schemas.insert("Error".into(), Error::schema());
    let content = Content::new(Some(Ref::from_schema_name("Error")));
    let refused = Response::builder()
        .description("It was refused, or it failed.")
        .content("application/json", content)
        .build();
    for path in description.paths.paths.values_mut() {
        for operation in
            [&mut path.get, &mut path.post, &mut path.put, &mut path.delete].into_iter().flatten()
        {
            operation.tags = None;
            operation.responses.responses.insert("default".into(), refused.clone().into());
        }
    }
    description
}
