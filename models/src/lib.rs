//! Weight files, tokenizers, chat templates and model families for strata-graph.
