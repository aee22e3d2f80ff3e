//! Files whose tensors are computed when they are read.
//!
//! An operation returns one of these and the store reads it like any other file, block by block
//! and in parallel. So nothing holds a whole tensor, and there is one way into the store.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::{Blob, Files, Formula, Hint, Model, Tensor, TensorInfo};
use crate::Result;
use crate::parallel::spans;
use crate::tensor::{BLOCK_ELEMENTS, Dtype};

/// An operation whose inputs have been checked. Making one reads no weights and writes nothing.
pub trait Build {
    /// What the output will hold, for verification to compare it with.
    fn declared(&self) -> Vec<Declared>;

    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// Offers an earlier output of the same operation on the same inputs, whose tensors it may take.
    fn reuse(&mut self, _earlier: &Model) {}

    /// The output, which is computed as it is read.
    fn output(&self) -> Result<Files>;
}

/// An output tensor and what it is made from.
pub struct Declared {
    pub name: String,
    /// `None` when the operation makes no promise.
    pub dtype: Option<Dtype>,
    pub sources: Vec<Tensor>,
    /// A factor that the user asked to have applied to the sources.
    pub scale: f64,
}

impl Declared {
    pub fn cast_of(source: &Tensor, dtype: Option<Dtype>) -> Self {
        Self { name: source.info.name.clone(), dtype, sources: vec![source.clone()], scale: 1.0 }
    }
}

/// Writes the bytes of a range of elements that starts and ends on the dtype's block boundaries.
pub type Producer = Box<dyn Fn(Range<usize>, &mut [u8]) -> Result<()> + Send + Sync>;

pub struct OutputTensor {
    pub info: TensorInfo,
    pub produce: Producer,
    /// The inputs, and their formula once it is known, if each element comes from the same of theirs.
    pub made_from: Option<(Vec<Tensor>, Arc<OnceLock<Formula>>)>,
}

impl OutputTensor {
    pub fn new(
        info: TensorInfo,
        produce: impl Fn(Range<usize>, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { info, produce: Box::new(produce), made_from: None }
    }

    /// `source` as `dtype`. Bytes are copied untouched when the type stays.
    pub fn cast(source: Tensor, dtype: Dtype) -> Result<Self> {
        let info = TensorInfo { dtype, ..source.info.clone() };
        let made_from = Some((vec![source.clone()], Arc::new(Formula::COPY.into())));
        if dtype == source.info.dtype {
            return Ok(Self { made_from, ..Self::new(info, move |range, bytes| source.read_into(range.start, bytes)) });
        }
        source.decoder()?;
        let encode = dtype.encoder().expect("operations offer only the types that have an encoder");
        let produce = move |range: Range<usize>, bytes: &mut [u8]| {
            source.for_strips(range, |offset, values| encode(values, &mut bytes[dtype.bytes_for(offset)..]))
        };
        Ok(Self { made_from, ..Self::new(info, produce) })
    }

    /// A small tensor whose values are at hand.
    pub fn from_values(info: TensorInfo, values: Vec<f32>) -> Self {
        let encode = info.dtype.encoder().expect("a type that has an encoder");
        let produce = move |range: Range<usize>, bytes: &mut [u8]| {
            encode(&values[range], bytes);
            Ok(())
        };
        Self::new(info, produce)
    }

    /// A tensor of `f32` values that `compute` gives for any range.
    pub fn computed(
        name: String,
        shape: Vec<usize>,
        compute: impl Fn(Range<usize>) -> Result<Vec<f32>> + Send + Sync + 'static,
    ) -> Self {
        let encode = Dtype::F32.encoder().expect("F32 has an encoder");
        let produce = move |range, bytes: &mut [u8]| compute(range).map(|values| encode(&values, bytes));
        Self::new(TensorInfo { name, dtype: Dtype::F32, shape }, produce)
    }

    /// A view that reads like a stored tensor, so that one computation can feed another.
    pub fn into_tensor(self) -> Tensor {
        let info = self.info.clone();
        Tensor::new(info, OutputFile::shared(&self.info.name.clone(), Vec::new(), vec![self], 1), 0)
    }

    fn read_at(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        let dtype = self.info.dtype;
        let (block_bytes, block_elements) = (dtype.block_bytes(), dtype.block_elements());
        let elements =
            offset / block_bytes * block_elements..(offset + buffer.len()).div_ceil(block_bytes) * block_elements;
        if dtype.bytes_for(elements.len()) != buffer.len() {
            let mut whole = vec![0; dtype.bytes_for(elements.len())];
            self.read_at(dtype.bytes_for(elements.start), &mut whole)?;
            buffer.copy_from_slice(&whole[offset % block_bytes..][..buffer.len()]);
            return Ok(());
        }
        spans(elements.len(), BLOCK_ELEMENTS).try_for_each(|span| {
            let bytes = &mut buffer[dtype.bytes_for(span.start)..dtype.bytes_for(span.end)];
            (self.produce)(elements.start + span.start..elements.start + span.end, bytes)
        })
    }
}

pub(super) struct OutputFile {
    name: String,
    header: Vec<u8>,
    /// With their offsets, ascending. Zeros lie between them.
    tensors: Vec<(u64, OutputTensor)>,
    size: u64,
}

impl OutputFile {
    pub fn shared(name: &str, header: Vec<u8>, tensors: Vec<OutputTensor>, alignment: u64) -> Arc<dyn Blob> {
        let mut size = (header.len() as u64).next_multiple_of(alignment);
        let place = |tensor: OutputTensor| {
            let offset = size;
            size += tensor.info.bytes().next_multiple_of(alignment);
            (offset, tensor)
        };
        let tensors = tensors.into_iter().map(place).collect();
        Arc::new(Self { name: name.into(), header, tensors, size })
    }
}

impl Blob for OutputFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn hint(&self, range: Range<u64>) -> Option<Hint> {
        let (start, tensor) =
            self.tensors[..self.tensors.partition_point(|(start, _)| *start <= range.start)].last()?;
        let (dtype, (inputs, formula)) = (tensor.info.dtype, tensor.made_from.as_ref()?);
        (dtype.is_float() && range.end <= start + tensor.info.bytes()).then_some(())?;
        let [from, to] = [range.start, range.end].map(|at| (at - start) as usize / dtype.block_bytes());
        let sources = inputs.iter().map(|input| input.source(from..to)).collect::<Option<_>>()?;
        Some(Hint { formula: formula.get()?.clone(), sources })
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let end = offset + buffer.len() as u64;
        let header = self.header.get(offset as usize..).unwrap_or_default();
        let mut filled = header.len().min(buffer.len());
        buffer[..filled].copy_from_slice(&header[..filled]);

        let first = self.tensors.partition_point(|(start, tensor)| start + tensor.info.bytes() <= offset);
        for (start, tensor) in self.tensors[first..].iter().take_while(|(start, _)| *start < end) {
            let from = offset.max(*start);
            let target = (from - offset) as usize..(end.min(start + tensor.info.bytes()) - offset) as usize;
            buffer[filled..target.start].fill(0);
            filled = target.end;
            tensor.read_at((from - start) as usize, &mut buffer[target])?;
        }
        buffer[filled..].fill(0);
        Ok(())
    }
}
