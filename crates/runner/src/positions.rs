//! Rotary positions, which follow from the prompt and from what has been trimmed.
//!
//! A text token moves the position on by one. The features of an image that is laid out in two dimensions all start
//! from one position, and its last moves that on by the image's longer side. A trim closes the gap that it leaves, so a
//! sequence never reaches a position that the model was not trained on.

use std::ops::Range;

use tailrace_models::VisionTower;
use tailrace_types::{Chunk, Prompt, Tile};

/// Consecutive tokens that take rows of a tile's encoding instead of an embedding.
pub(crate) struct ImageTokens<'a> {
    pub tokens: Range<usize>,
    pub tile: &'a Tile,
    pub features: Range<usize>,
}

/// Those among `tokens`, in order.
pub(crate) fn image_tokens(prompt: &Prompt, tokens: Range<usize>) -> Vec<ImageTokens<'_>> {
    let mut all = Vec::new();
    for tile in &prompt.tiles {
        let mut first_feature = 0;
        for slot in &tile.slots {
            let inside = slot.start.max(tokens.start)..slot.end.min(tokens.end);
            if !inside.is_empty() {
                let first = first_feature + inside.start - slot.start;
                all.push(ImageTokens { features: first..first + inside.len(), tokens: inside, tile });
            }
            first_feature += slot.len();
        }
    }
    all
}

/// How far these tokens move the position on.
pub(crate) fn distance(prompt: &Prompt, tokens: Range<usize>, tower: Option<&VisionTower>) -> i32 {
    let mut distance = tokens.len();
    for (image, [rows, columns]) in spatial(prompt, tokens, tower) {
        distance -= image.tokens.len();
        if image.features.end == rows * columns {
            distance += rows.max(columns);
        }
    }
    distance as i32
}

/// Time, row and column of each of the chunk's tokens.
pub(crate) fn positions(chunk: &Chunk, tower: Option<&VisionTower>) -> Vec<[i32; 3]> {
    let prompt = &chunk.prompt;
    // Each token's offset on the three axes, and how far it moves the position on.
    let mut places = vec![([0; 3], 1); chunk.token_count()];
    for (image, [rows, columns]) in spatial(prompt, chunk.start..chunk.start + places.len(), tower) {
        for (place, feature) in places[image.tokens.start - chunk.start..].iter_mut().zip(image.features) {
            let advance = if feature + 1 == rows * columns { rows.max(columns) } else { 0 };
            *place = ([0, feature / columns, feature % columns], advance);
        }
    }
    let mut position = distance(prompt, 0..chunk.start, tower) - distance(prompt, chunk.trimmed.clone(), tower);
    let positions = places.into_iter().map(|(offsets, advance)| {
        // A negative row picks LongRoPE's short frequencies.
        let own =
            if chunk.is_short { [position, -1, position] } else { offsets.map(|offset| position + offset as i32) };
        position += advance as i32;
        own
    });
    positions.collect()
}

/// The image tokens that are laid out in two dimensions, with their tile's rows and columns.
fn spatial<'a>(
    prompt: &'a Prompt,
    tokens: Range<usize>,
    tower: Option<&'a VisionTower>,
) -> impl Iterator<Item = (ImageTokens<'a>, [usize; 2])> {
    image_tokens(prompt, tokens).into_iter().filter_map(move |image| {
        let grid = tower?.feature_grid(image.tile)?;
        Some((image, grid))
    })
}
