//! The forward pass against the logits that transformers gives.

use std::path::PathBuf;

use scruple::format::Model;
use scruple::progress::{Silent, Task, Unit};
use scruple::runtime::{Decoder, Request};

use crate::tiny::{assert_close, read_weights};

/// Each model `NAME` in the folder has its tokens and logits in `NAME.safetensors`. The oracle
/// tests point this at real models and at GGUF files.
#[test]
fn logits_match_transformers() {
    let folder = std::env::var_os("SCRUPLE_FORWARD_CASES").map_or(crate::sandbox::golden("forward"), PathBuf::from);
    let mut checked = 0;
    for entry in folder.read_dir().unwrap() {
        let path = entry.unwrap().path();
        let Some(model) = path.to_str().unwrap().strip_suffix(".safetensors") else { continue };
        let expected = read_weights(&path);
        let tokens: Vec<u32> = expected["tokens"].values.iter().map(|&token| token as u32).collect();
        let decoder = Decoder::open(&Model::open(scruple::repo::read_files(model.as_ref()).unwrap()).unwrap()).unwrap();
        // A shorter sequence goes first, and must not leak into the next.
        let requests = [Request { tokens: tokens[2..5].into(), keep: 0..0 }, Request { keep: 0..tokens.len(), tokens }];
        let states = decoder.run(&requests, &Task::begin(&Silent, "", 0, Unit::Steps)).unwrap();
        let (found, expected) = (decoder.logits(&states, 0..states.rows()).unwrap(), &expected["logits"].values);
        let largest = expected.iter().fold(0.0_f32, |top, logit| top.max(logit.abs()));
        let error = found.iter().zip(expected).fold(0.0_f32, |top, (a, b)| top.max((a - b).abs()));
        println!("{model}: off by {:.1e} of the largest logit", error / largest);
        assert_close(&found, expected, 5e-5 * largest);
        checked += 1;
    }
    assert!(checked > 0);
}
