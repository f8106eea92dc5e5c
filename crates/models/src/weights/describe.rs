//! What a list of models says of a checkpoint.

use super::Checkpoint;

impl Checkpoint {
    /// Empty if the config has none.
    pub fn model_type(&self) -> String {
        self.config.get("model_type").unwrap_or_default()
    }

    /// Whether its matrices are stored as anything but plain floats. Embeddings may be floats even so.
    pub fn is_quantized(&self) -> bool {
        let tensors = || self.tensors.iter().flat_map(|tensors| tensors.values());
        let coded: usize = tensors().filter(|it| it.float_dtype().is_none()).map(|it| it.bytes.len()).sum();
        coded > tensors().map(|it| it.bytes.len()).sum::<usize>() / 10
    }
}
