//! What each type would cost a tensor.

use crate::Result;
use crate::format::{Tensor, gguf};
use crate::quantize::calibration::Field;
use crate::quantize::sample::{Costs, SAMPLED_ROWS, Sample};
use crate::quantize::{Inputs, class, imatrix};
use crate::tensor::Dtype;
use crate::tensor::rounding::Feedback;

/// Without gradients, the KLD of a relative error is guessed from the tensor's kind. These are
/// rounded medians from calibrations of SmolLM2 and GPT-2, as shares of one layer's total.
fn usual_sensitivity(name: &str, layers: usize) -> f64 {
    match class::kind(name).trim_end_matches("_exps").trim_end_matches("_shexp") {
        "output" => 0.25 * layers as f64,
        "token_embd" => 0.25 * layers as f64,
        "attn_q" | "attn_k" => 0.1,
        "attn_v" | "attn_qkv" | "ffn_down" => 0.3,
        _ => 0.2,
    }
}

/// The cost of each type: in nats of KLD if there is a calibration, and otherwise in no unit.
pub fn of(inputs: &Inputs, tensor: &Tensor, types: &[Dtype]) -> Result<Vec<f64>> {
    let info = &tensor.info;
    let calibration = inputs.calibration.as_ref().filter(|calibration| calibration.has(&info.name, Field::Rows));
    if !gguf::takes_main_type(info) || calibration.is_none() && types.len() == 1 {
        return Ok(vec![0.0; types.len()]);
    }
    let Some(calibration) = calibration else {
        let mut columns = vec![0.0; info.row_len()];
        let importance = inputs.imatrix.of(&info.name).map_or(vec![1.0; columns.len()].into(), imatrix::weights);
        importance.iter().enumerate().for_each(|(at, weight)| columns[at % info.row_len()] += weight);
        let (weights, costs) = (columns.repeat(SAMPLED_ROWS), Costs { columns, rows: Vec::new() });
        let weights = inputs.imatrix.of(&info.name).map(|_| &weights[..]);
        let is_looked_up_only =
            info.name == "token_embd.weight" && inputs.source.model.tensor("output.weight").is_some();
        let sensitivity = usual_sensitivity(
            &info.name,
            if is_looked_up_only { 1 } else { inputs.source.count("block_count").max(1) },
        );
        let sample = Sample::draw(tensor, &costs)?;
        let cost = |&dtype: &Dtype| {
            sensitivity
                * sample.relative_error(dtype, &costs.columns, |values, bytes| dtype.encode(values, weights, bytes))
        };
        return Ok(types.iter().map(cost).collect());
    };

    let (scales, divisors) = (inputs.rescaling.scales(info), inputs.rescaling.divisors(info));
    let costs_from = |columns, rows| -> Result<Costs> {
        Ok(Costs {
            columns: calibration
                .get(info, columns)?
                .iter()
                .zip(&scales)
                .map(|(cost, scale)| cost / (scale * scale))
                .collect(),
            rows: calibration
                .get(info, rows)?
                .iter()
                .zip(&divisors)
                .map(|(cost, divisor)| cost * divisor * divisor)
                .collect(),
        })
    };
    let (fed, plain) = (costs_from(Field::ColumnPivots, Field::RowPivots)?, costs_from(Field::Columns, Field::Rows)?);
    let sample = Sample::draw(&inputs.rescaling.apply(tensor), &fed)?;
    let total = |costs: &[f32]| costs.iter().map(|&cost| f64::from(cost)).sum::<f64>().max(f64::MIN_POSITIVE);
    let unfed = total(&plain.columns) / total(&fed.columns) * total(&plain.rows) / total(&fed.rows);
    let input_rounding = calibration.get(info, Field::InputRounding)?;
    let cost = |&dtype: &Dtype| {
        let error = match Feedback::covers(dtype) {
            true => sample.fed_cost(dtype, &fed.columns),
            false => {
                sample.total / 2.0
                    * unfed
                    * sample.relative_error(dtype, &fed.columns, |values, bytes| dtype.encode(values, None, bytes))
            }
        };
        let inputs = if dtype.is_quantized() { input_rounding[usize::from(dtype.block_elements() > 32)] } else { 0.0 };
        error + f64::from(inputs)
    };
    let costs: Vec<f64> = types.iter().map(cost).collect();
    if std::env::var("SHOW").is_ok() {
        eprintln!(
            "PRICE {} {:.3e} {:.3} {:.3} {:?} {:?}",
            info.name,
            sample.total * unfed,
            total(&fed.columns) / total(&plain.columns),
            total(&fed.rows) / total(&plain.rows),
            input_rounding,
            types.iter().zip(&costs).map(|(t, c)| format!("{t} {c:.2e}")).collect::<Vec<_>>()
        );
    }
    Ok(costs)
}
