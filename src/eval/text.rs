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

struct TextRun {
    runners: Vec<Runner>,
    sequences: Vec<Sequence>,
    protocol: Protocol,
}

pub fn plan(setup: Setup) -> Result<Box<dyn Evaluation>> {
    let (context, limit, text) =
        (setup.context(DEFAULT_CONTEXT)?, setup.options.limit.unwrap_or(usize::MAX), &setup.battery.content);
    let own = setup.subject.tokenizer.chunks(text, context, limit)?;
    if own.is_empty() {
        return Err(Error::input(format!("{} is shorter than one chunk of {context} tokens", setup.battery.name))
            .hint("use a longer text, or a smaller --context"));
    }
    let mut protocol = setup.protocol("text/1", "none", context, own.len());
    protocol.tokens = Some(hash_json(&own).into());
    let mut runners = vec![setup.subject];
    if let Some((reference, id)) = setup.reference {
        let vocab = |runner: &Runner| runner.decoder.network.hyper.vocab;
        if vocab(&reference) != vocab(&runners[0]) || reference.tokenizer.chunks(text, context, limit)? != own {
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
