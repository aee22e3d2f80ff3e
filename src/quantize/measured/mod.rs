//! Spends a budget where it lowers the predicted KLD most, and rounds with error feedback.

mod encode;
mod knapsack;
pub mod price;
mod rescale;

use rayon::prelude::*;
use serde::Serialize;

pub use encode::Encoded;
pub use rescale::Rescaling;

use super::choose::Allocation;
use super::mix::fitting;
use super::{Inputs, Source, class};
use crate::Result;
use crate::format::{Tensor, TensorInfo, gguf};
use crate::tensor::Dtype::{self, *};
use crate::workshop::Workshop;
use knapsack::Offer;

/// Every type that scruple can encode, decode and so price.
const TYPES: [Dtype; 12] = [Q2_K, Q3_K, IQ4_XS, IQ4_NL, Q4_0, Q4_K, Q4_1, Q5_0, Q5_K, Q5_1, Q6_K, Q8_0];
/// Where the curve of KLD against size is sampled, in bits a weight.
const CURVE_BITS: [f64; 10] = [3.0, 3.5, 4.0, 4.25, 4.5, 5.0, 5.5, 6.0, 7.0, 8.5];

#[derive(Clone, Debug, Serialize)]
pub struct Point {
    pub size: u64,
    pub kld: f64,
}

fn candidates(source: &Source, info: &TensorInfo, fixed: Option<Dtype>) -> Vec<Dtype> {
    // A prediction head is not run, so nothing is known of it.
    match fixed.or(class::in_prediction_head(&info.name, source).then_some(Q8_0)) {
        _ if !gguf::takes_main_type(info) => vec![info.dtype],
        Some(dtype) => vec![fitting(dtype, info.row_len())],
        None => {
            let fits = |dtype: &Dtype| info.row_len().is_multiple_of(dtype.block_elements());
            TYPES.into_iter().filter(fits).chain([if info.dtype == BF16 { BF16 } else { F16 }]).collect()
        }
    }
}

/// The fewest bytes that the tensors can take.
pub(super) fn least_bytes(source: &Source, fixed: &[Option<Dtype>]) -> u64 {
    let least = |(Tensor { info, .. }, &fixed): (&Tensor, _)| {
        candidates(source, info, fixed).into_iter().map(|dtype| gguf::padded_bytes(info, dtype)).min()
    };
    source.model.tensors().iter().zip(fixed).filter_map(least).sum()
}

/// Each tensor's types, with their bytes and their cost.
pub struct Prices {
    types: Vec<Vec<Dtype>>,
    offers: Vec<Vec<Offer>>,
    elements: usize,
}

impl Prices {
    /// `fixed` holds the types that are not the allocator's to choose.
    pub(super) fn new(inputs: &Inputs, fixed: &[Option<Dtype>], workshop: &Workshop) -> Result<Self> {
        let tensors = inputs.source.model.tensors();
        let task = workshop.task("Pricing the tensors", tensors.len());
        let offers_for = |(tensor, fixed): (&Tensor, &Option<Dtype>)| {
            let info = &tensor.info;
            let types = candidates(&inputs.source, info, *fixed);
            let costs = price::of(inputs, tensor, &types)?;
            let offers =
                types.iter().zip(costs).map(|(&dtype, cost)| Offer { bytes: gguf::padded_bytes(info, dtype), cost });
            task.advance(1);
            Ok((offers.collect(), types))
        };
        let (offers, types) = tensors.par_iter().zip(fixed).map(offers_for).collect::<Result<_>>()?;
        Ok(Self { types, offers, elements: tensors.iter().map(|tensor| tensor.info.elements()).sum() })
    }

    /// The cheapest types within `budget` bytes of tensor data, or else the smallest, and their cost.
    pub(super) fn allocate(&self, budget: u64) -> (Allocation, f64) {
        let chosen = knapsack::solve(&self.offers, budget);
        let offers = || self.offers.iter().zip(&chosen).map(|(offers, &at)| offers[at]);
        let types = self.types.iter().zip(&chosen).map(|(types, &at)| types[at]).collect();
        let allocation = Allocation {
            types,
            bytes: offers().map(|offer| offer.bytes).sum(),
            ceilings: Vec::new(),
            warnings: Vec::new(),
        };
        (allocation, offers().map(|offer| offer.cost).sum())
    }

    pub(super) fn curve(&self, header: u64) -> Vec<Point> {
        let point = |bits: &f64| {
            let (allocation, kld) = self.allocate((bits / 8.0 * self.elements as f64) as u64);
            Point { size: header + allocation.bytes, kld }
        };
        let mut points: Vec<_> = CURVE_BITS.par_iter().map(point).collect();
        points.dedup_by_key(|point| point.size);
        points
    }
}
