//! What was erased stays erased, wherever it was and whatever runs beside `erase`.

use crate::support::*;

#[tokio::test]
async fn an_event_that_lists_several_customers_is_erased_with_any_of_them_and_joins_none() {
    let app = App::start(&source("paystack")).await;
    let person = |n: u8| json!({"id": n, "customer_code": format!("CUS_{n}"), "email": format!("p{n}@example.com")});
    let expiring = |month, people: [u8; 2]| {
        let cards = people.map(|n| json!({"expiry_date": month, "customer": person(n)}));
        json!({"event": "subscription.expiring_cards", "data": cards})
    };
    let paid = json!({"event": "charge.success", "data": {"id": 9, "status": "success", "customer": person(2)}});
    send_all(&app.server, "paystack", encode([expiring(1, [1, 2]), expiring(1, [2, 3]), paid]))
        .await;
    app.drain().await;
    app.sql("SELECT erase('paystack', 'CUS_1')").await;
    send_all(&app.server, "paystack", encode([expiring(2, [3, 1])])).await;
    app.drain().await;
    let holding = |n| format!("SELECT count(*) FROM events WHERE payload::text LIKE '%p{n}@%'");
    app.until(&holding(1), "0").await;
    app.check(&holding(2), "2").await;
}

#[tokio::test]
async fn a_body_that_is_not_json_is_erased_even_if_it_comes_later() {
    let app = App::start("").await;
    app.sql("SELECT erase('stripe', 'cus_1', 'customer')").await;
    for customer in ["cus_1", "cus_2"] {
        send(&app.server, format!(r#"{{"customer": "{customer}", "email": "#).into()).await;
    }
    app.drain().await;
    app.check("SELECT raw_body(id) IS NULL FROM events ORDER BY id", "t\nf").await;
}

#[tokio::test]
async fn a_rebuild_waits_for_an_erasure_and_does_not_undo_it() {
    let App { server, database } = shop("").await;
    send_all(&server, "stripe", encode([adas(0, "active", json!({}))])).await;
    database.drain().await;
    // A server would scrub it again, and hide the fault.
    drop(server);
    // The rebuild reads the row, and then has to wait before it can write it.
    database.sql("UPDATE stored_objects SET state = state || '{\"paused\": true}'").await;
    let erasing = database.hold("SELECT erase('stripe', 'cus_1')").await;
    let commit = async {
        database.until("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()", "1").await;
        erasing.commit().await.unwrap();
    };
    let (rebuilt, ()) = tokio::join!(database.run(&["rebuild"]), commit);
    assert!(!rebuilt.success().contains("ada"));
    database
        .check("SELECT metadata, data, can('ada', 'pro') FROM subscriptions", "{}|NULL|f")
        .await;
}
