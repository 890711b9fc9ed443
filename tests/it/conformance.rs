//! What every processor with a ledger must pass, each from a simulated account of its own.
//! `CONFORMANCE_HISTORIES` sets how many customers an account has.

use tallyhook::internal::Call;

use crate::support::*;

struct Account {
    app: App,
    second: Replica,
    endpoint: Endpoint,
    api: FakeApi,
    history: History,
    rng: fastrand::Rng,
    source: &'static str,
}

impl Account {
    /// With `has_key`, the sweeps read the API only when `reconcile` tells them to.
    async fn open(processor: Processor, has_key: bool) -> Self {
        let customers =
            std::env::var("CONFORMANCE_HISTORIES").map_or(24, |count| count.parse().unwrap());
        let (endpoint, api) =
            (Endpoint::open(processor).unwrap(), FakeApi::start(processor).unwrap());
        let (source, start) = (processor.name(), chrono::Utc::now() - Duration::from_mins(20));
        let key = if has_key { api_settings(source, &api) } else { String::new() };
        let app = App::start(&(endpoint.settings(source) + &key)).await;
        app.until("SELECT count(last_reconciled_at) FROM health", if has_key { "1" } else { "0" })
            .await;
        // A replica sweeps as it starts, so both have done so while the API is still empty.
        let swept_at = app.sql("SELECT max(last_reconciled_at) FROM health").await;
        let second = app.replica(&[]).await;
        if has_key {
            app.until(&format!("SELECT max(last_reconciled_at) > '{swept_at}' FROM health"), "t")
                .await;
        }
        audit::prepare_for(processor, &mut app.pool.acquire().await.unwrap()).await.unwrap();
        audit::prepare_orders(&mut app.pool.acquire().await.unwrap()).await.unwrap();
        let history =
            Generator { start, full_size: false, ..Generator::new(processor) }.play(0..customers);
        let rng = fastrand::Rng::with_seed(customers);
        Self { app, second, endpoint, api, history, rng, source }
    }

    /// Shuffled, to two replicas.
    async fn deliver(&mut self, mut events: Vec<Event>) {
        self.rng.shuffle(&mut events);
        let (some, rest) = events.split_at(events.len() / 2);
        let send = async |server: &Replica, events| {
            let sender = Sender::to(server.public, self.source).unwrap();
            for answer in sender.send_all(&*self.endpoint.scheme, bodies(events), 8).await {
                assert_eq!(answer.status, 200, "{}", answer.text);
            }
        };
        tokio::join!(send(&self.app.server, some), send(&self.second, rest));
        self.app.drain().await;
    }

    async fn await_fetches(&self) {
        let mut left = String::new();
        // A large account has many, so it waits as long as they get fewer.
        while left != "0" {
            let count = "SELECT (SELECT count(*) FROM fetches) + count(*) FROM events WHERE status = 'pending'";
            let before = std::mem::replace(&mut left, self.app.sql(count).await);
            until("a fetch is made", async || {
                left == "0" || before != left || self.app.sql(count).await != left
            })
            .await;
        }
    }

    /// State, money, orders and access equal the truth. Returns how many rows and grants are `uncertain`.
    async fn audit(&self) -> (usize, usize) {
        let rows = self.app.audit(self.source, &self.history).await;
        let truth = &self.history.truth;
        let access = audit::access(&truth.access, &mut self.app.pool.acquire().await.unwrap())
            .await
            .unwrap();
        assert!(access.misses.is_empty(), "{access:#?}");
        println!(
            "{}: {rows} of {} rows and {} of {} grants are uncertain",
            self.source,
            truth.rows.len(),
            access.uncertain,
            access.rows
        );
        if !truth.orders.is_empty() {
            self.app.audit_orders(&self.history).await;
        }
        let sum = |kind: &str| {
            truth.ledger.iter().filter(|((_, own), _)| own == kind).map(|(_, sum)| sum).sum::<i64>()
        };
        let expected = format!("{}|{}", sum("payment"), sum("refund"));
        let sums = |kind| {
            format!(
                "SELECT sum(gross) FILTER (WHERE {kind} = 'payment'), sum(gross) FILTER (WHERE {kind} = 'refund')"
            )
        };
        self.app
            .check(&format!("{} FROM ledger, coalesce(amount) gross", sums("kind")), &expected)
            .await;
        if self.endpoint.processor != Processor::STRIPE {
            self.app.check(&format!("{} FROM balance_entries", sums("category")), &expected).await;
        }
        (rows, access.uncertain)
    }
}

async fn only_what_is_signed_is_stored(processor: Processor) {
    let Account { app, endpoint, history, source, .. } = Account::open(processor, false).await;
    let (sender, body) =
        (Sender::to(app.server.public, source).unwrap(), history.events[0].bytes());
    let mut edited = sender::sign(&*endpoint.scheme, None, body.clone()).unwrap();
    edited.body = String::from_utf8(edited.body).unwrap().replace('0', "1").into();
    let forged = sender::sign(&*endpoint.forger().unwrap(), None, body.clone()).unwrap();
    for request in [edited, forged, Signed { headers: Vec::new(), body: body.clone() }] {
        assert_eq!(sender.post(request).await.status, 400);
    }
    app.check("SELECT count(*) FROM events", "0").await;

    // `send` needs the address at which PayPal's stand-in is served.
    drop(endpoint);
    let (file, url) = (
        tempfile::NamedTempFile::new().unwrap(),
        format!("http://{}/webhooks/{source}", app.server.public),
    );
    std::fs::write(&file, body).unwrap();
    for _ in 0..2 {
        app.run(&["send", "--source", source, "--url", &url, file.path().to_str().unwrap()])
            .await
            .success();
    }
    app.check("SELECT event_id FROM events", &history.events[0].id).await;
}

async fn duplicated_and_shuffled_events_give_the_truth(processor: Processor) {
    let mut account = Account::open(processor, false).await;
    let events = &account.history.events;
    account.deliver([&events[..], &events[..events.len() / 3]].concat()).await;
    let (rows, grants) = account.audit().await;
    let truth = &account.history.truth;
    assert!(rows * 10 < truth.rows.len() && grants * 2 <= truth.access.grants.len());
    let rebuilt = account.app.run(&["rebuild", "--dry-run"]).await;
    assert_has(&rebuilt.success(), "0 objects would change, 0 ledger entries");
    // Nor does a row lose what its events gave it, once they are gone.
    account.app.sql("SELECT drop_payloads(array_agg(id), true) FROM events WHERE id % 2 = 0").await;
    account.app.run(&["rebuild"]).await.success();
    account.audit().await;
}

/// Its lists have several pages, every ninth call is told to slow down, and its token runs out.
async fn dropped_events_are_healed(processor: Processor) {
    let mut account = Account::open(processor, true).await;
    account.api.load("", &account.history);
    let (mut calls, mut refusals) = (0, 0..4);
    account.api.twist(move |_: &Call| {
        calls += 1;
        (calls % 9 == 0 && refusals.next().is_some())
            .then_some(Twist::Refuse(429, &[("retry-after", "0")]))
    });
    let events = account.history.surviving(0.3, &mut account.rng);
    assert!(events.len() * 8 < account.history.events.len() * 7);
    account.deliver(events).await;
    account.app.run(&["check"]).await.success();
    account.app.reconcile().await;
    account.await_fetches().await;
    assert_eq!(account.audit().await.0, 0);
    assert_eq!(account.app.reconcile().await["differences"], 0);
}

/// Its lists have several pages, and what they lose here a later sweep must still find.
async fn a_wrong_key_and_wrong_replies_are_loud_and_lose_nothing(processor: Processor) {
    let mut account = Account::open(processor, true).await;
    account.api.load("", &account.history);
    let events = account.history.surviving(0.3, &mut account.rng);
    account.deliver(events).await;
    account.await_fetches().await;
    let Account { app, api, endpoint, source, .. } = &account;
    app.settle().await;
    let stored = app.sql("SELECT count(*) FROM events").await;

    let stranger = FakeApi::start(processor).unwrap();
    stranger.load(
        "",
        &Generator { full_size: false, ..Generator::new(processor) }.play(1_000_000..1_000_005),
    );
    app.configure(&(endpoint.settings(source) + &api_settings(source, &stranger)));
    assert_has(&app.run(&["backfill"]).await.failure(), "Nothing is read with it");
    app.check(
        "SELECT name FROM alerts WHERE name NOT IN ('unclaimed', 'duplicate_subscription')",
        "wrong_account",
    )
    .await;

    app.configure(&(endpoint.settings(source) + &api_settings(source, api)));
    let is_read = |call: &Call| !call.path.ends_with("/token");
    api.twist(move |call| is_read(call).then(|| Twist::Answer(json!({"message": "Try later"}))));
    app.run(&["reconcile"]).await.failure();
    app.check("SELECT count(*) FROM events", &stored).await;

    // Where every list fits on one page, there is nothing to repeat.
    let is_listing = |call: &Call| {
        call.parameters.keys().any(|name| {
            ["limit", "per_page", "count", "page[size]", "page_size"].contains(&&**name)
        })
    };
    api.twist(move |call| {
        (is_listing(call) && !call.parameters.contains_key("id")).then_some(Twist::Repeat)
    });
    let looped = app.run(&["reconcile"]).await;
    assert!(looped.ok || looped.err.contains("would never end"), "{}", looped.err);

    api.twist(|_| None);
    account.app.reconcile().await;
    account.await_fetches().await;
    assert_eq!(account.audit().await.0, 0);
}

async fn events_from_next_year_count_as_of_their_arrival(processor: Processor) {
    let mut account = Account::open(processor, false).await;
    let start = chrono::Utc::now() + Duration::from_hours(24 * 365);
    account
        .deliver(
            Generator { start, full_size: false, ..Generator::new(processor) }.play(0..10).events,
        )
        .await;
    let latest = "SELECT greatest((SELECT max(as_of) FROM objects), (SELECT max(occurred_at) FROM events),
        (SELECT max(effective_at) FROM balance_entries), max(effective_at)) <= now(), count(*) > 0 FROM ledger";
    account.app.check(latest, "t|t").await;
}

/// The last event of each customer shows a status that the processor has just added.
async fn an_unknown_status_is_uncertain_and_changes_no_standing(processor: Processor) {
    let mut account = Account::open(processor, false).await;
    let generator = Generator { full_size: false, ..Generator::new(processor) };
    let mut stories = Vec::from_iter((0..30).map(|seed| generator.play([seed]).events));
    let mut last = Vec::from_iter(stories.iter_mut().filter_map(Vec::pop));
    account.deliver(stories.concat()).await;
    account.app.sql("CREATE TABLE before AS SELECT kind, id, standing, state FROM stored_objects WHERE state ? 'status'").await;
    fn rename_statuses(value: &mut Value) {
        for (key, field) in value.as_object_mut().into_iter().flatten() {
            match field {
                Value::String(status) if key == "status" || key == "state" => {
                    *status = "brand_new".into()
                }
                _ => rename_statuses(field),
            }
        }
    }
    last.iter_mut().for_each(|event| rename_statuses(&mut event.body));
    account.deliver(last).await;
    let renamed = "FROM stored_objects o JOIN before b USING (kind, id) WHERE lower(o.state ->> 'status') = 'brand_new'";
    account
        .app
        .check(
            &format!("SELECT count(*) > 0, (SELECT count(*) FROM dead_letters) {renamed}"),
            "t|0",
        )
        .await;
    let changed = format!("SELECT kind, id, o.undecided, b.standing, o.standing, b.state, o.state {renamed} AND NOT (o.undecided
        AND (o.standing IS NOT DISTINCT FROM b.standing OR o.state @> '{{\"paused\": true}}')
        AND (kind = 'dispute' OR o.state -> 'money' IS NOT DISTINCT FROM b.state -> 'money'))");
    account.app.check(&changed, "").await;
}

async fn a_backfill_imports_the_money_and_tells_nobody(processor: Processor) {
    let Account { mut app, mut second, endpoint, api, history, source, .. } =
        Account::open(processor, true).await;
    second.kill().await;
    let since = endpoint.settings(source).replace("2020-", "2090-");
    app.restart(&(since + &api_settings(source, &api))).await;
    app.witness("*, tallyhook.access.*, tallyhook.purchase.*").await;
    history.resources.iter().for_each(|resource| api.put("", resource));
    app.run(&["backfill"]).await.success();
    app.drain().await;
    // Only an event tells Stripe's release of a hold from a refund.
    let unknowable = app
        .sql("SELECT id FROM payments WHERE source = 'stripe' AND amount > amount_captured")
        .await;
    let unknowable =
        Vec::from_iter(unknowable.lines().chain(history.only_in_events.iter().map(String::as_str)));
    let mut misses = audit::state(&history.truth, &app.pool, source).await.unwrap().misses;
    misses.retain(|miss| {
        let is_of_money =
            ["the ledger", "payment ", "subscription "].iter().any(|start| miss.starts_with(start));
        is_of_money && !unknowable.iter().any(|id| miss.contains(id))
    });
    assert!(misses.is_empty(), "{misses:#?}");
    app.settle().await;
    app.check(
        "SELECT message ->> 'type', message ->> 'event_id', message -> 'object' FROM seen WHERE message ->> 'origin' <> 'clock'",
        "",
    )
    .await;
}

async fn erasure_leaves_nothing_of_a_person_and_all_of_the_others(processor: Processor) {
    let mut account = Account::open(processor, false).await;
    let generator = Generator { full_size: false, ..Generator::new(processor) };
    // An event that lacks its person's address may still be theirs, so each story is played by itself.
    let stories = Vec::from_iter((0..30).map(|seed| generator.play([seed * 2])));
    let (leaving, staying): (Vec<_>, Vec<_>) =
        stories.iter().enumerate().partition(|(at, _)| at % 3 == 1);
    account.deliver(stories.iter().flat_map(|story| story.events.clone()).collect()).await;
    let (app, source) = (&account.app, account.source);
    let ids = |stories: &[(usize, &History)]| {
        Vec::from_iter(
            stories
                .iter()
                .flat_map(|(_, story)| &story.events)
                .map(|event| format!("'{}'", event.id)),
        )
        .join(",")
    };
    let (theirs, others) = (ids(&leaving), ids(&staying));
    let users = Vec::from_iter(leaving.iter().map(|(at, _)| format!("{source}_user_{at}")));
    let customers = format!(
        "SELECT customer_id FROM events WHERE event_id IN ({theirs}) UNION
        SELECT object_id FROM events WHERE event_id IN ({theirs}) AND object_kind = 'customer' UNION
        SELECT customer_id FROM user_customers WHERE user_id = ANY ('{{{}}}')",
        users.join(",")
    );
    let untouched = format!(
        "SELECT md5(string_agg(concat(kind, id, state, data), '' ORDER BY kind, id)), count(*) FROM stored_objects
         WHERE EXISTS (SELECT FROM events e WHERE event_id IN ({others}) AND memory -> 'tied_events' @> to_jsonb(e.id))"
    );
    let (before, ledger) =
        (app.sql(&untouched).await, app.sql("SELECT sum(amount) FROM ledger").await);
    let emails = format!(
        r"SELECT DISTINCT substring(payload::text FROM '[\w.]+@example\.com') FROM events WHERE event_id IN ({theirs})"
    );
    let emails = Vec::from_iter(
        app.sql(&emails).await.lines().filter(|email| !email.is_empty()).map(String::from),
    );
    // Apple sends no address.
    assert!(emails.len() >= leaving.len() || source == "apple");
    let emails = [emails, vec!["nobody@example.com".into()]].concat();

    app.sql(&format!(
        "SELECT erase('{source}', id, 'customer') FROM ({customers}) c(id) WHERE id IS NOT NULL"
    ))
    .await;
    app.run(&["rebuild"]).await.success();
    let tables =
        "SELECT tablename FROM pg_tables WHERE schemaname = 'tallyhook' AND tablename <> 'bodies'";
    for table in app.sql(tables).await.lines() {
        app.check(&format!("SELECT t FROM {table} t WHERE t::text ~ '{}'", emails.join("|")), "")
            .await;
    }
    app.check(
        &format!(
            "SELECT count(*) FROM bodies WHERE encode(bytes, 'escape') ~ '{}'",
            emails.join("|")
        ),
        "0",
    )
    .await;
    // Adyen's `ORDER_CLOSED` names nobody.
    app.check(&format!("SELECT type FROM events WHERE event_id IN ({theirs}) AND payload IS NOT NULL AND object_id !~ '^(ORD|plan_)'"), "").await;
    app.check(
        &format!(
            r#"SELECT kind, id FROM stored_objects o WHERE o::text ~ '({})\M'"#,
            users.join("|")
        ),
        "",
    )
    .await;
    app.check(
        &format!("SELECT count(*) FROM events WHERE event_id IN ({others}) AND payload IS NULL"),
        "0",
    )
    .await;
    app.check(&untouched, &before).await;
    app.check("SELECT sum(amount) FROM ledger", &ledger).await;
}

macro_rules! conformance {
    ($($processor:ident $tests:tt)*) => {$(
        mod $processor {
            conformance!(@tests $processor [only_what_is_signed_is_stored duplicated_and_shuffled_events_give_the_truth
                erasure_leaves_nothing_of_a_person_and_all_of_the_others events_from_next_year_count_as_of_their_arrival]);
            conformance!(@tests $processor $tests);
        }
    )*};
    (@tests $processor:ident and_its_api) => {
        conformance!(@tests $processor [dropped_events_are_healed a_backfill_imports_the_money_and_tells_nobody
            a_wrong_key_and_wrong_replies_are_loud_and_lose_nothing an_unknown_status_is_uncertain_and_changes_no_standing]);
    };
    // Their events have no status in words. `vendors` tries the numbers and types that are not known.
    (@tests $processor:ident store) => {
        conformance!(@tests $processor [dropped_events_are_healed a_backfill_imports_the_money_and_tells_nobody
            a_wrong_key_and_wrong_replies_are_loud_and_lose_nothing]);
    };
    (@tests $processor:ident [$($test:ident)*]) => {$(
        #[tokio::test]
        async fn $test() {
            super::$test(super::Processor::named(stringify!($processor))).await;
        }
    )*};
}

conformance! {
    stripe and_its_api
    paddle and_its_api
    paypal and_its_api
    lemonsqueezy and_its_api
    polar and_its_api
    square and_its_api
    razorpay and_its_api
    adyen []
    revenuecat store
    apple store
}
