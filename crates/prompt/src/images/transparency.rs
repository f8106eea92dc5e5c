//! Puts an image with transparent parts on a ground against which it shows.

use image::{RgbImage, RgbaImage};

/// Channels past these are too close to white, or to black, to be read against it.
const LIGHT: u8 = 200;
const DARK: u8 = 55;
/// A colour matters once it makes up one part in this many of the outline.
const NOTABLE_SHARE: u64 = 10;

pub(super) fn flatten(image: &RgbaImage) -> RgbImage {
    let ground = u32::from(ground(image));
    let mut flat = RgbImage::new(image.width(), image.height());
    for (pixel, [red, green, blue, alpha]) in flat.as_chunks_mut().0.iter_mut().zip(image.as_chunks().0) {
        let alpha = u32::from(*alpha);
        *pixel =
            [red, green, blue].map(|&value| ((u32::from(value) * alpha + ground * (255 - alpha) + 127) / 255) as u8);
    }
    flat
}

/// White, as in transformers, unless the outline of what is drawn would be lost on it. Only the outline counts: the
/// inside of an opaque shape shows on any ground.
fn ground(image: &RgbaImage) -> u8 {
    let pixels = image.as_chunks::<4>().0;
    let across = pixels.iter().zip(&pixels[1..]);
    let down = pixels.iter().zip(&pixels[image.width() as usize..]);
    let [mut outline, mut light, mut dark] = [0; 3];
    for (one, other) in across.chain(down) {
        let step = u64::from(one[3].abs_diff(other[3]));
        let colour = if one[3] > other[3] { &one[..3] } else { &other[..3] };
        outline += step;
        light += step * u64::from(colour.iter().all(|&value| value > LIGHT));
        dark += step * u64::from(colour.iter().all(|&value| value < DARK));
    }
    match (light * NOTABLE_SHARE > outline, dark * NOTABLE_SHARE > outline) {
        (false, _) => 255,
        (true, false) => 0,
        (true, true) => 128,
    }
}
