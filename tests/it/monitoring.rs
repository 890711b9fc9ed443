//! Metrics, health and logs.

use crate::support::*;

#[tokio::test]
async fn metrics_health_and_json_logs_tell_what_happened() {
    let app = App::start("log.format = 'json'").await;
    app.handler(Inside, "picky", "charge.*", "RAISE E'no\\nway'").await;
    let recent = with(signup(1), json!({"created": now() - 100}));
    app.apply(&[
        &recent,
        &recent,
        &event("e2", "charge.succeeded", 0, charge(json!({"note": "private"}))),
    ])
    .await;
    Sender::to(app.server.public, "made-up")
        .unwrap()
        .post(Signed { headers: Vec::new(), body: Vec::new() })
        .await;

    let health = "SELECT pending, dead, failure_rate, lag_p50 BETWEEN '100s' AND '200s', last_received_at IS NOT NULL FROM health";
    app.until(health, "0|1|0.75|t|t").await;
    let (_, metrics) = get(app.server.admin, "/metrics").await;
    for line in [
        r#"tallyhook_events_received_total{source="stripe"} 2"#,
        r#"tallyhook_events_duplicate_total{source="stripe"} 1"#,
        r#"tallyhook_events_failed_total{source="stripe"} 3"#,
        r#"tallyhook_event_lag_seconds_count{source="stripe"} 1"#,
        r#"tallyhook_requests_rejected_total{source="(unknown)",reason="unknown_source"} 1"#,
        r#"tallyhook_oldest_pending_seconds{source="stripe"} 0"#,
        r#"tallyhook_dead_letters{source="stripe"} 1"#,
    ] {
        assert_has(&metrics, line);
    }
    assert_eq!(get(app.server.public, "/metrics").await.0, 404);

    let log = app.server.log();
    let lines: Vec<Value> = log.lines().map(parse).collect();
    assert!(lines.iter().any(|line| line["level"] == "ERROR"
        && line["source"] == "stripe"
        && line["event_id"] == "e2"));
    assert!([SECRET, TOKEN, "private", "postgres://"].iter().all(|secret| !log.contains(secret)));
}

#[tokio::test]
async fn every_metric_that_an_alert_names_exists() {
    let receiver = Receiver::start(Reply::OK).await;
    let (app, _api) = App::with_api(&receiver.settings("app", "")).await;
    app.until("SELECT count(*) FROM destination_health", "1").await;
    // `tallyhook_alert` has a series only while there is an alert.
    app.apply(&[&json!("unreadable")]).await;
    let (_, metrics) = get(app.server.admin, "/metrics").await;
    let rules = std::fs::read_to_string(project_file("config/alerts.yml")).unwrap();
    let names: Vec<_> = rules
        .split(|c: char| c != '_' && !c.is_alphanumeric())
        .filter(|word| word.starts_with("tallyhook_"))
        .collect();
    assert!(names.len() > 7);
    names.iter().for_each(|name| assert_has(&metrics, &format!("\n{name}")));
}
