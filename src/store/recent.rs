//! Blocks that were lately decoded: a base serves several differences, a partly read block is
//! usually read on, and a merge's sources are wanted again when its result is encoded.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use super::read::Block;
use crate::parallel::lock;
use crate::record::BlockId;

const BYTES_PER_THREAD: usize = 12 << 20;
/// Room for the inputs that a merge keeps while it makes several passes.
const GROWN_BYTES: usize = 160 << 20;

#[derive(Default)]
struct Held {
    blocks: HashMap<BlockId, Arc<Block>>,
    order: VecDeque<BlockId>,
    bytes: usize,
    extra_room: usize,
}

#[derive(Default)]
pub struct Recent(Mutex<Held>);

impl Recent {
    pub fn get(&self, id: BlockId) -> Option<Arc<Block>> {
        lock(&self.0).blocks.get(&id).cloned()
    }

    pub fn keep(&self, block: &Arc<Block>) {
        let mut held = lock(&self.0);
        if held.blocks.insert(block.id, block.clone()).is_none() {
            held.order.push_back(block.id);
            held.bytes += block.bytes.len();
        }
        while held.bytes > BYTES_PER_THREAD * rayon::current_num_threads() + held.extra_room
            && let Some(oldest) = held.order.pop_front()
        {
            held.bytes -= held.blocks.remove(&oldest).map_or(0, |block| block.bytes.len());
        }
    }

    /// A small cache stays in the processor's, so it grows only once it has proved too small.
    pub fn grow_unless_held(&self, mut ids: impl Iterator<Item = BlockId>) {
        let mut held = lock(&self.0);
        if !ids.all(|id| held.blocks.contains_key(&id)) {
            held.extra_room = (held.extra_room + (4 << 20)).min(GROWN_BYTES);
        }
    }
}
