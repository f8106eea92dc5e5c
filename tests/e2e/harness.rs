//! Running the binary, and talking to it.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use serde_json::Value;
use tempfile::TempDir;

pub fn model(name: &str) -> String {
    format!("{}/tests/fixtures/models/{name}", env!("CARGO_MANIFEST_DIR"))
}

pub fn copy_of(name: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in std::fs::read_dir(model(name)).unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    copy
}

pub fn reference(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(model(name) + "/reference.json").unwrap()).unwrap()
}

pub fn tailrace(arguments: &[&str]) -> Command {
    run(env!("CARGO_BIN_EXE_tailrace"), arguments)
}

/// With none of the caller's own settings.
pub fn run(binary: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(binary);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("TAILRACE_")) {
        command.env_remove(name);
    }
    command.args(arguments).stdin(Stdio::null());
    command
}

pub fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    String::from_utf8(output.stdout).unwrap()
}

pub fn fails_saying(command: &mut Command, words: &[&str]) {
    let output = command.output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && words.iter().all(|word| error.contains(word)), "{error} should say {words:?}");
}

pub struct Server {
    pub process: Child,
    pub address: String,
}

impl Server {
    /// Returns once the model is ready.
    pub fn start(folder: &str, flags: &[&str]) -> Self {
        let (server, log) = Self::spawn(tailrace(&["serve", "--port", "0", "--model", folder]).args(flags));
        thread::spawn(move || log.lines().for_each(|line| println!("{}", line.unwrap())));
        server
    }

    /// Returns once the model is ready, with the rest of its log unread.
    pub fn spawn(command: &mut Command) -> (Self, impl BufRead + use<>) {
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap());
        let address =
            (&mut log).lines().find_map(|line| Some(line.unwrap().split_once("listening on http://")?.1.into()));
        let server = Self { process, address: address.unwrap() };
        while server.call("GET", "/health", "").0 == 503 {
            thread::sleep(Duration::from_millis(20));
        }
        (server, log)
    }

    /// In HTTP/1.0, where the reply simply runs to the end of the connection.
    pub fn send(&self, method: &str, route: &str, body: &str) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        write!(socket, "{method} {route} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        socket
    }

    pub fn call(&self, method: &str, route: &str, body: &str) -> (u16, String) {
        let mut reply = String::new();
        self.send(method, route, body).read_to_string(&mut reply).unwrap();
        (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.into())
    }

    pub fn post(&self, route: &str, body: &Value) -> Value {
        let (status, reply) = self.call("POST", route, &body.to_string());
        assert_eq!(status, 200, "{reply}");
        serde_json::from_str(&reply).unwrap()
    }

    pub fn metric(&self, name: &str) -> f64 {
        let prefix = format!("tailrace_{name} ");
        let text = self.call("GET", "/metrics", "").1;
        text.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap().parse().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
