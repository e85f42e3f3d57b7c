//! The host's part in a layer of experts, as a plan describes it to an expert cache.

use crate::Buffer;

/// The step that the host takes at a layer of experts: it reads the router's ids, and decides where
/// each expert runs. It belongs to the layer's first launch of experts.
///
/// `T` names memory. It is a [`crate::Place`] in a plan, and a [`Buffer`] in a launch.
#[derive(Clone, Debug)]
pub struct HostStep<T = Buffer> {
    /// Whether the device's next launch takes this one's result through the same experts, as a down
    /// projection does. Nothing else reads that result, and the two launches share no other memory
    /// that either writes. So both may run for some experts before either runs for the rest.
    pub has_second: bool,
    /// The device's next layer of experts, whose uploads can start during this one.
    pub next: Option<NextLayer<T>>,
}

/// What is known about a layer of experts before its router has run.
#[derive(Clone, Debug)]
pub struct NextLayer<T = Buffer> {
    /// Its stacks of experts, in the order of their use.
    pub stacks: Vec<T>,
    /// The ids that its router gives for this layer's input. They have the shape of this layer's.
    pub predicted_ids: Option<T>,
    /// The launches between the two layers.
    pub launches_between: usize,
    /// The bytes of weights that those launches multiply by.
    pub bytes_between: usize,
}

impl<T> HostStep<T> {
    /// Returns the same step with its memory named in another way.
    pub(crate) fn try_map<U, E>(
        &self,
        name: impl Fn(&T) -> Result<U, E>,
    ) -> Result<HostStep<U>, E> {
        let next = self.next.as_ref().map(|next| {
            Ok(NextLayer {
                stacks: next.stacks.iter().map(&name).collect::<Result<_, E>>()?,
                predicted_ids: next.predicted_ids.as_ref().map(&name).transpose()?,
                launches_between: next.launches_between,
                bytes_between: next.bytes_between,
            })
        });
        Ok(HostStep { has_second: self.has_second, next: next.transpose()? })
    }
}
