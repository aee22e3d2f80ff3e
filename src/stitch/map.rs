//! Donor maps such as `15-17:b:ffn+attn,31:c`, and lists of blocks such as `0-8,11`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, text};

const MAX_BLOCK: usize = 4095;
const TISSUES: [&str; 5] = ["ffn", "attn", "ssm", "norm", "ln"];

/// Part of one block, from one donor.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Take {
    pub donor: String,
    /// `None` is the whole block.
    pub tissue: Option<String>,
}

impl Take {
    /// A tensor's tissue is the first of `ffn`, `attn` and `ssm` in its name, or else `norm`.
    /// `ln` takes every norm, whatever its tissue.
    pub fn selects(&self, tensor: &str) -> bool {
        match self.tissue.as_deref() {
            None => true,
            Some("ln") => tensor.contains("norm"),
            Some(tissue) => tissue == *TISSUES[..3].iter().find(|tissue| tensor.contains(*tissue)).unwrap_or(&"norm"),
        }
    }
}

pub type Map = BTreeMap<usize, BTreeSet<Take>>;

/// What a block takes, in map syntax less the block.
pub fn describe(takes: &BTreeSet<Take>) -> String {
    let takes: Vec<_> = takes.iter().collect();
    let of_donor = |takes: &[&Take]| {
        let tissues: Vec<_> = takes.iter().filter_map(|take| take.tissue.as_deref()).collect();
        if tissues.len() < takes.len() {
            takes[0].donor.clone()
        } else {
            format!("{}:{}", takes[0].donor, tissues.join("+"))
        }
    };
    takes.chunk_by(|a, b| a.donor == b.donor).map(of_donor).collect::<Vec<_>>().join(" and ")
}

fn entries(list: &str) -> impl Iterator<Item = String> {
    list.split(',')
        .map(|entry| entry.split_whitespace().collect::<String>().to_lowercase())
        .filter(|entry| !entry.is_empty())
}

/// Both ends count, in either order.
fn range(text: &str) -> Result<std::ops::RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match [first, last].map(|end| end.parse::<usize>().ok().filter(|&block| block <= MAX_BLOCK)) {
        [Some(first), Some(last)] => Ok(first.min(last)..=first.max(last)),
        _ => Err(Error::input(format!("{text:?} is not a block or a range of blocks"))
            .hint("write a number such as 15, or a range such as 15-17")),
    }
}

pub fn parse_blocks(list: &str) -> Result<BTreeSet<usize>> {
    Ok(entries(list).map(|entry| range(&entry)).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

pub fn parse_map(list: &str) -> Result<Map> {
    let mut map = Map::new();
    for entry in entries(list) {
        let (blocks, donor, tissues) = match entry.split(':').collect::<Vec<_>>()[..] {
            [blocks, donor] => (blocks, donor, vec![None]),
            [blocks, donor, tissues] => (blocks, donor, tissues.split('+').map(Some).collect()),
            _ => {
                return Err(Error::input(format!("{entry:?} is not a map entry"))
                    .hint("write BLOCK[-BLOCK]:DONOR[:TISSUE[+TISSUE]], as in 15-17:b:ffn+attn"));
            }
        };
        if let Some(unknown) = tissues.iter().flatten().find(|tissue| !TISSUES.contains(tissue)) {
            return Err(Error::input(format!("{entry:?} names the unknown tissue {unknown:?}"))
                .hint(text::suggest(unknown, TISSUES)));
        }
        for block in range(blocks)? {
            map.entry(block)
                .or_default()
                .extend(tissues.iter().map(|tissue| Take { donor: donor.into(), tissue: tissue.map(String::from) }));
        }
    }
    Ok(map)
}
