//! Preloaded into scruple, this fails one of its writes or cuts the power there. Linux only.
//!
//! `FAULT=MODE:STEP` names the step, counting from 1 every call that changes something under
//! `FAULT_ROOT`. When it strikes, it creates `FAULT_ROOT/../struck`. git runs undisturbed.
#![cfg(target_os = "linux")]
#![allow(clippy::missing_safety_doc)]

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

unsafe extern "C" {
    fn dlsym(handle: isize, name: *const c_char) -> *const c_void;
    fn __errno_location() -> *mut c_int;
    safe fn raise(signal: c_int) -> c_int;
}

const RTLD_NEXT: isize = -1;
const O_CREAT: c_int = 0o100;
const EIO: c_int = 5;
const ENOSPC: c_int = 28;
const SIGKILL: c_int = 9;

enum Step {
    Create,
    Write,
    Sync,
    Rename(PathBuf),
    Remove,
}

/// A change to a folder that no sync has covered.
struct Naming {
    path: PathBuf,
    /// A link to the file that had the name before.
    before: Option<PathBuf>,
}

struct Disk {
    mode: String,
    steps_left: i64,
    root: PathBuf,
    /// Files with unsynced data, by inode, and how much of each is synced.
    dirty: HashMap<u64, (File, u64)>,
    namings: Vec<Naming>,
}

static DISK: LazyLock<Option<Mutex<Disk>>> = LazyLock::new(|| {
    std::env::current_exe().ok()?.ends_with("scruple").then_some(())?;
    let (fault, root) = (std::env::var("FAULT").ok()?, std::env::var("FAULT_ROOT").ok()?.into());
    let (mode, step) = fault.split_once(':')?;
    let (dirty, namings) = Default::default();
    Some(Mutex::new(Disk { mode: mode.into(), steps_left: step.parse().ok()?, root, dirty, namings }))
});

thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });

impl Disk {
    /// The error for this step, if the process lives to see one.
    fn strike(&mut self, needs_space: bool) -> Option<c_int> {
        self.steps_left -= 1;
        if self.steps_left != 0 {
            return (self.steps_left < 0 && self.mode == "full" && needs_space).then_some(ENOSPC);
        }
        fs::write(self.root.with_file_name("struck"), "").unwrap();
        match self.mode.as_str() {
            "error" => return Some(EIO),
            "full" => return needs_space.then_some(ENOSPC),
            "drop" => {
                self.spoil_data(|file, synced, _| file.set_len(synced));
                self.undo_namings();
            }
            "tear" => self.spoil_data(|file, synced, len| {
                file.write_all_at(&vec![0; (len - synced).div_ceil(2) as usize], synced)
            }),
            _ => {}
        }
        Some(raise(SIGKILL))
    }

    fn spoil_data(&self, spoil: impl Fn(&File, u64, u64) -> std::io::Result<()>) {
        for (file, synced) in self.dirty.values() {
            let before = file.metadata().unwrap();
            spoil(file, *synced, before.len()).and_then(|()| file.set_modified(before.modified()?)).unwrap();
        }
    }

    fn undo_namings(&self) {
        for Naming { path, before } in self.namings.iter().rev() {
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
            if let Some(before) = before {
                fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::rename(before, path)).unwrap();
            }
        }
    }

    fn name(&mut self, path: &Path) {
        let link = self.root.with_file_name(format!("before-{}-{}", self.steps_left, self.namings.len()));
        if !path.is_dir() {
            self.namings.push(Naming { path: path.into(), before: fs::hard_link(path, &link).ok().map(|()| link) });
        }
    }

    /// Notes what the step is about to do.
    fn follow(&mut self, step: Step, path: &Path) {
        let inode = path.metadata().map_or(0, |file| file.ino());
        match step {
            Step::Create | Step::Remove => self.name(path),
            Step::Rename(to) => self.name(&to),
            Step::Write => {
                if let Ok(file) = File::options().write(true).open(path) {
                    let len = file.metadata().unwrap().len();
                    self.dirty.entry(inode).or_insert((file, len));
                }
            }
            Step::Sync => {
                self.dirty.remove(&inode);
                self.namings.retain(|naming| naming.path.parent() != Some(path));
            }
        }
    }
}

fn outside_hooks<T>(work: impl FnOnce(&Mutex<Disk>) -> Option<T>) -> Option<T> {
    (!IS_INSIDE.replace(true)).then_some(())?;
    let result = DISK.as_ref().and_then(work);
    IS_INSIDE.set(false);
    result
}

fn intercept<T: From<i8>>(describe: impl FnOnce() -> Option<(Step, PathBuf)>, call: impl Fn() -> T) -> T {
    let outcome = outside_hooks(|disk| {
        let (step, path) = describe()?;
        let mut disk = disk.lock().unwrap();
        path.starts_with(&disk.root).then_some(())?;
        let error = disk.strike(matches!(step, Step::Create | Step::Write));
        let result = error.map_or_else(|| (disk.follow(step, &path), call()).1, |_| T::from(-1));
        Some((result, error.or(std::io::Error::last_os_error().raw_os_error())?))
    });
    let Some((result, errno)) = outcome else { return call() };
    // SAFETY: libc gives each thread its own errno.
    unsafe { *__errno_location() = errno };
    result
}

fn open_file(descriptor: c_int) -> Option<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{descriptor}")).ok()
}

fn named(path: *const c_char) -> PathBuf {
    // SAFETY: libc's callers pass C strings.
    unsafe { CStr::from_ptr(path) }.to_string_lossy().as_ref().into()
}

macro_rules! hooks {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $describe:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: this is libc's function of the same name and type, with the caller's arguments.
            let real: extern "C" fn($($type),*) -> $result =
                unsafe { std::mem::transmute(dlsym(RTLD_NEXT, concat!(stringify!($name), "\0").as_ptr().cast())) };
            intercept(|| $describe, || real($($argument),*))
        }
    )*};
}

hooks! {
    open64(path: *const c_char, flags: c_int, mode: u32) -> c_int =
        (flags & O_CREAT != 0 && !named(path).exists()).then(|| (Step::Create, named(path)));
    mkdir(path: *const c_char, mode: u32) -> c_int = (!named(path).exists()).then(|| (Step::Create, named(path)));
    write(file: c_int, bytes: *const u8, len: usize) -> isize = Some((Step::Write, open_file(file)?));
    pwrite64(file: c_int, bytes: *const u8, len: usize, at: i64) -> isize = Some((Step::Write, open_file(file)?));
    fsync(file: c_int) -> c_int = Some((Step::Sync, open_file(file)?));
    fdatasync(file: c_int) -> c_int = Some((Step::Sync, open_file(file)?));
    rename(from: *const c_char, to: *const c_char) -> c_int = Some((Step::Rename(named(to)), named(from)));
    unlink(path: *const c_char) -> c_int = Some((Step::Remove, named(path)));
    unlinkat(folder: c_int, path: *const c_char, flags: c_int) -> c_int =
        Some((Step::Remove, open_file(folder).unwrap_or_default().join(named(path))));
}

/// The last step of every command is its exit: the power may fail just after it.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn at_exit() {
        outside_hooks(|disk| disk.lock().unwrap().strike(false));
    }
    at_exit
};
