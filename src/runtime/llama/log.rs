//! Reads the results in llama-perplexity's output.

use regex::Regex;

use crate::record::Signals;

/// Each chunk's own mean, from the means so far.
fn own_means(running: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut before = 0.0;
    (1..).zip(running).map(|(count, mean)| -std::mem::replace(&mut before, mean * f64::from(count)) + before).collect()
}

/// `None` unless the run ended, with finite figures for every chunk.
pub fn signals(log: &str) -> Option<Signals> {
    let numbers = |pattern: &str, group: usize| -> Vec<f64> {
        let pattern = Regex::new(pattern).expect("a valid pattern");
        pattern.captures_iter(log).map(|found| found[group].parse().unwrap_or(f64::NAN)).collect()
    };
    const ROW: &str = r"(?m)\b\d+ +(\S+) ± +\S+ +\S+ ± +\S+ +(\S+) ± +\S+ +\S+ ± +\S+ %";
    let (ppl, kld) = match numbers(r"Mean +KLD: +(\S+)", 1)[..] {
        // The summary has one more digit than the last row.
        [mean] => (numbers(ROW, 1), Some([numbers(ROW, 2).split_last()?.1, &[mean]].concat())),
        [] if log.matches("Final estimate").count() == 1 => (numbers(r"\[\d+\]([^,\s]+),", 1), None),
        _ => return None,
    };
    let signals =
        Signals { nll: own_means(ppl.into_iter().map(f64::ln)), kld: kld.map(|kld| own_means(kld.into_iter())) };
    let is_finite = signals.nll.iter().chain(signals.kld.iter().flatten()).all(|value| value.is_finite());
    (is_finite && !signals.nll.is_empty()).then_some(signals)
}
