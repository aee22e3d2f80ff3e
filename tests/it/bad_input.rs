//! Bad input names its cause and the next step, and changes nothing.

use crate::formats::with_header;
use crate::sandbox::Sandbox;
use crate::tiny::Tiny;

#[test]
fn broken_weight_files_are_refused() {
    let repo = Sandbox::with(&[("good", &Tiny::new())]);
    repo.ok("convert good -o good.gguf");
    let (safetensors, gguf) = (repo.read("good/model.safetensors"), repo.read("good.gguf"));
    let entry = |name: &str, start: u32| {
        format!(r#""{name}":{{"dtype":"U8","shape":[4],"data_offsets":[{start},{}]}}"#, start + 4)
    };
    let pair = |second: &str, start| with_header(&format!("{{{},{}}}", entry("a", 0), entry(second, start)), &[0; 8]);
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n";
    let cases: [(&str, Vec<u8>, &str); 7] = [
        ("model.safetensors", safetensors[..safetensors.len() - 1].into(), "truncated"),
        ("model.gguf", gguf[..gguf.len() / 2].into(), "truncated"),
        ("model.safetensors", pointer.into(), "git lfs pull"),
        ("model.safetensors", Vec::new(), "empty"),
        ("model.safetensors", b"<!DOCTYPE html><title>404</title>".into(), "header"),
        ("model.safetensors", pair("a", 4), "twice"),
        ("model.safetensors", pair("b", 2), "overlap"),
    ];
    Tiny::new().tuned(1).write(&repo.path("fine"));
    for (index, (name, bytes, cause)) in cases.into_iter().enumerate() {
        let path = format!("bad{index}/{name}");
        repo.write(&path, bytes);
        repo.refuses_to(&format!("commit -m Add fine bad{index}"), &[&path, cause]);
        repo.refuses_to(&format!("import {path} -o elsewhere"), &[cause]);
    }
}

#[test]
fn unknown_references_are_refused() {
    let repo = Sandbox::with(&[("models/base", &Tiny::new())]);
    repo.refuses_to("show models/bsae", &["unknown reference", "did you mean models/base"]);
    repo.refuses_to("show nobranch:models/base", &["nobranch is not a commit"]);
    repo.refuses_to("show HEAD~:models/base", &["not tracked in HEAD~"]);
    repo.refuses_to("trace 0123abcd", &["unknown reference"]);
    repo.refuses_to("import hf://only-a-name -o x", &["hf://ORG/NAME"]);
    repo.refuses_to("add nothing", &["nothing"]);
    repo.refuses_to("gate --base nowhere", &["nowhere"]);
    let id = repo.id("models/base");
    assert_eq!(
        [repo.id(&id[..6]), repo.id("HEAD:models/base"), repo.id("models/base/"), repo.id("models/base.meta.json")],
        [&*id; 4]
    );
    assert_eq!(repo.json("-C models show base")["id"], id);
    assert_eq!(repo.run("show nothing --json").json()["exit"], 2);
}

#[test]
fn paths_that_cannot_be_artifacts_are_refused() {
    let repo = Sandbox::with(&[("models/base", &Tiny::new())]);
    repo.write("../outside", "x");
    repo.write("results", "x");
    repo.write("results.meta.json", r#"{"n_tasks": 164}"#);
    repo.refuses_to("add ../outside", &["outside the repository", "import"]);
    repo.refuses_to("add .", &["cannot be an artifact"]);
    repo.refuses_to("add models", &["overlaps"]);
    repo.refuses_to("add models/base/config.json", &["overlaps"]);
    repo.refuses_to("add results", &["not one of scruple's records"]);
    repo.write("mine.gguf", "not saved anywhere");
    repo.refuses_to("convert models/base -o mine.gguf", &["overwrite", "mine.gguf"]);
    repo.refuses_to("convert models/base -o .git/x.gguf", &["cannot be an artifact"]);
    assert_eq!(repo.states(), "models/base:clean");
}

#[test]
fn a_missing_identity_is_found_before_any_work() {
    let repo = Sandbox::with(&[("model", &Tiny::new())]);
    repo.write("../.gitconfig", "[user]\nuseConfigOnly = true\n");
    repo.write("new", "x");
    for command in ["commit -m Add new", "import new -o other", "convert model -o x.gguf", "verify model"] {
        repo.refuses(|repo| repo.run(command), 4, &["user.name"]);
    }
    repo.ok("convert model -o x.gguf --no-commit");
}

#[test]
fn a_folder_outside_any_repository_points_to_init() {
    Sandbox::bare().refuses_to("status", &["scruple init"]);
}

#[test]
fn an_untracked_input_is_imported_only_if_the_command_is_valid() {
    let repo = Sandbox::new();
    Tiny::new().write(&repo.path("loose"));
    Tiny::new().edited(|model| model.config["model_type"] = "mamba".into()).write(&repo.path("strange"));
    repo.refuses_to("convert strange -o x.gguf", &["mamba"]);
    repo.ok("convert loose -o x.gguf");
    assert_eq!(repo.states(), "loose:clean x.gguf:clean");
}

#[test]
fn control_characters_in_names_do_not_reach_the_terminal() {
    let repo = Sandbox::new();
    let file = |byte| with_header(r#"{"\u001b[2Jw":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#, &[byte]);
    repo.write("a.safetensors", file(1));
    repo.write("b.safetensors", file(2));
    assert!(!repo.ok("diff a.safetensors b.safetensors").is(0, &["[2Jw"]).stdout.contains('\u{1b}'));
}
