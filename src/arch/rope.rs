//! Rotary position embeddings: the frequency of each pair of dimensions.

use std::f64::consts::TAU;

use super::settings::Settings;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        original_context: f64,
        low: f64,
        high: f64,
    },
    /// Peng et al., 2023. `fast` and `slow` count turns over the original context.
    Yarn {
        factor: f64,
        original_context: f64,
        fast: f64,
        slow: f64,
        magnitude: f64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    pub base: f64,
    /// How many of each head's dimensions rotate.
    pub dimensions: usize,
    pub scaling: Scaling,
}

impl Rope {
    pub(super) fn new(settings: &Settings, head_dim: usize, context: usize) -> Result<Self, String> {
        let number = |key, default| settings.number(key).unwrap_or(default);
        let dimensions =
            settings.size("rope_dim", Some((head_dim as f64 * number("partial_rotary_factor", 1.0)) as usize))?;
        if dimensions > head_dim {
            return Err(format!("it rotates {dimensions} dimensions of a head that has {head_dim}"));
        }
        let factor = number("factor", 1.0);
        let original_context = number("original_max_position_embeddings", context as f64);
        let scaling = match settings.text("rope_type").unwrap_or("default") {
            // Dynamic scaling changes nothing within the trained context.
            "default" | "none" | "dynamic" => Scaling::None,
            "linear" => Scaling::Linear { factor },
            "llama3" => Scaling::Llama3 {
                factor,
                original_context,
                low: number("low_freq_factor", 1.0),
                high: number("high_freq_factor", 4.0),
            },
            "yarn" if settings.get("mscale").is_null() => Scaling::Yarn {
                factor,
                original_context,
                fast: number("beta_fast", 32.0),
                slow: number("beta_slow", 1.0),
                magnitude: number("attention_factor", 1.0 + 0.1 * factor.max(1.0).ln()),
            },
            other => return Err(format!("its rope type, {other}, is not one that scruple covers")),
        };
        Ok(Self { base: number("rope_theta", 10_000.0), dimensions: dimensions / 2 * 2, scaling })
    }

    fn unscaled(&self, pair: usize) -> f64 {
        libm::pow(self.base, -2.0 * pair as f64 / self.dimensions as f64)
    }

    /// What each pair's frequency is divided by.
    pub fn divisors(&self) -> Vec<f64> {
        // `kept` is the share of the unscaled frequency in a blend with the scaled one.
        let blend = |kept: f64, factor: f64| 1.0 / (kept.clamp(0.0, 1.0) * (1.0 - 1.0 / factor) + 1.0 / factor);
        let divisor = |pair: usize| match self.scaling {
            Scaling::None => 1.0,
            Scaling::Linear { factor } => factor,
            Scaling::Llama3 { factor, original_context, low, high } => {
                blend((original_context * self.unscaled(pair) / TAU - low) / (high - low), factor)
            }
            Scaling::Yarn { factor, original_context, fast, slow, .. } => {
                let size = self.dimensions as f64;
                let pair_with = |turns: f64| size * (original_context / (turns * TAU)).ln() / (2.0 * self.base.ln());
                let (first, last) = (pair_with(fast).floor().max(0.0), pair_with(slow).ceil().min(size - 1.0));
                blend(1.0 - (pair as f64 - first) / (last - first).max(0.001), factor)
            }
        };
        (0..self.dimensions / 2).map(divisor).collect()
    }

    /// Radians per position, for each pair.
    pub fn frequencies(&self) -> Vec<f64> {
        self.divisors().iter().enumerate().map(|(pair, divisor)| self.unscaled(pair) / divisor).collect()
    }

    /// What rotated vectors are multiplied by.
    pub fn magnitude(&self) -> f64 {
        match self.scaling {
            Scaling::Yarn { magnitude, .. } => magnitude,
            _ => 1.0,
        }
    }
}
