//! Tiny Llama checkpoints from a seed, written and read with the `safetensors` crate.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use scruple::random::Stream;
use serde_json::{Value, json};

pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const UP: &str = "model.layers.0.mlp.up_proj.weight";
pub const WIDTH: usize = 32;
/// A control token, 256 bytes and three merges.
pub const VOCABULARY: usize = 260;

#[derive(Clone, Debug, PartialEq)]
pub struct Weight {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

pub type Weights = BTreeMap<String, Weight>;

/// Roughly normal, with this standard deviation.
pub fn noise(seed: u64, label: &str, len: usize, deviation: f32) -> Vec<f32> {
    let stream = Stream::new(seed, label);
    let sum_of_four = |bits: u64| (0..4).map(|part| f32::from((bits >> (16 * part)) as u16)).sum::<f32>();
    (0..len as u64).map(|index| (sum_of_four(stream.at(index)) / 65535.0 - 2.0) * 3_f32.sqrt() * deviation).collect()
}

impl Weight {
    pub fn random(seed: u64, label: &str, shape: &[usize]) -> Self {
        Self { dtype: Dtype::F32, shape: shape.into(), values: noise(seed, label, shape.iter().product(), 0.2) }
    }

    pub fn row(&self, index: usize) -> &[f32] {
        self.values.chunks(self.shape[1]).nth(index).unwrap()
    }

    fn bytes(&self) -> Vec<u8> {
        let encode = |&value: &f32| match self.dtype {
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::I32 => (value as i32).to_le_bytes().to_vec(),
            Dtype::U8 => vec![value as u8],
            _ => value.to_le_bytes().to_vec(),
        };
        self.values.iter().flat_map(encode).collect()
    }

    fn of(view: &TensorView) -> Self {
        let decode = |bytes: &[u8]| match view.dtype() {
            Dtype::BF16 => bf16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
            Dtype::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).to_f32(),
            Dtype::I32 => i32::from_le_bytes(bytes.try_into().unwrap()) as f32,
            Dtype::U8 => bytes[0].into(),
            _ => f32::from_le_bytes(bytes.try_into().unwrap()),
        };
        Self {
            dtype: view.dtype(),
            shape: view.shape().into(),
            values: view.data().chunks(view.dtype().bitsize() / 8).map(decode).collect(),
        }
    }
}

pub fn safetensors_of<'a>(weights: impl IntoIterator<Item = (&'a String, &'a Weight)>) -> Vec<u8> {
    let encoded: Vec<_> = weights.into_iter().map(|(name, weight)| (name, weight, weight.bytes())).collect();
    let views = encoded
        .iter()
        .map(|(name, weight, bytes)| (*name, TensorView::new(weight.dtype, weight.shape.clone(), bytes).unwrap()));
    safetensors::serialize(views, None).unwrap()
}

/// Every tensor in a safetensors file, or in a folder of them.
pub fn read_weights(path: &Path) -> Weights {
    let files =
        crate::sandbox::tree(path).into_iter().filter(|(name, _)| name.is_empty() || name.ends_with(".safetensors"));
    let tensors = |(_, bytes): (String, Vec<u8>)| -> Vec<_> {
        SafeTensors::deserialize(&bytes)
            .unwrap()
            .iter()
            .map(|(name, view)| (name.to_owned(), Weight::of(&view)))
            .collect()
    };
    files.flat_map(tensors).collect()
}

#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(found.len(), expected.len());
    for (index, (a, b)) in found.iter().zip(expected).enumerate() {
        assert!((a - b).abs() <= tolerance, "value {index} is {a}, not {b}");
    }
}

fn tokenizer() -> Value {
    let is_printable = |byte: u32| matches!(byte, 33..=126 | 161..=172 | 174..=255);
    let symbol = |byte: u32| {
        if is_printable(byte) { byte } else { 256 + (0..byte).filter(|&lower| !is_printable(lower)).count() as u32 }
    };
    let bytes = (0..256).map(|byte| char::from_u32(symbol(byte)).unwrap().to_string());
    let tokens = ["<|end|>".to_owned()].into_iter().chain(bytes).chain(["Ġt", "he", "Ġthe"].map(String::from));
    let byte_level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true });
    json!({
        "added_tokens": [added_token(0, "<|end|>")],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": { "type": "BPE", "vocab": tokens.zip(0..).collect::<BTreeMap<_, u32>>(), "merges": ["Ġ t", "h e", "Ġt he"] },
    })
}

fn added_token(id: usize, content: &str) -> Value {
    json!({ "id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false })
}

#[derive(Clone)]
pub struct Tiny {
    pub config: Value,
    pub tokenizer: Value,
    pub weights: Weights,
    pub shards: usize,
}

impl Tiny {
    /// Two layers in f32, with a tied head.
    pub fn new() -> Self {
        Self::with_layers(2)
    }

    pub fn with_layers(layers: usize) -> Self {
        let layer = [
            ("input_layernorm", vec![WIDTH]),
            ("post_attention_layernorm", vec![WIDTH]),
            ("self_attn.q_proj", vec![WIDTH, WIDTH]),
            ("self_attn.k_proj", vec![WIDTH / 2, WIDTH]),
            ("self_attn.v_proj", vec![WIDTH / 2, WIDTH]),
            ("self_attn.o_proj", vec![WIDTH, WIDTH]),
            ("mlp.gate_proj", vec![64, WIDTH]),
            ("mlp.up_proj", vec![64, WIDTH]),
            ("mlp.down_proj", vec![WIDTH, 64]),
        ];
        let in_layers = (0..layers).flat_map(|index| {
            layer.clone().map(|(name, shape)| (format!("model.layers.{index}.{name}.weight"), shape))
        });
        let ends = [(EMBEDDING.to_owned(), vec![VOCABULARY, WIDTH]), ("model.norm.weight".to_owned(), vec![WIDTH])];
        let weight = |(name, shape): (String, Vec<usize>)| {
            let mut weight = Weight::random(0, &name, &shape);
            weight.values.iter_mut().for_each(|value| *value += f32::from(shape.len() == 1));
            (name, weight)
        };
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "float32", "tie_word_embeddings": true,
            "hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": layers, "vocab_size": VOCABULARY,
            "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "rope_theta": 1000.0, "eos_token_id": 0,
        });
        Self { config, tokenizer: tokenizer(), weights: in_layers.chain(ends).map(weight).collect(), shards: 1 }
    }

    pub fn edited(&self, edit: impl FnOnce(&mut Self)) -> Self {
        let mut copy = self.clone();
        edit(&mut copy);
        copy
    }

    pub fn values(&mut self, name: &str) -> &mut Vec<f32> {
        &mut self.weights.get_mut(name).unwrap().values
    }

    /// A small change to every weight.
    pub fn tuned(&self, seed: u64) -> Self {
        self.edited(|model| {
            for (name, weight) in &mut model.weights {
                let changes = noise(seed, name, weight.values.len(), 0.02);
                weight.values.iter_mut().zip(changes).for_each(|(value, change)| *value += change);
            }
        })
    }

    pub fn in_bf16(&self) -> Self {
        self.edited(|model| {
            model.config["torch_dtype"] = "bfloat16".into();
            for weight in model.weights.values_mut() {
                weight.dtype = Dtype::BF16;
                weight.values.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
            }
        })
    }

    /// More embedding rows, the first of them for these new tokens.
    pub fn with_rows(&self, rows: usize, tokens: &[&str]) -> Self {
        self.edited(|model| {
            let added = model.tokenizer["added_tokens"].as_array_mut().unwrap();
            added.extend((VOCABULARY..).zip(tokens).map(|(id, token)| added_token(id, token)));
            model.config["vocab_size"] = rows.into();
            model.weights.get_mut(EMBEDDING).unwrap().shape[0] = rows;
            model.values(EMBEDDING).extend(noise(rows as u64, &tokens.concat(), (rows - VOCABULARY) * WIDTH, 0.2));
        })
    }

    pub fn write(&self, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        let write = |name: &str, bytes: Vec<u8>| fs::write(folder.join(name), bytes).unwrap();
        let write_json = |name: &str, json: &Value| write(name, json.to_string().into());
        write_json("config.json", &self.config);
        write_json("generation_config.json", &json!({ "eos_token_id": self.config["eos_token_id"] }));
        write_json("tokenizer.json", &self.tokenizer);
        write_json("tokenizer_config.json", &json!({ "eos_token": "<|end|>" }));
        if self.shards == 1 {
            return write("model.safetensors", safetensors_of(&self.weights));
        }
        let file = |shard: usize| format!("model-{:05}-of-{:05}.safetensors", shard % self.shards + 1, self.shards);
        (0..self.shards).for_each(|shard| {
            write(&file(shard), safetensors_of(self.weights.iter().skip(shard).step_by(self.shards)))
        });
        let map: BTreeMap<_, _> = self.weights.keys().zip((0..).map(file)).collect();
        write_json("model.safetensors.index.json", &json!({ "weight_map": map }));
    }
}
