//! What each type would cost a tensor.

use crate::Result;
use crate::format::{Tensor, TensorInfo, gguf};
use crate::quantize::calibration::{Calibration, Field};
use crate::quantize::sample::{Costs, SAMPLED_ROWS, Sample};
use crate::quantize::{Inputs, class, imatrix};
use crate::tensor::Dtype;
use crate::tensor::rounding::Feedback;

/// Without gradients, the cost of a relative error is guessed from the tensor's kind. These are
/// the rounded medians of a calibration of SmolLM2-1.7B-Instruct.
fn usual_sensitivity(name: &str, inputs: &Inputs) -> f64 {
    let is_tied = inputs.source.model.tensor("output.weight").is_none();
    match class::kind(name).trim_end_matches("_exps").trim_end_matches("_shexp") {
        "token_embd" if !is_tied => 0.3,
        "output" | "token_embd" => 0.15 * inputs.source.count("block_count").max(1) as f64,
        "attn_q" | "attn_k" | "attn_output" => 0.06,
        "attn_v" | "attn_qkv" => 0.3,
        "ffn_down" => 0.19,
        _ => 0.14,
    }
}

/// Each type's error under the ordinary encoders, as a share of the tensor's energy.
fn plain_errors(inputs: &Inputs, tensor: &Tensor, costs: &Costs, types: &[Dtype]) -> Result<(Vec<f64>, f64)> {
    let weights = inputs.imatrix.of(&tensor.info.name).map(|_| imatrix::weights(&costs.columns).repeat(SAMPLED_ROWS));
    let sample = Sample::draw(tensor, costs)?;
    let error = |&dtype: &Dtype| {
        sample.relative_error(dtype, &costs.columns, |values, bytes| dtype.encode(values, weights.as_deref(), bytes))
    };
    Ok((types.iter().map(error).collect(), sample.total))
}

fn guessed(inputs: &Inputs, tensor: &Tensor, types: &[Dtype]) -> Result<Vec<f64>> {
    let (info, mut columns) = (&tensor.info, vec![0.0; tensor.info.row_len()]);
    let importance = inputs.imatrix.of(&info.name).map_or(vec![1.0; columns.len()].into(), imatrix::weights);
    importance.iter().enumerate().for_each(|(at, weight)| columns[at % info.row_len()] += weight);
    let (errors, _) = plain_errors(inputs, tensor, &Costs { columns, rows: Vec::new() }, types)?;
    Ok(errors.into_iter().map(|error| error * usual_sensitivity(&info.name, inputs)).collect())
}

/// For the rescaled tensor.
fn costs(inputs: &Inputs, calibration: &Calibration, info: &TensorInfo, [columns, rows]: [Field; 2]) -> Result<Costs> {
    let (scales, divisors) = (inputs.rescaling.scales(info), inputs.rescaling.divisors(info));
    Ok(Costs {
        columns: calibration
            .get(info, columns)?
            .iter()
            .zip(scales)
            .map(|(cost, scale)| cost / (scale * scale))
            .collect(),
        rows: calibration
            .get(info, rows)?
            .iter()
            .zip(divisors)
            .map(|(cost, divisor)| cost * divisor * divisor)
            .collect(),
    })
}

/// The KLD of each type under the ordinary encoders.
///
/// # Panics
/// If there is no calibration.
pub fn without_feedback(inputs: &Inputs, tensor: &Tensor, types: [Dtype; 2]) -> Result<[f64; 2]> {
    let costs = costs(
        inputs,
        inputs.calibration.as_ref().expect("a calibration"),
        &tensor.info,
        [Field::Columns, Field::Rows],
    )?;
    plain_errors(inputs, tensor, &costs, &types).map(|(errors, total)| [0, 1].map(|at| total / 2.0 * errors[at]))
}

/// The cost of each type: in nats of KLD if there is a calibration, and otherwise in no unit.
pub fn of(inputs: &Inputs, tensor: &Tensor, types: &[Dtype]) -> Result<Vec<f64>> {
    let info = &tensor.info;
    let calibration = match inputs.calibration.as_ref().filter(|calibration| calibration.has(&info.name, Field::Rows)) {
        Some(calibration) if gguf::takes_main_type(info) => calibration,
        _ if types.len() == 1 => return Ok(vec![0.0]),
        _ => return guessed(inputs, tensor, types),
    };
    let fed = costs(inputs, calibration, info, [Field::ColumnPivots, Field::RowPivots])?;
    let (plain, sample) = (
        costs(inputs, calibration, info, [Field::Columns, Field::Rows])?,
        Sample::draw(&inputs.rescaling.apply(tensor), &fed)?,
    );
    let total = |costs: &[f32]| costs.iter().map(|&cost| f64::from(cost)).sum::<f64>().max(f64::MIN_POSITIVE);
    let unfed =
        sample.total / 2.0 * total(&plain.columns) / total(&fed.columns) * total(&plain.rows) / total(&fed.rows);
    let input_rounding = calibration.get(info, Field::InputRounding)?;
    let cost = |&dtype: &Dtype| {
        let weights = match Feedback::covers(dtype) {
            true => sample.fed_cost(dtype, &fed.columns),
            false => {
                unfed * sample.relative_error(dtype, &fed.columns, |values, bytes| dtype.encode(values, None, bytes))
            }
        };
        weights
            + if dtype.is_quantized() { input_rounding[usize::from(dtype.block_elements() > 32)].into() } else { 0.0 }
    };
    Ok(types.iter().map(cost).collect())
}
