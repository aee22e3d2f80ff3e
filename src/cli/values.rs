//! Parsers for option values.

pub use crate::text::parse_size as size;

type Parsed<T> = Result<T, String>;

fn positive(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
}

/// A bare 30 could be either 30% or thirty times, so it is refused.
pub fn fraction(text: &str) -> Parsed<f64> {
    let parsed = match text.strip_suffix('%') {
        Some(percent) => positive(percent).map(|percent| percent / 100.0),
        None => positive(text).filter(|&fraction| fraction <= 1.0),
    };
    parsed.ok_or("write a percentage such as 30%, or a fraction from 0 to 1".into())
}

/// A percentage, or a fraction that may be above one.
pub fn share(text: &str) -> Parsed<f64> {
    fraction(text).or_else(|error| positive(text).ok_or(error))
}

pub fn points(text: &str) -> Parsed<f64> {
    positive(text.trim_end_matches('%'))
        .filter(|&points| points > 0.0 && points <= 100.0)
        .ok_or("write percentage points above 0, such as 2.5".into())
}

pub fn seconds(text: &str) -> Parsed<std::time::Duration> {
    positive(text)
        .filter(|seconds| (1e-3..=1e7).contains(seconds))
        .map(std::time::Duration::from_secs_f64)
        .ok_or("write a number of seconds, from 0.001 to 10000000".into())
}

pub fn message(text: &str) -> Parsed<String> {
    if text.trim().is_empty() { Err("the message is empty".into()) } else { Ok(text.into()) }
}

pub fn donor(text: &str) -> Parsed<(String, String)> {
    let parts = text
        .split_once('=')
        .filter(|(letter, _)| !letter.is_empty() && letter.chars().all(|c| c.is_ascii_alphanumeric()));
    parts
        .map(|(letter, reference)| (letter.to_lowercase(), reference.into()))
        .ok_or("write a letter and a reference, as in b=coder.gguf".into())
}
