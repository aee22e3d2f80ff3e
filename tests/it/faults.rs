//! Every write step of a command is interrupted in turn, in five ways, and nothing is lost.
#![cfg(target_os = "linux")]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use rayon::prelude::*;

use crate::sandbox::{Sandbox, tree};
use crate::store::{LINEAR, checkpoint, write_model};

/// One failed call, a disk that stays full, a kill, and a power cut that drops or tears what was not synced.
const MODES: [&str; 5] = ["error", "full", "kill", "drop", "tear"];

static FAULTY_DISK: LazyLock<PathBuf> = LazyLock::new(|| {
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libfaulty_disk.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/faulty_disk/lib.rs");
    let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
    assert!(
        rustc.args(["--edition=2024", "--crate-type=cdylib", source, "-o"]).arg(&library).status().unwrap().success()
    );
    library
});

struct Case {
    prepare: fn(&Sandbox),
    command: &'static str,
    /// The copy that the command makes or stores.
    result: &'static str,
}

/// Two versions of `model`, the second stored as a difference, and their base.
fn history() -> Sandbox {
    let repo = Sandbox::new();
    for (name, step) in [("base", 0), ("model", 1), ("model", 2)] {
        write_model(&repo, name, &checkpoint(step, 2048));
        repo.ok(&format!("commit -m Step {name}"));
    }
    repo
}

const CASES: [Case; 5] = [
    Case { prepare: |repo| write_model(repo, "new", &checkpoint(3, 2048)), command: "add new", result: "new" },
    Case {
        prepare: |repo| write_model(repo, "model", &checkpoint(3, 2048)),
        command: "commit -m Step",
        result: "model",
    },
    Case {
        prepare: |repo| repo.write("linear.yml", LINEAR),
        command: "merge linear.yml -o merged --no-verify",
        result: "merged",
    },
    Case { prepare: |_| {}, command: "checkout HEAD~1:model", result: "model" },
    Case {
        // The forgotten version shares a pack with a tensor that stays.
        prepare: |repo| {
            let mut weights = checkpoint(40, 2048);
            for step in [50, 60] {
                weights.extend(checkpoint(step, 4096).into_iter().take(1));
                write_model(repo, "other", &weights);
                repo.write("other/notes.txt", format!("step {step}"));
                repo.ok("commit -m Other other");
            }
            repo.ok("forget other --keep-last 1");
        },
        command: "gc",
        result: "other",
    },
];

fn copy_of(template: &Sandbox) -> Sandbox {
    let repo = Sandbox::bare();
    Sandbox::finish(template.command("cp").args(["-a", "."]).arg(&repo.root)).is(0, &[]);
    repo
}

/// Notes of unsynced files name the boot that they were made in.
fn restart(repo: &Sandbox) {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    for (name, note) in tree(&repo.path(".git/scruple/unsynced")) {
        repo.write(
            &format!(".git/scruple/unsynced/{name}"),
            String::from_utf8_lossy(&note).replace(boot.trim(), "earlier"),
        );
    }
}

/// Whether the command got as far as `step`.
fn interrupt(repo: &Sandbox, case: &Case, mode: &str, step: usize) -> bool {
    let mut command = repo.scruple();
    command.env("LD_PRELOAD", &*FAULTY_DISK).env("FAULT_ROOT", &repo.root).env("FAULT", format!("{mode}:{step}"));
    let run = Sandbox::finish(command.args(case.command.split(' ')).args(["--threads", "1"]));
    let has_struck = repo.path("../struck").exists();
    let codes: &[i32] = if has_struck && MODES[2..].contains(&mode) { &[-1] } else { &[0, 4] };
    assert!(codes.contains(&run.code), "exit {}: {}", run.code, run.stderr);
    if MODES[3..].contains(&mode) {
        restart(repo);
    }
    has_struck
}

/// Returns the number of fault points. `is_chosen` takes a step and the position of a mode.
fn run_all(is_chosen: impl Fn(usize, usize) -> bool + Sync) -> usize {
    let of_case = |case: &Case| {
        let template = history();
        let versions = ["HEAD:base", "HEAD~1:model", "HEAD:model"].map(|version| template.id(version));
        (case.prepare)(&template);
        let undisturbed = copy_of(&template);
        undisturbed.ok(case.command);

        let survives = |step: usize, mode: &str| {
            let repo = copy_of(&template);
            let has_struck = interrupt(&repo, case, mode, step);
            repo.ok("fsck");
            for (number, version) in versions.iter().enumerate() {
                repo.ok(&format!("checkout {version} -o ../{number}"));
                write_model(&repo, "../expected", &checkpoint(number as u64, 2048));
                assert!(tree(&repo.path(&format!("../{number}"))) == tree(&repo.path("../expected")));
            }
            repo.ok(case.command);
            assert!(tree(&repo.path(case.result)) == tree(&undisturbed.path(case.result)));
            assert_eq!(repo.git("status --porcelain"), undisturbed.git("status --porcelain"));
            assert_eq!(repo.git("ls-files --stage"), undisturbed.git("ls-files --stage"));
            repo.ok("fsck");
            has_struck
        };
        let points = (1..).flat_map(|step| (0..MODES.len()).map(move |mode| (step, mode)));
        let count = points.filter(|&(step, mode)| is_chosen(step, mode)).take_while(|&(step, mode)| {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| survives(step, MODES[mode])));
            outcome.unwrap_or_else(|_| panic!("`{}` after {} at step {step}", case.command, MODES[mode]))
        });
        let count = count.count();
        println!("{}: {count} fault points", case.command);
        assert!(count > 3, "the faulty disk saw too little of `{}`", case.command);
        count
    };
    CASES.par_iter().map(of_case).sum()
}

#[test]
fn a_sample_of_faults_loses_nothing() {
    run_all(|step, mode| step % 3 == 0 && step % MODES.len() == mode);
}

#[test]
#[ignore = "takes minutes; .ci/run runs it"]
fn no_fault_at_any_step_loses_anything() {
    println!("{} fault points in all", run_all(|_, _| true));
}

#[test]
fn eight_processes_at_once_lose_nothing() {
    let repo = history();
    let job = |worker: usize, round: usize| {
        let name = format!("made-{worker}-{round}");
        match worker % 4 {
            0 => {
                write_model(&repo, &name, &checkpoint((10 + 4 * worker + round) as u64, 2048));
                repo.ok(&format!("commit -m Add {name}"));
            }
            1 => {
                repo.write(&format!("../{name}.yml"), LINEAR.replace("0.7", &format!("0.{worker}{round}")));
                repo.ok(&format!("merge ../{name}.yml -o {name} --no-verify"));
            }
            2 => [&format!("checkout model -o ../{name}"), "fsck", "du", "status"]
                .into_iter()
                .for_each(|read| _ = repo.ok(read)),
            _ => _ = repo.ok("gc --grace-days 0"),
        }
    };
    std::thread::scope(|scope| {
        (0..8).for_each(|worker| _ = scope.spawn(move || (0..3).for_each(|round| job(worker, round))))
    });

    assert_eq!(repo.git("status --porcelain"), "");
    assert_eq!(repo.json("fsck")["absent"], serde_json::json!([]));
    for name in [0, 1, 4, 5].into_iter().flat_map(|worker| (0..3).map(move |round| format!("made-{worker}-{round}"))) {
        repo.ok(&format!("checkout HEAD:{name} -o ../out"));
        assert!(tree(&repo.path("../out")) == tree(&repo.path(&name)), "{name}");
    }
}
