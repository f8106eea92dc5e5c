//! Reads image files.

use std::io::Cursor;

use hpvcd::HeicSettings;
use image::{
    DynamicImage, GrayImage, ImageDecoder, ImageError, ImageFormat, ImageReader, RgbImage, metadata::Orientation,
};

use super::{pixels::Size, transparency::flatten};

const FORMATS: &str = "JPEG, PNG, WebP, GIF, BMP, TIFF or HEIC";
/// It bounds the image between the two passes of a resize, which a limit on pixels does not.
const MAX_SIDE: u32 = 65_535;
const MAX_PIXELS: u64 = 64 << 20;
/// A JPEG may have more, because one past `MAX_PIXELS` is decoded at a quarter of its width and height.
const MAX_JPEG_PIXELS: u64 = 128 << 20;
const JPEG_REDUCTION: u32 = 4;

/// The upright size, from the file's header alone.
pub(super) fn measure(bytes: &[u8], max_pixels: Option<u64>) -> Result<Size, String> {
    let size = if is_heic(bytes) {
        let info = hpvcd::read_heic_info(bytes).map_err(undecodable)?;
        Size { width: info.width, height: info.height }
    } else {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let (decoder, orientation) = open(bytes)?;
        let (width, height) = decoder.dimensions();
        match orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => Size { width: height, height: width },
            _ => Size { width, height },
        }
    };
    let max_pixels = max_pixels.unwrap_or(if is_jpeg(bytes) { MAX_JPEG_PIXELS } else { MAX_PIXELS });
    if size.area() == 0 || size.area() > max_pixels || size.longest() > MAX_SIDE {
        let Size { width, height } = size;
        return Err(format!(
            "it is {width}x{height}, but an image may have from 1 to {max_pixels} pixels, and {MAX_SIDE} on a side"
        ));
    }
    Ok(size)
}

/// Upright and opaque, in three 8-bit channels. `size` is what [`measure`] gave.
pub(super) fn decode(bytes: &[u8], size: Size) -> Result<RgbImage, String> {
    if is_heic(bytes) {
        return decode_heic(bytes);
    }
    let (decoder, orientation) = open(bytes)?;
    let mut image = match is_jpeg(bytes) && size.area() > MAX_PIXELS {
        true => decode_reduced_jpeg(bytes, decoder.dimensions())?,
        false => DynamicImage::from_decoder(decoder).map_err(describe)?,
    };
    image.apply_orientation(orientation);
    Ok(if image.has_alpha() { flatten(&image.into_rgba8()) } else { image.into_rgb8() })
}

fn is_jpeg(bytes: &[u8]) -> bool {
    image::guess_format(bytes).is_ok_and(|format| format == ImageFormat::Jpeg)
}

/// By the major brand of its `ftyp` box.
fn is_heic(bytes: &[u8]) -> bool {
    matches!(bytes.get(4..12), Some(b"ftypheic" | b"ftypheix" | b"ftypmif1"))
}

fn open(bytes: &[u8]) -> Result<(impl ImageDecoder, Orientation), String> {
    if matches!(bytes.get(4..12), Some(b"ftypavif" | b"ftypavis")) {
        return Err(format!("it is an AVIF file, which is not supported; send {FORMATS}"));
    }
    let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format().map_err(|error| error.to_string())?;
    let mut decoder = reader.into_decoder().map_err(describe)?;
    // Some writers keep JPEG's header on the EXIF of other formats, and the library then finds no orientation.
    let exif = decoder.exif_metadata().ok().flatten();
    let headed = exif.and_then(|exif| Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0")?));
    // Viewers show an image whose metadata is damaged.
    let orientation = headed.or_else(|| decoder.orientation().ok()).unwrap_or(Orientation::NoTransforms);
    Ok((decoder, orientation))
}

/// The `image` crate can decode only at full size.
fn decode_reduced_jpeg(bytes: &[u8], (width, height): (u32, u32)) -> Result<DynamicImage, String> {
    let mut decoder = jpeg_decoder::Decoder::new(bytes);
    let [width, height] = [width, height].map(|side| side.div_ceil(JPEG_REDUCTION) as u16);
    let (width, height) = decoder.scale(width, height).map_err(undecodable)?;
    let pixels = decoder.decode().map_err(undecodable)?;
    let image = match decoder.info().map(|info| info.pixel_format) {
        Some(jpeg_decoder::PixelFormat::RGB24) => {
            RgbImage::from_raw(width.into(), height.into(), pixels).map(Into::into)
        }
        Some(jpeg_decoder::PixelFormat::L8) => GrayImage::from_raw(width.into(), height.into(), pixels).map(Into::into),
        _ => None,
    };
    image.ok_or_else(|| format!("a JPEG of over {MAX_PIXELS} pixels must be 8-bit RGB or grey"))
}

fn decode_heic(bytes: &[u8]) -> Result<RgbImage, String> {
    let settings = HeicSettings::new().with_threads(1);
    let image = hpvcd::decode_heic_rgb8_with_settings(bytes, &settings).map_err(undecodable)?;
    RgbImage::from_raw(image.width, image.height, image.pixels).ok_or_else(|| undecodable("pixels are missing"))
}

fn describe(error: ImageError) -> String {
    match error {
        ImageError::Unsupported(error) => format!("it is not a usable {FORMATS} file ({error})"),
        other => undecodable(other),
    }
}

fn undecodable(cause: impl std::fmt::Display) -> String {
    format!("it cannot be decoded: {cause}")
}
