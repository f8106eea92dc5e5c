//! The server over real loopback HTTP, on a scripted runner and a tokenizer of single bytes.

mod cache;
mod chat;
mod checkpoint;
mod completions;
mod fuzz;
mod guards;
mod harness;
mod history;
mod images;
mod lifecycle;
mod messages;
mod models;
mod ollama;
mod refusals;
mod responses;
mod schemas;
mod speculation;
mod status;
mod stored;
mod tools;
