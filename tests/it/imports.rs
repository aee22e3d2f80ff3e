//! Other harnesses' results. The files follow each harness's documented layout.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::sandbox::Sandbox;

fn lines(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

/// As human-eval writes it: the first `passed` of twenty tasks pass, and the last is empty.
fn human_eval(passed: usize) -> String {
    lines((0..20).map(|task| {
        let completion = if task == 19 { "" } else { "    return 1" };
        json!({ "task_id": format!("HumanEval/{task}"), "completion": completion, "result": "", "passed": task < passed })
    }))
}

fn figures(repo: &Sandbox, file: &str, content: &str, more: &str) -> Value {
    repo.write(&format!("../{file}"), content);
    let score = repo.json(&format!("eval a --from ../{file} {more}"));
    json!([score["n"], score["passed"], score["strict"], score["empty"]])
}

#[test]
fn each_harness_is_read() {
    let repo = Sandbox::family();
    assert_eq!(figures(&repo, "s.jsonl_results.jsonl", &human_eval(13), ""), json!([20, 13, null, 1]));

    let run = |base, plus| json!([{ "base_status": base, "plus_status": plus }]);
    let newer = json!({ "hash": "h", "eval": { "t/0": run("pass", "pass"), "t/1": run("pass", "fail"), "t/2": run("fail", "pass") } });
    assert_eq!(figures(&repo, "newer.json", &newer.to_string(), ""), json!([3, 2, 1, 0]));
    let older = json!({ "eval": { "t/0": { "base": [["success", []], ["failed", []]], "plus": [["timed out", []], ["failed", []]] } } });
    assert_eq!(figures(&repo, "older.json", &older.to_string(), ""), json!([1, 0.5, 0, 0]));

    let document = |id: usize| json!({ "doc_id": id, "filter": "none", "metrics": ["acc", "acc_norm"], "acc": f64::from(id < 3), "acc_norm": 1.0 });
    repo.write("../samples_arc_1.jsonl", lines((0..5).map(document)));
    repo.refuses_to("eval a --from ../samples_arc_1.jsonl", &["--metric", "acc_norm,none"]);
    assert_eq!(
        figures(&repo, "samples_arc_1.jsonl", &lines((0..5).map(document)), "--metric acc"),
        json!([5, 3, null, 0])
    );

    let sample = |id, value| json!({ "id": id, "scores": { "match": { "value": value } } });
    let mut log = json!({ "status": "success", "eval": { "task": "t" }, "samples": [sample(1, "C"), sample(2, "I")] });
    assert_eq!(figures(&repo, "inspect.json", &log.to_string(), ""), json!([2, 1, null, 0]));
    log["samples"][1]["error"] = json!({ "message": "timeout" });
    repo.write("../inspect.json", log.to_string());
    repo.refuses_to("eval a --from ../inspect.json", &["not a wrong answer"]);
}

#[test]
fn a_table_is_one_run_however_it_was_saved() {
    let repo = Sandbox::family();
    let import = |build: &str, table: &str| {
        repo.write("../table.csv", table);
        repo.json(&format!("eval {build} --from ../table.csv --harness mine"))
    };
    let clean = import("a", "task,outcome\nt1,1\nt2,0\nt10,1\n");
    let saved = import("a", "\u{feff}Results;\r\n\r\nTask ID;Passed\r\nt10;TRUE\r\n;\r\nt1;yes\r\nt2;Fail\r\n");
    assert_eq!(json!([saved["id"], saved["runs"], saved["outcomes"]]), json!([clean["id"], 1, [true, false, true]]));
    import("b", "task,outcome\nt1,1\nt2,0\nt3,1\n");
    repo.refuses_to("duel a b", &["different protocols", "battery is"]);
    repo.write("../table.csv", "task,outcome\nt1,1\nt2,error\n");
    repo.refuses_to("eval a --from ../table.csv", &["line 3", "neither a pass nor a fail"]);
}

#[test]
fn results_compare_only_under_a_stated_or_declared_protocol() {
    let repo = Sandbox::family();
    repo.write("../a.jsonl", human_eval(18));
    repo.write("../b.jsonl", human_eval(8));
    ["a", "b"].iter().for_each(|build| _ = repo.ok(&format!("eval {build} --from ../{build}.jsonl")));
    repo.refuses_to("duel a b", &["runtime is", "--harness"]);
    ["a", "b"].iter().for_each(|build| _ = repo.ok(&format!("eval {build} --from ../{build}.jsonl --harness chat")));
    let duel = repo.json("duel a b");
    assert_eq!(
        json!([duel["verdict"], duel["a"]["identity"], duel["a"]["won"][0]]),
        json!(["a_better", "declared", "HumanEval/8"])
    );
}

#[test]
fn a_folder_of_old_results_is_matched_to_builds() {
    let mut repo = Sandbox::family();
    repo.environment.insert("TZ", "UTC".into());
    ["a", "b", "base"].iter().for_each(|name| _ = repo.ok(&format!("convert {name} -o MiMo-{name}.gguf")));
    // An hour after noon on 1 January 2026.
    let written = SystemTime::UNIX_EPOCH + Duration::from_secs(1_767_272_400);
    for (tag, passed) in [("hashed", 19), ("mimo_logged", 15), ("ox_mixed", 12), ("mimo_lost", 5)] {
        let file = format!("../old/humaneval_{tag}.jsonl_results.jsonl");
        repo.write(&file, human_eval(passed));
        std::fs::File::options().write(true).open(repo.path(&file)).unwrap().set_modified(written).unwrap();
    }
    let hash = &repo.json("show MiMo-a.gguf")["files"][0]["sha256"];
    let sidecar =
        json!({ "serve_model": "/gone/renamed.gguf", "serve_sha256": hash, "sample": { "temperature": 1.0 } });
    repo.write("../old/humaneval_hashed.meta.json", sidecar.to_string());
    let logged = |model, rate| format!("2026-01-01 12:00:00 serving /models/{model}\n{{'pass@1': {rate}}}\n");
    repo.write(
        "../old/runs.log",
        logged("MiMo-b.gguf", 0.75) + &logged("MiMo-base.gguf", 0.6) + &logged("OxCoder.gguf", 0.1),
    );
    repo.write(
        "../old/ppl.log",
        "loaded /models/Gone.gguf\n[1]4.0000,[2]8.0000,\nFinal estimate: PPL = 8.0000 +/- 0.1\n",
    );
    repo.write("../old/notes.txt", "remember the milk");

    let moved = repo.json("eval --from ../old");
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let found: Vec<_> = moved["results"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| text(&it["name"]) + " " + &text(&it["identity"]))
        .collect();
    let expected = [
        "MiMo-a.gguf reconstructed",
        "MiMo-b.gguf reconstructed",
        "mimo_lost permanent-unverifiable",
        "MiMo-base.gguf conflict",
        "ppl permanent-unverifiable",
    ];
    assert_eq!(found, expected);
    assert!(text(&moved["skipped"][0]["file"]).ends_with("notes.txt"));
    repo.ok("ledger --status permanent-unverifiable").is(0, &["mimo_lost", "8.0000"]);
    repo.refuses_to("eval MiMo-b.gguf --from ../old/humaneval_hashed.jsonl_results.jsonl", &["was not made from"]);
}
