//! The git hooks, run by git itself.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::gate::Team;
use crate::sandbox::{Run, Sandbox};

fn git(repo: &Sandbox, arguments: &str) -> Run {
    Sandbox::finish(repo.command("git").args(arguments.split(' ')))
}

fn hooked() -> Team {
    let mut team = Team::new("", "");
    let folder = Path::new(env!("CARGO_BIN_EXE_scruple")).parent().unwrap().display();
    team.repo.environment.entry("PATH").and_modify(|path| *path = format!("{folder}:{path}"));
    team.repo.git("init -q --bare ../origin.git");
    team.repo.git("remote add origin ../origin.git");
    team.repo.git("push -q origin main");
    team
}

#[test]
fn a_push_of_a_regression_is_stopped_and_weights_go_before_refs() {
    let team @ Team { repo, .. } = &hooked();
    repo.write(".git/hooks/pre-push", "#!/bin/sh\necho \"$1\" > ../earlier\ncat >> ../earlier\n");
    std::fs::set_permissions(repo.path(".git/hooks/pre-push"), PermissionsExt::from_mode(0o755)).unwrap();
    repo.ok("hooks install");
    repo.ok("hooks install");
    repo.ok("remote add origin ../weights");
    team.build("model", 1, 60);
    for target in ["change:main", "change"] {
        git(repo, &format!("push origin {target}")).is(1, &["significantly worse"]);
    }
    assert_eq!(repo.git("-C ../origin.git rev-parse --all"), repo.git("rev-parse main"));
    assert!(repo.read("../earlier").starts_with(b"origin\nrefs/heads/change "));

    team.build("model", 2, 80);
    std::fs::rename(repo.path("../weights"), repo.path("../unmounted")).unwrap();
    git(repo, "push origin change:main").is(1, &["cannot use the remote"]);
    std::fs::rename(repo.path("../unmounted"), repo.path("../weights")).unwrap();
    git(repo, "push origin change:main").is(0, &[]);
    repo.git("-C ../origin.git symbolic-ref HEAD refs/heads/main");
    repo.ok("clone ../origin.git ../copy");
    assert_eq!(repo.weights("../copy/model"), repo.weights("model"));
}

#[test]
fn commits_keep_records_and_switches_bring_copies() {
    let team @ Team { repo, .. } = &hooked();
    repo.ok("hooks install");
    let (before, record) = (repo.weights("model"), team.build("model", 1, 80));
    repo.git(&format!("rm -q {record}"));
    git(repo, "commit -m Hide").is(1, &["only ever added"]);
    repo.git("reset -q --hard");
    assert_ne!(repo.weights("model"), before);
    repo.git("switch -q main");
    assert_eq!(repo.weights("model"), before);
}

#[test]
fn a_hook_manager_is_left_alone() {
    let Team { repo, .. } = hooked();
    repo.git("config core.hooksPath .husky");
    repo.run("hooks install").is(2, &["scruple hooks run pre-push"]);
    assert!(!repo.path(".husky").exists());
}

#[test]
fn the_gate_works_on_a_detached_head_one_commit_deep() {
    let team @ Team { repo, .. } = &hooked();
    team.build("model", 1, 60);
    repo.git("init -q ../ci");
    for (branch, then) in [("main", "tag base FETCH_HEAD"), ("change", "checkout -q --detach FETCH_HEAD")] {
        repo.git(&format!("-C ../ci fetch -q --depth 1 file://{} {branch}", repo.root.display()));
        repo.git(&format!("-C ../ci {then}"));
    }
    repo.run("-C ../ci gate --base base").is(1, &["significantly worse", "80 -> 60 of 100", "This clone is shallow"]);
}
