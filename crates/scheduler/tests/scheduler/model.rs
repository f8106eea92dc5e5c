//! A toy model in which any wrong chunk, block, copy or trim changes the output, and the plain way to run it.

use tailrace_scheduler::Config;
use tailrace_types::{BLOCK_SIZE, FinishReason, KvCacheSpec, ModelInfo, Prompt, Request, TileKey, TokenId};

pub const VOCABULARY: u64 = 200;

pub fn mix(a: u64, b: u64) -> u64 {
    let x = (a.rotate_left(23) ^ b).wrapping_add(0x51).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    x ^ (x >> 29)
}

/// What each kind of layer holds for one sequence.
#[derive(Debug, Clone, Default)]
pub struct Memory {
    pub full: Vec<u64>,
    pub sliding: Vec<u64>,
    /// No trim can take anything out of it.
    pub recurrent: u64,
}

impl Memory {
    pub fn len(&self) -> usize {
        self.full.len()
    }

    /// Computes one token, and returns what stands for its logits.
    pub fn forward(&mut self, token: TokenId, feature: Option<(TileKey, usize)>, spec: KvCacheSpec) -> u64 {
        let input = feature.map_or(token.into(), |(key, row)| mix(key.0[0].into(), row as u64));
        let attend = |entries: &[u64]| entries.iter().fold(0u64, |sum, entry| sum.rotate_left(1).wrapping_add(*entry));
        let full = if spec.full_block_bytes > 0 { attend(&self.full) } else { 0 };
        let sliding = attend(&self.sliding[(self.len() + 1).saturating_sub(spec.window.max(1))..]);
        let hidden = mix(mix(mix(full, sliding), self.recurrent), input);
        self.full.push(hidden);
        self.sliding.push(!hidden);
        if !spec.can_rewind() {
            self.recurrent = hidden;
        }
        hidden
    }

    pub fn trim(&mut self, keep: usize, drop: usize) {
        self.full.drain(keep..keep + drop);
        self.sliding.drain(keep..keep + drop);
    }
}

pub fn sample(logits: u64, seed: u64, generated: usize) -> TokenId {
    (mix(mix(logits, seed), generated as u64) % VOCABULARY) as TokenId
}

pub fn logprob(logits: u64, next: TokenId) -> f32 {
    -((mix(logits, next.into()) % 10_000) as f32)
}

/// The tile and row that stand at a position.
pub fn feature_at(prompt: &Prompt, position: usize) -> Option<(TileKey, usize)> {
    let tile = prompt.tiles.iter().find(|tile| tile.slots.iter().any(|slot| slot.contains(&position)))?;
    Some((tile.key, tile.slots.iter().cloned().flatten().position(|slot| slot == position)?))
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Reply {
    pub tokens: Vec<TokenId>,
    pub logprobs: Vec<f32>,
    pub finish: Option<FinishReason>,
    pub trimmed: usize,
}

/// One request alone, a token at a time, with no cache.
pub fn reference(request: &Request, model: &ModelInfo, config: Config) -> Reply {
    let prompt = &request.prompt;
    let cap = config.max_kv_size.map(|cap| cap.min(model.context_length));
    let mut memory = Memory::default();
    let mut reply = Reply::default();
    let mut tokens = prompt.tokens.clone();
    // Sliding layers limit the length only if they cannot hold one window, or two at a trim.
    let spec = model.kv_cache;
    let window = cap.filter(|cap| *cap < 3 * spec.window).map_or(spec.window, |cap| cap + 1);
    let windows = (window.div_ceil(BLOCK_SIZE) + 1) * if cap.is_some() { 2 } else { 1 };
    let sliding = Some(model.pool.sliding_blocks).filter(|blocks| spec.window > 0 && *blocks < windows);
    let room = model.pool.full_blocks.min(sliding.unwrap_or(usize::MAX)) * BLOCK_SIZE;
    for position in 0.. {
        if let Some(cap) = cap.filter(|cap| memory.len() == *cap) {
            let keep = prompt.preamble.max(4).min(cap / 2);
            let drop = (cap - keep).div_ceil(8);
            memory.trim(keep, drop);
            reply.trimmed += drop;
        }
        if memory.len() == room {
            break;
        }
        let logits = memory.forward(tokens[position], feature_at(prompt, position), model.kv_cache);
        if let Some(next) = prompt.tokens.get(position + 1) {
            reply.logprobs.extend(request.prompt_logprobs.map(|_| logprob(logits, *next)));
            continue;
        }
        if request.max_tokens == Some(0) {
            break;
        }
        let token = sample(logits, request.sampling.seed, reply.tokens.len());
        tokens.push(token);
        reply.tokens.push(token);
        if request.stop_tokens.contains(&token) {
            return Reply { finish: Some(FinishReason::Stop), ..reply };
        }
        let out_of_context =
            cap.is_none() && tokens.len() == model.context_length || Some(tokens.len()) == config.max_model_len;
        if out_of_context || reply.tokens.len() == request.max_tokens.unwrap_or(model.context_length) {
            break;
        }
    }
    Reply { finish: Some(FinishReason::Length), ..reply }
}
