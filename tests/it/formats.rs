//! Every kind of file is stored exactly, and no header can do harm.

use std::sync::Arc;

use proptest::prelude::*;
use scruple::format::{Files, Layout, MemoryBlob, Model};
use scruple::progress::Silent;
use scruple::record::Artifact;
use scruple::store::Store;
use serde_json::json;

use crate::sandbox::{Sandbox, fuzz_rounds, golden};
use crate::tiny::{Tiny, Weight, noise, safetensors_of};

/// Each safetensors dtype, with the bytes that four elements take.
const DTYPES: [(&str, usize); 22] = [
    ("BOOL", 4),
    ("F4", 2),
    ("F6_E2M3", 3),
    ("F6_E3M2", 3),
    ("U8", 4),
    ("I8", 4),
    ("F8_E5M2", 4),
    ("F8_E4M3", 4),
    ("F8_E8M0", 4),
    ("F8_E4M3FNUZ", 4),
    ("F8_E5M2FNUZ", 4),
    ("I16", 8),
    ("U16", 8),
    ("F16", 8),
    ("BF16", 8),
    ("I32", 16),
    ("U32", 16),
    ("F32", 16),
    ("C64", 32),
    ("F64", 32),
    ("I64", 32),
    ("U64", 32),
];

pub fn with_header(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// Stores a file, and reads it back through a store that was opened afresh.
fn round_trip(name: &str, bytes: &[u8]) -> (Artifact, u64) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path(), Arc::new(Silent));
    let artifact =
        store.put(&Files::single(MemoryBlob::shared(name, bytes)), &Default::default(), "", &Silent).unwrap();
    store.publish().unwrap();
    let store: Arc<Store> = Store::open(folder.path(), Arc::new(Silent));
    let files = store.files(&artifact, name).unwrap();
    assert!(files.entries[""].read_vec(0, bytes.len()).unwrap() == bytes);
    let stored = store.usage(&[&artifact]).unwrap().1;
    (artifact, stored)
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn any_safetensors_file_comes_back_exactly(
        tensors in prop::collection::vec((0..DTYPES.len(), 0..300_usize, any::<u8>()), 1..8),
        padding in 0..8_usize,
        seed: u64,
    ) {
        let (mut header, mut data) = (json!({ "__metadata__": { "note": "x" } }), Vec::new());
        for (index, &(dtype, quads, mask)) in tensors.iter().enumerate() {
            let (name, size) = DTYPES[dtype];
            header[format!("t{index}")] = json!({ "dtype": name, "shape": [quads, 4], "data_offsets": [data.len(), data.len() + quads * size] });
            data.extend(noise(seed, name, quads * size, 1.0).iter().map(|value| value.to_bits() as u8 & mask));
        }
        let file = with_header(&format!("{header}{}", " ".repeat(padding)), &data);
        prop_assert!(safetensors::SafeTensors::deserialize(&file).is_ok());
        prop_assert!(round_trip("x.safetensors", &file).0.weights.is_some());
    }
}

#[test]
fn damaged_headers_give_errors_and_no_panic() {
    let repo = Sandbox::with(&[("model", &Tiny::new())]);
    repo.ok("quantize model --type Q4_0 -o model.gguf");
    let torch = |form: &str| std::fs::read(golden(&format!("forward/pytorch-{form}/pytorch_model.bin"))).unwrap();
    let samples = [
        ("x.safetensors", repo.read("model/model.safetensors")),
        ("x.gguf", repo.read("model.gguf")),
        ("pytorch_model.bin", torch("zip")),
        ("pytorch_model.bin", torch("plain")),
    ];
    let mut stream = scruple::random::Stream::new(1, "damage");
    for (name, sample) in samples {
        let mut refused = 0;
        for round in 0..fuzz_rounds(1500) {
            let mut bytes = sample.clone();
            let at = stream.below(6000.min(bytes.len() - 8));
            match round % 3 {
                0 => bytes[at] = stream.below(256) as u8,
                1 => bytes[at..at + 8].fill(0xff),
                _ => bytes.truncate(stream.below(bytes.len())),
            }
            let blob = MemoryBlob::shared(name, bytes);
            assert!(round % 3 != 2 || Layout::read(&*blob).is_err(), "a truncated {name} was accepted");
            match Model::open(Files::single(blob)) {
                Ok(model) => drop((
                    scruple::runtime::Decoder::open(&model),
                    model.tensors().iter().map(|tensor| tensor.energy()).collect::<Vec<_>>(),
                )),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 600, "{name}: {refused}");
    }
}

#[test]
fn bf16_weights_take_two_thirds_of_their_size_and_constants_almost_nothing() {
    let mut weight = Weight::random(1, "large", &[700, 1000]);
    weight.dtype = safetensors::Dtype::BF16;
    let fraction = |weight: &Weight| {
        let file = safetensors_of([(&"w".to_owned(), weight)]);
        round_trip("x.safetensors", &file).1 as f64 / file.len() as f64
    };
    assert!((0.65..0.68).contains(&fraction(&weight)));
    weight.values.fill(1.0);
    assert!(fraction(&weight) < 0.01);
}

#[test]
fn an_insertion_into_any_file_costs_little() {
    let repo = Sandbox::new();
    let mut bytes: Vec<u8> =
        noise(1, "opaque", 3 << 20, 1.0).iter().flat_map(|value| (value.to_bits() as u16).to_le_bytes()).collect();
    repo.write("data", &bytes);
    repo.ok("commit -m First data");
    let before = repo.json("du")["stored"].as_u64().unwrap();
    bytes.splice(1000..1000, *b"inserted");
    repo.write("data", &bytes);
    repo.ok("commit -m Second");
    assert!(repo.json("du")["stored"].as_u64().unwrap() - before < before / 6);
    repo.ok("checkout data -o ../out");
    assert!(repo.read("../out") == bytes);
}

#[test]
fn metadata_and_alignment_do_not_change_the_weights() {
    let entry = r#""w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}"#;
    let data = [1.5_f32, -2.0].map(f32::to_le_bytes).concat();
    let repo = Sandbox::new();
    repo.write("a.safetensors", with_header(&format!(r#"{{"__metadata__":{{"x":"1","y":"2"}},{entry}}}"#), &data));
    repo.write("b.safetensors", with_header(&format!(r#"{{{entry},"__metadata__":{{"y":"2","x":"1"}}}} "#), &data));
    repo.ok("commit -m Add a.safetensors b.safetensors");
    assert_eq!(repo.json("show a.safetensors")["weights"], repo.json("show b.safetensors")["weights"]);
    repo.ok("diff a.safetensors b.safetensors").is(0, &["No tensor changed"]);
}

#[test]
fn a_format_from_the_future_is_stored_as_plain_bytes() {
    let repo = Sandbox::new();
    let file = with_header(r#"{"w":{"dtype":"F2","shape":[4],"data_offsets":[0,1]}}"#, &[9]);
    repo.write("new.safetensors", &file);
    repo.ok("commit -m Add new.safetensors").is(0, &["plain bytes", "F2"]);
    repo.refuses_to("verify new.safetensors", &["F2"]);
    repo.ok("checkout new.safetensors -o ../out");
    assert_eq!(repo.read("../out"), file);
}

#[test]
fn a_pickle_is_read_and_never_run() {
    let repo = Sandbox::new();
    let plain = std::fs::read(golden("forward/pytorch-plain/pytorch_model.bin")).unwrap();
    let call = b"\x80\x02cos\nsystem\nU\x09touch ran\x85R.";
    repo.write("bad/pytorch_model.bin", [&plain[..15], call].concat());
    repo.refuses_to("verify bad", &["os.system", "runs no code"]);

    let weights = |case: &str| {
        repo.ok(&format!("import {} -o {case}", golden("forward").join(case).display()));
        repo.json(&format!("diff {case} {}", golden("forward/llama-biases").display()))["tensors"]
            .as_array()
            .unwrap()
            .clone()
    };
    for case in ["pytorch-zip", "pytorch-plain"] {
        assert!(weights(case).iter().all(|tensor| tensor["status"] == "same"));
    }
    assert_eq!(repo.json("show pytorch-zip")["weights"], repo.json("show pytorch-plain")["weights"]);
}

/// Not an oracle, but a tripwire: ids are in users' records, so the cuts behind them may not move.
#[test]
fn ids_do_not_drift() {
    let stream = scruple::random::Stream::new(0, "");
    let bytes: Vec<u8> = (0..5 << 20).map(|index| stream.at(index) as u8).collect();
    let model = safetensors_of([(&"w".to_owned(), &Weight::random(1, "w", &[300, 1000]))]);
    let (opaque, model) = (round_trip("x", &bytes).0, round_trip("x", &model).0);
    assert_eq!(
        [opaque.id.short(), model.id.short(), model.weights.unwrap().short()],
        ["094966e1fa18", "d24b9880de90", "52ff07e3b958"]
    );
}
