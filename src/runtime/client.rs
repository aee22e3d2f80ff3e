//! Asks an OpenAI-compatible server for completions.
//!
//! Invariant: whatever is not a well-formed answer is an error, so it can never be scored.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};

use crate::{Error, Result};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Client {
    agent: Agent,
    /// Without the `/v1`.
    root: String,
    key: Option<String>,
    timeout: Duration,
    pub is_local: bool,
}

/// What llama-server says of itself.
pub struct Properties {
    pub build: String,
    pub context: usize,
    pub model_path: Option<PathBuf>,
}

#[derive(Clone, Debug, serde::Serialize)]
pub enum Question {
    Chat {
        system: Option<&'static str>,
        user: String,
    },
    Continue {
        prompt: String,
        stop: &'static [&'static str],
    },
    /// Asks for the likeliest first tokens, with no template.
    FirstToken {
        prompt: String,
    },
}

pub struct Reply {
    pub text: String,
    pub finish_reason: String,
    pub tokens: Option<u64>,
    /// For [`Question::FirstToken`]: tokens with their log-probabilities.
    pub likeliest: Vec<(String, f64)>,
}

impl Client {
    pub fn new(url: &str, key: Option<String>, timeout: Duration) -> Result<Self> {
        let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        // The address is not repeated, since what is wrong with it may be a secret.
        let uri = uri.filter(|uri| uri.query().is_none() && !url.contains('@')).ok_or_else(|| {
            Error::input("the server's address is not a plain http or https address")
                .hint("write it as http://127.0.0.1:8080, and put any key in SCRUPLE_API_KEY")
        })?;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_local = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(0)
            .proxy(ureq::Proxy::try_from_env().filter(|_| !is_local));
        let root = url.trim_end_matches('/').trim_end_matches("/v1").into();
        Ok(Self { agent: config.build().into(), root, key, timeout, is_local })
    }

    fn failed(&self, what: &str, cause: impl std::fmt::Display) -> Error {
        let cause = self.key.iter().fold(cause.to_string(), |cause, key| cause.replace(key, "(the key)"));
        Error::environment(format!("the server at {} {what}", self.root))
            .cause(cause.chars().take(600).collect::<String>())
    }

    /// The status and the body.
    pub fn send(&self, path: &str, body: Option<&Value>) -> Result<(u16, String)> {
        let mut request = ureq::http::Request::builder().uri(format!("{}{path}", self.root));
        request =
            request.method(if body.is_some() { "POST" } else { "GET" }).header("content-type", "application/json");
        request =
            self.key.iter().fold(request, |request, key| request.header("authorization", format!("Bearer {key}")));
        let request = request
            .body(body.map(Value::to_string).unwrap_or_default())
            .map_err(|error| self.failed("cannot be asked", error))?;
        let timeout = if body.is_some() { self.timeout } else { HEALTH_TIMEOUT };
        let request = self.agent.configure_request(request).timeout_global(Some(timeout)).build();
        let read = |mut response: ureq::http::Response<ureq::Body>| {
            Ok((response.status().as_u16(), response.body_mut().read_to_string()?))
        };
        self.agent.run(request).and_then(read).map_err(|error| self.failed("did not answer", error))
    }

    pub fn json(&self, path: &str, body: Option<&Value>) -> Result<Value> {
        match self.send(path, body)? {
            (200, text) => serde_json::from_str(&text).map_err(|_| self.failed("gave a reply that is not JSON", text)),
            (status, text) => Err(self.failed(&format!("answered {path} with status {status}"), text)),
        }
    }

    pub fn check_health(&self) -> Result<()> {
        match self.send("/health", None)? {
            (200, _) => Ok(()),
            (404 | 405, _) => self.models().map(drop),
            (status, text) => Err(self.failed(&format!("is not healthy (status {status})"), text)),
        }
    }

    pub fn models(&self) -> Result<Vec<String>> {
        let listed = self.json("/v1/models", None)?;
        Ok(listed["data"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|model| model["id"].as_str().map(String::from))
            .collect())
    }

    /// `None` unless it is a llama-server with one model.
    pub fn properties(&self) -> Option<Properties> {
        let stated = self.json("/props", None).ok()?;
        Some(Properties {
            build: stated["build_info"].as_str()?.into(),
            context: stated["default_generation_settings"]["n_ctx"].as_u64().filter(|&context| context > 0)? as usize,
            model_path: stated["model_path"].as_str().map(PathBuf::from),
        })
    }

    /// `settings` are the request's other fields.
    pub fn ask(&self, question: &Question, mut settings: Value) -> Result<Reply> {
        match question {
            Question::Chat { system, user } => {
                let turns = [("system", *system), ("user", Some(user))];
                settings["messages"] = turns
                    .iter()
                    .filter_map(|(role, text)| Some(json!({ "role": role, "content": (*text)? })))
                    .collect();
            }
            Question::Continue { prompt, stop } => {
                (settings["prompt"], settings["stop"]) = (json!(prompt), json!(stop))
            }
            Question::FirstToken { prompt } => {
                (settings["prompt"], settings["max_tokens"], settings["logprobs"]) =
                    (json!(prompt), json!(1), json!(30));
            }
        }
        let is_chat = matches!(question, Question::Chat { .. });
        let reply = self.json(if is_chat { "/v1/chat/completions" } else { "/v1/completions" }, Some(&settings))?;
        let (choice, tokens) = (&reply["choices"][0], reply["usage"]["completion_tokens"].as_u64());
        let text = if is_chat { &choice["message"]["content"] } else { &choice["text"] };
        // A model that only thinks leaves its content null, which is an empty answer.
        let text = text.as_str().or((text.is_null() && choice["message"].is_object()).then_some(""));
        let finish_reason = choice["finish_reason"].as_str().filter(|reason| !matches!(*reason, "error" | "abort"));
        let (Some(text), Some(finish_reason), true) = (text, finish_reason, reply["error"].is_null()) else {
            return Err(self.failed("gave no answer", &reply));
        };
        if finish_reason == "length" && tokens.is_some_and(|tokens| Some(tokens) < settings["max_tokens"].as_u64()) {
            return Err(self.failed(
                "ran out of context",
                "the prompt and --max-tokens do not fit; raise --context or lower --max-tokens",
            ));
        }
        let listed = choice["logprobs"]["content"][0]["top_logprobs"].as_array().into_iter().flatten();
        let mapped = choice["logprobs"]["top_logprobs"][0].as_object().into_iter().flatten();
        let pairs = listed
            .map(|entry| (entry["token"].as_str(), &entry["logprob"]))
            .chain(mapped.map(|(token, value)| (Some(token.as_str()), value)));
        let likeliest: Vec<_> = pairs.filter_map(|(token, value)| Some((token?.to_owned(), value.as_f64()?))).collect();
        if likeliest.is_empty() && matches!(question, Question::FirstToken { .. }) && !text.is_empty() {
            return Err(self.failed("gave no log-probabilities", "this kind of battery needs them"));
        }
        Ok(Reply { text: text.into(), finish_reason: finish_reason.into(), tokens, likeliest })
    }
}
