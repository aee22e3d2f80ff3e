//! Scores, duels, the ledger, traces and the gate.

use serde_json::{Value, json};

use crate::sandbox::Sandbox;
use crate::tiny::{EMBEDDING, Tiny, WIDTH, Weight};

/// A model that predicts a space and then `letter`, whatever came before. Its layers do nothing.
fn parrot(letter: u8) -> Tiny {
    Tiny::with_layers(1).edited(|model| {
        model.config["tie_word_embeddings"] = false.into();
        model.weights.values_mut().filter(|weight| weight.shape.len() == 2).for_each(|weight| weight.values.fill(0.0));
        model.values("model.norm.weight").fill(1.0);
        let (space, letter) = (1 + usize::from(b' '), 1 + usize::from(letter));
        let mut head: Weight = model.weights[EMBEDDING].clone();
        (head.values[space * WIDTH], head.values[letter * WIDTH + 1]) = (1.0, 1.0);
        model.weights.insert("lm_head.weight".into(), head);
        model
            .values(EMBEDDING)
            .chunks_mut(WIDTH)
            .enumerate()
            .for_each(|(token, row)| row[usize::from(token == space)] = 1.0);
    })
}

/// `model` answers x, and of the tasks 13 want x, 4 want y, 4 want z and 9 want w.
fn scored_parrot() -> Sandbox {
    let repo = Sandbox::with(&[("model", &parrot(b'x'))]);
    let answers = "x".repeat(13) + "yyyyzzzz" + &"w".repeat(9);
    repo.write(
        "../tasks.jsonl",
        answers.chars().map(|answer| format!("{{\"text\": \"say {answer}\"}}\n")).collect::<String>(),
    );
    repo.ok("battery add lambada ../tasks.jsonl -o tasks");
    repo.ok("verify model");
    repo.ok("eval model --battery tasks");
    repo.git("switch -qc change");
    repo
}

fn replace(repo: &Sandbox, letter: u8, steps: &[&str]) {
    parrot(letter).write(&repo.path("model"));
    repo.ok("commit -m Replace");
    steps.iter().for_each(|step| _ = repo.ok(step));
}

const BOTH: [&str; 2] = ["verify model", "eval model --battery tasks"];

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn text_scores_match_their_closed_forms() {
    let repo = Sandbox::with(&[("x", &parrot(b'x')), ("y", &parrot(b'y'))]);
    repo.write("../text", " x".repeat(40));
    repo.ok("battery add text ../text -o text");
    let score = repo.json("eval y --battery text --against x --context 18");
    // One logit is the root of the width and 259 are zero. Half the scored tokens follow a space.
    let high = (WIDTH as f64).sqrt();
    let total = high.exp() + 259.0;
    assert!((number(&score["ppl"]) / (total.ln() - high / 2.0).exp() - 1.0).abs() < 1e-3, "{score}");
    assert!((number(&score["kld"]) / (high * (high.exp() - 1.0) / total / 2.0) - 1.0).abs() < 1e-3, "{score}");
    assert_eq!(
        (&score["chunks"], &repo.json("eval x --battery text --context 18 --chunks 2")["kld"]),
        (&json!(4), &Value::Null)
    );
    repo.refuses_to("eval x --battery text", &["shorter than one chunk"]);
}

#[test]
fn builds_of_one_checkpoint_share_a_reference() {
    let repo = Sandbox::with(&[("model", &Tiny::new())]);
    repo.ok("battery add text -o text");
    repo.ok("convert model -o exact.gguf");
    repo.ok("quantize exact.gguf --type Q8_0 -o q8.gguf");
    repo.ok("quantize model --type Q4_0 -o q4.gguf");
    let [q4, q8, exact] =
        ["q4", "q8", "exact"].map(|name| repo.json(&format!("eval {name}.gguf --battery text --chunks 2")));
    assert!(
        number(&exact["kld"]).abs() < 1e-6 && (1e-5..number(&q4["kld"]) / 10.0).contains(&number(&q8["kld"])),
        "{exact} {q8} {q4}"
    );
    assert_eq!((&q4["protocol"], &q4["reference"]), (&q8["protocol"], &json!("model")));
    let standings = &repo.json("ledger")["protocols"][0]["standings"];
    assert_eq!([0, 1, 2].map(|rank| standings[rank]["name"].clone()), ["exact.gguf", "q8.gguf", "q4.gguf"]);
    repo.refuses_to("duel q4.gguf q8.gguf", &["only tasks can decide"]);
    assert_eq!(repo.json("eval q4.gguf --battery text --chunks 2")["reused"], true);
    assert_eq!(repo.json("eval q4.gguf --battery text --chunks 2 --rerun --threads 1")["id"], q4["id"]);
}

#[test]
fn a_battery_is_the_same_however_it_was_saved() {
    let repo = Sandbox::new();
    let id = |kind: &str, bytes: &[u8]| {
        repo.write("../file", bytes);
        repo.json(&format!("battery add {kind} ../file -o battery"))["id"].clone()
    };
    let utf16: Vec<u8> = "\u{feff}one é\r\ntwo".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let clean = id("text", "one é\ntwo\n".as_bytes());
    assert_eq!([id("text", "\u{feff}one é\r\ntwo\r\n".as_bytes()), id("TEXT", &utf16)], [clean.clone(), clean]);
    let clean = id("lambada", b"{\"text\": \"a b\"}\n{\"text\": \"c d\"}\n");
    assert_eq!(id("lambada", b"\xef\xbb\xbf\r\n{\"id\":1,\"Text\":\"a b \"}\r\n\r\n{\"text\":\"c d\"}"), clean);
    assert_eq!(id("lambada", b"[{\"text\": \"a b\"},\n {\"text\": \"c d\"}]"), clean);

    for (bytes, cause) in [
        (&b"{\"text\": \"a b\"}\n\n{\"prompt\": \"c\"}"[..], "line 3"),
        (b"title\n", "line 1"),
        (b"caf\xe9", "UTF-8"),
        (b"", "empty"),
    ] {
        repo.write("../file", bytes);
        repo.refuses_to("battery add lambada ../file -o other", &[cause]);
    }
}

#[test]
fn a_duel_is_an_exact_mcnemar_test_on_paired_tasks() {
    let repo = scored_parrot();
    replace(&repo, b'y', &[]);
    repo.refuses_to("duel main:model model", &["model has no task score"]);
    repo.ok("eval model --battery tasks --limit 20");
    repo.refuses_to("duel main:model model", &["different protocols", "items is 30 and 20"]);
    let score = repo.json("eval model --battery tasks");
    assert_eq!(
        (&score["n"], &score["passed"], &score["empty"], &score["outcomes"][13]),
        (&json!(30), &json!(4), &json!(0), &json!(true))
    );

    let duel = repo.json("duel main:model model");
    let pass = &duel["columns"][0];
    assert_eq!((&duel["verdict"], &pass["only_a"], &pass["only_b"]), (&json!("a_better"), &json!(13), &json!(4)));
    assert!((number(&pass["p"]) - 0.049_041_748_05).abs() < 1e-10);
    assert_eq!(repo.json("duel model main:model")["verdict"], "b_better");

    replace(&repo, b'z', &BOTH);
    let earlier = score["build"].as_str().unwrap();
    let verdicts = ["", "--margin 10", "--margin 30"]
        .map(|margin| repo.json(&format!("duel {earlier} model {margin}"))["verdict"].clone());
    assert_eq!(verdicts, ["inconclusive", "inconclusive", "equivalent"]);
}

#[test]
fn the_gate_blocks_what_is_unverified_unscored_or_worse() {
    let repo = scored_parrot();
    repo.ok("gate --base main").is(0, &["no artifact changed"]);
    replace(&repo, b'y', &[]);
    repo.run("gate --base main").is(1, &["not been verified", "no score under protocol"]);
    BOTH.iter().for_each(|step| _ = repo.ok(step));
    repo.run("gate --base main").is(1, &["significantly worse", "13 -> 4 of 30"]);
    replace(&repo, b'w', &BOTH);
    repo.ok("gate --base main").is(0, &["13 -> 9 of 30", "could go unnoticed"]);
}

#[test]
fn verdicts_need_only_records() {
    let repo = scored_parrot();
    replace(&repo, b'y', &BOTH);
    let (old, new) = (repo.id("main:model"), repo.id("model"));
    let duel = repo.json("duel main:model model")["id"].as_str().unwrap().to_owned();
    repo.git("branch base main");
    repo.git("switch -q main");
    repo.git("merge -q --squash change");
    repo.git("commit -qm Squashed");
    repo.git(&format!("clone -q --depth 1 --no-single-branch file://{} ../shallow", repo.root.display()));

    let trace = repo.json(&format!("-C ../shallow trace {duel}"));
    let of = |operation: &str| -> Vec<_> {
        trace["records"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|record| record["operation"] == operation)
            .map(|record| record["id"].as_str().unwrap())
            .collect()
    };
    assert!(
        of("import").contains(&&*old)
            && of("import").contains(&&*new)
            && of("eval").len() == 2
            && of("battery").len() == 1,
        "{trace}"
    );
    assert_eq!(repo.json(&format!("-C ../shallow duel {old} model"))["id"], duel);
    assert_eq!(repo.json("-C ../shallow ledger")["protocols"][0]["standings"][0]["id"], old);
    repo.run("-C ../shallow gate --base origin/base").is(1, &["significantly worse"]);
    assert!(!repo.path("../shallow/.git/scruple/packs").exists());
}

#[test]
fn greedy_runs_that_disagree_are_a_conflict() {
    use scruple::record::{Measure, Product, Record, Statement};
    let repo = scored_parrot();
    replace(&repo, b'w', &BOTH);
    let file = |id: &str| format!(".scruple/records/{}/{id}.json", &id[..2]);
    let score = repo.json("eval model --battery tasks");
    let mut other = Statement::clone(&Record::parse(repo.read(&file(score["id"].as_str().unwrap())), "").unwrap());
    let Product::Score(scruple::record::Score { measure: Measure::Tasks(tasks), .. }) = &mut other.result else {
        panic!("not a task score")
    };
    tasks.outcomes.0.fill(true);
    let other = Record::new(other);
    repo.write(&file(&other.id().to_string()), other.bytes());
    repo.git("add .");
    repo.git("commit -qm Another");
    repo.refuses_to("duel main:model model", &["disagree"]);
    repo.run("gate --base main").is(1, &["should agree"]);
}

#[test]
fn asking_again_does_not_undo_the_price_of_peeking() {
    let repo = scored_parrot();
    replace(&repo, b'y', &[]);
    // 13 to 4 is just significant at 0.05, and so is not at the 0.04 that the looks leave.
    let first = repo.json("duel main:model model --run tasks");
    assert_eq!(json!([first["verdict"], first["sequential"]]), json!(["inconclusive", true]));
    assert_eq!(repo.json("duel main:model model")["id"], first["id"]);
}

#[test]
fn gate_run_scores_what_is_missing_and_exposes_a_forged_record() {
    use scruple::record::{Measure, Product, Record, Score, Statement};
    let repo = scored_parrot();
    replace(&repo, b'y', &BOTH);
    let file = |id: &str| format!(".scruple/records/{}/{id}.json", &id[..2]);
    let honest = file(repo.json("eval model --battery tasks")["id"].as_str().unwrap());
    let mut forged = Statement::clone(&Record::parse(repo.read(&honest), "").unwrap());
    let Product::Score(Score { measure: Measure::Tasks(tasks), .. }) = &mut forged.result else {
        panic!("not a task score")
    };
    tasks.outcomes.0.fill(true);
    let forged = Record::new(forged);
    repo.git("reset -q --hard HEAD~");
    repo.write(&file(&forged.id().to_string()), forged.bytes());
    repo.git("add .");
    repo.git("commit -qm Forge");
    repo.ok("gate --base main");
    repo.run("gate --base main --run").is(1, &["significantly worse", "13 -> 4 of 30"]);
}

#[test]
fn bisect_scores_only_what_its_search_needs() {
    let repo = scored_parrot();
    for (version, letter) in b"xxxxqqqq".iter().enumerate() {
        parrot(*letter).edited(|model| model.config["version"] = version.into()).write(&repo.path("model"));
        repo.ok("commit -m Replace");
    }
    let found = repo.json("bisect model --run tasks");
    let scored = found["versions"].as_array().unwrap().iter().filter(|version| !version["column"].is_null()).count();
    assert!(found["first_worse"] == found["versions"][4]["name"] && scored <= 4, "{found}");
}
