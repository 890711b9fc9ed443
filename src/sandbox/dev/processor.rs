//! Stands in for a processor's checkout and portal, for each source that has no `write_key`.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context as _, Result};
use async_trait::async_trait;
use sqlx::query;

use crate::db::Pool;
use crate::http::api_client::ApiError;
use crate::providers::checkout::{Buyer, CheckoutApi, Link, LinkState, Offer, Sale, Trial};
use crate::providers::simulation::{Step, Terms};
use crate::replica::context::Context;
use crate::signature::secret::random_token;
use crate::simulate::Stage;
use crate::simulate::posting::Target;

/// Older ones are forgotten, as if they had expired.
const SESSIONS_MAX: usize = 10_000;
const YEARLY_AMOUNT: i64 = 10 * Terms::USUAL_AMOUNT;

/// One link.
#[derive(Clone)]
pub struct Session {
    pub id: String,
    pub source: String,
    pub user_id: String,
    /// Where the user goes if they do not pay, or when they leave the portal.
    pub back_url: Option<String>,
    /// `None` for a portal.
    pub purchase: Option<Purchase>,
    pub status: &'static str,
}

#[derive(Clone)]
pub struct Purchase {
    pub price: String,
    pub recurs: bool,
    pub terms: Terms,
    pub success_url: String,
}

/// The server that it stands beside, once that has started.
pub struct Running {
    pub context: Arc<Context>,
    pub pool: Pool,
    pub webhooks: SocketAddr,
}

pub struct Processor {
    address: SocketAddr,
    pub running: OnceLock<Running>,
    sessions: Mutex<VecDeque<Session>>,
}

impl Processor {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, running: OnceLock::new(), sessions: Mutex::default() }
    }

    pub fn running(&self) -> Result<&Running> {
        self.running.get().context("`dev` is still starting")
    }

    fn stage(&self, source: &str) -> Result<Stage<'_>> {
        let Running { context, pool, .. } = self.running()?;
        Stage::new(&context.config, pool, context.config.source(source)?)
    }

    pub async fn play(
        &self,
        session: &Session,
        step: Step,
        product: &str,
        terms: Terms,
    ) -> Result<()> {
        let target =
            Target::at(format!("http://{}/webhooks/{}", self.running()?.webhooks, session.source));
        self.stage(&session.source)?
            .play(step, &session.user_id, product, terms, &target)
            .await
            .map(drop)
    }

    pub fn session(&self, id: &str) -> Option<Session> {
        self.sessions.lock().unwrap().iter().find(|one| one.id == id).cloned()
    }

    pub fn close(&self, id: &str, status: &'static str) {
        let mut sessions = self.sessions.lock().unwrap();
        sessions
            .iter_mut()
            .filter(|one| one.id == id && one.status == "open")
            .for_each(|one| one.status = status);
    }

    /// Returns its URL.
    fn open(&self, session: Session) -> String {
        let url = format!("http://{}/{}", self.address, session.id);
        let mut sessions = self.sessions.lock().unwrap();
        sessions.truncate(SESSIONS_MAX - 1);
        sessions.push_front(session);
        url
    }
}

pub struct SimulatedSeller {
    pub processor: Arc<Processor>,
    pub source: String,
}

fn failed(cause: impl ToString) -> ApiError {
    ApiError::Failed { request: "the simulation".into(), cause: cause.to_string() }
}

fn has_word(id: &str, words: &[&str]) -> bool {
    words.iter().any(|word| id.to_lowercase().contains(word))
}

impl SimulatedSeller {
    fn pool(&self) -> Result<&Pool, ApiError> {
        Ok(&self.processor.running().map_err(failed)?.pool)
    }
}

#[async_trait]
impl CheckoutApi for SimulatedSeller {
    /// There is no catalogue to ask, so a price's plan and its name say whether it recurs.
    async fn offer(&self, price: &str) -> Result<Option<Offer>, ApiError> {
        let select = query(
            "SELECT bool_or(lasts IS NOT NULL OR credits <> '{}' AND (features, limits, allowance) = ('{}', '{}', '{}'))
             FROM tallyhook.plans WHERE products && ARRAY[$2, $1 || ':' || $2]",
        );
        let is_pack: Option<Option<bool>> =
            self.pool()?.value(select.bind(&self.source).bind(price)).await.map_err(failed)?;
        let recurs = is_pack.flatten() != Some(true) && !has_word(price, &["lifetime", "once"]);
        Ok(Some(Offer { price_id: Some(price.into()), recurs, ..Offer::default() }))
    }

    async fn create_customer(
        &self,
        _: &Offer,
        buyer: Buyer<'_>,
        _: &str,
    ) -> Result<Option<String>, ApiError> {
        self.processor
            .stage(&self.source)
            .map_err(failed)?
            .customer_of(buyer.user_id)
            .await
            .map(Some)
            .map_err(failed)
    }

    async fn create_checkout(&self, sale: &Sale<'_>, _: &str) -> Result<Link, ApiError> {
        let (id, price) = (
            format!("cs_test_sim{}", random_token()),
            sale.offer.price_id.clone().unwrap_or_default(),
        );
        let yearly = sale.offer.recurs && has_word(&price, &["year", "annual"]);
        let terms = Terms {
            amount: Some(if yearly { YEARLY_AMOUNT } else { Terms::USUAL_AMOUNT }),
            quantity: Some(sale.quantity),
            trial_days: if let Trial::Days(days) = sale.trial { Some(days) } else { None },
            yearly,
            checkout_id: Some(id.clone()),
            ..Terms::default()
        };
        let success_url = sale.success_url.replace("{CHECKOUT_SESSION_ID}", &id);
        let url = self.processor.open(Session {
            id: id.clone(),
            source: self.source.clone(),
            user_id: sale.buyer.user_id.into(),
            back_url: sale.cancel_url.map(String::from),
            purchase: Some(Purchase { price, recurs: sale.offer.recurs, terms, success_url }),
            status: "open",
        });
        Ok(Link { id, url, expires_at: None })
    }

    async fn link_status(&self, id: &str) -> Result<Option<String>, ApiError> {
        Ok(Some(self.processor.session(id).map_or("expired", |session| session.status).into()))
    }

    fn link_state(&self, status: &str) -> LinkState {
        match status {
            "open" => LinkState::Open,
            "expired" => LinkState::Closed,
            _ => LinkState::Used,
        }
    }

    async fn expire(&self, id: &str) -> Result<(), ApiError> {
        self.processor.close(id, "expired");
        Ok(())
    }

    async fn portal(
        &self,
        customer_id: &str,
        return_url: &str,
    ) -> Result<Option<String>, ApiError> {
        let select = query(
            "SELECT user_id FROM tallyhook.user_customers WHERE (source, customer_id) = ($1, $2) LIMIT 1",
        );
        let user_id: Option<String> = self
            .pool()?
            .value(select.bind(&self.source).bind(customer_id))
            .await
            .map_err(failed)?;
        Ok(user_id.map(|user_id| {
            let (id, source) = (format!("portal_{}", random_token()), self.source.clone());
            self.processor.open(Session {
                id,
                source,
                user_id,
                back_url: Some(return_url.into()),
                purchase: None,
                status: "open",
            })
        }))
    }
}
