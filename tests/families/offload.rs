//! Offloaded experts give what resident ones give.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
    thread,
};

use tailrace_engine::Health;
use tailrace_mlx::{Dtype, device::Device};
use tailrace_models::{Checkpoint, LoadOptions};
use tailrace_runner::{MemoryPlan, Settings};
use tailrace_types::{EngineError, Request};

use crate::harness::{
    Reply, Running, TOLERANCE, assert_close, chunked, collect, each_fixture, fixture, plan, portable, request, settings,
};

fn offloaded(slots: usize, settings: Settings) -> Settings {
    Settings { load: LoadOptions { expert_slots: Some(slots), ..settings.load.clone() }, ..settings }
}

#[test]
fn every_expert_family_and_layout_is_exact_when_offloaded() {
    each_fixture(|fixture| {
        if plan(&fixture.folder, &settings()).footprint.experts == 0 {
            return;
        }
        let requests = || [1, 7, 65].map(|length| request(fixture.tokens(length), 6));
        let resident = Running::new(&fixture.folder, settings()).ask_all(requests().into());
        for settings in [offloaded(2, chunked(64)), offloaded(1, settings()), offloaded(2, portable())] {
            let engine = Running::new(&fixture.folder, settings);
            assert_close(
                &engine.prompt_logprobs(fixture.tokens(150)).prompt_logprobs,
                &fixture.reference.logprobs[..149],
                TOLERANCE,
                "offloaded",
            );
            for (reply, resident) in engine.ask_all(requests().into()).into_iter().zip(&resident) {
                reply.unwrap().assert_like(resident.as_ref().unwrap(), "offloaded, in a batch");
            }
            let offload = engine.0.stats().memory.offload.unwrap();
            assert!(offload.hits > 0 && offload.misses > 0 && offload.bytes_read > 0, "{offload:?}");
        }
    });
}

/// The logprobs must be identical, because any rounding would sooner or later change a greedy token.
#[test]
fn on_a_cpu_offload_changes_no_bit() {
    let fixture = fixture("granitemoe");
    let on_cpu = Settings { device: Device::Cpu, dtype: Some(Dtype::Bf16), ..settings() };
    let [offloaded, resident] = [offloaded(2, on_cpu.clone()), on_cpu]
        .map(|it| Running::new(&fixture.folder, it).prompt_logprobs(fixture.tokens(600)));
    assert_eq!(offloaded.prompt_logprobs, resident.prompt_logprobs);
}

#[test]
fn offload_works_with_quantising_at_load() {
    let fixture = fixture("qwen2_moe");
    let quantized = Settings { load: LoadOptions { quantize: Some(4), ..LoadOptions::default() }, ..settings() };
    let [offloaded, resident] = [offloaded(2, quantized.clone()), quantized]
        .map(|it| Running::new(&fixture.folder, it).prompt_logprobs(fixture.tokens(80)));
    assert_close(&offloaded.prompt_logprobs, &resident.prompt_logprobs, TOLERANCE, "quantised");
}

#[test]
fn offload_turns_on_when_the_weights_do_not_fit() {
    let checkpoint = Checkpoint::random("tests/bench/shapes/qwen3.5-35b-a3b".as_ref()).unwrap();
    let plan = |gibibytes: usize| {
        let load = LoadOptions { quantize: Some(4), ..LoadOptions::default() };
        let settings = Settings { memory_limit: Some(gibibytes << 30), dtype: None, load, ..settings() };
        let plan = MemoryPlan::new(&checkpoint, &settings).unwrap();
        (plan.expert_slots, plan.check(&settings).is_ok())
    };
    assert_eq!([plan(32), plan(1)], [(None, true), (Some(8), false)]);
    assert!(
        matches!([plan(6), plan(10)], [(Some(40..=70), true), (Some(95..=128), true)]),
        "{:?}",
        [plan(6), plan(10)]
    );
}

/// The same header over other weights: every value has the opposite sign.
fn negated(file: &Path) -> Vec<u8> {
    let mut bytes = fs::read(file).unwrap();
    let data_start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    bytes[data_start..].iter_mut().skip(1).step_by(2).for_each(|high_byte| *high_byte ^= 0x80);
    bytes
}

/// Starts a model whose experts do not all fit, changes its file, and asks for the log-probabilities of 60 tokens.
fn ask_after(change: fn(&Path)) -> (Result<Reply, EngineError>, Health) {
    let fixture = fixture("mixtral");
    let copy = fixture.edited(|_| {});
    let engine = Running::new(copy.path(), offloaded(2, settings()));
    change(&copy.path().join("model.safetensors"));
    let reply = engine.ask_all(vec![Request { prompt_logprobs: Some(0), ..request(fixture.tokens(60), 1) }]).remove(0);
    (reply, engine.0.health())
}

#[test]
fn a_checkpoint_changed_in_place_stops_the_engine_and_names_no_path() {
    let changes: [fn(&Path); 3] = [
        |file| fs::write(file, negated(file)).unwrap(),
        |file| File::options().write(true).open(file).unwrap().set_len(100).unwrap(),
        // As `cp -p` does with two files of one age.
        |file| {
            let modified = fs::metadata(file).unwrap().modified().unwrap();
            fs::write(file, negated(file)).unwrap();
            File::options().write(true).open(file).unwrap().set_modified(modified).unwrap();
        },
    ];
    for change in changes {
        let (reply, health) = ask_after(change);
        let message = "the checkpoint changed on disk while its experts were offloaded; restart the server";
        assert_eq!(reply.unwrap_err().to_string(), message);
        assert_eq!(health, Health::Dead(message.into()));
    }
}

#[test]
fn a_checkpoint_that_is_renamed_over_deleted_or_linked_keeps_its_answers() {
    let changes: [fn(&Path); 3] = [
        |file| {
            fs::write(file.with_extension("new"), negated(file)).unwrap();
            fs::rename(file.with_extension("new"), file).unwrap();
        },
        |file| fs::remove_file(file).unwrap(),
        |file| fs::hard_link(file, file.with_extension("link")).unwrap(),
    ];
    for change in changes {
        let (reply, health) = ask_after(change);
        assert_close(&reply.unwrap().prompt_logprobs, &fixture("mixtral").reference.logprobs[..59], TOLERANCE, "kept");
        assert_eq!(health, Health::Ready);
    }
}

#[test]
fn a_write_that_races_with_reads_never_gives_a_wrong_answer() {
    let fixture = fixture("mixtral");
    let copy = fixture.edited(|_| {});
    let engine = Running::new(copy.path(), offloaded(1, chunked(4)));
    let path = copy.path().join("model.safetensors");
    let other_weights = negated(&path);
    let with_logprobs = || Request { prompt_logprobs: Some(0), ..request(fixture.tokens(60), 1) };
    thread::scope(|scope| {
        let file = File::options().write(true).open(&path).unwrap();
        let mut stream = engine.0.submit(vec![with_logprobs()]).unwrap().remove(0);
        scope.spawn(move || {
            for (index, block) in other_weights.chunks(64).enumerate().rev() {
                file.write_all_at(block, 64 * index as u64).unwrap();
            }
        });
        while let Ok(reply) = collect(stream) {
            assert_close(&reply.prompt_logprobs, &fixture.reference.logprobs[..59], TOLERANCE, "before the write");
            stream = engine.0.submit(vec![with_logprobs()]).unwrap().remove(0);
        }
    });
    assert!(matches!(engine.0.health(), Health::Dead(reason) if reason.contains("changed on disk")));
}
