//! A checkpoint's tensors as a GGUF file holds them, computed as they are read.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Form, Hyper, LinearAttention, Network, Scaling, Slot};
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

/// Newer converters stack two pairs of a linear layer's matrices, which share an input. This parts them again.
pub(super) fn unmerged(model: &Model, hyper: &Hyper) -> Result<Model> {
    let Some(shape) = hyper.linear_attention() else { return Ok(model.clone()) };
    let pairs = [
        ("attn_qkv_gate.weight", ["attn_qkv", "attn_gate"], shape.channels()),
        ("ssm_beta_alpha.weight", ["ssm_beta", "ssm_alpha"], shape.value_heads),
    ];
    let parts = |tensor: &Tensor| {
        let (name, rows) = (&tensor.info.name, tensor.info.shape.first().copied().unwrap_or(0));
        let found = pairs.iter().find_map(|&(merged, stems, cut)| Some((name.strip_suffix(merged)?, stems, cut)));
        let Some((prefix, stems, cut)) = found.filter(|found| found.2 < rows && tensor.info.shape.len() == 2) else {
            return vec![tensor.clone()];
        };
        stems
            .iter()
            .zip([0..cut, cut..rows])
            .map(|(stem, rows)| tensor.rows(rows).renamed(&format!("{prefix}{stem}.weight")))
            .collect()
    };
    Model::new(model.files.clone(), model.description.clone(), model.tensors().iter().flat_map(parts).collect())
}

impl Network {
    pub fn in_gguf_form(&self) -> Result<Vec<Tensor>> {
        self.require_sound()?;
        let mut tensors = Vec::new();
        if let Scaling::Llama3 { .. } = self.hyper.rope.scaling {
            let divisors: Vec<f32> = self.hyper.rope.divisors().iter().map(|&divisor| divisor as f32).collect();
            let info = TensorInfo { name: "rope_freqs.weight".into(), dtype: Dtype::F32, shape: vec![divisors.len()] };
            tensors.push(OutputTensor::from_values(info, divisors).into_tensor());
        }
        for (slot, tensor) in self.slots.iter().filter_map(|slot| self.find(&slot.gguf)) {
            let tensor = slot.in_gguf_form(tensor, self.hyper.head_dim)?;
            tensors.push(self.hyper.linear_attention().into_iter().fold(tensor, cycle_value_heads));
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
            _ if tensor.info.dtype.block_elements() > 1 => {
                Err(Error::input(format!("cannot put {} in GGUF form", self.checkpoint)))
            }
            Form::RotaryRows => {
                // Within each head, row `2j + k` comes from row `j` of half `k`.
                let row_len = tensor.info.elements() / tensor.info.shape[0];
                Ok(permuted(tensor, row_len, move |row| {
                    row - row % head_rows + row % 2 * (head_rows / 2) + row % head_rows / 2
                }))
            }
            Form::Transposed => Ok(transposed(tensor)),
            Form::Convolution => {
                let info = TensorInfo { shape: self.shape.clone(), ..tensor.info.clone() };
                Ok(OutputTensor::new(info, move |range, bytes| tensor.read_into(range.start, bytes)).into_tensor())
            }
            Form::LessOne => Ok(mapped(tensor, |value| value + 1.0)),
            Form::LogOfNegative => Ok(mapped(tensor, |value| -libm::exp(value.into()) as f32)),
        }
    }
}

fn mapped(source: Tensor, change: fn(f32) -> f32) -> Tensor {
    let (name, shape) = (source.info.name.clone(), source.info.shape.clone());
    OutputTensor::computed(name, shape, move |range| Ok(source.read_values(range)?.into_iter().map(change).collect()))
        .into_tensor()
}

/// Run `i` of `run` elements is the source's run `origin(i)`.
fn permuted(source: Tensor, run: usize, origin: impl Fn(usize) -> usize + Send + Sync + 'static) -> Tensor {
    let (info, width) = (source.info.clone(), source.info.dtype.block_bytes());
    let produce = move |range: Range<usize>, bytes: &mut [u8]| {
        (range.start / run..range.end.div_ceil(run)).try_for_each(|index| {
            let (from, to) = (range.start.max(index * run), range.end.min((index + 1) * run));
            source.read_into(
                origin(index) * run + from % run,
                &mut bytes[(from - range.start) * width..(to - range.start) * width],
            )
        })
    };
    OutputTensor::new(info, produce).into_tensor()
}

fn transposed(source: Tensor) -> Tensor {
    let (rows, columns, width) = (source.info.shape[0], source.info.row_len(), source.info.dtype.block_bytes());
    let info = TensorInfo { shape: vec![columns, rows], ..source.info.clone() };
    let produce = move |range: Range<usize>, bytes: &mut [u8]| {
        let wanted = range.start / rows..range.end.div_ceil(rows);
        for row in 0..rows {
            let part = source.read_bytes(row * columns + wanted.start..row * columns + wanted.end)?;
            for (at, element) in wanted
                .clone()
                .map(|column| column * rows + row)
                .zip(part.chunks(width))
                .filter(|(at, _)| range.contains(at))
            {
                bytes[(at - range.start) * width..][..width].copy_from_slice(element);
            }
        }
        Ok(())
    };
    OutputTensor::new(info, produce).into_tensor()
}

/// A checkpoint groups value heads by their key head. GGUF cycles through the key heads instead.
fn cycle_value_heads(tensor: Tensor, shape: LinearAttention) -> Tensor {
    let LinearAttention { key_heads, value_heads, value_dim, .. } = shape;
    let head = move |at: usize| at % key_heads * (value_heads / key_heads) + at / key_heads;
    let row_len = tensor.info.elements() / tensor.info.shape[0];
    let rows = |before: usize, per_head: usize| {
        move |row: usize| {
            row.checked_sub(before).map_or(row, |row| before + head(row / per_head) * per_head + row % per_head)
        }
    };
    match tensor.info.name.split('.').nth(2).filter(|_| key_heads < value_heads) {
        Some("attn_qkv" | "ssm_conv1d") => {
            permuted(tensor, row_len, rows(shape.channels() - value_heads * value_dim, value_dim))
        }
        Some("attn_gate") => permuted(tensor, row_len, rows(0, value_dim)),
        Some("ssm_alpha" | "ssm_beta" | "ssm_dt" | "ssm_a") => permuted(tensor, row_len, rows(0, 1)),
        Some("ssm_out") => permuted(tensor, value_dim, move |run| run - run % value_heads + head(run % value_heads)),
        _ => tensor,
    }
}
