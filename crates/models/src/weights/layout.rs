//! Assembling matrices, and stacks of them, from rows that lie anywhere in a checkpoint.

use anyhow::{Result, ensure};
use rayon::prelude::*;
use tailrace_mlx::{Array, Dtype, Quantized};
use tailrace_ops::{BlockScaled, Matrix, Ops, Storage};

use super::{Rows, beside::beside, scheme::QuantScheme};

/// The sources of a stack of like matrices. A lone matrix is a stack of one.
#[derive(Debug)]
pub struct Layout {
    /// For each matrix, its rows from the top.
    members: Vec<Vec<Rows>>,
}

impl Layout {
    /// One layout for each run of rows with one scheme: only those can share an array.
    pub(super) fn split(members: Vec<Vec<Rows>>) -> Result<Vec<Self>> {
        let schemes = |member: &[Rows]| member.iter().map(|rows| rows.scheme).collect::<Vec<_>>();
        for member in &members {
            let name = &member[0].name;
            let first = &members[0][0].name;
            ensure!(
                schemes(member) == schemes(&members[0]),
                "{name} is not quantised as {first} is, so they cannot be stacked"
            );
        }
        let mut end = 0;
        let runs = members[0].chunk_by(|a, b| a.scheme == b.scheme).map(|run| {
            end += run.len();
            Self { members: members.iter().map(|member| member[end - run.len()..end].to_vec()).collect() }
        });
        Ok(runs.collect())
    }

    pub fn rows(&self) -> usize {
        self.members[0].iter().map(Rows::count).sum()
    }

    pub fn columns(&self) -> usize {
        self.members[0][0].columns
    }

    fn scheme(&self) -> QuantScheme {
        self.members[0][0].scheme
    }

    /// The size of one of its matrices.
    pub fn member_bytes(&self, dtype: Dtype) -> usize {
        self.arrays(dtype).iter().map(|(width, dtype)| self.rows() * width * dtype.size()).sum()
    }

    /// Makes room for a stack of `slots` matrices, or for a lone one.
    pub(super) fn allocate(
        &self,
        slots: Option<usize>,
        dtype: Dtype,
        new: impl Fn(&[usize], Dtype) -> Array,
    ) -> Matrix {
        let shape = |width| slots.into_iter().chain([self.rows(), width]).collect::<Vec<_>>();
        let arrays: Vec<Array> =
            self.arrays(dtype).into_iter().map(|(width, dtype)| new(&shape(width), dtype)).collect();
        Matrix::new(match self.scheme() {
            QuantScheme::Dense => Storage::Dense(arrays[0].clone()),
            QuantScheme::Affine { bits, group, .. } => {
                let [words, scales, biases] = [0, 1, 2].map(|index| arrays[index].clone());
                Storage::Quantized(Quantized { words, scales, biases, bits, group })
            }
            QuantScheme::BlockScaled(format) => Storage::BlockScaled(BlockScaled { format, arrays }),
        })
    }

    /// Reads, in parallel, each `(member, slot)` of each layout into the matrix that was allocated for it.
    pub fn fill(
        ops: &Ops,
        targets: &[(&Self, &Matrix)],
        placements: &[(usize, usize)],
        meanwhile: Option<fn()>,
    ) -> Result<()> {
        let dtype = ops.dtype();
        let mut reads = Vec::new();
        let mut regions = Vec::new();
        for (layout, matrix) in targets {
            let arrays = matrix.arrays();
            for &(member, slot) in placements {
                let mut next_row = slot * layout.rows();
                for rows in &layout.members[member] {
                    let rows_per_read = rows.rows_per_read();
                    for first in (0..rows.count()).step_by(rows_per_read) {
                        let count = rows_per_read.min(rows.count() - first);
                        reads.push((rows.slice(first, count), arrays.len()));
                        regions.extend(arrays.iter().map(|&array| {
                            let row_bytes = array.dim(-1) * array.dtype().size();
                            (array, next_row * row_bytes..(next_row + count) * row_bytes)
                        }));
                        next_row += count;
                    }
                }
            }
        }
        let mut outcome = Ok(());
        let read_all = |buffers: Vec<&mut [u8]>| {
            let mut buffers = buffers.into_iter();
            let jobs = reads.iter().map(|(rows, arrays)| (rows, buffers.by_ref().take(*arrays).collect::<Vec<_>>()));
            let jobs: Vec<_> = jobs.collect();
            let read = || jobs.into_par_iter().try_for_each(|(rows, mut buffers)| rows.read_into(dtype, &mut buffers));
            outcome = beside(meanwhile, read);
        };
        // SAFETY: this crate never borrows a weight as a slice, and hands none out. The CPU's `experts` op does borrow
        // them, but not while it asks for the next wave, which is the only time that an op leads here. And
        // `meanwhile` cannot reach a model that is still being made.
        #[allow(unsafe_code)]
        unsafe {
            ops.overwrite(&regions, read_all);
            let slots: Vec<usize> = placements.iter().map(|&(_, slot)| slot).collect();
            targets.iter().for_each(|(_, matrix)| ops.arrange(matrix, &slots));
        };
        outcome
    }

    fn arrays(&self, dtype: Dtype) -> Vec<(usize, Dtype)> {
        self.scheme().arrays(self.columns(), dtype)
    }
}
