//! The ladder of HIP and CUDA, as docs/backends.md describes it.

mod card;
