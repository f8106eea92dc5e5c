//! The `tailrace` binary, run as a user runs it, on small random checkpoints.

mod commands;
mod compatibility;
mod convert;
mod disk_cache;
mod downloaded;
mod encoders;
mod harness;
mod hub;
mod lora;
#[cfg(target_os = "linux")]
mod machines;
#[cfg(target_os = "linux")]
mod memory;
mod mock_hub;
mod serving;
mod settings;
mod several_models;
mod shipping;
mod speculation;
