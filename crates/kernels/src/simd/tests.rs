//! Each primitive of every instruction set that this processor has, against the portable one.

use std::array::from_fn;

use bytemuck::{Pod, bytes_of, cast};

use super::*;

/// Whole numbers, so that every order of adding them gives the same sum.
fn numbers<const N: usize>(seed: usize, low: i32, high: i32) -> [i32; N] {
    from_fn(|at| low + i32::from(((seed * 131 + at + 1) * 0x9E37_79B9 / 512) as u16) % (high - low + 1))
}

#[inline(always)]
fn results<V: Vector>(seed: usize) -> Vec<(&'static str, Vec<u8>)> {
    fn bytes(value: impl Pod) -> Vec<u8> {
        bytes_of(&value).to_vec()
    }
    let rows: [V; 8] = cast(numbers::<64>(seed, -999, 999).map(|value| value as f32 / 4.0));
    let [a, b, c, d, ..] = rows;
    let nan = V::splat(f32::NAN);
    let [words, more_words]: [V::Int; 2] = cast(numbers::<16>(seed, -32_768, 32_767));
    let [shorts, more_shorts]: [V::Int; 2] = cast(numbers::<32>(seed, -128, 127).map(|value| value as i16));
    let signed: [V::Int; 2] = cast(numbers::<64>(seed, -127, 127).map(|value| value as i8));
    let unsigned: V::Int = cast(numbers::<32>(seed + 1, 0, 127).map(|value| value as u8));
    // Finite, with subnormals among them.
    let halves: V::Halves = cast(numbers::<8>(seed, 0, 0xffff).map(|bits| bits as u16 & [0xbfff, 0x83ff][seed % 2]));
    let stream = numbers::<16>(seed, 0, 255).map(|value| value as u8);
    let zero = V::Int::splat(0);
    let codes: [[i32; 2]; 2] = cast(stream.map(|byte| byte & 15));
    let by_row = match V::PAIRS_STEPS {
        true => V::sums_by_row(V::add_dot_pairs([zero; 2], codes, V::pair_steps(signed))),
        false => codes.map(|[first, second]| {
            V::add_dot_bytes(V::add_dot_bytes(zero, V::Int::splat(first), signed[0]), V::Int::splat(second), signed[1])
        }),
    };
    vec![
        ("arithmetic", bytes([a + b, a - b, a * b, a / V::splat(3.0), a.mul_add(b, c), a.abs()])),
        ("max", bytes([a.max(b), nan.max(b), V::splat(a.max(nan).sum().is_nan().into())])),
        ("if_below", bytes([a.if_below(b, c, d), nan.if_below(b, c, d)])),
        ("reductions", bytes([[a.sum(), a.largest(), b.sum(), b.largest()], V::sums([a, b, c, d])])),
        ("transpose", bytes(V::transpose(rows))),
        ("conversions", bytes([V::from_i32(a.round()), V::from_f16(halves), V::from_bf16(halves)])),
        ("additions", bytes([words.add_i32(more_words), shorts.add_i16(more_shorts), shorts.widen_pairs()])),
        ("shifts", bytes([words.shift_left_i32::<7>(), words.shift_right_u16::<3>(), words.and(shorts)])),
        ("nibbles", bytes(signed[0].nibbles())),
        ("shifts by", bytes([words.shift_right_u16_by(seed % 16), words.shift_left_u16_by(seed % 16)])),
        ("look_up", bytes(signed[0].nibbles().map(|codes| codes.look_up(stream)))),
        ("widening", bytes([V::Int::i16_from_i8(cast(stream)), V::Int::from_i8(cast(codes[0]))])),
        ("narrowing", bytes([words.narrow_i32(more_words), shorts.narrow_i16_even_odd(more_shorts)])),
        ("unpack", bytes([2, 3, 4, 5, 6, 8].map(|bits| V::Int::unpack(stream, &Unpacker::new(bits))))),
        ("dot_i16", bytes([shorts.dot_i16(signed[0]), V::add_dot_i16(words, shorts, signed[1])])),
        (
            "dot_u8_i8",
            bytes([unsigned.dot_u8_i8(signed[0]), V::byte_sums(V::add_dot_bytes(zero, unsigned, signed[1])).bits()]),
        ),
        ("pairs of rows", bytes(by_row.map(V::byte_sums))),
    ]
}

#[test]
fn every_instruction_set_agrees_with_the_portable_one() {
    println!("instruction sets: {:?}", Isa::available().collect::<Vec<_>>());
    for (isa, seed) in Isa::available().flat_map(|isa| (0..50).map(move |seed| (isa, seed))) {
        for (actual, expected) in vectorised!(isa, V => results::<V>(seed)).into_iter().zip(results::<Portable>(seed)) {
            assert_eq!(actual, expected, "{isa:?} with seed {seed}");
        }
    }
}
