//! The server that answers for a build: one that scruple starts, or one that is running already.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::{Setup, Subject};
use crate::format::{Description, gguf, hex_digest};
use crate::record::Identity;
use crate::runtime::client::Client;
use crate::runtime::llama::{self, server};
use crate::{Error, IoContext, Result};

const DEFAULT_CONTEXT: usize = 8192;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(900);

pub enum Access {
    /// It is started for each stretch of tasks, so that two builds never share the GPU.
    Start(server::Settings),
    Running(Client),
}

pub struct Serving {
    pub access: Access,
    pub runtime: String,
    /// 0 if the server does not say.
    pub context: usize,
    pub identity: Identity,
    /// The `model` of a request.
    pub model: Option<String>,
    pub is_llama: bool,
}

/// Whether every llama-server here that maps a file of this path maps the one that is there now.
/// A server that was started before the file was replaced still serves the old bytes.
fn is_mapped_as_it_is(path: &Path) -> Option<bool> {
    let (inode, path) = (path.metadata().ok()?.ino().to_string(), path.canonicalize().ok()?);
    let maps = std::fs::read_dir("/proc").ok()?.flatten().map(|process| process.path());
    let maps = maps.filter(|process| {
        std::fs::read_to_string(process.join("comm")).is_ok_and(|name| name.starts_with("llama-server"))
    });
    let maps: String = maps.filter_map(|process| std::fs::read_to_string(process.join("maps")).ok()).collect();
    let lines = maps.lines().filter(|line| line.trim_end_matches(" (deleted)").ends_with(&*path.to_string_lossy()));
    lines
        .map(|line| line.split_whitespace().nth(4) == Some(&inode) && !line.ends_with("(deleted)"))
        .reduce(|a, b| a && b)
}

fn identity_of(path: &Path, subject: &Subject) -> Result<Identity> {
    if !path.is_absolute() || !path.is_file() || subject.hashes.is_empty() {
        return Ok(Identity::Declared);
    }
    let refuse = |why: String| {
        Error::input(format!("the server is not serving {}", subject.name))
            .cause(why)
            .hint("start it on this build, or leave out --server")
    };
    let digest = File::open(path).and_then(|mut file| hex_digest(&mut file, Sha256::new())).cannot("read", path)?;
    match (subject.hashes.iter().any(|hash| hash.to_string() == digest), is_mapped_as_it_is(path)) {
        (false, _) => Err(refuse(format!("it has loaded {}, which has other bytes", path.display()))),
        (_, Some(false)) => Err(refuse(format!("it loaded {} before that file was replaced", path.display()))),
        (_, Some(true)) if subject.hashes.len() == 1 => Ok(Identity::Verified),
        _ => Ok(Identity::Declared),
    }
}

impl Serving {
    pub fn of(Setup { subject, options, workshop, .. }: &Setup) -> Result<Self> {
        let (access, timeout) = (&options.access, options.access.timeout.unwrap_or(DEFAULT_TIMEOUT));
        let Some(url) = &access.server else {
            let Description::Gguf(metadata) = subject.as_gguf()?.description else { unreachable!("it is a GGUF file") };
            let trained =
                metadata.get(&format!("{}.context_length", metadata.text(gguf::ARCHITECTURE).unwrap_or_default()));
            let most = trained.and_then(gguf::Value::as_integer).map_or(DEFAULT_CONTEXT, |context| context as usize);
            let context = options.context.unwrap_or(DEFAULT_CONTEXT).min(most);
            let settings = server::Settings {
                context,
                parallel: options.parallel.unwrap_or(1),
                gpu_layers: access.gpu_layers,
                timeout,
            };
            let runtime = llama::SERVER.runtime(access.gpu_layers, &*workshop.progress)?;
            return Ok(Self {
                access: Access::Start(settings),
                runtime,
                context,
                identity: Identity::Verified,
                model: None,
                is_llama: true,
            });
        };
        let client = Client::new(url, access.api_key.clone(), timeout)?;
        client
            .check_health()
            .map_err(|error| error.hint("check that it is running, and SCRUPLE_API_KEY if it needs a key"))?;
        let properties = client.properties();
        let model = match (&access.server_model, &client.models().unwrap_or_default()[..]) {
            (Some(model), _) | (_, [model]) => Some(model.clone()),
            (_, []) => None,
            (_, several) => {
                return Err(Error::input("the server has several models")
                    .cause(crate::text::some_of(several))
                    .hint("name one with --server-model"));
            }
        };
        let served =
            properties.as_ref().and_then(|properties| properties.model_path.as_deref()).filter(|_| client.is_local);
        let named = properties.as_ref().map(|properties| format!("llama-server {}", properties.build));
        Ok(Self {
            identity: served.map_or(Ok(Identity::Declared), |path| identity_of(path, subject))?,
            runtime: access.label.clone().or(named).unwrap_or("an OpenAI-compatible server".into()),
            context: properties.as_ref().map_or(options.context.unwrap_or(0), |properties| properties.context),
            is_llama: properties.is_some(),
            access: Access::Running(client),
            model,
        })
    }
}
