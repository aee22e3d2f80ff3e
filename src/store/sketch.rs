//! Finds the stored block that is nearest to a new one, from a few of its elements.
//!
//! Training flips few signs, so relatives share runs of them. Names, files and formats play no part.

use std::sync::Arc;

use super::codec::Float;
use super::pack::Entry;

/// Smaller blocks are a negligible share of any model.
const MIN_ELEMENTS: usize = 1024;
const SIGNS: usize = 128;
const VALUES: usize = 16;
/// Blocks are candidates if they agree on all the signs in any one band.
const BANDS: usize = 10;
const BAND_BITS: usize = 12;
/// Unrelated blocks differ in half their signs, give or take six.
const MAX_FLIPS: u32 = 36;
/// Only the latest blocks in a bucket are looked at, so that a search takes bounded time.
const MAX_SEARCHED: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Sketch {
    pub float: Float,
    signs: u128,
    values: [f32; VALUES],
}

impl Sketch {
    pub const BYTES: usize = 1 + SIGNS / 8 + 4 * VALUES;

    pub fn of(float: Float, block: &[u8]) -> Option<Self> {
        (block.len() >= MIN_ELEMENTS * float.width()).then(|| {
            let sample = float.values(&float.sample(block, SIGNS));
            let signs = sample.iter().rfold(0, |signs, value| signs << 1 | u128::from(value.is_sign_negative()));
            Self { float, signs, values: std::array::from_fn(|index| sample[index * SIGNS / VALUES]) }
        })
    }

    pub fn write(&self, bytes: &mut Vec<u8>) {
        bytes.push(self.float as u8);
        bytes.extend(self.signs.to_le_bytes());
        bytes.extend(self.values.iter().flat_map(|value| value.to_le_bytes()));
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (&float, rest) = bytes.split_first()?;
        let (signs, values) = rest.split_first_chunk()?;
        let values: [[u8; 4]; VALUES] = values.as_chunks().0.try_into().ok()?;
        Some(Self {
            float: Float::from_code(float)?,
            signs: u128::from_le_bytes(*signs),
            values: values.map(f32::from_le_bytes),
        })
    }

    fn buckets(&self) -> impl Iterator<Item = usize> {
        (0..BANDS).map(|band| band << BAND_BITS | (self.signs >> (band * BAND_BITS)) as usize & ((1 << BAND_BITS) - 1))
    }

    fn distance(&self, other: &Self) -> f32 {
        self.values.iter().zip(&other.values).map(|(a, b)| (a - b).abs().min(f32::MAX)).sum()
    }
}

/// Sketched blocks, oldest first.
pub struct Relatives {
    entries: Vec<Arc<Entry>>,
    buckets: Vec<Vec<u32>>,
}

impl Relatives {
    pub fn new<'a>(entries: impl Iterator<Item = &'a Arc<Entry>>) -> Self {
        let mut relatives = Self { entries: Vec::new(), buckets: vec![Vec::new(); BANDS << BAND_BITS] };
        for (entry, sketch) in entries.filter_map(|entry| Some((entry, entry.sketch.as_ref()?))) {
            sketch.buckets().for_each(|bucket| relatives.buckets[bucket].push(relatives.entries.len() as u32));
            relatives.entries.push(entry.clone());
        }
        relatives
    }

    /// Of blocks that are equally near, the latest.
    pub fn nearest(&self, sketch: &Sketch, size: usize) -> Option<&Arc<Entry>> {
        let candidates = sketch.buckets().flat_map(|bucket| self.buckets[bucket].iter().rev().take(MAX_SEARCHED));
        let measure = |&index: &u32| {
            let entry = &self.entries[index as usize];
            let other = entry.sketch.as_ref()?;
            let is_alike = (other.signs ^ sketch.signs).count_ones() <= MAX_FLIPS
                && entry.size as usize / other.float.width() == size / sketch.float.width();
            is_alike.then(|| (sketch.distance(other).to_bits(), std::cmp::Reverse(index)))
        };
        candidates.filter_map(measure).min().map(|(_, index)| &self.entries[index.0 as usize])
    }
}
