mod builder;
mod layers;
mod plans;
mod sizes;
mod suite;
