//! Users' own golden references.

use crate::sandbox::Sandbox;
use crate::tiny::{EMBEDDING, Tiny, UP};

#[test]
fn a_mismatch_names_the_worst_tensors_and_keeps_the_differences() {
    let drifted = Tiny::new().edited(|model| {
        model.values(UP)[3] += 0.25;
        model.values(EMBEDDING)[0] += 1e-4;
        model.values("model.norm.weight")[0] += 1e-6;
    });
    let repo = Sandbox::with(&[("model", &Tiny::new()), ("drifted", &drifted)]);
    repo.git("branch before");
    repo.ok("golden add model -o golden/model");
    repo.ok("verify model --golden golden/model");
    let check = &repo.run("golden check golden/model drifted --json").is(1, &[]).json()["checks"][0];
    assert_eq!(
        check["worst"].as_array().unwrap().iter().map(|miss| &miss["tensor"]).collect::<Vec<_>>(),
        [UP, EMBEDDING]
    );
    repo.ok(&format!("checkout {} -o ../differences", check["differences"].as_str().unwrap()));
    crate::tiny::assert_close(&repo.weights("../differences")[UP].values[2..5], &[0.0, 0.25, 0.0], 1e-6);
    assert_eq!(repo.run("verify drifted --golden golden/model --json").is(1, &[]).json()["outcome"], "FAIL");

    repo.ok("import drifted -o model");
    repo.run("gate --base before").is(1, &["does not match the golden reference"]);
    repo.ok("golden regenerate golden/model drifted");
    repo.ok("golden check golden/model model");
    repo.ok("gate --base before");
}

#[test]
fn each_type_gets_one_step_of_its_own_grid() {
    let nudged =
        |factor: f32| Tiny::new().edited(|model| model.values(UP).iter_mut().for_each(|value| *value *= factor));
    let repo = Sandbox::with(&[
        ("exact", &Tiny::new()),
        ("rounded", &Tiny::new().in_bf16()),
        ("off", &nudged(1.02).in_bf16()),
        ("far", &nudged(1.4)),
    ]);
    repo.ok("golden add exact -o golden/exact");
    repo.ok("golden check golden/exact rounded");
    repo.run("golden check golden/exact off").is(1, &[UP, "1 of 20"]);
    repo.ok("golden add exact -o golden/loose --tolerance 3%");
    repo.ok("golden check golden/loose off");

    for (source, dtype) in [("exact", "Q4_0"), ("rounded", "Q4_0"), ("exact", "Q8_0"), ("far", "Q4_0")] {
        repo.ok(&format!("quantize {source} --type {dtype} -o {source}-{dtype}.gguf"));
    }
    repo.ok("golden add exact-Q4_0.gguf -o golden/q4.gguf");
    repo.ok("golden check golden/q4.gguf exact-Q8_0.gguf");
    repo.run("golden check golden/q4.gguf far-Q4_0.gguf").is(1, &["blk.0.ffn_up.weight", "1 of 20"]);
}

#[test]
fn a_reference_that_scruple_built_is_replayed() {
    let repo = Sandbox::family();
    repo.refuses_to("golden check", &["no golden reference"]);
    repo.merge("{merge_method: dare_ties, base_model: base, models: [{model: a}, {model: b}], parameters: {weight: 0.5, density: 0.5}}", "-o out --seed 3").is(0, &[]);
    repo.ok("golden add out -o golden/out --no-checkout");
    repo.ok("golden check").is(0, &["a replay of golden/out matches"]);
    repo.ok("golden regenerate golden/out").is(0, &["Unchanged"]);
    repo.ok("golden add a -o golden/a");
    repo.refuses_to("golden check golden/a", &["nothing to replay"]);
    repo.refuses_to("golden check a b", &["not a golden reference"]);
}
