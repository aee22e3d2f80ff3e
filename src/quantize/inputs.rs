//! A model to quantize, and what is known of how it is used.

use super::calibration::Calibration;
use super::measured::Rescaling;
use super::{Imatrix, Weighting};
use crate::format::output::Build;
use crate::format::{Description, Files, Model, Tensor, gguf};
use crate::runtime::Decoder;
use crate::tensor::product::Precision;
use crate::{Error, Result, convert};

/// A model to quantize, in GGUF form. A checkpoint is converted as it is read.
pub struct Source {
    pub model: Model,
    pub metadata: gguf::Metadata,
    pub warnings: Vec<String>,
}

impl Source {
    pub fn open(files: &Files) -> Result<Self> {
        let (mut model, mut warnings) = (Model::open(files.clone())?, Vec::new());
        if !model.is_gguf() {
            let converted = convert::plan(&model, &convert::Options::default())?;
            (warnings, model) = (converted.warnings(), converted.into_model()?);
        }
        let Description::Gguf(metadata) = &model.description else { unreachable!("it has been converted") };
        let mut metadata = metadata.clone();
        metadata.set_source(files.weights);
        metadata.set_file_type(0);
        if let Some(Tensor { info, .. }) = model.tensors().iter().find(|tensor| tensor.info.dtype.is_quantized()) {
            return Err(Error::input(format!("cannot quantize {}", model.name()))
                .cause(format!("{} is {} already, and errors would add up", info.name, info.dtype))
                .hint("quantize the model that it was made from; `scruple trace` shows which"));
        }
        Ok(Self { model, metadata, warnings })
    }

    /// The forward pass that calibrates it.
    pub fn decoder(&self) -> Result<Decoder> {
        let decoder = Decoder::open(&self.model)?;
        if decoder.network.model.tensors().len() != self.model.tensors().len() {
            return Err(Error::input(format!("cannot calibrate {}", self.model.name()))
                .cause("its converter has stacked some matrices"));
        }
        Ok(Decoder { precision: Precision::Fast, ..decoder })
    }

    pub fn architecture(&self) -> String {
        self.metadata.text(gguf::ARCHITECTURE).unwrap_or_default().into()
    }

    /// One of the architecture's own keys, or its first layer's value; 0 if it is absent.
    pub fn count(&self, key: &str) -> usize {
        let value = self.metadata.get(&format!("{}.{key}", self.architecture()));
        value.and_then(|value| value.items().first().unwrap_or(value).as_integer()).unwrap_or(0) as usize
    }
}

pub struct Inputs {
    pub source: Source,
    /// As it would be for the rescaled model.
    pub imatrix: Imatrix,
    pub calibration: Option<Calibration>,
    pub rescaling: Rescaling,
}

impl Inputs {
    /// `files` are the model, and then a calibration or any imatrices.
    pub fn open(files: &[Files], weighting: Weighting, imatrix_tolerance: f64) -> Result<Self> {
        let (model, rest) = files.split_first().ok_or_else(|| Error::input("the operation has no input"))?;
        let mut source = Source::open(model)?;
        let given = rest.first().filter(|files| weighting.rounding.is_some() || Calibration::is_one(files));
        let calibration = given.map(|files| Calibration::open(files, &source.model)).transpose()?.flatten();
        let calibration = calibration.filter(|_| weighting.rounding.is_some());
        let mut imatrix = Imatrix::combine(rest, &source.model, weighting.imatrix_method, imatrix_tolerance)?;
        let mut rescaling = Rescaling::default();
        if let Some(calibration) = calibration.as_ref().filter(|_| weighting.rounding.is_some_and(|it| it.rescales)) {
            rescaling = Rescaling::new(&source.decoder()?, calibration)?;
            source.metadata.set(gguf::RESCALED, true);
            for Tensor { info, .. } in source.model.tensors() {
                if let Some(entry) = imatrix.of(&info.name) {
                    let scaled = entry.iter().zip(rescaling.scales(info)).map(|(entry, scale)| entry / (scale * scale));
                    imatrix.insert(&info.name, scaled.collect());
                }
            }
        }
        Ok(Self { source, imatrix, calibration, rescaling })
    }
}
