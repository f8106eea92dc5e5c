//! Sparse attention. In 16 bits, rounding can swap two groups whose scores are close, so not every token need match.

use std::{cell::Cell, ops::Range};

use tailrace_mlx::Dtype;
use tailrace_ops::{
    Attention, Batch, BatchSequence, HiddenStates, Indexer, KvCache, KvFormat, LayerCacheSpec, Projections, Token,
};
use tailrace_types::{BLOCK_SIZE, BlockId, PoolSize};

use crate::{
    attention::{plain, rope, with_head_norms},
    graphs::has_graphs,
    harness::{Maker, portable, read, sequences, tolerance, tuned},
    pool::tables,
};

const DIM: usize = 64;
const PAIRS: usize = 8;
/// Neither is a whole number of the matrix instruction's rows or columns.
const INDEX_HEADS: usize = 20;
const INDEX_DIM: usize = 40;
/// Queries, keys, values, gates, and the indexer's queries and key.
const WIDTHS: [usize; 5] = [4 * DIM, 2 * DIM, 2 * DIM, 4 * DIM, (INDEX_HEADS + 1) * INDEX_DIM];
/// The sequences have these blocks in common, so that one history serves them all.
const HISTORY_BLOCKS: usize = 66;
const OWN_BLOCKS: usize = 3;
const MOST_SEQUENCES: usize = 24;

#[derive(Debug, Clone, Copy)]
struct Case {
    format: KvFormat,
    top_k: usize,
    /// Every score is zero, so the first groups must win.
    has_ties: bool,
}

/// A step's sequences, each as its blocks of the history and its tokens so far after those, and its new tokens.
type Step = Vec<(usize, usize, usize)>;

struct Layer<'a> {
    make: &'a Maker,
    spec: Attention,
    indexer: Indexer,
    cache: KvCache,
}

impl<'a> Layer<'a> {
    fn new(make: &'a Maker, case: Case) -> Self {
        let spec = with_head_norms(make, plain(make, 4, 2, DIM));
        let spec = Attention { rope: Some(rope(make, PAIRS, 0, false, 1.1)), ..spec };
        let mut norms = [(); 2].map(|()| make.norm(false, INDEX_DIM, INDEX_DIM));
        if case.has_ties {
            norms[0].weight = make.ops.zeros(&[INDEX_DIM], make.ops.vector_dtype());
        }
        let indexer = Indexer::new(&spec, norms, 4, case.top_k);
        let size = PoolSize { full_blocks: HISTORY_BLOCKS + OWN_BLOCKS * MOST_SEQUENCES, ..PoolSize::default() };
        let cache = KvCache::new(&make.ops, &[LayerCacheSpec::of(&spec), indexer.cache_spec()], case.format, size);
        Self { make, spec, indexer, cache }
    }

    /// Random entries in both layers. Each block is written as a sequence of its own, which is cheap.
    fn write_history(&mut self, blocks: usize) {
        let make = self.make;
        let count = blocks * BLOCK_SIZE;
        let mut sequences = sequences(&vec![(0, BLOCK_SIZE); blocks]);
        for (place, sequence) in sequences.iter_mut().enumerate() {
            sequence.tables = tables(vec![history_block(place)]);
        }
        let index = Attention { latent: true, value_dim: INDEX_DIM, ..plain(make, 1, 1, INDEX_DIM + 2 * PAIRS) };
        for (layer, spec) in [plain(make, 2, 2, DIM), index].into_iter().enumerate() {
            let spec = Attention { window: Some(1), rope: None, ..spec };
            let [keys, values] = &[(); 2].map(|()| make.tokens(count, spec.heads * spec.key_dim));
            let inputs = Projections { queries: keys, keys, values: (!spec.latent).then_some(values), gate: None };
            make.step(&mut self.cache, &sequences, position, |batch| make.ops.attend(inputs, &spec, batch, layer));
        }
    }

    /// The output of each step, and how many of them called the op. Steps of decodes and drafts may be CUDA graphs.
    fn run(&mut self, steps: &[Step]) -> (Vec<Vec<f32>>, usize) {
        let ops = &self.make.ops;
        let table = self.make.matrix(&[300, WIDTHS.iter().sum()], None);
        let calls = Cell::new(0);
        let forward = |batch: &mut Batch<'_>| -> HiddenStates {
            calls.update(|calls| calls + 1);
            let [queries, keys, values, gate, index] = &ops.embed(&table, 32.0, batch).split(WIDTHS);
            let inputs = Projections { queries, keys, values: Some(values), gate: Some(gate) };
            ops.attend_sparse(inputs, &self.spec, index, &self.indexer, batch, 0)
        };
        let outputs = steps.iter().map(|step| {
            let mut batch = Batch::new(&mut self.cache);
            for (index, &(shared, written, new)) in step.iter().enumerate() {
                let blocks = (0..shared).map(history_block).chain(own_blocks(index)).collect();
                let kv_len = shared * BLOCK_SIZE + written;
                let rows = batch.token_count()..batch.token_count() + new;
                batch.sequences.push(BatchSequence { rows, kv_len, tables: tables(blocks), ..Default::default() });
                batch.tokens.extend((0..new).map(|_| Token::Id(self.make.bits() % 300)));
                batch.positions.extend((kv_len..kv_len + new).map(position));
            }
            batch.allow_cuda_graph = step.iter().all(|&(.., new)| new <= 4);
            read(&ops.step(&mut batch, forward))
        });
        (outputs.collect(), calls.get())
    }
}

fn history_block(place: usize) -> BlockId {
    (HISTORY_BLOCKS - 1 - place) as BlockId
}

fn own_blocks(sequence: usize) -> Range<BlockId> {
    let first = (HISTORY_BLOCKS + OWN_BLOCKS * sequence) as BlockId;
    first..first + OWN_BLOCKS as BlockId
}

fn position(index: usize) -> [i32; 3] {
    [index, index / 7, index % 7].map(|place| place as i32)
}

/// Returns how many steps called the tuned op.
fn check(dtype: Dtype, case: Case, steps: &[Step]) -> usize {
    let [(expected, _), (actual, calls)] = [portable(Dtype::F32), tuned(dtype)].map(|ops| {
        let make = Maker::new(ops, dtype);
        let mut layer = Layer::new(&make, case);
        layer.write_history(steps.iter().flatten().map(|&(shared, ..)| shared).max().unwrap());
        let outcome = layer.run(steps);
        assert_eq!(make.ops.fallbacks(), 0);
        outcome
    });
    for (step, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
        let differs = |(actual, expected): &(&[f32], &[f32])| {
            let limit = 2.0 * tolerance(dtype) * expected.iter().fold(0.0, |most, value| value.abs().max(most));
            !actual.iter().zip(*expected).all(|(got, wanted)| (got - wanted).abs() <= limit)
        };
        assert_eq!(actual.len(), expected.len());
        let tokens = actual.len() / WIDTHS[0];
        let wrong = actual.chunks(WIDTHS[0]).zip(expected.chunks(WIDTHS[0])).filter(differs).count();
        let allowed = if dtype == Dtype::F32 || case.has_ties { 0 } else { tokens / 4 };
        assert!(wrong <= allowed, "{dtype}, {case:?}: {wrong} of {tokens} tokens differ in step {step}");
    }
    calls
}

const FEW_GROUPS: Case = Case { format: KvFormat::Float, top_k: 3, has_ties: false };

/// The first step is short enough to be dense. The second reads its entries, and has two spans in one chunk.
#[test]
fn chunks_attend_to_their_best_groups() {
    let steps = [vec![(0, 0, 14), (0, 0, 3)], vec![(0, 14, 70), (0, 3, 1), (5, 0, 6)]];
    check(Dtype::F32, FEW_GROUPS, &steps);
    check(Dtype::Bf16, FEW_GROUPS, &steps);
    check(Dtype::F16, Case { format: KvFormat::Affine8, ..FEW_GROUPS }, &steps);
}

/// Selections of several tiles, which a few tokens split. The longest has more groups than a CUDA block has threads.
#[test]
fn long_selections_and_ties() {
    let steps = [vec![(HISTORY_BLOCKS, 0, 5), (3, 0, 2), (1, 0, 1)], vec![(HISTORY_BLOCKS, 5, 1)]];
    let case = Case { top_k: 50, ..FEW_GROUPS };
    check(Dtype::F32, case, &steps);
    for format in [KvFormat::Float, KvFormat::Affine8] {
        check(Dtype::Bf16, Case { format, has_ties: true, ..case }, &steps);
    }
}

/// Each kind is captured while every token sees all its entries, and replayed with long sequences and a padded row.
#[test]
fn one_graph_serves_any_length() {
    let steps = [
        vec![(0, 0, 1); MOST_SEQUENCES],
        (1..MOST_SEQUENCES).map(|index| (1 + index % 6, 0, 1)).collect(),
        vec![(0, 0, 4); 6],
        (1..10).map(|index| (1 + index % 6, 0, 4 - index % 4)).collect(),
    ];
    for dtype in [Dtype::F32, Dtype::Bf16] {
        let has_graphs = has_graphs(&tuned(dtype));
        assert_eq!(check(dtype, FEW_GROUPS, &steps), if has_graphs { 2 } else { 4 });
    }
}
