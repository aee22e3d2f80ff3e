//! Compares the types that are wanted with those that would be written, before any is.

use std::collections::BTreeMap;

use super::audit::Audit;
use super::mix::{Mix, fitting};
use super::{Inputs, Source, class, codebook};
use crate::format::output::OutputTensor;
use crate::format::{Layout, Tensor, TensorInfo, gguf};
use crate::tensor::Dtype::{self, *};
use crate::{Error, Result, text};

pub struct Preflight {
    /// The tensors whose type is not their source's.
    pub changed: BTreeMap<Dtype, Vec<String>>,
    pub audit: Audit,
    pub warnings: Vec<String>,
}

/// The file as its own header describes it, with no tensor encoded.
fn rehearse(source: &Source, types: &[Dtype], budget: Option<u64>) -> Result<Audit> {
    let typed = || source.model.tensors().iter().zip(types);
    let empty = |(tensor, &dtype): (&Tensor, &Dtype)| {
        OutputTensor::new(TensorInfo { dtype, ..tensor.info.clone() }, |_, _| Ok(()))
    };
    let file = gguf::file(source.model.name(), &source.metadata, typed().map(empty).collect());
    let audit = Audit::of(file.size(), Layout::read(&*file)?.tensors.iter().map(|placed| &placed.info));
    let written: BTreeMap<_, _> = audit.tensors.iter().map(|row| (&row.name, row.dtype)).collect();
    if !typed().all(|(tensor, dtype)| written.get(&tensor.info.name) == Some(dtype))
        || budget.is_some_and(|budget| audit.size > budget)
    {
        return Err(Error::environment("the file's header would not match its plan")
            .hint("nothing was written; please report this"));
    }
    Ok(audit)
}

fn needs_importance(name: &str, dtype: Dtype, mix: Option<&Mix>) -> bool {
    let is_delicate = codebook::TYPES.contains(&dtype) && dtype != IQ3_S
        || dtype == Q2_K && mix.is_some_and(|mix| mix.name == "Q2_K_S");
    is_delicate && (!matches!(class::kind(name), "token_embd" | "output") || matches!(dtype, IQ2_XXS | IQ2_XS | IQ1_S))
}

impl Preflight {
    pub fn of(
        inputs: &Inputs,
        wanted: &[Dtype],
        mix: Option<&Mix>,
        is_strict: bool,
        budget: Option<u64>,
    ) -> Result<Self> {
        let (Inputs { source, imatrix, .. }, mut warnings) = (inputs, Vec::new());
        let refuse = |why: String| Error::input(format!("cannot quantize {}", source.model.name())).cause(why);
        let (mut changed, mut fallbacks) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        let (mut types, mut uncovered, mut starved) = (Vec::new(), Vec::new(), Vec::new());
        for (Tensor { info, .. }, &wanted) in source.model.tensors().iter().zip(wanted) {
            let dtype = *types.push_mut(fitting(wanted, info.row_len()));
            if dtype != info.dtype {
                changed.entry(dtype).or_default().push(info.name.clone());
            }
            if dtype != wanted {
                fallbacks.entry((wanted, dtype)).or_default().push(&info.name);
            }
            if imatrix.of(&info.name).is_none() && dtype.is_quantized() {
                starved.extend(needs_importance(&info.name, dtype, mix).then(|| format!("{} as {dtype}", info.name)));
                uncovered.extend((!imatrix.is_empty() && info.name.starts_with("blk.")).then_some(&info.name));
            }
        }
        if !starved.is_empty() {
            return Err(refuse(format!("an imatrix entry is needed for {}", text::some_of(&starved)))
                .hint("give an --imatrix that covers them, or a larger type with --tensor-type"));
        }
        for ((wanted, dtype), names) in fallbacks {
            let fallback = format!("{wanted} does not fit the rows of {}, so they are {dtype}", text::some_of(&names));
            if is_strict {
                return Err(refuse(fallback).hint("choose types that fit, or leave out --strict-preflight"));
            }
            warnings.push(fallback);
        }
        warnings.extend((!uncovered.is_empty()).then(|| {
            format!("the imatrix does not cover {}, so those are encoded without it", text::some_of(&uncovered))
        }));
        Ok(Self { changed, audit: rehearse(source, &types, budget)?, warnings })
    }
}
