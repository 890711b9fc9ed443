//! The console's dead letters, sessions and forms.

use reqwest::RequestBuilder;

use crate::console::app_with_markup;
use crate::support::*;

fn post(app: &App, path: &str, form: &str) -> RequestBuilder {
    let request = http().post(format!("http://{}{path}", app.server.admin));
    request.header("content-type", "application/x-www-form-urlencoded").body(form.to_owned())
}

async fn header(request: RequestBuilder, name: &str) -> String {
    request.send().await.unwrap().headers()[name]
        .to_str()
        .unwrap()
        .split(';')
        .next()
        .unwrap()
        .into()
}

fn open(app: &App, path: &str, cookie: &str) -> RequestBuilder {
    http().get(format!("http://{}{path}", app.server.admin)).header("cookie", cookie)
}

/// The hidden fields of a page's last form, none of whose values needs escaping but for spaces.
fn hidden_fields(page: &str) -> String {
    let fields = page.rsplit("<form").next().unwrap().split("type=\"hidden\" name=\"").skip(1);
    let pair = |field: &str| {
        field.split("\">").next().unwrap().replace("\" value=\"", "=").replace(' ', "+")
    };
    Vec::from_iter(fields.map(pair)).join("&")
}

#[tokio::test]
async fn only_the_admin_token_acts_and_only_through_our_own_forms() {
    let app = app_with_markup().await;
    assert_eq!(answer(post(&app, "/sign-in", "token=guess")).await.0, 401);
    let sign_in = || post(&app, "/sign-in", &format!("token={TOKEN}&next=//example.com"));
    assert_eq!(header(sign_in(), "location").await, "/");
    let cookie = header(sign_in(), "set-cookie").await;
    assert!(!cookie.contains(TOKEN));

    let replay = || post(&app, "/dead-letters/close", "action=replay&all=1&up_to=1&note=fixed");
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
async fn a_form_outlives_its_session_needs_a_real_note_and_counts_once_if_sent_twice() {
    let app = app_with_markup().await;
    let sign_in = async || {
        header(post(&app, "/sign-in", &format!("token={TOKEN}&name=Ada")), "set-cookie").await
    };
    let cookie = sign_in().await;
    let form = hidden_fields(
        &answer(open(&app, "/dead-letters/review?action=resolve&all=1", &cookie)).await.1,
    );
    let close = |note: &str, cookie: &str| {
        post(&app, "/dead-letters/close", &format!("{form}&note={note}")).header("cookie", cookie)
    };
    let (status, page) = answer(close("+++", &cookie)).await;
    assert!(status == 400 && page.contains("Say why"), "{page}");

    assert_eq!(answer(post(&app, "/sign-out", &form).header("cookie", &cookie)).await.0, 303);
    let elsewhere = app.replica(&["--role", "ingest"]).await;
    assert_eq!(
        answer(http().get(format!("http://{}/", elsewhere.admin)).header("cookie", &cookie))
            .await
            .0,
        401
    );
    let (status, page) = answer(close("my+reason", &cookie)).await;
    assert!(status == 401 && page.contains("nothing was done"), "{page}");
    let (cookie, way_back) =
        (sign_in().await, unescape(&hidden_fields(&page)).replace("next=", ""));
    assert_has(&answer(open(&app, &way_back, &cookie)).await.1, "value=\"my reason\"");
    app.check("SELECT count(*) FROM dead_letters", "2").await;

    let click = || header(close("my+reason", &cookie), "location");
    let (_, last) = tokio::join!(click(), click());
    assert_has(&answer(open(&app, &last, &cookie)).await.1, "Resolved 2.");
    assert!(!answer(open(&app, &last, &cookie)).await.1.contains("Resolved"));
    app.check(
        "SELECT actor, note, count(*) FROM audit_log WHERE action = 'resolve' GROUP BY 1, 2",
        "postgres via console (Ada)|my reason|2",
    )
    .await;
}

#[tokio::test]
async fn letters_are_grouped_by_cause_and_source_and_no_group_is_hidden() {
    let app = App::start("").await;
    app.sql(
        "INSERT INTO dead_letters (source, event_id, type, handler, attempts, last_error, event_row)
         SELECT CASE WHEN n <= 2 THEN 'other' ELSE 'stripe' END, 'e' || n, 't', 'fulfil', 3,
             CASE WHEN n <= 62 THEN 'no order for cus_' || md5(n::text) || ' (SQLSTATE P0001)' ELSE 'cause ' || repeat('x', n - 62) END, n
         FROM generate_series(1, 122) n",
    )
    .await;
    let page = app.admin("/dead-letters").await.1;
    for part in [
        "Dead letters: 122",
        "60 with this error from stripe",
        "2 with this error from other",
        "Errors 1 to 50, and there are more",
    ] {
        assert_has(&text_of(&page), part);
    }
    let next = format!("/dead-letters{}", link_named(&page, "Next").unwrap());
    assert_has(&app.page_text(&next).await, "Errors 51 to 62.");
    assert_has(
        &app.page_text(&link_named(&page, "60 with this error").unwrap()).await,
        "Rows 1 to 50, and there are more",
    );

    let page = app.admin("/dead-letters?source=other").await.1;
    let review = app.admin(&link_named(&page, "Resolve 2").unwrap()).await.1;
    assert_has(&text_of(&review), "2 other handler fulfil no order for");
    answer(
        post(&app, "/dead-letters/close", &(hidden_fields(&review) + "&note=n")).bearer_auth(TOKEN),
    )
    .await;
    app.check("SELECT source, count(*) FROM dead_letters GROUP BY 1", "stripe|120").await;
}

#[tokio::test]
async fn a_replayed_delivery_that_dies_again_is_shown_as_dead() {
    let receiver = Receiver::start(Reply::With(500, &[])).await;
    let app =
        App::start(&receiver.settings("app", "on = ['customer.created'], max_attempts = 1")).await;
    app.apply(&[&signup(1)]).await;
    app.until("SELECT id FROM dead_letters", "1").await;
    app.sql("SELECT replay(1, 'hopeful')").await;
    app.until("SELECT id FROM dead_letters", "2").await;
    for (path, shows) in [
        ("/audit", "dead hopeful"),
        ("/events", "processed message dead"),
        ("/dead-letters", "in destination app"),
    ] {
        assert_has(&app.page_text(path).await, shows);
    }
}

#[tokio::test]
async fn a_correction_is_reviewed_then_made_once_and_audited_with_its_note() {
    let app = App::start("admin.read_token = 'reader'").await;
    app.sql("SELECT define_plan('pro', '{prod_1}'), define_plan('beta', '{}'), set_policy(test_mode => true)").await;
    let customer =
        json!({"object": "customer", "id": "cus_1", "name": "Ada", "email": "ada@example.com"});
    app.apply(&[
        &subscription_is("e1", 0, "active"),
        &event("e2", "customer.created", 0, customer),
    ])
    .await;
    app.until("SELECT id FROM unclaimed", "sub_1").await;
    assert_has(&app.page_text("/plans").await, "sub_1 stripe Ada ada@example.com pro");

    let state = "SELECT can('7', 'pro'), can('7', 'beta', '2100-01-01 23:59Z'), can('7', 'beta', '2100-01-02Z'), credits('7', 'tokens')";
    for (fields, after) in [
        ("action=link_user&source=stripe&id=sub_1", "t|f|f|0"),
        ("action=give_plan&plan=beta&until=2100-01-01", "t|t|f|0"),
        ("action=give_credits&name=tokens&amount=50", "t|t|f|50"),
        ("action=take_plan&plan=beta", "t|f|f|50"),
    ] {
        let before = app.sql(state).await;
        let (status, review) =
            app.admin(&format!("/correct?{fields}&user_id=7&note=by+phone")).await;
        assert_eq!((status, app.sql(state).await), (200, before), "{review}");
        let confirm = || post(&app, "/correct/confirm", &hidden_fields(&review));
        assert_eq!(
            (answer(confirm()).await.0, answer(confirm().bearer_auth("reader")).await.0),
            (401, 403)
        );
        header(confirm().bearer_auth(TOKEN), "location").await;
        assert_has(
            &app.page_text(&header(confirm().bearer_auth(TOKEN), "location").await).await,
            "that is in the audit log",
        );
        app.check(state, after).await;
    }
    let audited = "SELECT string_agg(action, ' ' ORDER BY id) FROM audit_log WHERE (actor, note) = ('postgres via console', 'by phone')";
    app.check(audited, "link_user give_plan give_credits take_plan").await;
    assert!(!app.page_text("/audit?action=take_plan").await.contains("give_plan"));

    for (fields, complaint) in [
        ("action=give_plan&plan=beta&user_id=7&note=+", "Say why"),
        ("action=give_plan&plan=gone&user_id=7&note=x", "gone"),
        ("action=give_plan&plan=beta&user_id=&note=x", "user_id must not be"),
        ("action=give_plan&plan=beta&user_id=7&until=soon&note=x", "soon"),
        ("action=give_plan&plan=beta&user_id=7&until=2020-01-01&note=x", "has passed"),
        ("action=give_credits&name=tokens&amount=-1&user_id=7&note=x", "amount"),
        ("action=take_plan&plan=pro&user_id=7&note=x", "was not given"),
    ] {
        for (status, page) in [
            app.admin(&format!("/correct?{fields}")).await,
            answer(post(&app, "/correct/confirm", fields).bearer_auth(TOKEN)).await,
        ] {
            assert!(
                status == 400 && text_of(&page).contains(complaint) && page.contains("Review"),
                "{fields}: {page}"
            );
        }
    }
}

#[tokio::test]
async fn errors_are_grouped_by_cause_and_no_action_looks_better_than_it_went() {
    let app = App::start("").await;
    let patterns = "SELECT count(DISTINCT error_pattern(error)) FROM unnest($1::text[]) error";
    for (errors, count) in [
        ("status 404,status 503", "2"),
        ("no user ann@a.example,no user b0b@b.example", "1"),
        ("row 17,row 404", "1"),
    ] {
        app.check(&patterns.replace("$1", &format!("'{{{errors}}}'")), count).await;
    }
    app.handler(Inside, "picky", "customer.*", "RAISE 'no'").await;
    app.apply(&[&signup(1)]).await;
    let replay = async || {
        header(
            post(&app, "/dead-letters/close", "action=replay&all=1").bearer_auth(TOKEN),
            "location",
        )
        .await
    };
    replay().await;
    app.drain().await;
    app.handler(Inside, "picky", "customer.*", "NULL").await;
    replay().await;
    app.drain().await;
    app.check(
        "SELECT status_now FROM actions WHERE action = 'replay' ORDER BY id",
        "failed\nprocessed",
    )
    .await;
    assert_has(&app.page_text(&replay().await).await, "Nothing was replayed");
}

#[tokio::test]
async fn a_handler_that_fails_its_events_is_not_shown_as_healthy() {
    let app = App::start("worker.retry_base = '1h'").await;
    app.handler(Inside, "picky", "customer.*", "RAISE 'mailer down'").await;
    app.store([signup(1), signup(2)]).await;
    app.until("SELECT pending, last_error ~ 'mailer down' FROM recipient_health", "2|t").await;
    assert_has(&app.page_text("/recipients").await, "mailer down");
}
