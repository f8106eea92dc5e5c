//! Reading the vectors and matrices at a cursor, with their shapes checked against the config's.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use anyhow::{Result, ensure};
use tailrace_mlx::Array;
use tailrace_ops::{BlockFormat, Linear, Matrix};

use super::{
    Precision, Rows, Weights,
    loader::Found,
    scheme::QuantScheme,
    source::{Source, random},
};

impl Weights<'_> {
    /// The values of a small tensor. Axes of length one may be anywhere.
    pub fn floats(&self, shape: &[usize]) -> Result<Vec<f32>> {
        let size = shape.iter().product();
        if self.loader.is_random() {
            let center = if self.path.contains("norm") && self.path.ends_with("weight") { 1.0 } else { 0.0 };
            return Ok(random(self.seed(), 0..size, 0.1).into_iter().map(|value| center + value).collect());
        }
        let tensor = self.loader.claim(&self.path)?;
        let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&dim| dim != 1).collect::<Vec<_>>();
        ensure!(squeezed(&tensor.shape) == squeezed(shape), tensor.wrong_shape(shape));
        if self.loader.is_dry_run { Ok(vec![0.0; size]) } else { tensor.read_floats(0..size) }
    }

    /// Uploads a norm's weights, a bias or the like.
    pub fn upload(&self, values: &[f32]) -> Array {
        self.loader.vector(values, &[values.len()], self.loader.ops.vector_dtype())
    }

    /// Finds the matrix, or stack of matrices, of the module with this name. Nothing is read yet.
    pub fn rows(&self, shape: &[usize]) -> Result<Rows> {
        let source = if self.loader.is_random() { Source::Random { seed: self.seed() } } else { self.source(shape)? };
        let rows = self.rows_from(source, shape);
        self.loader
            .modules
            .borrow_mut()
            .insert(self.path.clone(), Found { rows: rows.clone(), precision: self.precision });
        Ok(rows)
    }

    /// Rows made on the host from other tensors. A dry run does not call `compute`.
    pub fn computed(&self, shape: &[usize], compute: impl FnOnce() -> Result<Vec<f32>>) -> Result<Rows> {
        Ok(self.rows_from(Source::Computed(if self.loader.is_dry_run { Vec::new() } else { compute()? }), shape))
    }

    /// For a matrix that is stored transposed: `count` of its columns as rows, `step` apart.
    pub fn columns(&self, matrix: Rows, first: usize, step: usize, count: usize) -> Rows {
        let shape = [count, matrix.count()];
        self.rows_from(Source::Columns { matrix, first, step }, &shape)
    }

    pub fn linear(&self, outputs: usize, inputs: usize, biased: bool) -> Result<Linear> {
        self.joined(&[("", outputs)], inputs, biased)
    }

    /// Several modules that read one input, given with their numbers of outputs, as one matmul.
    pub fn joined(&self, modules: &[(&str, usize)], inputs: usize, biased: bool) -> Result<Linear> {
        let rows = modules.iter().map(|&(name, outputs)| self.at(name).rows(&[outputs, inputs]));
        let bias = modules.iter().map(|&(name, outputs)| self.at(name).at("bias").floats(&[outputs]));
        let bias = biased.then(|| bias.collect::<Result<Vec<_>>>()).transpose()?;
        self.assemble(rows.collect::<Result<_>>()?, bias.map(|parts| parts.concat()))
    }

    pub fn assemble(&self, rows: Vec<Rows>, bias: Option<Vec<f32>>) -> Result<Linear> {
        let lora = self.lora(&rows, bias.as_deref())?;
        let linear =
            Linear { parts: self.loader.matrices(vec![rows], false)?, bias: bias.map(|bias| self.upload(&bias)), lora };
        if self.precision != Precision::AsStored {
            let widest = &mut self.loader.footprint.borrow_mut().widest_matmul;
            *widest = (linear.inputs() + linear.outputs()).max(*widest);
        }
        Ok(linear)
    }

    /// A stack with one matrix from each of `members`.
    pub fn stack(&self, members: impl Iterator<Item = Rows>) -> Result<Matrix> {
        Ok(self.loader.matrices(members.map(|rows| vec![rows]).collect(), true)?.remove(0))
    }

    fn rows_from(&self, source: Source, shape: &[usize]) -> Rows {
        let (&columns, leading) = shape.split_last().expect("a matrix has columns");
        let dtype = self.loader.ops.dtype();
        let widened = match &source {
            Source::Affine(stored) => QuantScheme::Affine { bits: stored.bits, group: stored.group, scales: dtype },
            Source::Repacked(stored) => stored.grid().scheme(dtype),
            _ => self.loader.float_scheme(columns, self.precision),
        };
        // `--quantize 4` makes FP8 smaller still.
        let is_shrunk =
            |format: BlockFormat| format.bits() == 8 && matches!(widened, QuantScheme::Affine { bits: 4, .. });
        let scheme = (source.block_format())
            .filter(|&format| self.loader.reads(format, columns) && !is_shrunk(format))
            .map_or(widened, QuantScheme::BlockScaled);
        Rows {
            source: Arc::new(source),
            name: self.path.as_str().into(),
            range: 0..leading.iter().product(),
            columns,
            scheme,
        }
    }

    fn seed(&self) -> u32 {
        let mut hasher = DefaultHasher::new();
        self.path.hash(&mut hasher);
        hasher.finish() as u32
    }
}
