//! Downloads models from the Hugging Face Hub into the cache that its other clients use.

mod client;
mod selection;

use std::fs;
use std::path::{Path, PathBuf};

use crate::progress::{Progress, Task, Unit};
use crate::record::is_safe_path;
use crate::store::durable;
use crate::{Error, IoContext, Result};
use client::Client;

pub const SCHEME: &str = "hf://";

/// `hf://ORG/NAME[@REV][/FILE]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    repository: String,
    revision: String,
    file: Option<String>,
}

/// A model on this disk.
pub struct Download {
    /// The folder that the files are relative to, or the one file that was asked for.
    pub path: PathBuf,
    /// The files to take from the folder, which may hold others. `None` takes all.
    pub files: Option<Vec<String>>,
    /// The address, pinned to a commit.
    pub origin: String,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> PathBuf {
    let cache = variable("XDG_CACHE_HOME")
        .map_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from);
    variable("HF_HOME").map_or_else(|| cache.join("huggingface"), PathBuf::from)
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        let is_name =
            |part: &str| is_safe_path(part) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let parse = || {
            let mut parts = text.strip_prefix(SCHEME)?.trim_end_matches('/').splitn(3, '/');
            let (owner, name) = (parts.next()?, parts.next()?);
            let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
            let (revision, file) = (revision.replace("%2F", "/"), parts.next());
            let is_valid =
                is_name(owner) && is_name(name) && revision.split('/').all(is_name) && file.is_none_or(is_safe_path);
            is_valid.then(|| Self { repository: format!("{owner}/{name}"), revision, file: file.map(String::from) })
        };
        parse().ok_or_else(|| {
            Error::input(format!("{text} is not a Hub address"))
                .hint("write hf://ORG/NAME, hf://ORG/NAME@REV or hf://ORG/NAME/FILE")
        })
    }

    fn pinned(&self, commit: &str) -> String {
        format!(
            "{SCHEME}{}@{commit}{}",
            self.repository,
            self.file.as_ref().map_or(String::new(), |file| format!("/{file}"))
        )
    }

    fn cache(&self) -> PathBuf {
        let root = variable("HF_HUB_CACHE").map_or_else(|| home().join("hub"), PathBuf::from);
        root.join(format!("models--{}", self.repository.replace('/', "--")))
    }

    fn at(&self, commit: &str, files: Option<Vec<String>>) -> Download {
        let snapshot = self.cache().join("snapshots").join(commit);
        let path = self.file.as_ref().map_or(snapshot.clone(), |file| snapshot.join(file));
        Download { path, files: files.filter(|_| self.file.is_none()), origin: self.pinned(commit) }
    }

    /// Fetches what the cache lacks, checking each file against the hash that the Hub states.
    pub fn download(&self, progress: &dyn Progress) -> Result<Download> {
        let cache = self.cache();
        let reference = cache.join("refs").join(&self.revision);
        if variable("HF_HUB_OFFLINE")
            .is_some_and(|value| !matches!(value.to_lowercase().as_str(), "0" | "false" | "no" | "off"))
        {
            let commit = fs::read_to_string(&reference).unwrap_or_else(|_| self.revision.clone());
            return Some(self.at(commit.trim(), None))
                .filter(|found| is_commit(commit.trim()) && found.path.exists())
                .ok_or_else(|| {
                    Error::environment(format!("{} is not in the cache, and HF_HUB_OFFLINE is set", self.repository))
                        .hint("unset it to download the model")
                });
        }

        let client = Client::new(&self.repository);
        let commit = client.commit(&self.revision)?;
        let wanted = selection::select(client.list(&commit)?, self)?;
        let missing: Vec<_> = wanted.iter().filter(|file| !cache.join("blobs").join(&file.hash).exists()).collect();
        let label = format!("Downloading {}", self.repository);
        let task = Task::begin(progress, &label, missing.iter().map(|file| file.size).sum(), Unit::Bytes);
        durable::create_folder(&cache.join("blobs"))?;
        missing
            .iter()
            .try_for_each(|file| client.download(&commit, file, &cache.join("blobs").join(&file.hash), &task))?;

        for file in &wanted {
            let link = cache.join("snapshots").join(&commit).join(&file.path);
            durable::create_folder(link.parent().unwrap_or(&cache))?;
            let target = format!("{}blobs/{}", "../".repeat(2 + file.path.matches('/').count()), file.hash);
            if let Err(error) = std::os::unix::fs::symlink(target, &link)
                && !link.exists()
            {
                return Err(error).cannot("create", &link);
            }
        }
        if self.revision != commit {
            durable::write(&reference, commit.as_bytes())?;
        }
        Ok(self.at(&commit, Some(wanted.into_iter().map(|file| file.path).collect())))
    }
}

/// Recognizes a model's folder in a Hub cache, or one of its snapshots, or a file in one.
pub fn in_cache(path: &Path) -> Result<Option<Download>> {
    let snapshots: Vec<_> =
        path.join("snapshots").read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    let snapshot = match (fs::read_to_string(path.join("refs/main")), &snapshots[..]) {
        (Ok(commit), _) if is_commit(commit.trim()) => path.join("snapshots").join(commit.trim()),
        (_, [only]) => only.clone(),
        (_, [first, ..]) if path.join("blobs").is_dir() => {
            return Err(Error::input(format!(
                "{} holds {} snapshots, and none is `main`",
                path.display(),
                snapshots.len()
            ))
            .hint(format!("name one, such as {}", first.display())));
        }
        _ => path.to_owned(),
    };
    let address = || {
        let (repository, rest) = snapshot.to_str()?.rsplit_once("/models--")?.1.split_once("/snapshots/")?;
        Address::parse(&format!("{SCHEME}{}@{rest}", repository.replacen("--", "/", 1)))
            .ok()
            .filter(|address| is_commit(&address.revision))
    };
    Ok(address().map(|address| Download {
        origin: address.pinned(&address.revision),
        path: snapshot.clone(),
        files: None,
    }))
}
