//! The bindings of recurrent state.

use serde::Serialize;
use strata_core::task::{Recurrence, Task};

use crate::builder::{BufferName, DispatchBuilder};

/// The state of a recurrent op, and the tables that say where each row loads and stores it.
#[derive(Serialize)]
pub(super) struct StateParams {
    /// All slots of the state.
    state: BufferName,
    /// The slot that each row starts from, or padding if it continues from the row before.
    starts: BufferName,
    /// The slot that each row stores into, or padding if it stores nothing.
    ends: BufferName,
    /// The number of slots.
    slots: usize,
}

impl StateParams {
    /// Binds the state as an array of the WGSL type `element`, and its tables.
    pub fn bind(
        dispatch: &mut DispatchBuilder,
        task: &Task,
        recurrence: Recurrence,
        element: &'static str,
    ) -> Self {
        Self {
            state: dispatch.write("state", recurrence.state, element),
            starts: dispatch.read("starts", recurrence.from, "u32"),
            ends: dispatch.read("ends", recurrence.to, "u32"),
            slots: task.spec(recurrence.state).shape[0],
        }
    }
}
