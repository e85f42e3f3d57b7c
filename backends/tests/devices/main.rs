//! Tests of the CPU, CUDA and HIP backends. Those of wgpu need a process of their own.

#[cfg(any(feature = "hip", feature = "cuda"))]
mod bounds;
#[cfg(feature = "cpu")]
mod cpu;
#[cfg(any(feature = "hip", feature = "cuda"))]
mod cuda_hip;
#[cfg(feature = "native")]
mod selection;
#[cfg(feature = "cpu")]
mod sequences;
#[cfg(feature = "native")]
mod support;
#[cfg(feature = "native")]
mod translations;
