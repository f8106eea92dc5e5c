//! A name for a checkpoint's contents, wherever its files are and whatever their dates.

use std::{fs, thread};

use anyhow::{Context, Result};

use super::{checkpoint::Checkpoint, tensor::Tensor};

/// The files besides the weights that decide what the model computes from tokens and pixels.
const CONFIGS: [&str; 3] = ["config.json", "preprocessor_config.json", "processor_config.json"];
const READ_BYTES: usize = 1 << 20;

impl Checkpoint {
    /// Reads every weight, from the same open files that loading does.
    pub fn digest(&self, threads: usize) -> Result<[u8; 32]> {
        let tensors: Vec<_> = self.tensors.as_ref().context("random weights have no digest")?.values().collect();
        let digests = thread::scope(|scope| {
            let shares = tensors.chunks(tensors.len().div_ceil(threads).max(1));
            let hash = |share: &[&Tensor]| share.iter().copied().map(digest).collect::<Result<Vec<_>>>();
            let running: Vec<_> = shares.map(|share| scope.spawn(move || hash(share))).collect();
            running.into_iter().map(|thread| thread.join().expect("hashing does not panic")).collect::<Result<Vec<_>>>()
        })?;
        let of_file = |name| blake3::hash(&fs::read(self.folder.join(name)).unwrap_or_default());
        let configs = self.metadata_digest.map_or_else(|| CONFIGS.map(of_file).to_vec(), |digest| vec![digest]);
        let mut hasher = blake3::Hasher::new();
        for part in configs.iter().chain(digests.iter().flatten()) {
            hasher.update(part.as_bytes());
        }
        Ok(hasher.finalize().into())
    }
}

pub(super) fn digest(tensor: &Tensor) -> Result<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    hasher.update(format!("{} {} {:?}\n", tensor.name, tensor.stored, tensor.shape).as_bytes());
    let mut buffer = vec![0; READ_BYTES.min(tensor.bytes.len())];
    for start in tensor.bytes.clone().step_by(READ_BYTES) {
        let piece = &mut buffer[..READ_BYTES.min(tensor.bytes.end - start)];
        tensor.shard.read_at(start, piece).with_context(|| format!("cannot read {}", tensor.shard.path.display()))?;
        hasher.update(piece);
    }
    Ok(hasher.finalize())
}
