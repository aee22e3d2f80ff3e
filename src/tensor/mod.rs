//! Element types, and the kernels that decode, encode and measure tensors.
//!
//! Invariant: a kernel gives the same bits at every SIMD level, because output bytes become ids.
//! Sums run in fixed lanes, and no kernel uses a fused multiply-add. The exceptions are [`product`] and
//! [`rounding`], which serve only work that rests on a forward pass.

mod dtype;
mod float;
pub mod kernels;
pub mod math;
pub mod ops;
pub mod product;
mod quant;
pub mod reduce;
pub mod simd;
pub mod symmetric;

pub use dtype::{Decoder, Dtype};
pub use quant::rounding;

/// Tensors are stored, hashed and streamed in blocks of this many elements. Counting elements
/// rather than bytes lines up the blocks of a tensor across dtypes. Ids depend on it.
pub const BLOCK_ELEMENTS: usize = 1 << 18;

/// Kernels work through a block in strips of this many elements, which stay in the nearest cache.
pub const STRIP_ELEMENTS: usize = 1 << 11;

/// A shape as people write it: `49152x576`.
pub fn shape_text(shape: &[usize]) -> String {
    if shape.is_empty() {
        return "scalar".into();
    }
    shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x")
}

/// Splits a tensor name around its layer number, the first part that is all digits.
pub fn layer_of(name: &str) -> Option<(&str, usize, &str)> {
    let mut start = 0;
    for part in name.split('.') {
        let end = start + part.len();
        if end < name.len()
            && part.bytes().all(|byte| byte.is_ascii_digit())
            && let Ok(layer) = part.parse()
        {
            return Some((&name[..start], layer, &name[end..]));
        }
        start = end + 1;
    }
    None
}
