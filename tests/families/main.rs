//! Every family through the real engine, on the best device that there is, against transformers.

mod decode;
mod faults;
mod graphs;
mod harness;
mod loading;
mod paging;
mod parity;
mod real;
mod suite;
