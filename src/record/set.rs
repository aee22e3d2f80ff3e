//! A set of records, and the lineage that they spell out.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::{ArtifactId, RecipeId, Record, RecordId, Role};

/// Every answer depends on which records are present, never on the order they came in.
#[derive(Clone, Debug, Default)]
pub struct RecordSet {
    records: BTreeMap<RecordId, Arc<Record>>,
    by_artifact: HashMap<ArtifactId, BTreeSet<RecordId>>,
}

impl RecordSet {
    pub fn insert(&mut self, record: Arc<Record>) {
        self.by_artifact.entry(record.about()).or_default().insert(record.id());
        self.records.insert(record.id(), record);
    }

    pub fn remove(&mut self, id: RecordId) {
        if let Some(record) = self.records.remove(&id) {
            self.by_artifact.entry(record.about()).or_default().remove(&id);
        }
    }

    pub fn get(&self, id: RecordId) -> Option<&Arc<Record>> {
        self.records.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.records.values()
    }

    /// The records that made this artifact, and the findings about it.
    pub fn about(&self, artifact: ArtifactId) -> impl Iterator<Item = &Arc<Record>> {
        self.by_artifact.get(&artifact).into_iter().flatten().map(|id| &self.records[id])
    }

    pub fn with_recipe(&self, recipe: RecipeId) -> impl Iterator<Item = &Arc<Record>> {
        self.iter().filter(move |record| record.recipe == Some(recipe))
    }

    /// The records in `tips` and all that they rest on, each before its inputs.
    pub fn ancestry<'a>(&'a self, tips: impl IntoIterator<Item = &'a Arc<Record>>) -> Vec<&'a Arc<Record>> {
        let mut seen = HashSet::new();
        let mut finished = Vec::new();
        // An explicit stack, because lineage can be thousands of checkpoints deep.
        let mut stack: Vec<_> = tips.into_iter().map(|tip| (tip, false)).collect();
        while let Some((record, inputs_done)) = stack.pop() {
            if inputs_done {
                finished.push(record);
            } else if seen.insert(record.id()) {
                stack.push((record, true));
                stack.extend(record.inputs.iter().rev().filter_map(|input| Some((self.get(input.record)?, false))));
            }
        }
        finished.reverse();
        finished
    }

    /// The record that this artifact descends from first: its base, source or parent.
    pub fn first_parent(&self, record: &Record) -> Option<&Arc<Record>> {
        let input = record.inputs.iter().find(|input| matches!(input.role, Role::Parent | Role::Source))?;
        self.get(input.record)
    }

    /// The root of an artifact's lineage. `known` remembers the way up, for the next call.
    pub fn family<'a>(&'a self, mut record: &'a Arc<Record>, known: &mut HashMap<RecordId, ArtifactId>) -> ArtifactId {
        let mut below = Vec::new();
        let root = loop {
            below.push(record.id());
            match (known.get(&record.id()), self.first_parent(record)) {
                (Some(&root), _) => break root,
                (_, Some(parent)) => record = parent,
                _ => break record.about(),
            }
        };
        known.extend(below.into_iter().map(|id| (id, root)));
        root
    }

    /// The records that rest on this artifact or finding, each after those of its inputs that do.
    pub fn dependents(&self, root: &Record) -> Vec<&Arc<Record>> {
        let is_root = |record: &Record| {
            record.id() == root.id() || record.artifact().zip(root.artifact()).is_some_and(|(a, b)| a.id == b.id)
        };
        let (mut reached, mut all) = (HashSet::new(), self.ancestry(self.iter()));
        all.reverse();
        all.retain(|record| {
            (is_root(record) || record.inputs.iter().any(|input| reached.contains(&input.record)))
                && reached.insert(record.id())
        });
        all
    }
}

impl Extend<Arc<Record>> for RecordSet {
    fn extend<I: IntoIterator<Item = Arc<Record>>>(&mut self, records: I) {
        records.into_iter().for_each(|record| self.insert(record));
    }
}

impl FromIterator<Arc<Record>> for RecordSet {
    fn from_iter<I: IntoIterator<Item = Arc<Record>>>(records: I) -> Self {
        let mut set = Self::default();
        set.extend(records);
        set
    }
}
