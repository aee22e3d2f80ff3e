//! HumanEval (Chen et al., 2021) and HumanEval+ (Liu et al., 2023): complete a Python function.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Exam, canonical, tasks};
use crate::Result;
use crate::eval::sandbox::Sandbox;
use crate::eval::{Battery, File};
use crate::runtime::client::{Question, Reply};
use crate::table::{Form, Row};
use crate::workshop::Workshop;

const SYSTEM: &str =
    "Complete the Python function. Reply with the whole function in one fenced Python code block, and nothing else.";
/// Where a base model has left the function's body. OpenAI's servers take four.
const STOP: &[&str] = &["\nclass ", "\ndef ", "\nif ", "\nprint"];

/// `judge.py` reads these fields too.
#[derive(Serialize, Deserialize)]
struct Task {
    id: String,
    prompt: String,
    entry_point: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    test: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    plus: Option<Plus>,
}

#[derive(Serialize, Deserialize)]
struct Plus {
    canonical_solution: String,
    atol: f64,
    /// Lists of arguments, kept as text because some integers are wider than 64 bits.
    base_input: Box<RawValue>,
    plus_input: Box<RawValue>,
}

fn form(hint: &'static str) -> Form {
    Form { columns: &[&["prompt"], &["entry_point"]], hint }
}

fn untested(row: &Row, id: String) -> Result<Task> {
    Ok(Task {
        id,
        prompt: row.text(&["prompt"])?,
        entry_point: row.text(&["entry_point"])?.trim().into(),
        test: None,
        plus: None,
    })
}

pub fn prepare(file: &File) -> Result<String> {
    let hint = "give HumanEval.jsonl.gz, or lines with task_id, prompt, entry_point and test";
    canonical(file, form(hint), |row, id| Ok(Task { test: Some(row.text(&["test"])?), ..untested(row, id)? }))
}

pub fn prepare_plus(file: &File) -> Result<String> {
    canonical(file, form("give EvalPlus's HumanEvalPlus.jsonl.gz"), |row, id| {
        let inputs = |name: &str| row.json(&[name])?.ok_or_else(|| row.invalid(format!("it has no `{name}`")));
        let plus = Plus {
            canonical_solution: row.text(&["canonical_solution"])?,
            atol: row.json(&["atol"])?.unwrap_or(0.0),
            base_input: inputs("base_input")?,
            plus_input: inputs("plus_input")?,
        };
        Ok(Task { plus: Some(plus), ..untested(row, id)? })
    })
}

struct Programs {
    kind: &'static str,
    tasks: Vec<Task>,
    sandbox: Sandbox,
}

/// Refuses now, before anything is generated, if the programs could not be run safely.
pub fn open(battery: &Battery) -> Result<Box<dyn Exam>> {
    Ok(Box::new(Programs { kind: battery.kind.name, tasks: tasks(battery)?, sandbox: Sandbox::find()? }))
}

/// The first Python block, or else the first block, or else everything. Its indentation is kept.
fn fenced(reply: &str) -> &str {
    let opening = ["```python", "```py", "```Python", "```"].iter().find_map(|fence| reply.find(fence));
    let Some(start) = opening else { return reply.trim_start_matches('\n').trim_end() };
    let code = reply[start..].split_once('\n').map_or("", |(_, code)| code);
    code.split("```").next().unwrap_or(code).trim_start_matches('\n').trim_end()
}

impl Exam for Programs {
    fn scorer(&self) -> String {
        format!("{}/1, {}", self.kind, self.sandbox.python)
    }

    fn question(&self, task: usize, is_raw: bool) -> Question {
        let prompt = &self.tasks[task].prompt;
        match is_raw {
            // Many tokenizers join a line break to the indent after it, so a final one says "no indent follows".
            true => Question::Continue { prompt: prompt.trim_end().into(), stop: STOP },
            false => Question::Chat { system: Some(SYSTEM), user: prompt.clone() },
        }
    }

    fn completion(&self, task: usize, question: &Question, reply: &Reply) -> String {
        match question {
            Question::Continue { prompt, .. } => {
                reply.text.strip_prefix(&self.tasks[task].prompt[prompt.len()..]).unwrap_or(&reply.text)
            }
            _ => fenced(&reply.text),
        }
        .into()
    }

    fn judge(&self, completions: &[(usize, &str)], workshop: &Workshop) -> Result<Vec<bool>> {
        let job = |at: usize| {
            serde_json::to_string(&(&self.tasks[completions[at].0], completions[at].1)).expect("a task is JSON")
        };
        let tasks = &self.tasks;
        self.sandbox.judge(completions.len(), &job, &|at| tasks[completions[at].0].id.clone(), workshop)
    }
}
