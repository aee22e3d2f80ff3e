//! Commands that read history, at 10,000 records and at ten times that, and a model of 100,000 tensors.
//!
//! Each record has a commit of its own, as it would have from real use. Run with `cargo bench`.

use std::fs;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use scruple::format::{Files, MemoryBlob};
use scruple::progress::Silent;
use scruple::random::Stream;
use scruple::record::*;
use scruple::store::Store;
use serde_json::json;

const SCRUPLE: &str = env!("CARGO_BIN_EXE_scruple");
const COMMANDS: [&str; 5] = ["status", "log", "trace builds/9/99", "ledger", "gate --base HEAD~100"];
const TASKS: usize = 200;

fn command(folder: &Path, program: &str, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(folder).args(arguments.split(' ')).stdout(Stdio::null()).env("GIT_CONFIG_GLOBAL", "/dev/null");
    for role in ["AUTHOR", "COMMITTER"] {
        command
            .env(format!("GIT_{role}_NAME"), "benchmark")
            .env(format!("GIT_{role}_EMAIL"), "benchmark@example.invalid");
    }
    command
}

fn seconds(folder: &Path, program: &str, arguments: &str) -> f64 {
    let start = Instant::now();
    assert!(command(folder, program, arguments).status().unwrap().success(), "{program} {arguments} failed");
    start.elapsed().as_secs_f64()
}

fn repository() -> tempfile::TempDir {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    seconds(folder.path(), SCRUPLE, "init .");
    folder
}

/// Lineages of a hundred artifacts, each with a verification and eight scores.
fn write_history(folder: &Path, artifacts: usize) {
    let mut git = command(folder, "git", "fast-import --quiet").stdin(Stdio::piped()).spawn().unwrap();
    let (mut stream, mut from) = (BufWriter::new(git.stdin.take().unwrap()), "from main^0\n");
    let mut commit = |operation, inputs, result, path: Option<&str>| {
        let record = Record::new(Statement {
            operation,
            inputs,
            parameters: json!({ "norm_margin": 0.2 }),
            recipe: None,
            result,
        });
        let (id, text) = (record.id().to_string(), String::from_utf8_lossy(record.bytes()).into_owned());
        let header = "commit refs/heads/main\ncommitter benchmark <benchmark@example.invalid> 0 +0000\ndata 4\nStep";
        write!(stream, "{header}\n{}", std::mem::take(&mut from)).unwrap();
        for file in [format!(".scruple/records/{}/{id}.json", &id[..2])]
            .into_iter()
            .chain(path.map(|path| format!("{path}.meta.json")))
        {
            write!(stream, "M 100644 inline {file}\ndata {}\n{text}", text.len()).unwrap();
        }
        record
    };
    let store = Store::open(&folder.join(".git/scruple"), std::sync::Arc::new(scruple::progress::Silent));
    let stored = |path: &str, inputs| {
        let artifact =
            store.put(&Files::single(MemoryBlob::shared(path, path)), &Default::default(), "", &Silent).unwrap();
        store.publish().unwrap();
        (inputs, Product::Artifact(Artifact { kind: Kind::Gguf, ..artifact }))
    };
    let (inputs, result) = stored("battery", Vec::new());
    let (battery, mut parent) = (commit(Operation::Import, inputs, result, Some("battery")), None);
    for number in 0..artifacts {
        let path = format!("builds/{}/{}", number / 100, number % 100);
        let (inputs, result) = stored(&path, Vec::from_iter(parent.take().filter(|_| number % 100 > 0)));
        let build = commit(Operation::Import, inputs, result, Some(&path));
        let (subject, draws) = (build.as_input(Role::Subject), Stream::new(0, &path));
        let checks = scruple::verify::CHECKS.map(|name| Check {
            name: name.into(),
            outcome: CheckOutcome::Pass,
            detail: "sound".into(),
        });
        commit(
            Operation::Verify,
            vec![subject.clone()],
            Product::Verification(Verification { checks: checks.into() }),
            None,
        );
        for context in 1..=8 {
            let protocol = Protocol::new(battery.about(), ["lambada/1", "benchmark", "greedy"], context, TASKS);
            let outcomes = (0..TASKS as u64).map(|task| draws.at(task) >> context & 1 == 1).collect();
            let score = Score {
                protocol,
                identity: Identity::Verified,
                measure: Measure::Tasks(Tasks { outcomes, ..Tasks::default() }),
            };
            commit(
                Operation::Eval,
                vec![subject.clone(), battery.as_input(Role::Battery)],
                Product::Score(score),
                None,
            );
        }
        parent = Some(build.as_input(Role::Parent));
    }
    drop(stream);
    assert!(git.wait().unwrap().success());
    seconds(folder, "git", "reset -q --hard");
    seconds(folder, SCRUPLE, "checkout");
}

fn history(artifacts: usize) -> [f64; 5] {
    let folder = repository();
    write_history(folder.path(), artifacts);
    if artifacts == 1000 {
        let page = Path::new(env!("CARGO_TARGET_TMPDIR")).join("large-report.html");
        println!(
            "report of 1,000 builds: {:.2} s",
            seconds(folder.path(), SCRUPLE, &format!("report -o {}", page.display()))
        );
    }
    COMMANDS.map(|arguments| {
        let mut runs = [(); 3].map(|()| seconds(folder.path(), SCRUPLE, arguments));
        runs.sort_by(f64::total_cmp);
        runs[1]
    })
}

fn many_tensors() {
    let (folder, count) = (repository(), 100_000);
    for (seed, name) in ["a", "b"].into_iter().enumerate() {
        let entry = |at: u64| {
            (
                format!("layers.{}.part{}.weight", at / 100, at % 100),
                json!({ "dtype": "BF16", "shape": [128], "data_offsets": [256 * at, 256 * at + 256] }),
            )
        };
        let header = serde_json::Value::Object((0..count).map(entry).collect()).to_string();
        let stream = Stream::new(seed as u64, "weights");
        let data: Vec<_> =
            (0..32 * count).flat_map(|at| (stream.at(at) & 0xbfff_bfff_bfff_bfff).to_le_bytes()).collect();
        fs::write(folder.path().join(name), [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat())
            .unwrap();
    }
    fs::write(
        folder.path().join("r.yml"),
        "{merge_method: linear, models: [{model: a}, {model: b}], parameters: {weight: 1}}",
    )
    .unwrap();
    for arguments in
        ["commit -m Add a b", "checkout a -o out", "diff a b", "merge r.yml -o c --no-verify", "du", "fsck", "gc"]
    {
        println!("100,000 tensors, {arguments}: {:.2} s", seconds(folder.path(), SCRUPLE, arguments));
    }
    assert!(fs::read(folder.path().join("out")).unwrap() == fs::read(folder.path().join("a")).unwrap());
}

fn main() -> ExitCode {
    many_tensors();
    let usual = history(1000);
    println!("10,000 records: {COMMANDS:?} take {usual:.3?} s");
    let (large, mut all_met) = (history(10_000), true);
    for ((name, usual), large) in COMMANDS.iter().zip(usual).zip(large) {
        let is_met = usual < 1.0 && large <= 10.0 * usual;
        all_met &= is_met;
        let word = if is_met { "met   " } else { "MISSED" };
        println!(
            "{word}  {name}: {usual:.3} s (under 1), and {:.1} times that at 100,000 records (at most 10)",
            large / usual
        );
    }
    if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
