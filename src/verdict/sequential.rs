//! A test that may be looked at after every task: testing by betting (Waudby-Smith and Ramdas, 2024).
//!
//! If neither build is better, a gambler who bets on one of them at each task expects to gain
//! nothing. By Ville's inequality, the chance that the wealth ever grows a hundredfold is at most 1%.

use super::stats::ALPHA;
use crate::random::Stream;
use crate::record::ArtifactId;

/// The share of the allowance for error that stopping early takes.
const EARLY_SHARE: f64 = 0.2;
/// The test on the whole battery gets the rest.
pub const FINAL_PENALTY: f64 = 1.0 / (1.0 - EARLY_SHARE);
/// Shares of the wealth to stake, on either side. The gambler divides evenly among them.
const STAKES: [f64; 3] = [0.4, 0.6, 0.8];
const FEWEST_IN_A_ROUND: usize = 8;

/// The tasks' places in a fixed, shuffled order, and how many to run between looks.
pub fn order(battery: ArtifactId, tasks: usize) -> (Vec<usize>, usize) {
    let mut places: Vec<_> = (0..tasks).collect();
    Stream::new(0, &battery.to_string()).shuffle(&mut places);
    (places, (tasks / 20).max(FEWEST_IN_A_ROUND))
}

/// If these differences in rate settle it, a p-value that is valid whenever one chose to stop.
pub fn settled(differences: &[f64]) -> Option<f64> {
    let wealth = |stake: f64| differences.iter().map(|difference| (stake * difference).ln_1p()).sum::<f64>().exp();
    let mean = STAKES.iter().map(|&stake| wealth(stake) + wealth(-stake)).sum::<f64>() / (2 * STAKES.len()) as f64;
    Some(super::stats::steady(1.0 / mean / EARLY_SHARE)).filter(|&p| p < ALPHA)
}
