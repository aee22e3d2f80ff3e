//! Reading what people type, and wording messages about it.

use std::io::Read;
use std::path::Path;

use crate::{Error, IoContext, Result};

/// The largest recipe, battery or configuration file, after decompression.
pub const MAX_TEXT_BYTES: u64 = 256 << 20;

/// Decodes a text file, dropping its byte-order mark and giving it `\n` line ends.
pub fn decode(bytes: &[u8], name: &str) -> Result<String> {
    refuse_lfs_pointer(bytes, bytes.len() as u64, name)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed || text.contains('\0') {
        return Err(Error::input(format!("{name} is not UTF-8 text")).hint("save it as UTF-8"));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Reads a text file, through gzip if its name ends in `.gz`.
pub fn read(path: &Path) -> Result<String> {
    let name = path.display().to_string();
    let file = std::fs::File::open(path).cannot("read", path)?;
    let mut bytes = Vec::new();
    if has_extension(&name, "gz") {
        flate2::read::MultiGzDecoder::new(file)
            .take(MAX_TEXT_BYTES + 1)
            .read_to_end(&mut bytes)
            .map_err(|error| Error::input(format!("cannot unpack {name}")).cause(error).hint("fetch the file again"))?;
    } else {
        file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes).cannot("read", path)?;
    }
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        return Err(too_large(&name));
    }
    decode(&bytes, &name)
}

/// Python writes `Infinity` and `NaN`, which JSON lacks. They travel as strings that start with this.
pub const PYTHON_MARK: &str = "python float ";

pub fn quote_python_floats(text: &str) -> std::borrow::Cow<'_, str> {
    if !text.contains("NaN") && !text.contains("Infinity") {
        return text.into();
    }
    let string_or_float = regex::Regex::new(r#""(?:[^"\\]|\\.)*"|-?Infinity|NaN"#).expect("a valid pattern");
    string_or_float.replace_all(text, |found: &regex::Captures| match &found[0] {
        string if string.starts_with('"') => string.to_owned(),
        word => format!("\"{PYTHON_MARK}{word}\""),
    })
}

pub fn python_json<T: serde::de::DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&quote_python_floats(text)))
}

/// A bare number is in MiB.
pub fn parse_size(text: &str) -> std::result::Result<u64, String> {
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
    let bytes = number.trim().parse::<f64>().ok().zip(factor).map(|(number, factor)| (number * factor) as u64);
    bytes.filter(|&bytes| bytes > 0).ok_or("write a size in MiB, or with a unit, as in 6800, 6.5GiB or 5GB".into())
}

/// A word as it must be typed in a shell.
pub fn quoted(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./:@=+,".contains(&byte));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// A clone made without git-lfs has these in place of its large files.
pub fn refuse_lfs_pointer(start: &[u8], size: u64, name: &str) -> Result<()> {
    if !start.starts_with(b"version https://git-lfs.github.com/spec/") || size >= 1024 {
        return Ok(());
    }
    Err(Error::input(format!("{name} is a git-lfs pointer, not the file that it points to"))
        .hint("run `git lfs pull` in the repository that it came from, or import the model with hf://"))
}

pub fn too_large(name: &str) -> Error {
    Error::input(format!("{name} is over the limit of {} MiB for text", MAX_TEXT_BYTES >> 20))
        .hint("check that this is the file you meant")
}

pub fn has_extension(name: &str, extension: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, found)| found.eq_ignore_ascii_case(extension))
}

/// The known word that `word` is probably a misspelling of.
pub fn near_miss<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase().replace(['-', ' '], "_");
    let allowed = (word.len() / 3).clamp(usize::from(word.len() > 2), 2);
    known
        .into_iter()
        .map(|candidate| (strsim::damerau_levenshtein(&word, &candidate.to_lowercase()), candidate))
        .filter(|(distance, _)| *distance <= allowed)
        .min()
        .map(|(_, candidate)| candidate)
}

/// A hint for a word that is none of `known`.
pub fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str> + Clone) -> String {
    match near_miss(word, known.clone()) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None => format!("use one of: {}", known.into_iter().collect::<Vec<_>>().join(", ")),
    }
}

/// Lists the first few items and counts the rest.
pub fn some_of<T: AsRef<str>>(items: &[T]) -> String {
    const SHOWN: usize = 3;
    let shown = items.iter().take(SHOWN).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    match items.len().saturating_sub(SHOWN) {
        0 => shown,
        rest => format!("{shown} and {rest} more"),
    }
}

/// `1 tensor`, `2 tensors`.
pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}
