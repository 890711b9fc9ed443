//! Checks by other people's programs and payloads. `.ci/run` installs those, and runs these.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use tokio::process::Command;

use crate::support::*;
use crate::{console, dev};

async fn sdk(check: &str, input: Value) -> Value {
    let mut node = Command::new("node");
    node.args(["sdk.js", check, &input.to_string()]).current_dir(project_file("tests/outside"));
    parse(&Ran::of(&mut node).await.success())
}

/// The JSON files in and under a folder of the corpus.
fn corpus(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let root = std::env::var_os("TALLYHOOK_CORPUS").expect("TALLYHOOK_CORPUS names the corpus");
    let paths =
        Path::new(&root).join(folder).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { corpus(path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|ending| ending == "json")).collect()
}

#[tokio::test]
#[ignore = "needs TALLYHOOK_CORPUS"]
async fn corpus_of_stripe_is_sent_twice_to_dev_and_processed_once() {
    let (folder, files) = (dev::open_folder(0o755), corpus("stripe"));
    let command = |arguments: &[&str]| dev::command(PROGRAM.as_ref(), folder.path(), arguments);
    let (mut dev, url) = dev::start(&mut command(&["dev"])).await;
    for status in ["\"stored\"", "\"duplicate\""] {
        let said = Ran::of(command(&["send", "--source", "stripe"]).args(&files)).await.success();
        assert_eq!(said.matches(status).count(), 187);
    }
    let pool = sqlx::PgPool::connect(&url).await.unwrap();
    let count =
        async |sql: &'static str| sqlx::query_scalar::<_, i64>(sql).fetch_one(&pool).await.unwrap();
    until("none is pending", async || count("SELECT pending FROM tallyhook.health").await == 0)
        .await;
    assert_eq!(
        count("SELECT count(*) FROM tallyhook.events WHERE status = 'processed'").await,
        187
    );
    let raw: Vec<Vec<u8>> =
        sqlx::query_scalar("SELECT tallyhook.raw_body(id) FROM tallyhook.events ORDER BY id")
            .fetch_all(&pool)
            .await
            .unwrap();
    assert!(raw.into_iter().eq(files.iter().map(|file| std::fs::read(file).unwrap())));
    dev.terminate();
    dev.wait().await.unwrap();
}

#[tokio::test]
#[ignore = "needs TALLYHOOK_CORPUS"]
async fn corpus_of_a_real_checkout_gives_a_paid_checkout_and_invoice() {
    let app = App::start("").await;
    send_all(
        &app.server,
        "stripe",
        corpus("stripe/webhook-samples").iter().map(|file| std::fs::read(file).unwrap()).collect(),
    )
    .await;
    app.drain().await;
    app.check(
        "SELECT c.status, c.uncertain, i.status, i.uncertain FROM checkouts c, invoices i",
        "paid|f|paid|f",
    )
    .await;
}

#[tokio::test]
#[ignore = "needs TALLYHOOK_CORPUS"]
async fn corpus_of_paddle_adyen_and_gocardless_gives_no_dead_letter() {
    for (provider, folder) in [
        ("paddle", "paddle-python-sdk"),
        ("adyen", "adyen-java-api-library"),
        ("gocardless", "gocardless-pro-python"),
    ] {
        let app = App::start(&source(provider).replace(SECRET, "00ff")).await;
        let mut bodies = Vec::new();
        for (number, file) in corpus(folder).iter().enumerate() {
            let bytes = std::fs::read(file).unwrap();
            // Most of Paddle's files hold an entity, or a page of them, with no envelope.
            let wrap = |event_type: &str, (at, data): (usize, &Value)| json!({"event_id": format!("evt_{number}_{at}"), "event_type": event_type, "occurred_at": "2026-01-01T00:00:00Z", "data": data});
            let json: Value = serde_json::from_slice(&bytes).unwrap();
            let name = |path: &Path| path.file_stem().unwrap().to_str().unwrap().to_lowercase();
            match json["data"].as_array() {
                _ if provider != "paddle" || json.get("event_id").is_some() => bodies.push(bytes),
                None => bodies.extend(encode([wrap(&name(file), (0, &json))])),
                Some(page) => {
                    let event_type =
                        name(file.ancestors().nth(3).unwrap()).trim_end_matches('s').to_owned()
                            + ".updated";
                    let event = |(at, item): (usize, &Value)| {
                        let listed = item.get("payload").or(item.get("event_id").map(|_| item));
                        listed.cloned().unwrap_or_else(|| wrap(&event_type, (at, item)))
                    };
                    bodies.extend(encode(page.iter().enumerate().map(event)));
                }
            }
        }
        let (scheme, sender) =
            (scheme(provider, "00ff").unwrap(), Sender::to(app.server.public, provider).unwrap());
        let answers = sender.send_all(&*scheme, bodies, 4).await;
        assert!(
            !answers.is_empty() && answers.iter().all(|answer| answer.status == 200),
            "{answers:?}"
        );
        app.drain().await;
        app.check("SELECT type, last_error FROM dead_letters", "").await;
        println!(
            "{provider}: {} requests, {} events",
            answers.len(),
            app.sql("SELECT count(*) FROM processed_events").await
        );
    }
}

#[tokio::test]
#[ignore = "needs Node.js, and `npm ci` in tests/outside"]
async fn the_official_libraries_sign_what_we_verify_and_verify_what_we_sign() {
    let (standard, relay) = tokio::join!(Receiver::start(Reply::OK), Receiver::start(Reply::OK));
    let app = App::start(
        &(standard.settings("standard", "on = 'became.*'")
            + &relay.settings("relay", "format = 'relay'")),
    )
    .await;
    let body = format!("{:#}", with(subscription_is("e1", 0, "active"), json!({"note": "Zoë €"})));
    let header = sdk("sign", json!({"body": body, "secret": SECRET})).await;
    let signed = Signed {
        headers: vec![("stripe-signature", header.as_str().unwrap().into())],
        body: body.into(),
    };
    assert_eq!(Sender::to(app.server.public, "stripe").unwrap().post(signed).await.status, 200);
    for (check, receiver, expected) in
        [("verifyStandard", standard, "became.subscription.active"), ("verifyRelay", relay, "e1")]
    {
        let request = with(json!(receiver.await_count(1).await[0]), json!({"secret": SECRET}));
        assert_eq!(sdk(check, request).await, expected);
    }
}

#[tokio::test]
#[ignore = "needs Node.js, and `npm ci` in tests/outside"]
async fn stripes_sdk_pages_through_the_fake_api() {
    let (api, history) =
        (FakeApi::start(Processor::STRIPE).unwrap(), Generator::new(Processor::STRIPE).play(0..80));
    api.load("", &history);
    let mut once = Some(Twist::Refuse(429, &[("stripe-should-retry", "true")]));
    api.twist(move |_| once.take());
    let rows = &history.truth.rows;
    let ((_, deleted), _) = rows.iter().find(|(_, row)| row["deleted"] == true).unwrap();
    let statuses = Vec::from_iter(
        rows.iter().filter(|((kind, _), _)| kind == "subscription").map(|(_, row)| &row["status"]),
    );
    let expected = json!({
        "events": history.events.len(), "newestFirst": true, "missing": "resource_missing",
        "all": statuses.len(), "live": statuses.iter().filter(|status| **status != "canceled").count(),
        "stub": {"id": deleted, "object": "customer", "deleted": true},
    });
    assert_eq!(
        sdk("page", json!({"url": api.url, "key": FakeApi::KEY, "deletedCustomer": deleted})).await,
        expected
    );
}

#[tokio::test]
#[ignore = "needs Chromium, Node.js, and `npm ci` in tests/outside"]
async fn a_browser_does_the_consoles_jobs_on_a_desk_and_on_a_phone() {
    for width in ["1280", "360"] {
        let app = console::app_with_markup().await;
        let plans = r#"SELECT define_plan('pro', '{prod_1}', '{export}'), define_plan('beta', '{prod_beta}', credits => '{"tokens": 5}'), set_policy(test_mode => true)"#;
        app.sql(plans).await;
        let long_name = json!({"object": "customer", "id": "cus_2", "email": "a@example.com", "name": "W".repeat(200)});
        app.apply(&[
            &subscription_is("e5", 0, "active"),
            &event("e6", "customer.created", 0, long_name),
        ])
        .await;
        let mut node = Command::new("node");
        node.arg("browser.js")
            .arg(which::which("chromium").unwrap())
            .current_dir(project_file("tests/outside"));
        Ran::of(node.args([
            &format!("http://{}", app.server.admin),
            TOKEN,
            console::MARKUP,
            width,
        ]))
        .await
        .success();
        app.check(
            "SELECT can('42', 'pro'), can('42', 'beta'), credits('42', 'tokens')",
            "t|f|2500",
        )
        .await;
        let replayed = "SELECT actor, event_id, note FROM audit_log WHERE action = 'replay'";
        app.check(replayed, "postgres via console (Ada)|e3|from a browser").await;
    }
}

#[tokio::test]
#[ignore = "needs HAProxy"]
async fn behind_haproxy_every_replica_is_replaced_and_no_request_fails() {
    let database = Database::new("server.drain = '4s'").await;
    // Below the ports of outgoing connections, which could otherwise take one between replicas.
    let free = |port: &u16| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok();
    let mut ports = (fastrand::u16(10_000..19_000)..).filter(free);
    let [front, one, two] =
        [(); 3].map(|()| std::net::SocketAddr::from(([127, 0, 0, 1], ports.next().unwrap())));
    let start = async |address: std::net::SocketAddr| {
        Replica::start(
            database.command(&["serve"]).env("TALLYHOOK_SERVER__LISTEN", address.to_string()),
        )
        .await
        .unwrap()
    };
    let mut replicas = join_all([one, two].map(start)).await;
    let addresses = [("TALLYHOOK_FRONT", front), ("TALLYHOOK_ONE", one), ("TALLYHOOK_TWO", two)];
    let mut haproxy = Command::new("haproxy");
    haproxy
        .arg("-f")
        .arg(project_file("config/haproxy.cfg"))
        .envs(addresses.map(|(name, address)| (name, address.to_string())));
    let _haproxy = haproxy.stderr(std::process::Stdio::null()).kill_on_drop(true).spawn().unwrap();
    until("HAProxy is up", async || get(front, "/readyz").await.0 == 200).await;

    let (scheme, sender) =
        (scheme("stripe", SECRET).unwrap(), Sender::to(front, "stripe").unwrap());
    let (sent, replaced) = (Cell::new(0), Cell::new(false));
    let load = join_all((0..8).map(async |_| {
        while !replaced.get() {
            let answer = sender
                .send(&*scheme, signup(sent.replace(sent.get() + 1)).to_string().into())
                .await;
            assert_eq!(answer.status, 200, "{}", answer.text);
        }
    }));
    let deploy = async {
        for replica in &mut replicas {
            replica.terminate();
            assert!(replica.wait().await.unwrap().success());
            *replica = start(replica.public).await;
            let idle = "tallyhook_events_received_total{source=\"stripe\"} 0\n";
            until("it gets traffic", async || {
                !get(replica.admin, "/metrics").await.1.contains(idle)
            })
            .await;
        }
        replaced.set(true);
    };
    tokio::join!(load, deploy);
    database.until("SELECT count(*) FROM customers", &sent.get().to_string()).await;
    println!("{} requests", sent.get());
}

#[tokio::test]
#[ignore = "needs TALLYHOOK_INSTALLED, the path of an installed copy"]
async fn an_installed_dev_gives_advice_that_works() {
    let (program, folder) =
        (std::env::var_os("TALLYHOOK_INSTALLED").unwrap(), dev::open_folder(0o755));
    let (mut dev, _) =
        dev::start(dev::command(program.as_ref(), folder.path(), &["dev"]).current_dir(&folder))
            .await;
    let greeting = dev.log();
    let advice = &greeting[greeting.find("  export").unwrap()..greeting.find("  psql").unwrap()];
    assert_has(
        &Ran::of(Command::new("sh").args(["-ec", advice]).current_dir(&folder)).await.success(),
        "evt_1: applied",
    );
    dev.terminate();
    assert!(dev.wait().await.unwrap().success());
}

#[tokio::test]
#[ignore = "needs TALLYHOOK_CORPUS"]
async fn corpus_of_paypal_has_13_real_signatures_and_gives_no_dead_letter() {
    use crate::vendors::paypal::{NAME, StandIn, certificate};
    let files = corpus("webhook-samples");
    let key = std::fs::read_to_string(
        files[0].ancestors().nth(4).unwrap().join("paypal-2023-public-key.pem"),
    )
    .unwrap();
    let stand_in = StandIn::start(&certificate(
        &rcgen::SubjectPublicKeyInfo::from_pem(&key).unwrap(),
        NAME,
        2200,
    ))
    .await;
    let app = App::start(&stand_in.settings("WEBHOOK_ID")).await;
    let (shop, mut verified) = (Seller::start(Processor::named("paypal"), "").await, 0);
    for (number, file) in files.iter().enumerate() {
        // Node keeps the keys in their order, which is the one that PayPal signed.
        let compact = "process.stdout.write(JSON.stringify(JSON.parse(require('fs').readFileSync(process.argv[1])).body))";
        let body = Ran::of(Command::new("node").args(["-e", compact]).arg(file)).await.success();
        let headers = parse(&std::fs::read_to_string(file).unwrap())["headers"].take();
        let signed =
            headers.as_object().unwrap().iter().filter(|(name, _)| name.starts_with("paypal-"));
        let request =
            http().post(format!("http://{}/webhooks/paypal", app.server.public)).body(body.clone());
        let (status, _) =
            answer(signed.fold(request, |request, (name, value)| {
                request.header(name, value.as_str().unwrap())
            }))
            .await;
        assert!(matches!(status, 200 | 400));
        verified += usize::from(status == 200);
        // Their ids repeat.
        shop.hear(&[&with(parse(&body), json!({"id": format!("WH-{number}")}))]).await;
    }
    assert_eq!((verified, files.len()), (13, 16));
    shop.check("SELECT type, last_error FROM dead_letters", "").await;
    shop.check("SELECT kind, amount FROM ledger", "payment|48").await;
}

#[tokio::test]
#[ignore = "needs TALLYHOOK_CORPUS"]
async fn corpus_of_square_razorpay_and_adyen_is_read_in_depth_with_no_dead_letter() {
    for (processor, folder) in [
        (Processor::named("square"), "connect-api-specification"),
        (Processor::named("razorpay"), "razorpay-python"),
        (Processor::named("adyen"), "adyen-openapi"),
        (Processor::named("adyen"), "adyen-java-api-library"),
    ] {
        let shop = Seller::start(processor, "").await;
        for (number, file) in corpus(folder).iter().enumerate() {
            let json = parse(&std::fs::read_to_string(file).unwrap());
            let wrap = |entity: &Value| {
                let kind = entity["entity"].as_str().unwrap_or("dispute");
                json!({"event": format!("{kind}.updated"), "created_at": EPOCH + number as i64, "payload": {kind: {"entity": entity}}})
            };
            let events = match (processor.name(), json["items"].as_array()) {
                // Their ids repeat.
                ("square", _) => {
                    vec![with(json, json!({"event_id": number.to_string()}))]
                }
                ("razorpay", Some(items)) => items.iter().map(wrap).collect(),
                ("razorpay", None) if json["entity"] != "event" => {
                    vec![wrap(&json)]
                }
                _ => vec![json],
            };
            shop.hear(&Vec::from_iter(&events)).await;
        }
        shop.check("SELECT type, last_error FROM dead_letters", "").await;
        shop.check("SELECT count(*) > 0 FROM ledger", "t").await;
    }
}
