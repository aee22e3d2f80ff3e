//! Keeps weights out of git, and tells git how to treat scruple's own files.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::{Repo, RepoPath};
use crate::store::durable::{self, TEMPORARY_PREFIX};
use crate::{Error, IoContext, Result};

pub const ATTRIBUTES_FILE: &str = ".gitattributes";

/// A record is never blended or given other line ends. Ignore rules from two branches both stay.
const ATTRIBUTES: [&str; 3] =
    ["*.meta.json -text -merge", ".scruple/records/** -text -merge", ".gitignore merge=union"];

/// A rule that matches exactly this path.
fn rule(path: &str) -> String {
    let escape = |c: char| if "*?[\\ ".contains(c) { format!("\\{c}") } else { c.into() };
    format!("/{}", path.chars().map(escape).collect::<String>())
}

pub fn ignore_file(path: &RepoPath) -> String {
    format!("{}.gitignore", path.split().0)
}

/// Edits a list of lines as bytes, so that the user's own lines stay exactly as they are.
fn edit_lines(file: &Path, add: &[String], remove: &[String]) -> Result<()> {
    if file.is_symlink() {
        return Err(Error::input(format!("{} is a symbolic link, which git does not follow", file.display()))
            .hint("replace it with a file"));
    }
    let before = if file.exists() { fs::read(file).cannot("read", file)? } else { Vec::new() };
    let is = |line: &[u8], wanted: &String| {
        line.strip_suffix(b"\n").map_or(line, |line| line.strip_suffix(b"\r").unwrap_or(line)) == wanted.as_bytes()
    };
    let lines: Vec<_> = before
        .split_inclusive(|&byte| byte == b'\n')
        .filter(|line| !remove.iter().any(|gone| is(line, gone)))
        .collect();
    let mut after = lines.concat();
    for new in add.iter().filter(|new| !lines.iter().any(|line| is(line, new))) {
        after.extend(after.last().filter(|&&last| last != b'\n').map(|_| b'\n'));
        after.extend(new.bytes().chain([b'\n']));
    }
    if after == before { Ok(()) } else { durable::write(file, &after) }
}

impl Repo {
    fn exclude_file(&self) -> PathBuf {
        let file = self.common.join("info/exclude");
        file.canonicalize().unwrap_or(file)
    }

    /// Rules in `info/exclude` outlive a branch switch, so `git clean` on an older branch spares the copy.
    pub(super) fn exclude<'a>(&self, paths: impl IntoIterator<Item = &'a RepoPath>) -> Result<()> {
        let rules: Vec<_> = [format!("{TEMPORARY_PREFIX}*")]
            .into_iter()
            .chain(paths.into_iter().map(|path| rule(path.as_str())))
            .collect();
        edit_lines(&self.exclude_file(), &rules, &[])
    }

    pub(super) fn stop_excluding(&self, path: &RepoPath) -> Result<()> {
        self.lock().and_then(|_lock| edit_lines(&self.exclude_file(), &[], &[rule(path.as_str())]))
    }

    pub(super) fn excluded(&self) -> BTreeSet<RepoPath> {
        let rules = fs::read_to_string(self.exclude_file()).unwrap_or_default();
        rules.lines().filter_map(|line| RepoPath::new(&line.strip_prefix('/')?.replace('\\', ""))).collect()
    }

    /// Covers sidecars that git itself brought or moved. A reader does this in passing, so it
    /// neither waits nor fails.
    pub(super) fn exclude_if_unlocked<'a>(&self, paths: impl IntoIterator<Item = &'a RepoPath>) {
        let excluded = self.excluded();
        let new: Vec<_> = paths.into_iter().filter(|path| !excluded.contains(path)).collect();
        if !new.is_empty() {
            let _ = self.lock_within(std::time::Duration::ZERO).and_then(|_lock| self.exclude(new));
        }
    }

    pub(super) fn set_ignored(&self, path: &RepoPath, is_ignored: bool) -> Result<()> {
        let (file, rules) = (self.writable(&ignore_file(path))?, [rule(path.split().1)]);
        if is_ignored { edit_lines(&file, &rules, &[]) } else { edit_lines(&file, &[], &rules) }
    }

    pub(super) fn set_attributes(&self) -> Result<()> {
        edit_lines(&self.root.join(ATTRIBUTES_FILE), &ATTRIBUTES.map(String::from), &[])
    }

    /// Whether a `.gitignore` or `.gitattributes` differs from HEAD by lines that are not scruple's.
    /// Such a file is the user's to commit.
    pub(super) fn has_foreign_edits(&self, file: &str, leaving: &[&RepoPath]) -> Result<bool> {
        let committed = self.git.ask(&["cat-file", "blob", &format!("HEAD:{file}")])?.unwrap_or_default();
        let current = String::from_utf8_lossy(&self.read_own_file(file)?.unwrap_or_default()).into_owned();
        let folder = file.rsplit_once('/').map_or(String::new(), |(folder, _)| format!("{folder}/"));
        let is_own = |line: &str| {
            let path =
                line.strip_prefix('/').and_then(|name| RepoPath::new(&format!("{folder}{}", name.replace('\\', ""))));
            ATTRIBUTES.contains(&line)
                || path.is_some_and(|path| leaving.contains(&&path) || self.root.join(path.sidecar()).exists())
        };
        let [before, after] = [&committed, &current].map(|text| text.lines().collect::<BTreeSet<_>>());
        Ok(before.symmetric_difference(&after).any(|line| !is_own(line)))
    }
}
