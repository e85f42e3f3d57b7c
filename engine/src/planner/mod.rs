//! Divides the memory of the devices and of the host, before anything is allocated or compiled.
//!
//! A [`Machine`] is a survey of the devices and of RAM. [`Budget::new`] plans one model on it, and
//! [`Budget::engine`] starts an engine that keeps to the plan. On the way:
//!
//! 1. `calibration` reads what [`crate::calibrate`] has stored for the device.
//! 2. `search` tries ways to run the model, from the fastest to the slowest. Each is a `candidate`,
//!    with an `assignment` for each device, among which `distribute` divides the layers.
//! 3. `needs` counts a candidate's bytes from the very plans that an engine would make, and
//!    `limits` says how many each device and RAM may hold. An [`Account`] compares the two.
//! 4. The first candidate that fits becomes the budget, and `explain` gives the reason for each
//!    [`PlanChoice`]. If none fits, `refusal` says what would. A candidate has room for a full KV
//!    cache, and `kv_sizes` gives the expert caches whatever a smaller one leaves.
//! 5. `vision` finds room for a vision tower beside it.
//! 6. `drafts` repeats the search with drafts, and keeps them if nothing else has to give way.
//!
//! From a budget, `speed` makes a [`SpeedEstimate`].
//!
//! For several models in one process, a [`SharedMachine`] plans each, and gives its [`Footprint`].

mod account;
mod assignment;
mod budget;
pub(crate) mod calibration;
mod candidate;
mod distribute;
mod drafts;
mod explain;
mod kv_sizes;
mod limits;
mod machine;
mod needs;
mod refusal;
mod search;
mod sharing;
mod speed;
mod vision;

pub use account::Account;
pub use budget::{Budget, NOTICE};
pub use explain::{PlanChoice, Severity};
pub use machine::{ExtraDevices, Machine};
pub use sharing::{Claim, Footprint, SharedMachine};
pub use speed::SpeedEstimate;
