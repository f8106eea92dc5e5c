//! Every family through the real engine, on the best device that there is, against transformers.

mod decode;
mod drafters;
mod drafts;
mod faults;
mod formats;
mod gguf;
mod graphs;
mod harness;
mod kv_bits;
mod loading;
mod long_rope;
mod lora;
mod offload;
mod parity;
mod plans;
mod real;
mod suite;
mod transfers;
