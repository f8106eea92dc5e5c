//! Sizes, resizing and cropping.

use fast_image_resize::{
    FilterType, ResizeAlg, ResizeOptions, Resizer,
    images::{TypedImage, TypedImageRef},
    pixels::U8x3,
};
use image::RgbImage;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Size {
    pub width: u32,
    pub height: u32,
}

impl Size {
    pub fn square(side: u32) -> Self {
        Self { width: side, height: side }
    }

    pub fn map(self, side: impl Fn(u32) -> u32) -> Self {
        Self { width: side(self.width), height: side(self.height) }
    }

    pub fn area(self) -> u64 {
        u64::from(self.width) * u64::from(self.height)
    }

    pub fn longest(self) -> u32 {
        self.width.max(self.height)
    }
}

/// Across and then down, with 8-bit rounding in between, as Pillow and torchvision do it.
pub(super) fn resize(image: RgbImage, size: Size, filter: FilterType) -> RgbImage {
    let height = image.height();
    resize_once(resize_once(image, Size { height, ..size }, filter), size, filter)
}

fn resize_once(image: RgbImage, Size { width, height }: Size, filter: FilterType) -> RgbImage {
    const SIZED: &str = "an RGB image's buffer has three bytes a pixel";
    if image.dimensions() == (width, height) {
        return image;
    }
    let mut resized = RgbImage::new(width, height);
    let source = TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), &image).expect(SIZED);
    let mut target = TypedImage::<U8x3>::from_buffer(width, height, &mut resized).expect(SIZED);
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    Resizer::new().resize_typed(&source, &mut target, &options).expect("nothing is cropped");
    resized
}

/// The rows of the square whose corner is at (`left`, `top`).
pub(super) fn crop(image: &RgbImage, left: u32, top: u32, side: u32) -> Vec<u8> {
    let rows = image.chunks_exact(image.width() as usize * 3).skip(top as usize).take(side as usize);
    rows.map(|row| &row[left as usize * 3..][..side as usize * 3]).collect::<Vec<_>>().concat()
}
