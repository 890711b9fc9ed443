//! Apple, as its own sources describe it.

use tokio::process::Command;

use crate::support::stores::*;
use crate::support::*;

const MONEY: &str =
    "SELECT kind, sum(amount) FROM ledger GROUP BY 1 HAVING sum(amount) <> 0 ORDER BY 1";

fn usual() -> Value {
    json!({})
}

#[tokio::test]
async fn a_trial_converts_and_grace_is_the_stores_and_not_the_policys() {
    let trial = apple_month(
        100,
        -61.0,
        json!({"offerDiscountType": "FREE_TRIAL", "price": 0, "expiresDate": millis(1.0)}),
    );
    let (paid, recovered) = (apple_month(101, -32.0, usual()), apple_month(102, -0.5, usual()));
    let story = [
        (apple("SUBSCRIBED", -61.0, 1, &trial, usual()), "pro trial"),
        // Its time has run out, though no event has said so.
        (apple("DID_RENEW", -32.0, 1, &paid, usual()), ""),
        (
            apple(
                "DID_FAIL_TO_RENEW",
                -2.0,
                4,
                &paid,
                json!({"gracePeriodExpiresDate": millis(14.0)}),
            ),
            "pro grace 14",
        ),
        (
            apple(
                "GRACE_PERIOD_EXPIRED",
                -1.0,
                3,
                &paid,
                json!({"gracePeriodExpiresDate": millis(14.0)}),
            ),
            "",
        ),
        (apple("DID_RENEW", -0.5, 1, &recovered, usual()), "pro active"),
        (
            apple("DID_CHANGE_RENEWAL_STATUS", -0.1, 1, &recovered, json!({"autoRenewStatus": 0})),
            "pro leaving 29",
        ),
    ];
    let costs =
        "SELECT sum(gross), count(fee), count(tax), credits('ada', 'tokens') FROM balance_entries";
    Stores::play(&story, costs, "1998|0|0|100").await;
}

#[tokio::test]
async fn an_upgrade_is_at_once_and_a_downgrade_waits_for_its_period_though_it_is_billed_early() {
    let (pro, max) = (
        apple_month(100, -35.0, json!({"expiresDate": millis(5.0)})),
        apple_month(101, -29.3, json!({"productId": "ios.max"})),
    );
    let story = [
        (apple("SUBSCRIBED", -35.0, 1, &pro, usual()), "pro active"),
        (apple("DID_CHANGE_RENEWAL_PREF", -29.3, 1, &max, usual()), "max active"),
        (
            apple(
                "DID_CHANGE_RENEWAL_PREF",
                -9.0,
                1,
                &max,
                json!({"autoRenewProductId": "ios.pro"}),
            ),
            "max active",
        ),
        (
            apple("DID_RENEW", -0.1, 1, &apple_month(102, 0.7, usual()), usual()),
            "max leaving 1, pro active",
        ),
    ];
    Stores::play(&story, "SELECT can('ada', 'max', now() + '1 day'), can('ada', 'pro', now() + '1 day'), credits('ada', 'tokens')", "f|t|100").await;
}

#[tokio::test]
async fn only_the_refund_of_the_running_period_ends_it_and_a_reversal_restores_it() {
    let (old, new) = (apple_month(100, -40.0, usual()), apple_month(101, -10.0, usual()));
    let refunded = |info: &Value, day, share: Value| {
        with(info.clone(), json!({"revocationDate": millis(day), "revocationPercentage": share}))
    };
    let story = [
        (apple("DID_RENEW", -10.0, 1, &new, usual()), "pro active"),
        (
            apple(
                "REFUND",
                -5.0,
                1,
                &refunded(&old, -5.0, json!(25_000)),
                json!({"renewalDate": new["expiresDate"]}),
            ),
            "pro active",
        ),
        (apple("REFUND", -4.0, 5, &refunded(&new, -4.0, json!(null)), usual()), ""),
        (apple("REFUND_REVERSED", -3.0, 1, &new, usual()), "pro active"),
    ];
    Stores::play(&story, MONEY, "payment|1998\nrefund|-250").await;
}

#[tokio::test]
async fn consumables_passes_and_a_familys_share_follow_their_refunds() {
    let pack = apple_purchase(
        200,
        "ios.pack",
        json!({"quantity": 4, "price": 800_000, "currency": "JPY"}),
    );
    let shared = apple_purchase(300, "ios.life", json!({"inAppOwnershipType": "FAMILY_SHARED"}));
    let revoked = |info: &Value, more| {
        with(with(info.clone(), json!({"revocationDate": millis(-1.0)})), more)
    };
    let story = [
        (apple("ONE_TIME_CHARGE", -2.0, 0, &shared, usual()), "life owned"),
        (apple("REVOKE", -1.0, 0, &revoked(&shared, usual()), usual()), ""),
        (apple("ONE_TIME_CHARGE", -2.0, 0, &pack, usual()), "pack owned"),
        (
            apple(
                "REFUND",
                -1.0,
                0,
                &revoked(&pack, json!({"revocationPercentage": 75_000})),
                usual(),
            ),
            "pack owned",
        ),
        (
            apple(
                "ONE_TIME_CHARGE",
                -2.0,
                0,
                &apple_purchase(400, "ios.pass", json!({"price": 0})),
                usual(),
            ),
            "pack owned, pass owned 28",
        ),
    ];
    Stores::play(
        &story,
        &format!("SELECT *, credits('ada', 'gems') FROM ({MONEY}) money"),
        "payment|800|100\nrefund|-600|100",
    )
    .await;
}

#[tokio::test]
async fn the_latest_token_names_the_user_even_one_that_was_made_in_a_call_that_was_rolled_back() {
    let stores = Stores::start().await;
    let token = stores.sql("BEGIN; SELECT account_token('ada'); ROLLBACK").await;
    let uuid = "0b1c2d3e-0000-4000-8000-00000000abcd";
    let months = [(100, json!(uuid)), (101, json!(token.to_uppercase())), (102, json!(null))].map(
        |(id, token)| {
            (
                f64::from(id) - 103.0,
                apple_month(id, f64::from(id) - 103.0, json!({"appAccountToken": token})),
            )
        },
    );
    let [first, second, third] =
        months.map(|(day, info)| apple("DID_RENEW", day, 1, &info, usual()));
    stores.hear(&[&third, &first]).await;
    stores
        .check(
            &format!("SELECT can('{uuid}', 'pro'), account_token('{uuid}')"),
            &format!("t|{uuid}"),
        )
        .await;
    stores.hear(&[&second]).await;
    assert_eq!(
        call(&stores.server, "POST ada/account_token", usual()).await,
        (200, json!({"token": token}))
    );
    stores.run(&["rebuild"]).await.success();
    stores.check(&format!("SELECT can('{uuid}', 'pro'), can('ada', 'pro')"), "f|t").await;

    stores.sql("SELECT erase('apple', 'ada')").await;
    stores.check("SELECT can('ada', 'pro'), count(*), (SELECT count(payload) FROM events) FROM account_tokens", "f|0|0").await;
    stores.sql("SELECT link_user('ada', 'apple', '100')").await;
    assert_eq!(stores.held("ada").await, "pro active");
    stores.sql("SELECT erase('apple', 'ada')").await;
    assert_eq!(stores.held("ada").await, "");
}

#[tokio::test]
async fn what_is_not_known_is_stored_and_an_unknown_status_is_uncertain() {
    let (stores, month) = (Stores::start().await, apple_month(100, -2.0, usual()));
    let ids = json!({"bundleId": "com.example.app", "environment": "Sandbox"});
    let bare = |name: &str, holder: &str| json!({"notificationType": name, "notificationUUID": name, "signedDate": millis(0.0), holder: ids});
    stores
        .hear(&[
            &bare("TEST", "data"),
            &bare("RENEWAL_EXTENSION", "summary"),
            &bare("RESCIND_CONSENT", "appData"),
        ])
        .await;
    stores
        .hear(&[
            &apple("NOT_INVENTED_YET", -2.0, 1, &month, usual()),
            &apple("DID_RENEW", -1.0, 6, &month, usual()),
        ])
        .await;
    stores.check("SELECT state, uncertain FROM access('ada')", "active|t").await;
}

#[tokio::test]
async fn a_sweep_waits_until_the_time_in_apples_retry_after() {
    let api = FakeApi::start(Processor::named("apple")).unwrap();
    let seller = Seller::start(Processor::named("apple"), &api_settings("apple", &api)).await;
    seller.until("SELECT count(last_reconciled_at) FROM health", "1").await;
    // As seconds, it would be waited for as long as is allowed.
    let mut once = Some(Twist::Refuse(429, &[("retry-after", "1700000000000")]));
    api.twist(move |_| once.take());
    tokio::time::timeout(Duration::from_secs(80), seller.reconcile()).await.unwrap();
}

#[tokio::test]
async fn settings_that_would_let_anything_in_or_cannot_work_are_refused_by_name() {
    let (database, root) =
        (Database::migrated("").await, &Processor::named("apple").options()["root_certificate"]);
    for (settings, complaint) in [
        ("app_id = 1".into(), "`bundle_id` is missing"),
        ("bundle_id = 'a'".into(), "`app_id` must be"),
        ("bundle_id = 'a', app_id = 1, secrets = 's'".into(), "cannot honour `secrets`"),
        (
            format!("bundle_id = 'a', app_id = 1, root_certificate = {root:?}"),
            "needs `livemode = false`",
        ),
        (
            "bundle_id = 'a', livemode = false, root_certificate = '/no/file'".into(),
            "neither PEM text nor a file",
        ),
        ("bundle_id = 'a', app_id = 1, api_key = 'MIGsecret'".into(), ".p8 file"),
        (
            format!("bundle_id = 'a', app_id = 1, key_id = 'k', api_key = {root:?}"),
            "`issuer_id` is missing",
        ),
    ] {
        database.configure(&format!("sources.apple = {{ provider = 'apple', {settings} }}"));
        let said = database.run(&["check"]).await.failure();
        assert!(said.contains(complaint) && !said.contains("MIG"), "{said}");
    }
}

#[tokio::test]
#[ignore = "needs Apple's library in target/venv"]
async fn apples_own_library_accepts_and_refuses_the_same_requests() {
    let (root, folder) =
        (&Processor::named("apple").options()["root_certificate"], tempfile::tempdir().unwrap());
    let (seller, notification) = (
        Seller::start(Processor::named("apple"), "").await,
        apple("SUBSCRIBED", -1.0, 1, &apple_month(100, -1.0, usual()), usual()),
    );
    let ours = seller.endpoint.scheme.sign("", notification.to_string().into(), 0).unwrap().body;
    std::fs::write(folder.path().join("root.pem"), root).unwrap();
    std::fs::write(folder.path().join("ours.json"), ours).unwrap();
    let mut python = Command::new(project_file("target/venv/bin/python"));
    let cases = parse(
        &Ran::of(python.arg(project_file("tests/outside/apple_cases.py")).current_dir(&folder))
            .await
            .success(),
    );
    let (cases, mut accepted) = (cases.as_array().unwrap(), 0);
    for case in cases {
        let answer = seller
            .sender()
            .post(Signed { headers: Vec::new(), body: case["body"].as_str().unwrap().into() })
            .await;
        assert_eq!(
            answer.status,
            if case["is_accepted"] == true { 200 } else { 400 },
            "{}: {}",
            case["name"],
            answer.text
        );
        accepted += usize::from(answer.status == 200);
    }
    assert!(accepted >= 6 && cases.len() > accepted + 40, "{accepted} of {}", cases.len());
    seller.check("SELECT count(*) FROM events", &accepted.to_string()).await;
}
