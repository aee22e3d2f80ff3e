//! Lines and aligned tables of plain text.

/// Names come from other people's files, so control characters must not reach the terminal.
pub fn printable(text: &str) -> String {
    let is_hidden = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_hidden(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

#[derive(Default)]
pub struct Page {
    pub text: String,
}

impl Page {
    pub fn line(&mut self, line: impl AsRef<str>) {
        self.text += printable(line.as_ref()).trim_end();
        self.text.push('\n');
    }

    /// An empty line, unless this is the top.
    pub fn gap(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    /// A heading that starts with `>` aligns its column to the right. Empty headings are left out.
    pub fn table<const N: usize>(
        &mut self,
        indent: usize,
        headings: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        let titles = headings.map(|heading| heading.trim_start_matches('>').to_owned());
        let has_titles = titles.iter().any(|title| !title.is_empty());
        let rows: Vec<_> =
            has_titles.then_some(titles).into_iter().chain(rows).map(|row| row.map(|cell| printable(&cell))).collect();
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(200);
        let widths: [usize; N] = std::array::from_fn(width);
        for row in &rows {
            let cell = |column: usize| match (&row[column], widths[column]) {
                (text, width) if headings[column].starts_with('>') => format!("{text:>width$}"),
                (text, width) => format!("{text:<width$}"),
            };
            let cells: Vec<_> = (0..N).filter(|&column| widths[column] > 0).map(cell).collect();
            self.line(" ".repeat(indent) + &cells.join("  "));
        }
    }
}

pub fn size(bytes: u64) -> String {
    let unit = (bytes.max(1).ilog2() / 10).min(4) as usize;
    let value = bytes as f64 / 1024_f64.powi(unit as i32);
    let decimals = if unit == 0 {
        0
    } else if value < 10.0 {
        2
    } else {
        1
    };
    format!("{value:.decimals$} {}", ["B", "KiB", "MiB", "GiB", "TiB"][unit])
}

/// About four significant digits.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        magnitude if (1e-4..1e6).contains(&magnitude) => {
            format!("{value:.*}", (3.0 - magnitude.log10().floor()).max(0.0) as usize)
        }
        magnitude if magnitude.is_finite() => format!("{value:.2e}"),
        _ => "-".into(),
    }
}

pub fn percent(part: f64, whole: f64) -> String {
    format!("{:.1}%", 100.0 * part / whole)
}

/// The name that a value has in JSON, with spaces for underscores.
pub fn word(value: &impl serde::Serialize) -> String {
    crate::record::variant_name(value).replace('_', " ")
}
