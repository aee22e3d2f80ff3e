//! Reads what llama.cpp's programs print.

use regex::Regex;

use crate::record::Signals;

/// As in `b9222-3c585b3`, from `version: 9222 (3c585b3)` or `version: 0.1.0 (build 9222, commit 3c585b3)`.
pub fn build(log: &str) -> Option<String> {
    let pattern =
        Regex::new(r"(?m)^version: (?:\S+ \(build )?(\d+)(?: \(|, commit )([^)]*)\)").expect("a valid pattern");
    pattern.captures(log).map(|found| format!("b{}-{}", &found[1], &found[2]))
}

/// From the list of devices, which has BLAS libraries too.
pub fn has_gpu(log: &str) -> Option<bool> {
    let (_, devices) = log.split_once("Available devices:")?;
    Some(devices.lines().any(|line| line.ends_with(" MiB free)") && !line.trim_start().starts_with("BLAS:")))
}

/// Each chunk's own mean, from the means so far.
fn own_means(running: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut before = 0.0;
    (1..).zip(running).map(|(count, mean)| -std::mem::replace(&mut before, mean * f64::from(count)) + before).collect()
}

/// llama-perplexity's results: `None` unless the run ended, with finite figures for every chunk.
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
