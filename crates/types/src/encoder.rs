//! What is asked of a model that embeds or reranks, and generates nothing.

use crate::TokenId;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EncoderTask {
    /// A vector for each text.
    Embed,
    /// One logit for each pair of a query and a document.
    Rerank,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EncoderInfo {
    pub task: EncoderTask,
    pub vocab_size: usize,
    /// In one input, special tokens included.
    pub max_tokens: usize,
    /// Of each output.
    pub dimensions: usize,
    /// Whether each output has length one.
    pub is_normalized: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct EncoderInput {
    pub tokens: Vec<TokenId>,
    /// In a pair, the first token whose token type is 1.
    pub second_segment: Option<usize>,
    /// How many of the first tokens are the prompt's, which some models leave out of their pooling.
    pub prompt_tokens: usize,
}

/// Scales a vector to length one. Zeros stay as they are.
pub fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|value| *value /= length);
}
