//! What a request for a link reads and records. `links.sql` and `customers.sql` have the rules.

use std::time::Duration;

use serde::Deserialize;
use sqlx::query;

use super::seller::Seller;
use crate::db::{Pool, Result};
use crate::providers::checkout::{Link, Offer};
use crate::signature::secret::random_token;

/// How long others wait after a replica has died in the middle of a request.
const TURN_LENGTH: Duration = Duration::from_secs(3);
const RENEW_EVERY: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
#[serde(tag = "next", rename_all = "snake_case")]
pub enum Start {
    NotInPlan,
    Subscribed {
        plan: String,
        source: String,
    },
    /// The same request has got this link since this one began.
    HandOut {
        id: String,
        url: String,
    },
    Wait,
    /// It has the user's turn.
    Make(Known),
}

#[derive(Deserialize)]
pub struct Known {
    pub user_keys: Vec<String>,
    pub had_trial: bool,
    pub customer_id: Option<String>,
    /// The source's, if a key has proved it.
    pub account: Option<String>,
    pub attempt: String,
    /// Links for the same plan, and last those for the same request.
    pub earlier: Vec<Earlier>,
}

#[derive(Deserialize)]
pub struct Earlier {
    pub attempt: String,
    pub source: String,
    pub id: String,
    pub url: String,
    /// Empty unless it is for a subscription that a user may have only once.
    pub plans: Vec<String>,
    pub is_reusable: bool,
    /// As its webhooks have it.
    pub status: Option<String>,
}

/// One request's claim to be the only one that makes anything for its user.
pub struct Turn<'a> {
    pool: &'a Pool,
    pub seller: &'a Seller,
    pub user_id: &'a str,
    holder: String,
}

impl<'a> Turn<'a> {
    pub fn new(pool: &'a Pool, seller: &'a Seller, user_id: &'a str) -> Self {
        Self { pool, seller, user_id, holder: random_token() }
    }

    pub async fn begin(&self, offer: &Offer, request: &str, waited: Duration) -> Result<Start> {
        let select =
            query("SELECT tallyhook.begin_checkout($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)")
                .bind(self.user_id)
                .bind(&self.seller.source)
                .bind(self.seller.livemode)
                .bind(&offer.product_id)
                .bind(&offer.price_id)
                .bind(offer.recurs)
                .bind(request)
                .bind(&self.holder)
                .bind(TURN_LENGTH)
                .bind(Duration::from_micros(waited.as_micros() as u64));
        Ok(self.pool.documents(select).await?.swap_remove(0))
    }

    /// It never returns. If a renewal fails and the turn passes on, `keep_link` says so.
    pub async fn keep_renewing(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(RENEW_EVERY).await;
            let renew = query(
                "UPDATE tallyhook.checkout_turns SET until = clock_timestamp() + $3 WHERE (user_id, holder) = ($1, $2)",
            );
            self.pool
                .execute(renew.bind(self.user_id).bind(&self.holder).bind(TURN_LENGTH))
                .await
                .ok();
        }
    }

    /// If this fails, the turn runs out by itself.
    pub async fn end(&self) {
        self.pool
            .execute(
                query("SELECT tallyhook.end_turn($1, $2)").bind(self.user_id).bind(&self.holder),
            )
            .await
            .ok();
    }

    /// Returns the attempt, and the email to make it with.
    pub async fn attempt_customer(&self, email: Option<&str>) -> Result<(String, Option<String>)> {
        let select =
            query("SELECT * FROM tallyhook.attempt_customer($1, $2, $3, $4)").bind(self.user_id);
        Ok(self
            .pool
            .rows(select.bind(&self.seller.source).bind(self.seller.livemode).bind(email))
            .await?
            .swap_remove(0))
    }

    pub async fn keep_customer(&self, attempt: &str, id: Option<&str>) -> Result<bool> {
        let select = query("SELECT tallyhook.keep_customer($1, $2, $3, $4)").bind(self.user_id);
        Ok(self.pool.value(select.bind(&self.seller.source).bind(attempt).bind(id)).await?
            == Some(true))
    }

    pub async fn keep_link(&self, attempt: &str, link: &Link) -> Result<bool> {
        let select = query("SELECT tallyhook.keep_link($1, $2, $3, $4, $5, $6)")
            .bind(self.user_id)
            .bind(&self.holder);
        Ok(self
            .pool
            .value(select.bind(attempt).bind(&link.id).bind(&link.url).bind(link.expires_at))
            .await?
            == Some(true))
    }

    pub async fn forget_link(&self, attempt: &str) -> Result<()> {
        self.pool
            .execute(
                query("DELETE FROM tallyhook.checkout_links WHERE attempt = $1::uuid")
                    .bind(attempt),
            )
            .await
            .map(drop)
    }
}

/// Its source and its id.
pub async fn best_customer(
    pool: &Pool,
    user_id: &str,
    sellers: &[&Seller],
) -> Result<Option<(String, String)>> {
    let (sources, modes): (Vec<_>, Vec<_>) =
        sellers.iter().map(|seller| (&*seller.source, seller.livemode)).unzip();
    let select = query("SELECT * FROM tallyhook.best_customer($1, $2, $3)");
    Ok(pool.rows(select.bind(user_id).bind(sources).bind(modes)).await?.pop())
}

/// The sources that plans name before this id.
pub async fn sources_named_with(pool: &Pool, price: &str) -> Result<Vec<(String,)>> {
    let select = query(
        "SELECT source FROM tallyhook.sources WHERE EXISTS (SELECT FROM tallyhook.stored_plans WHERE products @> ARRAY[source || ':' || $1])",
    );
    pool.rows(select.bind(price)).await
}
