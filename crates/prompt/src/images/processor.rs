//! How each vision family sizes an image and writes it into the prompt.

use serde_json::Value;

use super::pixels::Size;
use crate::{Detail, checkpoint::Checkpoint};

/// `detail: low` fits an image to a square of this side, in the families that do not split it.
const LOW_SIDE: u32 = 512;
/// The smallest budget that Gemma 4 was trained on, which `detail: low` takes.
const GEMMA4_FEWEST_FEATURES: u32 = 70;

#[derive(Debug)]
pub(super) enum ImageProcessor {
    /// A grid of square tiles, then the whole image as one more.
    Idefics3 { longest: Option<u32>, tile: u32, features: usize, split: bool },
    /// One tile, with a feature for each square `cell` and a marker after each row.
    Pixtral { longest: u32, cell: u32 },
    /// One tile, with a feature for each square `cell`.
    Qwen { min_pixels: u64, max_pixels: u64, cell: u32 },
    /// One square tile.
    Gemma3 { side: u32, features: usize, markers: Markers },
    /// One tile, scaled up or down to nearly `features` square cells.
    Gemma4 { features: u32, cell: u32, markers: Markers },
}

/// Tokens whose spellings the tokenizer's config gives.
#[derive(Debug)]
pub(super) struct Markers {
    begin: String,
    feature: String,
    end: String,
}

impl Markers {
    fn read(checkpoint: &Checkpoint, [begin, feature, end]: [&str; 3]) -> Self {
        let named = checkpoint.named_tokens();
        let token = |name, usual: &str| named.get(name).and_then(Value::as_str).unwrap_or(usual).to_owned();
        Self { begin: token("boi_token", begin), feature: token("image_token", feature), end: token("eoi_token", end) }
    }

    fn layout(&self, size: Size, run_length: usize) -> Layout {
        let text = format!("{}{}{}", self.begin, self.feature, self.end);
        Layout { sizes: vec![size], split: None, text, run_length, runs_per_tile: 1 }
    }
}

/// What becomes of one image. It follows from the size alone.
#[derive(Debug)]
pub(super) struct Layout {
    /// The image is resized to each in turn.
    pub sizes: Vec<Size>,
    /// The side of the squares that it is then cut into, if it is.
    pub split: Option<u32>,
    /// What replaces the placeholder. Each feature token in here stands for one run of features.
    pub text: String,
    pub run_length: usize,
    pub runs_per_tile: usize,
}

impl ImageProcessor {
    /// `pixel_budget` bounds the families that take an image at its own size.
    pub fn read(checkpoint: &Checkpoint, pixel_budget: u64) -> Result<Self, String> {
        let Checkpoint { config, processor, image_processor: settings, .. } = checkpoint;
        let vision = &config["vision_config"];
        let family = config["model_type"].as_str().unwrap_or_default();
        if vision.is_null() {
            return Err("this model reads only text".into());
        }
        if settings.is_null() {
            return Err("the checkpoint has no preprocessor_config.json to say how images are prepared".into());
        }
        let first = |values: &[&Value], default: u32| {
            values.iter().find_map(|value| value.as_u64()?.try_into().ok().filter(|&n| n > 0)).unwrap_or(default)
        };
        let longest_edge = &settings["size"]["longest_edge"];
        match family {
            "idefics3" | "smolvlm" => {
                let tile = first(&[&settings["max_image_size"]["longest_edge"], &vision["image_size"]], 364);
                let side = tile / first(&[&vision["patch_size"]], 32) / first(&[&config["scale_factor"]], 2);
                Ok(Self::Idefics3 {
                    longest: (settings["do_resize"] != false).then(|| first(&[longest_edge], 4 * 364)),
                    tile,
                    features: first(&[&processor["image_seq_len"]], side * side) as usize,
                    split: settings["do_image_splitting"] != false,
                })
            }
            "mistral3" => Ok(Self::Pixtral {
                longest: first(&[longest_edge], 1024).min(pixel_budget.isqrt() as u32),
                cell: first(&[&vision["patch_size"], &processor["patch_size"]], 14)
                    * first(&[&config["spatial_merge_size"], &processor["spatial_merge_size"]], 2),
            }),
            "qwen2_vl" | "qwen2_5_vl" | "qwen3_vl" | "qwen3_vl_moe" | "qwen3_5" | "qwen3_5_moe" | "qwen4" => {
                Ok(Self::Qwen {
                    min_pixels: first(&[&settings["min_pixels"], &settings["size"]["shortest_edge"]], 56 * 56).into(),
                    max_pixels: pixel_budget
                        .min(first(&[&settings["max_pixels"], longest_edge], 28 * 28 * 1280).into()),
                    cell: first(
                        &[&settings["patch_size"], &vision["patch_size"]],
                        if family.starts_with("qwen2") { 14 } else { 16 },
                    ) * first(&[&settings["merge_size"], &vision["spatial_merge_size"]], 2),
                })
            }
            "gemma3" if settings["do_pan_and_scan"] == true => Err("`do_pan_and_scan` is not supported".into()),
            "gemma3" => Ok(Self::Gemma3 {
                side: first(&[&vision["image_size"]], 224),
                features: first(&[&config["mm_tokens_per_image"]], 256) as usize,
                markers: Markers::read(checkpoint, ["<start_of_image>", "<image_soft_token>", "<end_of_image>"]),
            }),
            "gemma4" | "gemma4_unified" => Ok(Self::Gemma4 {
                features: first(&[&settings["max_soft_tokens"]], 280),
                cell: first(&[&vision["patch_size"]], 16) * first(&[&vision["pooling_kernel_size"]], 3),
                markers: Markers::read(checkpoint, ["<|image>", "<|image|>", "<image|>"]),
            }),
            _ => Err(format!("images are not supported for `{family}`")),
        }
    }

    /// The token that a template writes for an image.
    pub fn placeholder(&self) -> &str {
        match self {
            Self::Gemma3 { markers, .. } => &markers.begin,
            _ => self.feature_token(),
        }
    }

    /// The token that a feature stands in for.
    pub fn feature_token(&self) -> &str {
        match self {
            Self::Idefics3 { .. } => "<image>",
            Self::Pixtral { .. } => "[IMG]",
            Self::Qwen { .. } => "<|image_pad|>",
            Self::Gemma3 { markers, .. } | Self::Gemma4 { markers, .. } => &markers.feature,
        }
    }

    pub fn layout(&self, size: Size, detail: Detail) -> Result<Layout, String> {
        let low = detail == Detail::Low;
        match *self {
            Self::Gemma3 { side, features, ref markers } => Ok(markers.layout(Size::square(side), features)),
            Self::Gemma4 { features, cell, ref markers } => {
                let cells = gemma4_cells(size, if low { features.min(GEMMA4_FEWEST_FEATURES) } else { features }, cell);
                Ok(markers.layout(cells.map(|count| count * cell), cells.area() as usize))
            }
            Self::Idefics3 { longest, tile, features, split } => {
                Ok(idefics3(size, longest, tile, features, split && !low))
            }
            Self::Pixtral { longest, cell } => {
                Ok(pixtral(size, if low { longest.min(LOW_SIDE) } else { longest }, cell))
            }
            Self::Qwen { min_pixels, max_pixels, cell } => {
                let max_pixels = if low { max_pixels.min(Size::square(LOW_SIDE).area()) } else { max_pixels };
                let size = qwen_size(size, min_pixels.min(max_pixels), max_pixels, cell)?;
                let run_length = size.map(|side| side / cell).area() as usize;
                Ok(Layout {
                    sizes: vec![size],
                    split: None,
                    text: self.placeholder().into(),
                    run_length,
                    runs_per_tile: 1,
                })
            }
        }
    }
}

/// Gives the longer side the length `long`, and rounds the other with `round`. The floating-point steps are those of
/// transformers, since a pixel's difference can add a row of tiles.
fn scale(size: Size, long: u32, round: impl Fn(u32) -> u32) -> Size {
    let aspect = f64::from(size.width) / f64::from(size.height);
    if size.width >= size.height {
        Size { width: long, height: round((f64::from(long) / aspect) as u32) }
    } else {
        Size { width: round((f64::from(long) * aspect) as u32), height: long }
    }
}

fn idefics3(mut size: Size, longest: Option<u32>, tile: u32, features: usize, split: bool) -> Layout {
    const MAX_SIDE: u32 = 4096;
    let mut sizes = Vec::new();
    if let Some(longest) = longest {
        size = scale(size, longest, |side| side.next_multiple_of(2).max(1));
        if size.longest() > MAX_SIDE {
            size = scale(size, MAX_SIDE, |side| side.max(1));
        }
        sizes.push(size);
    }
    let whole_tiles = |side: u32| side.max(1).next_multiple_of(tile);
    size = if split { scale(size, whole_tiles(size.longest()), whole_tiles) } else { Size::square(tile) };
    sizes.push(size);

    let split = (size.longest() > tile).then_some(tile);
    let mut text = String::new();
    if split.is_some() {
        for row in 1..=size.height / tile {
            text.extend(
                (1..=size.width / tile).map(|col| format!("<fake_token_around_image><row_{row}_col_{col}><image>")),
            );
            text.push('\n');
        }
        text.push('\n');
    }
    text.push_str("<fake_token_around_image><global-img><image><fake_token_around_image>");
    Layout { sizes, split, text, run_length: features, runs_per_tile: 1 }
}

fn pixtral(size: Size, longest: u32, cell: u32) -> Layout {
    let shrink = (f64::from(size.longest()) / f64::from(longest)).max(1.0);
    let cells = size.map(|side| ((f64::from(side) / shrink) as u32).max(1).div_ceil(cell));
    let rows = cells.height as usize;
    Layout {
        sizes: vec![cells.map(|count| count * cell)],
        split: None,
        text: vec!["[IMG]"; rows].join("[IMG_BREAK]") + "[IMG_END]",
        run_length: cells.width as usize,
        runs_per_tile: rows,
    }
}

fn gemma4_cells(size: Size, features: u32, cell: u32) -> Size {
    let factor = (f64::from(features) * f64::from(cell).powi(2) / size.area() as f64).sqrt();
    let cells = size.map(|side| (factor * f64::from(side) / f64::from(cell)) as u32);
    match cells {
        Size { height: 0, .. } => Size { width: (size.width / size.height).clamp(1, features), height: 1 },
        Size { width: 0, .. } => Size { width: 1, height: (size.height / size.width).clamp(1, features) },
        _ => cells,
    }
}

fn qwen_size(size: Size, min_pixels: u64, max_pixels: u64, cell: u32) -> Result<Size, String> {
    if size.longest() > 200 * size.width.min(size.height) {
        return Err(format!("it is {}x{}, but this model takes none thinner than 200 to 1", size.width, size.height));
    }
    let snap = |stretch: &dyn Fn(f64) -> f64, round: fn(f64) -> f64| {
        size.map(|side| round(stretch(f64::from(side)) / f64::from(cell)) as u32 * cell)
    };
    let nearest = snap(&|side| side, f64::round_ties_even);
    let area = size.area() as f64;
    Ok(if nearest.area() > max_pixels {
        snap(&|side| side / (area / max_pixels as f64).sqrt(), f64::floor).map(|side| side.max(cell))
    } else if nearest.area() < min_pixels {
        snap(&|side| side * (min_pixels as f64 / area).sqrt(), f64::ceil)
    } else {
        nearest
    })
}
