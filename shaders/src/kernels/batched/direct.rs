//! Pooling and grouped convolution, in which a thread goes through one window for one channel.

use serde::Serialize;
use strata_core::task::{Gemm, OperandId};
use strata_core::{Reduce, Result, Window};

use super::WindowParams;
use crate::builder::{BufferName, PlanBuilder};
use crate::kernels::elementwise::for_each_index;
use crate::kernels::expression;
use crate::template::Template;

#[derive(Serialize)]
struct DirectParams {
    /// The images.
    input: BufferName,
    window: WindowParams,
    /// `conv`, or the name of the pooling's reduction.
    op: &'static str,
    /// The weights of a convolution.
    weights: Option<BufferName>,
    /// The number of groups of channels.
    groups: usize,
    /// A WGSL expression for one element of the output, in which `product_0` is the window's result.
    value: String,
}

impl Template for DirectParams {
    const PATH: &'static str = "batched/direct";
}

pub(crate) fn pool(
    builder: &mut PlanBuilder,
    kind: Reduce,
    window: Window,
    input: OperandId,
    output: OperandId,
) -> Result<()> {
    let task = builder.task;
    for_each_index(builder, &task.spec(output).shape, output, |dispatch| DirectParams {
        input: dispatch.read("input", input, "f32"),
        window: WindowParams::new(task, window, input, output),
        op: kind.name(),
        weights: None,
        groups: task.spec(input).row_len(),
        value: "product_0".into(),
    })?;
    builder.name("pool");
    Ok(())
}

pub(super) fn conv(builder: &mut PlanBuilder, work: &Gemm, window: Window) -> Result<()> {
    let task = builder.task;
    for_each_index(builder, &task.spec(work.output).shape, work.output, |dispatch| DirectParams {
        input: dispatch.read("input", work.a, "f32"),
        window: WindowParams::new(task, window, work.a, work.output),
        op: "conv",
        weights: Some(dispatch.read("weights", work.b, "f32")),
        groups: work.groups,
        value: expression::to_wgsl(&work.value, dispatch),
    })?;
    builder.name("grouped conv");
    Ok(())
}
