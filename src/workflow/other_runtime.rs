//! Runs a model that scruple's own forward pass does not cover, in a program that can.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use crate::format::Model;
use crate::progress::{Task, Unit};
use crate::record::CheckOutcome;
use crate::repo::Repo;
use crate::store::{durable, write_file};
use crate::verify::{Finding, OtherRuntime};
use crate::{Error, IoContext, Result};

const FORWARD_SETTING: &str = "scruple.forwardCommand";
/// A forward command exits with this to say that it cannot run such a model, as for `git bisect run`.
const CANNOT_TELL: [i32; 3] = [125, 126, 127];

/// A command from the user's own git configuration, run by the shell. Arguments are never part of its text.
pub fn shell(repo: &Repo, command: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(command).arg("scruple").current_dir(&repo.root);
    shell
}

/// Writes the model into `folder`, and returns the path that a runtime is given.
fn export(repo: &Repo, model: &Model, folder: &Path) -> Result<PathBuf> {
    let task = Task::begin(&*repo.progress, "Writing a copy to run", model.files.size(), Unit::Bytes);
    let mut first_gguf = None;
    for (path, blob) in &model.files.entries {
        let single = if model.is_gguf() { "model.gguf" } else { "model.safetensors" };
        let file = folder.join(if path.is_empty() { single } else { path });
        durable::create_folder(file.parent().unwrap_or(folder))?;
        write_file(&**blob, &file, &task)?;
        first_gguf = first_gguf
            .or(Some(file)
                .filter(|file| model.is_gguf() && file.extension().is_some_and(|extension| extension == "gguf")));
    }
    Ok(first_gguf.unwrap_or(folder.into()))
}

fn run(mut command: Command) -> Result<(Output, String)> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command
        .stdin(Stdio::null())
        .output()
        .map_err(|error| Error::environment(format!("cannot run {program}")).cause(error).hint("check LLAMA_PPL"))?;
    let log = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    Ok((output, log))
}

impl OtherRuntime for Repo {
    fn forward(&self, model: &Model) -> Result<Option<Finding>> {
        forward(self, model)
    }

    fn energies(&self, model: &Model) -> Result<HashMap<String, f64>> {
        // One that llama.cpp cannot read is left unmeasured, which the check reports.
        let unread = |error: Error| self.progress.warn(&error.to_string());
        Ok(crate::quantize::codebook_energies(model, &self.workshop()).map_err(unread).unwrap_or_default())
    }
}

/// The user's command if there is one, or else llama.cpp for a GGUF file.
fn forward(repo: &Repo, model: &Model) -> Result<Option<Finding>> {
    let (own, llama) =
        (repo.setting(FORWARD_SETTING)?, crate::runtime::llama::PERPLEXITY.find().filter(|_| model.is_gguf()));
    if own.is_none() && llama.is_none() {
        return Ok(None);
    }
    let scratch = repo.scratch()?;
    let path = export(repo, model, &scratch.path().join("model"))?;
    let (finding, log) = match (own, llama) {
        (Some(own), _) => {
            let mut command = shell(repo, &format!("{own} \"$1\""));
            command.arg(&path);
            let (Output { status, .. }, log) = run(command)?;
            let outcome = match status.code() {
                Some(0) => CheckOutcome::Pass,
                // A command that was killed or not found has said nothing about the model.
                Some(code) if !CANNOT_TELL.contains(&code) && code != 128 + 9 => CheckOutcome::Fail,
                _ => CheckOutcome::Skipped,
            };
            ((outcome, format!("{FORWARD_SETTING} ended with {status}")), log)
        }
        (None, llama) => {
            let text = scratch.path().join("text");
            std::fs::write(&text, crate::eval::sample_text()).cannot("write", &text)?;
            let mut command = Command::new(llama.unwrap_or_default());
            command
                .args(["--ctx-size", "32", "--batch-size", "32", "--chunks", "1", "--no-warmup", "--model"])
                .arg(&path)
                .arg("--file")
                .arg(text);
            let (_, log) = run(command)?;
            (judge_llama(&log), log)
        }
    };
    // The log holds paths, so it is shown and not recorded.
    if finding.0 != CheckOutcome::Pass {
        let lines: Vec<_> = log.lines().collect();
        repo.progress.warn(&format!(
            "{}; its last output was:\n{}",
            finding.1,
            lines[lines.len().saturating_sub(8)..].join("\n")
        ));
    }
    Ok(Some(finding))
}

/// llama-perplexity's exit status says little, so its output is read.
fn judge_llama(log: &str) -> Finding {
    let estimate = log.split_once("[1]").and_then(|(_, rest)| rest.split(',').next()?.trim().parse::<f64>().ok());
    let is_too_old = ["unknown model architecture", "unknown pre-tokenizer", "invalid ggml type"]
        .iter()
        .any(|sign| log.contains(sign));
    let (outcome, detail) = match estimate {
        Some(perplexity) if perplexity.is_finite() => (CheckOutcome::Pass, "llama.cpp gives finite logits"),
        Some(_) => (CheckOutcome::Fail, "llama.cpp gives logits that are not finite"),
        None if is_too_old => (CheckOutcome::Skipped, "this llama.cpp does not know the model; a newer one might"),
        None if log.contains("error loading model") && !log.contains("alloc") => {
            (CheckOutcome::Fail, "llama.cpp cannot load it")
        }
        None => (CheckOutcome::Skipped, "llama.cpp stopped without a result"),
    };
    (outcome, detail.into())
}
