//! What a request does while it has its user's turn.

use super::error::Error;
use super::order::Order;
use super::seller::Sellers;
use super::store::{Earlier, Known, Turn};
use crate::http::api_client::ApiError;
use crate::providers::checkout::{Buyer, CheckoutApi, Link, LinkState, Offer, Sale, Trial};

/// `None` if the turn passed to another request meanwhile. Nobody is then given the link.
pub async fn make(
    turn: &Turn<'_>,
    sellers: &Sellers,
    order: &Order,
    offer: &Offer,
    known: &Known,
) -> Result<Option<Link>, Error> {
    let buyer = Buyer {
        user_id: turn.user_id,
        user_keys: &known.user_keys,
        email: order.email.as_deref(),
        customer_id: known.customer_id.as_deref(),
    };
    let trial = match order.trial_days {
        _ if known.had_trial => Trial::Skipped,
        Some(0) if offer.recurs => Trial::Skipped,
        Some(days @ 1..) => Trial::Days(days),
        _ => Trial::Usual,
    };
    let mut sale = Sale {
        offer,
        buyer,
        trial,
        quantity: order.quantity.unwrap_or(1),
        success_url: &order.success_url,
        cancel_url: order.cancel_url.as_deref(),
        ip_address: order.ip_address.as_deref(),
    };
    turn.seller.api.check(&sale)?;
    turn.seller.require_account(known.account.as_deref()).await?;

    for earlier in &known.earlier {
        let Some(seller) = sellers.get(&earlier.source) else { continue };
        match (settle(&*seller.api, earlier).await?, earlier.plans.first()) {
            (LinkState::Open, _) => {
                let link =
                    Link { id: earlier.id.clone(), url: earlier.url.clone(), expires_at: None };
                return Ok(turn.keep_link(&earlier.attempt, &link).await?.then_some(link));
            }
            // They have paid, and the webhook is on its way.
            (LinkState::Used, Some(plan)) => {
                return Err(Error::AlreadySubscribed {
                    plan: plan.clone(),
                    source_name: earlier.source.clone(),
                });
            }
            _ => turn.forget_link(&earlier.attempt).await?,
        }
    }

    let made =
        if buyer.customer_id.is_none() { make_customer(turn, offer, buyer).await? } else { None };
    sale.buyer.customer_id = buyer.customer_id.or(made.as_deref());
    let link = turn.seller.api.create_checkout(&sale, &known.attempt).await;
    if link.as_ref().is_err_and(is_final) {
        turn.forget_link(&known.attempt).await?;
    }
    let link = link?;
    Ok(turn.keep_link(&known.attempt, &link).await?.then_some(link))
}

/// Finds out what became of a link. It stays open only if it is to be handed out again.
async fn settle(api: &dyn CheckoutApi, link: &Earlier) -> Result<LinkState, ApiError> {
    let state_of =
        |status: Option<&str>| status.map_or(LinkState::Open, |status| api.link_state(status));
    let ask = async || match api.link_status(&link.id).await {
        Err(refusal) if refusal.is_refusal() => Ok(LinkState::Open),
        status => Ok::<_, ApiError>(state_of(status?.as_deref())),
    };
    let state = match state_of(link.status.as_deref()) {
        LinkState::Open => ask().await?,
        ended => ended,
    };
    if state != LinkState::Open || link.is_reusable {
        return Ok(state);
    } else if link.plans.is_empty() {
        return Ok(LinkState::Closed);
    }
    match api.expire(&link.id).await {
        Ok(()) => Ok(LinkState::Closed),
        // It may have been paid a moment ago.
        Err(refusal) => Some(ask().await?).filter(|state| *state != LinkState::Open).ok_or(refusal),
    }
}

async fn make_customer(
    turn: &Turn<'_>,
    offer: &Offer,
    buyer: Buyer<'_>,
) -> Result<Option<String>, Error> {
    let (attempt, email) = turn.attempt_customer(buyer.email).await?;
    let made = turn
        .seller
        .api
        .create_customer(offer, Buyer { email: email.as_deref(), ..buyer }, &attempt)
        .await;
    if made.as_ref().is_err_and(is_final) {
        turn.keep_customer(&attempt, None).await?;
    }
    let id = made?;
    Ok(if turn.keep_customer(&attempt, id.as_deref()).await? { id } else { None })
}

/// Whether the processor would give the same refusal to every repeat of this attempt. It remembers even a 500.
/// After any other failure the attempt may have succeeded, and so is kept.
fn is_final(error: &ApiError) -> bool {
    matches!(error, ApiError::Status { status, .. } if matches!(status.as_u16(), 400 | 402 | 404 | 422 | 500))
}
