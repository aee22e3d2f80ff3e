//! Has stock llama-quantize encode the types that index fixed tables of vectors.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use super::{Imatrix, Source};
use crate::format::output::OutputTensor;
use crate::format::{DiskBlob, Files, Model, Tensor, gguf};
use crate::parallel::spans;
use crate::tensor::Dtype::{self, *};
use crate::{Error, IoContext, Result, text};

pub const TYPES: [Dtype; 7] = [IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S];

/// It is given about this much at a time, so that the model is never copied whole.
const BATCH_BYTES: u64 = 512 << 20;

fn program(needed: Dtype) -> Result<PathBuf> {
    crate::program::find("llama-quantize", "LLAMA_QUANTIZE").filter(|path| path.is_file()).ok_or_else(|| {
        Error::environment(format!("{needed} needs llama-quantize, which was not found"))
            .hint("put llama.cpp's llama-quantize on PATH or name it in LLAMA_QUANTIZE, or choose K or IQ4 types")
    })
}

pub fn program_hash(needed: Dtype) -> Result<String> {
    let path = program(needed)?;
    let mut hasher = blake3::Hasher::new();
    File::open(&path)
        .and_then(|file| hasher.update_reader(file).map(|hasher| hasher.finalize().to_string()))
        .cannot("read", &path)
}

fn run(source: &Source, imatrix: &Imatrix, batch: &[(&Tensor, Dtype)], folder: &Path, output: &Path) -> Result<Model> {
    let [input, types, importance] = ["input.gguf", "types.txt", "imatrix.dat"].map(|name| folder.join(name));
    let copies = batch.iter().map(|(tensor, _)| OutputTensor::cast((*tensor).clone(), tensor.info.dtype));
    let (blob, mut file) = (
        gguf::file("", &source.metadata, copies.collect::<Result<_>>()?),
        File::create(&input).cannot("create", &input)?,
    );
    for span in spans(blob.size() as usize, 8 << 20) {
        file.write_all(&blob.read_vec(span.start as u64, span.len())?).cannot("write", &input)?;
    }
    // Anything but a letter or digit is left to a wildcard, so no name can act as a pattern or a separator.
    let pattern = |name: &str| name.replace(|c: char| !c.is_ascii_alphanumeric(), ".");
    let rules: String =
        batch.iter().map(|(tensor, dtype)| format!("^{}$={dtype}\n", pattern(&tensor.info.name))).collect();
    std::fs::write(&types, rules).cannot("write", &types)?;

    let program = program(batch[0].1)?;
    let mut command = Command::new(&program);
    command.arg("--tensor-type-file").arg(types);
    if let Some(entries) = imatrix.to_legacy(batch.iter().map(|(tensor, _)| tensor.info.name.as_str())) {
        std::fs::write(&importance, entries).cannot("write", &importance)?;
        command.arg("--imatrix").arg(importance);
    }
    command.args([&input, output]).args(["Q8_0", &rayon::current_num_threads().to_string()]);
    let done = command.stdin(Stdio::null()).output().cannot("run", &program)?;
    if !done.status.success() {
        let log = String::from_utf8_lossy(&done.stderr);
        let last: Vec<_> = log.lines().rev().filter(|line| !line.is_empty()).take(3).collect();
        return Err(Error::environment(format!("{} failed", program.display()))
            .cause(text::some_of(&last))
            .hint("check that it knows this architecture"));
    }
    let size = output.metadata().cannot("read", output)?.len();
    Model::open(Files::single(Arc::new(DiskBlob { name: "llama-quantize's output".into(), path: output.into(), size })))
}

/// The encoded tensors, by name. They lie in the temporary folder for as long as any is held.
pub fn encode(source: &Source, imatrix: &Imatrix, mut wanted: &[(&Tensor, Dtype)]) -> Result<HashMap<String, Tensor>> {
    let mut encoded = HashMap::new();
    while !wanted.is_empty() {
        let folder = Arc::new(tempfile::tempdir().cannot("write in", &std::env::temp_dir())?);
        let totals =
            wanted.iter().scan(0, |total, (tensor, _)| Some(std::mem::replace(total, *total + tensor.info.bytes())));
        let batch;
        (batch, wanted) = wanted.split_at(totals.take_while(|&before| before < BATCH_BYTES).count());
        let inputs = tempfile::tempdir_in(folder.path()).cannot("write in", folder.path())?;
        let output = run(source, imatrix, batch, inputs.path(), &folder.path().join("output.gguf"))?;
        for (Tensor { info, .. }, dtype) in batch {
            let tensor = output
                .tensor(&info.name)
                .filter(|found| found.info.dtype == *dtype && found.info.elements() == info.elements())
                .cloned();
            let tensor = tensor.ok_or_else(|| {
                Error::environment(format!("llama-quantize did not write {} as {dtype}", info.name))
                    .hint("use a newer llama.cpp")
            })?;
            let (info, folder) = (crate::format::TensorInfo { dtype: *dtype, ..info.clone() }, folder.clone());
            let read = move |range: std::ops::Range<usize>, bytes: &mut [u8]| {
                let _kept_alive = &folder;
                tensor.read_into(range.start, bytes)
            };
            encoded.insert(info.name.clone(), OutputTensor::new(info, read).into_tensor());
        }
    }
    Ok(encoded)
}
