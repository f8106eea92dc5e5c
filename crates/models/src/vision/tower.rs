//! Running a vision tower over one tile.

use tailrace_mlx::Array;
use tailrace_ops::{Batch, BatchSequence, HiddenStates, KvCache, KvFormat, Ops};
use tailrace_types::{BLOCK_SIZE, PoolSize, Tile, TileKey};

use super::{
    merger::Merge,
    patches::Patches,
    stem::{Stem, upload},
};
use crate::layers::{ForwardContext, Layer};

pub struct VisionTower {
    pub(super) patches: Patches,
    pub(super) stem: Box<dyn Stem>,
    pub(super) layers: Vec<Layer>,
    pub(super) windows: Option<Windows>,
    pub(super) merger: Box<dyn Merge>,
    /// Mergers of the outputs of these layers, whose features are added after the text model's first layers.
    pub(super) deepstack: Vec<(usize, Box<dyn Merge>)>,
    pub(super) placement: Placement,
    /// The most patches that the image processor puts in a tile.
    pub(super) most_patches: usize,
    /// How many activations are alive at once for each patch.
    pub(super) patch_activations: usize,
}

/// How the text model treats a tile's features.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Placement {
    /// As it does text.
    Causal,
    /// It gives them positions by row and column.
    Spatial,
    /// They see each other both ways.
    Bidirectional,
}

/// In most layers a patch attends only within its square.
pub(super) struct Windows {
    /// In patches, and a multiple of the side that is merged.
    pub side: usize,
    pub full_layers: Vec<usize>,
}

impl VisionTower {
    /// A tower with no windows and no deepstack, whose features are treated as text is.
    pub(super) fn new(
        patches: Patches,
        stem: impl Stem + 'static,
        layers: Vec<Layer>,
        merger: impl Merge + 'static,
        most_patches: usize,
        patch_activations: usize,
    ) -> Self {
        Self {
            patches,
            stem: Box::new(stem),
            layers,
            windows: None,
            merger: Box::new(merger),
            deepstack: Vec::new(),
            placement: Placement::Causal,
            most_patches,
            patch_activations,
        }
    }

    /// `[features, feature_depth * hidden]`: what stands in for the embeddings of the tile's slots, then the deepstack.
    pub fn encode(&self, ops: &Ops, tile: &Tile) -> HiddenStates {
        let mut places = self.patches.places(tile);
        let merged = self.patches_per_feature();
        assert_eq!(
            places.len() / merged,
            tile.features(),
            "the tower and the image processor disagree on a tile's features"
        );
        let grid = [tile.height, tile.width].map(|pixels| pixels / self.patches.side);
        // The patches of a window become consecutive, and those of a feature stay so.
        let window_side = self.windows.as_ref().map_or(usize::MAX, |windows| windows.side);
        let window_of = |place: &[usize; 2]| place.map(|at| at / window_side);
        places.sort_by_key(window_of);
        let window_lengths: Vec<usize> = places.chunk_by(|a, b| window_of(a) == window_of(b)).map(<[_]>::len).collect();

        // No layer needs another's keys, so they share a scratch pool of one layer.
        let full_blocks = window_lengths.iter().map(|length| length.div_ceil(BLOCK_SIZE)).sum();
        let spec = self.layers.first().and_then(|layer| layer.mixer.cache_spec());
        let mut cache =
            KvCache::new(ops, spec.as_slice(), KvFormat::Float, PoolSize { full_blocks, ..PoolSize::default() });
        let mut step = |lengths: &[usize], forward: &mut dyn FnMut(&mut ForwardContext) -> HiddenStates| {
            let positions = places.iter().map(|&[row, column]| [0, row as i32, column as i32]).collect();
            let mut batch = Batch { sequences: BatchSequence::fresh(lengths), positions, ..Batch::new(&mut cache) };
            ops.step(&mut batch, |batch| forward(&mut ForwardContext::new(ops, batch)))
        };

        let whole = [places.len()];
        let mut x = step(&whole, &mut |_| {
            self.stem.embed(ops, &upload(ops, &self.patches.cut(tile, &places), places.len()), &places, grid)
        });
        let mut deepstack = Vec::new();
        for (index, layer) in self.layers.iter().enumerate() {
            let is_windowed = self.windows.as_ref().is_some_and(|windows| !windows.full_layers.contains(&index));
            x = step(if is_windowed { &window_lengths } else { &whole }, &mut |context| layer.apply(context, &x));
            if let Some((_, merger)) = self.deepstack.iter().find(|(after, _)| *after == index) {
                deepstack.push(step(&whole, &mut |_| merger.merge(ops, &x, merged)).to_array());
            }
        }
        let mut features = step(&whole, &mut |_| self.merger.merge(ops, &x, merged));
        if !deepstack.is_empty() {
            features =
                HiddenStates::new(ops.adopt(&Array::concatenate(&[vec![features.to_array()], deepstack].concat(), 1)));
        }
        if window_lengths.len() == 1 {
            return features;
        }
        let mut by_place: Vec<usize> = (0..features.count()).collect();
        by_place.sort_by_key(|&feature| places[feature * merged]);
        step(&whole, &mut |_| ops.select_rows(&features, &by_place))
    }

    /// How many vectors of the text model's hidden size a feature has.
    pub fn feature_depth(&self) -> usize {
        1 + self.deepstack.len()
    }

    /// The most features that see each other both ways in the text model, or zero.
    pub fn bidirectional_features(&self) -> usize {
        if self.placement == Placement::Bidirectional { self.most_features() } else { 0 }
    }

    /// A black square of a usual size, for warming up.
    pub fn blank_tile(&self) -> Tile {
        let features_across = (self.most_patches.min(1024).isqrt() / self.patches.merge).max(1);
        let side = features_across * self.patches.merge * self.patches.side;
        let slots = std::iter::once(0..features_across.pow(2)).collect();
        Tile { key: TileKey([0; 32]), width: side, height: side, rgb: vec![0; 3 * side * side].into(), slots }
    }

    pub fn patches_per_feature(&self) -> usize {
        self.patches.merge * self.patches.merge
    }

    /// The rows and columns of a tile's features, if the text model's positions follow them.
    pub fn feature_grid(&self, tile: &Tile) -> Option<[usize; 2]> {
        (self.placement == Placement::Spatial)
            .then(|| [tile.height, tile.width].map(|pixels| pixels / (self.patches.side * self.patches.merge)))
    }

    /// How many rows of features the largest tile has.
    pub fn most_features(&self) -> usize {
        self.most_patches / self.patches_per_feature()
    }

    /// How many activations are alive at once for the largest tile.
    pub fn most_activations(&self) -> usize {
        self.most_patches * self.patch_activations
    }
}
