//! Tests and intervals for pass-or-fail outcomes.

use statrs::distribution::{Binomial, ContinuousCDF, DiscreteCDF, Normal, StudentsT};

pub const ALPHA: f64 = 0.05;
/// Five tasks to none has p = 0.0625.
pub const FEWEST_SIGNIFICANT: usize = 6;
/// Normal quantiles for a two-sided 5% test and for 80% power.
const Z_ALPHA: f64 = 1.959_963_984_540_054;
const Z_POWER: f64 = 0.841_621_233_572_914_3;

/// The exact two-sided McNemar test, from the counts of tasks that only one side passed.
pub fn mcnemar(only_a: usize, only_b: usize) -> f64 {
    if only_a.abs_diff(only_b) <= 1 {
        return 1.0;
    }
    let flips = Binomial::new(0.5, (only_a + only_b) as u64).expect("one half is a probability");
    steady((2.0 * flips.cdf(only_a.min(only_b) as u64)).min(1.0))
}

/// The last digits vary with the system's maths library, and would change a record's id.
pub fn steady(value: f64) -> f64 {
    format!("{value:.11e}").parse().unwrap_or(value)
}

/// The exact two-sided test that each task's difference in rate is as likely to have either sign.
/// A task is one unit however many samples it has. With one each, this is McNemar's test.
pub fn sign_flip(differences: &[f64]) -> f64 {
    /// Rates from up to six samples, and from 8, 10, 12 or 20, are whole numbers of these parts.
    const PARTS: f64 = 120.0;
    const MOST_STEPS: usize = 20_000_000;
    let mut parts: Vec<_> =
        differences.iter().map(|d| (d * PARTS).round() as i64).filter(|&parts| parts != 0).collect();
    let positive = parts.iter().filter(|&&parts| parts > 0).count();
    if parts.iter().all(|one| one.abs() == parts[0].abs()) {
        return mcnemar(positive, parts.len() - positive);
    }
    let unit = (1..=PARTS as i64).rfind(|unit| parts.iter().all(|parts| parts % unit == 0)).unwrap_or(1);
    parts.iter_mut().for_each(|parts| *parts /= unit);
    let (sum, total) = (parts.iter().sum::<i64>().abs(), parts.iter().map(|parts| parts.abs()).sum::<i64>());
    let tail = ((total - sum) / 2) as usize;
    if parts.len() * tail > MOST_STEPS {
        // With this many tasks the sum is normal to several digits.
        let spread = (parts.iter().map(|parts| parts * parts).sum::<i64>() as f64).sqrt();
        return steady((2.0 * Normal::standard().sf((sum - 1) as f64 / spread)).min(1.0));
    }
    // The chance of each total of the differences that point the other way.
    let mut chances = vec![0.0; tail + 1];
    chances[0] = 1.0;
    for size in parts.iter().map(|parts| parts.unsigned_abs() as usize) {
        (0..=tail)
            .rev()
            .for_each(|at| chances[at] = (chances[at] + at.checked_sub(size).map_or(0.0, |from| chances[from])) / 2.0);
    }
    steady((2.0 * chances.iter().sum::<f64>()).min(1.0))
}

/// The test for tasks that are each given as hits and samples. Where the sides have unequal numbers
/// of samples, equal builds give skewed differences, which the signs alone would take for a gap. So
/// the gap must then also stand out among the ways of dealing each task's hits to the two sides.
pub fn paired_test(a: &[[u32; 2]], b: &[[u32; 2]], differences: &[f64]) -> f64 {
    let p = sign_flip(differences);
    if p == 1.0 || a.iter().zip(b).all(|(a, b)| a[1] == b[1]) {
        return p;
    }
    let variance = |(a, b): (&[u32; 2], &[u32; 2])| {
        let [hits, all, of_a, of_b] = [a[0] + b[0], a[1] + b[1], a[1], b[1]].map(f64::from);
        hits * (all - hits) / (all - 1.0) / (of_a * of_b)
    };
    let spread = a.iter().zip(b).map(variance).sum::<f64>().sqrt();
    p.max(steady(2.0 * Normal::standard().sf(differences.iter().sum::<f64>().abs() / spread)))
}

/// Student's interval for a mean, with this chance of missing it. One value gives none.
pub fn student(values: &[f64], alpha: f64) -> Option<[f64; 2]> {
    let (n, mean) = (values.len() as f64, crate::record::mean(values));
    let quantile = StudentsT::new(0.0, 1.0, n - 1.0).ok()?.inverse_cdf(1.0 - alpha / 2.0);
    let error = (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (n - 1.0) / n).sqrt();
    Some([-quantile, quantile].map(|quantile| steady(mean + quantile * error)))
}

/// The interval for the mean of tasks' differences in rate, with this chance of missing it.
pub fn paired_interval(differences: &[f64], alpha: f64) -> [f64; 2] {
    let count = |value: f64| differences.iter().filter(|&&difference| difference == value).count();
    let (n, z) = (differences.len(), steady(Normal::standard().inverse_cdf(1.0 - alpha / 2.0)));
    if count(1.0) + count(-1.0) + count(0.0) == n {
        return tango(count(1.0), count(-1.0), n, z);
    }
    // Tasks that all agree cannot rule out a rare kind that would not.
    let (mean, [_, least]) = (crate::record::mean(differences), tango(0, 0, n, z));
    let [low, high] = student(differences, alpha).unwrap_or([-1.0, 1.0]);
    [low.min(mean - least).max(-1.0), high.max(mean + least).min(1.0)]
}

/// About how many tasks would show a difference like this one, or put it within `margin`, four
/// times in five. Rates are fractions.
pub fn tasks_to_settle(differences: &[f64], margin: Option<f64>) -> Option<usize> {
    let (n, gap) = (differences.len() as f64, crate::record::mean(differences).abs());
    let variance = differences.iter().map(|d| d * d).sum::<f64>().max(1.0) / n;
    let room = margin.map_or(gap, |margin| gap.max(margin - gap));
    (room > 0.0).then(|| ((Z_ALPHA + Z_POWER).powi(2) * variance / (room * room)).ceil().max(n + 1.0) as usize)
}

/// Spearman's rank correlation. Equal values share their mean rank.
pub fn spearman(a: &[f64], b: &[f64]) -> Option<f64> {
    let centred_ranks = |values: &[f64]| -> Vec<f64> {
        let mut sorted = values.to_vec();
        sorted.sort_by(f64::total_cmp);
        let twice = |value: &f64| {
            sorted.partition_point(|other| other < value) + sorted.partition_point(|other| other <= value)
        };
        values.iter().map(|value| twice(value) as f64 - values.len() as f64).collect()
    };
    let (a, b, dot) =
        (centred_ranks(a), centred_ranks(b), |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>());
    Some(dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt()).filter(|rho| rho.is_finite())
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

/// The gap, in tasks, that the test finds four times in five when tasks differ by these amounts.
pub fn minimum_detectable_effect(differences: &[f64]) -> f64 {
    let largest = differences.iter().map(|d| d.abs()).filter(|&size| size > 0.0).reduce(f64::max).unwrap_or(1.0);
    ((Z_ALPHA + Z_POWER) * differences.iter().map(|d| d * d).sum::<f64>().sqrt())
        .max(FEWEST_SIGNIFICANT as f64 * largest)
}

/// Wilson's 95% interval for a rate.
pub fn wilson(passed: f64, n: usize) -> [f64; 2] {
    let (n, z2) = (n as f64, Z_ALPHA * Z_ALPHA);
    let spread = Z_ALPHA * (passed * (n - passed) / n + z2 / 4.0).sqrt();
    [-spread, spread].map(|spread| ((passed + z2 / 2.0 + spread) / (n + z2)).clamp(0.0, 1.0))
}

/// Tango's (1998) score interval for A's rate less B's, on paired tasks.
fn tango(only_a: usize, only_b: usize, n: usize, z: f64) -> [f64; 2] {
    let (b, c, n) = (only_a as f64, only_b as f64, n as f64);
    let is_plausible = |delta: f64| {
        let slope = (2.0 * n - b + c) * delta - b - c;
        let q = ((slope * slope + 8.0 * n * c * delta * (1.0 - delta)).max(0.0).sqrt() - slope) / (4.0 * n);
        (b - c - n * delta).abs() <= z * (n * (2.0 * q + delta * (1.0 - delta))).max(0.0).sqrt()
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
        assert_close(&wilson(117.0, 164), &[0.63995, 0.77711], 1e-5);
        assert_close(
            &paired_interval(&[&[1.0; 22][..], &[-1.0; 20], &[0.0; 122]].concat(), ALPHA),
            &[-0.06675, 0.09133],
            1e-5,
        );
        assert_close(&paired_interval(&[0.0; 164], ALPHA), &[-0.02289, 0.02289], 1e-5);
        assert_close(&holm(&[0.01, 0.04, 0.03]), &[0.03, 0.06, 0.06], 1e-12);
        assert_close(&[minimum_detectable_effect(&[1.0; 42]), minimum_detectable_effect(&[0.0])], &[18.2, 6.0], 0.05);
    }

    #[test]
    fn the_cluster_test_equals_a_count_of_every_choice_of_signs() {
        let differences = [0.25, 1.0, -0.5, 0.75, 0.0, 0.5, 0.25, -0.25, 1.0, 0.5];
        let flipped = |signs: u32| {
            (0..10).map(|at| if signs >> at & 1 == 1 { -differences[at] } else { differences[at] }).sum::<f64>()
        };
        let as_extreme = (0..1024).filter(|&signs| flipped(signs).abs() >= flipped(0)).count();
        assert_close(&[sign_flip(&differences)], &[as_extreme as f64 / 1024.0], 1e-12);
    }

    /// The expected values are SciPy's.
    #[test]
    fn student_and_spearman_match_known_answers() {
        assert_close(&student(&[1.0, 2.0, 3.0, 4.0, 5.0], ALPHA).unwrap(), &[1.036_756_84, 4.963_243_16], 1e-6);
        assert_close(
            &[spearman(&[1.0, 2.0, 3.0, 4.0, 5.0], &[5.0, 6.0, 7.0, 8.0, 7.0]).unwrap()],
            &[0.820_782_68],
            1e-8,
        );
    }
}
