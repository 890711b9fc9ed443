//! Stripe's connected accounts and organizations: each object is stored, and booked, under one account.

use crate::support::*;

const BOOKS: &str = "SELECT coalesce(account, 'own'), sum(amount) FROM ledger GROUP BY 1 HAVING sum(amount) <> 0 ORDER BY 1";
const ROWS: &str = "SELECT coalesce(account, 'own'), id FROM objects WHERE kind IN ('payment', 'refund') ORDER BY 1, 2";

fn paid(id: &str, envelope: Value) -> Value {
    with(event(id, "charge.succeeded", 0, charge(json!({}))), envelope)
}

fn refunded(envelope: Value) -> Value {
    let refund = json!({"object": "refund", "id": "re_1", "charge": "ch_1", "amount": 300, "currency": "usd", "status": "succeeded"});
    with(event("refunded", "refund.created", 5, refund), envelope)
}

fn from_organization() -> Value {
    json!({"context": FakeApi::ACCOUNT})
}

async fn reconcile_and_backfill(app: &App) {
    for command in ["reconcile", "backfill"] {
        app.run(&[command]).await.success();
        app.drain().await;
    }
}

#[tokio::test]
async fn a_seller_is_not_read_with_the_platforms_context() {
    let (app, api) = App::with_api("").await;
    put(&api, "", "charges", charge(json!({})));
    put(&api, "acct_a", "charges", charge(json!({"id": "ch_a"})));
    put(&api, "acct_b", "charges", charge(json!({"id": "ch_b"})));
    app.apply(&[&with(signup(1), json!({"account": "acct_a", "context": FakeApi::ACCOUNT}))]).await;
    // As format 1 stored it.
    app.sql("INSERT INTO accounts VALUES ('stripe', 'acct_b', 'acct_own')").await;
    reconcile_and_backfill(&app).await;
    app.check(ROWS, "acct_a|ch_a\nacct_b|ch_b\nown|ch_1").await;
}

#[tokio::test]
async fn an_organizations_events_are_the_own_accounts() {
    let (app, api) = App::with_api("").await;
    app.until("SELECT account FROM sources WHERE source = 'stripe'", FakeApi::ACCOUNT).await;
    put(&api, "", "charges", charge(json!({})));
    app.apply(&[&paid("e1", from_organization())]).await;
    reconcile_and_backfill(&app).await;
    app.check(ROWS, "own|ch_1").await;
    app.check("SELECT account, amount FROM ledger", "NULL|1000").await;
    app.run(&["rebuild", "--dry-run"]).await.success();
}

#[tokio::test]
async fn an_organizations_key_sends_a_context_with_every_call() {
    let (mut app, api) = App::with_api("").await;
    let settings = api_settings("stripe", &api).replace(FakeApi::KEY, FakeApi::ORGANIZATION_KEY);
    app.restart(&settings).await;
    assert_has(&app.run(&["backfill"]).await.failure(), "set `account`");

    app.restart(&format!("{settings}\nsources.stripe.account = 'acct_own'")).await;
    put(&api, "", "charges", charge(json!({})));
    put(&api, "acct_member", "charges", charge(json!({"id": "ch_member"})));
    put(&api, "acct_seller", "charges", charge(json!({"id": "ch_seller"})));
    let member = with(signup(1), json!({"context": "acct_member"}));
    app.apply(&[&member, &with(signup(2), json!({"account": "acct_seller"}))]).await;
    reconcile_and_backfill(&app).await;
    app.run(&["check"]).await.success();
    app.check(ROWS, "acct_member|ch_member\nacct_seller|ch_seller\nown|ch_1").await;
    let contexts = Vec::from_iter(
        api.calls().into_iter().filter_map(|mut call| call.headers.remove("stripe-context")),
    );
    assert!(contexts.iter().any(|context| context == "acct_own/acct_seller"));
}

#[tokio::test]
async fn rows_under_the_own_accounts_id_move_before_their_next_event() {
    let mut app = App::start("").await;
    app.witness("became.payment.*").await;
    app.apply(&[&paid("e1", from_organization())]).await;
    app.check(BOOKS, "acct_own|1000").await;
    app.restart("sources.stripe.account = 'acct_own'").await;
    app.apply(&[&refunded(from_organization())]).await;
    app.apply(&[&with(event("e3", "charge.updated", 9, charge(json!({}))), from_organization())])
        .await;
    app.check(ROWS, "own|ch_1\nown|re_1").await;
    app.check(BOOKS, "own|700").await;
    app.check("SELECT count(*) FROM seen", "1").await;
}

#[tokio::test]
async fn a_rebuild_mends_a_ledger_that_an_organization_doubled() {
    let mut app = App::start("").await;
    let other_member = json!({"context": "acct_other"});
    app.apply(&[
        &paid("e1", from_organization()),
        &refunded(from_organization()),
        &paid("e2", json!({})),
        &paid("e3", other_member),
    ])
    .await;
    app.check(BOOKS, "acct_other|1000\nacct_own|700\nown|1000").await;
    app.restart("sources.stripe.account = 'acct_own'").await;
    assert_has(&app.run(&["status"]).await.success(), "Run `tallyhook rebuild`");
    app.run(&["rebuild", "--dry-run"]).await.failure();
    assert_has(
        &app.run(&["rebuild"]).await.success(),
        "ch_1: account acct_own -> the source's own",
    );
    app.check(ROWS, "acct_other|ch_1\nown|ch_1\nown|re_1").await;
    app.check(BOOKS, "acct_other|1000\nown|700").await;
    app.run(&["rebuild", "--dry-run"]).await.success();
    assert!(!app.run(&["status"]).await.success().contains("rebuild"));
}

#[tokio::test]
async fn a_rebuild_takes_the_platforms_objects_from_a_seller_that_was_misread() {
    let (app, api) = App::with_api("").await;
    for account in ["", "acct_a"] {
        put(&api, account, "charges", charge(json!({})));
        put(&api, account, "products", json!({"object": "product", "id": "gold", "name": account}));
    }
    put(&api, "acct_a", "charges", charge(json!({"id": "ch_a"})));
    app.apply(&[&with(signup(1), json!({"account": "acct_a"}))]).await;
    reconcile_and_backfill(&app).await;
    app.run(&["rebuild", "--dry-run"]).await.success();

    app.sql("UPDATE accounts SET context = 'acct_own'").await;
    app.run(&["rebuild"]).await.success();
    app.check(ROWS, "acct_a|ch_a\nown|ch_1").await;
    app.check(BOOKS, "acct_a|1000\nown|1000").await;
    app.check("SELECT count(*) FROM products", "2").await;
    app.run(&["rebuild", "--dry-run"]).await.success();
}

#[tokio::test]
async fn an_account_that_cannot_be_read_is_set_aside_and_a_missing_permission_is_not() {
    for status in [400, 401, 404, 403] {
        let (app, api) = App::with_api("").await;
        app.apply(&[&with(signup(1), json!({"account": "acct_trial"}))]).await;
        api.twist(move |call| {
            call.headers.contains_key("stripe-account").then_some(Twist::Refuse(status, &[]))
        });
        app.run(&["backfill"]).await;
        put(&api, "", "charges", charge(json!({})));
        app.run(&["backfill"]).await;
        app.until(ROWS, "own|ch_1").await;

        let reconciled = app.run(&["reconcile"]).await;
        if status == 403 {
            assert_has(&reconciled.failure(), "account acct_trial");
        } else {
            reconciled.success();
            app.check("SELECT count(reconcile_error) FROM health", "0").await;
            assert_has(
                &app.run(&["status"]).await.success(),
                "account acct_trial is tried only once a day",
            );
        }
    }
}

#[tokio::test]
async fn a_backfill_lists_the_kinds_that_its_key_may_read_and_fails_for_the_rest() {
    let (app, api) = App::with_api("").await;
    put(&api, "", "charges", charge(json!({})));
    api.twist(|call| (call.path == "/v1/customers").then_some(Twist::Refuse(403, &[])));
    assert_has(&app.run(&["backfill"]).await.failure(), "/v1/customers");
    app.until(ROWS, "own|ch_1").await;
}

#[tokio::test]
async fn status_and_check_name_the_events_that_an_endpoint_lacks() {
    let app = App::start("").await;
    let warns = async || {
        let mut warned = Vec::new();
        for command in [&["status"][..], &["status", "--json"], &["check"]] {
            warned.push(app.run(command).await.success().contains("no charge.succeeded event"));
        }
        warned
    };
    app.apply(&[&signup(1)]).await;
    assert_eq!(warns().await, [false; 3]);
    app.apply(&[&refunded(json!({}))]).await;
    assert_eq!(warns().await, [true; 3]);
    app.apply(&[&event("e0", "charge.refunded", 0, charge(json!({})))]).await;
    assert_eq!(warns().await, [true; 3]);
    app.apply(&[&paid("e1", json!({}))]).await;
    assert_eq!(warns().await, [false; 3]);
}

#[tokio::test]
async fn a_history_from_an_organization_and_an_endpoint_is_booked_once_by_two_replicas() {
    let history = Generator::new(Processor::STRIPE).play(0..80);
    let mut rng = fastrand::Rng::with_seed(14);
    let mut events = Vec::from_iter(history.events.iter().map(|event| match rng.bool() {
        true => with(event.body.clone(), from_organization()),
        false => event.body.clone(),
    }));
    rng.shuffle(&mut events);
    let later = events.split_off(events.len() / 2);
    let app = App::start("").await;
    send_all(&app.server, "stripe", encode(events)).await;
    app.drain().await;

    // The second replica brings the account's id, and the first learns it from the database.
    app.configure("sources.stripe.account = 'acct_own'");
    let second = app.replica(&[]).await;
    tokio::join!(send_all(&second, "stripe", encode(later)), app.run(&["rebuild"])).1.success();
    app.drain().await;
    app.run(&["rebuild"]).await.success();
    app.check("SELECT count(account) FROM objects", "0").await;
    app.check("SELECT payment_id FROM ledger WHERE account IS NOT NULL GROUP BY 1 HAVING sum(amount) <> 0", "").await;
    app.audit("stripe", &history).await;
}

#[tokio::test]
async fn a_platforms_payment_that_only_a_misread_seller_has_is_not_announced_again() {
    let app = App::start("").await;
    app.witness("became.payment.*").await;
    app.sql(&format!(
        "INSERT INTO accounts VALUES ('stripe', 'acct_a', 'acct_own');
         INSERT INTO events (source, origin, account, event_id, type, object_id, payload)
         VALUES ('stripe', 'recovered', 'acct_a', 'e1', 'charge.succeeded', 'ch_1', '{}')",
        paid("e1", json!({}))
    ))
    .await;
    app.until(BOOKS, "acct_a|1000").await;
    app.apply(&[&event("e2", "charge.updated", 9, charge(json!({})))]).await;
    app.check(BOOKS, "own|1000").await;
    app.check("SELECT count(*) FROM seen", "1").await;
}
