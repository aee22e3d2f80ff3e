//! The three Hub requests that a download needs.

use std::fs::{self, OpenOptions};
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use serde_json::Value;
use sha2::Digest;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{home, is_commit, variable};
use crate::format::hex_digest;
use crate::progress::Task;
use crate::record::is_safe_path;
use crate::{Error, IoContext, Result};

/// A request that fails this many times in a row, with nothing gained, is given up.
const ATTEMPTS: u32 = 4;
/// A long download is cut off this often and resumed, which is how a stalled one is noticed.
const BODY_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_PAGES: usize = 100;

pub struct Listed {
    pub path: String,
    pub size: u64,
    /// SHA-256 for a large file, and git's blob id for a small one.
    pub hash: String,
}

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    repository: String,
}

fn escape(text: &str, keep: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) || keep.as_bytes().contains(&byte);
    text.bytes().map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}

impl Client {
    pub fn new(repository: &str) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        // The token follows a redirect only within the host, so it never reaches a CDN.
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(20)))
            .timeout_recv_response(Some(BODY_TIMEOUT))
            .timeout_recv_body(Some(BODY_TIMEOUT))
            .user_agent(concat!("scruple/", env!("CARGO_PKG_VERSION")));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home().join("token")).ok());
        Self {
            agent: config.build().into(),
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()).trim_end_matches('/').into(),
            token: token.map(|token| token.trim().into()),
            repository: repository.into(),
        }
    }

    fn failed(&self, cause: impl std::fmt::Display) -> Error {
        Error::environment(format!("cannot download {} from {}", self.repository, self.endpoint))
            .cause(cause)
            .hint("run the command again to resume; HF_HUB_OFFLINE=1 uses a copy that is already in the cache")
    }

    fn get(&self, url: &str, from: u64) -> Result<Response<Body>> {
        let mut failure = String::new();
        for attempt in 0..ATTEMPTS {
            std::thread::sleep(Duration::from_millis(250) * (attempt * attempt));
            let mut request = self.agent.get(url);
            if let Some(token) = &self.token {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if from > 0 {
                request = request.header("Range", format!("bytes={from}-"));
            }
            failure = match request.call() {
                Ok(response) if response.status().is_success() => return Ok(response),
                Ok(response) if matches!(response.status().as_u16(), 401 | 403 | 404) => {
                    return Err(Error::input(format!("{} does not serve {}", self.endpoint, self.repository))
                        .cause(format!("it answered {}", response.status()))
                        .hint("check the name and revision; a private or gated model needs HF_TOKEN"));
                }
                Ok(response) => format!("it answered {}", response.status()),
                Err(error) => error.to_string(),
            };
        }
        Err(self.failed(failure))
    }

    fn json(&self, response: Response<Body>) -> Result<Value> {
        let bytes = response.into_body().read_to_vec().map_err(|error| self.failed(error))?;
        serde_json::from_slice(&bytes).map_err(|error| self.failed(format!("its answer is not JSON: {error}")))
    }

    pub fn commit(&self, revision: &str) -> Result<String> {
        let url = format!("{}/api/models/{}/revision/{}", self.endpoint, self.repository, escape(revision, ""));
        let commit = self.json(self.get(&url, 0)?)?["sha"].as_str().filter(|sha| is_commit(sha)).map(String::from);
        commit.ok_or_else(|| self.failed("its answer names no commit"))
    }

    pub fn list(&self, commit: &str) -> Result<Vec<Listed>> {
        let mut url = format!("{}/api/models/{}/tree/{commit}?recursive=true", self.endpoint, self.repository);
        let mut files = Vec::new();
        for _ in 0..MAX_PAGES {
            let response = self.get(&url, 0)?;
            let link = response.headers().get("link").and_then(|link| link.to_str().ok());
            let next = link.and_then(|link| link.split(',').find(|link| link.contains("rel=\"next\"")));
            // Only the cursor is taken, so that the token goes to no other host.
            let query = next.and_then(|link| Some(link.split_once('?')?.1.split_once('>')?.0.to_owned()));
            for entry in self.json(response)?.as_array().into_iter().flatten().filter(|entry| entry["type"] == "file") {
                let path = entry["path"].as_str().filter(|path| is_safe_path(path));
                let hash = entry["lfs"]["oid"]
                    .as_str()
                    .or(entry["oid"].as_str())
                    .filter(|hash| matches!(hash.len(), 40 | 64) && hex::decode(hash).is_ok());
                let (Some(path), Some(size), Some(hash)) = (path, entry["size"].as_u64(), hash) else {
                    return Err(self.failed(format!("its list holds an entry that cannot be used: {entry}")));
                };
                files.push(Listed { path: path.into(), size, hash: hash.into() });
            }
            let Some(query) = query else { return Ok(files) };
            url = format!("{}?{query}", url.split('?').next().unwrap_or_default());
        }
        Err(self.failed(format!("its list has over {MAX_PAGES} pages")))
    }

    /// Resumes any earlier attempt. The file gets its final name only once it is checked and synced.
    pub fn download(&self, commit: &str, listed: &Listed, path: &Path, task: &Task) -> Result<()> {
        let partial = path.with_extension("scruple-partial");
        let mut file =
            OpenOptions::new().read(true).append(true).create(true).open(&partial).cannot("create", &partial)?;
        file.lock().cannot("lock", &partial)?;
        if path.exists() {
            return Ok(());
        }
        let url = format!("{}/{}/resolve/{commit}/{}", self.endpoint, self.repository, escape(&listed.path, "/"));
        let mut have = file.metadata().cannot("read", &partial)?.len();
        task.advance(have);
        let (mut buffer, mut most, mut failures) = (vec![0; 1 << 20], have, 0);
        while have < listed.size {
            let response = self.get(&url, have)?;
            if response.status() != 206 {
                file.set_len(0).cannot("write", &partial)?;
                have = 0;
            }
            let mut body = response.into_body().into_reader().take(listed.size - have);
            let ending = loop {
                match body.read(&mut buffer) {
                    Ok(0) => break format!("{} ended early", listed.path),
                    Ok(read) => {
                        file.write_all(&buffer[..read]).cannot("write", &partial)?;
                        have += read as u64;
                        task.advance(read as u64);
                    }
                    Err(error) => break error.to_string(),
                }
            };
            (failures, most) = if have > most { (0, have) } else { (failures + 1, most) };
            if failures == ATTEMPTS {
                return Err(self.failed(ending));
            }
        }
        let found = match listed.hash.len() {
            64 => hex_digest(&mut file, sha2::Sha256::new()),
            _ => hex_digest(&mut file, sha1::Sha1::new_with_prefix(format!("blob {}\0", listed.size))),
        };
        if found.cannot("read", &partial)? != listed.hash {
            fs::remove_file(&partial).cannot("remove", &partial)?;
            return Err(self.failed(format!("{} does not match the hash that the Hub lists for it", listed.path)));
        }
        file.sync_all().and_then(|()| fs::rename(&partial, path)).cannot("write", path)
    }
}
