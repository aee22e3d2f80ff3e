//! Each check can fail, and each outcome has its consequence.

use serde_json::{Value, json};

use crate::sandbox::Sandbox;
use crate::tiny::{Tiny, UP, Weight};

/// The outcome, then each check that is neither a pass nor beside the point.
fn verdict(verification: &Value) -> String {
    let checks = verification["checks"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|check| check["outcome"] != "PASS" && check["outcome"] != "N/A");
    let checks =
        checks.map(|check| format!(" {}:{}", check["name"].as_str().unwrap(), check["outcome"].as_str().unwrap()));
    format!("{}{}", verification["outcome"].as_str().unwrap(), checks.collect::<String>())
}

fn verify(model: &Tiny, code: i32, words: &[&str]) -> String {
    let repo = Sandbox::with(&[("model", model)]);
    let found = verdict(&repo.run("verify model --json").is(code, words).json());
    assert_eq!(repo.states(), "model:clean");
    found
}

fn scaled(factor: f32) -> String {
    format!(
        "{{merge_method: linear, models: [{{model: a}}], parameters: {{normalize: false, weight: [{{filter: layers.0.mlp.up, value: {factor:e}}}, {{value: 1}}]}}, dtype: float16}}"
    )
}

#[test]
fn each_check_finds_its_fault() {
    let good = Tiny::new();
    assert_eq!(verify(&good, 0, &[]), "PASS");
    assert!(
        verify(&good.edited(|model| model.values(UP)[5] = f32::NAN), 1, &[UP, "NaN"])
            .starts_with("FAIL finite:FAIL dtypes:SKIPPED")
    );
    assert!(
        verify(&good.in_bf16().edited(|model| model.values(UP)[5] = f32::NEG_INFINITY), 1, &["infinity"])
            .starts_with("FAIL finite:FAIL")
    );
    let mixed = good.edited(|model| model.weights.get_mut(UP).unwrap().dtype = safetensors::Dtype::F16);
    assert!(verify(&mixed, 1, &[UP, "is F16"]).starts_with("FAIL dtypes:FAIL"));

    let misshapen = good.edited(|model| _ = model.weights.insert(UP.into(), Weight::random(0, "", &[32, 64])));
    assert_eq!(verify(&misshapen, 3, &["is 32x64", "calls for 64x32"]), "QUARANTINE shapes:QUARANTINE forward:SKIPPED");
    assert_eq!(
        verify(&good.edited(|model| model.config["num_hidden_layers"] = 1.into()), 3, &["beyond"]),
        "QUARANTINE shapes:QUARANTINE forward:SKIPPED"
    );
    let lossy = good.edited(|model| _ = model.tokenizer["model"]["vocab"].as_object_mut().unwrap().remove("q"));
    assert_eq!(verify(&lossy, 3, &["uick"]), "QUARANTINE tokenizer:QUARANTINE");
    let unstable = good.edited(|model| model.values(UP).iter_mut().for_each(|value| *value *= 1e37));
    assert_eq!(verify(&unstable, 1, &["logits"]), "FAIL forward:FAIL");
}

#[test]
fn a_tokenizer_that_normalizes_is_no_fault() {
    let folding = Tiny::new().edited(|model| {
        model.tokenizer["normalizer"] =
            json!({ "type": "Sequence", "normalizers": [{ "type": "NFKD" }, { "type": "Lowercase" }] });
        model.tokenizer["pre_tokenizer"]["add_prefix_space"] = true.into();
    });
    assert_eq!(verify(&folding, 0, &[]), "PASS");
}

#[test]
fn a_quarantine_stands_until_it_is_reviewed() {
    let repo = Sandbox::with(&[("a", &Tiny::new())]);
    repo.git("branch before");
    assert_eq!(verdict(&repo.merge(&scaled(1.19), "-o near --json").is(0, &[]).json()["verification"]), "PASS");
    assert_eq!(
        verdict(&repo.merge(&scaled(0.79), "-o low --json").is(3, &["up_proj"]).json()["verification"]),
        "QUARANTINE norms:QUARANTINE"
    );
    repo.merge(&scaled(1.21), "-o high").is(3, &["scruple review high"]);
    repo.run("verify high --norm-margin 30%").is(3, &["earlier QUARANTINE still stands"]);
    repo.ok("battery add lambada -o tasks");
    repo.ok("eval high --battery tasks --limit 3");
    let ranked = || repo.json("ledger")["protocols"][0]["standings"].as_array().unwrap().len();
    assert_eq!(ranked(), 0);
    repo.run("gate --base before").is(1, &["scruple review high", "scruple review low"]);

    repo.ok("review high --accept -m Intended");
    repo.ok("review low --reject -m Broken");
    assert_eq!((ranked(), &repo.json("show low")["status"]), (1, &json!("FAIL")));
    repo.refuses_to("review low --accept -m Again", &["not in quarantine"]);
    repo.ok("rm low");
    repo.ok("commit -m Remove");
    repo.ok("gate --base before");
}

#[test]
fn a_failed_build_is_discarded_recorded_and_announced() {
    let repo = Sandbox::with(&[("a", &Tiny::new())]);
    repo.merge(&scaled(1.0), "-o out").is(0, &[]);
    let (id, packs) = (repo.id("out"), repo.packs());
    Sandbox::finish(repo.command("git").args(["config", "scruple.notifyCommand", "echo noise; cat > ../notified"]))
        .is(0, &[]);
    let made = repo.merge(&scaled(1e9), "-o out --json").is(1, &[UP, "infinity"]).json();
    assert_eq!((repo.id("out"), repo.packs(), repo.states()), (id, packs, "a:clean out:clean".into()));
    assert_eq!(repo.read_json("../notified")["build"], made["id"]);
    assert_eq!(repo.json(&format!("show {}", made["id"].as_str().unwrap()))["status"], "FAIL");
    assert_eq!(repo.git("status --porcelain"), "");
    assert_eq!(repo.json("fsck")["absent"], json!([]));
}

#[test]
fn a_check_that_cannot_run_quarantines_until_it_does() {
    let mut repo =
        Sandbox::with(&[("model", &Tiny::new().edited(|model| model.config["model_type"] = "mamba".into()))]);
    let run = |repo: &Sandbox, code| verdict(&repo.run("verify model --json").is(code, &[]).json());
    assert_eq!(run(&repo, 3), "QUARANTINE shapes:SKIPPED forward:SKIPPED");
    repo.run("verify model").is(3, &["mamba", "scruple.forwardCommand"]);
    repo.git("config scruple.forwardCommand no-such-program");
    assert_eq!(run(&repo, 3), "QUARANTINE shapes:SKIPPED forward:SKIPPED");

    repo.write("../check.sh", r#"test -s "$1/model.safetensors" && exit $CODE"#);
    Sandbox::finish(repo.command("git").args(["config", "scruple.forwardCommand", "sh ../check.sh"])).is(0, &[]);
    repo.environment.insert("CODE", "0".into());
    assert_eq!((run(&repo, 0), &repo.json("show model")["status"]), ("PASS".into(), &json!("PASS")));
    repo.environment.insert("CODE", "1".into());
    assert_eq!(run(&repo, 1), "FAIL shapes:SKIPPED forward:FAIL");
    // Runs that contradict each other are for a person to settle.
    repo.ok("review model --accept -m Misconfigured");
    assert_eq!(repo.json("show model")["status"], "PASS");
}

#[test]
fn missing_sources_are_never_a_pass() {
    let repo = Sandbox::with(&[("a", &Tiny::new())]);
    repo.merge(&scaled(3.0), "-o out --no-verify").is(0, &[]);
    repo.git("clone -q . ../clone");
    repo.ok("-C ../clone import ../repo/out -o out");
    assert_eq!(
        verdict(&repo.run("-C ../clone verify out --json").is(3, &["add a copy"]).json()),
        "QUARANTINE norms:SKIPPED"
    );
}
