//! Writes GGUF version 3.

use std::sync::Arc;

use super::metadata::kind;
use super::{ALIGNMENT, DEFAULT_ALIGNMENT, MAGIC, Metadata, Value};
use crate::Result;
use crate::format::output::{Build, Declared, OutputFile, OutputTensor};
use crate::format::{Blob, Description, Files, Model, Tensor, TensorInfo};
use crate::tensor::Dtype;

fn put_count(header: &mut Vec<u8>, count: usize) {
    header.extend((count as u64).to_le_bytes());
}

fn put_bytes(header: &mut Vec<u8>, bytes: &[u8]) {
    put_count(header, bytes.len());
    header.extend(bytes);
}

fn put_value(header: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Scalar(kind, bits) => header.extend(&bits.to_le_bytes()[..kind::width(*kind).unwrap_or(8)]),
        Value::Text(bytes) => put_bytes(header, bytes),
        Value::Array(element, items) => {
            header.extend(element.to_le_bytes());
            put_count(header, items.len());
            items.iter().for_each(|item| put_value(header, item));
        }
    }
}

fn header<'a>(metadata: &Metadata, tensors: impl ExactSizeIterator<Item = &'a TensorInfo>) -> Vec<u8> {
    let keys: Vec<_> = metadata.0.iter().filter(|(key, _)| key != ALIGNMENT && !key.starts_with("split.")).collect();
    let mut header = MAGIC.to_vec();
    header.extend(3_u32.to_le_bytes());
    put_count(&mut header, tensors.len());
    put_count(&mut header, keys.len());
    for (key, value) in keys {
        put_bytes(&mut header, key.as_bytes());
        header.extend(value.kind().to_le_bytes());
        put_value(&mut header, value);
    }
    let mut offset = 0_u64;
    for info in tensors {
        put_bytes(&mut header, info.name.as_bytes());
        header.extend((info.shape.len() as u32).to_le_bytes());
        info.shape.iter().rev().for_each(|&dimension| put_count(&mut header, dimension));
        header.extend(info.dtype.ggml_id().expect("a type that GGUF can hold").to_le_bytes());
        header.extend(offset.to_le_bytes());
        offset += padded_bytes(info, info.dtype);
    }
    header
}

/// What a tensor takes in a file if it has this type.
pub fn padded_bytes(info: &TensorInfo, dtype: Dtype) -> u64 {
    (dtype.bytes_for(info.elements()) as u64).next_multiple_of(DEFAULT_ALIGNMENT)
}

/// What a file takes besides its tensors. Their types make no difference to it.
pub fn header_bytes<'a>(metadata: &Metadata, tensors: impl ExactSizeIterator<Item = &'a TensorInfo>) -> u64 {
    (header(metadata, tensors).len() as u64).next_multiple_of(DEFAULT_ALIGNMENT)
}

/// One whole file at the default alignment, even if the metadata came from a split one.
///
/// # Panics
/// If a tensor's dtype has no ggml id.
pub fn file(name: &str, metadata: &Metadata, tensors: Vec<OutputTensor>) -> Arc<dyn Blob> {
    OutputFile::shared(name, header(metadata, tensors.iter().map(|tensor| &tensor.info)), tensors, DEFAULT_ALIGNMENT)
}

/// A file that holds each tensor as the type beside it.
pub fn cast_file(name: &str, metadata: &Metadata, tensors: &[(Tensor, Dtype)]) -> Result<Files> {
    let tensors = tensors.iter().map(|(tensor, dtype)| OutputTensor::cast(tensor.clone(), *dtype));
    Ok(Files::single(file(name, metadata, tensors.collect::<Result<_>>()?)))
}

/// The whole of an operation that only chooses tensors and their types.
#[derive(Clone)]
pub struct Cast {
    pub name: String,
    pub metadata: Metadata,
    pub tensors: Vec<(Tensor, Dtype)>,
    pub warnings: Vec<String>,
}

impl Cast {
    /// The output as a model, for another operation to read without a file in between.
    pub fn into_model(self) -> Result<Model> {
        let cast = |(tensor, dtype): (Tensor, Dtype)| match dtype == tensor.info.dtype {
            true => Ok(tensor),
            false => OutputTensor::cast(tensor, dtype).map(OutputTensor::into_tensor),
        };
        let tensors = self.tensors.into_iter().map(cast).collect::<Result<_>>()?;
        Model::new(Files { name: self.name, ..Files::default() }, Description::Gguf(self.metadata), tensors)
    }
}

impl Build for Cast {
    fn declared(&self) -> Vec<Declared> {
        self.tensors.iter().map(|(tensor, dtype)| Declared::cast_of(tensor, Some(*dtype))).collect()
    }

    fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }

    fn output(&self) -> Result<Files> {
        cast_file(&self.name, &self.metadata, &self.tensors)
    }
}
