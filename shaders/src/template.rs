//! The WGSL templates, and rendering them with typed parameters.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior, Value};
use parking_lot::Mutex;
use serde::{Serialize, Serializer};
use strata_core::{Error, Result};

use crate::plan::Shader;

/// The parameters of a kernel's template. Each field is a variable of that template.
pub(crate) trait Template: Serialize {
    /// The template's path under `wgsl/`, without the extension.
    const PATH: &'static str;

    /// Returns the kernel's name, which is the last part of its path.
    fn name() -> &'static str {
        Self::PATH.rsplit_once('/').map_or(Self::PATH, |(_, name)| name)
    }
}

/// A template parameter that renders as an exact WGSL literal of type `f32`.
#[derive(Clone, Copy)]
pub(crate) struct Float(pub f32);

impl std::fmt::Display for Float {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "({:e}f)", self.0)
    }
}

impl Serialize for Float {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Embeds the named files of each folder under `wgsl/`, as pairs of path and source.
macro_rules! embed {
    ($($folder:literal: $($name:literal)*,)*) => {
        [$($((
            concat!($folder, "/", $name, ".wgsl"),
            include_str!(concat!("../wgsl/", $folder, "/", $name, ".wgsl")),
        ),)*)*]
    };
}

static TEMPLATES: LazyLock<Result<Environment, minijinja::Error>> = LazyLock::new(|| {
    let mut templates = Environment::new();
    templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    templates.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    for (path, source) in embed!(
        "attention": "attention" "attention_join" "flash" "flash_hopper" "flash_plain" "heads"
            "top_blocks",
        "batched": "batch_attention" "direct" "sgemm" "sgemm_join",
        "elementwise": "block_mean" "concat" "gather" "map" "mix" "pick" "rotations",
        "matmul": "gemm" "gemm_hopper" "gemm_join" "gemm_plain" "gemm_skinny" "group" "matvec"
            "prepare" "round",
        "recurrent": "convolve" "delta_chunks" "delta_overlaps" "delta_rule" "selective_scan",
        "reduce": "route" "rows",
        "sample": "edit_logits" "sample" "sample_scan",
        "weights": "gather_weight" "join" "repack" "scatter",
        "formats": "f8" "float" "fp4" "iq1" "iq2" "iq3" "iq4" "q2_0" "q2_k" "q3_k" "q4_k_q5_k"
            "q4_q5" "q4_z" "q6_k" "q8_0",
        "lib": "choose_bin" "codebooks" "delta" "dot" "flash" "formats" "halves" "header" "hopper"
            "inputs" "int8" "keys" "logits" "macros" "math" "matrices" "ptx" "rank" "segments"
            "segments_main" "window",
    ) {
        templates.add_template(path, source)?;
    }
    Ok(templates)
});

/// The shaders rendered so far. A model's layers mostly have the same shapes, so they share them.
#[derive(Default)]
pub(crate) struct ShaderCache(Mutex<HashMap<String, Arc<Shader>>>);

impl ShaderCache {
    /// Returns the shader for these parameters, and renders it if it is new.
    pub fn render<T: Template>(&self, params: &T) -> Result<Arc<Shader>> {
        let name = T::name();
        let variables = Value::from(Serde(params));
        let key = format!("{name} {variables}");
        if let Some(shader) = self.0.lock().get(&key) {
            return Ok(shader.clone());
        }
        let broken = |error: &_| Error::Internal(format!("kernel {name} is broken: {error:#}"));
        let templates = TEMPLATES.as_ref().map_err(broken)?;
        let template = templates.get_template(&format!("{}.wgsl", T::PATH));
        let source = template.and_then(|template| template.render(variables));
        let shader = Shader { name, source: source.map_err(|error| broken(&error))? };
        Ok(self.0.lock().entry(key).or_insert(Arc::new(shader)).clone())
    }
}
