//! Slow and oversized requests.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

/// Writes as much as the server takes, and returns its answer once it closes the connection.
async fn misbehave(server: &Replica, head: &str, body: &[u8]) -> String {
    let mut stream = TcpStream::connect(server.public).await.unwrap();
    let (mut reader, mut writer) = stream.split();
    let mut reply = Vec::new();
    let write = async { writer.write_all(head.as_bytes()).await.and(writer.write_all(body).await) };
    let _ = tokio::join!(write, reader.read_to_end(&mut reply));
    String::from_utf8_lossy(&reply).into()
}

fn head(length: usize) -> String {
    format!("POST /webhooks/stripe HTTP/1.1\r\nhost: x\r\ncontent-length: {length}\r\n\r\n")
}

#[tokio::test]
async fn a_thousand_slow_or_oversized_requests_leave_room_for_honest_ones() {
    let app = App::start("test_timeouts.request = '4s'").await;
    let filler = vec![b'x'; 3 << 20];
    let kinds = [
        (head(4 << 20), &filler[..]),
        (head(100 << 20), &filler[..100_000]),
        (head(60_000), &filler[..59_000]),
        ("POST /webhooks/stripe HTTP/1.1\r\nx-slow: ".into(), &filler[..15_000]),
    ];
    let attack = join_all(
        kinds.iter().cycle().take(1000).map(|(head, body)| misbehave(&app.server, head, body)),
    );
    let honest = async {
        app.until("SELECT count(*) FROM rejections WHERE reason = 'overloaded'", "1").await;
        send_all(&app.server, "stripe", encode((0..200).map(signup))).await;
    };
    let (replies, ()) =
        tokio::time::timeout(patience(), async { tokio::join!(attack, honest) }).await.unwrap();
    replies.iter().skip(1).step_by(4).for_each(|reply| assert_has(reply, "413"));
    // It is dropped to make room, or else its time runs out.
    let is_ended = |reply: &String| reply.contains(" 503 ") || reply.contains(" 408 ");
    assert!(replies.iter().skip(2).step_by(4).all(is_ended));
    #[cfg(target_os = "linux")]
    assert!(peak_megabytes(app.server.pid().unwrap()).unwrap() < 128);
}

#[tokio::test]
async fn huge_headers_and_endless_chunks_are_refused() {
    let app = App::start("server.max_body_bytes = 1000").await;
    assert_has(
        &misbehave(&app.server, "POST /webhooks/stripe HTTP/1.1\r\nx: ", &[b'x'; 100_000]).await,
        "431",
    );
    let chunked = "POST /webhooks/stripe HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n";
    assert_has(
        &misbehave(&app.server, chunked, "4\r\nxxxx\r\n".repeat(1000).as_bytes()).await,
        "413",
    );
}

#[tokio::test]
async fn past_the_connection_limit_the_answer_is_503() {
    let app = App::start("").await;
    let mut idle = Vec::new();
    for _ in 0..1500 {
        idle.push(TcpStream::connect(app.server.public).await.unwrap());
    }
    assert_eq!(app.send(&signup(1)).await.status, 503);
    drop(idle);
    until("there is room", async || app.send(&signup(1)).await.status == 200).await;
}

#[tokio::test]
async fn the_largest_body_is_applied() {
    let app = App::start("").await;
    let large = with(signup(1), json!({"padding": "x".repeat((4 << 20) - 1000)}));
    app.apply(&[&large]).await;
    app.check("SELECT id FROM customers", "cus_1").await;
}

#[tokio::test]
async fn an_event_that_would_use_up_the_memory_is_a_dead_letter_that_keeps_its_body() {
    let app = App::start("").await;
    let heavy =
        |number, count| with(signup(number), json!({"padding": vec![json!({"a": 0}); count]}));
    app.apply(&[&heavy(1, 30_000), &heavy(2, 500_000)]).await;
    app.check("SELECT id FROM customers", "cus_1").await;
    let letter = "SELECT d.event_id, object_id, d.last_error LIKE '%over 24 MiB', length(raw_body(e.id)) > 4000000
        FROM dead_letters d JOIN events e ON e.id = event_row";
    app.check(letter, "evt_2|cus_2|t|t").await;
    let mut tagged = signup(3);
    tagged["data"]["object"]["metadata"] = json!({"tags": vec![json!({"a": 0}); 30_000]});
    app.apply(&[&tagged]).await;
    app.check("SELECT event_id FROM dead_letters WHERE last_error LIKE 'its metadata%'", "evt_3")
        .await;
    #[cfg(target_os = "linux")]
    assert!(peak_megabytes(app.server.pid().unwrap()).unwrap() < 128);
}
