//! A temporary repository, and the real binary run in it with an empty environment.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::tiny::{Tiny, Weights, read_weights};

pub struct Sandbox {
    /// Holds the repository, and room outside it.
    pub home: tempfile::TempDir,
    pub root: PathBuf,
    pub environment: BTreeMap<&'static str, String>,
}

pub struct Run {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    /// Checks the exit code, and that the output mentions each of `words`.
    #[track_caller]
    pub fn is(self, code: i32, words: &[&str]) -> Self {
        let all = format!("{}{}", self.stdout, self.stderr);
        assert_eq!(self.code, code, "{all}");
        words.iter().for_each(|word| assert!(all.contains(word), "{word:?} is not in:\n{all}"));
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {}{}", self.stdout, self.stderr))
    }
}

pub fn golden(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("golden").join(path)
}

/// `FUZZ=100 cargo test` makes each fuzzer run a hundred times as long.
pub fn fuzz_rounds(usual: usize) -> usize {
    usual * std::env::var("FUZZ").map_or(1, |factor| factor.parse().unwrap())
}

/// Every file below a folder, by relative path.
pub fn tree(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let files = walkdir::WalkDir::new(folder)
        .follow_links(true)
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_file());
    files
        .map(|file| {
            (file.path().strip_prefix(folder).unwrap().to_string_lossy().into(), fs::read(file.path()).unwrap())
        })
        .collect()
}

impl Sandbox {
    /// A folder that is not a repository yet.
    pub fn bare() -> Self {
        let home = tempfile::tempdir().unwrap();
        let root = home.path().canonicalize().unwrap().join("repo");
        fs::create_dir(&root).unwrap();
        fs::write(
            home.path().join(".gitconfig"),
            "[user]\nname = Test\nemail = test@example.invalid\nuseConfigOnly = true\n",
        )
        .unwrap();
        let environment = [
            ("HOME", home.path().to_string_lossy().into()),
            ("PATH", std::env::var("PATH").unwrap()),
            ("GIT_CONFIG_NOSYSTEM", "1".into()),
            ("HF_HUB_OFFLINE", "1".into()),
        ];
        Self { home, root, environment: environment.into() }
    }

    pub fn new() -> Self {
        let sandbox = Self::bare();
        sandbox.ok("init .");
        sandbox
    }

    /// A repository with these models committed.
    pub fn with(models: &[(&str, &Tiny)]) -> Self {
        let sandbox = Self::new();
        models.iter().for_each(|(name, model)| model.write(&sandbox.path(name)));
        sandbox.ok(&format!("commit -m Models {}", models.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(" ")));
        sandbox
    }

    /// With one more model, in a commit of its own.
    pub fn and(self, (name, model): (&str, &Tiny)) -> Self {
        model.write(&self.path(name));
        self.ok(&format!("commit -m Model {name}"));
        self
    }

    /// `base` and two fine-tunes of it, `a` and `b`.
    pub fn family() -> Self {
        let base = Tiny::new();
        Self::with(&[("base", &base), ("a", &base.tuned(1)), ("b", &base.tuned(2))])
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.join(relative)
    }

    pub fn write(&self, relative: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(relative).parent().unwrap()).unwrap();
        fs::write(self.path(relative), bytes).unwrap();
    }

    pub fn read(&self, relative: &str) -> Vec<u8> {
        fs::read(self.path(relative)).unwrap()
    }

    pub fn read_json(&self, relative: &str) -> Value {
        serde_json::from_slice(&self.read(relative)).unwrap()
    }

    pub fn weights(&self, model: &str) -> Weights {
        read_weights(&self.path(model))
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.root).env_clear().envs(&self.environment);
        command
    }

    pub fn scruple(&self) -> Command {
        self.command(env!("CARGO_BIN_EXE_scruple"))
    }

    pub fn finish(command: &mut Command) -> Run {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        assert!(!stderr.contains("panicked"), "{stderr}");
        Run { code: output.status.code().unwrap_or(-1), stdout, stderr }
    }

    /// Runs scruple with arguments that are separated by spaces.
    pub fn run(&self, arguments: &str) -> Run {
        Self::finish(self.scruple().args(arguments.split_whitespace()))
    }

    #[track_caller]
    pub fn ok(&self, arguments: &str) -> Run {
        self.run(arguments).is(0, &[])
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        self.ok(&format!("{arguments} --json")).json()
    }

    #[track_caller]
    pub fn id(&self, reference: &str) -> String {
        self.json(&format!("show {reference}"))["id"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn git(&self, arguments: &str) -> String {
        Self::finish(self.command("git").args(arguments.split_whitespace())).is(0, &[]).stdout
    }

    pub fn merge(&self, recipe: &str, arguments: &str) -> Run {
        fs::write(self.home.path().join("recipe.yml"), recipe).unwrap();
        self.run(&format!("merge ../recipe.yml {arguments}"))
    }

    /// The state of each tracked path, as `path:state`.
    pub fn states(&self) -> String {
        let status = self.json("status");
        let state = |entry: &Value| format!("{}:{}", entry["path"].as_str().unwrap(), entry["state"].as_str().unwrap());
        status["artifacts"].as_array().unwrap().iter().map(state).collect::<Vec<_>>().join(" ")
    }

    pub fn packs(&self) -> Vec<PathBuf> {
        let mut packs: Vec<_> = fs::read_dir(self.path(".git/scruple/packs"))
            .into_iter()
            .flatten()
            .map(|pack| pack.unwrap().path())
            .collect();
        packs.sort();
        packs
    }

    /// Runs something that must be refused with a hint, and must leave every file as it was.
    #[track_caller]
    pub fn refuses(&self, run: impl FnOnce(&Self) -> Run, code: i32, words: &[&str]) {
        let contents = || {
            let mut files = tree(&self.root);
            files.retain(|path, _| !path.ends_with("stat-cache.json") && !path.ends_with("scruple/users"));
            files
        };
        let before = contents();
        run(self).is(code, words).is(code, &["error: ", "hint: "]);
        let after = contents();
        let changed: Vec<_> =
            before.keys().chain(after.keys()).filter(|path| before.get(*path) != after.get(*path)).collect();
        assert!(changed.is_empty(), "a refused command changed {changed:?}");
    }

    #[track_caller]
    pub fn refuses_to(&self, arguments: &str, words: &[&str]) {
        self.refuses(|sandbox| sandbox.run(arguments), 2, words);
    }

    #[track_caller]
    pub fn refuses_recipe(&self, recipe: &str, words: &[&str]) {
        self.refuses(|sandbox| sandbox.merge(recipe, "-o out"), 2, words);
    }
}
