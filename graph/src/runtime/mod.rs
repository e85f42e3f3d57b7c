//! The runtime, which puts a graph on a device and runs it.
//!
//! A backend implements [`device::Device`]. A [`session::Session`] binds a graph to one, and holds
//! the weights, state and scratch. For each set of sizes it makes a [`plan::Plan`]: the kernels to
//! launch, and where each buffer lives. Loading the plan gives a [`program::Program`], which
//! either launches the kernels one by one (eager mode) or replays a recording of them (graph mode).
//! [`states`] resizes a KV cache or moves it to RAM, from where [`staged_attention`] fetches it.
//!
//! A [`group::Group`] presents several devices as one. [`offload`] and [`capabilities`] define what
//! a device may offer to the expert cache and to the memory planner.
//!
//! Start with [`device`], then follow `Session::prepare`.

mod buffers;
pub(crate) mod capabilities;
pub(crate) mod device;
pub(crate) mod group;
pub(crate) mod host_memory;
pub mod offload;
pub(crate) mod plan;
pub(crate) mod program;
pub(crate) mod progress;
pub(crate) mod resources;
pub(crate) mod session;
pub(crate) mod staged_attention;
pub(crate) mod states;
pub mod wrapper;
