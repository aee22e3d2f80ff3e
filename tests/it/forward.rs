//! The forward pass against the logits that transformers gives.

use std::path::PathBuf;

use scruple::format::Model;
use scruple::progress::{Silent, Task, Unit};
use scruple::runtime::{Decoder, Request};

use crate::tiny::{assert_close, noise, read_weights};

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

/// The forward pass matches transformers, so its finite differences are an oracle for the gradients.
#[test]
fn gradients_match_finite_differences() {
    const STEP: f32 = 0.004;
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>();
    let folders = crate::sandbox::golden("forward").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let models: Vec<_> = folders.filter(|path| path.is_dir()).collect();
    assert!(models.len() > 10);
    for model in models {
        let decoder = Decoder::open(&Model::open(scruple::repo::read_files(&model).unwrap()).unwrap()).unwrap();
        let slabs = decoder.embed(&[9, 4].map(|len| Request { tokens: (0..len).collect(), keep: 0..0 })).unwrap();
        let [states, direction, weights] =
            ["states", "direction", "weights"].map(|label| noise(0, label, slabs[0].values().len(), 1.0));
        for half in decoder.halves() {
            let (sublayer, slab) =
                (decoder.load(half, &slabs, true).unwrap(), |values| slabs[0].with_values(values).unwrap());
            let loss = |step: f32| {
                let moved = slab(states.iter().zip(&direction).map(|(state, by)| state + step * by).collect());
                sublayer.forward(&moved).unwrap();
                dot(&moved.values(), &weights)
            };
            let gradient = slab(weights.clone());
            sublayer.backward(&slab(states.clone()), &gradient).unwrap();
            // The residual path is left out, since it would hide errors in the rest.
            let through: Vec<_> = gradient.values().iter().zip(&weights).map(|(all, direct)| all - direct).collect();
            let expected = (loss(STEP) - loss(-STEP)) / f64::from(2.0 * STEP) - dot(&weights, &direction);
            let (found, scale) = (dot(&through, &direction), dot(&through, &through).sqrt());
            assert!(
                (found - expected).abs() < 0.01 * scale,
                "{model:?}, layer {}: {found}, not {expected}",
                half.layer
            );
        }
    }
}
