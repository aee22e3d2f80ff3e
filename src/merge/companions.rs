//! The files beside a merged checkpoint's weights: tokenizer, chat template and generation settings.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use super::input::Input;
use super::recipe::ModelRef;
use super::vocabulary::{Vocabulary, tokens_of};
use crate::format::{Files, MemoryBlob};
use crate::runtime::Tokenizer;
use crate::{Error, Result, text};

const GENERATION_FILE: &str = "generation_config.json";
const TEMPLATE_FILE: &str = "chat_template.jinja";
const DONOR_FILES: [&str; 4] =
    [GENERATION_FILE, "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];
const TOKENIZER_FILES: [&str; 11] = [
    Tokenizer::FILE,
    Tokenizer::CONFIG_FILE,
    "tokenizer.model",
    "spiece.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    TEMPLATE_FILE,
    "chat_template.json",
];

const TEMPLATES: [(&str, &str); 5] = [
    ("alpaca", include_str!("templates/alpaca.jinja")),
    ("chatml", include_str!("templates/chatml.jinja")),
    ("exaone", include_str!("templates/exaone.jinja")),
    ("llama3", include_str!("templates/llama3.jinja")),
    ("mistral", include_str!("templates/mistral.jinja")),
];

fn put_json(files: &mut Files, path: &str, json: &Value) {
    files.entries.insert(path.into(), MemoryBlob::json(path, json));
}

/// Copies the tokenizer's files from `speaker` and the rest from `donor`.
pub fn copy(files: &mut Files, donor: &Input, speaker: &Input) {
    let of_tokenizer = |path: &str| TOKENIZER_FILES.contains(&path) || path.starts_with("additional_chat_templates/");
    let from_speaker = speaker.model.files.entries.iter().filter(|(path, _)| of_tokenizer(path));
    let from_donor = donor.model.files.entries.iter().filter(|(path, _)| DONOR_FILES.contains(&path.as_str()));
    files.entries.extend(from_speaker.chain(from_donor).map(|(path, blob)| (path.clone(), blob.clone())));
}

/// Adds the vocabulary's new tokens to the copied tokenizer, and drops those without a row.
pub fn extend_tokenizer(files: &mut Files, vocabulary: &Vocabulary, inputs: &BTreeMap<ModelRef, Input>) -> Result<()> {
    let json_of = |input: &Input| {
        Tokenizer::checkpoint_json(&input.model).map(|text| serde_json::from_str::<Value>(&text).unwrap_or_default())
    };
    let mut tokenizer = json_of(&inputs[&vocabulary.source])?;
    let added_in = |tokenizer: &Value| tokenizer["added_tokens"].as_array().cloned().unwrap_or_default();
    let mut added = added_in(&tokenizer);
    let before = added.len();
    added.retain(|token| token["id"].as_u64().is_some_and(|id| id < vocabulary.own as u64));
    if added.len() == before && vocabulary.own == vocabulary.tokens.len() {
        return Ok(());
    }
    // A token keeps the flags that it has in the model it comes from.
    let mut flags = HashMap::new();
    for input in inputs.values().rev() {
        let tokens = added_in(&json_of(input).unwrap_or_default());
        flags.extend(tokens.into_iter().filter_map(|token| Some((token["content"].as_str()?.to_owned(), token))));
    }
    for (id, token) in
        vocabulary.tokens.iter().enumerate().skip(vocabulary.own).filter_map(|(id, token)| Some((id, token.as_ref()?)))
    {
        let plain = json!({ "content": token, "single_word": false, "lstrip": false, "rstrip": false, "normalized": true, "special": false });
        let mut entry = flags.remove(token).unwrap_or(plain);
        entry["id"] = id.into();
        added.push(entry);
    }

    if let Some(mut config) = files.json(Tokenizer::CONFIG_FILE)? {
        let by_id = |token: &Value| {
            let mut fields = token.as_object().cloned().unwrap_or_default();
            (fields.remove("id").unwrap_or_default().to_string(), Value::Object(fields))
        };
        config["added_tokens_decoder"] = added.iter().map(by_id).collect();
        put_json(files, Tokenizer::CONFIG_FILE, &config);
    }
    files.entries.remove("added_tokens.json");
    tokenizer["added_tokens"] = added.into();
    put_json(files, Tokenizer::FILE, &tokenizer);
    Ok(())
}

/// Rewrites the token ids in the donor's settings for the output's vocabulary. One that has no token there is cleared.
pub fn translate_ids(files: &mut Files, config: &mut Value, donor: &Input, vocabulary: &Vocabulary) -> Result<()> {
    let old = tokens_of(donor)?;
    let translate = |id: &Value| -> Option<Value> {
        let token = old.get(id.as_u64()? as usize).filter(|token| token.is_some())?;
        vocabulary.tokens.iter().position(|known| known == token).map(Value::from)
    };
    let translate_all = |settings: &mut Value| {
        for (_, ids) in settings.as_object_mut().into_iter().flatten().filter(|(key, _)| key.ends_with("_token_id")) {
            *ids = ids
                .as_array()
                .map_or_else(|| translate(ids).unwrap_or_default(), |ids| ids.iter().filter_map(translate).collect());
        }
    };
    translate_all(config);
    config.get_mut("text_config").map(translate_all);
    if let Some(mut generation) = files.json(GENERATION_FILE)? {
        translate_all(&mut generation);
        put_json(files, GENERATION_FILE, &generation);
    }
    Ok(())
}

/// The template that a recipe's `chat_template` stands for. `auto` finds none if no input has one.
pub fn chat_template<'a>(setting: &str, inputs: impl Iterator<Item = &'a Input>) -> Result<Option<String>> {
    if setting == "auto" {
        let all =
            inputs.map(|input| Ok(input.model.chat_templates()?.remove("default"))).collect::<Result<Vec<_>>>()?;
        let found = || all.iter().flatten();
        return Ok(found()
            .rev()
            .max_by_key(|template| found().filter(|other| other.trim() == template.trim()).count())
            .cloned());
    }
    match TEMPLATES.iter().find(|(name, _)| name.eq_ignore_ascii_case(setting)) {
        Some((_, template)) => Ok(Some((*template).into())),
        None if setting.contains('{') && setting.len() >= 20 => Ok(Some(setting.into())),
        None => Err(Error::input(format!(
            "chat_template is {setting:?}, which is neither a known name nor a Jinja template"
        ))
        .hint(text::suggest(setting, TEMPLATES.iter().map(|(name, _)| *name).chain(["auto"])))),
    }
}

/// Sets the template in both places where loaders look.
pub fn set_chat_template(files: &mut Files, template: &str) -> Result<()> {
    if let Some(mut config) = files.json(Tokenizer::CONFIG_FILE)? {
        config["chat_template"] = template.into();
        put_json(files, Tokenizer::CONFIG_FILE, &config);
    }
    files.entries.remove("chat_template.json");
    files.entries.insert(TEMPLATE_FILE.into(), MemoryBlob::shared(TEMPLATE_FILE, template));
    Ok(())
}
