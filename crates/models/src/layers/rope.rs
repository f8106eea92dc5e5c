//! RoPE frequencies and their scalings, from old and new configs.

use std::{f64::consts::TAU, rc::Rc};

use anyhow::{Result, bail, ensure};
use tailrace_ops::{Ops, QueryScaling, Rope};

use crate::Config;

const ORIGINAL_LENGTH: &str = "original_max_position_embeddings";

/// The parameters of a [`Rope`], before they are uploaded.
pub struct Rotary {
    pub frequencies: Vec<f32>,
    pub axes: Vec<u32>,
    pub first: usize,
    pub interleaved: bool,
    pub scale: f32,
}

impl Rotary {
    /// `rope_parameters`, or in an older config, `rope_scaling` merged with the top-level keys.
    pub fn parameters(config: &Config) -> Result<Config> {
        let section = config.section(config.spelling(&["rope_scaling", "rope_parameters"]))?.unwrap_or_default();
        let keys = ["rope_theta", "partial_rotary_factor", ORIGINAL_LENGTH, "max_position_embeddings"];
        let new_form = config.section("rope_parameters")?.unwrap_or_default();
        Ok(section.inheriting(&new_form, &keys).inheriting(config, &keys))
    }

    pub fn read(config: &Config, head_dim: usize) -> Result<Self> {
        let parameters = Self::parameters(config)?;
        let width = (head_dim as f64 * parameters.or("partial_rotary_factor", 1.0)?) as usize;
        ensure!(width <= head_dim, "`partial_rotary_factor` cannot be more than 1");
        Self::over(&parameters, width)
    }

    /// Over `width` dimensions, whatever share of the head the parameters name.
    pub fn over(parameters: &Config, width: usize) -> Result<Self> {
        let mut theta: f64 = parameters.or("rope_theta", 10_000.0)?;
        let kind = kind(parameters)?;
        if kind == "dynamic" {
            // Without `alpha` it rescales only past the trained context, which is never reached.
            theta *= parameters.or("alpha", 1f64)?.powf(width as f64 / (width as f64 - 2.0));
        }
        let mut frequencies: Vec<f64> =
            (0..width / 2).map(|pair| theta.powf(-2.0 * pair as f64 / width as f64)).collect();
        let mut scale = 1.0;
        let mut turning = frequencies.len();
        match kind.as_str() {
            "default" | "dynamic" | "mrope" | "axial" => {}
            "linear" => slow_down(&mut frequencies, parameters.get("factor")?, |_, _| 1.0),
            "llama3" => {
                let low: f64 = parameters.get("low_freq_factor")?;
                let high: f64 = parameters.get("high_freq_factor")?;
                let turns_per_radian = original_length(parameters)? / TAU;
                let share = |_, frequency: f64| (high - frequency * turns_per_radian) / (high - low);
                slow_down(&mut frequencies, parameters.get("factor")?, share);
            }
            "yarn" => scale = yarn(parameters, theta, &mut frequencies)?,
            "proportional" => {
                slow_down(&mut frequencies, parameters.or("factor", 1.0)?, |_, _| 1.0);
                turning = (parameters.or("partial_rotary_factor", 1.0)? * width as f64) as usize / 2;
            }
            "longrope" | "su" => scale = long_rope(parameters, &mut frequencies)?,
            other => {
                bail!(
                    "the RoPE type {other:?} is unknown; supported: default, linear, dynamic, llama3, yarn, longrope, proportional"
                )
            }
        }
        let is_usable = !frequencies.is_empty() && frequencies.iter().all(|it| it.is_finite() && *it > 0.0);
        ensure!(is_usable && scale.is_finite(), "the config's RoPE parameters give no usable frequencies");
        frequencies.iter_mut().skip(turning).for_each(|frequency| *frequency = 0.0);
        let axes = vec![0; width / 2];
        let frequencies = frequencies.into_iter().map(|it| it as f32).collect();
        Ok(Self { frequencies, axes, first: 0, interleaved: false, scale: scale as f32 })
    }

    /// Pairs follow time, row and column in turn, until the row and the column have as many as `mrope_section` says.
    pub fn with_interleaved_axes(mut self, config: &Config, usual: [usize; 3]) -> Result<Self> {
        let sections = Self::parameters(config)?.or("mrope_section", usual)?;
        for (pair, axis) in self.axes.iter_mut().enumerate() {
            *axis = if pair < 3 * sections[pair % 3] { pair as u32 % 3 } else { 0 };
        }
        Ok(self)
    }

    /// Time, row and column each have a run of pairs, as long as `mrope_section` says.
    pub fn with_consecutive_axes(self, config: &Config, usual: [usize; 3]) -> Result<Self> {
        let sections = Self::parameters(config)?.or("mrope_section", usual)?;
        let pairs = self.axes.len();
        ensure!(
            sections.iter().all(|&it| it <= pairs) && sections.iter().sum::<usize>() == pairs,
            "`mrope_section` must add up to {pairs}"
        );
        Ok(Self { axes: (0..3).flat_map(|axis| vec![axis; sections[axis as usize]]).collect(), ..self })
    }

    pub fn upload(&self, ops: &Ops) -> Rc<Rope> {
        Rc::new(ops.rope(&self.frequencies, &self.axes, self.first, self.interleaved, self.scale))
    }

    pub fn context_length(config: &Config) -> Result<usize> {
        let parameters = Self::parameters(config)?;
        let declared = config.size("max_position_embeddings")?;
        Ok(match kind(&parameters)?.as_str() {
            // Qwen tells its users to add a YaRN section, and to leave the length as it is.
            "yarn" => declared.max((original_length(&parameters)? * stretch(&parameters)?) as usize),
            // Past this length every frequency changes, which would spoil the keys already cached.
            "longrope" | "su" => original_length(&parameters)? as usize,
            _ => declared,
        })
    }

    /// What DeepSeek's YaRN multiplies attention scores by.
    pub fn score_factor(parameters: &Config) -> Result<f32> {
        let strength = if kind(parameters)? == "default" { 0.0 } else { parameters.or("mscale_all_dim", 0.0)? };
        Ok(if strength == 0.0 { 1.0 } else { magnitude(stretch(parameters)?, strength).powi(2) as f32 })
    }

    pub fn query_scaling(parameters: &Config) -> Result<Option<QueryScaling>> {
        let Some(beta) = parameters.optional("llama_4_scaling_beta")? else { return Ok(None) };
        Ok(Some(QueryScaling { beta, period: original_length(parameters)? as usize, offset: 0 }))
    }
}

fn kind(parameters: &Config) -> Result<String> {
    parameters.or(parameters.spelling(&["rope_type", "type"]), "default".into())
}

fn original_length(parameters: &Config) -> Result<f64> {
    Ok(parameters.size(parameters.spelling(&[ORIGINAL_LENGTH, "max_position_embeddings"]))? as f64)
}

/// How many times longer the context is than the one first trained on.
fn stretch(parameters: &Config) -> Result<f64> {
    parameters.or("factor", parameters.size("max_position_embeddings")? as f64 / original_length(parameters)?)
}

/// Interpolates each frequency between its own value, at a share of 0, and that divided by `factor`, at 1.
fn slow_down(frequencies: &mut [f64], factor: f64, share: impl Fn(f64, f64) -> f64) {
    for (pair, frequency) in frequencies.iter_mut().enumerate() {
        let share = share(pair as f64, *frequency).clamp(0.0, 1.0);
        *frequency *= 1.0 - share + share / factor;
    }
}

fn magnitude(factor: f64, strength: f64) -> f64 {
    1.0 + 0.1 * strength * factor.max(1.0).ln()
}

/// Returns the scale of the rotation.
fn yarn(parameters: &Config, theta: f64, frequencies: &mut [f64]) -> Result<f64> {
    let pairs = frequencies.len() as f64;
    let original = original_length(parameters)?;
    let factor = stretch(parameters)?;
    let pair_turning = |turns: f64| pairs * (original / (turns * TAU)).ln() / theta.ln();
    let mut start = pair_turning(parameters.or("beta_fast", 32.0)?);
    let mut end = pair_turning(parameters.or("beta_slow", 1.0)?);
    if parameters.or("truncate", true)? {
        start = start.floor();
        end = end.ceil();
    }
    let start = start.max(0.0);
    let end = end.min(2.0 * pairs - 1.0);
    slow_down(frequencies, factor, |pair, _| (pair - start) / (end - start).max(0.001));
    let usual = match [parameters.or("mscale", 0.0)?, parameters.or("mscale_all_dim", 0.0)?] {
        [own, all] if own != 0.0 && all != 0.0 => magnitude(factor, own) / magnitude(factor, all),
        _ => magnitude(factor, 1.0),
    };
    parameters.or("attention_factor", usual)
}

/// Returns the scale of the rotation.
fn long_rope(parameters: &Config, frequencies: &mut [f64]) -> Result<f64> {
    let factors: Vec<f64> = parameters.get("short_factor")?;
    ensure!(factors.len() == frequencies.len(), "`short_factor` must have {} entries", frequencies.len());
    frequencies.iter_mut().zip(factors).for_each(|(frequency, factor)| *frequency /= factor);
    let usual = (1.0 + stretch(parameters)?.max(1.0).ln() / original_length(parameters)?.ln()).sqrt();
    parameters.or(parameters.spelling(&["short_mscale", "attention_factor"]), usual)
}
