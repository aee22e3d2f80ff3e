//! Keeps other people's text as text in Markdown, CSV, XML and Mermaid.

use super::printable;

pub fn markdown(text: &str) -> String {
    let escaped = |c: char| match c {
        '<' => "&lt;".into(),
        '&' => "&amp;".into(),
        // An @ would notify someone.
        '@' => "&#64;\u{200b}".into(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '#' | '$' | '!' => format!("\\{c}"),
        c => c.to_string(),
    };
    printable(text).chars().map(escaped).collect()
}

/// A fenced block that nothing inside can end.
pub fn fenced(language: &str, text: &str) -> String {
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
    format!("{fence}{language}\n{}\n{fence}\n", text.trim_end())
}

pub fn markdown_table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let titles = headings.iter().map(|heading| heading.trim_start_matches('>').to_owned()).collect();
    let rule =
        headings.iter().map(|heading| if heading.starts_with('>') { "---:" } else { "---" }.to_owned()).collect();
    let rows = rows.into_iter().map(|row| row.iter().map(|cell| markdown(cell)).collect());
    [titles, rule].into_iter().chain(rows).map(line).collect()
}

/// A spreadsheet would run a cell that starts like a formula.
pub fn csv_cell(text: &str) -> String {
    let text = printable(text);
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    if text.contains([',', '"', ';']) {
        format!("\"{guard}{}\"", text.replace('"', "\"\""))
    } else {
        format!("{guard}{text}")
    }
}

pub fn xml(text: &str) -> String {
    printable(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace(['\u{fffe}', '\u{ffff}'], "?")
}

pub fn mermaid_label(text: &str) -> String {
    let escaped = |c: char| {
        if c.is_alphanumeric() || " ./,:_-".contains(c) { c.to_string() } else { format!("#{};", u32::from(c)) }
    };
    printable(text).chars().map(escaped).collect()
}
