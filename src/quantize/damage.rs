//! The teacher's builds: every layer's matrices at one type, and then each group in turn at a lower one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use super::calibration::Field;
use super::imatrix::{self, mean};
use super::mix::fitting;
use super::{Combine, Inputs, Rounding, Weighting, class, encode, gnom, measured, queue};
use crate::format::output::OutputTensor;
use crate::format::{Files, Tensor, TensorInfo, gguf};
use crate::tensor::{BLOCK_ELEMENTS, Dtype, layer_of};
use crate::workshop::{Shelf, Workshop};
use crate::{Error, Result};

/// Tensors that share an input, and so are lowered together.
pub struct Unit {
    /// As the queue's label files name it.
    pub tag: String,
    pub tensors: Vec<String>,
}

pub struct Teacher {
    inputs: Inputs,
    /// The baseline's type, and the lower one.
    types: [Dtype; 2],
    pub units: Vec<Unit>,
    baseline: HashMap<String, Tensor>,
}

/// The embedding and the output are never lowered, so their error would only add noise to each label.
fn is_in_baseline(info: &TensorInfo) -> bool {
    gguf::takes_main_type(info) && info.name.starts_with("blk.")
}

impl Teacher {
    /// `files` are the model, and then a calibration if `is_calibrated`, or else any imatrices.
    pub fn open(files: &[Files], is_calibrated: bool, types: [Dtype; 2]) -> Result<Self> {
        if let Some(dtype) = types.iter().find(|dtype| !dtype.is_encodable() || !dtype.is_quantized()) {
            return Err(
                Error::input(format!("damage cannot be measured at {dtype}")).hint("choose K, IQ4 or legacy types")
            );
        }
        let ([base, lower], bytes) = (types, |dtype: Dtype| dtype.bytes_for(256));
        if bytes(lower) >= bytes(base) {
            return Err(Error::input(format!("{lower} is not smaller than {base}"))
                .hint("give --drop a smaller type than --base"));
        }
        let rounding = is_calibrated.then_some(Rounding { effort: Default::default(), rescales: false });
        let inputs = Inputs::open(files, Weighting { imatrix_method: Combine::Max, rounding }, f64::INFINITY)?;
        let is_lowered = |Tensor { info, .. }: &Tensor| {
            is_in_baseline(info) && fitting(types[0], info.row_len()) != fitting(types[1], info.row_len())
        };
        let tensors = inputs.source.model.tensors().iter().enumerate().filter(|(_, tensor)| is_lowered(tensor));
        let unit = |members: Vec<(usize, &Tensor)>| {
            let tensors: Vec<_> = members.iter().map(|(_, tensor)| tensor.info.name.clone()).collect();
            Unit { tag: class::group_tag(tensors.iter().map(String::as_str)), tensors }
        };
        let mut units: Vec<_> = queue::tied(tensors.collect(), &inputs.imatrix).into_iter().map(unit).collect();
        units.sort_by_key(|unit| layer_of(&unit.tensors[0]).map(|(_, layer, _)| layer));
        Ok(Self { inputs, types, units, baseline: HashMap::new() })
    }

    fn members<'a>(&'a self, unit: &'a Unit) -> impl Iterator<Item = &'a Tensor> {
        unit.tensors.iter().filter_map(|name| self.inputs.source.model.tensor(name))
    }

    fn encode(&self, tensor: &Tensor, wanted: Dtype, shelf: &Arc<Shelf>) -> Result<Tensor> {
        let importance = self.inputs.imatrix.of(&tensor.info.name).map(imatrix::weights);
        shelf.keep(&encode::encoded(tensor.clone(), fitting(wanted, tensor.info.row_len()), importance)?.into_tensor())
    }

    /// The baseline, with this unit lowered. Reading it fails after the deadline, which ends any run of it.
    pub fn build(&mut self, unit: Option<usize>, deadline: Option<Instant>, workshop: &Workshop) -> Result<Files> {
        let (source, mut tensors) = (&self.inputs.source, Vec::new());
        let shelf = workshop.shelf(if self.baseline.is_empty() { source.model.bytes() / 2 } else { 0 })?;
        for tensor @ Tensor { info, .. } in source.model.tensors() {
            if is_in_baseline(info) && !self.baseline.contains_key(&info.name) {
                self.baseline.insert(info.name.clone(), self.encode(tensor, self.types[0], &shelf)?);
            }
            let tensor = match unit.filter(|&unit| self.units[unit].tensors.contains(&info.name)) {
                Some(_) => self.encode(tensor, self.types[1], &shelf)?,
                None => self.baseline.get(&info.name).unwrap_or(tensor).clone(),
            };
            tensors.push(OutputTensor::new(tensor.info.clone(), move |range, bytes| match deadline {
                Some(deadline) if Instant::now() > deadline => Err(Error::environment("the run ran out of time")),
                _ => tensor.read_into(range.start, bytes),
            }));
        }
        Ok(Files::single(gguf::file(source.model.name(), &source.metadata, tensors)))
    }

    /// The KLD that the calibration says lowering the unit adds.
    pub fn predicted_kld(&self, unit: &Unit) -> Result<Option<f64>> {
        let added = |tensor: &Tensor| {
            let types = self.types.map(|dtype| fitting(dtype, tensor.info.row_len()));
            let is_known = self
                .inputs
                .calibration
                .as_ref()
                .is_some_and(|calibration| calibration.has(&tensor.info.name, Field::Rows));
            is_known
                .then(|| {
                    measured::price::without_feedback(&self.inputs, tensor, types).map(|[base, lower]| lower - base)
                })
                .transpose()
        };
        self.members(unit).map(added).sum()
    }

    /// What Gnom knows of each unit.
    pub fn features(&self) -> Result<Vec<gnom::Features>> {
        let tensors = || self.units.iter().flat_map(|unit| self.members(unit));
        let importance = |tensor: &Tensor| {
            let entry = self.inputs.imatrix.of(&tensor.info.name).unwrap_or(&[1.0]);
            [mean(entry), entry.iter().copied().fold(0.0, f32::max).into()]
        };
        let scores: Vec<_> = [0, 1]
            .map(|which| gnom::Scaler::of(&tensors().map(|tensor| importance(tensor)[which]).collect::<Vec<_>>()))
            .into();
        let mut sizes: Vec<_> = tensors().map(|tensor| (tensor.info.elements() as f64).log10()).collect();
        sizes.sort_by(f64::total_cmp);
        let of_tensor = |tensor: &Tensor| -> Result<gnom::Features> {
            let (info, values) = (&tensor.info, tensor.read_values(0..tensor.info.elements().min(4 * BLOCK_ELEMENTS))?);
            let moment = |power: i32| {
                (values.iter().map(|&value| f64::from(value.abs()).powi(power)).sum::<f64>() / values.len() as f64)
                    .max(1e-60)
            };
            let ([usual, most], peak) =
                (importance(tensor), f64::from(values.iter().fold(1e-30, |peak, value| value.abs().max(peak))));
            let is = |kinds: &[&str]| f64::from(kinds.contains(&class::kind(&info.name).trim_end_matches("_exps")));
            let bits = self
                .types
                .map(|dtype| fitting(dtype, info.row_len()))
                .map(|dtype| 8.0 * dtype.block_bytes() as f64 / dtype.block_elements() as f64);
            Ok([
                is(&["attn_gate"]),
                is(&["attn_qkv", "attn_q", "attn_k", "attn_v"]),
                is(&["attn_output"]),
                is(&["ffn_gate"]),
                is(&["ffn_up"]),
                is(&["ffn_down"]),
                layer_of(&info.name)
                    .map_or(0.0, |(_, layer, _)| layer as f64 / self.inputs.source.count("block_count").max(1) as f64),
                (info.elements() as f64).log10() - sizes[sizes.len() / 2],
                scores[0].apply(usual),
                scores[1].apply(most),
                super::similarity::Dissimilarity::measure(tensor, None)?.at(Dtype::Q4_K),
                (most / usual.max(1e-30)).max(1.0).log10(),
                moment(2).sqrt().log10(),
                (moment(4) / moment(2).powi(2)).min(50.0),
                (peak / moment(1)).log10(),
                bits[0],
                bits[1],
            ])
        };
        let of_unit = |unit: &Unit| {
            let members = self.members(unit).map(of_tensor).collect::<Result<Vec<_>>>()?;
            Ok(std::array::from_fn(|at| {
                members.iter().map(|features| features[at]).sum::<f64>() / members.len() as f64
            }))
        };
        self.units.iter().map(of_unit).collect()
    }
}

/// How unevenly damage falls: 0 if all units take the same, and towards 1 if one takes it all.
pub fn gini(damages: &[f64]) -> f64 {
    let mut sorted: Vec<_> = damages.iter().map(|damage| damage.max(0.0)).collect();
    sorted.sort_by(f64::total_cmp);
    let (n, total) = (sorted.len() as f64, sorted.iter().sum::<f64>());
    if total == 0.0 {
        0.0
    } else {
        2.0 * sorted.iter().zip(1..).map(|(damage, rank)| damage * f64::from(rank)).sum::<f64>() / (n * total)
            - (n + 1.0) / n
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn gini_is_half_the_mean_difference_over_the_mean() {
        // Of the 16 ordered pairs of 0, 1, 2 and 5, the differences sum to 32.
        assert!((super::gini(&[5.0, -3.0, 1.0, 2.0]) - 32.0 / 16.0 / 2.0 / 2.0).abs() < 1e-12);
        assert_eq!(super::gini(&[-1.0, 0.0]), 0.0);
    }
}
