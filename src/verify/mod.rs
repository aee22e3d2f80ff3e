//! The validation pipeline: six checks that decide PASS, QUARANTINE or FAIL.
//!
//! Invariant: a check that did not run is never a pass. `Err` means that the model could not be
//! read; whatever is wrong with the model itself is a finding.

mod behaviour;
pub mod golden;
mod structure;
mod weights;

use serde::{Deserialize, Serialize};

use crate::format::Model;
use crate::format::output::Declared;
use crate::progress::Progress;
use crate::record::{Check, CheckOutcome, Verification};
use crate::{Result, text};

/// Changes whenever the same model could get another outcome.
pub const VERSION: u32 = 1;

pub const CHECKS: [&str; 6] = ["finite", "dtypes", "norms", "shapes", "tokenizer", "forward"];

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// How far a layer's norm may lie outside its sources', as a fraction.
    pub norm_margin: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { norm_margin: 0.2 }
    }
}

/// What the model was made from.
pub enum Provenance {
    /// It has no recorded source.
    Root,
    Declared(Vec<Declared>),
    /// It has sources, but they cannot be read, and why.
    Unavailable(String),
}

/// One check's outcome and detail.
pub type Finding = (CheckOutcome, String);

/// Does what scruple's own code cannot, with other programs.
pub trait OtherRuntime {
    /// Runs the model. `None` means that nothing can.
    fn forward(&self, model: &Model) -> Result<Option<Finding>>;
    /// The squared norms of the tensors that scruple cannot decode, as far as they can be had.
    fn energies(&self, model: &Model) -> Result<std::collections::HashMap<String, f64>>;
}

/// A pass, unless there are `problems`.
fn unless(problems: &[String], otherwise: CheckOutcome, passed: String) -> Finding {
    if problems.is_empty() { (CheckOutcome::Pass, passed) } else { (otherwise, text::some_of(problems)) }
}

pub fn verify(
    model: &Model,
    provenance: &Provenance,
    settings: Settings,
    other_runtime: &dyn OtherRuntime,
    progress: &dyn Progress,
) -> Result<Verification> {
    let mut checks: Vec<Check> = Vec::new();
    let mut run = |check: &dyn Fn() -> Result<Finding>| -> Result<CheckOutcome> {
        let (outcome, detail) = match checks.iter().find(|earlier| earlier.outcome == CheckOutcome::Fail) {
            Some(failed) => (CheckOutcome::Skipped, format!("not run, because `{}` failed", failed.name)),
            None => check()?,
        };
        checks.push(Check { name: CHECKS[checks.len()].into(), outcome, detail });
        Ok(outcome)
    };
    let energies = weights::energies(&model.tensors().iter().collect::<Vec<_>>(), "Scanning the weights", progress)?;
    run(&|| Ok(weights::finite(model, &energies)))?;
    run(&|| Ok(structure::dtypes(model, provenance)))?;
    run(&|| {
        let foreign =
            if let Provenance::Declared(_) = provenance { other_runtime.energies(model)? } else { Default::default() };
        let known = |(tensor, &own): (&crate::format::Tensor, _)| {
            foreign.get(&tensor.info.name).copied().map_or(own, weights::Energy::Measured)
        };
        let energies: Vec<_> = model.tensors().iter().zip(&energies).map(known).collect();
        weights::norms(model, &energies, provenance, settings.norm_margin, progress)
    })?;
    let shapes = run(&|| Ok(structure::shapes(model)))?;
    run(&|| behaviour::tokenizer(model))?;
    run(&|| match shapes {
        CheckOutcome::Quarantine => Ok((CheckOutcome::Skipped, "not run, because the shapes are wrong".into())),
        _ => behaviour::forward(model, other_runtime, progress),
    })?;

    // Another runtime that loads and runs the model has checked its shapes too.
    if let [.., shapes, _, forward] = &mut checks[..]
        && (shapes.outcome, forward.outcome) == (CheckOutcome::Skipped, CheckOutcome::Pass)
    {
        (shapes.outcome, shapes.detail) = (CheckOutcome::Pass, "the runtime that ran the model accepted them".into());
    }
    // A record's bytes must not depend on the model's path.
    for check in checks.iter_mut().filter(|check| check.outcome != CheckOutcome::Pass) {
        check.detail = check.detail.replace(&format!("{}/", model.name()), "");
    }
    Ok(Verification { checks })
}
