//! A hub on loopback that serves one model, `acme/tiny`, and misbehaves on request.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use ring::digest;
use serde_json::json;

use crate::harness::model;

pub const WEIGHTS: &str = "model.safetensors";

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// Makes the model gated.
    pub token: Option<&'static str>,
    pub ignores_ranges: bool,
    /// Hangs up once, after this many bytes of the weights.
    pub hangs_up_after: Option<usize>,
    pub spoils_weights: bool,
    pub is_down: bool,
    /// Each answers one request whose path holds its first part, with its second: a status and any headers.
    pub refusals: Vec<(&'static str, &'static str)>,
    /// Lists the weights with this size, and refuses to send them.
    pub huge_size: Option<usize>,
    /// Those of all requests.
    pub tokens: Vec<String>,
    pub requests: usize,
    /// Connections on which it played a SOCKS proxy first.
    pub tunnels: usize,
    /// Each file that was asked for, and the range.
    pub reads: Vec<(String, Option<[usize; 2]>)>,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start() -> Self {
        let real = ["config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS];
        let real = real.map(|name| (name.to_string(), fs::read(format!("{}/{name}", model("llama"))).unwrap()));
        let unwanted = ["README.md", "consolidated.safetensors", "onnx/model.onnx", "pytorch_model.bin"];
        let files = real.into_iter().chain(unwanted.map(|name| (name.into(), name.into()))).collect();
        let state = Arc::new(Mutex::new(State { commit: "a".repeat(40), files, ..State::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), state: state.clone() };
        thread::spawn(move || listener.incoming().flatten().for_each(|socket| answer(socket, &state)));
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn reads_of(&self, name: &str) -> Vec<Option<[usize; 2]>> {
        self.state().reads.iter().filter(|read| read.0 == name).map(|read| read.1).collect()
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(&digest::SHA256, bytes)
}

fn hex(algorithm: &'static digest::Algorithm, bytes: &[u8]) -> String {
    digest::digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// SOCKS 5, with no password, to an IPv4 address.
fn accept_tunnel(socket: &mut TcpStream) {
    socket.read_exact(&mut [0; 3]).unwrap();
    socket.write_all(&[5, 0]).unwrap();
    socket.read_exact(&mut [0; 10]).unwrap();
    socket.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
}

fn answer(mut socket: TcpStream, state: &Mutex<State>) {
    let mut first = [0];
    if socket.peek(&mut first).is_ok() && first == [5] {
        state.lock().unwrap().tunnels += 1;
        accept_tunnel(&mut socket);
    }
    let lines = BufReader::new(&socket).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { return };
    let header = |prefix: &str| head.iter().find_map(|line| line.strip_prefix(prefix));
    let range = header("range: bytes=").and_then(|range| range.split_once('-'));
    let range = range.map(|(first, last)| [first, last].map(|edge| edge.parse().unwrap()));

    let mut state = state.lock().unwrap();
    let (status, body) = state.reply(path, header("authorization: Bearer "), range);
    let cut = state.hangs_up_after.take_if(|_| path.starts_with("/cdn/")).unwrap_or(body.len());
    let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
    // The client hangs up when it has what it wants.
    let _ = socket.write_all(&[head.as_bytes(), &body[..cut]].concat());
}

impl State {
    /// The status with any headers, and the body.
    fn reply(&mut self, path: &str, token: Option<&str>, range: Option<[usize; 2]>) -> (String, Vec<u8>) {
        self.requests += 1;
        let empty = |status: &str| (status.to_string(), Vec::new());
        self.tokens.extend(token.map(Into::into));
        if let Some(index) = self.refusals.iter().position(|(part, _)| path.contains(part)) {
            return empty(self.refusals.remove(index).1);
        }
        // The last part is a file's name, which may have folders in it.
        let count = [("/cdn/", 2), ("/api/", 6)].iter().find(|it| path.starts_with(it.0)).map_or(5, |it| it.1);
        let parts: Vec<&str> = path[1..].splitn(count, '/').collect();
        match parts[..] {
            _ if self.is_down => empty("503 Unavailable"),
            _ if token == Some("expired") => empty("401 Unauthorized"),
            ["api", "models", "acme", "tiny", "revision", revision] => {
                if !["main", "refs%2Fpr%2F1", &self.commit].contains(&revision) {
                    return empty("404 Not Found\r\nx-error-code: RevisionNotFound");
                }
                ("200 OK".into(), json!({ "sha": self.commit }).to_string().into())
            }
            ["api", "models", "acme", "tiny", "tree", rest] => self.listing(rest.ends_with("cursor=2")),
            ["acme", "tiny", "resolve", ..] if self.token.is_some_and(|needed| token != Some(needed)) => {
                empty("401 Unauthorized\r\nx-error-code: GatedRepo")
            }
            ["acme", "tiny", "resolve", _, name] if name.ends_with(".safetensors") => {
                empty(&format!("302 Found\r\nlocation: /cdn/{name}"))
            }
            ["acme", "tiny", "resolve", _, name] | ["cdn", name] => self.file(name, range),
            _ => empty("401 Unauthorized"),
        }
    }

    /// In two pages.
    fn listing(&self, is_second_page: bool) -> (String, Vec<u8>) {
        let entries = self.files.iter().map(|(path, bytes)| {
            let blob = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
            let lfs = path.ends_with(".safetensors").then(|| json!({ "oid": sha256(bytes) }));
            let oid = hex(&digest::SHA1_FOR_LEGACY_USE_ONLY, &blob);
            let size = self.huge_size.filter(|_| path == WEIGHTS).unwrap_or(bytes.len());
            json!({ "type": "file", "path": path, "size": size, "oid": oid, "lfs": lfs })
        });
        let entries: Vec<_> = entries.collect();
        let (status, page) = match is_second_page {
            false => ("200 OK\r\nlink: <?recursive=true&cursor=2>; rel=\"next\"", &entries[..2]),
            true => ("200 OK", &entries[2..]),
        };
        (status.into(), json!(page).to_string().into())
    }

    fn file(&mut self, name: &str, range: Option<[usize; 2]>) -> (String, Vec<u8>) {
        self.reads.push((name.into(), range));
        if self.huge_size.is_some() && name == WEIGHTS {
            return ("400 Bad Request".into(), Vec::new());
        }
        let mut bytes = self.files[name].clone();
        if self.spoils_weights && name == WEIGHTS {
            bytes[9000] ^= 1;
        }
        match range.filter(|_| !self.ignores_ranges) {
            Some([first, last]) => ("206 Partial Content".into(), bytes[first..=last].into()),
            None => ("200 OK".into(), bytes),
        }
    }
}
