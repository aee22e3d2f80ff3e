//! Folds a PEFT LoRA adapter into a model, tensor by tensor, as it is read.

use serde_json::Value;

use super::input::{Held, Input};
use crate::format::output::OutputTensor;
use crate::format::{Files, Model, Tensor};
use crate::tensor::{kernels, shape_text};
use crate::{Error, Result};

const CONFIG_FILE: &str = "adapter_config.json";

/// The suffixes of each pair of factors, and whether their product is the update's transpose.
const FACTORS: [(&str, &str, bool); 2] =
    [(".lora_A.weight", ".lora_B.weight", false), (".lora_embedding_A", ".lora_embedding_B", true)];

pub fn apply(input: &mut Input, files: &Files) -> Result<()> {
    let label = input.label.clone();
    let refuse = |why: String| {
        Error::input(format!("cannot apply the adapter {} to {label}", files.name))
            .cause(why)
            .hint("use a plain LoRA adapter with the checkpoint that it was trained on")
    };
    let config = files.json(CONFIG_FILE)?.ok_or_else(|| refuse(format!("it has no {CONFIG_FILE}")))?;
    if config["peft_type"].as_str().is_some_and(|kind| kind != "LORA") || config["use_dora"] == true {
        return Err(refuse("it is not plain LoRA".into()));
    }
    let adapter = Model::open(files.clone())?;
    let module_of = |key: &str| key.strip_prefix("base_model.model.").unwrap_or(key).replace(".base_layer", "");
    // An adapter names modules inside the wrapper that it was trained with, which the file may lack.
    let target = |input: &Input, name: &str| {
        let unwrapped = name.split_once('.').map(|(_, rest)| rest);
        let found = [Some(name), unwrapped].into_iter().flatten().find(|name| input.tensors.contains_key(*name));
        found
            .or((name == input.head).then_some(name))
            .map(String::from)
            .ok_or_else(|| refuse(format!("the model has no {name}")))
    };

    for tensor in adapter.tensors().iter().filter(|tensor| !tensor.info.name.contains(".lora_")) {
        let name = module_of(&tensor.info.name);
        // A saved module may be new to the model, as a classifier is.
        let name = target(input, &name).unwrap_or(name);
        let dtype = input.tensors.get(&name).map_or(tensor.info.dtype, |held| held.dtype);
        input.tensors.insert(name, Held { tensor: tensor.clone(), dtype });
    }
    for down in adapter.tensors().iter().filter(|tensor| tensor.info.name.contains(".lora_")) {
        let key = &down.info.name;
        let Some((stem, up, transposed)) =
            FACTORS.iter().find_map(|&(a, b, transposed)| Some((key.strip_suffix(a)?, b, transposed)))
        else {
            if FACTORS.iter().any(|(_, b, _)| key.ends_with(b)) {
                continue;
            }
            return Err(refuse(format!("scruple does not know what {key} is for")));
        };
        let up = adapter.tensor(&format!("{stem}{up}")).ok_or_else(|| refuse(format!("{key} has no partner")))?;
        let module = module_of(stem);
        let name = target(input, &format!("{module}.weight"))?;
        if name == input.head {
            input.untie();
        }
        let held = input.tensors.get_mut(&name).ok_or_else(|| refuse(format!("the model has no {name}")))?;
        let transposed = transposed || config["fan_in_fan_out"] == true && name != input.head;
        let rank = match (&up.info.shape[..], &down.info.shape[..]) {
            (&[outputs, rank], &[same, inputs])
                if rank == same
                    && rank > 0
                    && held.tensor.info.shape == if transposed { [inputs, outputs] } else { [outputs, inputs] } =>
            {
                rank
            }
            (up, down) => {
                let (up, down, weight) = (shape_text(up), shape_text(down), shape_text(&held.tensor.info.shape));
                return Err(refuse(format!("its factors for {name} are {up} and {down}, but the weight is {weight}")));
            }
        };
        let divisor = if config["use_rslora"] == true { (rank as f64).sqrt() } else { rank as f64 };
        let scale = (alpha(&config, &module).map_err(refuse)? / divisor) as f32;
        held.tensor = updated(held.tensor.clone(), [up.clone(), down.clone()], transposed, scale);
    }
    input.label = format!("{label}+{}", files.name);
    Ok(())
}

/// `alpha_pattern` maps regular expressions for the end of a module's name to its own alpha.
fn alpha(config: &Value, module: &str) -> std::result::Result<f64, String> {
    for (pattern, alpha) in config["alpha_pattern"].as_object().into_iter().flatten() {
        let regex = regex::Regex::new(&format!(r"^(.*\.)?({pattern})$"))
            .map_err(|error| format!("alpha_pattern is not valid: {error}"))?;
        if regex.is_match(module) {
            return alpha.as_f64().ok_or(format!("alpha_pattern gives {alpha} for {pattern}"));
        }
    }
    Ok(config["lora_alpha"].as_f64().unwrap_or(8.0))
}

fn transpose(values: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| values[column..].iter().step_by(columns).copied()).collect()
}

/// `weight + scale * up * down`, or plus its transpose.
fn updated(weight: Tensor, [up, down]: [Tensor; 2], transposed: bool, scale: f32) -> Tensor {
    let (name, shape, rank) = (weight.info.name.clone(), weight.info.shape.clone(), down.info.shape[0]);
    let columns = shape[1];
    let compute = move |range: std::ops::Range<usize>| {
        let rows = range.start / columns..range.end.div_ceil(columns);
        // `left` has `rank` values for each of the rows, and `right` has `rank` rows.
        let (left, right) = if transposed {
            let part =
                |k: usize| down.read_values(k * down.info.row_len() + rows.start..k * down.info.row_len() + rows.end);
            (
                transpose(&(0..rank).map(part).collect::<Result<Vec<_>>>()?.concat(), rows.len()),
                transpose(&up.values()?, rank),
            )
        } else {
            (up.read_values(rows.start * rank..rows.end * rank)?, down.values()?)
        };
        let mut values = weight.read_values(rows.start * columns..rows.end * columns)?;
        let mut update = vec![0.0; columns];
        for (row, left) in values.chunks_mut(columns).zip(left.chunks(rank)) {
            update.fill(0.0);
            left.iter()
                .zip(right.chunks(columns))
                .for_each(|(&factor, right)| kernels::add_scaled(&mut update, factor, right));
            kernels::add_scaled(row, scale, &update);
        }
        Ok(values[range.start % columns..][..range.len()].to_vec())
    };
    OutputTensor::computed(name, shape, compute).into_tensor()
}
