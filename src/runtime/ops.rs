//! Activations are candle tensors. The steps between products are written here, since candle's own
//! elementwise operations do not vectorize.

use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Storage, Tensor};

use crate::Result;
use crate::arch::Activation;
use crate::tensor::simd::vectorized;
use crate::tensor::{math, reduce};

pub fn matrix(values: Vec<f32>, columns: usize) -> Result<Tensor> {
    let rows = values.len() / columns;
    Ok(Tensor::from_vec(values, (rows, columns), &Device::Cpu)?)
}

fn extent(layout: &Layout) -> std::ops::Range<usize> {
    let (start, end) = layout.contiguous_offsets().expect("only contiguous tensors are read as slices");
    start..end
}

/// Lends out the values of a contiguous tensor.
pub fn read<R>(tensor: &Tensor, visit: impl FnOnce(&[f32]) -> R) -> R {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(CpuStorage::F32(values)) = &*storage else { unreachable!("the decoder holds f32 in memory") };
    visit(&values[extent(layout)])
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    read(tensor, <[f32]>::to_vec)
}

/// Changes the values of a contiguous tensor in place.
pub fn edit(tensor: &Tensor, change: impl Fn(&mut [f32])) -> Result<()> {
    struct Edit<F>(F);

    impl<F: Fn(&mut [f32])> InplaceOp1 for Edit<F> {
        fn name(&self) -> &'static str {
            "edit"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
            let CpuStorage::F32(values) = storage else { unreachable!("the decoder holds f32") };
            self.0(&mut values[extent(layout)]);
            Ok(())
        }
    }

    Ok(tensor.inplace_op1(&Edit(change))?)
}

/// Sets each value to `combine(value, other's value)`.
#[inline(always)]
pub fn combine(tensor: &Tensor, other: &Tensor, combine: impl Fn(f32, f32) -> f32) -> Result<()> {
    read(other, |other| {
        edit(tensor, |values| {
            vectorized!(values.iter_mut().zip(other).for_each(
                #[inline(always)]
                |(a, &b)| *a = combine(*a, b)
            ))
        })
    })
}

/// A new tensor of `map(value, other's value)`.
#[inline(always)]
pub fn map(tensor: &Tensor, other: &Tensor, map: impl Fn(f32, f32) -> f32) -> Result<Tensor> {
    let copy = Tensor::from_vec(values(tensor), tensor.shape(), &Device::Cpu)?;
    combine(&copy, other, map).map(|()| copy)
}

/// Both activations are `x * sigmoid(f(x))`. This is `f` and its derivative.
#[inline(always)]
fn logit(activation: Activation, x: f32) -> (f32, f32) {
    // (1 + tanh y) / 2 is the sigmoid of 2y.
    const TWICE_ROOT_TWO_OVER_PI: f32 = 1.595_769_2;
    match activation {
        Activation::Silu => (x, 1.0),
        Activation::Gelu => {
            (TWICE_ROOT_TWO_OVER_PI * (x + 0.044_715 * x * x * x), TWICE_ROOT_TWO_OVER_PI * (1.0 + 0.134_145 * x * x))
        }
    }
}

#[inline(always)]
pub fn activate(activation: Activation, x: f32) -> f32 {
    x * math::sigmoid(logit(activation, x).0)
}

#[inline(always)]
pub fn slope(activation: Activation, x: f32) -> f32 {
    let (logit, steepness) = logit(activation, x);
    let share = math::sigmoid(logit);
    share + x * share * (1.0 - share) * steepness
}

pub fn gated(activation: Activation, values: &Tensor, gate: &Tensor) -> Result<Tensor> {
    map(
        values,
        gate,
        #[inline(always)]
        move |value, gate| value * activate(activation, gate),
    )
}

/// The gradients at the gate and at the values.
pub fn gated_back(activation: Activation, values: &Tensor, gate: &Tensor, gradient: &Tensor) -> Result<[Tensor; 2]> {
    let at_gate = map(gradient, values, |gradient, value| gradient * value)?;
    combine(
        &at_gate,
        gate,
        #[inline(always)]
        move |gradient, gate| gradient * slope(activation, gate),
    )?;
    Ok([at_gate, gated(activation, gradient, gate)?])
}

/// Multiplies by `scale`, then squeezes smoothly into `±cap`.
pub fn scale_and_cap(values: &mut [f32], scale: f32, cap: Option<f32>) {
    vectorized! {
        match cap {
            Some(cap) => for value in values { *value = cap * math::tanh(*value * scale / cap) },
            None if scale != 1.0 => for value in values { *value *= scale },
            None => {}
        }
    }
}

pub fn softmax(values: &mut [f32]) {
    vectorized! {
        let largest = reduce::maximum(values);
        for value in values.iter_mut() {
            // Weights this small add nothing, and would become slow subnormals in the next product.
            *value = if *value - largest < -40.0 { 0.0 } else { math::exp(*value - largest) };
        }
        let inverse = (1.0 / reduce::sum_pairs(values, values, |value, _| value)) as f32;
        values.iter_mut().for_each(|value| *value *= inverse);
    }
}
