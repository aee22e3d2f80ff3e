//! Changes to the weights, by tensor and by layer.

use std::ops::Range;

use rayon::prelude::*;
use serde::Serialize;

use super::{Diff, Status};
use crate::Result;
use crate::arch::comparable;
use crate::format::{Model, Tensor};
use crate::parallel::{reduce_spans, spans};
use crate::progress::{Progress, Task, Unit};
use crate::tensor::{BLOCK_ELEMENTS, Dtype, STRIP_ELEMENTS, layer_of, reduce};

/// Figures are null where they are undefined, as the cosine of a tensor of zeros is.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Figures {
    pub cosine: f64,
    /// `|b - a| / |a|`.
    pub relative_l2: f64,
    pub largest_change: f64,
    /// The share of weights that are equal, from 0 to 1.
    pub equal_share: f64,
}

#[derive(Debug, Serialize)]
pub struct TensorChange {
    pub name: String,
    pub status: Status,
    pub dtype_a: Option<Dtype>,
    pub dtype_b: Option<Dtype>,
    pub shape_a: Option<Vec<usize>>,
    pub shape_b: Option<Vec<usize>>,
    /// Absent when the values cannot be paired or decoded.
    #[serde(flatten)]
    pub figures: Option<Figures>,
}

#[derive(Debug, Serialize)]
pub struct LayerChange {
    pub name: String,
    pub tensors: usize,
    pub changed: usize,
    #[serde(flatten)]
    pub figures: Option<Figures>,
}

#[derive(Clone, Copy, Default)]
struct Sums {
    energy_a: f64,
    energy_b: f64,
    distance: f64,
    largest: f64,
    equal: usize,
    count: usize,
    bytes_differ: bool,
}

impl Sums {
    fn and(self, other: Self) -> Self {
        Self {
            energy_a: self.energy_a + other.energy_a,
            energy_b: self.energy_b + other.energy_b,
            distance: self.distance + other.distance,
            largest: if other.largest > self.largest || other.largest.is_nan() { other.largest } else { self.largest },
            equal: self.equal + other.equal,
            count: self.count + other.count,
            bytes_differ: self.bytes_differ || other.bytes_differ,
        }
    }

    fn figures(&self) -> Option<Figures> {
        let dot = (self.energy_a + self.energy_b - self.distance) / 2.0;
        let unmoved = self.distance == 0.0;
        (self.count > 0).then(|| Figures {
            cosine: if unmoved { 1.0 } else { (dot / (self.energy_a * self.energy_b).sqrt()).clamp(-1.0, 1.0) },
            relative_l2: if unmoved { 0.0 } else { (self.distance / self.energy_a).sqrt() },
            largest_change: self.largest,
            equal_share: self.equal as f64 / self.count as f64,
        })
    }
}

fn measure(a: &Tensor, b: &Tensor, span: Range<usize>) -> Result<Sums> {
    let (bytes_a, bytes_b) = (a.read_bytes(span.clone())?, b.read_bytes(span.clone())?);
    let (dtype_a, dtype_b) = (a.info.dtype, b.info.dtype);
    let mut sums = Sums { bytes_differ: dtype_a != dtype_b || bytes_a != bytes_b, ..Sums::default() };
    let (Some(decode_a), Some(decode_b)) = (dtype_a.decoder(), dtype_b.decoder()) else { return Ok(sums) };
    let (mut ours, mut theirs) = ([0.0; STRIP_ELEMENTS], [0.0; STRIP_ELEMENTS]);
    for strip in spans(span.len(), STRIP_ELEMENTS) {
        let (ours, theirs, count) = (&mut ours[..strip.len()], &mut theirs[..strip.len()], strip.len());
        decode_a(&bytes_a[dtype_a.bytes_for(strip.start)..], ours);
        let energy_a = reduce::energy(ours);
        let mut next = Sums { energy_a, energy_b: energy_a, equal: count, count, ..Sums::default() };
        if sums.bytes_differ {
            decode_b(&bytes_b[dtype_b.bytes_for(strip.start)..], theirs);
            (next.energy_b, next.distance) = (reduce::energy(theirs), reduce::squared_distance(ours, theirs));
            (next.largest, next.equal) =
                (reduce::largest_difference(ours, theirs).into(), reduce::count_equal(ours, theirs));
        }
        sums = sums.and(next);
    }
    // Wide values that differ can be equal in f32.
    if dtype_a == dtype_b && dtype_a != Dtype::F32 && dtype_a.block_elements() == 1 && dtype_a.block_bytes() >= 4 {
        sums.equal = bytes_a
            .chunks(dtype_a.block_bytes())
            .zip(bytes_b.chunks(dtype_a.block_bytes()))
            .filter(|(a, b)| a == b)
            .count();
    }
    Ok(sums)
}

pub fn compare(a: &Model, b: &Model, diff: &mut Diff, progress: &dyn Progress) -> Result<()> {
    let (ours, theirs) = (comparable(a, b), comparable(b, a));
    let mut names: Vec<_> = ours.keys().chain(theirs.keys().filter(|name| !ours.contains_key(*name))).collect();
    names.sort_by_key(|name| layer_of(name).unwrap_or((name, 0, "")));
    let task = Task::begin(progress, "Comparing", names.len() as u64, Unit::Steps);

    let of_tensor = |name: &&String| {
        let (a, b) = (ours.get(*name), theirs.get(*name));
        let (status, sums) = match (a, b) {
            (Some(a), Some(b)) if a.info.shape == b.info.shape => {
                let sums = reduce_spans(a.info.elements(), BLOCK_ELEMENTS, &|span| measure(a, b, span), &Sums::and)?;
                (if sums.bytes_differ { Status::Changed } else { Status::Same }, sums)
            }
            (Some(_), Some(_)) => (Status::Reshaped, Sums::default()),
            (Some(_), None) => (Status::Removed, Sums::default()),
            (None, _) => (Status::Added, Sums::default()),
        };
        task.advance(1);
        let [dtype_a, dtype_b] = [a, b].map(|tensor| tensor.map(|tensor| tensor.info.dtype));
        let [shape_a, shape_b] = [a, b].map(|tensor| tensor.map(|tensor| tensor.info.shape.clone()));
        Ok((
            TensorChange { name: (*name).clone(), status, dtype_a, dtype_b, shape_a, shape_b, figures: sums.figures() },
            sums,
        ))
    };
    let measured: Vec<(TensorChange, Sums)> = names.par_iter().map(of_tensor).collect::<Result<_>>()?;

    let layer = |name: &str| layer_of(name).map_or(name.into(), |(prefix, layer, _)| format!("{prefix}{layer}"));
    let total = |group: &[(TensorChange, Sums)]| {
        group.iter().fold(Sums::default(), |total, (_, sums)| total.and(*sums)).figures()
    };
    for group in measured.chunk_by(|a, b| layer(&a.0.name) == layer(&b.0.name)) {
        let changed = group.iter().filter(|(tensor, _)| tensor.status != Status::Same).count();
        diff.layers.push(LayerChange {
            name: layer(&group[0].0.name),
            tensors: group.len(),
            changed,
            figures: total(group),
        });
    }
    diff.total = total(&measured);
    diff.tensors = measured.into_iter().map(|(tensor, _)| tensor).collect();
    Ok(())
}
