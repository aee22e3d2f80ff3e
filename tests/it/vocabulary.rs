//! Merging models whose tokenizers differ.

use serde_json::json;

use crate::sandbox::Sandbox;
use crate::tiny::{EMBEDDING, Tiny, VOCABULARY, assert_close};

fn average(rest: &str) -> String {
    format!("merge_method: linear\nmodels: [{{model: a}}, {{model: b}}]\nparameters: {{weight: 1}}\n{rest}")
}

fn mean(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| (a + b) / 2.0).collect()
}

fn two() -> (Tiny, Tiny, Sandbox) {
    let a = Tiny::new()
        .with_rows(VOCABULARY + 2, &["<both>", "<a>"])
        .edited(|model| model.config["eos_token_id"] = json!([0, VOCABULARY]));
    let b = Tiny::new().tuned(1).with_rows(VOCABULARY + 2, &["<b>", "<both>"]);
    let repo = Sandbox::with(&[("a", &a), ("b", &b)]);
    (a, b, repo)
}

#[test]
fn reordered_tokens_are_refused_and_a_union_lines_them_up() {
    let (a, b, repo) = two();
    repo.refuses_recipe(&average(""), &["token 260 is \"<both>\" in one and \"<b>\" in the other", "union"]);
    repo.merge(&average("tokenizer_source: union"), "-o out").is(0, &[": PASS"]);
    let (a, b, merged) = (&a.weights[EMBEDDING], &b.weights[EMBEDDING], &repo.weights("out")[EMBEDDING]);
    let expected = [&mean(a.row(259), b.row(259)), &mean(a.row(260), b.row(261)), a.row(261), b.row(260)].concat();
    assert_close(&merged.values[259 * 32..], &expected, 1e-6);
    let added = &repo.read_json("out/tokenizer.json")["added_tokens"][3];
    assert_eq!((&added["id"], &added["content"], &added["special"]), (&json!(262), &json!("<b>"), &json!(true)));
    assert_eq!(repo.read_json("out/config.json")["vocab_size"], 263);
}

#[test]
fn token_rules_choose_rows_and_padding_holds_their_mean() {
    let (a, b, repo) = two();
    let tokens = "{<both>: {source: b, force: true}, <a>: {source: {kind: zero}}, <new>: {source: {kind: model_token, model: a, token_id: 5}}}";
    repo.merge(&average(&format!("tokenizer: {{source: base, pad_to_multiple_of: 8, tokens: {tokens}}}")), "-o out")
        .is(0, &[": PASS"]);
    let (a, b, merged) = (&a.weights[EMBEDDING], &b.weights[EMBEDDING], &repo.weights("out")[EMBEDDING]);
    let padding: Vec<f32> =
        (0..32).map(|column| (0..263).map(|row| merged.row(row)[column]).sum::<f32>() / 263.0).collect();
    assert_close(
        &merged.values[260 * 32..],
        &[b.row(261), &mean(a.row(261), &[0.0; 32]), a.row(5), &padding].concat(),
        1e-6,
    );
    repo.refuses_recipe(&average("tokenizer: {tokens: {<x>: {source: a}}}"), &["\"<x>\" from a"]);
}

#[test]
fn generation_settings_follow_their_tokens() {
    let (.., repo) = two();
    repo.merge(&average("tokenizer_source: b\nchat_template: chatml"), "-o out").is(0, &[": PASS"]);
    assert_eq!(repo.read_json("out/generation_config.json")["eos_token_id"], json!([0, VOCABULARY + 1]));
    assert!(repo.read_json("out/tokenizer_config.json")["chat_template"].as_str().unwrap().contains("<|im_start|>"));
}

#[test]
fn padding_is_kept_without_a_rule_and_its_loss_is_reported_with_one() {
    let padded = Tiny::new().with_rows(320, &[]);
    let repo = Sandbox::with(&[("a", &padded), ("b", &padded.tuned(1)), ("plain", &Tiny::new())]);
    let rows = || (repo.weights("out")[EMBEDDING].shape[0], repo.read_json("out/config.json")["vocab_size"].clone());
    repo.merge(&average(""), "-o out").is(0, &[]);
    assert_eq!(rows(), (320, json!(320)));
    repo.merge(&average("tokenizer_source: base"), "-o out").is(0, &["from 320 rows to 260", "pad_to_multiple_of: 64"]);
    assert_eq!(rows(), (260, json!(260)));
    repo.merge(&average("").replace("model: b", "model: plain"), "-o out --unsafe-truncate-embeddings")
        .is(0, &[": PASS"]);
    assert_eq!(rows(), (260, json!(260)));
}

#[test]
fn auto_takes_the_commonest_chat_template() {
    let repo = Sandbox::family();
    for (model, template) in [("base", "{{ rare }}"), ("a", "{{ common }}"), ("b", "{{ common }}")] {
        repo.write(&format!("{model}/chat_template.jinja"), template);
    }
    repo.ok("commit -m Templates");
    repo.merge(&average("base_model: base\nchat_template: auto"), "-o out").is(0, &[]);
    assert_eq!(repo.read("out/chat_template.jinja"), b"{{ common }}");
}

#[test]
fn no_setting_is_left_pointing_past_the_embedding() {
    let padded = Tiny::new().with_rows(320, &["<late>"]).edited(|model| model.config["pad_token_id"] = 300.into());
    let broken = Tiny::new().edited(|model| model.config["pad_token_id"] = 300.into());
    let repo = Sandbox::with(&[("a", &padded), ("b", &Tiny::new().tuned(1)), ("broken", &broken)]);
    repo.run("verify broken").is(3, &["pad_token_id is 300"]);
    for (rule, option, added) in [("tokenizer_source: base", "", 2), ("", "--unsafe-truncate-embeddings", 1)] {
        repo.merge(&average(rule), &format!("-o out {option}")).is(0, &[": PASS"]);
        assert_eq!(repo.read_json("out/config.json")["pad_token_id"], json!(null));
        assert_eq!(repo.read_json("out/tokenizer.json")["added_tokens"].as_array().unwrap().len(), added);
    }
}

#[test]
fn older_tokenizer_files_are_compared_and_extended_too() {
    let (_, b, repo) = two();
    std::fs::remove_file(repo.path("b/tokenizer.json")).unwrap();
    repo.write("b/vocab.json", b.tokenizer["model"]["vocab"].to_string());
    repo.write("b/merges.txt", "#version: 0.2\nĠ t\nh e\nĠt he\n");
    repo.write("b/added_tokens.json", r#"{"<b>": 260, "<both>": 261}"#);
    repo.ok("commit -m Older");
    repo.ok("verify b");
    repo.refuses_recipe(&average(""), &["token 260"]);
    repo.merge(&average("base_model: b\ntokenizer_source: union"), "-o out").is(0, &[": PASS"]);
    assert_eq!(repo.read_json("out/tokenizer.json")["added_tokens"][2]["content"], "<a>");

    repo.write("words/tokenizer.json", repo.read("a/tokenizer.json"));
    repo.merge(&average("tokenizer_source: words"), "-o out").is(0, &[": PASS"]);
}
