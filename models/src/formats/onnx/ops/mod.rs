//! The translation of each ONNX op that is supported.

mod attention;
mod elementwise;
mod indexing;
mod networks;
mod quantized;
mod reductions;
mod resize;
mod shapes;
mod windows;

use super::Imported;
use super::array::Array;
use super::call::Call;

/// A function that gives a node's outputs.
type Translate = Box<dyn Fn(&Call) -> Imported<Vec<Array>>>;
/// One that gives the only output.
type Single = fn(&Call) -> Imported<Array>;

/// Returns the translation of an op. One outside the default domain has its domain before its name.
pub(super) fn find(op: &str) -> Option<Translate> {
    let several: fn(&Call) -> Imported<Vec<Array>> = match op {
        "DynamicQuantizeLinear" => quantized::dynamic_quantize,
        "LayerNormalization" => networks::layer_norm,
        "Split" => shapes::split,
        "TopK" => reductions::top_k,
        _ => {
            let modules = [
                attention::find,
                elementwise::find,
                indexing::find,
                networks::find,
                quantized::find,
                reductions::find,
                resize::find,
                shapes::find,
                windows::find,
            ];
            let single = modules.into_iter().find_map(|find| find(op))?;
            return Some(Box::new(move |call| Ok(vec![single(call)?])));
        }
    };
    Some(Box::new(several))
}
