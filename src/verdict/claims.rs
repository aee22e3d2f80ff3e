//! Finds the scores that a document states, and whether the ledger supports each.

use regex::Regex;
use serde::Serialize;

use super::evidence::Figures;
use super::ledger::{Ledger, Row};

#[derive(Debug, Serialize)]
pub struct Claim {
    pub line: usize,
    pub text: String,
    /// The builds that the line names. If there are none, any build may support it.
    pub builds: Vec<String>,
    pub supported: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Quantity {
    Ppl,
    Kld,
    Percent,
    PassedOf(usize),
}

/// An interval's ends and the count of empties are scores only on a line that says what they are.
fn values(row: &Row, quantity: Quantity, line: &str) -> Vec<f64> {
    let says = |words: &[&str]| words.iter().any(|word| line.to_lowercase().contains(word));
    match (&row.figures, quantity) {
        (Figures::Text { ppl, .. }, Quantity::Ppl) => vec![*ppl],
        (Figures::Text { kld, .. }, Quantity::Kld) => Vec::from_iter(*kld),
        (Figures::Tasks { answer_ppl, .. }, Quantity::Ppl) => Vec::from_iter(*answer_ppl),
        (Figures::Tasks { n, passed, strict, interval, .. }, Quantity::Percent) => [passed]
            .into_iter()
            .chain(strict)
            .map(|count| 100.0 * count.0 / *n as f64)
            .chain(interval.iter().copied().filter(|_| says(&["interval", "% to ", "%-", "–"])))
            .collect(),
        (Figures::Tasks { n, passed, strict, empty, .. }, Quantity::PassedOf(total)) if *n == total => {
            [passed].into_iter().chain(strict).chain(says(&["empt"]).then_some(empty)).map(|count| count.0).collect()
        }
        _ => Vec::new(),
    }
}

/// Whether the line has the build's name as a word of its own.
fn names(line: &str, build: &str) -> bool {
    let short = build.rsplit(['/', ':']).next().unwrap_or(build).trim_end_matches(".gguf").to_lowercase();
    let words = line.split(|c: char| !c.is_alphanumeric() && !"-_.".contains(c));
    words.map(|word| word.trim_matches(['.', '_']).trim_end_matches(".gguf").to_lowercase()).any(|word| word == short)
}

/// A claim is a count such as 141/164, a PPL or KLD in a sentence or under such a heading in a
/// table, or a percentage on a line that names a build.
pub fn check(document: &str, ledger: &Ledger) -> Vec<Claim> {
    let pattern =
        |pattern: &str| Regex::new(&pattern.replace("NUMBER", r"([0-9]+(?:[.,][0-9]+)?)")).expect("a valid pattern");
    let counted = pattern(r"(?:^|[^0-9/.-])NUMBER\s*(?:/|out of|of)\s*([0-9]+(?:,[0-9]{3})*)(?:$|[^0-9/])");
    let labelled = pattern(r"(?i)\b(ppl|perplexity|kld)\b[\s:=*]*(?:of |is |was )?NUMBER");
    let (percent, bare) = (pattern(r"NUMBER\s*%(?: interval)?"), pattern(r"^[\s*`]*NUMBER"));
    let rows: Vec<_> = ledger.protocols.iter().flat_map(|table| table.standings.iter().chain(&table.barred)).collect();
    let all_names: std::collections::BTreeSet<_> = rows.iter().map(|row| &row.name).collect();
    let kind = |label: &str| if label.to_lowercase().contains("kld") { Quantity::Kld } else { Quantity::Ppl };
    let (mut claims, mut headings) = (Vec::new(), Vec::<String>::new());

    for (line, number) in document.lines().zip(1..) {
        let cells = || line.trim().trim_start_matches('|').split('|');
        if !line.contains('|') || headings.is_empty() {
            headings = cells().filter(|_| line.contains('|')).map(str::to_lowercase).collect();
        }
        let mut builds: Vec<_> =
            all_names.iter().filter(|name| names(line, name)).map(|name| name.to_string()).collect();
        // A bare name means the current version, if there is one.
        let is_superseded =
            |name: &String| name.split_once(':').is_some_and(|(_, path)| all_names.iter().any(|other| *other == path));
        builds.retain(|name| !is_superseded(name) || line.contains(name.as_str()));
        let mut stated = Vec::new();
        for found in counted.captures_iter(line) {
            let total = found[2].replace(',', "").parse().unwrap_or(0);
            // "3 of 5" is seldom a score, unless some battery has that size or a build is named beside it.
            if !builds.is_empty() && total >= 20
                || ledger
                    .protocols
                    .iter()
                    .any(|table| table.conditions.items == total && table.conditions.tokens.is_none())
            {
                stated.push((Quantity::PassedOf(total), found[1].to_owned(), format!("{}/{total}", &found[1])));
            }
        }
        stated.extend(
            labelled.captures_iter(line).map(|found| (kind(&found[1]), found[2].to_owned(), found[0].to_owned())),
        );
        let percents =
            percent.captures_iter(line).filter(|found| !builds.is_empty() && !found[0].ends_with("interval"));
        stated.extend(percents.map(|found| (Quantity::Percent, found[1].to_owned(), found[0].to_owned())));
        for (heading, cell) in headings
            .iter()
            .zip(cells())
            .filter(|(heading, _)| ["ppl", "perplexity", "kld"].iter().any(|word| heading.contains(word)))
        {
            stated.extend(
                bare.captures(cell)
                    .map(|found| (kind(heading), found[1].to_owned(), format!("{} {}", heading.trim(), &found[1]))),
            );
        }
        for (quantity, written, text) in stated {
            let is_grouped = matches!(quantity, Quantity::PassedOf(_))
                && written.split_once(',').is_some_and(|(_, rest)| rest.len() == 3);
            let written = written.replace(',', if is_grouped { "" } else { "." });
            let slack = 0.5001
                * 0.1_f64.powi(written.split_once('.').map_or(0, |(_, decimals)| decimals.len().min(300)) as i32);
            let candidates = rows.iter().filter(|row| builds.is_empty() || builds.contains(&row.name));
            let is_it = |value: f64| written.parse().is_ok_and(|claimed: f64| (claimed - value).abs() <= slack);
            claims.push(Claim {
                line: number,
                text,
                supported: candidates.flat_map(|row| values(row, quantity, line)).any(is_it),
                builds: builds.clone(),
            });
        }
    }
    claims
}
