//! Inspect's logs: one JSON object, or a ZIP archive of them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use super::rows::truth;
use super::{Results, Sample, choose};
use crate::record::hash_json;
use crate::{Error, IoContext, Result, text};

#[derive(Deserialize)]
struct Log {
    status: String,
    eval: Value,
    #[serde(default)]
    plan: Value,
    samples: Option<Vec<Logged>>,
}

#[derive(Deserialize)]
struct Logged {
    id: Value,
    #[serde(default)]
    input: Value,
    #[serde(default)]
    target: Value,
    #[serde(default)]
    output: Value,
    scores: Option<BTreeMap<String, Value>>,
    error: Option<serde::de::IgnoredAny>,
}

fn invalid(name: &str, why: impl std::fmt::Display) -> Error {
    Error::input(format!("{name} is not a whole log of Inspect"))
        .cause(why)
        .hint("finish the run with `inspect eval-retry`; a spreadsheet must be saved as CSV")
}

fn word(value: &Value) -> String {
    value.as_str().map_or(value.to_string(), String::from)
}

pub fn from_json(file: &str, name: &str, metric: Option<&str>) -> Result<Results> {
    results(text::python_json(file).map_err(|error| invalid(name, error))?, name, metric)
}

pub fn from_archive(path: &Path, metric: Option<&str>) -> Result<Results> {
    let (name, file) = (path.display().to_string(), std::fs::File::open(path).cannot("read", path)?);
    let mut archive = zip::ZipArchive::new(std::io::BufReader::new(file)).map_err(|error| invalid(&name, error))?;
    let (mut header, mut samples) = (None, BTreeMap::new());
    for index in 0..archive.len() {
        let (entry, mut text) = (archive.by_index(index).map_err(|error| invalid(&name, error))?, String::new());
        let part = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let unreadable = |error: &dyn std::fmt::Display| invalid(&name, format!("{part}: {error}"));
        if part == "header.json" || part.starts_with("samples/") && part.ends_with(".json") {
            entry.take(text::MAX_TEXT_BYTES).read_to_string(&mut text).map_err(|error| unreadable(&error))?;
            match part.as_str() {
                "header.json" => header = Some(text::python_json(&text).map_err(|error| unreadable(&error))?),
                _ => _ = samples.insert(part.clone(), text::python_json(&text).map_err(|error| unreadable(&error))?),
            }
        }
    }
    let header: Log = header.ok_or_else(|| invalid(&name, "it has no header.json"))?;
    results(Log { samples: Some(samples.into_values().collect()), ..header }, &name, metric)
}

fn results(Log { status, eval, plan, samples }: Log, name: &str, metric: Option<&str>) -> Result<Results> {
    let logged = samples.unwrap_or_default();
    if let Some(sample) = logged.iter().find(|sample| sample.error.is_some()) {
        return Err(invalid(
            name,
            format!("sample {} ended in an error, which is not a wrong answer", word(&sample.id)),
        ));
    }
    if status != "success" {
        return Err(invalid(name, format!("its status is {status}")));
    }
    let outcome = |sample: &Logged, scorer: &str| truth(&word(&sample.scores.as_ref()?.get(scorer)?["value"]));
    let scorers: BTreeSet<_> =
        logged.iter().flat_map(|sample| sample.scores.iter().flatten()).map(|(scorer, _)| scorer.as_str()).collect();
    let binary: Vec<_> =
        scorers.into_iter().filter(|scorer| logged.iter().all(|sample| outcome(sample, scorer).is_some())).collect();
    let scorer = choose(&binary, metric, name)?;
    let sample = |sample: &Logged| {
        let choice = &sample.output["choices"][0];
        // Messages carry ids that change from run to run.
        let input = sample.input.as_array().map_or(sample.input.clone(), |turns| {
            turns.iter().map(|turn| json!([turn["role"], turn["content"]])).collect()
        });
        Sample {
            task: word(&sample.id),
            content: hash_json(&(input, &sample.target)).to_hex()[..16].into(),
            passed: outcome(sample, scorer) == Some(true),
            empty: choice["message"]["content"].as_str().map(|content| content.trim().is_empty()),
            truncated: choice["stop_reason"].as_str().map(|reason| matches!(reason, "max_tokens" | "model_length")),
            strict: None,
        }
    };
    let mut generation = json!([plan["config"], eval["model_generate_config"]]);
    // These change how fast the answers come, and not what they are.
    for config in generation.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
        config.retain(|key, _| !matches!(key.as_str(), "max_connections" | "max_retries" | "timeout" | "seed"));
    }
    let settings = hash_json(&json!([eval["task_version"], eval["task_args"], plan["steps"], generation]));
    let conditions = format!(
        "Inspect {}, {}, settings {}",
        word(&eval["packages"]["inspect_ai"]),
        word(&eval["task"]),
        &settings.to_hex()[..12]
    );
    let results = Results::of_samples(&format!("Inspect {scorer}"), logged.iter().map(sample).collect(), name)?;
    Ok(Results { conditions: Some(conditions), served_path: eval["model"].as_str().map(String::from), ..results })
}
