//! Starts llama-server for one model, on a loopback port that nothing else has.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::time::{Duration, Instant};

use super::SERVER;
use crate::program::Running;
use crate::runtime::client::Client;
use crate::{Error, Result, random};

/// A large model on a slow disk takes minutes to load.
const LONGEST_START: Duration = Duration::from_secs(900);

pub struct Settings {
    /// For each of the requests in flight.
    pub context: usize,
    pub parallel: usize,
    pub gpu_layers: Option<u32>,
    pub timeout: Duration,
}

/// It is stopped when this is dropped.
pub struct Server {
    pub client: Client,
    pub process: Running,
}

impl Server {
    pub fn start(model: &Path, settings: &Settings) -> Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| listener.local_addr());
        let port = port.map_err(|error| Error::environment("cannot find a free port on loopback").cause(error))?.port();
        // The key keeps the machine's other users out, and shows that the port is still this server's.
        let key = format!("{:016x}{:016x}", random::nonce(), random::nonce());
        let mut command = SERVER.command_on(settings.gpu_layers)?;
        command.env("LLAMA_API_KEY", &key).arg("--model").arg(model);
        command.args(["--host", "127.0.0.1", "--jinja", "--offline", "--no-warmup", "--cache-ram", "0"]);
        let numbers = [
            ("--port", port.into()),
            ("--parallel", settings.parallel),
            ("--ctx-size", settings.context * settings.parallel),
            ("--threads", rayon::current_num_threads()),
        ];
        for (option, number) in numbers {
            command.args([option, &number.to_string()]);
        }
        let client = Client::new(&format!("http://127.0.0.1:{port}"), Some(key), settings.timeout)?;
        let (mut process, start) = (Running::start(&mut command)?, Instant::now());
        while client.check_health().is_err() {
            if process.status()?.is_some() || start.elapsed() > LONGEST_START {
                return Err(process
                    .failure("did not start")
                    .hint("check that llama.cpp can run this model; --context and --ngl set its memory"));
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        if client.properties().and_then(|properties| properties.model_path).as_deref() != Some(model) {
            return Err(Error::environment(format!("another program took port {port}")).hint("run the command again"));
        }
        Ok(Self { client, process })
    }
}
