//! Fetches the blocks that an artifact needs, and admits only those that decode to their ids.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Moved, Remote, in_flight};
use crate::parallel::lock;
use crate::progress::{Task, Unit};
use crate::record::{Artifact, BlockId};
use crate::store::batch::Batch;
use crate::store::index::{Index, Location};
use crate::store::pack::Entry;
use crate::store::spool::Filling;
use crate::store::{Store, require_space};
use crate::{Error, Fault, Result};

const REQUEST_BYTES: u64 = 8 << 20;
/// What has arrived is published this often, so an interrupted pull loses no more.
const WAVE_BYTES: u64 = 128 << 20;

/// Cuts the blocks into runs of about `bytes`, and wherever neighbours may not be joined.
pub(super) fn runs(
    locations: &[Location],
    bytes: u64,
    may_join: impl Fn(&Location, &Location) -> bool,
) -> Vec<&[Location]> {
    let mut filled = 0;
    let joins = |a: &Location, b: &Location| {
        // A merged block is a few bytes that take long to decode, so those count too.
        filled += a.entry.footprint().max(u64::from(a.entry.size) / 16);
        let joins = filled < bytes && may_join(a, b);
        filled *= u64::from(joins);
        joins
    };
    locations.chunk_by(joins).collect()
}

/// One visit to a remote.
struct Pull<'a> {
    store: &'a Store,
    remote: &'a Remote,
    theirs: Index,
    moved: Moved,
    copies: Option<Filling>,
}

impl<'a> Pull<'a> {
    fn new(store: &'a Store, remote: &'a Remote, theirs: Index) -> Self {
        Self { store, remote, theirs, moved: Moved::default(), copies: None }
    }

    /// Returns the entries that turned out to be damaged.
    fn receive(&self, run: &[Location], batch: &Batch, task: &Task) -> Result<Vec<Arc<Entry>>> {
        let (first, last, path) = (&run[0].entry, &run[run.len() - 1].entry, lock(&run[0].pack.path).clone());
        let (bytes, mut damaged) =
            (self.remote.get_range(&path, first.offset..last.offset + u64::from(last.stored))?, Vec::new());
        for location @ Location { entry, .. } in run {
            let encoded = &bytes[(entry.offset - first.offset) as usize..][..entry.stored as usize];
            match self.store.bases(location).map(|bases| location.check(encoded, &bases)) {
                Ok(Ok(block)) => {
                    batch.write(Entry::clone(entry), encoded)?;
                    self.copies.iter().try_for_each(|copies| copies.offer(entry.id, &block))?;
                }
                Err(error) if error.fault != Fault::Damage => return Err(error),
                _ => damaged.push(entry.clone()),
            }
            task.advance(entry.footprint());
        }
        Ok(damaged)
    }

    /// Stops, and gives `false`, once it has met damaged encodings. Those are not tried again.
    fn receive_all(&mut self, locations: &[Location]) -> Result<bool> {
        let bytes_of =
            |locations: &[Location]| locations.iter().map(|location| location.entry.footprint()).sum::<u64>();
        let (store, bytes, temporary) = (self.store, bytes_of(locations), self.store.temporary_folder()?);
        require_space(&store.root, bytes, "free some space with `scruple drop`, `forget` and `gc`")?;
        let task = Task::begin(&*store.progress, &format!("Pulling from {}", self.remote.url), bytes, Unit::Bytes);
        for wave in runs(locations, WAVE_BYTES, |a, b| a.entry.level == b.entry.level) {
            let batch = Batch::new(&temporary, 0)?;
            let follows = |a: &Location, b: &Location| {
                Arc::ptr_eq(&a.pack, &b.pack) && a.entry.offset + u64::from(a.entry.stored) == b.entry.offset
            };
            let damaged =
                in_flight(&runs(wave, REQUEST_BYTES, follows), |run| self.receive(run, &batch, &task))?.concat();
            batch.finish()?.publish(&store.packs_folder())?;
            store.refresh(&mut *store.index()?)?;
            self.moved = Moved { blocks: self.moved.blocks + wave.len(), bytes: self.moved.bytes + bytes_of(wave) };
            if !damaged.is_empty() {
                let damaged: HashSet<_> = damaged.iter().map(Arc::as_ptr).collect();
                self.theirs = self.theirs.filtered(|entry| !damaged.contains(&Arc::as_ptr(entry)));
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the store has these blocks afterwards.
    fn fetch(&mut self, blocks: &[BlockId]) -> Result<bool> {
        loop {
            let (locations, is_whole) = Index::lacking(&*self.store.index()?, &self.theirs, blocks.iter().copied());
            if !is_whole || locations.is_empty() {
                return Ok(is_whole);
            }
            if self.receive_all(&locations)? {
                let index = self.store.index()?;
                return Ok(blocks.iter().all(|&block| index.is_whole(block)));
            }
        }
    }

    /// Whether the store has the artifact afterwards.
    fn artifact(&mut self, artifact: &Artifact, wants_copy: bool) -> Result<bool> {
        // The files' block lists come first, since they say what else is needed.
        let lists: Vec<_> = artifact.files.iter().map(|file| file.id).collect();
        if !self.fetch(&lists)? {
            return Ok(false);
        }
        self.copies = wants_copy.then(|| self.store.begin_copies(&lists)).transpose()?;
        let (is_whole, copies) = (self.fetch(&Vec::from_iter(self.store.blocks_of(artifact)?))?, self.copies.take());
        if is_whole {
            self.store.hold(artifact)?;
            copies.into_iter().try_for_each(|copies| self.store.finish_copies(copies))?;
        }
        Ok(is_whole)
    }
}

impl Store {
    /// Checks the whole store, and fetches good copies of the damaged blocks that the remote has.
    pub fn refetch_damaged(&self, remote: &Remote) -> Result<Moved> {
        let (damage, mut pull) = (self.check(&*self.progress)?, Pull::new(self, remote, self.index_of(remote)?));
        let [sound, unsound] = [true, false]
            .map(|wanted| Ok::<_, Error>(self.index()?.filtered(|entry| damage.sound.contains(&entry.id) == wanted)));
        let (sound, unsound) = (sound?, unsound?);
        let wanted = || unsound.packs().iter().flat_map(|pack| &pack.entries).map(|entry| entry.id);
        loop {
            let (locations, _) = Index::lacking(&sound, &pull.theirs, wanted());
            if locations.is_empty() || pull.receive_all(&locations)? {
                return Ok(pull.moved);
            }
        }
    }

    /// Also gives the artifacts that the remote could not supply.
    pub fn pull<'a>(&self, remote: &Remote, artifacts: &[&'a Artifact]) -> Result<(Moved, Vec<&'a Artifact>)> {
        let (mut pull, mut failed) = (Pull::new(self, remote, self.index_of(remote)?), Vec::new());
        for &artifact in artifacts {
            failed.extend((!pull.artifact(artifact, false)?).then_some(artifact));
        }
        Ok((pull.moved, failed))
    }

    /// Where to look for what the store lacks.
    pub fn set_remotes(&self, urls: Vec<String>) {
        *lock(&self.remotes) = urls;
    }

    fn obtain_from(&self, url: &str, artifact: &Artifact, name: &str, wants_copy: bool) -> Result<bool> {
        let (remote, listed) = lock(&self.last_visit).take_if(|(remote, _)| remote.url == url).unzip();
        let remote = remote.map_or_else(|| Remote::open(url).map(Arc::new), Ok)?;
        // The last listing mostly serves, but more may have been pushed since.
        for theirs in listed.map(Ok).into_iter().chain(std::iter::once_with(|| self.index_of(&remote))) {
            let mut pull = Pull::new(self, &remote, theirs?);
            if pull.artifact(artifact, wants_copy)? {
                *lock(&self.last_visit) = Some((remote.clone(), pull.theirs));
                return Ok(true);
            }
        }
        if remote.complete_artifacts()?.contains(&artifact.id) {
            return Err(Error::damage(format!("the remote {url} cannot supply {name}"))
                .cause("some of its blocks there are damaged or gone")
                .hint("run `scruple push --repair` in a clone that has it"));
        }
        Ok(false)
    }

    /// Whether the store has the artifact, after fetching it if need be. `name` is for messages.
    /// `wants_copy` says that it is about to be checked out on the store's disk.
    pub fn obtain(&self, artifact: &Artifact, name: &str, wants_copy: bool) -> Result<bool> {
        let (urls, mut failure) = (lock(&self.remotes).clone(), None);
        if self.has(artifact)? {
            return Ok(true);
        }
        for url in urls {
            match self.obtain_from(&url, artifact, name, wants_copy) {
                Ok(true) => return Ok(true),
                other => failure = other.err().or(failure),
            }
        }
        failure.map_or(Ok(false), Err)
    }
}
