//! Multiplies a matrix's columns, and divides whatever makes its input, so the function stays the same.

use std::collections::HashMap;
use std::sync::Arc;

use crate::Result;
use crate::format::output::OutputTensor;
use crate::format::{Tensor, TensorInfo};
use crate::quantize::calibration::{Calibration, Field};
use crate::runtime::Decoder;

/// By tensor name. The default changes nothing.
#[derive(Default)]
pub struct Rescaling {
    scales: HashMap<String, Arc<[f32]>>,
    /// For rows, or for the elements of a vector. Any past the end are left alone.
    divisors: HashMap<String, Arc<[f32]>>,
}

fn rows_of(info: &TensorInfo) -> usize {
    info.shape.first().copied().unwrap_or(1)
}

impl Rescaling {
    pub fn new(decoder: &Decoder, calibration: &Calibration) -> Result<Self> {
        let (mut rescaling, model) = (Self::default(), &decoder.network.model);
        for site in decoder.halves().into_iter().flat_map(|half| decoder.sites(half)) {
            let (Some(origin), Some(first)) = (site.origin, model.tensor(&site.matrices[0])) else { continue };
            let mut divisors = vec![1.0; origin.rows.iter().max().map_or(0, |last| last + 1)];
            origin
                .rows
                .iter()
                .zip(calibration.get(&first.info, Field::Scales)?)
                .for_each(|(&row, scale)| divisors[row] = scale);
            let (scales, divisors): (Arc<[f32]>, Arc<[f32]>) =
                (origin.rows.iter().map(|&row| divisors[row]).collect(), divisors.into());
            rescaling.scales.extend(site.matrices.into_iter().map(|name| (name, scales.clone())));
            rescaling
                .divisors
                .extend(["weight", "bias"].map(|part| (format!("{}.{part}", origin.stem), divisors.clone())));
        }
        Ok(rescaling)
    }

    pub fn scales(&self, info: &TensorInfo) -> Vec<f32> {
        self.scales.get(&info.name).map_or(vec![1.0; info.elements() / rows_of(info)], |scales| scales.to_vec())
    }

    pub fn divisors(&self, info: &TensorInfo) -> Vec<f32> {
        let mut divisors = self.divisors.get(&info.name).map_or(Vec::new(), |divisors| divisors.to_vec());
        divisors.resize(rows_of(info), 1.0);
        divisors
    }

    pub fn apply(&self, tensor: &Tensor) -> Tensor {
        let (source, info) = (tensor.clone(), &tensor.info);
        if !self.scales.contains_key(&info.name) && !self.divisors.contains_key(&info.name) {
            return source;
        }
        let (scales, divisors) = (self.scales(info), self.divisors(info));
        let compute = move |range: std::ops::Range<usize>| {
            let (mut values, mut at) = (Vec::with_capacity(range.len()), range.start);
            source.for_strips(range, |_, strip| values.extend_from_slice(strip))?;
            let mut rest = &mut values[..];
            while let Some(part) =
                rest.split_off_mut(..rest.len().min(scales.len() - at % scales.len())).filter(|part| !part.is_empty())
            {
                let inverse = divisors[at / scales.len()].recip();
                part.iter_mut().zip(&scales[at % scales.len()..]).for_each(|(value, scale)| *value *= scale * inverse);
                at += part.len();
            }
            Ok(values)
        };
        OutputTensor::computed(info.name.clone(), info.shape.clone(), compute).into_tensor()
    }
}
