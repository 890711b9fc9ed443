//! Checkout and portal links, by user id. A user gets one customer, and one open link for each request.

mod error;
mod making;
mod order;
mod seller;
mod store;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout_at};

use crate::db::rows::json_text;
use crate::db::{Plans, Pool};
use crate::providers::checkout::Link;
use crate::replica::context::Context;
pub use error::Error;
pub use order::Order;
pub use seller::Seller;
use seller::Sellers;
use store::{Start, Turn};

/// For all of a request's calls to the processor, and its wait for another request of the same user.
const DEADLINE: Duration = Duration::from_secs(8);
const ASK_EVERY: Duration = Duration::from_millis(100);
const REQUESTS_MAX: usize = 256;
const CONNECTIONS: usize = 2;
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Checkouts {
    context: Arc<Context>,
    pool: Pool,
    sellers: Sellers,
    unused: Semaphore,
}

impl Checkouts {
    /// A source's `write_key` outranks its simulated seller.
    pub fn new(
        context: Arc<Context>,
        database: &Pool,
        simulated: Vec<Seller>,
    ) -> anyhow::Result<Self> {
        let (pool, sellers) = (
            database.share(CONNECTIONS, STATEMENT_TIMEOUT, Plans::ByIndex),
            Sellers::new(&context.config, simulated)?,
        );
        Ok(Self { context, pool, sellers, unused: Semaphore::new(REQUESTS_MAX) })
    }

    pub async fn link(&self, user_id: &str, mut order: Order) -> Result<Link, Error> {
        order.check()?;
        let (started, _permit) =
            (Instant::now(), self.unused.try_acquire().map_err(|_| Error::Overloaded)?);
        let (deadline, seller) = (started + DEADLINE, self.seller_of(&mut order).await?);
        let offer = timeout_at(deadline, seller.api.offer(&order.price))
            .await
            .map_err(|_| Error::Slow)??;
        let offer = offer.ok_or_else(|| Error::UnknownPrice {
            source_name: seller.source.clone(),
            price: order.price.clone(),
        })?;
        if !offer.recurs && order.trial_days > Some(0) {
            return Err(Error::BadRequest("`trial_days` needs a price that recurs".into()));
        }
        let (turn, request) = (Turn::new(&self.pool, seller, user_id), json_text(&order));
        while Instant::now() < deadline {
            let known = match turn.begin(&offer, &request, started.elapsed()).await? {
                Start::NotInPlan => return Err(Error::NotInPlan(order.price)),
                Start::Subscribed { plan, source } => {
                    return Err(Error::AlreadySubscribed { plan, source_name: source });
                }
                Start::HandOut { id, url } => return Ok(Link { id, url, expires_at: None }),
                Start::Wait => {
                    sleep(ASK_EVERY).await;
                    continue;
                }
                Start::Make(known) => known,
            };
            let made = tokio::select! {
                made = timeout_at(deadline, making::make(&turn, &self.sellers, &order, &offer, &known)) => made,
                never = turn.keep_renewing() => match never {},
            };
            turn.end().await;
            if let Some(link) = made.map_err(|_| Error::Slow)?? {
                return Ok(link);
            }
        }
        Err(Error::Slow)
    }

    /// It also spells the order in one way, so that the same request is known however it was written.
    async fn seller_of(&self, order: &mut Order) -> Result<&Seller, Error> {
        let config = &self.context.config;
        if let Some((source, price)) =
            order.price.split_once(':').filter(|(source, _)| config.sources.contains_key(*source))
        {
            (order.source, order.price) =
                (order.source.take().or(Some(source.into())), price.into());
        }
        let mut sellers = self.sellers.chosen(config, order.source.take().as_deref())?;
        order.quantity.get_or_insert(1);
        let names = Vec::from_iter(sellers.iter().map(|seller| &*seller.source)).join(", ");
        if sellers.len() > 1 {
            let named = store::sources_named_with(&self.pool, &order.price).await?;
            sellers.retain(|seller| named.iter().any(|(source,)| *source == seller.source));
        }
        match sellers[..] {
            [only] => Ok(only),
            _ => Err(Error::BadRequest(format!(
                "`source` must say which of these sells it: {names}"
            ))),
        }
    }

    pub async fn portal(
        &self,
        user_id: &str,
        source: Option<&str>,
        return_url: &str,
    ) -> Result<String, Error> {
        order::check_page("return_url", return_url)?;
        let _permit = self.unused.try_acquire().map_err(|_| Error::Overloaded)?;
        let sellers = self.sellers.chosen(&self.context.config, source)?;
        let (source, customer_id) =
            store::best_customer(&self.pool, user_id, &sellers).await?.ok_or(Error::NoCustomer)?;
        let seller = self.sellers.get(&source).ok_or(Error::UnknownSource)?;
        let url =
            timeout_at(Instant::now() + DEADLINE, seller.api.portal(&customer_id, return_url))
                .await;
        url.map_err(|_| Error::Slow)??.ok_or(Error::NoCustomer)
    }
}
