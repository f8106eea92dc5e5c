"""Saves one picture in the ways that cameras and editors do, each beside the pixels that Pillow reads from it.

Usage: image_files.py OUT_FOLDER
"""

import sys
from pathlib import Path
from typing import Any

from images import picture, small_processors
from PIL import ExifTags, Image, ImageOps


def main() -> None:
    out = Path(sys.argv[1])
    # Pixtral's image processor leaves an image of this size as it is.
    small_processors()["mistral3"].save_pretrained(out)
    (out / "config.json").write_text('{"model_type": "mistral3", "vision_config": {}}')
    source, turned = picture(70, 49).resize((280, 196)), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    files: dict[str, tuple[str, dict[str, Any]]] = {
        "444.jpg": ("RGB", {"subsampling": "4:4:4"}),
        "422.jpg": ("RGB", {"subsampling": "4:2:2"}),
        "420.jpg": ("RGB", {"subsampling": "4:2:0"}),
        "progressive.jpg": ("RGB", {"progressive": True}),
        "turned.jpg": ("RGB", {"exif": turned}),
        "grey.jpg": ("L", {}),
        "cmyk.jpg": ("CMYK", {}),
        "lossy.webp": ("RGB", {}),
        "turned.webp": ("RGB", {"lossless": True, "exif": turned}),
        "turned.png": ("RGB", {"exif": turned}),
        "plain.tiff": ("RGB", {}),
        "turned.tiff": ("RGB", {"compression": "tiff_lzw", "exif": turned}),
        "cmyk.tiff": ("CMYK", {}),
        "palette.gif": ("P", {}),
        "palette.bmp": ("P", {}),
    }
    (out / "files").mkdir()
    for name, (mode, options) in files.items():
        source.convert(mode).save(out / "files" / name, **options)
        upright = ImageOps.exif_transpose(Image.open(out / "files" / name))
        (out / f"{name}.rgb").write_bytes(upright.convert("RGB").tobytes())


if __name__ == "__main__":
    main()
