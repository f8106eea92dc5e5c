//! A toy model in which any wrong chunk, fork, rewind or trim changes the output, and the plain way to run it.

use tailrace_scheduler::Config;
use tailrace_types::{FinishReason, ModelInfo, Prompt, Request, TileKey, TokenId};

pub const VOCABULARY: u64 = 200;

pub fn mix(a: u64, b: u64) -> u64 {
    let x = (a.rotate_left(23) ^ b).wrapping_add(0x51).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    x ^ (x >> 29)
}

#[derive(Debug, Clone, Default)]
pub struct Memory {
    /// Each entry, with the hash of all the entries up to it.
    entries: Vec<(u64, u64)>,
    /// Only for a recurrent model: no trim or rewind can take anything out of it.
    recurrent: u64,
}

impl Memory {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn digest(&self) -> u64 {
        mix(self.attention(), self.recurrent)
    }

    pub fn read(&mut self, token: TokenId, feature: Option<(TileKey, usize)>, model: &ModelInfo) {
        let input = feature.map_or(token.into(), |(key, row)| mix(key.0[0].into(), row as u64));
        self.push(mix(self.digest(), input));
        if !model.state.can_rewind() {
            self.recurrent = mix(self.recurrent, input);
        }
    }

    pub fn truncate(&mut self, entries: usize) {
        assert!(entries <= self.len());
        self.entries.truncate(entries);
    }

    pub fn trim(&mut self, keep: usize, drop: usize) {
        let tail = self.entries.split_off(keep);
        tail[drop..].iter().for_each(|(entry, _)| self.push(*entry));
    }

    pub fn draw(&self, seed: u64, generated: usize) -> TokenId {
        (mix(mix(self.digest(), seed), generated as u64) % VOCABULARY) as TokenId
    }

    pub fn score(&self, next: TokenId) -> f32 {
        -((mix(self.digest(), next.into()) % 10_000) as f32)
    }

    fn attention(&self) -> u64 {
        self.entries.last().map_or(0, |(_, hash)| *hash)
    }

    fn push(&mut self, entry: u64) {
        self.entries.push((entry, mix(self.attention(), entry)));
    }
}

/// The tile and row that stand at a position.
pub fn feature_at(prompt: &Prompt, position: usize) -> Option<(TileKey, usize)> {
    let tile = prompt.tiles.iter().find(|tile| tile.slots.iter().any(|slot| slot.contains(&position)))?;
    Some((tile.key, tile.slots.iter().cloned().flatten().position(|slot| slot == position)?))
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Reply {
    pub tokens: Vec<TokenId>,
    pub scores: Vec<f32>,
    pub finish: Option<FinishReason>,
    pub trimmed: usize,
}

/// One request alone, a token at a time, with no cache.
pub fn reference(request: &Request, model: &ModelInfo, config: Config) -> Reply {
    let prompt = &request.prompt;
    let tiles: std::collections::BTreeMap<_, _> = prompt.tiles.iter().map(|tile| (tile.key, tile.features())).collect();
    let budget = model.state_budget - tiles.values().sum::<usize>() * model.bytes_per_feature;
    let cap = config.max_kv_size.map(|cap| cap.min(model.context_length));
    let (mut memory, mut reply, mut tokens) = (Memory::default(), Reply::default(), prompt.tokens.clone());
    for position in 0.. {
        if let Some(cap) = cap.filter(|cap| memory.len() == *cap) {
            let keep = prompt.preamble.max(4).min(cap / 2);
            let drop = (cap - keep).div_ceil(8);
            memory.trim(keep, drop);
            reply.trimmed += drop;
        }
        if model.state.bytes(memory.len() + 1) > budget {
            break;
        }
        memory.read(tokens[position], feature_at(prompt, position), model);
        if let Some(next) = prompt.tokens.get(position + 1) {
            reply.scores.extend(request.prompt_logprobs.map(|_| memory.score(*next)));
            continue;
        }
        if request.max_tokens == Some(0) {
            break;
        }
        let token = memory.draw(request.sampling.seed, reply.tokens.len());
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
