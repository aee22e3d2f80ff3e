//! Streams the inputs of one output tensor through a method, strip by strip.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use rayon::prelude::*;

use super::job::Job;
use crate::Result;
use crate::format::output::OutputTensor;
use crate::format::{Choice, Formula, Tensor};
use crate::parallel::{lock, reduce_spans, spans};
use crate::tensor::{BLOCK_ELEMENTS, STRIP_ELEMENTS, kernels};

/// Inputs up to this size are kept while a method makes several passes; larger ones are read again.
const CACHE_BYTES: u64 = 128 << 20;

/// The same short run of elements from every input.
pub struct Strip {
    /// The position of the first element in the tensor.
    pub start: usize,
    /// Empty when the method has no origin.
    pub base: Vec<f32>,
    /// Each input less the base. Methods may overwrite them.
    pub vectors: Vec<Vec<f32>>,
    /// Working space, as long as the vectors.
    pub spare: Vec<f32>,
}

/// How a method needs a tensor cut up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grain {
    Any,
    /// Each strip is one row: a vector along the last axis.
    Rows,
}

type StripFunction = dyn Fn(&mut Strip, &mut [f32]) + Send + Sync;

/// Computes what is added to the base, or the output itself where there is no base.
pub struct Kernel {
    pub grain: Grain,
    pub run: Box<StripFunction>,
    /// The factor on each vector, if the result is a sum of all or some of them.
    terms: Option<(Vec<f32>, Option<Choice>)>,
}

impl Kernel {
    pub fn new(grain: Grain, run: impl Fn(&mut Strip, &mut [f32]) + Send + Sync + 'static) -> Result<Self> {
        Ok(Self { grain, run: Box::new(run), terms: None })
    }

    /// Says how the result follows from the inputs, so that the store need not keep it.
    pub fn summing(self, factors: &[f64], choice: Option<Choice>) -> Self {
        Self { terms: Some((narrowed(factors), choice)), ..self }
    }
}

pub fn narrowed(numbers: &[f64]) -> Vec<f32> {
    numbers.iter().map(|&number| number as f32).collect()
}

pub struct Operands {
    /// The base, if there is one, comes first.
    tensors: Vec<Tensor>,
    has_base: bool,
    cache: Option<Vec<Vec<u8>>>,
}

impl Operands {
    pub fn shape(&self) -> &[usize] {
        &self.tensors[0].info.shape
    }

    pub fn elements(&self) -> usize {
        self.tensors[0].info.elements()
    }

    pub fn row_len(&self) -> usize {
        self.tensors[0].info.row_len()
    }

    fn strip_len(&self, grain: Grain) -> usize {
        if grain == Grain::Rows { self.row_len() } else { STRIP_ELEMENTS }
    }

    fn fill_cache(&mut self) -> Result<()> {
        if self.cache.is_some() || self.tensors.iter().map(|tensor| tensor.info.bytes()).sum::<u64>() > CACHE_BYTES {
            return Ok(());
        }
        let read = |tensor: &Tensor| {
            let mut bytes = vec![0; tensor.info.bytes() as usize];
            let blocks = bytes.par_chunks_mut(tensor.info.dtype.bytes_for(BLOCK_ELEMENTS)).enumerate();
            blocks.try_for_each(|(index, block)| tensor.read_into(index * BLOCK_ELEMENTS, block)).map(|()| bytes)
        };
        self.cache = Some(self.tensors.par_iter().map(read).collect::<Result<_>>()?);
        Ok(())
    }

    /// Visits the strips of `range` in order. For rows, the range must hold whole ones.
    pub fn visit(&self, range: Range<usize>, grain: Grain, mut visit: impl FnMut(&mut Strip)) -> Result<()> {
        let mut stored = Vec::new();
        for (index, tensor) in self.tensors.iter().enumerate() {
            let dtype = tensor.info.dtype;
            let bytes = match &self.cache {
                Some(cache) => Cow::Borrowed(&cache[index][dtype.bytes_for(range.start)..]),
                None => Cow::Owned(tensor.read_bytes(range.clone())?),
            };
            stored.push((bytes, dtype, tensor.decoder()?));
        }
        let vectors = vec![Vec::new(); self.tensors.len() - usize::from(self.has_base)];
        let mut strip = Strip { start: 0, base: Vec::new(), vectors, spare: Vec::new() };
        for span in spans(range.len(), self.strip_len(grain)) {
            let targets = self.has_base.then_some(&mut strip.base).into_iter().chain(&mut strip.vectors);
            for (values, (bytes, dtype, decode)) in targets.zip(&stored) {
                values.resize(span.len(), 0.0);
                decode(&bytes[dtype.bytes_for(span.start)..], values);
            }
            strip.vectors.iter_mut().for_each(|vector| kernels::subtract(vector, &strip.base));
            strip.spare.resize(span.len(), 0.0);
            strip.start = range.start + span.start;
            visit(&mut strip);
        }
        Ok(())
    }

    /// Folds over the whole tensor in parallel. The result does not depend on the thread count.
    pub fn scan<S: Send>(
        &mut self,
        grain: Grain,
        empty: impl Fn() -> S + Sync,
        fold: impl Fn(&mut S, &mut Strip) + Sync,
        combine: impl Fn(S, S) -> S + Sync,
    ) -> Result<S> {
        self.fill_cache()?;
        let of_span = |span| {
            let mut state = empty();
            self.visit(span, grain, |strip| fold(&mut state, strip)).map(|()| state)
        };
        reduce_spans(self.elements(), BLOCK_ELEMENTS.next_multiple_of(self.strip_len(grain)), &of_span, &combine)
    }

    /// Adds up `count` sums, to which `add` contributes for each strip.
    pub fn sums(
        &mut self,
        grain: Grain,
        count: usize,
        add: impl Fn(&mut [f64], &mut Strip) + Sync,
    ) -> Result<Vec<f64>> {
        let combine = |a: Vec<f64>, b: Vec<f64>| a.iter().zip(b).map(|(a, b)| a + b).collect();
        self.scan(grain, || vec![0.0; count], |sums, strip| add(sums, strip), combine)
    }
}

/// Statistics run on a pool of their own, because the threads that wait for them may be the
/// global pool's.
static STATISTICS: LazyLock<rayon::ThreadPool> = LazyLock::new(|| {
    rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).build().expect("threads can be started")
});

fn prepare(job: &Job) -> Result<(Operands, Kernel)> {
    let tensors = job.base.iter().chain(&job.inputs).map(|operand| operand.tensor.clone()).collect();
    let mut operands = Operands { tensors, has_base: job.base.is_some(), cache: None };
    let run = || STATISTICS.install(|| (job.method.prepare)(job, &mut operands));
    // A rayon worker that called `install` itself would take on other blocks of this tensor meanwhile.
    let kernel =
        std::thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    Ok((operands, kernel))
}

/// The job's output. Its statistics are taken when its first block is read and dropped after its
/// last, so small tensors are read from the store once and memory does not follow the model.
pub fn output(job: Arc<Job>) -> OutputTensor {
    let info = job.info.clone();
    let encode = info.dtype.encoder().expect("merges give floating-point tensors");
    let (prepared, produced) = (Mutex::new(None), AtomicUsize::new(0));
    let formula = Arc::new(OnceLock::new());
    let made_from = Some((job.operands().map(|operand| operand.tensor.clone()).collect(), formula.clone()));
    let produce = move |range: Range<usize>, bytes: &mut [u8]| {
        let shared = match &mut *lock(&prepared) {
            Some(ready) => Arc::clone(ready),
            empty => Arc::clone(empty.insert(Arc::new(prepare(&job)?))),
        };
        let (operands, kernel) = &*shared;
        if let Some((factors, choice)) = &kernel.terms {
            formula.get_or_init(|| Formula {
                has_origin: operands.has_base,
                factors: factors.clone(),
                choice: choice.clone(),
            });
        }
        let unit = if kernel.grain == Grain::Rows { operands.row_len() } else { 1 };
        let mut values = Vec::new();
        operands.visit(range.start / unit * unit..range.end.next_multiple_of(unit), kernel.grain, |strip| {
            values.resize(strip.spare.len(), 0.0);
            (kernel.run)(strip, &mut values);
            kernels::add(&mut values, &strip.base);
            let (from, to) = (strip.start.max(range.start), (strip.start + values.len()).min(range.end));
            encode(
                &values[from - strip.start..to - strip.start],
                &mut bytes[job.info.dtype.bytes_for(from - range.start)..],
            );
        })?;
        if produced.fetch_add(range.len(), Ordering::Relaxed) + range.len() >= operands.elements() {
            produced.store(0, Ordering::Relaxed);
            *lock(&prepared) = None;
        }
        Ok(())
    };
    OutputTensor { made_from, ..OutputTensor::new(info, produce) }
}
