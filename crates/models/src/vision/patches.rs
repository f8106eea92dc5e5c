//! Cutting a tile into patches, and giving each its place.

use anyhow::{Result, ensure};
use tailrace_ops::Linear;
use tailrace_types::Tile;

use crate::{Config, weights::Weights};

const CHANNELS: usize = 3;
/// CLIP's mean and deviation.
pub const CLIP_LEVELS: [[f32; 3]; 2] =
    [[0.481_454_66, 0.457_827_5, 0.408_210_73], [0.268_629_54, 0.261_302_6, 0.275_777_1]];

pub struct Patches {
    /// In pixels.
    pub side: usize,
    /// A square of this many patches each way becomes one feature.
    pub merge: usize,
    /// Each channel's value for each byte.
    levels: [[f32; 256]; CHANNELS],
}

impl Patches {
    /// The image processor's mean and deviation, or the given ones.
    pub fn new(image_processor: &Config, side: usize, merge: usize, [mean, deviation]: [[f32; 3]; 2]) -> Result<Self> {
        let rescale = if image_processor.or("do_rescale", true)? {
            image_processor.or("rescale_factor", 1.0 / 255.0)?
        } else {
            1.0
        };
        let (mean, deviation) = match image_processor.or("do_normalize", true)? {
            true => (image_processor.or("image_mean", mean)?, image_processor.or("image_std", deviation)?),
            false => ([0.0; 3], [1.0; 3]),
        };
        let level = |channel: usize, byte: usize| (byte as f32 * rescale - mean[channel]) / deviation[channel];
        Ok(Self {
            side,
            merge,
            levels: std::array::from_fn(|channel| std::array::from_fn(|byte| level(channel, byte))),
        })
    }

    /// Values in one patch.
    pub fn width(&self) -> usize {
        self.side * self.side * CHANNELS
    }

    /// Each patch's row and column. Patches that will be merged are consecutive, so that merging them is a reshape.
    pub fn places(&self, tile: &Tile) -> Vec<[usize; 2]> {
        let merge = self.merge;
        let block = self.side * self.merge;
        let fits = tile.width.is_multiple_of(block) && tile.height.is_multiple_of(block);
        assert!(
            fits,
            "the image processor made a {}x{} tile, but the tower needs multiples of {block}",
            tile.width, tile.height
        );
        let blocks_across = tile.width / block;
        let place = |index: usize| {
            let block = index / (merge * merge);
            let inside = index % (merge * merge);
            [block / blocks_across * merge + inside / merge, block % blocks_across * merge + inside % merge]
        };
        (0..tile.width * tile.height / (self.side * self.side)).map(place).collect()
    }

    /// Normalised patches, each as `[y, x, channel]`.
    pub fn cut(&self, tile: &Tile, places: &[[usize; 2]]) -> Vec<f32> {
        let mut values = Vec::with_capacity(tile.rgb.len());
        for [row, column] in places {
            for y in row * self.side..(row + 1) * self.side {
                let line = &tile.rgb[(y * tile.width + column * self.side) * CHANNELS..][..self.side * CHANNELS];
                let pixels = line.as_chunks::<CHANNELS>().0.iter();
                values.extend(
                    pixels.flat_map(|pixel| [0, 1, 2].map(|channel| self.levels[channel][usize::from(pixel[channel])])),
                );
            }
        }
        values
    }

    /// The patch convolution as a matmul. A still image fills all of its `frames`, so their weights add up.
    pub fn embedding(&self, weights: &Weights, hidden: usize, frames: usize, biased: bool) -> Result<Linear> {
        let stored = weights.at("weight");
        let side = self.side;
        let pixels = self.side * self.side;
        let channels_last = stored.shape().is_some_and(|shape| shape.last() == Some(&CHANNELS));
        let shape =
            if channels_last { [hidden, frames, side, side, CHANNELS] } else { [hidden, CHANNELS, frames, side, side] };
        let stored = stored.floats(&shape)?;
        let summed = |at: usize| {
            let output = at / self.width();
            let pixel = at % self.width() / CHANNELS;
            let channel = at % CHANNELS;
            let index = |frame: usize| match channels_last {
                true => ((output * frames + frame) * pixels + pixel) * CHANNELS + channel,
                false => ((output * CHANNELS + channel) * frames + frame) * pixels + pixel,
            };
            (0..frames).map(|frame| stored[index(frame)]).sum()
        };
        let rows =
            weights.computed(&[hidden, self.width()], || Ok((0..hidden * self.width()).map(summed).collect()))?;
        weights.assemble(vec![rows], biased.then(|| weights.at("bias").floats(&[hidden])).transpose()?)
    }
}

/// A learned square of position embeddings, which stays on the host.
pub struct PositionTable {
    values: Vec<f32>,
    side: usize,
}

impl PositionTable {
    pub fn load(weights: &Weights, entries: usize, hidden: usize) -> Result<Self> {
        ensure!(entries.isqrt().pow(2) == entries, "the tower's {entries} position embeddings do not make a square");
        let rows = weights.rows(&[entries, hidden])?;
        Ok(Self {
            values: if weights.loader.is_dry_run { Vec::new() } else { rows.read_floats()? },
            side: entries.isqrt(),
        })
    }

    /// The table stretched bilinearly, corner to corner, over a grid of patches.
    pub fn at(&self, places: &[[usize; 2]], grid: [usize; 2]) -> Vec<f32> {
        let hidden = self.values.len() / (self.side * self.side);
        let neighbours = |index: usize, count: usize| {
            let exact = (index * (self.side - 1)) as f32 / (count - 1).max(1) as f32;
            [(exact as usize, 1.0 - exact.fract()), ((exact as usize + 1).min(self.side - 1), exact.fract())]
        };
        let mut output = vec![0.0; places.len() * hidden];
        for (&[row, column], sum) in places.iter().zip(output.chunks_mut(hidden)) {
            for (y, share_y) in neighbours(row, grid[0]) {
                for (x, share_x) in
                    neighbours(column, grid[1]).into_iter().filter(|(_, share_x)| share_x * share_y > 0.0)
                {
                    let entry = &self.values[(y * self.side + x) * hidden..][..hidden];
                    sum.iter_mut().zip(entry).for_each(|(sum, value)| *sum += share_x * share_y * value);
                }
            }
        }
        output
    }
}
