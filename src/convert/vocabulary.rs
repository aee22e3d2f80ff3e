//! Writes a checkpoint's tokenizer and chat templates as GGUF keys.

use std::collections::HashMap;

use serde_json::Value;

use crate::arch::pretokenizer::Pretokenizer;
use crate::format::{Description, Model, gguf};
use crate::runtime::vocabulary::{self as keys, Listing, Piece, Rules, token_type};
use crate::runtime::{Tokenizer, older_files};
use crate::{Error, Result, text};

/// Roles as transformers and as GGUF name them.
const SPECIAL_TOKENS: [(&str, &str); 4] = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];

const ELSEWHERE: &str =
    "convert it with llama.cpp's convert_hf_to_gguf.py, then `scruple import` the file with --parent";

fn refuse(model: &Model, why: String) -> Error {
    Error::input(format!("cannot convert the tokenizer of {}", model.name())).cause(why)
}

fn byte_level(model: &Model, tokenizer: &Tokenizer, is_named: bool) -> Result<Listing> {
    let json: Value = serde_json::from_str(&Tokenizer::checkpoint_json(model)?).unwrap_or_default();
    if json["model"]["merges"].is_null() || json["model"]["byte_fallback"] == true {
        return Err(
            refuse(model, "it is not byte-level BPE, and has no SentencePiece tokenizer.model".into()).hint(ELSEWHERE)
        );
    }
    let splitter =
        Pretokenizer::matching(&json).or(Pretokenizer::named("gpt-2").filter(|_| is_named)).ok_or_else(|| {
            refuse(model, format!("llama.cpp has no name that scruple knows for {}", json["pre_tokenizer"]))
                .hint("if llama.cpp has one, give it to `scruple convert --pre-tokenizer NAME`")
        })?;
    let merges: Vec<String> = json["model"]["merges"].as_array().into_iter().flatten().filter_map(merge_text).collect();
    if merges.is_empty() {
        return Err(refuse(model, "it has no merges".into()).hint("fetch tokenizer.json again"));
    }
    let added = json["added_tokens"].as_array().into_iter().flatten();
    let is_special: HashMap<_, _> =
        added.filter_map(|token| Some((token["content"].as_str()?, token["special"] == true))).collect();
    let mut listing = Listing { pieces: Vec::new(), rules: Rules::ByteLevel { splitter, merges } };
    for (id, text) in tokenizer.vocabulary() {
        if u64::from(id) >= older_files::MAX_TOKENS {
            return Err(refuse(model, format!("it numbers a token {id}")).hint("fetch tokenizer.json again"));
        }
        let added = is_special.get(text.as_str()).map(|&is_special| Piece::added(&text, is_special));
        listing.put(id as usize, added.unwrap_or(Piece { text, kind: token_type::NORMAL, score: 0.0 }));
    }
    Ok(listing)
}

pub fn describe(model: &Model, rows: usize, pre_tokenizer: Option<&str>, metadata: &mut gguf::Metadata) -> Result<()> {
    let tokenizer = Tokenizer::open(model)?;
    let Listing { mut pieces, rules } = older_files::sentencepiece(&model.files)?
        .map_or_else(|| byte_level(model, &tokenizer, pre_tokenizer.is_some()), Ok)?;
    if pieces.len() > rows {
        let beyond = text::some_of(&pieces[rows..].iter().map(|piece| &piece.text).collect::<Vec<_>>());
        return Err(refuse(
            model,
            format!("it has {} tokens for {rows} embedding rows: {beyond} have none", pieces.len()),
        )
        .hint("resize the embedding, or remove those tokens"));
    }
    pieces.extend((pieces.len()..rows).map(Piece::unused));
    let settings = model.files.json(Tokenizer::CONFIG_FILE)?.unwrap_or_default();
    match rules {
        Rules::ByteLevel { splitter, merges } => {
            metadata.set(keys::MODEL, "gpt2");
            metadata.set(keys::PRETOKENIZER, pre_tokenizer.unwrap_or(splitter.names[0]));
            metadata.set(keys::MERGES, gguf::Value::texts(merges));
        }
        Rules::SentencePiece { space_prefix } => {
            metadata.set(keys::MODEL, "llama");
            metadata.set(keys::PRETOKENIZER, "default");
            metadata.set(keys::SCORES, gguf::Value::numbers(pieces.iter().map(|piece| piece.score)));
            metadata.set(keys::SPACE_PREFIX, settings["add_prefix_space"].as_bool().unwrap_or(space_prefix));
        }
        Rules::WordPiece { .. } => unreachable!("neither reader gives WordPiece"),
    }
    metadata.set(keys::TOKENS, gguf::Value::texts(pieces.iter().map(|piece| &piece.text)));
    metadata.set(keys::TOKEN_TYPES, gguf::Value::integers(pieces.iter().map(|piece| piece.kind)));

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
    for (setting, key) in [("add_eos_token", "add_eos_token"), ("clean_up_tokenization_spaces", "clean_spaces")] {
        settings[setting].as_bool().into_iter().for_each(|flag| metadata.set(&format!("tokenizer.ggml.{key}"), flag));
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
