//! The op graph of strata-graph: builder, passes, plans, devices and the reference.
