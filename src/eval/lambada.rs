//! Last-word prediction (LAMBADA: Paperno et al., 2016), scored as lm-evaluation-harness does it.
//!
//! A task passes when greedy decoding gives every token of the passage's last word.

use rayon::prelude::*;
use serde_json::{Value, json};

use super::logits::{self, Sequence};
use super::{Evaluation, Runner, Setup};
use crate::progress::{Progress, Task, Unit};
use crate::random::Stream;
use crate::record::{Measure, Protocol, Tasks};
use crate::{Error, Result};

/// Longer passages lose their start. Nearly every model has this much, so protocols agree.
const DEFAULT_CONTEXT: usize = 1024;

fn passages(file: &str, name: &str) -> Result<Vec<String>> {
    let invalid = |place: String, why: String| {
        Error::input(format!("{place} of {name} is not a task"))
            .cause(why)
            .hint(r#"write one task on each line, like {"text": "a passage that ends in the word to predict"}"#)
    };
    let mut entries = Vec::new();
    let mut values = serde_json::Deserializer::from_str(file).into_iter::<Value>();
    let (mut line, mut counted) = (1, 0);
    while let Some(value) = values.next() {
        let value = value.map_err(|error| invalid(format!("line {}", error.line()), error.to_string()))?;
        line += file[counted..values.byte_offset()].matches('\n').count();
        counted = values.byte_offset();
        match value {
            Value::Array(list) => entries.extend((1..).map(|number| format!("entry {number}")).zip(list)),
            task => entries.push((format!("line {line}"), task)),
        }
    }
    let passage = |(place, task): (String, Value)| {
        let mut texts =
            task.as_object().into_iter().flatten().filter(|(key, _)| key.trim().eq_ignore_ascii_case("text"));
        match (texts.next().and_then(|(_, text)| text.as_str()), texts.next()) {
            (Some(text), None) if text.trim().contains(' ') => Ok(text.trim_end().to_owned()),
            (Some(_), None) => Err(invalid(place, "its text has no words before the last".into())),
            _ => Err(invalid(place, "it does not have one `text` string".into())),
        }
    };
    if entries.is_empty() {
        return Err(invalid("line 1".into(), "the file is empty".into()));
    }
    entries.into_iter().map(passage).collect()
}

fn to_file(passages: impl IntoIterator<Item = String>) -> String {
    passages.into_iter().map(|text| format!("{}\n", json!({ "text": text }))).collect()
}

pub fn prepare(file: &str, name: &str) -> Result<String> {
    passages(file, name).map(to_file)
}

/// Short stories whose last word must be recalled from earlier on. Small models solve some.
pub fn sample() -> String {
    const TASKS: usize = 300;
    const NAMES: &str = "Anna Ben Clara David Emma Frank Grace Henry Iris Jack Kate Leo Maria Nora Oscar Paul Rosa Sam";
    const THINGS: &str = "key lamp book coin map knife clock rope hat letter ring bottle basket hammer brush candle";
    const PLACES: &str = "kitchen garden cellar attic garage library barn shed office bedroom hallway workshop";
    const STORIES: [&str; 6] = [
        "A left the X in the P, and B left the Y in the Q. Later A needed the X, and went back to the P",
        "A bought the X and B bought the Y. On the way home, B dropped the Y",
        "A and B were waiting in the P. C came in and asked for help, so A turned and looked at B",
        "The X belongs to A, and the Y belongs to B. C found the X in the P and returned it to A",
        "There was one X in the P and one Y in the Q. A walked into the Q and picked up the Y",
        "A works in the P. B works in the Q. C had a message for B, and took it to the Q",
    ];
    let mut stream = Stream::new(1, "sample tasks");
    let story = |index: usize| {
        let mut cast = Vec::new();
        for (marks, words) in [("ABC", NAMES), ("XY", THINGS), ("PQ", PLACES)] {
            let mut words: Vec<_> = words.split(' ').collect();
            stream.shuffle(&mut words);
            cast.extend(marks.chars().zip(words));
        }
        let spell = |letter: char| {
            cast.iter().find(|(mark, _)| *mark == letter).map_or(letter.into(), |(_, word)| (*word).to_owned())
        };
        STORIES[index % STORIES.len()].chars().map(spell).collect()
    };
    to_file((0..TASKS).map(story))
}

struct LambadaRun {
    runner: Runner,
    sequences: Vec<Sequence>,
    protocol: Protocol,
}

pub fn plan(setup: Setup) -> Result<Box<dyn Evaluation>> {
    let (context, tokenizer) = (setup.context(DEFAULT_CONTEXT)?, &setup.subject.tokenizer);
    let mut passages = passages(&setup.battery.content, &setup.battery.name)?;
    passages.truncate(setup.options.limit.unwrap_or(usize::MAX));
    let sequence = |(index, passage): (usize, &String)| {
        let prompt = passage.rsplit_once(' ').map_or("", |(prompt, _)| prompt.trim_end());
        let (prompt, whole) = (tokenizer.encode(prompt)?, tokenizer.encode(passage)?);
        let answer = whole.get(prompt.len()..).unwrap_or_default();
        let mut tokens: Vec<_> = tokenizer.bos.iter().chain(&prompt).chain(answer).copied().collect();
        tokens.drain(..tokens.len().saturating_sub(context + 1));
        if answer.is_empty() || answer.len() >= tokens.len() {
            return Err(Error::input(format!(
                "task {} of {} does not split into a prompt and an answer",
                index + 1,
                setup.battery.name
            ))
            .hint("remove it from the battery, or raise --context"));
        }
        Ok(Sequence { scored_from: tokens.len() - answer.len(), tokens })
    };
    let sequences: Vec<_> = passages.par_iter().enumerate().map(sequence).collect::<Result<_>>()?;
    let protocol = setup.protocol("lambada/1", "greedy", context, sequences.len());
    Ok(Box::new(LambadaRun { runner: setup.subject, sequences, protocol }))
}

impl Evaluation for LambadaRun {
    fn protocol(&self) -> &Protocol {
        &self.protocol
    }

    fn run(&self, progress: &dyn Progress) -> Result<Measure> {
        let decoders = [&self.runner.decoder];
        let task = Task::begin(progress, "Scoring the tasks", logits::steps(&decoders, &self.sequences), Unit::Steps);
        let (mut outcomes, mut nll) = (Vec::new(), 0.0);
        logits::predictions(&decoders, &self.sequences, &task, |answer| {
            outcomes.push(answer.iter().all(|token| token.is_greedy));
            nll += answer.iter().map(|token| token.nll).sum::<f64>();
        })?;
        // Nothing is generated, so no answer can be empty.
        Ok(Measure::Tasks(Tasks { answer_nll: nll / outcomes.len() as f64, outcomes, empty: 0 }))
    }
}
