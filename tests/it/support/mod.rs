mod app;
mod balance;
mod billed;
mod clock;
mod events;
mod link;
mod pooler;
mod receiver;
mod seller;
mod shop;
mod storefront;
pub mod stores;

pub use std::time::{Duration, Instant};

pub use app::Mode::{self, AfterCommit, Inside};
pub use app::{App, Database, Ran, SECRET, TOKEN};
pub use balance::*;
pub use billed::*;
pub use clock::FastClock;
pub use events::*;
pub use futures_util::future::join_all;
pub use link::Link;
pub use pooler::Pooler;
pub use receiver::{Receiver, Reply};
pub use seller::Seller;
pub use serde_json::{Value, json};
pub use shop::*;
pub use storefront::*;
pub use tallyhook::internal::replica::Replica;
pub use tallyhook::internal::sender::{self, Sender};
pub use tallyhook::internal::{
    Endpoint, Event, FakeApi, Generator, History, Processor, Signed, Twist, audit, scheme,
    scheme_at,
};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_tallyhook");
/// For tests that would otherwise wait the real ones out.
pub const SHORT_TIMEOUTS: &str =
    "test_timeouts = { commit = '1s', statement = '2s', lease = '500ms' }\n";

/// Only a failing test waits this long.
pub fn patience() -> Duration {
    Duration::from_secs(std::env::var("PATIENCE_SECONDS").map_or(90, |text| text.parse().unwrap()))
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < patience(), "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub fn http() -> reqwest::Client {
    let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(patience());
    builder.redirect(reqwest::redirect::Policy::none()).build().unwrap()
}

/// The status and the text. The status is zero if there was no answer.
pub async fn answer(request: reqwest::RequestBuilder) -> (u16, String) {
    match request.send().await {
        Ok(response) => (response.status().as_u16(), response.text().await.unwrap()),
        Err(error) => (0, error.to_string()),
    }
}

/// `request` is a method and what follows `/v1/users/`. The status is zero if there was no answer.
pub async fn call(server: &Replica, request: &str, body: Value) -> (u16, Value) {
    let (method, path) = request.split_once(' ').unwrap();
    let request =
        http().request(method.parse().unwrap(), format!("http://{}/v1/users/{path}", server.admin));
    let (status, text) = answer(request.bearer_auth(TOKEN).body(body.to_string())).await;
    (status, if status == 0 { json!(text) } else { parse(&text) })
}

pub async fn get(address: std::net::SocketAddr, path: &str) -> (u16, String) {
    answer(http().get(format!("http://{address}{path}"))).await
}

pub fn unescape(html: &str) -> String {
    let entities = [
        ("&#x27;", "'"),
        ("&quot;", "\""),
        ("&gt;", ">"),
        ("&lt;", "<"),
        ("&#x2f;", "/"),
        ("&amp;", "&"),
    ];
    entities
        .iter()
        .fold(html.to_owned(), |text, (entity, character)| text.replace(entity, character))
}

pub fn text_of(page: &str) -> String {
    let without_sql = page.split("SQL</summary><pre>").enumerate().map(|(at, part)| match at {
        0 => part,
        _ => part.split_once("</pre>").unwrap().1,
    });
    let page = String::from_iter(without_sql);
    let words = page
        .split('<')
        .flat_map(|part| part.split_once('>').map_or("", |(_, text)| text).split_whitespace());
    unescape(&Vec::from_iter(words).join(" "))
}

/// The address of the link with this text.
pub fn link_named(page: &str, text: &str) -> Option<String> {
    let before = page.split_once(&format!("\">{text}</a>"))?.0;
    Some(unescape(before.rsplit_once("href=\"")?.1))
}

pub fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"))
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is not in: {text}");
}

/// Shows only the first line that differs.
#[track_caller]
pub fn assert_same_lines(found: &str, expected: &str) {
    found.lines().zip(expected.lines()).for_each(|(found, expected)| assert_eq!(found, expected));
    assert_eq!(found.lines().count(), expected.lines().count());
}

/// The most memory that a process has held.
#[cfg(target_os = "linux")]
pub fn peak_megabytes(pid: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<u64>().ok()? / 1024)
}

pub fn project_file(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}
