//! What the queue believes that a step up the ladder of types is worth.

use serde::Serialize;

use super::similarity::Dissimilarity;
use crate::tensor::Dtype::{self, *};

/// Worst first, each with its worst-case error for the `hybrid` utility.
pub const LADDER: [(Dtype, f64); 14] = [
    (IQ1_S, 1.0),
    (IQ2_XXS, 0.78),
    (IQ2_XS, 0.70),
    (IQ2_S, 0.65),
    (IQ3_XXS, 0.48),
    (Q3_K, 0.40),
    (IQ3_S, 0.42),
    (IQ4_XS, 0.24),
    (IQ4_NL, 0.20),
    (Q4_K, 0.16),
    (Q5_K, 0.09),
    (Q6_K, 0.05),
    (Q8_0, 0.02),
    (F16, 0.0),
];

pub fn bits(dtype: Dtype) -> f64 {
    8.0 * dtype.block_bytes() as f64 / dtype.block_elements() as f64
}

/// The modelled squared error: a quarter for each further bit, and doubled below four bits.
pub fn error(dtype: Dtype) -> f64 {
    // These keep the error strictly falling along the ladder.
    let modelled = match dtype {
        IQ2_S => 2.5,
        IQ3_S => 3.44,
        Q4_0 => 4.3,
        IQ4_NL => 4.4,
        _ => bits(dtype),
    };
    libm::exp2(-2.0 * modelled) * if bits(dtype) < 4.0 { 2.0 } else { 1.0 }
}

fn worst_case(dtype: Dtype) -> f64 {
    LADDER.iter().rfind(|(rung, _)| error(*rung) >= error(dtype)).map_or(1.0, |&(_, worst)| worst)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Utility {
    Mse,
    Rmse,
    Smape,
    Logcosh,
    Huber,
    Smse,
    Srmse,
    Logratio,
    Powalpha,
    Recovery,
    Mix,
    Ssim,
    SmapeSsim,
    SmapeFrag,
    PwSsim,
    Netdmg,
    Gnom,
    Hybrid,
}

impl Utility {
    pub fn reads_weights(self) -> bool {
        matches!(self, Self::Ssim | Self::SmapeSsim | Self::SmapeFrag | Self::PwSsim)
    }

    pub fn needs_predictions(self) -> bool {
        matches!(self, Self::Netdmg | Self::Gnom)
    }
}

/// What the utilities know about a group of tensors.
#[derive(Default)]
pub struct Traits {
    /// Whether it is among the most important, for `mix`.
    pub is_king: bool,
    /// Each member's share of the importance, and how far rounding moves it.
    pub members: Vec<(f64, Dissimilarity)>,
    /// Its dissimilarity at Q4_K over the model's mean.
    pub fragility: f64,
    /// Its predicted damage, as a z-score or, top-down, as given.
    pub prediction: f64,
    /// The variance of its members' importance over their squared mean.
    pub unevenness: f64,
}

#[derive(Clone, Debug, Serialize, clap::Args)]
pub struct Gain {
    /// What a step is worth
    #[arg(long, value_name = "NAME", default_value = "mse", hide_short_help = true)]
    pub utility: Utility,
    /// For `mix`: the utility of the groups that are not kings
    #[arg(long, value_name = "NAME", default_value = "smape", hide_possible_values = true, hide_short_help = true)]
    pub mix_base: Utility,
    /// For `mix`: the share of groups that are kings, and use `mse`
    #[arg(long, value_name = "F", default_value_t = 0.2, hide_short_help = true)]
    pub mix_top_frac: f64,
    /// For `powalpha`: the power of the error. 1 is `mse`, and 0.5 `rmse`
    #[arg(long, value_name = "A", default_value_t = 0.5, hide_short_help = true)]
    pub pow_alpha: f64,
    /// For `huber` and `logcosh`: where small gains end
    #[arg(long, value_name = "D", default_value_t = 3e-4, hide_short_help = true)]
    pub huber_delta: f64,
    /// Boosts steps that end below about four bits
    #[arg(long, value_name = "W", default_value_t = 0.0, hide_short_help = true)]
    pub hinge_w: f64,
    /// For `smape_frag`: the weight of fragility
    #[arg(long, value_name = "F", default_value_t = 0.5, hide_short_help = true)]
    pub frag_w: f64,
    /// For `netdmg`: the weight of predicted damage
    #[arg(long, value_name = "F", default_value_t = 0.5, hide_short_help = true)]
    pub netdmg_w: f64,
    /// For `hybrid`: the discount on uneven groups
    #[arg(long, value_name = "F", default_value_t = 1.0, hide_short_help = true)]
    pub cv_w: f64,
    /// For `hybrid`: the boost for worst-case error
    #[arg(long, value_name = "F", default_value_t = 1.0, hide_short_help = true)]
    pub linf_w: f64,
}

fn relative(before: f64, after: f64) -> f64 {
    if before + after > 0.0 { 2.0 * (before - after) / (before + after) } else { 0.0 }
}

impl Gain {
    pub(super) fn check(&self) -> Result<(), &'static str> {
        let weights = [self.hinge_w, self.frag_w, self.netdmg_w, self.cv_w, self.linf_w];
        let rules = [
            (
                matches!(self.mix_base, Utility::Mse | Utility::Rmse | Utility::Smape | Utility::Logcosh),
                "--mix-base must be mse, rmse, smape or logcosh",
            ),
            ((0.0..=1.0).contains(&self.mix_top_frac), "--mix-top-frac must be from 0 to 1"),
            (
                [self.pow_alpha, self.huber_delta].iter().all(|number| number.is_normal() && *number > 0.0),
                "--pow-alpha and --huber-delta must be above 0",
            ),
            (
                weights.iter().all(|weight| weight.is_finite() && *weight >= 0.0),
                "a utility's weights must be 0 or more",
            ),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(rule))
    }

    fn under(&self, utility: Utility, group: &Traits, from: Dtype, to: Dtype) -> f64 {
        let (c, n, s) = (error(from), error(to), self.huber_delta);
        let (d, r) = (c - n, relative(c, n));
        let scaled = |utility| self.under(utility, group, from, to) / self.under(utility, group, Q4_K, Q5_K);
        let over_members = |each: &dyn Fn(&Dissimilarity) -> f64| {
            group.members.iter().map(|(share, member)| share * each(member)).sum()
        };
        match utility {
            Utility::Mse => d,
            Utility::Rmse => c.sqrt() - n.sqrt(),
            Utility::Smape => r,
            // This form of ln cosh cannot overflow.
            Utility::Logcosh => d + s * (libm::log1p(libm::exp(-2.0 * d / s)) - std::f64::consts::LN_2),
            Utility::Huber => {
                if d < s {
                    d * d / (2.0 * s)
                } else {
                    d - s / 2.0
                }
            }
            Utility::Smse => (scaled(Utility::Smape) * scaled(Utility::Mse)).sqrt(),
            Utility::Srmse => (scaled(Utility::Smape) * scaled(Utility::Rmse)).sqrt(),
            Utility::Logratio => libm::log(c / n),
            Utility::Powalpha => libm::pow(c, self.pow_alpha) - libm::pow(n, self.pow_alpha),
            Utility::Recovery => d / c,
            Utility::Mix => scaled(if group.is_king { Utility::Mse } else { self.mix_base }),
            Utility::Ssim | Utility::PwSsim => over_members(&|member| member.at(from) - member.at(to)),
            Utility::SmapeSsim => over_members(&|member| relative(member.at(from), member.at(to))),
            Utility::SmapeFrag => r * (1.0 + self.frag_w * (group.fragility - 1.0)),
            Utility::Netdmg => r * (1.0 + self.netdmg_w * group.prediction),
            Utility::Gnom => group.prediction,
            Utility::Hybrid => {
                let boost = 1.0 + self.linf_w * (worst_case(from) - worst_case(to)) / worst_case(from);
                d / (1.0 + self.cv_w * group.unevenness) * boost
            }
        }
    }

    pub(super) fn of(&self, group: &Traits, from: Dtype, to: Dtype) -> f64 {
        self.under(self.utility, group, from, to) * (1.0 + self.hinge_w / (1.0 + libm::exp((bits(to) - 4.0) / 0.8)))
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        gain: Gain,
    }

    /// Worked from the formulas of MERNIK, the allocator that the queue follows.
    #[test]
    fn gains_match_their_reference_values() {
        let expected = [
            ("mse", 1.46484e-3, 1.42181e-2),
            ("rmse", 2.20971e-2, 7.77522e-2),
            ("smape", 1.2, 1.44036),
            ("logcosh", 1.25692e-3, 1.40102e-2),
            ("huber", 1.31484e-3, 1.40681e-2),
            ("smse", 1.0, 3.41327),
            ("srmse", 1.0, 2.05511),
            ("logratio", 1.38629, 1.81605),
            ("powalpha", 6.15732e-2, 1.31731e-1),
            ("recovery", 0.75, 0.837332),
        ];
        for (name, upper, lower) in expected {
            let gain = Line::parse_from(["", "--utility", name, "--pow-alpha", "0.25"]).gain;
            for (from, to, expected) in [(Q4_K, Q5_K, upper), (IQ3_S, IQ4_XS, lower)] {
                assert!((gain.of(&Traits::default(), from, to) / expected - 1.0).abs() < 1e-5, "{name} from {from}");
            }
            assert!(gain.of(&Traits::default(), IQ1_S, F16).is_finite());
        }
    }
}
