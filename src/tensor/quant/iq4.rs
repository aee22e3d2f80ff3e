//! IQ4_NL and IQ4_XS: four-bit codes into one table of unevenly spaced levels.

use super::legacy::unpack;
use super::{decode, nibble, runs, scale};

pub(super) const LEVELS: [f32; 16] =
    [-127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0];

pub fn decode_iq4_nl(bytes: &[u8], values: &mut [f32]) {
    decode::<18, 32>(bytes, values, |block, values| {
        let d = scale(block);
        unpack(&block[2..], 0, values, |code| d * LEVELS[code as usize]);
    });
}

pub fn decode_iq4_xs(bytes: &[u8], values: &mut [f32]) {
    decode::<136, 256>(bytes, values, |block, values| {
        let (d, high) = (scale(block), u16::from_le_bytes([block[2], block[3]]));
        runs(values, |start, values| {
            let j = start / 32;
            let six_bits = nibble(&block[4..], j, 1) | ((high >> (2 * j) & 3) as u8) << 4;
            let step = d * (f32::from(six_bits) - 32.0);
            unpack(&block[8 + 16 * j..], 0, values, |code| step * LEVELS[code as usize]);
        });
    });
}
