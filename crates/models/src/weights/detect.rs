//! Telling, once for each matrix, which format holds it: from the names and types of its tensors, since a repository's
//! name and even its config may say otherwise.

use anyhow::{Result, bail};
use safetensors::Dtype::{F8_E4M3, I8, U8, U32};

use super::{
    Weights,
    formats::{
        awq::Awq, codes::Repack, compressed_tensors::CompressedIntegers, fp4::Fp4, fp8::Fp8, ggml::GgmlBlocks,
        gptq::Gptq, mlx::MlxAffine, module::Module,
    },
    source::Source,
    tensor::Stored,
};

impl Weights<'_> {
    pub(super) fn source(&self, shape: &[usize]) -> Result<Source> {
        let claim = |name: &str| self.loader.find(name).and_then(|_| self.loader.claim(name).ok()).cloned();
        let module = &Module { path: &self.path, shape, declared: self.loader.checkpoint.declared, claim: &claim };
        if let Some(words) = module.optional(".qweight") {
            let has_row_for_each_input = words.shape.first() == Some(&module.columns());
            return if has_row_for_each_input {
                repacked(Awq::open(module, words))
            } else {
                repacked(Gptq::open(module, words))
            };
        }
        if let Some(nibbles) = module.optional("_blocks") {
            return repacked(Fp4::open(module, nibbles, module.tensor("_scales")?));
        }
        let packed = module.optional(".weight_packed");
        let is_packed = packed.is_some();
        // Fused experts are parameters themselves, not modules with a weight.
        let data = packed.or_else(|| module.optional("")).map_or_else(|| module.tensor(".weight"), Ok)?;
        match data.stored {
            Stored::Plain(U8) => repacked(Fp4::open(module, data, module.tensor(".weight_scale")?)),
            Stored::Plain(plain) if is_packed || plain == I8 => repacked(CompressedIntegers::open(module, data)),
            Stored::Plain(U32) => match module.tensor(".scales")? {
                scales if scales.is(U8) => repacked(Fp4::open(module, data, scales)),
                scales => Ok(Source::Affine(MlxAffine::open(module, data, scales)?)),
            },
            Stored::Plain(F8_E4M3) => Ok(Source::Fp8(Fp8::open(module, data)?)),
            Stored::Blocks(kind) => repacked(GgmlBlocks::open(module, data, kind)),
            _ if data.float_dtype().is_some() => data.check_shape(shape).map(|()| Source::Float(data)),
            other => bail!("the tensor {} is {other}; supported: bf16, f16, f32 and FP8 (e4m3)", data.name),
        }
    }

    /// Whether the module's matrix is stored as codes, which `--quantize` leaves as they are.
    pub fn is_quantized(&self) -> bool {
        let weight = self.loader.find(&self.at("weight").path);
        weight.is_some_and(|weight| weight.float_dtype().is_none() && !weight.is(F8_E4M3))
            || ["qweight", "weight_packed"].iter().any(|name| self.at(name).exists())
    }
}

fn repacked(format: Result<impl Repack + 'static>) -> Result<Source> {
    Ok(Source::Repacked(Box::new(format?)))
}
