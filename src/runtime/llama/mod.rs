//! Runs stock llama.cpp's programs, which cover more architectures than scruple and can use a GPU.

pub mod log;
pub mod server;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::program::{self, Running};
use crate::progress::Progress;
use crate::record::Signals;
use crate::workshop::Workshop;
use crate::{Error, IoContext, Result};

#[derive(Clone, Copy)]
pub struct Program {
    name: &'static str,
    variable: &'static str,
}

pub const IMATRIX: Program = Program { name: "llama-imatrix", variable: "LLAMA_IMATRIX" };
pub const PERPLEXITY: Program = Program { name: "llama-perplexity", variable: "LLAMA_PPL" };
pub const QUANTIZE: Program = Program { name: "llama-quantize", variable: "LLAMA_QUANTIZE" };
pub const SERVER: Program = Program { name: "llama-server", variable: "LLAMA_SERVER" };

impl Program {
    pub fn find(self) -> Option<PathBuf> {
        program::find(self.name, self.variable)
    }

    pub fn path(self) -> Result<PathBuf> {
        self.find().filter(|path| path.is_file()).ok_or_else(|| {
            Error::environment(format!("{} was not found", self.name))
                .hint(format!("put llama.cpp's {} on PATH, or name it in {}", self.name, self.variable))
        })
    }

    /// It takes no settings from the environment, since a protocol could not state them.
    pub fn command(self) -> Result<Command> {
        let mut command = Command::new(self.path()?);
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("LLAMA_")) {
            command.env_remove(name);
        }
        Ok(command)
    }

    fn command_on(self, gpu_layers: Option<u32>) -> Result<Command> {
        let mut command = self.command()?;
        if let Some(layers) = gpu_layers {
            command.args(["--n-gpu-layers", &layers.to_string()]);
        }
        // With no layers on a GPU, llama.cpp would still send it the large products.
        if gpu_layers == Some(0) {
            command.args(["--device", "none"]);
        }
        Ok(command)
    }

    fn ask<T>(self, option: &str, read: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        let mut running = Running::start(self.command()?.arg(option))?;
        let log = running.finish(Some(Duration::from_secs(60)))?;
        read(&log).ok_or_else(|| running.failure(&format!("did not answer {option}")))
    }

    /// Its name and its build, as in `llama-server b9222-3c585b3`, which is how a server names itself
    /// too, and whether it will use a GPU, which rounds in its own way.
    pub fn runtime(self, gpu_layers: Option<u32>, progress: &dyn Progress) -> Result<String> {
        let build = self.ask("--version", log::build)?;
        // llama.cpp takes a GPU unless told not to, and ignores layers that it has no GPU for.
        let uses_gpu = gpu_layers != Some(0) && self.ask("--list-devices", log::has_gpu)?;
        if !uses_gpu && gpu_layers.is_some_and(|layers| layers > 0) {
            progress.warn(&format!("{} finds no GPU, so it will run on the processor", self.name));
        }
        Ok(format!("{} {build}{}", self.name, if uses_gpu { ", GPU" } else { "" }))
    }
}

/// A pass of a model over a text.
pub struct Job<'a> {
    pub model: &'a Path,
    pub text: &'a str,
    pub context: usize,
    /// The most chunks to run.
    pub chunks: usize,
    pub gpu_layers: Option<u32>,
    pub timeout: Option<Duration>,
}

impl Job<'_> {
    fn run(&self, program: Program, workshop: &Workshop, more: impl FnOnce(&mut Command)) -> Result<(Running, String)> {
        let (scratch, mut command) = (workshop.scratch()?, program.command_on(self.gpu_layers)?);
        let text = scratch.path().join("text");
        std::fs::write(&text, self.text).cannot("write", &text)?;
        // Otherwise a backslash in the text would be read as an escape.
        command.arg("--model").arg(self.model).arg("--file").arg(text).args(["--no-escape", "--flash-attn", "on"]);
        let numbers = [
            ("--ctx-size", self.context),
            ("--chunks", self.chunks.min(1 << 30)),
            ("--threads", rayon::current_num_threads()),
        ];
        for (option, number) in numbers {
            command.args([option, &number.to_string()]);
        }
        more(&mut command);
        let mut running = Running::start(&mut command)?;
        let log = running.finish(self.timeout).map_err(|error| {
            error.hint("check that llama.cpp can run this model, and that the text fills two chunks")
        })?;
        Ok((running, log))
    }
}

/// The imatrix, and how many chunks it rests on.
pub fn imatrix(job: &Job, has_control_tokens: bool, workshop: &Workshop) -> Result<(Vec<u8>, usize)> {
    let scratch = workshop.scratch()?;
    let output = scratch.path().join("imatrix.gguf");
    let (_, log) = job.run(IMATRIX, workshop, |command| {
        command
            .args(["--no-ppl", "--process-output"])
            .args(has_control_tokens.then_some("--parse-special"))
            .arg("--output")
            .arg(&output);
    })?;
    let chunks = log.split_once("computing over ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    Ok((std::fs::read(&output).cannot("read", &output)?, chunks.unwrap_or(job.chunks)))
}

/// A file of a reference model's logits.
#[derive(Clone, Copy)]
pub enum Logits<'a> {
    Unused,
    Save(&'a Path),
    /// Measures KLD against it.
    Compare(&'a Path),
}

pub fn perplexity(job: &Job, logits: Logits, workshop: &Workshop) -> Result<Signals> {
    let (mut running, log) = job.run(PERPLEXITY, workshop, |command| {
        if let Logits::Save(path) | Logits::Compare(path) = logits {
            command
                .args(matches!(logits, Logits::Compare(_)).then_some("--kl-divergence"))
                .arg("--kl-divergence-base")
                .arg(path);
        }
    })?;
    let signals = log::signals(&log).filter(|signals| signals.kld.is_some() == matches!(logits, Logits::Compare(_)));
    signals.ok_or_else(|| {
        running
            .failure("gave no finite result")
            .hint("check that the text fills two chunks, and that the disk has room")
    })
}
