//! Rebuilds a tokenizer from the vocabulary in a GGUF file.

use std::borrow::Cow;
use std::collections::HashMap;

use serde_json::{Value, json};

use crate::arch::pretokenizer::{Pretokenizer, byte_level};
use crate::format::gguf::{self, Metadata};

pub const MODEL: &str = "tokenizer.ggml.model";
pub const PRETOKENIZER: &str = "tokenizer.ggml.pre";
pub const TOKENS: &str = "tokenizer.ggml.tokens";
pub const TOKEN_TYPES: &str = "tokenizer.ggml.token_type";
pub const MERGES: &str = "tokenizer.ggml.merges";
pub const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
pub const BOS: &str = "tokenizer.ggml.bos_token_id";

/// Values of `tokenizer.ggml.token_type`.
pub mod token_type {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
}

pub(super) fn texts<'a>(metadata: &'a Metadata, key: &str) -> Vec<Cow<'a, str>> {
    metadata.items(key).iter().map(|item| item.as_text().unwrap_or_default()).collect()
}

/// The `tokenizer.json` that splits text as llama.cpp does, and the BOS token if one is added.
pub(super) fn from_gguf(metadata: &Metadata) -> Result<(Value, Option<u32>), String> {
    let tokens = texts(metadata, TOKENS);
    let types = metadata.items(TOKEN_TYPES).iter().map(|kind| kind.as_integer().map_or(0, |kind| kind as i32));
    let types: Vec<i32> = types.chain(std::iter::repeat(token_type::NORMAL)).take(tokens.len()).collect();
    let flag = |key: &str, default| metadata.get(key).and_then(gguf::Value::as_bool).unwrap_or(default);

    let (mut json, bos_by_default) = match metadata.text(MODEL).as_deref() {
        Some("gpt2") => {
            let name = metadata.text(PRETOKENIZER).unwrap_or("unnamed".into());
            let rules = Pretokenizer::named(&name)
                .ok_or(format!("its pre-tokenizer, {name}, is not one that scruple knows"))?;
            let merges = texts(metadata, MERGES);
            let merges: Vec<_> = merges.iter().filter_map(|merge| merge.split_once(' ')).collect();
            let model = json!({ "merges": merges, "ignore_merges": rules.whole_words });
            (json!({ "pre_tokenizer": rules.to_json(), "decoder": byte_level(), "model": model }), rules.whole_words)
        }
        Some("llama") => {
            (sentencepiece(metadata, &tokens, &types, flag("tokenizer.ggml.add_space_prefix", true)), true)
        }
        Some(other) => return Err(format!("its tokenizer model, {other}, is not one that scruple knows")),
        None => return Err("it has no vocabulary".into()),
    };
    let added = |(id, kind): (usize, &i32)| {
        let special = matches!(*kind, token_type::UNKNOWN | token_type::CONTROL);
        (special || *kind == token_type::USER_DEFINED).then(|| {
            json!({ "id": id, "content": tokens[id], "special": special, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false })
        })
    };
    json["added_tokens"] = types.iter().enumerate().filter_map(added).collect();
    json["model"]["type"] = "BPE".into();
    json["model"]["vocab"] = tokens.iter().enumerate().map(|(id, token)| (token.clone(), id)).collect();
    let bos = metadata.get(BOS).and_then(gguf::Value::as_integer).filter(|_| flag(ADD_BOS, bos_by_default));
    Ok((json, bos.map(|id| id as u32)))
}

/// SentencePiece joins the neighbours whose union scores highest, which is BPE with these merges.
fn sentencepiece(metadata: &Metadata, tokens: &[Cow<str>], types: &[i32], space_prefix: bool) -> Value {
    let scores = metadata.items("tokenizer.ggml.scores");
    let score = |id: usize| scores.get(id).and_then(gguf::Value::as_number).unwrap_or(0.0);
    let normal: HashMap<&str, usize> =
        (0..tokens.len()).filter(|&id| types[id] == token_type::NORMAL).map(|id| (&*tokens[id], id)).collect();
    let mut ranked: Vec<usize> = normal.values().copied().collect();
    ranked.sort_by(|&a, &b| score(b).total_cmp(&score(a)).then(a.cmp(&b)));
    let splits = |&id: &usize| tokens[id].char_indices().skip(1).map(move |(at, _)| tokens[id].split_at(at));
    let merges: Vec<_> = ranked
        .iter()
        .flat_map(splits)
        .filter(|(left, right)| normal.contains_key(left) && normal.contains_key(right))
        .collect();

    let replace = |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders = vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    if space_prefix {
        normalizers.push(json!({ "type": "Prepend", "prepend": "▁" }));
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "decoder": { "type": "Sequence", "decoders": decoders },
        "model": { "merges": merges, "byte_fallback": true },
    })
}
