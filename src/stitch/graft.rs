//! Appends a multi-token prediction head to a GGUF model. The trunk's bytes do not change.

use super::metadata_of;
use crate::arch::{Network, Slot};
use crate::format::gguf::{self, Cast};
use crate::format::{Description, Model, Tensor};
use crate::tensor::{Dtype, layer_of, shape_text};
use crate::{Error, Result};

/// A donor's tensor for a slot of the head, in GGUF form. A GGUF donor's head is its last block.
fn donated(donor: &Model, slot: &Slot) -> Result<Option<Tensor>> {
    if !donor.is_gguf() {
        let found = donor.tensor(&slot.checkpoint).or_else(|| donor.tensor(&format!("model.{}", slot.checkpoint)));
        return found.map(|tensor| slot.in_gguf_form(tensor, 0)).transpose();
    }
    let head = donor
        .tensors()
        .iter()
        .filter_map(|tensor| layer_of(&tensor.info.name))
        .find(|(_, _, rest)| rest.starts_with(".nextn."));
    let name =
        head.zip(layer_of(&slot.gguf)).map(|((_, block, _), (prefix, _, rest))| format!("{prefix}{block}{rest}"));
    Ok(name.and_then(|name| donor.tensor(&name)).map(|tensor| tensor.renamed(&slot.gguf)))
}

/// `models` are the trunk, the head's donor, and optionally a donor for the four `nextn` tensors.
pub fn plan(models: &[Model]) -> Result<Cast> {
    let [trunk, head, others @ ..] = models else { return Err(Error::input("a graft needs a trunk and a head")) };
    let mut metadata = metadata_of(trunk)?.clone();
    let network = Network::open(trunk)?;
    network.require_sound()?;
    let refuse = |why: String| Error::input(format!("cannot graft a head onto {}", trunk.name())).cause(why);
    if !network.architecture.takes_mtp_head {
        return Err(refuse(format!("llama.cpp has no MTP head for {}", network.architecture.gguf))
            .hint("graft onto a Qwen3.5 model"));
    }
    if network.hyper.mtp_layers > 0 {
        return Err(refuse("it has one already".into()).hint("graft onto a build without a head"));
    }
    let (block, key) = (network.hyper.layers(), |name: &str| format!("{}.{name}", network.architecture.gguf));
    metadata.set(&key("block_count"), block as u32 + 1);
    metadata.set(&key("nextn_predict_layers"), 1_u32);
    let recurrent: Vec<_> =
        metadata.items(&key("attention.recurrent_layers")).iter().map(|flag| flag.as_bool() == Some(true)).collect();
    if !recurrent.is_empty() {
        metadata.set(
            &key("attention.recurrent_layers"),
            gguf::Value::flags(recurrent.into_iter().take(block).chain([false])),
        );
    }

    let mut tensors: Vec<_> = trunk.tensors().iter().map(|tensor| (tensor.clone(), tensor.info.dtype)).collect();
    let grown = Network::open(&Model::new(
        trunk.files.clone(),
        Description::Gguf(metadata.clone()),
        trunk.tensors().to_vec(),
    )?)?;
    for slot in grown.slots.iter().filter(|slot| slot.required && slot.gguf.starts_with(&format!("blk.{block}."))) {
        let is_joint = slot.gguf.contains(".nextn.");
        let donor = others.first().filter(|_| is_joint).unwrap_or(head);
        let own_name = if donor.is_gguf() { &slot.gguf } else { &slot.checkpoint };
        let tensor = donated(donor, slot)?.ok_or_else(|| {
            refuse(format!("{} has no {own_name}", donor.name()))
                .hint("give --head a checkpoint with `mtp.*` tensors, or a GGUF file with a head")
        })?;
        if tensor.info.shape != slot.shape {
            let (found, wanted) = (shape_text(&tensor.info.shape), shape_text(&slot.shape));
            return Err(refuse(format!("{own_name} is {found} in {}, but the trunk needs {wanted}", donor.name()))
                .hint("take the head from a model of the same size"));
        }
        // llama.cpp crashes on 16-bit norms when it drafts.
        let dtype = match tensor.info.dtype {
            _ if is_joint || slot.shape.len() == 1 => Dtype::F32,
            own if donor.is_gguf() => own,
            _ => Dtype::BF16,
        };
        tensors.push((tensor, dtype));
    }
    Ok(Cast { name: "the graft".into(), metadata, tensors, warnings: Vec::new() })
}
