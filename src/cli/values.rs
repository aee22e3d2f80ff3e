//! Parsers for option values.

type Parsed<T> = Result<T, String>;

fn positive(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
}

/// A bare number is in MiB.
pub fn size(text: &str) -> Parsed<u64> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let units: [(&str, u64); 10] = [
        ("", 1 << 20),
        ("B", 1),
        ("kB", 1000),
        ("MB", 1_000_000),
        ("GB", 1_000_000_000),
        ("TB", 1_000_000_000_000),
        ("KiB", 1 << 10),
        ("MiB", 1 << 20),
        ("GiB", 1 << 30),
        ("TiB", 1 << 40),
    ];
    let factor =
        units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim())).map(|&(_, factor)| factor as f64);
    let bytes = positive(number).zip(factor).map(|(number, factor)| (number * factor) as u64);
    bytes.filter(|&bytes| bytes > 0).ok_or("write a size in MiB, or with a unit, as in 6800, 6.5GiB or 5GB".into())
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
