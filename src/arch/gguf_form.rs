//! A checkpoint's tensors as a GGUF file holds them, computed as they are read.

use std::collections::BTreeMap;

use super::{Form, Network, Scaling, Slot};
use crate::format::output::OutputTensor;
use crate::format::{Model, Tensor, TensorInfo};
use crate::tensor::Dtype;
use crate::{Error, Result};

/// A model's tensors by name. Beside a GGUF file, a checkpoint takes GGUF's names and row order.
pub fn comparable(model: &Model, other: &Model) -> BTreeMap<String, Tensor> {
    let network = (other.is_gguf() && !model.is_gguf()).then(|| Network::open(model).ok()).flatten();
    let tensors = network.and_then(|network| network.in_gguf_form().ok()).unwrap_or_else(|| model.tensors().to_vec());
    tensors.into_iter().map(|tensor| (tensor.info.name.clone(), tensor)).collect()
}

impl Network {
    /// Covers every architecture but GPT-2 and Qwen3.5.
    pub fn in_gguf_form(&self) -> Result<Vec<Tensor>> {
        self.require_sound()?;
        let mut tensors = Vec::new();
        if let Scaling::Llama3 { .. } = self.hyper.rope.scaling {
            let divisors: Vec<f32> = self.hyper.rope.divisors().iter().map(|&divisor| divisor as f32).collect();
            let info = TensorInfo { name: "rope_freqs.weight".into(), dtype: Dtype::F32, shape: vec![divisors.len()] };
            tensors.push(OutputTensor::from_values(info, divisors).into_tensor());
        }
        for (slot, tensor) in self.slots.iter().filter_map(|slot| self.find(&slot.gguf)) {
            tensors.push(slot.in_gguf_form(tensor, self.hyper.head_dim)?);
        }
        Ok(tensors)
    }
}

impl Slot {
    /// A checkpoint's tensor for this slot. `head_rows` matters only to rotary rows.
    pub fn in_gguf_form(&self, tensor: &Tensor, head_rows: usize) -> Result<Tensor> {
        let tensor = tensor.renamed(&self.gguf);
        match self.form {
            Form::Same => Ok(tensor),
            Form::RotaryRows if tensor.info.dtype.block_elements() == 1 => Ok(interleave(tensor, head_rows)),
            Form::LessOne => {
                let (name, shape) = (tensor.info.name.clone(), tensor.info.shape.clone());
                let plus_one = move |range| Ok(tensor.read_values(range)?.iter().map(|value| value + 1.0).collect());
                Ok(OutputTensor::computed(name, shape, plus_one).into_tensor())
            }
            _ => Err(Error::input(format!("cannot put {} in GGUF form", self.checkpoint))),
        }
    }
}

/// Within each head, row `2j + k` comes from row `j` of half `k`.
fn interleave(source: Tensor, head_rows: usize) -> Tensor {
    let info = source.info.clone();
    let row_len = info.elements() / info.shape[0];
    let (head_len, row_bytes) = (head_rows * row_len, info.dtype.bytes_for(row_len));
    let produce = move |range: std::ops::Range<usize>, bytes: &mut [u8]| {
        let heads = range.start / head_len * head_len..range.end.next_multiple_of(head_len);
        let skip = source.info.dtype.bytes_for(range.start - heads.start);
        let stored = source.read_bytes(heads)?;
        let mut reordered = Vec::with_capacity(stored.len());
        for head in stored.chunks(head_rows * row_bytes) {
            for row in 0..head_rows {
                reordered.extend(&head[(row % 2 * (head_rows / 2) + row / 2) * row_bytes..][..row_bytes]);
            }
        }
        bytes.copy_from_slice(&reordered[skip..][..bytes.len()]);
        Ok(())
    };
    OutputTensor::new(info, produce).into_tensor()
}
