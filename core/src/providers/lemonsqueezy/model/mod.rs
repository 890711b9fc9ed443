//! Lemon Squeezy. Each kind's numbers are other customers' numbers in the other kinds.

mod life;

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::model::grants::number_of;
use crate::model::plot::{Return, Turn, number, text, time};
use crate::model::request::{ALWAYS, PAGE_SIZE, Refusal, Reply, Request};
use crate::model::shelves::Shelves;
use crate::model::story::{MONTH, Story, merge};
use crate::model::{Answers, Model};

pub const MODEL: Model = Model {
    play: |mut story| {
        play(&mut story);
        story.history
    },
    lives: Some(life::TELLER),
    api: Some(Answers {
        error: |Refusal(status, code)| json!({"errors": [{"status": status.as_str(), "detail": code}]}),
        ..Answers::new(answer)
    }),
    salt: 3,
    options: &[],
    keys: None,
    lists_events: false,
    signs_the_time: false,
};

/// The key reads these stores, and the first makes every sale.
const STORES: [u64; 2] = [9, 10];

struct Customer<'a> {
    story: &'a mut Story,
    number: u64,
    common: Value,
    custom_data: Value,
}

/// A resource's collection, id and attributes.
type Resource = (&'static str, Value, Value);

fn play(story: &mut Story) {
    let mut customer = Customer::new(story, 0.9);
    if customer.story.chance(0.7) { customer.subscribe() } else { customer.buy_once() }
}

impl<'a> Customer<'a> {
    /// With this chance its custom data names the user.
    fn new(story: &'a mut Story, share_named: f64) -> Self {
        let (number, person) = (story.seed % (1 << 40) + 1, story.customer_facts());
        let common = json!({"store_id": STORES[0], "customer_id": number, "user_email": person["email"], "user_name": person["name"], "test_mode": true});
        story.is("customer", &json!(number), json!({"email": person["email"]}));
        let attributes = json!({
            "store_id": STORES[0], "email": person["email"], "name": person["name"], "status": "subscribed", "test_mode": true,
            "created_at": time(story.unix()), "updated_at": time(story.unix()),
        });
        story.shelve(
            "customers",
            &json!({"type": "customers", "id": number.to_string(), "attributes": attributes}),
        );
        let custom_data = story.metadata(share_named);
        Self { story, number, common, custom_data }
    }

    fn open(
        &mut self,
        collection: &'static str,
        id: u64,
        mut attributes: Value,
        event: &str,
    ) -> Resource {
        merge(&mut attributes, self.common.clone());
        attributes["created_at"] = time(self.story.unix());
        let mut resource = (collection, json!(id.to_string()), attributes);
        let event_id = self.change(&mut resource, json!({}), event);
        // The API never gives the custom data.
        self.story.history.irreplaceable.extend((collection == "orders").then_some(event_id));
        resource
    }

    fn change(
        &mut self,
        (collection, id, attributes): &mut Resource,
        changes: Value,
        event: &str,
    ) -> String {
        merge(attributes, changes);
        attributes["updated_at"] = time(self.story.unix());
        attributes["urls"] = json!({"customer_portal": format!("https://example.com/portal?signature={}", self.story.token(8))});
        let data = json!({"type": collection, "id": id, "attributes": attributes});
        let has_custom_data = event.ends_with("_created") || self.story.chance(0.7);
        let meta = json!({"event_name": event, "test_mode": true, "custom_data": has_custom_data.then_some(&self.custom_data)});
        self.story.shelve(collection, &data);
        self.story.emit(event, json!({"meta": meta, "data": data}))
    }

    fn order(&mut self, name: &str, total: i64, category: &str) -> Resource {
        let product = number_of(name);
        self.story.shelve("prices", &json!({"type": "prices", "id": product.to_string(), "attributes": {"category": category}}));
        let item = json!({"product_id": product, "variant_id": product + 100, "price_id": product, "quantity": 1});
        let attributes = json!({"status": "paid", "currency": "USD", "total": total, "tax": total / 10, "first_order_item": item});
        let order = self.open("orders", self.number + 2, attributes, "order_created");
        self.paid(&order.1, total);
        order
    }

    fn paid(&mut self, payment: &Value, total: i64) {
        self.story.book(&text(payment), "payment", total);
        self.story.is(
            "payment",
            payment,
            json!({"amount_captured": total, "customer_id": self.number.to_string()}),
        );
    }

    /// Each refund shows on every one of `sales`. There are no disputes, and no refund fails.
    fn refund(&mut self, payment: &Value, sales: &mut [&mut Resource]) {
        let total = number(&sales[0].2["total"]);
        for one in self.story.returns(total) {
            let Return::Refund { amount, fails: false } = one else { continue };
            self.story.tick();
            self.story.book(&text(payment), "refund", -amount);
            for sale in sales.iter_mut() {
                let refunded = number(&sale.2["refunded_amount"]) + amount;
                let status = if refunded == total { "refunded" } else { "partial_refund" };
                let event = if sale.0 == "orders" {
                    "order_refunded"
                } else {
                    "subscription_payment_refunded"
                };
                self.change(sale, json!({"status": status, "refunded_amount": refunded, "refunded_at": time(self.story.unix())}), event);
            }
        }
    }

    fn buy_once(&mut self) {
        let ((name, price), paid_at) = (self.story.pick_one_off(), self.story.unix());
        self.custom_data["order_id"] = json!(self.story.order_number());
        let mut order = self.order(name, price, "one_time");
        let id = order.1.clone();
        self.refund(&id, &mut [&mut order]);
        self.story.sold(&id, &id, &number_of(name).to_string(), paid_at, false);
    }

    fn invoice(&mut self, count: u64, total: i64, status: &str) -> Resource {
        let reason = if count == 0 { "initial" } else { "renewal" };
        let attributes = json!({
            "subscription_id": self.number + 1, "billing_reason": reason, "status": status, "currency": "USD", "total": total, "tax": total / 10,
        });
        let event = if status == "paid" {
            "subscription_payment_success"
        } else {
            "subscription_payment_failed"
        };
        self.open("subscription-invoices", self.number * 8 + count, attributes, event)
    }

    fn subscribe(&mut self) {
        let ((mut plan, price), is_trial) = (self.story.pick_plan(), self.story.chance(0.3));
        let first_total = if is_trial { 0 } else { price };
        let mut order = self.order(plan, first_total, "subscription");
        self.story.history.truth.access.no_purchases.push(text(&order.1));
        self.story.tick();
        let items =
            |plan| json!({"product_id": number_of(plan), "variant_id": number_of(plan) + 100});
        let (mut state, mut since, mut renews_at) =
            (if is_trial { "trial" } else { "active" }, None, self.story.unix() + MONTH);
        let mut attributes = json!({
            "status": if is_trial { "on_trial" } else { "active" }, "order_id": self.number + 2, "renews_at": time(renews_at),
            "first_subscription_item": {"quantity": 2},
        });
        merge(&mut attributes, items(plan));
        let subscription =
            &mut self.open("subscriptions", self.number + 1, attributes, "subscription_created");
        let mut first_invoice = self.invoice(0, first_total, "paid");
        let (mut owed, mut refundable) = (None, true);
        for (turn, count) in self.story.turns().into_iter().zip(1..) {
            // Within one second, nothing could say when a run of failure began.
            if turn == Turn::Fail || state == "grace" {
                self.story.pause()
            } else {
                self.story.tick()
            }
            let is_running = matches!(state, "trial" | "active");
            let changes = match turn {
                Turn::Pay if is_running || state == "grace" => {
                    let mut invoice =
                        owed.take().unwrap_or_else(|| self.invoice(count, price, "paid"));
                    if state == "grace" {
                        self.change(
                            &mut invoice,
                            json!({"status": "paid"}),
                            "subscription_payment_success",
                        );
                        self.change(&mut invoice, json!({}), "subscription_payment_recovered");
                    }
                    let payment = json!(format!("subscription_invoice_{}", text(&invoice.1)));
                    self.paid(&payment, price);
                    self.refund(&payment, &mut [&mut invoice]);
                    (state, since, renews_at) = ("active", None, renews_at + MONTH);
                    json!({"status": "active", "renews_at": time(renews_at)})
                }
                Turn::Fail if is_running => {
                    owed = Some(self.invoice(count, price, "pending"));
                    (state, since) = ("grace", Some(self.story.unix()));
                    json!({"status": "past_due"})
                }
                Turn::ChangePlan if is_running => {
                    plan = self.story.pick_plan().0;
                    items(plan)
                }
                Turn::Cancel if is_running => {
                    (state, since) = ("leaving", Some(renews_at));
                    json!({"status": "cancelled", "ends_at": time(renews_at)})
                }
                Turn::Pause if is_running => {
                    state = "paused";
                    json!({"status": "paused", "pause": {"mode": "void"}})
                }
                Turn::Resume if matches!(state, "paused" | "leaving") => {
                    (state, since) = ("active", None);
                    json!({"status": "active", "pause": null, "ends_at": null})
                }
                Turn::End if state != "ended" => {
                    (state, since) = ("ended", None);
                    json!({"status": "expired", "ends_at": time(self.story.unix())})
                }
                Turn::TakeBack if std::mem::take(&mut refundable) => {
                    let (id, place) = (order.1.clone(), self.story.rng.usize(..3));
                    // Lemon Squeezy does not say on which of the two it shows.
                    self.refund(
                        &id,
                        &mut [&mut order, &mut first_invoice][[0..1, 1..2, 0..2][place].clone()],
                    );
                    continue;
                }
                _ => continue,
            };
            let event_id = self.change(subscription, changes, "subscription_updated");
            // No API says when a run of failure began, or that an earlier one ended.
            self.story
                .history
                .irreplaceable
                .extend(matches!(turn, Turn::Fail | Turn::Pay).then_some(event_id));
        }
        self.story.is("subscription", &subscription.1, json!({"status": subscription.2["status"]}));
        self.story.expect_grant(&text(&subscription.1), plan, 2, state, since);
    }
}

fn answer(shelves: &Shelves, request: &Request) -> Reply {
    request.require_bearer(request.key)?;
    let path = request.path.trim_start_matches("/v1/");
    let stores = STORES.map(|id| json!({"type": "stores", "id": id.to_string(), "attributes": {}}));
    match path.split_once('/') {
        Some(("stores", id)) => {
            let store = stores.iter().find(|store| store["id"] == id);
            return Ok(json!({"data": store.ok_or(StatusCode::NOT_FOUND)?}));
        }
        Some((collection, id)) => return Ok(json!({"data": shelves.found(collection, id)?})),
        None => {}
    }
    let page = request.number("page[number]").unwrap_or(1);
    let (data, total) = match request.number("filter[store_id]") {
        _ if path == "stores" => (stores.into(), STORES.len()),
        Some(store) if store as u64 != STORES[0] => (Vec::new(), 0),
        _ => shelves.page(path, ALWAYS, (page - 1) * PAGE_SIZE, PAGE_SIZE),
    };
    let last = total.div_ceil(PAGE_SIZE).max(1);
    let mut links =
        json!({"first": "https://example.com/first", "last": "https://example.com/last"});
    if page < last {
        links["next"] = json!("https://example.com/next");
    }
    let place =
        json!({"currentPage": page, "lastPage": last, "perPage": PAGE_SIZE, "total": total});
    Ok(json!({"data": data, "links": links, "meta": {"page": place}}))
}
