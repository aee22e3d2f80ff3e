//! `gc`, `forget`, `rebuild`, and disks that fill.

use std::fs;
use std::time::{Duration, SystemTime};

use serde_json::json;

use crate::sandbox::{Sandbox, tree};
use crate::store::{LINEAR, checkpoint, store_size, write_model};
use crate::tiny::{Tiny, noise};

fn write_noise(repo: &Sandbox, name: &str, seed: u64) -> Vec<u8> {
    let bytes: Vec<u8> = noise(seed, "file", 20_000, 1.0).iter().flat_map(|value| value.to_le_bytes()).collect();
    repo.write(name, &bytes);
    bytes
}

#[test]
fn whatever_git_can_still_supply_survives_gc() {
    let places = [
        "",
        "commit -qm Add; reset -q --hard HEAD~",
        "switch -qc side; commit -qm Add; switch -q main; reflog expire --expire=now --all",
        "commit -qm Add; tag kept; reset -q --hard HEAD~; reflog expire --expire=now --all",
        "stash -q; commit -q --allow-empty -m Later",
        "reset -q; stash -qu",
        "reset -q",
    ];
    for place in places {
        let repo = Sandbox::new();
        let bytes = write_noise(&repo, "file", 1);
        repo.ok("add file --drop");
        let (sidecar, size) = (repo.read("file.meta.json"), store_size(&repo));
        place.split_terminator("; ").for_each(|command| _ = repo.git(command));
        assert_eq!((&repo.json("gc --grace-days 0")["freed"], store_size(&repo)), (&json!(0), size), "{place}");
        repo.write("file.meta.json", sidecar);
        repo.ok("checkout file");
        assert!(repo.read("file") == bytes);
    }
}

#[test]
fn another_work_trees_index_is_a_root() {
    let repo = Sandbox::new();
    repo.git("worktree add -q ../second");
    write_noise(&repo, "../second/file", 1);
    repo.ok("-C ../second add file --drop");
    fs::remove_file(repo.path("../second/file.meta.json"))
        .and_then(|()| fs::remove_dir_all(repo.path("../second/.scruple/records")))
        .unwrap();
    assert_eq!(repo.json("gc --grace-days 0")["freed"], 0);
    fs::rename(repo.path("../second"), repo.path("../moved")).unwrap();
    repo.refuses_to("gc --grace-days 0", &["second", "git worktree repair"]);
    fs::rename(repo.path("../moved"), repo.path("../second")).unwrap();
    repo.git("worktree remove --force ../second");
    assert!(repo.json("gc --grace-days 0")["freed"].as_u64() > Some(60_000));
}

#[test]
fn what_nothing_names_goes_after_two_weeks() {
    let repo = Sandbox::new();
    write_noise(&repo, "file", 1);
    repo.ok("add file");
    repo.git("reset -q --hard");
    let age = |days: u64| {
        for name in tree(&repo.path(".git/scruple/unreachable")).keys() {
            let mark = fs::File::open(repo.path(".git/scruple/unreachable").join(name)).unwrap();
            mark.set_modified(SystemTime::now() - Duration::from_hours(24 * days)).unwrap();
        }
    };
    repo.run("gc").is(0, &["Freed 0", "--grace-days"]);
    let id = repo.json("gc")["waiting"][0].as_str().unwrap().to_owned();
    repo.ok(&format!("checkout {id} -o ../back"));
    assert!(repo.read("../back") == repo.read("file"));
    age(13);
    assert_eq!(repo.json("gc")["freed"], 0);
    age(15);
    let size = store_size(&repo);
    assert_eq!((&repo.json("gc --dry-run")["freed"], store_size(&repo)), (&json!(size), size));
    assert_eq!((&repo.json("gc")["freed"], store_size(&repo)), (&json!(size), 0));
}

#[test]
fn forget_frees_old_versions_and_keeps_their_records() {
    let repo = Sandbox::new();
    for seed in 0..5 {
        write_noise(&repo, "file", seed);
        repo.ok("commit -m Step file");
    }
    repo.git("tag release HEAD~3");
    repo.refuses_to("forget file", &["current version", "--keep-last"]);
    let (size, second_last) = (store_size(&repo), repo.id("HEAD~2:file"));
    let forgotten = repo.json("forget file --keep-last 2")["forgotten"].clone();
    assert_eq!(
        [&forgotten[0]["id"], &forgotten[1]["id"], &forgotten[2]],
        [&json!(second_last), &json!(repo.id("HEAD~4:file")), &json!(null)]
    );
    repo.ok("gc");
    assert!(store_size(&repo).abs_diff(size * 3 / 5) < 1000);
    assert_eq!(repo.json("fsck")["forgotten"].as_array().unwrap().len(), 2);
    repo.ok("trace HEAD~2:file");
    repo.refuses_to("checkout HEAD~2:file", &["scruple forget"]);
    repo.ok("checkout release:file -o ../release");

    // Adding it again takes the release back.
    let bytes = write_noise(&repo, "again", 2);
    ["add again", "rm again", "gc", "checkout HEAD~2:file"].into_iter().for_each(|command| _ = repo.ok(command));
    assert!(repo.read("file") == bytes);
}

#[test]
fn a_version_that_is_in_use_anywhere_or_again_is_not_released() {
    let repo = Sandbox::new();
    for (name, seed) in [("file", 0), ("other", 0), ("other", 5), ("file", 1), ("file", 2), ("file", 3)] {
        write_noise(&repo, name, seed);
        repo.ok(&format!("commit -m Step {name}"));
    }
    repo.git("branch side HEAD~2");
    repo.refuses_to("forget HEAD~2:file", &["in use", "branch"]);
    let forgotten = repo.json("forget file --keep-last 1")["forgotten"].clone();
    assert_eq!([&forgotten[0]["id"], &forgotten[1]], [&json!(repo.id("HEAD~:file")), &json!(null)]);
    ["checkout HEAD~:file", "commit -m Restore", "checkout HEAD~:file", "commit -m Again"]
        .into_iter()
        .for_each(|command| _ = repo.ok(command));
    assert_eq!(repo.json("gc")["freed"], 0);
}

#[test]
fn damage_to_what_only_a_reflog_names_is_found_and_can_be_let_go() {
    let repo = Sandbox::new();
    write_noise(&repo, "file", 0);
    repo.ok("commit -m Add file");
    let id = repo.id("file");
    repo.git("reset -q --hard HEAD~");
    fs::remove_file(&repo.packs()[0]).unwrap();
    repo.run("fsck").is(1, &[&id[..12]]);
    [&format!("forget {id}"), "gc", "fsck"].into_iter().for_each(|command| _ = repo.ok(command));
}

#[test]
fn a_forgotten_base_stays_while_a_difference_needs_it() {
    let repo = Sandbox::new();
    for steps in [0, 1] {
        write_model(&repo, "model", &checkpoint(steps, 4096));
        repo.ok("commit -m Step model");
    }
    ["forget HEAD~:model", "gc", "fsck", "checkout model -o ../out"]
        .into_iter()
        .for_each(|command| _ = repo.ok(command));
    assert!(tree(&repo.path("../out")) == tree(&repo.path("model")));
}

#[test]
fn rebuild_goes_through_ancestors_and_confirms_ids() {
    let repo = Sandbox::with(&[("base", &Tiny::new()), ("model", &Tiny::new().tuned(1))]);
    repo.merge(LINEAR, "-o merged").is(0, &[]);
    repo.ok("quantize merged --type Q8_0 -o build.gguf");
    assert_eq!(repo.json("rebuild build.gguf")["replays"].as_array().unwrap().len(), 1);
    for command in ["rm merged build.gguf", "commit -m Remove", "forget HEAD~:merged HEAD~:build.gguf", "gc"] {
        repo.ok(command);
    }
    repo.run("checkout HEAD~:build.gguf -o ../out").is(2, &["scruple rebuild"]);
    let replays = repo.json("rebuild HEAD~:build.gguf")["replays"].clone();
    assert_eq!([&replays[0]["operation"], &replays[1]["operation"]], ["merge", "quantize"]);
    repo.ok("checkout HEAD~:build.gguf -o ../out");
    assert!(repo.read("../out") == repo.read("build.gguf"));
    repo.refuses_to("rebuild base", &["added from a file"]);
}

#[test]
fn rebuild_finds_a_record_that_claims_other_bytes() {
    use scruple::record::{Record, Statement};
    let repo = Sandbox::with(&[("base", &Tiny::new()), ("model", &Tiny::new().tuned(1))]);
    repo.merge(LINEAR, "-o merged").is(0, &[]);
    let [merged, model] =
        ["merged", "model"].map(|name| Record::parse(repo.read(&format!("{name}.meta.json")), "").unwrap());
    repo.write(
        "claim.meta.json",
        Record::new(Statement { result: model.result.clone(), ..Statement::clone(&merged) }).bytes(),
    );
    repo.run("rebuild claim").is(1, &[&merged.about().short(), "the record is wrong"]);
}

#[test]
fn add_with_drop_leaves_the_only_copy_in_the_store_and_says_so() {
    let repo = Sandbox::new();
    let files = [write_noise(&repo, "one", 1), write_noise(&repo, "two", 2)];
    repo.refuses_to("add one two three --drop", &["three"]);
    repo.run("add one two --drop").is(0, &["only copy"]);
    assert!(!repo.path("one").exists() && !repo.path("two").exists());
    repo.run("status").is(0, &["the store holds the only copy"]);
    repo.ok("checkout one two");
    assert!([repo.read("one"), repo.read("two")] == files);
}

#[test]
fn the_store_can_move_and_two_repositories_never_collect_one() {
    let repo = Sandbox::with(&[("base", &Tiny::new())]);
    repo.refuses_to("init --store inside", &["work tree"]);
    repo.write("../taken/file", "");
    repo.refuses_to("init --store ../taken", &["in use"]);
    repo.ok("init --store ../disk");
    write_noise(&repo, "file", 1);
    ["commit -m Add file", "fsck", "gc", "checkout base -o ../out"]
        .into_iter()
        .for_each(|command| _ = repo.ok(command));
    assert!(repo.packs().is_empty() && tree(&repo.path("../out")) == tree(&repo.path("base")));

    fs::rename(repo.path("../disk"), repo.path("../unmounted")).unwrap();
    write_noise(&repo, "file", 2);
    repo.run("add file").is(4, &["mount its disk"]);
    fs::rename(repo.path("../unmounted"), repo.path("../disk")).unwrap();

    Sandbox::finish(repo.command("cp").args(["-a", ".", "../twin"])).is(0, &[]);
    repo.ok("-C ../twin add file");
    repo.run("gc --grace-days 0").is(2, &["also serves", "twin"]);
    fs::rename(repo.path("../twin"), repo.path("../renamed")).unwrap();
    repo.run("gc --grace-days 0").is(2, &["also serves", "owners"]);

    // A clone takes up the store of a repository that was lost.
    repo.git("clone -q . ../clone");
    ["-C ../clone init --store ../disk", "-C ../clone checkout base"]
        .into_iter()
        .for_each(|command| _ = repo.ok(command));
}

#[test]
fn a_result_that_cannot_fit_is_refused_before_any_work() {
    let repo = Sandbox::new();
    // A sparse file takes no room itself.
    let free = scruple::store::free_space(&repo.root);
    fs::File::create(repo.path("../huge")).and_then(|file| file.set_len(2 * free)).unwrap();
    repo.run("import ../huge -o huge").is(4, &["no room", "--no-checkout"]);
    assert!(repo.packs().is_empty());
}
