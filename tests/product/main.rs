//! The whole product, from model files to tokens: the engine, the library and the command line.

#[macro_use]
mod support;

mod bad_input;
mod commands;
mod generation;
mod library;
mod sampling;
mod steps;
mod transformers;
mod watched;
