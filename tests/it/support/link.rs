//! A network link to Postgres that can go silent, with no word that it has failed, or act as a pooler.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::Database;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Plain,
    Silent,
    Pooler,
}

pub struct Link {
    pub url: String,
    mode: watch::Sender<Mode>,
    _accepting: AbortOnDropHandle<()>,
}

impl Link {
    pub async fn to(database: &Database) -> Self {
        Self::through(database, database.postgres.port).await
    }

    /// To whatever stands in front of the database, on `port`.
    pub async fn through(database: &Database, port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let own_port = listener.local_addr().unwrap().port();
        let (mode, watcher) = watch::channel(Mode::Plain);
        let accepting = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, port, watcher.clone()));
            }
        });
        let url = database.url_at(&format!("127.0.0.1:{own_port}"));
        Self { url, mode, _accepting: AbortOnDropHandle::new(accepting) }
    }

    /// Connections that meet the silence never speak again, as after a failover.
    pub fn set_silent(&self, silent: bool) {
        self.mode.send_replace(if silent { Mode::Silent } else { Mode::Plain });
    }

    /// Postgres is not told when a client leaves, so its session lives on.
    pub fn keep_sessions(&self) {
        self.mode.send_replace(Mode::Pooler);
    }
}

async fn carry(mut client: TcpStream, port: u16, mut mode: watch::Receiver<Mode>) {
    let Ok(mut server) = TcpStream::connect(("127.0.0.1", port)).await else { return };
    client.set_nodelay(true).and(server.set_nodelay(true)).ok();
    if *mode.borrow() == Mode::Pooler {
        return carry_all_but_goodbye(client, server).await;
    }
    tokio::select! {
        biased;
        _ = mode.wait_for(|mode| *mode == Mode::Silent) => {}
        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => return,
    }
    // Postgres is not told either, until it has had time to find out for itself.
    tokio::io::copy(&mut client, &mut tokio::io::sink()).await.ok();
    tokio::time::sleep(std::time::Duration::from_secs(30)).await;
}

async fn carry_all_but_goodbye(mut client: TcpStream, mut server: TcpStream) {
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let requests = async {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from_client.read(&mut buffer).await {
            let bytes = &buffer[..count];
            to_server.write_all(bytes.strip_suffix(b"X\0\0\0\x04").unwrap_or(bytes)).await.ok();
        }
        std::future::pending::<()>().await;
    };
    let _ = tokio::join!(requests, tokio::io::copy(&mut from_server, &mut to_client));
}
