//! Compares a build with a golden reference, tensor by tensor.

use rayon::prelude::*;

use crate::Result;
use crate::format::output::OutputTensor;
use crate::format::{Files, Model, Tensor, safetensors};
use crate::parallel::reduce_spans;
use crate::progress::{Progress, Task, Unit};
use crate::record::{Comparison, Mismatch};
use crate::tensor::{BLOCK_ELEMENTS, Dtype, kernels, shape_text};

const WORST_KEPT: usize = 10;

/// How far a value may be from its reference, besides the relative tolerance.
#[derive(Clone, Copy)]
enum Step {
    None,
    /// One unit in the last place, for this many mantissa bits and this smallest normal exponent.
    Float {
        mantissa: i32,
        min_exponent: i32,
    },
    Integer,
    /// The largest magnitude in a run of values, times this.
    Block {
        run: usize,
        fraction: f32,
    },
}

/// The relative tolerance and the grid of a type.
fn grid(dtype: Dtype) -> (f64, Step) {
    use Dtype::*;
    let float = |mantissa, min_exponent| Step::Float { mantissa, min_exponent };
    // The widest gap between two neighbouring levels, over the largest level.
    let block = |run, fraction| (1e-3, Step::Block { run, fraction });
    match dtype {
        F64 | F32 => (1e-5, Step::None),
        F16 => (1e-3, Step::None),
        BF16 => (1e-3, float(7, -126)),
        F8_E4M3 => (1e-3, float(3, -6)),
        F8_E4M3FNUZ => (1e-3, float(3, -7)),
        F8_E5M2 => (1e-3, float(2, -14)),
        F8_E5M2FNUZ => (1e-3, float(2, -15)),
        F8_E8M0 => (1e-3, float(0, -127)),
        I8 | U8 => (0.0, Step::Integer),
        Q8_0 => block(32, 1.0 / 127.0),
        Q6_K => block(16, 1.0 / 31.0),
        Q5_0 | Q5_1 | Q5_K => block(32, 1.0 / 15.0),
        Q4_0 | Q4_1 | Q4_K => block(32, 1.0 / 7.0),
        IQ4_NL | IQ4_XS => block(32, 24.0 / 113.0),
        Q3_K => block(16, 1.0 / 3.0),
        Q2_K => block(16, 2.0 / 3.0),
        _ => (0.0, Step::None),
    }
}

fn peak(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |top, value| value.abs().max(top))
}

impl Step {
    fn at(self, reference: &[f32], index: usize) -> f32 {
        match self {
            Self::None => 0.0,
            Self::Integer => 1.0,
            Self::Float { mantissa, min_exponent } => {
                let exponent = (reference[index].abs().to_bits() >> 23).cast_signed() - 127;
                libm::ldexpf(1.0, exponent.max(min_exponent) - mantissa)
            }
            Self::Block { run, fraction } => fraction * peak(&reference[index / run * run..][..run]),
        }
    }
}

/// How badly a tensor misses, with the words for it. `None` is a match.
fn miss(build: &Tensor, reference: &Tensor, tolerance: Option<f64>) -> Result<Option<(f64, String)>> {
    let (ours, theirs) = (&build.info, &reference.info);
    let outright = |why: String| Ok(Some((f64::INFINITY, why)));
    if ours.shape != theirs.shape {
        return outright(format!("is {}, but the reference is {}", shape_text(&ours.shape), shape_text(&theirs.shape)));
    }
    let elements = ours.elements();
    let same = |span: std::ops::Range<usize>| Ok(build.read_bytes(span.clone())? == reference.read_bytes(span)?);
    if ours.dtype == theirs.dtype && reduce_spans(elements, BLOCK_ELEMENTS, &same, &|a, b| a && b)? {
        return Ok(None);
    }
    if ours.dtype.decoder().is_none() || theirs.dtype.decoder().is_none() {
        return outright(format!("differs, and {} cannot be decoded to say by how much", ours.dtype));
    }
    let largest = reduce_spans(
        elements,
        BLOCK_ELEMENTS,
        &|span| reference.read_values(span).map(|values| peak(&values)),
        &f32::max,
    )?;
    let [(our_tolerance, our_step), (their_tolerance, their_step)] = [ours.dtype, theirs.dtype].map(grid);
    let relative = tolerance.unwrap_or(our_tolerance.max(their_tolerance));
    let bound = (relative * f64::from(largest)) as f32;

    let of_span = |span: std::ops::Range<usize>| {
        let (found, expected) = (build.read_values(span.clone())?, reference.read_values(span)?);
        let (mut outside, mut worst) = (0_usize, 0.0_f32);
        for (index, (a, b)) in found.iter().zip(&expected).enumerate() {
            let error = (a - b).abs();
            if !(a == b || error < bound || error <= our_step.at(&expected, index).max(their_step.at(&expected, index)))
            {
                outside += 1;
                worst = worst.max(if error.is_nan() { f32::INFINITY } else { error });
            }
        }
        Ok((outside, worst))
    };
    let (outside, worst) = reduce_spans(elements, BLOCK_ELEMENTS, &of_span, &|a, b| (a.0 + b.0, a.1.max(b.1)))?;
    let error = f64::from(worst) / f64::from(largest);
    Ok((outside > 0).then(|| {
        (
            error,
            format!(
                "{outside} of {elements} values are off, by up to {error:.1e} of the largest (tolerance {relative:.0e})"
            ),
        )
    }))
}

/// The comparison, and for a mismatch the differences (build less reference) as a safetensors file.
pub fn compare(
    build: &Model,
    reference: &Model,
    tolerance: Option<f64>,
    progress: &dyn Progress,
) -> Result<(Comparison, Option<Files>)> {
    let task = Task::begin(progress, "Comparing with the reference", reference.bytes(), Unit::Bytes);
    let of_tensor = |theirs: &Tensor| {
        let name = &theirs.info.name;
        let found = build
            .tensor(name)
            .map_or(Ok(Some((f64::INFINITY, "is missing".into()))), |ours| miss(ours, theirs, tolerance));
        task.advance(theirs.info.bytes());
        found.map(|found| found.map(|(error, detail)| (error, Mismatch { tensor: name.clone(), detail }))).transpose()
    };
    let mut misses: Vec<_> = reference.tensors().par_iter().filter_map(of_tensor).collect::<Result<_>>()?;
    let extras = build.tensors().iter().map(|tensor| &tensor.info.name).filter(|name| reference.tensor(name).is_none());
    let extras: Vec<_> = extras
        .map(|name| (f64::INFINITY, Mismatch { tensor: name.clone(), detail: "is not in the reference".into() }))
        .collect();
    let tensors = reference.tensors().len() + extras.len();
    misses.extend(extras);
    misses.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| a.1.tensor.cmp(&b.1.tensor)));

    let difference = |(_, Mismatch { tensor: name, .. }): &(f64, Mismatch)| {
        let (ours, theirs) = (build.tensor(name)?.clone(), reference.tensor(name)?.clone());
        (ours.info.shape == theirs.info.shape && ours.decoder().and(theirs.decoder()).is_ok()).then_some(())?;
        Some(OutputTensor::computed(name.clone(), ours.info.shape.clone(), move |range| {
            let mut values = ours.read_values(range.clone())?;
            kernels::subtract(&mut values, &theirs.read_values(range)?);
            Ok(values)
        }))
    };
    let differences: Vec<_> = misses.iter().filter_map(difference).collect();
    let files = (!differences.is_empty()).then(|| Files::single(safetensors::file("the differences", differences)));
    let mismatched = misses.len();
    Ok((
        Comparison { tensors, mismatched, worst: misses.into_iter().take(WORST_KEPT).map(|(_, miss)| miss).collect() },
        files,
    ))
}
