//! Calibrations, measured quantization and damage labels.

use serde_json::{Value, json};

use crate::sandbox::Sandbox;
use crate::tiny::{EMBEDDING, Tiny, UP, WIDTH};

fn calibrated(model: &Tiny) -> Sandbox {
    let repo = Sandbox::with(&[("model", model)]);
    repo.ok("calibrate model --chunks 8 -o calibration");
    repo.ok("battery add text -o text");
    repo
}

fn kld(repo: &Sandbox, build: &str) -> f64 {
    repo.json(&format!("eval {build} --battery text --chunks 4"))["kld"].as_f64().unwrap()
}

#[test]
fn a_measured_build_is_closer_than_a_stock_mix_of_its_size() {
    let repo = calibrated(&Tiny::new());
    repo.ok("quantize model --type Q5_0 --imatrix calibration -o stock.gguf --no-verify");
    let size = repo.read("stock.gguf").len();
    let command = format!("quantize model --calibration calibration --size {size}B");
    let plan = repo.json(&format!("{command} --dry-run"));
    repo.ok(&format!("{command} -o one.gguf --size {}B -o more.gguf --verify text", size + 3000));
    assert!(plan["size"] == repo.read("one.gguf").len() && repo.read("one.gguf").len() <= size);
    let [stock, one, more] = ["stock", "one", "more"].map(|name| kld(&repo, &format!("{name}.gguf")));
    assert!(more < one && one < 0.8 * stock, "{more} {one} {stock}");
    let predicted = plan["predicted_kld"].as_f64().unwrap();
    assert!((0.5..2.0).contains(&(predicted / one)), "{predicted} for {one}");
    repo.ok("rebuild one.gguf --threads 1");
}

#[test]
fn a_size_alone_calibrates_first_and_only_once() {
    let repo = Sandbox::with(&[("model", &Tiny::with_layers(1))]);
    repo.ok("quantize model --size 24KiB --dry-run").is(0, &["will take about", "KLD"]);
    assert!(!repo.ok("quantize model --size 24KiB -o small.gguf").stderr.contains("will take"));
    repo.ok("trace small.gguf").is(0, &["calibrate"]);
}

#[test]
fn a_foreign_calibration_or_a_short_text_is_refused() {
    let repo = calibrated(&Tiny::new()).and(("other", &Tiny::new().tuned(1)));
    repo.refuses_to("quantize other --calibration calibration --size 30KiB -o out.gguf", &["another model"]);
    repo.write("../short.txt", "Too few words.");
    repo.run("calibrate model --text ../short.txt -o short").is(2, &["too short"]);
}

#[test]
fn dead_and_duplicate_channels_give_no_nan() {
    let repo = calibrated(&Tiny::new().edited(|model| {
        model.values("model.layers.0.input_layernorm.weight")[..WIDTH / 2].fill(0.0);
        model.values(EMBEDDING).chunks_mut(WIDTH).for_each(|row| row[WIDTH - 1] = row[WIDTH - 2]);
        model.values(UP).fill(0.0);
    }));
    repo.ok("quantize model --calibration calibration --size 30KiB -o out.gguf --no-verify");
    assert!((0.0..0.1).contains(&kld(&repo, "out.gguf")));
}

fn lines(repo: &Sandbox, file: &str) -> Vec<Value> {
    String::from_utf8(repo.read(file)).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn damage_labels_resume_agree_with_the_calibration_and_steer_the_queue() {
    let repo = calibrated(&Tiny::with_layers(4));
    let command = "damage model --calibration calibration --base Q8_0 --drop Q4_0 --chunks 2";
    repo.ok(&format!("{command} --units ffn_down@1"));
    let first = lines(&repo, "damage.jsonl");
    repo.write("damage.jsonl", [&repo.read("damage.jsonl")[..], b"{\"unit\": \"cut sho"].concat());
    let damaged = repo.json(&format!("{command} --gnom gnom.json"));
    let all = lines(&repo, "damage.jsonl");
    assert!(all.starts_with(&first) && first.len() == 2 && all.len() > 16, "{all:?}");
    assert!(damaged["calibration_correlation"].as_f64().unwrap() > 0.8, "{damaged}");
    assert!((0.0..1.0).contains(&damaged["gini_kld"].as_f64().unwrap()) && damaged["gnom_correlation"].is_number());
    repo.ok("quantize model --imatrix calibration --size 70KiB --relief damage.jsonl --utility gnom --netpred gnom.json --dry-run");
    repo.run(&command.replace("--chunks 2", "--chunks 1")).is(2, &["does not hold labels for this"]);
}

#[test]
fn the_damage_baseline_quantizes_only_the_layers() {
    // These layers add nothing to the hidden states, so only the embedding and the output could diverge.
    let repo = calibrated(&Tiny::with_layers(1).edited(|model| {
        model.values("model.layers.0.self_attn.o_proj.weight").fill(0.0);
        model.values("model.layers.0.mlp.down_proj.weight").fill(0.0);
    }));
    repo.ok("damage model --calibration calibration --base Q5_0 --drop Q4_0 --chunks 1 --units ffn_down@0");
    repo.ok("quantize model --type Q5_0 -o whole.gguf --no-verify");
    let (baseline, whole) = (lines(&repo, "damage.jsonl")[0]["kld"].as_f64().unwrap(), kld(&repo, "whole.gguf"));
    assert!(baseline.abs() < whole / 100.0, "{baseline} beside {whole}");
}

#[test]
fn a_unit_that_fails_twice_is_censored_and_never_imputed() {
    let repo = calibrated(&Tiny::new());
    let command = "damage model --calibration calibration --base Q8_0 --drop Q4_0 --chunks 1 --units ffn_down@0";
    let attempt = || repo.run(&format!("{command} --timeout 0.001 --json")).json();
    assert_eq!(json!([attempt()["failed"], lines(&repo, "damage.jsonl").len()]), json!([["ffn_down@0"], 1]));
    attempt();
    let label = &repo.json(command)["labels"][0];
    assert_eq!(
        json!([label["unit"], label["damage"], lines(&repo, "damage.failures.jsonl").len()]),
        json!(["ffn_down@0", null, 2])
    );
}
