//! The command line: parse arguments, call the library, print the result.

mod args;
mod commands;
mod judge;
mod quantize;
mod share;
mod sweep;
mod terminal;
mod tour;
mod values;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use serde_json::{Value, json};

use crate::progress::{Progress, Silent};
use crate::report::{Conclusion, Page, Report};
use crate::{Error, Fault, Result};
use args::{Cli, Global};

/// A finished command's result, in both forms.
struct Output {
    text: String,
    json: Value,
    conclusion: Conclusion,
}

impl Output {
    fn of(report: &impl Report) -> Result<Self> {
        let mut page = Page::default();
        report.write(&mut page);
        let json = serde_json::to_value(report)
            .map_err(|error| Error::input("the result cannot be written as JSON").cause(error))?;
        Ok(Self { text: page.text, json, conclusion: report.conclusion() })
    }
}

impl Global {
    fn progress(&self) -> Arc<dyn Progress> {
        if self.quiet { Arc::new(Silent) } else { Arc::new(terminal::Terminal::new()) }
    }
}

/// A reader that has gone, as `head` does, is no error.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::environment("cannot write the result").cause(error))
        }
        _ => Ok(()),
    }
}

fn run(Cli { command, global }: Cli) -> Result<Conclusion> {
    if let Some(threads) = global.threads {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.into()).build_global();
        pool.map_err(|error| Error::environment(format!("cannot start {threads} threads")).cause(error))?;
    }
    let output = commands::run(command, &global)?;
    print(&if global.json { format!("{:#}\n", output.json) } else { output.text })?;
    Ok(output.conclusion)
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let wants_json = cli.global.json;
    let Error { fault, message, cause, hint } = match run(cli) {
        Ok(conclusion) => return ExitCode::from(conclusion as u8),
        Err(error) => error,
    };
    let code = match fault {
        Fault::Damage => 1,
        Fault::Input => 2,
        Fault::Environment => 4,
    };
    terminal::say("error", &message);
    cause.iter().for_each(|cause| terminal::say("cause", cause));
    hint.iter().for_each(|hint| terminal::say("hint", hint));
    if wants_json {
        let _ = print(&format!("{:#}\n", json!({ "error": message, "cause": cause, "hint": hint, "exit": code })));
    }
    ExitCode::from(code)
}
