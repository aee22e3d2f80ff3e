//! What a long operation is lent: somewhere to report progress, and disk for what memory cannot hold.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rayon::prelude::*;

use crate::format::{Blob, Tensor, TensorInfo};
use crate::parallel::spans;
use crate::progress::{Progress, Task, Unit};
use crate::store::durable::{self, Scratch};
use crate::store::{require_space, write_file};
use crate::tensor::{BLOCK_ELEMENTS, Dtype};
use crate::{IoContext, Result};

#[derive(Clone)]
pub struct Workshop {
    pub progress: Arc<dyn Progress>,
    /// Where temporary files go. It need not exist yet.
    pub folder: PathBuf,
    /// Where a run keeps what it needs to resume.
    pub journals: PathBuf,
}

impl Workshop {
    pub fn task(&self, label: &str, steps: usize) -> Task<'_> {
        Task::begin(&*self.progress, label, steps as u64, Unit::Steps)
    }

    pub fn scratch(&self) -> Result<Scratch> {
        Scratch::within(&self.folder)
    }

    fn require_room(&self, bytes: u64) -> Result<()> {
        durable::create_folder(&self.folder)?;
        require_space(&self.folder, bytes, "free some space, or move the store with `scruple init --store DIR`")
    }

    /// Refuses now if the disk has no room for `bytes`.
    pub fn shelf(&self, bytes: u64) -> Result<Arc<Shelf>> {
        self.require_room(bytes)?;
        let file = tempfile::tempfile_in(&self.folder).cannot("write in", &self.folder)?;
        Ok(Arc::new(Shelf { file, folder: self.folder.clone(), size: AtomicU64::new(0) }))
    }

    /// Writes a file that another program is to read.
    pub fn export(&self, blob: &dyn Blob, path: &Path) -> Result<()> {
        self.require_room(blob.size())?;
        write_file(blob, path, &Task::begin(&*self.progress, "Writing a copy to run", blob.size(), Unit::Bytes))
            .map(drop)
    }
}

/// A file with no name that holds tensors. It is gone when the last of them is, even after a kill.
pub struct Shelf {
    file: File,
    folder: PathBuf,
    size: AtomicU64,
}

impl Shelf {
    /// `fill` is given a function that takes the tensor's bytes, piece by piece and in order.
    pub fn put_with(
        self: &Arc<Self>,
        info: TensorInfo,
        fill: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<Tensor> {
        let start = self.size.fetch_add(info.bytes(), Ordering::Relaxed);
        let mut offset = start;
        fill(&mut |bytes| {
            offset += bytes.len() as u64;
            self.file.write_all_at(bytes, offset - bytes.len() as u64).cannot("write in", &self.folder)
        })?;
        Ok(Tensor::new(info, self.clone(), start))
    }

    /// A copy of the tensor, computed once.
    pub fn keep(self: &Arc<Self>, tensor: &Tensor) -> Result<Tensor> {
        let blocks: Vec<_> = spans(tensor.info.elements(), BLOCK_ELEMENTS).collect();
        self.put_with(tensor.info.clone(), |write| {
            blocks.chunks(64).try_for_each(|wave| {
                let read = wave.par_iter().map(|block| tensor.read_bytes(block.clone()));
                write(&read.collect::<Result<Vec<_>>>()?.concat())
            })
        })
    }

    pub fn put(self: &Arc<Self>, name: String, dtype: Dtype, values: &[f32]) -> Result<Tensor> {
        let mut bytes = vec![0; dtype.bytes_for(values.len())];
        dtype.encode(values, None, &mut bytes);
        self.put_with(TensorInfo { name, dtype, shape: vec![values.len()] }, |write| write(&bytes))
    }
}

impl Blob for Shelf {
    fn name(&self) -> &str {
        "a temporary file"
    }

    fn size(&self) -> u64 {
        self.size.load(Ordering::Relaxed)
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(buffer, offset).cannot("read a temporary file in", &self.folder)
    }
}
