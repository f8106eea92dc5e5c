//! The ways in which files store a quantised matrix, one to a file.

pub mod awq;
pub mod codes;
pub mod compressed_tensors;
pub mod declared;
pub mod fp4;
pub mod fp8;
pub mod ggml;
pub mod gptq;
pub mod mlx;
pub mod module;
