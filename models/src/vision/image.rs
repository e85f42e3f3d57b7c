//! An image file in memory, and its decoding.

use std::fmt;
use std::fs::File;
use std::io::{Cursor, Read};
use std::path::Path;
use std::sync::Arc;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};
use sha2::{Digest, Sha256};

use super::pixels::Pixels;
use crate::error::{Error, Result};

/// The SHA-256 of an image's file.
pub type ImageDigest = [u8; 32];

/// A PNG, JPEG or WebP file that is known to decode. It holds the file and not the pixels, and
/// clones share it.
#[derive(Clone)]
pub struct Image {
    bytes: Arc<[u8]>,
    digest: ImageDigest,
    size: [usize; 2],
}

impl Image {
    /// The most pixels in an image, such as 8192 x 8192.
    pub const MAX_PIXELS: usize = 1 << 26;
    /// The most bytes in its file.
    pub const MAX_BYTES: usize = 256 << 20;

    /// Reads and checks a file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = Self::read_file(path)?;
        Self::new(bytes, |_| false).map_err(|why| Error::invalid(path.display(), why))
    }

    /// Checks the contents of a file.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        Self::from_bytes_unless_known(bytes, |_| false)
    }

    /// Does as [`Self::from_bytes`] does, but reads only the header of a file that `is_known` says
    /// has passed before.
    #[doc(hidden)]
    pub fn from_bytes_unless_known(
        bytes: Vec<u8>,
        is_known: impl FnOnce(&ImageDigest) -> bool,
    ) -> Result<Self> {
        Self::new(bytes, is_known).map_err(|why| Error::invalid("image", why))
    }

    /// Reads a file, or enough of it to show that it is past [`Self::MAX_BYTES`].
    #[doc(hidden)]
    pub fn read_file(path: &Path) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = |file: File| file.take(Self::MAX_BYTES as u64 + 1).read_to_end(&mut bytes);
        File::open(path).and_then(read).map_err(Error::io(path))?;
        Ok(bytes)
    }

    fn new(bytes: Vec<u8>, is_known: impl FnOnce(&ImageDigest) -> bool) -> Result<Self, String> {
        if bytes.len() > Self::MAX_BYTES {
            return Err(format!("the file is past the limit of {} MiB", Self::MAX_BYTES >> 20));
        }
        let (decoder, orientation) = decoder(&bytes)?;
        let (width, height) = decoder.dimensions();
        let size = match orientation {
            Orientation::Rotate90
            | Orientation::Rotate270
            | Orientation::Rotate90FlipH
            | Orientation::Rotate270FlipH => [width, height],
            _ => [height, width],
        };
        let digest = Sha256::digest(&bytes).into();
        if !is_known(&digest) {
            DynamicImage::from_decoder(decoder).map_err(damaged)?;
        } else {
            drop(decoder);
        }
        Ok(Self { bytes: bytes.into(), digest, size: size.map(|len| len as usize) })
    }

    /// Returns the file's contents.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn digest(&self) -> &ImageDigest {
        &self.digest
    }

    /// Returns the height and the width, once the image is upright.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// Returns the upright image in 8-bit RGB, on white where it is transparent.
    pub(super) fn decode(&self) -> Result<Pixels> {
        let decode = || {
            let (decoder, orientation) = decoder(&self.bytes)?;
            let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
            image.apply_orientation(orientation);
            Ok(image)
        };
        let image = decode().map_err(|why: String| Error::invalid("image", why))?;
        let rgb = match image.color().has_alpha() {
            true => image.into_rgba8().as_chunks().0.iter().flat_map(on_white).collect(),
            false => image.into_rgb8().into_raw(),
        };
        Ok(Pixels { size: self.size, rgb })
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Image({} x {})", self.size[1], self.size[0])
    }
}

/// Reads a file's header, and refuses an image that is too large before any pixel is decoded.
fn decoder(bytes: &[u8]) -> Result<(impl ImageDecoder, Orientation), String> {
    let is_supported =
        |format: &_| matches!(format, ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::WebP);
    let format = image::guess_format(bytes).ok().filter(is_supported);
    let format = format.ok_or("this is not a PNG, JPEG or WebP file")?;
    let reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    if !(1..=Image::MAX_PIXELS as u64).contains(&(u64::from(width) * u64::from(height))) {
        let limit = Image::MAX_PIXELS;
        return Err(format!("it has {width} x {height} pixels, and the limit is {limit} in all"));
    }
    // The decoder fills in what a JPEG lacks, and says nothing.
    if format == ImageFormat::Jpeg && !has_jpeg_end(bytes) {
        return Err(damaged("it ends before its last pixel"));
    }
    // Viewers show an image whose EXIF data is unreadable as it is stored.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((decoder, orientation))
}

/// Returns whether a JPEG has its end marker. A thumbnail before the pixels has one of its own, and
/// phones add data after it.
fn has_jpeg_end(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END: [u8; 2] = [0xff, 0xd9];
    let mut rest = bytes.get(2..).unwrap_or_default();
    loop {
        rest = match *rest {
            [0xff, START_OF_SCAN, ..] => return rest.windows(2).any(|pair| pair == END),
            [0xff, 0xc0..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ..] => &rest[1..],
            [] => return false,
        };
    }
}

fn damaged(why: impl fmt::Display) -> String {
    format!("the file is cut off or damaged: {why}")
}

fn on_white(&[red, green, blue, alpha]: &[u8; 4]) -> [u8; 3] {
    let alpha = u32::from(alpha);
    [red, green, blue].map(|x| ((u32::from(x) * alpha + 255 * (255 - alpha) + 127) / 255) as u8)
}
