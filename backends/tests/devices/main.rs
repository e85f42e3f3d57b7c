#[cfg(feature = "cpu")]
mod cpu;
