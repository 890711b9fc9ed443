//! Test data does not reach production.

use crate::support::*;

fn paid(id: &str) -> Value {
    event(
        id,
        "checkout.session.completed",
        0,
        with(paid_checkout(id, "ada"), json!({"metadata": {"product_id": "p"}})),
    )
}

#[tokio::test]
async fn a_recipient_that_names_no_mode_hears_test_data_only_before_going_live_or_in_test_mode() {
    let receiver = Receiver::start(Reply::OK).await;
    let app = App::start(&receiver.settings("app", "on = 'became.checkout.paid'")).await;
    app.witness("became.checkout.paid").await;
    app.sql("SELECT add_queue('purchases', 'tallyhook.purchase.paid'), add_queue('tests', 'became.checkout.paid', livemode => false)").await;
    for order in [paid("cs_before"), live(paid("cs_live")), paid("cs_sandbox")] {
        app.apply(&[&order]).await;
        app.settle().await;
    }
    app.check("SELECT rerun('witness', '-infinity', dry_run => true), catch_up('witness', dry_run => true)", "1|1").await;
    app.sql("SELECT set_policy(test_mode => true)").await;
    app.apply(&[&paid("cs_allowed")]).await;
    app.settle().await;

    app.check(
        "SELECT string_agg(message ->> 'event_id', ' ' ORDER BY n) FROM seen",
        "cs_before cs_live cs_allowed",
    )
    .await;
    let sent =
        "SELECT coalesce(destination, queue), string_agg(head ->> 'event_id', ' ' ORDER BY o.id)
        FROM jobs o JOIN stored_messages m ON m.id = message_id GROUP BY 1 ORDER BY 1";
    let expected = "app|cs_before cs_live cs_allowed\npurchases|cs_before cs_live cs_allowed\ntests|cs_before cs_sandbox cs_allowed";
    app.check(sent, expected).await;
}

#[tokio::test]
async fn two_sources_whose_events_hide_their_mode_must_each_state_it() {
    let database = Database::migrated("").await;
    let second = |provider, more| {
        format!("sources.b = {{ provider = '{provider}', secrets = '{SECRET}' {more} }}\n")
    };
    for provider in ["paddle", "polar", "razorpay", "gocardless", "dodo"] {
        let (first, both) = (source(provider), format!("sources.{provider}.livemode = true\n"));
        database.configure(&(first.clone() + &second(provider, ", livemode = false")));
        assert_has(
            &database.run(&["status"]).await.failure(),
            &format!("`sources.{provider}`: set `livemode`"),
        );
        database.configure(&(first + &both + &second(provider, ", livemode = false")));
        database.run(&["status"]).await.success();
    }
    for settings in [
        second("stripe", ""),
        source("svix") + &second("svix", ""),
        source("paypal") + &second("paypal", ""),
    ] {
        database.configure(&settings);
        database.run(&["status"]).await.success();
    }
}

#[tokio::test]
async fn a_request_that_tells_its_mode_is_believed_even_by_a_rebuild() {
    let endpoint = Endpoint::open(Processor::named("square")).unwrap();
    let settings = endpoint.settings("square").replace("sources.square.livemode = false", "");
    let seller = Seller { app: App::start(&settings).await, endpoint };
    for environment in ["Sandbox", "Production"] {
        let payment = json!({"id": environment, "status": "COMPLETED", "total_money": {"amount": 5, "currency": "USD"},
            "amount_money": {"amount": 5, "currency": "USD"}, "updated_at": "2026-01-01T00:00:00Z"});
        let event = json!({"event_id": environment, "type": "payment.updated", "created_at": "2026-01-01T00:00:00Z",
            "data": {"type": "payment", "id": environment, "object": {"payment": payment}}});
        let mut request =
            sender::sign(&*seller.endpoint.scheme, None, event.to_string().into()).unwrap();
        request.headers.push(("square-environment", environment.into()));
        assert_eq!(seller.sender().post(request).await.status, 200);
    }
    seller.drain().await;
    seller.run(&["rebuild", "--dry-run"]).await.success();
    seller
        .check("SELECT payment_id, livemode FROM ledger ORDER BY 1", "Production|t\nSandbox|f")
        .await;
}
