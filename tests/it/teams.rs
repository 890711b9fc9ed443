//! Teams, their seats and their members' messages.

use crate::support::*;

const WHO: &str = "SELECT string_agg(who, ' ' ORDER BY who) FROM unnest('{ada,bob,cy,di}'::text[]) who WHERE can(who, 'sso')";

fn with_seats(second: i64, status: &str, quantity: i64) -> Value {
    let item = json!({"id": "si_1", "price": {"id": "price_1", "product": "prod_1"}, "quantity": quantity});
    adas(second, status, json!({"items": {"data": [item]}}))
}

/// `ada` is the team.
async fn team(per_seat: bool) -> App {
    let app = shop("").await;
    app.sql(&format!(r#"SELECT define_plan('pro', '{{prod_1}}', '{{sso}}', per_seat => {per_seat}, limits => '{{"projects": 50}}', allowance => '{{"tokens": {{"each": 100}}}}')"#)).await;
    app.witness("tallyhook.access.granted, tallyhook.access.revoked").await;
    app.sql("SELECT add_member('ada', who) FROM unnest('{di,cy,bob,di}'::text[]) who").await;
    app
}

async fn news(app: &App) -> String {
    let news = app.news("plan").await;
    let mut lines = Vec::from_iter(news.lines());
    lines.sort();
    lines.join(" ").replace("access.", "").replace("|pro", "")
}

#[tokio::test]
async fn members_have_the_teams_features_and_limits_but_not_its_credits() {
    let app = team(false).await;
    app.check("SELECT bool_or(seated) FROM members", "f").await;
    app.apply(&[&with_seats(0, "active", 1)]).await;
    app.check(WHO, "ada bob cy di").await;
    app.check("SELECT limit_of('bob', 'projects'), credits('bob', 'tokens'), credits('ada', 'tokens'), bool_and(seated) FROM members", "50|0|100|t").await;
    app.check("SELECT user_id, plan FROM access('bob')", "ada|pro").await;
    assert_eq!(news(&app).await, "granted|ada granted|bob granted|cy granted|di");
    app.sql("SELECT give_plan('cy', 'pro')").await;
    app.apply(&[&with_seats(1, "canceled", 1)]).await;
    assert_eq!(news(&app).await, "revoked|ada revoked|bob revoked|di");
}

#[tokio::test]
async fn seats_go_in_order_of_joining() {
    let app = team(true).await;
    app.apply(&[&with_seats(0, "active", 2)]).await;
    app.check(WHO, "ada cy di").await;
    app.check(
        "SELECT user_id, seated, limit_of(user_id, 'projects') FROM members ORDER BY place",
        "di|t|50\ncy|t|50\nbob|f|0",
    )
    .await;
    assert_eq!(news(&app).await, "granted|ada granted|cy granted|di");
    app.sql("SELECT remove_member('ada', 'di')").await;
    assert_eq!(news(&app).await, "granted|bob revoked|di");
    app.apply(&[&with_seats(1, "active", 1)]).await;
    app.check(WHO, "ada cy").await;
    assert_eq!(news(&app).await, "revoked|bob");
}

#[tokio::test]
async fn teams_do_not_nest_even_in_a_race() {
    let app = team(false).await;
    for (call, error) in [
        ("add_member('other', 'ada')", "ada is a team"),
        ("add_member('bob', 'eve')", "bob is a member"),
        ("add_member('eve', 'eve')", "its own member"),
        ("add_member(NULL, 'eve')", "team_id must not be"),
        ("remove_member('ada', 'eve')", "is not a member"),
    ] {
        assert_has(&app.try_sql(&format!("SELECT {call}")).await.unwrap_err(), error);
    }
    let mut late = app
        .hold("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM members")
        .await;
    app.sql("SELECT add_member('a', 'b')").await;
    let raced = sqlx::raw_sql("SELECT add_member('b', 'c')").execute(&mut *late).await;
    assert_has(&raced.unwrap_err().to_string(), "could not serialize");
}

#[tokio::test]
async fn a_large_teams_last_member_is_answered_from_few_rows() {
    let app = team(true).await;
    app.apply(&[&with_seats(0, "active", 2003)]).await;
    app.sql("SELECT add_member('ada', n::text) FROM generate_series(1, 2001) n").await;
    app.check("SELECT can('2000', 'sso'), can('2001', 'sso')", "t|f").await;
    assert!(app.rows_read("SELECT can('2000', 'sso')").await < 50);
    app.settle().await;
    app.check("SELECT count(*) FROM seen", "2004").await;
}
