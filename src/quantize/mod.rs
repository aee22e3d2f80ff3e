//! Chooses a type for each tensor of a GGUF model and encodes it.

use serde::{Deserialize, Serialize};

use crate::format::{Description, Model, gguf};
use crate::tensor::Dtype;
use crate::{Error, Result, text};

/// Changes whenever the same inputs would give other bytes.
pub const VERSION: u32 = 1;

pub const TYPES: [Dtype; 2] = [Dtype::Q8_0, Dtype::Q4_0];

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Options {
    #[serde(rename = "type")]
    pub dtype: Dtype,
}

/// `model` must be in GGUF form.
pub fn plan(model: &Model, Options { dtype: main }: Options) -> Result<gguf::Cast> {
    let refuse = |why: String| Error::input(format!("cannot quantize {}", model.name())).cause(why);
    let Description::Gguf(metadata) = &model.description else {
        return Err(refuse("it is not in GGUF form".into()).hint("convert it first"));
    };
    let head = if model.tensor("output.weight").is_some() { "output.weight" } else { "token_embd.weight" };
    let (mut tensors, mut misfits) = (Vec::new(), Vec::new());
    for tensor in model.tensors() {
        let info = &tensor.info;
        if info.dtype.is_quantized() {
            return Err(refuse(format!("{} is {} already, and errors would add up", info.name, info.dtype))
                .hint("quantize the model that it was made from; `scruple trace` shows which"));
        }
        let dtype = if !gguf::takes_main_type(info) {
            info.dtype
        } else if !info.row_len().is_multiple_of(main.block_elements()) {
            misfits.push(info.name.clone());
            Dtype::F16
        } else if info.name == head {
            // The output matrix sets every logit, so it keeps eight bits in any build.
            Dtype::Q8_0
        } else {
            main
        };
        tensors.push((tensor.clone(), dtype));
    }
    if !tensors.iter().any(|(_, dtype)| dtype.is_quantized()) {
        return Err(refuse(format!("it has no matrix whose rows divide into {main} blocks")));
    }
    let mut metadata = metadata.clone();
    metadata.set_main_type(main);
    let warning = (!misfits.is_empty())
        .then(|| format!("rows do not divide into blocks, so these stay F16: {}", text::some_of(&misfits)));
    Ok(gguf::Cast { name: model.name().into(), metadata, tensors, warnings: warning.into_iter().collect() })
}
