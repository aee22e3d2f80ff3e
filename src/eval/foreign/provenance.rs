//! Works out which model an old result came from, by MERNIK's three keys: score, time and family.

use std::path::Path;
use std::time::{Duration, SystemTime};

use regex::Regex;

use super::{Results, mernik};
use crate::record::{Aspect, Measure};

/// A run's completions were written within this long of its start.
const LONGEST_RUN: Duration = Duration::from_hours(6);

/// The first GGUF file that a log names.
pub fn model_path(log: &str) -> Option<String> {
    Regex::new(r#"[^\s'"=]+\.gguf"#).expect("a valid pattern").find(log).map(|found| found.as_str().into())
}

/// What a saved log says of one run.
pub struct LoggedRun {
    started: SystemTime,
    model_path: String,
    pass_rate: f64,
}

/// A run is a time and a model, then its `pass@1`. Times are local.
pub fn logged_runs(log: &str) -> Vec<LoggedRun> {
    let score =
        Regex::new(r#"pass@1['"]?\s*[:=]?\s*(?:np\.float64\()?([0-9]*\.?[0-9]+)(%?)"#).expect("a valid pattern");
    let (time, mut start) = (Regex::new(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d").expect("a valid pattern"), 0);
    let run = |found: regex::Captures| {
        let before = &log[std::mem::replace(&mut start, found.get_match().end())..found.get_match().start()];
        let started = jiff::tz::TimeZone::system().to_timestamp(time.find(before)?.as_str().parse().ok()?).ok()?;
        let pass_rate = found[1].parse::<f64>().ok()? / if found[2].is_empty() { 1.0 } else { 100.0 };
        Some(LoggedRun { started: started.try_into().ok()?, model_path: model_path(before)?, pass_rate })
    };
    score.captures_iter(log).filter_map(run).collect()
}

/// What the user called the run: `mimo_5100` for `humaneval_mimo_5100.jsonl_results.jsonl`.
pub fn tag(path: &Path) -> String {
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    mernik::stem(path).unwrap_or(&name).trim_start_matches("humaneval_").into()
}

/// The model of the one logged run that fits the result's score and time, and whether its family fits too.
pub fn reconstruct<'a>(results: &Results, path: &Path, runs: &'a [LoggedRun]) -> Option<(&'a str, bool)> {
    let Measure::Tasks(tasks) = &results.measure else { return None };
    let outcomes = tasks.flags(Aspect::Pass)?;
    let completions =
        mernik::stem(path).map(|stem| path.with_file_name(format!("{stem}.jsonl"))).filter(|file| file.exists());
    let written = completions.as_deref().unwrap_or(path).metadata().ok()?.modified().ok()?;
    let fits = |run: &&LoggedRun| {
        (run.pass_rate * outcomes.len() as f64).round() as usize == outcomes.iter().filter(|&&passed| passed).count()
            && written.duration_since(run.started).is_ok_and(|taken| taken <= LONGEST_RUN)
    };
    let [only] = runs.iter().filter(fits).collect::<Vec<_>>()[..] else { return None };
    let family: String = tag(path).to_lowercase().chars().take_while(|c| c.is_alphabetic()).collect();
    let is_of_family = |run: &LoggedRun| run.model_path.to_lowercase().contains(&family);
    // A word that is in no model's path names no family, and so says nothing.
    Some((&only.model_path, is_of_family(only) || !runs.iter().any(is_of_family)))
}
