//! The text that a model is calibrated on when the user gives none.
//!
//! A language model wrote the documents for this purpose, so no benchmark's text is among them.

use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};

use crate::Result;
use crate::format::{Description, Model};
use crate::runtime::vocabulary;

const PLAIN: [&str; 4] = [
    include_str!("corpus/prose.txt"),
    include_str!("corpus/code.txt"),
    include_str!("corpus/fiction.txt"),
    include_str!("corpus/mathematics.txt"),
];
const CHATS: &str = include_str!("corpus/chat.txt");
/// A template comes from a stranger's file, so it gets a bounded number of steps.
const TEMPLATE_FUEL: u64 = 1_000_000;

fn documents(file: &str) -> impl Iterator<Item = &str> {
    file.split("\n%%\n").map(str::trim)
}

fn turns(chat: &str) -> Vec<(&str, String)> {
    let mut turns: Vec<(&str, String)> = Vec::new();
    for line in chat.split_inclusive('\n') {
        match (line.trim_end(), turns.last_mut()) {
            (role @ ("@user" | "@assistant"), _) => turns.push((&role[1..], String::new())),
            (_, last) => last.into_iter().for_each(|(_, content)| *content += line),
        }
    }
    turns
}

/// Renders as transformers does.
fn render(template: &str, mut variables: Value, chat: &str) -> std::result::Result<String, minijinja::Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(TEMPLATE_FUEL));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // The date is fixed, so that the text is.
    jinja.add_function("strftime_now", |_: String| "1 January 2025");
    jinja.add_function("raise_exception", |why: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, why))
    });
    variables["messages"] =
        turns(chat).iter().map(|(role, content)| json!({ "role": role, "content": content.trim_end() })).collect();
    jinja.render_str(template, Serde(variables))
}

/// Every stretch of it holds all kinds, in proportion. Also gives a warning if the chat template failed.
pub fn text(model: &Model) -> Result<(String, Option<String>)> {
    let mut variables = json!({ "add_generation_prompt": false, "bos_token": "", "eos_token": "" });
    for role in ["bos", "eos"] {
        if let Description::Gguf(metadata) = &model.description
            && let Some(id) = metadata.get(&format!("tokenizer.ggml.{role}_token_id")).and_then(|id| id.as_integer())
        {
            variables[format!("{role}_token")] = metadata
                .items(vocabulary::TOKENS)
                .get(id as usize)
                .and_then(|token| token.as_text())
                .unwrap_or_default()
                .into();
        }
    }
    let (template, mut warning) = (model.chat_templates()?.remove("default"), None);
    let mut chat = |chat: &str| {
        let rendered = template.as_ref().map(|template| render(template, variables.clone(), chat)).transpose();
        let rendered = rendered.unwrap_or_else(|error| {
            warning = Some(format!("its chat template cannot be used ({error}), so the chats are plain text"));
            None
        });
        rendered.unwrap_or_else(|| chat.replace("@user\n", "User: ").replace("@assistant\n", "Assistant: "))
    };
    let mut kinds: Vec<Vec<String>> = PLAIN.iter().map(|file| documents(file).map(String::from).collect()).collect();
    kinds.push(documents(CHATS).map(&mut chat).collect());
    let mut placed: Vec<_> = kinds
        .iter()
        .flat_map(|kind| (0..).zip(kind).map(|(at, text)| (f64::from(at) / kind.len() as f64, text.as_str())))
        .collect();
    placed.sort_by(|a, b| a.0.total_cmp(&b.0));
    Ok((placed.into_iter().map(|(_, text)| text).collect::<Vec<_>>().join("\n\n"), warning))
}
