//! Reads rows from JSON lines, a JSON list, or a CSV file as a spreadsheet saves it.

use std::sync::Arc;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::{Error, Result, text};

/// A header is looked for in this many rows, which leaves room for a title and notes above it.
const MAX_TITLE_ROWS: usize = 50;

/// What a file should be, for finding its header and for messages.
#[derive(Clone, Copy)]
pub struct Form {
    /// A CSV header has one name from each of these lists.
    pub columns: &'static [&'static [&'static str]],
    pub hint: &'static str,
}

pub struct Row {
    place: String,
    file: Arc<str>,
    hint: &'static str,
    /// As JSON text, so that numbers of any size survive.
    cells: Vec<(String, Box<RawValue>)>,
}

/// `Task ID` and `task-id` are both `task_id`.
fn key_of(name: &str) -> String {
    name.to_lowercase()
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join("_")
}

impl Row {
    pub fn invalid(&self, why: impl std::fmt::Display) -> Error {
        Error::input(format!("{} of {} cannot be used", self.place, self.file)).cause(why).hint(self.hint)
    }

    /// The cell under the first of these names that the row has. Null is no cell.
    pub fn raw(&self, names: &[&str]) -> Result<Option<&RawValue>> {
        for name in names {
            match self.cells.iter().filter(|(key, cell)| key == name && cell.get() != "null").collect::<Vec<_>>()[..] {
                [] => {}
                [(_, cell)] => return Ok(Some(cell)),
                _ => return Err(self.invalid(format!("it has more than one `{name}`"))),
            }
        }
        Ok(None)
    }

    /// A string, or a number or truth value as it is written.
    pub fn optional(&self, names: &[&str]) -> Result<Option<String>> {
        match self.raw(names)?.map(RawValue::get) {
            Some(cell) if cell.starts_with(['[', '{']) => {
                Err(self.invalid(format!("its `{}` is not one value", names[0])))
            }
            Some(cell) if cell.starts_with('"') => serde_json::from_str(cell).map_err(|error| self.invalid(error)),
            cell => Ok(cell.map(String::from)),
        }
    }

    /// Like [`Row::optional`], but a blank cell is none.
    pub fn filled(&self, names: &[&str]) -> Result<Option<String>> {
        Ok(self.optional(names)?.filter(|cell| !cell.trim().is_empty()))
    }

    pub fn text(&self, names: &[&str]) -> Result<String> {
        self.filled(names)?.ok_or_else(|| self.invalid(format!("it has no `{}`", names[0])))
    }

    /// A JSON value, which a CSV file holds as text.
    pub fn json<T: serde::de::DeserializeOwned>(&self, names: &[&str]) -> Result<Option<T>> {
        let Some(cell) = self.raw(names)?.map(RawValue::get) else { return Ok(None) };
        let inner = serde_json::from_str::<String>(cell).ok();
        serde_json::from_str(inner.as_deref().unwrap_or(cell))
            .map_err(|error| self.invalid(format!("its `{}`: {error}", names[0])))
    }
}

/// An object's entries in order, with any that repeat.
struct Cells(Vec<(String, Box<RawValue>)>);

impl<'de> serde::Deserialize<'de> for Cells {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Cells {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some((key, cell)) = map.next_entry::<String, _>()? {
            self.0.push((key_of(&key), cell));
        }
        Ok(self)
    }
}

/// Rows with their places, or the place of a fault and its cause.
type Parsed = std::result::Result<Vec<(String, Cells)>, (String, String)>;

fn from_json(file: &str) -> Parsed {
    let (file, mut rows) = (text::quote_python_floats(file), Vec::new());
    let fault = |error: serde_json::Error| (format!("line {}", error.line()), error.to_string());
    if file.trim_start().starts_with('[') {
        return Ok((1..)
            .map(|number| format!("entry {number}"))
            .zip(serde_json::from_str::<Vec<_>>(&file).map_err(fault)?)
            .collect());
    }
    let (mut values, mut line, mut counted) = (serde_json::Deserializer::from_str(&file).into_iter(), 1, 0);
    while let Some(cells) = values.next() {
        let cells = cells.map_err(fault)?;
        line += file[counted..values.byte_offset()].matches('\n').count();
        counted = values.byte_offset();
        rows.push((format!("line {line}"), cells));
    }
    Ok(rows)
}

fn from_csv(file: &str, form: Form) -> Parsed {
    let records = |separator: u8| {
        csv::ReaderBuilder::new()
            .delimiter(separator)
            .has_headers(false)
            .flexible(true)
            .from_reader(file.as_bytes())
            .into_records()
            .flatten()
    };
    let keys = |record: &csv::StringRecord| record.iter().map(key_of).collect::<Vec<_>>();
    let is_header =
        |keys: &[String]| form.columns.iter().all(|names| keys.iter().any(|key| names.contains(&key.as_str())));
    let header_with = |separator| {
        Some((separator, records(separator).take(MAX_TITLE_ROWS).position(|record| is_header(&keys(&record)))?))
    };
    let Some((separator, skipped)) = b",;\t|".iter().copied().find_map(header_with) else {
        let names: Vec<_> = form.columns.iter().map(|names| names[0]).collect();
        return Err(("line 1".into(), format!("it is not JSON, and no header names the columns {}", names.join(", "))));
    };
    let (mut records, mut rows) = (records(separator).skip(skipped), Vec::new());
    let header = keys(&records.next().expect("it was found"));
    for record in records.filter(|record| record.iter().any(|cell| !cell.trim().is_empty()) && keys(record) != header) {
        let place = format!("line {}", record.position().map_or(0, csv::Position::line));
        if record.iter().skip(header.len()).any(|cell| !cell.trim().is_empty()) {
            return Err((
                place,
                format!(
                    "it has more cells than the header; put quotes round any that holds {:?}",
                    char::from(separator)
                ),
            ));
        }
        let cells = record.iter().map(|cell| serde_json::value::to_raw_value(cell).expect("a string is JSON"));
        rows.push((place, Cells(header.iter().cloned().zip(cells).collect())));
    }
    Ok(rows)
}

/// There is at least one row. `name` is for messages.
pub fn read(file: &str, name: &str, form: Form) -> Result<Vec<Row>> {
    let (shared, start) = (Arc::<str>::from(name), file.trim_start());
    let row = |(place, Cells(cells))| Row { place, file: shared.clone(), hint: form.hint, cells };
    let parsed = if start.is_empty() || start.starts_with(['{', '[']) { from_json(file) } else { from_csv(file, form) };
    match parsed.map_err(|(place, why)| row((place, Cells(Vec::new()))).invalid(why))? {
        rows if rows.is_empty() => Err(Error::input(format!("{name} is empty")).hint(form.hint)),
        rows => Ok(rows.into_iter().map(row).collect()),
    }
}
