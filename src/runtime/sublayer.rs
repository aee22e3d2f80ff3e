//! Half a layer: normalize, project, mix, project again, and add to the hidden states.
//!
//! Attention and feed-forward networks differ only in how they mix, so matrices are applied, and
//! gradients taken through them, in this one place.

use std::ops::Range;

use candle_core::Tensor;

use super::attention::Attention;
use super::delta_net::DeltaNet;
use super::layers::{Linear, Loader, Normalizer};
use super::ops;
use crate::Result;
use crate::arch::{Activation, Mixer};

/// From the gradient at a mix's output, those at each projection.
pub type Back<'a> = Box<dyn FnOnce(&Tensor) -> Result<Vec<Tensor>> + 'a>;

pub trait Mix: Sync {
    /// `sequences` are the row ranges that belong together.
    fn mix<'a>(&'a self, projected: Vec<Tensor>, sequences: &'a [Range<usize>]) -> Result<(Tensor, Back<'a>)>;
}

impl Mix for Activation {
    fn mix<'a>(&'a self, mut projected: Vec<Tensor>, _: &'a [Range<usize>]) -> Result<(Tensor, Back<'a>)> {
        let (gate, activation) = (projected.remove(0), *self);
        let Some(up) = projected.pop() else {
            let ones = gate.ones_like()?;
            let inner = ops::gated(activation, &ones, &gate)?;
            let back = move |gradient: &Tensor| ops::gated_back(activation, &ones, &gate, gradient);
            return Ok((inner, Box::new(move |gradient| back(gradient).map(|[at_gate, _]| vec![at_gate]))));
        };
        let inner = ops::gated(activation, &up, &gate)?;
        Ok((inner, Box::new(move |gradient| ops::gated_back(activation, &up, &gate, gradient).map(Vec::from))))
    }
}

/// Where an input's channels can be rescaled: channel `i` is proportional to row `rows[i]` of the
/// weight and bias with this stem, and nothing else is.
pub struct Origin {
    pub stem: String,
    pub rows: Vec<usize>,
}

/// An input, and the matrices that it feeds, by their GGUF names.
pub struct Site {
    pub matrices: Vec<String>,
    pub origin: Option<Origin>,
}

/// What passed through a site: a row for each token.
pub struct Traffic {
    pub input: Vec<f32>,
    /// For each matrix, the gradients at its output and at its input.
    pub gradients: Vec<[Vec<f32>; 2]>,
}

#[derive(Clone, Copy)]
pub struct Half {
    pub layer: usize,
    /// `None` for the feed-forward network.
    pub mixer: Option<Mixer>,
}

impl Half {
    /// The norm, the projections in the order that the mix takes them, and the output matrix.
    fn stems(&self, loader: &Loader) -> (&'static str, &'static [&'static str], &'static str) {
        let ffn_norm = loader.network.architecture.ffn_norm;
        match self.mixer {
            None if loader.has("ffn_gate") => (ffn_norm, &["ffn_gate", "ffn_up"], "ffn_down"),
            None => (ffn_norm, &["ffn_up"], "ffn_down"),
            Some(Mixer::Linear(_)) => ("attn_norm", &["attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"], "ssm_out"),
            Some(_) if loader.has("attn_qkv") => ("attn_norm", &["attn_qkv"], "attn_output"),
            Some(_) => ("attn_norm", &["attn_q", "attn_k", "attn_v"], "attn_output"),
        }
    }

    pub(super) fn sites(&self, loader: &Loader) -> [Site; 2] {
        let (hyper, (norm, inputs, output)) = (&loader.network.hyper, self.stems(loader));
        let origin = |stem: &str, channels: usize, row: &dyn Fn(usize) -> usize| {
            Some(Origin { stem: format!("{}{stem}", loader.prefix), rows: (0..channels).map(row).collect() })
        };
        let (head, heads_width) = (hyper.head_dim, hyper.heads * hyper.head_dim);
        let inner = match (self.mixer, inputs.len()) {
            (None, 1) => None,
            (None, _) => origin("ffn_up", hyper.ffn, &|at| at),
            (Some(Mixer::Linear(shape)), _) => {
                origin("ssm_norm", shape.value_heads * shape.value_dim, &|at| at % shape.value_dim)
            }
            (_, 1) => origin("attn_qkv", heads_width, &|at| 2 * heads_width + at),
            _ => origin("attn_v", heads_width, &|at| at / head / (hyper.heads / hyper.kv_heads) * head + at % head),
        };
        let names = |stems: &[&str]| stems.iter().map(|stem| format!("{}{stem}.weight", loader.prefix)).collect();
        [
            Site { matrices: names(inputs), origin: origin(norm, hyper.width, &|at| at) },
            Site { matrices: names(&[output]), origin: inner },
        ]
    }
}

/// Sequences that are worked on as one matrix.
pub struct Slab {
    pub(super) hidden: Tensor,
    pub(super) sequences: Vec<Range<usize>>,
}

impl Slab {
    pub fn rows(&self) -> usize {
        self.hidden.dims()[0]
    }

    pub fn sequences(&self) -> usize {
        self.sequences.len()
    }

    pub fn values(&self) -> Vec<f32> {
        ops::values(&self.hidden)
    }

    /// Other values for the same tokens.
    pub fn with_values(&self, values: Vec<f32>) -> Result<Self> {
        Ok(Self { hidden: ops::matrix(values, self.hidden.dim(1)?)?, sequences: self.sequences.clone() })
    }
}

pub struct Sublayer<'a> {
    before: Normalizer,
    inputs: Vec<Linear>,
    mix: Box<dyn Mix + 'a>,
    output: Linear,
    after: Option<Normalizer>,
    scale: f32,
}

impl<'a> Sublayer<'a> {
    /// `positions` is the length of the longest sequence.
    pub(super) fn load(loader: &Loader<'a>, half: Half, positions: usize) -> Result<Self> {
        let (hyper, (norm, inputs, output)) = (&loader.network.hyper, half.stems(loader));
        let after = if half.mixer.is_some() { "post_attention_norm" } else { "post_ffw_norm" };
        Ok(Self {
            before: loader.norm(norm)?,
            inputs: inputs.iter().map(|stem| loader.linear(stem)).collect::<Result<_>>()?,
            mix: match half.mixer {
                None => Box::new(hyper.activation),
                Some(Mixer::Full) => Box::new(Attention::load(loader, &hyper.rope, usize::MAX, positions)?),
                Some(Mixer::Sliding(window)) => {
                    Box::new(Attention::load(loader, &hyper.local_rope, window, positions)?)
                }
                Some(Mixer::Linear(shape)) => Box::new(DeltaNet::load(loader, shape)?),
            },
            output: loader.linear(output)?,
            after: loader.network.architecture.output_norms.then(|| loader.norm(after)).transpose()?,
            scale: hyper.residual_scale,
        })
    }

    /// The inputs at both sites.
    fn inputs<'s>(&'s self, slab: &'s Slab) -> Result<([Tensor; 2], Back<'s>)> {
        let normed = self.before.apply(&slab.hidden)?;
        let projected = self.inputs.iter().map(|linear| linear.apply(&normed)).collect::<Result<_>>()?;
        let (mixed, back) = self.mix.mix(projected, &slab.sequences)?;
        Ok(([normed, mixed], back))
    }

    /// Takes the slab through this half. Returns the inputs at both sites.
    pub fn advance(&self, slab: &Slab) -> Result<[Tensor; 2]> {
        let ((inputs, _), scale) = (self.inputs(slab)?, self.scale);
        let output = self.output.apply(&inputs[1])?;
        self.after.iter().try_for_each(|norm| ops::edit(&output, |values| norm.in_place(values)))?;
        ops::combine(&slab.hidden, &output, |hidden, output| hidden + scale * output)?;
        Ok(inputs)
    }

    /// Like [`Sublayer::advance`], with the inputs as plain values.
    pub fn forward(&self, slab: &Slab) -> Result<[Vec<f32>; 2]> {
        Ok(self.advance(slab)?.each_ref().map(ops::values))
    }

    /// `slab` holds the states before this half. `gradient` goes from the states after it to those.
    pub fn backward(&self, slab: &Slab, gradient: &Slab) -> Result<[Traffic; 2]> {
        let (([normed, mixed], back), scale) = (self.inputs(slab)?, self.scale);
        let mut at_output = ops::map(&gradient.hidden, &gradient.hidden, |gradient, _| scale * gradient)?;
        if let Some(norm) = &self.after {
            at_output = norm.back(&self.output.apply(&mixed)?, &at_output)?;
        }
        let at_mixed = self.output.back(&at_output)?;
        let (at_normed, mut gradients) = (normed.zeros_like()?, Vec::new());
        for (linear, at_projection) in self.inputs.iter().zip(back(&at_mixed)?) {
            let share = linear.back(&at_projection)?;
            ops::combine(&at_normed, &share, |sum, share| sum + share)?;
            gradients.push([&at_projection, &share].map(ops::values));
        }
        ops::combine(&gradient.hidden, &self.before.back(&slab.hidden, &at_normed)?, |direct, through| {
            direct + through
        })?;
        Ok([
            Traffic { input: ops::values(&normed), gradients },
            Traffic { input: ops::values(&mixed), gradients: vec![[&at_output, &at_mixed].map(ops::values)] },
        ])
    }
}
