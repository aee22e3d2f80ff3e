//! Quantizes a small model two ways, scores both builds and duels them, in a new folder.
//!
//! `cargo run --release --example main_path -- FOLDER`

use std::path::PathBuf;
use std::sync::Arc;

use scruple::progress::Silent;
use scruple::quantize::{Goal, Mix, Request};
use scruple::repo::Repo;
use scruple::workflow::{self, Delivery, DuelOptions, EvalOptions, Recording};

const MODEL: &str = "hf://HuggingFaceTB/SmolLM2-135M-Instruct";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("name a new folder")?);
    Repo::init(&folder, true, None, Arc::new(Silent))?;
    let repo = &mut Repo::open(&folder, Arc::new(Silent))?;
    let delivery =
        |path| Delivery { path, recording: Recording::Commit, checkout: false, verify: Some(Default::default()) };

    workflow::add_battery(repo, "lambada", None, None, &delivery(repo.path("tasks")?))?;
    for mix in ["Q8_0", "Q4_0"] {
        let (request, build) = (Request::new(Goal::Mix(Mix::named(mix)?)), format!("{mix}.gguf"));
        workflow::quantize(repo, &[MODEL], request, &[delivery(repo.path(&build)?)])?;
        workflow::eval(repo, &build, "tasks", &EvalOptions::default(), Recording::Commit)?;
    }
    let dueled = workflow::duel(repo, ["Q8_0.gguf", "Q4_0.gguf"], &DuelOptions::default(), Recording::Commit)?;
    let pass = &dueled.duel.columns[0];
    println!("{} against {} of {}: {:?}, p = {:.3}", pass.a, pass.b, pass.n, dueled.duel.verdict, pass.p_adjusted);
    Ok(())
}
