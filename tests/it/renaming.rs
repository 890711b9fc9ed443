//! An account is one source, under whichever name.

use crate::support::*;

fn named(name: &str) -> String {
    format!(
        "sources.{name} = {{ provider = 'stripe', secrets = '{SECRET}', since = '2020-01-01T00:00:00Z' }}\n"
    )
}

async fn hear(app: &App, source: &str, events: &[Value]) {
    let (sender, scheme) =
        (Sender::to(app.server.public, source).unwrap(), scheme("stripe", SECRET).unwrap());
    for event in events {
        assert_eq!(sender.send(&*scheme, event.to_string().into()).await.status, 200);
    }
}

/// The tables in which a row is still of this source.
async fn tables_with(app: &App, source: &str) -> String {
    let tables = "SELECT table_name FROM information_schema.columns JOIN pg_tables ON (schemaname, tablename) = (table_schema, table_name)
        WHERE table_schema = 'tallyhook' AND column_name = 'source'";
    let query = |table| format!("SELECT '{table}' FROM {table} WHERE source = '{source}'");
    app.sql(&Vec::from_iter(app.sql(tables).await.lines().map(query)).join(" UNION ")).await
}

#[tokio::test]
async fn a_rename_moves_everything_and_a_replica_with_the_old_name_doubles_nothing() {
    let mut app = shop("").await;
    app.sql(
        "SELECT define_plan('pro', '{stripe:prod_1,other}'), link_user('bob', 'stripe', 'cus_1'),
        add_queue('work', 'became.subscription.*', source => 'stripe')",
    )
    .await;
    app.apply(&[&subscription_is("e1", 0, "trialing"), &order_charge()]).await;
    app.settle().await;
    let operator = app.role("operator").await;
    app.sql(&format!("SET LOCAL ROLE {operator}; SELECT rename_source('stripe', 'shop')")).await;
    app.check(
        "SELECT products, can('bob', 'pro') FROM plans WHERE name = 'pro'",
        "{shop:prod_1,other}|t",
    )
    .await;
    assert_has(&app.try_sql("UPDATE ledger SET amount = 1").await.unwrap_err(), "append-only");

    hear(&app, "stripe", &[order_charge(), subscription_is("e2", 1, "active")]).await;
    app.check(
        "SELECT source, status FROM events ORDER BY id",
        "shop|processed\nshop|processed\nshop|pending",
    )
    .await;
    app.until("SELECT count(*) FROM secret_uses WHERE source = 'stripe'", "1").await;
    app.check("SELECT count(*) FROM signing_secrets WHERE source = 'stripe'", "0").await;
    app.server.kill().await;
    assert_has(&app.run(&["serve"]).await.failure(), "has been renamed to `shop`");
    // A replica records these of itself, every so often, under the names in its config.
    for table in ["served_sources", "activity", "tallies", "secret_uses"] {
        app.sql(&format!("DELETE FROM {table} WHERE source = 'stripe'")).await;
    }
    assert_eq!(tables_with(&app, "stripe").await, "");

    let renamed =
        std::fs::read_to_string(&app.config).unwrap().replace("sources.stripe", "sources.shop");
    std::fs::write(&app.config, renamed).unwrap();
    app.server = app.replica(&[]).await;
    app.drain().await;
    app.check("SELECT count(*) FROM claim('work')", "1").await;
    app.check("SELECT DISTINCT message ->> 'source' FROM messages", "shop").await;
    app.check("SELECT source, amount, (SELECT pending FROM queues) FROM ledger", "shop|1000|2")
        .await;
    app.run(&["rebuild", "--dry-run"]).await.success();
}

#[tokio::test]
async fn a_second_source_on_one_account_is_loud_and_a_merge_takes_back_what_it_doubled() {
    let app = shop(&named("shop")).await;
    app.witness("tallyhook.access.*").await;
    hear(&app, "stripe", &[subscribed(1), subscribed(2), order_charge()]).await;
    app.settle().await;
    let refunded = event("e3", "charge.refunded", 5, charge(json!({"amount_refunded": 100})));
    let left = event(
        "e4",
        "customer.subscription.deleted",
        5,
        with(subscribed(2)["data"]["object"].take(), json!({"status": "canceled"})),
    );
    hear(&app, "shop", &[subscribed(1), refunded, left]).await;
    app.settle().await;
    let found =
        "SELECT (SELECT sum(quantity) FROM access('1')), can('2', 'pro'), sum(amount) FROM ledger";
    app.check(found, "2|t|1900").await;
    app.sql("SELECT set_alert('duplicate_subscription', duration => '1 day')").await;
    app.await_alerts("same_account").await;

    app.sql("SELECT rename_source('stripe', 'shop')").await;
    app.until(found, "1|f|900").await;
    app.await_alerts("").await;
    app.settle().await;
    let last = "SELECT DISTINCT ON (message ->> 'user_id') message ->> 'type', message #> '{object,quantity}' FROM seen
        ORDER BY message ->> 'user_id', n DESC";
    app.check(last, "tallyhook.access.changed|1\ntallyhook.access.revoked|0").await;
}

#[tokio::test]
async fn a_second_source_with_a_key_for_the_same_account_does_not_sweep() {
    let (mut app, api) = App::with_api("").await;
    put(&api, "", "subscriptions", subscription("sub_1", "active"));
    let second = format!("sources.shop.provider = 'stripe'\nsources.shop.secrets = '{SECRET}'\n")
        + &api_settings("shop", &api);
    app.restart(&second).await;
    app.await_alerts("same_account").await;
    assert_has(&app.run(&["backfill"]).await.failure(), "the same account as the source stripe");
    app.check("SELECT count(*) FROM objects WHERE source = 'shop'", "0").await;
}

#[tokio::test]
async fn a_bad_rename_is_refused_by_name() {
    let app = App::start(&source("paddle")).await;
    for (arguments, error) in [
        ("'strpie', 'shop'", "no source named strpie"),
        ("'stripe', 'My Shop'", "another name"),
        ("'stripe', 'stripe'", "another name"),
        ("'stripe', NULL", "another name"),
        ("'stripe', 'paddle'", "different providers"),
    ] {
        assert_has(
            &app.try_sql(&format!("SELECT rename_source({arguments})")).await.unwrap_err(),
            error,
        );
    }
}
