//! Choosing among the kernels that could compute a task.

use std::fmt;

/// One entry of an ordered list of kernels. The first entry whose needs are met is selected.
pub(crate) struct Candidate<'a, K> {
    /// The name of the kernel's template.
    pub name: &'static str,
    /// Why it is preferred to the candidates after it.
    pub reason: &'static str,
    /// What it needs of the task and of the device.
    pub needs: &'a [Condition],
    /// The kernel with its sizes, or `None` if no size of it fits the device.
    pub kernel: Option<K>,
}

/// Something that a kernel needs, and whether the task and the device at hand provide it.
#[derive(Clone, Copy)]
pub(crate) struct Condition {
    what: &'static str,
    is_met: bool,
}

/// Returns a [`Condition`]. `what` completes the sentence "It needs ...".
pub(crate) fn need(what: &'static str, is_met: bool) -> Condition {
    Condition { what, is_met }
}

/// Why one candidate kernel was selected for a task, or passed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    Selected { kernel: &'static str, reason: &'static str },
    Rejected { kernel: &'static str, unmet_need: &'static str },
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Selected { kernel, reason } => write!(f, "selected {kernel}: {reason}"),
            Self::Rejected { kernel, unmet_need } => write!(f, "not {kernel}: needs {unmet_need}"),
        }
    }
}

impl<K> Candidate<'_, K> {
    /// Returns the verdict on this candidate, with its kernel if it can be used.
    pub fn evaluate(self) -> (Verdict, Option<K>) {
        let unmet = self.needs.iter().find(|need| !need.is_met).map(|need| need.what);
        let too_large = self.kernel.is_none().then_some("a tile size that fits the device");
        match unmet.or(too_large) {
            Some(unmet_need) => (Verdict::Rejected { kernel: self.name, unmet_need }, None),
            None => (Verdict::Selected { kernel: self.name, reason: self.reason }, self.kernel),
        }
    }
}
