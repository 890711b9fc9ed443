//! A server with one source of any processor, and the processor's end of it.

use std::ops::Deref;

use super::*;

pub struct Seller {
    pub app: App,
    pub endpoint: Endpoint,
}

impl Deref for Seller {
    type Target = App;

    fn deref(&self) -> &App {
        &self.app
    }
}

impl Seller {
    /// Its test data gives access, to the user in `metadata.user_id` or in a reference.
    pub async fn start(processor: Processor, settings: &str) -> Self {
        let endpoint = Endpoint::open(processor).unwrap();
        let app = App::start(&(endpoint.settings(processor.name()) + settings)).await;
        app.sql("SELECT set_policy('{metadata.user_id,reference}', test_mode => true)").await;
        Self { app, endpoint }
    }

    pub fn sender(&self) -> Sender {
        Sender::to(self.server.public, self.endpoint.processor.name()).unwrap()
    }

    /// Sends the events one by one, and waits for each to be dealt with.
    pub async fn hear(&self, events: &[&Value]) {
        for event in events {
            let answer = self.sender().send(&*self.endpoint.scheme, event.to_string().into()).await;
            assert_eq!(answer.status, 200, "{}", answer.text);
            self.drain().await;
        }
    }
}
