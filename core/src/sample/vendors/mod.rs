//! Small models of the processors besides Stripe and Paddle. Each file plays what happens to one
//! customer, and answers as the processor's API would.

mod adyen;
mod lemonsqueezy;
mod paypal;
mod plot;
mod polar;
mod razorpay;
mod request;
mod square;

use axum::http::StatusCode;

use super::story::Story;
use super::{History, Processor};
pub use request::{Period, Reply, Request, Shelves};

pub fn play(mut story: Story) -> History {
    match story.generator.processor {
        Processor::PayPal => paypal::play(&mut story),
        Processor::LemonSqueezy => lemonsqueezy::play(&mut story),
        Processor::Polar => polar::play(&mut story),
        Processor::Square => square::play(&mut story),
        Processor::Razorpay => razorpay::play(&mut story),
        _ => adyen::play(&mut story),
    }
    story.history
}

pub fn answer(processor: Processor, shelves: &dyn Shelves, request: &Request) -> Reply {
    match processor {
        Processor::PayPal => paypal::answer(shelves, request),
        Processor::LemonSqueezy => lemonsqueezy::answer(shelves, request),
        Processor::Polar => polar::answer(shelves, request),
        Processor::Square => square::answer(shelves, request),
        Processor::Razorpay => razorpay::answer(shelves, request),
        _ => Err(StatusCode::NOT_FOUND),
    }
}
