//! Relatives and merges take little space, and still come back exactly.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, golden, tree};
use crate::tiny::{Weight, Weights, noise, safetensors_of};

pub const LINEAR: &str = "
merge_method: linear
models: [{model: base, parameters: {weight: 0.3}}, {model: model, parameters: {weight: 0.7}}]";

const LARGE: usize = 300_000;
const DEVIATION: f32 = 0.2;
/// How far each step of training moves a weight.
const STEP: f32 = DEVIATION / 16.0;

/// Two bf16 tensors after this many steps of a random walk.
pub fn checkpoint(steps: u64, elements: usize) -> Weights {
    let tensor = |name: &str| {
        let mut values = noise(0, name, elements, DEVIATION);
        for step in 1..=steps {
            values.iter_mut().zip(noise(step, name, elements, STEP)).for_each(|(value, change)| *value += change);
        }
        (name.to_owned(), Weight { dtype: Dtype::BF16, shape: vec![elements / 16, 16], values })
    };
    ["first.weight", "second.weight"].map(tensor).into()
}

pub fn write_model(repo: &Sandbox, name: &str, weights: &Weights) {
    repo.write(&format!("{name}/config.json"), "{}");
    repo.write(&format!("{name}/model.safetensors"), safetensors_of(weights));
}

fn edited(mut weights: Weights, edit: impl Fn(&str, &mut Weight)) -> Weights {
    weights.iter_mut().for_each(|(name, weight)| edit(name, weight));
    weights
}

fn sibling(weights: Weights, seed: u64) -> Weights {
    edited(weights, |name, weight| {
        let changes = noise(seed, name, weight.values.len(), STEP);
        weight.values.iter_mut().zip(changes).for_each(|(value, change)| *value += change);
    })
}

pub fn store_size(repo: &Sandbox) -> u64 {
    repo.packs().iter().map(|pack| pack.metadata().unwrap().len()).sum()
}

/// What `make` adds to the store over the size of the copy at `name`, which must then come back exactly.
fn cost(repo: &Sandbox, name: &str, make: impl FnOnce()) -> f64 {
    let before = store_size(repo);
    make();
    let copy = tree(&repo.path(name));
    for level in ["best", "baseline"] {
        let _ = fs::remove_dir_all(repo.path("../out"));
        Sandbox::finish(repo.scruple().env("SCRUPLE_SIMD", level).args(["checkout", name, "-o", "../out"])).is(0, &[]);
        assert!(tree(&repo.path("../out")) == copy);
    }
    (store_size(repo) - before) as f64 / copy.values().map(Vec::len).sum::<usize>() as f64
}

fn commit(repo: &Sandbox, name: &str, weights: &Weights) -> f64 {
    write_model(repo, name, weights);
    cost(repo, name, || _ = repo.ok(&format!("commit -m Add {name}")))
}

/// What it must cost to name a number among those of its type, for one that is normally distributed
/// around a known value: the noise's differential entropy, less the logarithm of the type's spacing.
fn entropy_bits(weights: &Weights, mantissa_bits: i32) -> f64 {
    let noise = (f64::from(STEP) * (std::f64::consts::TAU * std::f64::consts::E).sqrt()).log2();
    let values = || weights.values().flat_map(|weight| &weight.values).filter(|value| **value != 0.0);
    values().map(|value| noise - f64::from(value.abs().log2().floor()) + f64::from(mantissa_bits)).sum::<f64>()
        / values().count() as f64
}

#[test]
fn a_fine_tune_costs_its_entropy_whatever_its_type_and_names() {
    for (dtype, mantissa_bits) in [(Dtype::BF16, 7), (Dtype::F16, 10), (Dtype::F32, 23)] {
        let (repo, typed) =
            (Sandbox::new(), |steps| edited(checkpoint(steps, LARGE), |_, weight| weight.dtype = dtype));
        commit(&repo, "base", &typed(0));
        commit(&repo, "unrelated", &edited(typed(0), |_, weight| weight.values.reverse()));
        let renamed: Weights = typed(1).into_iter().map(|(name, weight)| (format!("other.{name}"), weight)).collect();
        let excess = commit(&repo, "tuned", &renamed) * dtype.bitsize() as f64 - entropy_bits(&renamed, mantissa_bits);
        assert!(excess.abs() < 0.2, "{dtype:?} takes {excess} bits over the entropy");
        assert_eq!(repo.json("show tuned")["inputs"], json!([]), "a relative is not lineage");
    }
}

#[test]
fn another_type_or_a_few_changed_weights_cost_almost_nothing() {
    let repo = Sandbox::new();
    let base = edited(checkpoint(0, LARGE), |_, weight| {
        weight.values.iter_mut().for_each(|value| *value = half::bf16::from_f32(*value).into())
    });
    commit(&repo, "base", &base);
    assert!(commit(&repo, "wide", &edited(base.clone(), |_, weight| weight.dtype = Dtype::F32)) < 0.002);
    let odd = [f32::NAN, f32::INFINITY, -0.0, 1e-40, 3e38];
    assert!(commit(&repo, "edited", &edited(base, |_, weight| weight.values[777..782].copy_from_slice(&odd))) < 0.005);
}

#[test]
fn a_merge_is_stored_as_its_formula() {
    let repo = Sandbox::new();
    commit(&repo, "base", &checkpoint(0, LARGE));
    (1..4).for_each(|seed| _ = commit(&repo, &format!("m{seed}"), &sibling(checkpoint(0, LARGE), seed)));
    let merges = [
        ("linear", "m1 m2 m3", "", 0.003),
        ("linear", "m1 m2", "dtype: float16", 0.003),
        ("slerp", "base m1", "base_model: base", 0.003),
        ("task_arithmetic", "m1 m2", "base_model: base\nout_dtype: float32", 0.003),
        ("ties", "m1 m2", "base_model: base", 0.13),
        ("dare_ties", "m1 m2 m3", "base_model: base", 0.19),
        ("dare_linear", "m1 m2", "base_model: base", 0.13),
        // A merge of merges.
        ("linear", "merge0 merge2", "", 0.003),
    ];
    for (number, (method, models, more, most)) in merges.into_iter().enumerate() {
        let listed: Vec<_> = models
            .split(' ')
            .zip(2..)
            .map(|(model, tenths)| json!({ "model": model, "parameters": { "weight": 0.1 * f64::from(tenths) } }))
            .collect();
        let recipe = format!(
            "merge_method: {method}\nmodels: {}\nparameters: {{t: 0.4, density: 0.5}}\n{more}",
            Value::from(listed)
        );
        let name = format!("merge{number}");
        let share = cost(&repo, &name, || _ = repo.merge(&recipe, &format!("-o {name} --no-verify")).is(0, &[]));
        assert!(share < most, "{recipe} takes {share}");
    }
}

#[test]
fn late_checkpoints_are_as_shallow_as_early_ones_and_nearly_as_small() {
    let repo = Sandbox::new();
    let mut weights = checkpoint(0, 40_000);
    let shares: Vec<_> = (1..30)
        .map(|step| {
            weights = edited(weights.clone(), |name, weight| {
                weight
                    .values
                    .iter_mut()
                    .zip(noise(step, name, 40_000, STEP / 4.0))
                    .for_each(|(value, change)| *value += change);
            });
            write_model(&repo, "model", &weights);
            let before = store_size(&repo);
            repo.ok("commit -m Step model");
            (store_size(&repo) - before) as f64 / 160_000.0
        })
        .collect();
    let late = shares[9..].iter().sum::<f64>() / 20.0;
    assert!(late < shares[1] + 0.08 && late < 0.65 * shares[0], "{shares:?}");
    repo.ok("forget model --keep-last 1");
    repo.ok("gc");
    assert!(store_size(&repo) < 3 * 107_000, "the last rests on more than two others");
    repo.ok("fsck");
}

#[test]
fn damage_to_a_base_names_all_that_rest_on_it_and_its_copy_repairs_them() {
    for is_removed in [false, true] {
        let repo = Sandbox::new();
        commit(&repo, "base", &checkpoint(0, 4096));
        let pack = &repo.packs()[0];
        commit(&repo, "model", &checkpoint(1, 4096));
        repo.merge(LINEAR, "-o merged --no-verify").is(0, &[]);
        let mut bytes = fs::read(pack).unwrap();
        bytes[3000] ^= 1;
        if is_removed { fs::remove_file(pack) } else { fs::write(pack, bytes) }.unwrap();

        assert_eq!(repo.run("fsck --json").is(1, &[]).json()["affected"], json!(["base", "merged", "model"]));
        assert_ne!(repo.run("checkout merged -o ../damaged").code, 0);
        assert!(!repo.path("../damaged").exists());
        if is_removed {
            repo.refuses(|repo| repo.run("gc"), 1, &["nothing was freed"]);
        }
        cost(&repo, "merged", || _ = repo.ok("add base"));
        repo.ok("fsck");
        repo.ok("gc");
        repo.ok("fsck");
        cost(&repo, "merged", || {});
    }
}

#[test]
fn du_gives_each_artifacts_own_cost_and_what_removing_it_frees() {
    let repo = Sandbox::new();
    let (base, tuned) = (commit(&repo, "base", &checkpoint(0, LARGE)), commit(&repo, "model", &checkpoint(1, LARGE)));
    let rows = repo.json("du")["artifacts"].clone();
    let share = |row: usize, column: &str| rows[row][column].as_f64().unwrap() / rows[row]["size"].as_f64().unwrap();
    assert!((share(0, "stored") - base).abs() < 0.001 && (share(1, "stored") - tuned).abs() < 0.001);
    assert!(share(0, "frees") < 0.001, "the fine-tune needs its base");
    repo.ok("rm model");
    repo.ok("commit -m Remove");
    repo.ok("forget HEAD~:model");
    assert!(repo.json("gc")["freed"].as_u64().unwrap().abs_diff(rows[1]["frees"].as_u64().unwrap()) < 200);
}

/// Makes `golden/store`. Run it only for a new format version, and keep the old folder too.
#[test]
#[ignore = "rewrites a golden"]
fn freeze_a_repository() {
    let repo = Sandbox::new();
    for (suffix, dtype) in [("", Dtype::BF16), ("-f16", Dtype::F16), ("-f32", Dtype::F32)] {
        for (name, steps) in [("base", 0), ("model", 1)] {
            let weights = edited(checkpoint(steps, 2048), |_, weight| {
                weight.dtype = dtype;
                weight.values.rotate_left(16 * dtype as usize);
            });
            commit(&repo, &format!("{name}{suffix}"), &weights);
        }
    }
    commit(&repo, "other", &sibling(checkpoint(0, 2048), 9));
    let spread = |seed| noise(seed, "bytes", 3000, 1.0).iter().map(|value| (value.abs() * 3.0).floor()).collect();
    commit(
        &repo,
        "bytes",
        &[("counts".into(), Weight { dtype: Dtype::U8, shape: vec![3000], values: spread(1) })].into(),
    );
    let thinned = "base_model: base\nmodels: [{model: model}, {model: other}]\nparameters: {weight: 0.6, density: 0.5, lambda: 0.9}";
    let recipes = ["ties", "dare_linear", "task_arithmetic"].map(|method| format!("merge_method: {method}\n{thinned}"));
    for (number, recipe) in recipes.into_iter().chain([format!("{LINEAR}\ndtype: float16")]).enumerate() {
        repo.merge(&recipe, &format!("-o merge{number} --no-verify")).is(0, &[]);
    }
    for (from, to) in [(".scruple/records", "records"), (".git/scruple/packs", "packs")] {
        let _ = fs::remove_dir_all(golden("store").join(to));
        for (path, bytes) in tree(&repo.path(from)) {
            let path = golden("store").join(to).join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
        }
    }
}

fn frozen() -> (Sandbox, Vec<Value>) {
    let repo = Sandbox::new();
    for (from, to) in [("records", ".scruple/records"), ("packs", ".git/scruple/packs")] {
        tree(&golden("store").join(from)).iter().for_each(|(path, bytes)| repo.write(&format!("{to}/{path}"), bytes));
    }
    let artifact = |bytes: &Vec<u8>| serde_json::from_slice::<Value>(bytes).unwrap()["result"]["artifact"].take();
    (repo, tree(&golden("store/records")).values().map(artifact).collect())
}

#[test]
fn the_frozen_repository_opens_whole() {
    use sha2::Digest;
    let (repo, artifacts) = frozen();
    assert_eq!((artifacts.len(), &repo.json("fsck")["absent"]), (12, &json!([])));
    for artifact in artifacts {
        let id = artifact["id"].as_str().unwrap();
        repo.ok(&format!("checkout {id} -o ../{id}"));
        for file in artifact["files"].as_array().unwrap() {
            let bytes = repo.read(&format!("../{id}/{}", file["path"].as_str().unwrap()));
            assert_eq!(hex::encode(sha2::Sha256::digest(bytes)), file["sha256"]);
        }
    }
}

/// Gives a changed pack the checksum that a stranger would.
fn seal(pack: &mut [u8]) {
    let end = pack.len() - 48;
    let index = u32::from_le_bytes(pack[end + 32..end + 36].try_into().unwrap()) as usize;
    let checksum = blake3::Hasher::new()
        .update(&pack[end.saturating_sub(index)..end])
        .update(&pack[end + 36..end + 40])
        .finalize();
    pack[end..end + 32].copy_from_slice(checksum.as_bytes());
}

#[test]
fn a_newer_pack_is_refused_by_name() {
    let (repo, _) = frozen();
    let mut pack = fs::read(&repo.packs()[0]).unwrap();
    let version = pack.len() - 12;
    pack[version] = 2;
    seal(&mut pack);
    fs::write(&repo.packs()[0], pack).unwrap();
    repo.run("fsck").is(1, &["pack format 2"]);
    repo.run("gc").is(2, &["pack format 2", "upgrade"]);
}

#[test]
fn no_change_to_a_pack_gives_wrong_bytes_or_a_panic() {
    let (repo, artifacts) = frozen();
    let artifacts: Vec<scruple::record::Artifact> = serde_json::from_value(artifacts.into()).unwrap();
    let read_all = || -> Vec<_> {
        let store =
            scruple::store::Store::open(&repo.path(".git/scruple"), std::sync::Arc::new(scruple::progress::Silent));
        store.usage(&Vec::from_iter(&artifacts)).unwrap();
        let read = |artifact| {
            store.files(artifact, "")?.entries.values().map(|blob| blob.read_vec(0, blob.size() as usize)).collect()
        };
        artifacts.iter().map(read).map(|files: scruple::Result<Vec<_>>| files.ok()).collect()
    };
    let (sound, packs, mut stream) = (read_all(), repo.packs(), scruple::random::Stream::new(1, "packs"));
    let mut refused = 0;
    for round in 0..crate::sandbox::fuzz_rounds(600) {
        let path = &packs[stream.below(packs.len())];
        let original = fs::read(path).unwrap();
        let mut pack = original.clone();
        let at = pack.len() - 1 - stream.below(if round % 2 == 0 { 700.min(pack.len()) } else { pack.len() });
        pack[at] = [0, 1, 0xff, stream.below(256) as u8][stream.below(4)];
        seal(&mut pack);
        fs::write(path, pack).unwrap();
        let found = read_all();
        assert!(found.iter().zip(&sound).all(|(found, sound)| found.is_none() || found == sound), "round {round}");
        refused += usize::from(found != sound);
        fs::write(path, original).unwrap();
    }
    assert!(refused > 300, "{refused}");
}

#[test]
fn no_record_with_a_true_id_makes_a_command_panic() {
    let repo = Sandbox::family();
    repo.merge(&LINEAR.replace("model: model", "model: a"), "-o merged").is(0, &[]);
    repo.ok("battery add lambada -o tasks");
    for command in ["eval a --battery tasks --limit 4", "eval merged --battery tasks --limit 4", "duel a merged"] {
        repo.ok(command);
    }
    fn leaves(value: &Value, pointer: String) -> Vec<String> {
        let inside: Vec<_> = match value {
            Value::Object(fields) => {
                fields.iter().flat_map(|(key, value)| leaves(value, format!("{pointer}/{key}"))).collect()
            }
            Value::Array(items) => {
                items.iter().enumerate().flat_map(|(at, value)| leaves(value, format!("{pointer}/{at}"))).collect()
            }
            _ => Vec::new(),
        };
        [inside, vec![pointer]].concat()
    }
    let mut records: Vec<Value> =
        tree(&repo.path(".scruple/records")).values().map(|bytes| serde_json::from_slice(bytes).unwrap()).collect();
    records.retain(|record| record["operation"] != "import");
    let odd = [
        json!(null),
        json!(0),
        json!(7),
        json!(u64::MAX),
        json!(-1e308),
        json!(""),
        json!([]),
        json!({}),
        json!("0".repeat(64)),
    ];
    let (mut stream, mut accepted) = (scruple::random::Stream::new(1, "records"), 0);
    for _ in 0..crate::sandbox::fuzz_rounds(120) {
        let mut record = records[stream.below(records.len())].clone();
        record.as_object_mut().unwrap().remove("id");
        let places = leaves(&record, String::new());
        *record.pointer_mut(&places[stream.below(places.len() - 1)]).unwrap() = odd[stream.below(odd.len())].clone();
        let id = scruple::record::hash_json(&record).to_string();
        record["id"] = id.clone().into();
        let (path, text) = (format!(".scruple/records/{}/{id}.json", &id[..2]), record.to_string());
        if repo.path(&path).exists() || scruple::record::Record::parse(text.clone().into(), "").is_err() {
            continue;
        }
        accepted += 1;
        repo.write(&path, text);
        for command in
            [&format!("trace {id}"), &format!("show {id}"), &format!("rebuild {id}"), "ledger", "log --graph", "du"]
        {
            let run = repo.run(command);
            assert!((0..=2).contains(&run.code), "{command} on {record}: {}", run.stderr);
        }
        fs::remove_file(repo.path(&path)).unwrap();
    }
    assert!(accepted > 15, "{accepted}");
}
