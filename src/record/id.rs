//! Hashes, with one type for each thing that they name.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub [u8; 32]);

        impl $name {
            /// The first twelve hex digits, which is what people see.
            pub fn short(&self) -> String {
                hex::encode(&self.0[..6])
            }

            pub fn parse(text: &str) -> Option<Self> {
                let mut bytes = [0; 32];
                hex::decode_to_slice(text, &mut bytes).ok().map(|()| Self(bytes))
            }

            pub fn starts_with(&self, hex_prefix: &str) -> bool {
                self.to_string().starts_with(&hex_prefix.to_ascii_lowercase())
            }
        }

        impl From<blake3::Hash> for $name {
            fn from(hash: blake3::Hash) -> Self {
                Self(hash.into())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&blake3::Hash::from(self.0).to_hex())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.short())
            }
        }

        impl Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::parse(&String::deserialize(deserializer)?)
                    .ok_or_else(|| serde::de::Error::custom("an id must be 64 hex digits"))
            }
        }
    )*};
}

ids! {
    /// Names the decoded bytes of one block. A file is named by the block that lists its blocks.
    BlockId,
    /// Names an artifact's exact bytes and relative paths.
    ArtifactId,
    /// Names a set of tensors, however they are sharded, ordered or annotated.
    WeightsId,
    /// Names a record's content.
    RecordId,
    /// Names an operation with its parameters and inputs.
    RecipeId,
    /// Names the conditions under which scores can be compared.
    ProtocolId,
    /// Names a sequence of tokens.
    TokensId,
    /// A file's SHA-256, as the Hugging Face Hub and Git LFS state it.
    Sha256,
}

/// Hashes the canonical JSON of `value`: keys sorted, no white space.
pub fn hash_json(value: &impl Serialize) -> blake3::Hash {
    blake3::hash(to_json(value).to_string().as_bytes())
}

/// `value` as JSON with sorted keys, whichever map type `serde_json` was built with.
pub fn to_json(value: &impl Serialize) -> serde_json::Value {
    let mut json = serde_json::to_value(value).expect("scruple's types have string keys");
    json.sort_all_objects();
    json
}
