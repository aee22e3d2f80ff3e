//! Runs generated programs under bubblewrap: no network, none of the user's files, and bounded
//! time, memory and processes. `judge.py` sets the bounds from inside.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use crate::parallel::in_flight;
use crate::workshop::Workshop;
use crate::{Error, Result, program};

const JUDGE: &str = include_str!("judge.py");
/// Prints the interpreter's name, then its own path, then the other paths that it needs.
const DESCRIBE: &str = "import importlib.util as u, os, sys
print('Python %d.%d' % sys.version_info[:2] + ' with numpy' * bool(u.find_spec('numpy')))
print(sys.executable, os.path.realpath(sys.executable), os.path.join(sys.prefix, 'pyvenv.cfg'), sep='\\n')
print(*(os.path.join(p, d) for p in {sys.prefix, sys.base_prefix} for d in ('lib', 'lib64')), sep='\\n')";
const SYSTEM: [&str; 5] = ["/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache"];
const TEMPORARY_BYTES: usize = 64 << 20;
/// human-eval runs this many at once. A program that hangs mostly waits, so fewer would be slower.
const FEWEST_WORKERS: usize = 4;

pub struct Sandbox {
    /// The interpreter's version, and whether programs can import numpy.
    pub python: String,
    bubblewrap: PathBuf,
    paths: Vec<PathBuf>,
}

/// One sandbox, which judges one program after another. It is stopped when this is dropped.
struct Worker(Child);

impl Worker {
    /// The line that `judge.py` answers with, or else what it said as it died.
    fn ask(&mut self, line: &str) -> String {
        let (Some(input), Some(output)) = (&mut self.0.stdin, &mut self.0.stdout) else {
            unreachable!("they are piped")
        };
        let mut answer = String::new();
        let _ = input
            .write_all(format!("{line}\n").as_bytes())
            .and_then(|()| BufReader::new(output).read_line(&mut answer));
        if answer.is_empty() {
            let _ = self.0.stderr.as_mut().map(|errors| errors.take(2000).read_to_string(&mut answer));
        }
        answer.trim().into()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn unavailable(why: impl std::fmt::Display) -> Error {
    Error::environment("there is no sandbox for generated code, so none is run")
        .cause(why)
        .hint("on Linux, install bubblewrap and Python 3, and allow unprivileged user namespaces; SCRUPLE_BWRAP and SCRUPLE_PYTHON name others")
}

impl Sandbox {
    pub fn find() -> Result<Self> {
        let bubblewrap = program::find("bwrap", "SCRUPLE_BWRAP").ok_or_else(|| unavailable("bwrap was not found"))?;
        let python = program::find("python3", "SCRUPLE_PYTHON").ok_or_else(|| unavailable("python3 was not found"))?;
        let described =
            Command::new(python).args(["-I", "-c", DESCRIBE]).stdin(Stdio::null()).output().map_err(unavailable)?;
        let lines = String::from_utf8_lossy(&described.stdout);
        let (python, paths) =
            lines.split_once('\n').ok_or_else(|| unavailable(String::from_utf8_lossy(&described.stderr)))?;
        let sandbox = Self { python: python.into(), bubblewrap, paths: paths.lines().map(PathBuf::from).collect() };
        match sandbox.start()?.ask("null") {
            answer if answer == "ready" => Ok(sandbox),
            answer => Err(unavailable(answer)),
        }
    }

    fn start(&self) -> Result<Worker> {
        let mut command = Command::new(&self.bubblewrap);
        command.env_clear().envs([
            ("PYTHONHASHSEED", "0"),
            ("OMP_NUM_THREADS", "1"),
            ("OPENBLAS_NUM_THREADS", "1"),
            ("LANG", "C.UTF-8"),
        ]);
        command.args(["--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--cap-drop", "ALL"]);
        command.args(["--die-with-parent", "--new-session", "--as-pid-1"]);
        command.args([
            "--size",
            &TEMPORARY_BYTES.to_string(),
            "--tmpfs",
            "/work",
            "--chdir",
            "/work",
            "--symlink",
            "work",
            "/tmp",
        ]);
        ["/dev/null", "/dev/urandom"].into_iter().for_each(|device| _ = command.args(["--dev-bind", device, device]));
        let (interpreter, real) = (&self.paths[0], self.paths.get(1).unwrap_or(&self.paths[0]));
        for path in SYSTEM.iter().map(PathBuf::from).chain(self.paths[1..].iter().cloned()) {
            command.arg("--ro-bind-try").args([&path, &path]);
        }
        if interpreter != real {
            command.arg("--symlink").args([real, interpreter]);
        }
        command.args(["--remount-ro", "/", "--"]).arg(interpreter).args(["-s", "-B", "-c", JUDGE]);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map(Worker)
            .map_err(unavailable)
    }

    /// Whether each of `count` programs passes. `job` gives one as a line for `judge.py`.
    pub fn judge(
        &self,
        count: usize,
        job: &(dyn Fn(usize) -> String + Sync),
        name: &(dyn Fn(usize) -> String + Sync),
        workshop: &Workshop,
    ) -> Result<Vec<bool>> {
        let task = workshop.task("Running the programs", count);
        in_flight(count, rayon::current_num_threads().max(FEWEST_WORKERS), |idle: &mut Option<Worker>, at| {
            let mut worker = idle.take().map_or_else(|| self.start(), Ok)?;
            let verdict = worker.ask(&job(at));
            match verdict.as_str() {
                "failed" | "passed" => *idle = Some(worker),
                // Whatever the program left behind goes with its sandbox.
                "failed, untidy" | "passed, untidy" => {}
                other => {
                    return Err(Error::environment(format!(
                        "the judge failed on task {}, so nothing was scored",
                        name(at)
                    ))
                    .cause(other)
                    .hint(
                        "the answers are kept; check the task and the machine's memory, then run the command again",
                    ));
                }
            }
            task.advance(1);
            Ok(verdict.starts_with("passed"))
        })
    }
}
