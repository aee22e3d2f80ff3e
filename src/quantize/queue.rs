//! Spends a budget of bytes on the steps that are worth most for their size.
//!
//! This follows MERNIK's queue (Apache-2.0, wepiqx), but prices the very bytes that are written.

use std::collections::{BTreeMap, BTreeSet};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::choose::Allocation;
use super::class::{self, Class};
use super::imatrix::mean;
use super::mix::fitting;
use super::similarity::Dissimilarity;
use super::utility::{Gain, LADDER, Traits, Utility, error};
use super::{Imatrix, Source};
use crate::arch::Architecture;
use crate::format::{Tensor, TensorInfo, gguf};
use crate::tensor::Dtype::{self, *};
use crate::{Error, Result};

const ROUTERS: [&str; 2] = ["ffn_gate_inp", "exp_probs_b"];

/// The measured damage of lowering some tensors.
#[derive(Clone, Debug, Deserialize)]
pub struct Label {
    pub unit: String,
    #[serde(default)]
    pub tensors: Vec<String>,
    pub damage: Option<f64>,
}

#[derive(Clone, Debug, Serialize, clap::Args)]
#[command(next_help_heading = "Experiments with the queue")]
pub struct Queue {
    /// Start from F16 and take the cheapest losses
    #[arg(long, hide_short_help = true)]
    pub top_down: bool,
    /// Give each tensor IQ1_S or F16, and nothing between
    #[arg(long, conflicts_with_all = ["top_down", "max_tier", "relief"], hide_short_help = true)]
    pub squeeze: bool,
    /// Let feed-forward and attention outputs go as low as IQ2_XXS
    #[arg(long, hide_short_help = true)]
    pub allow_q3_or_lower: bool,
    /// Let embeddings, the output, routers and MTP heads into the queue
    #[arg(long, hide_short_help = true)]
    pub free_pins: bool,
    /// Replaces every class's ceiling
    #[arg(long, value_name = "TYPE", value_parser = rung, conflicts_with = "top_down", hide_short_help = true)]
    pub max_tier: Option<Dtype>,
    /// Changes nothing: norms are always F32
    #[arg(long, hide_short_help = true)]
    pub pin_norms: bool,
    /// A control: reverse the ranks of importance
    #[arg(long, hide_short_help = true)]
    pub invert: bool,
    /// Spare the K most important groups from --invert
    #[arg(long, value_name = "K", default_value_t = 0, requires = "invert", hide_short_help = true)]
    pub invert_keep: usize,
    /// Groups whose --relief label is below this stay at Q4_K
    #[arg(long, value_name = "F", default_value_t = -0.5, allow_hyphen_values = true, hide_short_help = true)]
    pub relief_thr: f64,
    #[command(flatten)]
    #[serde(flatten)]
    pub gain: Gain,
    #[arg(skip)]
    #[serde(skip)]
    pub labels: Vec<Label>,
    /// Predicted damage, by group tag.
    #[arg(skip)]
    #[serde(skip)]
    pub predictions: BTreeMap<String, f64>,
}

fn rung(name: &str) -> std::result::Result<Dtype, String> {
    Dtype::among(name, LADDER.iter().map(|rung| rung.0))
}

/// Tensors that share an input, and so move as one.
struct Group<'a> {
    members: Vec<(usize, &'a Tensor)>,
    importance: f64,
    traits: Traits,
    /// Worst first, each with the group's bytes at it.
    rungs: Vec<(Dtype, u64)>,
    at: usize,
}

impl Group<'_> {
    fn names(&self) -> impl Iterator<Item = &str> {
        self.members.iter().map(|(_, tensor)| tensor.info.name.as_str())
    }

    fn tag(&self) -> String {
        class::group_tag(self.names())
    }

    fn bytes(&self) -> u64 {
        self.rungs[self.at].1
    }
}

/// Tensors whose imatrix entries are equal, and so share an input. Each keeps its number.
pub(super) fn tied<'a>(mut tensors: Vec<(usize, &'a Tensor)>, imatrix: &Imatrix) -> Vec<Vec<(usize, &'a Tensor)>> {
    tensors.sort_by_key(|(_, tensor)| &tensor.info.name);
    let mut groups: Vec<Vec<(usize, &Tensor)>> = Vec::new();
    for (at, tensor) in tensors {
        let is_tied = |group: &&mut Vec<(usize, &Tensor)>| {
            let first = &group[0].1.info;
            imatrix.of(&first.name).zip(imatrix.of(&tensor.info.name)).is_some_and(|(a, b)| {
                (a.len(), first.row_len()) == (b.len(), tensor.info.row_len())
                    && a.iter().zip(b).all(|(a, b)| (a - b).abs() <= 1e-5 + 1e-5 * b)
            })
        };
        match groups.iter_mut().find(is_tied) {
            Some(group) => group.push((at, tensor)),
            None => groups.push(vec![(at, tensor)]),
        }
    }
    groups
}

/// The places of these numbers, largest first. Ties go to the earlier.
fn ranked(numbers: impl Iterator<Item = f64>) -> Vec<usize> {
    let mut places: Vec<_> = numbers.enumerate().collect();
    places.sort_by(|a, b| b.1.total_cmp(&a.1));
    places.into_iter().map(|(place, _)| place).collect()
}

impl Queue {
    /// The type of a tensor that stays out of the queue.
    fn pin(&self, info: &TensorInfo, source: &Source) -> Option<Dtype> {
        let kind = class::kind(&info.name);
        match kind {
            _ if info.dtype.is_float() && (info.shape.len() <= 1 || kind == "ssm_conv1d") => Some(F32),
            _ if info.dtype.is_float() && ROUTERS.contains(&kind) => (!self.free_pins).then_some(F16),
            _ if !gguf::takes_main_type(info) => Some(info.dtype),
            _ if self.free_pins => None,
            _ if class::in_prediction_head(&info.name, source) => Some(Q8_0),
            "output" | "token_embd" => Some(Q5_K),
            _ => None,
        }
    }

    fn rungs(&self, group: &Group, imatrix: &Imatrix, is_qat: bool) -> Vec<(Dtype, u64)> {
        let floor_of = |name: &str| match Class::of(name) {
            class if class.is_delicate() && !self.top_down => F16,
            _ if self.squeeze => IQ1_S,
            _ if self.allow_q3_or_lower && imatrix.of(name).is_some() && class::can_go_below_four_bits(name) => IQ2_XXS,
            class => class.floor(is_qat),
        };
        let floor = group.names().map(floor_of).map(error).fold(f64::MAX, f64::min);
        let info = &group.members[0].1.info;
        let is_relieved = |label: &Label| {
            label.damage.is_some_and(|damage| damage < self.relief_thr)
                && (label.unit.split('+').any(|part| group.tag().split('+').any(|own| own == part))
                    || group.names().any(|name| label.tensors.iter().any(|other| other == name)))
        };
        let ceiling = match self.max_tier {
            _ if self.top_down || self.squeeze => F16,
            _ if self.labels.iter().any(is_relieved) => Q4_K,
            tier => tier.unwrap_or(Class::of(&info.name).ceiling()),
        };
        let is_offered = |tier: &Dtype| {
            (error(ceiling).min(floor)..=floor).contains(&error(*tier))
                && (!self.squeeze || matches!(tier, IQ1_S | F16))
        };
        let mut written: Vec<_> =
            LADDER.iter().map(|rung| rung.0).filter(is_offered).map(|tier| fitting(tier, info.row_len())).collect();
        written.sort_by(|a, b| error(*b).total_cmp(&error(*a)));
        written.dedup();
        let bytes = |dtype| group.members.iter().map(|(_, tensor)| gguf::padded_bytes(&tensor.info, dtype)).sum();
        written.into_iter().map(|dtype| (dtype, bytes(dtype))).collect()
    }

    fn weigh(&self, groups: &mut [Group], imatrix: &Imatrix) -> Result<()> {
        let mut known: Vec<_> =
            groups.iter().flat_map(Group::names).filter_map(|name| imatrix.of(name)).map(mean).collect();
        known.sort_by(f64::total_cmp);
        // Missing importance is not zero importance.
        let importance_of =
            |name: &str| imatrix.of(name).map_or(known.get(known.len() / 2).copied().unwrap_or(1.0), mean);
        let utility = self.gain.utility;
        groups.par_iter_mut().try_for_each(|group| {
            let each: Vec<_> = group.names().map(importance_of).collect();
            group.importance = each.iter().sum::<f64>().max(1e-30);
            group.traits.unevenness =
                each.iter().map(|one| (one * each.len() as f64 / group.importance - 1.0).powi(2)).sum::<f64>()
                    / each.len() as f64;
            for ((_, tensor), importance) in group.members.iter().zip(each).filter(|_| utility.reads_weights()) {
                let energy = imatrix.of(&tensor.info.name).filter(|_| utility == Utility::PwSsim);
                group.traits.members.push((importance / group.importance, Dissimilarity::measure(tensor, energy)?));
            }
            Ok::<_, Error>(())
        })?;

        let average = |numbers: &[f64]| numbers.iter().sum::<f64>() / numbers.len().max(1) as f64;
        let at_q4 = |group: &Group| group.traits.members.iter().map(|(_, member)| member.at(Q4_K)).collect::<Vec<_>>();
        let usual = average(&groups.iter().flat_map(at_q4).collect::<Vec<_>>()).max(1e-30);
        let predicted: Vec<_> = self.predictions.values().copied().collect();
        let centre = average(&predicted);
        let deviation =
            average(&predicted.iter().map(|one| (one - centre).powi(2)).collect::<Vec<_>>()).sqrt().max(1e-30);
        let is_raw = self.top_down && utility == Utility::Gnom;
        for group in groups.iter_mut() {
            group.traits.fragility = average(&at_q4(group)) / usual;
            group.traits.prediction = self
                .predictions
                .get(&group.tag())
                .map_or(0.0, |&one| if is_raw { one } else { (one - centre) / deviation });
        }

        let order = ranked(groups.iter().map(|group| group.names().map(importance_of).fold(0.0, f64::max)));
        let kings = ((self.gain.mix_top_frac * groups.len() as f64) as usize).max(1);
        order.iter().take(kings).for_each(|&at| groups[at].traits.is_king = true);
        if self.invert {
            let flipped = order.get(self.invert_keep..).unwrap_or_default();
            let each: Vec<_> =
                flipped.iter().map(|&at| groups[at].importance / groups[at].members.len() as f64).collect();
            flipped
                .iter()
                .zip(each.iter().rev())
                .for_each(|(&at, each)| groups[at].importance = each * groups[at].members.len() as f64);
        }
        groups.iter_mut().filter(|_| is_raw).for_each(|group| group.importance = 1.0);
        Ok(())
    }

    /// What the step between two rungs is worth for each byte.
    fn worth(&self, group: &Group, from: usize, to: usize) -> f64 {
        let ((lower, less), (higher, more)) = (group.rungs[from], group.rungs[to]);
        if more <= less {
            f64::INFINITY
        } else {
            group.importance * self.gain.of(&group.traits, lower, higher) / (more - less) as f64
        }
    }

    /// Takes the best step that fits, until none does. Returns the bytes that are left.
    fn climb(&self, groups: &mut [Group], mut slack: u64, longest: usize) -> u64 {
        let best_step = |group: &Group, slack: u64| {
            let affordable = (group.at + 1..group.rungs.len())
                .take(longest)
                .filter(|&to| group.rungs[to].1 <= group.bytes() + slack);
            // Below three bits a step is taken even for no gain, since better ones lie beyond it.
            let is_low = error(group.rungs[group.at].0) > error(Q3_K);
            let offers =
                affordable.map(|to| (self.worth(group, group.at, to), to)).filter(|(worth, _)| *worth > 0.0 || is_low);
            offers.map(|(worth, to)| (worth.max(0.0), to)).max_by(|a, b| a.0.total_cmp(&b.0))
        };
        let mut offers: Vec<_> = groups.iter().map(|group| best_step(group, slack)).collect();
        // Reversed, so that of equal offers the group with the first name wins.
        while let Some((at, (_, to))) = offers
            .iter()
            .enumerate()
            .rev()
            .filter_map(|(at, offer)| Some((at, (*offer)?)))
            .max_by(|a, b| a.1.0.total_cmp(&b.1.0))
        {
            let group = &mut groups[at];
            if let Some(left) = (slack + group.bytes()).checked_sub(group.rungs[to].1) {
                (slack, group.at) = (left, to);
            }
            offers[at] = best_step(group, slack);
        }
        slack
    }

    fn descend(&self, groups: &mut [Group], budget: u64) {
        groups.iter_mut().for_each(|group| group.at = group.rungs.len() - 1);
        // A rung of the same size saves nothing, so a drop goes past it.
        let drop_of = |group: &Group| {
            let to = (0..group.at).rfind(|&to| group.rungs[to].1 < group.bytes())?;
            Some((self.worth(group, to, group.at), to))
        };
        let (mut offers, mut total): (Vec<_>, u64) =
            (groups.iter().map(drop_of).collect(), groups.iter().map(Group::bytes).sum());
        while total > budget
            && let Some((at, (_, to))) = offers
                .iter()
                .enumerate()
                .filter_map(|(at, offer)| Some((at, (*offer)?)))
                .min_by(|a, b| a.1.0.total_cmp(&b.1.0))
        {
            total -= groups[at].bytes() - groups[at].rungs[to].1;
            groups[at].at = to;
            offers[at] = drop_of(&groups[at]);
        }
    }

    /// `fixed` holds the types that the user has chosen. `budget` is for tensor data.
    pub(super) fn allocate(
        &self,
        source: &Source,
        imatrix: &Imatrix,
        fixed: &[Option<Dtype>],
        budget: u64,
    ) -> Result<Allocation> {
        let refuse = |rule: &str| Error::input(rule).hint("see `scruple quantize --help`");
        self.gain.check().map_err(refuse)?;
        if self.gain.utility.needs_predictions() == self.predictions.is_empty() {
            return Err(refuse("--netpred and the utilities netdmg and gnom need each other"));
        }
        let tensors = source.model.tensors();
        let pins: Vec<_> =
            tensors.iter().zip(fixed).map(|(tensor, fixed)| fixed.or_else(|| self.pin(&tensor.info, source))).collect();
        let free = tensors.iter().enumerate().filter(|(at, _)| pins[*at].is_none()).collect();
        let group = |members| Group { members, importance: 0.0, traits: Traits::default(), rungs: Vec::new(), at: 0 };
        let mut groups: Vec<_> = tied(free, imatrix).into_iter().map(group).collect();
        self.weigh(&mut groups, imatrix)?;
        let is_qat = Architecture::row_for_gguf(&source.architecture()).is_some_and(|row| row.is_qat);
        for group in &mut groups {
            group.rungs = self.rungs(group, imatrix, is_qat);
        }
        let tags: BTreeSet<_> = groups.iter().map(Group::tag).collect();
        let is_known = |label: &Label| {
            tags.contains(&label.unit) || label.tensors.iter().any(|name| source.model.tensor(name).is_some())
        };
        if !self.predictions.is_empty() && !self.predictions.keys().any(|tag| tags.contains(tag))
            || !self.labels.is_empty() && !self.labels.iter().any(is_known)
        {
            let known = crate::text::some_of(&Vec::from_iter(tags));
            return Err(
                Error::input("the labels name none of this model's groups").hint(format!("its groups are {known}"))
            );
        }

        let pinned_bytes = |(tensor, pin): (&Tensor, &Option<Dtype>)| {
            pin.map(|pin| gguf::padded_bytes(&tensor.info, fitting(pin, tensor.info.row_len())))
        };
        let pinned: u64 = tensors.iter().zip(&pins).filter_map(pinned_bytes).sum();
        if self.top_down {
            self.descend(&mut groups, budget.saturating_sub(pinned));
        }
        let spent = |groups: &[Group]| pinned + groups.iter().map(Group::bytes).sum::<u64>();
        if let Some(slack) = budget.checked_sub(spent(&groups)) {
            let slack = self.climb(&mut groups, slack, 1);
            self.climb(&mut groups, slack, usize::MAX);
        }

        let mut types: Vec<_> = pins.iter().map(|pin| pin.unwrap_or(F16)).collect();
        groups.iter().for_each(|group| group.members.iter().for_each(|&(at, _)| types[at] = group.rungs[group.at].0));
        let is_capped = groups.iter().all(|group| group.at + 1 == group.rungs.len());
        let limits = tensors.iter().zip(&types).zip(&pins).filter(|((_, dtype), _)| is_capped && dtype.is_quantized());
        let ceilings: BTreeSet<_> = limits
            .map(|((tensor, dtype), pin)| {
                format!(
                    "{} {} {dtype}",
                    Class::of(&tensor.info.name).name(),
                    if pin.is_some() { "pinned at" } else { "at" }
                )
            })
            .collect();
        let warnings = self.pin_norms.then(|| "--pin-norms changes nothing: norms are always written as F32".into());
        Ok(Allocation {
            types,
            bytes: spent(&groups),
            ceilings: ceilings.into_iter().collect(),
            warnings: warnings.into_iter().collect(),
        })
    }
}
