//! The table of merge methods. `docs/merge.md` gives each formula.

mod geometric;
mod select;
mod selective;
mod sparsify;
mod task_vector;

use std::ops::RangeInclusive;

use super::job::Job;
use super::stream::{Grain, Kernel, Operands};
use crate::tensor::kernels;
use crate::{Error, Result, text};
use sparsify::Sparsifier;
use task_vector::Signs;

/// What a method does with the recipe's `base_model`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Base {
    /// It is required, and the method works on differences from it.
    Origin,
    OptionalOrigin,
    /// It is required, and is the first input.
    First,
    /// It is an input like any other.
    Ordinary,
}

pub struct Parameter {
    pub name: &'static str,
    /// `None` when the recipe must give it.
    pub default: Option<f64>,
    pub is_flag: bool,
}

const fn required(name: &'static str) -> Parameter {
    Parameter { name, default: None, is_flag: false }
}

const fn number(name: &'static str, default: f64) -> Parameter {
    Parameter { name, default: Some(default), is_flag: false }
}

const fn flag(name: &'static str, default: bool) -> Parameter {
    Parameter { name, default: Some(default as u8 as f64), is_flag: true }
}

pub struct Method {
    pub name: &'static str,
    pub base: Base,
    /// How many inputs it takes besides the base.
    pub others: RangeInclusive<usize>,
    pub per_input: &'static [Parameter],
    pub shared: &'static [Parameter],
    /// Whether the seed matters.
    pub random: bool,
    /// Refuses parameters that cannot give a model, before any weight is read.
    pub check: fn(&Job) -> std::result::Result<(), String>,
    /// Takes the statistics that the method needs, and returns the arithmetic that remains.
    pub prepare: fn(&Job, &mut Operands) -> Result<Kernel>,
}

const WEIGHT: Parameter = required("weight");
const DENSITY: Parameter = number("density", 1.0);
const LAMBDA: Parameter = number("lambda", 1.0);
const BAND: &[Parameter] = &[WEIGHT, DENSITY, number("gamma", 0.01)];
const RANKED: &[Parameter] = &[WEIGHT, DENSITY, number("epsilon", 0.15)];

/// The shared parameters of a task-vector method, which differ only in their defaults.
macro_rules! task_vector_defaults {
    (normalize: $normalize:literal, rescale: $rescale:literal) => {
        &[LAMBDA, flag("normalize", $normalize), flag("rescale", $rescale), flag("rescale_by_density", false)]
    };
}

const LINEAR: Method = Method {
    name: "linear",
    base: Base::Ordinary,
    others: 1..=usize::MAX,
    per_input: &[WEIGHT],
    shared: &[flag("normalize", true)],
    random: false,
    check: |job| weights_can_be_normalized(job, "normalize"),
    prepare: |job, _| fixed_weights(weights(job, "normalize")),
};

const TASK_ARITHMETIC: Method = Method {
    name: "task_arithmetic",
    base: Base::Origin,
    shared: &[LAMBDA, flag("normalize", false)],
    check: |job| weights_can_be_normalized(job, "normalize"),
    prepare: |job, operands| task_vector::prepare(job, operands, Sparsifier::None, Signs::Free),
    ..LINEAR
};

const TIES: Method = Method {
    name: "ties",
    per_input: &[WEIGHT, DENSITY],
    shared: task_vector_defaults!(normalize: true, rescale: false),
    check: |_| Ok(()),
    prepare: |job, operands| task_vector::prepare(job, operands, Sparsifier::Magnitude, Signs::Elected),
    ..TASK_ARITHMETIC
};

const DARE_LINEAR: Method = Method {
    name: "dare_linear",
    shared: task_vector_defaults!(normalize: false, rescale: true),
    random: true,
    check: TASK_ARITHMETIC.check,
    prepare: |job, operands| task_vector::prepare(job, operands, Sparsifier::Random, Signs::Free),
    ..TIES
};

const BREADCRUMBS: Method = Method {
    name: "breadcrumbs",
    per_input: BAND,
    shared: task_vector_defaults!(normalize: false, rescale: false),
    prepare: |job, operands| task_vector::prepare(job, operands, Sparsifier::Band, Signs::Free),
    ..TASK_ARITHMETIC
};

/// A method with a base and no weights.
const UNWEIGHTED: Method = Method { per_input: &[], shared: &[], ..TIES };

static TABLE: &[Method] = &[
    LINEAR,
    Method {
        name: "passthrough",
        others: 1..=1,
        per_input: &[number("scale", 1.0)],
        shared: &[],
        check: TIES.check,
        prepare: |job, _| fixed_weights(job.each("scale")),
        ..LINEAR
    },
    Method {
        name: "slerp",
        base: Base::First,
        others: 1..=1,
        shared: &[required("t"), number("dot_threshold", 0.9995)],
        prepare: geometric::slerp,
        ..UNWEIGHTED
    },
    Method {
        name: "nuslerp",
        base: Base::OptionalOrigin,
        others: 2..=2,
        per_input: &[WEIGHT],
        shared: &[flag("nuslerp_flatten", true), flag("nuslerp_row_wise", false)],
        prepare: geometric::nuslerp,
        ..UNWEIGHTED
    },
    Method {
        name: "multislerp",
        base: Base::OptionalOrigin,
        shared: &[flag("normalize_weights", true), number("eps", 1e-8)],
        check: |job| weights_can_be_normalized(job, "normalize_weights"),
        prepare: geometric::multislerp,
        ..LINEAR
    },
    Method {
        name: "karcher",
        base: Base::Ordinary,
        shared: &[number("max_iter", 10.0), number("tol", 1e-5)],
        prepare: geometric::karcher,
        ..UNWEIGHTED
    },
    Method {
        name: "model_stock",
        others: 2..=usize::MAX,
        shared: &[flag("filter_wise", false)],
        prepare: geometric::model_stock,
        ..UNWEIGHTED
    },
    TASK_ARITHMETIC,
    TIES,
    DARE_LINEAR,
    Method {
        name: "dare_ties",
        check: TIES.check,
        prepare: |job, operands| task_vector::prepare(job, operands, Sparsifier::Random, Signs::Elected),
        ..DARE_LINEAR
    },
    BREADCRUMBS,
    Method {
        name: "breadcrumbs_ties",
        check: TIES.check,
        prepare: |job, operands| task_vector::prepare(job, operands, Sparsifier::Band, Signs::Elected),
        ..BREADCRUMBS
    },
    Method {
        name: "della_linear",
        per_input: RANKED,
        check: |job| sparsify::check_ramp(job).and(weights_can_be_normalized(job, "normalize")),
        prepare: |job, operands| task_vector::prepare(job, operands, Sparsifier::Ranked, Signs::Free),
        ..DARE_LINEAR
    },
    Method {
        name: "della",
        per_input: RANKED,
        shared: task_vector_defaults!(normalize: true, rescale: true),
        check: sparsify::check_ramp,
        prepare: |job, operands| task_vector::prepare(job, operands, Sparsifier::Ranked, Signs::Elected),
        ..DARE_LINEAR
    },
    Method { name: "nearswap", others: 1..=1, shared: &[required("t")], prepare: selective::nearswap, ..UNWEIGHTED },
    Method { name: "sce", shared: &[number("select_topk", 1.0)], prepare: selective::sce, ..UNWEIGHTED },
    Method { name: "arcee_fusion", others: 1..=1, prepare: selective::arcee_fusion, ..UNWEIGHTED },
    Method { name: "ram", shared: &[number("epsilon", 1e-5)], prepare: selective::ram, ..UNWEIGHTED },
    Method {
        name: "ramplus_tl",
        shared: &[number("r", 0.1), number("alpha", 0.2), number("epsilon", 1e-5)],
        prepare: selective::ram_plus,
        ..UNWEIGHTED
    },
];

impl Method {
    pub fn names() -> impl Iterator<Item = &'static str> + Clone {
        TABLE.iter().map(|method| method.name)
    }

    pub fn named(name: &str) -> Result<&'static Self> {
        TABLE.iter().find(|method| method.name.eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            Error::input(format!("unknown merge_method {name}")).hint(text::suggest(name, Self::names()))
        })
    }

    pub fn accepts(&self, has_base: bool, others: usize) -> bool {
        self.others.contains(&others) && (has_base || !matches!(self.base, Base::Origin | Base::First))
    }

    /// Whether some method has this parameter, in which case it is no misspelling.
    pub fn any_takes(name: &str) -> bool {
        TABLE
            .iter()
            .flat_map(|method| method.per_input.iter().chain(method.shared))
            .any(|parameter| parameter.name == name)
    }
}

/// The inputs' weights, over their sum if the flag `normalize` is set.
fn weights(job: &Job, normalize: &str) -> Vec<f64> {
    let weights = job.each("weight");
    let divisor = if job.shared.flag(normalize) { weights.iter().sum() } else { 1.0 };
    weights.iter().map(|weight| weight / divisor).collect()
}

fn weights_can_be_normalized(job: &Job, normalize: &str) -> std::result::Result<(), String> {
    let weights = job.each("weight");
    // Differences that all have weight zero leave the base, which is well defined.
    let leaves_base = job.method.base == Base::Origin && weights.iter().all(|&weight| weight == 0.0);
    if job.shared.flag(normalize) && weights.iter().sum::<f64>().abs() < 1e-8 && !leaves_base {
        return Err(format!(
            "the values of `weight`, {weights:?}, sum to zero, so `{normalize}` cannot divide by them"
        ));
    }
    Ok(())
}

fn fixed_weights(weights: Vec<f64>) -> Result<Kernel> {
    let factors = weights.clone();
    let kernel = Kernel::new(Grain::Any, move |strip, output| kernels::weighted_sum(output, &weights, &strip.vectors))?;
    Ok(kernel.summing(&factors, None))
}
