//! Every family through the real engine, on the best device that there is, against transformers.

mod decode;
mod faults;
mod graphs;
mod harness;
mod loading;
mod offload;
mod parity;
mod real;
mod suite;
