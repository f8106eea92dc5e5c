//! An adapter's tensors for one module of the base model.

use anyhow::{Result, bail, ensure};

use super::{config::AdapterConfig, place::Place};
use crate::weights::tensor::Tensor;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    A,
    B,
    /// B's own bias, which is scaled with it.
    LoraBias,
    /// DoRA's length for each row of the adapted matrix.
    Magnitude,
    /// Takes the place of the base model's.
    Bias,
    /// A copy of the base model's matrix, which PEFT saves with an adapted LM head.
    Frozen,
}

#[derive(Debug)]
pub(super) struct Module {
    pub name: String,
    pub place: Place,
    pub outputs: usize,
    /// Absent if only its bias was trained.
    pub factors: Option<Factors>,
    pub frozen: Option<Tensor>,
    vectors: Vec<(Role, Tensor)>,
}

#[derive(Debug)]
pub(super) struct Factors {
    a: Tensor,
    b: Tensor,
    is_transposed: bool,
    pub rank: usize,
    pub inputs: usize,
    pub scale: f32,
}

/// A module's numbers, with the scale folded in.
#[derive(Default)]
pub(super) struct Values {
    pub rank: usize,
    /// `[rank, inputs]`.
    pub a: Vec<f32>,
    /// `[outputs, rank]`.
    pub b: Vec<f32>,
    pub lora_bias: Option<Vec<f32>>,
    pub magnitude: Option<Vec<f32>>,
    pub bias: Option<Vec<f32>>,
}

impl Module {
    pub fn new(name: String, mut tensors: Vec<(Role, Tensor)>, config: &AdapterConfig) -> Result<Self> {
        let place = Place::of(&name);
        let mut take = |role| tensors.iter().position(|it| it.0 == role).map(|at| tensors.remove(at).1);
        let frozen = take(Role::Frozen);
        let (factors, outputs) = match (take(Role::A), take(Role::B)) {
            (Some(a), Some(b)) => {
                let is_transposed = config.is_transposed();
                let sides = |tensor: &Tensor| match tensor.shape[..] {
                    [rows, columns] => Ok(if is_transposed { [columns, rows] } else { [rows, columns] }),
                    // The tower's convolutions matter only if the tower is loaded, which is not known yet.
                    [rows, ..] if place.is_vision() => Ok([rows, tensor.size() / rows.max(1)]),
                    _ => bail!("it adapts {name}, but {}", place.refusal()),
                };
                let [rank, inputs] = sides(&a)?;
                let [outputs, rank_of_b] = sides(&b)?;
                ensure!(
                    rank > 0 && rank == rank_of_b,
                    "the factors of {name} have shapes {:?} and {:?}",
                    a.shape,
                    b.shape
                );
                (Some(Factors { a, b, is_transposed, rank, inputs, scale: config.scale(&name, rank)? }), outputs)
            }
            (None, None) if matches!(tensors[..], [(Role::Bias, _)]) => (None, tensors[0].1.size()),
            _ => bail!("{name} lacks one of its two LoRA factors, or both"),
        };
        for (_, vector) in &tensors {
            ensure!(vector.size() == outputs, "the tensor {} should have {outputs} values", vector.name);
        }
        let has_magnitude = tensors.iter().any(|it| it.0 == Role::Magnitude);
        ensure!(
            factors.is_none() || has_magnitude == config.is_dora,
            "the config and the tensors of {name} disagree on whether it is DoRA"
        );
        Ok(Self { name, place, outputs, factors, frozen, vectors: tensors })
    }

    /// A dry run gets zeros.
    pub fn read(&self, is_dry_run: bool) -> Result<Values> {
        let read = |tensor: &Tensor| if is_dry_run { Ok(vec![0.0; tensor.size()]) } else { finite_values(tensor) };
        let vector = |role| self.vectors.iter().find(|it| it.0 == role).map(|it| read(&it.1)).transpose();
        let bias = vector(Role::Bias)?;
        let Some(factors) = &self.factors else { return Ok(Values { bias, ..Values::default() }) };
        let matrix = |tensor: &Tensor| {
            read(tensor).map(|values| if factors.is_transposed { transposed(&values, tensor.shape[0]) } else { values })
        };
        let scaled = |values: Vec<f32>| values.into_iter().map(|value| value * factors.scale).collect();
        Ok(Values {
            rank: factors.rank,
            a: matrix(&factors.a)?,
            b: scaled(matrix(&factors.b)?),
            lora_bias: vector(Role::LoraBias)?.map(scaled),
            magnitude: vector(Role::Magnitude)?,
            bias,
        })
    }

    /// B starts as zeros, and stays so in a module that training never ran, such as a tower's on text alone.
    pub fn changes_nothing(&self) -> Result<bool> {
        let Some(factors) = self.factors.as_ref().filter(|_| self.vectors.is_empty()) else { return Ok(false) };
        Ok(finite_values(&factors.b)?.iter().all(|&value| value == 0.0))
    }
}

pub(super) fn finite_values(tensor: &Tensor) -> Result<Vec<f32>> {
    let values = tensor.read_floats(0..tensor.size())?;
    ensure!(values.iter().all(|value| value.is_finite()), "the tensor {} holds NaN or infinity", tensor.name);
    Ok(values)
}

pub(super) fn transposed(values: &[f32], rows: usize) -> Vec<f32> {
    let columns = values.len() / rows;
    (0..columns).flat_map(|column| values[column..].iter().step_by(columns).copied()).collect()
}
