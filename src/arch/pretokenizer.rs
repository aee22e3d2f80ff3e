//! The rules that split text before byte-level BPE, under llama.cpp's names for them.
//!
//! A GGUF file holds only the name, so this table serves both ways: `convert` finds the name for
//! a tokenizer's rules, and the runtime finds the rules for a name.

use serde_json::{Value, json};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub struct Pretokenizer {
    /// The first is the one that scruple writes.
    pub names: &'static [&'static str],
    /// Applied in turn; each match becomes a piece of its own.
    patterns: &'static [&'static str],
    /// A piece that is in the vocabulary skips the merges. llama.cpp then also adds BOS by default.
    pub whole_words: bool,
}

static TABLE: &[Pretokenizer] = &[
    Pretokenizer { names: &["gpt-2", "phi-2", "mpt", "olmo"], patterns: &[GPT2], whole_words: false },
    Pretokenizer { names: &["smollm", "refact", "starcoder"], patterns: &[DIGIT, GPT2], whole_words: false },
    Pretokenizer { names: &["llama-bpe", "llama3", "llama-v3"], patterns: &[LLAMA3], whole_words: true },
    Pretokenizer { names: &["dbrx", "smaug-bpe"], patterns: &[LLAMA3], whole_words: false },
    Pretokenizer { names: &["qwen2", "deepseek-r1-qwen"], patterns: &[QWEN2], whole_words: false },
    Pretokenizer { names: &["qwen35"], patterns: &[QWEN35], whole_words: false },
    Pretokenizer { names: &["tekken"], patterns: &[TEKKEN], whole_words: true },
];

impl Pretokenizer {
    pub fn named(name: &str) -> Option<&'static Self> {
        TABLE.iter().find(|row| row.names.contains(&name))
    }

    /// The row whose rules are those of this `tokenizer.json`.
    pub fn matching(tokenizer: &Value) -> Option<&'static Self> {
        let whole = &tokenizer["pre_tokenizer"];
        let steps = whole["pretokenizers"].as_array().map_or(std::slice::from_ref(whole), Vec::as_slice);
        let (bytes, splits) = steps.split_last()?;
        (bytes["type"] == "ByteLevel" && bytes["add_prefix_space"] != true).then_some(())?;
        let mut patterns = Vec::new();
        for step in splits {
            let keeps_matches =
                step["behavior"] == "Isolated" || step["behavior"] == "Removed" && step["invert"] == true;
            patterns.push(match step["type"].as_str()? {
                "Digits" if step["individual_digits"] == true => DIGIT,
                "Split" if keeps_matches => step["pattern"]["Regex"].as_str()?,
                _ => return None,
            });
        }
        patterns.extend((bytes["use_regex"] != false).then_some(GPT2));
        let whole_words = tokenizer["model"]["ignore_merges"] == true;
        TABLE.iter().find(|row| row.patterns == patterns && row.whole_words == whole_words)
    }

    /// The `pre_tokenizer` of a `tokenizer.json` with these rules.
    pub fn to_json(&self) -> Value {
        let split = |pattern| json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
        let steps: Vec<_> = self.patterns.iter().map(split).chain([byte_level()]).collect();
        json!({ "type": "Sequence", "pretokenizers": steps })
    }
}

/// The step that maps bytes to printable characters and back.
pub fn byte_level() -> Value {
    json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false })
}
