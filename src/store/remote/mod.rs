//! Shares packs through a folder or an S3 bucket.
//!
//! Invariant: a remote only grows. Each object appears whole under a name that follows from its
//! content, so any number of people may push at once, and no clone's view can delete another's data.

mod credentials;
mod pull;
mod push;

use std::future::Future;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use object_store::{ObjectStore, ObjectStoreExt, PutPayload};

use super::index::{Index, Pack};
use super::{Store, durable, pack};
use crate::{Error, Fault, Result};

pub const S3_SCHEME: &str = "s3://";
const PACKS: &str = "packs";
/// Requests mostly wait, so more of them are in flight than there are processors.
const FEWEST_IN_FLIGHT: usize = 6;
const MOST_IN_FLIGHT: usize = 16;
/// The end of a pack that is fetched in the hope that it holds the whole index.
const TAIL_BYTES: u64 = 32 << 10;

pub struct Remote {
    pub url: String,
    objects: Box<dyn ObjectStore>,
    runtime: tokio::runtime::Runtime,
}

/// What a transfer moved.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Moved {
    pub blocks: usize,
    pub bytes: u64,
}

/// Does `work` on each item, several at a time, and stops at the first error.
fn in_flight<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let workers = rayon::current_num_threads().clamp(FEWEST_IN_FLIGHT, MOST_IN_FLIGHT);
    crate::parallel::in_flight(items.len(), workers, |(), at| work(&items[at]))
}

impl Remote {
    /// `url` is `s3://BUCKET[/PREFIX]`, or the absolute path of a folder.
    pub fn open(url: &str) -> Result<Self> {
        let unusable =
            |why: &dyn std::fmt::Display| Error::environment(format!("cannot use the remote {url}")).cause(why);
        let objects: Box<dyn ObjectStore> = match url.strip_prefix(S3_SCHEME) {
            Some(rest) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                let bucket =
                    credentials::builder()?.with_bucket_name(bucket).build().map_err(|error| unusable(&error))?;
                Box::new(object_store::prefix::PrefixStore::new(bucket, prefix))
            }
            None => {
                let folder = object_store::local::LocalFileSystem::new_with_prefix(url);
                Box::new(
                    folder.map_err(|error| unusable(&error).hint("check that its disk is mounted"))?.with_fsync(true),
                )
            }
        };
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
        Ok(Self { url: url.into(), objects, runtime: runtime.map_err(|error| unusable(&error))? })
    }

    /// The S3 client has retried with backoff by the time that this fails.
    fn wait<T>(&self, verb: &str, request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
        self.runtime.block_on(request).map_err(|error| {
            Error::environment(format!("cannot {verb} the remote {}", self.url))
                .cause(error)
                .hint("check the remote and your keys; run the command again to resume")
        })
    }

    pub fn put(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        self.wait("write to", self.objects.put(&name.into(), PutPayload::from(bytes))).map(drop)
    }

    /// A small object, if it is there.
    pub fn get(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.wait("read from", async {
            match self.objects.get(&name.into()).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                found => Ok(Some(found?.bytes().await?.into())),
            }
        })
    }

    fn get_range(&self, name: &Path, range: Range<u64>) -> Result<Vec<u8>> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        let bytes =
            self.wait("read from", self.objects.get_range(&name.to_string_lossy().as_ref().into(), range.clone()))?;
        let is_whole = bytes.len() as u64 == range.end - range.start;
        is_whole
            .then(|| bytes.into())
            .ok_or_else(|| Error::damage(format!("{} in the remote {} is cut short", name.display(), self.url)))
    }

    /// The names and sizes of the objects in a folder.
    fn list(&self, folder: &str) -> Result<Vec<(String, u64)>> {
        let listed = self.wait("list", self.objects.list_with_delimiter(Some(&folder.into())))?;
        Ok(listed
            .objects
            .into_iter()
            .filter_map(|object| Some((object.location.filename()?.to_owned(), object.size)))
            .collect())
    }

    fn packs(&self) -> Result<Vec<(String, u64)>> {
        let is_pack =
            |name: &str| name.strip_suffix(".pack").is_some_and(|stem| crate::record::BlockId::parse(stem).is_some());
        Ok(self.list(PACKS)?.into_iter().filter(|(name, _)| is_pack(name)).collect())
    }
}

impl Store {
    /// What the remote holds. A pack's name is its index's checksum, so an index is fetched only once.
    fn index_of(&self, remote: &Remote) -> Result<Index> {
        let cache = self.root.join("remote-indexes");
        durable::create_folder(&cache)?;
        let read = |(name, size): &(String, u64)| {
            let (path, cached) = (Path::new(PACKS).join(name), cache.join(format!("{name}-{size}")));
            let parse = |read: &mut dyn FnMut(Range<u64>) -> Result<Vec<u8>>| {
                pack::parse_index(&format!("{} in the remote {}", path.display(), remote.url), *size, read)
            };
            let part_of = |tail: &[u8], range: Range<u64>| {
                let start = tail.len().checked_sub((size - range.start) as usize)?;
                Some(tail[start..][..(range.end - range.start) as usize].to_vec())
            };
            let (known, mut tail) = (std::fs::read(&cached).unwrap_or_default(), Vec::new());
            let entries = parse(&mut |range| part_of(&known, range).ok_or_else(|| Error::damage("it is not cached")))
                .or_else(|_| {
                    let entries = parse(&mut |range| {
                        if part_of(&tail, range.clone()).is_none() {
                            tail = remote.get_range(&path, range.start.min(size.saturating_sub(TAIL_BYTES))..*size)?;
                        }
                        Ok(part_of(&tail, range).expect("it was fetched"))
                    });
                    entries.inspect(|_| _ = std::fs::write(&cached, &tail))
                });
            let entries = match entries {
                Err(error) if error.fault == Fault::Damage => return Ok(Err(error)),
                entries => entries?,
            };
            Ok(Ok(Arc::new(Pack { path: Mutex::new(path), entries })))
        };
        let mut index = Index::default();
        for pack in in_flight(&remote.packs()?, read)? {
            match pack {
                Ok(pack) => index.add(pack),
                Err(error) => self
                    .progress
                    .warn(&format!("{error}; it can be deleted once `scruple fsck --remote` finds no damage")),
            }
        }
        Ok(index)
    }
}
