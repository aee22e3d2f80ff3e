//! Imports each version of a model that git-lfs or DVC tracks, from the objects that its clone holds.

use std::fs::File;
use std::path::{Path, PathBuf};

use md5::{Digest, Md5};
use rayon::prelude::*;
use serde::Deserialize;

use super::git::{Git, fields};
use super::{Added, Commit, Repo, RepoPath};
use crate::format::hex_digest;
use crate::record::{Artifact, Sha256, is_safe_path};
use crate::store::durable;
use crate::{Error, IoContext, Result};

const FETCH: &str = "`git lfs fetch --all` or `dvc fetch --all-commits` there gets them";
/// DVC 3 keeps its objects here. Earlier versions hashed text with its line ends changed.
const PLAINLY_HASHED: &str = "files/md5";

/// One file of one version.
enum Content {
    Bytes(Vec<u8>),
    /// A file on disk, with its hash if that is known.
    Linked(PathBuf, Option<Hash>),
}

enum Hash {
    Lfs(Sha256),
    /// MD5, in hexadecimal.
    Dvc(String),
}

/// By their paths within the model.
type Contents = Vec<(String, Content)>;

struct Version {
    commit: String,
    message: String,
    /// Where the model was then.
    path: String,
}

/// A path in another git repository.
struct Tracked {
    git: Git,
    path: String,
    lfs_objects: PathBuf,
    dvc_cache: Option<PathBuf>,
}

fn pathspecs(path: &str) -> [String; 2] {
    if path.is_empty() {
        [".".into(), ".".into()]
    } else {
        ["", ".dvc"].map(|suffix| format!(":(literal){path}{suffix}"))
    }
}

fn is_lfs_pointer(bytes: &[u8]) -> bool {
    crate::text::refuse_lfs_pointer(bytes, bytes.len() as u64, "").is_err()
}

impl Tracked {
    fn find(source: &Path) -> Result<Option<Self>> {
        let Some(folder) = source.ancestors().find(|folder| folder.is_dir()) else { return Ok(None) };
        let found =
            Git::at(folder).ask(&["rev-parse", "--path-format=absolute", "--show-toplevel", "--git-common-dir"])?;
        let Some((root, common)) = found.as_ref().and_then(|found| found.split_once('\n')) else { return Ok(None) };
        let real =
            folder.canonicalize().cannot("open", folder)?.join(source.strip_prefix(folder).expect("it is an ancestor"));
        let (git, Ok(path)) = (Git::at(Path::new(root)), real.strip_prefix(root)) else { return Ok(None) };
        let path = path.to_string_lossy().trim_end_matches('/').to_owned();
        let [own, beside] = pathspecs(&path);
        let pointer = "^(version https://git-lfs.github.com/spec/|outs:)";
        let pointers = git.ask(&["grep", "-l", "-E", pointer, "HEAD", "--", &own, &beside])?;
        let cache_of = |project: PathBuf| {
            let setting = |file| {
                Some(
                    ini::Ini::load_from_file_noescape(project.join(file))
                        .ok()?
                        .get_from(Some("cache"), "dir")?
                        .to_owned(),
                )
            };
            project.join(setting("config.local").or_else(|| setting("config")).unwrap_or("cache".into()))
        };
        let dvc_cache =
            real.ancestors().map(|folder| folder.join(".dvc")).find(|project| project.is_dir()).map(cache_of);
        Ok(pointers.map(|_| Self { git, path, lfs_objects: Path::new(common).join("lfs/objects"), dvc_cache }))
    }

    /// Oldest first, through any renames.
    fn versions(&self, path: &str, until: &str) -> Result<Vec<Version>> {
        let format = "--format=%H%x00%s%n%nFirst committed by %an on %aI, as %H.";
        let [own, beside] = pathspecs(path);
        let log = self.git.run(&[
            "log",
            "-z",
            "--first-parent",
            "--reverse",
            "--no-show-signature",
            format,
            until,
            "--",
            &own,
            &beside,
        ])?;
        let version = |[commit, message]: &[&str; 2]| Version {
            commit: (*commit).into(),
            message: (*message).into(),
            path: path.into(),
        };
        let versions: Vec<_> = fields(&log).collect::<Vec<_>>().as_chunks().0.iter().map(version).collect();
        let Some(first) = versions.first().map(|first| &first.commit) else { return Ok(versions) };
        let renames = self.git.run(&[
            "diff-tree",
            "-r",
            "-z",
            "-M",
            "--name-status",
            "--diff-filter=R",
            "--no-commit-id",
            first,
        ])?;
        let renames: Vec<_> = fields(&renames).collect();
        let former = renames.as_chunks().0.iter().find_map(|[_, from, to]| {
            from.strip_suffix(
                to.strip_prefix(path).filter(|rest| rest.is_empty() || rest.starts_with('/') || *rest == ".dvc")?,
            )
        });
        let earlier = former.map_or(Ok(Vec::new()), |former| self.versions(former, &format!("{first}^")))?;
        Ok(earlier.into_iter().chain(versions).collect())
    }

    fn dvc_files(&self, place: &str, pointer: &[u8]) -> Option<Contents> {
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
        let cache = self.dvc_cache.as_ref()?;
        let object = |md5: &str| {
            let (first, rest) = md5
                .split_at_checked(2)
                .filter(|_| md5.trim_end_matches(".dir").bytes().all(|byte| byte.is_ascii_hexdigit()))?;
            [PLAINLY_HASHED, ""]
                .map(|layout| cache.join(layout).join(first).join(rest))
                .into_iter()
                .find(|path| path.is_file())
        };
        let out = serde_saphyr::from_str::<Pointer>(std::str::from_utf8(pointer).ok()?).ok()?.outs.pop()?;
        let entries: Vec<Entry> = if out.md5.ends_with(".dir") {
            serde_json::from_slice(&std::fs::read(object(&out.md5)?).ok()?).ok()?
        } else {
            vec![out]
        };
        let file = |Entry { md5, relpath }| {
            let object = object(&md5)?;
            let hash = object.starts_with(cache.join(PLAINLY_HASHED)).then_some(Hash::Dvc(md5));
            Some((format!("{place}/{relpath}").trim_matches('/').into(), Content::Linked(object, hash)))
        };
        entries.into_iter().map(file).collect()
    }

    fn lfs_file(&self, pointer: &[u8]) -> Option<Content> {
        let hash = Sha256::parse(
            std::str::from_utf8(pointer).ok()?.lines().find_map(|line| line.strip_prefix("oid sha256:"))?,
        )?;
        let name = hash.to_string();
        let object = self.lfs_objects.join(&name[..2]).join(&name[2..4]).join(&name);
        object.is_file().then_some(Content::Linked(object, Some(Hash::Lfs(hash))))
    }

    fn is_bookkeeping(&self, inner: &str) -> bool {
        let is_of_dvc = |part: &str| part.ends_with(".dvc") || [".gitignore", ".dvcignore"].contains(&part);
        inner.split('/').any(|part| part == ".git" || self.dvc_cache.is_some() && is_of_dvc(part))
    }

    /// `None` if a cache lacks any file.
    fn files_at(&self, Version { commit, path, .. }: &Version) -> Result<Option<Contents>> {
        let [own, beside] = pathspecs(path);
        let listing = self.git.run(&["ls-tree", "-r", "-z", commit, "--", &own, &beside])?;
        let entries = fields(&listing).filter(|line| line.starts_with("100")).filter_map(|line| line.split_once('\t'));
        let (ids, paths): (Vec<_>, Vec<_>) =
            entries.map(|(about, path)| (about.rsplit(' ').next().unwrap_or_default(), path)).unzip();
        let files_of = |(file, bytes): (&str, Vec<u8>)| {
            let inner = file[path.len()..].trim_start_matches('/');
            match inner.strip_suffix(".dvc") {
                Some(place) => self.dvc_files(place, &bytes),
                None if self.is_bookkeeping(inner) => Some(Vec::new()),
                None if is_lfs_pointer(&bytes) => Some(vec![(inner.into(), self.lfs_file(&bytes)?)]),
                None => Some(vec![(inner.into(), Content::Bytes(bytes))]),
            }
        };
        let files: Option<Vec<_>> = paths.into_iter().zip(self.git.blobs(&ids)?).map(files_of).collect();
        let is_sound =
            |files: &Contents| !files.is_empty() && files.iter().all(|(path, _)| path.is_empty() || is_safe_path(path));
        Ok(files.map(|files| files.into_iter().flatten().collect()).filter(is_sound))
    }

    /// `None` if a pointer still stands for any file.
    fn files_on_disk(&self, source: &Path) -> Option<Contents> {
        let inner = |path: &Path| path.strip_prefix(source).unwrap_or(path).to_string_lossy().into_owned();
        let mut files = Vec::new();
        for entry in walkdir::WalkDir::new(source)
            .follow_links(true)
            .into_iter()
            .filter_entry(|entry| entry.file_name() != ".git")
        {
            let path = entry.ok()?.into_path();
            let is_small = path.metadata().is_ok_and(|file| file.len() < 1024);
            let is_unfetched =
                path.extension().is_some_and(|extension| extension == "dvc") && !path.with_extension("").exists();
            if is_unfetched || is_small && std::fs::read(&path).is_ok_and(|bytes| is_lfs_pointer(&bytes)) {
                return None;
            }
            if path.is_file() && !self.is_bookkeeping(&inner(&path)) {
                files.push((inner(&path), Content::Linked(path, None)));
            }
        }
        Some(files).filter(|files| !files.is_empty())
    }
}

fn lay_out(files: &Contents, folder: &Path) -> Result<()> {
    files.iter().try_for_each(|(inner, content)| {
        let file = super::copy::file_at(folder, inner);
        durable::create_folder(file.parent().unwrap_or(folder))?;
        match content {
            Content::Bytes(bytes) => std::fs::write(&file, bytes),
            Content::Linked(object, _) => std::os::unix::fs::symlink(object, &file),
        }
        .cannot("write", &file)
    })
}

fn require_hashes(files: &Contents, artifact: &Artifact) -> Result<()> {
    files.par_iter().try_for_each(|(inner, content)| {
        let Content::Linked(object, Some(hash)) = content else { return Ok(()) };
        let (is_damaged, hint) = match hash {
            Hash::Lfs(hash) => (
                artifact.files.iter().any(|file| file.path == *inner && file.sha256 != *hash),
                "run `git lfs fsck` there",
            ),
            Hash::Dvc(hash) => {
                let found = hex_digest(&mut File::open(object).cannot("open", object)?, Md5::new());
                (found.cannot("read", object)? != *hash, "remove it and run `dvc fetch --all-commits` there")
            }
        };
        if is_damaged {
            return Err(Error::damage(format!("{} does not match its hash", object.display())).hint(hint));
        }
        Ok(())
    })
}

impl Repo {
    /// Commits each version that is not here yet as the child of the one before, and last of all what
    /// is on disk. Returns the newest, or `None` if neither tool tracks `source`.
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
        let (mut versions, on_disk) = (tracked.versions(&tracked.path, "HEAD")?, tracked.files_on_disk(&located));
        if on_disk.is_none() && versions.last().map(|newest| tracked.files_at(newest)).transpose()?.flatten().is_none()
        {
            return Err(Error::input(format!(
                "the newest version of {source} is neither on disk nor in its clone's cache"
            ))
            .hint(FETCH));
        }
        let earlier =
            self.git.ask(&["log", "--format=%b", "--", &format!(":(literal){}", path.sidecar())])?.unwrap_or_default();
        let done = versions
            .iter()
            .rposition(|version| earlier.contains(&version.commit))
            .filter(|_| self.tracked(path).is_ok());
        let mut steps = Vec::new();
        for version in versions.drain(done.map_or(0, |last| last + 1)..) {
            match (tracked.files_at(&version)?, commit) {
                (None, _) => self.progress.warn(&format!(
                    "the version in {} is left out, because its clone lacks some files; {FETCH}",
                    &version.commit[..8]
                )),
                (Some(files), Commit::No) => steps.push((files, Commit::No)),
                (Some(files), _) => steps.push((files, Commit::Own(version.message))),
            }
        }
        let held = |stored: super::Stored| (Added::new(path, stored.artifact(), false), None);
        let mut last = done.map(|_| self.tracked(path)).transpose()?.map(held);
        for (files, commit) in steps.into_iter().chain(on_disk.map(|files| (files, commit.clone()))) {
            let scratch = self.scratch()?;
            let folder = scratch.path().join(located.file_name().unwrap_or("model".as_ref()));
            lay_out(&files, &folder)?;
            let (folder, mut parents) = (folder.to_string_lossy(), parents.to_vec());
            if let Some((added, _)) = &last {
                let copy = self.outside(&folder)?.copy;
                if self.with_cache(|cache| self.examine(copy, cache))?.id() == Some(added.id) {
                    continue;
                }
                parents = vec![self.tracked(path)?.record.id().to_string()];
            }
            last = Some(self.import_checked(&folder, path, &parents, &commit, false, |artifact| {
                require_hashes(&files, artifact)
            })?);
        }
        Ok(last)
    }
}
