//! The devices that strata-graph runs on.
