//! Dividing a step's attention into work items, as `cpp/cuda/attention_plan.cuh` declares them.
//!
//! A prefix that sequences share is read once for all their tokens, which is cascade attention. Long ranges of entries
//! are split until the GPU is full. Both give a token several partial results, which a last kernel merges.

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range, slice};

use bytemuck::{Pod, Zeroable};
use tailrace_types::{BLOCK_SIZE, LayerGroup};

use super::prefixes::{self, Prefixes};
use crate::{BatchSequence, visibility::Visibility};

/// The blocks that a shared prefix must save reading, to pay for its launch and its merge.
const LEAST_SAVING: usize = 64;
/// If the partial results of whole prompt chunks take too much room, only chunks up to this length share prefixes.
const SHORT_CHUNK: usize = 16;
/// A split is a whole number of the largest tile, and at least two.
const TILE_ENTRIES: usize = 128;
/// About what starting and finishing an item costs, in entries.
const ITEM_OVERHEAD: usize = 384;

/// All that a plan depends on besides the sequences. Layers that agree in it use one plan.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Geometry {
    pub group: LayerGroup,
    pub visibility: Visibility,
    pub tokens_per_item: usize,
    /// How many items the GPU runs at once.
    pub concurrent_items: usize,
    /// The parts into which `decode_attention` splits a sequence's own entries. With none, work items take them.
    pub decode_splits: usize,
    /// If not zero, a lone sequence's items are the parts into which a decode step, with so many, splits each token.
    pub lone_splits: usize,
    /// Sharing and splitting stay within these. A plan with neither may have more items.
    pub most_items: usize,
    pub most_item_partials: usize,
}

#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct TokenPlan {
    first_partial: u32,
    item_partials: u32,
    own_begin: u32,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct WorkItem {
    first: u32,
    count: u32,
    sequence: u32,
    begin: u32,
    end: u32,
    partial: i32,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub tokens: Vec<TokenPlan>,
    /// Rows of the batch.
    pub order: Vec<u32>,
    /// Longest first.
    pub items: Vec<WorkItem>,
    /// How many partial results there are in all.
    pub partials: usize,
}

/// An item before it is split.
struct Stretch {
    /// A range of [`Plan::order`].
    tokens: Range<usize>,
    sequence: usize,
    entries: Range<usize>,
    /// Whether its tokens attend to nothing else.
    is_whole: bool,
}

impl Stretch {
    /// Equal parts of at most about `length` entries.
    fn split(&self, length: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
        let parts = self.entries.len().div_ceil(length);
        let step = self.entries.len().div_ceil(parts).next_multiple_of(TILE_ENTRIES);
        let end = self.entries.end;
        self.entries.clone().step_by(step).map(move |begin| begin..end.min(begin + step))
    }
}

impl Geometry {
    /// For a graph whose rows may be divided among sequences in any way. How `decode_attention` splits is fixed at
    /// capture, but items are planned for each step, so they take every token, and spread a long context over the GPU.
    pub fn ragged(self, rows: usize) -> Self {
        Self {
            decode_splits: 0,
            most_items: (self.concurrent_items + rows).max(rows * self.lone_splits),
            most_item_partials: self
                .most_item_partials
                .min(rows * (self.concurrent_items + 1))
                .max(rows * self.lone_splits),
            ..self
        }
    }

    /// Whether the sequence's own entries are left to `decode_attention`.
    fn decodes(&self, sequence: &BatchSequence) -> bool {
        sequence.rows.len() == 1 && self.decode_splits > 0
    }

    fn visible(&self, sequence: &BatchSequence, offset: usize) -> Range<usize> {
        self.visibility.of_token(sequence, offset)
    }

    fn prefixes(&self, sequences: &[BatchSequence], longest_chunk: usize, least_saving: usize) -> Prefixes {
        let tables = sequences.iter().map(|sequence| {
            let count = sequence.rows.len();
            let can_share = count <= longest_chunk && self.visible(sequence, count - 1).start == 0;
            &sequence.tables.of(self.group)[..if can_share { sequence.kv_len / BLOCK_SIZE } else { 0 }]
        });
        prefixes::find(&tables.collect::<Vec<_>>(), least_saving)
    }

    /// How long the stretches take if they are split at `length`, in entries. None if that passes a limit.
    fn duration(&self, stretches: &[Stretch], length: usize) -> Option<usize> {
        let mut lengths = Vec::new();
        let mut partials = 0;
        for stretch in stretches {
            let parts = stretch.split(length);
            partials += if stretch.is_whole && parts.len() == 1 { 0 } else { parts.len() * stretch.tokens.len() };
            lengths.extend(parts.map(|part| part.len()));
        }
        if lengths.len() > self.most_items || partials > self.most_item_partials {
            return None;
        }
        lengths.sort_unstable_by_key(|&length| Reverse(length));
        let mut ends = BinaryHeap::from(vec![Reverse(0); self.concurrent_items]);
        for length in lengths {
            ends.peek_mut()?.0 += length + ITEM_OVERHEAD;
        }
        let merge = if partials > 0 { ITEM_OVERHEAD } else { 0 };
        ends.into_iter().map(|end| end.0 + merge).max()
    }

    /// The length to split at that finishes soonest. None if the stretches pass a limit as they are.
    fn best_split(&self, stretches: &[Stretch]) -> Option<usize> {
        let longest = stretches.iter().map(|stretch| stretch.entries.len()).max()?;
        let most_parts = (longest / (2 * TILE_ENTRIES)).clamp(1, self.concurrent_items.max(4));
        let lengths = (1..=most_parts).map(|parts| longest.div_ceil(parts));
        let durations = lengths.map_while(|length| Some((self.duration(stretches, length)?, length)));
        durations.min_by_key(|&(duration, _)| duration).map(|(_, length)| length)
    }
}

impl Plan {
    pub fn new(sequences: &[BatchSequence], geometry: &Geometry) -> Self {
        if let ([lone], 1..) = (sequences, geometry.lone_splits) {
            return Self::as_decoded(lone, geometry);
        }
        let mut longest_chunk = usize::MAX;
        let mut least_saving = LEAST_SAVING;
        // Each round shares less, until the plan is within the limits.
        loop {
            let prefixes = geometry.prefixes(sequences, longest_chunk, least_saving);
            let mut plan = Self::default();
            let stretches = plan.lay_out(sequences, geometry, &prefixes);
            let length = geometry.best_split(&stretches);
            if length.is_some() || prefixes.shared.is_empty() {
                plan.add_items(&stretches, length.unwrap_or(usize::MAX));
                plan.place_partials(sequences, geometry.decode_splits);
                return plan;
            }
            least_saving *= if longest_chunk == SHORT_CHUNK { 2 } else { 1 };
            longest_chunk = SHORT_CHUNK;
        }
    }

    /// Tokens share an item only where `Plan::splits_of` in `cpp/cuda/attention_plan.cuh` would split them alike.
    fn as_decoded(sequence: &BatchSequence, geometry: &Geometry) -> Self {
        let splits_of = |&offset: &usize| {
            let visible = geometry.visible(sequence, offset);
            let begin = visible.start / BLOCK_SIZE * BLOCK_SIZE;
            (begin, (visible.end - begin).div_ceil(geometry.lone_splits).next_multiple_of(BLOCK_SIZE))
        };
        let mut plan = Self { order: sequence.rows.clone().map(|row| row as u32).collect(), ..Self::default() };
        let offsets: Vec<_> = (0..sequence.rows.len()).collect();
        let alike = offsets.chunk_by(|a, b| splits_of(a) == splits_of(b));
        // While the GPU has room for them all, smaller items end sooner.
        let half = (geometry.tokens_per_item / 2).max(1);
        let parts = geometry.visible(sequence, 0).len().div_ceil(BLOCK_SIZE);
        let has_room = parts * offsets.len().div_ceil(half) <= geometry.concurrent_items;
        let size = if has_room { half } else { geometry.tokens_per_item };
        for tokens in alike.flat_map(|tokens| tokens.chunks(size)) {
            let (begin, length) = splits_of(&tokens[0]);
            let end = geometry.visible(sequence, tokens[tokens.len() - 1]).end;
            let parts = (begin..end).step_by(length);
            plan.tokens
                .extend(tokens.iter().map(|_| TokenPlan { item_partials: parts.len() as u32, ..TokenPlan::default() }));
            plan.items.extend(parts.zip(0..).map(|(begin, partial)| WorkItem {
                first: tokens[0] as u32,
                count: tokens.len() as u32,
                sequence: 0,
                begin: begin as u32,
                end: end.min(begin + length) as u32,
                partial,
            }));
        }
        // Items over the same entries then run together, and find them in L2.
        plan.items.sort_by_key(|item| item.begin);
        plan.place_partials(slice::from_ref(sequence), 0);
        plan
    }

    /// Orders the tokens, and returns their stretches: shared ones first, and each before those that extend it.
    fn lay_out(&mut self, sequences: &[BatchSequence], geometry: &Geometry, prefixes: &Prefixes) -> Vec<Stretch> {
        let mut starts = vec![0];
        for &index in &prefixes.order {
            self.order.extend(sequences[index].rows.clone().map(|row| row as u32));
            starts.push(self.order.len());
        }
        self.tokens = vec![TokenPlan::default(); self.order.len()];
        let size = geometry.tokens_per_item;
        let tiles =
            |tokens: Range<usize>| tokens.clone().step_by(size).map(move |first| first..tokens.end.min(first + size));

        let mut stretches = Vec::new();
        for prefix in &prefixes.shared {
            let tokens = starts[prefix.members.start]..starts[prefix.members.end];
            let entries = prefix.blocks.start * BLOCK_SIZE..prefix.blocks.end * BLOCK_SIZE;
            let sequence = prefixes.order[prefix.members.start];
            for &row in &self.order[tokens.clone()] {
                self.tokens[row as usize].own_begin = entries.end as u32;
            }
            let stretch = |tokens| Stretch { tokens, sequence, entries: entries.clone(), is_whole: false };
            stretches.extend(tiles(tokens).map(stretch));
        }
        for (&index, &start) in prefixes.order.iter().zip(&starts).filter(|&(&it, _)| !geometry.decodes(&sequences[it]))
        {
            let sequence = &sequences[index];
            let own_begin = self.tokens[sequence.rows.start].own_begin as usize;
            for offsets in tiles(0..sequence.rows.len()) {
                let first_block = geometry.visible(sequence, offsets.start).start / BLOCK_SIZE;
                let entries = own_begin.max(first_block * BLOCK_SIZE)..geometry.visible(sequence, offsets.end - 1).end;
                let tokens = start + offsets.start..start + offsets.end;
                stretches.push(Stretch { tokens, sequence: index, entries, is_whole: own_begin == 0 });
            }
        }
        stretches
    }

    fn add_items(&mut self, stretches: &[Stretch], length: usize) {
        for stretch in stretches {
            let parts = stretch.split(length);
            let is_whole = stretch.is_whole && parts.len() == 1;
            let rows = &self.order[stretch.tokens.clone()];
            // The tokens of a stretch have had the same stretches before it.
            let earlier = self.tokens[rows[0] as usize].item_partials;
            if !is_whole {
                rows.iter().for_each(|&row| self.tokens[row as usize].item_partials += parts.len() as u32);
            }
            self.items.extend(parts.zip(earlier..).map(|(entries, partial)| WorkItem {
                first: stretch.tokens.start as u32,
                count: rows.len() as u32,
                sequence: stretch.sequence as u32,
                begin: entries.start as u32,
                end: entries.end as u32,
                partial: if is_whole { -1 } else { partial as i32 },
            }));
        }
        self.items.sort_by_key(|item| Reverse(item.end - item.begin));
    }

    fn place_partials(&mut self, sequences: &[BatchSequence], decode_splits: usize) {
        for sequence in sequences {
            for token in &mut self.tokens[sequence.rows.clone()] {
                token.first_partial = self.partials as u32;
                let count = token.item_partials as usize + if sequence.rows.len() == 1 { decode_splits } else { 0 };
                self.partials += if count > 1 || token.item_partials > 0 { count } else { 0 };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tailrace_types::{BlockId, BlockTables};

    use super::*;
    use crate::ImageMask;

    const CAUSAL: Visibility = Visibility { causal: true, window: None, chunked: false, images: ImageMask::Causal };
    const GEOMETRY: Geometry = Geometry {
        group: LayerGroup::Full,
        visibility: CAUSAL,
        tokens_per_item: 32,
        concurrent_items: 16,
        decode_splits: 2,
        lone_splits: 0,
        most_items: 200,
        most_item_partials: 10_000,
    };

    /// Each is given as its `kv_len`, its new tokens, its family, and how many blocks it has in common with the family.
    fn sequences(shapes: &[[usize; 4]]) -> Vec<BatchSequence> {
        let mut row = 0;
        let sequence = |(index, &[kv_len, count, family, common]): (usize, &[usize; 4])| {
            let block = |at: usize| (at + 1000 * if at < common { family } else { 10 + index }) as BlockId;
            let full = Arc::new((0..(kv_len + count).div_ceil(BLOCK_SIZE)).map(block).collect());
            row += count;
            let tables = BlockTables { full, ..BlockTables::default() };
            BatchSequence { rows: row - count..row, kv_len, tables, ..BatchSequence::default() }
        };
        shapes.iter().enumerate().map(sequence).collect()
    }

    /// Each token must meet every entry that it sees exactly once, in its own blocks, and fill all its partial results.
    fn check(sequences: &[BatchSequence], geometry: &Geometry) -> Plan {
        let plan = Plan::new(sequences, geometry);
        let mut next_partial = 0;
        for sequence in sequences {
            for (offset, row) in sequence.rows.clone().enumerate() {
                let has_token =
                    |item: &&WorkItem| plan.order[item.first as usize..][..item.count as usize].contains(&(row as u32));
                let mut items: Vec<_> = plan.items.iter().filter(has_token).collect();
                items.sort_by_key(|item| item.begin);
                let visible = geometry.visible(sequence, offset);
                let mut covered = visible.start;
                for item in &items {
                    let [begin, end] = [item.begin, item.end].map(|entry| entry as usize);
                    assert!(begin.is_multiple_of(BLOCK_SIZE) && item.count as usize <= geometry.tokens_per_item);
                    assert_eq!(begin.max(visible.start), covered);
                    let blocks = begin / BLOCK_SIZE..end.div_ceil(BLOCK_SIZE);
                    assert_eq!(
                        sequences[item.sequence as usize].tables.full[blocks.clone()],
                        sequence.tables.full[blocks]
                    );
                    covered = covered.max(end);
                }
                let token = plan.tokens[row];
                let decodes = geometry.decodes(sequence);
                assert!(if decodes {
                    covered == visible.start.max(token.own_begin as usize)
                } else {
                    covered >= visible.end
                });
                let partials: Vec<_> = items.iter().map(|item| item.partial).collect();
                let is_whole = !decodes && token.item_partials == 0;
                assert_eq!(partials, if is_whole { vec![-1] } else { (0..token.item_partials as i32).collect() });
                assert_eq!(token.first_partial as usize, next_partial);
                next_partial += token.item_partials as usize + if decodes { geometry.decode_splits } else { 0 };
            }
        }
        assert_eq!(plan.partials, next_partial);
        plan
    }

    fn entries_read(plan: &Plan) -> u32 {
        plan.items.iter().map(|item| item.end - item.begin).sum()
    }

    #[test]
    fn a_shared_prefix_is_read_once_for_each_tile_of_tokens_and_fills_the_gpu() {
        let plan = check(&sequences(&[[16_200, 1, 0, 250]; 64]), &GEOMETRY);
        assert_eq!((plan.items.len(), entries_read(&plan)), (16, 2 * 16_000));
    }

    #[test]
    fn drafts_over_a_long_context_are_split_and_a_first_chunk_is_not() {
        let plan = check(&sequences(&[[30_000, 5, 0, 0]]), &GEOMETRY);
        assert_eq!((plan.items.len(), entries_read(&plan)), (16, 30_005));
        assert_eq!(check(&sequences(&[[0, 2048, 0, 0]]), &GEOMETRY).partials, 0);
    }

    #[test]
    fn a_ragged_graph_has_room_for_any_division_of_its_rows_and_splits_long_contexts() {
        let geometry = GEOMETRY.ragged(8);
        let lone = check(&sequences(&[[30_000, 8, 0, 0]]), &geometry);
        assert_eq!((lone.items.len(), entries_read(&lone)), (16, 30_008));
        let uneven = check(&sequences(&[[100, 7, 0, 0], [30_000, 1, 1, 0]]), &geometry);
        assert!(uneven.items.iter().all(|item| item.end - item.begin <= 2048));
        for shapes in [&[[9000, 1, 0, 140]; 8][..], &[[9000, 4, 0, 140], [0, 1, 1, 0], [9100, 3, 0, 140]]] {
            let plan = check(&sequences(shapes), &geometry);
            assert!(plan.tokens[0].own_begin > 0, "the prefix is shared");
            assert!(plan.items.len() <= geometry.most_items && plan.partials <= geometry.most_item_partials);
        }
    }

    #[test]
    fn a_lone_sequences_drafts_are_split_as_each_would_be_decoded() {
        let geometry = Geometry { lone_splits: 4, tokens_per_item: 8, ..GEOMETRY }.ragged(16);
        let plan = check(&sequences(&[[250, 16, 0, 0]]), &geometry);
        let begins = |token| {
            let own = plan.items.iter().filter(|item| (item.first..item.first + item.count).contains(&token));
            own.map(|item| item.begin).collect::<Vec<_>>()
        };
        // These see 256 and 257 entries.
        assert_eq!([5, 6].map(begins), [vec![0, 64, 128, 192], vec![0, 128, 256]]);
        assert!(plan.items.len() <= geometry.most_items && plan.partials <= geometry.most_item_partials);
    }

    #[test]
    fn mixed_batches_are_covered_under_every_limit_and_window() {
        let batch = sequences(&[
            [9000, 1, 0, 140],
            [100, 70, 1, 0],
            [9100, 200, 0, 140],
            [5000, 1, 2, 70],
            [4500, 4, 0, 70],
            [4480, 1, 2, 70],
            [0, 1, 3, 0],
        ]);
        let shared_rows = |plan: Plan| plan.tokens.iter().filter(|token| token.own_begin > 0).count();
        assert_eq!(shared_rows(check(&batch, &GEOMETRY)), 207);
        assert_eq!(shared_rows(check(&batch, &Geometry { most_item_partials: 100, ..GEOMETRY })), 7);
        assert_eq!(shared_rows(check(&batch, &Geometry { most_items: 1, ..GEOMETRY })), 0);
        for chunked in [false, true] {
            let visibility = Visibility { window: Some(6000), chunked, ..CAUSAL };
            assert_eq!(shared_rows(check(&batch, &Geometry { visibility, ..GEOMETRY })), 2);
        }
        let visibility = Visibility { window: Some(1000), causal: false, ..CAUSAL };
        check(&batch, &Geometry { visibility, tokens_per_item: 1, most_items: 900, ..GEOMETRY });
    }
}
