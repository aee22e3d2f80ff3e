//! Rebuilds a tokenizer from a plain list of its tokens, as a GGUF file holds.

use std::borrow::Cow;
use std::collections::HashSet;

use serde_json::{Value, json};

use crate::arch::pretokenizer::{Pretokenizer, byte_level};
use crate::format::gguf::{self, Metadata};

pub const MODEL: &str = "tokenizer.ggml.model";
pub const PRETOKENIZER: &str = "tokenizer.ggml.pre";
pub const TOKENS: &str = "tokenizer.ggml.tokens";
pub const TOKEN_TYPES: &str = "tokenizer.ggml.token_type";
pub const SCORES: &str = "tokenizer.ggml.scores";
pub const SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";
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

#[derive(Clone)]
pub struct Piece {
    pub text: String,
    pub kind: i32,
    pub score: f32,
}

impl Piece {
    /// Stands for an id that no token has.
    pub fn unused(id: usize) -> Self {
        Self { text: format!("[PAD{id}]"), kind: token_type::UNUSED, score: -10_000.0 }
    }

    /// Tokens shaped like `<|this|>` are control tokens even where they are not marked special.
    pub fn added(text: &str, is_special: bool) -> Self {
        let is_control = is_special || text.starts_with("<|") && text.ends_with("|>");
        Self {
            text: text.into(),
            kind: if is_control { token_type::CONTROL } else { token_type::USER_DEFINED },
            score: -1000.0,
        }
    }
}

pub enum Rules {
    /// Each merge is its two parts with a space between.
    ByteLevel {
        splitter: &'static Pretokenizer,
        merges: Vec<String>,
    },
    SentencePiece {
        space_prefix: bool,
    },
    WordPiece {
        lowercase: bool,
    },
}

pub struct Listing {
    /// By id.
    pub pieces: Vec<Piece>,
    pub rules: Rules,
}

impl Listing {
    pub fn put(&mut self, id: usize, piece: Piece) {
        self.pieces.extend((self.pieces.len()..=id).map(Piece::unused));
        self.pieces[id] = piece;
    }

    /// The vocabulary of a GGUF file, and the BOS token if llama.cpp adds one.
    pub(super) fn from_gguf(metadata: &Metadata) -> Result<(Self, Option<u32>), String> {
        let flag = |key: &str, default| metadata.get(key).and_then(gguf::Value::as_bool).unwrap_or(default);
        let (types, scores) = (metadata.items(TOKEN_TYPES), metadata.items(SCORES));
        let piece = |(id, text): (usize, Cow<str>)| Piece {
            text: text.into(),
            kind: types.get(id).and_then(gguf::Value::as_integer).map_or(token_type::NORMAL, |kind| kind as i32),
            score: scores.get(id).and_then(gguf::Value::as_number).unwrap_or(0.0) as f32,
        };
        let (rules, bos_by_default) = match metadata.text(MODEL).as_deref() {
            Some("gpt2") => {
                let name = metadata.text(PRETOKENIZER).unwrap_or("unnamed".into());
                let splitter = Pretokenizer::named(&name)
                    .ok_or(format!("its pre-tokenizer, {name}, is not one that scruple knows"))?;
                let merges = texts(metadata, MERGES).into_iter().map(String::from).collect();
                (Rules::ByteLevel { splitter, merges }, splitter.whole_words)
            }
            Some("llama") => (Rules::SentencePiece { space_prefix: flag(SPACE_PREFIX, true) }, true),
            Some(other) => return Err(format!("its tokenizer model, {other}, is not one that scruple knows")),
            None => return Err("it has no vocabulary".into()),
        };
        let bos = metadata.get(BOS).and_then(gguf::Value::as_integer).filter(|_| flag(ADD_BOS, bos_by_default));
        Ok((
            Self { pieces: texts(metadata, TOKENS).into_iter().enumerate().map(piece).collect(), rules },
            bos.map(|id| id as u32),
        ))
    }

    /// The `tokenizer.json` that splits text in the same way.
    pub(super) fn to_json(&self) -> Value {
        let mut json = match &self.rules {
            Rules::ByteLevel { splitter, merges } => {
                let merges: Vec<_> = merges.iter().filter_map(|merge| merge.split_once(' ')).collect();
                let model = json!({ "type": "BPE", "merges": merges, "ignore_merges": splitter.whole_words });
                json!({ "pre_tokenizer": splitter.to_json(), "decoder": byte_level(), "model": model })
            }
            Rules::SentencePiece { space_prefix } => sentencepiece(&self.pieces, *space_prefix),
            Rules::WordPiece { lowercase } => json!({
                "normalizer": { "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": lowercase },
                "pre_tokenizer": { "type": "BertPreTokenizer" },
                "decoder": { "type": "WordPiece", "prefix": "##", "cleanup": false },
                "model": { "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100 },
            }),
        };
        let added = |(id, piece): (usize, &Piece)| {
            let special = matches!(piece.kind, token_type::UNKNOWN | token_type::CONTROL);
            (special || piece.kind == token_type::USER_DEFINED).then(|| {
                json!({ "id": id, "content": piece.text, "special": special, "normalized": false,
                    "single_word": false, "lstrip": false, "rstrip": false })
            })
        };
        json["added_tokens"] = self.pieces.iter().enumerate().filter_map(added).collect();
        json["model"]["vocab"] = self.pieces.iter().enumerate().map(|(id, piece)| (piece.text.as_str(), id)).collect();
        json
    }
}

/// SentencePiece joins the neighbours whose union scores highest, which is BPE with these merges.
fn sentencepiece(pieces: &[Piece], space_prefix: bool) -> Value {
    let mut ranked: Vec<_> = pieces.iter().filter(|piece| piece.kind == token_type::NORMAL).collect();
    ranked.sort_by(|a, b| b.score.total_cmp(&a.score));
    let normal: HashSet<&str> = ranked.iter().map(|piece| piece.text.as_str()).collect();
    let splits =
        ranked.iter().flat_map(|piece| piece.text.char_indices().skip(1).map(|(at, _)| piece.text.split_at(at)));
    let merges: Vec<_> = splits.filter(|(left, right)| normal.contains(left) && normal.contains(right)).collect();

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
        "model": { "type": "BPE", "merges": merges, "byte_fallback": true },
    })
}
