//! `bench --image`: measures the time to encode an image.

use std::path::Path;
use std::time::Duration;

use serde_json::json;
use strata_engine::ImageEncoding;
use strata_graph::{Image, Settings};

use crate::failure::Result;
use crate::io::console::{Progress, print_line, print_table};
use crate::io::npy_rows::RowWriter;
use crate::load;

/// Encodes the image `repeats` times, after one run that loads the tower. `output` gets the
/// embeddings.
pub fn main(
    settings: &Settings,
    image: &Path,
    output: Option<&Path>,
    repeats: u16,
    is_json: bool,
) -> Result {
    let image = Image::open(image)?;
    let setup = load::setup(settings)?;
    setup.checkpoint.vision()?;
    let mut engine = setup.engine()?;
    let mut progress = Progress::counting("runs");
    let first = engine.encode_image(&image)?;
    let mut times = Vec::new();
    for done in 0..repeats {
        progress.show("bench", done.into(), repeats.into());
        let ImageEncoding { preprocessing, tower, .. } = engine.encode_image(&image)?;
        times.push([preprocessing, tower]);
    }
    drop(progress);
    if let Some(path) = output {
        let mut file = RowWriter::create(path)?;
        let mut rows = first.embeddings.chunks(first.embeddings.len() / first.tokens);
        rows.try_for_each(|row| file.push(row))?;
    }

    let [preprocessing, tower] = [0, 1].map(|part| sorted_ms(times.iter().map(|both| both[part])));
    let median = |sorted: &[f64]| sorted[sorted.len() / 2];
    let device = engine.tower_device().unwrap_or(engine.device()).info();
    let ImageEncoding { tokens, tiles, .. } = first;
    if is_json {
        return print_line(json!({
            "backend": device.backend,
            "device": device.name,
            "image_tokens": tokens,
            "tiles": tiles,
            "preprocessing_ms": median(&preprocessing),
            "tower_ms": median(&tower),
            "tower_runs": tower,
        }));
    }
    print_line(format_args!("{device}, tokens {tokens}, tiles {tiles}"))?;
    let rows = [("preprocessing", preprocessing), ("tower", tower)].map(|(name, sorted)| {
        let figures = [median(&sorted), sorted[0], sorted[sorted.len() - 1]];
        [name.into()].into_iter().chain(figures.map(|ms| format!("{ms:.1}"))).collect()
    });
    print_table(&["", "median ms", "lowest", "highest"], rows)
}

fn sorted_ms(times: impl Iterator<Item = Duration>) -> Vec<f64> {
    let mut milliseconds = Vec::from_iter(times.map(|time| time.as_secs_f64() * 1e3));
    milliseconds.sort_by(f64::total_cmp);
    milliseconds
}
