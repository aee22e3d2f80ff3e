//! Batteries that a server answers, and duels on them.

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, tree};
use crate::server::{Server, reply, task_of};
use crate::tiny::Tiny;

fn with_sums(tasks: usize) -> (Sandbox, Server) {
    let repo = Sandbox::family();
    repo.add_sums(tasks);
    (repo, Server::start())
}

#[test]
fn empty_and_truncated_answers_are_counted_apart() {
    let (repo, server) = with_sums(10);
    server.answers(|request| match task_of(request) {
        0 | 1 => reply(" \n", "stop"),
        2 => reply("Let me think about", "length"),
        3 => (200, json!({ "choices": [{ "message": { "content": null }, "finish_reason": "length" }] })),
        task => reply(&format!("{task} + 1 = {}", task + 1), "stop"),
    });
    let score = repo.json(&server.eval("a"));
    let figures = ["n", "passed", "empty", "truncated", "draw", "identity"].map(|field| score[field].clone());
    assert_eq!(json!(figures), json!([10, 6, 3, 2, false, "declared"]));
    assert!(server.seen.lock().unwrap().iter().all(|(_, request)| request["temperature"] == 0.0));
    assert_eq!((server.asked(), &repo.json(&server.eval("a"))["reused"], server.asked()), (10, &json!(true), 0));

    repo.ok(&format!("checkout {} -o ../answers", score["completions"].as_str().unwrap()));
    assert!(String::from_utf8(repo.read("../answers")).unwrap().contains("Let me think"));
    let in_git = repo.git("log -p");
    assert!(!in_git.contains("Let me think") && !in_git.contains("7 + 1"));
}

#[test]
fn a_failing_server_is_never_scored_and_the_run_resumes() {
    let (repo, server) = with_sums(12);
    let failures = [
        ((500, json!({ "error": "out of memory" })), "out of memory"),
        ((200, json!({ "choices": [] })), "gave no answer"),
        (reply("4", "error"), "gave no answer"),
        ((0, Value::Null), "did not answer"),
        ((1, Value::Null), "timeout"),
    ];
    let before = repo.git("rev-parse HEAD");
    for (failure, words) in failures {
        server.answers(move |request| if task_of(request) < 5 { reply("1", "stop") } else { failure.clone() });
        repo.run(&format!("{} --timeout 1", server.eval("a"))).is(4, &["task 5", "nothing was scored", words]);
    }
    assert_eq!((repo.git("rev-parse HEAD"), server.asked()), (before, 5 + 5));
    server.solves(|_| true);
    assert_eq!((&repo.json(&server.eval("a"))["passed"], server.asked()), (&json!(1 + 7), 7));
}

#[test]
fn a_key_is_sent_and_never_kept_or_shown() {
    let (mut repo, server) = with_sums(2);
    repo.environment.insert("SCRUPLE_API_KEY", "sk-hush".into());
    server.answers(|_| (401, json!({ "error": "sk-hush is wrong" })));
    assert!(!repo.run(&server.eval("a")).is(4, &["401"]).stderr.contains("sk-hush"));
    server.solves(|_| true);
    repo.ok(&server.eval("a"));
    assert!(server.seen.lock().unwrap().iter().all(|(head, _)| head.contains("Bearer sk-hush")));
    assert!(!tree(&repo.root).values().any(|bytes| String::from_utf8_lossy(bytes).contains("sk-hush")));
    let refusal = repo.run(&server.eval("b").replace("//", "//me:hush@")).is(2, &["SCRUPLE_API_KEY"]);
    assert!(!refusal.stderr.contains("hush"));
}

#[test]
fn a_server_with_another_build_is_refused() {
    let (repo, server) = with_sums(2);
    repo.ok("convert a -o a.gguf");
    repo.ok("convert b -o b.gguf");
    *server.properties.lock().unwrap() = json!({ "build_info": "b1", "default_generation_settings": { "n_ctx": 512 }, "model_path": repo.path("b.gguf") });
    repo.refuses_to(&server.eval("a.gguf"), &["is not serving a.gguf", "other bytes"]);
    // No llama-server has the file mapped, so its word is all that there is.
    assert_eq!(repo.json(&server.eval("b.gguf"))["identity"], "declared");
}

#[test]
fn protocols_that_differ_are_not_duelled() {
    let (repo, server) = with_sums(8);
    repo.ok(&server.eval("a"));
    repo.ok(&format!("{} --parallel 4", server.eval("b")));
    repo.refuses_to("duel a b", &["different protocols", "parallel is 1 and 4"]);
    repo.ok(&format!("{} --samples 2", server.eval("base")));
    repo.refuses_to("duel a base", &["sampling is"]);
    repo.refuses_to(&format!("{} --top-k 5", server.eval("a")), &["temperature above 0"]);
}

#[test]
fn samples_of_one_task_are_one_cluster_and_every_draw_counts() {
    let (repo, server) = with_sums(20);
    let draw = |build: &str, solved: usize, more: &str| {
        server.solves(move |task| task < solved);
        repo.json(&format!("{} --samples 4 {more}", server.eval(build)))
    };
    let score = draw("a", 15, "");
    assert_eq!(json!([score["draw"], score["samples"], score["passed"]]), json!([true, 80, 15]));
    let requests = std::mem::take(&mut *server.seen.lock().unwrap());
    let seeds: std::collections::BTreeSet<_> = requests.iter().map(|(_, request)| request["seed"].as_u64()).collect();
    let first = &requests[0].1;
    assert_eq!(json!([seeds.len(), first["temperature"], first["top_p"], first["top_k"]]), json!([80, 1.0, 0.95, 20]));

    // Twenty samples to none would be decisive, but they are five tasks.
    draw("b", 10, "");
    let duel = repo.json("duel a b");
    assert_eq!(json!([duel["verdict"], duel["columns"][0]["p"]]), json!(["inconclusive", 0.0625]));
    // One lucky run of a is pooled with its others, and each of them makes the test stricter.
    draw("a", 10, "--rerun");
    assert_eq!(draw("a", 17, "--rerun")["runs"], 3);
    let duel = repo.json("duel a b");
    assert_eq!(json!([duel["verdict"], duel["columns"][0]["a"]]), json!(["inconclusive", 14]));
}

#[test]
fn a_duel_points_out_what_could_mislead() {
    let (repo, server) = with_sums(200);
    server.solves(|task| task >= 12);
    repo.ok(&server.eval("a"));
    server.answers(|request| match task_of(request) {
        ..12 => reply("", "stop"),
        task => reply(&(task + 1).to_string(), "stop"),
    });
    repo.ok(&server.eval("b"));
    repo.ok("duel a b")
        .is(0, &["inconclusive", "saturated", "empty column disagrees", "a is unverified: it has no PPL"]);
    let duel = repo.json("duel a b --margin 2");
    assert_eq!(
        json!([duel["verdict"], duel["columns"][1]["name"], duel["columns"][1]["only_b"]]),
        json!(["equivalent", "empty", 12])
    );
    // Holm doubles the smaller of two p-values, which here is 2 / 2^12.
    assert!((duel["columns"][1]["p_adjusted"].as_f64().unwrap() - 1.0 / 1024.0).abs() < 1e-12);
}

#[test]
fn a_choice_is_the_likeliest_letter_however_the_file_was_saved() {
    let (repo, server) = (Sandbox::with(&[("a", &Tiny::new())]), Server::start());
    let id = |file: &str| {
        repo.write("../tasks", file);
        repo.json("battery add choice ../tasks -o quiz")["id"].clone()
    };
    let clean = id("question,A,B,answer\nOne?,x,y,B\nTwo?,x,y,A\n");
    assert_eq!(id("\u{feff}My quiz;;;\r\n\r\nQuestion;a;b;ANSWER\r\nOne?;x;y;b\r\n;;;\r\nTwo?;x;y;x\r\n"), clean);
    let line = |question, answer| json!({ "question": question, "choices": ["x", "y"], "answer": answer });
    assert_eq!(id(&format!("{}\n{}", line("One?", 1), line("Two?", 0))), clean);
    repo.write("../tasks", format!("{}\n{}", line("One?", 1), line("Two?", 1)));
    repo.refuses_to("battery add choice ../tasks -o other", &["from 0 or from 1"]);

    let likeliest = [("The", -0.1), (" B", -2.0), ("C", -1.0), ("A", -3.0)]
        .map(|(token, value)| json!({ "token": token, "logprob": value }));
    let choice =
        json!({ "text": "The", "finish_reason": "length", "logprobs": { "content": [{ "top_logprobs": likeliest }] } });
    server.answers(move |_| (200, json!({ "choices": [choice] })));
    let score = repo.json(&format!("eval a --battery quiz --server {}", server.url));
    assert_eq!(json!([score["outcomes"], score["truncated"]]), json!([[true, false], 0]));
}

#[test]
fn gpqa_shuffles_its_options_and_keeps_the_right_one() {
    let (repo, server) = (Sandbox::with(&[("a", &Tiny::new())]), Server::start());
    let rows: String = (0..40).map(|task| format!("Q{task},right,w1,w2,w3\n")).collect();
    repo.write(
        "../gpqa.csv",
        format!("Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3\n{rows}"),
    );
    repo.ok("battery add gpqa ../gpqa.csv -o gpqa");
    let letter =
        |request: &Value| request["prompt"].as_str().unwrap().split(") right").next().unwrap().chars().last().unwrap();
    server.answers(move |request| {
        let likeliest = json!({ "top_logprobs": [{ letter(request).to_string(): -1.0 }] });
        (200, json!({ "choices": [{ "text": "x", "finish_reason": "length", "logprobs": likeliest }] }))
    });
    assert_eq!(repo.json(&format!("eval a --battery gpqa --server {}", server.url))["passed"], 40);
    let letters: std::collections::BTreeSet<_> =
        server.seen.lock().unwrap().iter().map(|(_, request)| letter(request)).collect();
    assert_eq!(String::from_iter(letters), "ABCD");
}

#[test]
fn generated_code_is_not_run_without_a_sandbox() {
    let (mut repo, server) = (Sandbox::with(&[("a", &Tiny::new())]), Server::start());
    repo.write(
        "../tasks",
        json!({ "task_id": "t", "prompt": "def f():\n", "entry_point": "f", "test": "def check(f): f()" }).to_string(),
    );
    repo.ok("battery add humaneval ../tasks -o code");
    repo.environment.insert("SCRUPLE_BWRAP", "false".into());
    repo.refuses(|repo| repo.run(&format!("eval a --battery code --server {}", server.url)), 4, &["no sandbox"]);
    assert_eq!(server.asked(), 0);
}

#[test]
fn one_lucky_sample_does_not_beat_many() {
    let (repo, server) = with_sums(30);
    server.solves(|_| true);
    repo.ok(&format!("{} --samples 1", server.eval("a")));
    // b slips once in fifteen on half of the tasks, which one sample of an equal build would mostly miss.
    let mut asked = std::collections::HashSet::new();
    server.answers(move |request| {
        let task = task_of(request);
        reply(&(task + usize::from(task >= 15 || !asked.insert(task))).to_string(), "stop")
    });
    repo.ok(&format!("{} --samples 15", server.eval("b")));
    let duel = repo.json("duel a b");
    assert_eq!(json!([duel["verdict"], duel["columns"][0]["only_a"]]), json!(["inconclusive", 15]));
}
