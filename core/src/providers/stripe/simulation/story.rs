//! What has happened to a simulated user, and the events of the present step.

use serde_json::{Value, json};

use super::objects::{Maker, new_id};
use crate::providers::simulation::Scene;
use crate::providers::stripe::api::VERSION;

pub struct Story<'a> {
    pub scene: &'a Scene,
    pub make: Maker<'a>,
    pub events: Vec<Value>,
}

impl<'a> Story<'a> {
    pub fn begin(scene: &'a Scene) -> Self {
        let mut story = Self { scene, make: Maker { scene }, events: Vec::new() };
        if story.last("customer", |_| true).is_none() {
            story.tell("customer.created", &story.make.customer());
        }
        story
    }

    pub fn last(&self, object: &str, fits: impl Fn(&Value) -> bool) -> Option<Value> {
        self.scene.objects.iter().rfind(|one| one["object"] == object && fits(one)).cloned()
    }

    pub fn tell(&mut self, event_type: &str, object: &Value) {
        self.events.push(json!({
            "id": new_id("evt"), "object": "event", "type": event_type, "api_version": VERSION,
            "created": self.scene.at.timestamp(), "livemode": false, "pending_webhooks": 1,
            "request": {"id": null, "idempotency_key": null}, "data": {"object": object},
        }));
    }

    /// Only an event of the type `….updated` or `….refunded` says what the fields were before.
    pub fn change(&mut self, event_type: &str, object: &mut Value, fields: Value) {
        let mut previous = json!({});
        for (name, value) in fields.as_object().into_iter().flatten() {
            previous[name] = std::mem::replace(&mut object[name], value.clone());
        }
        self.tell(event_type, object);
        if event_type.ends_with(".updated") || event_type.ends_with(".refunded") {
            self.events.last_mut().unwrap()["data"]["previous_attributes"] = previous;
        }
    }
}
