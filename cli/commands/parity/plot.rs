//! KL divergence and top-1 agreement by position, as SVG.

use strata_engine::parity::Agreement;

use super::report::{LogitComparison, mean_kl, top_1_agreement};

const LEFT: f64 = 70.0;
const WIDTH: f64 = 700.0;
/// The most points in a line. Each is the mean of its positions.
const POINTS: usize = 350;
/// The powers of ten that the axis of KL spans below 1.
const DECADES: i32 = 10;

/// A band of the picture, in which a height of 0 is at the bottom and 1 at the top.
struct PlotPanel {
    top: f64,
    height: f64,
}

/// Returns the SVG document, with one panel for KL divergence and one for top-1 agreement.
pub fn svg(comparison: &LogitComparison) -> String {
    let kl = PlotPanel { top: 40.0, height: 240.0 };
    let top = PlotPanel { top: 330.0, height: 100.0 };
    let positions = &comparison.positions[..];
    let against = comparison.against;
    let log = |value: f64| 1.0 + value.log10() / f64::from(DECADES);
    let mut parts = vec![
        text(LEFT, 26.0, "start", &format!("KL divergence from {against}; the bound is red")),
        text(LEFT, 316.0, "start", "Top-1 agreement"),
        text(LEFT + WIDTH / 2.0, 472.0, "middle", "position"),
    ];
    let decade = |power: i32| kl.rule(log(0.1_f64.powi(power)), &format!("1e{}", -power), "#ddd");
    parts.extend((0..=DECADES).step_by(2).map(decade));
    parts.extend(
        [0.0, 0.5, 1.0].map(|share| top.rule(share, &format!("{}%", 100.0 * share), "#ddd")),
    );
    parts.extend([0.0, 0.25, 0.5, 0.75, 1.0].map(|share| {
        let position = share * positions.len() as f64;
        text(LEFT + share * WIDTH, 450.0, "middle", &format!("{position:.0}"))
    }));
    parts.push(kl.rule(log(comparison.bound), "", "#c22"));
    parts.push(kl.line(positions, |run| log(mean_kl(run))));
    parts.push(top.line(positions, top_1_agreement));
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 800 485' font-family='sans-serif' \
         font-size='13'>\n<rect width='800' height='485' fill='white'/>\n{}\n</svg>\n",
        parts.join("\n")
    )
}

impl PlotPanel {
    fn y(&self, height: f64) -> f64 {
        self.top + self.height * (1.0 - height.clamp(0.0, 1.0))
    }

    /// Draws a horizontal grid line with its label.
    fn rule(&self, height: f64, label: &str, colour: &str) -> String {
        let y = self.y(height);
        let label = text(LEFT - 8.0, y + 4.0, "end", label);
        format!("<path d='M{LEFT} {y:.1}h{WIDTH}' stroke='{colour}'/>{label}")
    }

    /// Draws a curve, whose `height` is computed for each run of positions.
    fn line(&self, positions: &[Agreement], height: impl Fn(&[Agreement]) -> f64) -> String {
        let len = positions.len().div_ceil(POINTS).max(1);
        let points = positions.chunks(len).enumerate().map(|(index, run)| {
            let x = LEFT + WIDTH * (index * len) as f64 / positions.len() as f64;
            format!("{x:.1},{:.1}", self.y(height(run)))
        });
        format!(
            "<polyline points='{}' fill='none' stroke='#25a'/>",
            Vec::from_iter(points).join(" ")
        )
    }
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{words}</text>")
}
