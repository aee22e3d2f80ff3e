//! Imports each version of a model that git-lfs or DVC tracks, from the objects that its clone holds.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::git::{Git, fields};
use super::{Added, Commit, Repo, RepoPath};
use crate::record::{Sha256, is_safe_path};
use crate::store::durable;
use crate::{Error, IoContext, Result};

/// One file of one version.
enum Content {
    Bytes(Vec<u8>),
    /// A file in the other tool's cache, with its SHA-256 if that is known.
    Cached(PathBuf, Option<Sha256>),
}

/// A path in another git repository.
struct Tracked {
    git: Git,
    path: String,
    is_dvc: bool,
    /// git-lfs's objects, or DVC's cache.
    cache: PathBuf,
}

impl Tracked {
    fn find(source: &Path) -> Result<Option<Self>> {
        let Some(folder) = source.ancestors().find(|folder| folder.is_dir()) else { return Ok(None) };
        let Some(found) =
            Git::at(folder).ask(&["rev-parse", "--path-format=absolute", "--show-toplevel", "--git-common-dir"])?
        else {
            return Ok(None);
        };
        let Some((root, common)) = found.split_once('\n').map(|(root, common)| (Path::new(root), Path::new(common)))
        else {
            return Ok(None);
        };
        let real =
            folder.canonicalize().cannot("open", folder)?.join(source.strip_prefix(folder).expect("it is an ancestor"));
        let (git, Ok(path)) = (Git::at(root), real.strip_prefix(root)) else { return Ok(None) };
        let path = path.to_string_lossy().trim_end_matches('/').to_owned();
        if git.ask(&["cat-file", "-e", &format!("HEAD:{path}.dvc")])?.is_some() {
            let setting = |file: &str| {
                Some(
                    ini::Ini::load_from_file_noescape(root.join(".dvc").join(file))
                        .ok()?
                        .get_from(Some("cache"), "dir")?
                        .to_owned(),
                )
            };
            let cache =
                root.join(".dvc").join(setting("config.local").or_else(|| setting("config")).unwrap_or("cache".into()));
            return Ok(Some(Self { git, path, is_dvc: true, cache }));
        }
        let pointers = git.ask(&[
            "grep",
            "-l",
            "^version https://git-lfs.github.com/spec/",
            "HEAD",
            "--",
            &format!(":(literal){path}"),
        ])?;
        Ok(pointers.map(|_| Self { git, path, is_dvc: false, cache: common.join("lfs/objects") }))
    }

    fn pathspec(&self) -> String {
        format!(":(literal){}{}", self.path, if self.is_dvc { ".dvc" } else { "" })
    }

    fn dvc_files(&self, pointer: &[u8]) -> Option<Vec<(String, Content)>> {
        #[derive(Deserialize)]
        struct Entry {
            md5: String,
            #[serde(default)]
            relpath: String,
        }
        #[derive(Deserialize)]
        struct Pointer {
            outs: Vec<Entry>,
        }
        let object = |md5: &str| {
            let (first, rest) = md5
                .split_at_checked(2)
                .filter(|_| md5.trim_end_matches(".dir").bytes().all(|byte| byte.is_ascii_hexdigit()))?;
            ["files/md5", ""]
                .map(|layout| self.cache.join(layout).join(first).join(rest))
                .into_iter()
                .find(|path| path.is_file())
        };
        let out = serde_saphyr::from_str::<Pointer>(std::str::from_utf8(pointer).ok()?).ok()?.outs.pop()?;
        let entries: Vec<Entry> = if out.md5.ends_with(".dir") {
            serde_json::from_slice(&std::fs::read(object(&out.md5)?).ok()?).ok()?
        } else {
            vec![out]
        };
        entries.into_iter().map(|entry| Some((entry.relpath, Content::Cached(object(&entry.md5)?, None)))).collect()
    }

    fn lfs_file(&self, bytes: Vec<u8>) -> Option<Content> {
        if crate::text::refuse_lfs_pointer(&bytes, bytes.len() as u64, "").is_ok() {
            return Some(Content::Bytes(bytes));
        }
        let hash = Sha256::parse(
            std::str::from_utf8(&bytes).ok()?.lines().find_map(|line| line.strip_prefix("oid sha256:"))?,
        )?;
        let name = hash.to_string();
        Some(self.cache.join(&name[..2]).join(&name[2..4]).join(&name))
            .filter(|path| path.is_file())
            .map(|path| Content::Cached(path, Some(hash)))
    }

    /// The files at a commit, by their paths within the model. `None` if the cache lacks any.
    fn files_at(&self, commit: &str) -> Result<Option<Vec<(String, Content)>>> {
        let listing = self.git.run(&["ls-tree", "-r", "-z", commit, "--", &self.pathspec()])?;
        let entries = fields(&listing).filter(|line| line.starts_with("100")).filter_map(|line| line.split_once('\t'));
        let (ids, paths): (Vec<_>, Vec<_>) =
            entries.map(|(about, path)| (about.rsplit(' ').next().unwrap_or_default(), path)).unzip();
        let blobs = self.git.blobs(&ids)?;
        let inner = |path: &str| path[self.path.len()..].trim_start_matches('/').to_owned();
        let files = match self.is_dvc {
            true => blobs.first().and_then(|pointer| self.dvc_files(pointer)),
            false => {
                paths.into_iter().zip(blobs).map(|(path, bytes)| Some((inner(path), self.lfs_file(bytes)?))).collect()
            }
        };
        Ok(files
            .filter(|files| !files.is_empty() && files.iter().all(|(path, _)| path.is_empty() || is_safe_path(path))))
    }
}

impl Repo {
    /// Commits each version in turn, oldest first, as the child of the one before. Returns the last,
    /// or `None` if neither tool tracks `source` or none of its versions is in the cache.
    pub fn import_history(
        &mut self,
        source: &str,
        path: &RepoPath,
        parents: &[String],
        commit: &Commit,
    ) -> Result<Option<(Added, Option<String>)>> {
        let located = self.locate(source);
        if source.starts_with(crate::hub::SCHEME) || located == self.on_disk(path) {
            return Ok(None);
        }
        let Some(tracked) = Tracked::find(&located)? else { return Ok(None) };
        let log = tracked.git.run(&[
            "log",
            "-z",
            "--first-parent",
            "--reverse",
            "--no-show-signature",
            "--format=%H%x00%s%n%nFirst committed by %an on %aI, as %h.",
            "--",
            &tracked.pathspec(),
        ])?;
        let (log, mut parents, mut last) = (fields(&log).collect::<Vec<_>>(), parents.to_vec(), None);
        for [original, message] in log.as_chunks().0 {
            let Some(files) = tracked.files_at(original)? else {
                let fetch = if tracked.is_dvc { "dvc fetch --all-commits" } else { "git lfs fetch --all" };
                self.progress.warn(&format!(
                    "the version in {} is left out, because its clone lacks some files; `{fetch}` there gets them",
                    &original[..8]
                ));
                continue;
            };
            let scratch = self.scratch()?;
            let version = scratch.path().join(located.file_name().unwrap_or("model".as_ref()));
            for (inner, content) in &files {
                let file = super::copy::file_at(&version, inner);
                durable::create_folder(file.parent().unwrap_or(&version))?;
                match content {
                    Content::Bytes(bytes) => std::fs::write(&file, bytes),
                    Content::Cached(object, _) => std::os::unix::fs::symlink(object, &file),
                }
                .cannot("write", &file)?;
            }
            let require_sound = |artifact: &crate::record::Artifact| {
                let is_wrong = |(inner, content): &&(String, Content)| matches!(content, Content::Cached(_, Some(hash)) if artifact.files.iter().any(|file| file.path == *inner && file.sha256 != *hash));
                files.iter().find(is_wrong).map_or(Ok(()), |(inner, _)| {
                    Err(Error::damage(format!(
                        "git-lfs's object for {source}/{inner} in {} does not match its hash",
                        &original[..8]
                    ))
                    .hint("run `git lfs fsck` there"))
                })
            };
            let commit = if let Commit::No = commit { Commit::No } else { Commit::Own((*message).into()) };
            let (added, commit) =
                self.import_checked(&version.to_string_lossy(), path, &parents, &commit, false, require_sound)?;
            (parents, last) = (vec![self.tracked(path)?.record.id().to_string()], Some((added, commit)));
        }
        // Edits that were never committed there are the newest version.
        let is_edited = tracked.is_dvc
            || tracked
                .git
                .ask(&["diff", "--name-only", "HEAD", "--", &tracked.pathspec()])?
                .is_some_and(|names| !names.is_empty());
        if let Some((added, _)) = last.as_ref().filter(|_| is_edited && located.exists()) {
            let copy = self.outside(source)?.copy;
            if self.with_cache(|cache| self.examine(copy, cache))?.id() != Some(added.id) {
                last = Some(self.import(source, path, &parents, commit, false)?);
            }
        }
        Ok(last)
    }
}
