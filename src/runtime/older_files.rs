//! Tokenizers that were saved without a `tokenizer.json`: SentencePiece, GPT-2's pair of files, WordPiece.

use serde_json::{Value, json};

use super::Tokenizer;
use super::vocabulary::{Listing, Piece, Rules, token_type};
use crate::Result;
use crate::arch::pretokenizer::Pretokenizer;
use crate::format::Files;

pub const SENTENCEPIECE_FILE: &str = "tokenizer.model";
/// A tokenizer has at least one of these.
pub const FILES: [&str; 4] = [Tokenizer::FILE, SENTENCEPIECE_FILE, "vocab.json", "vocab.txt"];
pub const MAX_TOKENS: u64 = 1 << 21;

enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// The fields of a protocol-buffer message, with their numbers.
fn fields(mut bytes: &[u8]) -> Option<Vec<(u64, Field<'_>)>> {
    fn varint(bytes: &mut &[u8]) -> Option<u64> {
        let digits = bytes.split_off(..bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1)?;
        Some(digits.iter().rev().fold(0, |number, digit| number << 7 | u64::from(digit & 0x7f)))
    }
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let key = varint(&mut bytes)?;
        let len = match key & 7 {
            0 => None,
            1 => Some(8),
            2 => Some(varint(&mut bytes)?),
            5 => Some(4),
            _ => return None,
        };
        fields.push((
            key >> 3,
            if let Some(len) = len {
                Field::Bytes(bytes.split_off(..len as usize)?)
            } else {
                Field::Number(varint(&mut bytes)?)
            },
        ));
    }
    Some(fields)
}

/// `None` unless this is a SentencePiece model of the BPE kind.
fn parse_sentencepiece(bytes: &[u8]) -> Option<Listing> {
    let (mut pieces, mut is_bpe, mut space_prefix) = (Vec::new(), false, true);
    for (part, field) in fields(bytes)? {
        let Field::Bytes(message) = field else { continue };
        let mut piece = Piece { text: String::new(), kind: token_type::NORMAL, score: 0.0 };
        // The parts are the pieces, the trainer's settings and the normalizer's.
        for (number, field) in fields(message)? {
            match (part, number, field) {
                (1, 1, Field::Bytes(text)) => piece.text = String::from_utf8_lossy(text).into(),
                (1, 2, Field::Bytes(score)) => piece.score = f32::from_le_bytes(score.try_into().ok()?),
                (1, 3, Field::Number(kind)) => piece.kind = kind as i32,
                (2, 3, Field::Number(kind)) => is_bpe = kind == 2,
                (3, 3, Field::Number(adds)) => space_prefix = adds != 0,
                _ => {}
            }
        }
        pieces.extend((part == 1).then_some(piece));
    }
    is_bpe.then_some(Listing { pieces, rules: Rules::SentencePiece { space_prefix } })
}

/// Lays the tokens that were added after training over a listing.
fn with_added_tokens(mut listing: Listing, files: &Files) -> Result<Listing> {
    let [plain, config, fast] =
        ["added_tokens.json", Tokenizer::CONFIG_FILE, Tokenizer::FILE].map(|name| files.json(name));
    let (plain, config, fast) = (plain?.unwrap_or_default(), config?.unwrap_or_default(), fast?.unwrap_or_default());
    let entries = |object: &'_ Value| object.as_object().cloned().unwrap_or_default().into_iter();
    let is_new = |token: &&Value| token["id"].as_u64() >= Some(listing.pieces.len() as u64);
    let new: Vec<_> = fast["added_tokens"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(is_new)
        .map(|token| (token["id"].as_u64(), token.clone()))
        .collect();
    let added = (entries(&plain).map(|(content, id)| (id.as_u64(), json!({ "content": content }))))
        .chain(new)
        .chain(entries(&config["added_tokens_decoder"]).map(|(id, token)| (id.parse().ok(), token)));
    for (id, token) in added {
        if let (Some(id @ ..MAX_TOKENS), Some(text)) = (id, token["content"].as_str()) {
            listing.put(id as usize, Piece::added(text, token["special"] == true));
        }
    }
    Ok(listing)
}

pub fn sentencepiece(files: &Files) -> Result<Option<Listing>> {
    let Some(blob) = files.get(SENTENCEPIECE_FILE).filter(|blob| blob.size() <= crate::text::MAX_TEXT_BYTES) else {
        return Ok(None);
    };
    parse_sentencepiece(&blob.read_vec(0, blob.size() as usize)?)
        .map(|listing| with_added_tokens(listing, files))
        .transpose()
}

/// `None` if the files are absent, or do not say how they split text.
pub fn listing(files: &Files) -> Result<Option<Listing>> {
    let config = files.json(Tokenizer::CONFIG_FILE)?.unwrap_or_default();
    let normal = |text: &str| Piece { text: text.into(), kind: token_type::NORMAL, score: 0.0 };
    let listing = if let (Some(vocabulary), Some(merges)) = (files.json("vocab.json")?, files.text("merges.txt")?) {
        // The splitting rule is in transformers' code, so only classes that are known will do.
        let name = match config["tokenizer_class"].as_str().map(|class| class.trim_end_matches("Fast")) {
            None | Some("GPT2Tokenizer" | "RobertaTokenizer" | "BartTokenizer") => "gpt-2",
            Some("Qwen2Tokenizer") => "qwen2",
            Some(_) => return Ok(None),
        };
        let merges = merges.lines().filter(|line| !line.starts_with("#version")).map(String::from).collect();
        let rules = Rules::ByteLevel { splitter: Pretokenizer::named(name).expect("it is in the table"), merges };
        let mut listing = Listing { pieces: Vec::new(), rules };
        for (text, id) in vocabulary.as_object().into_iter().flatten() {
            id.as_u64().filter(|&id| id < MAX_TOKENS).into_iter().for_each(|id| listing.put(id as usize, normal(text)));
        }
        listing
    } else if let Some(words) = files.text("vocab.txt")? {
        Listing {
            pieces: words.lines().map(normal).collect(),
            rules: Rules::WordPiece { lowercase: config["do_lower_case"] != false },
        }
    } else {
        return sentencepiece(files);
    };
    with_added_tokens(listing, files).map(Some)
}
