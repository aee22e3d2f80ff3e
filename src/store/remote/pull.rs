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
use crate::store::{Store, durable, require_space};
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

impl Store {
    /// Returns the entries that turned out to be damaged.
    fn receive(&self, remote: &Remote, run: &[Location], batch: &Batch, task: &Task) -> Result<Vec<Arc<Entry>>> {
        let (first, last, path) = (&run[0].entry, &run[run.len() - 1].entry, lock(&run[0].pack.path).clone());
        let (bytes, mut damaged) =
            (remote.get_range(&path, first.offset..last.offset + u64::from(last.stored))?, Vec::new());
        for location @ Location { entry, .. } in run {
            let encoded = &bytes[(entry.offset - first.offset) as usize..][..entry.stored as usize];
            match self.bases(location).map(|bases| location.check(encoded, &bases)) {
                Ok(Ok(())) => batch.write(Entry::clone(entry), encoded)?,
                Err(error) if error.fault != Fault::Damage => return Err(error),
                _ => damaged.push(entry.clone()),
            }
            task.advance(entry.footprint());
        }
        Ok(damaged)
    }

    /// Stops, and gives `false`, once it has met damaged encodings. Those are taken out of `theirs`.
    fn receive_all(
        &self,
        remote: &Remote,
        theirs: &mut Index,
        locations: &[Location],
        moved: &mut Moved,
    ) -> Result<bool> {
        let bytes_of =
            |locations: &[Location]| locations.iter().map(|location| location.entry.footprint()).sum::<u64>();
        let (bytes, temporary) = (bytes_of(locations), self.root.join("tmp"));
        self.share().and_then(|()| durable::create_folder(&temporary)).and_then(|()| self.share())?;
        require_space(&self.root, bytes, "free some space with `scruple drop`, `forget` and `gc`")?;
        let task = Task::begin(&*self.progress, &format!("Pulling from {}", remote.url), bytes, Unit::Bytes);
        for wave in runs(locations, WAVE_BYTES, |a, b| a.entry.level == b.entry.level) {
            let batch = Batch::new(&temporary, 0)?;
            let follows = |a: &Location, b: &Location| {
                Arc::ptr_eq(&a.pack, &b.pack) && a.entry.offset + u64::from(a.entry.stored) == b.entry.offset
            };
            let damaged =
                in_flight(&runs(wave, REQUEST_BYTES, follows), |run| self.receive(remote, run, &batch, &task))?
                    .concat();
            batch.finish()?.publish(&self.packs_folder())?;
            self.refresh(&mut *self.index()?)?;
            *moved = Moved { blocks: moved.blocks + wave.len(), bytes: moved.bytes + bytes_of(wave) };
            if !damaged.is_empty() {
                let damaged: HashSet<_> = damaged.iter().map(Arc::as_ptr).collect();
                *theirs = theirs.filtered(|entry| !damaged.contains(&Arc::as_ptr(entry)));
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the store has these blocks afterwards.
    fn fetch(&self, remote: &Remote, theirs: &mut Index, blocks: &[BlockId], moved: &mut Moved) -> Result<bool> {
        loop {
            let (locations, is_whole) = Index::lacking(&*self.index()?, theirs, blocks.iter().copied());
            if !is_whole || locations.is_empty() {
                return Ok(is_whole);
            }
            if self.receive_all(remote, theirs, &locations, moved)? {
                let index = self.index()?;
                return Ok(blocks.iter().all(|&block| index.is_whole(block)));
            }
        }
    }

    /// Checks the whole store, and fetches good copies of the damaged blocks that the remote has.
    pub fn refetch_damaged(&self, remote: &Remote) -> Result<Moved> {
        let (damage, mut theirs, mut moved) = (self.check(&*self.progress)?, self.index_of(remote)?, Moved::default());
        let [sound, unsound] = [true, false]
            .map(|wanted| Ok::<_, Error>(self.index()?.filtered(|entry| damage.sound.contains(&entry.id) == wanted)));
        let (sound, unsound) = (sound?, unsound?);
        let wanted = || unsound.packs().iter().flat_map(|pack| &pack.entries).map(|entry| entry.id);
        loop {
            let (locations, _) = Index::lacking(&sound, &theirs, wanted());
            if locations.is_empty() || self.receive_all(remote, &mut theirs, &locations, &mut moved)? {
                return Ok(moved);
            }
        }
    }

    /// Also gives the artifacts that the remote could not supply.
    pub fn pull<'a>(&self, remote: &Remote, artifacts: &[&'a Artifact]) -> Result<(Moved, Vec<&'a Artifact>)> {
        let (mut theirs, mut moved, mut failed) = (self.index_of(remote)?, Moved::default(), Vec::new());
        for &artifact in artifacts {
            // The files' block lists come first, since they say what else is needed.
            let lists: Vec<_> = artifact.files.iter().map(|file| file.id).collect();
            if self.fetch(remote, &mut theirs, &lists, &mut moved)?
                && self.fetch(remote, &mut theirs, &Vec::from_iter(self.blocks_of(artifact)?), &mut moved)?
            {
                self.hold(artifact)?;
            } else {
                failed.push(artifact);
            }
        }
        Ok((moved, failed))
    }

    /// Where to look for what the store lacks.
    pub fn set_remotes(&self, urls: Vec<String>) {
        *lock(&self.remotes) = urls;
    }

    /// Whether the store has the artifact, after fetching it if need be. `name` is for messages.
    pub fn obtain(&self, artifact: &Artifact, name: &str) -> Result<bool> {
        let (urls, mut failure) = (lock(&self.remotes).clone(), None);
        if self.has(artifact)? {
            return Ok(true);
        }
        for url in urls {
            let fetch = |remote: Remote| match self.pull(&remote, &[artifact])? {
                (_, failed) if failed.is_empty() => Ok(true),
                _ if remote.complete_artifacts()?.contains(&artifact.id) => {
                    Err(Error::damage(format!("the remote {url} cannot supply {name}"))
                        .cause("some of its blocks there are damaged or gone")
                        .hint("run `scruple push --repair` in a clone that has it"))
                }
                _ => Ok(false),
            };
            match Remote::open(&url).and_then(fetch) {
                Ok(true) => return Ok(true),
                other => failure = other.err().or(failure),
            }
        }
        failure.map_or(Ok(false), Err)
    }
}
