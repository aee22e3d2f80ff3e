//! Which types a file's tensors have, and what each takes.

use std::collections::BTreeMap;

use serde::Serialize;

use super::class::{Class, kind};
use crate::format::TensorInfo;
use crate::tensor::{Dtype, layer_of};

#[derive(Debug, Serialize)]
pub struct TypeTotal {
    #[serde(rename = "type")]
    pub dtype: Dtype,
    pub tensors: usize,
    pub elements: usize,
    pub bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct Audited {
    pub name: String,
    #[serde(rename = "type")]
    pub dtype: Dtype,
    pub bytes: u64,
    pub class: Class,
    pub kind: String,
    /// A number, `embd`, `output` or `global`.
    pub layer: String,
}

#[derive(Debug, Serialize)]
pub struct Audit {
    /// Of the whole file.
    pub size: u64,
    /// Largest first.
    pub types: Vec<TypeTotal>,
    /// In layer order.
    pub tensors: Vec<Audited>,
}

impl Audit {
    pub fn of<'a>(size: u64, tensors: impl Iterator<Item = &'a TensorInfo>) -> Self {
        let mut infos: Vec<_> = tensors.collect();
        infos.sort_by_key(|info| layer_of(&info.name).map(|(_, layer, _)| layer));
        let mut totals = BTreeMap::new();
        for info in &infos {
            let total =
                totals.entry(info.dtype).or_insert(TypeTotal { dtype: info.dtype, tensors: 0, elements: 0, bytes: 0 });
            (total.tensors, total.elements, total.bytes) =
                (total.tensors + 1, total.elements + info.elements(), total.bytes + info.bytes());
        }
        let mut types: Vec<_> = totals.into_values().collect();
        types.sort_by_key(|total| std::cmp::Reverse(total.bytes));
        let audited = |&TensorInfo { ref name, dtype, .. }: &TensorInfo, bytes| {
            let layer = match (layer_of(name), kind(name)) {
                (Some((_, layer, _)), _) => layer.to_string(),
                (_, "token_embd") => "embd".into(),
                (_, "output") => "output".into(),
                _ => "global".into(),
            };
            Audited { name: name.clone(), dtype, bytes, class: Class::of(name), kind: kind(name).into(), layer }
        };
        Self { size, types, tensors: infos.iter().map(|info| audited(info, info.bytes())).collect() }
    }
}
