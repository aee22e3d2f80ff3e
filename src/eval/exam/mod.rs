//! The kinds of battery that a server answers: what is asked, and what counts as right.

pub mod choice;
pub mod code;
pub mod matching;

use std::collections::HashSet;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Battery, File};
use crate::runtime::client::{Question, Reply};
use crate::table::{self, Form, Row};
use crate::workshop::Workshop;
use crate::{Error, Result};

/// Tasks are named by their place in the battery.
pub trait Exam: Sync {
    /// Its name in a protocol. It changes whenever a prompt or a verdict could.
    fn scorer(&self) -> String;
    /// `is_raw` means that the model has no chat template.
    fn question(&self, task: usize, is_raw: bool) -> Question;
    /// The part of a reply that is judged.
    fn completion(&self, task: usize, question: &Question, reply: &Reply) -> String;
    fn judge(&self, completions: &[(usize, &str)], workshop: &Workshop) -> Result<Vec<bool>>;
}

const ID: &[&str] = &["task_id", "record_id", "id"];
const QUESTION: &[&str] = &["question", "prompt", "input", "problem", "q"];

/// One line for each row. `task` is given the row's id, which is its number if it has none.
fn canonical<T: Serialize>(file: &File, form: Form, mut task: impl FnMut(&Row, String) -> Result<T>) -> Result<String> {
    let (mut lines, mut seen) = (String::new(), HashSet::new());
    for (row, number) in table::read(file.text, file.name, form)?.iter().zip(1..) {
        let id = row.filled(ID)?.map_or(format!("{number}"), |id| id.trim().into());
        if !seen.insert(id.clone()) {
            return Err(row.invalid(format!("an earlier task has the id {id} too")));
        }
        // Line breaks inside strings are escaped, so any that remain are only white space.
        lines += &serde_json::to_string(&task(row, id)?).expect("a task is JSON").replace('\n', " ");
        lines.push('\n');
    }
    Ok(lines)
}

fn tasks<T: DeserializeOwned>(battery: &Battery) -> Result<Vec<T>> {
    battery.content.lines().map(serde_json::from_str).collect::<std::result::Result<_, _>>().map_err(|error| {
        Error::input(format!("{} is not in the form of its kind", battery.name))
            .cause(error)
            .hint("add it again with `scruple battery add`")
    })
}
