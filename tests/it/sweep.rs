//! Sweeps on this machine. The oracle tests add Ray.

use serde_json::json;

use crate::sandbox::Sandbox;

const RECIPE: &str = "{merge_method: slerp, base_model: a, models: [{model: b}], parameters: {t: ${t}}}";
const PLAN: &str = "
merge: {recipe: blend.yml, t: [0.1, 0.9]}
quantize: {type: [Q8_0, Q4_0]}
rank: {battery: text, against: a, chunks: 1}
finals: {battery: tasks, limit: 5}
finalists: 1
";

fn planned(plan: &str) -> Sandbox {
    let repo = Sandbox::family();
    repo.ok("battery add text -o text");
    repo.ok("battery add lambada -o tasks");
    repo.write("blend.yml", RECIPE);
    repo.write("plan.yml", plan);
    repo
}

#[test]
fn a_sweep_ranks_by_kld_and_runs_tasks_on_finalists_alone() {
    let repo = planned(PLAN);
    assert_eq!(repo.ok("sweep plan.yml --dry-run").stdout.lines().count(), 2 + 4 + 4 + 1);
    let swept = repo.json("sweep plan.yml");
    let (best, tasks) = ("sweeps/plan/blend_t-0.1_type-Q8_0.gguf", &swept["ledger"]["protocols"][0]["standings"]);
    assert_eq!(
        json!([swept["ran"], swept["candidates"][0]["path"], tasks[0]["name"], tasks[1]]),
        json!([11, best, best, null])
    );
    repo.merge(&RECIPE.replace("${t}", "0.1"), "-o by-hand").is(0, &[]);
    assert_eq!(repo.id("by-hand"), repo.id("sweeps/plan/blend_t-0.1"));

    repo.write("plan.yml", PLAN.replace("0.9]", "0.9, 0.5]"));
    let swept = repo.json("sweep plan.yml");
    assert_eq!(json!([swept["ran"], swept["skipped"]]), json!([1 + 2 + 2, 11]));
}

#[test]
fn a_killed_sweep_resumes() {
    let (repo, whole) = (planned(PLAN), planned(PLAN));
    let mut child = repo.scruple().args(["sweep", "plan.yml", "--quiet"]).spawn().unwrap();
    while !repo.path("sweeps/plan/blend_t-0.9.meta.json").exists() {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::yield_now();
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    let resumed = repo.json("sweep plan.yml");
    assert!(resumed["skipped"].as_u64() >= Some(1));
    assert_eq!(resumed["ledger"], whole.json("sweep plan.yml")["ledger"]);
}

#[test]
fn a_slip_anywhere_in_a_plan_is_refused_before_any_work() {
    let repo = planned(PLAN);
    for (right, wrong, words) in [
        ("limit: 5", "limt: 5", "limt"),
        ("battery: tasks", "battery: task", "task"),
        ("Q4_0", "Q4_9", "Q4_9"),
        ("t: [", "u: [", "${u}"),
        ("against: a, ", "", "needs `against`"),
        ("battery: text", "battery: tasks", "`rank` takes a text"),
        ("chunks: 1", "dry_run: true", "cannot set"),
        ("finalists: 1", "output: ../out", "../out"),
        ("finalists", "finalist", "finalist"),
    ] {
        repo.write("plan.yml", PLAN.replace(right, wrong));
        repo.refuses_to("sweep plan.yml", &[words]);
    }
}

#[test]
fn twins_take_one_place_and_rejected_builds_are_shown() {
    let plan = "merge: {recipe: blend.yml, t: [0.5, 3], seed: [1, 2]}\nrank: {battery: text, against: a, chunks: 1}\nfinals: {battery: tasks, limit: 2}";
    let repo = planned(plan);
    repo.write(
        "blend.yml",
        "{merge_method: linear, models: [{model: a}, {model: b}], parameters: {weight: ${t}, normalize: false}}",
    );
    let run = repo.ok("sweep plan.yml").is(0, &["the same as sweeps/plan/blend_seed-1_t-0.5", "QUARANTINE"]);
    assert_eq!(run.stdout.matches("finalist").count(), 1);
    repo.write("plan.yml", "merge: {recipe: blend.yml, t: 3}");
    repo.run("sweep plan.yml").is(1, &["QUARANTINE"]);
    repo.write("plan.yml", "source: a\nquantize: {size: 0.03, effort: [normal, high]}");
    repo.ok("sweep plan.yml --dry-run").is(
        0,
        &["--chunks=128", "--calibration=sweeps/plan/a_high.calibration", "--calibration=sweeps/plan/a.calibration"],
    );
}
