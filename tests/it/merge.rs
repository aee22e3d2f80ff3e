//! Recipes: what they may say, what is refused, and what is recorded.

use serde_json::json;

use crate::sandbox::Sandbox;
use crate::tiny::{EMBEDDING, Tiny, UP, Weight, assert_close};

const SLERP: &str = "merge_method: slerp\nbase_model: a\nmodels:\n  - model: a\n  - model: b\nparameters:\n  t: 0.5\n";

fn linear(models: &str) -> String {
    let listed: Vec<_> = models.split(' ').map(|name| format!("{{model: {name}}}")).collect();
    format!("merge_method: linear\nmodels: [{}]\nparameters: {{weight: 1}}\n", listed.join(", "))
}

#[test]
fn a_merge_records_its_lineage_and_is_answered_from_the_store_next_time() {
    let repo = Sandbox::family();
    let first = repo.merge(SLERP, "-o one --json").is(0, &[]).json();
    let shown = repo.json("show one");
    assert_eq!((&shown["operation"], &shown["status"]), (&json!("merge"), &json!("PASS")));
    assert_eq!([&shown["inputs"][0]["id"], &shown["inputs"][1]["id"]], [&repo.id("a"), &repo.id("b")]);

    repo.ok("mv b renamed");
    let packs = repo.packs();
    let again = repo.merge(&SLERP.replace("model: b", "model: renamed"), "-o two --seed 5 --json").is(0, &[]).json();
    assert_eq!(
        (&first["reused"], &again["reused"], &again["record"], repo.packs()),
        (&json!(false), &json!(true), &first["record"], packs)
    );
    assert_eq!(
        repo.merge(&SLERP.replace("0.5", "0.6").replace("model: b", "model: HEAD:b"), "-o two --json").json()["reused"],
        false
    );
}

#[test]
fn recipes_as_people_save_them_give_the_same_model() {
    let repo = Sandbox::family();
    let id = |recipe: &str| repo.merge(recipe, "-o out --json --no-verify").is(0, &[]).json()["id"].clone();
    let expected = id(SLERP);
    let anchored = "x: &shared {t: '5e-1'}\nmerge_method: SLERP\nbase_model: ./a/\nmodels: [{model: {model: {path: b}}}]\nparameters: {<<: *shared}\n";
    for recipe in
        [format!("\u{feff}{}", SLERP.replace('\n', "\r\n")), format!("# title\n---\n{SLERP}\n\n---\n"), anchored.into()]
    {
        assert_eq!(id(&recipe), expected, "{recipe}");
    }
    repo.merge(&format!("{SLERP}  density: 0.5\n  int8_mask: yes\nname: a\nembed_slerp: true\n"), "-o out")
        .is(0, &["embed_slerp has no effect", "density has no effect"]);
}

#[test]
fn mistakes_in_a_recipe_are_refused_by_name() {
    let repo = Sandbox::family();
    let ties =
        |a: &str| format!("{{merge_method: ties, base_model: base, models: [{{model: a, parameters: {{{a}}}}}]}}");
    let slices = |sources: &str| format!("{{merge_method: passthrough, slices: [{{sources: [{sources}]}}]}}");
    let cases: [(String, &[&str]); 17] = [
        (SLERP.replace("base_model", "base_modle"), &["base_modle", "did you mean `base_model`"]),
        (SLERP.replace("slerp", "slurp"), &["did you mean `slerp`"]),
        (SLERP.replace("model: b", "model: missing"), &["names the model missing"]),
        (SLERP.replace("t: 0.5", "t: half"), &["parameters.t must be a number"]),
        (SLERP.replace("base_model: a\n", ""), &["needs a `base_model`"]),
        (SLERP.replace("base_model: a", "base_model: base"), &["2 models besides the base", "exactly 1"]),
        (format!("{SLERP}dtype: int8"), &["dtype is int8"]),
        (format!("{SLERP}chat_template: chatlm"), &["did you mean `chatml`"]),
        (format!("{SLERP} t: ["), &["not a valid recipe", "line"]),
        (String::new(), &["empty"]),
        (ties("weight: 1, densty: 0.5"), &["models[0].parameters.densty", "did you mean `density`"]),
        (ties(""), &["model a needs parameters.weight"]),
        (ties("weight: [{filter: mlp, value: 1}]"), &["no filter covers", EMBEDDING]),
        (ties("weight: 1, density: 0.9").replace("ties", "della"), &["epsilon"]),
        (linear("a b").replace("weight: 1", "weight: 0"), &["sum to zero", EMBEDDING]),
        (slices("{model: a, layer_range: [0, 1]}, {model: b, layer_range: [0, 2]}"), &["blended", "slice of its own"]),
        (slices("{model: a, layer_range: [0, 3]}"), &["[0, 3]", "2 layers"]),
    ];
    for (recipe, words) in cases {
        repo.refuses_recipe(&recipe, words);
    }
}

#[test]
fn inputs_that_cannot_be_merged_are_refused_by_name() {
    let base = Tiny::new();
    let repo = Sandbox::with(&[
        ("base", &base),
        ("wide", &base.edited(|model| _ = model.weights.insert(UP.into(), Weight::random(0, "", &[96, 32])))),
        ("deep", &Tiny::with_layers(3)),
        ("holed", &base.edited(|model| _ = model.weights.remove(UP))),
        ("gptq", &base.edited(|model| model.config["quantization_config"] = json!({ "quant_method": "gptq" }))),
        ("sharded", &base.edited(|model| model.shards = 2)),
    ]);
    std::fs::remove_file(repo.path("sharded/model-00002-of-00002.safetensors")).unwrap();
    repo.ok("commit -m Partial").is(0, &["lacks the shard"]);
    repo.ok("quantize base --type Q8_0 -o packed.gguf");
    repo.refuses_recipe(&linear("base wide"), &[UP, "64x32 in base", "96x32 in wide"]);
    repo.refuses_recipe(&linear("base deep"), &["2 layers", "deep has 3"]);
    repo.refuses_recipe(&linear("base holed"), &["holed lacks", UP]);
    repo.refuses_recipe(&linear("base gptq"), &["quantized (gptq)", "original"]);
    repo.refuses_recipe(&linear("base packed.gguf"), &["quantized (Q8_0)"]);
    repo.refuses_recipe(&linear("base sharded"), &["model-00002-of-00002"]);
}

#[test]
fn a_dry_run_shows_resolved_parameters_and_writes_nothing() {
    let repo = Sandbox::with(&[("a", &Tiny::with_layers(3)), ("b", &Tiny::with_layers(3).tuned(1))]);
    let plan = repo
        .merge(&SLERP.replace("0.5", "[{filter: mlp, value: [0, 0.2, 0.6, 1]}, {value: 0.3}]"), "--dry-run --json")
        .is(0, &[])
        .json();
    let t = |name: &str| {
        plan["merges"][0]["tensors"].as_array().unwrap().iter().find(|step| step["tensor"] == name).unwrap()["parameters"]["t"].as_f64().unwrap() as f32
    };
    let found = [UP, "model.layers.1.mlp.up_proj.weight", "model.layers.2.mlp.up_proj.weight", EMBEDDING].map(t);
    assert_close(&found, &[0.0, 0.4, 1.0, 0.3], 1e-6);
    assert_eq!(repo.git("status --porcelain"), "");
}

#[test]
fn documents_run_in_dependency_order_and_outputs_can_be_sharded() {
    let repo = Sandbox::family();
    let recipe = format!("{}---\nname: first\n{}", linear("first base"), linear("a b"));
    repo.merge(&recipe, "-o out --shard-size 40kB").is(0, &[": PASS"]);
    let [a, b, base] = ["a", "b", "base"].map(|name| repo.weights(name).remove(UP).unwrap().values);
    let expected: Vec<_> = (0..a.len()).map(|i| (a[i] + b[i]) / 4.0 + base[i] / 2.0).collect();
    assert_close(&repo.weights("out")[UP].values, &expected, 1e-6);
    let index = repo.read_json("out/model.safetensors.index.json");
    for (name, shard) in index["weight_map"].as_object().unwrap() {
        assert!(repo.weights(&format!("out/{}", shard.as_str().unwrap())).contains_key(name));
    }
    assert_eq!(index["weight_map"].as_object().unwrap().len(), 20);
    assert_eq!(repo.json("trace out")["records"].as_array().unwrap().len(), 5);
    repo.refuses_recipe(&format!("name: x\n{}---\nname: y\n{}", linear("y"), linear("x")), &["cycle"]);
    repo.refuses_recipe(&format!("{0}---\n{0}", linear("a")), &["no `name`"]);
}

#[test]
fn stacking_renumbers_layers_with_their_unlisted_tensors_and_lists() {
    let model = Tiny::new().edited(|model| {
        model.config["no_rope_layers"] = json!([5, 6]);
        model.weights.insert("model.layers.1.self_attn.q_norm.weight".into(), Weight::random(0, "", &[8]));
    });
    let repo = Sandbox::with(&[("a", &model)]);
    let scale = "parameters: {scale: [{filter: o_proj, value: 0}, {filter: down_proj, value: 0.25}, {value: 1}]}";
    let recipe = format!(
        "{{merge_method: passthrough, slices: [{{sources: [{{model: a, layer_range: [0, 2]}}]}}, {{sources: [{{model: a, layer_range: [1, 2], {scale}}}]}}]}}"
    );
    repo.merge(&recipe, "-o out").is(0, &[": PASS"]);
    let (config, weights) = (repo.read_json("out/config.json"), repo.weights("out"));
    assert_eq!((&config["num_hidden_layers"], &config["no_rope_layers"]), (&json!(3), &json!([5, 6, 6])));
    assert_eq!(
        weights["model.layers.2.self_attn.q_norm.weight"],
        model.weights["model.layers.1.self_attn.q_norm.weight"]
    );
    repo.ok("verify out").is(0, &[": PASS"]);
}

#[test]
fn a_tied_model_lends_its_embedding_to_an_untied_one() {
    let untied = Tiny::new().tuned(1).edited(|model| {
        model.config["tie_word_embeddings"] = false.into();
        model.weights.insert("lm_head.weight".into(), Tiny::new().tuned(2).weights[EMBEDDING].clone());
    });
    let repo = Sandbox::with(&[("tied", &Tiny::new()), ("untied", &untied)]);
    repo.merge(&linear("tied untied"), "-o out").is(0, &[": PASS"]);
    let halves = Tiny::new().weights[EMBEDDING]
        .values
        .iter()
        .zip(&untied.weights["lm_head.weight"].values)
        .map(|(a, b)| (a + b) / 2.0)
        .collect::<Vec<_>>();
    assert_close(&repo.weights("out")["lm_head.weight"].values, &halves, 1e-6);
    assert_eq!(repo.read_json("out/config.json")["tie_word_embeddings"], false);
}

#[test]
fn gguf_files_merge_as_their_checkpoints_do() {
    let repo = Sandbox::family();
    let recipe = SLERP.replace("0.5", "[{filter: self_attn, value: [0.1, 0.9]}, {value: 0.4}]");
    repo.merge(&recipe, "-o merged").is(0, &[]);
    ["a", "b", "merged"].iter().for_each(|name| _ = repo.ok(&format!("convert {name} -o {name}.gguf")));
    repo.merge(&recipe.replace(": a", ": a.gguf").replace(": b", ": b.gguf"), "-o direct.gguf").is(0, &[": PASS"]);
    assert!(repo.json("diff merged.gguf direct.gguf")["total"]["largest_change"].as_f64() < Some(1e-6));
    repo.refuses_recipe(&linear("a b.gguf"), &["scruple convert"]);
}

/// A bare file of one tensor, as any architecture might have.
fn vectors(values: &[(&str, Vec<f32>)]) -> Sandbox {
    let repo = Sandbox::new();
    for (name, values) in values {
        let weight =
            Weight { shape: vec![values.len() / 1000, 1000], values: values.clone(), dtype: safetensors::Dtype::F32 };
        repo.write(&format!("{name}/model.safetensors"), crate::tiny::safetensors_of([(&"w".to_owned(), &weight)]));
    }
    repo
}

fn thinned(repo: &Sandbox, method: &str, parameters: &str, seed: u64) -> Vec<f32> {
    let recipe = format!(
        "{{merge_method: {method}, base_model: zero, models: [{{model: delta}}], parameters: {{weight: 1, {parameters}}}}}"
    );
    repo.merge(&recipe, &format!("-o out --no-verify --seed {seed}")).is(0, &[]);
    repo.weights("out").remove("w").unwrap().values
}

#[test]
fn the_trimmed_set_is_exact_and_equal_magnitudes_go_to_the_lower_position() {
    let delta: Vec<f32> = crate::tiny::noise(1, "", 600_000, 20.0).iter().map(|value| value.round() + 0.5).collect();
    let repo = vectors(&[("zero", vec![0.0; delta.len()]), ("delta", delta.clone())]);
    let mut order: Vec<usize> = (0..delta.len()).collect();
    order.sort_by(|&a, &b| delta[b].abs().total_cmp(&delta[a].abs()));
    for (method, parameters, ranks) in
        [("ties", "density: 0.375", 0..225_000), ("breadcrumbs", "density: 0.5, gamma: 0.125", 75_000..375_000)]
    {
        let mut expected = vec![0.0; delta.len()];
        order[ranks].iter().for_each(|&at| expected[at] = delta[at]);
        assert!(thinned(&repo, method, parameters, 0) == expected, "{method}");
    }
}

#[test]
fn random_methods_follow_their_seed_and_their_distribution() {
    let delta: Vec<f32> = (0..400_000).map(|index| 1.0 + (index * 7 % 1000) as f32).collect();
    let repo = vectors(&[("zero", vec![0.0; delta.len()]), ("delta", delta.clone())]);
    let share = |pairs: &mut dyn Iterator<Item = bool>| {
        pairs.fold((0.0, 0.0), |(kept, all), is_kept| (kept + f32::from(is_kept), all + 1.0))
    };
    let is_near = |(kept, all): (f32, f32), chance: f32| {
        (kept - all * chance).abs() < 5.0 * (all * chance * (1.0 - chance)).sqrt()
    };

    let [first, second] = [1, 2].map(|seed| thinned(&repo, "dare_linear", "density: 0.3", seed));
    assert!(is_near(share(&mut first.iter().map(|&value| value != 0.0)), 0.3));
    assert!(is_near(share(&mut first.iter().zip(&second).map(|(&a, &b)| a != 0.0 && b != 0.0)), 0.09));
    let total = |values: &[f32]| values.iter().map(|&value| f64::from(value)).sum::<f64>();
    assert!((total(&first) / total(&delta) - 1.0).abs() < 1e-5);
    let by_density = thinned(&repo, "dare_linear", "density: 0.25, rescale_by_density: true", 1);
    assert!(by_density.iter().zip(&delta).all(|(&found, &delta)| found == 0.0 || found == 4.0 * delta));

    let ranked = thinned(&repo, "della_linear", "density: 0.5, epsilon: 0.4", 1);
    for decile in 0..10 {
        let mut members = ranked
            .iter()
            .zip(&delta)
            .filter(|(_, delta)| (**delta as usize - 1) / 100 == decile)
            .map(|(&value, _)| value != 0.0);
        assert!(is_near(share(&mut members), 0.1 + 0.8 * (decile as f32 + 0.5) / 10.0), "decile {decile}");
    }
}

#[test]
fn modules_merge_the_parts_of_a_wrapped_model_separately() {
    let repo = Sandbox::new();
    repo.ok(&format!("import {} -o wrapped", crate::sandbox::golden("forward/qwen3.5-vision").display()));
    let part = |scale: u32| format!("{{models: [{{model: wrapped, parameters: {{scale: {scale}}}}}]}}");
    let text = "{slices: [{sources: [{model: wrapped, layer_range: [0, 2]}]}, {sources: [{model: wrapped, layer_range: [0, 1]}]}]}";
    let recipe = format!("{{merge_method: passthrough, modules: {{text_decoder: {text}, vision_tower: {}}}}}", part(2));
    let made = repo.merge(&recipe, "-o out --json").json();
    assert_eq!(made["verification"]["checks"][5]["outcome"], "PASS", "{made}");
    assert_eq!(
        repo.read_json("out/config.json")["text_config"]["layer_types"],
        json!(["linear_attention", "full_attention", "linear_attention"])
    );
    let (before, after) = (repo.weights("wrapped"), repo.weights("out"));
    for (name, weight) in &before {
        let factor = if name.contains("visual") { 2.0 } else { 1.0 };
        assert_eq!(after[name].values, weight.values.iter().map(|value| value * factor).collect::<Vec<_>>(), "{name}");
    }
}

fn stacked(slices: &[&str]) -> String {
    let source = |source: &str| {
        source.split_once(' ').map(|(model, range)| format!("{{model: {model}, layer_range: [{range}]}}")).unwrap()
    };
    let slices: Vec<_> = slices
        .iter()
        .map(|slice| format!("{{sources: [{}]}}", slice.split(" + ").map(source).collect::<Vec<_>>().join(", ")))
        .collect();
    format!("{{merge_method: linear, parameters: {{weight: 1}}, slices: [{}]}}", slices.join(", "))
}

#[test]
fn only_the_end_slices_decide_the_embedding_and_the_head() {
    let (a, b) = (Tiny::new(), Tiny::new().tuned(1));
    let other = b
        .with_rows(262, &["<new>"])
        .edited(|model| _ = model.weights.insert("lm_head.weight".into(), model.weights[EMBEDDING].clone()));
    let wide = b.edited(|model| {
        model.config["intermediate_size"] = 32.into();
        model
            .weights
            .iter_mut()
            .filter(|(name, _)| name.contains("mlp"))
            .for_each(|(name, weight)| *weight = Weight::random(0, name, &[32, 32]));
    });
    let repo = Sandbox::with(&[("a", &a), ("b", &b), ("other", &other), ("wide", &wide)]);
    repo.merge(&stacked(&["a 0,1", "other 0,2", "a 1,2"]), "-o out").is(0, &[": PASS"]);
    assert!(!repo.weights("out").contains_key("lm_head.weight"));
    repo.merge(&stacked(&["a 0,1", "a 1,2 + b 1,2"]), "-o out").is(0, &[]);
    assert_eq!(repo.weights("out")["model.norm.weight"], a.weights["model.norm.weight"]);
    repo.refuses_recipe(&stacked(&["a 0,1", "wide 1,2"]), &["model.layers.1.mlp.gate_proj.weight is 32x32"]);
}

#[test]
fn odd_but_valid_recipes_and_configurations_are_accepted() {
    let repo = Sandbox::family();
    let config = String::from_utf8(repo.read("a/config.json")).unwrap();
    repo.write(
        "a/config.json",
        config.replace(
            "\"rope_theta\":1000.0",
            "\"rope_parameters\":{\"rope_theta\":5},\"limit\":[0,Infinity],\"note\":\"NaN\"",
        ),
    );
    repo.ok("commit -m Edit");
    let recipe = format!("dtype: float16\n{SLERP}dtype: bfloat16\nslices: []\nout_dtype: ''\nname: [1]\n");
    repo.merge(&recipe, "-o out").is(0, &["a key is repeated on line 9", "rope_theta (5 and 1000)", "BF16"]);
    let written = String::from_utf8(repo.read("out/config.json")).unwrap();
    assert!(written.contains(" Infinity\n") && written.contains("\"NaN\""), "{written}");
}
