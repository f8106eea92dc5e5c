//! The size of a decode step's graph, which is what the host pays for.

use std::collections::BTreeMap;

use tailrace_models::Checkpoint;
use tailrace_runner::{ModelRunner, Settings, SingleSequence};

use crate::harness::{Fixture, each_fixture, fixtures_folder, portable, read_json, settings};

/// The nodes of a forward pass over one token, the layers, and whether any is an expert or recurrent layer.
fn measure(fixture: &Fixture, settings: &Settings) -> (usize, usize, bool) {
    let mut runner = ModelRunner::load(&Checkpoint::open(&fixture.folder).unwrap(), settings).unwrap();
    let ops = runner.ops().clone();
    let layers = runner.loaded().model.spec().layers.len();
    let is_dense = runner.plan().footprint.experts == 0 && runner.plan().kv_cache.can_rewind();
    let mut sequence = SingleSequence::new(&mut runner, 256);
    sequence.step(&fixture.tokens(8)).unwrap();
    sequence.step(&[1]).unwrap();
    (ops.traced(|| sequence.step(&[2]).unwrap()).1.len(), layers, is_dense)
}

#[test]
fn tuned_layers_are_a_few_nodes() {
    if tailrace_mlx::device::Device::best() == tailrace_mlx::device::Device::Metal {
        return;
    }
    each_fixture(|fixture| {
        let (nodes, layers, is_dense) = measure(fixture, &settings());
        assert!(
            (5 * layers..=layers * if is_dense { 10 } else { 16 }).contains(&nodes),
            "{nodes} nodes in {layers} layers"
        );
    });
}

#[test]
fn the_portable_graph_is_no_larger_than_mlx_lms() {
    let peer: BTreeMap<String, usize> = read_json(&fixtures_folder().join("mlx_lm_nodes.json"));
    assert!(peer.len() >= 40);
    each_fixture(|fixture| {
        let Some(&theirs) = peer.get(&fixture.name) else { return };
        let ours = measure(fixture, &portable()).0;
        assert!(ours <= theirs, "{ours} nodes, where mlx-lm builds {theirs}");
    });
}
