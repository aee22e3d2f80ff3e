//! Runs the user's own git, so that their identity, signing, hooks and repository format apply.

use std::io::{IsTerminal, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use super::lock::{HELD_VARIABLE, Lock};
use crate::{Error, IoContext, Result};

pub struct Git {
    pub folder: PathBuf,
}

fn unavailable(error: std::io::Error) -> Error {
    Error::environment("cannot run git").cause(error).hint("install git 2.31 or newer, and put it on PATH")
}

fn failure(args: &[&str], message: &[u8]) -> Error {
    let verb = args.iter().find(|arg| !arg.starts_with('-')).unwrap_or(&"");
    Error::environment(format!("git {verb} failed")).cause(String::from_utf8_lossy(message).trim())
}

/// git names the absent side of a change with zeros, however many.
pub const ABSENT: &str = "0";

/// The NUL-separated fields of git's `-z` output. Names that are not UTF-8 cannot be scruple's.
pub fn fields(output: &[u8]) -> impl Iterator<Item = &str> {
    output.split(|&byte| byte == 0).map(|field| std::str::from_utf8(field).unwrap_or("\u{fffd}"))
}

impl Git {
    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new("git");
        command.current_dir(&self.folder).env("GIT_OPTIONAL_LOCKS", "0").env("GIT_FLUSH", "0").stdin(Stdio::null());
        // git's default syncs packs only, so a power cut could lose a commit.
        command.args(["-c", "core.fsync=added,reference", "-c", "core.fsyncMethod=batch"]).args(args);
        command
    }

    pub fn output(&self, args: &[&str]) -> Result<Output> {
        self.command(args).output().map_err(unavailable)
    }

    pub fn run(&self, args: &[&str]) -> Result<Vec<u8>> {
        let output = self.output(args)?;
        if output.status.success() { Ok(output.stdout) } else { Err(failure(args, &output.stderr)) }
    }

    /// The answer to a question that may have none.
    pub fn ask(&self, args: &[&str]) -> Result<Option<String>> {
        let output = self.output(args)?;
        Ok(output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim_end_matches('\n').into()))
    }

    /// The commit that a revision names.
    pub fn commit_id(&self, revision: &str) -> Result<Option<String>> {
        self.ask(&["rev-parse", "--verify", "--quiet", "--end-of-options", &format!("{revision}^{{commit}}")])
    }

    /// The contents of blobs, in order. One that is missing is empty.
    pub fn blobs(&self, ids: &[&str]) -> Result<Vec<Vec<u8>>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        // git would scan its packs again each time that it failed to find one of these.
        let is_absent = |id: &str| id.bytes().all(|digit| digit == b'0');
        let asked: String = ids.iter().filter(|id| !is_absent(id)).flat_map(|id| [id, "\n"]).collect();
        let args = ["cat-file", "--batch", "--buffer"];
        let mut command = self.command(&args);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(unavailable)?;
        let mut input = child.stdin.take().expect("it is piped");
        let output = std::thread::scope(|scope| {
            // If git stops reading, its exit status says why.
            scope.spawn(move || input.write_all(asked.as_bytes()));
            child.wait_with_output().map_err(unavailable)
        })?;
        let mut rest = &output.stdout[..];
        let mut next = || {
            let header = rest.split_off(..rest.iter().position(|&byte| byte == b'\n')? + 1)?;
            match String::from_utf8_lossy(header).split_whitespace().nth(2).and_then(|size| size.parse::<usize>().ok())
            {
                Some(size) => Some(rest.split_off(..size + 1)?[..size].to_vec()),
                None => Some(Vec::new()),
            }
        };
        let blobs = ids.iter().map(|id| if is_absent(id) { Some(Vec::new()) } else { next() });
        blobs.collect::<Option<_>>().ok_or_else(|| failure(&args, &output.stderr))
    }

    /// Runs a command that changes the repository, on exactly `paths` if any are given.
    ///
    /// It gets a process group of its own, files for output, and a share in `lock`. So if scruple
    /// is killed, git still finishes, leaves no lock of its own, and the next writer waits for it.
    pub fn write(&self, args: &[&str], paths: &[String], lock: &Lock) -> Result<()> {
        let temporary = &std::env::temp_dir();
        let mut list = tempfile::NamedTempFile::new().cannot("write in", temporary)?;
        paths.iter().try_for_each(|path| write!(list, ":(literal){path}\0")).cannot("write in", temporary)?;
        let mut log = tempfile::tempfile().cannot("write in", temporary)?;
        let mut command = self.command(args);
        command.env(HELD_VARIABLE, &lock.path);
        if !paths.is_empty() {
            command.arg("--pathspec-file-nul").arg("--pathspec-from-file").arg(list.path());
        }
        // Outside the terminal's group, a prompt for a signing key would stop git for good.
        let may_prompt = std::io::stdin().is_terminal()
            && self.ask(&["config", "--bool", "commit.gpgSign"])?.as_deref() == Some("true");
        if !may_prompt {
            command.process_group(0);
        }
        let mut run =
            || command.stdin(lock.file.try_clone()?).stdout(log.try_clone()?).stderr(log.try_clone()?).status();
        if run().map_err(unavailable)?.success() {
            return Ok(());
        }
        let mut message = Vec::new();
        log.rewind().and_then(|()| log.read_to_end(&mut message)).cannot("read from", temporary)?;
        Err(failure(args, &message))
    }

    pub fn at(folder: &Path) -> Self {
        Self { folder: folder.into() }
    }
}
