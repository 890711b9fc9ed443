//! A network link to Postgres that can go silent: no bytes, and no word that it has failed.

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::Database;

pub struct Link {
    pub url: String,
    silent: watch::Sender<bool>,
    _accepting: AbortOnDropHandle<()>,
}

impl Link {
    pub async fn to(database: &Database) -> Self {
        let (listener, port) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), database.postgres.port);
        let own_port = listener.local_addr().unwrap().port();
        let (silent, watcher) = watch::channel(false);
        let accepting = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, port, watcher.clone()));
            }
        });
        let url = database.url.replace(&format!(":{port}/"), &format!(":{own_port}/"));
        Self { url, silent, _accepting: AbortOnDropHandle::new(accepting) }
    }

    /// Connections that meet the silence never speak again, as after a failover.
    pub fn set_silent(&self, silent: bool) {
        self.silent.send_replace(silent);
    }
}

async fn carry(mut client: TcpStream, port: u16, mut silent: watch::Receiver<bool>) {
    let Ok(mut server) = TcpStream::connect(("127.0.0.1", port)).await else { return };
    client.set_nodelay(true).and(server.set_nodelay(true)).ok();
    tokio::select! {
        biased;
        _ = silent.wait_for(|silent| *silent) => {}
        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => return,
    }
    // Postgres is not told either, until it has had time to find out for itself.
    tokio::io::copy(&mut client, &mut tokio::io::sink()).await.ok();
    tokio::time::sleep(std::time::Duration::from_secs(30)).await;
}
