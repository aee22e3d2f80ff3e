//! Sums over tensors, in `f64` and in a fixed order.

use super::simd::vectorized;

const LANES: usize = 16;

/// Sums `term(a[i], b[i])`. Fixed lanes fix the order of addition, so every processor rounds alike.
#[inline(always)]
pub fn sum_pairs(a: &[f32], b: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    let mut lanes = [0.0; LANES];
    let ((a_blocks, a_rest), (b_blocks, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        for lane in 0..LANES {
            lanes[lane] += term(a[lane].into(), b[lane].into());
        }
    }
    let rest: f64 = a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a.into(), b.into())).sum();
    lanes.iter().sum::<f64>() + rest
}

#[inline(always)]
pub fn sum(values: &[f64]) -> f64 {
    let (blocks, rest) = values.as_chunks::<LANES>();
    let lanes = blocks.iter().fold([0.0; LANES], |lanes, block| std::array::from_fn(|lane| lanes[lane] + block[lane]));
    lanes.iter().chain(rest).sum()
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    vectorized!(sum_pairs(a, b, |a, b| a * b))
}

/// The squared L2 norm. It is finite exactly when every value is.
pub fn energy(values: &[f32]) -> f64 {
    vectorized!(sum_pairs(values, values, |a, _| a * a))
}

/// The L1 norm.
pub fn magnitude_sum(values: &[f32]) -> f64 {
    vectorized!(sum_pairs(values, values, |a, _| a.abs()))
}

/// The largest value, skipping NaN.
#[inline(always)]
pub fn maximum(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let (blocks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for block in blocks {
        for lane in 0..LANES {
            lanes[lane] = larger(lanes[lane], block[lane]);
        }
    }
    lanes.iter().chain(rest).fold(f32::NEG_INFINITY, |a, &b| larger(a, b))
}

/// The squared L2 distance.
pub fn squared_distance(a: &[f32], b: &[f32]) -> f64 {
    vectorized!(sum_pairs(a, b, |a, b| (a - b) * (a - b)))
}

/// The largest `|a[i] - b[i]|`, or NaN if any difference is NaN.
pub fn largest_difference(a: &[f32], b: &[f32]) -> f32 {
    // Magnitudes order as their bits do, and integer maxima vectorize.
    f32::from_bits(vectorized!(a.iter().zip(b).fold(0, |top, (a, b)| top.max((a - b).abs().to_bits()))))
}

pub fn count_equal(a: &[f32], b: &[f32]) -> usize {
    vectorized!(a.iter().zip(b).filter(|(a, b)| a == b).count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_match_closed_forms() {
        let n = 1003.0;
        let rising: Vec<f32> = (1..=1003).map(|i| i as f32).collect();
        let ones = vec![1.0; 1003];
        assert_eq!(dot(&rising, &ones), n * (n + 1.0) / 2.0);
        assert_eq!(energy(&rising), n * (n + 1.0) * (2.0 * n + 1.0) / 6.0);
        assert_eq!(squared_distance(&rising, &ones), (n - 1.0) * n * (2.0 * n - 1.0) / 6.0);
        assert_eq!(largest_difference(&ones, &rising), 1002.0);
        assert_eq!(count_equal(&ones, &rising), 1);
    }
}
