//! Text generation for strata-graph: KV pages, prefill, decode and sampling.
