//! Every merge method against its golden reference, and the edge cases that all must handle.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use safetensors::Dtype;
use sha2::Digest;

use crate::sandbox::{Sandbox, golden, tree};
use crate::tiny::{EMBEDDING, Tiny, Weight, Weights, read_weights, safetensors_of};

/// The name and text of each recipe.
fn recipes() -> BTreeMap<String, String> {
    let files = tree(&golden("merges")).into_iter();
    files
        .filter_map(|(path, bytes)| Some((path.strip_suffix(".yml")?.into(), String::from_utf8(bytes).unwrap())))
        .collect()
}

fn with_golden_models() -> Sandbox {
    let repo = Sandbox::new();
    ["base", "a", "b", "c"]
        .iter()
        .for_each(|name| _ = repo.ok(&format!("import {} -o {name}", golden("merges").join(name).display())));
    repo
}

/// The names of the tensors that are out of tolerance. Their differences are kept for inspection.
fn misses(name: &str, found: &Weights, reference: &Weights) -> Vec<String> {
    assert_eq!(found.keys().collect::<Vec<_>>(), reference.keys().collect::<Vec<_>>(), "{name}");
    let mut differences = Weights::new();
    for ((tensor, ours), theirs) in found.iter().zip(reference.values()) {
        let largest = theirs.values.iter().fold(0.0_f32, |top, value| top.max(value.abs()));
        let allowed = |expected: f32| match ours.dtype {
            Dtype::BF16 => (1e-5 * largest).max(2_f32.powf(expected.abs().log2().floor() - 7.0)),
            Dtype::F16 => 1e-3 * largest,
            _ => 1e-5 * largest,
        };
        let pairs = || ours.values.iter().zip(&theirs.values);
        if ours.shape != theirs.shape || !pairs().all(|(a, &b)| (a - b).abs() <= allowed(b)) {
            differences
                .insert(tensor.clone(), Weight { values: pairs().map(|(a, b)| a - b).collect(), ..theirs.clone() });
        }
    }
    if !differences.is_empty() {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("golden-differences");
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(folder.join(format!("{name}.safetensors")), safetensors_of(&differences)))
            .unwrap();
    }
    differences.into_keys().map(|tensor| format!("{name}: {tensor}")).collect()
}

#[test]
fn golden_files_match_their_checksums() {
    let sums = fs::read_to_string(golden("SHA256SUMS")).unwrap();
    let listed: BTreeMap<_, _> = sums.lines().map(|line| (line[66..].to_owned(), line[..64].to_owned())).collect();
    let data = tree(&golden(""))
        .into_iter()
        .filter(|(path, _)| path.contains('/') && !path.contains("__pycache__") && !path.starts_with("store/"));
    assert_eq!(
        data.map(|(path, bytes)| (path, hex::encode(sha2::Sha256::digest(bytes)))).collect::<BTreeMap<_, _>>(),
        listed
    );
}

#[test]
fn every_method_matches_its_reference_in_each_dtype() {
    let (repo, recipes) = (with_golden_models(), recipes());
    assert!(scruple::merge::method_names().all(|method| recipes.contains_key(method)));
    let mut all = Vec::new();
    for (name, recipe) in &recipes {
        let reference = read_weights(&golden(&format!("merges/{name}.safetensors")));
        for (dtype, expected) in [("float32", Dtype::F32), ("bfloat16", Dtype::BF16), ("float16", Dtype::F16)] {
            repo.merge(&format!("{recipe}out_dtype: {dtype}\n"), "-o out --seed 7 --no-verify --no-commit").is(0, &[]);
            let found = repo.weights("out");
            assert!(found.values().all(|weight| weight.dtype == expected));
            all.extend(misses(&format!("{name}-{dtype}"), &found, &reference));
        }
    }
    assert!(all.is_empty(), "the differences are in target/tmp/golden-differences: {all:#?}");
}

/// The one recipe for each method in which the inputs' weights add up to one model.
fn for_each_method(repo: &Sandbox, check: impl Fn(&str, &dyn Fn(&str) -> crate::sandbox::Run)) {
    let recipes = recipes();
    for method in scruple::merge::method_names() {
        let stacked = "{merge_method: passthrough, slices: [{sources: [{model: a, layer_range: [0, 1]}]}, {sources: [{model: b, layer_range: [1, 1]}]}]}";
        check(method, &|arguments| {
            repo.merge(if method == "passthrough" { stacked } else { &recipes[method] }, arguments)
        });
    }
}

fn four(base: &Tiny, other: impl Fn(u64) -> Tiny) -> Sandbox {
    Sandbox::with(&[("base", base), ("a", &other(1)), ("b", &other(2)), ("c", &other(3))])
}

#[test]
fn identical_models_merge_to_themselves() {
    let model = Tiny::with_layers(1);
    let repo = four(&model, |_| model.clone());
    for_each_method(&repo, |method, merge| {
        merge("-o out --no-verify --no-commit").is(0, &[]);
        assert!(repo.weights("out") == model.weights, "{method}");
    });
}

#[test]
fn tensors_with_zero_delta_stay_as_they_are() {
    let base = Tiny::with_layers(1).in_bf16();
    let repo = four(&base, |seed| {
        base.edited(|model| *model.values(EMBEDDING) = base.tuned(seed).weights[EMBEDDING].values.clone())
    });
    for_each_method(&repo, |method, merge| {
        merge("-o out --no-verify --no-commit").is(0, &[]);
        for (name, weight) in repo.weights("out").iter().filter(|(name, _)| *name != EMBEDDING) {
            assert_eq!(weight.values, base.weights[name].values, "{method}: {name}");
        }
    });
}

#[test]
fn a_single_layer_with_tied_embeddings_passes_validation() {
    let base = Tiny::with_layers(1);
    let repo = four(&base, |seed| base.tuned(seed));
    for_each_method(&repo, |method, merge| {
        merge("-o out --no-commit").is(0, &[": PASS"]);
        assert!(repo.weights("out").keys().eq(base.weights.keys()), "{method}");
        assert_eq!(repo.read_json("out/config.json")["tie_word_embeddings"], true);
    });
}

#[test]
fn different_vocabularies_are_refused_before_merging() {
    let base = Tiny::with_layers(1);
    let repo = four(&base, |seed| base.with_rows(260 + seed as usize, &["<new>"]));
    for_each_method(&repo, |_, merge| {
        repo.refuses(|_| merge("-o out"), 2, &["different vocabularies", EMBEDDING, "union"])
    });
}

#[test]
fn an_empty_model_is_refused() {
    let base = Tiny::with_layers(1);
    let repo = four(&base, |_| base.edited(|model| model.weights.clear()));
    for_each_method(&repo, |_, merge| repo.refuses(|_| merge("-o out"), 2, &["a is not a model"]));
}

#[test]
fn threads_and_simd_level_change_no_byte() {
    // Several blocks, with rows that straddle them, and many equal magnitudes.
    let base = Tiny::with_layers(1).edited(|model| {
        _ = model.weights.insert("model.layers.0.wide.weight".into(), Weight::random(0, "", &[541, 1001]))
    });
    let mut repo = four(&base.in_bf16(), |seed| base.tuned(seed).in_bf16());
    let mut ids = Vec::new();
    for (threads, level) in [(1, "baseline"), (3, "avx2"), (2, "best")] {
        repo.environment.insert("SCRUPLE_SIMD", level.into());
        let found = std::cell::RefCell::new(Vec::new());
        for_each_method(&repo, |method, merge| {
            let made = merge(&format!("-o {method} --no-verify --no-checkout --no-commit --json --threads {threads}"))
                .is(0, &[])
                .json();
            assert_eq!(made["reused"], false);
            found.borrow_mut().push((method.to_owned(), made["id"].clone()));
        });
        ids.push(found.take());
        repo.git("reset -q --hard");
    }
    assert_eq!((&ids[0], &ids[0]), (&ids[1], &ids[2]));
}
