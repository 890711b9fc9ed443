//! Our API against its own description, and our requests against the vendors' libraries.

use tokio::process::Command;

use crate::checkout::open;
use crate::support::*;

#[tokio::test]
#[ignore = "needs schemathesis in target/venv"]
async fn the_api_agrees_with_its_openapi_description() {
    let ((app, _front), folder) = (open(&["stripe"]).await, tempfile::tempdir().unwrap());
    let mut schemathesis = Command::new(project_file("target/venv/bin/schemathesis"));
    schemathesis
        .current_dir(&folder)
        .args(["run", &format!("http://{}/v1/openapi.json", app.server.admin)]);
    schemathesis.args([
        "--header",
        &format!("Authorization: Bearer {TOKEN}"),
        "--seed",
        "1",
        "--max-examples",
        "40",
        "--no-color",
    ]);
    // A description cannot say which prices, sources and keys exist.
    schemathesis.args(["--checks", "all", "--exclude-checks", "positive_data_acceptance"]);
    assert_has(&Ran::of(&mut schemathesis).await.success(), "Tested: 13");
}

/// Takes out what is empty, since the libraries send some of that.
fn essence(value: &Value) -> Value {
    let Some(fields) = value.as_object() else { return value.clone() };
    let kept = fields.iter().map(|(name, value)| match name.as_str() {
        "expires_at" => (name.clone(), json!("in an hour")),
        _ => (name.clone(), essence(value)),
    });
    Value::Object(
        kept.filter(|(_, value)| ![json!(null), json!({}), json!([])].contains(value)).collect(),
    )
}

#[tokio::test]
#[ignore = "needs Node.js, and `npm ci` in tests/outside"]
async fn each_request_for_a_checkout_is_one_that_the_vendors_own_library_makes() {
    for (provider, [price, pack]) in PRICES {
        let (app, front) = open(&[provider]).await;
        let ask = async |route: &str, body: Value| {
            let (status, answer) = call(&app.server, &format!("POST ada/{route}"), body).await;
            assert_eq!(status, 200, "{provider}: {answer}");
        };
        let order = json!({"price": price, "email": "ada@example.com", "success_url": "https://shop.example/thanks", "cancel_url": "https://shop.example/back"});
        let trial_days = ["stripe", "polar"].contains(&provider).then_some(7);
        ask("checkout", with(order.clone(), json!({"quantity": 3, "trial_days": trial_days})))
            .await;
        ask("checkout", with(order.clone(), json!({"trial_days": 0}))).await;
        if provider == "polar" {
            app.sql("SELECT link_user('ada', 'polar', 'cus_1')").await;
        }
        ask("checkout", with(order, json!({"price": pack}))).await;
        ask("portal", json!({"return_url": "https://shop.example/account"})).await;

        let mut node = Command::new("node");
        node.args(["checkouts.js", provider]).current_dir(project_file("tests/outside"));
        let theirs = parse(&Ran::of(&mut node).await.success());
        let ours = json!(front.shelf().calls);
        // Whose the key is, is asked as reconciliation asks it.
        let is_of_the_sale = |call: &&Value| {
            !["/v1/account", "/v1/stores", "/v1/organizations/"]
                .map(Value::from)
                .contains(&call["path"])
        };
        let [theirs, ours] = [theirs, ours].map(|calls| {
            let lines = calls
                .as_array()
                .unwrap()
                .iter()
                .filter(is_of_the_sale)
                .map(|call| essence(call).to_string());
            Vec::from_iter(std::collections::BTreeSet::from_iter(lines)).join("\n")
        });
        assert_same_lines(&ours, &theirs);
    }
}
