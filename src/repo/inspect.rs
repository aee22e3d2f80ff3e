//! Whole-repository questions: is everything intact, and what takes the space?

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde::Serialize;

use super::Repo;
use super::path::record_file;
use super::snapshot::Sidecars;
use crate::Result;
use crate::record::{Artifact, ArtifactId, Kind, Outcome, Product, Record, RecordSet};
use crate::store::Usage;

#[derive(Debug, Serialize)]
pub struct Fsck {
    /// The one that was checked in place of the store.
    pub remote: Option<String>,
    pub records: usize,
    pub blocks: usize,
    pub bytes: u64,
    /// What is damaged. Empty when all is well.
    pub problems: Vec<String>,
    /// The artifacts that cannot be read because of it.
    pub affected: Vec<String>,
    /// Artifacts whose bytes it has never had, which is no damage.
    pub absent: Vec<String>,
    /// Artifacts whose bytes were released and freed.
    pub forgotten: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct ArtifactSpace {
    pub name: String,
    pub id: ArtifactId,
    pub kind: Kind,
    pub size: u64,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Debug, Serialize)]
pub struct Space {
    pub artifacts: Vec<ArtifactSpace>,
    /// What plain copies of them would take.
    pub size: u64,
    /// What the store's packs take.
    pub stored: u64,
}

fn artifacts<'a>(records: impl IntoIterator<Item = &'a Arc<Record>>) -> BTreeMap<ArtifactId, &'a Artifact> {
    records.into_iter().filter_map(|record| record.artifact()).map(|artifact| (artifact.id, artifact)).collect()
}

impl Repo {
    /// The artifacts that the store holds, or that any branch has had at a path.
    fn known_elsewhere(&self) -> Result<Vec<Arc<Record>>> {
        let tracked = self.all_edits()?.into_iter().flat_map(|entry| entry.edits).filter_map(|edit| edit.after);
        Ok(self.store.held()?.into_iter().chain(tracked).collect())
    }

    /// Reads everything. Damage is a finding, and the scan goes on.
    pub fn fsck(&self) -> Result<Fsck> {
        let (mut problems, mut records, mut sidecars) = (Vec::new(), RecordSet::default(), Sidecars::new());
        for (name, record) in self.record_files()? {
            match record {
                Ok(record) if name == record_file(record.id()) => records.insert(record),
                Ok(record) => {
                    problems.push(format!("{name} holds the record that belongs in {}", record_file(record.id())))
                }
                Err(error) => problems.push(error.to_string()),
            }
        }
        for path in self.sidecar_paths()? {
            match self.sidecar(&path) {
                Ok(record) => sidecars.extend(record.map(|record| (path, record))),
                Err(error) => problems.push(error.to_string()),
            }
        }
        let wanted = records
            .iter()
            .flat_map(|record| &record.inputs)
            .map(|input| input.record)
            .chain(sidecars.values().map(|record| record.id()));
        // Another process may have written one since its folder was listed.
        let is_missing = |&id: &_| records.get(id).is_none() && !self.root.join(record_file(id)).exists();
        let missing: std::collections::BTreeSet<_> = wanted.filter(is_missing).collect();
        problems.extend(
            missing.into_iter().map(|id| format!("{} is missing, and other records rest on it", record_file(id))),
        );

        // Records first: whatever they name was in the store before them.
        let (names, elsewhere) = (self.names_in(&sidecars), self.known_elsewhere()?);
        let damage = self.store.check(&*self.progress)?;
        problems.extend(damage.faults.iter().map(ToString::to_string));
        let has_failed = |record: &&Arc<Record>| matches!(&record.result, Product::Verification(found) if found.outcome() == Outcome::Fail);
        let discarded: HashSet<_> = records.iter().filter(has_failed).map(|record| record.about()).collect();
        let (mut affected, mut absent, mut forgotten) = (Vec::new(), Vec::new(), Vec::new());
        for (id, artifact) in artifacts(records.iter().chain(sidecars.values()).chain(&elsewhere)) {
            match self.store.is_intact(artifact, &damage)? {
                true => {}
                false if self.store.has_held(id) => affected.push(names.of(id)),
                false if self.store.is_forgotten(id) => forgotten.push(names.of(id)),
                false => absent.extend((!discarded.contains(&id)).then(|| names.of(id))),
            }
        }
        problems.extend(damage.broken_packs.iter().filter(|_| !affected.is_empty()).map(ToString::to_string));
        if damage.faults.is_empty() && damage.broken_packs.is_empty() && !affected.is_empty() {
            problems.push("blocks are missing from the store, so a pack has been removed".into());
        }
        [&mut problems, &mut affected, &mut absent, &mut forgotten].into_iter().for_each(|list| list.sort());
        Ok(Fsck {
            remote: None,
            records: records.iter().count(),
            blocks: damage.blocks_read,
            bytes: damage.bytes_read,
            problems,
            affected,
            absent,
            forgotten,
        })
    }

    pub fn space(&mut self) -> Result<Space> {
        let mut records: Vec<_> = self.records()?.iter().cloned().collect();
        records.extend(self.known_elsewhere()?);
        let mut held = Vec::new();
        for artifact in artifacts(&records).into_values() {
            held.extend((self.store.has_held(artifact.id) && self.store.has(artifact)?).then_some(artifact));
        }
        let ((usages, stored), names) = (self.store.usage(&held)?, self.names()?);
        let row = |(artifact, usage): (&&Artifact, Usage)| ArtifactSpace {
            name: names.of(artifact.id),
            id: artifact.id,
            kind: artifact.kind,
            size: artifact.size(),
            usage,
        };
        let mut artifacts: Vec<_> = held.iter().zip(usages).map(row).collect();
        artifacts.sort_by(|a, b| b.usage.stored.cmp(&a.usage.stored).then_with(|| a.name.cmp(&b.name)));
        Ok(Space { size: artifacts.iter().map(|artifact| artifact.size).sum(), artifacts, stored })
    }
}
