//! Has stock llama-quantize encode and decode the types that index fixed tables of vectors.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use super::measured::Encoded;
use super::{Imatrix, Source};
use crate::format::output::OutputTensor;
use crate::format::{DiskBlob, Files, Model, Tensor, TensorInfo, gguf};
use crate::program::Running;
use crate::runtime::llama::QUANTIZE;
use crate::tensor::Dtype::{self, *};
use crate::workshop::Workshop;
use crate::{Error, IoContext, Result};

pub const TYPES: [Dtype; 7] = [IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S];

/// It is given about this many weights at a time, so that the model is never copied whole.
const BATCH_ELEMENTS: usize = 256 << 20;

pub fn program_hash(needed: Dtype) -> Result<String> {
    let path = QUANTIZE.path().map_err(|error| error.within(format!("{needed} needs llama-quantize")))?;
    let mut hasher = blake3::Hasher::new();
    File::open(&path)
        .and_then(|file| hasher.update_reader(file).map(|hasher| hasher.finalize().to_string()))
        .cannot("read", &path)
}

/// The batch with its new types, in a file in `folder`.
fn run(
    metadata: &gguf::Metadata,
    imatrix: &Imatrix,
    batch: &[&(Tensor, Dtype)],
    folder: &Path,
    workshop: &Workshop,
) -> Result<Model> {
    let [input, output, types, importance] =
        ["input.gguf", "output.gguf", "types.txt", "imatrix.gguf"].map(|name| folder.join(name));
    let copies = batch.iter().map(|(tensor, _)| OutputTensor::cast(tensor.clone(), tensor.info.dtype));
    workshop.export(&*gguf::file("", metadata, copies.collect::<Result<_>>()?), &input)?;
    // Anything but a letter or digit is left to a wildcard, so no name can act as a pattern or a separator.
    let pattern = |name: &str| name.replace(|c: char| !c.is_ascii_alphanumeric(), ".");
    let rules: String =
        batch.iter().map(|(tensor, dtype)| format!("^{}$={dtype}\n", pattern(&tensor.info.name))).collect();
    std::fs::write(&types, rules).cannot("write", &types)?;

    let mut command = QUANTIZE.command()?;
    command.args(["--allow-requantize", "--tensor-type-file"]).arg(types);
    if let Some(entries) = imatrix.to_legacy(batch.iter().map(|(tensor, _)| tensor.info.name.as_str())) {
        std::fs::write(&importance, entries).cannot("write", &importance)?;
        command.arg("--imatrix").arg(importance);
    }
    command.args([&input, &output]).args(["Q8_0", &rayon::current_num_threads().to_string()]);
    Running::start(&mut command)?.finish(None).map_err(|error| error.hint("check that it knows this architecture"))?;
    let size = output.metadata().cannot("read", &output)?.len();
    Model::open(Files::single(Arc::new(DiskBlob { name: "llama-quantize's output".into(), path: output, size })))
}

/// Shows `visit` each tensor in the type beside it.
fn recast(
    metadata: &gguf::Metadata,
    imatrix: &Imatrix,
    mut wanted: &[&(Tensor, Dtype)],
    workshop: &Workshop,
    mut visit: impl FnMut(&TensorInfo, &Tensor) -> Result<()>,
) -> Result<()> {
    while !wanted.is_empty() {
        let totals =
            wanted.iter().scan(0, |total, (tensor, _)| Some(std::mem::replace(total, *total + tensor.info.elements())));
        let (batch, scratch);
        ((batch, wanted), scratch) =
            (wanted.split_at(totals.take_while(|&before| before < BATCH_ELEMENTS).count()), workshop.scratch()?);
        let output = run(metadata, imatrix, batch, scratch.path(), workshop)?;
        for (Tensor { info, .. }, dtype) in batch {
            let is_right = |found: &&Tensor| found.info.dtype == *dtype && found.info.elements() == info.elements();
            let tensor = output.tensor(&info.name).filter(is_right).ok_or_else(|| {
                Error::environment(format!("llama-quantize did not write {} as {dtype}", info.name))
                    .hint("use a newer llama.cpp")
            })?;
            visit(&TensorInfo { dtype: *dtype, ..info.clone() }, tensor)?;
        }
    }
    Ok(())
}

pub fn encode(source: &Source, imatrix: &Imatrix, wanted: &[&(Tensor, Dtype)], workshop: &Workshop) -> Result<Encoded> {
    let (mut encoded, Some(shelf)) = (Encoded::new(), wanted.first().map(|_| workshop.shelf(0)).transpose()?) else {
        return Ok(Encoded::new());
    };
    recast(&source.metadata, imatrix, wanted, workshop, |info, tensor| {
        let mut kept = shelf.keep(tensor)?;
        kept.info = info.clone();
        encoded.insert((info.name.clone(), info.dtype), kept);
        Ok(())
    })?;
    Ok(encoded)
}

/// The squared norms of a model's codebook tensors, by name. There are none without llama-quantize.
pub fn energies(model: &Model, workshop: &Workshop) -> Result<std::collections::HashMap<String, f64>> {
    let mut energies = std::collections::HashMap::new();
    if let (crate::format::Description::Gguf(metadata), Ok(_)) = (&model.description, QUANTIZE.path()) {
        let coded = model.tensors().iter().filter(|tensor| TYPES.contains(&tensor.info.dtype));
        let wanted: Vec<_> = coded.map(|tensor| (tensor.clone(), BF16)).collect();
        recast(metadata, &Imatrix::default(), &Vec::from_iter(&wanted), workshop, |info, tensor| {
            tensor.energy().map(|energy| _ = energies.insert(info.name.clone(), energy))
        })?;
    }
    Ok(energies)
}
