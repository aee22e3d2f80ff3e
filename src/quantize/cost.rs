//! From measured second moments to the costs that rounding minimises.
//!
//! An error `D` in a matrix costs about `½ tr(G D H Dᵀ)` in KLD, where `H` holds the second moments
//! of its inputs and `G` those of the gradients at its outputs. Feeding errors along both sides is
//! the idea of YAQA (Tseng, Sun and De Sa, 2025).

use std::ops::Range;

use crate::format::TensorInfo;
use crate::parallel::spans;
use crate::tensor::product::{Packed, Precision, View};
use crate::tensor::rounding::Feedback;
use crate::tensor::symmetric::Lower;

/// A band's rows are rounded in about this many groups, each making up for those before it.
const GROUPS: usize = 16;
/// A fixed share, and one for each channel that a token must account for. They were chosen on held-out text.
const COLUMN_DAMPING: [f32; 2] = [0.03, 2.0];
const ROW_DAMPING: [f32; 2] = [0.1, 4.0];

/// The rows whose gradients are correlated with each other. This keeps `G` smaller than its matrix.
pub fn bands(matrix: &TensorInfo) -> impl Iterator<Item = Range<usize>> {
    spans(matrix.elements() / matrix.row_len(), matrix.row_len())
}

/// Adds each token's outer product, times its weight.
pub fn add_weighted(moments: &mut Lower, inputs: &[f32], weights: &[f32]) {
    let mut weighted = inputs.to_vec();
    for (row, weight) in weighted.chunks_mut(moments.size).zip(weights) {
        let root = weight.sqrt();
        row.iter_mut().for_each(|value| *value *= root);
    }
    moments.add_outer_products(View::new(&weighted, moments.size), 1.0);
}

/// Factors the moments of channels that are divided by `scales`. A share of the diagonal is added,
/// since few samples show correlations that other text does not have. If the matrix is still
/// ill-conditioned it gets more, and at the last only its diagonal counts.
fn damped<T>(
    moments: &Lower,
    scales: &[f32],
    share: f32,
    factor: impl Fn(&(dyn Fn(usize, usize) -> f32 + Sync)) -> Option<T>,
) -> T {
    let diagonal = moments.diagonal();
    let mut sorted = diagonal.clone();
    let median = sorted.select_nth_unstable_by(moments.size / 2, f32::total_cmp).1.max(1e-30);
    // A loud channel is often loud in a steady way, which much damping would hide.
    let typical: Vec<_> = diagonal.iter().map(|own| median * (own / median).max(1.0).powf(0.25) + 1e-4 * own).collect();
    let attempt = |share: f32| {
        factor(&|a, b| {
            (moments.at(a, b) + if a == b { share * typical[a] } else { 0.0 }) / (scales[a] * scales[b] * (1.0 + share))
        })
    };
    let diagonal_alone = || factor(&|a, b| if a == b { diagonal[a].clamp(median, f32::MAX).max(median) } else { 0.0 });
    [1.0, 10.0, 1e3]
        .into_iter()
        .find_map(|more| attempt(share * more))
        .or_else(diagonal_alone)
        .expect("a positive diagonal")
}

/// `moments` come from this many tokens.
pub fn column_feedback(moments: &Lower, scales: &[f32], tokens: usize) -> Feedback {
    let share = COLUMN_DAMPING[0] + COLUMN_DAMPING[1] * moments.size as f32 / tokens as f32;
    damped(moments, scales, share, |cost| Feedback::new(moments.size, cost))
}

/// How a band's rows make up for each other's errors.
pub struct RowFeedback {
    /// The band's row at each place. Groups of places are rounded from the last to the first.
    pub order: Vec<usize>,
    pub groups: Vec<Range<usize>>,
    /// Below the groups' own blocks: what an error at one place adds to an earlier place.
    shares: Lower,
    /// What each row's squared error costs, once others have made up for it.
    pub pivots: Vec<f32>,
}

impl RowFeedback {
    /// `energies` are the mean squared gradients at the rows, which are divided by `divisors`.
    pub fn new(correlations: &[f32], energies: &[f32], divisors: &[f32], tokens: usize) -> Self {
        let (size, roots) = (energies.len(), energies.iter().map(|energy| energy.sqrt()).collect::<Vec<_>>());
        let moments = Lower::from_fn(size, |a, b| correlations[a * (a + 1) / 2 + b] * roots[a] * roots[b]);
        let groups: Vec<_> = spans(size, size.div_ceil(GROUPS).next_multiple_of(32)).collect();
        // Neighbours are often one head, and so correlated. Each goes to another group, the costliest to the last.
        let mut ranked: Vec<_> = (0..size).collect();
        ranked.chunks_mut(groups.len()).for_each(|near| near.sort_by(|&a, &b| energies[a].total_cmp(&energies[b])));
        let order: Vec<_> =
            (0..groups.len()).flat_map(|rank| ranked.iter().skip(rank).step_by(groups.len())).copied().collect();

        let scales: Vec<_> = divisors.iter().map(|divisor| divisor.recip()).collect();
        let share = ROW_DAMPING[0] + ROW_DAMPING[1] * size as f32 / tokens as f32;
        let mut shares =
            damped(&moments, &scales, share, |cost| Lower::from_fn(size, |a, b| cost(order[a], order[b])).cholesky());
        let mut pivots = vec![0.0; size];
        for group in &groups {
            for place in group.clone() {
                pivots[order[place]] = shares.values[place * size..][group.start..=place].iter().map(|x| x * x).sum();
            }
            let inverse = Packed::new(shares.inverse_of_block(group.clone()).view(), Precision::Exact);
            let solved = inverse.times(shares.view().rows(group.end..size).columns(group.clone()));
            for (row, solved) in shares.values[group.end * size..].chunks_mut(size).zip(solved.chunks(group.len())) {
                row[group.clone()].copy_from_slice(solved);
            }
        }
        Self { order, groups, shares, pivots }
    }

    /// Adds what makes up for a group's errors to the targets of the places before it.
    pub fn feed(&self, group: &Range<usize>, errors: View, targets: &mut [f32]) {
        let shares = self.shares.view().rows(group.clone()).columns(0..group.start).t();
        Packed::new(errors, Precision::Fast).add(shares, 1.0, targets, errors.columns);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn singular_and_broken_moments_still_give_finite_costs() {
        for entry in [0.0, 1.0, -1.0, 1e30] {
            let moments = Lower::from_fn(64, |a, b| if a == b { f32::abs(entry) } else { entry * 1.5 });
            let pivots = column_feedback(&moments, &[1.0; 64], 1 << 30).pivots();
            assert!(pivots.iter().all(|pivot| pivot.is_finite() && *pivot > 0.0), "{entry}: {pivots:?}");
        }
    }
}
