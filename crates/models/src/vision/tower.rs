//! Running a vision tower over one tile.

use std::sync::Arc;

use tailrace_ops::{
    Activation, AroundNorm, Batch, BatchSequence, Fused, HiddenStates, KvCache, KvFormat, Linear, Norm, Ops,
};
use tailrace_types::{BLOCK_SIZE, BlockId, BlockTables, PoolSize, Tile, TileKey};

use super::patches::{Patches, PositionTable};
use crate::layers::Layer;

pub struct VisionTower {
    pub(super) patches: Patches,
    pub(super) embedding: Linear,
    pub(super) position_table: Option<PositionTable>,
    pub(super) first_norm: Option<Norm>,
    pub(super) layers: Vec<Layer>,
    pub(super) last_norm: Norm,
    /// Merged patches are interleaved channel by channel, rather than laid end to end.
    pub(super) merges_by_channel: bool,
    pub(super) projector: Vec<(Linear, Option<Activation>)>,
    /// The text model places an image's features by row and column, rather than one after another.
    pub(super) is_spatial: bool,
    /// The most patches that the image processor puts in a tile.
    pub(super) most_patches: usize,
    pub(super) inner: usize,
}

impl VisionTower {
    /// `[features, hidden]`, to stand in for the embeddings of the tile's slots.
    pub fn encode(&self, ops: &Ops, tile: &Tile) -> HiddenStates {
        let places = self.patches.places(tile);
        let count = places.len();
        let merged = self.patches_per_feature();
        assert_eq!(count / merged, tile.features(), "the tower and the image processor disagree on a tile's features");
        let upload = |values: Vec<f32>| {
            HiddenStates::new(ops.upload_as(&values, &[count, values.len() / count], ops.activation_dtype()))
        };
        let grid = [tile.height, tile.width].map(|pixels| pixels / self.patches.side);

        // No layer needs another's keys, so they share a scratch pool of one layer.
        let size = PoolSize { full_blocks: count.div_ceil(BLOCK_SIZE), ..PoolSize::default() };
        let mut cache = KvCache::new(ops, &[self.layers[0].mixer.cache_spec()], KvFormat::Float, size);
        let tables =
            BlockTables { full: Arc::new((0..size.full_blocks as BlockId).collect()), ..BlockTables::default() };
        let mut batch = Batch {
            sequences: vec![BatchSequence { rows: 0..count, tables, ..BatchSequence::default() }],
            positions: places.iter().map(|&[row, column]| [0, row as i32, column as i32]).collect(),
            ..Batch::new(&mut cache)
        };
        ops.step(&mut batch, |batch| {
            let mut x = {
                let positions = self.position_table.as_ref().map(|table| upload(table.at(&places, grid)));
                let fused = Fused { residual: positions.as_ref(), ..Fused::default() };
                ops.linear(&upload(self.patches.cut(tile, &places)), &self.embedding, fused)
            };
            if let Some(norm) = &self.first_norm {
                x = ops.norm(&x, norm, AroundNorm::default());
            }
            x = self.layers.iter().fold(x, |x, layer| layer.apply(ops, &x, batch, 0, None));
            let mut blocks = ops.norm(&x, &self.last_norm, AroundNorm::default()).to_array();
            if self.merges_by_channel {
                blocks = blocks.reshape(&[count / merged, merged, x.width()]).transpose(&[0, 2, 1]);
            }
            x = HiddenStates::new(blocks.reshape(&[count / merged, merged * x.width()]));
            self.projector.iter().fold(x, |x, (linear, activation)| {
                ops.linear(&x, linear, Fused { activation: *activation, ..Fused::default() })
            })
        })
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
        self.is_spatial
            .then(|| [tile.height, tile.width].map(|pixels| pixels / (self.patches.side * self.patches.merge)))
    }

    /// How many rows of features the largest tile has.
    pub fn most_features(&self) -> usize {
        self.most_patches / self.patches_per_feature()
    }

    /// How many activations are alive at once for the largest tile.
    pub fn most_activations(&self) -> usize {
        self.most_patches * (self.inner + 4 * self.embedding.outputs())
    }
}
