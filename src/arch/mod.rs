//! The one table of architectures, and a model seen through it.

mod gguf_form;
mod hyper;
pub mod pretokenizer;
mod rope;
mod settings;
mod slots;
mod table;

use std::collections::HashMap;

pub use gguf_form::comparable;
pub use hyper::{Activation, Hyper, LinearAttention, Mixer};
pub use rope::{Rope, Scaling};
pub use slots::{Form, Slot};
pub use table::{Architecture, Norm};

use crate::format::{Description, Model, Tensor, gguf};
use crate::{Error, Result};
use settings::Settings;

/// A model of a known architecture.
pub struct Network {
    pub model: Model,
    pub architecture: &'static Architecture,
    pub hyper: Hyper,
    /// Every tensor that the configuration calls for.
    pub slots: Vec<Slot>,
    settings: Settings,
    by_gguf_name: HashMap<String, usize>,
}

impl Network {
    pub fn open(model: &Model) -> Result<Self> {
        let unusable = |why: String| Error::input(format!("cannot run or convert {}", model.name())).cause(why);
        let stated = match &model.description {
            Description::Config(config) if config.is_null() => {
                return Err(unusable("it has no config.json".into()).hint("use the whole checkpoint folder"));
            }
            Description::Config(config) => config["model_type"].as_str().unwrap_or("unnamed").to_owned(),
            Description::Gguf(metadata) => metadata.text(gguf::ARCHITECTURE).unwrap_or("unnamed".into()).into_owned(),
        };
        let architecture = Architecture::named(&stated, model.is_gguf()).ok_or_else(|| {
            unusable(format!("its architecture, {stated}, is not one that scruple knows"))
                .hint(format!("the known ones are {}", Architecture::all_names()))
        })?;
        let settings = match &model.description {
            Description::Config(config) => Settings::from_config(architecture, config),
            Description::Gguf(metadata) => Settings::from_gguf(architecture, metadata, model),
        };
        let hyper =
            Hyper::new(architecture, &settings).map_err(|why| unusable(why).hint("check the model's configuration"))?;
        let model = &gguf_form::unmerged(model, &hyper)?;
        let slots = slots::list(architecture, &hyper, model);
        let by_gguf_name = slots.iter().enumerate().map(|(index, slot)| (slot.gguf.clone(), index)).collect();
        Ok(Self { model: model.clone(), architecture, hyper, slots, settings, by_gguf_name })
    }

    /// What this model's own format calls the tensor.
    pub fn name_of<'a>(&self, slot: &'a Slot) -> &'a str {
        if self.model.is_gguf() { &slot.gguf } else { &slot.checkpoint }
    }

    /// The tensor that GGUF would call `name`, if the configuration and the model both have it.
    pub fn find(&self, name: &str) -> Option<(&Slot, &Tensor)> {
        let slot = &self.slots[*self.by_gguf_name.get(name)?];
        Some((slot, self.model.tensor(self.name_of(slot))?))
    }

    /// Missing tensors and wrong shapes, one line each.
    pub fn faults(&self) -> Vec<String> {
        use crate::tensor::shape_text;
        let fault = |slot: &Slot| {
            let name = self.name_of(slot);
            let expected = if self.model.is_gguf() { slot.shape.clone() } else { slot.checkpoint_shape() };
            match self.model.tensor(name) {
                None => slot.required.then(|| format!("{name} is missing")),
                Some(tensor) => (tensor.info.shape != expected).then(|| {
                    let (found, expected) = (shape_text(&tensor.info.shape), shape_text(&expected));
                    format!("{name} is {found}, but the configuration calls for {expected}")
                }),
            }
        };
        let mut faults: Vec<_> = self.slots.iter().filter_map(fault).collect();
        // Layers past the configured count would be dropped without a word when the model loads.
        let stack = self.slots.iter().find_map(|slot| Some(crate::tensor::layer_of(self.name_of(slot))?.0));
        faults.extend(self.extras().filter_map(|name| {
            let (prefix, layer, _) = crate::tensor::layer_of(name)?;
            (Some(prefix) == stack && layer >= self.hyper.layers())
                .then(|| format!("{name} is beyond the {} configured layers", self.hyper.layers()))
        }));
        faults
    }

    /// Tensors that the configuration does not call for.
    pub fn extras(&self) -> impl Iterator<Item = &str> {
        let expected: std::collections::HashSet<_> = self.slots.iter().map(|slot| self.name_of(slot)).collect();
        self.model.tensors().iter().map(|tensor| tensor.info.name.as_str()).filter(move |name| !expected.contains(name))
    }

    /// Refuses a model whose tensors do not fit its configuration.
    pub fn require_sound(&self) -> Result<()> {
        match self.faults().as_slice() {
            [] => Ok(()),
            faults => Err(Error::input(format!("the tensors of {} do not fit its configuration", self.model.name()))
                .cause(crate::text::some_of(faults))
                .hint("check that the configuration belongs to these weights")),
        }
    }

    /// Writes the configuration as GGUF keys.
    pub fn describe_in(&self, metadata: &mut gguf::Metadata) {
        metadata.set(gguf::ARCHITECTURE, self.architecture.gguf);
        // Many fine-tunes drop the prediction head and keep its configuration.
        let has_head = self.find(&format!("blk.{}.nextn.eh_proj.weight", self.hyper.layers())).is_some();
        let hyper = Hyper { mtp_layers: if has_head { self.hyper.mtp_layers } else { 0 }, ..self.hyper.clone() };
        self.settings.write_gguf(self.architecture, &hyper, metadata);
    }
}
