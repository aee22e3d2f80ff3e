//! Free answers, compared with the expected one as text, as a number, or by a pattern.

use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

use super::{Exam, QUESTION, canonical, tasks};
use crate::eval::{Battery, File};
use crate::runtime::client::{Question, Reply};
use crate::table::{self, Form};
use crate::workshop::Workshop;
use crate::{Error, Result};

const ANSWER: &[&str] = &["answer", "target", "expected", "output"];
/// GSM8K puts this between the working and the result.
const FINAL_MARK: &str = "####";

/// How LaTeX and typographers write the parts of a number.
const SPELLINGS: [(&str, &str); 6] =
    [("{,}", ","), ("\\!", ""), ("\\,", ""), ("\\$", "$"), ("\u{2212}", "-"), ("**", "")];

static FRACTION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(\B-|)(?:\\[dt]?frac\{)?([0-9.]+)(?:/|\}\{)([0-9]+)").expect("a valid pattern"));
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?:\B-\$?)?(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+\b|[0-9]+|\B\.[0-9]+)(?:\.[0-9]+)?")
        .expect("a valid pattern")
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    /// The same words, whatever their case, the spaces between them or a final full stop
    Exact,
    /// The reply's final number has the same value
    Numeric,
    /// The answer is a regular expression that is found in the reply
    Pattern,
}

#[derive(Serialize, Deserialize)]
struct Task {
    id: String,
    question: String,
    answer: String,
    rule: Rule,
}

fn value_of(number: &str) -> Option<f64> {
    number.replace([',', '$'], "").parse().ok()
}

fn expected_number(answer: &str) -> Option<f64> {
    let stated = answer.rsplit(FINAL_MARK).next()?.trim().trim_start_matches('$');
    NUMBER.find(stated).filter(|found| found.len() == stated.len()).and_then(|found| value_of(found.as_str()))
}

/// What the last `\boxed{` encloses.
fn boxed(reply: &str) -> Option<&str> {
    let ((_, rest), mut depth) = (reply.rsplit_once("\\boxed{")?, 1);
    let closes = |letter: char| {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        depth == 0
    };
    rest.split(closes).next()
}

/// The last number or fraction in the box, or else after a mark that has nothing more on its line,
/// or else in the whole reply.
fn final_number(reply: &str) -> Option<f64> {
    let reply = SPELLINGS.iter().fold(reply.to_owned(), |reply, (fancy, plain)| reply.replace(fancy, plain));
    let marked = reply
        .rsplit_once(FINAL_MARK)
        .and_then(|(_, rest)| rest.lines().next())
        .filter(|line| expected_number(line).is_some());
    let part = boxed(&reply).filter(|inner| NUMBER.is_match(inner)).or(marked).unwrap_or(&reply);
    let last = NUMBER.find_iter(part).last()?;
    match FRACTION.captures_iter(part).last().filter(|found| found.get_match().end() >= last.end()) {
        Some(found) => Some(value_of(&[&found[1], &found[2]].concat())? / value_of(&found[3])?),
        None => value_of(last.as_str()),
    }
}

pub fn prepare(file: &File) -> Result<String> {
    let hint = r#"write lines like {"question": "...", "answer": "..."}, or the columns question and answer"#;
    let form = Form { columns: &[QUESTION, ANSWER], hint };
    let answers =
        table::read(file.text, file.name, form)?.iter().map(|row| row.text(ANSWER)).collect::<Result<Vec<_>>>()?;
    let numbers = answers.iter().filter(|answer| expected_number(answer).is_some()).count();
    canonical(file, form, |row, id| {
        let own = row
            .filled(&["rule", "match"])?
            .map(|rule| <Rule as clap::ValueEnum>::from_str(rule.trim(), true))
            .transpose();
        let stated = own.map_err(|_| row.invalid("its rule is not exact, numeric or pattern"))?.or(file.rule);
        let answer = row.text(ANSWER)?.trim().to_owned();
        // Where most answers are numbers, one that is not is likelier a slip than a word.
        let rule = stated.unwrap_or(if 2 * numbers > answers.len() { Rule::Numeric } else { Rule::Exact });
        let answer = match rule {
            Rule::Exact => answer,
            Rule::Pattern => Regex::new(&answer).map(|_| answer).map_err(|error| row.invalid(error))?,
            Rule::Numeric => expected_number(&answer).map(|number| number.to_string()).ok_or_else(|| {
                row.invalid(format!("its answer, {answer}, is not a number like 1234.5"))
                    .hint("correct it, or give --match exact")
            })?,
        };
        Ok(Task { id, question: row.text(QUESTION)?.trim().into(), answer, rule })
    })
}

struct Matches(Vec<Task>);

pub fn open(battery: &Battery) -> Result<Box<dyn Exam>> {
    Ok(Box::new(Matches(tasks(battery)?)))
}

impl Exam for Matches {
    fn scorer(&self) -> String {
        "match/1".into()
    }

    fn question(&self, task: usize, is_raw: bool) -> Question {
        let Task { question, rule, .. } = &self.0[task];
        let request = match rule {
            _ if is_raw => {
                return Question::Continue {
                    prompt: format!("Question: {question}\nAnswer:"),
                    stop: &["\nQuestion:", "\n\n"],
                };
            }
            Rule::Exact => "\n\nReply with the answer alone.",
            Rule::Numeric => "\n\nEnd your reply with the final number.",
            Rule::Pattern => "",
        };
        Question::Chat { system: None, user: format!("{question}{request}") }
    }

    fn completion(&self, _: usize, _: &Question, reply: &Reply) -> String {
        reply.text.trim().into()
    }

    fn judge(&self, completions: &[(usize, &str)], _: &Workshop) -> Result<Vec<bool>> {
        let words = |text: &str| {
            text.trim().trim_end_matches('.').to_lowercase().split_whitespace().collect::<Vec<_>>().join(" ")
        };
        let is_right = |&(task, reply): &(usize, &str)| {
            let Task { answer, rule, id, .. } = &self.0[task];
            Ok(match rule {
                Rule::Exact => words(reply) == words(answer),
                Rule::Numeric => {
                    final_number(reply).zip(value_of(answer)).is_some_and(|(a, b)| (a - b).abs() <= 1e-12 * b.abs())
                }
                Rule::Pattern => Regex::new(answer)
                    .map_err(|error| Error::input(format!("task {id} has no valid pattern")).cause(error))?
                    .is_match(reply),
            })
        };
        completions.iter().map(is_right).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_final_number_is_read_as_people_write_it() {
        let cases = [
            ("so 3 + 4 = 7.", 7.0),
            ("It costs $1,234.50 in all", 1234.5),
            ("10-4", 4.0),
            ("a loss of -$5", -5.0),
            ("#### 18\nThat took 3 steps", 18.0),
            ("#### Step one\nWe get 12", 12.0),
            (r"\boxed{-2} after 9 tries", -2.0),
            ("#### Step 1: eggs\n#### 2. Total\nSo **18**", 18.0),
            (r"\boxed{\$70,\!000} or \boxed{70{,}000 \text{ eggs}} in 2 days", 70_000.0),
            ("It is \u{2212}5", -5.0),
            (r"\boxed{-\frac{1}{2}}", -0.5),
            ("so 3/4", 0.75),
            ("6/2 = 3", 3.0),
            ("about .5", 0.5),
            ("pick 1,2,3", 3.0),
        ];
        cases.into_iter().for_each(|(reply, value)| assert_eq!(final_number(reply), Some(value), "{reply}"));
        assert_eq!(["1,5", "0,125", "2 apples", "x #### 1,000"].map(expected_number), [None, None, None, Some(1000.0)]);
    }
}
