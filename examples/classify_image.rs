//! Classifies an image with an ONNX model that was trained on ImageNet, such as ResNet-50:
//! `cargo run --release --example classify_image -- model.onnx photo.jpg`

use image::imageops::FilterType;
use strata_graph::graph::{Function, Tensor};

const SIDE: u32 = 224;
/// The mean and the deviation of each colour in ImageNet.
const COLOURS: [(f32, f32); 3] = [(0.485, 0.229), (0.456, 0.224), (0.406, 0.225)];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, photo] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: classify_image MODEL.onnx IMAGE".into());
    };
    let image = image::open(photo)?.resize_to_fill(SIDE, SIDE, FilterType::Triangle).to_rgb32f();
    let planes = COLOURS.iter().enumerate().flat_map(|(colour, (mean, deviation))| {
        image.pixels().map(move |pixel| (pixel[colour] - mean) / deviation)
    });
    let pixels = Tensor::from_f32(&[1, 3, SIDE as usize, SIDE as usize], planes.collect())?;

    let logits = Function::load(model)?.run(&[("pixel_values", pixels)])?["logits"].to_f32();
    let mut classes = Vec::from_iter(logits.into_iter().enumerate());
    classes.sort_by(|a, b| b.1.total_cmp(&a.1));
    classes.iter().take(5).for_each(|(class, logit)| println!("class {class}: {logit:.2}"));
    Ok(())
}
