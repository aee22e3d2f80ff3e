//! GGUF's keys and typed values.

use std::borrow::Cow;

/// Type ids, as the format numbers them.
pub(super) mod kind {
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const TEXT: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const F64: u32 = 12;

    /// The size of a fixed-size type.
    pub fn width(kind: u32) -> Option<usize> {
        match kind {
            0 | 1 | BOOL => Some(1),
            2 | 3 => Some(2),
            U32 | I32 | F32 => Some(4),
            10 | 11 | F64 => Some(8),
            _ => None,
        }
    }

    pub fn is_signed(kind: u32) -> bool {
        matches!(kind, 1 | 3 | I32 | 11)
    }
}

/// A value keeps its exact type and bytes, because llama.cpp insists on the type of each key.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// A number or boolean: its type id and its little-endian bits.
    Scalar(u32, u64),
    /// Usually UTF-8, but some vocabularies hold other bytes.
    Text(Vec<u8>),
    /// The type id of the elements, and the elements.
    Array(u32, Vec<Value>),
}

impl Value {
    pub(super) fn kind(&self) -> u32 {
        match self {
            Self::Scalar(kind, _) => *kind,
            Self::Text(_) => kind::TEXT,
            Self::Array(..) => kind::ARRAY,
        }
    }

    pub fn texts<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::Array(kind::TEXT, items.into_iter().map(|item| item.as_ref().into()).collect())
    }

    pub fn integers(items: impl IntoIterator<Item = i32>) -> Self {
        let scalar = |item: i32| Self::Scalar(kind::I32, item.cast_unsigned().into());
        Self::Array(kind::I32, items.into_iter().map(scalar).collect())
    }

    pub fn numbers(items: impl IntoIterator<Item = f32>) -> Self {
        Self::Array(kind::F32, items.into_iter().map(Self::from).collect())
    }

    pub fn flags(items: impl IntoIterator<Item = bool>) -> Self {
        Self::Array(kind::BOOL, items.into_iter().map(Self::from).collect())
    }

    pub fn to_json(&self) -> serde_json::Value {
        match *self {
            Self::Scalar(kind::BOOL, bits) => (bits != 0).into(),
            Self::Scalar(kind::F32, bits) => f32::from_bits(bits as u32).into(),
            Self::Scalar(kind::F64, bits) => f64::from_bits(bits).into(),
            Self::Scalar(kind, bits) if kind::is_signed(kind) => {
                let unused = 64 - 8 * kind::width(kind).unwrap_or(8);
                ((bits << unused).cast_signed() >> unused).into()
            }
            Self::Scalar(_, bits) => bits.into(),
            Self::Text(ref bytes) => String::from_utf8_lossy(bytes).into(),
            Self::Array(_, ref items) => items.iter().map(Self::to_json).collect(),
        }
    }

    fn scalar(&self) -> Option<serde_json::Value> {
        matches!(self, Self::Scalar(..)).then(|| self.to_json())
    }

    /// The value of any non-negative integer.
    pub fn as_integer(&self) -> Option<u64> {
        self.scalar()?.as_u64()
    }

    pub fn as_number(&self) -> Option<f64> {
        self.scalar()?.as_f64()
    }

    pub fn as_bool(&self) -> Option<bool> {
        self.scalar()?.as_bool()
    }

    pub fn as_text(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Text(bytes) => Some(String::from_utf8_lossy(bytes)),
            _ => None,
        }
    }

    /// The elements of an array; nothing for other values.
    pub fn items(&self) -> &[Self] {
        match self {
            Self::Array(_, items) => items,
            _ => &[],
        }
    }
}

impl From<u32> for Value {
    fn from(value: u32) -> Self {
        Self::Scalar(kind::U32, value.into())
    }
}

impl From<f32> for Value {
    fn from(value: f32) -> Self {
        Self::Scalar(kind::F32, value.to_bits().into())
    }
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::Scalar(kind::BOOL, value.into())
    }
}

impl From<&str> for Value {
    fn from(value: &str) -> Self {
        Self::Text(value.into())
    }
}

/// Keys in file order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(pub Vec<(String, Value)>);

impl Metadata {
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.iter().find(|(known, _)| known == key).map(|(_, value)| value)
    }

    pub fn text(&self, key: &str) -> Option<Cow<'_, str>> {
        self.get(key)?.as_text()
    }

    pub fn items(&self, key: &str) -> &[Value] {
        self.get(key).map_or(&[], Value::items)
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.0.retain(|(known, _)| known != key);
        self.0.push((key.into(), value.into()));
    }
}
