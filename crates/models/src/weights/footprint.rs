//! The sizes that a pass over a checkpoint adds up.

/// What a model takes in memory.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Footprint {
    /// Bytes of everything but the routed experts.
    pub resident: usize,
    /// The vision tower's share of those.
    pub tower: usize,
    /// Routed experts in each layer that has them, and how many a token uses.
    pub experts: usize,
    pub experts_per_token: usize,
    /// Bytes of one expert from every such layer.
    pub expert_slot: usize,
    /// Bytes of the embedding table, when it is not the output layer too: a step reads only a few rows of it.
    pub lookup_only: usize,
    /// The largest sum of input and output widths, for one token, in any matmul of the text model.
    pub widest_matmul: usize,
    /// Activations that a token holds beside those and its usual hidden states.
    pub held_width: usize,
    /// Whether a LoRA adapter changes the LM head, and so needs room for as many deltas as logits.
    pub adapts_head: bool,
    /// Whether logits have a soft cap, which makes a second array of them.
    pub caps_logits: bool,
    /// Whether the text model's matrices are stored as floats, which `--quantize` can shrink.
    pub has_floats: bool,
    /// Tensors that are never read, with their stored sizes.
    pub skipped: Vec<(String, usize)>,
    /// The skipped tensors that no family ignores on purpose.
    pub unexplained: Vec<String>,
}

impl Footprint {
    /// Bytes of weights with this many experts of each layer in memory, or all of them.
    pub fn weights(&self, expert_slots: Option<usize>) -> usize {
        self.resident + self.expert_slot * expert_slots.unwrap_or(self.experts)
    }

    pub(crate) fn warn_of_unexplained(&self) {
        if let [first, others @ ..] = &self.unexplained[..] {
            let others = others.len();
            tracing::warn!("the config has no use for the tensor {first} and {others} more, so answers may be wrong");
        }
    }

    /// Bytes of weights that decoding one token reads.
    pub fn read_per_token(&self) -> usize {
        self.weights(Some(self.experts_per_token)) - self.lookup_only - self.tower
    }
}
