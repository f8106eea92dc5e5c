//! A cursor over tensor names, which checks shapes and works out each matrix's quantisation.

use std::{
    fmt::Display,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use anyhow::{Result, bail, ensure};
use tailrace_mlx::Array;
use tailrace_ops::{Linear, Matrix};

use super::{
    Loader, Precision, Rows,
    source::{Format, Source, random},
    tensor::Tensor,
};

/// The side of the square blocks that share a scale in an FP8 matrix, unless the config says otherwise.
const FP8_BLOCK: usize = 128;

#[derive(Clone)]
pub struct Weights<'a> {
    pub loader: &'a Loader<'a>,
    path: String,
    precision: Precision,
}

impl<'a> Weights<'a> {
    pub fn root(loader: &'a Loader<'a>) -> Self {
        Self { loader, path: String::new(), precision: Precision::Any }
    }

    pub fn at(&self, name: impl Display) -> Self {
        let path = format!("{}.{name}", self.path);
        Self { path: path.trim_matches('.').into(), ..self.clone() }
    }

    /// The first of several spellings that the checkpoint has, or else the very first.
    pub fn at_any(&self, names: &[&str]) -> Self {
        names.iter().map(|name| self.at(name)).find(Self::exists).unwrap_or_else(|| self.at(names[0]))
    }

    pub fn with_precision(&self, precision: Precision) -> Self {
        Self { precision, ..self.clone() }
    }

    /// Whether a tensor has this name, or lies under it. Never, with random weights.
    pub fn exists(&self) -> bool {
        self.loader.find(&self.path).is_some() || self.loader.has_prefix(&format!("{}.", self.path))
    }

    /// The stored shape of the tensor with this name.
    pub fn shape(&self) -> Option<&'a [usize]> {
        self.loader.find(&self.path).map(|tensor| &tensor.shape[..])
    }

    /// Says that the tensors under this name are left out on purpose.
    pub fn ignore(&self) {
        self.loader.ignore(format!("{}.", self.path));
    }

    /// The values of a small tensor. Axes of length one may be anywhere.
    pub fn floats(&self, shape: &[usize]) -> Result<Vec<f32>> {
        let size = shape.iter().product();
        if self.loader.is_random() {
            let center = if self.path.contains("norm") && self.path.ends_with("weight") { 1.0 } else { 0.0 };
            return Ok(random(self.seed(), 0..size, 0.1).into_iter().map(|value| center + value).collect());
        }
        let tensor = self.loader.claim(&self.path)?;
        let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&dim| dim != 1).collect::<Vec<_>>();
        ensure!(squeezed(&tensor.shape) == squeezed(shape), wrong_shape(tensor, shape));
        if self.loader.is_survey { Ok(vec![0.0; size]) } else { tensor.read_floats(0..size) }
    }

    /// Uploads a norm's weights, a bias or the like.
    pub fn upload(&self, values: &[f32]) -> Array {
        self.loader.vector(values, &[values.len()], self.loader.ops.vector_dtype())
    }

    /// Finds the matrix, or stack of matrices, of the module with this name. Nothing is read yet.
    pub fn rows(&self, shape: &[usize]) -> Result<Rows> {
        let source = if self.loader.is_random() { Source::Random { seed: self.seed() } } else { self.source(shape)? };
        Ok(self.rows_from(source, shape))
    }

    /// Rows made on the host from other tensors. A survey does not call `compute`.
    pub fn computed(&self, shape: &[usize], compute: impl FnOnce() -> Result<Vec<f32>>) -> Result<Rows> {
        Ok(self.rows_from(Source::Computed(if self.loader.is_survey { Vec::new() } else { compute()? }), shape))
    }

    pub fn linear(&self, outputs: usize, inputs: usize, biased: bool) -> Result<Linear> {
        self.joined(&[("", outputs)], inputs, biased)
    }

    /// Several modules that read one input, given with their numbers of outputs, as one product.
    pub fn joined(&self, modules: &[(&str, usize)], inputs: usize, biased: bool) -> Result<Linear> {
        let rows = modules.iter().map(|&(name, outputs)| self.at(name).rows(&[outputs, inputs]));
        let bias = modules.iter().map(|&(name, outputs)| self.at(name).at("bias").floats(&[outputs]));
        let bias = biased.then(|| bias.collect::<Result<Vec<_>>>()).transpose()?;
        self.assemble(rows.collect::<Result<_>>()?, bias.map(|parts| parts.concat()))
    }

    pub fn assemble(&self, rows: Vec<Rows>, bias: Option<Vec<f32>>) -> Result<Linear> {
        let linear =
            Linear { parts: self.loader.matrices(vec![rows], false)?, bias: bias.map(|bias| self.upload(&bias)) };
        if self.precision != Precision::AsStored {
            let widest = &mut self.loader.footprint.borrow_mut().widest_product;
            *widest = (linear.inputs() + linear.outputs()).max(*widest);
        }
        Ok(linear)
    }

    /// A stack with one matrix from each of `members`.
    pub fn stack(&self, members: impl Iterator<Item = Rows>) -> Result<Matrix> {
        Ok(self.loader.matrices(members.map(|rows| vec![rows]).collect(), true)?.remove(0))
    }

    pub fn is_packed(&self) -> bool {
        self.at("scales").exists()
    }

    fn rows_from(&self, source: Source, shape: &[usize]) -> Rows {
        let (&columns, leading) = shape.split_last().expect("a matrix has columns");
        let format = match source {
            Source::Packed { bits, group, .. } => Format::Packed { bits, group },
            _ => self.loader.format(columns, self.precision),
        };
        Rows {
            source: Arc::new(source),
            name: self.path.as_str().into(),
            range: 0..leading.iter().product(),
            columns,
            format,
        }
    }

    fn source(&self, shape: &[usize]) -> Result<Source> {
        // Fused experts are parameters themselves, not modules with a weight.
        let name = if self.shape().is_some() { self.path.clone() } else { self.at("weight").path };
        let data = self.loader.claim(&name)?.clone();
        if self.is_packed() {
            return self.packed_source(data, shape);
        }
        ensure!(data.shape == shape, wrong_shape(&data, shape));
        if data.is_fp8() {
            return self.fp8_source(data);
        }
        ensure!(
            data.float_dtype().is_some(),
            "the tensor {name} is {}; supported: bf16, f16, f32 and FP8",
            data.stored
        );
        Ok(Source::Float(data))
    }

    fn packed_source(&self, words: Tensor, shape: &[usize]) -> Result<Source> {
        let (&columns, leading) = shape.split_last().expect("a matrix has columns");
        let [scales, biases] = ["scales", "biases"].map(|name| self.loader.claim(&self.at(name).path).cloned());
        let (scales, biases) = (scales?, biases?);
        let fits = |tensor: &Tensor, width: usize| tensor.shape == [leading, &[width]].concat();
        let bits = [2, 3, 4, 5, 6, 8].into_iter().find(|bits| fits(&words, columns * bits / 32));
        let group =
            [32, 64, 128].into_iter().find(|&group| columns.is_multiple_of(group) && fits(&scales, columns / group));
        match bits.zip(group) {
            Some((bits, group)) if words.is_u32() && biases.shape == scales.shape => {
                Ok(Source::Packed { words, scales, biases, bits, group })
            }
            _ => bail!(
                "the tensor {} has shape {:?} and scales {:?}, which is no affine quantisation of the {shape:?} that the config implies",
                words.name,
                words.shape,
                scales.shape
            ),
        }
    }

    fn fp8_source(&self, data: Tensor) -> Result<Source> {
        let scales = self.loader.claim(&format!("{}_scale_inv", data.name))?.clone();
        let [rows, columns] = *data.shape.last_chunk().expect("a matrix has two axes");
        let count = data.size() / (rows * columns);
        let declared = self.loader.checkpoint.config.section("quantization_config")?.unwrap_or_default();
        let mut block = declared.or("weight_block_size", [FP8_BLOCK; 2])?.map(|side| side.max(1));
        if [1, count].contains(&scales.size()) {
            block = [rows, columns];
        } else {
            let expected = [count, rows.div_ceil(block[0]), columns.div_ceil(block[1])];
            ensure!(scales.size() == expected.iter().product::<usize>(), wrong_shape(&scales, &expected));
        }
        Ok(Source::Fp8 { data, scales, rows, block })
    }

    fn seed(&self) -> u32 {
        let mut hasher = DefaultHasher::new();
        self.path.hash(&mut hasher);
        hasher.finish() as u32
    }
}

fn wrong_shape(tensor: &Tensor, expected: &[usize]) -> String {
    format!("the tensor {} has shape {:?}, but the config implies {expected:?}", tensor.name, tensor.shape)
}
