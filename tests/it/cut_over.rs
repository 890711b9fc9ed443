//! The manual's way of putting tallyhook in front of a handler that exists, from first step to last.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use axum::http::StatusCode;

use crate::docs::{RECIPES, blocks};
use crate::support::*;

/// Refuses every third order twice, and counts the times that it accepts each.
#[derive(Default)]
struct OldHandler {
    tries: BTreeMap<usize, usize>,
    accepted: BTreeMap<usize, usize>,
}

impl OldHandler {
    fn accepts(&mut self, number: usize) -> bool {
        let tries = self.tries.entry(number).or_default();
        *tries += 1;
        let accepts = !number.is_multiple_of(3) || *tries > 2;
        *self.accepted.entry(number).or_default() += usize::from(accepts);
        accepts
    }
}

#[tokio::test]
async fn under_traffic_the_old_handler_gets_every_order_though_it_sometimes_fails() {
    let old = Arc::new(Mutex::new(OldHandler::default()));
    let (socket, handler) =
        (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), old.clone());
    let url = format!("http://{}", socket.local_addr().unwrap());
    let router = axum::Router::new().fallback(async move |body: String| {
        let number = parse(&body)["id"].as_str().unwrap()["evt_".len()..].parse().unwrap();
        if handler.lock().unwrap().accepts(number) {
            StatusCode::OK
        } else {
            StatusCode::INTERNAL_SERVER_ERROR
        }
    });
    tokio::spawn(async { axum::serve(socket, router).await });

    let since = "sources.stripe.since = '2025-01-01T00:00:00Z'\n";
    let (mut app, api) = App::with_api(since).await;
    let order = |number: usize| {
        let checkout = paid_checkout(&format!("cs_{number}"), "order");
        dated(
            now() - 300,
            event(&format!("evt_{number}"), "checkout.session.completed", 0, checkout),
        )
    };
    let (orders, mut owed) = (Vec::from_iter((0..120).map(order)), BTreeSet::new());
    orders
        .iter()
        .for_each(|order| put(&api, "", "checkout/sessions", order["data"]["object"].clone()));
    // Stripe tries the old URL once, and keeps what fails for later.
    let mut sell = |numbers: std::ops::Range<usize>| {
        for number in numbers {
            put(&api, "", "events", orders[number].clone());
            owed.extend((!old.lock().unwrap().accepts(number)).then_some(number));
        }
    };
    sell(0..30);
    app.run(&["backfill"]).await.success();
    sell(30..60);
    app.reconcile().await;
    app.until(
        "SELECT count(*) FROM events WHERE origin = 'recovered' AND status = 'processed'",
        "60",
    )
    .await;

    let relay = blocks(RECIPES, "toml")[0].replace("https://app.internal/stripe/webhook", &url);
    let settings = format!("{since}{}{relay}retry_base = '20ms'\n", api_settings("stripe", &api));
    app.restart(&settings).await;
    sell(60..90);
    // The URL has changed. Stripe's retries come to two replicas, among new orders and during a sweep.
    let second = app.replica(&[]).await;
    let traffic =
        || encode(owed.iter().copied().chain(90..120).map(|number| orders[number].clone()));
    tokio::join!(
        send_all(&app.server, "stripe", traffic()),
        send_all(&second, "stripe", traffic()),
        app.reconcile()
    );
    until("it has accepted every order", async || {
        old.lock().unwrap().accepted.values().filter(|times| **times > 0).count() == 120
    })
    .await;
    app.until("SELECT (SELECT count(*) FROM late_webhooks WHERE NOT was_offered), pending, dead FROM destination_health", "0|0|0").await;
    // Only those of the minutes between the restart and the new URL may reach it from both.
    let twice = Vec::from_iter(
        old.lock()
            .unwrap()
            .accepted
            .iter()
            .filter(|(_, times)| **times > 1)
            .map(|(number, _)| *number),
    );
    assert!(twice.iter().all(|number| (60..90).contains(number)), "{twice:?}");
}
