//! One row for each type that is encoded by search, with the way that its fields are packed.

use super::fitted::{Fitted, Plain, Scheme};
use super::search::Levels;
use crate::tensor::Dtype;

/// Packs `BITS` bits of each code, from bit `from`. Every `WIDTH` bytes take `8 / BITS` runs of `WIDTH` codes.
#[inline(always)]
fn put<const BITS: usize, const WIDTH: usize>(bytes: &mut [u8], codes: &[u8], from: usize) {
    for (bytes, runs) in bytes.as_chunks_mut::<WIDTH>().0.iter_mut().zip(codes.as_chunks::<WIDTH>().0.chunks(8 / BITS))
    {
        for (layer, run) in runs.iter().enumerate() {
            for (byte, code) in bytes.iter_mut().zip(run) {
                *byte |= (code >> from & ((1 << BITS) - 1)) << (BITS * layer);
            }
        }
    }
}

impl Fitted<'_> {
    fn put_scale(&self, bytes: &mut [u8]) {
        bytes[..2].copy_from_slice(&self.scale.to_le_bytes());
    }

    fn put_both(&self, bytes: &mut [u8]) {
        self.put_scale(bytes);
        bytes[2..4].copy_from_slice(&self.minimum.to_le_bytes());
    }

    fn six_bit_scales<const N: usize>(&self) -> [u8; N] {
        std::array::from_fn(|run| self.scales[run].wrapping_add(32).cast_unsigned())
    }

    /// The start of Q4_K and Q5_K.
    fn put_scales_and_minimums(&self, bytes: &mut [u8]) {
        self.put_both(bytes);
        for run in 0..4 {
            let [s, m, later_s, later_m] =
                [self.scales[run], self.minimums[run], self.scales[run + 4], self.minimums[run + 4]]
                    .map(i8::cast_unsigned);
            (bytes[4 + run], bytes[8 + run]) = (s | later_s >> 4 << 6, m | later_m >> 4 << 6);
            bytes[12 + run] = later_s & 15 | later_m << 4;
        }
    }
}

/// The types of 32 values: a scale, perhaps an offset, perhaps fifth bits, then four bits of each code.
#[inline(always)]
pub(super) fn pack_small<const HAS_OFFSET: bool, const HAS_FIFTH: bool>(block: &Fitted, bytes: &mut [u8]) {
    block.put_scale(bytes);
    let (codes, fifth_at) = (&block.codes[..32], 2 + 2 * usize::from(HAS_OFFSET));
    if HAS_OFFSET {
        bytes[2..4].copy_from_slice(&(-block.minimum).to_le_bytes());
    }
    if HAS_FIFTH {
        // The product gathers one bit from each of eight bytes.
        let gather = |codes: &[u8; 8]| {
            ((u64::from_le_bytes(*codes) >> 4 & 0x0101_0101_0101_0101).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8
        };
        bytes[fifth_at..].iter_mut().zip(codes.as_chunks().0).for_each(|(byte, codes)| *byte = gather(codes));
    }
    put::<4, 16>(&mut bytes[fifth_at + 4 * usize::from(HAS_FIFTH)..], codes, 0);
}

const fn small(dtype: Dtype, levels: Levels, pack: fn(&Fitted, &mut [u8])) -> Scheme {
    Scheme { dtype, run: 32, levels, multiples: None, plain: Plain::Square, variance_factor: Some(1.0), pack }
}

const Q4_K: Scheme = Scheme {
    dtype: Dtype::Q4_K,
    run: 32,
    levels: Levels::Offset { top: 15.0 },
    multiples: Some([0.0, 63.0]),
    plain: Plain::Spread,
    variance_factor: Some(2.0),
    pack: |block, bytes| {
        block.put_scales_and_minimums(bytes);
        put::<4, 32>(&mut bytes[16..], block.codes, 0);
    },
};

const IQ4_NL: Scheme =
    Scheme { variance_factor: Some(2.0), ..small(Dtype::IQ4_NL, Levels::Table, pack_small::<false, false>) };

static SCHEMES: [Scheme; 11] = [
    small(Dtype::Q4_0, Levels::Centred { half: 8.0 }, pack_small::<false, false>),
    small(Dtype::Q4_1, Levels::Offset { top: 15.0 }, pack_small::<true, false>),
    small(Dtype::Q5_0, Levels::Centred { half: 16.0 }, pack_small::<false, true>),
    small(Dtype::Q5_1, Levels::Offset { top: 31.0 }, pack_small::<true, true>),
    Scheme {
        dtype: Dtype::Q2_K,
        run: 16,
        levels: Levels::Offset { top: 3.0 },
        multiples: Some([0.0, 15.0]),
        plain: Plain::Magnitude,
        variance_factor: Some(1.0),
        pack: |block, bytes| {
            (0..16).for_each(|run| {
                bytes[run] = block.scales[run].cast_unsigned() | block.minimums[run].cast_unsigned() << 4
            });
            put::<2, 32>(&mut bytes[16..80], block.codes, 0);
            block.put_both(&mut bytes[80..]);
        },
    },
    Scheme {
        dtype: Dtype::Q3_K,
        run: 16,
        levels: Levels::Centred { half: 4.0 },
        multiples: Some([-32.0, 31.0]),
        pack: |block, bytes| {
            put::<1, 32>(&mut bytes[..32], block.codes, 2);
            put::<2, 32>(&mut bytes[32..96], block.codes, 0);
            put::<4, 8>(&mut bytes[96..104], &block.six_bit_scales::<16>(), 0);
            put::<2, 4>(&mut bytes[104..108], &block.six_bit_scales::<16>(), 4);
            block.put_scale(&mut bytes[108..]);
        },
        ..IQ4_NL
    },
    Q4_K,
    Scheme {
        dtype: Dtype::Q5_K,
        levels: Levels::Offset { top: 31.0 },
        pack: |block, bytes| {
            block.put_scales_and_minimums(bytes);
            put::<1, 32>(&mut bytes[16..48], block.codes, 4);
            put::<4, 32>(&mut bytes[48..], block.codes, 0);
        },
        ..Q4_K
    },
    Scheme {
        dtype: Dtype::Q6_K,
        run: 16,
        levels: Levels::Centred { half: 32.0 },
        multiples: Some([-128.0, 127.0]),
        plain: Plain::Square,
        variance_factor: None,
        pack: |block, bytes| {
            put::<4, 64>(&mut bytes[..128], block.codes, 0);
            put::<2, 32>(&mut bytes[128..192], block.codes, 4);
            (0..16).for_each(|run| bytes[192 + run] = block.scales[run].cast_unsigned());
            block.put_scale(&mut bytes[208..]);
        },
    },
    IQ4_NL,
    Scheme {
        dtype: Dtype::IQ4_XS,
        multiples: Some([-32.0, 31.0]),
        pack: |block, bytes| {
            block.put_scale(bytes);
            put::<2, 1>(&mut bytes[2..4], &block.six_bit_scales::<8>(), 4);
            put::<4, 1>(&mut bytes[4..8], &block.six_bit_scales::<8>(), 0);
            put::<4, 16>(&mut bytes[8..], block.codes, 0);
        },
        ..IQ4_NL
    },
];

impl Dtype {
    pub(super) fn scheme(self) -> Option<&'static Scheme> {
        SCHEMES.iter().find(|scheme| scheme.dtype == self)
    }

    /// Whether [`Dtype::encode`] can write this type.
    pub fn is_encodable(self) -> bool {
        self.encoder().is_some() || self.scheme().is_some()
    }

    /// Encodes whole blocks. `importance`, with one number for each value, says which errors matter.
    /// Q8_0 ignores it, and without it the other types of 32 even levels round as ggml's do.
    ///
    /// # Panics
    /// Unless the type [is encodable](Dtype::is_encodable).
    pub fn encode(self, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        match (self.scheme(), self.encoder()) {
            (Some(scheme), plain) if plain.is_none() || importance.is_some() => {
                scheme.encode(values, importance, bytes)
            }
            (_, plain) => plain.expect("a type that can be encoded")(values, bytes),
        }
    }
}
