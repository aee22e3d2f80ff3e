//! Picks one copy of the weights from a Hub repository, which often holds several.

use super::Address;
use super::client::Listed;
use crate::{Error, Result, text};

/// Weight formats, in order of preference.
const USABLE: [&str; 3] = ["safetensors", "bin", "gguf"];
const OTHER_WEIGHTS: [&str; 12] =
    ["onnx", "onnx_data", "h5", "msgpack", "ot", "tflite", "pt", "pth", "ckpt", "mlmodel", "pb", "nemo"];

fn is_weights(path: &str, format: &str) -> bool {
    text::has_extension(path.strip_suffix(".index.json").unwrap_or(path), format) && path != "training_args.bin"
}

pub fn select(mut files: Vec<Listed>, address: &Address) -> Result<Vec<Listed>> {
    let repository = &address.repository;
    if let Some(wanted) = &address.file {
        let paths: Vec<_> = files.iter().map(|file| file.path.clone()).collect();
        files.retain(|file| file.path == *wanted);
        return Some(files).filter(|found| !found.is_empty()).ok_or_else(|| {
            Error::input(format!("{repository} has no file {wanted}"))
                .hint(text::suggest(wanted, paths.iter().map(String::as_str)))
        });
    }
    let at_top = |format: &&str| files.iter().any(|file| !file.path.contains('/') && is_weights(&file.path, format));
    let anywhere = |format: &&str| files.iter().any(|file| is_weights(&file.path, format));
    let (top_format, any_format) = (USABLE.into_iter().find(at_top), USABLE.into_iter().find(anywhere));
    let format = top_format.or(any_format);
    let has_standard_names =
        files.iter().any(|file| file.path.starts_with("model") && is_weights(&file.path, "safetensors"));
    files.retain(|Listed { path, .. }| {
        // Beside weights at the top, folders hold exports and logs, except those that loaders read.
        let is_read = !path.contains('/')
            || path.starts_with("additional_chat_templates/")
            || path.starts_with(|c: char| c.is_ascii_digit());
        let is_other_copy =
            USABLE.iter().chain(&OTHER_WEIGHTS).any(|other| Some(*other) != format && is_weights(path, other))
                || has_standard_names && path.starts_with("consolidated");
        (is_read || top_format.is_none())
            && !is_other_copy
            && !matches!(path.as_str(), ".gitattributes" | "training_args.bin")
    });
    let builds: Vec<_> = files.iter().map(|file| &file.path).filter(|path| is_weights(path, "gguf")).collect();
    let first_parts = builds.iter().filter(|path| !path.contains("-of-") || path.contains("-00001-of-")).count();
    if first_parts > 1 {
        return Err(Error::input(format!("{repository} holds {first_parts} GGUF builds: {}", text::some_of(&builds)))
            .hint(format!("name one, as in hf://{repository}/{}", builds[0])));
    }
    Ok(files)
}
