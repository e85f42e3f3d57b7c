mod builder;
mod plans;
mod suite;
