//! Files with a row for each sample: human-eval's, and a plain table of task and outcome.

use std::path::Path;

use super::{Found, Results, Sample, lm_eval};
use crate::Result;
use crate::eval::Answer;
use crate::table::{self, Form, Row};

const TASK: &[&str] = &["task_id", "task", "id", "question_id", "item", "problem", "name"];
const OUTCOME: &[&str] = &["passed", "outcome", "pass", "correct", "success", "score", "result"];
const FORM: Form = Form {
    columns: &[TASK, OUTCOME],
    hint: "give a per-task file of human-eval, EvalPlus, lm-evaluation-harness or Inspect, or the columns task and outcome",
};

/// A pass or a fail, as people and programs write them.
pub fn truth(word: &str) -> Option<bool> {
    let word = word.trim().to_lowercase();
    let number = word.replace(',', ".").parse::<f64>().ok().filter(|number| [0.0, 1.0].contains(number));
    match word.as_str() {
        "true" | "yes" | "y" | "pass" | "passed" | "correct" | "c" | "ok" | "success" | "100%" => Some(true),
        "false" | "no" | "n" | "fail" | "failed" | "incorrect" | "wrong" | "i" | "timed out" | "0%" => Some(false),
        _ => number.map(|number| number == 1.0),
    }
}

fn flag(row: &Row, names: &[&str]) -> Result<Option<bool>> {
    let read = |word: String| {
        truth(&word).ok_or_else(|| {
            row.invalid(format!("{word:?} is neither a pass nor a fail"))
                .hint("write 1 or 0; a task that could not be run must be run again")
        })
    };
    row.filled(names)?.map(read).transpose()
}

pub fn read(file: &str, path: &Path, metric: Option<&str>) -> Result<Found> {
    let name = path.display().to_string();
    let rows = table::read(file, &name, FORM)?;
    let has = |column: &str| rows[0].raw(&[column]).map(|cell| cell.is_some());
    if has("doc_id")? {
        return lm_eval::read(&rows, path, metric).map(Box::new).map(Found::Results);
    }
    if rows[0].raw(OUTCOME)?.is_none() && (has("completion")? || has("solution")?) {
        let answer = |row: &Row| {
            let completion =
                row.optional(&["solution", "completion"])?.ok_or_else(|| row.invalid("it has no `completion`"))?;
            Ok(Answer {
                task_id: row.text(TASK)?.trim().into(),
                completion,
                sample: 0,
                reply: None,
                finish_reason: row.filled(&["finish_reason"])?,
                tokens: None,
            })
        };
        return rows.iter().map(answer).collect::<Result<_>>().map(Found::Answers);
    }
    let sample = |row: &Row| {
        Ok(Sample {
            task: row.text(TASK)?.trim().into(),
            passed: flag(row, OUTCOME)?.ok_or_else(|| row.invalid("it has no outcome"))?,
            strict: flag(row, &["strict"])?,
            empty: row
                .optional(&["completion"])?
                .map(|completion| completion.trim().is_empty())
                .or(flag(row, &["empty"])?),
            ..Sample::default()
        })
    };
    let scorer = if has("completion")? && has("result")? { "human-eval" } else { "a table of outcomes" };
    Results::of_samples(scorer, rows.iter().map(sample).collect::<Result<_>>()?, &name)
        .map(Box::new)
        .map(Found::Results)
}
