//! The nominal peak rates of some common cards, which no driver reports.

/// What a card could do in a second at its boost clock.
#[derive(Clone, Copy)]
pub struct Peak {
    /// The bandwidth of its memory in GB/s.
    pub gigabytes: f64,
    /// Its dense f16 arithmetic in TFLOP/s, on matrix units if it has them.
    pub teraflops: f64,
}

/// A part of each card's name, with its GB/s and its TFLOP/s.
const CARDS: [(&str, f64, f64); 9] = [
    ("RX 6900 XT", 512.0, 46.0),
    ("RX 7900 XTX", 960.0, 123.0),
    ("RX 9070 XT", 640.0, 195.0),
    ("A770 Graphics", 560.0, 138.0),
    ("B580", 456.0, 117.0),
    ("B70", 608.0, 183.0),
    ("H100 80GB HBM3", 3350.0, 989.0),
    ("H100 SXM", 3350.0, 989.0),
    ("H200", 4800.0, 989.0),
];

impl Peak {
    pub fn of(name: &str) -> Option<Self> {
        let card = CARDS.iter().find(|(part, ..)| name.contains(part));
        card.map(|&(_, gigabytes, teraflops)| Self { gigabytes, teraflops })
    }
}
