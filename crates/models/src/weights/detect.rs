//! Telling how a matrix is stored, as floats, in FP8 or quantised, from the names and shapes of its tensors.

use anyhow::{Result, bail, ensure};

use super::{Weights, source::Source, tensor::Tensor};

/// The side of the square blocks that share a scale in an FP8 matrix, unless the config says otherwise.
const FP8_BLOCK: usize = 128;

impl Weights<'_> {
    pub(super) fn source(&self, shape: &[usize]) -> Result<Source> {
        // Fused experts are parameters themselves, not modules with a weight.
        let name = if self.shape().is_some() { self.path.clone() } else { self.at("weight").path };
        let data = self.loader.claim(&name)?.clone();
        if self.is_quantized() {
            return self.quantized_source(data, shape);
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

    fn quantized_source(&self, words: Tensor, shape: &[usize]) -> Result<Source> {
        let (&columns, leading) = shape.split_last().expect("a matrix has columns");
        let [scales, biases] = ["scales", "biases"].map(|name| self.loader.claim(&self.at(name).path).cloned());
        let scales = scales?;
        let biases = biases?;
        let fits = |tensor: &Tensor, width: usize| tensor.shape == [leading, &[width]].concat();
        let bits = [2, 3, 4, 5, 6, 8].into_iter().find(|bits| fits(&words, columns * bits / 32));
        let group =
            [32, 64, 128].into_iter().find(|&group| columns.is_multiple_of(group) && fits(&scales, columns / group));
        match bits.zip(group) {
            Some((bits, group)) if words.is_u32() && biases.shape == scales.shape => {
                Ok(Source::Quantized { words, scales, biases, bits, group })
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
}

pub(super) fn wrong_shape(tensor: &Tensor, expected: &[usize]) -> String {
    format!("the tensor {} has shape {:?}, but the config implies {expected:?}", tensor.name, tensor.shape)
}
