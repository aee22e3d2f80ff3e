//! Versions of files, and how they get along with git.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};

use sha2::Digest;

use crate::sandbox::{Sandbox, tree};
use crate::tiny::Tiny;

fn two_versions() -> Sandbox {
    let repo = Sandbox::with(&[("model", &Tiny::new())]);
    repo.git("branch old");
    Tiny::new().tuned(1).write(&repo.path("model"));
    repo.ok("commit -m Second");
    repo
}

#[test]
fn a_folder_comes_back_byte_for_byte_and_git_holds_no_weights() {
    let repo = Sandbox::new();
    Tiny::new().in_bf16().edited(|model| model.shards = 3).write(&repo.path("models/m"));
    repo.write("models/m/notes/empty [1].txt", "");
    repo.write("models/m/.git/HEAD", "bookkeeping");
    let mut original = tree(&repo.path("models/m"));
    repo.ok("commit -m Add models/m");
    repo.git("add .");
    assert_eq!(repo.git("status --porcelain"), "");
    assert!(!repo.git("ls-files").contains("safetensors"));

    fs::remove_dir_all(repo.path("models/m")).unwrap();
    assert_eq!(repo.states(), "models/m:missing");
    repo.ok("-C models checkout");
    original.remove(".git/HEAD");
    assert!(tree(&repo.path("models/m")) == original);
    for file in repo.json("show models/m")["files"].as_array().unwrap() {
        let bytes = &original[file["path"].as_str().unwrap()];
        assert_eq!(
            (file["size"].as_u64(), file["sha256"].as_str()),
            (Some(bytes.len() as u64), Some(&*hex::encode(sha2::Sha256::digest(bytes))))
        );
    }
}

#[test]
fn resharding_changes_the_id_but_not_the_weights_key() {
    let model = Tiny::new();
    let renamed = model
        .edited(|model| _ = model.weights.pop_last().map(|(_, weight)| model.weights.insert("other".into(), weight)));
    let repo = Sandbox::with(&[
        ("one", &model),
        ("copy", &model),
        ("sharded", &model.edited(|model| model.shards = 2)),
        ("renamed", &renamed),
    ]);
    let [one, copy, sharded, renamed] =
        ["one", "copy", "sharded", "renamed"].map(|name| repo.json(&format!("show {name}")));
    assert_eq!((&one["id"], &one["record"]), (&copy["id"], &copy["record"]));
    assert_ne!(one["id"], sharded["id"]);
    assert_eq!(one["weights"], sharded["weights"]);
    assert_ne!(one["weights"], renamed["weights"]);
    let space = repo.json("du");
    assert!(space["stored"].as_u64() < Some(one["size"].as_u64().unwrap() * 3 / 2), "{space}");
}

#[test]
fn status_sees_an_edit_that_keeps_the_size_and_the_modification_time() {
    let repo = Sandbox::with(&[("model", &Tiny::new())]);
    for round in 0..20 {
        repo.ok(if round % 2 == 0 { "checkout --force" } else { "commit -m Edit" });
        let file = fs::File::options().write(true).open(repo.path("model/model.safetensors")).unwrap();
        let before = file.metadata().unwrap();
        file.write_all_at(&[round, 1, 2], before.len() - 4).unwrap();
        file.set_modified(before.modified().unwrap()).unwrap();
        assert_eq!(repo.states(), "model:modified");
    }
    assert_eq!(repo.json("status")["artifacts"][0]["changed_files"][0], "model.safetensors");
}

#[cfg(target_os = "linux")]
#[test]
fn status_reads_no_weights_when_nothing_changed() {
    let repo = Sandbox::new();
    repo.write("big", vec![7; 8 << 20]);
    // A shell is charged with what its finished children read.
    let read_by_status = || {
        let script = format!("{} status >/dev/null; grep rchar /proc/$$/io", env!("CARGO_BIN_EXE_scruple"));
        Sandbox::finish(repo.command("sh").args(["-c", &script])).stdout[7..].trim().parse::<u64>().unwrap()
    };
    for step in ["commit -m Add big", "drop big", "checkout big", "mv big moved"] {
        repo.ok(step);
        assert!(read_by_status() < 1 << 20, "after {step}");
    }
    fs::remove_file(repo.path(".git/scruple/stat-cache.json")).unwrap();
    assert!(read_by_status() > 8 << 20);
    assert!(read_by_status() < 1 << 20);
}

#[test]
fn a_stale_copy_is_not_an_edit_and_is_never_committed() {
    let repo = two_versions();
    repo.git("switch -q old");
    assert_eq!(repo.states(), "model:stale");
    fs::remove_file(repo.path(".git/scruple/stat-cache.json")).unwrap();
    repo.ok("commit -m Nothing").is(0, &["Nothing to commit"]);
    repo.ok("checkout");
    assert_eq!(repo.weights("model"), Tiny::new().weights);
}

#[test]
fn checkout_restores_and_exports_versions_but_spares_edits() {
    let repo = two_versions();
    repo.ok("checkout old:model -o ../exported");
    assert_eq!(repo.weights("../exported"), Tiny::new().weights);

    repo.write("model/notes.txt", "mine");
    repo.refuses_to("checkout old:model", &["model/notes.txt", "--force"]);
    repo.refuses_to("drop model", &["unsaved"]);
    repo.refuses_to("verify model", &["unsaved"]);
    repo.ok("checkout old:model --force");
    assert!(tree(&repo.path("model")) == tree(&repo.path("../exported")));
    assert_eq!(repo.git("status --porcelain"), "M  model.meta.json\n");

    repo.write("../exported/config.json", "{}");
    repo.write("../exported/mine.txt", "mine");
    repo.refuses_to("checkout model -o ../exported", &["config.json"]);
    repo.ok("checkout model -o ../exported --force");
    assert_eq!(
        (repo.read("../exported/mine.txt"), repo.read("../exported/config.json")),
        (b"mine".into(), repo.read("model/config.json"))
    );
}

#[test]
fn a_dropped_copy_stays_away_until_it_is_named() {
    let repo = two_versions();
    repo.ok("drop model");
    repo.ok("checkout");
    assert_eq!(repo.states(), "model:dropped");
    assert!(!repo.path("model").exists());
    repo.ok("checkout model");
    assert_eq!(repo.weights("model"), Tiny::new().tuned(1).weights);
}

#[test]
fn mv_keeps_history_and_rm_keeps_the_copy() {
    let repo = two_versions();
    let id = repo.id("model");
    repo.ok("mv model models/");
    repo.ok("commit -m Move");
    assert_eq!((repo.states(), repo.id("models/model")), ("models/model:clean".into(), id));
    let log = repo.json("log models/model");
    assert_eq!(
        log["commits"].as_array().unwrap().iter().map(|commit| &commit["subject"]).collect::<Vec<_>>(),
        ["Move", "Second", "Models"]
    );

    repo.ok("rm models/model");
    repo.ok("commit -m Remove");
    assert_eq!((repo.states(), repo.git("status --porcelain")), (String::new(), String::new()));
    assert_eq!(repo.weights("models/model"), Tiny::new().tuned(1).weights);
}

#[test]
fn a_hub_cache_is_imported_through_its_links_and_never_written_to() {
    let repo = Sandbox::new();
    let (cache, commit) = (repo.path("../models--org--name"), "ab".repeat(20));
    Tiny::new().write(&cache.join("blobs"));
    let snapshot = cache.join("snapshots").join(&commit);
    fs::create_dir_all(&snapshot).unwrap();
    tree(&cache.join("blobs"))
        .keys()
        .for_each(|name| symlink(format!("../../blobs/{name}"), snapshot.join(name)).unwrap());
    repo.write("../models--org--name/refs/main", &commit);
    let before = tree(&cache);

    repo.ok("import ../models--org--name -o model");
    assert!(tree(&repo.path("model")) == tree(&snapshot) && !repo.path("model/config.json").is_symlink());
    assert_eq!(repo.json("show model")["parameters"]["source"], format!("hf://org/name@{commit}"));

    Tiny::new().tuned(1).write(&repo.path("linked"));
    repo.ok("commit -m First linked");
    fs::remove_dir_all(repo.path("linked")).unwrap();
    symlink(&snapshot, repo.path("linked")).unwrap();
    repo.ok("commit -m Link");
    repo.ok("checkout HEAD~:linked");
    assert_eq!(repo.weights("linked"), Tiny::new().tuned(1).weights);
    assert!(tree(&cache) == before);
}

#[test]
fn a_command_commits_only_its_own_files() {
    let repo = Sandbox::new();
    Tiny::new().write(&repo.path("../model"));
    repo.write("staged.txt", "mine");
    repo.write(".gitignore", "secret\r\nmodels/");
    repo.git("add staged.txt");
    repo.ok("import ../model -o models/one");
    repo.ok("import ../model -o two").is(0, &["changes of your own"]);
    assert_eq!(repo.git("status --porcelain"), "A  staged.txt\n?? .gitignore\n");
    assert_eq!(repo.read(".gitignore"), b"secret\r\nmodels/\n/two\n");

    repo.ok("import ../model -o three --no-commit --no-checkout");
    assert!(repo.git("status --porcelain").contains("A  three.meta.json"));
    assert_eq!(repo.states(), "models/one:clean three:dropped two:clean");
}

#[test]
fn git_clean_on_an_older_branch_spares_the_copy() {
    let repo = Sandbox::new();
    repo.git("branch before");
    repo.write("-odd [name]*.bin ", "weights");
    Sandbox::finish(repo.scruple().args(["commit", "-m", "Add", "--", "-odd [name]*.bin "])).is(0, &[]);
    assert_eq!(repo.git("status --porcelain"), "");
    repo.git("switch -q before");
    repo.git("clean -fdq");
    assert_eq!(repo.read("-odd [name]*.bin "), b"weights");
}

#[test]
fn branches_merge_unless_both_change_one_artifact() {
    let repo = Sandbox::with(&[("model", &Tiny::new())]);
    let commit_on = |branch: &str, seed, paths: &[&str]| {
        repo.git(&format!("switch -q {branch}"));
        repo.ok("checkout");
        paths.iter().for_each(|path| Tiny::new().tuned(if *path == "same" { 9 } else { seed }).write(&repo.path(path)));
        repo.ok(&format!("commit -m Work {}", paths.join(" ")));
    };
    commit_on("-c one main", 1, &["first", "same"]);
    commit_on("-c two main", 2, &["second", "same"]);
    repo.git("merge -q one -m Merge");
    assert_eq!(repo.states(), "first:clean model:clean same:clean second:clean");

    commit_on("one", 3, &["model"]);
    commit_on("two", 4, &["model"]);
    Sandbox::finish(repo.command("git").args(["merge", "one"])).is(1, &["CONFLICT"]);
    assert_eq!(repo.json("status")["artifacts"][1]["conflicted"], true);
    repo.refuses_to("verify model", &["--theirs"]);
}

#[test]
fn work_trees_share_the_store_and_a_clone_knows_that_it_lacks_weights() {
    let repo = two_versions();
    repo.git("worktree add -q ../second old");
    repo.ok("-C ../second checkout");
    assert_eq!(repo.weights("../second/model"), Tiny::new().weights);

    repo.git("clone -q . ../clone");
    repo.run("-C ../clone checkout").is(2, &["Not in the store: model"]);
    repo.ok("-C ../clone fsck").is(0, &["no weights", "No damage"]);
    repo.ok("-C ../clone import ../repo/model -o model").is(0, &["Nothing to commit"]);
    assert_eq!(repo.weights("../clone/model"), Tiny::new().tuned(1).weights);
}

#[test]
fn a_result_that_git_cannot_commit_is_kept_for_a_rerun() {
    let repo = Sandbox::with(&[("model", &Tiny::new())]);
    repo.write(".git/hooks/pre-commit", "#!/bin/sh\necho not today; exit 1\n");
    fs::set_permissions(repo.path(".git/hooks/pre-commit"), fs::Permissions::from_mode(0o755)).unwrap();
    repo.run("convert model -o model.gguf").is(4, &["not today", "run the command again"]);
    fs::remove_file(repo.path(".git/hooks/pre-commit")).unwrap();
    assert_eq!(repo.json("convert model -o model.gguf")["reused"], true);
    assert_eq!((repo.states(), repo.git("status --porcelain")), ("model:clean model.gguf:clean".into(), String::new()));
}

#[test]
fn parallel_imports_all_land() {
    let repo = Sandbox::new();
    std::thread::scope(|scope| {
        for seed in 0..6 {
            let repo = &repo;
            scope.spawn(move || {
                Tiny::new().tuned(seed).write(&repo.path(&format!("../m{seed}")));
                repo.ok(&format!("import ../m{seed} -o m{seed}"));
            });
        }
    });
    assert_eq!(repo.states().matches(":clean").count(), 6);
    assert_eq!(repo.git("status --porcelain"), "");
    repo.ok("fsck");
}

#[test]
fn the_graph_shows_what_was_made_from_what() {
    let repo = Sandbox::with(&[("base", &Tiny::new())]);
    Tiny::new().tuned(1).write(&repo.path("tuned"));
    repo.ok("add tuned --parent base");
    repo.merge("{merge_method: slerp, base_model: base, models: [{model: tuned}], parameters: {t: 0.5}}", "-o blend")
        .is(0, &[]);
    let drawing = repo.ok("log --graph").stdout;
    let shape = |line: &str| {
        line.split_whitespace()
            .filter(|word| word.len() != 12)
            .take_while(|word| !word.starts_with('('))
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(drawing.lines().map(shape).collect::<Vec<_>>(), ["● blend", "├─╮", "│ ● tuned", "├─╯", "○ base"]);
    // The merge's commit must bring its inputs' records, though `tuned` was only staged.
    repo.git("clone -q . ../clone");
    repo.ok("-C ../clone fsck");
}

#[test]
fn commit_takes_in_sidecars_and_records_that_git_has_unstaged() {
    let repo = two_versions();
    repo.ok("verify model");
    repo.git("reset -q HEAD~2");
    repo.ok("commit -m Again");
    assert_eq!((repo.git("status --porcelain"), &repo.json("show model")["status"]), (String::new(), &"PASS".into()));

    repo.write(".git/index.lock", "");
    repo.run("mv model moved").is(4, &["index.lock", "scruple commit"]);
    fs::remove_file(repo.path(".git/index.lock")).unwrap();
    repo.ok("commit -m Move");
    assert_eq!((repo.git("status --porcelain"), repo.states()), (String::new(), "moved:clean".into()));
}

#[test]
fn an_edit_to_a_stale_folder_does_not_commit_its_weights_unasked() {
    let repo = two_versions();
    repo.git("switch -q old");
    repo.write("model/README.md", "notes");
    repo.refuses_to("commit -m Notes", &["model/model.safetensors is from another version"]);
    repo.ok("commit -m Meant model");
}

#[test]
fn an_edit_beside_the_weights_keeps_their_lineage_and_key() {
    let repo = Sandbox::with(&[("base", &Tiny::new())]);
    Tiny::new().tuned(1).write(&repo.path("tuned"));
    repo.ok("add tuned --parent base");
    let weights = repo.json("show tuned")["weights"].clone();
    repo.write("tuned/optimizer.safetensors", repo.read("base/model.safetensors"));
    repo.ok("commit -m Optimizer");
    assert_eq!(
        (&repo.json("trace tuned")["records"][2]["name"], &repo.json("show tuned")["weights"]),
        (&"base".into(), &weights)
    );
}

#[test]
fn an_export_replaces_the_weights_of_an_earlier_one() {
    let repo = Sandbox::with(&[("one", &Tiny::new()), ("two", &Tiny::new().tuned(1).edited(|model| model.shards = 2))]);
    repo.ok("checkout one -o ../out");
    repo.ok("checkout two -o ../out");
    assert!(tree(&repo.path("../out")) == tree(&repo.path("two")));
    repo.write("../out/model.safetensors", "someone else's");
    repo.refuses_to("checkout two -o ../out --force", &["out/model.safetensors"]);
}

#[test]
fn links_and_empty_folders_in_a_copy_do_not_mislead_checkout() {
    let repo = Sandbox::new();
    repo.write("m", "a file");
    repo.ok("commit -m File m");
    fs::remove_file(repo.path("m")).unwrap();
    [("m/a", "X"), ("m/latest", "Y")].iter().for_each(|(path, text)| repo.write(path, text));
    repo.ok("commit -m Folder");
    repo.write("m/a", "Y");
    fs::remove_file(repo.path("m/latest")).and_then(|()| symlink("a", repo.path("m/latest"))).unwrap();
    repo.ok("commit -m Link");
    repo.ok("checkout HEAD~:m");
    assert_eq!((repo.read("m/a"), repo.read("m/latest")), (b"X".into(), b"Y".into()));

    fs::remove_file(repo.path("m/latest")).and_then(|()| symlink("nowhere", repo.path("m/latest"))).unwrap();
    assert_eq!(repo.states(), "m:modified");
    repo.refuses_to("commit -m Dangling", &["m/latest", "leads nowhere"]);
    repo.ok("checkout .");
    assert_eq!(repo.states(), "m:clean");
    fs::create_dir_all(repo.path("m/logs/empty")).unwrap();
    repo.ok("checkout HEAD~2:m");
    assert_eq!(repo.read("m"), b"a file");
}

#[test]
fn ignore_rules_follow_moves_by_git_and_by_scruple() {
    let repo = Sandbox::with(&[("d/model", &Tiny::new())]);
    repo.git("mv d e");
    repo.git("commit -qm Move");
    repo.ok("status");
    repo.git("switch -qc early HEAD~2");
    repo.git("clean -fdq");
    assert_eq!(repo.json("status")["untracked"][0], "e/model");
    assert_eq!(repo.id(&repo.id("main:e/model")[..8]), repo.id("main:e/model"));

    repo.write("notes", "small");
    ["add notes", "mv notes text", "rm text"].iter().for_each(|step| _ = repo.ok(step));
    repo.write("notes", "new");
    assert!(repo.git("status --porcelain").ends_with("?? notes\n?? text\n"));
}

#[test]
fn a_git_hook_can_run_scruple() {
    let repo = Sandbox::with(&[("model", &Tiny::new())]);
    repo.write(".git/hooks/post-commit", format!("#!/bin/sh\n{} checkout\n", env!("CARGO_BIN_EXE_scruple")));
    fs::set_permissions(repo.path(".git/hooks/post-commit"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::remove_dir_all(repo.path("model")).unwrap();
    repo.ok("verify model");
    assert_eq!(repo.states(), "model:clean");
}
