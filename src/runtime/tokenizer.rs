//! A model's own tokenizer, from a checkpoint's files or a GGUF file's vocabulary.

use serde_json::Value;
use tokenizers::{NormalizedString, Normalizer};

use super::older_files;
use super::vocabulary::{self, Listing};
use crate::format::{Description, Files, Model};
use crate::{Error, Result};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The token that starts every sequence, for models that expect one.
    pub bos: Option<u32>,
    name: String,
}

impl Tokenizer {
    pub const FILE: &str = "tokenizer.json";
    pub const CONFIG_FILE: &str = "tokenizer_config.json";

    fn unusable(model: &Model, why: String) -> Error {
        Error::input(format!("cannot load the tokenizer of {}", model.name())).cause(why)
    }

    /// The text of a checkpoint's `tokenizer.json`, or of the one that its older files amount to.
    pub fn checkpoint_json(model: &Model) -> Result<String> {
        if let Some(text) = model.files.text(Self::FILE)? {
            return Ok(text);
        }
        older_files::listing(&model.files)?.map(|listing| listing.to_json().to_string()).ok_or_else(|| {
            Self::unusable(model, format!("it has no {}", Self::FILE))
                .hint("load the tokenizer with transformers and call save_pretrained, which writes that file")
        })
    }

    pub fn open(model: &Model) -> Result<Self> {
        let unusable = |why: String| Self::unusable(model, why);
        let (json, bos) = match &model.description {
            Description::Gguf(metadata) => Listing::from_gguf(metadata)
                .map(|(listing, bos)| (listing.to_json().to_string(), bos))
                .map_err(unusable)?,
            Description::Config(_) => (Self::checkpoint_json(model)?, None),
        };
        let mut inner = tokenizers::Tokenizer::from_bytes(json).map_err(|error| unusable(error.to_string()))?;
        inner.with_padding(None).with_truncation(None).map_err(|error| unusable(error.to_string()))?;
        // Text that spells a control token is still just text, as it is for llama-perplexity.
        inner.set_encode_special_tokens(true);
        let mut tokenizer = Self { inner, bos, name: model.name().into() };
        if !model.is_gguf() {
            tokenizer.bos = tokenizer.checkpoint_bos(&model.files)?;
        }
        Ok(tokenizer)
    }

    fn failed(&self, error: tokenizers::Error) -> Error {
        Error::input(format!("the tokenizer of {} failed", self.name)).cause(error)
    }

    /// The post-processor decides; `tokenizer_config.json` speaks only where it adds nothing.
    fn checkpoint_bos(&self, files: &Files) -> Result<Option<u32>> {
        let config = files.json(Self::CONFIG_FILE)?.unwrap_or_default();
        let is_sentencepiece = files.get(Self::FILE).is_none() && files.get(older_files::SENTENCEPIECE_FILE).is_some();
        let wrapped = self.inner.encode_fast("a", true).map_err(|error| self.failed(error))?;
        Ok(match wrapped.get_special_tokens_mask().first() {
            Some(1) => wrapped.get_ids().first().copied(),
            _ if config["add_bos_token"].as_bool().unwrap_or(is_sentencepiece) => {
                self.named_token(&config, "bos").or(self.inner.token_to_id("<s>"))
            }
            _ => None,
        })
    }

    /// The id of a token that `tokenizer_config.json` names, such as `bos` or `pad`.
    pub fn named_token(&self, config: &Value, role: &str) -> Option<u32> {
        let token = &config[format!("{role}_token")];
        self.inner.token_to_id(token.as_str().or(token["content"].as_str())?)
    }

    /// Tokenizes without adding BOS.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(|error| self.failed(error))?.get_ids().to_vec())
    }

    /// The text's whole chunks, at most `limit` of them, as llama.cpp's tools cut it.
    pub fn chunks(&self, text: &str, context: usize, limit: usize) -> Result<Vec<Vec<u32>>> {
        let text = text.strip_suffix('\n').unwrap_or(text);
        // A cut changes only the tokens near it, so a few chunks need only the start of a long text.
        let enough = limit.saturating_add(1).saturating_mul(context).saturating_add(1024);
        let mut bytes = enough.saturating_mul(5);
        let tokens = loop {
            let tokens = self.encode(&text[..text.floor_char_boundary(bytes)])?;
            if bytes >= text.len() || tokens.len() >= enough {
                break tokens;
            }
            bytes = bytes.saturating_mul(2);
        };
        let tokens: Vec<_> = self.bos.into_iter().chain(tokens).collect();
        let start_with_bos = |chunk: &[u32]| [&[self.bos.unwrap_or(chunk[0])], &chunk[1..]].concat();
        Ok(tokens.chunks_exact(context).take(limit).map(start_with_bos).collect())
    }

    /// Makes text that spells a control token stand for it, as it does in a rendered chat.
    #[must_use]
    pub fn parsing_control_tokens(mut self) -> Self {
        self.inner.set_encode_special_tokens(false);
        self
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, false).map_err(|error| self.failed(error))
    }

    /// The text as the tokenizer declares that it will see it: lower-cased or composed, say.
    pub fn normalize(&self, text: &str) -> Result<String> {
        let mut normalized = NormalizedString::from(text);
        if let Some(normalizer) = self.inner.get_normalizer() {
            normalizer.normalize(&mut normalized).map_err(|error| self.failed(error))?;
        }
        Ok(normalized.get().into())
    }

    /// Whether the tokenizer works on bytes or falls back to them, and so should lose no text.
    pub fn is_lossless(&self) -> bool {
        let decoder = serde_json::to_string(&self.inner.get_decoder()).unwrap_or_default();
        decoder.contains("\"ByteLevel\"") || decoder.contains("\"ByteFallback\"")
    }

    /// Like [`Tokenizer::vocabulary`], and for a GGUF file whatever its tokenizer model.
    pub fn tokens_of(model: &Model) -> Result<Vec<(u32, String)>> {
        Ok(match &model.description {
            Description::Gguf(metadata) => {
                (0..).zip(vocabulary::texts(metadata, vocabulary::TOKENS).into_iter().map(String::from)).collect()
            }
            Description::Config(_) => Self::open(model)?.vocabulary(),
        })
    }

    /// Every token with its id, in id order.
    pub fn vocabulary(&self) -> Vec<(u32, String)> {
        let mut tokens: Vec<_> = self.inner.get_vocab(true).into_iter().map(|(token, id)| (id, token)).collect();
        tokens.sort_unstable();
        tokens
    }
}
