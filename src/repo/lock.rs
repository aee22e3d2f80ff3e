//! The lock that is held while the work tree's bookkeeping changes.

use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::Repo;
use crate::store::durable;
use crate::{Error, IoContext, Result};

/// Set for git, so that scruple in a git hook does not wait for the command that ran the hook.
pub const HELD_VARIABLE: &str = "SCRUPLE_LOCK_HELD";
/// A holder only commits, but its git hooks may be slow.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const QUIET_WAIT: Duration = Duration::from_secs(2);

/// The system frees it if its holder is killed.
pub struct Lock {
    pub file: File,
    pub path: PathBuf,
}

impl Drop for Lock {
    /// A daemon that git started may have inherited the file, so closing it would not be enough.
    fn drop(&mut self) {
        let _ = self.file.unlock();
    }
}

impl Repo {
    pub(super) fn lock(&self) -> Result<Lock> {
        self.lock_within(QUIET_WAIT).or_else(|_| {
            self.progress.warn("waiting for another scruple command to finish its commit");
            self.lock_within(LONGEST_WAIT)
        })
    }

    pub(super) fn lock_within(&self, wait: Duration) -> Result<Lock> {
        let (path, start) = (self.common.join("scruple/lock"), Instant::now());
        durable::create_folder(&self.common.join("scruple"))?;
        let file = File::options().read(true).append(true).create(true).open(&path).cannot("open", &path)?;
        loop {
            match file.try_lock() {
                Err(TryLockError::Error(error)) => return Err(error).cannot("lock", &path),
                Err(TryLockError::WouldBlock) if std::env::var_os(HELD_VARIABLE).is_none_or(|held| held != path) => {}
                _ => return Ok(Lock { file, path }),
            }
            if start.elapsed() >= wait {
                return Err(Error::environment("another scruple command has not finished its commit")
                    .hint("let it finish or stop it, then run the command again; there is no lock to remove"));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
