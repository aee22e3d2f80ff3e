//! The checks that need only headers: types and shapes.

use std::collections::{BTreeSet, HashSet};

use super::{Finding, Provenance, unless};
use crate::arch::Network;
use crate::format::{Description, Model, Tensor, gguf};
use crate::record::CheckOutcome;
use crate::tensor::Dtype;
use crate::text;

pub fn dtypes(model: &Model, provenance: &Provenance) -> Finding {
    let problems = match provenance {
        Provenance::Declared(declared) if declared.iter().any(|declared| declared.dtype.is_some()) => {
            let problem = |declared: &crate::format::output::Declared| match model.tensor(&declared.name) {
                None => Some(format!("{} is missing", declared.name)),
                Some(tensor) => declared.dtype.and_then(|dtype| mismatch(tensor, dtype, "its recipe gives")),
            };
            declared.iter().filter_map(problem).collect()
        }
        _ => against_own_description(model),
    };
    let found: BTreeSet<_> = model.tensors().iter().map(|tensor| tensor.info.dtype.name()).collect();
    unless(&problems, CheckOutcome::Fail, format!("{}, as declared", found.into_iter().collect::<Vec<_>>().join(", ")))
}

fn mismatch(tensor: &Tensor, expected: Dtype, authority: &str) -> Option<String> {
    let (name, found) = (&tensor.info.name, tensor.info.dtype);
    (found != expected).then(|| format!("{name} is {found}, but {authority} {expected}"))
}

fn against_own_description(model: &Model) -> Vec<String> {
    let floats = || model.tensors().iter().filter(|tensor| tensor.info.dtype.is_float());
    match &model.description {
        // Mixed types are what a quantized checkpoint declares.
        Description::Config(config) if !config["quantization_config"].is_null() => Vec::new(),
        Description::Config(config) => {
            let stated =
                [config, &config["text_config"]].into_iter().flat_map(|part| [&part["dtype"], &part["torch_dtype"]]);
            let stated = stated
                .filter_map(|name| Dtype::from_torch(name.as_str()?))
                .next()
                .map(|dtype| (dtype, "config.json says"));
            let commonest = floats()
                .max_by_key(|tensor| tensor.info.elements())
                .map(|tensor| (tensor.info.dtype, "the largest tensor is"));
            let Some((expected, authority)) = stated.or(commonest) else { return Vec::new() };
            let network = Network::open(model).ok();
            let exempt: HashSet<&str> = network
                .iter()
                .flat_map(|network| {
                    network
                        .slots
                        .iter()
                        .filter(|slot| slot.may_stay_f32)
                        .map(|slot| &*slot.checkpoint)
                        .chain(network.extras())
                })
                .collect();
            let is_exempt = |tensor: &Tensor| tensor.info.dtype == Dtype::F32 && exempt.contains(&*tensor.info.name);
            floats()
                .filter(|tensor| !is_exempt(tensor))
                .filter_map(|tensor| mismatch(tensor, expected, authority))
                .collect()
        }
        Description::Gguf(metadata) => {
            let main = metadata.main_type().filter(|dtype| dtype.is_float());
            let problem = |tensor: &Tensor| match tensor.info.dtype {
                Dtype::F32 => None,
                dtype if dtype.is_integer() => None,
                _ if tensor.info.shape.len() < 2 => mismatch(tensor, Dtype::F32, "llama.cpp needs"),
                _ => mismatch(tensor, main.filter(|_| gguf::takes_main_type(&tensor.info))?, "the file's type is"),
            };
            model.tensors().iter().filter_map(problem).collect()
        }
    }
}

pub fn shapes(model: &Model) -> Finding {
    let network = match Network::open(model) {
        Ok(network) => network,
        Err(error) => {
            let why = error.cause.unwrap_or(error.message);
            return (CheckOutcome::Skipped, format!("{why}; a forward pass in another runtime would settle it"));
        }
    };
    let checked = network.slots.iter().filter(|slot| network.find(&slot.gguf).is_some()).count();
    let mut passed = format!("{} fit {}", text::count(checked, "tensor"), network.architecture.model_types[0]);
    if let others @ 1.. = network.extras().count() {
        passed += &format!("; {others} are outside the decoder");
    }
    unless(&network.faults(), CheckOutcome::Quarantine, passed)
}
