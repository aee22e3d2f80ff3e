//! The primitive tensor operations, on whole tensors in memory.
//!
//! The merge methods stream the same [`kernels`] over tensors that do not fit in memory.
//!
//! | Rule | |
//! | --- | --- |
//! | Broadcasting | As in NumPy: shapes line up from the last dimension, and a dimension of 1 repeats. |
//! | Result type | The narrowest that holds both inputs: F16 with F32 gives F32, and so does F16 with BF16. |
//! | Arithmetic | In `f32`, with norms and dot products in `f64`, rounded to the result type once. |
//! | Reproducibility | The same bits on every processor and thread count. |
//!
//! ```
//! use scruple::tensor::Dtype;
//! use scruple::tensor::ops::{self, Array};
//!
//! let matrix = Array::new(Dtype::F16, [2, 2], vec![1.0, 2.0, 3.0, 4.0])?;
//! let row = Array::new(Dtype::F32, [2], vec![10.0, 20.0])?;
//! let sum = ops::add(&matrix, &row)?;
//! assert_eq!((sum.dtype(), sum.values()), (Dtype::F32, &[11.0, 22.0, 13.0, 24.0][..]));
//! # Ok::<(), scruple::Error>(())
//! ```

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Dtype, kernels, layer_of, reduce, shape_text};
use crate::random::Stream;
use crate::{Error, Result};

/// Norms below this count as this, so that nothing is divided by zero.
pub const NORM_EPSILON: f64 = 1e-8;
/// Within this many radians of 0 or π, [`slerp`] is [`lerp`].
pub const STRAIGHT_ANGLE: f64 = 1e-6;

/// A tensor of F32, F16 or BF16 values in row-major order. Every value is exact in its type.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    dtype: Dtype,
    shape: Vec<usize>,
    values: Vec<f32>,
}

fn round_to(dtype: Dtype, values: &mut [f32]) {
    if let (Some(encode), Some(decode), false) = (dtype.encoder(), dtype.decoder(), dtype == Dtype::F32) {
        let mut bytes = vec![0; dtype.bytes_for(values.len())];
        encode(values, &mut bytes);
        decode(&bytes, values);
    }
}

impl Array {
    /// Rounds `values` to `dtype`, to nearest even.
    ///
    /// # Errors
    /// If the type is not F32, F16 or BF16, or the values do not fill the shape.
    pub fn new(dtype: Dtype, shape: impl Into<Vec<usize>>, mut values: Vec<f32>) -> Result<Self> {
        let shape = shape.into();
        if !matches!(dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16) {
            return Err(Error::input(format!("an array is F32, F16 or BF16, not {dtype}")));
        }
        if dtype.checked_bytes(&shape) != Some(dtype.bytes_for(values.len()) as u64) {
            return Err(Error::input(format!("{} values do not fill the shape {}", values.len(), shape_text(&shape))));
        }
        round_to(dtype, &mut values);
        Ok(Self { dtype, shape, values })
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The same values in another type.
    pub fn cast(&self, dtype: Dtype) -> Result<Self> {
        Self::new(dtype, self.shape.clone(), self.values.clone())
    }

    fn map(&self, change: impl FnOnce(&mut [f32])) -> Self {
        let mut result = self.clone();
        change(&mut result.values);
        round_to(self.dtype, &mut result.values);
        result
    }

    /// The values repeated to fill `shape`, which must be a broadcast of this one.
    fn expanded(&self, shape: &[usize]) -> Vec<f32> {
        let (mut values, mut run) = (self.values.clone(), 1);
        for (&wanted, &own) in shape.iter().rev().zip(self.shape.iter().rev().chain(std::iter::repeat(&1))) {
            if own != wanted {
                values = values.chunks(run.max(1)).flat_map(|run| run.repeat(wanted)).collect();
            }
            run *= wanted;
        }
        values
    }

    /// The elements in one step along `dimension`, and in one whole pass along it.
    fn runs(&self, dimension: usize) -> Result<(usize, usize)> {
        let size = self
            .shape
            .get(dimension)
            .ok_or_else(|| Error::input(format!("a {} array has no dimension {dimension}", shape_text(&self.shape))))?;
        let step: usize = self.shape[dimension + 1..].iter().product();
        Ok((step, step * size))
    }
}

/// The shape that two shapes broadcast to.
pub fn broadcast(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let size = |shape: &[usize], from_end: usize| shape.len().checked_sub(from_end).map_or(1, |index| shape[index]);
    let dimension = |from_end| match (size(a, from_end), size(b, from_end)) {
        (1, size) | (size, 1) => Some(size),
        (first, second) => (first == second).then_some(first),
    };
    let shape: Option<Vec<_>> = (1..=a.len().max(b.len())).rev().map(dimension).collect();
    shape.ok_or_else(|| Error::input(format!("the shapes {} and {} do not broadcast", shape_text(a), shape_text(b))))
}

fn combine(a: &Array, b: &Array, dtype: Dtype, weights: [f64; 2]) -> Result<Array> {
    let shape = broadcast(&a.shape, &b.shape)?;
    let inputs = [a.expanded(&shape), b.expanded(&shape)];
    let mut values = vec![0.0; inputs[0].len()];
    kernels::weighted_sum(&mut values, &weights, &inputs);
    Array::new(dtype, shape, values)
}

fn require_fraction(name: &str, value: f64) -> Result<()> {
    if (0.0..=1.0).contains(&value) {
        Ok(())
    } else {
        Err(Error::input(format!("{name} must be from 0 to 1, not {value}")))
    }
}

/// `a + b`, broadcast.
pub fn add(a: &Array, b: &Array) -> Result<Array> {
    combine(a, b, a.dtype.promoted_with(b.dtype), [1.0, 1.0])
}

/// `a - b`, broadcast. The difference of two 16-bit values is taken in `f32`, so cancellation loses nothing.
pub fn sub(a: &Array, b: &Array) -> Result<Array> {
    combine(a, b, a.dtype.promoted_with(b.dtype), [1.0, -1.0])
}

/// `s * a`, in `a`'s type. The scalar is first cast to that type, unless it would overflow it:
/// above 65504, F16 keeps the scalar in `f32`, so that a product which fits stays finite.
pub fn scalar_mul(a: &Array, s: f32) -> Array {
    let mut cast = [s];
    round_to(a.dtype, &mut cast);
    a.map(|values| kernels::scale(values, if cast[0].is_finite() { cast[0] } else { s }))
}

/// The same as [`scalar_mul`], under the name that it has after sparsification.
pub fn rescale(a: &Array, scale: f32) -> Array {
    scalar_mul(a, scale)
}

/// `w * a + (1 - w) * b`, broadcast, as `target`. `w` is from 0 to 1.
pub fn weighted_average(a: &Array, b: &Array, w: f64, target: Dtype) -> Result<Array> {
    require_fraction("the weight", w)?;
    combine(a, b, target, [w, 1.0 - w])
}

/// `(1 - t) * a + t * b`, broadcast, as `target`. `t` is from 0 to 1.
pub fn lerp(a: &Array, b: &Array, t: f64, target: Dtype) -> Result<Array> {
    require_fraction("t", t)?;
    combine(a, b, target, [1.0 - t, t])
}

/// Spherical interpolation between two vectors of one length, as `target`. The angle comes from
/// the vectors normalized in `f64`; the vectors that are combined keep their lengths.
pub fn slerp(a: &Array, b: &Array, t: f64, target: Dtype) -> Result<Array> {
    require_fraction("t", t)?;
    if a.shape.len() != 1 || a.shape != b.shape {
        return Err(Error::input(format!(
            "slerp takes two vectors of one length, not {} and {}",
            shape_text(&a.shape),
            shape_text(&b.shape)
        )));
    }
    let lengths = norm(a, Norm::L2).max(NORM_EPSILON) * norm(b, Norm::L2).max(NORM_EPSILON);
    combine(
        a,
        b,
        target,
        kernels::slerp_weights(reduce::dot(&a.values, &b.values) / lengths, t, libm::cos(STRAIGHT_ANGLE)),
    )
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Norm {
    L1,
    L2,
    /// The largest magnitude.
    Infinity,
}

/// The norm of the whole array. It cannot overflow, whatever the array's type.
pub fn norm(a: &Array, kind: Norm) -> f64 {
    match kind {
        Norm::L1 => reduce::magnitude_sum(&a.values),
        Norm::L2 => reduce::energy(&a.values).sqrt(),
        Norm::Infinity => reduce::largest_difference(&a.values, &vec![0.0; a.values.len()]).into(),
    }
}

/// `a` over its norm, or over [`NORM_EPSILON`] if that is larger.
pub fn normalize(a: &Array, kind: Norm) -> Array {
    a.map(|values| kernels::scale(values, (1.0 / norm(a, kind).max(NORM_EPSILON)) as f32))
}

/// Drops each value with probability `p`, from 0 up to but not 1, and multiplies the survivors by
/// `1 / (1 - p)`. The mask depends only on the stream and each value's position.
pub fn sparsify(a: &Array, p: f64, stream: &Stream) -> Result<Array> {
    if !(0.0..1.0).contains(&p) {
        return Err(Error::input(format!("the drop probability must be at least 0 and below 1, not {p}")));
    }
    let mut draws = vec![0.0; a.values.len()];
    stream.fill_uniform(0, &mut draws);
    Ok(a.map(|values| {
        kernels::keep_by_chance(values, &draws, (1.0 - p) as f32);
        kernels::scale(values, (1.0 / (1.0 - p)) as f32);
    }))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    Negative = -1,
    Zero = 0,
    Positive = 1,
}

/// Zeroes each value whose sign is not `sign`. Only zeros have the sign [`Sign::Zero`].
pub fn sign_mask(a: &Array, sign: Sign) -> Array {
    a.map(|values| match sign {
        Sign::Zero => values.fill(0.0),
        _ => kernels::keep_sign(values, &vec![f32::from(sign as i8); a.values.len()]),
    })
}

/// `a` then `b` along `dimension`. They must have one type, and agree in every other dimension.
pub fn concat(a: &Array, b: &Array, dimension: usize) -> Result<Array> {
    let ((_, a_pass), (_, b_pass)) = (a.runs(dimension)?, b.runs(dimension)?);
    let mut shape = a.shape.clone();
    shape[dimension] = b.shape[dimension];
    if a.dtype != b.dtype || shape != b.shape {
        let [a, b] = [a, b].map(|array| format!("{} {}", array.dtype, shape_text(&array.shape)));
        return Err(Error::input(format!("cannot join {a} and {b} along dimension {dimension}")));
    }
    shape[dimension] += a.shape[dimension];
    let passes = 0..shape[..dimension].iter().product::<usize>();
    let values = passes
        .flat_map(|pass| [&a.values[pass * a_pass..][..a_pass], &b.values[pass * b_pass..][..b_pass]])
        .flatten()
        .copied()
        .collect();
    Array::new(a.dtype, shape, values)
}

/// The part of `a` that `range` picks along `dimension`.
pub fn slice(a: &Array, dimension: usize, range: Range<usize>) -> Result<Array> {
    let (step, pass) = a.runs(dimension)?;
    if range.start > range.end || range.end > a.shape[dimension] {
        return Err(Error::input(format!(
            "{range:?} is outside dimension {dimension} of a {} array",
            shape_text(&a.shape)
        )));
    }
    let mut shape = a.shape.clone();
    shape[dimension] = range.len();
    Array::new(
        a.dtype,
        shape,
        a.values.chunks(pass.max(1)).flat_map(|pass| &pass[range.start * step..range.end * step]).copied().collect(),
    )
}

/// The entries of a state dictionary that belong to these layers, under their own names.
/// A name's layer is its first part that is all digits.
///
/// # Errors
/// If a layer has no entry.
pub fn select_layers<T: Clone>(state: &BTreeMap<String, T>, layers: &[usize]) -> Result<BTreeMap<String, T>> {
    let layer = |name: &str| layer_of(name).map(|(_, layer, _)| layer);
    if let Some(missing) = layers.iter().find(|&&wanted| !state.keys().any(|name| layer(name) == Some(wanted))) {
        return Err(Error::input(format!("the model has no layer {missing}")));
    }
    let chosen = state.iter().filter(|(name, _)| layer(name).is_some_and(|layer| layers.contains(&layer)));
    Ok(chosen.map(|(name, value)| (name.clone(), value.clone())).collect())
}
