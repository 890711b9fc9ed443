//! The metrics, the alert rules and the dashboard, checked by Prometheus itself. `.ci/run` installs it.

use std::process::Stdio;

use tokio::process::Command;

use crate::support::*;

async fn promtool(arguments: &[&str], input: Stdio) {
    let mut command = Command::new("promtool");
    Ran::of(command.args(arguments).current_dir(project_file("")).stdin(input)).await.success();
}

/// It has a series for every metric.
async fn busy_app() -> (App, FakeApi, Receiver) {
    let receiver = Receiver::start(Reply::OK).await;
    let (app, api) = App::with_api(&receiver.settings("app", "")).await;
    app.apply(&[&signup(1), &json!("unreadable")]).await;
    until("it has delivered", async || {
        get(app.server.admin, "/metrics").await.1.contains("result=\"delivered\"")
    })
    .await;
    (app, api, receiver)
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn promtool_accepts_the_metrics() {
    let ((app, ..), file) = (&busy_app().await, tempfile::NamedTempFile::new().unwrap());
    let metrics = get(app.server.admin, "/metrics").await.1;
    assert_has(
        &metrics,
        concat!("tallyhook_build_info{version=\"", env!("CARGO_PKG_VERSION"), "\"} 1"),
    );
    std::fs::write(&file, metrics).unwrap();
    promtool(&["check", "metrics"], file.reopen().unwrap().into()).await;
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn at_one_scrape_a_minute_each_rule_fires_for_its_own_cause_alone() {
    promtool(&["check", "rules", "config/alerts.yml"], Stdio::null()).await;
    let refused = r#"tallyhook_requests_rejected_total{reason="unavailable"}"#;
    let (up, failed) = ("tallyhook_database_up", r#"tallyhook_events_failed_total{source="s"}"#);
    // Each cause begins at minute 30.
    let mut causes = vec![
        (Some("TallyhookUnavailable"), up.to_owned(), "1x29 0x30"),
        (Some("TallyhookUnavailable"), up.into(), "1x29 stale"),
        (Some("TallyhookUnavailable"), refused.into(), "0x29 5+5x30"),
        (Some("TallyhookFailing"), failed.into(), "0+1x29 80+50x30"),
        (None, refused.into(), "0x29 1x30"),
    ];
    let rules = std::fs::read_to_string(project_file("config/alerts.yml")).unwrap();
    for rule in rules.split("- alert: ").skip(1) {
        let title = rule.lines().next();
        match rule
            .split_once("tallyhook_alert{name=\"")
            .and_then(|(_, rest)| rest.split('"').next())
        {
            Some(name) => causes.push((
                title,
                format!("tallyhook_alert{{name=\"{name}\",source=\"s\"}}"),
                "_x30 1x30",
            )),
            None => {
                assert!(causes.iter().any(|(known, ..)| *known == title), "{title:?} has no test")
            }
        }
    }
    let test = |(title, series, values): &(Option<&str>, String, &str)| {
        let mut input = std::collections::BTreeMap::from([
            (up, "1x60"),
            (refused, "0x60"),
            (failed, "0+1x60"),
            (r#"tallyhook_events_processed_total{source="s"}"#, "0+100x60"),
        ]);
        input.insert(series, values);
        let fired = Vec::from_iter(
            title.map(|title| json!({"labels": format!("{{alertname=\"{title}\"}}"), "value": 1})),
        );
        json!({
            "interval": "1m", "input_series": Vec::from_iter(input.iter().map(|(series, values)| json!({"series": series, "values": values}))),
            "promql_expr_test": [
                {"expr": "ALERTS", "eval_time": "29m", "exp_samples": []},
                {"expr": "max by (alertname) (max_over_time(ALERTS{alertstate=\"firing\"}[25m]))", "eval_time": "55m", "exp_samples": fired},
            ],
        })
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    let tests = json!({"rule_files": [project_file("config/alerts.yml")], "tests": Vec::from_iter(causes.iter().map(test))});
    std::fs::write(&file, tests.to_string()).unwrap();
    promtool(&["test", "rules", file.path().to_str().unwrap()], Stdio::null()).await;
}

#[tokio::test]
#[ignore = "needs Prometheus"]
async fn each_query_of_the_dashboard_finds_something() {
    let ((app, ..), folder) = (&busy_app().await, tempfile::tempdir().unwrap());
    let job = json!({"job_name": "tallyhook", "scrape_interval": "1s", "static_configs": [{"targets": [app.server.admin]}]});
    std::fs::write(
        folder.path().join("prometheus.yml"),
        json!({"scrape_configs": [job]}).to_string(),
    )
    .unwrap();
    // Below the ports of outgoing connections.
    let port = (fastrand::u16(20_000..29_000)..)
        .find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap();
    let mut prometheus = Command::new("prometheus");
    prometheus.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address=127.0.0.1:{port}"),
    ]);
    let _prometheus =
        prometheus.current_dir(&folder).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();

    let dashboard = parse(&std::fs::read_to_string(project_file("config/grafana.json")).unwrap());
    let targets = Vec::from_iter(
        dashboard["panels"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|panel| panel["targets"].as_array().unwrap()),
    );
    assert!(targets.len() > 10);
    for query in targets.iter().map(|target| target["expr"].as_str().unwrap()) {
        let url = reqwest::Url::parse_with_params(
            &format!("http://127.0.0.1:{port}/api/v1/query"),
            [("query", query)],
        )
        .unwrap();
        until(query, async || answer(http().get(url.clone())).await.1.contains("\"value\":")).await;
    }
}
