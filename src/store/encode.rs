//! Chooses how a new block is stored: from its sources, from a relative, or by itself.
//!
//! Invariant: an encoding's level is one more than the sum of its bases' levels. So it counts the
//! blocks that a read decodes, and chains of bases cannot loop.

use std::sync::Arc;

use super::Store;
use super::codec::{self, Base, Content, Float, Predictor};
use super::cut::BlockRef;
use super::pack::{Entry, MAX_LEVEL};
use super::read::Block;
use super::sketch::{Relatives, Sketch};
use crate::format::{Formula, Hint};
use crate::record::BlockId;
use crate::{Error, Result};

/// A block is at most two differences away from one that stands alone.
const MAX_RELATIVE_LEVEL: u8 = 2;
/// A difference is slower to read, so it must save this many bits an element.
const WORTHWHILE_BITS: f32 = 0.75;
/// Successive checkpoints drift from the ancestor that they are coded against. At this many bits
/// more than the nearest block would cost, one pays for becoming the ancestor of those that follow.
const DRIFT_BITS: f32 = 1.25;

pub struct Encoded {
    pub entry: Entry,
    pub bytes: Vec<u8>,
}

/// The bytes of an encoding, and the blocks that it rests on.
type Derived = (Vec<u8>, Vec<Arc<Block>>);

impl Store {
    /// An encoding that has been decoded and compared with `bytes`, or `None` if the store has one.
    pub(super) fn encode(
        &self,
        block: BlockRef,
        bytes: &[u8],
        content: Content,
        hint: Option<Hint>,
        relatives: &Relatives,
    ) -> Result<Option<Encoded>> {
        // This process has just read it from the store and checked it, as when a tensor is copied.
        if self.recent.get(block.id).is_some() && self.index()?.is_whole(block.id) {
            return Ok(None);
        }
        let mut decoded = vec![0; bytes.len()];
        // The user may delete the original next, so a stored copy is trusted only after it is read.
        for location in self.locations(block.id)? {
            if self
                .bases(&location)
                .and_then(|bases| location.decode(&location.encoded()?, &bases, &mut decoded))
                .is_ok()
                && decoded == bytes
            {
                return Ok(None);
            }
        }
        let float = if let Content::Floats(float) = content { Some(float) } else { None };
        let sketch = float.and_then(|float| Sketch::of(float, bytes));
        // A repair stands alone, so that it serves whatever rested on the lost encoding.
        let is_repair = self.index()?.knows_of(block.id);
        let derived = float.filter(|_| !is_repair).and_then(|float| {
            let from_sources = hint.and_then(|hint| self.code_from_sources(float, bytes, &hint));
            from_sources
                .or_else(|| self.code_from_relative(float, bytes, relatives.nearest(sketch.as_ref()?, bytes.len())?))
        });
        let (encoded, bases) = derived.unwrap_or_else(|| (codec::encode(bytes, content), Vec::new()));

        if codec::decode(&encoded, &Block::bytes_of(&bases), &mut decoded).is_none() || decoded != bytes {
            return Err(Error::environment(format!("block {} does not decode to what was encoded", block.id.short()))
                .hint("nothing was stored; test this machine's memory, and report the fault if it repeats"));
        }
        let entry = Entry {
            id: block.id,
            offset: 0,
            stored: encoded.len() as u32,
            size: block.size,
            level: 1 + bases.iter().map(|base| base.level).sum::<u8>(),
            bases: bases.iter().map(|base| base.id).collect(),
            sketch: sketch.map(Box::new),
        };
        Ok(Some(Encoded { entry, bytes: encoded }))
    }

    fn code_from_sources(&self, float: Float, bytes: &[u8], hint: &Hint) -> Option<Derived> {
        let level_of = |id| Some(usize::from(self.index().ok()?.lowest(id)?.entry.level));
        let levels = hint.sources.iter().map(|source| level_of(source.block)).sum::<Option<usize>>()?;
        (levels < MAX_LEVEL.into()).then_some(())?;
        self.recent.grow_unless_held(hint.sources.iter().map(|source| source.block));
        let blocks: Vec<_> = hint.sources.iter().map(|source| self.block(source.block).ok()).collect::<Option<_>>()?;
        (blocks.iter().map(|block| usize::from(block.level)).sum::<usize>() < MAX_LEVEL.into()).then_some(())?;

        let mut bases = Vec::new();
        for (source, block) in hint.sources.iter().zip(&blocks) {
            bases.push(Base {
                bytes: &block.bytes,
                stored: Float::of(source.stored)?,
                rounded: Float::of(source.rounded)?,
            });
        }
        let plan = Predictor::new(float, &hint.formula, bases, bytes.len())?.plan(bytes);
        let encoded = (plan.bits() < 3.0 * float.width() as f32).then(|| plan.encode())?;
        // For a tiny tensor, naming the sources costs more than the values.
        (encoded.len() + size_of::<BlockId>() * blocks.len() < bytes.len()).then_some((encoded, blocks))
    }

    /// Codes against `nearest`, or if that lies too deep, against what it rests on.
    fn code_from_relative(&self, float: Float, bytes: &[u8], nearest: &Arc<Entry>) -> Option<Derived> {
        let mut affordable = codec::bits_alone(float, bytes) - WORTHWHILE_BITS;
        let (mut relative, mut least) = (nearest.clone(), None);
        for depth in 0..MAX_LEVEL {
            let (block, stored) = (self.block(relative.id).ok()?, relative.sketch.as_ref()?.float);
            let base = Base { bytes: &block.bytes, stored, rounded: stored };
            let formula = Formula::COPY;
            let plan = Predictor::new(float, &formula, vec![base], bytes.len())?.plan(bytes);
            let least = *least.get_or_insert(plan.bits());
            // Drift counts only among differences. A merge is never a base, however near.
            if nearest.bases.len() == 1 {
                affordable = affordable.min(least + DRIFT_BITS * f32::from(MAX_RELATIVE_LEVEL));
            }
            let is_last = block.level == 1;
            let has_drifted = !is_last && plan.bits() > least + DRIFT_BITS;
            if block.level <= MAX_RELATIVE_LEVEL && plan.bits() < affordable && (depth == 0 || !has_drifted) {
                return Some((plan.encode(), vec![block.clone()]));
            }
            let index = self.index().ok()?;
            relative = index.lowest(*relative.bases.first()?)?.entry.clone();
        }
        None
    }
}
