//! Conversion and quantization. candle's GGUF reader and llama.cpp's Python package are the oracles.

use candle_core::Device;
use candle_core::quantized::{GgmlDType, gguf_file};
use scruple::tensor::Dtype;

use crate::sandbox::{Sandbox, golden};
use crate::tiny::{EMBEDDING, Tiny, VOCABULARY, read_weights};

pub struct Gguf {
    pub content: gguf_file::Content,
    file: std::fs::File,
}

impl Gguf {
    pub fn open(repo: &Sandbox, path: &str) -> Self {
        let mut file = std::fs::File::open(repo.path(path)).unwrap();
        Self { content: gguf_file::Content::read(&mut file).unwrap(), file }
    }

    pub fn values(&self, name: &str) -> Vec<f32> {
        let tensor = self.content.tensor(&mut &self.file, name, &Device::Cpu).unwrap();
        tensor.dequantize(&Device::Cpu).unwrap().flatten_all().unwrap().to_vec1().unwrap()
    }

    pub fn dtype(&self, name: &str) -> GgmlDType {
        self.content.tensor_infos[name].ggml_dtype
    }
}

#[test]
fn blocks_decode_and_encode_as_ggml_does() {
    let blocks = read_weights(&golden("blocks/blocks.safetensors"));
    let bytes = |name: &str| blocks[name].values.iter().map(|&byte| byte as u8).collect::<Vec<_>>();
    for dtype in Dtype::ALL.iter().filter(|dtype| dtype.is_quantized()) {
        if let Some(decode) = dtype.decoder() {
            let expected = &blocks[&format!("{dtype}.values")].values;
            let mut found = vec![0.0; expected.len()];
            decode(&bytes(&format!("{dtype}.bytes")), &mut found);
            assert_eq!(&found, expected, "{dtype}");
        }
        if let Some(encode) = dtype.encoder() {
            let expected = bytes(&format!("{dtype}.encoded"));
            let mut found = vec![0; expected.len()];
            encode(&blocks["weights"].values, &mut found);
            assert_eq!(found, expected, "{dtype}");
        }
    }
}

#[test]
fn conversion_renames_interleaves_and_describes() {
    let model = Tiny::new().with_rows(264, &["<tool>"]).in_bf16();
    let repo = Sandbox::with(&[("model", &model)]);
    repo.ok("convert model -o model.gguf");
    let gguf = Gguf::open(&repo, "model.gguf");
    assert_eq!(gguf.values("token_embd.weight"), model.weights[EMBEDDING].values);
    assert_eq!(
        [gguf.dtype("blk.1.ffn_up.weight"), gguf.dtype("output_norm.weight")],
        [GgmlDType::BF16, GgmlDType::F32]
    );
    let keys = &model.weights["model.layers.1.self_attn.k_proj.weight"];
    let rows = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15].map(|row| keys.row(row));
    assert_eq!(gguf.values("blk.1.attn_k.weight"), rows.concat());

    let metadata = &gguf.content.metadata;
    assert_eq!(metadata["llama.rope.freq_base"].to_f32().unwrap(), 1000.0);
    assert_eq!(metadata["tokenizer.ggml.pre"].to_string().unwrap(), "gpt-2");
    let types: Vec<_> =
        metadata["tokenizer.ggml.token_type"].to_vec().unwrap().iter().map(|kind| kind.to_i32().unwrap()).collect();
    assert_eq!((types[0], &types[VOCABULARY - 1..]), (3, &[1, 3, 5, 5, 5][..]));
}

#[test]
fn equal_tokenizers_and_routes_give_the_same_file() {
    let pairs = Tiny::new()
        .edited(|model| model.tokenizer["model"]["merges"] = serde_json::json!([["Ġ", "t"], ["h", "e"], ["Ġt", "he"]]));
    let mut repo = Sandbox::with(&[("strings", &Tiny::new()), ("pairs", &pairs)]);
    repo.ok("convert strings -o converted.gguf");
    for dtype in ["Q8_0", "q4_0"] {
        let mut ids = Vec::new();
        for (source, level) in [("strings", "baseline"), ("pairs", "avx2"), ("converted.gguf", "best")] {
            repo.environment.insert("SCRUPLE_SIMD", level.into());
            ids.push(repo.json(&format!("quantize {source} --type {dtype} -o out.gguf"))["weights"].clone());
        }
        assert_eq!((&ids[0], &ids[0]), (&ids[1], &ids[2]));
    }
    let gguf = Gguf::open(&repo, "out.gguf");
    let types = ["blk.0.ffn_up.weight", "token_embd.weight", "blk.0.attn_norm.weight"].map(|name| gguf.dtype(name));
    assert_eq!(types, [GgmlDType::Q4_0, GgmlDType::Q8_0, GgmlDType::F32]);
    repo.refuses_to("quantize out.gguf --type Q4_0 -o again.gguf", &["already", "trace"]);
}

#[test]
fn what_cannot_be_converted_is_refused_by_name() {
    let edited = |edit: fn(&mut Tiny)| Tiny::new().edited(edit);
    let repo = Sandbox::with(&[
        ("split", &edited(|model| model.tokenizer["pre_tokenizer"] = serde_json::json!({ "type": "Whitespace" }))),
        ("unmerged", &edited(|model| model.tokenizer["model"]["merges"] = serde_json::json!([]))),
        ("overfull", &edited(|model| model.tokenizer = model.with_rows(261, &["<extra>"]).tokenizer)),
        ("rope", &edited(|model| model.config["rope_scaling"] = serde_json::json!({ "type": "longrope" }))),
    ]);
    for (model, word) in
        [("split", "Whitespace"), ("unmerged", "no merges"), ("overfull", "<extra>"), ("rope", "longrope")]
    {
        repo.refuses_to(&format!("convert {model} -o out.gguf"), &[word]);
    }
    repo.ok("convert split --pre-tokenizer falcon -o out.gguf --no-verify");
    assert_eq!(Gguf::open(&repo, "out.gguf").content.metadata["tokenizer.ggml.pre"].to_string().unwrap(), "falcon");
}

#[test]
fn a_weight_that_is_not_finite_does_not_vanish_in_quantization() {
    let repo = Sandbox::with(&[("model", &Tiny::new().edited(|model| model.values(crate::tiny::UP)[40] = f32::NAN))]);
    for dtype in ["Q8_0", "Q4_0", "IQ4_NL"] {
        repo.run(&format!("quantize model --type {dtype} -o out.gguf")).is(1, &["blk.0.ffn_up.weight holds NaN"]);
    }
}
