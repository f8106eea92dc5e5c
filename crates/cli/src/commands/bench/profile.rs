//! Where a step's time goes, and what its graph is made of.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tailrace_engine::Runner;
use tailrace_mlx::{Node, device::Device};
use tailrace_ops::Form;
use tailrace_runner::{ModelRunner, SingleSequence};
use tailrace_types::TokenId;

use super::{Bench, random_tokens};

/// Steps run one at a time here, with no look-ahead, so that their parts do not overlap.
pub fn run(runner: &mut ModelRunner, bench: &Bench) -> Result<()> {
    let ops = runner.ops().clone();
    let layers = runner.loaded().model.spec().layers.len();
    let prompt_tokens = bench.prompt_tokens[0].get();
    let steps = bench.generate_tokens.get();
    let tokens = random_tokens(prompt_tokens + steps, runner.info().vocab_size, 0);
    let mut sequence = SingleSequence::new(runner);
    let prefill =
        split(&mut sequence, tokens[..prompt_tokens].chunks(bench.model.runner_settings()?.prefill_chunk_size))?;
    // The first decode step may capture a CUDA graph, which later ones do not pay for.
    sequence.step(&[0])?;
    let decode = split(&mut sequence, tokens[prompt_tokens..].chunks(1))?;
    let (stepped, nodes) = ops.traced(|| sequence.step(&[0]));
    stepped?;

    if let Some(file) = &bench.dot {
        std::fs::write(file, dot(&nodes)).with_context(|| format!("cannot write {}", file.display()))?;
    }
    if bench.profile {
        println!("{:<22}{:>12}{:>12}", "ms a step", "prefill", "decode");
        for (name, decode) in &decode {
            let prefill = prefill.iter().find(|row| row.0 == *name).map_or(0.0, |row| row.1);
            println!("{name:<22}{prefill:>12.3}{decode:>12.3}");
        }
        println!("\n{} nodes in a decode step, {:.1} a layer", nodes.len(), nodes.len() as f64 / layers as f64);
        let mut counts = BTreeMap::new();
        nodes.iter().for_each(|node| *counts.entry(&node.name).or_insert(0usize) += 1);
        let mut counts: Vec<_> = counts.into_iter().collect();
        counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        for (name, count) in &counts {
            println!("{name:<28}{count:>6} {}", "#".repeat((count * 40).div_ceil(counts[0].1)));
        }
    }
    Ok(())
}

/// Milliseconds a step, by name.
fn split<'a>(
    sequence: &mut SingleSequence<'_>,
    chunks: impl ExactSizeIterator<Item = &'a [TokenId]>,
) -> Result<Vec<(String, f64)>> {
    let ops = sequence.runner.ops().clone();
    let steps = chunks.len();
    ops.take_times();
    sequence.waited = Duration::ZERO;
    let start = Instant::now();
    for chunk in chunks {
        sequence.step(chunk)?;
    }
    let whole = start.elapsed();
    let times = ops.take_times();
    let wait = sequence.waited;
    let in_ops: Duration = times.ops.values().sum();
    let handing_over = times.steps.saturating_sub(times.forward);
    let (build, encode, device) = match (ops.form(), ops.device()) {
        (Form::Tuned, Device::Cpu) => (times.forward.saturating_sub(in_ops), handing_over, in_ops),
        // The device starts as soon as it is handed the first op, and is done when the wait ends.
        (Form::Tuned, _) => (times.forward.saturating_sub(in_ops), in_ops + handing_over, in_ops + handing_over + wait),
        (Form::Portable, _) => (times.forward, handing_over, handing_over + wait),
    };
    let other = whole.saturating_sub(times.steps + wait);
    let phases = [
        ("step", whole),
        ("build", build),
        ("encode", encode),
        ("device", device),
        ("wait", wait),
        ("pack and sample", other),
    ];
    let by_op = times.ops.iter().map(|(name, time)| (format!("  host in {name}"), *time));
    let rows = phases.into_iter().map(|(name, time)| (name.to_string(), time)).chain(by_op);
    Ok(rows.map(|(name, time)| (name, time.as_secs_f64() * 1e3 / steps as f64)).collect())
}

/// Weights and other inputs that no op made are left out.
fn dot(nodes: &[Node]) -> String {
    let made: BTreeSet<usize> = nodes.iter().map(|node| node.id).collect();
    let mut text = String::from("digraph step {\n");
    for Node { id, name, inputs } in nodes {
        let _ = writeln!(text, "  n{id} [label={name:?}];");
        for input in inputs.iter().filter(|input| made.contains(input)) {
            let _ = writeln!(text, "  n{input} -> n{id};");
        }
    }
    text + "}\n"
}
