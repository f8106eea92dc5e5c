//! Models: reading checkpoints, the shared layers, and one short file for each family.

mod config;
mod decoder;
mod encoders;
mod families;
mod layers;
mod load;
mod mtp;
mod vision;
mod weights;

pub use config::Config;
pub use decoder::{LanguageModel, ModelSpec};
pub use encoders::{Encoder, EncoderPass, encoder_task, is_encoder_family, module_files};
pub use families::{check_family, supported_families};
pub use load::{LoadedModel, dry_run, export, load, load_matrix};
pub use mtp::MtpHead;
pub use vision::VisionTower;
pub use weights::{Adapter, Checkpoint, ExpertOffload, Export, Footprint, Header, LoadOptions, shard_names};
