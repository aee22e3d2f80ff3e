//! Tests and intervals for pass-or-fail outcomes.

use statrs::distribution::{Binomial, DiscreteCDF};

pub const ALPHA: f64 = 0.05;
/// Normal quantiles for a two-sided 5% test and for 80% power.
const Z_ALPHA: f64 = 1.959_963_984_540_054;
const Z_POWER: f64 = 0.841_621_233_572_914_3;

/// The exact two-sided McNemar test, from the counts of tasks that only one side passed.
pub fn mcnemar(only_a: usize, only_b: usize) -> f64 {
    if only_a.abs_diff(only_b) <= 1 {
        return 1.0;
    }
    let flips = Binomial::new(0.5, (only_a + only_b) as u64).expect("one half is a probability");
    let p = (2.0 * flips.cdf(only_a.min(only_b) as u64)).min(1.0);
    // The last digits vary with the system's maths library, and would change the record's id.
    format!("{p:.11e}").parse().unwrap_or(p)
}

/// Holm's correction, for p-values that are tested together.
pub fn holm(p_values: &[f64]) -> Vec<f64> {
    let mut order: Vec<_> = (0..p_values.len()).collect();
    order.sort_by(|&a, &b| p_values[a].total_cmp(&p_values[b]));
    let (mut adjusted, mut highest) = (vec![0.0; p_values.len()], 0.0_f64);
    for (rank, index) in order.into_iter().enumerate() {
        highest = highest.max(p_values[index] * (p_values.len() - rank) as f64);
        adjusted[index] = highest.min(1.0);
    }
    adjusted
}

/// The gap, in tasks, that the test finds four times in five when this many tasks differ.
pub fn minimum_detectable_effect(discordant: usize) -> f64 {
    /// Five tasks to none has p = 0.0625.
    const SMALLEST_SIGNIFICANT: f64 = 6.0;
    ((Z_ALPHA + Z_POWER) * (discordant as f64).sqrt()).max(SMALLEST_SIGNIFICANT)
}

/// Wilson's 95% interval for a rate.
pub fn wilson(passed: usize, n: usize) -> [f64; 2] {
    let (passed, n, z2) = (passed as f64, n as f64, Z_ALPHA * Z_ALPHA);
    let spread = Z_ALPHA * (passed * (n - passed) / n + z2 / 4.0).sqrt();
    [-spread, spread].map(|spread| ((passed + z2 / 2.0 + spread) / (n + z2)).clamp(0.0, 1.0))
}

/// Tango's (1998) 95% score interval for A's rate less B's, on paired tasks.
pub fn tango(only_a: usize, only_b: usize, n: usize) -> [f64; 2] {
    let (b, c, n) = (only_a as f64, only_b as f64, n as f64);
    let is_plausible = |delta: f64| {
        let slope = (2.0 * n - b + c) * delta - b - c;
        let q = ((slope * slope + 8.0 * n * c * delta * (1.0 - delta)).max(0.0).sqrt() - slope) / (4.0 * n);
        (b - c - n * delta).abs() <= Z_ALPHA * (n * (2.0 * q + delta * (1.0 - delta))).max(0.0).sqrt()
    };
    [-1.0, 1.0].map(|mut outside: f64| {
        let mut inside = (b - c) / n;
        for _ in 0..50 {
            let middle = (inside + outside) / 2.0;
            *(if is_plausible(middle) { &mut inside } else { &mut outside }) = middle;
        }
        inside
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_close(found: &[f64], expected: &[f64], tolerance: f64) {
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance), "{found:?} is not {expected:?}");
    }

    #[test]
    fn mcnemar_matches_exact_integer_arithmetic() {
        let known = [
            (0, 0, 1.0),
            (1, 0, 1.0),
            (20, 20, 1.0),
            (5, 0, 0.0625),
            (6, 0, 0.03125),
            (7, 1, 0.070_312_5),
            (13, 4, 0.049_041_748_05),
            (22, 20, 0.877_614_328_8),
            (53, 12, 2.786_234_342e-7),
            (164, 0, 8.552_847_072e-50),
            (1100, 1000, 0.030_720_707_86),
        ];
        for (b, c, p) in known {
            assert_close(&[mcnemar(b, c), mcnemar(c, b)], &[p, p], p * 1e-9);
        }
    }

    #[test]
    fn intervals_and_corrections_match_known_answers() {
        assert_close(&wilson(117, 164), &[0.63995, 0.77711], 1e-5);
        assert_close(&tango(22, 20, 164), &[-0.06675, 0.09133], 1e-5);
        assert_close(&tango(0, 0, 164), &[-0.02289, 0.02289], 1e-5);
        assert_close(&holm(&[0.01, 0.04, 0.03]), &[0.03, 0.06, 0.06], 1e-12);
        assert_close(&[minimum_detectable_effect(42), minimum_detectable_effect(0)], &[18.2, 6.0], 0.05);
    }
}
