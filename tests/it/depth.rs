//! Sources that a released tallyhook knew only by their rows gain access and a ledger, and go on
//! sending what they sent.

use crate::support::*;

/// Leaves what format 1 would have stored: one plain row for each of the processor's objects.
const AS_FORMAT_1: &str = "
    ALTER TABLE ledger DISABLE TRIGGER never_emptied;
    TRUNCATE ledger, stored_balance, user_claims, sightings;
    DELETE FROM stored_objects WHERE memory ? 'derived_from';
    UPDATE stored_objects SET format = 1, settled = true, standing = NULL, invoice_id = NULL,
        memory = jsonb_build_object('tied_events', memory -> 'tied_events', 'statuses', coalesce(memory -> 'statuses', '[]')),
        state = (SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM jsonb_each(state) WHERE key IN ('status', 'metadata', 'customer_id', 'email'))";

async fn gains_depth(processor: Processor, kinds: &str) {
    for payloads in ["true", "false"] {
        let Seller { app, endpoint } = Seller::start(processor, "").await;
        app.witness("changed.*, became.*").await;
        let (source, mut history) = (processor.name(), Generator::new(processor).play(0..40));
        let sender = Sender::to(app.server.public, source).unwrap();
        sender.send_all(&*endpoint.scheme, bodies(&history.events), 4).await;
        app.drain().await;
        app.check(
            "SELECT string_agg(DISTINCT split_part(message ->> 'type', '.', 2), ' ') FROM seen",
            kinds,
        )
        .await;

        let App { mut server, database } = app;
        server.kill().await;
        database.sql(&format!("{AS_FORMAT_1}; TRUNCATE seen; UPDATE events SET payload = NULL WHERE NOT {payloads}")).await;
        let app = database.serve().await;
        app.until("SELECT sum(rebuilding) FROM health", "0").await;
        if payloads == "false" {
            // The last copy of a disputed payment does not show that it was captured.
            let disputed =
                app.sql("SELECT payment_id FROM disputes WHERE source = 'razorpay'").await;
            history.truth.rows.retain(|(_, id), _| !disputed.contains(id));
            history.truth.ledger.retain(|(id, _), _| !disputed.contains(id));
        }
        app.audit(source, &history).await;
        app.check("SELECT count(*) FROM seen", "0").await;
        let found = app.sql("SELECT count(*) FROM grants").await;
        assert!(
            found.parse::<usize>().unwrap() + 3 >= history.truth.access.grants.len(),
            "{found}"
        );
        if payloads == "true" {
            assert_has(
                &app.run(&["rebuild", "--dry-run"]).await.success(),
                "0 objects would change, 0 ledger entries",
            );
        }
    }
}

#[tokio::test]
async fn lemon_squeezy() {
    gains_depth(Processor::named("lemonsqueezy"), "order subscription subscription_invoice").await;
}

#[tokio::test]
async fn polar() {
    gains_depth(Processor::named("polar"), "customer order refund subscription").await;
}

#[tokio::test]
async fn square() {
    gains_depth(Processor::named("square"), "customer dispute invoice payment refund subscription")
        .await;
}

#[tokio::test]
async fn razorpay() {
    gains_depth(Processor::named("razorpay"), "dispute order payment refund subscription").await;
}
