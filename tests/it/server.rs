//! A stand-in for an OpenAI-compatible server, on the loopback interface.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::sandbox::Sandbox;

/// A status and a body. Status 0 hangs up, and status 1 says nothing for two seconds.
pub type Response = (u16, Value);
type Manner = Box<dyn FnMut(&Value) -> Response + Send>;

pub struct Server {
    pub url: String,
    manner: Arc<Mutex<Manner>>,
    /// The header lines and the body of each request for a completion.
    pub seen: Arc<Mutex<Vec<(String, Value)>>>,
    /// What `/props` answers, if it is to pass for llama-server.
    pub properties: Arc<Mutex<Value>>,
}

pub fn reply(text: &str, finish_reason: &str) -> Response {
    (200, json!({ "choices": [{ "message": { "content": text }, "text": text, "finish_reason": finish_reason }] }))
}

/// Which of [`Sandbox::add_sums`]'s tasks a request asks.
pub fn task_of(request: &Value) -> usize {
    request["messages"][0]["content"].as_str().unwrap().split(' ').next().unwrap().parse().unwrap()
}

impl Server {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            manner: Arc::new(Mutex::new(Box::new(|_| reply("", "stop")))),
            seen: Arc::default(),
            properties: Arc::default(),
        };
        let (manner, seen, properties) = (server.manner.clone(), server.seen.clone(), server.properties.clone());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut reader = BufReader::new(&stream);
                let head: Vec<_> =
                    (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
                let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                let body: Value = serde_json::from_reader(reader.take(length.unwrap_or(0))).unwrap_or_default();
                let (status, answer) = match head[0].split(' ').nth(1).unwrap() {
                    "/v1/models" => (200, json!({ "data": [{ "id": "only" }] })),
                    "/props" => (200, properties.lock().unwrap().clone()),
                    "/health" => (404, Value::Null),
                    _ => {
                        seen.lock().unwrap().push((head.join("\n"), body.clone()));
                        manner.lock().unwrap()(&body)
                    }
                };
                match (status, answer.to_string()) {
                    (0, _) => {}
                    (1, _) => std::thread::sleep(std::time::Duration::from_secs(2)),
                    (_, text) => {
                        _ = write!(stream, "HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{text}", text.len())
                    }
                }
            }
        });
        server
    }

    pub fn answers(&self, manner: impl FnMut(&Value) -> Response + Send + 'static) {
        *self.manner.lock().unwrap() = Box::new(manner);
    }

    /// Gets just these of the sums right.
    pub fn solves(&self, is_solved: impl Fn(usize) -> bool + Send + 'static) {
        self.answers(move |request| {
            let task = task_of(request);
            reply(&format!("It is {}.", task + usize::from(is_solved(task))), "stop")
        });
    }

    /// How many completions were asked for since the last call.
    pub fn asked(&self) -> usize {
        std::mem::take(&mut *self.seen.lock().unwrap()).len()
    }

    pub fn eval(&self, build: &str) -> String {
        format!("eval {build} --battery sums --server {}", self.url)
    }
}

impl Sandbox {
    /// The battery `sums`, whose task `n` asks for `n + 1`.
    pub fn add_sums(&self, tasks: usize) {
        let rows: String = (0..tasks).map(|task| format!("{task},{task} + 1,{}\n", task + 1)).collect();
        self.write("../sums.csv", format!("id,question,answer\n{rows}"));
        self.ok("battery add match ../sums.csv -o sums");
    }
}
