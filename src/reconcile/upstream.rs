//! One source's live connection to its processor's API, and the objects that it finds there.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::lines::MissingLines;
use super::pages::Pages;
use super::verdict::Verdict;
use crate::billing::{BalanceEntry, FetchReason, Kind, Origin, Snapshot, digest};
use crate::config::{Reconciliation, Source};
use crate::http::api_client::{ApiClient, ApiError, Dated};
use crate::ingest::inbox::Arrival;
use crate::payload::ID_BYTES_MAX;
use crate::providers::{Account, Api, Fetched, Reader};

pub struct Upstream {
    pub api: Box<dyn Api>,
    pub client: Arc<ApiClient>,
    pub missing_lines: MissingLines,
    key_owner: OnceCell<Option<String>>,
    /// The last one on the key. Tasks take turns to ask, so that they do not all try it at once.
    pub(super) verdict: tokio::sync::Mutex<Option<Verdict>>,
    /// Tells this key, with its URL and settings, from any other.
    pub(super) digest: String,
    pub(super) reader: Reader,
    /// The mode of the last object that said its own. One key reads only one mode.
    livemode: AtomicBool,
}

/// An object as the API gave it.
pub struct Found {
    object: Dated<Value>,
    account: Option<String>,
    pub id: Option<String>,
    pub livemode: bool,
    /// `None` if it cannot be read.
    pub snapshots: Option<Vec<Snapshot>>,
}

impl Upstream {
    pub fn connect(source: &Source, settings: &Reconciliation) -> anyhow::Result<Self> {
        let client =
            Arc::new(ApiClient::new(&settings.url, &settings.key, settings.requests_per_second)?);
        Ok(Self {
            api: (settings.spec.connect)(
                client.clone(),
                &source.reader.options,
                source.account.as_deref(),
            ),
            missing_lines: MissingLines::new(),
            client,
            key_owner: OnceCell::new(),
            verdict: Default::default(),
            digest: digest(
                &json!([settings.url, settings.key, source.account, source.reader.options])
                    .to_string(),
            ),
            reader: source.reader.clone(),
            livemode: source.reader.default_livemode.into(),
        })
    }

    pub async fn own_account(&self) -> Result<Option<String>, ApiError> {
        Ok(self.api.own_account().await?.filter(|id| id.len() <= ID_BYTES_MAX))
    }

    /// The API is asked once.
    pub(super) async fn key_owner(&self) -> Result<Option<&str>, ApiError> {
        let id = self.key_owner.get_or_try_init(|| self.api.key_owner()).await?;
        Ok(id.as_deref().filter(|id| id.len() <= ID_BYTES_MAX))
    }

    pub(super) fn pages(&self, listing: &str) -> Pages {
        Pages::of(listing, self.api.has_empty_pages(Some(listing)))
    }

    /// `expected` is the object's mode, should it not say.
    pub fn found(&self, account: &Account, object: Dated<Value>, expected: Option<bool>) -> Found {
        let stated = self
            .api
            .livemode_of(&object.value)
            .inspect(|mode| self.livemode.store(*mode, Ordering::Relaxed));
        Found {
            account: Some(account.id.clone()).filter(|id| !id.is_empty()),
            id: self.api.id_of(&object.value).filter(|id| id.len() <= ID_BYTES_MAX),
            livemode: stated.or(expected).unwrap_or(self.livemode.load(Ordering::Relaxed)),
            snapshots: self.reader.read_fetched(object.value.clone(), object.as_of).ok(),
            object,
        }
    }
}

impl Found {
    pub fn balance_entries(&self) -> impl Iterator<Item = &BalanceEntry> {
        self.snapshots.iter().flatten().flat_map(|snapshot| &snapshot.state.balance)
    }

    /// Whether it stands for the lines of an order that the API does not know.
    pub fn is_blank(&self) -> bool {
        let is_blank = |one: &Snapshot| {
            one.kind == Kind::lines() && one.state.more_lines && one.state.lines.is_empty()
        };
        self.snapshots.iter().flatten().any(is_blank)
    }

    /// Makes it a `fetched` event.
    pub fn into_arrival(self, source: &str, reason: FetchReason) -> Arrival {
        let Self {
            object: Dated { value: object, as_of, read_by },
            account,
            id,
            livemode,
            snapshots,
        } = self;
        let kind =
            snapshots.iter().flatten().next().map_or("object", |snapshot| snapshot.kind.as_str());
        let fetched =
            Fetched { reason, account: account.clone(), livemode, as_of, read_by, object };
        let event = fetched.into_event(format!("fetched.{kind}"), id);
        Arrival {
            source: source.into(),
            origin: Origin::Fetched,
            account,
            livemode: None,
            events: vec![event],
            body: None,
        }
    }
}
