pub(crate) mod billing;
mod config;
mod http;
mod json;
mod providers;
mod retry;
mod store;
mod text;
