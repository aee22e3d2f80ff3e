//! Reads the per-task results of other harnesses.

mod evalplus;
mod inspect;
mod lm_eval;
mod mernik;
pub mod provenance;
mod rows;

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;

use super::Answer;
use crate::record::{Aspect, Flags, Measure, Sha256, Tasks};
use crate::runtime::llama;
use crate::{Error, IoContext, Result, text};

/// The sampling of a file that does not state it. Such runs pool, as draws do.
pub const UNSTATED: &str = "not stated";

/// What one harness found for one sample.
#[derive(Default)]
struct Sample {
    task: String,
    /// A hash of the task's content, where the file has one.
    content: String,
    passed: bool,
    strict: Option<bool>,
    empty: Option<bool>,
    truncated: Option<bool>,
}

pub struct Results {
    /// The harness, with its metric.
    pub scorer: String,
    /// What the file states of how the model was run. `None` is unknown, and so equal to nothing.
    pub conditions: Option<String>,
    pub sampling: String,
    /// Each task's id and the hash of its content, in the order of the measure.
    pub tasks: Vec<(String, String)>,
    pub measure: Measure,
    /// What the file says was served.
    pub served_path: Option<String>,
    pub served_hash: Option<Sha256>,
}

pub enum Found {
    Results(Box<Results>),
    /// Completions that nothing has judged yet.
    Answers(Vec<Answer>),
}

/// Orders `task/2` before `task/10`.
fn natural_key(id: &str) -> (&str, usize, &str) {
    let (stem, number) = id.split_at(id.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    (stem, number.len(), number)
}

impl Results {
    fn new(scorer: &str, tasks: Vec<(String, String)>, measure: Measure) -> Self {
        Self {
            scorer: scorer.into(),
            conditions: None,
            sampling: UNSTATED.into(),
            tasks,
            measure,
            served_path: None,
            served_hash: None,
        }
    }

    /// Rows may come in any order, and a repeated task is another sample of it.
    fn of_samples(scorer: &str, mut samples: Vec<Sample>, name: &str) -> Result<Self> {
        if samples.is_empty() {
            return Err(Error::input(format!("{name} holds no scored task"))
                .hint("a total alone cannot be duelled; give the file of per-task results"));
        }
        samples.sort_by(|a, b| (natural_key(&a.task), a.passed).cmp(&(natural_key(&b.task), b.passed)));
        let by_task = || samples.chunk_by(|a, b| a.task == b.task);
        let flags = |of: fn(&Sample) -> Option<bool>| samples.iter().map(of).collect::<Option<Flags>>();
        let tasks = Tasks {
            outcomes: samples.iter().map(|sample| sample.passed).collect(),
            strict: flags(|sample| sample.strict),
            empty: flags(|sample| sample.empty),
            truncated: flags(|sample| sample.truncated),
            ..Tasks::default()
        };
        let measure = Measure::Tasks(tasks.with_samples(by_task().map(|task| task.len() as u32).collect()));
        Ok(Self::new(scorer, by_task().map(|task| (task[0].task.clone(), task[0].content.clone())).collect(), measure))
    }

    /// Puts the tasks in the order of these ids. `false` unless they are the same ids.
    pub fn follow(&mut self, ids: &[String]) -> bool {
        let (Measure::Tasks(tasks), mut start) = (&mut self.measure, 0) else { return false };
        let sizes = tasks.counts(Aspect::Pass).unwrap_or_default().into_iter().map(|[_, size]| size as usize);
        let ranges: HashMap<_, _> = self
            .tasks
            .iter()
            .zip(sizes)
            .map(|((id, _), size)| {
                (
                    id,
                    start..{
                        start += size;
                        start
                    },
                )
            })
            .collect();
        let Some(ranges) = ids
            .iter()
            .map(|id| ranges.get(id).cloned())
            .collect::<Option<Vec<_>>>()
            .filter(|found| found.len() == ranges.len())
        else {
            return false;
        };
        for flags in [Some(&mut tasks.outcomes), tasks.strict.as_mut(), tasks.empty.as_mut(), tasks.truncated.as_mut()]
            .into_iter()
            .flatten()
        {
            *flags = ranges.iter().flat_map(|range| &flags.0[range.clone()]).copied().collect();
        }
        *tasks = std::mem::take(tasks).with_samples(ranges.iter().map(|range| range.len() as u32).collect());
        true
    }
}

/// The one of `offered` that is meant. `wanted` is the user's `--metric`.
fn choose<'a>(offered: &[&'a str], wanted: Option<&str>, name: &str) -> Result<&'a str> {
    let fits = |one: &&&str| wanted.is_none_or(|wanted| **one == wanted || one.split(',').any(|part| part == wanted));
    match offered.iter().filter(fits).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        _ if offered.is_empty() => Err(Error::input(format!("{name} has no score that is only ever 0 or 1"))
            .hint("only passes and fails can be duelled")),
        _ => Err(Error::input(format!("{name} does not have just one such score"))
            .hint(format!("give --metric, one of: {}", offered.join("  ")))),
    }
}

/// `metric` chooses among several scores of one task.
pub fn read(path: &Path, metric: Option<&str>) -> Result<Found> {
    let (name, mut start) = (path.display().to_string(), Vec::new());
    std::fs::File::open(path)
        .and_then(|file| std::io::Read::read_to_end(&mut std::io::Read::take(file, 2), &mut start))
        .cannot("read", path)?;
    if start == b"PK" {
        return inspect::from_archive(path, metric).map(Box::new).map(Found::Results);
    }
    #[derive(Default, Deserialize)]
    struct Shape {
        eval: Option<serde::de::IgnoredAny>,
        status: Option<String>,
        results: Option<serde::de::IgnoredAny>,
    }
    let file = text::read(path)?;
    let mut results = match text::python_json(&file).unwrap_or_default() {
        Shape { eval: Some(_), status: Some(_), .. } => inspect::from_json(&file, &name, metric)?,
        Shape { eval: Some(_), .. } => evalplus::read(&file, &name)?,
        Shape { results: Some(_), .. } => {
            return Err(Error::input(format!("{name} holds totals, which cannot be duelled"))
                .hint("run lm-evaluation-harness with --log_samples, and give a samples_*.jsonl file"));
        }
        _ if !file.trim_start().starts_with(['{', '['])
            && (file.contains("Final estimate") || file.contains("KL divergence statistics")) =>
        {
            from_log(&file, &name)?
        }
        _ => match rows::read(&file, path, metric)? {
            Found::Results(results) => *results,
            answers => return Ok(answers),
        },
    };
    mernik::add_sidecar(&mut results, path)?;
    Ok(Found::Results(Box::new(results)))
}

fn from_log(log: &str, name: &str) -> Result<Results> {
    let signals = llama::log::signals(log).ok_or_else(|| {
        Error::input(format!("{name} is not the log of one whole run of llama-perplexity"))
            .hint("save both its output and its errors, one run to a file")
    })?;
    let results = Results::new("llama-perplexity", Vec::new(), Measure::Text(signals));
    Ok(Results { sampling: "none".into(), served_path: provenance::model_path(log), ..results })
}
