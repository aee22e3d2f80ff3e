//! Codes floats by their distance from a prediction. `docs/format.md` specifies the bytes.
//!
//! Training moves large and small weights by about the same amount, which is few units in the last
//! place for the large and many for the small. So numbers below a floor are put on one even grid,
//! where the distance has a single distribution and fits a byte. The bits beneath the grid are
//! noise, and are stored as they are.

use fearless_simd::{dispatch, prelude::*, u8x64};

use super::float::{Float, load, store};
use super::{Content, Effort, Sample, bits, encode_plane, section, take_section};
use crate::tensor::simd::{level, vectorized};

/// The step that stands for any distance that a byte cannot hold.
const ESCAPE: u8 = 0x80;
const SAMPLE: usize = 2048;

#[derive(Clone, Copy)]
struct Grid {
    /// The lowest exponent field whose numbers keep all their bits.
    floor: u32,
    /// How many low bits are zero in every number, as in bf16 that was saved as f32.
    zeros: u32,
    /// The mantissa bits above those.
    mantissa: u32,
}

impl Grid {
    /// A number's cell, counted in order of value, and how many of its bits lie beneath the grid.
    #[inline(always)]
    fn cell<const W: usize>(self, number: u32) -> (i32, u32) {
        let top = number << (32 - 8 * W);
        let magnitude = (top << 1 >> (33 - 8 * W)).wrapping_shr(self.zeros);
        let exponent = magnitude.wrapping_shr(self.mantissa).max(1).min(self.floor);
        let beneath = self.floor.wrapping_sub(exponent).min(31);
        let cell = magnitude.wrapping_sub(exponent.wrapping_sub(1).wrapping_shl(self.mantissa)).wrapping_shr(beneath);
        (cell.cast_signed() ^ top.cast_signed() >> 31, beneath)
    }

    #[inline(always)]
    fn mask(self, beneath: u32) -> u32 {
        (!u32::MAX.wrapping_shl(beneath)).wrapping_shl(self.zeros)
    }

    /// The first number of a cell and the mask of its free bits. The cells around zero span many
    /// exponents, so for them only the sign is known.
    #[inline(always)]
    fn start<const W: usize>(self, cell: i32) -> (u32, u32, bool) {
        let index = (cell ^ cell >> 31).cast_unsigned();
        let leading = index.min(1_u32.wrapping_shl(self.mantissa)).cast_signed();
        let log = ((leading as f32).to_bits() >> 23).wrapping_sub(127);
        let beneath = self.mantissa.wrapping_sub(log).min(self.floor.wrapping_sub(1));
        let exponent = self.floor.wrapping_sub(1).wrapping_sub(beneath);
        let magnitude = index.wrapping_shl(beneath).wrapping_add(exponent.wrapping_shl(self.mantissa));
        let known = if index == 0 { 0 } else { u32::MAX };
        let sign = cell.cast_unsigned() >> 31 << (8 * W - 1);
        (sign | magnitude.wrapping_shl(self.zeros) & known, self.mask(beneath) & known, index == 0)
    }
}

/// Calls `visit` with the position of each flag that is set. The flags fill whole groups of 64.
fn for_flagged(flags: &[u8], mut visit: impl FnMut(usize)) {
    dispatch!(level(), simd => for (index, group) in flags.as_chunks::<64>().0.iter().enumerate() {
        let mut set = u8x64::from_slice(simd, group).simd_eq(1).to_bitmask();
        while set != 0 {
            visit(64 * index + set.trailing_zeros() as usize);
            set &= set - 1;
        }
    });
}

struct Parts {
    steps: Vec<u8>,
    /// The numbers that escaped, and the magnitudes of those next to zero.
    verbatim: Vec<u8>,
    beneath: Vec<u8>,
}

fn split<const W: usize>(grid: Grid, block: &[u8], prediction: &[u8]) -> Parts {
    let (numbers, predicted) = (block.as_chunks::<W>().0, prediction.as_chunks::<W>().0);
    let len = numbers.len();
    let (mut steps, mut flags, mut masks) = (vec![0; len], vec![0; len.next_multiple_of(64)], vec![[0; W]; len]);
    vectorized! {
        let outputs = steps.iter_mut().zip(&mut flags).zip(&mut masks);
        for ((number, predicted), ((step, flag), mask)) in numbers.iter().zip(predicted).zip(outputs) {
            let (cell, beneath) = grid.cell::<W>(load(*number));
            let distance = cell.wrapping_sub(grid.cell::<W>(load(*predicted)).0);
            let escapes = distance.wrapping_add(127).cast_unsigned() > 254;
            let is_verbatim = escapes | (cell ^ cell >> 31 == 0);
            *step = if escapes { ESCAPE } else { distance as u8 };
            *flag = u8::from(is_verbatim);
            *mask = store(if is_verbatim { 0 } else { grid.mask(beneath) });
        }
    }
    let mut verbatim = Vec::new();
    for_flagged(&flags, |at| {
        let known_sign = u32::from(steps[at] != ESCAPE) << (8 * W - 1);
        verbatim.extend(store::<W>(load(numbers[at]) & !known_sign));
    });
    Parts { steps, verbatim, beneath: bits::gather(block, masks.as_flattened()) }
}

fn join<const W: usize>(
    grid: Grid,
    [steps, verbatim, beneath]: [&[u8]; 3],
    prediction: &[u8],
    block: &mut [u8],
) -> Option<()> {
    let (numbers, predicted) = (block.as_chunks_mut::<W>().0, prediction.as_chunks::<W>().0);
    let (mut flags, mut masks) = (vec![0; numbers.len().next_multiple_of(64)], vec![[0; W]; numbers.len()]);
    vectorized! {
        let outputs = numbers.iter_mut().zip(&mut flags).zip(&mut masks);
        for ((&step, predicted), ((number, flag), mask)) in steps.iter().zip(predicted).zip(outputs) {
            let cell = grid.cell::<W>(load(*predicted)).0.wrapping_add(step.cast_signed().into());
            let (start, free, is_verbatim) = grid.start::<W>(if step == ESCAPE { 0 } else { cell });
            (*number, *mask, *flag) = (store(start), store(free), u8::from(is_verbatim));
        }
    }
    let count = vectorized!(flags.iter().fold(0_u32, |count, &flag| count.wrapping_add(flag.into())));
    let mut listed = vec![[0; W]; count as usize];
    super::decode(verbatim, &[], listed.as_flattened_mut())?;
    let mut listed = listed.iter();
    for_flagged(&flags, |at| numbers[at] = store(load(numbers[at]) | listed.next().map_or(0, |bits| load(*bits))));
    bits::scatter(beneath, masks.as_flattened(), block)
}

/// The grid that suits a block and its prediction.
pub struct Plan {
    float: Float,
    grid: Grid,
    /// What an element is expected to cost.
    pub bits: f32,
}

impl Plan {
    pub fn new(float: Float, block: &[u8], prediction: &[u8]) -> Self {
        let used = match float.width() {
            2 => {
                vectorized!(block.as_chunks::<2>().0.iter().fold(0, |used, number| used | u16::from_le_bytes(*number)))
                    .into()
            }
            _ => vectorized!(block.as_chunks::<4>().0.iter().fold(0, |used, number| used | load(*number))),
        };
        let zeros = used.trailing_zeros().min(float.mantissa_bits());
        let mantissa = float.mantissa_bits() - zeros;

        let [block, prediction] = [block, prediction].map(|bytes| float.sample(bytes, SAMPLE));
        let mut distances: Vec<f32> =
            float.values(&block).iter().zip(float.values(&prediction)).map(|(a, b)| (a - b).abs()).collect();
        let count = distances.len();
        let typical = *distances.select_nth_unstable_by(count * 3 / 4, f32::total_cmp).1;
        // At this floor a cell is about as wide as the typical distance.
        let coarse = (typical.to_bits() >> 23).cast_signed() - 127 + float.exponent_bias() + mantissa.cast_signed();
        let plan = |floor: i32| {
            let mut plan =
                Self { float, grid: Grid { floor: floor.clamp(1, 255).cast_unsigned(), zeros, mantissa }, bits: 0.0 };
            let parts = plan.split(&block, &prediction);
            let plain = 8 * parts.beneath.len() + 6 * parts.verbatim.len();
            plan.bits = Sample::of(&parts.steps).entropy() + plain as f32 / count as f32;
            plan
        };
        [coarse - 1, coarse - 2, coarse - 3, 1]
            .map(plan)
            .into_iter()
            .min_by(|a, b| a.bits.total_cmp(&b.bits))
            .expect("four plans")
    }

    fn split(&self, block: &[u8], prediction: &[u8]) -> Parts {
        (if self.float.width() == 2 { split::<2> } else { split::<4> })(self.grid, block, prediction)
    }

    pub fn encode(&self, block: &[u8], prediction: &[u8], encoded: &mut Vec<u8>) {
        let Parts { steps, verbatim, beneath } = self.split(block, prediction);
        encoded.extend([self.grid.floor as u8, self.grid.zeros as u8]);
        section(encoded, |encoded| encode_plane(&steps, Effort::Smallest, encoded));
        section(encoded, |encoded| encoded.extend(super::encode(&verbatim, Content::Floats(self.float))));
        encoded.extend(beneath);
    }
}

#[must_use]
pub fn decode(float: Float, encoded: &[u8], prediction: &[u8], block: &mut [u8]) -> Option<()> {
    let &[floor @ 1..=255, zeros, ref rest @ ..] = encoded else { return None };
    let grid =
        Grid { floor: floor.into(), zeros: zeros.into(), mantissa: float.mantissa_bits().checked_sub(zeros.into())? };
    let (mut rest, mut steps) = (rest, vec![0; block.len() / float.width()]);
    super::decode_plane(take_section(&mut rest)?, &mut steps)?;
    let verbatim = take_section(&mut rest)?;
    (if float.width() == 2 { join::<2> } else { join::<4> })(grid, [&steps, verbatim, rest], prediction, block)
}
