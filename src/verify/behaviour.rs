//! The checks that run the model: its tokenizer and a small forward pass.

use super::{Finding, OtherRuntime, unless};
use crate::arch::Network;
use crate::format::{Description, Model};
use crate::progress::{Progress, Task, Unit};
use crate::random::Stream;
use crate::record::CheckOutcome;
use crate::runtime::{Decoder, Request, States, Tokenizer};
use crate::{Error, Fault, Result, text};

/// Any tokenizer can spell these.
const PLAIN: [&str; 3] =
    ["The quick brown fox jumps over the lazy dog.", "It costs 1,234.56 dollars, doesn't it?", "one two three"];
/// A tokenizer that works on bytes must spell these too.
const AWKWARD: [&str; 5] = [
    "def f(x):\n\treturn {x: [1, 2]}\n",
    "two  spaces,   three",
    "naïve café, Straße",
    "模型合并 モデル 한국어",
    "fine 🙂 🚀",
];

/// Separates a fault of the model from a failure to read it.
fn attempt<T>(result: Result<T>) -> Result<std::result::Result<T, String>> {
    match result {
        Err(Error { fault: Fault::Input, message, cause, .. }) => Ok(Err(cause.unwrap_or(message))),
        other => other.map(Ok),
    }
}

pub fn tokenizer(model: &Model) -> Result<Finding> {
    let tokenizer = match attempt(Tokenizer::open(model))? {
        Ok(tokenizer) => tokenizer,
        Err(why) if model.files.get(Tokenizer::FILE).is_some() => return Ok((CheckOutcome::Quarantine, why)),
        Err(why) if model.is_gguf() => return Ok((CheckOutcome::Skipped, format!("{why}; a review can settle it"))),
        Err(why) => return Ok((CheckOutcome::Skipped, format!("{why}; save one with transformers' save_pretrained"))),
    };
    let lossless = tokenizer.is_lossless();
    // A tokenizer may declare that it folds case or composes accents, and may add a leading space.
    // One that splits into words also loses the spacing.
    let comparable = |text: &str| {
        let text = tokenizer.normalize(text.trim_start())?;
        Ok(if lossless { text } else { text.split_whitespace().collect() })
    };
    let round_trip = |text: &str| -> Result<Option<String>> {
        let back = tokenizer.decode(&tokenizer.encode(text)?)?;
        let same: Result<bool> = comparable(&back).and_then(|back| Ok(back == comparable(text)?));
        Ok((!same?).then(|| format!("{text:?} comes back as {back:?}")))
    };
    let texts: Vec<_> = PLAIN.into_iter().chain(AWKWARD.into_iter().filter(|_| lossless)).collect();
    let mut problems = attempt(tokens_without_rows(model, &tokenizer, &texts))?.unwrap_or_default();
    for text in &texts {
        problems.extend(attempt(round_trip(text))?.unwrap_or_else(Some));
    }
    Ok(unless(
        &problems,
        CheckOutcome::Quarantine,
        format!("{} survive a round trip", text::count(texts.len(), "text")),
    ))
}

/// Tokens that every use of the model meets, but that its embedding has no row for. Published
/// models do carry rare tokens past the end, so those are let be.
fn tokens_without_rows(model: &Model, tokenizer: &Tokenizer, texts: &[&str]) -> Result<Vec<String>> {
    let (Description::Config(config), Ok(network)) = (&model.description, Network::open(model)) else {
        return Ok(Vec::new());
    };
    let settings = model.files.json(Tokenizer::CONFIG_FILE)?.unwrap_or_default();
    let used = [
        ("the BOS token", tokenizer.bos.map(u64::from)),
        ("the EOS token", tokenizer.named_token(&settings, "eos").map(u64::from)),
        ("pad_token_id", config["pad_token_id"].as_u64()),
        ("a token of ordinary text", tokenizer.encode(&texts.concat())?.into_iter().max().map(u64::from)),
    ];
    let rows = network.hyper.vocab as u64;
    let problem = |(what, id): (&str, Option<u64>)| {
        id.filter(|&id| id >= rows).map(|id| format!("{what} is {id}, but the embedding has {rows} rows"))
    };
    Ok(used.into_iter().filter_map(problem).collect())
}

pub fn forward(model: &Model, other_runtime: &dyn OtherRuntime, progress: &dyn Progress) -> Result<Finding> {
    match attempt(Decoder::open(model))? {
        Ok(decoder) => Ok(attempt(run(&decoder, progress))?.unwrap_or_else(|why| (CheckOutcome::Fail, why))),
        Err(why) => Ok(other_runtime.forward(model)?.unwrap_or_else(|| {
            let llama = if model.is_gguf() { "put llama.cpp's llama-perplexity on PATH, or " } else { "" };
            (CheckOutcome::Skipped, format!("{why}; {llama}set `git config scruple.forwardCommand`"))
        })),
    }
}

fn run(decoder: &Decoder, progress: &dyn Progress) -> Result<Finding> {
    let hyper = &decoder.network.hyper;
    let (mut stream, length) = (Stream::new(0, "forward check"), hyper.context.clamp(1, 8));
    let mut batch = || -> Vec<Request> {
        (0..2)
            .map(|_| Request {
                tokens: (0..length).map(|_| stream.below(hyper.vocab) as u32).collect(),
                keep: 0..length,
            })
            .collect()
    };
    let requests = batch();
    let task = Task::begin(progress, "Running the model", decoder.steps(&requests), Unit::Steps);
    let is_finite = |states: &States| {
        decoder.logits(states, 0..states.rows()).map(|logits| logits.iter().all(|logit| logit.is_finite()))
    };
    let states = decoder.run(&requests, &task)?;
    if !is_finite(&states)? {
        return Ok((CheckOutcome::Fail, "the logits hold NaN or an infinity".into()));
    }
    let passed = format!("finite logits for 2 sequences of {length} tokens");
    Ok(match decoder.predict_further(&states, &batch(), &task)? {
        None => (CheckOutcome::Pass, passed),
        Some(further) if is_finite(&further)? => (CheckOutcome::Pass, format!("{passed}, and from the MTP head")),
        Some(_) => (CheckOutcome::Fail, "the logits of the MTP head hold NaN or an infinity".into()),
    })
}
