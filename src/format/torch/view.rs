//! A PyTorch tensor: a strided window on a storage that others may share.

use std::ops::Range;
use std::sync::Arc;

use crate::format::output::OutputTensor;
use crate::format::{Blob, Placed, Tensor, TensorInfo};

#[derive(Clone, Debug)]
pub struct View {
    pub(super) placed: Placed,
    pub(super) strides: Vec<usize>,
    /// Bytes from the first element to the end of the last.
    span: usize,
    /// Whether an earlier tensor is this very data, as with tied embeddings.
    pub is_alias: bool,
}

impl View {
    /// `None` unless every element lies before `end`.
    pub(super) fn new(info: TensorInfo, strides: Vec<usize>, offset: u64, end: u64) -> Option<Self> {
        let bytes = info.dtype.checked_bytes(&info.shape).filter(|_| strides.len() == info.shape.len())?;
        let last =
            info.shape.iter().zip(&strides).try_fold(0_usize, |last, (size, stride)| {
                last.checked_add(size.saturating_sub(1).checked_mul(*stride)?)
            })?;
        let span = if bytes == 0 { 0 } else { last.checked_add(1)?.checked_mul(info.dtype.block_bytes())? };
        // A stride of zero repeats elements, which must not make a small file a vast model.
        let is_modest = bytes <= (span as u64).max(1 << 24);
        (offset.checked_add(span as u64)? <= end && is_modest).then_some(Self {
            placed: Placed { info, offset },
            strides,
            span,
            is_alias: false,
        })
    }

    pub fn name(&self) -> &str {
        &self.placed.info.name
    }

    pub(super) fn is_same_data(&self, other: &Self) -> bool {
        let key = |view: &'_ Self| {
            (view.placed.offset, view.placed.info.dtype, view.placed.info.shape.clone(), view.strides.clone())
        };
        key(self) == key(other)
    }

    pub(super) fn is_contiguous(&self) -> bool {
        let mut dimensions = self.placed.info.shape.iter().zip(&self.strides).rev();
        self.span == 0
            || dimensions
                .try_fold(1, |expected, (&size, &stride)| (size == 1 || stride == expected).then_some(expected * size))
                .is_some()
    }

    pub fn open(self, blob: Arc<dyn Blob>) -> Tensor {
        let Placed { info, offset } = self.placed.clone();
        if self.is_contiguous() {
            return Tensor::new(info, blob, offset);
        }
        let width = info.dtype.block_bytes();
        let produce = move |range: Range<usize>, bytes: &mut [u8]| {
            let stored = blob.read_vec(offset, self.span)?;
            for (index, element) in range.zip(bytes.chunks_mut(width)) {
                let dimensions = self.placed.info.shape.iter().zip(&self.strides).rev();
                let (_, position) = dimensions.fold((index, 0), |(rest, position), (size, stride)| {
                    (rest / size, position + rest % size * stride)
                });
                element.copy_from_slice(&stored[position * width..][..width]);
            }
            Ok(())
        };
        OutputTensor::new(info, produce).into_tensor()
    }
}
