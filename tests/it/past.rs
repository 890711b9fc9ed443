//! What happened before a source's `since` is not passed off as news.

use crate::support::*;

const YEAR: i64 = 365 * DAY;
const TOLD: &str = "SELECT message ->> 'type', message #>> '{object,id}' FROM seen ORDER BY n";

/// Everything at `EPOCH` is a year older than this.
fn took_over(source: &str) -> String {
    format!("sources.{source}.since = '2026-12-30T00:00:00Z'\n")
}

fn paid_invoice(id: &str, paid_after: i64) -> Value {
    json!({
        "object": "invoice", "id": id, "status": "paid", "created": EPOCH, "currency": "usd", "amount_paid": 5,
        "status_transitions": {"paid_at": EPOCH + paid_after}, "metadata": {"user_id": "ada"},
        "lines": {"data": [{"amount": 5, "quantity": 1, "price": {"id": "price_life", "product": "prod_life"}}]},
    })
}

#[tokio::test]
async fn an_edit_announces_no_old_status_and_a_change_is_news() {
    let app = shop(&took_over("stripe")).await;
    app.witness("became.*").await;
    let edit = |id, name, object| after(json!({"metadata": {}}), event(id, name, YEAR, object));
    let old_refund = json!({"object": "refund", "id": "re_1", "amount": 1, "status": "succeeded", "created": EPOCH});
    let refunded = charge(json!({"amount_refunded": 1, "refunds": {"data": [old_refund]}}));
    app.apply(&[
        &edit("e1", "invoice.updated", paid_invoice("in_old", 0)),
        &edit("e2", "customer.subscription.updated", subscription("sub_old", "past_due")),
        &event(
            "e3",
            "customer.subscription.trial_will_end",
            YEAR,
            subscription("sub_trial", "trialing"),
        ),
        &event("e4", "charge.refunded", YEAR, refunded),
    ])
    .await;
    app.check(TOLD, "").await;
    app.settle().await;
    app.check("SELECT status, paid_was_sent FROM announced_purchases", "paid|f").await;

    let failed =
        event("e6", "customer.subscription.updated", YEAR, subscription("sub_failed", "past_due"));
    app.apply(&[
        &event("e5", "invoice.payment_succeeded", YEAR, paid_invoice("in_late", YEAR)),
        &after(json!({"status": "active"}), failed),
        &event("e7", "customer.subscription.deleted", YEAR, subscription("sub_ended", "canceled")),
        &event(
            "e8",
            "customer.subscription.deleted",
            YEAR + 1,
            subscription("sub_old", "canceled"),
        ),
        &event("e9", "invoice.paid", 0, paid_invoice("in_delayed", 0)),
    ])
    .await;
    let told = "became.invoice.paid|in_late\nbecame.subscription.past_due|sub_failed\n\
        became.subscription.canceled|sub_ended\nbecame.subscription.canceled|sub_old\nbecame.invoice.paid|in_delayed";
    app.check(TOLD, told).await;
}

#[tokio::test]
async fn a_change_that_an_edit_overtakes_is_still_announced_once() {
    let app = shop(&took_over("stripe")).await;
    app.witness("became.*, tallyhook.purchase.paid").await;
    let edit = |id, second| {
        let edit = event(id, "invoice.updated", YEAR + second, paid_invoice("in_1", YEAR));
        after(json!({"metadata": {}}), edit)
    };
    let paid = |id| event(id, "invoice.paid", YEAR, paid_invoice("in_1", YEAR));
    app.apply(&[&edit("e1", 5), &edit("e2", 4), &paid("e3"), &paid("e4")]).await;
    app.settle().await;
    let told = "SELECT message ->> 'type', message -> 'preexisting' FROM seen ORDER BY n";
    app.check(told, "became.invoice.paid|true\ntallyhook.purchase.paid|true").await;
}

#[tokio::test]
async fn where_events_list_no_changes_their_types_and_times_decide() {
    let app = App::start(&(source("paddle") + &took_over("paddle"))).await;
    app.witness("became.*").await;
    let subscription =
        |id, status| json!({"id": id, "status": status, "created_at": "2026-01-01T00:00:00Z"});
    let captured = |id, at| {
        with(
            paddle_sale(id, "completed"),
            json!({"payments": [{"status": "captured", "captured_at": at}]}),
        )
    };
    for (second, (name, object)) in [
        ("subscription.updated", subscription("sub_renewed", "active")),
        ("transaction.updated", captured("txn_old", "2026-01-01T00:05:00Z")),
        ("subscription.updated", subscription("sub_ended", "canceled")),
        ("subscription.updated", subscription("sub_resumed", "active")),
        ("subscription.resumed", subscription("sub_resumed", "active")),
    ]
    .into_iter()
    .enumerate()
    {
        send_all(&app.server, "paddle", encode([paddle_event(name, YEAR + second as i64, object)]))
            .await;
        app.drain().await;
    }
    app.check(
        TOLD,
        "became.subscription.canceled|sub_ended\nbecame.subscription.active|sub_resumed",
    )
    .await;
}

#[tokio::test]
async fn access_that_a_link_gives_says_whether_it_is_from_before() {
    let app = shop(&took_over("stripe")).await;
    app.witness("tallyhook.access.*").await;
    let recent = with(
        subscription("sub_2", "active"),
        json!({"customer": "cus_2", "created": EPOCH + YEAR}),
    );
    app.apply(&[
        &subscription_is("e1", YEAR, "active"),
        &event("e2", "customer.subscription.created", YEAR, recent),
    ])
    .await;
    app.sql("SELECT link_user('old', 'stripe', 'cus_1'), link_user('new', 'stripe', 'cus_2'), give_plan('gifted', 'pro')").await;
    app.settle().await;
    app.sql("SELECT unlink_user('stripe', 'cus_1'), catch_up('witness')").await;
    app.settle().await;
    let told = "SELECT message ->> 'user_id', message -> 'preexisting', count(*) FROM seen GROUP BY 1, 2 ORDER BY 1";
    app.check(told, "gifted|false|2\nnew|false|2\nold|true|2").await;
}
