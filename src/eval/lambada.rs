//! Last-word prediction (LAMBADA: Paperno et al., 2016), scored as lm-evaluation-harness does it.
//!
//! A task passes when greedy decoding gives every token of the passage's last word.

use std::collections::HashMap;

use rayon::prelude::*;
use serde_json::json;

use super::logits::{self, Sequence};
use super::{Evaluation, File, Runner, Setup};
use crate::random::Stream;
use crate::record::{Measure, Protocol, Tasks};
use crate::table::{self, Form, Row};
use crate::workshop::Workshop;
use crate::{Error, Result};

/// Longer passages lose their start. Nearly every model has this much, so protocols agree.
const DEFAULT_CONTEXT: usize = 1024;

fn passages(file: &str, name: &str) -> Result<Vec<String>> {
    let hint = r#"write one task on each line, like {"text": "a passage that ends in the word to predict"}"#;
    let passage = |row: &Row| match row.text(&["text"])? {
        text if text.trim().contains(' ') => Ok(text.trim_end().to_owned()),
        _ => Err(row.invalid("its text has no words before the last")),
    };
    table::read(file, name, Form { columns: &[&["text"]], hint })?.iter().map(passage).collect()
}

fn to_file(passages: impl IntoIterator<Item = String>) -> String {
    passages.into_iter().map(|text| format!("{}\n", json!({ "text": text }))).collect()
}

pub fn prepare(file: &File) -> Result<String> {
    passages(file.text, file.name).map(to_file)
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
    /// By place: whether the task passed, and its answer's negative log-likelihood.
    done: HashMap<usize, (bool, f64)>,
    workshop: Workshop,
}

pub fn plan(setup: Setup<'_>) -> Result<Box<dyn Evaluation + '_>> {
    let (runner, name) = (Runner::open(setup.subject)?, &setup.battery.name);
    let (context, tokenizer) = (runner.context(setup.options, DEFAULT_CONTEXT)?, &runner.tokenizer);
    let mut passages = passages(&setup.battery.content, &setup.battery.name)?;
    passages.truncate(setup.options.limit());
    let sequence = |(index, passage): (usize, &String)| {
        let prompt = passage.rsplit_once(' ').map_or("", |(prompt, _)| prompt.trim_end());
        let (prompt, whole) = (tokenizer.encode(prompt)?, tokenizer.encode(passage)?);
        let answer = whole.get(prompt.len()..).unwrap_or_default();
        let mut tokens: Vec<_> = tokenizer.bos.iter().chain(&prompt).chain(answer).copied().collect();
        tokens.drain(..tokens.len().saturating_sub(context + 1));
        if answer.is_empty() || answer.len() >= tokens.len() {
            return Err(Error::input(format!(
                "task {} of {name} does not split into a prompt and an answer",
                index + 1
            ))
            .hint("remove it from the battery, or raise --context"));
        }
        Ok(Sequence { scored_from: tokens.len() - answer.len(), tokens })
    };
    let sequences: Vec<_> = passages.par_iter().enumerate().map(sequence).collect::<Result<_>>()?;
    let protocol =
        Protocol::new(setup.battery.id, ["lambada/1", crate::runtime::VERSION, "greedy"], context, sequences.len());
    Ok(Box::new(LambadaRun { runner, sequences, protocol, done: HashMap::new(), workshop: setup.workshop }))
}

impl Evaluation for LambadaRun {
    fn protocol(&self) -> &Protocol {
        &self.protocol
    }

    fn run(&mut self, tasks: Option<&[usize]>) -> Result<Measure> {
        let (decoders, places) =
            ([&self.runner.decoder], tasks.map_or_else(|| (0..self.sequences.len()).collect(), <[_]>::to_vec));
        let new: Vec<_> = places.iter().copied().filter(|place| !self.done.contains_key(place)).collect();
        let sequences: Vec<_> = new.iter().map(|&place| self.sequences[place].clone()).collect();
        let (task, mut new) =
            (self.workshop.task("Scoring the tasks", logits::steps(&decoders, &sequences) as usize), new.into_iter());
        logits::predictions(&decoders, &sequences, &task, |answer| {
            let result = (answer.iter().all(|token| token.is_greedy), answer.iter().map(|token| token.nll).sum());
            self.done.extend(new.next().map(|place| (place, result)));
        })?;
        let results = || places.iter().map(|place| self.done[place]);
        let answer_nll = results().map(|(_, nll)| nll).sum::<f64>() / places.len() as f64;
        Ok(Measure::Tasks(Tasks {
            outcomes: results().map(|(passed, _)| passed).collect(),
            answer_nll: Some(answer_nll),
            ..Tasks::default()
        }))
    }
}
