//! An endless supply of distinct, signed requests.

use std::collections::HashSet;

use serde_json::Value;
use tallyhook::internal::{Generator, Processor, Scheme, scheme, sender};

pub const SECRET: &str = "whsec_benchmark";
const CUSTOMERS: u64 = 3000;
const KINDS: [&str; 3] = ["subscription", "invoice", "charge"];
/// The generator's ids end in this many random letters and digits.
const TOKEN_LENGTH: usize = 24;

/// A body, and where its ids end.
struct Template {
    body: Vec<u8>,
    id_ends: Vec<usize>,
}

/// Plays the same histories over and over, with other ids on each lap.
pub struct Traffic {
    templates: Vec<Template>,
    scheme: Box<dyn Scheme>,
    made: usize,
}

impl Traffic {
    pub fn new() -> Self {
        let mut templates = Vec::new();
        for first in (0..CUSTOMERS).step_by(500) {
            let mut events = Generator::new(Processor::STRIPE).play(first..first + 500).events;
            events.retain(|event| {
                KINDS.iter().any(|kind| event.body["data"]["object"]["object"] == *kind)
            });
            for object in events.iter_mut().map(|event| &mut event.body["data"]["object"]) {
                name_buyer(object);
            }
            events.sort_by_key(|event| event.at);
            let bodies = events.iter().map(|event| event.bytes());
            templates
                .extend(bodies.filter(|body| (3000..=6000).contains(&body.len())).map(template));
        }
        Self { templates, scheme: scheme("stripe", SECRET).unwrap(), made: 0 }
    }

    pub fn mean_bytes(&self) -> usize {
        self.templates.iter().map(|one| one.body.len()).sum::<usize>() / self.templates.len()
    }

    /// For a new database, so that each gets the same bodies.
    pub fn rewind(&mut self) -> &mut Self {
        self.made = 0;
        self
    }

    /// Whole HTTP requests, ready to write.
    pub fn take(&mut self, count: usize) -> Vec<Vec<u8>> {
        (0..count).map(|_| self.request()).collect()
    }

    /// The same number of requests, in runs of `burst` that each change one new object.
    pub fn take_bursts(&mut self, count: usize, burst: usize) -> Vec<Vec<u8>> {
        let mut requests = Vec::new();
        for (template, object) in self.templates.iter().cycle().zip(0..count / burst) {
            let mut event: Value = serde_json::from_slice(&template.body).unwrap();
            event["data"]["object"]["id"] = format!("{}_{object}", object_id(&event)).into();
            for step in 0..burst {
                event["id"] = format!("evt_{:x}", fastrand::u128(..)).into();
                event["created"] = (event["created"].as_i64().unwrap() + 1).into();
                event["data"]["object"]["metadata"]["step"] = step.to_string().into();
                requests.push(self.sign(serde_json::to_vec_pretty(&event).unwrap()));
            }
        }
        requests
    }

    /// How many objects the requests since `rewind` were about.
    pub fn objects_made(&self) -> usize {
        let ids =
            self.templates.iter().map(|one| object_id(&serde_json::from_slice(&one.body).unwrap()));
        let (ids, lap) = (Vec::from_iter(ids.take(self.made)), self.templates.len());
        HashSet::<_>::from_iter((0..self.made).map(|number| (number / lap, &ids[number % lap])))
            .len()
    }

    pub fn request(&mut self) -> Vec<u8> {
        let Template { body, id_ends } = &self.templates[self.made % self.templates.len()];
        let (mut body, lap) = (body.clone(), format!("{:04x}", self.made / self.templates.len()));
        id_ends.iter().for_each(|&end| body[end - 4..end].copy_from_slice(lap.as_bytes()));
        self.made += 1;
        self.sign(body)
    }

    pub fn sign(&self, body: Vec<u8>) -> Vec<u8> {
        let signed = sender::sign(&*self.scheme, Some(""), body).unwrap();
        let head = format!(
            "POST /webhooks/stripe HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n\
             stripe-signature: {}\r\ncontent-length: {}\r\n\r\n",
            signed.headers[0].1,
            signed.body.len()
        );
        [head.into_bytes(), signed.body].concat()
    }
}

/// Checkouts and customers are left out, so each subscription names its own user. Invoices and
/// charges have the buyer's address, as real ones do.
fn name_buyer(object: &mut Value) {
    let user = object["customer"].as_str().unwrap_or("guest").to_owned();
    let email = Value::from(format!("{user}@example.com"));
    match object["object"].as_str() {
        Some("subscription") => object["metadata"]["user_id"] = user.into(),
        Some("invoice") => object["customer_email"] = email,
        _ => object["billing_details"]["email"] = email,
    }
}

fn object_id(event: &Value) -> String {
    event["data"]["object"]["id"].as_str().unwrap().into()
}

fn template(body: Vec<u8>) -> Template {
    let is_id = |text: &[u8]| {
        let token = &text[1..=TOKEN_LENGTH];
        text[0] == b'_'
            && token.iter().all(u8::is_ascii_alphanumeric)
            && !text[TOKEN_LENGTH + 1].is_ascii_alphanumeric()
    };
    let windows = body.windows(TOKEN_LENGTH + 2).enumerate();
    let id_ends =
        windows.filter(|(_, text)| is_id(text)).map(|(at, _)| at + 1 + TOKEN_LENGTH).collect();
    Template { body, id_ends }
}
