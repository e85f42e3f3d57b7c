#[cfg(feature = "cpu")]
mod cpu;
#[cfg(any(feature = "hip", feature = "cuda"))]
mod hip;
#[cfg(any(feature = "native", feature = "wgpu"))]
mod support;
#[cfg(feature = "wgpu")]
mod wgpu;
