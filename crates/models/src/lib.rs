//! Models: reading checkpoints, the blocks that layers are made of, and one short file for each family.

mod blocks;
mod config;
mod decoder;
mod families;
mod load;
mod state;
mod vision;
mod weights;

pub use config::Config;
pub use decoder::{Model, ModelSpec};
pub use families::{check_family, supported_families};
pub use load::{Loaded, load, survey};
pub use state::{LayerSpec, State};
pub use vision::Tower;
pub use weights::{Checkpoint, Footprint, Header, LoadOptions, Paging, shard_names};
