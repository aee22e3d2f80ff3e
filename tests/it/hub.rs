//! Downloads, from a small stand-in for the Hub on the loopback interface.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::json;
use sha2::Digest;

use crate::sandbox::{Sandbox, tree};
use crate::tiny::Tiny;

const COMMIT: &str = "0123456789012345678901234567890123456789";

#[derive(Clone, Copy, PartialEq)]
enum Manner {
    Honest,
    /// Hangs up halfway through any download that starts from the beginning.
    Flaky,
    Corrupting,
}

/// Serves `files` as any repository of `org`, and returns the requests that it has seen.
fn serve(repo: &mut Sandbox, files: BTreeMap<String, Vec<u8>>, manner: Manner) -> Arc<Mutex<Vec<String>>> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    repo.environment.remove("HF_HUB_OFFLINE");
    repo.environment.insert("HF_ENDPOINT", format!("http://{}", listener.local_addr().unwrap()));
    let entry = |(path, bytes): (&String, &Vec<u8>)| {
        let blob = sha1::Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize();
        let lfs = (!path.ends_with(".json")).then(|| json!({ "oid": hex::encode(sha2::Sha256::digest(bytes)) }));
        json!({ "type": "file", "path": path, "size": bytes.len(), "oid": hex::encode(blob), "lfs": lfs })
    };
    let listing: Vec<_> = files.iter().map(entry).collect();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let url = head[0].split(' ').nth(1).unwrap();
            let from = head
                .iter()
                .find_map(|line| line.strip_prefix("range: bytes=")?.trim_end_matches('-').parse::<usize>().ok());
            let file = url.split_once(&format!("/resolve/{COMMIT}/")).and_then(|(_, path)| files.get(path));
            let (status, extra, mut body) = match file {
                _ if url.contains("/nobody/") => (404, "", Vec::new()),
                Some(bytes) => (if from.is_some() { 206 } else { 200 }, "", bytes[from.unwrap_or(0)..].to_vec()),
                None if url.contains("/revision/") => (200, "", json!({ "sha": COMMIT }).to_string().into()),
                None if url.contains("cursor=2") => (200, "", json!(listing[1..]).to_string().into()),
                None => (200, "Link: </tree?cursor=2>; rel=\"next\"\r\n", json!(listing[..1]).to_string().into()),
            };
            let length = body.len();
            match manner {
                Manner::Flaky if file.is_some() && from.is_none() => body.truncate(length / 2),
                Manner::Corrupting if file.is_some() => body[0] ^= 1,
                _ => {}
            }
            log.lock().unwrap().push(head.join("\n"));
            let _ =
                write!(stream, "HTTP/1.1 {status} X\r\nContent-Length: {length}\r\nConnection: close\r\n{extra}\r\n")
                    .and_then(|()| stream.write_all(&body));
        }
    });
    seen
}

fn model_files(repo: &Sandbox) -> BTreeMap<String, Vec<u8>> {
    Tiny::new().write(&repo.path("../original"));
    tree(&repo.path("../original"))
}

#[test]
fn only_what_the_model_needs_is_downloaded_and_only_once() {
    let mut repo = Sandbox::new();
    let wanted = model_files(&repo);
    let copies = ["onnx/model.onnx", "onnx/config.json", "pytorch_model.bin", "tf_model.h5"]
        .map(|path| (path.to_owned(), vec![1]));
    let seen = serve(&mut repo, wanted.clone().into_iter().chain(copies).collect(), Manner::Flaky);
    repo.environment.insert("HF_TOKEN", "secret-token".into());
    repo.ok("import hf://org/name -o model");
    assert!(tree(&repo.path("model")) == wanted);
    assert_eq!(repo.json("show model")["parameters"]["source"], format!("hf://org/name@{COMMIT}"));
    assert!(
        seen.lock()
            .unwrap()
            .drain(..)
            .all(|request| request.contains("Bearer secret-token") && !request.contains("onnx"))
    );
    assert!(!repo.git("log -p").contains("secret-token"));

    repo.merge("{merge_method: linear, models: [{model: org/name, parameters: {weight: 1}}]}", "-o merged").is(0, &[]);
    assert_eq!(repo.json("show merged")["inputs"][0]["name"], "model");
    assert!(seen.lock().unwrap().iter().all(|request| !request.contains("/resolve/")));
    repo.environment.insert("HF_HUB_OFFLINE", "1".into());
    repo.ok("import hf://org/name/config.json -o config");
    repo.refuses(|repo| repo.run("import hf://org/other -o other"), 4, &["HF_HUB_OFFLINE"]);
}

#[test]
fn wrong_bytes_and_wrong_names_are_refused() {
    let mut repo = Sandbox::new();
    let files = model_files(&repo);
    serve(&mut repo, files, Manner::Corrupting);
    repo.refuses(|repo| repo.run("import hf://org/name -o model"), 4, &["does not match the hash"]);
    repo.refuses_to("import hf://nobody/name -o model", &["404", "HF_TOKEN"]);
    repo.refuses_to("import hf://org/name/confg.json -o model", &["did you mean `config.json`"]);

    serve(&mut repo, [("../../escaped".to_owned(), vec![1])].into(), Manner::Honest);
    repo.refuses(|repo| repo.run("import hf://org/name -o model"), 4, &["../../escaped"]);
}

#[test]
fn the_tour_runs_to_its_end_even_without_a_git_identity() {
    let mut repo = Sandbox::bare();
    let files = model_files(&repo);
    serve(&mut repo, files, Manner::Honest);
    repo.write("../.gitconfig", "[user]\nuseConfigOnly = true\n");
    let tour = repo.json("tour here");
    let last = |start: &str| {
        tour["steps"]
            .as_array()
            .unwrap()
            .iter()
            .rfind(|step| step["command"].as_str().unwrap().starts_with(start))
            .unwrap()
    };
    assert_eq!(last("scruple trace")["result"]["records"][0]["id"], last("scruple duel")["result"]["id"]);
    assert_eq!(last("scruple fsck")["exit"], 0);
    repo.refuses_to("tour here", &["not empty"]);
}
