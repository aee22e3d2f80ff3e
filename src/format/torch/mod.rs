//! PyTorch's `.bin` files, in the zip form and the older plain one.

mod pickle;
mod view;

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

pub use view::View;

use super::cursor::Cursor;
use super::layout::{Parsed, Refusal, truncated};
use super::{Blob, Container, Layout, Placed, TensorInfo};
use crate::tensor::Dtype;
use pickle::{Callable, Handle, Object, Pickle};

pub const SINGLE_FILE: &str = "pytorch_model.bin";
pub const INDEX_FILE: &str = "pytorch_model.bin.index.json";

const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
/// The pickled number that starts a file in the older form.
const PLAIN_MAGIC: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";
const MAX_RANK: usize = 16;
const MAX_TENSORS: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 1024;

/// Where each storage's bytes are, by its key.
type Storages = HashMap<String, Range<u64>>;

pub(super) fn has_magic(start: &[u8]) -> bool {
    start.starts_with(ZIP_MAGIC) || start.starts_with(PLAIN_MAGIC)
}

struct Reader<'a> {
    blob: &'a dyn Blob,
    position: u64,
    /// Kept whole, so that a damaged store is not taken for a malformed file.
    failure: &'a std::cell::RefCell<Option<crate::Error>>,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.blob.size().saturating_sub(self.position).min(buffer.len() as u64);
        if len > 0 {
            let failed = |error: crate::Error| io::Error::other(self.failure.borrow_mut().insert(error).clone());
            self.blob.read_at(self.position, &mut buffer[..len as usize]).map_err(failed)?;
        }
        self.position += len;
        Ok(len as usize)
    }
}

impl Seek for Reader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.blob.size().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

fn read_zip(blob: &dyn Blob) -> Parsed<(Pickle, Handle, Storages)> {
    let failure = std::cell::RefCell::new(None);
    let refuse = |error: zip::result::ZipError| match failure.take() {
        Some(error) => Refusal::Unreadable(error),
        None => Refusal::Malformed(format!("it is truncated, or not a whole zip archive: {error}")),
    };
    // Looking for a missing directory would otherwise read the whole file backwards.
    let tail = blob.read_vec(blob.size().saturating_sub(1 << 17), blob.size().min(1 << 17) as usize)?;
    if !tail.windows(4).any(|window| window == b"PK\x05\x06") {
        return Err(Refusal::Malformed("it is truncated: its zip directory is missing".into()));
    }
    let mut archive =
        zip::ZipArchive::new(io::BufReader::new(Reader { blob, position: 0, failure: &failure })).map_err(refuse)?;
    let mut entries = Storages::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).map_err(refuse)?;
        let name = String::from_utf8_lossy(entry.name_raw()).split_once('/').map(|(_, name)| name.to_owned());
        if let (Some(name), Some(start), zip::CompressionMethod::Stored) =
            (name, entry.data_start(), entry.compression())
        {
            entries.insert(name, start..start.saturating_add(entry.size()));
        }
    }
    if let Some(order) = entries.get("byteorder")
        && Cursor::new(blob, order.start).take(3)? == b"big"
    {
        return Err(Refusal::Unsupported("it is big-endian".into()));
    }
    let start = entries
        .get("data.pkl")
        .ok_or(Refusal::Unsupported("it is a zip archive without an uncompressed data.pkl".into()))?
        .start;
    let (pickle, root) = Pickle::read(&mut Cursor::new(blob, start))?;
    Ok((
        pickle,
        root,
        entries.into_iter().filter_map(|(name, extent)| Some((name.strip_prefix("data/")?.into(), extent))).collect(),
    ))
}

/// A version, system facts, the object and the storages' keys as pickles; then each storage after its length.
fn read_plain(blob: &dyn Blob) -> Parsed<(Pickle, Handle, Storages)> {
    let mut cursor = Cursor::new(blob, PLAIN_MAGIC.len() as u64);
    let (_version, _system) = (Pickle::read(&mut cursor)?, Pickle::read(&mut cursor)?);
    let ((pickle, root), (keys, list)) = (Pickle::read(&mut cursor)?, Pickle::read(&mut cursor)?);
    let described = pickle.objects.iter().filter_map(|object| storage(&pickle, object));
    let sizes: HashMap<_, _> =
        described.map(|(key, dtype, elements)| (key, dtype.checked_bytes(&[elements]))).collect();
    let (mut storages, mut position) = (Storages::new(), cursor.position());
    for &key in keys.items(list) {
        let found =
            keys.text(key).and_then(|key| Some((key, position.checked_add(8)?.checked_add((*sizes.get(key)?)?)?)));
        let (key, end) = found.ok_or(Refusal::Malformed("it lists a storage that no tensor describes".into()))?;
        storages.insert(key.into(), position + 8..end);
        position = end;
    }
    Ok((pickle, root, storages))
}

/// A storage's key, element type and element count.
fn storage<'a>(pickle: &'a Pickle, object: &Object) -> Option<(&'a str, Dtype, usize)> {
    let Object::Storage(description) = object else { return None };
    let &[_, dtype, key, _device, elements, ..] = pickle.items(*description) else { return None };
    Some((pickle.text(key)?, pickle.dtype(dtype)?, pickle.count(elements)?))
}

/// A tensor, and the extent of the storage that it looks into.
fn view(pickle: &Pickle, name: &str, tensor: Handle, storages: &Storages) -> Option<(View, Range<u64>)> {
    let Object::Tensor(kind, arguments) = pickle.objects[tensor] else { return None };
    let &[stored, skip, shape, strides, ref rest @ ..] = pickle.items(arguments) else { return None };
    let (key, stored_dtype, _) = storage(pickle, &pickle.objects[stored])?;
    let dtype = if kind == Callable::TypedTensor { pickle.dtype(*rest.get(2)?)? } else { stored_dtype };
    let counts = |list| -> Option<Vec<usize>> {
        Some(pickle.items(list))
            .filter(|items| items.len() <= MAX_RANK)?
            .iter()
            .map(|&item| pickle.count(item))
            .collect()
    };
    let extent = storages.get(key)?.clone();
    let offset = extent.start.checked_add(dtype.checked_bytes(&[pickle.count(skip)?])?)?;
    let view = View::new(
        TensorInfo { name: name.into(), dtype, shape: counts(shape)? },
        counts(strides)?,
        offset,
        extent.end,
    )?;
    Some((view, extent))
}

pub(super) fn parse(blob: &dyn Blob) -> Parsed<Layout> {
    let (pickle, root, storages) =
        if blob.read_vec(0, ZIP_MAGIC.len())? == ZIP_MAGIC { read_zip(blob)? } else { read_plain(blob)? };
    if let Some(end) = storages.values().map(|extent| extent.end).max().filter(|&end| end > blob.size()) {
        return Err(truncated(end, blob.size()));
    }
    let not_weights = || Refusal::Unsupported("it is not a dictionary of named tensors".into());
    let Object::Dictionary(pairs) = &pickle.objects[root] else { return Err(not_weights()) };
    let mut views = Vec::new();
    let mut by_storage: BTreeMap<(u64, u64), Vec<View>> = BTreeMap::new();
    for &(key, value) in pairs {
        let name = pickle.text(key).filter(|name| name.len() <= MAX_NAME_BYTES && pairs.len() <= MAX_TENSORS);
        let name = name.filter(|_| matches!(pickle.objects[value], Object::Tensor(..))).ok_or_else(not_weights)?;
        let (mut view, extent) = view(&pickle, name, value, &storages)
            .ok_or_else(|| Refusal::Malformed(format!("tensor {name} does not fit its storage")))?;
        let sharing = by_storage.entry((extent.start, extent.end)).or_default();
        view.is_alias = sharing.first().is_some_and(|first| first.is_same_data(&view));
        sharing.extend((!view.is_alias).then(|| view.clone()));
        views.push(view);
    }
    let tensors = by_storage.into_iter().flat_map(|((start, end), views)| stored_form(start..end, views)).collect();
    Ok(Layout { container: Container::Torch(views), tensors })
}

/// What the store cuts a storage into: its tensors where they lie plainly side by side, and
/// otherwise the whole storage under a name that says how they lie in it.
fn stored_form(extent: Range<u64>, mut views: Vec<View>) -> Vec<Placed> {
    views.sort_by_key(|view| view.placed.offset);
    let are_apart = views.windows(2).all(|pair| pair[0].placed.extent().end <= pair[1].placed.offset);
    if are_apart && views.iter().all(View::is_contiguous) {
        return views.into_iter().map(|view| view.placed).collect();
    }
    let describe = |View { placed: Placed { info, offset }, strides, .. }: &View| {
        format!("{} {} {:?} {strides:?} {}", info.name, info.dtype, info.shape, offset - extent.start)
    };
    let (name, dtype) = (views.iter().map(describe).collect::<Vec<_>>().join("; "), views[0].placed.info.dtype);
    let shape = vec![(extent.end - extent.start) as usize / dtype.block_bytes()];
    vec![Placed { info: TensorInfo { name, dtype, shape }, offset: extent.start }]
}
