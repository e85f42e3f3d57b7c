//! The whole product, from model files to tokens: the engine, the library and the command line.

#[macro_use]
mod support;

mod bad_input;
mod budgets;
#[cfg(unix)]
mod changed_files;
mod commands;
mod described_machine;
mod downloads;
mod drafts;
mod encoders;
mod examples;
mod experts;
mod export;
mod families;
mod faulty;
mod gate;
mod generation;
mod graph_files;
#[cfg(feature = "wgpu")]
mod host;
mod images;
mod kv_memory;
#[cfg(all(feature = "level-zero", target_os = "linux", target_arch = "x86_64"))]
mod level_zero;
mod library;
mod memory;
mod metered;
#[cfg(feature = "hip")]
mod native;
#[cfg(feature = "wgpu")]
mod offsets;
#[cfg(feature = "onnx")]
mod onnx;
mod prompt_cache;
mod prompt_logprobs;
mod prompts;
mod report;
mod rounding;
mod samplers;
mod sampling;
mod scheduler;
#[cfg(feature = "serve")]
mod serve;
mod sparse_files;
mod split;
mod steps;
#[cfg(target_os = "linux")]
mod terminal;
mod timeouts;
mod transformers;
mod watchdog;
mod watched;
mod weights;
