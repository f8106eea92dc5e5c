//! From an image file to tiles and the tokens that stand for them.

mod data_url;
mod file;
mod pixels;
mod processor;
mod recent;
mod transparency;

use std::sync::Arc;

use fast_image_resize::FilterType;
use tailrace_types::{Tile, TileKey, TokenId};

use crate::{Image, Limit, Options, PromptError, checkpoint::Checkpoint, text::Tokenizer};
pub use data_url::{decode_base64, parse_data_url};
use pixels::Size;
use processor::{ImageProcessor, Layout};
use recent::RecentTiles;

#[derive(Debug)]
pub(crate) struct Vision {
    processor: ImageProcessor,
    filter: FilterType,
    max_pixels: Option<u64>,
    pub recent: RecentTiles,
    pub placeholder: TokenId,
    feature_token: TokenId,
}

/// An image that has been measured but not decoded.
pub(crate) struct Planned<'a> {
    image: &'a Image,
    /// Its place among the chat's images, from 1.
    number: usize,
    /// Upright, before any resizing.
    size: Size,
    layout: Layout,
    /// The layout's text.
    outline: Vec<TokenId>,
    feature_token: TokenId,
}

impl Vision {
    /// The error says why this checkpoint takes no images.
    pub fn new(checkpoint: &Checkpoint, tokenizer: &Tokenizer, options: &Options) -> Result<Self, String> {
        let processor =
            ImageProcessor::read(checkpoint, options.image_pixel_budget.map_or(u64::MAX, |pixels| pixels as u64))?;
        let id = |name| tokenizer.id(name).ok_or_else(|| format!("the tokenizer has no {name} token"));
        let placeholder = id(processor.placeholder())?;
        let feature_token = id(processor.feature_token())?;
        // The numbers are Pillow's.
        let filter = match (checkpoint.image_processor["resample"].as_u64(), &processor) {
            (Some(1), _) | (None, ImageProcessor::Idefics3 { .. }) => FilterType::Lanczos3,
            (Some(2), _) | (None, ImageProcessor::Gemma3 { .. }) => FilterType::Bilinear,
            (Some(3) | None, _) => FilterType::CatmullRom,
            (Some(other), _) => return Err(format!("the checkpoint's resampling filter, {other}, is not supported")),
        };
        Ok(Self {
            processor,
            filter,
            max_pixels: options.max_image_pixels,
            recent: RecentTiles::default(),
            placeholder,
            feature_token,
        })
    }

    /// Gemma 3 sets an image between blank lines. They must be tokenised with the text, whose newlines they join.
    pub fn with_margins(&self, text: String) -> String {
        let ImageProcessor::Gemma3 { .. } = self.processor else { return text };
        let placeholder = self.processor.placeholder();
        text.replace(placeholder, &format!("\n\n{placeholder}\n\n"))
    }

    pub fn plan<'a>(&self, image: &'a Image, number: usize, tokenizer: &Tokenizer) -> Result<Planned<'a>, PromptError> {
        let unusable = |reason| PromptError::BadImage { number, reason };
        let size = file::measure(&image.bytes, self.max_pixels).map_err(unusable)?;
        let layout = self.processor.layout(size, image.detail).map_err(unusable)?;
        let outline = tokenizer.encode(&layout.text, Limit::default())?.tokens;
        Ok(Planned { image, number, size, layout, outline, feature_token: self.feature_token })
    }

    /// Appends the image's tokens, and gives the tiles that fill them.
    pub fn append(&self, planned: &Planned, tokens: &mut Vec<TokenId>) -> Result<Vec<Tile>, PromptError> {
        let Planned { image, layout, outline, .. } = planned;
        let mut runs = Vec::new();
        for &token in outline {
            let start = tokens.len();
            if token == self.feature_token {
                tokens.resize(start + layout.run_length, token);
                runs.push(start..tokens.len());
            } else {
                tokens.push(token);
            }
        }

        let tiles = self.recent.get_or_make(image, || self.cut(planned))?;
        let slots = runs.chunks(layout.runs_per_tile);
        Ok(tiles.into_iter().zip(slots).map(|(tile, slots)| Tile { slots: slots.to_vec(), ..tile }).collect())
    }

    /// Decodes the image into tiles, which have no slots yet.
    fn cut(&self, Planned { image, number, size, layout, .. }: &Planned) -> Result<Vec<Tile>, PromptError> {
        let decoded =
            file::decode(&image.bytes, *size).map_err(|reason| PromptError::BadImage { number: *number, reason })?;
        let mut whole = layout.sizes.iter().fold(decoded, |image, &size| pixels::resize(image, size, self.filter));
        let mut pieces = Vec::new();
        if let Some(side) = layout.split {
            for top in (0..whole.height()).step_by(side as usize) {
                let lefts = (0..whole.width()).step_by(side as usize);
                pieces.extend(lefts.map(|left| (Size::square(side), pixels::crop(&whole, left, top, side))));
            }
            whole = pixels::resize(whole, Size::square(side), self.filter);
        }
        pieces.push((Size { width: whole.width(), height: whole.height() }, whole.into_raw()));
        Ok(pieces.into_iter().map(|(size, rgb)| tile(size, rgb.into())).collect())
    }
}

impl Planned<'_> {
    /// How many pixels its tiles will hold.
    pub fn pixels(&self) -> u64 {
        self.layout.sizes.last().copied().into_iter().chain(self.layout.split.map(Size::square)).map(Size::area).sum()
    }

    /// A usual file is held twice over as it is turned or flattened, and a resized image twice as it is cut up.
    pub fn decoding_bytes(&self) -> usize {
        (8 * self.size.area() + 6 * self.pixels()) as usize
    }

    pub fn token_count(&self) -> usize {
        self.outline.iter().map(|&token| if token == self.feature_token { self.layout.run_length } else { 1 }).sum()
    }
}

fn tile(size: Size, rgb: Arc<[u8]>) -> Tile {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&size.width.to_le_bytes()).update(&size.height.to_le_bytes()).update(&rgb);
    let key = TileKey(hasher.finalize().into());
    Tile { key, width: size.width as usize, height: size.height as usize, rgb, slots: Vec::new() }
}
