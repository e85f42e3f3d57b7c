//! A decoded image, and its resizing.
//!
//! Models were trained on images that Pillow or torchvision resized. Those work in fixed point, and
//! round to 8 bits after each axis. The `image` crate does neither, and so gives other pixels.

use std::f64::consts::PI;

use rayon::prelude::*;

/// An image in 8-bit RGB, row by row.
#[derive(Clone, PartialEq, Eq)]
pub struct Pixels {
    /// The height and the width.
    pub(super) size: [usize; 2],
    pub(super) rgb: Vec<u8>,
}

/// The filter with which an image is resampled.
#[derive(Clone, Copy, Debug)]
pub(super) enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    /// Returns the distance beyond which the filter is zero.
    fn support(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let x = distance.abs();
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match self {
            _ if x >= self.support() => 0.0,
            Self::Bilinear => 1.0 - x,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// The weights that resample one axis.
struct Taps {
    /// For each new pixel, the first old pixel that it reads, and the weights from there on.
    each: Vec<(usize, Vec<i32>)>,
    /// The bits after the point in a weight.
    precision: u32,
}

impl Taps {
    fn new(filter: Filter, from: usize, to: usize) -> Self {
        let scale = from as f64 / to as f64;
        // A filter is widened to shrink an image, so that every pixel counts.
        let stretch = scale.max(1.0);
        let support = filter.support() * stretch;
        let exact = Vec::from_iter((0..to).map(|index| {
            let centre = (index as f64 + 0.5) * scale;
            let first = (centre - support + 0.5) as usize;
            let end = from.min((centre + support + 0.5) as usize);
            let weight = |old: usize| filter.weight((old as f64 + 0.5 - centre) / stretch);
            let sum: f64 = (first..end).map(weight).sum();
            (first, Vec::from_iter((first..end).map(|old| weight(old) / sum)))
        }));
        let largest = exact.iter().flat_map(|(_, weights)| weights).fold(0.0, |a, &b| b.max(a));
        let fixed = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round() as i32;
        let precision = (1..=22).rfind(|&bits| fixed(largest, bits) < 1 << 15).unwrap_or(1);
        let each = exact.into_iter().map(|(first, weights)| {
            (first, weights.into_iter().map(|weight| fixed(weight, precision)).collect())
        });
        Self { each: each.collect(), precision }
    }

    fn to_byte(&self, sum: i32) -> u8 {
        ((sum + (1 << (self.precision - 1))) >> self.precision).clamp(0, 255) as u8
    }
}

impl Pixels {
    /// Returns the image at another height and width.
    pub(super) fn resized(self, [height, width]: [usize; 2], filter: Filter) -> Self {
        // Widening a very tall image first could take gigabytes.
        if self.size[0].saturating_mul(width) > super::Image::MAX_PIXELS {
            return self.with_height(height, filter).with_width(width, filter);
        }
        self.with_width(width, filter).with_height(height, filter)
    }

    fn with_width(self, width: usize, filter: Filter) -> Self {
        let [height, old_width] = self.size;
        if width == old_width {
            return self;
        }
        let taps = Taps::new(filter, old_width, width);
        let mut rgb = vec![0; 3 * height * width];
        rgb.par_chunks_mut(3 * width).zip(self.rgb.par_chunks(3 * old_width)).for_each(|rows| {
            let old = rows.1.as_chunks::<3>().0;
            for (new, (first, weights)) in rows.0.as_chunks_mut().0.iter_mut().zip(&taps.each) {
                let mut sums = [0; 3];
                for (&[red, green, blue], weight) in old[*first..].iter().zip(weights) {
                    sums[0] += i32::from(red) * weight;
                    sums[1] += i32::from(green) * weight;
                    sums[2] += i32::from(blue) * weight;
                }
                *new = sums.map(|sum| taps.to_byte(sum));
            }
        });
        Self { size: [height, width], rgb }
    }

    fn with_height(self, height: usize, filter: Filter) -> Self {
        let [old_height, width] = self.size;
        if height == old_height {
            return self;
        }
        let taps = Taps::new(filter, old_height, height);
        let mut rgb = vec![0; 3 * height * width];
        rgb.par_chunks_mut(3 * width).zip(&taps.each).for_each(|(new, (first, weights))| {
            let mut sums = vec![0; new.len()];
            for (old, weight) in self.rgb[first * new.len()..].chunks(new.len()).zip(weights) {
                sums.iter_mut().zip(old).for_each(|(sum, &x)| *sum += i32::from(x) * weight);
            }
            new.iter_mut().zip(sums).for_each(|(x, sum)| *x = taps.to_byte(sum));
        });
        Self { size: [height, width], rgb }
    }

    /// Returns the rows of the square of `side` pixels whose corner is at `top` and `left`.
    pub(super) fn square(
        &self,
        [top, left]: [usize; 2],
        side: usize,
    ) -> impl Iterator<Item = &[u8]> {
        let rows = self.rgb.chunks(3 * self.size[1]).skip(top).take(side);
        rows.map(move |row| &row[3 * left..3 * (left + side)])
    }
}
