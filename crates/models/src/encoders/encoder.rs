//! Running an encoder over a ragged batch, a layer at a time.

use std::ops::Range;

use tailrace_ops::{
    AroundNorm, Batch, BatchSequence, HiddenStates, KvCache, KvFormat, LayerCacheSpec, Norm, Ops, Token,
};
use tailrace_types::{BLOCK_SIZE, EncoderInfo, EncoderInput, PoolSize};

use super::{
    embeddings::Embeddings,
    head::{Head, Pooling},
};
use crate::{
    Footprint,
    layers::{ForwardContext, Layer},
};

pub struct Encoder {
    pub info: EncoderInfo,
    pub footprint: Footprint,
    pub(super) body: Body,
    pub(super) head: Head,
}

/// What a family builds.
pub(super) struct Body {
    pub hidden: usize,
    /// The most tokens that it has positions for.
    pub positions: usize,
    pub embeddings: Embeddings,
    pub layers: Vec<Layer>,
    /// After the last layer.
    pub norm: Option<Norm>,
    /// For a checkpoint that names none.
    pub pooling: Pooling,
    pub classifier: Option<Head>,
}

/// A batch on its way through the layers.
pub struct EncoderPass {
    sequences: Vec<BatchSequence>,
    /// The tokens of each sequence that are pooled, counted from its first.
    pooled: Vec<Range<usize>>,
    /// No layer needs another's keys, so those that want a KV cache share a scratch pool of one layer.
    cache: KvCache,
    x: HiddenStates,
    next_layer: usize,
}

impl Encoder {
    /// Embeds the tokens of inputs that are neither empty nor too long.
    pub fn start(&self, ops: &Ops, inputs: &[&EncoderInput]) -> EncoderPass {
        let lengths: Vec<usize> = inputs.iter().map(|input| input.tokens.len()).collect();
        let full_blocks = lengths.iter().map(|length| length.div_ceil(BLOCK_SIZE)).sum();
        let size = PoolSize { full_blocks, ..PoolSize::default() };
        let mut cache = KvCache::new(ops, self.cache_spec().as_slice(), KvFormat::Float, size);
        let sequences = BatchSequence::fresh(&lengths);
        let tokens = inputs.iter().flat_map(|input| &input.tokens).copied().map(Token::Id).collect();
        let mut batch = Batch { tokens, ..batch(&sequences, &mut cache) };
        let x = ops.step(&mut batch, |batch| self.body.embeddings.embed(ops, inputs, batch));
        let pooled = inputs.iter().map(|input| self.head.pooled_tokens(input)).collect();
        EncoderPass { sequences, pooled, cache, x, next_layer: 0 }
    }

    /// Runs the next layer. After the last, it returns each input's output.
    pub fn advance(&self, ops: &Ops, pass: &mut EncoderPass) -> Option<Vec<Vec<f32>>> {
        let EncoderPass { sequences, pooled, cache, x, next_layer } = pass;
        let layer = &self.body.layers[*next_layer];
        *next_layer += 1;
        let mut batch = batch(sequences, cache);
        if *next_layer < self.body.layers.len() {
            *x = ops.step(&mut batch, |batch| layer.apply(&mut ForwardContext::new(ops, batch), x));
            return None;
        }
        // Only the tokens that are pooled go on past the last attention.
        let rows = sequences.iter().zip(&*pooled).flat_map(|(it, own)| own.clone().map(|token| it.rows.start + token));
        let rows: Vec<usize> = rows.collect();
        let logit_rows = (rows.len() < x.count()).then_some(&rows[..]);
        let last = ops.step(&mut batch, |batch| {
            let x = layer.apply(&mut ForwardContext { logit_rows, ..ForwardContext::new(ops, batch) }, x);
            self.body.norm.as_ref().map_or(x.clone(), |norm| ops.norm(&x, norm, AroundNorm::default()))
        });
        Some(self.head.apply(ops, &last, pooled))
    }

    /// How many activations are alive at once for each token: a matmul's, and the states around it.
    pub fn token_activations(&self) -> usize {
        self.footprint.widest_matmul + 4 * self.body.hidden
    }

    /// The bytes of each block of the scratch pool.
    pub fn block_bytes(&self, ops: &Ops) -> usize {
        LayerCacheSpec::total(self.cache_spec().as_slice(), KvFormat::Float, ops).full_block_bytes
    }

    fn cache_spec(&self) -> Option<LayerCacheSpec> {
        self.body.layers[0].mixer.cache_spec()
    }
}

fn batch<'a>(sequences: &[BatchSequence], cache: &'a mut KvCache) -> Batch<'a> {
    let positions = sequences.iter().flat_map(|sequence| 0..sequence.rows.len() as i32).map(|at| [at; 3]).collect();
    Batch { sequences: sequences.to_vec(), positions, ..Batch::new(cache) }
}
