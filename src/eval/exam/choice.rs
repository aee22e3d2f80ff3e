//! Multiple choice by recognition: the likeliest of the options' letters, as the very first token.

use serde::{Deserialize, Serialize};

use super::{Exam, QUESTION, canonical, tasks};
use crate::Result;
use crate::eval::{Battery, File};
use crate::random::Stream;
use crate::runtime::client::{Question, Reply};
use crate::table::{Form, Row};
use crate::workshop::Workshop;

const ANSWER: &[&str] = &["answer", "label", "target", "correct"];
const MOST_CHOICES: usize = 26;
/// With a task's id, this orders GPQA's options.
const SHUFFLE_SEED: u64 = 7;

#[derive(Serialize, Deserialize)]
struct Task {
    id: String,
    question: String,
    choices: Vec<String>,
    answer: char,
}

fn letters() -> impl Iterator<Item = char> {
    'A'..='Z'
}

fn choices_of(row: &Row) -> Result<Vec<String>> {
    let text = |value: serde_json::Value| value.as_str().map_or(value.to_string(), |text| text.trim().into());
    if let Some(listed) = row.json::<Vec<serde_json::Value>>(&["choices", "options"])? {
        return Ok(listed.into_iter().map(text).collect());
    }
    let column =
        |letter: char| row.filled(&[&letter.to_string(), &format!("option_{letter}"), &format!("choice_{letter}")]);
    let cells = ('a'..='p').map(column).collect::<Result<Vec<_>>>()?;
    let choices: Vec<_> = cells.iter().map_while(|cell| Some(cell.as_ref()?.trim().to_owned())).collect();
    if choices.len() < cells.iter().flatten().count() {
        Err(row.invalid("an option before its last is blank"))
    } else {
        Ok(choices)
    }
}

pub fn prepare(file: &File) -> Result<String> {
    let hint = r#"write lines like {"question": "...", "choices": ["...", "..."], "answer": "B"}, or the columns question, A, B, ..., answer"#;
    // A file may count its options from 0 or from 1, which only the whole file can show.
    let form = Form { columns: &[QUESTION, ANSWER], hint };
    let rows = crate::table::read(file.text, file.name, form)?;
    let numbers = rows
        .iter()
        .map(|row| row.text(ANSWER).map(|answer| answer.trim().parse::<usize>().ok()))
        .collect::<Result<Vec<_>>>()?;
    let all_choices = rows.iter().map(choices_of).collect::<Result<Vec<_>>>()?;
    let are_texts = rows
        .iter()
        .zip(&all_choices)
        .all(|(row, choices)| row.text(ANSWER).is_ok_and(|answer| choices.contains(&answer.trim().into())));
    let reaches_end = numbers.iter().zip(&all_choices).any(|(number, choices)| *number == Some(choices.len()));
    let first = if numbers.contains(&Some(0)) { Some(0) } else { reaches_end.then_some(1) };
    canonical(file, form, |row, id| {
        let (choices, stated) = (choices_of(row)?, row.text(ANSWER)?.trim().to_owned());
        if !(2..=MOST_CHOICES).contains(&choices.len()) {
            return Err(row.invalid(format!("it has {} options, not 2 to {MOST_CHOICES}", choices.len())));
        }
        let by_text = choices.iter().position(|choice| *choice == stated);
        let by_letter =
            letters().position(|letter| stated.trim_matches(['(', ')', '.']).eq_ignore_ascii_case(&letter.to_string()));
        let place = match stated.parse::<usize>() {
            _ if are_texts => by_text,
            Ok(number) if numbers.iter().all(Option::is_some) => number.checked_sub(
                first.ok_or_else(|| row.invalid("the answers could count from 0 or from 1; write them as letters"))?,
            ),
            _ => by_letter.filter(|&place| place < choices.len()).or(by_text),
        };
        let answer = place.filter(|&place| place < choices.len()).and_then(|place| letters().nth(place));
        let answer = answer.ok_or_else(|| row.invalid(format!("its answer, {stated}, is none of its options")))?;
        Ok(Task { id, question: row.text(QUESTION)?.trim().into(), choices, answer })
    })
}

pub fn prepare_gpqa(file: &File) -> Result<String> {
    const CORRECT: &[&str] = &["correct_answer", "correct"];
    let hint = "give one of GPQA's CSV files, with the columns Question, Correct Answer and Incorrect Answer 1 to 3";
    canonical(file, Form { columns: &[QUESTION, CORRECT], hint }, |row, id| {
        let numbered = || (1..=3).map(|number| row.text(&[&format!("incorrect_answer_{number}")])).collect();
        let wrong: Vec<String> = row.json(&["wrong"])?.map_or_else(numbered, Ok)?;
        let mut options: Vec<_> =
            [row.text(CORRECT)?].into_iter().chain(wrong).take(MOST_CHOICES).enumerate().collect();
        Stream::new(SHUFFLE_SEED, &id).shuffle(&mut options);
        let (answer, _) = letters().zip(&options).find(|(_, (place, _))| *place == 0).expect("one is correct");
        Ok(Task {
            id,
            question: row.text(QUESTION)?.trim().into(),
            choices: options.iter().map(|(_, text)| text.trim().into()).collect(),
            answer,
        })
    })
}

struct Choices(Vec<Task>);

pub fn open(battery: &Battery) -> Result<Box<dyn Exam>> {
    Ok(Box::new(Choices(tasks(battery)?)))
}

impl Exam for Choices {
    fn scorer(&self) -> String {
        "choice/1".into()
    }

    fn question(&self, task: usize, _: bool) -> Question {
        let Task { question, choices, .. } = &self.0[task];
        let options: String = letters().zip(choices).map(|(letter, choice)| format!("{letter}) {choice}\n")).collect();
        Question::FirstToken { prompt: format!("{question}\n{options}Reply with the letter alone.\nAnswer:") }
    }

    /// Empty if no letter is among the likeliest tokens. A tie goes to the earlier letter.
    fn completion(&self, task: usize, _: &Question, reply: &Reply) -> String {
        let offered: Vec<_> = letters().take(self.0[task].choices.len()).map(String::from).collect();
        let found = reply
            .likeliest
            .iter()
            .map(|(token, likelihood)| (token.trim(), likelihood))
            .filter(|(token, _)| offered.iter().any(|letter| letter == token));
        found.max_by(|a, b| a.1.total_cmp(b.1).then(b.0.cmp(a.0))).map_or(String::new(), |(letter, _)| letter.into())
    }

    fn judge(&self, completions: &[(usize, &str)], _: &Workshop) -> Result<Vec<bool>> {
        Ok(completions.iter().map(|&(task, letter)| letter.trim() == self.0[task].answer.to_string()).collect())
    }
}
