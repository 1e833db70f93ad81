//! Draws how many times better or worse than its peer ferroce is in each row.

use crate::report::rounded;
use crate::row::Outcome;

const WIDTH: f64 = 960.0;
const TOP: f64 = 56.0;
const ROW_HEIGHT: f64 = 38.0;
/// The bars lie between these, and the labels to their left.
const LEFT: f64 = 420.0;
const RIGHT: f64 = 900.0;

pub fn draw(outcomes: &[Outcome]) -> String {
    let bars: Vec<_> =
        outcomes.iter().filter_map(|outcome| Some((outcome, lead(outcome)?))).collect();
    // A logarithmic scale, in whole doublings.
    let doublings = || bars.iter().map(|(_, lead)| lead.log2());
    let lowest = doublings().fold(-1.0, f64::min).floor() as i32;
    let highest = doublings().fold(1.0, f64::max).ceil() as i32;
    let x = |doubling: f64| {
        LEFT + (doubling - f64::from(lowest)) / f64::from(highest - lowest) * (RIGHT - LEFT)
    };
    let bottom = TOP + ROW_HEIGHT * bars.len() as f64;

    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {}" font-family="sans-serif" font-size="13">"#,
            bottom + 32.0
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
        text(
            16.0,
            30.0,
            r#"font-size="16" font-weight="bold""#,
            "ferroce beside its peers: longer to the right is better",
        ),
    ];
    for doubling in lowest..=highest {
        let (at, colour) = (x(doubling.into()), if doubling == 0 { "#444" } else { "#ddd" });
        parts.push(format!(r#"<path d="M{at:.1} {TOP}V{bottom}" stroke="{colour}"/>"#));
        let label = format!("{}×", 2_f64.powi(doubling));
        parts.push(text(at, bottom + 18.0, r##"text-anchor="middle" fill="#666""##, &label));
    }
    for (index, (outcome, lead)) in bars.iter().enumerate() {
        let y = TOP + ROW_HEIGHT * index as f64;
        let (even, end) = (x(0.0), x(lead.log2()));
        let (start, width) = (even.min(end), (end - even).abs());
        let colour = if *lead >= 1.0 { "#2a7ab0" } else { "#d9822b" };
        parts.extend([
            text(16.0, y + 16.0, "", outcome.row.work),
            text(16.0, y + 31.0, r##"font-size="11" fill="#666""##, &figures(outcome)),
            format!(
                r#"<rect x="{start:.1}" y="{}" width="{width:.1}" height="20" fill="{colour}"/>"#,
                y + 9.0
            ),
            text(start + width + 6.0, y + 24.0, "", &format!("{}×", rounded(*lead))),
        ]);
    }
    parts.join("\n") + "\n</svg>\n"
}

/// Above 1 if ferroce is better, whichever way the unit runs.
fn lead(outcome: &Outcome) -> Option<f64> {
    let ratio = outcome.ratio().filter(|ratio| ratio.is_normal() && *ratio > 0.0)?;
    Some(if outcome.row.unit.more_is_better { ratio } else { ratio.recip() })
}

fn figures(outcome: &Outcome) -> String {
    let (unit, peer) = (outcome.row.unit.symbol, outcome.row.peer.map_or("", |(name, _)| name));
    let theirs =
        outcome.theirs.as_ref().map(|samples| rounded(samples.median())).unwrap_or_default();
    format!("{} {unit}; {peer}: {theirs} {unit}", rounded(outcome.ours.median()))
}

fn text(x: f64, y: f64, attributes: &str, content: &str) -> String {
    let content = content.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text x="{x:.1}" y="{y:.1}" {attributes}>{content}</text>"#)
}
