//! The `.meta.json` that MERNIK's runner writes beside its results.

use std::path::Path;

use serde_json::Value;

use super::Results;
use crate::record::{Sha256, to_json};
use crate::{Error, Result, text};

/// What the files of one run start with.
pub fn stem(path: &Path) -> Option<&str> {
    let name = path.file_name()?.to_str()?;
    [".jsonl_results.jsonl", "_eval_results.json", ".eval_results.json"]
        .iter()
        .find_map(|suffix| name.strip_suffix(suffix))
}

pub fn add_sidecar(results: &mut Results, path: &Path) -> Result<()> {
    let names =
        stem(path).into_iter().flat_map(|stem| [format!("{stem}.meta.json"), format!("{stem}.jsonl.meta.json")]);
    let Some(file) = names.map(|name| path.with_file_name(name)).find(|file| file.is_file()) else { return Ok(()) };
    let invalid = |why: String| {
        Error::input(format!("{} does not describe {}", file.display(), path.display()))
            .cause(why)
            .hint("correct it, or move it away")
    };
    let sidecar: Value = text::python_json(&text::read(&file)?).map_err(|error| invalid(error.to_string()))?;
    if sidecar["n_tasks"].as_u64().is_some_and(|tasks| tasks != results.tasks.len() as u64) {
        return Err(invalid(format!(
            "it counts {} tasks, and the results have {}",
            sidecar["n_tasks"],
            results.tasks.len()
        )));
    }
    if let Some(fields) = to_json(&sidecar["sample"]).as_object() {
        let stated: String = fields
            .iter()
            .map(|(name, value)| {
                format!(", {name} {}", value.as_f64().map_or(value.to_string(), |number| number.to_string()))
            })
            .collect();
        let is_greedy = sidecar["sample"]["temperature"].as_f64().is_some_and(|temperature| temperature <= 0.0);
        (results.sampling, results.conditions) =
            (format!("{}{stated}", if is_greedy { "greedy" } else { "draw" }), Some("MERNIK's runner".into()));
    }
    results.served_path = sidecar["serve_model"].as_str().map(String::from);
    results.served_hash = sidecar["serve_sha256"].as_str().and_then(Sha256::parse);
    Ok(())
}
