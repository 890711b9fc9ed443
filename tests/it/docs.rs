//! The manual's SQL and settings work, and its recipes do what they say.

use tallyhook::internal::{ANNOUNCEMENTS, PROVIDERS};

use crate::support::*;

pub const RECIPES: &str = "docs/how-to/recipes.md";
const HAVE_TESTS_OF_THEIR_OWN: [&str; 4] = [
    RECIPES,
    "docs/how-to/row-level-security.md",
    "docs/how-to/look-up-an-event.md",
    "docs/how-to/use-an-orm.md",
];

fn read(page: &str) -> String {
    std::fs::read_to_string(project_file(page)).unwrap()
}

fn pages() -> Vec<String> {
    let mut pages = Vec::from(
        ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "examples/shop/README.md"]
            .map(String::from),
    );
    for folder in ["docs", "docs/concepts", "docs/how-to", "docs/reference"] {
        let names =
            project_file(folder).read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        pages.extend(
            names
                .map(|name| format!("{folder}/{}", name.display()))
                .filter(|page| page.ends_with(".md")),
        );
    }
    pages.sort();
    pages
}

/// The code blocks of one language on a page.
pub fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = read(page);
    let opening = format!("```{language}\n");
    text.split(&opening).skip(1).map(|rest| rest.split("```").next().unwrap().into()).collect()
}

/// Runs the recipes under the roles that they name, beside a server that has no more than its own level.
async fn with_recipes(settings: &str) -> App {
    let database = Database::migrated("").await;
    let [server, operator, shop] = [
        database.role("server").await,
        database.role("operator").await,
        database.role("app").await,
    ];
    database.sql(&format!("CREATE SCHEMA shop AUTHORIZATION {shop}")).await;
    let host = database.url.split_once('@').unwrap().1;
    database.configure(&format!("database.url = 'postgres://{server}:p@{host}'\n{settings}"));
    let app = App { server: database.replica(&["--no-migrate"]).await, database };
    let roles = [
        ("-- As your application", &shop),
        ("-- As the server", &server),
        ("-- As an operator", &operator),
    ];
    for sql in blocks(RECIPES, "sql") {
        let (_, role) = roles
            .iter()
            .find(|(opening, _)| sql.starts_with(opening))
            .expect("each block names its role");
        app.sql(&format!("SET LOCAL ROLE {role}; {}", sql.replace("tallyhook_server", &server)))
            .await;
    }
    app.sql(&format!("CREATE TABLE roles AS SELECT '{operator}' AS operator")).await;
    app
}

/// Applies the events as live ones, and waits for the handlers.
async fn apply_live(app: &App, events: &[&Value]) {
    for event in events {
        app.apply(&[&with((*event).clone(), json!({"livemode": true}))]).await;
    }
    app.settle().await;
}

#[tokio::test]
async fn all_the_sql_and_settings_in_the_docs_run() {
    let app = with_recipes("").await;
    app.apply(&[&signup(1), &subscription_is("e2", 0, "active"), &json!("unreadable")]).await;
    let mut ran = 0;
    for page in pages() {
        for sql in
            blocks(&page, "sql").iter().filter(|_| !HAVE_TESTS_OF_THEIR_OWN.contains(&&*page))
        {
            app.sql(sql).await;
            ran += 1;
        }
        for settings in blocks(&page, "toml") {
            app.configure(&settings);
            app.run(&["status"]).await.success();
        }
    }
    assert!(ran > 10);
}

#[tokio::test]
async fn each_alert_has_a_prometheus_rule_and_a_section_in_the_runbook() {
    let [rules, runbook] = ["config/alerts.yml", "docs/how-to/runbook.md"]
        .map(|file| std::fs::read_to_string(project_file(file)).unwrap());
    let (mut headings, mut names) = (Vec::new(), Vec::new());
    for rule in rules.split("- alert: ").skip(1) {
        let title = rule.lines().next().unwrap();
        let name = rule
            .split_once("tallyhook_alert{name=\"")
            .map(|(_, rest)| rest.split('"').next().unwrap());
        headings.push(name.map_or(title.into(), |name| format!("{name} ({title})")));
        names.extend(name);
    }
    assert!(headings.iter().eq(runbook.lines().filter_map(|line| line.strip_prefix("## "))));
    names.sort_unstable();
    Database::migrated("")
        .await
        .check("SELECT name FROM alert_thresholds ORDER BY name COLLATE \"C\"", &names.join("\n"))
        .await;
}

#[tokio::test]
async fn the_fulfilment_recipe_keeps_stock_right_at_stripe_and_paypal() {
    let paypal = Endpoint::open(Processor::named("paypal")).unwrap();
    let app = with_recipes(
        &(paypal.settings("paypal") + "sources.stripe.since = '2025-01-01T00:00:00Z'"),
    )
    .await;
    let handler = &blocks(RECIPES, "sql")[1];
    assert!(handler[handler.find("CREATE FUNCTION").unwrap()..].lines().count() <= 15);
    app.sql("INSERT INTO shop.stock VALUES ('mug', 20);
        INSERT INTO shop.orders (id, sku, units, total) SELECT unnest('{ada0,ada1,ada2,ada3,ada5,pp1}'::text[]), 'mug', 2, 1000").await;
    let hear = async |number, events: &[Value], units: &str| {
        for event in renamed(number, events) {
            app.apply(&[&live(event)]).await;
            app.until("SELECT (SELECT count(*) FROM notices) + (SELECT count(*) FROM announcements) + count(*) FROM waiting_messages", "0").await;
        }
        assert_eq!(
            app.sql("SELECT units FROM shop.stock").await,
            units,
            "{}",
            app.sql("TABLE shop_orders").await
        );
    };
    let paid = [adas_order(json!({})), order_charge()];
    hear(0, &paid, "18").await;
    hear(0, &[order_refund(1, 300)], "18").await;
    hear(0, &[order_refund(2, 700)], "20").await;
    hear(1, &[order_refund(1, 1000), adas_order(json!({})), order_charge()], "20").await;
    // Too little, the wrong currency, no such order, and test money.
    hear(2, &[adas_order(json!({"amount_total": 50}))], "20").await;
    hear(3, &[adas_order(json!({"currency": "jpy"}))], "20").await;
    hear(4, &paid[..1], "20").await;
    app.apply(&[&renamed(5, &paid)[0]]).await;
    app.settle().await;
    app.check(
        "SELECT substring(last_error FROM 'ada.') FROM dead_letters ORDER BY 1",
        "ada2\nada3\nada4",
    )
    .await;

    // Money that has gone back pays for nothing.
    let fifty = adas_order(json!({"id": "cs_2", "payment_intent": "pi_2", "amount_total": 50}));
    hear(0, &[fifty], "20").await;
    app.check("SELECT count(*) FROM dead_letters WHERE last_error LIKE '%ada0%'", "1").await;

    // Only a test source takes what PayPal's stand-in signs.
    app.sql("SELECT set_policy(test_mode => true)").await;
    for (status, units) in [("PENDING", "20"), ("COMPLETED", "18"), ("REFUNDED", "20")] {
        let time = chrono::Utc::now();
        let capture = json!({
            "id": "C1", "status": status, "invoice_id": "pp1", "amount": {"value": "10.00", "currency_code": "USD"}, "update_time": time,
            "supplementary_data": {"related_ids": {"order_id": "O1"}},
        });
        let (name, resource) = match status {
            "REFUNDED" => (
                "refund",
                json!({"id": "R1", "status": "COMPLETED", "amount": capture["amount"], "links": [{"rel": "up", "href": "https://api.paypal.com/v2/payments/captures/C1"}]}),
            ),
            _ => ("capture", capture),
        };
        let body = json!({"id": status, "event_type": format!("PAYMENT.CAPTURE.{status}"), "resource_type": name, "create_time": time, "resource": resource});
        Sender::to(app.server.public, "paypal")
            .unwrap()
            .send(&*paypal.scheme, body.to_string().into())
            .await;
        app.settle().await;
        assert_eq!(
            app.sql("SELECT units FROM shop.stock").await,
            units,
            "{status}: {}",
            app.sql("TABLE shop_orders").await
        );
    }

    app.sql("SELECT set_policy(test_mode => false)").await;
    app.sql("INSERT INTO shop.orders (id, sku, units, total) VALUES ('ada4', 'mug', 3, 1000)")
        .await;
    let (rerun, operator) = (blocks(RECIPES, "sql").pop().unwrap(), app.sql("TABLE roles").await);
    app.sql(&format!("SET LOCAL ROLE {operator}; {rerun}")).await;
    app.settle().await;
    app.check("SELECT units FROM shop.stock", "17").await;
    app.check("SELECT DISTINCT actor FROM audit_log WHERE action = 'rerun'", &operator).await;
}

#[tokio::test]
async fn only_a_new_subscriber_is_welcomed_and_only_once() {
    let app = with_recipes("sources.stripe.since = '2025-01-01T00:00:00Z'").await;
    let old = with(
        subscription("sub_old", "active"),
        json!({"customer": "cus_old", "created": 1_600_000_000}),
    );
    apply_live(
        &app,
        &[
            &event("e0", "customer.subscription.updated", 0, old),
            &subscription_is("e1", 1, "active"),
            &subscription_is("e2", 2, "past_due"),
            &subscription_is("e3", 3, "active"),
        ],
    )
    .await;
    app.check("SELECT customer_id, template FROM shop.mail", "cus_1|welcome").await;
}

#[tokio::test]
async fn dunning_stops_at_the_payment_though_a_failure_arrives_later() {
    let app = with_recipes("").await;
    let attempt = |count, name: &str, status| {
        let invoice = json!({"object": "invoice", "id": "in_1", "customer": "cus_1", "status": status, "attempt_count": count, "billing_reason": "subscription_cycle"});
        event(&format!("e{count}"), &format!("invoice.{name}"), count, invoice)
    };
    let mut sign_up = with(attempt(1, "payment_failed", "open"), json!({"id": "declined"}));
    sign_up["data"]["object"] = with(
        sign_up["data"]["object"].take(),
        json!({"id": "in_0", "billing_reason": "subscription_create"}),
    );
    apply_live(&app, &[&sign_up, &attempt(1, "payment_failed", "open")]).await;
    app.check("SELECT template, about FROM shop.mail", "reminder|in_1").await;
    apply_live(&app, &[&attempt(3, "paid", "paid"), &attempt(2, "payment_failed", "open")]).await;
    app.check("TABLE shop.mail", "").await;
}

#[tokio::test]
async fn the_relay_and_the_waiting_page_work_as_written() {
    let legacy = Receiver::start(Reply::OK).await;
    let app = App::start(
        &blocks(RECIPES, "toml")[0].replace("https://app.internal/stripe/webhook", &legacy.url),
    )
    .await;
    let paid = event("e1", "checkout.session.completed", 0, paid_checkout("cs_1", "order-1"));
    app.send(&paid).await;
    let request = blocks(RECIPES, "http").remove(0);
    assert_eq!(
        parse(&app.admin(request.split_whitespace().nth(1).unwrap()).await.1)["result"],
        "reached"
    );
    assert_eq!(legacy.await_count(1).await[0].body, paid.to_string());
}

#[tokio::test]
async fn cutting_over_in_the_manuals_order_announces_no_old_invoice() {
    let steps = read("docs/how-to/go-live.md");
    assert!(
        steps.find("tallyhook backfill").unwrap()
            < steps.find("## 5. Point the processor").unwrap()
    );

    let (app, api) = App::with_api("sources.stripe.since = '2026-01-01T00:00:00Z'\n").await;
    app.witness("became.invoice.paid").await;
    let old = json!({"object": "invoice", "id": "in_old", "customer": "cus_1", "status": "paid", "created": EPOCH - 90 * DAY, "livemode": false});
    put(&api, "", "invoices", old.clone());
    app.run(&["backfill"]).await.success();
    app.drain().await;
    let edited = with(old, json!({"metadata": {"note": "edited after the cut-over"}}));
    app.apply(&[&event("e1", "invoice.updated", now() + 60 - EPOCH, edited)]).await;
    app.check("SELECT (SELECT count(*) FROM seen), metadata ? 'note' FROM invoices", "0|t").await;
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        heading
            .trim_start_matches(['#', ' '])
            .to_lowercase()
            .replace(' ', "-")
            .replace(|one: char| !one.is_alphanumeric() && !"-_".contains(one), "")
    };
    let mut broken = Vec::new();
    for page in pages() {
        for link in read(&page)
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap())
            .filter(|link| !link.starts_with("http"))
        {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                project_file(&page)
            } else {
                project_file(&page).with_file_name(file)
            };
            let has_heading = || {
                std::fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            broken.extend(
                (!target.exists() || !wanted.is_empty() && !has_heading())
                    .then(|| format!("{page}: {link}")),
            );
        }
    }
    assert_eq!(broken, [""; 0]);
}

/// `REWRITE_DOCS=1` writes what differs.
fn assert_page_ends_with(page: &str, heading: &str, expected: &str) {
    let text = read(page);
    let (introduction, found) = text.split_at(text.find(heading).unwrap());
    if std::env::var_os("REWRITE_DOCS").is_some() {
        return std::fs::write(project_file(page), format!("{introduction}{expected}")).unwrap();
    }
    assert_same_lines(found, expected);
}

#[tokio::test]
async fn the_reference_lists_every_public_sql_name() {
    let listing = Database::migrated("").await.sql(include_str!("sql_reference.sql")).await;
    assert_page_ends_with("docs/reference/sql.md", "## Functions", &(listing + "\n"));
}

#[test]
fn the_reference_lists_every_kind_status_and_message() {
    let quoted = |words: &str| {
        Vec::from_iter(words.split_whitespace().map(|word| format!("`{word}`"))).join(", ")
    };
    let mut sections = Vec::new();
    for (name, guide) in PROVIDERS
        .iter()
        .map(|(name, provider)| (name, provider.guide()))
        .filter(|(_, guide)| !guide.statuses.is_empty())
    {
        let row = |kind: &str| {
            let statuses =
                Vec::from_iter(guide.statuses_of(kind).map(|(status, _)| status)).join(" ");
            format!(
                "- `{kind}`{}{}\n",
                if statuses.is_empty() { "" } else { ": " },
                quoted(&statuses)
            )
        };
        sections.push(format!(
            "## {name}\n\n{}",
            String::from_iter(guide.kinds().into_iter().map(row))
        ));
    }
    assert_page_ends_with("docs/reference/kinds.md", "## stripe", &sections.join("\n"));
    ANNOUNCEMENTS
        .iter()
        .for_each(|name| assert_has(&read("docs/reference/messages.md"), &format!("`{name}`")));
}
