//! Whose a subscription or an order is, and what erasure does to that.

use crate::support::*;

#[tokio::test]
async fn the_owner_is_the_first_of_links_own_keys_the_checkouts_and_the_customers() {
    let app = shop("").await;
    let owner = async |expected: &str| {
        app.check("SELECT user_id FROM grants WHERE user_id IS NOT NULL", expected).await;
        let users = "SELECT u FROM unnest('{ada,42,buyer,linked,direct,org}'::text[]) u WHERE can(u, 'pro')";
        app.check(users, expected).await;
    };
    app.apply(&[&subscription_is("evt_1", 0, "active")]).await;
    owner("").await;
    let customer =
        json!({"object": "customer", "id": "cus_1", "metadata": {"user_id": 42, "org": "org"}});
    app.apply(&[&event("evt_2", "customer.updated", 0, customer)]).await;
    owner("42").await;
    let made = json!({"mode": "subscription", "subscription": "sub_1", "customer": "cus_1", "client_reference_id": "buyer"});
    app.apply(&[&adas_order(made)]).await;
    owner("buyer").await;
    app.apply(&[&adas(1, "active", json!({}))]).await;
    owner("ada").await;
    app.sql("SELECT link_user('linked', 'stripe', 'cus_1')").await;
    owner("linked").await;
    app.sql("SELECT link_user('direct', 'stripe', 'sub_1', kind => 'Subscription')").await;
    owner("direct").await;
    app.sql(
        "SELECT unlink_user('stripe', 'sub_1', 'subscription'), unlink_user('stripe', 'cus_1')",
    )
    .await;
    owner("ada").await;
    app.apply(&[&adas(2, "active", json!({"metadata": {"user_id": " "}}))]).await;
    owner("buyer").await;
    app.sql("SELECT set_policy('{metadata.org,metadata.user_id}')").await;
    owner("org").await;
}

#[tokio::test]
async fn a_checkout_never_names_the_owner_of_its_customers_other_objects() {
    let app = shop("").await;
    app.apply(&[&subscription_is("evt_1", 0, "active"), &adas_order(json!({"customer": "cus_1"}))])
        .await;
    app.check("SELECT plan, user_id FROM grants ORDER BY 1", "lifetime|ada\npro|NULL").await;
}

#[tokio::test]
async fn erasure_ends_a_users_access_tells_of_it_and_then_forgets_their_id() {
    let app = shop("").await;
    app.witness(ACCESS_AND_PURCHASES).await;
    app.handler(Inside, "all_events", "*", "NULL").await;
    app.sql("SELECT link_user('ada', 'stripe', 'cus_1'), give_plan('ada', 'lifetime', note => 'for ada')").await;
    app.apply(&[&adas(0, "active", json!({})), &adas_order(json!({"customer": "cus_1"}))]).await;
    app.news("plan").await;
    app.sql("SELECT erase('stripe', 'cus_1')").await;
    app.check("SELECT count(*) FROM access('ada')", "0").await;
    assert_eq!(
        app.news("plan").await,
        "purchase.changed|NULL|-\naccess.revoked|ada|lifetime\naccess.revoked|ada|pro"
    );
    let tables = "SELECT string_agg(relname, ' ') FROM pg_class WHERE relnamespace = 'tallyhook'::regnamespace AND relkind = 'r'
        AND query_to_xml(format('SELECT t::text FROM %s t', oid::regclass), true, false, '')::text ~ '\\mada\\M'";
    app.until(tables, "NULL").await;

    // A link made afterwards holds, whatever else arrives.
    app.sql("SELECT link_user('ada', 'stripe', 'cus_1')").await;
    app.apply(&[&adas(1, "active", json!({"metadata": {"user_id": "eve"}}))]).await;
    app.until("SELECT count(*) FROM erasure_checks", "0").await;
    app.check("SELECT can('ada', 'pro'), count(*) FROM user_claims", "t|1").await;
}

#[tokio::test]
async fn erasing_an_order_takes_no_gift_from_the_user_whom_its_buyer_named() {
    let app = shop("").await;
    app.sql("SELECT give_plan('ada', 'pro')").await;
    app.apply(&[&adas_order(json!({"customer": "cus_1"}))]).await;
    app.sql("SELECT erase('stripe', 'cus_1')").await;
    app.check("SELECT plan FROM access('ada')", "pro").await;
}
