//! Sharing out the KV cache's budget among full blocks, sliding blocks, recurrent slots and image encodings.

use tailrace_models::{LoadedModel, VisionTower};
use tailrace_ops::{KvFormat, LayerCacheSpec, Ops};
use tailrace_types::{BLOCK_SIZE, KvCacheSpec, PoolSize};

use crate::Settings;

/// Eight million tokens. Only a toy model has the memory for more, and every block takes a little bookkeeping.
const MOST_BLOCKS: usize = 1 << 17;
/// With no full layers, full blocks take no memory and only name prefixes. There are this many contexts for each
/// sequence, up to this many blocks.
const FREE_CONTEXTS: usize = 4;
const MOST_FREE_BLOCKS: usize = 1 << 20;
/// Each sequence should have a window and a slot to run in, and two more for snapshots.
const STATES_PER_SEQUENCE: usize = 3;

/// What sequences ask of the pool.
#[derive(Debug, Clone, Copy)]
pub struct Demand {
    pub format: KvFormat,
    pub spec: KvCacheSpec,
    pub context_length: usize,
    pub max_sequences: usize,
    /// The most sliding blocks that one sequence holds at once.
    pub window_blocks: usize,
    /// One row of an encoding, and the rows of the largest tile. Both are zero for a text model.
    pub feature_bytes: usize,
    pub tile_features: usize,
}

impl Demand {
    pub(crate) fn new(loaded: &LoadedModel, settings: &Settings, ops: &Ops, max_sequences: usize) -> Self {
        let model = loaded.model.spec();
        let format = settings.kv_format();
        let spec = LayerCacheSpec::total(&model.layers, format, ops);
        let tower = loaded.tower.as_ref();
        let longest_chunk = settings.prefill_chunk_size + tower.map_or(0, VisionTower::bidirectional_features);
        let span = |windows: usize| windows * spec.window + longest_chunk;
        // A trim moves the window back over older entries, so those are kept too.
        let entries = settings.max_kv_size.map_or(span(1), |cap| cap.clamp(span(1), span(3)));
        Self {
            format,
            spec,
            context_length: model.context_length,
            max_sequences,
            window_blocks: if spec.window > 0 { entries.div_ceil(BLOCK_SIZE) + 2 } else { 0 },
            feature_bytes: tower
                .map_or(0, |tower| tower.feature_depth() * model.hidden_size * ops.activation_dtype().size()),
            tile_features: tower.map_or(0, VisionTower::most_features),
        }
    }

    /// What one sequence of text takes.
    pub fn sequence_bytes(&self, tokens: usize) -> usize {
        let blocks = tokens.div_ceil(BLOCK_SIZE);
        self.spec.recurrent_bytes
            + blocks * self.spec.full_block_bytes
            + blocks.min(self.window_blocks) * self.spec.sliding_block_bytes
    }

    /// The longest sequence that a pool holds, within the context.
    pub(crate) fn longest_sequence(&self, pool: &PoolSize) -> usize {
        if self.spec.recurrent_bytes > 0 && pool.recurrent_slots == 0 {
            return 0;
        }
        let has_window = self.spec.sliding_block_bytes == 0 || pool.sliding_blocks >= self.window_blocks;
        let blocks = if has_window { pool.full_blocks } else { pool.full_blocks.min(pool.sliding_blocks) };
        self.context_length.min(blocks * BLOCK_SIZE)
    }

    /// How many sequences of this length a pool holds, if they share nothing.
    pub(crate) fn streams(&self, pool: &PoolSize, tokens: usize) -> usize {
        let blocks = tokens.div_ceil(BLOCK_SIZE).max(1);
        let sliding = (self.spec.sliding_block_bytes > 0).then(|| pool.sliding_blocks / blocks.min(self.window_blocks));
        let slots = (self.spec.recurrent_bytes > 0).then_some(pool.recurrent_slots);
        sliding.into_iter().chain(slots).fold(pool.full_blocks / blocks, usize::min)
    }

    pub(crate) fn split(&self, budget: usize) -> PoolSize {
        let KvCacheSpec { full_block_bytes, sliding_block_bytes, recurrent_bytes, .. } = self.spec;
        let encoding_bytes = self.encoding_bytes(budget);
        let budget = budget - encoding_bytes;

        // The part of a sequence that stops growing: its window and its recurrent state.
        let state_bytes = self.window_blocks * sliding_block_bytes + recurrent_bytes;
        let (sliding_blocks, recurrent_slots) = if self.sequence_bytes(self.window_blocks * BLOCK_SIZE) > budget {
            let blocks = budget.saturating_sub(recurrent_bytes).checked_div(full_block_bytes + sliding_block_bytes);
            (blocks.unwrap_or(0), usize::from(recurrent_bytes <= budget))
        } else {
            let share = self.share_for_states(budget).max(state_bytes);
            let most = STATES_PER_SEQUENCE * self.max_sequences;
            let slots = (share / state_bytes.max(1)).min(most);
            let blocks = (share - slots * recurrent_bytes) / sliding_block_bytes.max(1);
            (if full_block_bytes > 0 { blocks.min(most * self.window_blocks) } else { blocks }, slots)
        };
        let mut pool = PoolSize {
            full_blocks: 0,
            sliding_blocks: if sliding_block_bytes > 0 { sliding_blocks.min(MOST_BLOCKS) } else { 0 },
            recurrent_slots: if recurrent_bytes > 0 { recurrent_slots } else { 0 },
            encoding_bytes: 0,
        };
        pool.full_blocks = match (budget - self.spec.pool_bytes(&pool)).checked_div(full_block_bytes) {
            Some(blocks) => blocks.min(MOST_BLOCKS),
            None => {
                (FREE_CONTEXTS * self.max_sequences * self.context_length.div_ceil(BLOCK_SIZE)).min(MOST_FREE_BLOCKS)
            }
        };
        PoolSize { encoding_bytes, ..pool }
    }

    /// What one whole context leaves, but between a quarter and a half of the budget.
    fn share_for_states(&self, budget: usize) -> usize {
        let block_bytes = self.spec.full_block_bytes;
        if block_bytes == 0 {
            return budget;
        }
        let spare = budget.saturating_sub(self.context_length.div_ceil(BLOCK_SIZE) * block_bytes);
        spare.clamp(budget / 4, budget / 2).min(budget - self.window_blocks * block_bytes)
    }

    /// Room for the longest sequence that could be made wholly of images. Text cannot use that room, so it is at most an
    /// eighth of the budget, or up to a quarter if the largest tile needs it.
    fn encoding_bytes(&self, budget: usize) -> usize {
        let fits = |&blocks: &usize| {
            self.sequence_bytes(blocks * BLOCK_SIZE) + blocks * BLOCK_SIZE * self.feature_bytes <= budget
        };
        let blocks = (1..=self.context_length.div_ceil(BLOCK_SIZE).min(MOST_BLOCKS)).take_while(fits).count();
        let most = (self.tile_features * self.feature_bytes).clamp(budget / 8, budget / 4);
        most.min(blocks * BLOCK_SIZE * self.feature_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn demand(full_block_bytes: usize, sliding_block_bytes: usize, recurrent_bytes: usize) -> Demand {
        let window = if sliding_block_bytes > 0 { 1024 } else { 0 };
        Demand {
            format: KvFormat::Float,
            spec: KvCacheSpec { full_block_bytes, sliding_block_bytes, window, recurrent_bytes },
            context_length: 32_768,
            max_sequences: 32,
            window_blocks: if window > 0 { 26 } else { 0 },
            feature_bytes: 0,
            tile_features: 0,
        }
    }

    #[test]
    fn a_pool_fits_its_budget_and_reaches_most_of_what_one_sequence_alone_could() {
        let kinds = [
            (MIB, 0, 0),
            (MIB, 5 * MIB, 0),
            (0, 4 * MIB, 0),
            (MIB, 0, 20 * MIB),
            (0, 0, 20 * MIB),
            (MIB, MIB, 9 * MIB),
        ];
        for (full, sliding, recurrent) in kinds {
            for (feature_bytes, tile_features, least_share) in [(0, 0, 0.74), (2048, 64, 0.62), (16_384, 16_384, 0.54)]
            {
                let demand = Demand { feature_bytes, tile_features, ..demand(full, sliding, recurrent) };
                for budget in (0..60).map(|step| (1.2f64.powi(step) * MIB as f64) as usize) {
                    let pool = demand.split(budget);
                    assert!(demand.spec.pool_bytes(&pool) <= budget, "{demand:?} overruns {budget} with {pool:?}");
                    // A contiguous cache that kept every entry, and had the whole budget.
                    let blocks =
                        budget.checked_sub(recurrent).map(|room| room.checked_div(full + sliding).unwrap_or(512));
                    let alone = blocks.unwrap_or(0).min(512) * BLOCK_SIZE;
                    let longest = demand.longest_sequence(&pool);
                    let is_enough = (longest + 2 * BLOCK_SIZE) as f64 >= least_share * alone as f64;
                    assert!(is_enough, "{demand:?} reaches {longest} of {alone} in {budget} with {pool:?}");
                    assert!(longest == 0 || demand.streams(&pool, longest) >= 1);
                }
            }
        }
    }

    #[test]
    fn with_room_each_sequence_has_a_window_a_slot_and_snapshots() {
        let pool = demand(MIB, MIB, 9 * MIB).split(10_000 * MIB);
        assert_eq!((pool.recurrent_slots, pool.sliding_blocks), (96, 96 * 26));
        assert_eq!(pool.full_blocks, 10_000 - 96 * (9 + 26));
    }
}
