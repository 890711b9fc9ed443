//! The simulated checkout and portal, as plain pages on a port of their own.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::get;
use axum::{Form, Router};
use minijinja::Environment;
use minijinja::value::Serde;
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::query;
use tokio::net::TcpListener;
use tokio::sync::Mutex;

use super::processor::{Processor, Purchase, Running, Session, SimulatedSeller};
use crate::checkout::Seller;
use crate::config::Config;
use crate::db::{Plans, Pool};
use crate::http::listener;
use crate::providers::simulation::{Step, Terms};
use crate::server::Server;
use crate::simulate::is_live_only;

/// Each step starts from what the one before it stored.
static ONE_STEP_AT_A_TIME: Mutex<()> = Mutex::const_new(());

pub struct StandIn {
    socket: TcpListener,
    processor: Arc<Processor>,
}

impl StandIn {
    pub fn listen() -> Result<Self> {
        let socket = listener::bind((Ipv4Addr::LOCALHOST, 0).into())?;
        Ok(Self { processor: Arc::new(Processor::new(socket.local_addr()?)), socket })
    }

    pub fn sellers(&self, config: &Config) -> Vec<Seller> {
        let sources = config
            .sources
            .values()
            .filter(|source| source.provider().simulator().is_some() && !is_live_only(source));
        let seller = |name: &String| {
            Seller::new(
                name,
                false,
                Arc::new(SimulatedSeller {
                    processor: self.processor.clone(),
                    source: name.clone(),
                }),
            )
        };
        sources.map(|source| seller(&source.name)).collect()
    }

    pub fn serve(self, server: &Server) -> Result<()> {
        let context = &server.context;
        let pool = Pool::new(context.config.database()?, 2, Duration::from_secs(10), Plans::Fresh);
        self.processor.running.get_or_init(|| Running {
            context: context.clone(),
            pool,
            webhooks: server.public,
        });
        let router = Router::new().route("/{id}", get(show).post(act)).with_state(self.processor);
        tokio::spawn(listener::serve(
            self.socket,
            router,
            context.config.timeouts.request,
            context.draining.clone(),
            context.stopping.clone(),
        ));
        Ok(())
    }
}

#[derive(Deserialize)]
struct Choice {
    action: String,
    #[serde(default)]
    product: String,
}

enum Outcome {
    Leave(String),
    Stay(&'static str),
}

async fn show(State(processor): State<Arc<Processor>>, Path(id): Path<String>) -> Response {
    page(&processor, &id, "").await
}

async fn act(
    State(processor): State<Arc<Processor>>,
    Path(id): Path<String>,
    Form(choice): Form<Choice>,
) -> Response {
    // A double click hangs up on its first request, whose events must still all be sent.
    let acting = tokio::spawn(async move {
        let _turn = ONE_STEP_AT_A_TIME.lock().await;
        let outcome = match processor.session(&id) {
            Some(session @ Session { purchase: Some(_), .. }) => {
                at_checkout(&processor, &session, &choice.action).await
            }
            Some(session) => in_portal(&processor, &session, &choice).await,
            None => Ok(Outcome::Stay("")),
        };
        match outcome {
            Ok(Outcome::Leave(url)) => Redirect::to(&url).into_response(),
            Ok(Outcome::Stay(notice)) => page(&processor, &id, notice).await,
            Err(error) => page(&processor, &id, &format!("That failed: {error:#}.")).await,
        }
    });
    acting.await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

async fn at_checkout(processor: &Processor, session: &Session, action: &str) -> Result<Outcome> {
    let Some(Purchase { price, recurs, terms, success_url }) = session.purchase.clone() else {
        bail!("this is no checkout")
    };
    let leave = |url: &str| Ok(Outcome::Leave(url::Url::parse(url)?.into()));
    match (session.status, action) {
        ("open", "pay") => {
            processor
                .play(session, if recurs { Step::Subscribe } else { Step::Buy }, &price, terms)
                .await?;
            processor.close(&session.id, "complete");
            leave(&success_url)
        }
        ("complete", "pay") => leave(&success_url),
        ("open", "decline") => processor
            .play(session, Step::Decline, &price, terms)
            .await
            .map(|()| Outcome::Stay("Your card was declined.")),
        _ => session.back_url.as_deref().map_or(Ok(Outcome::Stay("Nothing was paid.")), leave),
    }
}

async fn in_portal(processor: &Processor, session: &Session, choice: &Choice) -> Result<Outcome> {
    let (step, notice) = match choice.action.as_str() {
        "cancel" => (Step::Cancel, "It is cancelled, and lasts until its period ends."),
        "end" => (Step::Cancel, "It has ended."),
        "resume" => (Step::Subscribe, "It will renew."),
        "renew" => (Step::Renew, "It is paid."),
        "fail" => (Step::FailPayment, "Its payment has failed."),
        _ => bail!("the portal has no such action"),
    };
    let terms = Terms { now: choice.action == "end", ..Terms::default() };
    processor.play(session, step, &choice.product, terms).await.map(|()| Outcome::Stay(notice))
}

async fn page(processor: &Processor, id: &str, notice: &str) -> Response {
    let rendered = async {
        let mut values = match processor.session(id) {
            Some(session) => describe(processor, session).await?,
            None => json!({"status": "expired"}),
        };
        values["notice"] = json!(notice);
        anyhow::Ok(Environment::new().render_named_str(
            "page.html",
            include_str!("page.html"),
            Serde(values),
        )?)
    };
    rendered
        .await
        .map(Html)
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")))
        .into_response()
}

async fn describe(processor: &Processor, session: Session) -> Result<Value> {
    let mut values =
        json!({"user_id": session.user_id, "status": session.status, "back_url": session.back_url});
    if let Some(Purchase { price, recurs, terms, .. }) = session.purchase {
        let (quantity, every) = (
            terms.quantity.unwrap_or(1),
            recurs.then_some(if terms.yearly { "year" } else { "month" }),
        );
        let dollars = terms.amount.unwrap_or(0) * i64::from(quantity) / 100;
        values["purchase"] = json!({"price": price, "quantity": quantity, "dollars": dollars, "every": every, "trial_days": terms.trial_days});
    } else {
        let select = query(
            "SELECT DISTINCT jsonb_build_object('product', g.product_id, 'status', s.status, 'is_leaving', s.cancel_at_period_end, 'until', s.current_period_end::date)
             FROM tallyhook.grants g JOIN tallyhook.subscriptions s USING (source, id) WHERE (g.user_id, source) = ($1, $2) AND s.ended_at IS NULL",
        );
        values["subscriptions"] = Value::Array(
            processor
                .running()?
                .pool
                .documents(select.bind(&session.user_id).bind(&session.source))
                .await?,
        );
    }
    Ok(values)
}
