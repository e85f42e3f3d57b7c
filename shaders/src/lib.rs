//! The WGSL kernels of strata-graph, and the choice of kernel for each task.
