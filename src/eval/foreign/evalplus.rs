//! EvalPlus's `eval_results.json`, in its layouts before and after version 0.2.1.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::{Results, Sample};
use crate::{Error, Result, text};

#[derive(Deserialize)]
struct File {
    /// Of the dataset.
    #[serde(default)]
    hash: String,
    eval: BTreeMap<String, Box<RawValue>>,
}

#[derive(Deserialize)]
struct Newer {
    base_status: String,
    plus_status: Option<String>,
}

#[derive(Deserialize)]
struct Older {
    base: Vec<(String, IgnoredAny)>,
    #[serde(default)]
    plus: Vec<(String, IgnoredAny)>,
}

pub fn read(file: &str, name: &str) -> Result<Results> {
    let invalid = |why: String| {
        Error::input(format!("{name} is not a result file of EvalPlus"))
            .cause(why)
            .hint("give the file as EvalPlus wrote it")
    };
    let (File { hash, eval }, mut samples) =
        (text::python_json(file).map_err(|error| invalid(error.to_string()))?, Vec::new());
    for (task, entry) in eval {
        let from_older = |Older { base, plus }| {
            let mut plus = plus.into_iter().map(|(status, _)| status);
            base.into_iter().map(|(base_status, _)| Newer { base_status, plus_status: plus.next() }).collect()
        };
        let runs = if entry.get().starts_with('[') {
            serde_json::from_str(entry.get())
        } else {
            serde_json::from_str(entry.get()).map(from_older)
        };
        let is_pass = |status: &str| match status {
            "pass" | "success" => Ok(true),
            "fail" | "failed" | "timeout" | "timed out" => Ok(false),
            other => Err(invalid(format!("{task} has the status {other:?}"))),
        };
        let runs: Vec<Newer> = runs.map_err(|error| invalid(format!("{task}: {error}")))?;
        for run in runs {
            let passed = is_pass(&run.base_status)?;
            let strict = run.plus_status.as_deref().map(is_pass).transpose()?.map(|plus| plus && passed);
            samples.push(Sample { task: task.clone(), content: hash.clone(), passed, strict, ..Sample::default() });
        }
    }
    Results::of_samples("EvalPlus", samples, name)
}
