//! The queue, imatrices and the encoders, on generated GGUF files.

use std::collections::BTreeMap;

use candle_core::quantized::gguf_file::{self, Value as Key};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};
use serde_json::Value;

use crate::quantize::Gguf;
use crate::sandbox::Sandbox;
use crate::tiny::noise;

const WIDTH: usize = 256;
const DENSE: &str = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down";

/// Layers with these kinds of matrix. Importance rises with the layer, and is shared where inputs are.
fn model(architecture: &str, kinds: &str, layers: usize, keys: &[(&str, u32)]) -> Sandbox {
    let in_layers =
        (0..layers).flat_map(|layer| kinds.split(' ').chain(["attn_norm"]).map(move |kind| (Some(layer), kind)));
    let (mut tensors, mut entries) = (Vec::new(), Vec::new());
    for (layer, kind) in [(None, "token_embd"), (None, "output")].into_iter().chain(in_layers) {
        let name = layer.map_or(format!("{kind}.weight"), |layer| format!("blk.{layer}.{kind}.weight"));
        let experts = if kind.ends_with("_exps") { 2 } else { 1 };
        let row = if (architecture, kind) == ("mellum2", "ffn_down_exps") { 896 } else { WIDTH };
        let shape = if kind.contains("norm") || kind.contains("scale") {
            vec![row]
        } else {
            vec![experts, 8, row][2 - experts..].to_vec()
        };
        let values = Tensor::from_vec(noise(1, &name, shape.iter().product(), 0.02), &shape[..], &Device::Cpu).unwrap();
        if let Some(layer) = layer.filter(|_| shape.len() > 1) {
            let input = match kind {
                "attn_q" | "attn_k" | "attn_v" => "attention",
                "ffn_gate" | "ffn_up" => "feed",
                other => other,
            };
            entries.push((
                name.clone(),
                noise(layer as u64, input, experts * row, 1.0)
                    .iter()
                    .map(|x| x * x * 3_f32.powi(layer as i32))
                    .collect(),
            ));
        }
        tensors.push((name, QTensor::quantize(&values, GgmlDType::F32).unwrap()));
    }
    let counts = [("block_count", layers as u32)].into_iter().chain(keys.iter().copied());
    let mut metadata: Vec<_> = counts.map(|(key, count)| (format!("{architecture}.{key}"), Key::U32(count))).collect();
    metadata.push(("general.architecture".into(), Key::String(architecture.into())));
    let (repo, metadata): (_, Vec<_>) =
        (Sandbox::new(), metadata.iter().map(|(key, value)| (key.as_str(), value)).collect());
    let tensors: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    gguf_file::write(&mut std::fs::File::create(repo.path("model.gguf")).unwrap(), &metadata, &tensors).unwrap();
    repo.write("imatrix", legacy(&entries));
    repo.ok("commit -m Add model.gguf imatrix");
    repo
}

fn legacy(entries: &[(String, Vec<f32>)]) -> Vec<u8> {
    let count = |count: usize| (count as i32).to_le_bytes().to_vec();
    let entry = |(name, values): &(String, Vec<f32>)| {
        [
            count(name.len()),
            name.clone().into(),
            count(2),
            count(values.len()),
            values.iter().flat_map(|value| (2.0 * value).to_le_bytes()).collect(),
        ]
        .concat()
    };
    count(entries.len()).into_iter().chain(entries.iter().flat_map(entry)).collect()
}

fn types(plan: &Value) -> BTreeMap<String, String> {
    let text = |value: &Value| value.as_str().unwrap().replace(".weight", "");
    plan["tensors"].as_array().unwrap().iter().map(|tensor| (text(&tensor["name"]), text(&tensor["type"]))).collect()
}

fn plan(repo: &Sandbox, options: &str) -> Value {
    repo.json(&format!("quantize model.gguf --imatrix imatrix --allocator queue --dry-run {options}"))
}

/// The size that the refusal of a tiny budget names.
fn floor(repo: &Sandbox, options: &str) -> u64 {
    let refusal = repo
        .run(&format!("quantize model.gguf --imatrix imatrix --allocator queue --dry-run --size 1B {options}"))
        .is(2, &["under its floors"]);
    refusal.stderr.split("works is ").nth(1).unwrap().split('B').next().unwrap().parse().unwrap()
}

#[test]
fn a_budget_is_a_hard_bound_that_is_filled_and_predicted_exactly() {
    let repo = model("llama", DENSE, 12, &[]);
    let least = floor(&repo, "");
    repo.refuses_to(
        &format!("quantize model.gguf --imatrix imatrix --allocator queue --size {}B -o out.gguf", least - 1),
        &["floors"],
    );
    for (budget, options) in
        [(least, ""), (least + 20_011, ""), (least + 61_003, "--utility smape"), (least + 40_000, "--top-down")]
    {
        let predicted = plan(&repo, &format!("--size {budget}B {options}"));
        repo.ok(&format!(
            "quantize model.gguf --imatrix imatrix --allocator queue --size {budget}B {options} -o out.gguf --no-verify"
        ));
        let size = repo.read("out.gguf").len() as u64;
        assert!(
            predicted["size"] == size && size <= budget && size as f64 >= 0.995 * budget as f64,
            "{size} of {budget}"
        );
        assert_eq!(types(&repo.json("audit out.gguf")), types(&predicted));
    }
    let source = Gguf::open(&repo, "out.gguf").content.metadata["scruple.source.weights"].to_string().unwrap().clone();
    assert_eq!(repo.json("show model.gguf")["weights"], source);
    repo.ok("rebuild out.gguf");
    repo.run("quantize model.gguf --allocator queue --size 9 --dry-run")
        .is(0, &["BUDGET IS ONLY", "ffn_down at Q8_0", "embd pinned at Q5_K"]);
    repo.run("audit out.gguf --layer 11 --big 2").is(0, &["attn_norm=F32", "blk.11."]);
}

#[test]
fn importance_ties_and_flags_steer_the_queue() {
    let mut repo = model("llama", DENSE, 4, &[]);
    let size = format!("--size {}B", floor(&repo, "") + 8_000);
    let ends = |repo: &Sandbox, options: &str| {
        let types = types(&plan(repo, &format!("{size} {options}")));
        assert!(
            (0..4).all(|layer| types[&format!("blk.{layer}.attn_q")] == types[&format!("blk.{layer}.attn_v")]),
            "a tied group split"
        );
        ["blk.0.ffn_down", "blk.3.ffn_down", "output"].map(|name| types[name].clone())
    };
    repo.write("relief.jsonl", "\u{feff}{\"unit\": \"BASELINE\"}\r\n{\"unit\": \"ffn_down@3\", \"damage\": -0.7}\r\n\r\n{\"unit\": \"x\", \"damage\": null}");
    repo.write("net.json", r#"{"ffn_down@0": 9, "ffn_down@3": 0, "ffn_down@1": 1}"#);
    assert_eq!(ends(&repo, ""), ["Q4_K", "Q6_K", "Q5_K"]);
    assert_eq!(ends(&repo, "--invert")[..2], ["Q6_K", "Q4_K"]);
    assert_eq!(ends(&repo, "--utility smape")[..2], ["Q4_K", "Q8_0"]);
    assert_eq!(ends(&repo, "--relief relief.jsonl")[1], "Q4_K");
    assert_eq!(ends(&repo, "--utility gnom --netpred net.json")[..2], ["Q8_0", "Q4_K"]);
    assert_eq!(ends(&repo, "--max-tier Q5_K")[..2], ["Q5_K", "Q5_K"]);
    assert_eq!(ends(&repo, "--tensor-type 0.ffn_down=q8_0 --tensor-type ^output=Q4_0"), ["Q8_0", "Q6_K", "Q4_0"]);
    for utility in [
        "ssim",
        "smape_ssim",
        "smape_frag",
        "pw_ssim",
        "hybrid",
        "mix",
        "netdmg --netpred net.json",
        "smse --hinge-w 0.5",
    ] {
        let [first, last, _] = ends(&repo, &format!("--utility {utility}"));
        assert!(first <= last && last.as_str() > "Q4_K", "{utility} gives {first} and {last}");
    }
    assert!(floor(&repo, "--free-pins") < floor(&repo, ""));
    repo.run(&format!("quantize model.gguf {size} --pin-norms --dry-run")).is(0, &["changes nothing"]);
    repo.refuses_to(
        &format!("quantize model.gguf {size} --tensor-type nothing=Q8_0 --dry-run"),
        &["applies to no tensor"],
    );
    repo.run("quantize model.gguf --type Q4_0 --top-down --dry-run").is(2, &["--top-down"]);

    // Codebook types need the stock program, and its absence is found before any work.
    repo.environment.insert("LLAMA_QUANTIZE", "/nowhere".into());
    let lowest = format!("--size {}B --allow-q3-or-lower", floor(&repo, "--allow-q3-or-lower"));
    repo.refuses(
        |repo| repo.run(&format!("quantize model.gguf --imatrix imatrix {lowest} -o out.gguf")),
        4,
        &["IQ2_XXS needs llama-quantize"],
    );
    repo.environment.insert("LLAMA_QUANTIZE", env!("CARGO_MANIFEST_PATH").into());
    let lowest = types(&plan(&repo, &lowest));
    assert_eq!([&lowest["blk.3.ffn_up"], &lowest["blk.3.attn_q"]], ["IQ2_XXS", "Q4_K"]);
    assert_eq!(ends(&repo, "--squeeze"), ["IQ1_S", "F16", "Q5_K"]);
}

#[test]
fn each_architecture_gets_its_floors_and_pins() {
    let experts = "attn_q ffn_gate_inp ffn_gate_exps ffn_down_exps ffn_down_shexp attn_kv_a_mqa";
    let cases = [
        (
            "qwen35",
            "attn_qkv attn_gate ssm_conv1d ssm_out",
            "blk.0.ssm_conv1d=F32 blk.0.ssm_out=Q4_K blk.1.attn_qkv=Q8_0",
        ),
        ("mellum2", experts, "blk.0.ffn_gate_inp=F16 blk.0.ffn_gate_exps=Q4_K blk.0.ffn_down_exps=Q5_0"),
        ("bailingmoe3", experts, "blk.1.ffn_gate_inp=F16 blk.1.ffn_down_exps=Q4_K blk.1.attn_kv_a_mqa=Q4_K"),
        (
            "gemma4",
            "attn_q ffn_up layer_output_scale",
            "blk.0.attn_q=Q4_K blk.0.ffn_up=IQ4_XS blk.0.layer_output_scale=F32",
        ),
        ("granite", DENSE, "blk.1.ffn_up=Q4_K"),
        ("spark2_5", DENSE, "blk.1.ffn_up=Q4_K"),
        ("k2-horizon", DENSE, "blk.1.ffn_up=Q4_K"),
        ("llama", DENSE, "blk.1.ffn_up=Q4_K token_embd=Q5_K blk.0.attn_norm=F32"),
    ];
    for (architecture, kinds, expected) in cases {
        let repo = model(architecture, kinds, 2, &[("nextn_predict_layers", (architecture == "qwen35").into())]);
        repo.ok(&format!(
            "quantize model.gguf --imatrix imatrix --allocator queue --size {}B -o out.gguf --no-verify",
            floor(&repo, "")
        ));
        let found = types(&repo.json("audit out.gguf"));
        for (name, dtype) in expected.split(' ').map(|pair| pair.split_once('=').unwrap()) {
            assert_eq!(found[name], dtype, "{name} in {architecture}");
        }
    }
}

#[test]
fn an_imatrix_that_does_not_belong_is_refused_and_several_combine() {
    let repo = model("llama", "ffn_up", 1, &[]);
    let (name, ramp) = ("blk.0.ffn_up.weight", |slope: f32| {
        (0..WIDTH).map(|at| 130.0 + slope * (at as f32 - 127.5)).collect::<Vec<_>>()
    });
    let files = [
        ("short", name, vec![1.0; 128]),
        ("deeper", "blk.9.ffn_up.weight", ramp(1.0)),
        ("nan", name, vec![f32::NAN; WIDTH]),
        ("rising", name, ramp(1.0)),
        ("falling", name, ramp(-1.0)),
        ("flat", name, ramp(0.0)),
        ("larger", name, vec![140.0; WIDTH]),
    ];
    files.into_iter().for_each(|(file, name, values)| repo.write(file, legacy(&[(name.into(), values)])));
    repo.write("cut", &repo.read("flat")[..500]);
    let refusals = [
        ("short", "another model"),
        ("deeper", "another model"),
        ("nan", "NaN"),
        ("cut", "cut short"),
        ("flat --imatrix larger", "--imatrix-tol"),
    ];
    for (file, word) in refusals {
        repo.refuses_to(&format!("quantize model.gguf --type Q4_K_M --imatrix {file} -o out.gguf"), &[word]);
    }
    let build = |options: &str| {
        repo.json(&format!("quantize model.gguf --type Q4_K_S --imatrix {options} -o out.gguf --no-verify"))["id"]
            .clone()
    };
    assert_eq!(build("rising --imatrix falling --imatrix-method mean"), build("flat"));
    assert_ne!(build("rising --imatrix falling"), build("flat"));
    assert_eq!(build("flat --imatrix larger --imatrix-tol 10%"), build("larger"));
}

#[test]
fn searched_types_beat_candles_encoders_at_every_simd_level() {
    use GgmlDType::*;
    let mut repo = model("llama", "ffn_up", 1, &[]);
    let (name, squared) =
        ("blk.0.ffn_up.weight", |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>());
    let source = Gguf::open(&repo, "model.gguf").values(name);
    repo.write("flat", legacy(&[(name.into(), vec![1.0; WIDTH])]));
    let kinds = [
        ("Q4_0", Q4_0),
        ("Q4_1", Q4_1),
        ("Q5_0", Q5_0),
        ("Q5_1", Q5_1),
        ("Q2_K", Q2K),
        ("Q3_K", Q3K),
        ("Q4_K", Q4K),
        ("Q5_K", Q5K),
        ("Q6_K", Q6K),
    ];
    for (kind, theirs) in kinds.into_iter().chain([("IQ4_NL", Q4_0), ("IQ4_XS", Q4_0)]) {
        repo.environment.remove("SCRUPLE_SIMD");
        repo.ok(&format!(
            "quantize model.gguf --imatrix flat --type Q8_0 --tensor-type ffn_up={kind} -o out.gguf --no-verify"
        ));
        let own = match kind.starts_with("IQ") {
            true => scruple::format::Model::open(scruple::repo::read_files(&repo.path("out.gguf")).unwrap())
                .unwrap()
                .tensor(name)
                .unwrap()
                .values()
                .unwrap(),
            false => Gguf::open(&repo, "out.gguf").values(name),
        };
        let reference = QTensor::quantize(&Tensor::new(&source[..], &Device::Cpu).unwrap(), theirs).unwrap();
        assert!(
            squared(&own, &source) < squared(&reference.dequantize(&Device::Cpu).unwrap().to_vec1().unwrap(), &source),
            "{kind}"
        );
        for level in ["avx2", "baseline"] {
            repo.environment.insert("SCRUPLE_SIMD", level.into());
            repo.ok("rebuild out.gguf");
        }
    }
}

#[test]
fn odd_blocks_stay_finite_and_a_nan_does_not() {
    use scruple::tensor::Dtype;
    let blocks: [fn(usize) -> f32; 6] = [
        |_| 0.0,
        |_| 0.5,
        |_| -0.5,
        |at| 1e-30 * at as f32,
        |at| if at % 97 == 3 { 900.0 } else { 0.0 },
        |at| 1.0 + at as f32 / 256.0,
    ];
    let values: Vec<f32> = blocks.iter().flat_map(|block| (0..256).map(block)).collect();
    for dtype in Dtype::ALL.iter().filter(|dtype| dtype.is_quantized() && dtype.is_encodable()) {
        for importance in [None, Some(&vec![1.0; values.len()][..])] {
            let round_trip = |values: &[f32]| {
                let (mut bytes, mut decoded) = (vec![0; dtype.bytes_for(values.len())], vec![0.0; values.len()]);
                dtype.encode(values, importance, &mut bytes);
                dtype.decoder().unwrap()(&bytes, &mut decoded);
                decoded
            };
            for (block, (found, wanted)) in round_trip(&values).chunks(256).zip(values.chunks(256)).enumerate() {
                let allowed = 0.25 * wanted.iter().fold(1e-6_f32, |top, value| top.max(value.abs()));
                assert!(
                    found.iter().zip(wanted).all(|(a, b)| (a - b).abs() <= allowed),
                    "{dtype}, block {block}: {found:?}"
                );
            }
            let mut spoilt = values.clone();
            spoilt[300] = f32::NAN;
            assert!(round_trip(&spoilt)[300].is_nan(), "{dtype}");
        }
    }
}

#[test]
fn a_second_size_takes_its_unchanged_tensors_from_the_first() {
    let repo = model("llama", DENSE, 40, &[]);
    let first = repo.json("quantize model.gguf --imatrix imatrix --type Q4_K_S -o first.gguf --no-verify");
    // With a matrix of the source damaged, only a build that does not encode it can succeed.
    let source = Gguf::open(&repo, "model.gguf").values("blk.39.ffn_up.weight");
    let low_bytes: Vec<u8> = source[..24].iter().map(|value| value.to_bits().rotate_left(1) as u8).collect();
    for pack in repo.packs() {
        let mut bytes = std::fs::read(&pack).unwrap();
        bytes.windows(24).position(|window| window == low_bytes).into_iter().for_each(|at| bytes[at] ^= 2);
        std::fs::write(pack, bytes).unwrap();
    }
    repo.run("rebuild first.gguf").is(1, &["damaged"]);
    let second = repo.json(
        "quantize model.gguf --imatrix imatrix --type Q4_K_S --tensor-type 3.ffn_down=Q6_K -o second.gguf --no-verify",
    );
    assert_ne!(first["id"], second["id"]);
}

#[test]
fn without_a_forward_pass_tensors_are_priced_from_weights_and_the_imatrix() {
    let (repo, budget) = (model("mellum2", DENSE, 6, &[]), 70_000);
    let command = format!("quantize model.gguf --size {budget}B --dry-run");
    repo.ok(&command).is(0, &["no forward pass", "from their weights alone"]);
    let run = repo.ok(&format!("{command} --imatrix imatrix --json")).is(0, &["from their weights and the imatrix"]);
    let plan = run.json();
    assert!(
        plan["predicted_kld"].is_null() && (budget * 995 / 1000..=budget).contains(&plan["size"].as_u64().unwrap())
    );
}
