//! Gnom, MERNIK's predictor of a group's damage: a small network on features that need no forward pass.

use rayon::prelude::*;

use crate::random::Stream;
use crate::record::mean;
use crate::verdict::stats::spearman;

pub type Features = [f64; 17];
/// A unit's features and its measured damage.
pub type Example = (Features, f64);

const WIDTHS: [usize; 4] = [17, 8, 4, 1];
const EPOCHS: i32 = 1500;
const FOLDS: usize = 5;
/// Each fold needs something to train on, to stop on and to be tested on.
pub const FEWEST_EXAMPLES: usize = 2 * FOLDS;

/// Gives values a mean of 0 and a deviation of 1.
pub struct Scaler {
    mean: f64,
    deviation: f64,
}

impl Scaler {
    pub fn of(values: &[f64]) -> Self {
        let centre = mean(values);
        let deviation = mean(&values.iter().map(|value| (value - centre).powi(2)).collect::<Vec<_>>()).sqrt();
        Self { mean: centre, deviation: if deviation > 1e-9 * centre.abs() { deviation } else { 1.0 } }
    }

    pub fn apply(&self, value: f64) -> f64 {
        (value - self.mean) / self.deviation
    }
}

fn normal(stream: &mut Stream) -> f64 {
    // The sum of three uniform draws is near enough for noise and first weights.
    (0..3).map(|_| stream.below(1 << 20) as f64 / f64::from(1 << 19) - 1.0).sum()
}

/// Mish, and its slope.
fn mish(x: f64) -> (f64, f64) {
    let gate = (x.max(0.0) + (-x.abs()).exp().ln_1p()).tanh();
    (x * gate, gate + x * (1.0 - gate * gate) / (1.0 + (-x).exp()))
}

type Gradient<'a> = (&'a mut [f64], &'a dyn Fn(f64) -> f64);

/// The output, from weights that are each neuron's inputs and then its bias. If `gradient` is given,
/// it gets the output's own, times what the closure makes of the output.
fn run(weights: &[f64], input: &[f64], gradient: Option<Gradient>) -> f64 {
    let (mut layers, mut start) = (vec![(input.to_vec(), Vec::new(), 0)], 0);
    for (depth, &width) in WIDTHS[1..].iter().enumerate() {
        let below = &layers[depth].0;
        let sum =
            |row: &[f64]| row.iter().zip(below.iter().chain(&[1.0])).map(|(weight, value)| weight * value).sum::<f64>();
        let neurons = weights[start..].chunks(below.len() + 1).take(width).map(sum);
        let ((values, slopes), size) =
            (neurons.map(|sum| if width == 1 { (sum, 1.0) } else { mish(sum) }).unzip(), width * (below.len() + 1));
        layers.push((values, slopes, start));
        start += size;
    }
    let output = layers[WIDTHS.len() - 1].0[0];
    let Some((gradient, factor)) = gradient else { return output };
    let mut errors = vec![factor(output)];
    for [(below, ..), (_, slopes, start)] in layers.array_windows().rev() {
        let mut lower = vec![0.0; below.len() + 1];
        for (neuron, (error, slope)) in errors.iter().zip(slopes).enumerate() {
            for (index, value) in below.iter().chain(&[1.0]).enumerate() {
                let at = start + neuron * (below.len() + 1) + index;
                gradient[at] += error * slope * value;
                lower[index] += error * slope * weights[at];
            }
        }
        errors = lower;
    }
    output
}

pub struct Gnom {
    scalers: Vec<Scaler>,
    target: Scaler,
    weights: Vec<f64>,
}

impl Gnom {
    /// Full-batch Adam. Every fifth example is kept back to choose the epoch, and large damages weigh more.
    pub fn train(examples: &[Example]) -> Self {
        let column = |at: usize| Scaler::of(&examples.iter().map(|(features, _)| features[at]).collect::<Vec<_>>());
        let (mut stream, damages) =
            (Stream::new(0, "gnom"), examples.iter().map(|(_, damage)| *damage).collect::<Vec<_>>());
        let mut weights = Vec::new();
        for [inputs, outputs] in WIDTHS.array_windows() {
            weights.extend((0..outputs * (inputs + 1)).map(|at| {
                if at % (inputs + 1) == *inputs { 0.0 } else { normal(&mut stream) * (2.0 / *inputs as f64).sqrt() }
            }));
        }
        let mut gnom = Self {
            scalers: (0..WIDTHS[0]).map(column).collect(),
            target: Scaler::of(&damages),
            weights: weights.clone(),
        };
        let largest = damages.iter().fold(f64::MIN_POSITIVE, |largest, damage| damage.abs().max(largest));
        let mut rows: Vec<_> = examples
            .iter()
            .map(|(features, damage)| {
                (gnom.scaled(features), gnom.target.apply(*damage), damage.abs() / largest + 0.05)
            })
            .collect();
        stream.shuffle(&mut rows);
        let (kept, trained) = rows.split_at(rows.len().div_ceil(5));
        let (mut moments, mut least, total) =
            (vec![[0.0; 2]; weights.len()], f64::INFINITY, trained.iter().map(|row| row.2).sum::<f64>());
        for epoch in 1..=EPOCHS {
            let mut gradient: Vec<_> = weights.iter().map(|weight| 1e-5 * weight).collect();
            for (input, target, share) in trained {
                let noisy: Vec<_> = input.iter().map(|value| value + 0.05 * normal(&mut stream)).collect();
                run(&weights, &noisy, Some((&mut gradient, &|output| 2.0 * share / total * (output - target))));
            }
            for ((weight, [first, second]), gradient) in weights.iter_mut().zip(&mut moments).zip(gradient) {
                (*first, *second) = (0.9 * *first + 0.1 * gradient, 0.95 * *second + 0.05 * gradient * gradient);
                *weight -= 3e-3 * *first
                    / (1.0 - 0.9_f64.powi(epoch))
                    / ((*second / (1.0 - 0.95_f64.powi(epoch))).sqrt() + 1e-8);
            }
            let loss = kept
                .iter()
                .map(|(input, target, share)| share * (run(&weights, input, None) - target).powi(2))
                .sum::<f64>();
            if loss < least {
                (least, gnom.weights) = (loss, weights.clone());
            }
        }
        gnom
    }

    fn scaled(&self, features: &Features) -> Vec<f64> {
        features.iter().zip(&self.scalers).map(|(value, scaler)| scaler.apply(*value)).collect()
    }

    pub fn predict(&self, features: &Features) -> f64 {
        self.target.mean + self.target.deviation * run(&self.weights, &self.scaled(features), None)
    }
}

/// The rank correlation of each example's damage with a prediction that never saw it.
pub fn held_out_correlation(examples: &[Example]) -> Option<f64> {
    let mut shuffled = examples.to_vec();
    Stream::new(0, "folds").shuffle(&mut shuffled);
    let fold = |fold: usize| {
        let others: Vec<_> =
            shuffled.iter().enumerate().filter(|(at, _)| at % FOLDS != fold).map(|(_, example)| *example).collect();
        let gnom = Gnom::train(&others);
        shuffled
            .iter()
            .skip(fold)
            .step_by(FOLDS)
            .map(|(features, damage)| (gnom.predict(features), *damage))
            .collect::<Vec<_>>()
    };
    let (predicted, measured): (Vec<_>, Vec<_>) = (0..FOLDS).into_par_iter().flat_map(fold).unzip();
    spearman(&predicted, &measured)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_learns_a_signal_and_finds_none_in_noise() {
        let mut stream = Stream::new(1, "examples");
        let features: Vec<Features> =
            (0..60).map(|_| std::array::from_fn(|at| if at < 4 { normal(&mut stream) } else { 0.0 })).collect();
        let signal: Vec<_> =
            features.iter().map(|features| (*features, (features[0] - features[2] / 2.0).exp())).collect();
        let noise: Vec<_> = features.iter().map(|features| (*features, normal(&mut stream))).collect();
        assert!(held_out_correlation(&signal).unwrap() > 0.8 && held_out_correlation(&noise).unwrap() < 0.35);
    }
}
