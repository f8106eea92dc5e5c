//! Adapters of a layer's routed experts, which are stored one expert at a time or as stacks.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use tailrace_ops::{Lora, LoraSet, LoraSpan, Matrix, Storage};

use super::{
    Adapter,
    config::AdapterConfig,
    failure,
    module::{Module, Role, finite_values, transposed},
    place::{ExpertPlace, Projection},
};
use crate::weights::{Loader, Weights, tensor::Tensor};

/// One projection of one layer's experts.
#[derive(Debug)]
pub(super) struct ExpertModule {
    pub name: String,
    pub layer: usize,
    projection: Projection,
    rank: usize,
    /// Outputs and inputs.
    shape: [usize; 2],
    stored: Stored,
}

#[derive(Debug)]
enum Stored {
    /// By expert. Any may be missing.
    Each(BTreeMap<usize, Module>),
    /// A is `[experts, rank, inputs]`. B is `[experts, outputs, rank]` from mlx-lm, and `[outputs, rank, experts]` from
    /// PEFT's `target_parameters`.
    Stack { a: Box<Tensor>, b: Box<Tensor>, scale: f32 },
}

/// The experts' sizes in the model.
pub struct ExpertShape {
    pub count: usize,
    pub width: usize,
    pub inner: usize,
    pub is_gated: bool,
}

impl ExpertModule {
    /// Joins one of the same projection that is among `modules` already, or else is added to them.
    pub fn add(
        modules: &mut Vec<Self>,
        name: String,
        place: ExpertPlace,
        tensors: Vec<(Role, Tensor)>,
        config: &AdapterConfig,
    ) -> Result<()> {
        ensure!(
            tensors.len() == 2 && !config.is_dora,
            "{name} is an expert's, which can have two LoRA factors and no more"
        );
        let (name, projection) = match place.projection {
            Some(projection) => (name, projection),
            None => config.expert_parameter(&name)?,
        };
        let layer = place.layer;
        let twin = modules.iter_mut().find(|it| (it.layer, it.projection) == (layer, projection));
        let Some(expert) = place.expert else {
            ensure!(twin.is_none(), "it adapts {name} twice");
            let (rank, shape, stored) = stack(&name, tensors, config)?;
            modules.push(Self { name, layer, projection, rank, shape, stored });
            return Ok(());
        };
        let module = Module::new(name.clone(), tensors, config)?;
        let factors = module.factors.as_ref().context("an expert has only a bias")?;
        let rank = factors.rank;
        let shape = [module.outputs, factors.inputs];
        match twin {
            None => modules.push(Self {
                name,
                layer,
                projection,
                rank,
                shape,
                stored: Stored::Each([(expert, module)].into()),
            }),
            Some(Self { stored: Stored::Each(all), rank: widest, shape: usual, .. }) if *usual == shape => {
                *widest = rank.max(*widest);
                all.insert(expert, module);
            }
            Some(twin) => bail!("{name} does not have the shape of {}", twin.name),
        }
        Ok(())
    }

    pub fn scales(&self) -> Vec<f32> {
        match &self.stored {
            Stored::Each(all) => all.values().filter_map(|module| Some(module.factors.as_ref()?.scale)).collect(),
            Stored::Stack { scale, .. } => vec![*scale],
        }
    }

    /// A as `[count, rank, inputs]`, and the scaled B as `[count, rank, outputs]`.
    fn read(&self, count: usize, is_dry_run: bool) -> Result<[Vec<f32>; 2]> {
        let [outputs, inputs] = self.shape;
        let sizes = [self.rank * inputs, self.rank * outputs];
        let fits = match &self.stored {
            Stored::Each(all) => all.keys().all(|&expert| expert < count),
            Stored::Stack { a, b, .. } => [a.size(), b.size()] == sizes.map(|size| count * size),
        };
        ensure!(fits, "its {} is not for the model's {count} experts; was it trained on another model?", self.name);
        let [mut all_a, mut all_b] = sizes.map(|size| vec![0.0; count * size]);
        match &self.stored {
            _ if is_dry_run => {}
            Stored::Each(all) => {
                for (expert, module) in all {
                    let values = module.read(false)?;
                    all_a[expert * sizes[0]..][..values.a.len()].copy_from_slice(&values.a);
                    all_b[expert * sizes[1]..][..values.b.len()].copy_from_slice(&transposed(&values.b, outputs));
                }
            }
            Stored::Stack { a, b, scale } => {
                let mut by_expert = finite_values(b)?;
                if b.shape.len() == 2 {
                    by_expert = transposed(&by_expert, sizes[1]);
                }
                all_a = finite_values(a)?;
                all_b = by_expert.chunks(sizes[1]).flat_map(|b| transposed(b, outputs)).map(|it| it * scale).collect();
            }
        }
        Ok([all_a, all_b])
    }
}

/// Its rank, its shape and its tensors.
fn stack(name: &str, tensors: Vec<(Role, Tensor)>, config: &AdapterConfig) -> Result<(usize, [usize; 2], Stored)> {
    let [a, b] = [Role::A, Role::B].map(|role| tensors.iter().find(|it| it.0 == role).map(|it| it.1.clone()));
    let (a, b) = a.zip(b).with_context(|| format!("{name} lacks one of its two LoRA factors"))?;
    let (rank, shape) = match (&a.shape[..], &b.shape[..], config.declared_rank(name)) {
        (&[_, rank, inputs], &[_, outputs, _], None) => (rank, [outputs, inputs]),
        (&[_, inputs], &[outputs, _], Some(rank)) => (rank, [outputs, inputs]),
        _ => bail!("the factors of {name} have shapes {:?} and {:?}", a.shape, b.shape),
    };
    ensure!(a.size() > 0 && b.size() > 0, "the factors of {name} are empty");
    Ok((rank, shape, Stored::Stack { a: a.into(), b: b.into(), scale: config.scale(name, rank)? }))
}

impl Weights<'_> {
    /// The adapters of this block's experts: those of their gate and up projections, then those of their down projections.
    pub fn expert_lora(&self, shape: &ExpertShape) -> Result<[LoraSet; 2]> {
        let loader = self.loader;
        let mut lora = [Vec::new(), Vec::new()];
        let Some(layer) = ExpertPlace::layer_of(&self.path) else { return Ok(Default::default()) };
        for adapter in &loader.checkpoint.adapters {
            let fitted = loader.fit_experts(adapter, layer, shape).with_context(|| failure(&adapter.folder))?;
            lora.iter_mut().zip(fitted).for_each(|(all, own)| all.extend(own));
        }
        Ok(lora.map(LoraSet::from))
    }
}

impl Loader<'_> {
    fn fit_experts(&self, adapter: &Adapter, layer: usize, shape: &ExpertShape) -> Result<[Option<Lora>; 2]> {
        let modules: Vec<_> = adapter.experts.iter().filter(|module| module.layer == layer).collect();
        let Some(first) = modules.first() else { return Ok([None, None]) };
        ensure!(
            self.options.expert_slots.is_none_or(|slots| slots >= shape.count),
            "it adapts routed experts, which cannot then be offloaded; raise --memory-limit, and leave out --expert-slots"
        );
        // Older versions of PEFT swapped A and B here, which shows only in a matrix that is not square.
        let is_ambiguous = |it: &&ExpertModule| {
            matches!(&it.stored, Stored::Stack { a, .. } if a.shape.len() == 2) && it.shape[0] == it.shape[1]
        };
        ensure!(
            !modules.iter().all(is_ambiguous),
            "{} is square, so nothing tells which of its factors PEFT put first; merge the adapter into its model",
            first.name
        );
        self.adapted_layers.borrow_mut().insert((adapter.id, layer));
        let (down, gate_up): (Vec<_>, Vec<_>) = modules.into_iter().partition(|it| it.projection == Projection::Down);
        let gate_up_outputs = shape.inner * (1 + usize::from(shape.is_gated));
        Ok([
            self.expert_matmul(adapter, gate_up, shape, [gate_up_outputs, shape.width])?,
            self.expert_matmul(adapter, down, shape, [shape.width, shape.inner])?,
        ])
    }

    fn expert_matmul(
        &self,
        adapter: &Adapter,
        mut modules: Vec<&ExpertModule>,
        shape: &ExpertShape,
        [outputs, inputs]: [usize; 2],
    ) -> Result<Option<Lora>> {
        if modules.is_empty() {
            return Ok(None);
        }
        modules.sort_by_key(|module| module.projection);
        let count = shape.count;
        let dtype = self.ops.dtype();
        let mut down = vec![Vec::new(); count];
        let mut spans: Vec<LoraSpan> = Vec::new();
        let mut first_rank = 0;
        let end = |spans: &[LoraSpan]| spans.last().map_or(0, |span| span.outputs.end);
        for module in modules {
            let own = match module.projection {
                Projection::Gate => 0..shape.inner,
                Projection::Up => outputs - shape.inner..outputs,
                Projection::GateUp | Projection::Down => 0..outputs,
            };
            let expected = [own.len(), inputs];
            ensure!(
                module.shape == expected && end(&spans) <= own.start,
                "its {} is for matrices of {:?}, but the model's are {expected:?}; \
                 was it trained on another model, or saved by a PEFT that swapped the factors of `target_parameters`?",
                module.name,
                module.shape
            );
            let [a, mut b] = module.read(count, self.is_dry_run)?;
            if module.projection == Projection::GateUp
                && self.checkpoint.config.model_type().as_deref() == Some("gpt_oss")
            {
                // Its gates and ups alternate.
                b = b.chunks(outputs).flat_map(|row| transposed(row, shape.inner)).collect();
            }
            down.iter_mut().zip(a.chunks(module.rank * inputs)).for_each(|(all, own)| all.extend_from_slice(own));
            spans.push(LoraSpan { outputs: end(&spans)..own.start, first_rank: 0, up: None });
            let up = Some(self.vector(&b, &[count, module.rank, own.len()], dtype));
            spans.push(LoraSpan { outputs: own, first_rank, up });
            first_rank += module.rank;
        }
        spans.push(LoraSpan { outputs: end(&spans)..outputs, first_rank: 0, up: None });
        spans.retain(|span| !span.outputs.is_empty());
        let down = Matrix::new(Storage::Dense(self.vector(&down.concat(), &[count, first_rank, inputs], dtype)));
        Ok(Some(Lora { adapter: adapter.id, down, spans, scale: None, bias: None }))
    }
}
