//! Matrix products, attention, softmax and norms.

use strata_core::{DType, Dim, Norm, Op};

use super::{Array, Elem, Emitter, product};
use crate::formats::onnx::{Imported, require};

impl Emitter {
    /// Multiplies matrices as NumPy's `matmul` does.
    pub fn matmul(&self, a: &Array, b: &Array) -> Imported<Array> {
        require(a.rank() > 0 && b.rank() > 0, "a scalar is not a matrix")?;
        if b.rank() == 1 {
            let y = self.matmul(a, &self.splice(b, 1..1, &[1.into()])?)?;
            return self.splice(&y, y.rank() - 1..y.rank(), &[]);
        }
        let [depth, len] = [2, 1].map(|back| b.shape[b.rank() - back].clone());
        let rows = &a.shape[..a.rank() - 1];
        let own = &a.shape[rows.len()];
        require(*own == depth || own.fixed().is_none() || depth.fixed().is_none(), {
            format!("rows of {own} cannot be multiplied with columns of {depth}")
        })?;
        let a = &self.expand(a, [rows, std::slice::from_ref(&depth)].concat())?;
        if b.rank() == 2 {
            let value = if self.stored_weight(b).is_some_and(|w| w.dtype() == DType::F16) {
                // The kernels for stored weights multiply these on a GPU's matrix units.
                let w = self.arranged(b, &[1, 0], vec![len.clone(), depth])?;
                self.emit(Op::MatMul, &[self.rows(a)?, w])?
            } else {
                self.emit(Op::BatchMatMul, &[self.rows(a)?, self.rows(b)?])?
            };
            return Ok(Array::new(a.elem, [rows, &[len]].concat(), value));
        }
        let Some((height, own_batch)) = rows.split_last() else {
            let y = self.matmul(&self.splice(a, 0..0, &[1.into()])?, b)?;
            return self.splice(&y, y.rank() - 2..y.rank() - 1, &[]);
        };
        let batch = self.broadcast(&[own_batch, &b.shape[..b.rank() - 2]])?;
        let stacked = |x: &Array, matrix: [Dim; 2]| {
            let x = self.expand(x, [&batch[..], &matrix].concat())?;
            self.plain(&x, [&[product(&batch)?], &matrix[..]].concat())
        };
        let inputs =
            [stacked(a, [height.clone(), depth.clone()])?, stacked(b, [depth, len.clone()])?];
        let shape = [&batch[..], &[height.clone(), len]].concat();
        Ok(Array::new(a.elem, shape, self.emit(Op::BatchMatMul, &inputs)?))
    }

    /// Adds fused attention of `[B, H, T, D]` queries to such keys and values. It is refused for
    /// shapes that the op does not take.
    pub fn attention(&self, qkv: [&Array; 3], bias: Option<&Array>, scale: f32) -> Imported<Array> {
        const ORDER: [usize; 4] = [0, 2, 1, 3];
        require(qkv.iter().all(|x| x.rank() == 4), "attention needs four axes")?;
        let [q, k, v] = qkv;
        let scores = [&q.shape[..3], &k.shape[2..3]].concat();
        let inputs = qkv.iter().map(|x| self.arranged(x, &ORDER, x.dims(&ORDER)));
        let bias = bias.map(|bias| self.conformed(bias, &scores)).transpose()?;
        let inputs = inputs.chain(bias.iter().map(|bias| self.plain(bias, bias.shape.clone())));
        let op = Op::BatchAttention { scale, bias: bias.is_some() };
        let value = self.emit(op, &inputs.collect::<Imported<Vec<_>>>()?)?;
        Ok(Array::in_order(
            Elem::Float,
            ORDER.into(),
            [&q.shape[..3], &v.shape[3..]].concat(),
            value,
        ))
    }

    pub fn softmax(&self, x: &Array, axis: usize) -> Imported<Array> {
        let mut order = x.order();
        order.retain(|&other| other != axis);
        let shape = vec![product(&x.dims(&order))?, x.shape[axis].clone()];
        order.push(axis);
        let value = self.emit(Op::Softmax, &[self.arranged(x, &order, shape)?])?;
        Ok(Array::in_order(x.elem, order, x.shape.clone(), value))
    }

    /// Normalizes over the axes from `first` on, and multiplies by any `weight`.
    pub fn norm(
        &self,
        kind: Norm,
        x: &Array,
        first: usize,
        eps: f32,
        weight: Option<&Array>,
    ) -> Imported<Array> {
        let normed = x.shape.get(first..).ok_or("an input has too few axes")?;
        let len = product(normed)?;
        let fused = weight.filter(|weight| weight.shape == normed);
        let factors = match fused {
            Some(weight) => self.plain(weight, vec![len.clone()])?,
            None => self.ones(len.clone())?,
        };
        let mut order = x.order();
        order.retain(|&axis| axis < first);
        order.extend(first..x.rank());
        let rows = self.arranged(x, &order, vec![product(&x.shape[..first])?, len])?;
        let value = self.emit(Op::Norm { kind, eps }, &[rows, factors])?;
        let y = Array::in_order(x.elem, order, x.shape.clone(), value);
        weight.filter(|_| fused.is_none()).map_or(Ok(y.clone()), |weight| self.mul(&y, weight))
    }
}
