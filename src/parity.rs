//! Checks a graph on a device against the reference interpreter.

use std::fmt;

use strata_core::{Program, Value};

use crate::Result;

/// How a graph on a device compares with the reference, and graph mode with eager mode.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Parity {
    /// How many launches were compared.
    pub launches: usize,
    /// The largest relative error among them, as a share of its bound.
    pub share_of_bound: f64,
    /// The first launch that is past its bound, in words.
    pub wrong: Option<String>,
    /// The first launch at which a recording parts from eager mode.
    pub unfaithful: Option<String>,
    /// The first launch where the reference too has a NaN or an infinity, which is not compared.
    pub non_finite: Option<String>,
}

impl Parity {
    pub(crate) fn of(program: &Program) -> Result<Self> {
        let plan = program.plan();
        let site = |stage: usize, node: Value| {
            let node = &plan.graph[node].name;
            let kernel = &plan.stages[stage].kernel.name;
            format!("node \"{node}\", by kernel \"{kernel}\"")
        };
        let unfaithful = program.first_unfaithful_stage()?;
        let unfaithful = unfaithful.map(|stage| site(stage, plan.stages[stage].nodes[0]));
        let mut parity = Self { launches: plan.stages.len(), unfaithful, ..Self::default() };
        for stage in 0..plan.stages.len() {
            let audit = program.audit(stage)?;
            parity.share_of_bound = parity.share_of_bound.max(audit.error / audit.bound);
            if !audit.passed() {
                parity.wrong.get_or_insert_with(|| format!("{}, {audit}", site(stage, audit.node)));
            } else if !audit.is_finite {
                parity.non_finite.get_or_insert_with(|| site(stage, audit.node));
            }
        }
        Ok(parity)
    }

    /// Returns whether the device computes what the graph means, in both modes.
    pub fn passed(&self) -> bool {
        self.wrong.is_none() && self.unfaithful.is_none()
    }
}

impl fmt::Display for Parity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.unfaithful {
            None => writeln!(f, "eager against graph: equal to the bit")?,
            Some(site) => writeln!(f, "eager against graph: they differ from {site}")?,
        }
        let launches = self.launches;
        let share = 100.0 * self.share_of_bound;
        write!(f, "against the reference: {launches} launches, at worst {share:.0}% of the bound")?;
        self.wrong.iter().try_for_each(|fault| write!(f, "\nfirst to diverge: {fault}"))?;
        self.non_finite.iter().try_for_each(|x| write!(f, "\nnot finite in the reference too: {x}"))
    }
}
