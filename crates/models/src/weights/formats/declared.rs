//! What a config says about its quantisation. It refuses a format before any weight is fetched, and settles the little
//! that names and shapes cannot.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use crate::Config;

const INSTEAD: &str = "fetch the model unquantised, or as AWQ, GPTQ, compressed-tensors, FP8, NVFP4, MLX or GGUF";
const COMPRESSED_FORMATS: [&str; 8] = [
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
];
const MODELOPT_ALGORITHMS: [&str; 6] =
    ["FP8", "FP8_PB_WO", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION", "NVFP4", "W4A16_NVFP4"];

#[derive(Debug, Clone, Copy)]
pub struct Declared {
    /// The rows and columns that share a scale, where FP8 is scaled by blocks.
    pub fp8_block: [usize; 2],
    /// GPTQ's first version stores each zero less one.
    pub gptq_zero_offset: u8,
    pub gptq_is_symmetric: bool,
}

impl Declared {
    pub fn read(config: &Config) -> Result<Self> {
        let mut declared = Self { fp8_block: [128; 2], gptq_zero_offset: 1, gptq_is_symmetric: false };
        // A conversion by MLX may keep its source's section beside its own.
        if let Some(section) = config.optional("quantization")? {
            check_mlx(&section)?;
            return Ok(declared);
        }
        let keys = ["quantization_config", "compression_config"];
        let text = config.section("text_config")?.unwrap_or_default();
        let config = config.clone().inheriting(&text, &keys);
        let Some(section) = config.optional::<Value>(config.spelling(&keys))? else { return Ok(declared) };
        match section["quant_method"].as_str() {
            None if section["load_in_4bit"] == true || section["load_in_8bit"] == true => {
                bail!("the quantisation method \"bitsandbytes\" cannot be read; {INSTEAD}")
            }
            None => check_mlx(&section)?,
            Some("fp8" | "fbgemm_fp8" | "mxfp4") => {}
            Some("awq") => {
                check_one_of("AWQ version", &section["version"], &["gemm"])?;
                ensure!(section["bits"].as_u64().unwrap_or(4) == 4, "AWQ is read in 4 bits only; {INSTEAD}");
            }
            Some("gptq") => {
                let format = section.get("checkpoint_format").unwrap_or(&section["format"]);
                check_gptq(&section, format)?;
                declared.gptq_zero_offset = u8::from(format != "gptq_v2");
                declared.gptq_is_symmetric = section["sym"] == true;
            }
            Some("compressed-tensors") => check_compressed_tensors(&section)?,
            Some("modelopt") => check_one_of("ModelOpt algorithm", &section["quant_algo"], &MODELOPT_ALGORITHMS)?,
            Some(method) => bail!("the quantisation method {method:?} cannot be read; {INSTEAD}"),
        }
        let by_group = entries(&section["config_groups"]).map(|group| &group["weights"]["block_structure"]);
        let mut blocks = by_group.chain([&section["weight_block_size"]]);
        let block = blocks.find_map(|block| Some([block[0].as_u64()?, block[1].as_u64()?]));
        declared.fp8_block = block.map_or(declared.fp8_block, |block| block.map(|side| side.max(1) as usize));
        Ok(declared)
    }
}

fn entries(object: &Value) -> impl Iterator<Item = &Value> {
    object.as_object().into_iter().flat_map(|object| object.values())
}

/// An absent setting passes.
fn check_one_of(what: &str, value: &Value, known: &[&str]) -> Result<()> {
    let is_known = value.as_str().is_none_or(|text| known.iter().any(|known| known.eq_ignore_ascii_case(text)));
    ensure!(is_known, "the {what} {value} cannot be read (supported: {}); {INSTEAD}", known.join(", "));
    Ok(())
}

fn check_mlx(section: &Value) -> Result<()> {
    let mut modes = entries(section).chain([section]).map(|entry| &entry["mode"]);
    modes.try_for_each(|mode| check_one_of("quantisation mode", mode, &["affine", "mxfp4", "nvfp4"]))
}

fn check_gptq(section: &Value, format: &Value) -> Result<()> {
    check_one_of("GPTQ format", format, &["gptq", "gptq_v2"])?;
    let shuffles = section["desc_act"] == true && section["static_groups"] != true && section["group_size"] != -1;
    ensure!(
        !shuffles,
        "GPTQ with `desc_act` (act-order) cannot be read; fetch a quantisation without it, or an AWQ one"
    );
    Ok(())
}

fn check_compressed_tensors(section: &Value) -> Result<()> {
    for scope in entries(&section["config_groups"]).chain([section]) {
        check_one_of("compressed-tensors format", &scope["format"], &COMPRESSED_FORMATS)?;
        let order = &scope["weights"]["actorder"];
        ensure!(
            order != "group" && order != "dynamic" && order != true,
            "compressed-tensors with `actorder` {order} cannot be read; fetch a quantisation without it, or an FP8 one"
        );
    }
    check_one_of("sparsity format", &section["sparsity_config"]["format"], &["dense"])?;
    // Rotations that are folded into the weights need nothing of us. The others act on the activations.
    let transforms = entries(&section["transform_config"]["config_groups"]);
    let mut places = transforms.filter_map(|group| group["apply"].as_array()).flatten().map(|it| &it["location"]);
    places.try_for_each(|place| check_one_of("transform location", place, &["weight_input", "weight_output"]))
}
