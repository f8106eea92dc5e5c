//! Carries out plans on the toy model, and panics at any breach of their contract.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tailrace_scheduler::Config;
use tailrace_types::{
    Action, BLOCK_SIZE, BlockTables, Chunk, Input, LayerGroup, Logprobs, ModelInfo, NO_BLOCK, Plan, SequenceId, SlotId,
    TileKey, TokenId, Trim, Unit,
};

use crate::model::{Memory, feature_at, logprob};

const GARBAGE: u64 = 0xbad;
const GROUPS: [LayerGroup; 2] = [LayerGroup::Full, LayerGroup::Sliding];

pub struct Device {
    pub model: ModelInfo,
    pub config: Config,
    /// A recurrent state is the first value of its unit.
    units: HashMap<Unit, [u64; BLOCK_SIZE]>,
    encodings: BTreeMap<TileKey, usize>,
    /// The tokens sampled by the last step.
    pub last_sampled: BTreeMap<SequenceId, TokenId>,
}

/// The logits after a token, and the recurrent state.
pub type Row = (u64, u64);

#[derive(Default)]
pub struct Forward {
    /// For each chunk that samples, with its slot.
    pub rows: Vec<(Option<SlotId>, Vec<Row>)>,
    pub prompt_logprobs: Vec<Vec<Logprobs>>,
    pub exported: Vec<Vec<u8>>,
    pub written: Vec<Unit>,
}

impl Device {
    pub fn new(config: Config, model: ModelInfo) -> Self {
        Self { model, config, units: HashMap::new(), encodings: BTreeMap::new(), last_sampled: BTreeMap::new() }
    }

    /// How many blocks of a group have ever been written.
    pub fn touched(&self, group: LayerGroup) -> usize {
        self.units.keys().filter(|unit| matches!(unit, Unit::Block(of, _) if *of == group)).count()
    }

    pub fn run(&mut self, plan: &Plan) -> Forward {
        let mut forward = Forward::default();
        for action in &plan.actions {
            self.apply(action, &mut forward);
            assert!(self.encodings.values().sum::<usize>() <= self.model.pool.encoding_bytes, "too many encodings");
        }
        self.check_work(plan);
        // Chunks run together, so none may see what another writes.
        let memories: Vec<_> =
            plan.chunks.iter().map(|chunk| self.gather(&chunk.tables, chunk.kv_len(), chunk.recurrent)).collect();
        plan.chunks.iter().zip(memories).for_each(|(chunk, memory)| self.compute(chunk, memory, &mut forward));
        self.last_sampled.clear();
        forward
    }

    pub fn set_state(&mut self, slot: SlotId, state: u64) {
        self.unit(Unit::Recurrent(slot))[0] = state;
    }

    /// Loses all that a failed plan wrote.
    pub fn ruin(&mut self, plan: &Plan, written: &[Unit]) {
        written.iter().for_each(|unit| *self.unit(*unit) = [GARBAGE; BLOCK_SIZE]);
        for action in &plan.actions {
            if let Action::Encode { tile } = action {
                self.encodings.remove(&tile.key);
            }
        }
        self.last_sampled.clear();
    }

    pub fn lose_cache(&mut self) {
        self.units.clear();
    }

    fn apply(&mut self, action: &Action, forward: &mut Forward) {
        match action {
            Action::Copy { from, to } => {
                *self.unit(*to) = *self.unit(*from);
                forward.written.push(*to);
            }
            Action::ResetRecurrent { slot } => {
                self.set_state(*slot, 0);
                forward.written.push(Unit::Recurrent(*slot));
            }
            Action::Trim(trim) => self.trim(trim, forward),
            Action::Export { unit } => {
                let mut bytes: Vec<_> = self.unit(*unit).iter().flat_map(|value| value.to_le_bytes()).collect();
                bytes.resize(self.model.kv_cache.unit_bytes(*unit), 0);
                forward.exported.push(bytes);
            }
            Action::Import { unit, bytes } => {
                assert_eq!(bytes.len(), self.model.kv_cache.unit_bytes(*unit));
                let values = self.unit(*unit).iter_mut().zip(bytes.as_chunks().0);
                values.for_each(|(value, bytes)| *value = u64::from_le_bytes(*bytes));
                forward.written.push(*unit);
            }
            Action::Encode { tile } => {
                let bytes = tile.features() * self.model.bytes_per_feature;
                assert!(self.encodings.insert(tile.key, bytes).is_none(), "encoded twice");
            }
            Action::FreeEncoding { key } => drop(self.encodings.remove(key)),
        }
    }

    fn trim(&mut self, trim: &Trim, forward: &mut Forward) {
        for group in GROUPS {
            let from = trim.from.of(group);
            let in_place_or_new = |(index, block): (usize, &_)| from[index] == *block || !from.contains(block);
            assert!(trim.to.of(group).iter().enumerate().filter(|(_, block)| **block != NO_BLOCK).all(in_place_or_new));
        }
        let mut memory = self.gather(&trim.from, trim.kv_len, None);
        memory.trim(trim.keep, trim.tokens.len());
        self.scatter(&trim.to, &memory, 0, forward);
    }

    fn check_work(&self, plan: &Plan) {
        let sequences: BTreeSet<_> = plan.chunks.iter().map(|chunk| chunk.sequence).collect();
        assert_eq!(sequences.len(), plan.chunks.len(), "two chunks are of one sequence");
        assert!(sequences.len() <= self.model.max_sequences);

        let budget = self.config.prefill_chunk_size.max(self.model.max_sequences);
        let tokens: usize = plan.chunks.iter().map(Chunk::token_count).sum();
        let tiles = plan.actions.iter().filter_map(|action| match action {
            Action::Encode { tile } => Some(tile.features() * self.model.tokens_per_feature),
            _ => None,
        });
        assert!(tokens + tiles.skip(1).sum::<usize>() <= budget, "the step is over its token budget");
    }

    fn compute(&mut self, chunk: &Chunk, mut memory: Memory, forward: &mut Forward) {
        let tokens = match &chunk.input {
            Input::Tokens(tokens) => tokens.clone(),
            Input::LastSampled => vec![self.last_sampled[&chunk.sequence]],
        };
        assert!(!tokens.is_empty());
        let mut logprobs = Vec::new();
        let mut rows = Vec::new();
        for (position, token) in (chunk.start..).zip(tokens.iter().chain(&chunk.drafts)) {
            let feature = feature_at(&chunk.prompt, position);
            assert!(feature.is_none_or(|(key, _)| self.encodings.contains_key(&key)), "a tile is not encoded");
            let logits = memory.forward(*token, feature, self.model.kv_cache);
            let next = chunk.prompt.tokens.get(position + 1);
            logprobs.extend(next.map(|next| Logprobs { chosen: logprob(logits, *next), top: Vec::new() }));
            rows.push((logits, memory.recurrent));
        }
        assert!(memory.len() <= self.model.context_length.min(self.config.max_kv_size.unwrap_or(usize::MAX)));
        self.scatter(&chunk.tables, &memory, chunk.kv_len(), forward);
        assert_eq!(chunk.recurrent.is_none(), self.model.kv_cache.can_rewind());
        if let Some(slot) = chunk.recurrent {
            self.set_state(slot, memory.recurrent);
            forward.written.push(Unit::Recurrent(slot));
        }
        forward.prompt_logprobs.extend(chunk.prompt_logprobs.map(|_| logprobs));
        forward.rows.extend(chunk.sample.then(|| (chunk.recurrent, rows.split_off(tokens.len() - 1))));
    }

    /// Entries whose block is absent are garbage.
    fn gather(&mut self, tables: &BlockTables, len: usize, slot: Option<SlotId>) -> Memory {
        let [full, sliding] = GROUPS.map(|group| {
            let mut entries = Vec::new();
            for &block in tables.of(group).iter().take(len.div_ceil(BLOCK_SIZE)) {
                entries.extend(self.units.get(&Unit::Block(group, block)).unwrap_or(&[GARBAGE; BLOCK_SIZE]));
            }
            entries.resize(len, GARBAGE);
            entries
        });
        Memory { full, sliding, recurrent: slot.map_or(0, |slot| self.unit(Unit::Recurrent(slot))[0]) }
    }

    fn scatter(&mut self, tables: &BlockTables, memory: &Memory, first: usize, forward: &mut Forward) {
        let groups = GROUPS.into_iter().zip([&memory.full, &memory.sliding]);
        for (group, entries) in groups.take(if self.model.kv_cache.window > 0 { 2 } else { 1 }) {
            for (index, entry) in entries.iter().enumerate().skip(first) {
                let block = tables.of(group)[index / BLOCK_SIZE];
                if block != NO_BLOCK {
                    self.unit(Unit::Block(group, block))[index % BLOCK_SIZE] = *entry;
                    forward
                        .written
                        .extend((index == first || index % BLOCK_SIZE == 0).then_some(Unit::Block(group, block)));
                }
            }
        }
    }

    fn unit(&mut self, unit: Unit) -> &mut [u64; BLOCK_SIZE] {
        let pool = self.model.pool;
        let (id, capacity) = match unit {
            Unit::Block(LayerGroup::Full, id) => (id, pool.full_blocks),
            Unit::Block(LayerGroup::Sliding, id) => (id, pool.sliding_blocks),
            Unit::Recurrent(id) => (id, pool.recurrent_slots),
        };
        assert!((id as usize) < capacity, "{unit:?} is outside the pool");
        self.units.entry(unit).or_insert([GARBAGE; BLOCK_SIZE])
    }
}
