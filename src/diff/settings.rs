//! Changes to a model's configuration and tokenizer.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;
use serde_json::Value;

use super::Diff;
use crate::Result;
use crate::format::{Description, Model};
use crate::record::hash_json;
use crate::runtime::Tokenizer;

/// Longer lists are compared by their hash.
const LISTED_ITEMS: usize = 128;

#[derive(Debug, Serialize)]
pub struct SettingChange {
    pub key: String,
    /// Null where the key is absent.
    pub a: Value,
    pub b: Value,
}

#[derive(Debug, Default, Serialize)]
pub struct TokenChanges {
    pub added: Vec<String>,
    pub removed: Vec<String>,
    /// Tokens that both have, under different ids.
    pub moved: Vec<String>,
}

type Flat = BTreeMap<String, Value>;

fn flatten(key: String, value: Value, flat: &mut Flat) {
    match value {
        Value::Object(fields) => {
            let joined = |field: &str| {
                if key.is_empty() || key.ends_with(' ') { format!("{key}{field}") } else { format!("{key}.{field}") }
            };
            fields.into_iter().for_each(|(field, value)| flatten(joined(&field), value, flat));
        }
        Value::Array(items) if items.len() > LISTED_ITEMS => {
            flat.insert(key, format!("{} items, hash {}", items.len(), &hash_json(&items).to_hex()[..8]).into());
        }
        Value::Null => {}
        value => _ = flat.insert(key, value),
    }
}

/// The model's settings, and its tokenizer's apart from the tokens themselves.
fn settings(model: &Model) -> Result<[Flat; 2]> {
    let (mut config, mut tokenizer) = (Flat::new(), Flat::new());
    for (name, template) in model.chat_templates()? {
        tokenizer.insert(
            if name == "default" { "chat_template".into() } else { format!("chat_template.{name}") },
            template.into(),
        );
    }
    match &model.description {
        Description::Gguf(metadata) => {
            for (key, value) in metadata.0.iter().filter(|(key, _)| !key.starts_with("tokenizer.chat_template")) {
                flatten(
                    key.clone(),
                    value.to_json(),
                    if key.starts_with("tokenizer.") { &mut tokenizer } else { &mut config },
                );
            }
        }
        Description::Config(own) => {
            flatten(String::new(), own.clone(), &mut config);
            flatten(
                "generation_config.json: ".into(),
                model.files.json("generation_config.json")?.unwrap_or_default(),
                &mut config,
            );
            for file in [Tokenizer::FILE, Tokenizer::CONFIG_FILE] {
                let Some(mut json) = model.files.json(file)? else { continue };
                for listed_elsewhere in ["/chat_template", "/added_tokens_decoder", "/model/vocab"] {
                    json.pointer_mut(listed_elsewhere).map(Value::take);
                }
                // Merges mean the same whether saved as pairs or as strings.
                for merge in json.pointer_mut("/model/merges").and_then(Value::as_array_mut).into_iter().flatten() {
                    if let (Some(left), Some(right)) = (merge[0].as_str(), merge[1].as_str()) {
                        *merge = format!("{left} {right}").into();
                    }
                }
                flatten(format!("{file}: "), json, &mut tokenizer);
            }
        }
    }
    Ok([config, tokenizer])
}

fn changes(a: &Flat, b: &Flat) -> Vec<SettingChange> {
    let change = |key: &String| {
        let [a, b] = [a, b].map(|flat| flat.get(key).cloned().unwrap_or_default());
        (a != b).then(|| SettingChange { key: key.clone(), a, b })
    };
    a.keys().chain(b.keys()).collect::<BTreeSet<_>>().into_iter().filter_map(change).collect()
}

pub fn compare(a: &Model, b: &Model, diff: &mut Diff) -> Result<()> {
    // The two formats have no keys in common, so listing them all would say nothing.
    if a.is_gguf() == b.is_gguf() {
        let ([config_a, tokenizer_a], [config_b, tokenizer_b]) = (settings(a)?, settings(b)?);
        (diff.config, diff.tokenizer) = (changes(&config_a, &config_b), changes(&tokenizer_a, &tokenizer_b));
    }
    // A tokenizer that does not load has no tokens to list, and shows up as a changed file.
    if let (Ok(ours), Ok(theirs)) = rayon::join(|| Tokenizer::tokens_of(a), || Tokenizer::tokens_of(b)) {
        let ids = |tokens: &'_ [(u32, String)]| {
            tokens.iter().map(|(id, token)| (token.clone(), *id)).collect::<HashMap<_, _>>()
        };
        let (in_a, in_b) = (ids(&ours), ids(&theirs));
        diff.tokens.removed =
            ours.into_iter().map(|(_, token)| token).filter(|token| !in_b.contains_key(token)).collect();
        for (_, token) in theirs {
            match in_a.get(&token) {
                None => diff.tokens.added.push(token),
                Some(id) if *id != in_b[&token] => diff.tokens.moved.push(token),
                Some(_) => {}
            }
        }
    }
    Ok(())
}
