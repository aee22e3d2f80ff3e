//! Writes a checkpoint's byte-level BPE tokenizer and chat templates as GGUF keys.

use serde_json::Value;

use crate::arch::pretokenizer::Pretokenizer;
use crate::format::{Description, Model, gguf};
use crate::runtime::Tokenizer;
use crate::runtime::vocabulary::{self as keys, token_type};
use crate::{Error, Result, text};

/// Roles as transformers and as GGUF name them.
const SPECIAL_TOKENS: [(&str, &str); 4] = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];

pub fn describe(model: &Model, rows: usize, metadata: &mut gguf::Metadata) -> Result<()> {
    let refuse = |why: String| Error::input(format!("cannot convert the tokenizer of {}", model.name())).cause(why);
    let elsewhere = "convert it with llama.cpp's convert_hf_to_gguf.py, then `scruple import` the file with --parent";
    let tokenizer = Tokenizer::open(model)?;
    let json = model.files.json(Tokenizer::FILE)?.unwrap_or_default();
    if json["model"]["type"] != "BPE" && json["model"]["merges"].is_null() || json["model"]["byte_fallback"] == true {
        return Err(refuse("it is not byte-level BPE".into()).hint(elsewhere));
    }
    let rules = Pretokenizer::matching(&json).ok_or_else(|| {
        refuse(format!("llama.cpp has no name that scruple knows for {}", json["pre_tokenizer"])).hint(elsewhere)
    })?;
    let merges: Vec<String> = json["model"]["merges"].as_array().into_iter().flatten().filter_map(merge_text).collect();
    if merges.is_empty() {
        return Err(refuse("it has no merges".into()).hint("fetch tokenizer.json again"));
    }

    let vocabulary = tokenizer.vocabulary();
    let beyond: Vec<_> = vocabulary.iter().filter(|(id, _)| *id as usize >= rows).map(|(_, token)| token).collect();
    if !beyond.is_empty() {
        return Err(refuse(format!(
            "it has {} tokens for {rows} embedding rows: {} have none",
            vocabulary.len(),
            text::some_of(&beyond)
        ))
        .hint("resize the embedding, or remove those tokens"));
    }
    let mut tokens: Vec<_> = (0..rows).map(|id| (format!("[PAD{id}]"), token_type::UNUSED)).collect();
    for (id, token) in vocabulary {
        tokens[id as usize] = (token, token_type::NORMAL);
    }
    for added in json["added_tokens"].as_array().into_iter().flatten() {
        if let Some((token, kind)) = added["id"].as_u64().and_then(|id| tokens.get_mut(id as usize)) {
            let control = added["special"] == true || token.starts_with("<|") && token.ends_with("|>");
            *kind = if control { token_type::CONTROL } else { token_type::USER_DEFINED };
        }
    }
    metadata.set(keys::MODEL, "gpt2");
    metadata.set(keys::PRETOKENIZER, rules.names[0]);
    metadata.set(keys::TOKENS, gguf::Value::texts(tokens.iter().map(|(token, _)| token)));
    metadata.set(keys::TOKEN_TYPES, gguf::Value::integers(tokens.iter().map(|&(_, kind)| kind)));
    metadata.set(keys::MERGES, gguf::Value::texts(merges));

    let settings = model.files.json(Tokenizer::CONFIG_FILE)?.unwrap_or_default();
    let Description::Config(config) = &model.description else { unreachable!("only checkpoints are converted") };
    for (role, key) in SPECIAL_TOKENS {
        let stated = &config[format!("{role}_token_id")];
        let from_config = stated.as_u64().or(stated[0].as_u64()).filter(|&id| id < rows as u64).map(|id| id as u32);
        let added_to_every_text = tokenizer.bos.filter(|_| role == "bos");
        if let Some(id) = added_to_every_text.or(tokenizer.named_token(&settings, role)).or(from_config) {
            metadata.set(&format!("tokenizer.ggml.{key}_token_id"), id);
        }
    }
    metadata.set(keys::ADD_BOS, tokenizer.bos.is_some());
    if let Some(adds) = settings["add_eos_token"].as_bool() {
        metadata.set("tokenizer.ggml.add_eos_token", adds);
    }

    let mut templates = model.chat_templates()?;
    if let Some(default) = templates.remove("default") {
        metadata.set("tokenizer.chat_template", default.as_str());
    }
    for (name, template) in &templates {
        metadata.set(&format!("tokenizer.chat_template.{name}"), template.as_str());
    }
    if !templates.is_empty() {
        metadata.set("tokenizer.chat_templates", gguf::Value::texts(templates.keys()));
    }
    Ok(())
}

/// Merges are saved as `"a b"` or as `["a", "b"]`. In the first form a space cannot be part of one.
fn merge_text(merge: &Value) -> Option<String> {
    let part = |index: usize| Some(merge[index].as_str()?.replace(' ', "\u{120}"));
    merge.as_str().map(String::from).or_else(|| Some(format!("{} {}", part(0)?, part(1)?)))
}
