//! Sharing through a folder, and moving in from git-lfs and DVC. The oracle tests add real S3.

use std::fs;

use serde_json::json;
use sha2::Digest;

use crate::sandbox::{Sandbox, tree};
use crate::tiny::Tiny;

fn shared() -> Sandbox {
    let repo = Sandbox::family();
    repo.ok("remote add origin ../remote");
    repo
}

fn bytes(repo: &Sandbox, command: &str) -> u64 {
    repo.json(command)["bytes"].as_u64().unwrap()
}

fn remote_packs(repo: &Sandbox) -> Vec<String> {
    tree(&repo.path("../remote/packs")).into_keys().map(|name| format!("../remote/packs/{name}")).collect()
}

#[test]
fn only_what_is_missing_moves() {
    let (base, repo) = (Tiny::with_layers(8).in_bf16(), Sandbox::new());
    repo.ok("remote add origin ../remote");
    let add = |name: &str, model: &Tiny| {
        model.write(&repo.path(name));
        repo.ok(&format!("commit -m Add {name}"));
        bytes(&repo, "push")
    };
    let (first, delta) =
        (add("base", &base), add("tuned", &base.edited(|model| model.values(crate::tiny::UP)[0] = 1.0)));
    add("other", &base.tuned(1).in_bf16());
    assert!(delta < first / 10 && bytes(&repo, "push") == 0, "{delta} of {first}");

    repo.ok("clone . ../copy --no-checkout");
    assert!(bytes(&repo, "-C ../copy pull tuned") <= first + delta);
    assert!(bytes(&repo, "-C ../copy pull base") < first / 10);
    // Any command fetches what it lacks.
    repo.ok("-C ../copy convert other -o other.gguf");
    assert_eq!(bytes(&repo, "-C ../copy pull"), 0);
    repo.ok("-C ../copy checkout");
    ["base", "tuned", "other"]
        .iter()
        .for_each(|name| assert!(tree(&repo.path(name)) == tree(&repo.path("../copy").join(name))));
}

#[test]
fn a_checkout_joins_the_blocks_that_it_fetches_with_those_that_it_had() {
    let base = Tiny::with_layers(8).in_bf16();
    let repo =
        Sandbox::with(&[("base", &base), ("tuned", &base.edited(|model| model.values(crate::tiny::UP)[0] = 1.0))]);
    for step in ["remote add origin ../remote", "push", "clone . ../copy --no-checkout", "-C ../copy pull base"] {
        repo.ok(step);
    }
    repo.ok("-C ../copy checkout tuned");
    assert!(tree(&repo.path("tuned")) == tree(&repo.path("../copy/tuned")));
    assert!(tree(&repo.path("../copy/.git/scruple/tmp")).is_empty());
}

#[test]
fn one_project_cleaning_up_never_harms_another() {
    let (repo, other) = (shared(), Sandbox::with(&[("same", &Tiny::new())]));
    other.ok(&format!("remote add origin {}", repo.path("../remote").display()));
    repo.ok("push");
    assert_eq!(bytes(&other, "push"), 0);
    let before = tree(&repo.path("../remote"));
    for step in ["rm base a b", "commit -m Remove", "forget HEAD~:base HEAD~:a HEAD~:b", "gc --grace-days 0", "push"] {
        repo.ok(step);
    }
    assert!(tree(&repo.path("../remote")) == before);
    other.ok("clone . ../copy");
    assert_eq!(other.weights("../copy/same"), other.weights("same"));
}

#[test]
fn a_push_from_an_incomplete_clone_leaves_the_hole_open() {
    let repo = shared();
    repo.ok("clone . ../copy --no-checkout");
    repo.run("-C ../copy push").is(1, &["a, b", "base", "cannot be pushed"]);
    repo.run("-C ../copy pull a").is(1, &["never pushed"]);
    repo.ok("push");
    repo.ok("-C ../copy push");
    repo.ok("-C ../copy checkout");
    assert_eq!(repo.weights("../copy/a"), repo.weights("a"));
}

#[test]
fn damage_in_a_remote_is_not_admitted_and_a_good_clone_repairs_it() {
    let spoilers: [fn(&mut Vec<u8>); 3] =
        [|pack| pack[40] ^= 1, |pack| pack.truncate(pack.len() / 2), |pack| *pack.last_mut().unwrap() ^= 1];
    for spoil in spoilers {
        let repo = shared();
        repo.ok("push");
        repo.ok("fsck --remote");
        for pack in remote_packs(&repo) {
            let mut bytes = repo.read(&pack);
            spoil(&mut bytes);
            repo.write(&pack, bytes);
        }
        repo.ok("clone . ../copy --no-checkout");
        repo.run("-C ../copy pull").is(1, &["cannot supply", "push --repair"]);
        repo.ok("-C ../copy fsck");
        repo.run("fsck --remote").is(1, &["push --repair"]);
        repo.ok("push --repair");
        repo.ok("-C ../copy checkout");
        assert_eq!(repo.weights("../copy/b"), repo.weights("b"));
        repo.ok("fsck --remote");
    }
}

#[test]
fn two_people_push_at_once_with_opposite_deltas() {
    let (one, other) = (Tiny::new(), Tiny::new().tuned(1));
    let repos = [[("x", &one), ("y", &other)], [("y", &other), ("x", &one)]]
        .map(|models| Sandbox::with(&models[..1]).and(models[1]));
    let remote = repos[0].path("../remote");
    repos.iter().for_each(|repo| _ = repo.ok(&format!("remote add origin {}", remote.display())));
    std::thread::scope(|scope| repos.iter().for_each(|repo| _ = scope.spawn(|| repo.ok("push"))));
    for repo in &repos {
        repo.ok("clone . ../copy");
        assert_eq!(
            [repo.weights("../copy/x"), repo.weights("../copy/y")],
            [one.weights.clone(), other.weights.clone()]
        );
    }
}

#[test]
fn keys_never_enter_git() {
    let repo = Sandbox::new();
    repo.refuses_to("remote add origin s3://key:secret@bucket", &["it is committed"]);
    repo.refuses_to("remote add origin inside", &["outside the work tree"]);
    repo.refuses_to("push", &["scruple remote add"]);
}

#[test]
fn a_push_sends_what_is_committed_and_not_forgotten() {
    let repo = shared();
    let noise = |seed| {
        crate::tiny::noise(seed, "", 20_000, 1.0).iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>()
    };
    repo.ok("push");
    repo.write("secret", noise(1));
    for step in ["commit -m Oops secret", "rm secret", "commit -m Remove", "forget HEAD~:secret"] {
        repo.ok(step);
    }
    repo.git("switch -qc trial");
    repo.write("trial", noise(2));
    repo.ok("add trial");
    repo.ok("push").is(0, &["Sent 0 B", "trial is not committed"]);
    repo.ok("commit -m Try");
    repo.run("fsck --remote").is(1, &["Affected: trial"]);
    repo.git("switch -q main");
    assert!(bytes(&repo, "push") == 0 && (60_000..90_000).contains(&bytes(&repo, "push --all")));
}

#[test]
fn a_good_remote_repairs_the_store() {
    let repo = shared();
    repo.ok("push");
    for pack in repo.packs() {
        let mut bytes = fs::read(&pack).unwrap();
        bytes[40] ^= 1;
        fs::write(pack, bytes).unwrap();
    }
    repo.run("fsck").is(1, &["pull --repair"]);
    repo.ok("pull --repair");
    repo.ok("fsck");
}

fn refuses_damaged_weights(theirs: &Sandbox, import: &str) {
    for cache in [".git/lfs", ".dvc/cache"].into_iter().filter(|cache| theirs.path(cache).exists()) {
        let objects = tree(&theirs.path(cache));
        let largest = objects.values().map(Vec::len).max();
        for (name, bytes) in objects.iter().filter(|(_, bytes)| Some(bytes.len()) == largest) {
            let mut damaged = bytes.clone();
            *damaged.last_mut().unwrap() ^= 1;
            theirs.write(&format!("{cache}/{name}"), damaged);
        }
    }
    let repo = Sandbox::new();
    repo.run(import).is(1, &["does not match its hash"]);
    assert!(!repo.path("model.meta.json").exists());
}

/// A repository of another tool, with four versions of a model that `track` hands to that tool.
fn imports_history(track: impl Fn(&Sandbox, &str, Vec<u8>) -> String, finish: impl Fn(&Sandbox, String)) {
    let (repo, theirs, versions) = (Sandbox::new(), Sandbox::bare(), [0, 1, 2, 3].map(|seed| Tiny::new().tuned(seed)));
    theirs.git("init -q");
    for (number, version) in versions.iter().enumerate() {
        version.write(&theirs.path("../version"));
        let entries: Vec<_> =
            tree(&theirs.path("../version")).into_iter().map(|(name, bytes)| track(&theirs, &name, bytes)).collect();
        finish(&theirs, entries.join(","));
        theirs.git("add -A -- . :!.dvc");
        theirs.git(&format!("commit -qm v{number}"));
    }
    let suffix = if theirs.path("model.dvc").exists() { ".dvc" } else { "" };
    theirs.git(&format!("mv model{suffix} moved{suffix}"));
    theirs.git("commit -qm Rename");
    let import = format!("import {} -o model", theirs.path("moved").display());
    repo.ok(&import);
    repo.ok(&import);
    refuses_damaged_weights(&theirs, &import);
    assert_eq!(repo.git("log --format=%s -- model.meta.json"), "v3\nv2\nv1\nv0\n");
    repo.ok("checkout HEAD~3:model -o ../first");
    assert!(repo.weights("../first") == versions[0].weights && repo.weights("model") == versions[3].weights);
    assert_eq!(repo.json("show model")["inputs"][0]["id"], repo.id("HEAD~:model"));

    // With the caches gone, only what is on disk can be the newest version.
    [".git/lfs", ".dvc/cache"].iter().for_each(|cache| _ = fs::remove_dir_all(theirs.path(cache)));
    repo.refuses_to(&import, &["neither on disk nor in"]);
    let _ = fs::remove_dir_all(theirs.path("moved"));
    Tiny::new().write(&theirs.path("moved"));
    repo.ok(&import);
    assert!(tree(&repo.path("model")) == tree(&theirs.path("moved")));
}

#[test]
fn a_model_moves_in_from_git_lfs_with_its_history() {
    let track = |theirs: &Sandbox, name: &str, bytes: Vec<u8>| {
        let hash = hex::encode(sha2::Sha256::digest(&bytes));
        let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{hash}\nsize {}\n", bytes.len());
        theirs.write(&format!(".git/lfs/objects/{}/{}/{hash}", &hash[..2], &hash[2..4]), &bytes);
        theirs.write(&format!("model/{name}"), if name.ends_with(".json") { bytes } else { pointer.into() });
        String::new()
    };
    imports_history(track, |_, _| ());
}

/// Puts bytes in DVC's cache.
fn cache(theirs: &Sandbox, bytes: &[u8], suffix: &str) -> String {
    let name = hex::encode(md5::Md5::digest(bytes)) + suffix;
    theirs.write(&format!(".dvc/cache/files/md5/{}/{}", &name[..2], &name[2..]), bytes);
    name
}

#[test]
fn a_model_moves_in_from_dvc_with_its_history() {
    imports_history(
        |theirs, name, bytes| json!({ "md5": cache(theirs, &bytes, ""), "relpath": name }).to_string(),
        |theirs, entries| {
            let listing = cache(theirs, format!("[{entries}]").as_bytes(), ".dir");
            fs::write(theirs.path("model.dvc"), format!("outs:\n- md5: {listing}\n  hash: md5\n  path: model\n"))
                .unwrap();
        },
    );
}

#[test]
fn dvc_may_track_each_file_of_a_model() {
    let track = |theirs: &Sandbox, name: &str, bytes: Vec<u8>| {
        theirs.write(&format!("model/{name}.dvc"), format!("outs:\n- md5: {}\n", cache(theirs, &bytes, "")));
        theirs.write("model/.gitignore", "/model.safetensors");
        String::new()
    };
    imports_history(track, |_, _| ());
}
