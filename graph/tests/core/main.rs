mod builder;
mod layers;
mod plans;
mod suite;
