//! lm-evaluation-harness's `samples_*.jsonl`, with the `results_*.json` beside it.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use serde_json::{Value, json};

use super::rows::truth;
use super::{Results, Sample, choose};
use crate::record::hash_json;
use crate::table::Row;
use crate::{Error, Result, text};

/// What older files call their scores, since they do not list them.
const USUAL_METRICS: [&str; 3] = ["acc", "acc_norm", "exact_match"];

fn filter_of(row: &Row) -> Result<String> {
    Ok(row.filled(&["filter"])?.unwrap_or("none".into()))
}

fn outcome(row: &Row, metric: &str) -> Option<bool> {
    let key = metric.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "_");
    truth(&row.filled(&[&key]).ok()??)
}

/// The task's name, and the run's summary if that lies beside the samples.
fn summary(path: &Path) -> Option<(String, Value)> {
    let (task, time) =
        path.file_name()?.to_str()?.strip_prefix("samples_")?.strip_suffix(".jsonl")?.rsplit_once('_')?;
    Some((
        task.into(),
        text::python_json(&text::read(&path.with_file_name(format!("results_{time}.json"))).ok()?).ok()?,
    ))
}

pub fn read(rows: &[Row], path: &Path, wanted: Option<&str>) -> Result<Results> {
    let (name, filters) = (path.display().to_string(), rows.iter().map(filter_of).collect::<Result<BTreeSet<_>>>()?);
    let metrics: Vec<String> = rows[0].json(&["metrics"])?.unwrap_or(USUAL_METRICS.map(String::from).into());
    let binary = metrics.iter().filter(|metric| rows.iter().all(|row| outcome(row, metric).is_some()));
    let offered: Vec<_> =
        binary.flat_map(|metric| filters.iter().map(move |filter| format!("{metric},{filter}"))).collect();
    let chosen = choose(&offered.iter().map(String::as_str).collect::<Vec<_>>(), wanted, &name)?;
    let (metric, filter) = chosen.split_once(',').expect("it was joined");

    let (mut samples, mut seen) = (Vec::new(), HashSet::new());
    for row in rows.iter().filter(|row| filter_of(row).is_ok_and(|own| own == filter)) {
        let task = row.text(&["doc_id"])?;
        if !seen.insert(task.clone()) {
            return Err(Error::input(format!("{name} has document {task} twice, and does not name their filters"))
                .hint("run a newer lm-evaluation-harness"));
        }
        let hashes = ["doc_hash", "prompt_hash", "target_hash"]
            .map(|hash| row.filled(&[hash]))
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        let content = hash_json(&hashes).to_hex()[..16].into();
        samples.push(Sample { task, content, passed: outcome(row, metric) == Some(true), ..Sample::default() });
    }
    let mut results = Results::of_samples(&format!("lm-evaluation-harness {chosen}"), samples, &name)?;
    if let Some((task, summary)) = summary(path) {
        let (config, run) = (&summary["configs"][&task], &summary["config"]);
        let decoding = json!([
            config["generation_kwargs"],
            config["repeats"],
            run["gen_kwargs"],
            run["model"],
            summary["versions"][&task]
        ]);
        let version = summary["lm_eval_version"].as_str().unwrap_or("of no stated version");
        results.conditions =
            Some(format!("lm-evaluation-harness {version}, {task}, settings {}", &hash_json(&decoding).to_hex()[..12]));
        if config["output_type"].as_str().is_some_and(|kind| kind != "generate_until") {
            results.sampling = "greedy".into();
        }
        results.served_path = summary["model_name"].as_str().map(String::from);
    }
    Ok(results)
}
