//! How each model resizes an image and cuts it into tiles, and how it writes those in a prompt.

use super::pixels::{Filter, Pixels};
use super::{EncodedPrompt, Image, ImageSpan, Kind};

/// What transformers calls a model's processor, as far as it concerns images.
#[derive(Debug)]
pub(crate) struct ImageProcessor {
    pub(super) kind: Kind,
    pub(super) sizing: Sizing,
    pub(super) filter: Filter,
    /// The side of the square of pixels that becomes one token.
    pub(super) token_side: usize,
    /// The id that a prompt has at each position of an image.
    pub(super) token: u32,
}

/// The rule that gives the size of an image.
#[derive(Clone, Copy, Debug)]
pub(super) enum Sizing {
    /// Every image becomes a square of this side.
    Square(usize),
    /// The longer side becomes `longest_edge`, and the image is cut into squares of `side`. The
    /// whole image follows them as one more.
    Tiles { side: usize, longest_edge: usize },
    /// An image keeps its size, as long as that gives a number of tokens in this range.
    Native { min_tokens: usize, max_tokens: usize },
    /// An image gets the largest size that gives no more than this many tokens.
    Budget(usize),
}

impl Kind {
    /// Returns what the model's chat template writes for an image.
    pub(super) fn placeholder(self) -> &'static str {
        match self {
            Self::Idefics3 => "<image>",
            Self::Qwen => "<|vision_start|><|image_pad|><|vision_end|>",
            Self::Gemma3 => "<start_of_image>",
            Self::Gemma4 => "<|image|>",
        }
    }

    /// Returns the tokens before an image, at each of its positions, and after it.
    pub(super) fn tokens(self) -> [&'static str; 3] {
        match self {
            Self::Idefics3 => ["<fake_token_around_image>", "<image>", "<fake_token_around_image>"],
            Self::Qwen => ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
            Self::Gemma3 => ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
            Self::Gemma4 => ["<|image>", "<|image|>", "<image|>"],
        }
    }
}

impl ImageProcessor {
    /// Returns what the model's chat template writes for an image.
    pub fn placeholder(&self) -> &'static str {
        self.kind.placeholder()
    }

    /// Returns the text before each tile of an image, and then the text after the last.
    pub fn markup(&self, image: &Image) -> Vec<String> {
        let [open, _, close] = self.kind.tokens();
        match self.kind {
            Kind::Qwen | Kind::Gemma4 => vec![open.into(), close.into()],
            Kind::Gemma3 => vec![format!("\n\n{open}"), format!("{close}\n\n")],
            Kind::Idefics3 => {
                let [rows, columns] = self.cuts(image.size());
                let cut = |index: usize| {
                    let gap = if index > 0 && index.is_multiple_of(columns) { "\n" } else { "" };
                    format!("{gap}{open}<row_{}_col_{}>", index / columns + 1, index % columns + 1)
                };
                let gap = if rows > 0 { "\n\n" } else { "" };
                let whole = [format!("{gap}{open}<global-img>"), close.into()];
                (0..rows * columns).map(cut).chain(whole).collect()
            }
        }
    }

    /// Appends the tokens of one of an image's tiles.
    pub fn push_tile(&self, prompt: &mut EncodedPrompt, image: &Image, tile: usize) {
        let grid = self.grids(image.size())[tile];
        let span = ImageSpan { image: image.clone(), tile, start: prompt.tokens.len(), grid };
        prompt.tokens.resize(span.positions().end, self.token);
        prompt.images.push(span);
    }

    pub(super) fn max_tile_tokens(&self) -> usize {
        match self.sizing {
            Sizing::Square(side) | Sizing::Tiles { side, .. } => (side / self.token_side).pow(2),
            Sizing::Native { max_tokens, .. } | Sizing::Budget(max_tokens) => max_tokens,
        }
    }

    /// Returns the rows and columns of tokens in each tile of an image of this size.
    pub(super) fn grids(&self, size: [usize; 2]) -> Vec<[usize; 2]> {
        let [rows, columns] = self.cuts(size);
        vec![self.tile_size(size).map(|len| len / self.token_side); rows * columns + 1]
    }

    pub(super) fn tiles(&self, mut image: Pixels) -> Vec<Pixels> {
        let size = image.size;
        let mut tiles = Vec::new();
        if let Sizing::Tiles { side, longest_edge } = self.sizing {
            let cuts = self.cuts(size);
            image = image.resized(with_longest_edge(size, longest_edge), self.filter);
            image = image.resized(cuts.map(|count| count.max(1) * side), self.filter);
            tiles.extend((0..cuts[0] * cuts[1]).map(|index| {
                let rows = image.square([index / cuts[1] * side, index % cuts[1] * side], side);
                Pixels { size: [side; 2], rgb: Vec::from_iter(rows).concat() }
            }));
        }
        tiles.push(image.resized(self.tile_size(size), self.filter));
        tiles
    }

    /// Returns the rows and columns of tiles into which an image is cut, or zeros if it is not.
    fn cuts(&self, size: [usize; 2]) -> [usize; 2] {
        let Sizing::Tiles { side, longest_edge } = self.sizing else { return [0, 0] };
        let size = with_longest_edge(size, longest_edge);
        let whole_tiles = scaled_to(size, longest_edge.next_multiple_of(side));
        let counts = whole_tiles.map(|len| len.div_ceil(side).max(1));
        if counts == [1, 1] { [0, 0] } else { counts }
    }

    /// Returns the height and the width of each tile of an image.
    fn tile_size(&self, size: [usize; 2]) -> [usize; 2] {
        let exact = size.map(|len| len as f64 / self.token_side as f64);
        let scaled = |tokens: usize, round: fn(f64) -> f64| {
            let pixels = (tokens * self.token_side.pow(2)) as f64;
            let area = (size[0] * size[1]) as f64;
            // The order of the arithmetic is each processor's own, since it decides close cases.
            size.map(|len| match self.sizing {
                Sizing::Native { .. } if pixels < area => len as f64 / (area / pixels).sqrt(),
                _ => len as f64 * (pixels / area).sqrt(),
            })
            .map(|len| round(len / self.token_side as f64) as usize)
        };
        let grid = match self.sizing {
            Sizing::Square(side) | Sizing::Tiles { side, .. } => return [side; 2],
            Sizing::Budget(tokens) => scaled(tokens, f64::floor),
            Sizing::Native { min_tokens, max_tokens } => {
                let nearest = exact.map(|len| len.round_ties_even() as usize);
                match nearest[0] * nearest[1] {
                    tokens if tokens > max_tokens => scaled(max_tokens, f64::floor),
                    tokens if tokens < min_tokens => scaled(min_tokens, f64::ceil),
                    _ => nearest,
                }
            }
        };
        // A very thin image is one token across, and no longer than the tower allows.
        let most = self.max_tile_tokens();
        let rows = grid[0].clamp(1, most);
        [rows, grid[1].clamp(1, most / rows)].map(|tokens| tokens * self.token_side)
    }
}

/// Scales a size so that its longer side is `edge`, and rounds the other side down.
fn scaled_to([height, width]: [usize; 2], edge: usize) -> [usize; 2] {
    let aspect = width as f64 / height as f64;
    match width >= height {
        true => [(edge as f64 / aspect) as usize, edge],
        false => [edge, (edge as f64 * aspect) as usize],
    }
}

/// Does as [`scaled_to`] does, and then rounds the shorter side up to an even length.
fn with_longest_edge(size: [usize; 2], edge: usize) -> [usize; 2] {
    scaled_to(size, edge).map(|len| len.next_multiple_of(2).clamp(1, edge))
}
