//! The linear layer, with a matrix of its own or with rows of a fused one.

use strata_core::{Builder, Value, dims};

use super::lora::adapt_product;
use super::params::Params;
use crate::error::Result;

/// A linear layer: `x` times the transpose of a matrix, plus an optional bias.
///
/// It reads `NAME.weight` `[out_features, in_features]`, in any float or quantized type, and with a
/// bias `NAME.bias` `[out_features]`. Any `NAME.scale` multiplies the matrix, or each of its rows.
///
/// ```
/// use strata_core::{Builder, DType, Tensor, dims};
/// use strata_models::nn::{Linear, Params, StateDict};
///
/// let tensors = StateDict::from_iter([("proj.weight", Tensor::from_f32(&[3, 2], vec![0.5; 6])?)]);
/// let g = Builder::new();
/// let x = g.input("x", DType::F32, dims!["tokens", 2])?;
/// let y = Linear::new(2, 3).forward(&g, &Params::new(&g, &tensors), "proj", x)?;
/// assert_eq!(g.type_of(y)?.shape, dims!["tokens", 3]);
/// # Ok::<(), strata_models::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Linear {
    in_features: usize,
    out_features: usize,
    bias: bool,
    fused: Option<FusedMatrix>,
}

/// A matrix that holds the rows of several linear layers, and the place of one of them in it.
#[derive(Clone, Debug)]
struct FusedMatrix {
    name: String,
    rows: usize,
    first_row: usize,
}

impl Linear {
    /// Returns a layer without a bias.
    pub fn new(in_features: usize, out_features: usize) -> Self {
        Self { in_features, out_features, bias: false, fused: None }
    }

    /// Returns layers with the same input, whose rows may be stored one after another in the matrix
    /// `name`, as Q, K and V often are. Without such a matrix, each layer reads its own.
    ///
    /// Taking rows copies nothing, and a quantized matrix stays quantized.
    pub fn fused<const N: usize>(
        name: &str,
        in_features: usize,
        out_features: [usize; N],
    ) -> [Self; N] {
        let rows = out_features.iter().sum();
        std::array::from_fn(|part| {
            let first_row = out_features[..part].iter().sum();
            let fused = Some(FusedMatrix { name: name.to_owned(), rows, first_row });
            Self { fused, ..Self::new(in_features, out_features[part]) }
        })
    }

    /// Returns the layer with or without a bias.
    pub fn with_bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Adds the layer to `g`, with the tensors under `name`.
    pub fn forward(&self, g: &Builder, w: &Params, name: &str, x: Value) -> Result<Value> {
        let _scope = g.scope(name);
        let fused = self.fused.as_ref().filter(|fused| w.has_weight(&fused.name));
        let own_rows = |fused: &FusedMatrix, all| {
            g.slice(all, 0, fused.first_row..fused.first_row + self.out_features)
        };
        let weight = match fused {
            Some(fused) => {
                own_rows(fused, w.weight(&fused.name, &[fused.rows, self.in_features])?)?
            }
            None => w.weight(name, &[self.out_features, self.in_features])?,
        };
        let mut y = g.matmul(x, weight)?;
        let (matrix, rows) = fused.map_or((name, self.out_features), |x| (x.name.as_str(), x.rows));
        if let Some(mut scales) = w.scales(matrix, &[rows])? {
            if let Some(fused) = fused
                && g.type_of(scales)?.shape == dims![rows]
            {
                scales = own_rows(fused, scales)?;
            }
            y = g.mul(y, scales)?;
        }
        // An adapter may have one update for a fused matrix, or one for each of its parts.
        let first_row = fused.map_or(0, |fused| fused.first_row);
        let own = first_row..first_row + self.out_features;
        y = adapt_product(g, w, matrix, [rows, self.in_features], own, [x, y])?;
        if matrix != name {
            let shape = [self.out_features, self.in_features];
            y = adapt_product(g, w, name, shape, 0..self.out_features, [x, y])?;
        }
        if !self.bias {
            return Ok(y);
        }
        // Some files fuse the matrices and leave the biases apart.
        let bias = match fused.filter(|fused| w.has_bias(&fused.name)) {
            Some(fused) => own_rows(fused, w.bias(&fused.name, &[fused.rows])?)?,
            None => w.bias(name, &[self.out_features])?,
        };
        Ok(g.add(y, bias)?)
    }
}
