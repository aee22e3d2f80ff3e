//! Where the tensors of a file are.

use std::collections::HashSet;
use std::ops::Range;

use super::{Blob, gguf, safetensors, torch};
use crate::tensor::Dtype;
use crate::{Error, Result, text};

#[derive(Clone, Debug, PartialEq)]
pub struct TensorInfo {
    pub name: String,
    pub dtype: Dtype,
    /// Slowest dimension first, as in PyTorch. GGUF files list it the other way round.
    pub shape: Vec<usize>,
}

impl TensorInfo {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> u64 {
        self.dtype.bytes_for(self.elements()) as u64
    }

    pub fn row_len(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }
}

/// A tensor and the offset of its data.
#[derive(Clone, Debug)]
pub struct Placed {
    pub info: TensorInfo,
    pub offset: u64,
}

impl Placed {
    pub fn extent(&self) -> Range<u64> {
        self.offset..self.offset + self.info.bytes()
    }
}

#[derive(Clone, Debug)]
pub enum Container {
    Safetensors,
    Gguf(gguf::Metadata),
    /// A PyTorch file. Its tensors may share or stride over what the layout lists.
    Torch(Vec<torch::View>),
    /// A tensor format in a version or with a type that scruple does not know, and why.
    Unsupported(String),
    Other,
}

/// Invariant: the tensors have distinct names, lie inside the file and do not overlap.
#[derive(Clone, Debug)]
pub struct Layout {
    pub container: Container,
    /// In file order.
    pub tensors: Vec<Placed>,
}

/// Why a header was not accepted.
pub(super) enum Refusal {
    Malformed(String),
    Unsupported(String),
    Unreadable(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Unreadable(error)
    }
}

pub(super) type Parsed<T> = std::result::Result<T, Refusal>;

pub(super) fn truncated(needed: u64, size: u64) -> Refusal {
    Refusal::Malformed(format!("it is truncated: it has {size} bytes, but its header calls for at least {needed}"))
}

impl Layout {
    /// Reads a file's header. The content decides the format, so renaming a file never changes its
    /// id; the name only decides whether a broken header is an error or just other bytes.
    pub fn read(blob: &dyn Blob) -> Result<Self> {
        let name = blob.name();
        let start = blob.read_vec(0, blob.size().min(64) as usize)?;
        text::refuse_lfs_pointer(&start, blob.size(), name)?;
        let named = Self::format_named_by(name);
        let parsed = if start.starts_with(gguf::MAGIC) {
            gguf::parse(blob)
        } else if torch::has_magic(&start) {
            torch::parse(blob)
        } else if start.get(8) == Some(&b'{') {
            safetensors::parse(blob)
        } else if blob.size() == 0 {
            Err(Refusal::Malformed("it is empty".into()))
        } else {
            Err(Refusal::Malformed("it does not start with that format's header".into()))
        };
        let plain = |container| Ok(Self { container, tensors: Vec::new() });
        match (parsed.and_then(|layout| layout.checked(blob.size())), named) {
            (Ok(layout), _) => Ok(layout),
            (Err(Refusal::Unreadable(error)), _) => Err(error),
            (Err(Refusal::Unsupported(why)), _) => plain(Container::Unsupported(why)),
            (Err(Refusal::Malformed(_)), None) => plain(Container::Other),
            (Err(Refusal::Malformed(why)), Some(format)) => {
                Err(Error::input(format!("{name} is not a valid {format} file"))
                    .cause(why)
                    .hint("download or save it again; if it is still being written, wait for that to finish"))
            }
        }
    }

    /// The format that a file of this name must be in, if any.
    pub fn format_named_by(name: &str) -> Option<&'static str> {
        let file = name.rsplit('/').next().unwrap_or(name);
        let is_torch = text::has_extension(file, "bin")
            && ["pytorch_model", "adapter_model"].iter().any(|stem| file.starts_with(stem));
        ["safetensors", "gguf"]
            .into_iter()
            .find(|extension| text::has_extension(file, extension))
            .or(is_torch.then_some("PyTorch"))
    }

    fn checked(mut self, size: u64) -> Parsed<Self> {
        let mut names = HashSet::new();
        let mut needed = 0;
        for Placed { info, offset } in &self.tensors {
            if !names.insert(&info.name) {
                return Err(Refusal::Malformed(format!("it names the tensor {} twice", info.name)));
            }
            let end = info.dtype.checked_bytes(&info.shape).and_then(|bytes| offset.checked_add(bytes));
            needed = needed
                .max(end.ok_or_else(|| Refusal::Malformed(format!("tensor {} has an impossible size", info.name)))?);
        }
        if needed > size {
            return Err(truncated(needed, size));
        }
        self.tensors.sort_by_key(|tensor| (tensor.offset, tensor.info.bytes()));
        match self.tensors.windows(2).find(|pair| pair[0].extent().end > pair[1].offset) {
            Some(pair) => {
                Err(Refusal::Malformed(format!("tensors {} and {} overlap", pair[0].info.name, pair[1].info.name)))
            }
            None => Ok(self),
        }
    }
}
