//! The answers of a run so far, kept on disk so that a stopped run resumes.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::store::durable;
use crate::{Error, IoContext, Result, random};

/// One sample of one task. A file of these is what human-eval and EvalPlus take.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub task_id: String,
    /// What is judged.
    pub completion: String,
    #[serde(default)]
    pub sample: u32,
    /// The whole reply, if the completion is only a part of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finish_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<u64>,
}

pub struct Journal {
    file: File,
    path: PathBuf,
    /// Seeds the run's draws. Stopping a run and starting again does not change it.
    pub nonce: u64,
}

impl Journal {
    /// Also gives the answers that it holds.
    pub fn open(folder: &Path, name: &str) -> Result<(Self, Vec<Answer>)> {
        let (path, mut bytes) = (folder.join(name), Vec::new());
        durable::create_folder(folder)?;
        let mut file = File::options().read(true).append(true).create(true).open(&path).cannot("open", &path)?;
        file.try_lock()
            .map_err(|_| Error::input("another scruple is running this very evaluation").hint("wait for it to end"))?;
        file.read_to_end(&mut bytes).cannot("read", &path)?;
        // A line that a kill cut short is passed over, and its task is asked again.
        let lines = || bytes.split(|&byte| byte == b'\n');
        let known = lines().find_map(|line| serde_json::from_slice::<[u64; 1]>(line).ok());
        let journal = Self { nonce: known.map_or_else(random::nonce, |[nonce]| nonce), file, path };
        known.map_or_else(|| journal.append(&[journal.nonce]), |_| Ok(()))?;
        Ok((journal, lines().filter_map(|line| serde_json::from_slice(line).ok()).collect()))
    }

    pub fn append(&self, entry: &impl Serialize) -> Result<()> {
        (&self.file).write_all(format!("\n{}", crate::record::to_json(entry)).as_bytes()).cannot("write", &self.path)
    }

    /// A journal that is left behind only makes the next run resume.
    pub fn remove(self) {
        let _ = std::fs::remove_file(&self.path);
    }
}
