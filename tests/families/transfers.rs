//! A prefix that one runner exports can be imported by another, in another form and at other places in its pool.

use tailrace_engine::Runner;
use tailrace_runner::Settings;
use tailrace_types::{Action, Chunk, Input, LayerGroup, NO_BLOCK, Plan, Unit};

use crate::{
    harness::{Fixture, TOLERANCE, assert_close, each_architecture, portable, settings},
    plans::{chunk, force, load, logprobs, prefill},
};

/// All that the chunk reads.
fn units(chunk: &Chunk) -> Vec<Unit> {
    let blocks = [LayerGroup::Full, LayerGroup::Sliding].into_iter().flat_map(|group| {
        chunk.tables.of(group).iter().filter(|&&block| block != NO_BLOCK).map(move |&block| Unit::Block(group, block))
    });
    blocks.chain(chunk.recurrent.map(Unit::Recurrent)).collect()
}

fn continues_elsewhere(fixture: &Fixture, from: &Settings, to: &Settings, length: usize) {
    let next = || Input::Tokens(vec![fixture.reference.tokens[length]]);
    let mut source = load(fixture, from);
    let plan = prefill(&source, fixture, &[length]);
    force(&mut source, fixture, &plan);
    // The chunk overwrites the state in the step that exports it.
    let own = chunk(&source, 0, length, next(), Vec::new());
    let units_read = units(&own);
    let exports = units_read.iter().map(|&unit| Action::Export { unit }).collect();
    let exported = force(&mut source, fixture, &Plan { actions: exports, chunks: vec![own] }).exported;
    let sizes = units_read.iter().map(|&unit| source.info().kv_cache.unit_bytes(unit));
    assert!(exported.iter().map(Vec::len).eq(sizes));

    let mut target = load(fixture, to);
    let [first, second] = [3, 1].map(|index| chunk(&target, index, length, next(), Vec::new()));
    let imports =
        units(&first).into_iter().zip(exported).map(|(unit, bytes)| Action::Import { unit, bytes: bytes.into() });
    let copies = units(&first).into_iter().zip(units(&second)).map(|(from, to)| Action::Copy { from, to });
    let plan = Plan { actions: imports.chain(copies).collect(), chunks: vec![first, second] };
    let expected = [fixture.reference.logprobs[length]; 2];
    assert_close(
        &logprobs(&force(&mut target, fixture, &plan)),
        &expected,
        TOLERANCE,
        &format!("from {:?}", from.form),
    );
}

#[test]
fn a_prefix_moves_between_forms() {
    each_architecture(|fixture| {
        continues_elsewhere(fixture, &settings(), &portable(), 200);
        continues_elsewhere(fixture, &portable(), &settings(), 20);
    });
}
