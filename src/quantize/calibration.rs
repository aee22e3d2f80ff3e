//! A calibration: the folder that `calibrate` writes and `quantize` reads.

use rayon::prelude::*;

use crate::format::{Files, Model, TensorInfo};
use crate::record::hash_json;
use crate::{Error, Result};

pub const SUMMARY_FILE: &str = "calibration.json";
pub const TEXT_FILE: &str = "text.txt";
pub const IMATRIX_FILE: &str = "imatrix.gguf";
pub const STATISTICS_FILE: &str = "statistics.safetensors";
/// The tensor of every chunk's tokens, end to end.
pub const TOKENS: &str = "tokens";

/// What is kept for each matrix. A cost is in nats of KLD a token, for half a squared error.
#[derive(Clone, Copy)]
pub enum Field {
    /// The mean square of each input, with tokens weighed by their gradients.
    Columns,
    /// What is left of that when other columns make up for an error.
    ColumnPivots,
    /// The mean square of the gradient at each output.
    Rows,
    RowPivots,
    /// The triangles of the gradients' correlations, band by band.
    RowCorrelations,
    /// What each column is multiplied by, and its input divided by, before rounding.
    Scales,
    /// The KLD from rounding the inputs to eight bits, in blocks of 32 and of 256.
    InputRounding,
    /// How much each token counts in the inputs' second moments.
    TokenWeights,
    /// The triangle of those moments, kept only for the embedding and the output.
    Moments,
}

impl Field {
    pub fn name_for(self, matrix: &str) -> String {
        let names =
            "columns column_pivots rows row_pivots row_correlations scales input_rounding token_weights moments";
        format!("{matrix}.{}", names.split(' ').nth(self as usize).expect("a name for each"))
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
pub struct Summary {
    /// See [`fingerprint`].
    pub model: String,
    pub chunks: usize,
    pub context: usize,
}

/// Names a model by its shapes and by some values from each tensor. Unlike the `weights` key it is
/// the same for a checkpoint and its GGUF file, and needs no pass over them.
pub fn fingerprint(model: &Model) -> Result<String> {
    let sample = |tensor: &crate::format::Tensor| {
        let (mut hasher, elements) = (blake3::Hasher::new(), tensor.info.elements());
        for start in [0, elements / 2, elements.saturating_sub(256)] {
            let values = tensor.read_values(start..elements.min(start + 256))?;
            values.iter().for_each(|value| _ = hasher.update(&value.to_le_bytes()));
        }
        Ok((tensor.info.name.clone(), (tensor.info.shape.clone(), hasher.finalize().to_string())))
    };
    let matrices = model.tensors().par_iter().filter(|tensor| tensor.info.shape.len() > 1);
    Ok(hash_json(&matrices.map(sample).collect::<Result<std::collections::BTreeMap<_, _>>>()?).to_string())
}

pub struct Calibration {
    name: String,
    pub summary: Summary,
    statistics: Model,
}

impl Calibration {
    pub fn is_one(files: &Files) -> bool {
        files.get(SUMMARY_FILE).is_some()
    }

    /// `None` if llama.cpp made it, since that gives only an imatrix.
    pub fn open(files: &Files, model: &Model) -> Result<Option<Self>> {
        let unusable = |why: String| {
            Error::input(format!("{} is not a calibration of {}", files.name, model.name()))
                .cause(why)
                .hint(format!("make one with `scruple calibrate {} -o PATH`", model.name()))
        };
        let summary = files.json(SUMMARY_FILE)?.ok_or_else(|| unusable(format!("it has no {SUMMARY_FILE}")))?;
        let summary: Summary = serde_json::from_value(summary).map_err(|error| unusable(error.to_string()))?;
        if summary.model != fingerprint(model)? {
            return Err(unusable("it was measured on another model, whose weights differ".into()));
        }
        let statistics = files.get(STATISTICS_FILE).map(|blob| Model::open(Files::single(blob.clone()))).transpose()?;
        Ok(statistics.map(|statistics| Self { name: files.name.clone(), summary, statistics }))
    }

    pub fn has(&self, matrix: &str, field: Field) -> bool {
        self.statistics.tensor(&field.name_for(matrix)).is_some()
    }

    fn read(&self, name: &str, len: usize, least: f32) -> Result<Vec<f32>> {
        let tensor = self.statistics.tensor(name).filter(|tensor| tensor.info.elements() == len && len > 0);
        let values = tensor.map(|tensor| tensor.values()).transpose()?;
        values.filter(|values| values.iter().all(|&value| value.is_finite() && value >= least)).ok_or_else(|| {
            Error::input(format!("{} is not a usable calibration", self.name))
                .cause(format!("{name} is missing, has the wrong size, or holds a number that cannot be"))
                .hint("make it again with `scruple calibrate`")
        })
    }

    pub fn token_count(&self) -> usize {
        self.summary.chunks.saturating_mul(self.summary.context)
    }

    pub fn chunks(&self) -> Result<Vec<Vec<u32>>> {
        let tokens = self.read(TOKENS, self.token_count(), 0.0)?;
        Ok(tokens.chunks(self.summary.context).map(|chunk| chunk.iter().map(|&token| token as u32).collect()).collect())
    }

    pub fn get(&self, matrix: &TensorInfo, field: Field) -> Result<Vec<f32>> {
        let (columns, triangle) = (matrix.row_len(), |size: usize| size * (size + 1) / 2);
        let (len, least) = match field {
            Field::Columns | Field::ColumnPivots => (columns, 0.0),
            Field::Scales => (columns, 1e-3),
            Field::Rows | Field::RowPivots => (matrix.elements() / columns, 0.0),
            Field::RowCorrelations => (super::cost::bands(matrix).map(|band| triangle(band.len())).sum(), -1.01),
            Field::InputRounding => (2, 0.0),
            Field::TokenWeights => (self.token_count(), 0.0),
            Field::Moments => (triangle(columns), f32::MIN),
        };
        self.read(&field.name_for(&matrix.name), len, least)
    }
}
