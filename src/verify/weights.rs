//! The checks that read every weight: no NaN or infinity, and norms near the sources'.

use std::collections::{BTreeMap, HashMap};

use rayon::prelude::*;

use super::{Finding, Provenance, unless};
use crate::format::{Model, Tensor};
use crate::parallel::reduce_spans;
use crate::progress::{Progress, Task, Unit};
use crate::record::CheckOutcome;
use crate::tensor::BLOCK_ELEMENTS;
use crate::{Result, text};

#[derive(Clone, Copy)]
pub enum Energy {
    /// The squared L2 norm.
    Measured(f64),
    /// The type has no decoder, but its scales could be looked at.
    Undecoded { finite: bool },
}

fn energy(tensor: &Tensor) -> Result<Energy> {
    let dtype = tensor.info.dtype;
    let Some(test) = dtype.block_test() else { return tensor.energy().map(Energy::Measured) };
    let of_span = |span| Ok(tensor.read_bytes(span)?.chunks(dtype.block_bytes()).all(test));
    reduce_spans(tensor.info.elements(), BLOCK_ELEMENTS, &of_span, &|a, b| a && b)
        .map(|finite| Energy::Undecoded { finite })
}

pub fn energies(tensors: &[&Tensor], label: &str, progress: &dyn Progress) -> Result<Vec<Energy>> {
    let task = Task::begin(progress, label, tensors.iter().map(|tensor| tensor.info.bytes()).sum(), Unit::Bytes);
    tensors.par_iter().map(|tensor| energy(tensor).inspect(|_| task.advance(tensor.info.bytes()))).collect()
}

pub fn finite(model: &Model, energies: &[Energy]) -> Finding {
    let problem = |(tensor, energy): (&Tensor, &Energy)| {
        let found = match *energy {
            Energy::Measured(energy) if energy.is_nan() => "NaN",
            Energy::Measured(f64::INFINITY) => "an infinity",
            Energy::Undecoded { finite: false } => "a scale that is not finite",
            _ => return None,
        };
        Some(format!("{} holds {found}", tensor.info.name))
    };
    let problems: Vec<_> = model.tensors().iter().zip(energies).filter_map(problem).collect();
    unless(&problems, CheckOutcome::Fail, format!("no NaN or infinity in {}", text::count(energies.len(), "tensor")))
}

/// Squared norms of one layer: its own, and the least and most among its sources.
#[derive(Default)]
struct Envelope {
    own: f64,
    low: f64,
    high: f64,
}

pub fn norms(
    model: &Model,
    own: &[Energy],
    provenance: &Provenance,
    margin: f64,
    progress: &dyn Progress,
) -> Result<Finding> {
    let declared = match provenance {
        Provenance::Root => {
            return Ok((CheckOutcome::NotApplicable, "it has no recorded source to compare with".into()));
        }
        Provenance::Unavailable(why) => return Ok((CheckOutcome::Skipped, why.clone())),
        Provenance::Declared(declared) => declared,
    };
    let own: HashMap<&str, Energy> =
        model.tensors().iter().map(|tensor| tensor.info.name.as_str()).zip(own.iter().copied()).collect();
    let sources: Vec<_> = declared.iter().flat_map(|declared| &declared.sources).collect();
    let mut of_sources = energies(&sources, "Measuring the sources", progress)?.into_iter();

    let mut layers: BTreeMap<&str, Envelope> = BTreeMap::new();
    let mut undecoded = Vec::new();
    for declared in declared {
        let all = own
            .get(declared.name.as_str())
            .copied()
            .into_iter()
            .chain(of_sources.by_ref().take(declared.sources.len()));
        let measured: Vec<_> =
            all.map(|energy| if let Energy::Measured(energy) = energy { Some(energy) } else { None }).collect();
        let measured: Option<Vec<f64>> = measured.into_iter().collect();
        let Some([own, sources @ ..]) = measured.as_deref().filter(|all| all.len() > declared.sources.len()) else {
            undecoded.push(&declared.name);
            continue;
        };
        // A bias counts with its weight: alone, one that starts at zero has no scale to be judged by.
        let layer =
            declared.name.strip_suffix(".weight").or(declared.name.strip_suffix(".bias")).unwrap_or(&declared.name);
        let (envelope, scale) = (layers.entry(layer).or_default(), declared.scale * declared.scale);
        envelope.own += own;
        envelope.low += scale * sources.iter().copied().reduce(f64::min).unwrap_or(*own);
        envelope.high += scale * sources.iter().copied().reduce(f64::max).unwrap_or(*own);
    }

    let mut outliers = Vec::new();
    for (layer, envelope) in &layers {
        let [own, low, high] = [envelope.own, envelope.low, envelope.high].map(f64::sqrt);
        if own < low * (1.0 - margin) || own > high * (1.0 + margin) {
            outliers.push((
                (own / high).max(low / own),
                format!("{layer} has norm {own:.3}, its sources {low:.3} to {high:.3}"),
            ));
        }
    }
    outliers.sort_by(|a, b| b.0.total_cmp(&a.0));
    if outliers.is_empty() && !undecoded.is_empty() {
        return Ok((
            CheckOutcome::Skipped,
            format!("cannot decode {}; a review can settle it", text::some_of(&undecoded)),
        ));
    }
    let passed = format!("{} within {}% of their sources", text::count(layers.len(), "layer"), (margin * 100.0) as f32);
    Ok(unless(&outliers.into_iter().map(|(_, line)| line).collect::<Vec<_>>(), CheckOutcome::Quarantine, passed))
}
