//! Models: reading checkpoints, the shared layers, and one short file for each family.

mod config;
mod decoder;
mod families;
mod kv_cache;
mod layers;
mod load;
mod vision;
mod weights;

pub use config::Config;
pub use decoder::{LanguageModel, ModelSpec};
pub use families::{check_family, supported_families};
pub use kv_cache::{KvCache, LayerCacheSpec};
pub use load::{LoadedModel, dry_run, load};
pub use vision::VisionTower;
pub use weights::{Checkpoint, ExpertOffload, Footprint, Header, LoadOptions, shard_names};
