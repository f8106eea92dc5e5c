//! Fitting the tensor-core attention kernels into the shared memory that a GPU allows a block.

use super::features::Features;
use crate::{Attention, cuda::kernels::Module};

/// A roomy layout leaves this much for what a kernel declares of its own.
const MARGIN_BYTES: usize = 8192;
/// The sums of more of a value's dimensions would not fit in registers.
const WIDEST_SLICE: usize = 256;

/// What the choice of kernels depends on, of a layer.
#[derive(Debug, Clone, Copy)]
pub struct Heads {
    pub key_dim: usize,
    pub value_dim: usize,
    pub latent: bool,
    /// Query heads for each key head.
    pub group: usize,
    /// Zero for floats.
    pub kv_bits: usize,
    pub features: Features,
    /// Whether they are as `cpp/cuda/usual_heads.cuh` describes.
    pub are_usual: bool,
}

/// And of a GPU.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub shared_bytes: usize,
    pub is_hopper: bool,
}

/// A tensor-core kernel.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tiled {
    pub module: Module,
    /// Beside what the kernel declares.
    pub shared_bytes: usize,
    pub threads: usize,
    /// The most that a block takes.
    pub queries: usize,
    /// How many blocks share the query heads of one key head and token.
    pub blocks: usize,
}

/// What a block of `cpp/cuda/attention_tiles.cuh` holds.
#[derive(Debug, Clone, Copy)]
struct Layout {
    queries: usize,
    /// Of a value's dimensions. Each slice computes the scores again.
    slice: usize,
    /// Tiles of entries.
    stages: usize,
}

impl Heads {
    pub fn of(spec: &Attention, kv_bits: usize) -> Self {
        let Attention { key_dim, value_dim, latent, .. } = *spec;
        let group = spec.heads / spec.kv_heads;
        Self { key_dim, value_dim, latent, group, kv_bits, features: Features::of(spec), are_usual: false }
    }

    pub fn module(&self, file: &'static str) -> Module {
        let module = Module::new(file).with("KEY_DIM", self.key_dim).with("VALUE_DIM", self.value_dim);
        self.features.define(module.with("LATENT", self.latent.into()).with("KV_BITS", self.kv_bits))
    }

    pub fn has_usual_width(&self) -> bool {
        !self.latent && self.value_dim == self.key_dim && [64, 128, 256].contains(&self.key_dim)
    }

    /// The kernel for sequences with one token, or None if these heads do not suit tensor cores.
    pub fn decode(&self, limits: Limits) -> Option<Tiled> {
        // The new key and the queries in f32, while they are normed and rotated.
        let raw_bytes = if self.are_usual { 0 } else { 4 * (1 + self.group.min(16)) * self.key_dim };
        // The rotations, the warps' results, and the new key and value.
        let declared_bytes =
            4 * self.key_dim + 512 + 2 * self.key_dim + if self.latent { 16 } else { 2 * self.value_dim };
        let tiled = |layout, raw_bytes| {
            let tiled = self.by_token("attention_decode.cu", layout, raw_bytes);
            Tiled { module: tiled.module.with("USUAL_HEADS", self.are_usual.into()), ..tiled }
        };
        let roomy = self.roomy(16, raw_bytes, limits).map(|layout| tiled(layout, raw_bytes));
        roomy.or_else(|| {
            self.tight(16).find_map(|layout| {
                let room = limits.shared_bytes.checked_sub(self.bytes(layout) + declared_bytes)?;
                if raw_bytes <= room {
                    return Some(tiled(layout, raw_bytes));
                }
                let tiled = tiled(layout, 0);
                Some(Tiled { module: tiled.module.with("RAW_IN_TILE", 1), ..tiled })
            })
        })
    }

    /// The same with one tile, so that a multiprocessor holds four blocks. None unless `decode` has room for only three.
    pub fn lean_decode(&self, limits: Limits) -> Option<Tiled> {
        let has_three = limits.is_hopper && self.are_usual && self.key_dim == 128 && self.kv_bits == 0;
        let tiled = self.by_token("attention_decode.cu", Layout { queries: 16, slice: self.value_dim, stages: 1 }, 0);
        has_three.then(|| Tiled { module: tiled.module.with("USUAL_HEADS", 1), ..tiled })
    }

    /// The kernel for a plan's work items, or None if these heads do not suit tensor cores.
    pub fn prefill(&self, limits: Limits) -> Option<Tiled> {
        if limits.is_hopper && self.has_usual_width() {
            return Some(self.on_hopper());
        }
        // This kernel declares nothing of its own.
        let fits = |&layout: &Layout| self.bytes(layout) <= limits.shared_bytes;
        let tight = || [64, 32, 16].into_iter().flat_map(|queries| self.tight(queries)).find(fits);
        let layout = self.roomy(64, 0, limits).or_else(tight)?;
        let tiled = self.tiled("attention_prefill.cu", layout, 0);
        Some(match layout.queries {
            64 => tiled,
            fewer => Tiled { module: tiled.module.with("FEWER_QUERIES", fewer), ..tiled },
        })
    }

    /// The kernel for tokens that each see their own selection, or None if these heads do not suit tensor cores.
    pub fn sparse(&self, limits: Limits) -> Option<Tiled> {
        self.of_rotated_queries("attention_sparse.cu", 16, limits)
    }

    /// The kernel for the work items of a few drafts, or None if these heads do not suit tensor cores.
    pub fn verify(&self, limits: Limits) -> Option<Tiled> {
        // A lane keeps the sums of all its queries in registers.
        let queries = if self.key_dim <= 128 { 32 } else { 16 };
        let tiled = self.of_rotated_queries("attention_drafts.cu", queries, limits)?;
        Some(Tiled { module: tiled.module.with("QUERIES", queries), ..tiled })
    }

    fn of_rotated_queries(&self, file: &'static str, queries: usize, limits: Limits) -> Option<Tiled> {
        // It declares the warps' results.
        let fits = |&layout: &Layout| self.bytes(layout) + 512 <= limits.shared_bytes;
        let layout = self.roomy(queries, 0, limits).or_else(|| self.tight(queries).find(fits))?;
        Some(self.by_token(file, layout, 0))
    }

    /// The fastest layout, if it fits with a margin.
    fn roomy(&self, queries: usize, extra_bytes: usize, limits: Limits) -> Option<Layout> {
        // Levels are loaded through registers, so a second tile of them would only crowd out other blocks.
        let stages = if self.kv_bits == 0 { [2, 1] } else { [1, 2] };
        let layouts = stages.map(|stages| Layout { queries, slice: self.value_dim.min(WIDEST_SLICE), stages });
        let fits = |layout| self.bytes(layout) + extra_bytes + MARGIN_BYTES <= limits.shared_bytes;
        layouts.into_iter().find(|&layout| self.suits(layout) && fits(layout))
    }

    /// Layouts with one tile, the widest slice first.
    fn tight(&self, queries: usize) -> impl Iterator<Item = Layout> {
        // A slice starts a group of an 8-bit cache, so it is a multiple of 64.
        let slices = [WIDEST_SLICE, 192, 128, 64].into_iter().filter(|&slice| slice < self.value_dim);
        let whole = Some(self.value_dim).filter(|&dim| dim <= WIDEST_SLICE);
        let layouts = whole.into_iter().chain(slices).map(move |slice| Layout { queries, slice, stages: 1 });
        layouts.filter(move |&layout| self.suits(layout))
    }

    fn suits(&self, Layout { slice, stages, .. }: Layout) -> bool {
        let is_regular = self.key_dim.is_multiple_of(8) && slice.is_multiple_of(8) && slice <= self.key_dim;
        // The tiles' memory also gathers the warps' sums.
        is_regular && self.value_dim.is_multiple_of(slice) && stages * self.tile_bytes(slice) >= 256 * (slice + 2)
    }

    fn tile_bytes(&self, slice: usize) -> usize {
        64 * (row_bytes(self.key_dim) + if self.latent { 0 } else { row_bytes(slice) })
    }

    fn bytes(&self, layout: Layout) -> usize {
        layout.queries * row_bytes(self.key_dim) + layout.stages * self.tile_bytes(layout.slice)
    }

    fn tiled(&self, file: &'static str, layout: Layout, extra_bytes: usize) -> Tiled {
        Tiled {
            module: self.module(file).with("SLICE", layout.slice).with("STAGES", layout.stages),
            shared_bytes: self.bytes(layout) + extra_bytes,
            threads: 128,
            queries: layout.queries,
            blocks: self.group.div_ceil(layout.queries) * (self.value_dim / layout.slice),
        }
    }

    /// A kernel that uses `cpp/cuda/attention_token.cuh`.
    fn by_token(&self, file: &'static str, layout: Layout, extra_bytes: usize) -> Tiled {
        let tiled = self.tiled(file, layout, extra_bytes);
        Tiled { module: tiled.module.with("QUERY_GROUP", self.group), ..tiled }
    }

    /// As `cpp/cuda/attention_hopper.cu` lays it out.
    fn on_hopper(&self) -> Tiled {
        const QUERIES: usize = 128;
        const STAGES: usize = 2;
        let dim = self.key_dim;
        let tile_entries = if dim == 256 { 64 } else { 128 };
        Tiled {
            module: self.module("attention_hopper.cu").with("SLICE", dim),
            shared_bytes: 2 * dim * (QUERIES + 2 * STAGES * tile_entries) + 1024,
            threads: 384,
            queries: QUERIES,
            blocks: self.group.div_ceil(QUERIES),
        }
    }
}

pub fn row_bytes(dim: usize) -> usize {
    2 * (dim.next_multiple_of(16) + 8)
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use tailrace_mlx::Dtype;

    use super::*;
    use crate::cuda::compiler::compile;

    const RTX: Limits = Limits { shared_bytes: 101_376, is_hopper: false };
    const A100: Limits = Limits { shared_bytes: 166_912, is_hopper: false };
    const H200: Limits = Limits { shared_bytes: 232_448, is_hopper: true };

    fn plain(dim: usize) -> Heads {
        Heads {
            key_dim: dim,
            value_dim: dim,
            latent: false,
            group: 16,
            kv_bits: 0,
            features: Features::default(),
            are_usual: false,
        }
    }

    fn latent(rank: usize) -> Heads {
        Heads { key_dim: rank + 64, latent: true, ..plain(rank) }
    }

    fn kernels(heads: Heads, limits: Limits) -> [Tiled; 2] {
        [heads.decode(limits), heads.prefill(limits)]
            .map(|tiled| tiled.unwrap_or_else(|| panic!("no kernel for {heads:?} within {limits:?}")))
    }

    /// The constants after those of the heads, and the bytes.
    fn summary(tiled: &Tiled) -> String {
        let options = tiled.module.options("", Dtype::Bf16);
        let is_layout = |option: &&String| !["DTYPE", "GROUP", "HEADS"].iter().any(|name| option.contains(name));
        let constants = options.iter().skip_while(|it| !it.starts_with("-DSLICE")).filter(is_layout);
        constants.map(|option| format!("{} ", &option[2..])).collect::<String>() + &tiled.shared_bytes.to_string()
    }

    #[test]
    fn every_head_gets_tensor_cores_within_each_limit() {
        let dims = (64..=256).step_by(8).chain([320, 384, 448, 512]);
        for heads in dims.map(plain).chain([128, 256, 512].map(latent)) {
            for (group, kv_bits) in [1, 4, 16, 128].into_iter().flat_map(|group| [(group, 0), (group, 8)]) {
                for limits in [RTX, A100, H200] {
                    let heads = Heads { group, kv_bits, ..heads };
                    let fits = |tiled: &Tiled| tiled.shared_bytes <= limits.shared_bytes;
                    assert!(kernels(heads, limits).iter().all(fits), "{heads:?} within {limits:?}");
                    let others = [heads.sparse(limits), heads.verify(limits)];
                    assert!(others.iter().all(|it| it.as_ref().is_some_and(fits)), "{heads:?} within {limits:?}");
                }
            }
        }
        assert_eq!(plain(20).decode(RTX), None);
        assert_eq!(plain(1024).prefill(RTX), None);
    }

    #[test]
    fn each_card_gets_the_fastest_layout_that_fits() {
        let eight_bits = Heads { kv_bits: 8, ..plain(128) };
        for (heads, limits, expected) in [
            (plain(64), H200, ["SLICE=64 STAGES=2 43520", "SLICE=64 82944"]),
            (plain(96), H200, ["SLICE=96 STAGES=2 63104", "SLICE=96 STAGES=2 66560"]),
            (plain(128), H200, ["SLICE=128 STAGES=2 82688", "SLICE=128 164864"]),
            (eight_bits, H200, ["SLICE=128 STAGES=1 47872", "SLICE=128 164864"]),
            (plain(256), H200, ["SLICE=256 STAGES=2 161024", "SLICE=256 197632"]),
            (plain(512), H200, ["SLICE=256 STAGES=1 151808", "SLICE=256 STAGES=1 166912"]),
            (latent(512), H200, ["SLICE=256 STAGES=2 207360", "SLICE=256 STAGES=2 224256"]),
            (plain(512), A100, ["SLICE=256 STAGES=1 151808", "SLICE=256 STAGES=1 166912"]),
            (plain(256), RTX, ["SLICE=256 STAGES=1 93440", "SLICE=256 STAGES=1 101376"]),
            (plain(512), RTX, ["SLICE=64 STAGES=1 RAW_IN_TILE=1 92416", "SLICE=128 STAGES=1 FEWER_QUERIES=16 100608"]),
            (latent(512), RTX, ["SLICE=256 STAGES=1 RAW_IN_TILE=1 93440", "SLICE=256 STAGES=1 FEWER_QUERIES=16 93440"]),
        ] {
            assert_eq!(kernels(heads, limits).each_ref().map(summary), expected, "{heads:?} within {limits:?}");
        }
    }

    /// The assembler reports what a kernel declares of its own, which must fit too.
    #[test]
    #[ignore = "needs libnvrtc on the library path, but no GPU, and takes 90 s"]
    fn the_chosen_kernels_compile_and_fit() {
        let cards = [("80", A100), ("86", RTX), ("89", RTX), ("120", RTX)];
        for (architecture, limits) in cards {
            let all = [64, 128, 256, 512].map(plain).into_iter().chain([256, 512].map(latent));
            let all = all.flat_map(|heads| [heads, Heads { kv_bits: 8, ..heads }]);
            let chosen = all.flat_map(|heads| kernels(heads, limits)).map(|tiled| (tiled.module, tiled.shared_bytes));
            for (module, shared_bytes) in chosen.collect::<HashMap<_, _>>() {
                let mut options = module.options(architecture, Dtype::Bf16);
                options.push("--ptxas-options=-v".into());
                let log = compile(module.file, &options).unwrap().log;
                let usage = log.lines().find(|line| line.contains("registers")).unwrap();
                let declared = usage.split(", ").find_map(|part| part.strip_suffix(" bytes smem"));
                let total = shared_bytes + declared.map_or(0, |bytes| bytes.parse().unwrap());
                println!("sm_{architecture} {module:?}: {total} bytes; {usage}");
                assert!(total <= limits.shared_bytes, "{module:?} takes {total} bytes on sm_{architecture}");
            }
        }
    }
}
