//! The folder in which `dev` keeps its database and its secrets between runs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::Uid;

pub const FOLDER_VARIABLE: &str = "TALLYHOOK_DATA_DIR";
/// The settings that other commands borrow from a running `dev`.
pub const SETTINGS: [&str; 4] =
    ["database.url", "server.listen", "admin.token", "sources.stripe.secrets"];

pub struct Home {
    pub folder: PathBuf,
    pub saved: BTreeMap<String, String>,
    _lock: File,
}

/// Postgres refuses to run as root, and its own user cannot enter root's home.
pub fn default_folder() -> PathBuf {
    let usual = dirs::data_dir().unwrap_or_else(std::env::temp_dir).join("tallyhook");
    match Uid::effective().is_root() && closed_ancestor(&usual).is_some() {
        true => {
            let of_home = crc32fast::hash(usual.as_os_str().as_encoded_bytes());
            Path::new("/var/lib/tallyhook").join(format!("{of_home:08x}"))
        }
        false => usual,
    }
}

/// A folder on the way that other users cannot enter.
pub fn closed_ancestor(path: &Path) -> Option<&Path> {
    path.ancestors().find(|folder| folder.metadata().is_ok_and(|m| m.permissions().mode() & 1 == 0))
}

fn read_saved(folder: &Path) -> Option<BTreeMap<String, String>> {
    serde_json::from_slice(&fs::read(folder.join("settings.json")).ok()?).ok()
}

/// The settings of the `dev` that is running now, if one is.
pub fn running() -> Option<BTreeMap<String, String>> {
    let folder = std::env::var_os(FOLDER_VARIABLE).map_or_else(default_folder, PathBuf::from);
    File::open(folder.join("dev.lock")).ok()?.try_lock_shared().err()?;
    read_saved(&folder)
}

impl Home {
    pub fn open(folder: Option<PathBuf>) -> Result<Self> {
        let folder = std::path::absolute(folder.unwrap_or_else(default_folder))?;
        let lock = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join("dev.lock")));
        let lock = lock.with_context(|| format!("cannot write in {}", folder.display()))?;
        ensure!(
            lock.try_lock().is_ok(),
            "another `tallyhook dev` is using {}; stop it, or give this one a --data-dir",
            folder.display()
        );
        Ok(Self { saved: read_saved(&folder).unwrap_or_default(), folder, _lock: lock })
    }

    /// The saved value of a setting, or else a new one.
    pub fn secret(&mut self, key: &str, prefix: &str) -> String {
        let fresh = || format!("{prefix}{}", crate::signature::secret::random_token());
        self.saved.entry(key.into()).or_insert_with(fresh).clone()
    }

    pub fn save(&self) -> Result<()> {
        write_private(&self.folder.join("settings.json"), &serde_json::to_vec_pretty(&self.saved)?)
    }
}

/// Writes the whole file or none of it, for its owner's eyes only.
pub fn write_private(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().context("no folder")?)?;
    file.write_all(bytes)?;
    file.persist(path)?.sync_all()?;
    Ok(())
}
