//! Chooses a type for each tensor of a GGUF model, and encodes it.
//!
//! Invariant: choosing and encoding are apart. A [`Recipe`] names every tensor's type, so a replay
//! needs neither the allocator nor its inputs, and a tensor's bytes depend only on its source, its
//! type and its importance.

pub mod audit;
mod choose;
mod class;
mod codebook;
mod imatrix;
mod mix;
mod queue;
mod similarity;
mod utility;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use choose::{Choice, Goal, Request, choose};
pub use class::{Class, Limits, floors};
pub use imatrix::{Combine, Imatrix};
pub use mix::Mix;
pub use queue::{Label, Queue};
pub use utility::{Gain, Utility};

use crate::format::output::{Build, Declared, OutputTensor};
use crate::format::{Description, Files, Model, Tensor, gguf};
use crate::tensor::{Dtype, STRIP_ELEMENTS};
use crate::{Error, Result, convert};

/// Changes whenever the same inputs would give other bytes.
pub const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    /// What was asked for, which is kept for the reader.
    pub request: serde_json::Value,
    /// The value of `general.file_type`.
    pub file_type: u32,
    /// The tensors whose type is not their source's.
    pub types: BTreeMap<Dtype, Vec<String>>,
    pub imatrix_method: Combine,
    /// The hash of the llama-quantize that encodes any codebook types, since their bytes depend on it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub llama_quantize: Option<String>,
}

impl Recipe {
    /// Whether a tensor of one type comes out the same from both, given the same inputs.
    pub fn encodes_like(&self, other: &Self) -> bool {
        let programs = self.llama_quantize.as_ref().zip(other.llama_quantize.as_ref());
        self.imatrix_method == other.imatrix_method && programs.is_none_or(|(one, other)| one == other)
    }
}

/// A model to quantize, in GGUF form. A checkpoint is converted as it is read.
pub struct Source {
    model: Model,
    metadata: gguf::Metadata,
    warnings: Vec<String>,
}

impl Source {
    pub fn open(files: &Files) -> Result<Self> {
        let (mut model, mut warnings) = (Model::open(files.clone())?, Vec::new());
        if !model.is_gguf() {
            let converted = convert::plan(&model, &convert::Options::default())?;
            (warnings, model) = (converted.warnings(), converted.into_model()?);
        }
        let Description::Gguf(metadata) = &model.description else { unreachable!("it has been converted") };
        let mut metadata = metadata.clone();
        metadata.set_source(files.weights);
        metadata.set_file_type(0);
        if let Some(Tensor { info, .. }) = model.tensors().iter().find(|tensor| tensor.info.dtype.is_quantized()) {
            return Err(Error::input(format!("cannot quantize {}", model.name()))
                .cause(format!("{} is {} already, and errors would add up", info.name, info.dtype))
                .hint("quantize the model that it was made from; `scruple trace` shows which"));
        }
        Ok(Self { model, metadata, warnings })
    }

    fn architecture(&self) -> String {
        self.metadata.text(gguf::ARCHITECTURE).unwrap_or_default().into()
    }

    /// One of the architecture's own keys, or its first layer's value; 0 if it is absent.
    fn count(&self, key: &str) -> usize {
        let value = self.metadata.get(&format!("{}.{key}", self.architecture()));
        value.and_then(|value| value.items().first().unwrap_or(value).as_integer()).unwrap_or(0) as usize
    }
}

pub struct Quantization {
    source: Source,
    imatrix: Imatrix,
    /// One for each of the source's tensors.
    types: Vec<Dtype>,
    /// Tensors that an earlier build encoded in just this way.
    encoded: HashMap<String, Tensor>,
}

/// `inputs` are the model and then any imatrices.
pub fn plan(recipe: &Recipe, inputs: &[Files]) -> Result<Quantization> {
    let (model, imatrices) = inputs.split_first().ok_or_else(|| Error::input("the operation has no input"))?;
    let mut source = Source::open(model)?;
    source.metadata.set_file_type(recipe.file_type);
    let imatrix = Imatrix::combine(imatrices, &source.model, recipe.imatrix_method, f64::INFINITY)?;
    let named: HashMap<_, _> =
        recipe.types.iter().flat_map(|(&dtype, names)| names.iter().map(move |name| (name, dtype))).collect();
    let type_of = |Tensor { info, .. }: &Tensor| match named.get(&info.name) {
        None => Ok(info.dtype),
        Some(&dtype) if choose::is_writable(dtype) && info.row_len().is_multiple_of(dtype.block_elements()) => {
            Ok(dtype)
        }
        Some(dtype) => Err(Error::input(format!("{} cannot be written as {dtype}", info.name))),
    };
    let types = source.model.tensors().iter().map(type_of).collect::<Result<_>>()?;
    Ok(Quantization { source, imatrix, types, encoded: HashMap::new() })
}

fn encoded(source: Tensor, dtype: Dtype, importance: Option<Arc<[f32]>>) -> Result<OutputTensor> {
    if !dtype.is_quantized() {
        return OutputTensor::cast(source, dtype);
    }
    source.decoder()?;
    let (info, row) = (crate::format::TensorInfo { dtype, ..source.info.clone() }, source.info.row_len());
    let per_expert = importance.as_ref().map_or(1, |all| info.elements() / (all.len() / row));
    Ok(OutputTensor::new(info, move |range, bytes| {
        // Strips always start at the same places, because a search looks at its neighbours.
        let aligned = range.start / STRIP_ELEMENTS * STRIP_ELEMENTS
            ..range.end.next_multiple_of(STRIP_ELEMENTS).min(source.info.elements());
        let (mut output, mut weights) = (vec![0; dtype.bytes_for(aligned.len())], Vec::new());
        source.for_strips(aligned.clone(), |offset, values| {
            weights.clear();
            while let Some(all) = importance.as_ref().filter(|_| weights.len() < values.len()) {
                let at = aligned.start + offset + weights.len();
                let rest_of_row = &all[at / per_expert * row..][at % row..row];
                weights.extend_from_slice(&rest_of_row[..rest_of_row.len().min(values.len() - weights.len())]);
            }
            dtype.encode(values, importance.as_ref().map(|_| &weights[..]), &mut output[dtype.bytes_for(offset)..]);
        })?;
        bytes.copy_from_slice(&output[dtype.bytes_for(range.start - aligned.start)..][..bytes.len()]);
        Ok(())
    }))
}

impl Quantization {
    fn tensors(&self) -> impl Iterator<Item = (&Tensor, Dtype)> {
        self.source.model.tensors().iter().zip(self.types.iter().copied())
    }
}

impl Build for Quantization {
    fn declared(&self) -> Vec<Declared> {
        self.tensors().map(|(tensor, dtype)| Declared::cast_of(tensor, Some(dtype))).collect()
    }

    fn reuse(&mut self, earlier: &Model) {
        let same = |(tensor, dtype): (&Tensor, Dtype)| {
            let found = earlier.tensor(&tensor.info.name)?;
            (dtype.is_quantized() && found.info.dtype == dtype && found.info.shape == tensor.info.shape)
                .then(|| found.clone())
        };
        let found: Vec<_> = self.tensors().filter_map(same).collect();
        self.encoded.extend(found.into_iter().map(|tensor| (tensor.info.name.clone(), tensor)));
    }

    fn output(&self) -> Result<Files> {
        let is_foreign = |(tensor, dtype): &(&Tensor, Dtype)| {
            codebook::TYPES.contains(dtype) && !self.encoded.contains_key(&tensor.info.name)
        };
        let foreign =
            codebook::encode(&self.source, &self.imatrix, &self.tensors().filter(is_foreign).collect::<Vec<_>>())?;
        let output = |(tensor, dtype): (&Tensor, Dtype)| match self
            .encoded
            .get(&tensor.info.name)
            .or(foreign.get(&tensor.info.name))
        {
            Some(ready) => OutputTensor::cast(ready.clone(), dtype),
            None => encoded(tensor.clone(), dtype, self.imatrix.of(&tensor.info.name).map(imatrix::weights)),
        };
        let tensors = self.tensors().map(output).collect::<Result<_>>()?;
        Ok(Files::single(gguf::file(self.source.model.name(), &self.source.metadata, tensors)))
    }
}
