//! The pool itself: copies, trims, the 8-bit format, and what it costs in memory.

use tailrace_mlx::{Dtype, catch};
use tailrace_ops::{Attention, BatchSequence, KvCache, KvFormat, LayerCacheSpec, Projections};
use tailrace_types::{BLOCK_SIZE, BlockId, LayerGroup, NO_BLOCK, PoolSize, Trim, Unit};

use crate::{
    attention::{plain, rope},
    harness::{DTYPES, Maker, assert_within, portable, read, sequences, text_position, tuned},
    pool::{Layout, Pool, tables},
};

const FORMATS: [KvFormat; 2] = [KvFormat::Float, KvFormat::Affine8];

fn each_form(check: impl Fn(&Maker, KvFormat)) {
    for (dtype, format) in DTYPES.into_iter().flat_map(|dtype| FORMATS.map(|format| (dtype, format))) {
        check(&Maker::new(tuned(dtype), dtype), format);
        check(&Maker::new(portable(dtype), dtype), format);
    }
}

/// Runs attention over random inputs, and returns the keys and values that it was given.
fn append(make: &Maker, cache: &mut KvCache, spec: &Attention, sequences: &[BatchSequence]) -> [Vec<f32>; 2] {
    let count = sequences.last().unwrap().rows.end;
    let [queries, keys, values] =
        [spec.heads, spec.kv_heads, spec.kv_heads].map(|heads| make.tokens(count, heads * spec.key_dim));
    let inputs = Projections { queries: &queries, keys: &keys, values: Some(&values), gate: None };
    make.step(cache, sequences, text_position, |batch| make.ops.attend(inputs, spec, batch, 0));
    [read(&keys), read(&values)]
}

#[test]
fn entries_are_stored_as_they_were_given() {
    each_form(|make, format| {
        for dim in [24, 96, 128] {
            let spec = Attention { rope: None, ..plain(make, 2, 2, dim) };
            let (mut pool, sequences) = Pool::with_history(make, &spec, format, &[(60, 10)], Layout::Scattered);
            let given = append(make, &mut pool.cache, &spec, &sequences);
            // The inputs span 3, so one step of a code is 0.012. Rounding a bf16 scale can move the last by one more.
            let tolerance = if format == KvFormat::Float { 0.0 } else { 0.02 };
            for (stored, given) in pool.read(&sequences[0].tables.full, 60..70).iter().zip(given) {
                assert_within(stored, &given, tolerance);
            }
        }
    });
}

#[test]
fn units_of_layers_of_any_shape_are_copied_exported_and_imported() {
    each_form(|make, format| {
        let kv =
            |heads, key_dim, value_dim, window| LayerCacheSpec::Kv { heads, key_dim, value_dim, window, rope: None };
        let layers = [
            kv(2, 64, Some(32), None),
            LayerCacheSpec::Recurrent { conv: [3, 10], matrices: [2, 4, 5] },
            kv(3, 16, Some(16), Some(100)),
            kv(1, 48, None, None),
            LayerCacheSpec::Recurrent { conv: [2, 6], matrices: [1, 3, 3] },
        ];
        let size = PoolSize { full_blocks: 20, sliding_blocks: 20, recurrent_slots: 20, encoding_bytes: 0 };
        let mut cache = KvCache::new(&make.ops, &layers, format, size);
        let kinds: [fn(u32) -> Unit; 3] =
            [|id| Unit::Block(LayerGroup::Full, id), |id| Unit::Block(LayerGroup::Sliding, id), Unit::Recurrent];
        for unit in kinds {
            // Without the top bits of any byte, no type reads them as NaN, whose bits need not survive.
            let length = cache.spec().unit_bytes(unit(0));
            let [a, b, c] = [(); 3].map(|()| (0..length).map(|_| make.bits() as u8 & 0x3F | 1).collect::<Vec<_>>());
            cache.import(&[1, 2, 5].map(unit), &[&a, &b, &c]);
            cache.copy(unit(2), unit(19));
            let before = cache.export(&[unit(2)]);
            cache.copy(unit(5), unit(2));
            assert!(before.wait() == [&b[..]], "an export reads the unit as it was");
            assert!(cache.export(&[19, 1, 2, 5].map(unit)).wait() == [&b[..], &a, &c, &c]);
            assert!(catch(|| cache.copy(unit(1), unit(20))).unwrap_err().to_string().contains("outside a pool of 20"));
            assert!(catch(|| cache.import(&[unit(1)], &[&a[1..]])).unwrap_err().to_string().contains("takes"));
        }
        cache.reset(5);
        let [reset, copied] = cache.export(&[5, 2].map(Unit::Recurrent)).wait().try_into().unwrap();
        assert!(reset.iter().all(|&byte| byte == 0) && !copied.contains(&0));
    });
}

#[test]
fn a_trim_moves_entries_down_and_rotates_their_keys() {
    const DIM: usize = 40;
    const KV_LEN: usize = 250;
    const SOURCE: [BlockId; 4] = [5, 1, 2, 7];
    let cases = [
        (SOURCE, SOURCE, 4, 7, 0, false),
        (SOURCE, [5, 3, 0, 7], 70, 64, 16, true),
        (SOURCE, [0, 3, 4, 6], 70, 30, 0, false),
        ([NO_BLOCK, NO_BLOCK, 2, 7], [NO_BLOCK, 3, 2, 7], 4, 20, 0, false),
    ];
    each_form(|make, format| {
        for (from, to, keep, drop, first, interleaved) in cases {
            let spec = Attention { rope: Some(rope(make, 8, first, interleaved, 1.3)), ..plain(make, 3, 3, DIM) };
            let mut pool = Pool::new(make, &spec, format, 8);
            pool.fill(0..8, |_, _, dim| make.values(dim, 0.0, 1.0));
            let before = pool.read(&SOURCE, 0..KV_LEN);
            let [from, to] = [from, to].map(|table| tables(table.into()));
            let trim = Trim { from, to, kv_len: KV_LEN, prompt: Default::default(), keep, tokens: 90..90 + drop };
            pool.cache.trim(&trim, 5);

            let kept = (0..keep).chain(keep + drop..KV_LEN).enumerate();
            let moved: Vec<_> = kept.filter(|(_, old)| trim.from.full[old / BLOCK_SIZE] != NO_BLOCK).collect();
            let mut expected = [Vec::new(), Vec::new()];
            for &(_, old) in &moved {
                for (kind, expected) in expected.iter_mut().enumerate() {
                    for head in before[kind][old * 3 * DIM..][..3 * DIM].chunks(DIM) {
                        let mut head = head.to_vec();
                        for pair in (0..8).filter(|_| kind == 0 && old >= keep) {
                            let (sine, cosine) = (-5.0 * 1000f32.powf(-(pair as f32) / 8.0)).sin_cos();
                            let [x, y] = if interleaved { [2 * pair, 2 * pair + 1] } else { [pair, pair + 8] }
                                .map(|at| first + at);
                            (head[x], head[y]) = (head[x] * cosine - head[y] * sine, head[x] * sine + head[y] * cosine);
                        }
                        expected.extend(head);
                    }
                }
            }
            let is_exact = format == KvFormat::Float && make.ops.dtype() == Dtype::F32;
            let after = pool.read(&trim.to.full, moved[0].0..KV_LEN - drop);
            assert_within(&after[0], &expected[0], if is_exact { 1e-5 } else { 0.025 });
            assert_within(&after[1], &expected[1], 0.0);
        }
    });
}

#[test]
fn a_table_that_is_short_or_leaves_the_pool_is_refused() {
    each_form(|make, format| {
        let spec = plain(make, 1, 1, 64);
        let mut pool = Pool::new(make, &spec, format, 4);
        for (table, cause) in
            [(vec![0], "no room"), (vec![0, 4], "outside a pool"), (vec![NO_BLOCK, 1], "outside a pool")]
        {
            let sequence = BatchSequence { tables: tables(table), ..sequences(&[(64, 1)]).remove(0) };
            let error = catch(|| append(make, &mut pool.cache, &spec, &[sequence])).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    });
}

#[test]
fn the_portable_form_updates_in_place_and_slices_a_lone_sequence() {
    let make = Maker::new(portable(Dtype::F32), Dtype::F32);
    let spec = plain(&make, 4, 2, 64);
    let batches: [&[(usize, usize)]; 4] = [&[(200, 1)], &[(100, 70)], &[(9, 1), (300, 1)], &[(9, 1), (70, 1), (5, 90)]];
    for (lengths, format) in batches.into_iter().flat_map(|lengths| FORMATS.map(|format| (lengths, format))) {
        for layout in [Layout::Consecutive, Layout::Scattered] {
            let (mut pool, sequences) = Pool::with_history(&make, &spec, format, lengths, layout);
            let addresses = |cache: &KvCache| {
                tailrace_mlx::device::synchronize();
                cache.arrays().iter().map(|array| array.as_bytes().as_ptr()).collect::<Vec<_>>()
            };
            let before = addresses(&pool.cache);
            let (_, nodes) = make.ops.traced(|| append(&make, &mut pool.cache, &spec, &sequences));
            assert_eq!(addresses(&pool.cache), before, "a step over {lengths:?} copied the pool");
            let gathers = nodes.iter().any(|node| node.name.starts_with("Gather") || node.name.starts_with("Scatter"));
            assert_eq!(gathers, lengths.len() > 1 || layout == Layout::Scattered, "{lengths:?} {layout:?}");
            pool.cache.copy(Unit::Block(LayerGroup::Full, 0), Unit::Block(LayerGroup::Full, 1));
            assert_eq!(addresses(&pool.cache), before, "copying a block copied the pool");
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn on_a_cpu_only_blocks_that_were_written_are_resident() {
    use tailrace_mlx::device::Device;
    use tailrace_ops::{Form, Ops};

    use std::{fs::File, os::unix::fs::FileExt};

    const PAGE: usize = 4096;
    let make = Maker::new(Ops::new(Device::Cpu, Form::Tuned, Dtype::F32, 2), Dtype::F32);
    let spec = plain(&make, 4, 4, 64);
    // 256 MiB of keys, of which a block is 64 KiB.
    let mut pool = Pool::new(&make, &spec, KvFormat::Float, 4096);
    let sequence = BatchSequence { tables: tables(vec![7, 4000]), ..sequences(&[(0, 128)]).remove(0) };
    append(&make, &mut pool.cache, &spec, &[sequence]);
    for bytes in pool.cache.arrays().iter().map(|array| array.as_bytes()) {
        // The kernel has eight bytes for each page, whose top bit says that it is present.
        let mut pages = vec![0; bytes.len() / PAGE * 8];
        File::open("/proc/self/pagemap")
            .unwrap()
            .read_exact_at(&mut pages, (bytes.as_ptr().addr() / PAGE * 8) as u64)
            .unwrap();
        let resident = PAGE * pages.chunks(8).filter(|page| page[7] >= 0x80).count();
        assert!((128 << 10..=3 << 20).contains(&resident), "{resident} bytes are resident");
    }
}
