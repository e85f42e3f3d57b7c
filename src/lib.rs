//! A compute-graph engine for language models, on any GPU and on the CPU.
