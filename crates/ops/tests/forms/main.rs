//! Each tuned op against its portable form in f32, on the best device that there is.
//!
//! The tests at real models' shapes are slow on stock MLX's CPU, so they run only with `--include-ignored`.

mod attention;
mod attention_features;
mod block_scaled;
mod cache;
mod cacheless;
mod dense;
mod encodings;
mod experts;
mod failures;
mod fp8_activations;
mod fusion;
mod graphs;
mod harness;
mod lora;
mod pointwise;
mod pool;
mod recurrent;
mod sampling;
mod sparse;
