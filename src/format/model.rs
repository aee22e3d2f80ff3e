//! A checkpoint or a GGUF build, as named tensors that are read by range.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;
use serde_json::Value;

use super::{Blob, Container, Files, Formula, Layout, Placed, Source, TensorInfo, gguf, safetensors, torch};
use crate::parallel::{reduce_spans, spans};
use crate::tensor::{BLOCK_ELEMENTS, Decoder, STRIP_ELEMENTS, reduce};
use crate::{Error, Result, text};

const TIED_HEAD: &str = "lm_head.weight";

#[derive(Clone)]
pub struct Tensor {
    pub info: TensorInfo,
    blob: Arc<dyn Blob>,
    offset: u64,
}

impl Tensor {
    pub(crate) fn new(info: TensorInfo, blob: Arc<dyn Blob>, offset: u64) -> Self {
        Self { info, blob, offset }
    }

    #[must_use]
    pub fn renamed(&self, name: &str) -> Self {
        Self { info: TensorInfo { name: name.into(), ..self.info.clone() }, ..self.clone() }
    }

    /// Some rows of a matrix.
    #[must_use]
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let offset = self.offset + self.info.dtype.bytes_for(rows.start * self.info.row_len()) as u64;
        Self::new(
            TensorInfo { shape: vec![rows.len(), self.info.row_len()], ..self.info.clone() },
            self.blob.clone(),
            offset,
        )
    }

    /// The squared L2 norm, which is finite exactly when every value is.
    pub fn energy(&self) -> Result<f64> {
        let of_span = |span| {
            let mut energy = 0.0;
            self.for_strips(span, |_, values| energy += reduce::energy(values)).map(|()| energy)
        };
        reduce_spans(self.info.elements(), BLOCK_ELEMENTS, &of_span, &|a, b| a + b)
    }

    pub fn decoder(&self) -> Result<Decoder> {
        let TensorInfo { name, dtype, .. } = &self.info;
        dtype.decoder().ok_or_else(|| {
            Error::input(format!("cannot decode tensor {name} of {}", self.blob.name()))
                .cause(format!("scruple stores {dtype} but does not compute with it"))
                .hint("use the model that this one was made from")
        })
    }

    /// Fills `bytes` with stored data from element `start`, which must begin one of the dtype's blocks.
    pub fn read_into(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        self.blob.read_at(self.offset + self.info.dtype.bytes_for(start) as u64, bytes)
    }

    /// The stored block that these elements are, or are a cast of.
    pub fn source(&self, elements: Range<usize>) -> Option<Source> {
        let dtype = self.info.dtype;
        let [start, end] = [elements.start, elements.end].map(|at| self.offset + dtype.bytes_for(at) as u64);
        if let Some(block) = self.blob.stored_block(start..end) {
            return Some(Source { block, stored: dtype, rounded: dtype });
        }
        let cast = self.blob.hint(start..end).filter(|hint| hint.formula == Formula::COPY)?.sources.pop()?;
        (cast.rounded == cast.stored || cast.rounded == dtype).then_some(Source { rounded: dtype, ..cast })
    }

    pub fn read_bytes(&self, elements: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.info.dtype.bytes_for(elements.len())];
        self.read_into(elements.start, &mut bytes)?;
        Ok(bytes)
    }

    /// Decodes `elements` strip by strip. `visit` gets each strip's offset within the range.
    pub fn for_strips(&self, elements: Range<usize>, mut visit: impl FnMut(usize, &mut [f32])) -> Result<()> {
        let (dtype, decode) = (self.info.dtype, self.decoder()?);
        // A reader with smaller blocks than this dtype may ask for part of one.
        let skip = elements.start % dtype.block_elements();
        let whole = elements.start - skip..elements.end.next_multiple_of(dtype.block_elements());
        let bytes = self.read_bytes(whole.clone())?;
        let mut strip = [0.0; STRIP_ELEMENTS];
        for span in spans(whole.len(), STRIP_ELEMENTS) {
            decode(&bytes[dtype.bytes_for(span.start)..], &mut strip[..span.len()]);
            let wanted = span.start.max(skip)..span.end.min(skip + elements.len());
            visit(wanted.start - skip, &mut strip[wanted.start - span.start..wanted.end - span.start]);
        }
        Ok(())
    }

    /// Decodes whole rows, in parallel.
    pub fn read_values(&self, elements: Range<usize>) -> Result<Vec<f32>> {
        let decode = self.decoder()?;
        let mut values = vec![0.0; elements.len()];
        // Pieces end where stored blocks do, so that no block is unpacked twice.
        let to_boundary = (elements.start.next_multiple_of(BLOCK_ELEMENTS) - elements.start).min(values.len());
        let (head, rest) = values.split_at_mut(to_boundary);
        let rest = rest.par_chunks_mut(BLOCK_ELEMENTS).enumerate();
        let pieces =
            rayon::iter::once((0, head)).chain(rest.map(|(i, piece)| (to_boundary + i * BLOCK_ELEMENTS, piece)));
        pieces.try_for_each(|(offset, piece)| {
            let start = elements.start + offset;
            self.read_bytes(start..start + piece.len()).map(|bytes| decode(&bytes, piece))
        })?;
        Ok(values)
    }

    pub fn values(&self) -> Result<Vec<f32>> {
        self.read_values(0..self.info.elements())
    }
}

/// What a model says about itself.
#[derive(Clone)]
pub enum Description {
    /// A checkpoint's `config.json`, or null if it has none.
    Config(Value),
    Gguf(gguf::Metadata),
}

#[derive(Clone)]
pub struct Model {
    pub files: Files,
    pub description: Description,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
}

impl Model {
    /// Reads headers only.
    pub fn open(files: Files) -> Result<Self> {
        Self::open_if_any(files.clone())?.ok_or_else(|| {
            Error::input(format!("{} is not a model", files.name))
                .cause("it holds no safetensors, PyTorch or GGUF weights")
                .hint("name a checkpoint folder, a .safetensors file or a .gguf file")
        })
    }

    /// Like [`Model::open`], but an artifact without weights is no error.
    pub fn open_if_any(files: Files) -> Result<Option<Self>> {
        let mut metadata = None;
        let (mut tensors, mut shares_head) = (Vec::new(), false);
        for blob in weight_paths(&files)?.iter().map(|path| &files.entries[path]) {
            let layout = Layout::read(&**blob)?;
            match layout.container {
                Container::Gguf(found) => _ = metadata.get_or_insert(found),
                Container::Torch(views) => {
                    shares_head |= views.iter().any(|view| view.is_alias && view.name() == TIED_HEAD);
                    tensors.extend(views.into_iter().map(|view| view.open(blob.clone())));
                    continue;
                }
                Container::Unsupported(_)
                    if Layout::format_named_by(blob.name()).is_none() && !text::has_extension(blob.name(), "bin") => {}
                Container::Unsupported(why) => {
                    return Err(Error::input(format!("cannot read the tensors of {}", blob.name()))
                        .cause(why)
                        .hint("it can be stored and checked out, but not computed with"));
                }
                Container::Safetensors | Container::Other => {}
            }
            tensors.extend(
                layout.tensors.into_iter().map(|Placed { info, offset }| Tensor::new(info, blob.clone(), offset)),
            );
        }
        if tensors.is_empty() && metadata.is_none() {
            return Ok(None);
        }
        let description = match metadata {
            Some(metadata) => Description::Gguf(whole_gguf(&files, metadata, tensors.len())?),
            None => Description::Config(files.json("config.json")?.unwrap_or_default()),
        };
        // PyTorch saves a tied head as a second name, where safetensors leaves it out.
        if shares_head && matches!(&description, Description::Config(config) if config["tie_word_embeddings"] != false)
        {
            tensors.retain(|tensor| tensor.info.name != TIED_HEAD);
        }
        Self::new(files, description, tensors).map(Some)
    }

    pub fn new(files: Files, description: Description, tensors: Vec<Tensor>) -> Result<Self> {
        let mut by_name = HashMap::new();
        for (index, tensor) in tensors.iter().enumerate() {
            if by_name.insert(tensor.info.name.clone(), index).is_some() {
                return Err(Error::input(format!("{} holds the tensor {} twice", files.name, tensor.info.name))
                    .hint("keep one model in each folder, or name one of the files"));
            }
        }
        Ok(Self { files, description, tensors, by_name })
    }

    pub fn name(&self) -> &str {
        &self.files.name
    }

    /// In file order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|&index| &self.tensors[index])
    }

    pub fn bytes(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.info.bytes()).sum()
    }

    /// Chat templates by name, from wherever the model keeps them. The main one is `default`.
    pub fn chat_templates(&self) -> Result<BTreeMap<String, String>> {
        let mut templates = BTreeMap::new();
        if let Description::Gguf(metadata) = &self.description {
            for (key, value) in &metadata.0 {
                let name = if key == "tokenizer.chat_template" {
                    Some("default")
                } else {
                    key.strip_prefix("tokenizer.chat_template.")
                };
                templates.extend(name.zip(value.as_text()).map(|(name, template)| (name.into(), template.into())));
            }
            return Ok(templates);
        }
        for file in ["tokenizer_config.json", "chat_template.json"] {
            let stated = self.files.json(file)?.unwrap_or_default()["chat_template"].take();
            let named = stated
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|entry| entry["name"].as_str().zip(entry["template"].as_str()));
            let all = named.chain(stated.as_str().map(|template| ("default", template)));
            templates.extend(all.map(|(name, template)| (name.into(), template.into())));
        }
        for (path, blob) in &self.files.entries {
            let additional =
                path.strip_prefix("additional_chat_templates/").and_then(|name| name.strip_suffix(".jinja"));
            if let Some(name) = additional.or((path == "chat_template.jinja").then_some("default")) {
                templates.insert(name.into(), blob.read_text()?);
            }
        }
        Ok(templates)
    }

    pub fn is_gguf(&self) -> bool {
        matches!(self.description, Description::Gguf(_))
    }
}

/// The files that transformers or llama.cpp would load.
pub fn weight_paths(files: &Files) -> Result<Vec<String>> {
    let require = |shard: &str, why: String| match files.get(shard) {
        Some(_) => Ok(shard.to_owned()),
        None => Err(Error::input(format!("{} lacks the shard {shard}", files.name))
            .cause(why)
            .hint("finish downloading or copying the model")),
    };
    for (single, index_file) in
        [("", ""), (safetensors::SINGLE_FILE, safetensors::INDEX_FILE), (torch::SINGLE_FILE, torch::INDEX_FILE)]
    {
        if files.get(single).is_some() {
            return Ok(vec![single.into()]);
        }
        let Some(index) = files.json(index_file)? else { continue };
        let map = index["weight_map"].as_object().into_iter().flatten();
        let shards: BTreeSet<&str> = map.filter_map(|(_, shard)| shard.as_str()).collect();
        return shards.into_iter().map(|shard| require(shard, format!("{index_file} lists it"))).collect();
    }
    let in_format = |format| -> Vec<_> {
        files
            .entries
            .keys()
            .filter(|path| !path.contains('/') && Layout::format_named_by(path) == Some(format))
            .cloned()
            .collect()
    };
    let found = ["safetensors", "PyTorch", "gguf"]
        .into_iter()
        .map(in_format)
        .find(|found| !found.is_empty())
        .unwrap_or_default();
    if let Some((numbered, rest)) = found.first().and_then(|path| path.rsplit_once("-of-"))
        && let (Some((stem, number)), Some(Ok(count))) =
            (numbered.rsplit_once('-'), rest.split('.').next().map(str::parse::<usize>))
        && found.len() < count
    {
        for part in 1..=count {
            require(
                &format!("{stem}-{part:0width$}-of-{rest}", width = number.len()),
                format!("{} is one of {count}", found[0]),
            )?;
        }
    }
    Ok(found)
}

fn whole_gguf(files: &Files, metadata: gguf::Metadata, found: usize) -> Result<gguf::Metadata> {
    match metadata.get("split.tensors.count").and_then(gguf::Value::as_integer) {
        Some(expected) if expected != found as u64 => {
            Err(Error::input(format!("{} holds {found} of the {expected} tensors of a split GGUF", files.name))
                .hint("put all the parts in one folder, and name the folder"))
        }
        _ => Ok(metadata),
    }
}
