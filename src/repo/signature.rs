//! Whether a record was committed by someone with a listed key. git does the checking.

use std::io::Write;

use super::path::record_file;
use super::{Repo, Snapshot};
use crate::record::RecordId;
use crate::{IoContext, Result};

impl Repo {
    /// `keys` are SSH public keys or OpenPGP fingerprints.
    pub fn is_signed(&self, record: RecordId, head: &Snapshot, keys: &[String]) -> Result<bool> {
        let (ssh, fingerprints): (Vec<_>, Vec<_>) =
            keys.iter().partition(|key| !key.chars().all(|c| c.is_ascii_hexdigit() || c == ' '));
        let mut allowed = tempfile::NamedTempFile::new().cannot("write in", &std::env::temp_dir())?;
        ssh.iter()
            .try_for_each(|key| writeln!(allowed, "listed {}", key.replace('\n', " ")))
            .cannot("write", allowed.path())?;
        let setting = format!("gpg.ssh.allowedSignersFile={}", allowed.path().display());
        let options = [
            "log",
            "--full-history",
            "--diff-filter=A",
            "--no-renames",
            "--no-patch",
            "--no-show-signature",
            "--format=%P,%G?,%GF,%GP,%GS",
        ];
        let added =
            self.git.run(&[&["-c", &setting][..], &options, &[&head.commit, "--", &record_file(record)]].concat())?;
        let is_listed = |found: &str| {
            fingerprints.iter().any(|key| !found.is_empty() && key.replace(' ', "").eq_ignore_ascii_case(found))
        };
        Ok(String::from_utf8_lossy(&added).lines().any(|line| match line.splitn(5, ',').collect::<Vec<_>>()[..] {
            // The oldest commit of a shallow clone seems to add every file, whoever really did.
            ["", ..] => false,
            [_, "G", key, _, "listed"] if key.starts_with("SHA256:") => true,
            [_, "G" | "U", key, primary, _] => is_listed(key) || is_listed(primary),
            _ => false,
        }))
    }
}
