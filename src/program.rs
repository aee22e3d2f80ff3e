//! Finds and runs the other programs that scruple can use.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use crate::{Error, IoContext, Result};

/// The path in `variable`, or else the program of this name on PATH. A relative entry in PATH is
/// passed over, since it could be a file in a stranger's repository.
pub fn find(name: &str, variable: &str) -> Option<PathBuf> {
    let on_path = || {
        let folders = std::env::var_os("PATH")?;
        std::env::split_paths(&folders)
            .map(|folder| folder.join(name))
            .find(|path| path.is_absolute() && path.is_file())
    };
    std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from).or_else(on_path)
}

/// A program whose output is kept. It is stopped when this is dropped, and on Linux also when the
/// thread that started it is killed.
pub struct Running {
    child: Child,
    log: File,
    path: PathBuf,
}

impl Running {
    pub fn start(command: &mut Command) -> Result<Self> {
        let path = PathBuf::from(command.get_program());
        let log = tempfile::NamedTempFile::new().cannot("write in", &std::env::temp_dir())?;
        let writer = || File::options().append(true).open(log.path()).cannot("write", log.path());
        #[cfg(target_os = "linux")]
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            use rustix::process::{Signal, set_parent_process_death_signal};
            std::os::unix::process::CommandExt::pre_exec(command, || {
                Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
            });
        }
        let child = command.stdin(Stdio::null()).stdout(writer()?).stderr(writer()?).spawn();
        let child = child.map_err(|error| {
            Error::environment(format!("cannot run {}", path.display())).cause(error).hint("check that it is installed")
        })?;
        Ok(Self { child, log: log.into_file(), path })
    }

    /// `None` while it runs.
    pub fn status(&mut self) -> Result<Option<ExitStatus>> {
        self.child.try_wait().cannot("wait for", &self.path)
    }

    /// `None` if it is still running after `timeout`.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<ExitStatus>> {
        let Some(timeout) = timeout else { return self.child.wait().map(Some).cannot("wait for", &self.path) };
        let start = Instant::now();
        while self.status()?.is_none() && start.elapsed() < timeout {
            std::thread::sleep(Duration::from_millis(20));
        }
        self.status()
    }

    /// Standard output and error, so far.
    pub fn log(&mut self) -> String {
        let mut bytes = Vec::new();
        let _ = self.log.rewind().and_then(|()| self.log.read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// An error that shows the end of its output.
    pub fn failure(&mut self, what: &str) -> Error {
        let log = self.log();
        let lines: Vec<_> = log.lines().filter(|line| !line.trim().is_empty()).collect();
        Error::environment(format!("{} {what}", self.path.display()))
            .cause(format!("its last output was:\n{}", lines[lines.len().saturating_sub(6)..].join("\n")))
    }

    /// Its output, once it has ended well.
    pub fn finish(&mut self, timeout: Option<Duration>) -> Result<String> {
        match self.wait(timeout)? {
            Some(status) if status.success() => Ok(self.log()),
            Some(status) => Err(self.failure(&format!("ended with {status}"))),
            None => Err(self.failure("ran out of time")),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
