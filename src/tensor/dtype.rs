//! The one table of element types, for safetensors and GGUF alike.

use serde::{Deserialize, Serialize};

use super::{float, quant};

/// Turns whole blocks of stored bytes into `f32` values.
pub type Decoder = fn(&[u8], &mut [f32]);
/// Turns `f32` values into whole blocks of stored bytes.
pub type Encoder = fn(&[f32], &mut [u8]);

struct Row {
    name: &'static str,
    block_elements: usize,
    block_bytes: usize,
    in_safetensors: bool,
    ggml_id: Option<u32>,
    decoder: Option<Decoder>,
    encoder: Option<Encoder>,
}

macro_rules! dtypes {
    ($($name:ident: $elements:literal / $bytes:literal, $safetensors:literal, $ggml:expr, $decoder:expr, $encoder:expr;)*) => {
        /// An element type, spelt as its file format spells it.
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Dtype { $($name),* }

        impl Dtype {
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }

        static ROWS: &[Row] = &[$(Row {
            name: stringify!($name),
            block_elements: $elements,
            block_bytes: $bytes,
            in_safetensors: $safetensors,
            ggml_id: $ggml,
            decoder: $decoder,
            encoder: $encoder,
        }),*];
    };
}

dtypes! {
    // name: elements / bytes in a block, in safetensors, ggml id, decoder, encoder
    F64: 1 / 8, true, Some(28), Some(float::decode_f64), Some(float::encode_f64);
    F32: 1 / 4, true, Some(0), Some(float::decode_f32), Some(float::encode_f32);
    F16: 1 / 2, true, Some(1), Some(float::decode_f16), Some(float::encode_f16);
    BF16: 1 / 2, true, Some(30), Some(float::decode_bf16), Some(float::encode_bf16);
    F8_E4M3: 1 / 1, true, Some(43), Some(float::decode_e4m3), None;
    F8_E5M2: 1 / 1, true, None, Some(float::decode_e5m2), None;
    F8_E4M3FNUZ: 1 / 1, true, None, Some(float::decode_e4m3_fnuz), None;
    F8_E5M2FNUZ: 1 / 1, true, None, Some(float::decode_e5m2_fnuz), None;
    F8_E8M0: 1 / 1, true, None, Some(float::decode_e8m0), None;
    F6_E2M3: 4 / 3, true, None, None, None;
    F6_E3M2: 4 / 3, true, None, None, None;
    F4: 2 / 1, true, None, None, None;
    C64: 1 / 8, true, None, None, None;
    BOOL: 1 / 1, true, None, Some(float::decode_u8), None;
    U8: 1 / 1, true, None, Some(float::decode_u8), None;
    U16: 1 / 2, true, None, Some(float::decode_u16), None;
    U32: 1 / 4, true, None, Some(float::decode_u32), None;
    U64: 1 / 8, true, None, Some(float::decode_u64), None;
    I8: 1 / 1, true, Some(24), Some(float::decode_i8), None;
    I16: 1 / 2, true, Some(25), Some(float::decode_i16), None;
    I32: 1 / 4, true, Some(26), Some(float::decode_i32), None;
    I64: 1 / 8, true, Some(27), Some(float::decode_i64), None;
    Q4_0: 32 / 18, false, Some(2), Some(quant::legacy::decode_q4_0), Some(quant::legacy::encode_rounded::<false, false>);
    Q4_1: 32 / 20, false, Some(3), Some(quant::legacy::decode_q4_1), Some(quant::legacy::encode_rounded::<true, false>);
    Q5_0: 32 / 22, false, Some(6), Some(quant::legacy::decode_q5_0), Some(quant::legacy::encode_rounded::<false, true>);
    Q5_1: 32 / 24, false, Some(7), Some(quant::legacy::decode_q5_1), Some(quant::legacy::encode_rounded::<true, true>);
    Q8_0: 32 / 34, false, Some(8), Some(quant::legacy::decode_q8_0), Some(quant::legacy::encode_q8_0);
    Q8_1: 32 / 36, false, Some(9), None, None;
    Q2_K: 256 / 84, false, Some(10), Some(quant::k::decode_q2_k), None;
    Q3_K: 256 / 110, false, Some(11), Some(quant::k::decode_q3_k), None;
    Q4_K: 256 / 144, false, Some(12), Some(quant::k::decode_q4_k), None;
    Q5_K: 256 / 176, false, Some(13), Some(quant::k::decode_q5_k), None;
    Q6_K: 256 / 210, false, Some(14), Some(quant::k::decode_q6_k), None;
    Q8_K: 256 / 292, false, Some(15), None, None;
    IQ4_NL: 32 / 18, false, Some(20), Some(quant::iq4::decode_iq4_nl), None;
    IQ4_XS: 256 / 136, false, Some(23), Some(quant::iq4::decode_iq4_xs), None;
    IQ3_S: 256 / 110, false, Some(21), None, None;
    IQ3_XXS: 256 / 98, false, Some(18), None, None;
    IQ2_S: 256 / 82, false, Some(22), None, None;
    IQ2_XS: 256 / 74, false, Some(17), None, None;
    IQ2_XXS: 256 / 66, false, Some(16), None, None;
    IQ1_M: 256 / 56, false, Some(29), None, None;
    IQ1_S: 256 / 50, false, Some(19), None, None;
    TQ1_0: 256 / 54, false, Some(34), None, None;
    TQ2_0: 256 / 66, false, Some(35), None, None;
    MXFP4: 32 / 17, false, Some(39), None, None;
    NVFP4: 64 / 36, false, Some(40), None, None;
    Q1_0: 128 / 18, false, Some(41), None, None;
    Q2_0: 64 / 18, false, Some(42), None, None;
}

/// PyTorch's names for the types that models are trained and merged in.
const TORCH_NAMES: [(&str, Dtype); 7] = [
    ("float64", Dtype::F64),
    ("float32", Dtype::F32),
    ("float16", Dtype::F16),
    ("bfloat16", Dtype::BF16),
    ("double", Dtype::F64),
    ("float", Dtype::F32),
    ("half", Dtype::F16),
];

impl Dtype {
    fn row(self) -> &'static Row {
        &ROWS[self as usize]
    }

    pub fn name(self) -> &'static str {
        self.row().name
    }

    /// The one of `offered` that a user means, or else what to tell them.
    pub fn among(name: &str, offered: impl Iterator<Item = Self> + Clone) -> Result<Self, String> {
        let name = name.trim();
        let is_meant = |dtype: &Self| dtype.name().eq_ignore_ascii_case(name) || Self::from_torch(name) == Some(*dtype);
        offered.clone().find(is_meant).ok_or_else(|| crate::text::suggest(name, offered.map(Self::name)))
    }

    pub fn from_safetensors(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.row().in_safetensors && dtype.name() == name)
    }

    pub fn from_ggml(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.ggml_id() == Some(id))
    }

    pub fn ggml_id(self) -> Option<u32> {
        self.row().ggml_id
    }

    /// Parses `bfloat16` or `torch.bfloat16`.
    pub fn from_torch(name: &str) -> Option<Self> {
        let name = name.strip_prefix("torch.").unwrap_or(name);
        TORCH_NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|&(_, dtype)| dtype)
    }

    pub fn torch_name(self) -> Option<&'static str> {
        TORCH_NAMES.iter().find(|(_, dtype)| *dtype == self).map(|&(name, _)| name)
    }

    /// Whether this is a full floating-point type: F64, F32, F16 or BF16.
    pub fn is_float(self) -> bool {
        self <= Self::BF16
    }

    pub fn is_integer(self) -> bool {
        (Self::BOOL..=Self::I64).contains(&self)
    }

    /// Whether this is one of ggml's block types.
    pub fn is_quantized(self) -> bool {
        !self.row().in_safetensors
    }

    /// The narrowest floating-point type that holds every value of both.
    #[must_use]
    pub fn promoted_with(self, other: Self) -> Self {
        if self == other { self } else { self.min(other).min(Self::F32) }
    }

    pub fn block_elements(self) -> usize {
        self.row().block_elements
    }

    pub fn block_bytes(self) -> usize {
        self.row().block_bytes
    }

    /// The size of a whole number of blocks.
    pub fn bytes_for(self, elements: usize) -> usize {
        elements / self.block_elements() * self.block_bytes()
    }

    /// The size of a tensor, unless it overflows or ends inside a block.
    pub fn checked_bytes(self, shape: &[usize]) -> Option<u64> {
        // Zeros are counted as ones first, so that no product of any dimensions can overflow later.
        shape.iter().try_fold(self.block_bytes(), |product, &dimension| product.checked_mul(dimension.max(1)))?;
        let elements: usize = shape.iter().product();
        elements.is_multiple_of(self.block_elements()).then(|| self.bytes_for(elements) as u64)
    }

    pub fn decoder(self) -> Option<Decoder> {
        self.row().decoder
    }

    /// For a type without a decoder, a test of whether one block decodes to finite values.
    pub fn block_test(self) -> Option<fn(&[u8]) -> bool> {
        quant::finite_test(self)
    }

    /// For a type that is written by rounding alone. [`Dtype::encode`] covers those that need a search too.
    pub fn encoder(self) -> Option<Encoder> {
        self.row().encoder
    }
}

impl std::fmt::Display for Dtype {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}
