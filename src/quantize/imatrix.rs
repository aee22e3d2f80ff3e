//! Importance matrices: the mean squared input of each column of each weight matrix.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::format::output::OutputTensor;
use crate::format::{Blob, Files, Model, TensorInfo, gguf};
use crate::tensor::Dtype;
use crate::{Error, Result, text};

/// The legacy form is read whole. The largest real ones are a few hundred megabytes.
const MAX_LEGACY_BYTES: u64 = 2 << 30;

/// How several files' values for one column become one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Combine {
    #[default]
    Max,
    Mean,
}

/// By tensor name, each expert's columns in turn.
#[derive(Default)]
pub struct Imatrix(BTreeMap<String, Vec<f32>>);

pub fn mean(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value)).sum::<f64>() / values.len().max(1) as f64
}

/// An entry as encoders take it: near one, and never quite zero, so that no column is ignored.
pub fn weights(entry: &[f32]) -> Arc<[f32]> {
    let mean = Some(mean(entry)).filter(|&mean| mean > 0.0).unwrap_or(1.0);
    entry.iter().map(|&value| (f64::from(value) / mean).max(1e-9) as f32).collect()
}

fn invalid(name: &str, why: impl std::fmt::Display) -> Error {
    Error::input(format!("{name} is not a usable imatrix"))
        .cause(why)
        .hint("make one for this model with `scruple calibrate` or llama-imatrix")
}

fn from_gguf(files: &Files) -> Result<Imatrix> {
    let (file, mut entries) = (Model::open(files.clone())?, BTreeMap::new());
    for (sums, name) in file.tensors().iter().filter_map(|sums| Some((sums, sums.info.name.strip_suffix(".in_sum2")?)))
    {
        let counts =
            file.tensor(&format!("{name}.counts")).map(|counts| counts.values()).transpose()?.unwrap_or_default();
        let mut values = sums.values()?;
        if values.is_empty() || !values.len().is_multiple_of(counts.len()) {
            return Err(invalid(&files.name, format!("{name} has no counts to match its sums")));
        }
        let columns = values.len() / counts.len();
        // An expert that never ran has no say in which columns matter.
        for (expert, &count) in values.chunks_mut(columns).zip(&counts) {
            expert.iter_mut().for_each(|value| *value = if count == 0.0 { 1.0 } else { *value / count });
        }
        entries.insert(name.to_owned(), values);
    }
    Ok(Imatrix(entries))
}

fn from_legacy(mut bytes: &[u8]) -> Option<Imatrix> {
    let count = |bytes: &mut &[u8]| usize::try_from(i32::from_le_bytes(*bytes.split_off(..4)?.first_chunk()?)).ok();
    let mut entries = BTreeMap::new();
    for _ in 0..count(&mut bytes)? {
        let len = count(&mut bytes)?;
        let name = std::str::from_utf8(bytes.split_off(..len)?).ok()?.to_owned();
        let (calls, len) = (count(&mut bytes)?.max(1) as f32, count(&mut bytes).filter(|&len| len > 0)?);
        entries.insert(
            name,
            bytes.split_off(..4 * len)?.as_chunks().0.iter().map(|value| f32::from_le_bytes(*value) / calls).collect(),
        );
    }
    Some(Imatrix(entries))
}

impl Imatrix {
    fn read(files: &Files, model: &Model) -> Result<Self> {
        let name = &files.name;
        if let Some(inner) = files.get(super::IMATRIX_FILE) {
            return Self::read(&Files::single(inner.clone()), model);
        }
        let blob: &dyn Blob = &**files.get("").ok_or_else(|| invalid(name, "it is a folder"))?;
        let Self(mut entries) = if blob.size() >= 4 && blob.read_vec(0, 4)? == gguf::MAGIC {
            from_gguf(files)?
        } else {
            let bytes = blob.read_vec(0, if blob.size() > MAX_LEGACY_BYTES { 0 } else { blob.size() as usize })?;
            from_legacy(&bytes)
                .ok_or_else(|| invalid(name, "it is cut short, or in neither the GGUF nor the legacy form"))?
        };
        // For a tied output, the entry describes the embedding's other use. llama-quantize ignores it too.
        entries.retain(|tensor, _| tensor != "output.weight" || model.tensor(tensor).is_some());
        if entries.is_empty() {
            return Err(invalid(name, "it has no entries"));
        }
        for (tensor, values) in &entries {
            if !values.iter().all(|value| value.is_finite() && *value >= 0.0) {
                return Err(invalid(
                    name,
                    format!("its entry for {tensor} holds NaN, an infinity or a negative number"),
                ));
            }
            let columns = model
                .tensor(tensor)
                .map(|found| found.info.row_len() * found.info.shape.iter().rev().skip(2).product::<usize>());
            if columns != Some(values.len()) {
                let found = columns.map_or("no such tensor".into(), |columns| columns.to_string());
                let why = format!(
                    "it belongs to another model: it has {} columns for {tensor}, and {} has {found}",
                    values.len(),
                    model.name()
                );
                return Err(invalid(name, why));
            }
        }
        Ok(Self(entries))
    }

    /// Refuses files whose importance for some tensor is further than `tolerance` from the first's.
    pub fn combine(files: &[Files], model: &Model, method: Combine, tolerance: f64) -> Result<Self> {
        let mut all: BTreeMap<String, (Vec<f32>, f32, f64)> = BTreeMap::new();
        for file in files {
            for (tensor, values) in Self::read(file, model)?.0 {
                let (combined, count, first) =
                    all.entry(tensor.clone()).or_insert_with(|| (vec![0.0; values.len()], 0.0, mean(&values)));
                let divergence = (mean(&values) - *first).abs() / first.max(1e-12);
                if divergence > tolerance {
                    let names: Vec<_> = files.iter().map(|file| &file.name).collect();
                    return Err(Error::input(format!("the imatrices {} disagree", text::some_of(&names)))
                        .cause(format!(
                            "{} gives {tensor} {:.1}% more or less importance than the first",
                            file.name,
                            100.0 * divergence
                        ))
                        .hint("use one of them, or raise --imatrix-tol to combine them all the same"));
                }
                *count += 1.0;
                for (kept, value) in combined.iter_mut().zip(values) {
                    *kept = if method == Combine::Max { kept.max(value) } else { *kept + (value - *kept) / *count };
                }
            }
        }
        Ok(Self(all.into_iter().map(|(tensor, (values, ..))| (tensor, values)).collect()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&self, tensor: &str) -> Option<&[f32]> {
        self.0.get(tensor).map(Vec::as_slice)
    }

    pub fn insert(&mut self, tensor: &str, values: Vec<f32>) {
        self.0.insert(tensor.into(), values);
    }

    /// As llama-imatrix would write it, for a model without experts.
    pub fn to_gguf(&self, name: &str, chunks: usize, context: usize) -> Arc<dyn Blob> {
        let (mut metadata, count) = (gguf::Metadata::default(), (chunks * context) as f32);
        metadata.set("general.type", "imatrix");
        metadata.set("imatrix.datasets", gguf::Value::texts([super::calibration::TEXT_FILE]));
        metadata.set("imatrix.chunk_count", chunks as u32);
        metadata.set("imatrix.chunk_size", context as u32);
        let row = |name: String, values: Vec<f32>| {
            OutputTensor::from_values(TensorInfo { name, dtype: Dtype::F32, shape: vec![1, values.len()] }, values)
        };
        let entry = |(tensor, means): (&String, &Vec<f32>)| {
            [
                row(format!("{tensor}.in_sum2"), means.iter().map(|mean| mean * count).collect()),
                row(format!("{tensor}.counts"), vec![count]),
            ]
        };
        gguf::file(name, &metadata, self.0.iter().flat_map(entry).collect())
    }

    /// The legacy form of these tensors' entries.
    pub fn to_legacy<'a>(&self, tensors: impl Iterator<Item = &'a str>) -> Option<Vec<u8>> {
        let entries: Vec<_> = tensors.filter_map(|tensor| self.0.get_key_value(tensor)).collect();
        let count = |count: usize| (count as u32).to_le_bytes();
        let mut bytes = count(entries.len()).to_vec();
        for (name, values) in &entries {
            bytes.extend([&count(name.len()), name.as_bytes(), &count(1), &count(values.len())].concat());
            bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        }
        (!entries.is_empty()).then_some(bytes)
    }
}
