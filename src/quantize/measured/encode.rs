//! Runs the calibration's text through the model again, and encodes each matrix as its inputs' moments
//! come to hand. Those are about as large as the model, so they are never stored.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use rayon::prelude::*;

use crate::Result;
use crate::format::{Tensor, TensorInfo};
use crate::parallel::{spans, waves};
use crate::quantize::Inputs;
use crate::quantize::calibrate::requests;
use crate::quantize::calibration::{Calibration, Field};
use crate::quantize::cost::{self, RowFeedback};
use crate::tensor::Dtype;
use crate::tensor::product::View;
use crate::tensor::rounding::{Effort, Feedback};
use crate::tensor::symmetric::Lower;
use crate::workshop::{Shelf, Workshop};

/// Rows that are rounded at once, where nothing flows between them.
const ROWS_AT_ONCE: usize = 2048;

/// Tensors that are ready, by name and type.
pub type Encoded = HashMap<(String, Dtype), Tensor>;

struct Encoder<'a> {
    inputs: &'a Inputs,
    calibration: &'a Calibration,
    wanted: BTreeMap<&'a str, Vec<Dtype>>,
    effort: Effort,
    shelf: Arc<Shelf>,
}

impl Encoder<'_> {
    /// The band's bytes. Its groups go from the last to the first, each making up for those done.
    fn band(&self, weights: &[f32], rows: &RowFeedback, columns: &Feedback, dtype: Dtype) -> Vec<u8> {
        let width = weights.len() / rows.order.len();
        let (row_bytes, decode) = (dtype.bytes_for(width), dtype.decoder().expect("a native type"));
        let mut targets: Vec<f32> =
            rows.order.iter().flat_map(|row| &weights[row * width..][..width]).copied().collect();
        let mut bytes = vec![0; dtype.bytes_for(weights.len())];
        for group in rows.groups.iter().rev() {
            let (mut encoded, mut errors) = (vec![0; group.len() * row_bytes], vec![0.0; group.len() * width]);
            columns.encode(dtype, self.effort, &targets[group.start * width..group.end * width], &mut encoded);
            decode(&encoded, &mut errors);
            for ((&row, encoded), errors) in
                rows.order[group.clone()].iter().zip(encoded.chunks(row_bytes)).zip(errors.chunks_mut(width))
            {
                bytes[row * row_bytes..][..row_bytes].copy_from_slice(encoded);
                errors.iter_mut().zip(&weights[row * width..]).for_each(|(error, weight)| *error = weight - *error);
            }
            rows.feed(group, View::new(&errors, width), &mut targets);
        }
        bytes
    }

    /// The matrix in each type that is wanted of it.
    fn matrix(&self, tensor: &Tensor, columns: &Feedback) -> Result<Vec<Tensor>> {
        let (info, rescaled) = (&tensor.info, self.inputs.rescaling.apply(tensor));
        let (width, mut bands) = (info.row_len(), Vec::new());
        let Some(types) = self.wanted.get(info.name.as_str()) else { return Ok(Vec::new()) };
        if self.calibration.has(&info.name, Field::RowCorrelations) {
            let (correlations, energies) =
                (self.calibration.get(info, Field::RowCorrelations)?, self.calibration.get(info, Field::Rows)?);
            let (divisors, mut rest) = (self.inputs.rescaling.divisors(info), &correlations[..]);
            for band in cost::bands(info) {
                let triangle = rest.split_off(..band.len() * (band.len() + 1) / 2).expect("its size was checked");
                let tokens = self.calibration.token_count();
                bands
                    .push((RowFeedback::new(triangle, &energies[band.clone()], &divisors[band.clone()], tokens), band));
            }
        }
        let as_type = |&dtype: &Dtype| {
            self.shelf.put_with(TensorInfo { dtype, ..info.clone() }, |write| {
                if bands.is_empty() {
                    return spans(info.elements(), ROWS_AT_ONCE * width).try_for_each(|span| {
                        let mut bytes = vec![0; dtype.bytes_for(span.len())];
                        columns.encode(dtype, self.effort, &rescaled.read_values(span)?, &mut bytes);
                        write(&bytes)
                    });
                }
                let of_band = |(rows, band): &(RowFeedback, std::ops::Range<usize>)| {
                    Ok(self.band(&rescaled.read_values(band.start * width..band.end * width)?, rows, columns, dtype))
                };
                bands.par_iter().map(of_band).collect::<Result<Vec<_>>>()?.iter().try_for_each(|bytes| write(bytes))
            })
        };
        types.iter().map(as_type).collect()
    }

    /// The matrices that share an input with these moments.
    fn site(&self, matrices: &[&Tensor], moments: Lower) -> Result<Vec<Tensor>> {
        let scales = self.inputs.rescaling.scales(&matrices[0].info);
        let columns = cost::column_feedback(&moments, &scales, self.calibration.token_count());
        drop(moments);
        Ok(matrices.par_iter().map(|tensor| self.matrix(tensor, &columns)).collect::<Result<Vec<_>>>()?.concat())
    }
}

impl Inputs {
    /// Whether this tensor, as this type, is rounded with error feedback.
    pub(in crate::quantize) fn feeds_back(&self, name: &str, dtype: Dtype) -> bool {
        Feedback::covers(dtype)
            && self.calibration.as_ref().is_some_and(|calibration| calibration.has(name, Field::Rows))
    }

    /// One pass serves any number of types for each tensor.
    pub(in crate::quantize) fn encode_with_feedback(
        &self,
        wanted: &BTreeSet<(String, Dtype)>,
        effort: Effort,
        workshop: &Workshop,
    ) -> Result<Encoded> {
        let Some(calibration) = self.calibration.as_ref().filter(|_| !wanted.is_empty()) else {
            return Ok(Encoded::new());
        };
        let (model, mut by_name) = (&self.source.model, BTreeMap::<_, Vec<_>>::new());
        wanted.iter().for_each(|(name, dtype)| by_name.entry(name.as_str()).or_default().push(*dtype));
        let tensor = |name: &str| model.tensor(name).expect("a tensor of the model");
        let bytes = wanted.iter().map(|(name, dtype)| dtype.bytes_for(tensor(name).info.elements()) as u64).sum();
        let encoder = Encoder { inputs: self, calibration, wanted: by_name, effort, shelf: workshop.shelf(bytes)? };
        let decoder = self.source.decoder()?;
        let is_wanted = |name: &String| encoder.wanted.contains_key(name.as_str());

        let mut halves = decoder.halves();
        while halves
            .pop_if(|half| !decoder.sites(*half).iter().flat_map(|site| &site.matrices).any(is_wanted))
            .is_some()
        {}
        let (task, mut encoded) = (workshop.task("Rounding with error feedback", halves.len() + 1), Vec::new());
        let slabs = decoder.embed(&requests(&calibration.chunks()?))?;
        for half in halves {
            let (sublayer, mut sites) = (decoder.load(half, &slabs, false)?, Vec::new());
            for (at, site) in
                decoder.sites(half).into_iter().enumerate().filter(|(_, site)| site.matrices.iter().any(is_wanted))
            {
                let matrices: Vec<_> = site.matrices.iter().map(|name| tensor(name)).collect();
                let (weights, moments) = (
                    calibration.get(&matrices[0].info, Field::TokenWeights)?,
                    Lower::zeros(matrices[0].info.row_len()),
                );
                sites.push((at, matrices, moments, weights));
            }
            let mut token = 0;
            waves(
                slabs.len(),
                |at| sublayer.forward(&slabs[at]),
                |slab, inputs| {
                    sites.par_iter_mut().for_each(|(at, _, moments, weights)| {
                        cost::add_weighted(moments, &inputs[*at], &weights[token..])
                    });
                    token += slabs[slab].rows();
                },
            )?;
            drop(sublayer);
            let of_site = |(_, matrices, moments, _): (_, Vec<_>, _, _)| encoder.site(&matrices, moments);
            encoded.extend(sites.into_par_iter().map(of_site).collect::<Result<Vec<_>>>()?.concat());
            task.advance(1);
        }
        for end in encoder.wanted.keys().filter(|name| calibration.has(name, Field::Moments)).map(|name| tensor(name)) {
            let moments = Lower::from_triangle(end.info.row_len(), &calibration.get(&end.info, Field::Moments)?);
            encoded.extend(encoder.site(&[end], moments)?);
        }
        Ok(encoded.into_iter().map(|tensor| ((tensor.info.name.clone(), tensor.info.dtype), tensor)).collect())
    }
}
