//! Sends a remote the blocks that it lacks, as they are stored.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Moved, PACKS, Remote, in_flight};
use crate::Result;
use crate::progress::{Task, Unit};
use crate::record::{Artifact, ArtifactId};
use crate::store::index::{Index, Location};
use crate::store::pack::{self, Entry};
use crate::store::{Damage, Store};

/// Each is one request, and so the most that an interruption can waste on one connection.
const PACK_BYTES: u64 = 16 << 20;
/// The folder of empty objects that name the artifacts whose every block has arrived.
const COMPLETE: &str = "complete";

impl Remote {
    pub fn complete_artifacts(&self) -> Result<HashSet<ArtifactId>> {
        Ok(self.list(COMPLETE)?.iter().filter_map(|(name, _)| ArtifactId::parse(name)).collect())
    }
}

impl Store {
    fn send(&self, remote: &Remote, locations: &[Location], task: &Task) -> Result<()> {
        let (mut bytes, mut entries) = (Vec::new(), Vec::new());
        for location in locations {
            let encoded = location.encoded()?;
            // Damage must not spread from here to everyone else.
            location.check(&encoded, &self.bases(location)?)?;
            entries.push(Arc::new(Entry { offset: bytes.len() as u64, ..Entry::clone(&location.entry) }));
            bytes.extend(encoded);
        }
        let (ending, name) = pack::ending(&entries);
        bytes.extend(ending);
        let size = bytes.len() as u64;
        remote.put(&format!("{PACKS}/{name}"), bytes).map(|()| task.advance(size))
    }

    /// The artifacts must be in the store. What `damage` found in the remote is sent again.
    pub fn push(&self, remote: &Remote, artifacts: &[&Artifact], damage: Option<&Damage>) -> Result<Moved> {
        let mut theirs = self.index_of(remote)?;
        if let Some(damage) = damage {
            theirs = theirs.filtered(|entry| damage.sound.contains(&entry.id));
        }
        let blocks = artifacts.iter().map(|artifact| self.blocks_of(artifact)).collect::<Result<Vec<_>>>()?;
        let (locations, _) = Index::lacking(&theirs, &*self.index()?, blocks.into_iter().flatten());
        let moved =
            Moved { blocks: locations.len(), bytes: locations.iter().map(|location| location.entry.footprint()).sum() };
        let task = Task::begin(&*self.progress, &format!("Pushing to {}", remote.url), moved.bytes, Unit::Bytes);
        // Bases arrive before what rests on them.
        for level in locations.chunk_by(|a, b| a.entry.level == b.entry.level) {
            in_flight(&super::pull::runs(level, PACK_BYTES, |_, _| true), |run| self.send(remote, run, &task))?;
        }
        let known = remote.complete_artifacts()?;
        let new: Vec<_> = artifacts.iter().filter(|artifact| !known.contains(&artifact.id)).collect();
        in_flight(&new, |artifact| remote.put(&format!("{COMPLETE}/{}", artifact.id), Vec::new())).map(|_| moved)
    }

    /// Downloads every pack and decodes every block. Also gives the artifacts that cannot be read from it.
    pub fn check_remote<'a>(&self, remote: &Remote, artifacts: &[&'a Artifact]) -> Result<(Damage, Vec<&'a Artifact>)> {
        let (scratch, packs) = (crate::store::durable::Scratch::within(&self.temporary_folder()?)?, remote.packs()?);
        let (copy, bytes) =
            (Self::open(scratch.path(), self.progress.clone()), packs.iter().map(|(_, size)| size).sum());
        crate::store::require_space(scratch.path(), bytes, "a check needs room for a copy of the remote")?;
        crate::store::durable::create_folder(&copy.packs_folder())?;
        let task = Task::begin(&*self.progress, &format!("Reading {}", remote.url), bytes, Unit::Bytes);
        in_flight(&packs, |(name, size)| {
            let (bytes, path) =
                (remote.get_range(&std::path::Path::new(PACKS).join(name), 0..*size)?, copy.packs_folder().join(name));
            crate::IoContext::cannot(std::fs::write(&path, bytes), "write", &path).map(|()| task.advance(*size))
        })?;
        drop(task);
        let (mut damage, mut affected) = (copy.check(&*self.progress)?, Vec::new());
        for error in damage.faults.iter_mut().chain(&mut damage.broken_packs) {
            error.message = error.message.replace(&*copy.root.to_string_lossy(), &remote.url);
        }
        for &artifact in artifacts {
            affected.extend((!copy.is_intact(artifact, &damage)?).then_some(artifact));
        }
        Ok((damage, affected))
    }
}
