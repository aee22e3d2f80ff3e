//! Writes the file that a recipe describes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::{Inputs, Recipe, choose, codebook, imatrix};
use crate::format::output::{Build, Declared, OutputTensor};
use crate::format::{Files, Model, Tensor, gguf};
use crate::parallel::lock;
use crate::tensor::{Dtype, STRIP_ELEMENTS};
use crate::workshop::Workshop;
use crate::{Error, Result};

pub struct Quantization {
    recipe: Recipe,
    inputs: Inputs,
    /// Each of the source's tensors, rescaled, with its type.
    tensors: Vec<(Tensor, Dtype)>,
    workshop: Workshop,
}

pub fn plan(recipe: &Recipe, files: &[Files], workshop: &Workshop) -> Result<Quantization> {
    let mut inputs = Inputs::open(files, recipe.weighting, f64::INFINITY)?;
    inputs.source.metadata.set_file_type(recipe.file_type);
    let named: HashMap<_, _> = recipe.named_types().collect();
    let typed = |tensor @ Tensor { info, .. }: &Tensor| match named.get(&info.name) {
        None => Ok((inputs.rescaling.apply(tensor), info.dtype)),
        Some(&dtype) if choose::is_writable(dtype) && info.row_len().is_multiple_of(dtype.block_elements()) => {
            Ok((inputs.rescaling.apply(tensor), dtype))
        }
        Some(dtype) => Err(Error::input(format!("{} cannot be written as {dtype}", info.name))),
    };
    let tensors = inputs.source.model.tensors().iter().map(typed).collect::<Result<_>>()?;
    Ok(Quantization { recipe: recipe.clone(), inputs, tensors, workshop: workshop.clone() })
}

pub(super) fn encoded(source: Tensor, dtype: Dtype, importance: Option<Arc<[f32]>>) -> Result<OutputTensor> {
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

impl Build for Quantization {
    fn declared(&self) -> Vec<Declared> {
        self.tensors.iter().map(|(tensor, dtype)| Declared::cast_of(tensor, Some(*dtype))).collect()
    }

    fn reuse(&mut self, earlier: &Model) {
        let fits = |found: &&Tensor| {
            let source = self.inputs.source.model.tensor(&found.info.name);
            found.info.dtype.is_quantized() && source.is_some_and(|source| source.info.shape == found.info.shape)
        };
        let keyed = |found: &Tensor| ((found.info.name.clone(), found.info.dtype), found.clone());
        lock(&self.recipe.batch.encoded).extend(earlier.tensors().iter().filter(fits).map(keyed));
    }

    fn output(&self) -> Result<Files> {
        let (Inputs { source, imatrix, .. }, mut ready) = (&self.inputs, lock(&self.recipe.batch.encoded));
        let key = |(tensor, dtype): &(Tensor, Dtype)| (tensor.info.name.clone(), *dtype);
        let is_lacking = |key: &(String, Dtype)| !ready.contains_key(key) && self.inputs.feeds_back(&key.0, key.1);
        if let Some(rounding) =
            self.recipe.weighting.rounding.filter(|_| self.tensors.iter().map(key).any(|key| is_lacking(&key)))
        {
            let all = self.tensors.iter().map(key).chain(self.recipe.batch.wanted.iter().cloned());
            let lacking: BTreeSet<_> = all.filter(is_lacking).collect();
            ready.extend(self.inputs.encode_with_feedback(&lacking, rounding.effort, &self.workshop)?);
        }
        let is_foreign =
            |typed: &&(Tensor, Dtype)| codebook::TYPES.contains(&typed.1) && !ready.contains_key(&key(typed));
        let foreign: Vec<_> = self.tensors.iter().filter(is_foreign).collect();
        ready.extend(codebook::encode(source, imatrix, &foreign, &self.workshop)?);
        let output = |typed @ (tensor, dtype): &(Tensor, Dtype)| match ready.get(&key(typed)) {
            Some(ready) => OutputTensor::cast(ready.clone(), *dtype),
            None => encoded(tensor.clone(), *dtype, imatrix.of(&tensor.info.name).map(imatrix::weights)),
        };
        let tensors = self.tensors.iter().map(output).collect::<Result<_>>()?;
        Ok(Files::single(gguf::file(source.model.name(), &source.metadata, tensors)))
    }
}
