//! The scheduler against a fake device, whose next token is a hash of the whole state.

mod batching;
mod device;
mod disk;
mod drafts;
mod fake_disk;
mod memory;
mod misses;
mod model;
mod properties;
mod reuse;
mod world;
