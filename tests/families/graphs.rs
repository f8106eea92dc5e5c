//! The size of a decode step's graph, which is what the host pays for.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use tailrace_engine::Runner;
use tailrace_mlx::{Dtype, fusing, pending_nodes};
use tailrace_ops::{Form, HiddenStates, SamplingParams};
use tailrace_runner::{ModelRunner, Settings, SingleSequence};
use tailrace_types::{Input, Plan};

use crate::{
    harness::{
        Fixture, TOLERANCE, assert_close, each_fixture, fixture, fixtures_folder, portable, read_json, settings,
    },
    plans::{chunk, force, load, logprobs, prefill},
};

/// From `tests/bench/mlx_lm_nodes.py`.
#[derive(Deserialize)]
struct PeerNodes {
    forward: BTreeMap<String, usize>,
    steps: Vec<PeerStep>,
}

#[derive(Deserialize)]
struct PeerStep {
    model: String,
    streams: usize,
    sampler: String,
    temp: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<usize>,
    nodes: usize,
}

fn peer_nodes() -> PeerNodes {
    read_json(&fixtures_folder().join("mlx_lm_nodes.json"))
}

/// The nodes of the forward passes of the first two steps in which these streams decode together.
fn decode_nodes(runner: &mut ModelRunner, fixture: &Fixture, streams: usize) -> [usize; 2] {
    let ops = runner.ops().clone();
    let lengths: Vec<usize> = (0..streams).map(|index| 2 + index % 3).collect();
    force(runner, fixture, &prefill(runner, fixture, &lengths));
    [0, 1].map(|step| {
        let decode = |(index, length)| chunk(runner, index, length + step, Input::LastSampled, Vec::new());
        let plan = Plan { actions: Vec::new(), chunks: lengths.iter().enumerate().map(decode).collect() };
        ops.traced(|| force(runner, fixture, &plan)).1.len()
    })
}

/// The nodes of a forward pass over one token, the layers, and whether any is an expert or recurrent layer.
fn measure(fixture: &Fixture, settings: &Settings) -> (usize, usize, bool) {
    let mut runner = load(fixture, settings);
    let ops = runner.ops().clone();
    let config: Value = read_json(&fixture.folder.join("config.json"));
    // Not every layer is in the KV cache.
    let declared = config.get("text_config").unwrap_or(&config)["num_hidden_layers"].as_u64();
    let layers = declared.map_or(runner.loaded().model.spec().layers.len(), |count| count as usize);
    let is_dense = runner.plan().footprint.experts == 0 && runner.plan().demand.spec.can_rewind();
    let mut sequence = SingleSequence::new(&mut runner);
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
        if load(fixture, &settings()).ops().form() == Form::Portable {
            return;
        }
        let (nodes, layers, is_dense) = measure(fixture, &settings());
        // Gemma 4 norms its values and both of its branches, scales each layer, and may embed a token again in each.
        // Qwen4 mixes its streams before each block, and writes back to them after it.
        let extras = [("gemma4", 4), ("qwen4", 12)];
        let extra = extras.iter().find(|(family, _)| fixture.name.starts_with(family)).map_or(0, |it| it.1);
        let most = extra + if is_dense { 10 } else { 16 };
        assert!((5 * layers..=layers * most).contains(&nodes), "{nodes} nodes in {layers} layers");
    });
}

#[test]
fn the_portable_graph_is_no_larger_than_mlx_lms() {
    let peer = peer_nodes().forward;
    assert!(peer.len() >= 40);
    each_fixture(|fixture| {
        let Some(&theirs) = peer.get(&fixture.name) else { return };
        let ours = measure(fixture, &portable()).0;
        assert!(ours <= theirs, "{ours} nodes, where mlx-lm builds {theirs}");
    });
}

/// With Metal's fusion, and with sampling.
#[test]
fn a_whole_portable_step_is_no_larger_than_mlx_lms() {
    let mut larger = 0;
    for steps in peer_nodes().steps.chunk_by(|a, b| (&a.model, a.streams) == (&b.model, b.streams)) {
        let PeerStep { model, streams, .. } = &steps[0];
        let fixture = fixture(model);
        let mut runner = load(&fixture, &portable());
        let [_, forward] = fusing(|| decode_nodes(&mut runner, &fixture, *streams));
        let logits =
            HiddenStates::new(runner.ops().zeros(&[*streams, runner.info().vocab_size], Dtype::F32).evaluated());
        for step in steps {
            let params = SamplingParams {
                adjustments: Vec::new(),
                allowed: None,
                temperature: step.temp.unwrap_or(0.0),
                top_k: step.top_k.unwrap_or(0),
                top_p: step.top_p.unwrap_or(1.0),
                min_p: 0.0,
                key: 0,
            };
            let sampled = fusing(|| runner.ops().sample(&logits, &vec![params; *streams]));
            let ours = forward + pending_nodes([&sampled]).len();
            println!("{model}, {streams} streams, {}: {ours} nodes, and mlx-lm has {}", step.sampler, step.nodes);
            larger += usize::from(ours > step.nodes);
        }
    }
    assert_eq!(larger, 0);
}

#[test]
fn fused_layers_match_the_reference() {
    // Each new kernel takes a run of the C++ compiler, so these few stand for all.
    for fixture in ["qwen3_5-mlx", "granitemoehybrid", "gemma4"].map(fixture) {
        let mut runner = load(&fixture, &portable());
        let first = prefill(&runner, &fixture, &[3, 9]);
        let decode = |(index, start)| chunk(&runner, index, start, Input::LastSampled, Vec::new());
        let second = Plan { actions: Vec::new(), chunks: [(0, 3), (1, 9)].map(decode).into() };
        let actual = [first, second].map(|plan| logprobs(&fusing(|| force(&mut runner, &fixture, &plan)))).concat();
        assert_close(&actual, &[2, 8, 3, 9].map(|at| fixture.reference.logprobs[at]), TOLERANCE, &fixture.name);
    }
}

/// The forward pass. The ops' tests count the nodes of sampling.
#[test]
fn the_portable_graph_of_sixteen_streams_is_little_larger_than_that_of_one() {
    each_fixture(|fixture| {
        let mut runner = load(fixture, &portable());
        let [_, one] = decode_nodes(&mut runner, fixture, 1);
        let [first, sixteen] = decode_nodes(&mut runner, fixture, 16);
        println!("{}: {one} nodes for one stream, {sixteen} for 16", fixture.name);
        assert!(2 * first.max(sixteen) <= 3 * one, "{first} and then {sixteen} nodes, where one stream has {one}");
    });
}
