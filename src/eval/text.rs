//! Perplexity and KL divergence on a text, chunked and scored as llama-perplexity does it.

use super::logits::{self, Prediction, Sequence};
use super::{Evaluation, Runner, Setup};
use crate::progress::{Progress, Task, Unit};
use crate::record::{Measure, Protocol, Signals, hash_json};
use crate::{Error, Result};

const DEFAULT_CONTEXT: usize = 512;

pub fn sample() -> String {
    include_str!("sample.txt").into()
}

pub fn prepare(text: &str, name: &str) -> Result<String> {
    if text.trim().is_empty() {
        return Err(Error::input(format!("{name} is empty")).hint("give a few thousand words of ordinary text"));
    }
    // Scoring drops one final newline, so having one makes no difference.
    Ok(format!("{}\n", text.strip_suffix('\n').unwrap_or(text)))
}

/// The text's whole chunks, at most `limit` of them.
fn chunks(runner: &Runner, text: &str, context: usize, limit: usize) -> Result<Vec<Vec<u32>>> {
    let text = text.strip_suffix('\n').unwrap_or(text);
    // A cut changes only the tokens near it, so a few chunks need only the start of a long text.
    let enough = limit.saturating_add(1).saturating_mul(context).saturating_add(1024);
    let mut bytes = enough.saturating_mul(5);
    let tokens = loop {
        let tokens = runner.tokenizer.encode(&text[..text.floor_char_boundary(bytes)])?;
        if bytes >= text.len() || tokens.len() >= enough {
            break tokens;
        }
        bytes = bytes.saturating_mul(2);
    };
    let bos = runner.tokenizer.bos;
    let tokens: Vec<_> = bos.into_iter().chain(tokens).collect();
    let start_with_bos = |chunk: &[u32]| [&[bos.unwrap_or(chunk[0])], &chunk[1..]].concat();
    Ok(tokens.chunks_exact(context).take(limit).map(start_with_bos).collect())
}

struct TextRun {
    runners: Vec<Runner>,
    sequences: Vec<Sequence>,
    protocol: Protocol,
}

pub fn plan(setup: Setup) -> Result<Box<dyn Evaluation>> {
    let (context, limit, text) =
        (setup.context(DEFAULT_CONTEXT)?, setup.options.limit.unwrap_or(usize::MAX), &setup.battery.content);
    let own = chunks(&setup.subject, text, context, limit)?;
    if own.is_empty() {
        return Err(Error::input(format!("{} is shorter than one chunk of {context} tokens", setup.battery.name))
            .hint("use a longer text, or a smaller --context"));
    }
    let mut protocol = setup.protocol("text/1", "none", context, own.len());
    protocol.tokens = Some(hash_json(&own).into());
    let mut runners = vec![setup.subject];
    if let Some((reference, id)) = setup.reference {
        let vocab = |runner: &Runner| runner.decoder.network.hyper.vocab;
        if vocab(&reference) != vocab(&runners[0]) || chunks(&reference, text, context, limit)? != own {
            return Err(Error::input(format!(
                "cannot measure KLD between {} and {}",
                runners[0].name(),
                reference.name()
            ))
            .cause("their vocabularies or their tokens for this text differ")
            .hint("give --against a model with the same tokenizer, or --no-kld"));
        }
        protocol.reference = Some(id);
        runners.push(reference);
    }
    // Only the second half of a chunk is scored, so that every prediction has context.
    let sequences = own.into_iter().map(|tokens| Sequence { tokens, scored_from: context / 2 + 1 }).collect();
    Ok(Box::new(TextRun { runners, sequences, protocol }))
}

impl Evaluation for TextRun {
    fn protocol(&self) -> &Protocol {
        &self.protocol
    }

    fn run(&self, progress: &dyn Progress) -> Result<Measure> {
        let decoders: Vec<_> = self.runners.iter().map(|runner| &runner.decoder).collect();
        let task = Task::begin(progress, "Scoring the text", logits::steps(&decoders, &self.sequences), Unit::Steps);
        let (mut nll, mut kld) = (Vec::new(), Vec::new());
        logits::predictions(&decoders, &self.sequences, &task, |chunk| {
            let mean = |of: fn(&Prediction) -> f64| chunk.iter().map(of).sum::<f64>() / chunk.len() as f64;
            nll.push(mean(|prediction| prediction.nll));
            kld.push(mean(|prediction| prediction.kld));
        })?;
        Ok(Measure::Text(Signals { nll, kld: self.protocol.reference.map(|_| kld) }))
    }
}
