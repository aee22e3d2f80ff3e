//! The whole job on two small real models, through the same code as commands that are typed.

use std::path::PathBuf;

use clap::Parser;
use serde_json::{Value, json};

use super::args::{Cli, Global};
use super::{Output, commands, print};
use crate::repo::Repo;
use crate::report::Conclusion;
use crate::{Error, IoContext, Result};

const RECIPE: &str = "\
merge_method: slerp
base_model: models/base
models:
  - model: models/base
  - model: models/chat
parameters:
  t: 0.5
dtype: bfloat16
";

struct Tour {
    global: Global,
    steps: Vec<Value>,
}

impl Tour {
    fn show(&self, text: &str) -> Result<()> {
        if self.global.json { Ok(()) } else { print(text) }
    }

    fn explain(&self, comment: &str) -> Result<()> {
        self.show(&format!("\n# {comment}\n"))
    }

    /// Runs a command that may conclude anything. No argument holds a space.
    fn attempt(&mut self, arguments: &str) -> Result<Output> {
        let line = format!("scruple {arguments}");
        self.show(&format!("\n$ {line}\n"))?;
        let command = Cli::try_parse_from(line.split(' ')).expect("the tour's commands are valid").command;
        let output = commands::run(command, &self.global)?;
        self.show(&output.text)?;
        self.steps.push(json!({ "command": line, "exit": output.conclusion as u8, "result": output.json }));
        Ok(output)
    }

    fn run(&mut self, arguments: &str) -> Result<Value> {
        let output = self.attempt(arguments)?;
        if output.conclusion == Conclusion::Done {
            return Ok(output.json);
        }
        Err(Error::environment(format!("the tour stopped, because `scruple {arguments}` did not succeed")))
    }

    fn git(&self, repo: &Repo, arguments: &[&str]) -> Result<()> {
        let quoted: Vec<_> = arguments
            .iter()
            .map(|word| if word.contains(' ') { format!("\"{word}\"") } else { (*word).into() })
            .collect();
        self.show(&format!("\n$ git {}\n", quoted.join(" ")))?;
        repo.git(arguments)
    }

    fn score(&mut self) -> Result<()> {
        self.run("eval builds/blend.gguf --battery batteries/prose.txt")?;
        self.run("eval builds/blend.gguf --battery batteries/recall.jsonl").map(drop)
    }
}

/// The folder that was named, or else the first free one of `scruple-tour`, `scruple-tour-2` and so on.
fn choose_folder(named: Option<PathBuf>, global: &Global) -> Result<PathBuf> {
    let is_free = |name: &PathBuf| {
        let path = global.folder.join(name);
        path.read_dir().map_or(!path.exists(), |mut entries| entries.next().is_none())
    };
    match named {
        Some(name) if is_free(&name) => Ok(name),
        Some(name) => {
            Err(Error::input(format!("{} is not empty", name.display())).hint("give the tour a new or empty folder"))
        }
        None => {
            let numbered = (2..).map(|number| format!("scruple-tour-{number}"));
            Ok(["scruple-tour".to_owned()]
                .into_iter()
                .chain(numbered)
                .map(PathBuf::from)
                .find(is_free)
                .expect("some name is free"))
        }
    }
}

pub fn run(named: Option<PathBuf>, global: &Global) -> Result<Output> {
    let name = choose_folder(named, global)?;
    let folder = global.folder.join(&name);
    let mut tour = Tour { global: Global { folder: folder.clone(), ..global.clone() }, steps: Vec::new() };
    tour.show(&format!(
        "# A scruple repository is an ordinary git repository.\n\n$ scruple init {0} && cd {0}\n",
        name.display()
    ))?;
    tour.show(&Output::of(&Repo::init(&folder, true, None, std::sync::Arc::new(crate::progress::Silent))?)?.text)?;
    let repo = Repo::open(&folder, global.progress())?;
    if repo.require_identity().is_err() {
        tour.explain("git has no name for you yet, so this one repository gets a stand-in.")?;
        tour.git(&repo, &["config", "user.name", "scruple tour"])?;
        tour.git(&repo, &["config", "user.email", "tour@example.invalid"])?;
    }

    tour.explain("Keep two real models. Git gets small records; the store gets the weights.")?;
    tour.run("import hf://HuggingFaceTB/SmolLM2-135M -o models/base")?;
    tour.run("import hf://HuggingFaceTB/SmolLM2-135M-Instruct -o models/chat --parent models/base")?;
    tour.run("diff models/base models/chat")?;

    tour.explain("Merge them with a mergekit recipe. Every build is verified.")?;
    tour.show(&format!("\n$ cat > blend.yml <<EOF\n{RECIPE}EOF\n"))?;
    std::fs::write(folder.join("blend.yml"), RECIPE).cannot("write", &folder.join("blend.yml"))?;
    tour.git(&repo, &["add", "blend.yml"])?;
    tour.run("commit -m Recipe")?;
    tour.run("merge blend.yml -o models/blend")?;

    tour.explain("Build an 8-bit GGUF, and score it on a text and on tasks.")?;
    tour.run("convert models/blend -o builds/blend-bf16.gguf --no-checkout")?;
    tour.run("quantize builds/blend-bf16.gguf --type Q8_0 -o builds/blend.gguf")?;
    tour.run("battery add text -o batteries/prose.txt")?;
    tour.run("battery add lambada -o batteries/recall.jsonl")?;
    tour.score()?;
    tour.git(&repo, &["branch", "release"])?;

    tour.explain("Try to replace it with a 4-bit build, straight from the checkpoint.")?;
    tour.run("quantize models/blend --type Q4_0 -o builds/blend.gguf")?;
    tour.score()?;

    tour.explain("Is the difference real? From here on, only records are read.")?;
    let duel = tour.run("duel release:builds/blend.gguf builds/blend.gguf")?;
    tour.run("ledger")?;
    tour.attempt("gate --base release")?;

    tour.explain("Follow the verdict back to the files that were downloaded.")?;
    tour.run(&format!("trace {}", &duel["id"].as_str().unwrap_or_default()[..12]))?;
    tour.run("log --graph")?;

    tour.explain("Every version is still in the store, and intact.")?;
    tour.run("status")?;
    tour.run("du")?;
    tour.run("fsck")?;
    let text = format!("\nThe repository is in {}. `scruple --help` lists what else to try there.\n", name.display());
    Ok(Output {
        text,
        json: json!({ "root": repo.root.to_string_lossy(), "steps": tour.steps }),
        conclusion: Conclusion::Done,
    })
}
