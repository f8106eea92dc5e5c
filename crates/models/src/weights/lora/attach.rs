//! Fitting adapters to the model's matmuls, whose rows may have been joined, split or reordered.

use std::collections::{BTreeMap, btree_map::Entry};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use tailrace_ops::{Lora, LoraSet, LoraSpan, Matrix, Storage};

use super::{
    Adapter, failure,
    module::{Module, Values, transposed},
    place::Place,
};
use crate::weights::{Loader, Precision, Rows, Weights, source::Source};

/// How far a row of the base model may be from the copy that an adapter saved, as a share of its length. Quantising
/// to 2 bits moves it by less, and training or replacing it by more.
const FROZEN_TOLERANCE: f32 = 0.6;
/// The base model's rows are read this many at a time.
const READ_ROWS: usize = 64;

/// Some of a matmul's rows, and the module that they are from.
struct Piece<'a> {
    rows: &'a Rows,
    place: Place,
    module_rows: usize,
}

/// Which of an adapter's modules, and which row of it, goes with an output.
#[derive(Clone, Copy)]
struct Target {
    module: usize,
    row: usize,
}

/// One adapter over one matmul.
struct Fit<'a> {
    pieces: &'a [Piece<'a>],
    targets: Vec<Option<Target>>,
    values: BTreeMap<usize, Values>,
}

impl Weights<'_> {
    /// The adapters of a matmul with these rows and this bias.
    pub(in crate::weights) fn lora(&self, rows: &[Rows], bias: Option<&[f32]>) -> Result<LoraSet> {
        if self.precision == Precision::AsStored || self.loader.checkpoint.adapters.is_empty() {
            return Ok(LoraSet::default());
        }
        let modules = self.loader.modules.borrow();
        let pieces = rows.iter().map(|rows| {
            let module_rows = modules.get(&*rows.name).map_or(0, |found| found.rows.count());
            Piece { rows, place: Place::of(&rows.name), module_rows }
        });
        let lora = self.loader.lora(&pieces.collect::<Vec<_>>(), bias)?;
        if !lora.is_empty() {
            // The deltas are as wide as the outputs.
            let widest = &mut self.loader.footprint.borrow_mut().widest_matmul;
            *widest = (rows[0].columns + 2 * rows.iter().map(Rows::count).sum::<usize>()).max(*widest);
        }
        Ok(lora.into())
    }

    /// The same for the LM head, whose rows may be the embeddings'.
    pub fn head_lora(&self, rows: &Rows, bias: Option<&[f32]>) -> Result<LoraSet> {
        let lora =
            self.loader.lora(&[Piece { rows, place: Place::of(&self.path), module_rows: rows.count() }], bias)?;
        self.loader.footprint.borrow_mut().adapts_head = !lora.is_empty();
        Ok(lora.into())
    }
}

impl Loader<'_> {
    /// Fails if an adapter changes a module that no matmul has taken.
    pub fn check_adapters(&self, has_tower: bool) -> Result<()> {
        let adapted = self.adapted.borrow();
        let layers = self.adapted_layers.borrow();
        for adapter in &self.checkpoint.adapters {
            let check = |(index, module): (usize, &Module)| {
                let is_unused = module.place.is_never_needed() || module.place.is_vision() && !has_tower;
                let is_fine = adapted.contains(&(adapter.id, index)) || is_unused || module.changes_nothing()?;
                ensure!(is_fine, "it adapts {}, but {}", module.name, module.place.refusal());
                Ok(())
            };
            adapter.modules.iter().enumerate().try_for_each(check).with_context(|| failure(&adapter.folder))?;
            if let Some(module) = adapter.experts.iter().find(|it| !layers.contains(&(adapter.id, it.layer))) {
                bail!("{}: it adapts {}, but that layer has no routed experts", failure(&adapter.folder), module.name);
            }
            let fits = adapted.iter().chain(&*layers).any(|(id, _)| *id == adapter.id);
            ensure!(fits, "{}: it adapts nothing in the text model", failure(&adapter.folder));
        }
        Ok(())
    }

    fn lora(&self, pieces: &[Piece], bias: Option<&[f32]>) -> Result<Vec<Lora>> {
        let fit = |adapter: &Adapter| self.fit(adapter, pieces, bias).with_context(|| failure(&adapter.folder));
        self.checkpoint.adapters.iter().filter_map(|adapter| fit(adapter).transpose()).collect()
    }

    fn fit(&self, adapter: &Adapter, pieces: &[Piece], bias: Option<&[f32]>) -> Result<Option<Lora>> {
        let mut fit = Fit { pieces, targets: Vec::new(), values: BTreeMap::new() };
        for piece in pieces {
            fit.targets.extend(piece.targets(adapter)?);
        }
        for target in fit.targets.iter().flatten() {
            if let Entry::Vacant(entry) = fit.values.entry(target.module) {
                self.adapted.borrow_mut().insert((adapter.id, target.module));
                entry.insert(adapter.modules[target.module].read(self.is_dry_run)?);
            }
        }
        if fit.values.is_empty() {
            return Ok(None);
        }
        if !self.is_dry_run && fit.values.keys().any(|&module| adapter.modules[module].frozen.is_some()) {
            fit.map_base_rows(|target, row| check_frozen(&adapter.modules[target.module], target.row, row))?;
        }
        let scale = fit.dora_scales(self.is_dry_run)?;
        let bias = fit.bias(bias, scale.as_deref());
        let inputs = pieces[0].rows.columns;
        let mut down: Vec<f32> = fit.values.values().flat_map(|values| &values.a).copied().collect();
        // An adapter that has only biases here still gets one rank, of zeros.
        down.resize(down.len().max(inputs), 0.0);
        let vector = |values: Vec<f32>| self.vector(&values, &[values.len()], self.ops.vector_dtype());
        Ok(Some(Lora {
            adapter: adapter.id,
            down: Matrix::new(Storage::Dense(self.vector(&down, &[down.len() / inputs, inputs], self.ops.dtype()))),
            spans: fit.spans(self, scale.as_deref()),
            scale: scale.map(vector),
            bias: bias.map(vector),
        }))
    }
}

impl Piece<'_> {
    /// One for each of its rows.
    fn targets(&self, adapter: &Adapter) -> Result<Vec<Option<Target>>> {
        let mut targets = vec![None; self.rows.count()];
        // These are no longer the module's own rows, so its adapter goes unused, and is refused.
        if matches!(*self.rows.source, Source::Computed(_) | Source::Columns { .. }) {
            return Ok(targets);
        }
        let first = self.place.index * self.module_rows + self.rows.range.start;
        for (index, module) in adapter.modules.iter().enumerate().filter(|(_, it)| it.place.matrix == self.place.matrix)
        {
            let expected = [self.module_rows * self.place.count / module.place.count, self.rows.columns];
            let shape = [module.outputs, module.factors.as_ref().map_or(self.rows.columns, |factors| factors.inputs)];
            ensure!(
                shape == expected,
                "its {} is for a matrix of {shape:?}, but the model's is {expected:?}; was it trained on another model?",
                module.name
            );
            for (target, row) in targets.iter_mut().zip(first..) {
                if row / module.outputs == module.place.index {
                    ensure!(target.is_none(), "it adapts {} twice, under two names", module.name);
                    *target = Some(Target { module: index, row: row % module.outputs });
                }
            }
        }
        Ok(targets)
    }
}

impl Fit<'_> {
    fn spans(&self, loader: &Loader, scale: Option<&[f32]>) -> Vec<LoraSpan> {
        let mut end = 0;
        let runs = self.targets.chunk_by(|a, b| a.map(|it| it.module) == b.map(|it| it.module));
        let spans = runs.map(|run| {
            let outputs = end..end + run.len();
            end = outputs.end;
            let Some(Target { module, .. }) = run[0].filter(|it| self.values[&it.module].rank > 0) else {
                return LoraSpan { outputs, first_rank: 0, up: None };
            };
            let values = &self.values[&module];
            let rows = run.iter().flatten().zip(outputs.clone()).flat_map(|(target, output)| {
                values.row_of_b(target.row).iter().map(move |value| value * scale.map_or(1.0, |scale| scale[output]))
            });
            let up = transposed(&rows.collect::<Vec<_>>(), run.len());
            let up = Some(loader.vector(&up, &[values.rank, run.len()], loader.ops.dtype()));
            LoraSpan { outputs, first_rank: self.values.range(..module).map(|(_, values)| values.rank).sum(), up }
        });
        spans.collect()
    }

    /// DoRA scales each row of `W + B A` to its magnitude.
    fn dora_scales(&self, is_dry_run: bool) -> Result<Option<Vec<f32>>> {
        if self.values.values().all(|values| values.magnitude.is_none()) {
            return Ok(None);
        }
        if is_dry_run {
            return Ok(Some(vec![1.0; self.targets.len()]));
        }
        let scales = self.map_base_rows(|target, row| {
            let values = &self.values[&target.module];
            let Some(magnitude) = &values.magnitude else { return Ok(1.0) };
            for (factor, a) in values.row_of_b(target.row).iter().zip(values.a.chunks(row.len())) {
                row.iter_mut().zip(a).for_each(|(weight, a)| *weight += factor * a);
            }
            let length = length(row.iter().copied());
            Ok(if length > 0.0 { magnitude[target.row] / length } else { 1.0 })
        })?;
        Ok(Some(scales.into_iter().map(|scale| scale.unwrap_or(1.0)).collect()))
    }

    /// What must be added so that the bias is the adapter's, or else the base model's, and is not scaled.
    fn bias(&self, base: Option<&[f32]>, scale: Option<&[f32]>) -> Option<Vec<f32>> {
        let has_own = self.values.values().any(|values| values.bias.is_some() || values.lora_bias.is_some());
        let biases = self.targets.iter().enumerate().map(|(output, target)| {
            let Some(Target { module, row }) = target else { return 0.0 };
            let Values { bias, lora_bias, .. } = &self.values[module];
            let base = base.map_or(0.0, |base| base[output]);
            let wanted = bias.as_ref().map_or(base, |bias| bias[*row]) + lora_bias.as_ref().map_or(0.0, |it| it[*row]);
            wanted - base * scale.map_or(1.0, |scale| scale[output])
        });
        (has_own || base.is_some() && scale.is_some()).then(|| biases.collect())
    }

    /// For each output that has a target, what `visit` makes of the base model's row.
    fn map_base_rows<T: Send>(&self, visit: impl Fn(Target, &mut [f32]) -> Result<T> + Sync) -> Result<Vec<Option<T>>> {
        let mut reads = Vec::new();
        let mut targets = &self.targets[..];
        for Piece { rows, .. } in self.pieces {
            for first in (0..rows.count()).step_by(READ_ROWS) {
                let rows = rows.slice(first, READ_ROWS.min(rows.count() - first));
                reads.push((targets.split_off(..rows.count()).expect("each row has a target"), rows));
            }
        }
        let results = reads.par_iter().map(|(targets, rows)| {
            let mut floats = rows.read_floats()?;
            let visited = targets.iter().zip(floats.chunks_mut(rows.columns));
            visited.map(|(target, row)| target.map(|target| visit(target, row)).transpose()).collect()
        });
        Ok(results.collect::<Result<Vec<Vec<_>>>>()?.into_iter().flatten().collect())
    }
}

impl Values {
    fn row_of_b(&self, row: usize) -> &[f32] {
        &self.b[row * self.rank..][..self.rank]
    }
}

fn check_frozen(module: &Module, index: usize, base: &[f32]) -> Result<()> {
    let Some(frozen) = &module.frozen else { return Ok(()) };
    frozen.check_shape(&[module.outputs, base.len()])?;
    let saved = frozen.read_floats(index * base.len()..(index + 1) * base.len())?;
    let distance = length(saved.iter().zip(base).map(|(saved, base)| saved - base));
    ensure!(
        distance <= FROZEN_TOLERANCE * length(saved.into_iter()) + f32::EPSILON,
        "row {index} of its {} is not the model's, and an adapter cannot replace a weight; merge it into its model",
        frozen.name
    );
    Ok(())
}

fn length(values: impl Iterator<Item = f32>) -> f32 {
    values.map(|value| value * value).sum::<f32>().sqrt()
}
