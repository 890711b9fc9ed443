//! The console, through HTTP. `outside` drives it with a browser.

use crate::support::*;

pub const MARKUP: &str = "<img src=x onerror=alert(1)>";

/// One customer whose name is markup, and two dead letters whose type and error are.
pub async fn app_with_markup() -> App {
    let app = App::start("admin.read_token = 'reader'").await;
    app.handler("picky", "odd.*", &format!("RAISE '{MARKUP}'")).await;
    let customer =
        json!({"object": "customer", "id": "cus_1", "name": MARKUP, "email": "A@example.com"});
    let odd = |id| event(id, &format!("odd.{MARKUP}"), 1, customer.clone());
    let paid = event("e2", "charge.succeeded", 0, charge(json!({})));
    app.apply(&[
        &event("e1", "customer.created", 0, customer.clone()),
        &paid,
        &odd("e3"),
        &odd("e4"),
    ])
    .await;
    app.handler("picky", "odd.*", "NULL").await;
    app
}

#[tokio::test]
async fn every_page_needs_a_token_escapes_text_and_shows_sql_that_runs() {
    let app = app_with_markup().await;
    let group = format!(
        "/dead-letters?error={}",
        app.sql("SELECT DISTINCT md5(last_error) FROM dead_letters").await
    );
    for (path, shows) in [
        ("/", "has dead letters"),
        ("/events", "charge.succeeded"),
        ("/events?q=cus_1&status=dead&type=odd", "&lt;img"),
        ("/events?q=it's%20$1%00", "No event matches"),
        ("/events/3", "&lt;img"),
        ("/dead-letters", "2 with this error"),
        (&group, ">e4<"),
        ("/objects?q=a@EXAMPLE.com", "cus_1"),
        ("/object?source=stripe&id=cus_1", "1000 usd"),
        ("/object?source=stripe&id=nobody", "No state is stored"),
        ("/dead-letters/review?action=resolve&all=1", "Resolve 2 dead letters?"),
    ] {
        let (status, page) = get(app.server.admin, path).await;
        assert!(status == 401 && !page.contains(shows), "{path}");
        let (status, page) = app.admin(path).await;
        assert_eq!(status, 200, "{path}: {page}");
        assert_has(&page, shows);
        assert!(!page.contains("<img"), "{path}");

        let queries: Vec<_> = page
            .split("SQL</summary><pre>")
            .skip(1)
            .filter_map(|rest| rest.split("</pre>").next())
            .collect();
        assert!(!queries.is_empty(), "{path}");
        let entities = [("&#x27;", "'"), ("&gt;", ">"), ("&lt;", "<"), ("&#x2f;", "/")];
        for query in queries {
            app.sql(
                &entities
                    .iter()
                    .fold(query.to_owned(), |sql, (entity, text)| sql.replace(entity, text)),
            )
            .await;
        }
    }
    assert_eq!(app.admin("/events/99").await.0, 404);
}

#[tokio::test]
async fn only_the_admin_token_acts_and_only_through_our_own_forms() {
    let app = app_with_markup().await;
    let post = |path: &str, form: &str| {
        let request = http().post(format!("http://{}{path}", app.server.admin));
        request.header("content-type", "application/x-www-form-urlencoded").body(form.to_owned())
    };
    assert_eq!(answer(post("/sign-in", "token=guess")).await.0, 401);
    let signed_in =
        post("/sign-in", &format!("token={TOKEN}&next=//example.com")).send().await.unwrap();
    assert_eq!(signed_in.headers()["location"], "/");
    let cookie = signed_in.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap();
    assert!(!cookie.contains(TOKEN));

    let replay = || post("/dead-letters/close", "action=replay&all=1&up_to=1&note=fixed");
    assert_eq!(answer(replay()).await.0, 401);
    assert_eq!(answer(replay().bearer_auth("reader")).await.0, 403);
    assert_eq!(answer(replay().header("cookie", cookie)).await.0, 403);
    assert_eq!(app.admin("/dead-letters/close?action=replay&all=1").await.0, 405);
    assert_eq!(answer(replay().bearer_auth(TOKEN)).await.0, 303);
    app.check(
        "SELECT actor, event_id, note FROM audit_log WHERE action = 'replay'",
        "postgres via console|e3|fixed",
    )
    .await;
}

#[tokio::test]
async fn empty_pages_say_what_to_do_next() {
    let app = App::start("").await;
    for (path, advice) in [
        ("/", "tallyhook send"),
        ("/events", "tallyhook send"),
        ("/objects", "tallyhook backfill"),
        ("/dead-letters", "pending ones"),
    ] {
        assert_has(&app.admin(path).await.1, advice);
    }
}

#[tokio::test]
async fn many_sources_come_in_pages_with_the_failing_ones_first() {
    let app = App::start("").await;
    app.sql(
        "INSERT INTO sources SELECT 'shop_' || n, 'stripe', now() FROM generate_series(100, 599) n",
    )
    .await;
    app.apply(&[&json!("unreadable")]).await;
    let page = async |path: &str| {
        let request = http().get(format!("http://{}{path}", app.server.admin)).bearer_auth(TOKEN);
        request.send().await.unwrap().text().await.unwrap()
    };
    let first = page("/").await;
    for part in ["<h2>stripe</h2>", "<h2>shop_110</h2>", "Sources 1 to 12 of 501", "skip=12"] {
        assert_has(&first, part);
    }
    assert!(!first.contains("<h2>shop_111</h2>"));
    assert_has(&page("/?skip=492").await, "<h2>shop_599</h2>");
}
