//! Perplexity and KL divergence on a text, chunked and scored as llama-perplexity does it.

use super::logits::{self, Prediction, Sequence};
use super::{Evaluation, File, Runner, Setup, Subject};
use crate::format::Description;
use crate::record::{Measure, Protocol, Signals, TokensId, hash_json};
use crate::runtime::llama::{self, Job, Logits};
use crate::workshop::Workshop;
use crate::{Error, Result};

const DEFAULT_CONTEXT: usize = 512;
const SCORER: &str = "text/1";

pub fn sample() -> String {
    include_str!("sample.txt").into()
}

pub fn prepare(&File { text, name, .. }: &File) -> Result<String> {
    if text.trim().is_empty() {
        return Err(Error::input(format!("{name} is empty")).hint("give a few thousand words of ordinary text"));
    }
    // Scoring drops one final newline, so having one makes no difference.
    Ok(format!("{}\n", text.strip_suffix('\n').unwrap_or(text)))
}

fn incomparable(subject: &Subject, reference: &Subject) -> Error {
    Error::input(format!("cannot measure KLD between {} and {}", subject.name, reference.name))
        .cause("their vocabularies or their tokens for this text differ")
        .hint("give --against a model with the same tokenizer, or --no-kld")
}

struct TextRun {
    runners: Vec<Runner>,
    sequences: Vec<Sequence>,
    protocol: Protocol,
    workshop: Workshop,
}

pub fn plan(Setup { subject, reference, battery, options, workshop }: Setup<'_>) -> Result<Box<dyn Evaluation + '_>> {
    let runners = [subject].into_iter().chain(reference).map(Runner::open).collect::<Result<Vec<_>>>()?;
    let context = runners[0].context(options, DEFAULT_CONTEXT)?;
    let chunks = |runner: &Runner| runner.tokenizer.chunks(&battery.content, context, options.limit());
    let own = chunks(&runners[0])?;
    if own.is_empty() {
        return Err(Error::input(format!("{} is shorter than one chunk of {context} tokens", battery.name))
            .hint("use a longer text, or a smaller --context"));
    }
    let vocab = |runner: &Runner| runner.decoder.network.hyper.vocab;
    if let Some(reference) = reference
        && (vocab(&runners[1]) != vocab(&runners[0]) || chunks(&runners[1])? != own)
    {
        return Err(incomparable(subject, reference));
    }
    let protocol = Protocol {
        tokens: Some(hash_json(&own).into()),
        reference: reference.map(|reference| reference.id),
        ..Protocol::new(battery.id, [SCORER, crate::runtime::VERSION, "none"], context, own.len())
    };
    // Only the second half of a chunk is scored, so that every prediction has context.
    let sequences = own.into_iter().map(|tokens| Sequence { tokens, scored_from: context / 2 + 1 }).collect();
    Ok(Box::new(TextRun { runners, sequences, protocol, workshop }))
}

impl Evaluation for TextRun {
    fn protocol(&self) -> &Protocol {
        &self.protocol
    }

    fn run(&mut self, _: Option<&[usize]>) -> Result<Measure> {
        let decoders: Vec<_> = self.runners.iter().map(|runner| &runner.decoder).collect();
        let task = self.workshop.task("Scoring the text", logits::steps(&decoders, &self.sequences) as usize);
        let (mut nll, mut kld) = (Vec::new(), Vec::new());
        logits::predictions(&decoders, &self.sequences, &task, |chunk| {
            let mean = |of: fn(&Prediction) -> f64| chunk.iter().map(of).sum::<f64>() / chunk.len() as f64;
            nll.push(mean(|prediction| prediction.nll));
            kld.push(mean(|prediction| prediction.kld));
        })?;
        Ok(Measure::Text(Signals { nll, kld: self.protocol.reference.map(|_| kld) }))
    }
}

struct LlamaRun<'a> {
    setup: Setup<'a>,
    protocol: Protocol,
}

/// llama.cpp does not show its tokens, so the vocabulary stands in for them.
fn vocabulary_id(subject: &Subject) -> Result<TokensId> {
    let Description::Gguf(metadata) = subject.as_gguf()?.description else { unreachable!("it is a GGUF file") };
    let part = |key: &str| metadata.get(&format!("tokenizer.ggml.{key}")).map(crate::format::gguf::Value::to_json);
    Ok(hash_json(&["model", "pre", "tokens", "merges"].map(part)).into())
}

pub fn plan_in_llama(setup: Setup<'_>) -> Result<Box<dyn Evaluation + '_>> {
    let tokens = vocabulary_id(setup.subject)?;
    if let Some(reference) = setup.reference
        && vocabulary_id(reference)? != tokens
    {
        return Err(incomparable(setup.subject, reference));
    }
    let runtime = llama::PERPLEXITY.runtime(setup.options.access.gpu_layers, &*setup.workshop.progress)?;
    let runtime = format!("{runtime}, flash attention");
    let context = setup.options.context.unwrap_or(DEFAULT_CONTEXT);
    let protocol = Protocol {
        tokens: Some(tokens),
        reference: setup.reference.map(|reference| reference.id),
        ..Protocol::new(setup.battery.id, [SCORER, &runtime, "none"], context, setup.options.limit())
    };
    Ok(Box::new(LlamaRun { setup, protocol }))
}

impl Evaluation for LlamaRun<'_> {
    fn protocol(&self) -> &Protocol {
        &self.protocol
    }

    fn run(&mut self, _: Option<&[usize]>) -> Result<Measure> {
        let Setup { subject, reference, battery, options, workshop } = &self.setup;
        let run = |subject: &Subject, logits: Logits, timeout| {
            let (model, gpu_layers) = (subject.gguf_path(workshop)?, options.access.gpu_layers);
            workshop.progress.note(&format!("llama-perplexity is running {}", subject.name));
            let job = Job {
                model,
                text: &battery.content,
                context: self.protocol.context,
                chunks: options.limit(),
                gpu_layers,
                timeout,
            };
            llama::perplexity(&job, logits, workshop)
        };
        if let Some(reference) = reference.filter(|reference| reference.logits.get().is_none()) {
            let scratch = workshop.scratch()?;
            run(reference, Logits::Save(&scratch.path().join("logits")), None)?;
            reference.logits.get_or_init(|| scratch);
        }
        let saved = reference.and_then(|reference| reference.logits.get()).map(|scratch| scratch.path().join("logits"));
        let signals = run(subject, saved.as_deref().map_or(Logits::Unused, Logits::Compare), options.access.timeout)?;
        self.protocol.items = signals.nll.len();
        Ok(Measure::Text(signals))
    }
}
