//! `model+lora` in a recipe.

use serde_json::{Value, json};

use crate::sandbox::Sandbox;
use crate::tiny::{EMBEDDING, Tiny, UP, VOCABULARY, Weight, Weights, assert_close, safetensors_of};

const MODULE: &str = "base_model.model.model.layers.0.mlp.up_proj";
const TABLE: &str = "base_model.model.model.embed_tokens";

fn write_adapter(repo: &Sandbox, name: &str, config: &Value, tensors: &[(String, &[usize])]) -> Vec<Weight> {
    let weights: Weights =
        tensors.iter().map(|(key, shape)| (key.clone(), Weight::random(name.len() as u64, key, shape))).collect();
    repo.write(&format!("{name}/adapter_model.safetensors"), safetensors_of(&weights));
    repo.write(&format!("{name}/adapter_config.json"), config.to_string());
    tensors.iter().map(|(key, _)| weights[key].clone()).collect()
}

fn product(up: &Weight, down: &Weight, row: usize, column: usize) -> f32 {
    (0..down.shape[0]).map(|k| up.row(row)[k] * down.row(k)[column]).sum()
}

#[test]
fn two_adapters_on_one_base_are_two_models() {
    let base = Tiny::new();
    let repo = Sandbox::with(&[("base", &base)]);
    let linear = [(format!("{MODULE}.lora_B.weight"), &[64, 4][..]), (format!("{MODULE}.lora_A.weight"), &[4, 32])];
    let one = write_adapter(&repo, "one", &json!({ "lora_alpha": 2 }), &linear);
    let rest = [
        (format!("{TABLE}.lora_embedding_B"), &[32, 4][..]),
        (format!("{TABLE}.lora_embedding_A"), &[4, VOCABULARY]),
        ("base_model.model.model.norm.weight".into(), &[32]),
    ];
    let config = json!({ "lora_alpha": 1, "use_rslora": true, "alpha_pattern": { "up_proj": 3 } });
    let other = write_adapter(&repo, "other", &config, &[&linear[..], &rest].concat());
    let recipe = "{merge_method: linear, models: [{model: base+one}, {model: {model: base, lora: other}}], parameters: {weight: 1}}";
    repo.merge(recipe, "-o out --no-verify --lora-merge-cache unused").is(0, &[]);

    let merged = repo.weights("out");
    let expect = |name: &str, change: &dyn Fn(usize, usize, f32) -> f32| {
        let values = base.weights[name]
            .values
            .iter()
            .enumerate()
            .map(|(at, &value)| value + change(at / 32, at % 32, value) / 2.0);
        assert_close(&merged[name].values, &values.collect::<Vec<_>>(), 1e-6);
    };
    expect(UP, &|row, column, _| {
        0.5 * product(&one[0], &one[1], row, column) + 1.5 * product(&other[0], &other[1], row, column)
    });
    expect(EMBEDDING, &|row, column, _| 0.5 * product(&other[2], &other[3], column, row));
    expect("model.norm.weight", &|_, column, value| other[4].values[column] - value);
    assert_eq!(repo.json("show out")["inputs"].as_array().unwrap().len(), 3);
}

#[test]
fn an_adapter_for_another_model_is_refused() {
    let repo = Sandbox::with(&[("base", &Tiny::new())]);
    let factors = [(format!("{MODULE}.lora_B.weight"), &[99, 4][..]), (format!("{MODULE}.lora_A.weight"), &[4, 32])];
    write_adapter(&repo, "wrong", &json!({}), &factors);
    write_adapter(&repo, "dora", &json!({ "use_dora": true }), &factors);
    repo.refuses_recipe("{merge_method: passthrough, models: [{model: base+wrong}]}", &[UP, "99x4"]);
    repo.refuses_recipe("{merge_method: passthrough, models: [{model: base+dora}]}", &["not plain LoRA"]);
}
