//! What a benchmark row is, and what comes of running it.

/// Takes one sample, in the row's unit, or panics.
pub type Measure = fn() -> f64;

/// What figures are in, and which way is better.
#[derive(Clone, Copy)]
pub struct Unit {
    pub symbol: &'static str,
    pub more_is_better: bool,
}

impl Unit {
    pub const fn cost(symbol: &'static str) -> Self {
        Self { symbol, more_is_better: false }
    }

    pub const fn rate(symbol: &'static str) -> Self {
        Self { symbol, more_is_better: true }
    }
}

/// One comparison, or one figure with no peer.
pub struct Row {
    pub name: &'static str,
    pub work: &'static str,
    pub unit: Unit,
    pub measure: Measure,
    pub peer: Option<(&'static str, Measure)>,
    /// The worst ratio that will do or, with no peer, the worst figure.
    pub goal: Option<f64>,
}

impl Row {
    pub fn new(name: &'static str, work: &'static str, unit: Unit, measure: Measure) -> Self {
        Self { name, work, unit, measure, peer: None, goal: None }
    }

    pub fn beside(self, peer: &'static str, measure: Measure) -> Self {
        Self { peer: Some((peer, measure)), ..self }
    }

    pub fn goal(self, goal: f64) -> Self {
        Self { goal: Some(goal), ..self }
    }

    pub fn describe(&self) -> String {
        match self.peer {
            Some((peer, _)) => format!("{}, beside {peer}", self.work),
            None => self.work.to_owned(),
        }
    }
}

/// One side's samples, in the order taken. There is at least one.
pub struct Samples(pub Vec<f64>);

impl Samples {
    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[sorted.len() / 2].midpoint(sorted[(sorted.len() - 1) / 2])
    }

    /// Half the range.
    pub fn spread(&self) -> f64 {
        let samples = || self.0.iter().copied();
        (samples().fold(f64::MIN, f64::max) - samples().fold(f64::MAX, f64::min)) / 2.0
    }
}

/// A row's samples.
pub struct Outcome<'a> {
    pub row: &'a Row,
    pub ours: Samples,
    pub theirs: Option<Samples>,
}

impl Outcome<'_> {
    pub fn ratio(&self) -> Option<f64> {
        Some(self.ours.median() / self.theirs.as_ref()?.median())
    }

    pub fn meets_goal(&self) -> Option<bool> {
        let (figure, goal) = (self.ratio().unwrap_or_else(|| self.ours.median()), self.row.goal?);
        Some(if self.row.unit.more_is_better { figure >= goal } else { figure <= goal })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn medians_and_spreads() {
        assert_eq!(Samples(vec![9.0, 1.0, 2.0]).median(), 2.0);
        assert_eq!(Samples(vec![9.0, 1.0, 2.0, 4.0]).median(), 3.0);
        assert_eq!(Samples(vec![9.0, 1.0, 2.0]).spread(), 4.0);
    }

    #[test]
    fn a_goal_bounds_a_cost_from_above_and_a_rate_from_below() {
        for (unit, met) in [(Unit::cost("s"), false), (Unit::rate("/s"), true)] {
            let row = Row::new("", "", unit, || 0.0).goal(1.5);
            let outcome =
                Outcome { row: &row, ours: Samples(vec![4.0]), theirs: Some(Samples(vec![2.0])) };
            assert_eq!((outcome.ratio(), outcome.meets_goal()), (Some(2.0), Some(met)));
        }
    }
}
