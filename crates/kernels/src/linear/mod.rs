//! Matmuls of activations with weight matrices, with what comes before and after fused in.
//!
//! Each takes two parallel regions: one normalises and encodes the tokens, and one multiplies blocks of weight rows
//! by them. Few tokens are bound by memory and take the [`dot`] form, or [`tiles`] with integer codes;
//! many are bound by arithmetic and take [`panels`].

mod block;
mod dot;
mod encode;
mod fixed;
mod formats;
mod integer_panels;
mod paired;
mod panels;
mod spec;
mod tiles;
mod unpack;

use std::ops::Range;

use block::{BLOCK_ROWS, Block};
use encode::{Encoding, Layout};
pub(crate) use spec::Matmul;
pub use spec::{Activation, Linear};

use crate::{
    Cpu, Matrix, Rows,
    cpu::GRAIN,
    matrix::Values,
    panel::PANEL,
    rows::{RowsMut, piece, pieces},
    scratch::Scratch,
    simd::{LANES, Vector, math, prefetch_all, vectorised},
};

/// How many tokens ahead the output is prefetched.
const LOOK_AHEAD: usize = 8;
/// The most tokens that share one reading of the weights.
const MOST_TOKENS: usize = 512;
/// Encoded tokens are held up to about this many words at a time.
const ENCODED_WORDS: usize = 1 << 20;

/// The tokens of a matmul that share one reading of its weights.
struct Batch<'a> {
    matmul: &'a Matmul<'a>,
    tokens: Range<usize>,
    layout: Layout,
    /// Output columns in one task.
    block_rows: usize,
}

impl Cpu {
    pub fn linear(&self, linear: &Linear, out: &mut [f32]) {
        let mut out = RowsMut::new(out, linear.out_width());
        let are_alike = |a: &Matrix, b: &Matrix| a.quantization() == b.quantization();
        if linear.gated || linear.weights.iter().all(|matrix| are_alike(matrix, &linear.weights[0])) {
            return self.matmuls(&[Matmul { linear: *linear, picks: None, out }]);
        }
        // Unlike matrices would share the slowest encoding of the tokens, so each kind gets a matmul of its own.
        let mut first = 0;
        let matmuls = linear.weights.chunk_by(are_alike).map(|weights| {
            let columns = first..first + weights.iter().map(|matrix| matrix.rows).sum::<usize>();
            first = columns.end;
            let bias = linear.bias.map(|bias| &bias[columns.clone()]);
            let residual = linear.residual.map(|residual| residual.columns(columns.clone()));
            let linear = Linear { weights, bias, residual, deltas: linear.deltas.skip(columns.start), ..*linear };
            Matmul { linear, picks: None, out: out.take_columns(columns.len()) }
        });
        self.matmuls(&matmuls.collect::<Vec<_>>());
    }

    /// Multiplies the leading columns of each head of `input` by that head's member of `stack`. The head's other
    /// columns follow the matmul unchanged.
    pub fn linear_by_head(&self, input: Rows, stack: &Matrix, heads: usize, out: &mut [f32]) {
        let rows = stack.rows / heads;
        let cols = stack.cols;
        let head_width = input.width / heads;
        let out_width = rows + head_width - cols;
        self.for_rows(out, heads * out_width, &|token, out| {
            for (out, head) in out.chunks_mut(out_width).zip(input.row(token).chunks(head_width)) {
                out[rows..].copy_from_slice(&head[cols..]);
            }
        });
        let matrices: Vec<_> = (0..heads).map(|head| [stack.member(head, heads)]).collect();
        let outs = RowsMut::new(out, heads * out_width).heads(heads, rows);
        let matmuls = matrices.iter().zip(outs).enumerate().map(|(head, (matrix, out))| {
            let input = input.columns(head * head_width..head * head_width + cols);
            Matmul { linear: Linear::new(input, matrix), picks: None, out }
        });
        self.matmuls(&matmuls.collect::<Vec<_>>());
    }

    /// Runs independent matmuls together, in as few parallel regions as scratch space allows.
    pub(crate) fn matmuls(&self, matmuls: &[Matmul]) {
        let mut batches = Vec::new();
        let mut words = 0;
        let threads = self.pool.threads();
        let columns = matmuls.iter().map(|matmul| matmul.out.width).sum::<usize>();
        // With many threads and few columns, the tokens are divided too, so that every thread has a few tasks.
        let token_shares = (4 * threads * BLOCK_ROWS).div_ceil(columns.max(1));
        for matmul in matmuls.iter().filter(|matmul| matmul.out.count > 0) {
            let Linear { input, weights, residual, .. } = matmul.linear;
            let tokens = matmul.out.count;
            assert!(weights.iter().all(|matrix| matrix.cols == input.width), "the weights do not fit the input");
            assert_eq!(matmul.picks.map_or(input.count, <[_]>::len), tokens, "the output does not fit the input");
            assert!(residual.is_none_or(|rows| rows.width == matmul.out.width), "the residual does not fit");
            let layout =
                Layout::new(weights, if self.is_batch_invariant() { 1 } else { tokens }, self.isa, self.always_rounds);
            let block_rows = match layout.panels {
                true => BLOCK_ROWS,
                false => dot::block_rows(&weights[0], matmul.out.width, (threads * matmul.out.width).div_ceil(columns)),
            };
            let most = (ENCODED_WORDS / layout.words).min(tokens.div_ceil(token_shares)).clamp(8 * PANEL, MOST_TOKENS);
            for tokens in pieces(0..tokens, tokens.div_ceil(tokens.div_ceil(most)).next_multiple_of(PANEL)) {
                let batch = Batch { matmul, tokens, layout, block_rows };
                if words + batch.words() > ENCODED_WORDS && !batches.is_empty() {
                    self.run_batches(&std::mem::take(&mut batches), std::mem::take(&mut words));
                }
                words += batch.words();
                batches.push(batch);
            }
        }
        self.run_batches(&batches, words);
    }

    fn run_batches(&self, batches: &[Batch], words: usize) {
        let mut encoded = Scratch::new(words);
        let mut rest = &mut *encoded;
        let mut groups = Vec::new();
        for batch in batches {
            let size = if batch.layout.panels { PANEL } else { 1 };
            let own = rest.split_off_mut(..batch.words()).expect("the scratch was sized for every batch");
            let tokens = pieces(batch.tokens.clone(), size);
            groups.extend(own.chunks_mut(size * batch.layout.words).zip(tokens).map(|(out, at)| (batch, at, out)));
        }
        let values: usize = batches.iter().map(|batch| batch.tokens.len() * batch.layout.cols).sum();
        let grain = if values <= GRAIN { groups.len() } else { 1 };
        self.for_each(&mut groups, grain, &|(batch, tokens, out)| {
            vectorised!(self.isa, V => batch.layout.encode::<V>(batch.matmul, tokens.clone(), out));
        });

        let mut rest = &*encoded;
        let mut blocks = 0;
        let mut starts = Vec::new();
        for batch in batches {
            starts.push((blocks, rest.split_off(..batch.words()).expect("as above")));
            blocks += batch.matmul.out.width.div_ceil(batch.block_rows);
        }
        self.pool.run(blocks, &|block| {
            let index = starts.partition_point(|&(start, _)| start <= block) - 1;
            let batch = &batches[index];
            let (start, encoded) = starts[index];
            let columns = piece(block - start, batch.block_rows, batch.matmul.out.width);
            vectorised!(self.isa, V => batch.compute::<V>(encoded, columns));
        });
    }
}

impl Batch<'_> {
    fn padded_tokens(&self) -> usize {
        self.tokens.len().next_multiple_of(if self.layout.panels { PANEL } else { 1 })
    }

    fn words(&self) -> usize {
        self.padded_tokens() * self.layout.words
    }

    /// The distance between tokens in a block of sums, with slack so that kernels can write whole vectors.
    #[inline(always)]
    fn sums_stride(&self) -> usize {
        self.block_rows + LANES
    }

    /// Computes some columns of the output for all the batch's tokens.
    #[inline(always)]
    fn compute<V: Vector>(&self, encoded: &[f32], columns: Range<usize>) {
        let Matmul { linear, out, .. } = self.matmul;
        let stride = self.sums_stride();
        let size = self.padded_tokens() * self.sums_stride();
        let mut scratch = Scratch::new(2 * size);
        let (sums, ups) = scratch.split_at_mut(size);
        self.multiply::<V>(encoded, columns.clone(), sums);
        if linear.gated {
            self.multiply::<V>(encoded, columns.start + out.width..columns.end + out.width, ups);
        }
        for ((token, sums), ups) in self.tokens.clone().zip(sums.chunks_mut(stride)).zip(ups.chunks(stride)) {
            let sums = &mut sums[..columns.len()];
            // The rows are too far apart for the hardware prefetcher.
            if token + LOOK_AHEAD < self.tokens.end {
                // SAFETY: as below.
                prefetch_all(bytemuck::cast_slice(unsafe { out.part(token + LOOK_AHEAD, columns.clone()) }));
                if let Some(residual) = linear.residual {
                    prefetch_all(bytemuck::cast_slice(&residual.row(token + LOOK_AHEAD)[columns.clone()]));
                }
            }
            if let Some(activation) = linear.activation {
                activation.apply::<V>(sums);
            }
            match linear.activation {
                _ if !linear.gated => {}
                Some(activation) => activation.gate(sums, ups),
                None => math::multiply(sums, ups),
            }
            let scale = linear.gate.map_or(linear.scale, |gate| linear.scale / (1.0 + (-gate.row(token)[0]).exp()));
            // SAFETY: no other task has both this token and these columns.
            let out = unsafe { out.part(token, columns.clone()) };
            match linear.residual {
                Some(residual) => (out.iter_mut().zip(sums).zip(&residual.row(token)[columns.clone()]))
                    .for_each(|((out, sum), residual)| *out = residual + scale * *sum),
                None => out.iter_mut().zip(sums).for_each(|(out, sum)| *out = scale * *sum),
            }
        }
    }

    /// Fills `sums` with the matmul of every token by some rows of the joined matrices, bias included.
    #[inline(always)]
    fn multiply<V: Vector>(&self, encoded: &[f32], rows: Range<usize>, sums: &mut [f32]) {
        V::enter(
            #[inline(always)]
            || {
                let mut first = 0;
                for matrix in self.matmul.linear.weights {
                    let start = rows.start.max(first);
                    let end = rows.end.min(first + matrix.rows);
                    if start < end {
                        let own = start - first..end - first;
                        let sums_stride = self.sums_stride();
                        let block = Block { matrix, rows: own, layout: &self.layout, encoded, sums_stride };
                        let tokens = self.tokens.len();
                        let sums = &mut sums[start - rows.start..];
                        multiply_block::<V>(&block, tokens, sums);
                    }
                    first += matrix.rows;
                }
                if let Some(bias) = self.matmul.linear.bias {
                    for sums in sums.chunks_mut(self.sums_stride()) {
                        math::add_scaled(sums, 1.0, &bias[rows.clone()]);
                    }
                }
                self.matmul.linear.deltas.apply(self.tokens.clone(), rows, sums, self.sums_stride());
            },
        );
    }
}

#[inline(always)]
fn multiply_block<V: Vector>(block: &Block, tokens: usize, sums: &mut [f32]) {
    let Layout { encoding, panels, .. } = *block.layout;
    match (&block.matrix.values, encoding) {
        (Values::Quantized(weights), Encoding::I8 | Encoding::I16) if panels => {
            integer_panels::multiply::<V>(block, weights, tokens, sums);
        }
        (Values::Quantized(weights), Encoding::I8 | Encoding::I16) => {
            tiles::multiply::<V>(block, weights, tokens, sums)
        }
        _ => block.matrix.as_rows::<V>(
            block.rows.clone(),
            #[inline(always)]
            |matrix, rows| {
                let block = Block { matrix, rows, ..*block };
                if panels {
                    panels::multiply::<V>(&block, tokens, sums)
                } else {
                    dot::multiply::<V>(&block, tokens, sums)
                }
            },
        ),
    }
}

/// Multiplies rows of a dense matrix by a few tokens, each padded with zeros to whole vectors. The tokens' results are
/// `stride` apart.
#[inline(always)]
pub(crate) fn dot_rows<V: Vector>(
    matrix: &Matrix,
    rows: Range<usize>,
    tokens: &[f32],
    sums: &mut [f32],
    stride: usize,
) {
    let layout = &Layout::floats(matrix.cols);
    let count = tokens.len() / layout.words;
    dot::multiply::<V>(&Block { matrix, rows, layout, encoded: tokens, sums_stride: stride }, count, sums);
}
